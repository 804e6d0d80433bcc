"""Sorted sets of labels (tasks, groups, categories), and the codes of rows within them."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.table import ISO_DATE
from tandemfit._columns.vectors import Coded, as_stamp, code_values
from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError

BLANK = "(missing)"
"""The label of a missing value, where that is one."""
_FEW = 32
"""So many labels are looked up one by one, at a cost that does not grow with the set."""

# No leading zeros: "007" and "07" are labels of their own, and neither is 7.
_PLAIN_NUMBER = re.compile(r"(-?(?:0|[1-9]\d{0,30}))(?:\.0+|(\.\d+))?")


@dataclass(frozen=True, eq=False)
class Labels:
    """Distinct labels in sorted order. A label has one part for each column it is read from."""

    levels: tuple[NDArray[Any], ...]
    """For each part, its distinct values, sorted and in their own type."""
    keys: Ints
    """(T,) increasing: each label's positions in ``levels``, as one mixed-radix number."""

    def __len__(self) -> int:
        return len(self.keys)

    @classmethod
    def of(cls, factors: Sequence[Coded], n_rows: int) -> tuple["Labels", Ints]:
        """The labels that occur in some rows, and the (n,) code of each row; -1 if missing.

        With no parts there is one label, which every row has.
        """
        ordered = [_sorted(factor) for factor in factors]
        levels = tuple(factor.levels for factor in ordered)
        if math.prod(map(len, levels)) >= 2**63:
            raise TandemfitError("These columns have too many combinations of labels. Use fewer.")
        keys = _combine([factor.codes for factor in ordered], levels, n_rows)
        if len(ordered) <= 1:
            return cls(levels, np.arange(len(levels[0]) if levels else 1)), keys
        codes, distinct = _sorted(code_values(keys))
        if len(distinct) and distinct[0] < 0:
            codes, distinct = codes - 1, distinct[1:]
        return cls(levels, distinct), codes

    @classmethod
    def union(cls, sets: Sequence["Labels"]) -> "Labels":
        """Every label of the sets. Where types differ, the earliest set's spelling is kept."""
        first = sets[0]
        if all(first.equals(other) for other in sets[1:]):
            return first
        factors = []
        for part, levels in enumerate(first.levels):
            codes = []
            for labels in sets:
                levels, index = _extend(levels, labels.levels[part])
                codes.append(index[labels.factors[part].codes])
            factors.append(Coded(np.concatenate(codes), levels))
        return cls.of(factors, sum(map(len, sets)))[0]

    def equals(self, other: "Labels") -> bool:
        return np.array_equal(self.keys, other.keys) and all(
            ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
            for ours, theirs in zip(self.levels, other.levels, strict=True)
        )

    @cached_property
    def factors(self) -> list[Coded]:
        """The labels themselves, part by part."""
        if len(self.levels) == 1:
            return [Coded(self.keys, self.levels[0])]
        factors, rest = [], self.keys
        for levels in reversed(self.levels):
            rest, codes = np.divmod(rest, max(len(levels), 1))
            factors.append(Coded(codes, levels))
        return factors[::-1]

    @property
    def parts(self) -> list[NDArray[Any]]:
        """A (T,) array for each column."""
        return [levels[codes] for codes, levels in self.factors]

    @cached_property
    def values(self) -> NDArray[Any]:
        """(T,) labels as users see them: tuples for several columns, and 0 for none."""
        if len(self.levels) <= 1:
            return self.parts[0] if self.levels else np.zeros(1, dtype=np.intp)
        tuples = zip(*(part.tolist() for part in self.parts), strict=True)
        return np.fromiter(tuples, dtype=object, count=len(self))

    def locate(self, factors: Sequence[Coded], n_rows: int) -> Ints:
        """The (n,) code of each row's label; -1 if it is missing or not in this set."""
        codes = [self._places(part, theirs)[own] for part, (own, theirs) in enumerate(factors)]
        keys = _combine(codes, self.levels, n_rows)
        return keys if len(codes) <= 1 else _match(self.keys, keys)

    def _places(self, part: int, theirs: NDArray[Any]) -> Ints:
        """Where each value stands among a part's levels, or -1; then -1 for a missing one."""
        if len(theirs) <= _FEW and theirs.dtype.kind in "iufO":
            found = [*map(self._lookups[part].get, theirs.tolist()), -1]
            if None not in found:
                return np.array(found, np.intp)
        return np.append(_match(self.levels[part], theirs), -1)

    @cached_property
    def _lookups(self) -> list[dict[Any, int]]:
        return [
            dict(zip(own.tolist(), count())) if own.dtype.kind in "iufO" else {}
            for own in self.levels
        ]

    def index_in(self, other: "Labels") -> Ints:
        """The (T,) code that each of these labels has in another set; -1 if it has none."""
        return other.locate(self.factors, len(self))

    def codes(self, labels: Sequence[Any]) -> Ints:
        """The codes of labels that a user typed; -1 for any that is not in this set."""
        width = len(self.levels)
        if width == 0:
            return np.array([0 if label == 0 else -1 for label in labels], dtype=np.intp)
        typed = [label if isinstance(label, tuple) else (label,) for label in labels]
        typed = [label if len(label) == width else (None,) * width for label in typed]
        parts = [np.fromiter((t[part] for t in typed), object, len(typed)) for part in range(width)]
        return self.locate([code_values(part) for part in parts], len(typed))


