"""Matérn's kernel of smoothness 3/2, and Nyström's few columns that stand in for it.

At a distance r it is (1 + r) e^−r. With C its values among k centres, the columns
k(x, centres) C^−½ under independent priors of unit variance have the kernel as their covariance,
exactly so among the centres.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats
from tandemfit._engine.kernels.curves import matern_in_place

NEIGHBOURS = 5
"""A centre is the mean of so many distinct rows, for a model must hold none of them."""
_CANDIDATES = 2
"""For each centre that may be kept."""


@dataclass(frozen=True)
class Kernel:
    centres: Floats
    """(k, c) places, times the scales."""
    scales: Floats | None
    """(c,) one over each length scale. Files of format 2 have none, and the kernel e^−r²."""

    @classmethod
    def of(cls, places: Floats, scales: Floats, most: int, tolerance: float) -> "Kernel":
        """With at ``most`` so many centres among the shuffled ``places`` (n, c).

        A pivoted Cholesky factor takes them in turn, each by chance in proportion to the variance
        that the others leave it, until none is left more than about ``tolerance``.
        """
        found = _neighbourhoods(places * scales, _CANDIDATES * most)
        # No two are equally lucky, or rounding would decide between them.
        draws = np.random.default_rng(0).exponential(size=len(found))
        luck = np.maximum(draws, 0.1 + 1e-3 * draws) ** -0.5
        gram = matern(squared_distances(found, found))[0] * luck * luck[:, None]
        _, order, rank, _ = scipy.linalg.lapack.dpstrf(gram, tol=tolerance, overwrite_a=1)
        return cls(found[order[: min(rank, most)] - 1], scales)

    def scaled(self, places: Floats) -> Floats:
        return places if self.scales is None else places * self.scales

    def at(self, squares: Floats) -> Floats:
        """At squared distances, which are overwritten."""
        if self.scales is None:
            return np.exp(-squares)
        squares = np.ascontiguousarray(squares)
        matern_in_place.for_steps(squares.size)(squares.reshape(-1), np.empty(0))
        return squares

    def __call__(self, places: Floats) -> Floats:
        """(n, k)"""
        return self.at(squared_distances(self.scaled(places), self.centres))

    def whitening(self) -> Floats:
        """(k, r) C^−½, its smoothest column first."""
        eigen, vectors = np.linalg.eigh(self.at(squared_distances(self.centres, self.centres)))
        kept = np.flatnonzero(eigen > 1e-10 * eigen[-1])[::-1]
        return vectors[:, kept] / np.sqrt(eigen[kept])

    def redrawn(self, generator: np.random.Generator, ends: Floats) -> tuple["Kernel", Floats]:
        """With normal draws for centres, and the map (k', k) that gives nearly the same columns.

        This is for centres that are training rows. ``ends`` (2, c) bound the places.
        """
        old, k, mean = self.centres, len(self.centres), self.centres.mean(axis=0)
        new = replace(
            self, centres=mean + generator.normal(size=(3 * k, k)) @ (old - mean) / k**0.5
        )
        # Probes take each coordinate from one of two rows, and lie about them.
        pairs = old[generator.integers(k, size=(2, 20 * k))]
        probes = np.where(generator.random(pairs.shape[1:]) < 0.7, pairs[0], pairs[1])
        probes += generator.normal(size=probes.shape) * 0.3 * old.std(axis=0)
        probes = np.vstack([old, probes.clip(*ends)])
        return new, np.linalg.lstsq(new(probes), self(probes), rcond=1e-8)[0]


def squared_distances(a: Floats, b: Floats) -> Floats:
    """(n, k) between rows (n, c) and rows (k, c)."""
    left = np.column_stack([a, np.square(a).sum(axis=1), np.ones(len(a))])
    right = np.column_stack([-2 * b, np.ones(len(b)), np.square(b).sum(axis=1)])
    return left @ right.T


def matern(squares: Floats) -> tuple[Floats, Floats]:
    """The kernel at squared distances, which are overwritten; and e^−r, its slope in −r² / 2."""
    slope = np.empty_like(squares)
    matern_in_place(squares.reshape(-1), slope.reshape(-1))
    return squares, slope


def _neighbourhoods(places: Floats, n: int) -> Floats:
    """The means of the rows that are nearest to each of the first ``n``."""
    # Rounding must not decide between rows that are equally far.
    keys = squared_distances(places[:n], places)
    keys += 1e-4 * keys.mean() * np.random.default_rng(0).random(len(places))
    size = int(np.clip(len(places) // 4, 2, NEIGHBOURS))
    return places[np.argpartition(keys, size - 1, axis=1)[:, :size]].mean(axis=1)
