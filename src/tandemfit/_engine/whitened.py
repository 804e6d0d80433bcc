"""A block's pseudo-rows times L⁻¹, for the two shapes that L takes."""

from contextlib import suppress
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import Block, squared_norm
from tandemfit._engine.kernels.arrows import whiten_arrows
from tandemfit._engine.kernels.triangles import invert_factors, multiply_lower

_CANCELS = 1e3
_WORK_FOR_LAPACK = 200_000
"""A few large matrices leave most lanes idle, and overflow the cache."""


class Spread(Protocol):
    """The shared coefficients' posterior covariance S⁻¹, and a root of it."""

    @property
    def spread(self) -> Floats: ...
    @property
    def covariance(self) -> Floats: ...


def right_multiply(stack: Floats, matrix: Floats) -> Floats:
    """``stack @ matrix`` as one large product, which is quicker than a batch of small ones."""
    if matrix.ndim == 3:
        return stack @ matrix
    rows = stack.reshape(stack.shape[0] * stack.shape[1], stack.shape[2])
    return (rows @ matrix).reshape(*stack.shape[:2], matrix.shape[1])


def inverse_factors(loaded: Floats, scale: Floats | None = None) -> Floats:
    """L⁻¹ (B, K, K), from a root (B, K, ·) of ZΩZᵀ, or one whose columns lack a ``scale``."""
    b, k, m = loaded.shape
    if k * k * (k + m) > _WORK_FOR_LAPACK * b:
        # Only the kernel survives a variance so large that I is lost to rounding.
        with suppress(np.linalg.LinAlgError):
            return _one_by_one(loaded if scale is None else loaded * scale)
    inverse = np.empty((b, k, k))
    invert_factors(loaded, np.ones(loaded.shape[2]) if scale is None else scale, inverse)
    return inverse


def _one_by_one(loaded: Floats) -> Floats:
    matrices = loaded @ loaded.mT
    diagonal = np.einsum("bkk->bk", matrices)
    diagonal += 1 + 1e-14 * diagonal
    lower = np.linalg.cholesky(matrices)
    for own in lower:
        own.T[...] = scipy.linalg.lapack.dtrtri(own.T, overwrite_c=True)[0]
    return lower


class Whitened:
    """Below, W is ``design`` and K = k + 1."""

    design: Floats
    """(B, K, 1 + d)"""
    response: Floats
    """(B, K, q)"""
    pivots: Floats
    """(B, K) the diagonal of L⁻¹."""
    below: Floats
    """(B, R, K) the last R rows of L⁻¹, read left of its diagonal. The others have only that."""

    def inverse(self) -> Floats:
        """(B, K, K)"""
        b, n = self.pivots.shape
        matrix = np.zeros((b, n, n))
        matrix[:, n - self.below.shape[1] :] = self.below
        matrix.reshape(b, n * n)[:, :: n + 1] = self.pivots
        return matrix

    @property
    def narrow(self) -> Floats:
        """W, or fewer columns that have its intercept's first, and its products among the rest."""
        return self.design

    def times(self, matrix: Floats) -> Floats:
        """W matrix, (B, K, c)."""
        return right_multiply(self.design, matrix)

    def through(self, posterior: Spread) -> Floats:
        """Some Y (B, K, ·) with YYᵀ = W S⁻¹ Wᵀ."""
        return self.times(posterior.spread)

    def products(
        self, basis: Floats | None, kept: Bools | slice = slice(None)
    ) -> tuple[Floats, Floats]:
        """WᵀW and Wᵀ response, summed over the ``kept`` tasks, with W in a ``basis`` if given."""
        design = self.design[kept] if basis is None else right_multiply(self.design[kept], basis)
        rows = design.reshape(-1, design.shape[2])
        cross = rows.T @ self.response[kept].reshape(len(rows), self.response.shape[2])
        return rows.T @ rows, cross

    def pull(self, vectors: Floats) -> Floats:
        """vᵀW (B, c, 1 + d) for vectors (B, K, c)."""
        return vectors.mT @ self.design


