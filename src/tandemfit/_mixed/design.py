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
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_FIXED_EFFECTS, require_at_most, require_memory
from tandemfit._mixed.evaluation import Factor
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.formula import Term, term_name
from tandemfit._mixed.functions import Position
from tandemfit._text import listing, quoted

Values = Mapping[Variable, Floats | Ints]
"""For some rows: (n, k) numbers, or the (n,) codes of a variable that has a ``Coding``."""
Parts = Sequence[tuple[Variable, bool]]


@dataclass(frozen=True)
class Coding:
    """The levels of a variable, and its contrasts."""

    labels: Labels
    order: Ints
    """The labels' codes, in the order of their columns."""
    omitted: int
    """The place, in that order, of the level that has no column among the contrasts."""
    summed: bool
    truth: bool = False
    """Whether the levels are false and true, which are read as the numbers 0 and 1."""

    @classmethod
    def of_truth(cls) -> "Coding":
        labels, order = Labels.of([Coded(np.arange(2), np.array([False, True]))], 2)
        return cls(labels, order, 0, summed=False, truth=True)

    @classmethod
    def learn(cls, name: str, factor: Factor, rows: Bools) -> "Coding":
        coded = factor.coded._replace(codes=factor.coded.codes[rows])
        labels, _ = Labels.of([coded], len(coded.codes))
        if len(labels) < 2:
            raise TandemfitError(
                f"{quoted(name)} has only the level {listing(labels.values.tolist())}, so it has "
                "no effect to estimate. Leave it out of the formula."
            )
        known = (
            labels.codes(declared).tolist()
            if (declared := factor.levels or factor.declared)
            else []
        )
        order = list(dict.fromkeys([*(code for code in known if code >= 0), *range(len(labels))]))
        if factor.n not in (None, len(order)):
            raise TandemfitError(
                f"{quoted(name)} has {len(order)} levels, and its contrasts are for {factor.n}: in "
                "R that number counts the levels. To name a reference, write Treatment(level)."
            )

        def code_of(level: object) -> int:
            if not isinstance(level, Position):
                code, level = int(labels.codes([level])[0]), quoted(level)
            else:
                code = order[level.number - 1] if 0 < level.number <= len(order) else -1
                level = f"in place {level.number} (a label goes in quotes)"
            if code < 0:
                raise TandemfitError(
                    f"The reference level {level} of {quoted(name)} is not in the data. The "
                    f"levels are {listing(labels.values.tolist(), 12)}."
                )
            return code

        for level in factor.first:
            order.insert(0, order.pop(order.index(code_of(level))))
        omitted = order[-1 if factor.summed else 0]
        omitted = omitted if factor.reference is None else code_of(factor.reference)
        return cls(labels, np.array(order), order.index(omitted), factor.summed)

    @property
    def reference(self) -> int:
        """The code of the level that is omitted."""
        return int(self.order[self.omitted])

    @property
    def ordered(self) -> list[Any]:
        """The labels, in their order."""
        return self.labels.values[self.order].tolist()

    def levels(self, *, full: bool) -> list[int]:
        return [
            code for place, code in enumerate(self.order.tolist()) if full or place != self.omitted
        ]

    def names(self, name: str, *, full: bool) -> list[str]:
        if self.truth and not full:
            return [name]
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
        for term, parts in zip(terms, self.parts(terms), strict=True):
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
        return np.concatenate([self.block(own, values, n_rows) for own in self.parts(terms)]).T

    def block(self, parts: Parts, values: Values, n_rows: int) -> Floats:
        """(k, n) one term's columns."""
        each = [self._columns(variable, values[variable], full) for variable, full in parts]
        return reduce(_interact, each) if each else np.ones((1, n_rows))

    def parts(self, terms: Sequence[Term]) -> Iterator[Parts]:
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
