"""Columns to the (n, d) float matrix of features."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.batch import require_usable
from tandemfit._columns.dates import date_features, date_parts
from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.layout import Layout
from tandemfit._columns.look_alikes import as_known
from tandemfit._columns.survey import Tally
from tandemfit._columns.table import Columns, runs
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.parallel import parallel_each

_VALUES_PER_JOB = 2**22
_CACHED_VALUES = 2**17


@dataclass(frozen=True, eq=False)
class Encoder:
    """A number gives one feature, and a category an indicator for each label.

    A date gives years since 1970, and waves of its cycles, such as the time of year. A flag
    for missing values comes last. No label is dropped as a baseline: under a penalty the fit would
    depend on which.
    """

    layout: Layout
    tallies: Mapping[str, Tally]

    @cached_property
    def spans(self) -> dict[str, slice]:
        """The features that each column gives."""
        spans, start = {}, 0
        for name in self.layout.features:
            parts = self.tallies[name].labels if name in self.tallies else self._parts(name)
            spans[name] = slice(start, start + len(parts))
            start = spans[name].stop
        return spans

    def unflagged(self, name: str) -> slice:
        """A column's features without its flag: those that a missing value leaves unknown."""
        span = self.spans[name]
        return slice(span.start, span.stop - (name in self.layout.flagged))

    def _parts(self, name: str) -> list[str]:
        """The names of a number's or a date's features."""
        layout, parts = self.layout, [name]
        if layout.features[name] == "date":
            parts = [f"{name}:{part}" for part in date_parts(layout.cycles_of(name))]
        return parts + [f"{name}:missing"] * (name in layout.flagged)

    @cached_property
    def width(self) -> int:
        return max((span.stop for span in self.spans.values()), default=0)

    @cached_property
    def names(self) -> list[str]:
        names = []
        for name, kind in self.layout.features.items():
            if kind == "category":
                names += [f"{name}={as_text(v)}" for v in self.tallies[name].labels.values.tolist()]
            else:
                names += self._parts(name)
        return names

    def index_in(self, other: "Encoder") -> Ints:
        """(d,) where each feature stands in another encoder; -1 if it is not there."""
        index = np.full(self.width, -1)
        for name in self.spans.keys() & other.spans.keys():
            if name in self.tallies:
                offsets = self.tallies[name].labels.index_in(other.tallies[name].labels)
            else:
                theirs = other._parts(name)
                offsets = np.array(
                    [theirs.index(p) if p in theirs else -1 for p in self._parts(name)]
                )
            index[self.spans[name]] = np.where(offsets < 0, -1, other.spans[name].start + offsets)
        return index

    def view(self, columns: Columns) -> Floats | None:
        """The features as a view of the user's array, if they already lie there row by row."""
        matrix, layout = columns.matrix, self.layout
        if matrix is None or not isinstance(columns.rows, range) or layout.log_features:
            return None
        numbers = self._numbers
        if matrix.dtype != np.float64 or matrix.strides[1] != 8 or len(numbers) != self.width:
            return None
        pieces = list(columns.pieces(numbers))
        return pieces[0] if len(pieces) == 1 and matrix.flags.aligned else None

    def features(self, columns: Columns) -> Floats:
        """(n, d) features, NaN where a value is missing. It may be a view: do not write to it."""
        if (view := self.view(columns)) is not None:
            return view
        x = np.empty((len(columns), self.width))
        if len(jobs := columns.blocks(max(_VALUES_PER_JOB // max(self.width, 1), 4096))) == 1:
            self._write_numbers(columns, x)
        else:
            parallel_each(lambda rows: self._write_numbers(columns.take(rows), x[rows]), jobs)
        for name, kind in self.layout.features.items():
            if kind == "category":
                self._write_category(columns, name, x[:, self.spans[name]])
            elif kind == "date":
                cycles = self.layout.cycles_of(name)
                x[:, self.unflagged(name)] = date_features(columns.years(name), cycles)
            if name in self.layout.flagged:
                x[:, self.spans[name].stop - 1] = np.isnan(x[:, self.spans[name].start])
        return x

    @cached_property
    def _numbers(self) -> list[str]:
        return self.layout.of_kind("number")

    @cached_property
    def _number_runs(self) -> list[tuple[slice, list[str]]]:
        """The numbers whose features lie side by side."""
        starts = {self.spans[name].start: name for name in self._numbers}
        return [(run, [starts[j] for j in range(run.start, run.stop)]) for run in runs([*starts])]

    def _write_numbers(self, columns: Columns, x: Floats) -> None:
        for run, names in self._number_runs:
            if columns.matrix is not None:
                np.concatenate(list(columns.pieces(names)), axis=1, out=x[:, run])
            else:
                _interleave([columns.numbers(name) for name in names], x[:, run])
        for name in filter(self.layout.log_features.__contains__, self._numbers):
            values = x[:, self.spans[name].start].copy()
            require_usable(columns, name, values, logged=True)
            x[:, self.spans[name].start] = np.log(values)

    def _write_category(self, columns: Columns, name: str, x: Floats) -> None:
        tally, factor = self.tallies[name], self.layout.factor(columns, name)
        codes = label_codes(tally.labels, factor.levels)[factor.codes]
        np.equal(codes[:, None], np.arange(x.shape[1]), out=x)
        if (unknown := codes < 0).any():
            # All zeros is a row like none that was seen; the labels' shares are the average row.
            x[unknown] = tally.weights / tally.weights.sum()
            x[factor.codes < 0] = np.nan


def label_codes(labels: Labels, levels: NDArray[Any]) -> Ints:
    """Each level's position among a text's ``labels``, or -1; then -1 for a missing one."""
    codes = labels.locate([Coded(np.arange(len(levels)), levels)], len(levels))
    if (new := codes < 0).any():
        codes[new] = as_known(levels[new], labels.values)
    return np.append(codes, -1)


def _interleave(columns: list[NDArray[Any]], x: Floats) -> None:
    """Write columns side by side. Doing it directly would miss the cache on every value."""
    if len(x) <= (step := max(_CACHED_VALUES // len(columns), 1024)):
        x.T[:] = columns
        return
    # The padding keeps rows that are a power of two apart from evicting each other.
    block = np.empty((len(columns), step + 8))
    for start in range(0, len(x), step):
        rows = x[start : start + step]
        for target, column in zip(block, columns, strict=True):
            target[: len(rows)] = column[start : start + step]
        rows[:] = block[:, : len(rows)].T
