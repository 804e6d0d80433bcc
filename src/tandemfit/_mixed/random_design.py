"""The random effects' design Z, held as m numbers a row, and the algebra of its levels.

Of Z's q columns, each level of each grouping has a few in a run. A level's effects have covariance
Σ = ΛΛᵀ, the same for all the levels of its grouping, so one block-diagonal (m, m) matrix stands for
a (q, q) one. Every model here solves with A = I + ΛᵀZᵀWZΛ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import summarize
from tandemfit._mixed.cholesky import Pattern, SelectedInverse

_TOO_WIDE = "Leave a grouping out, or predict with TandemRegressor's random_intercepts."
_FEW_ROWS = 3000
"""Condensing fewer takes longer than it saves."""


@dataclass(frozen=True)
class Span:
    """One grouping's place."""

    n_levels: int
    columns: slice
    """Among the m."""
    effects: slice
    """Among the q."""

    def by_level(self, values: Floats) -> Floats:
        """(levels, width, k) its part of (q, k)."""
        width = self.columns.stop - self.columns.start
        return values[self.effects].reshape(self.n_levels, width, values.shape[1])

    def variances(self, inverse: SelectedInverse, loading: Floats) -> Floats:
        """(levels, width) the diagonal of loading A⁻¹ loadingᵀ for each level."""
        index = np.arange(self.effects.start, self.effects.stop).reshape(self.n_levels, -1)
        each = [inverse.times(index, np.broadcast_to(row, index.shape)) @ row for row in loading]
        return np.column_stack(each)


@dataclass(frozen=True)
class RandomDesign:
    spans: tuple[Span, ...]
    index: Ints
    """(n, m) ascending in each row."""
    z: Floats
    """(n, m)"""
    pattern: Pattern

    @classmethod
    def of(cls, codes: Sequence[Ints], widths: Sequence[int], z: Floats) -> "RandomDesign":
        """Each grouping's (n,) level codes and its number of z's columns, the largest first."""
        spans, index, column, size = [], np.empty(z.shape, np.intp), 0, 0
        for own, width in zip(codes, widths, strict=True):
            n_levels = int(own.max()) + 1
            columns = slice(column, column + width)
            spans.append(Span(n_levels, columns, slice(size, size + n_levels * width)))
            for place in range(width):
                index[:, column + place] = own * width + (size + place)
            column, size = columns.stop, spans[-1].effects.stop
        return cls(tuple(spans), index, z, Pattern.of(index, size, _TOO_WIDE))

    @cached_property
    def matrix(self) -> scipy.sparse.csr_array:
        """Z, (n, q)."""
        n, m = self.z.shape
        parts = self.z.ravel(), self.index.ravel(), np.arange(n + 1) * m
        return scipy.sparse.csr_array(parts, shape=(n, self.pattern.size))

    @cached_property
    def transpose(self) -> scipy.sparse.csc_array:
        return self.matrix.T

    def condensed(self, weight: Floats) -> tuple["RandomDesign", Floats]:
        """Fewer rows, and their weights, that give the same ZᵀWZ.

        Where one grouping's level settles the others', each level is a task of the engine, and its
        mean and the axes of its centred cross-products stand for its rows.
        """
        if not self.spans:
            return self, weight
        finest, (n, m) = max(self.spans, key=lambda span: span.n_levels), self.z.shape
        if n < max(2 * (m + 1) * finest.n_levels, _FEW_ROWS):
            return self, weight
        width = finest.columns.stop - finest.columns.start
        task = (self.index[:, finest.columns.start] - finest.effects.start) // width
        some_row = np.empty(finest.n_levels, np.intp)
        some_row[task] = np.arange(n)
        index = self.index[some_row]
        others = [span.columns.start for span in self.spans if span is not finest]
        if any((index[task, column] != self.index[:, column]).any() for column in others):
            return self, weight
        tasks = summarize(Rows(self.z, np.empty((n, 0)), task, weight), finest.n_levels).dense()
        sizes, axes = np.linalg.eigh(tasks.products)
        z = np.concatenate([tasks.mean[:, None], axes.mT], axis=1)
        weight = np.column_stack([tasks.weight, sizes])
        kept = weight > 0
        return replace(self, index=index[kept.nonzero()[0]], z=z[kept]), weight[kept]

    def apply(self, matrix: Floats, values: Floats) -> Floats:
        """A block-diagonal (m, m) matrix times each level's part of (q, k)."""
        result = np.empty(values.shape)
        for span in self.spans:
            block, own = matrix[span.columns, span.columns], span.by_level(values)
            (np.multiply if len(block) == 1 else np.matmul)(block, own, out=span.by_level(result))
        return result

    def outer(self, left: Floats, right: Floats) -> Floats:
        """(m, m) the outer products of two (q, k), summed over k and each grouping's levels."""
        result = np.zeros((self.z.shape[1],) * 2)
        for span in self.spans:
            one, other = span.by_level(left), span.by_level(right)
            result[span.columns, span.columns] = np.einsum("lik,ljk->ij", one, other)
        return result

    def variates(self, changes: Floats, scores: Floats) -> Floats:
        """(q, k) each of k changes of Σ, (k, m, m), times each level's part of (q, 1)."""
        result = np.empty((len(scores), len(changes)))
        for span in self.spans:
            own = changes[:, span.columns, span.columns].transpose(2, 1, 0)
            product = span.by_level(scores)[..., 0] @ own.reshape(len(own), -1)
            result[span.effects] = product.reshape(-1, len(changes))
        return result
