"""The curves' columns of many rows, made when they are read.

They are many times as large as the features, so a fit that seldom reads them need not keep them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._terms.basis import Basis

_ROWS_AT_ONCE = 1 << 13


@dataclass(frozen=True)
class OnDemand:
    """Stands for the array ``basis.columns(x)``."""

    basis: Basis
    x: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.x), self.basis.width

    def __getitem__(self, rows: Ints) -> Floats:
        return self.basis.columns(self.x[rows.ravel()]).reshape(*rows.shape, self.basis.width)

    def __matmul__(self, coef: Floats) -> Floats:
        found = self.basis.times(self.x, coef.reshape(len(coef), -1))[0]
        return found.reshape(len(self.x), *coef.shape[1:])

    def first(self, n: int) -> Floats:
        """The first ``n`` columns, which are among the tasks' own."""
        if not n:
            return np.zeros((len(self.x), 0))
        return self.basis.times(self.x, np.zeros((self.basis.width, 0)))[1][:, :n]

    def summed(self, weights: Any) -> Floats:
        """``weights @`` it, for sparse ``weights`` (L, n) that are stored by column."""
        total = np.zeros((weights.shape[0], self.basis.width))
        for start in range(0, len(self.x), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            some = weights[:, rows].tocsr()
            touched = np.flatnonzero(np.diff(some.indptr))
            total[touched] += some[touched] @ self.basis.columns(self.x[rows])
        return total