class Triangle(Whitened):
    """L⁻¹ is any lower triangle."""

    def __init__(self, block: Block, inverse: Floats) -> None:
        self.below, self.pivots = inverse, np.ascontiguousarray(inverse.diagonal(0, 1, 2))
        self.design, self.response = np.empty(block.design.shape), np.empty(block.response.shape)
        multiply_lower(inverse, block.design, block.response, self.design, self.response)


class Arrow(Whitened):
    """L⁻¹ is diagonal but for its last row. ``variances`` (2, B): the slopes', the intercept's."""

    def __init__(self, block: Block, variances: Floats) -> None:
        self.design = self._whiten(block.design, block, variances)

    def _whiten(self, design: Floats, block: Block, variances: Floats) -> Floats:
        white, self.response = np.empty(design.shape), np.empty(block.response.shape)
        self.pivots, last = np.empty(design.shape[:2]), np.empty(design.shape[:2])
        results = self.pivots, last, white, self.response
        whiten_arrows(design, block.response, block.eigen, variances, *results)
        self.below = last[:, None]
        return white


class SparseArrow(Arrow):
    """The directions are worked on within the block's support. Only the mean's row is dense."""

    def __init__(self, block: Block, variances: Floats) -> None:
        assert block.support is not None
        self._narrow, self._support = self._whiten(block.narrow, block, variances), block.support
        self._directions, beyond = self._narrow[:, :-1, 1:-1], block.narrow[:, -1, -1:]
        self._mean = block.design[:, -1] * (self._narrow[:, -1, -1:] / np.where(beyond, beyond, 1))
        self._mean[:, 0] = self._narrow[:, -1, 0]
        np.put_along_axis(self._mean, self._support, self._narrow[:, -1, 1:-1], axis=1)

    @property
    def narrow(self) -> Floats:
        return self._narrow

    @cached_property
    def design(self) -> Floats:  # type: ignore[override]
        return np.concatenate([self._widened(self._directions), self._mean[:, None]], axis=1)

    def _widened(self, rows: Floats) -> Floats:
        result = np.zeros((*rows.shape[:2], self._mean.shape[1]))
        np.put_along_axis(result, self._support[:, None], rows, axis=2)
        return result

    def times(self, matrix: Floats) -> Floats:
        result = np.empty((*self.pivots.shape, matrix.shape[1]))
        np.matmul(self._directions, matrix[self._support], out=result[:, :-1])
        result[:, -1] = self._mean @ matrix
        return result

    def through(self, posterior: Spread) -> Floats:
        covariance, own = posterior.covariance, self._directions
        # The product is at most I. Under a vague prior it is what is left of much larger terms.
        if covariance.diagonal().max() * squared_norm(self._narrow).max() > _CANCELS:
            return super().through(posterior)
        n, by_mean = self.pivots.shape[1], self._mean @ covariance
        lower = np.zeros((len(own), n, n))
        lower[:, :-1, :-1] = own @ covariance.take(self._places()) @ own.mT
        lower[:, -1, :-1] = np.vecdot(own, np.take_along_axis(by_mean, self._support, 1)[:, None])
        lower[:, -1, -1] = np.vecdot(by_mean, self._mean)
        return np.linalg.cholesky(lower + 1e-14 * _CANCELS * np.eye(n))

    def _places(self, kept: Bools | slice = slice(None)) -> Ints:
        """(B, c, c) where the pairs of a task's columns lie in a flat (1 + d, 1 + d) matrix."""
        return self._support[kept, :, None] * self._mean.shape[1] + self._support[kept, None]

    def products(
        self, basis: Floats | None, kept: Bools | slice = slice(None)
    ) -> tuple[Floats, Floats]:
        if basis is not None:
            rows = self.times(basis)[kept].reshape(-1, basis.shape[1])
            return rows.T @ rows, basis.T @ self.pull(self.response)[kept].sum(axis=0).T
        own, means = self._directions[kept], self._mean[kept]
        gram = means.T @ means.copy()  # with so few rows, quicker than the symmetric product
        np.add.at(gram.reshape(-1), self._places(kept).ravel(), (own.mT @ own).ravel())
        return gram, self.pull(self.response)[kept].sum(axis=0).T

    def pull(self, vectors: Floats) -> Floats:
        along = self._widened(vectors[:, :-1].mT @ self._directions)
        return along + vectors[:, -1:].mT * self._mean[:, None]
