"""The columns of which shared curves are made. They depend on the features alone, never on y.

Each feature's *ramps* rise from 0 to 1 between neighbouring quantiles, so equal penalties make its
curve a random walk in the feature's rank. The *kernel* columns are a Nyström map of a Gaussian
kernel on all the ranks together, and carry the interactions. Both are flat beyond the last knot.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats, Ints

_SAMPLE_ROWS = 20_000
_MOST_RAMPS = 400
_MOST_CENTRES = 300
_WIDTH = 1.0
"""The kernel falls to 1/e at this share of the mean squared distance between rows."""
_SMALLEST_EIGEN = 1e-6
_BAND_RATIO = 30.0
"""Kernel columns share a variance while their eigenvalues lie within this ratio. Learning one for
each band stands in for a search over the kernel's width."""
_CACHED_CELLS = 1 << 18


@dataclass(frozen=True)
class Basis:
    """Over c of the encoded features. Feature j has the knots ``starts[j]`` to ``starts[j + 1]``."""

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
    """(k, r) from the kernel at the centres to columns of unit prior variance."""

    @classmethod
    def of(
        cls, x: Floats, features: Ints, count: Floats | None = None, share: float = 1
    ) -> "Basis":
        """For rows (n, d), of which one set of curves is to learn from the given ``share``."""
        values, weight = _distinct_rows(x, features, count)
        n_rows = share * (len(x) if count is None else float(count.sum()))
        ends = np.stack([[x[:, j].min(), x[:, j].max()] for j in features])
        inside = (values > ends[:, 0]) & (values < ends[:, 1])
        n_ramps = min(1.5 * n_rows ** (1 / 3), 32, _MOST_RAMPS / max(inside.any(axis=0).sum(), 1))
        found = [
            _knots(column, weight, *own, max(int(n_ramps), 3))
            for column, own in zip(values.T, ends, strict=True)
        ]
        starts = np.cumsum([0, *(len(knots) for knots, _ in found)])
        knots, ranks = map(np.concatenate, zip(*found, strict=True))
        plain = cls(features, starts, knots, ranks, values[:0], np.zeros((0, 0)))
        places = plain.places(values)
        spread = weight @ np.square(places - weight @ places / weight.sum()) / weight.sum()
        if len(values) < 3 or not spread.any():
            return plain
        scale = (2 * _WIDTH * spread.sum()) ** -0.5
        n_centres = int(min(max(6 * n_rows**0.45, 10), _MOST_CENTRES))
        centres = places[:n_centres] * scale
        eigen, vectors = np.linalg.eigh(_kernel(centres, centres))
        kept = np.flatnonzero(eigen > _SMALLEST_EIGEN * eigen[-1])[::-1]
        mixing = vectors[:, kept] / np.sqrt(eigen[kept])
        return cls(features, starts, knots, ranks * scale, centres, mixing)

    def span(self, position: int) -> slice:
        return slice(self.starts[position], self.starts[position + 1])

    @cached_property
    def ramps(self) -> dict[int, slice]:
        """The columns of each feature that has any, by position. Two values can only make a line."""
        sizes = np.diff(self.starts) - 1
        stops = np.cumsum(sizes * (sizes > 1)).tolist()
        return {j: slice(stops[j] - n, stops[j]) for j, n in enumerate(sizes.tolist()) if n > 1}

    @property
    def n_ramps(self) -> int:
        return max((span.stop for span in self.ramps.values()), default=0)

    @property
    def width(self) -> int:
        return self.n_ramps + int(self.mixing.shape[1])

    @cached_property
    def blocks(self) -> Ints:
        """(m,) columns with one number share a variance: each feature's ramps, then the bands."""
        ramps = np.repeat(
            np.arange(len(self.ramps)), [s.stop - s.start for s in self.ramps.values()]
        )
        inverse_eigen = np.square(self.mixing).sum(axis=0)
        # The first column is nearly constant, and so no measure of the others.
        depth = np.log(inverse_eigen / inverse_eigen[1:2].sum()) if len(inverse_eigen) > 1 else 0
        depth = np.broadcast_to(np.maximum(depth, 0), inverse_eigen.shape)
        band = np.unique(depth // np.log(_BAND_RATIO), return_inverse=True)[1]
        return np.concatenate([ramps, len(self.ramps) + band]).astype(np.intp)

    def places(self, values: Floats) -> Floats:
        """(n, c) the kernel's coordinates of the curved features' ``values`` (n, c)."""
        low, high = self.starts[:-1], self.starts[1:] - 1
        reach = self.knots[high] - self.knots[low]
        result = np.clip((values - self.knots[low]) / np.where(reach > 0, reach, np.inf), 0, 1)
        result = result * (self.ranks[high] - self.ranks[low]) + self.ranks[low]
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
        """(n, m) for rows (n, d): the ramps, then the kernel's."""
        result = np.empty((len(x), self.width))
        for rows in self._chunks(len(x)):
            values = x[rows][:, self.features]
            for j, span in self.ramps.items():
                result[rows, span] = self.ramp_columns(j, values[:, j])
            result[rows, self.n_ramps :] = _kernel(self.places(values), self.centres) @ self.mixing
        return result

    def times(self, x: Floats, coef: Floats) -> Floats:
        """``columns(x) @ coef`` for ``coef`` (m, q), without the columns."""
        result, pull = np.empty((len(x), coef.shape[1])), self.mixing @ coef[self.n_ramps :]
        for rows in self._chunks(len(x)):
            result[rows] = _kernel(self.places(x[rows][:, self.features]), self.centres) @ pull
        for j, span in self.ramps.items():
            values = np.ascontiguousarray(x[:, self.features[j]])
            for total, steps in zip(result.T, coef[span].T, strict=True):
                total += np.interp(values, self.knots[self.span(j)], np.append(0, steps.cumsum()))
        return result

    def _chunks(self, n_rows: int) -> list[slice]:
        step = max(_CACHED_CELLS // max(len(self.centres), len(self.features), 1), 1)
        return [slice(start, start + step) for start in range(0, n_rows, step)]


def _kernel(places: Floats, centres: Floats) -> Floats:
    exponent = places @ (2 * centres.T)
    exponent -= np.square(centres).sum(axis=1)
    exponent -= np.square(places).sum(axis=1)[:, None]
    return np.exp(exponent, out=exponent)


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
    shares = np.sin(np.linspace(0, np.pi / 2, n_ramps + 1)[1:-1]) ** 2
    inner = np.searchsorted(np.cumsum(mass), shares + 1e-9).clip(1, len(distinct) - 2)
    taken = np.unique([0, *inner, len(distinct) - 1])
    return distinct[taken], rank[taken]
