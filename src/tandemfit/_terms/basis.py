"""The columns of which curves are made.

Each feature's *ramps* rise from 0 to 1 between neighbouring quantiles, so equal penalties make its
curve a random walk. The *shared kernel* is on all the features' *places* together, and carries the
interactions. The *task kernel* has length scales of its own, and every task has coefficients on its
main directions. All are flat beyond the last knot.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.kernels.curves import interpolate
from tandemfit._engine.parallel import parallel_each
from tandemfit._engine.statistics import sum_by
from tandemfit._terms.kernel import NEIGHBOURS, Kernel

_SAMPLE_ROWS, _KERNEL_ROWS = 20_000, 2000
_LINE_RIDGE = 0.01
_RAMPS, _ALL_RAMPS = 20, 300
_CENTRES, _TASK_COLUMNS = 200, 48
_ROWS_A_CENTRE = 4
"""So the centres cannot be solved for the rows whose means they are."""
_FAINT = 0.05
"""A direction is dropped whose prior variance, summed over the rows, is this share of the noise."""
_CACHED_CELLS = 1 << 17


class Sample(NamedTuple):
    """Distinct rows of the curved features, shuffled alike whatever their order."""

    values: Floats
    """(n, c)"""
    weight: Floats
    ends: Floats
    """(c, 2) the smallest and largest of all the rows."""
    n_rows: float

    @classmethod
    def of(cls, x: Floats, features: Ints, count: Floats | None = None) -> "Sample":
        ends = np.stack([x.min(axis=0), x.max(axis=0)], axis=1)[features]
        generator, key = np.random.default_rng(0), np.zeros(len(x))
        for j, (low, high) in zip(features, ends, strict=True):
            key += (x[:, j] - low) * (generator.standard_normal() / (high - low or 1))
        _, first, which = np.unique(key, return_index=True, return_inverse=True)
        taken, weight = generator.permutation(len(first))[:_SAMPLE_ROWS], np.bincount(which, count)
        return cls(
            x[np.ix_(first[taken], features)], 1.0 * weight[taken], ends, float(weight.sum())
        )


class WholeTasks(NamedTuple):
    """The rows of some tasks."""

    values: Floats
    task: Ints
    weight: Floats


@dataclass(frozen=True)
class Basis:
    """Over c of the encoded features. The j-th has the knots from ``starts[j]`` on."""

    features: Ints
    """(c,)"""
    starts: Ints
    """(c + 1,)"""
    knots: Floats
    """Increasing within a feature, from its smallest value to its largest."""
    ranks: Floats
    """Each knot's place, as the kernels see it: half-way between its rank and its value."""
    centres: Floats
    """(k, c) this and the next are the shared kernel's."""
    scales: Floats | None
    mixing: Floats
    """(k + c, r) from its value at each centre, and each feature's place in its range, to columns
    of unit prior variance, less their lines."""
    task_kernel: Kernel | None
    """``None`` in files of format 2, where the tasks' columns are the shared kernel's too."""
    own_mixing: Floats
    """(k + c, o) the same for that one, to the columns on which each task has coefficients."""
    own_mean: Floats
    """(o,) taken from those."""

    @classmethod
    def of(cls, sample: Sample, features: Ints) -> "Basis":
        """With ramps, and still without kernels."""
        values, weight, ends, n_rows = sample
        bent = ((values > ends[:, 0]) & (values < ends[:, 1])).any(axis=0).sum()
        n_ramps = max(int(min(1.2 * n_rows ** (1 / 3), _RAMPS, _ALL_RAMPS / max(bent, 1))), 3)
        found = [_knots(v, weight, a, b, n_ramps) for v, (a, b) in zip(values.T, ends, strict=True)]
        starts = np.cumsum([0, *(len(knots) for knots, _ in found)])
        knots, ranks = map(np.concatenate, zip(*found, strict=True))
        kernel, none = Kernel(values[:0], np.ones(len(features))), np.zeros((len(features), 0))
        return cls(
            features,
            starts,
            knots,
            ranks,
            values[:0],
            kernel.scales,
            none,
            kernel,
            none,
            np.zeros(0),
        )

    def _kernel(self, sample: Sample, scales: Floats, signal: float) -> Kernel:
        """``signal`` is its variance over the noise's, times the rows that share a function."""
        most = int(np.clip(len(sample.values) // _ROWS_A_CENTRE, 10, _CENTRES))
        places = self.places(sample.values[:_KERNEL_ROWS])
        return Kernel.of(places, scales, most, float(np.clip(1 / signal, 1e-9, 0.1)))

    def with_shared_kernel(self, sample: Sample, scales: Floats, signal: float) -> "Basis":
        kernel = self._kernel(sample, scales, signal)
        mixing, values = kernel.whitening(), sample.values[:_KERNEL_ROWS]
        share = sample.weight[:_KERNEL_ROWS] / sample.weight[:_KERNEL_ROWS].sum()
        # What is straight belongs to the lines, whose slopes would otherwise come out too small.
        columns, lines = kernel(self.places(values)), self._within(values)
        # The line of a feature that a row or two have would be those rows' kernel columns.
        varied = np.minimum((lines > 0).sum(axis=0), (lines < 1).sum(axis=0))
        lines = lines * (varied >= min(NEIGHBOURS, len(lines) // 4))
        weighted = (lines - share @ lines).T * share
        gram = weighted @ lines
        gram += np.diag(_LINE_RIDGE * np.diagonal(gram) + 1e-12)
        mixing = np.vstack([mixing, -np.linalg.solve(gram, weighted @ columns @ mixing)])
        return replace(self, centres=kernel.centres, scales=scales, mixing=mixing)

    def with_task_kernel(
        self, sample: Sample, scales: Floats, signal: float, within: WholeTasks
    ) -> "Basis":
        """Its main directions within tasks."""
        kernel = self._kernel(sample, scales, signal)
        task, weight = within.task, within.weight / within.weight.sum()
        columns = kernel(self.places(within.values)) @ (mixing := kernel.whitening())
        sizes = np.bincount(task, weight)
        table = (
            columns - (sum_by(task, columns, len(sizes), weight) / (sizes + 1e-300)[:, None])[task]
        )
        table *= np.sqrt(weight)[:, None]
        eigen, vectors = np.linalg.eigh(table.T @ table)
        turn = vectors[:, np.flatnonzero(eigen * signal > _FAINT)[::-1][:_TASK_COLUMNS]]
        if not turn.size:
            return self
        mixing = np.pad(mixing @ turn, [(0, len(self.features)), (0, 0)])
        return replace(
            self, task_kernel=kernel, own_mixing=mixing, own_mean=weight @ columns @ turn
        )

    def with_drawn_centres(self) -> "Basis":
        """Nearly the same columns, for centres that are training rows as those of 0.1.0 were.

        The seed of the new ones is made of the old ones, so it is gone with them.
        """
        if not (k := len(old := self.centres)) or self.scales is not None:
            return self
        generator = np.random.default_rng([*sha256(old.tobytes()).digest()])
        kernel, turn = self.kernels[1].redrawn(generator, self._ends(self.ranks))
        mixing, own = (np.vstack([turn @ v[:k], v[k:]]) for v in (self.mixing, self.own_mixing))
        return replace(self, centres=kernel.centres, mixing=mixing, own_mixing=own)

    @property
    def kernels(self) -> tuple[Kernel, Kernel]:
        """The tasks' and the shared one."""
        shared = Kernel(self.centres, self.scales)
        return self.task_kernel or shared, shared

    def span(self, position: int) -> slice:
        return slice(self.starts[position], self.starts[position + 1])

    def quantiles(self, position: int) -> Floats:
        """Where a feature's knots lie among its rows, up to a shift and a factor."""
        knots, places = self.knots[self.span(position)], self.ranks[self.span(position)]
        if self.scales is None:
            return places
        # This undoes ``_placed``.
        return np.append(0, np.cumsum(np.square(np.diff(places)) / np.diff(knots) * np.ptp(knots)))

    @property
    def n_own(self) -> int:
        return len(self.own_mean)

    @cached_property
    def ramps(self) -> dict[int, slice]:
        """The columns of each feature that has any, by position. Two values only make a line."""
        sizes = np.diff(self.starts) - 1
        stops = (self.n_own + np.cumsum(sizes * (sizes > 1))).tolist()
        return {j: slice(stops[j] - n, stops[j]) for j, n in enumerate(sizes.tolist()) if n > 1}

    @cached_property
    def smooth(self) -> slice:
        """The kernel's columns."""
        start = max((span.stop for span in self.ramps.values()), default=self.n_own)
        return slice(start, start + self.mixing.shape[1])

    @property
    def width(self) -> int:
        return int(self.smooth.stop)

    @cached_property
    def blocks(self) -> Ints:
        """(m,) columns with one number share a variance. The features' ramps are numbered first."""
        blocks = np.full(self.width, len(self.ramps))
        for number, span in enumerate(self.ramps.values()):
            blocks[span] = number
        blocks[self.smooth] += 1
        return np.unique(blocks, return_inverse=True)[1]

    def _ends(self, values: Floats) -> Floats:
        """(2, c) at each feature's first knot and its last."""
        return values[np.stack([self.starts[:-1], self.starts[1:] - 1])]

    def _within(self, values: Floats) -> Floats:
        """(n, c) the curved features' ``values`` from 0 to 1 across their ranges."""
        low, high = self._ends(self.knots)
        return np.clip((values - low) / np.where(high > low, high - low, np.inf), 0, 1)

    def _interpolated(
        self, x: Floats, features: Ints, places: Floats, heights: Floats | None = None
    ) -> tuple[Floats, Floats]:
        heights = np.zeros((len(places), 0)) if heights is None else heights
        found = np.empty((len(x), len(features))), np.empty((len(x), heights.shape[1]))
        loop = interpolate.for_steps(len(x) * len(self.knots))
        loop(x, features, self.starts, self.knots, places, heights, *found)
        return found

    def places(self, values: Floats) -> Floats:
        """(n, c) the kernels' coordinates of the curved features' ``values`` (n, c)."""
        return self._interpolated(values, np.arange(len(self.features)), self.ranks)[0]

    @cached_property
    def _position(self) -> Ints:
        """(knots,) of each one's feature."""
        return np.repeat(np.arange(len(self.features)), np.diff(self.starts))

    def columns(self, x: Floats) -> Floats:
        """(n, m) for rows (n, d): the tasks' own, the ramps, then the shared kernel's."""
        result, c = np.empty((len(x), self.width)), len(self.features)
        lower = [np.arange(*self.starts[j : j + 2] - [0, 1]) for j in self.ramps]
        lower_knot, numbers = (
            np.concatenate([self.starts[:0], *lower]),
            np.arange(1.0 * len(self.knots)),
        )
        spans = slice(self.n_own), self.smooth

        def fill(rows: slice) -> None:
            values, steps = (
                x[rows][:, self.features],
                self._interpolated(x[rows], self.features, numbers)[0],
            )
            ramps = steps.take(self._position[lower_knot], axis=1) - lower_knot
            ramps.clip(0, 1, out=result[rows, self.n_own : self.smooth.start])
            places, within = self.places(values), self._within(values)
            for span, kernel, mixing in zip(
                spans, self.kernels, (self.own_mixing, self.mixing), strict=True
            ):
                result[rows, span] = kernel(places) @ mixing[:-c] + within @ mixing[-c:]
            result[rows, : self.n_own] -= self.own_mean

        parallel_each(fill, self._chunks(len(x)))
        return result

    def times(self, x: Floats, coef: Floats) -> tuple[Floats, Floats]:
        """``columns(x) @ coef`` for ``coef`` (m, q), and the tasks' own columns (n, o)."""
        c, o, pull = len(self.features), self.n_own, self.mixing @ coef[self.smooth]
        # The ramps and the lines that the kernels' columns lack are known by their heights.
        low, high = self._ends(self.knots)[:, self._position]
        within = (self.knots - low) / np.where(high > low, high - low, np.inf)
        heights = within[:, None] * np.hstack([self.own_mixing[-c:], pull[-c:]])[self._position]
        for j, span in self.ramps.items():
            heights[self.span(j)][1:, o:] += coef[span].cumsum(axis=0)
        own, result = np.empty((len(x), o)), np.empty((len(x), coef.shape[1]))
        task_kernel, shared_kernel = self.kernels

        def fill(rows: slice) -> None:
            places, total = self._interpolated(x[rows], self.features, self.ranks, heights)
            own[rows] = task_kernel(places) @ self.own_mixing[:-c] + total[:, :o] - self.own_mean
            result[rows] = shared_kernel(places) @ pull[:-c] + total[:, o:] + own[rows] @ coef[:o]

        parallel_each(fill, self._chunks(len(x)))
        return result, own

    def _chunks(self, n_rows: int) -> list[slice]:
        step = max(_CACHED_CELLS // max(len(self.mixing), 1), 256)
        return [slice(start, start + step) for start in range(0, n_rows, step)]


def _knots(
    values: Floats, weight: Floats, low: float, high: float, n_ramps: int
) -> tuple[Floats, Floats]:
    """Knots from ``low`` to ``high``, and their coordinates for the kernel."""
    distinct, which = np.unique(np.append(values, [low, high]), return_inverse=True)
    mass = np.bincount(which[:-2], weight, len(distinct)) / weight.sum()
    rank = np.cumsum(mass) - mass / 2
    if len(distinct) <= 2:
        return distinct, np.arange(len(distinct)) * 0.5
    if len(distinct) <= n_ramps + 1:
        return distinct, _placed(distinct, rank)
    # Knots crowd towards the ends, where a skewed feature covers most of its range.
    even = np.linspace(0, 1, n_ramps + 1)[1:-1]
    shares = (even + 2 * np.sin(np.pi / 2 * even) ** 2) / 3
    inner = np.searchsorted(np.cumsum(mass), shares + 1e-9).clip(1, len(distinct) - 2)
    taken = np.unique([0, *inner, len(distinct) - 1])
    return distinct[taken], _placed(distinct[taken], rank[taken])


def _placed(knots: Floats, rank: Floats) -> Floats:
    """From 0 to 1. A step is the geometric mean of its width and its share of the rows."""
    places = np.append(0, np.sqrt(np.diff(knots) * np.diff(rank)).cumsum())
    return places / places[-1]