def with_blank(factor: Coded) -> Coded:
    """The labels with ``BLANK`` for missing ones and for empty text, which are one in a file."""
    codes, levels = factor
    if levels.dtype.kind == "O" and (empty := (levels == "") | (levels == BLANK)).any():
        codes = np.append(np.where(empty, -1, np.cumsum(~empty) - 1), -1)[codes]
        levels = levels[~empty]
    if not (codes < 0).any():
        return Coded(codes, levels)
    known = levels.tolist() if levels.dtype.kind == "O" else map(as_text, levels.tolist())
    return Coded(np.where(codes < 0, len(levels), codes), np.array([*known, BLANK], object))


def _combine(codes: Sequence[Ints], levels: Sequence[NDArray[Any]], n_rows: int) -> Ints:
    if len(codes) <= 1:
        return codes[0] if codes else np.zeros(n_rows, dtype=np.intp)
    keys = np.zeros(n_rows, dtype=np.int64)
    for part, distinct in zip(codes, levels, strict=True):
        keys = keys * len(distinct) + part
    return np.where(np.minimum.reduce(codes) < 0, -1, keys)


def _sorted(factor: Coded) -> Coded:
    """Drop the levels that no row holds, and sort the rest."""
    codes, levels = factor
    used = np.flatnonzero(np.bincount(codes + 1, minlength=len(levels) + 1)[1:])
    if levels.dtype.kind == "O":
        values = levels.tolist()
        try:
            order = np.array(sorted(used.tolist(), key=values.__getitem__), dtype=np.intp)
        except TypeError:
            order = used[np.argsort([f"{isinstance(values[i], str)}{values[i]}" for i in used])]
    elif len(used) == len(levels) and (levels[1:] > levels[:-1]).all():
        return factor
    else:
        order = used[np.argsort(levels[used], kind="stable")]
    if np.array_equal(order, np.arange(len(levels))):
        return factor
    rank = np.full(len(levels) + 1, -1)
    rank[order] = np.arange(len(order))
    return Coded(rank[codes], levels[order])


def _match(ours: NDArray[Any], theirs: NDArray[Any]) -> Ints:
    """The position of each of their values among our distinct ones, or -1."""
    if not len(ours) or not len(theirs):
        return np.full(len(theirs), -1)
    kinds = {ours.dtype.kind, theirs.dtype.kind}
    if ours.dtype == theirs.dtype and np.array_equal(ours, theirs):
        return np.arange(len(ours))
    if kinds <= set("biuf") or kinds in ({"M"}, {"m"}):
        order = np.argsort(ours, kind="stable")
        nearest = order[np.searchsorted(ours, theirs, sorter=order).clip(max=len(ours) - 1)]
        return np.where(ours[nearest] == theirs, nearest, -1)
    exact = dict(zip(ours.tolist(), range(len(ours)), strict=True))
    index = np.array([exact.get(value, -1) for value in theirs.tolist()], dtype=np.intp)
    # Two pieces of text are the same label only if they are equal; a number or a date may have
    # been written as text by another file type.
    lost = np.flatnonzero(index < 0)
    if len(lost) and not (_all_text(ours) and _all_text(theirs)):
        positions = {_meaning(value): i for i, value in reversed(list(enumerate(ours.tolist())))}
        index[lost] = [positions.get(_meaning(value), -1) for value in theirs[lost].tolist()]
    elif len(lost):
        # The exception is a spreadsheet's "7.0" for "7".
        twins = [v.removesuffix(".0") if v.endswith(".0") else f"{v}.0" for v in theirs[lost]]
        index[lost] = [exact.get(t, -1) if isinstance(_meaning(t), int) else -1 for t in twins]
    return index


def _all_text(values: NDArray[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _meaning(label: Any) -> Any:
    """One value for all the spellings of a label: 7 for 7.0, "7" and "7.0"."""
    if not isinstance(label, str):
        return as_stamp(label) if isinstance(label, date) else label
    if number := _PLAIN_NUMBER.fullmatch(label):
        return float(label) if number[2] else int(number[1])
    if ISO_DATE.fullmatch(label):
        with suppress(ValueError):
            return as_stamp(datetime.fromisoformat(label if len(label) > 7 else f"{label}-01"))
    return {"true": True, "false": False}.get(label.lower(), label)


def _extend(ours: NDArray[Any], theirs: NDArray[Any]) -> tuple[NDArray[Any], Ints]:
    """Append their new values to ours, in our type if it can hold them, and locate all theirs."""
    if not len(ours):
        return theirs, np.arange(len(theirs))
    index = _match(ours, theirs)
    if _all_text(ours) and _all_text(theirs):
        # "7" and "7.0" are both kept when they come in one table, so too when they come in two.
        index[ours[index] != theirs] = -1
    new = theirs[index < 0]
    if not len(new):
        return ours, index
    index[index < 0] = len(ours) + np.arange(len(new))
    if not (ours.dtype == new.dtype and ours.dtype.kind != "O"):
        ours, new = _in_one_type(ours, new)
    return np.concatenate([ours, new]), index


def _in_one_type(ours: NDArray[Any], new: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Keep our type if the new labels can be spelled in it; text can spell anything."""
    if _all_text(ours) and _all_text(new):
        return ours, new
    meanings = [_meaning(value) for value in new.tolist()]
    if len(set(meanings)) == len(new):
        if ours.dtype.kind in "iuf" and all(isinstance(v, int | float) for v in meanings):
            numbers = np.array(meanings)
            whole = numbers.dtype.kind == "f" and (np.round(numbers) == numbers).all()
            return ours, numbers.astype(np.int64) if whole else numbers
        if ours.dtype.kind == "M" and all(isinstance(v, np.datetime64) for v in meanings):
            return ours, np.array(meanings, dtype=ours.dtype)
    ours, new = (np.array([*map(as_text, v.tolist())], dtype=object) for v in (ours, new))
    return ours, new


def as_text(label: Any) -> str:
    """A label's plainest spelling: 7.0 is "7"."""
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)
