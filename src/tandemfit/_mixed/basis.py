"""Orthonormal columns in place of a design's own, so that no fit depends on units or origins."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from tandemfit._engine.arrays import Bools, Floats

_REDUNDANT = 1e-7
"""A column is redundant if those before it leave less than this share of its norm, as in lme4."""


@dataclass(frozen=True)
class Basis:
    """X[:, kept] @ change has columns of mean square 1, and they are orthogonal."""

    kept: Bools
    change: Floats
    """(p, p) upper triangular."""
    aliases: Floats
    """(p, P - p) X[:, kept] @ aliases is X[:, ~kept]."""

    @classmethod
    def of(cls, x: Floats) -> "Basis":
        n, width = x.shape
        upper = np.triu(lapack.dgeqrf(x, lwork=64 * width)[0][:width]) / np.sqrt(n)
        # With an intercept in front, the first row holds the columns' means.
        centred = _norms(upper[int((x[:, 0] == 1).all()) :])
        least = np.maximum(_REDUNDANT * centred, 1e-12 * _norms(upper))
        kept = np.ones(width, bool)
        if n < width or (np.abs(upper.diagonal()) <= least).any():
            axes = np.zeros((len(upper), 0))
            for place, column in enumerate(upper.T):
                rest = column - axes @ (column @ axes)
                rest -= axes @ (rest @ axes)
                kept[place] = (size := np.linalg.norm(rest)) > least[place]
                axes = np.column_stack([axes, rest / size]) if kept[place] else axes
            upper = axes.T @ upper
        if not kept.any():
            return cls(kept, np.zeros((0, 0)), upper)
        change = lapack.dtrtri(np.triu(upper[:, kept]))[0]
        aliases, sizes = change @ upper[:, ~kept], _norms(upper)
        # Left in, rounding would pass for a real part of a column in far larger units.
        aliases[np.abs(aliases) * sizes[kept, None] < least[~kept] / 100] = 0
        return cls(kept, change, aliases)

    def applied(self, x: Floats) -> Floats:
        return (x if self.kept.all() else x[:, self.kept]) @ self.change


def _norms(columns: Floats) -> Floats:
    return np.hypot.reduce(columns, axis=0, initial=0)
