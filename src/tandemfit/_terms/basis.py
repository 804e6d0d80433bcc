"""The columns of which shared curves are made. They depend on the features alone, never on y.

Each feature's *ramps* rise from 0 to 1 between neighbouring quantiles, so equal penalties make its
curve a random walk in the feature's rank. The *kernel* columns are a Nyström map of a Gaussian
kernel on all the ranks together, and carry the interactions. A few combinations of those are
the tasks' *own* columns, on which each task may bend the shared curves. All are flat beyond the
last knot.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.statistics import sum_by

_SAMPLE_ROWS, _LINE_ROWS = 20_000, 4000
_LINE_RIDGE = 0.01
_RAMPS, _ALL_RAMPS = 20, 300
_CENTRES = 200
_NEIGHBOURS = 5
"""A centre is the mean of so many distinct rows, for a model must hold none of them."""
_OWN_COLUMNS = 12
_OWN_SIZE = 0.3
"""The first own column's spread within tasks, beside a scaled feature's 1."""
_WIDTH = 0.5
"""The kernel falls to 1/e at this share of the mean squared distance between rows."""
_SMALLEST_EIGEN = 1e-6
_BAND_RATIO = 30.0
"""Kernel columns share a variance while their eigenvalues lie within this ratio. Learning one for
each band stands in for a search over the kernel's width."""
_CACHED_CELLS = 1 << 18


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
    """Each knot's coordinate for the kernel."""
    centres: Floats
    """(k, c) in those coordinates."""
    mixing: Floats
    """(k + c, r) from the ``raw`` columns to ones of unit prior variance, less their lines."""

    own_mixing: Floats
    """(k + c, o) the same for the columns on which each task has coefficients of its own."""
    own_mean: Floats
    """(o,) taken from those."""

    @classmethod
    def of(cls, x: Floats, features: Ints, count: Floats | None = None) -> "Basis":
        """For rows (n, d), without columns of the tasks' own."""
        values, weight = _distinct_rows(x, features, count)
        n_rows = len(x) if count is None else float(count.sum())
        ends = np.stack([x.min(axis=0), x.max(axis=0)], axis=1)[features]
        bent = ((values > ends[:, 0]) & (values < ends[:, 1])).any(axis=0).sum()
        n_ramps = max(int(min(1.2 * n_rows ** (1 / 3), _RAMPS, _ALL_RAMPS / max(bent, 1))), 3)
        found = [_knots(v, weight, a, b, n_ramps) for v, (a, b) in zip(values.T, ends, strict=True)]
        starts = np.cumsum([0, *(len(knots) for knots, _ in found)])
        knots, ranks = map(np.concatenate, zip(*found, strict=True))
        none = np.zeros((len(features), 0))
        plain = cls(features, starts, knots, ranks, values[:0], none, none, np.zeros(0))
        places = plain.places(values)
        spread = weight @ np.square(places - weight @ places / weight.sum()) / weight.sum()
        if len(values) < 3:
            return plain
        scale = (2 * _WIDTH * spread.sum()) ** -0.5
        n_centres = int(min(max(3 * n_rows**0.45, 10), _CENTRES))
        centres = _neighbourhoods(places[:_LINE_ROWS], n_centres) * scale
        eigen, vectors = np.linalg.eigh(_kernel(centres, centres))
        kept = np.flatnonzero(eigen > _SMALLEST_EIGEN * eigen[-1])[::-1]
        mixing = vectors[:, kept] / np.sqrt(eigen[kept])
        # What is straight belongs to the lines, whose slopes would otherwise come out too small.
        values, share = values[:_LINE_ROWS], weight[:_LINE_ROWS] / weight[:_LINE_ROWS].sum()
        basis = replace(plain, ranks=ranks * scale, centres=centres)
        kernel, lines = np.split(basis.raw(values), [len(centres)], axis=1)
        # The line of a feature that a row or two have would be those rows' kernel columns.
        varied = np.minimum((lines > 0).sum(axis=0), (lines < 1).sum(axis=0))
        lines = lines * (varied >= min(_NEIGHBOURS, len(lines) // 4))
        weighted = (lines - share @ lines).T * share
        gram = weighted @ lines
        gram += np.diag(_LINE_RIDGE * np.diagonal(gram) + 1e-12)
        mixing = np.vstack([mixing, -np.linalg.solve(gram, weighted @ kernel @ mixing)])
        return replace(basis, mixing=mixing, own_mixing=mixing[:, :0])

    def with_own(self, x: Floats, task: Ints, weight: Floats) -> "Basis":
        """Add the kernel's main directions among those that a line for each task cannot follow."""
        sizes = np.bincount(task, weight)
        n_own = int(min(sizes @ sizes / sizes.sum() / 2, _OWN_COLUMNS))
        # Among features of two values there is no curve to bend, only aliases of the slopes.
        if not n_own or not self.ramps or not len(self.centres):
            return self
        kernel = self.raw(x[:, self.features]) @ self.mixing
        table = np.hstack([(x - x[0]) / (np.ptp(x, axis=0) + 1e-300), kernel])
        table -= (sum_by(task, table, len(sizes), weight) / (sizes + 1e-300)[:, None])[task]
        table *= np.sqrt(weight / weight.sum())[:, None]
        gram, d = table.T @ table, x.shape[1]
        straight = np.linalg.solve(gram[:d, :d] + 1e-10 * np.eye(d), gram[:d, d:])
        eigen, vectors = np.linalg.eigh(gram[d:, d:] - gram[d:, :d] @ straight)
        kept = np.flatnonzero(eigen > max(1e-4 * eigen[-1], 1e-7))[::-1][:n_own]
        turn = vectors[:, kept] * (_OWN_SIZE / np.sqrt(eigen[kept[:1]]))
        mean = weight @ kernel @ turn / weight.sum()
        return replace(self, own_mixing=self.mixing @ turn, own_mean=mean)

    def with_drawn_centres(self) -> "Basis":
        """Nearly the same columns, for centres that are training rows as those of 0.1.0 were.

        The new ones are normal draws with the old ones' covariance. Their seed is made of the old
        ones, so it is gone with them.
        """
        if not (k := len(old := self.centres)):
            return self
        generator, mean = np.random.default_rng([*sha256(old.tobytes()).digest()]), old.mean(axis=0)
        low, high = self.ranks[self.starts[:-1]], self.ranks[self.starts[1:] - 1]
        centres = mean + generator.normal(size=(3 * k, k)) @ (old - mean) / np.sqrt(k)
        # Probes take each coordinate from one of two rows, and lie about them.
        pairs = old[generator.integers(k, size=(2, 20 * k))]
        probes = np.where(generator.random(pairs.shape[1:]) < 0.7, pairs[0], pairs[1])
        probes += generator.normal(size=probes.shape) * 0.3 * old.std(axis=0)
        probes = np.vstack([old, probes.clip(low, high)])
        turn = np.linalg.lstsq(_kernel(probes, centres), _kernel(probes, old), rcond=1e-8)[0]
        mixing, own = (np.vstack([turn @ v[:k], v[k:]]) for v in (self.mixing, self.own_mixing))
        return replace(self, centres=centres, mixing=mixing, own_mixing=own)

    def span(self, position: int) -> slice:
        return slice(self.starts[position], self.starts[position + 1])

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
        inverse_eigen = np.square(self.mixing[: len(self.centres)]).sum(axis=0)
        # The first column is nearly constant, and so no measure of the others.
        depth = np.log(np.maximum(inverse_eigen / inverse_eigen[:2].max(initial=1e-300), 1))
        blocks[self.smooth] += 1 + (depth // np.log(_BAND_RATIO)).astype(np.intp)
        return np.unique(blocks, return_inverse=True)[1]

    def _within(self, values: Floats) -> Floats:
        """(n, c) the curved features' ``values`` from 0 to 1 across their ranges."""
        low, high = self.knots[self.starts[:-1]], self.knots[self.starts[1:] - 1]
        return np.clip((values - low) / np.where(high > low, high - low, np.inf), 0, 1)

    def raw(self, values: Floats) -> Floats:
        """(n, k + c) the kernel at each centre, and each feature's place in its range."""
        return np.hstack([_kernel(self.places(values), self.centres), self._within(values)])

    def places(self, values: Floats) -> Floats:
        """(n, c) the kernel's coordinates of the curved features' ``values`` (n, c)."""
        low, high = self.ranks[self.starts[:-1]], self.ranks[self.starts[1:] - 1]
        result = self._within(values) * (high - low) + low
        for j in self.ramps:
            result[:, j] = np.interp(
                values[:, j], self.knots[self.span(j)], self.ranks[self.span(j)]
            )
        return result

    def ramp_columns(self, position: int, values: Floats) -> Floats:
        """(n, ramps) for one feature's ``values`` (n,)."""
        knots = self.knots[self.span(position)]
        steps = np.interp(values, knots, np.arange(len(knots)))
        return np.clip(steps[:, None] - np.arange(len(knots) - 1), 0, 1)

    def columns(self, x: Floats) -> Floats:
        """(n, m) for rows (n, d): the tasks' own, the ramps, then the kernel's."""
        result = np.empty((len(x), self.width))
        for rows in self._chunks(len(x)):
            values = x[rows][:, self.features]
            for j, span in self.ramps.items():
                result[rows, span] = self.ramp_columns(j, values[:, j])
            kernel = self.raw(values)
            result[rows, : self.n_own] = kernel @ self.own_mixing - self.own_mean
            result[rows, self.smooth] = kernel @ self.mixing
        return result

    def times(self, x: Floats, coef: Floats) -> tuple[Floats, Floats]:
        """``columns(x) @ coef`` for ``coef`` (m, c), and the tasks' own columns (n, o)."""
        pull = np.hstack([self.own_mixing, self.mixing @ coef[self.smooth]])
        found = np.empty((len(x), pull.shape[1]))
        for rows in self._chunks(len(x)):
            found[rows] = self.raw(x[rows][:, self.features]) @ pull
        own = found[:, : self.n_own] - self.own_mean
        result = found[:, self.n_own :] + own @ coef[: self.n_own]
        for j, span in self.ramps.items():
            knots = self.knots[self.span(j)]
            steps = np.interp(x[:, self.features[j]], knots, np.arange(len(knots)))
            ramp = np.minimum(steps.astype(np.intp), len(knots) - 2)
            result += (
                coef[span].cumsum(axis=0)[ramp] - (ramp + 1 - steps)[:, None] * coef[span][ramp]
            )
        return result, own

    def _chunks(self, n_rows: int) -> list[slice]:
        step = max(_CACHED_CELLS // max(len(self.centres), len(self.features), 1), 1)
        return [slice(start, start + step) for start in range(0, n_rows, step)]


def _kernel(places: Floats, centres: Floats) -> Floats:
    exponent = places @ (2 * centres.T)
    exponent -= np.square(centres).sum(axis=1)
    exponent -= np.square(places).sum(axis=1)[:, None]
    return np.exp(exponent, out=exponent)


def _neighbourhoods(places: Floats, n: int) -> Floats:
    """The means of the rows that are nearest to each of the first ``n``."""
    distances = np.square(places).sum(axis=1) - 2 * places[:n] @ places.T
    # Rounding must not decide between rows that are equally far.
    keys = np.round(distances, 7) + 1e-8 * np.arange(len(places)) / len(places)
    size = int(np.clip(len(places) // 4, 2, _NEIGHBOURS))
    return places[np.argpartition(keys, size - 1, axis=1)[:, :size]].mean(axis=1)


def _distinct_rows(x: Floats, features: Ints, count: Floats | None) -> tuple[Floats, Floats]:
    """A sample of the distinct rows, with their weights, shuffled alike whatever their order."""
    generator, key = np.random.default_rng(0), np.zeros(len(x))
    for j in features:
        column = np.ascontiguousarray(x[:, j])
        key += (column - column.min()) * (generator.standard_normal() / (np.ptp(column) or 1))
    _, first, which = np.unique(key, return_index=True, return_inverse=True)
    taken = generator.permutation(len(first))[:_SAMPLE_ROWS]
    return x[np.ix_(first[taken], features)], np.bincount(which, count)[taken].astype(float)


def _knots(
    values: Floats, weight: Floats, low: float, high: float, n_ramps: int
) -> tuple[Floats, Floats]:
    """Knots from ``low`` to ``high``, and their coordinates for the kernel."""
    distinct, which = np.unique(np.append(values, [low, high]), return_inverse=True)
    mass = np.bincount(which[:-2], weight, len(distinct)) / weight.sum()
    rank = np.cumsum(mass) - mass / 2
    if len(distinct) <= 2:
        return distinct, np.arange(len(distinct)) / 2
    if len(distinct) <= n_ramps + 1:
        return distinct, rank
    # Knots crowd towards the ends, where a skewed feature covers most of its range.
    even = np.linspace(0, 1, n_ramps + 1)[1:-1]
    shares = (even + 2 * np.sin(np.pi / 2 * even) ** 2) / 3
    inner = np.searchsorted(np.cumsum(mass), shares + 1e-9).clip(1, len(distinct) - 2)
    taken = np.unique([0, *inner, len(distinct) - 1])
    return distinct[taken], rank[taken]
