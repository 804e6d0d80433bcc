"""A block's pseudo-rows times L⁻¹, for the two shapes that L takes."""

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Block, squared_norm


def right_multiply(stack: Floats, matrix: Floats) -> Floats:
    """``stack @ matrix`` as one large product, which is quicker than a batch of small ones."""
    rows = stack.reshape(stack.shape[0] * stack.shape[1], stack.shape[2])
    return (rows @ matrix).reshape(*stack.shape[:2], matrix.shape[1])


class Triangle:
    """L⁻¹ is any lower triangle. Below, W is ``design`` and K = k + 1."""

    def __init__(self, block: Block, inverse: Floats) -> None:
        self._inverse = inverse
        self.pivots: Floats = np.diagonal(inverse, 0, 1, 2)
        """(B, K) the diagonal of L⁻¹."""
        self.design: Floats = inverse @ block.design
        self.mean_row = self.design[:, -1]
        self.response: Floats = inverse @ block.response

    def inverse(self) -> Floats:
        """(B, K, K)"""
        return self._inverse

    def inverse_squares(self) -> Floats:
        """(B, K) the squared lengths of the columns of L⁻¹."""
        return squared_norm(self._inverse.mT)

    def times(self, matrix: Floats) -> Floats:
        """W matrix, (B, K, c)."""
        return right_multiply(self.design, matrix)

    def pull(self, vectors: Floats) -> Floats:
        """vᵀW (B, c, 1 + d) for vectors (B, K, c)."""
        return vectors.mT @ self.design

    def backward(self, vectors: Floats) -> Floats:
        """L⁻ᵀv for vectors (B, K, c)."""
        return self._inverse.mT @ vectors


class Arrow:
    """L⁻¹ is diagonal but for its last row, so each of ``Triangle``'s products is K times cheaper.

    The whitened mean row is given, because computing it from L⁻¹ would cancel to rounding.
    """

    def __init__(self, block: Block, pivots: Floats, explained: Floats, mean_row: Floats) -> None:
        self._rows, self._explained = block.design, explained
        self.pivots, self.mean_row = pivots, mean_row
        self.response: Floats = block.response * pivots[..., None]
        self.response[:, -1] -= np.einsum("bk,bkq->bq", explained, block.targets)

    @property
    def design(self) -> Floats:
        design = self._rows * self.pivots[..., None]
        design[:, -1] = self.mean_row
        return design

    def inverse(self) -> Floats:
        matrix = self.pivots[..., None] * np.eye(self.pivots.shape[1])
        matrix[:, -1, :-1] = -self._explained
        return matrix

    def inverse_squares(self) -> Floats:
        squares = np.square(self.pivots)
        squares[:, :-1] += np.square(self._explained)
        return squares

    def times(self, matrix: Floats) -> Floats:
        result = right_multiply(self._rows, matrix)
        result *= self.pivots[..., None]
        result[:, -1] = self.mean_row @ matrix
        return result

    def pull(self, vectors: Floats) -> Floats:
        directions = (vectors[:, :-1] * self.pivots[:, :-1, None]).mT @ self._rows[:, :-1]
        return directions + vectors[:, -1, :, None] * self.mean_row[:, None]

    def backward(self, vectors: Floats) -> Floats:
        result = vectors * self.pivots[..., None]
        result[:, :-1] -= self._explained[..., None] * vectors[:, -1:]
        return result


Whitened = Triangle | Arrow
