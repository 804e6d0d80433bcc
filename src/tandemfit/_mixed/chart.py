"""Unconstrained coordinates for a block-diagonal covariance, centred on a point of the search.

With Σ = U diag(d²) Uᵀ and d descending, nearby covariances are ΛΛᵀ for Λ = U(diag(d) + T), T being
lower triangular. A variance of zero or a correlation of one is then an ordinary stationary point,
which Newton's method reaches as quickly as any other. Row i of T is measured in √(dᵢ² + unit²), the
error of a level's own estimate, so a step of 1 is a long one in any direction and at any scale.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats

_FLOOR = 1e-6
"""In units. Criteria are evaluated with no d below it, so that Λ has an inverse."""
_ZERO = 1e-3
"""In units. A d below it adds a millionth to a level's variance, and is taken as none."""


@dataclass(frozen=True)
class Root:
    """Λ = U diag(d)."""

    axes: Floats
    """(m, m) U, block diagonal."""
    std_devs: Floats
    """(m,) d"""
    floor: Floats

    @cached_property
    def matrix(self) -> Floats:
        return self.axes * np.maximum(self.std_devs, self.floor)

    @cached_property
    def inverse(self) -> Floats:
        return (self.axes / np.maximum(self.std_devs, self.floor)).T

    def corner(self, size: int) -> "Root":
        return Root(self.axes[:size, :size], self.std_devs[:size], self.floor[:size])


@dataclass(frozen=True)
class Blocks:
    """Which of the m effects may be correlated."""

    slices: tuple[slice, ...]
    unit: Floats
    """(m,) about the standard error of one level's estimate, were it not shrunk."""

    @cached_property
    def entries(self) -> tuple[list[int], list[int]]:
        """The rows and columns of the k free entries."""
        pairs = [
            (row, column)
            for block in self.slices
            for row in range(block.start, block.stop)
            for column in range(block.start, row + 1)
        ]
        return [row for row, _ in pairs], [column for _, column in pairs]

    def root(self, matrix: Floats) -> Root:
        """The same covariance as that of any block-diagonal Λ."""
        axes, std_devs = np.eye(len(matrix)), np.abs(matrix.diagonal())
        for block in self.slices:
            if block.stop - block.start > 1:
                axes[block, block], std_devs[block], _ = np.linalg.svd(matrix[block, block])
        return Root(axes, std_devs, _FLOOR * self.unit)

    def snapped(self, root: Root) -> Root:
        """With negligible standard deviations made zero; the same object if there are none."""
        std_devs = np.where(root.std_devs < _ZERO * self.unit, 0, root.std_devs)
        return root if (std_devs == root.std_devs).all() else Root(root.axes, std_devs, root.floor)


class Chart:
    """Λ(x) = origin + Σₖ xₖ basisₖ."""

    def __init__(self, blocks: Blocks, root: Root) -> None:
        rows, columns = blocks.entries
        self._sized = root.axes * np.hypot(root.std_devs, blocks.unit)
        self.origin = root.axes * root.std_devs
        self.basis = np.zeros((len(rows), *self.origin.shape))
        self.basis[np.arange(len(rows)), :, columns] = self._sized.T[rows]
        self._flat = self.basis.reshape(len(rows), self.origin.size)

    def at(self, x: Floats) -> Floats:
        return self.origin + (x @ self._flat).reshape(self.origin.shape)

    def gradient(self, x: Floats, by_covariance: Floats) -> Floats:
        """(k,) from the symmetric (m, m) derivative in Σ."""
        return 2 * self._flat @ (by_covariance @ self.at(x)).ravel()

    def curvature(self, by_covariance: Floats) -> Floats:
        """(k, k) the part of the Hessian that comes from Σ's being quadratic in x."""
        return 2 * self._flat @ (by_covariance @ self.basis).reshape(self._flat.shape).T

    def tangents(self) -> Floats:
        """(k, m, m) the derivatives of Σ at the origin."""
        half = self.basis @ self.origin.T
        return half + half.mT

    def directions(self) -> Floats:
        """(k, m, m) changes of Σ that span all the free ones, even where a variance is zero."""
        half = self.basis @ self._sized.T
        return half + half.mT
