"""From a formula's terms and a table's rows to the columns of a design matrix.

Labels are coded by R's rules, so that a formula means what it means to lme4. Columns are named as
formulaic names them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_FIXED_EFFECTS, require_at_most, require_memory
from tandemfit._mixed.expressions import Factor, Variable
from tandemfit._mixed.formula import Term, term_name
from tandemfit._text import listing, quoted

Values = Mapping[Variable, Floats | Ints]
"""For some rows: (n, k) numbers, or the (n,) codes of a variable that has a ``Coding``."""


@dataclass(frozen=True)
class Coding:
    """The levels of a variable, and its contrasts."""

    labels: Labels
    order: Ints
    """The labels' codes, in the order of their columns."""
    omitted: int
    """The place, in that order, of the level that has no column among the contrasts."""
    summed: bool

    @classmethod
    def learn(cls, name: str, factor: Factor, rows: Bools, declared: Sequence[Any]) -> "Coding":
        """``declared`` is the order that the column's type gives its labels, if any."""
        coded = factor.coded._replace(codes=factor.coded.codes[rows])
        labels, _ = Labels.of([coded], len(coded.codes))
        if len(labels) < 2:
            raise TandemfitError(
                f"{quoted(name)} has only the level {listing(labels.values.tolist())}, so it has "
                "no effect to estimate. Leave it out of the formula."
            )
        known = [code for code in labels.codes(declared).tolist() if code >= 0] if declared else []
        order = list(dict.fromkeys([*known, *range(len(labels))]))
        omitted = order[-1 if factor.summed else 0]
        if factor.reference is not None and (omitted := labels.codes([factor.reference])[0]) < 0:
            raise TandemfitError(
                f"The reference level {quoted(factor.reference)} of {quoted(name)} is not in the "
                f"data. The levels are {listing(labels.values.tolist(), 12)}."
            )
        return cls(labels, np.array(order), order.index(omitted), factor.summed)

    @property
    def reference(self) -> int:
        """The code of the level that is omitted."""
        return int(self.order[self.omitted])

    def levels(self, *, full: bool) -> list[int]:
        return [
            code for place, code in enumerate(self.order.tolist()) if full or place != self.omitted
        ]

    def names(self, name: str, *, full: bool) -> list[str]:
        mark, values = "" if full else "S." if self.summed else "T.", self.labels.values.tolist()
        return [f"{name}[{mark}{values[code]}]" for code in self.levels(full=full)]

    def columns(self, codes: Ints, *, full: bool) -> Floats:
        """(k, n)"""
        result = (np.array(self.levels(full=full))[:, None] == codes).astype(float)
        if self.summed and not full:
            result -= codes == self.reference
        return result


@dataclass(frozen=True)
class Encoder:
    codings: Mapping[Variable, Coding]

    def names(self, terms: Sequence[Term]) -> dict[str, list[str]]:
        """The columns of each term."""
        found: dict[str, list[str]] = {}
        for term, parts in zip(terms, self._parts(terms), strict=True):
            each = [self._names(variable, full) for variable, full in parts]
            fix = f"They come from {quoted(term_name(term))}; many levels suit a random term."
            count = sum(map(len, found.values())) + math.prod(map(len, each))
            require_at_most(count, MAX_FIXED_EFFECTS, "columns", fix)
            joined = [":".join(names[::-1]) or "Intercept" for names in product(*each[::-1])]
            found[term_name(term)] = joined
        return found

    def flat_names(self, terms: Sequence[Term]) -> list[str]:
        return [name for own in self.names(terms).values() for name in own]

    def width(self, terms: Sequence[Term]) -> int:
        return len(self.flat_names(terms))

    def matrix(self, terms: Sequence[Term], values: Values, n_rows: int) -> Floats:
        """(n, p), in Fortran order. In an interaction the first variable changes fastest."""
        width = self.width(terms)
        require_memory(40 * n_rows * width, f"a design of {n_rows:,} rows and {width:,} columns")
        blocks = []
        for parts in self._parts(terms):
            each = [self._columns(variable, values[variable], full) for variable, full in parts]
            blocks.append(reduce(_interact, each) if each else np.ones((1, n_rows)))
        return np.concatenate(blocks).T

    def _parts(self, terms: Sequence[Term]) -> Iterator[list[tuple[Variable, bool]]]:
        """Each term's variables, and whether each gets a column for every one of its levels.

        It does unless the rest of its term is in an earlier one. With no intercept, so does the
        first variable of labels.
        """
        earlier: list[set[Variable]] = [set()]
        spare = () not in terms
        for term in terms:
            parts = []
            for variable in term:
                rest, first = set(term) - {variable}, spare and variable in self.codings
                parts.append((variable, first or not any(rest <= other for other in earlier)))
                spare = spare and not first
            earlier.append(set(term))
            yield parts

    def _names(self, variable: Variable, full: bool) -> list[str]:
        if variable in self.codings:
            return self.codings[variable].names(variable.name, full=full)
        return variable.column_names()

    def _columns(self, variable: Variable, values: Any, full: bool) -> Floats:
        if variable in self.codings:
            return self.codings[variable].columns(values, full=full)
        return values.T


def _interact(first: Floats, second: Floats) -> Floats:
    return (second[:, None] * first).reshape(len(first) * len(second), first.shape[1])
