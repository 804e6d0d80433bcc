"""A block's pseudo-rows times L⁻¹, for the two shapes that L takes."""

from abc import ABC, abstractmethod

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import Block, squared_norm
from tandemfit._engine.kernels.arrows import whiten_arrows
from tandemfit._engine.kernels.triangles import invert_factors

_FEW_COLUMNS = 16
"""A product with fewer costs no more than picking out a support."""


def right_multiply(stack: Floats, matrix: Floats) -> Floats:
    """``stack @ matrix`` as one large product, which is quicker than a batch of small ones."""
    rows = stack.reshape(stack.shape[0] * stack.shape[1], stack.shape[2])
    return (rows @ matrix).reshape(*stack.shape[:2], matrix.shape[1])


def inverse_factors(loaded: Floats) -> Floats:
    """L⁻¹ (B, K, K), from a root (B, K, ·) of ZΩZᵀ."""
    inverse = np.empty((*loaded.shape[:2], loaded.shape[1]))
    invert_factors(loaded, inverse)
    return inverse


class Whitened(ABC):
    """Below, W is ``design`` and K = k + 1."""

    design: Floats
    """(B, K, 1 + d)"""
    response: Floats
    """(B, K, q)"""
    pivots: Floats
    """(B, K) the diagonal of L⁻¹."""
    support: Ints | None
    """As the block's, since L⁻¹ mixes the mean's row into no other."""
    _picked: Floats | None = None

    @abstractmethod
    def inverse(self) -> Floats:
        """(B, K, K)"""

    @abstractmethod
    def inverse_squares(self) -> Floats:
        """(B, K) the squared lengths of the columns of L⁻¹."""

    @abstractmethod
    def backward(self, vectors: Floats) -> Floats:
        """L⁻ᵀv for vectors (B, K, c)."""

    @property
    def mean_row(self) -> Floats:
        return self.design[:, -1]

    def times(self, matrix: Floats) -> Floats:
        """W matrix, (B, K, c)."""
        if self.support is None or matrix.shape[1] < _FEW_COLUMNS:
            return right_multiply(self.design, matrix)
        result = np.empty((*self.pivots.shape, matrix.shape[1]))
        np.matmul(self._compact(), matrix[self.support], out=result[:, :-1])
        result[:, -1] = self.mean_row @ matrix
        return result

    def products(
        self, basis: Floats | None, kept: Bools | slice = slice(None)
    ) -> tuple[Floats, Floats]:
        """WᵀW and Wᵀ response, summed over the ``kept`` tasks, with W in a ``basis`` if given."""
        design = self.design[kept] if basis is None else right_multiply(self.design[kept], basis)
        rows, m = design.reshape(-1, design.shape[2]), design.shape[2]
        cross = rows.T @ self.response[kept].reshape(len(rows), self.response.shape[2])
        if self.support is None or basis is not None:
            return rows.T @ rows, cross
        compact, support, means = self._compact()[kept], self.support[kept], design[:, -1]
        gram = means.T @ means.copy()  # with so few rows, quicker than the symmetric product
        places = support[:, :, None] * m + support[:, None]
        np.add.at(gram.reshape(-1), places.ravel(), (compact.mT @ compact).ravel())
        return gram, cross

    def _compact(self) -> Floats:
        """(B, k, c) the directions on their support."""
        assert self.support is not None
        if self._picked is None:
            b, n, m = self.design.shape
            starts = np.arange(0, b * n * m, m).reshape(b, n, 1)[:, :-1]
            self._picked = self.design.take(starts + self.support[:, None])
        return self._picked

    def pull(self, vectors: Floats) -> Floats:
        """vᵀW (B, c, 1 + d) for vectors (B, K, c)."""
        return vectors.mT @ self.design


class Triangle(Whitened):
    """L⁻¹ is any lower triangle."""

    def __init__(self, block: Block, inverse: Floats) -> None:
        self._inverse = inverse
        self.pivots, self.support = inverse.diagonal(0, 1, 2), block.support
        self.design, self.response = inverse @ block.design, inverse @ block.response

    def inverse(self) -> Floats:
        return self._inverse

    def inverse_squares(self) -> Floats:
        return squared_norm(self._inverse.mT)

    def backward(self, vectors: Floats) -> Floats:
        return self._inverse.mT @ vectors


class Arrow(Whitened):
    """L⁻¹ is diagonal but for its last row. ``variances`` (2, B): the slopes', the intercept's."""

    def __init__(self, block: Block, variances: Floats) -> None:
        self.design, self.response = np.empty(block.design.shape), np.empty(block.response.shape)
        self.pivots, explained = np.empty(block.design.shape[:2]), np.empty(block.eigen.shape)
        results = self.pivots, explained, self.design, self.response
        whiten_arrows(block.design, block.response, block.eigen, variances, *results)
        self._explained, self.support = explained, block.support

    def inverse(self) -> Floats:
        b, n = self.pivots.shape
        matrix = np.zeros((b, n, n))
        matrix.reshape(b, n * n)[:, :: n + 1] = self.pivots
        matrix[:, -1, :-1] = -self._explained
        return matrix

    def inverse_squares(self) -> Floats:
        squares = np.square(self.pivots)
        squares[:, :-1] += np.square(self._explained)
        return squares

    def backward(self, vectors: Floats) -> Floats:
        result = vectors * self.pivots[..., None]
        result[:, :-1] -= self._explained[..., None] * vectors[:, -1:]
        return result
