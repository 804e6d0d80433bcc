"""What a solution knows about its own error: leverages, degrees of freedom and variances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tandemfit._maths.arrays import Bools, Floats, Ints
from tandemfit._maths.batching import Groups, batches
from tandemfit._maths.factors import Block, Factors, squared_norm
from tandemfit._maths.parallel import parallel_map
from tandemfit._maths.priors import right_multiply, whiten
from tandemfit._maths.rows import Rows
from tandemfit._maths.solver import Solution, white_residual
from tandemfit._maths.statistics import gather

_INTERPOLATED = 1e-9
"""A row this close to leverage 1 in its task's own least-squares fit has exactly 1."""


@dataclass(frozen=True)
class InSample:
    """A solution's errors on the rows that it was fitted to."""

    squares: Floats
    """(T, q) weighted sums of squared residuals."""
    slack: Floats
    """(T,) residual degrees of freedom n_t − df_t, with df_t = tr(G_t P_tt)."""
    count: Floats

    def gcv(self) -> Floats:
        """(T, q) the random-matrix estimate of the test error: train_t / (1 − df_t / n_t)²."""
        ratio = np.divide(
            self.count, self.slack**2, out=np.zeros_like(self.count), where=self.slack > 0
        )
        return self.squares * ratio[:, None]


def in_sample(factors: Factors, solution: Solution) -> InSample:
    squares, slack = factors.collect(_in_sample, solution)
    return InSample(squares, slack, factors.count)


def _in_sample(block: Block, solution: Solution) -> tuple[Floats, Floats]:
    # On the pseudo-rows, I − hat = L⁻ᵀ(I − YYᵀ)L⁻¹ with Y the whitened design times the shared
    # spread. Taking the complement directly keeps its digits when a task is nearly interpolated.
    white = whiten(block, solution.prior)
    inverse = white.inverse() * block.live[:, None]
    residual = white_residual(white, solution.shared.coef).mT @ inverse
    through = right_multiply(white.design, solution.shared.spread).mT @ inverse
    slack = squared_norm(inverse).sum(axis=1) - squared_norm(through).sum(axis=1)
    return block.residual + squared_norm(residual), block.count - block.rank + slack


def _row_batches(block: Block, groups: Groups) -> Iterator[tuple[Ints, Ints, Bools]]:
    """The block's rows in padded batches: positions in the block, row numbers, which are real."""
    width = block.design.shape[2]
    own = Groups(groups.order, groups.starts[block.tasks], groups.sizes[block.tasks])
    for layer in own.layers(max((1 << 20) // width, 1)):
        for local in batches(layer.sizes, width):
            yield local, *layer.padded(local)


@dataclass(frozen=True)
class LeftOut:
    """Rows in the coordinates of their tasks' pseudo-rows, which no penalty changes."""

    block: Block
    local: Ints
    """(B,) positions in the block."""
    index: Ints
    """(B, n) row numbers."""
    real: Bools
    coordinates: Floats
    """(B, n, k + 1), with row = coordinates · design."""
    removed: Floats
    """(B, n) the weight that leaving a row out removes."""
    slack: Floats
    """(B, n) 1 − leverage in the task's own least-squares fit."""
    residual: Floats
    """(B, n, q) that fit's residuals."""


def leave_out(factors: Factors, rows: Rows) -> list[LeftOut]:
    """Prepare ``rows``, which are among those behind ``factors``, for ``leave_one_out``."""
    groups, scaling = Groups.of(rows.task, factors.n_tasks), factors.scaling

    def prepare(job: tuple[Block, Ints, Ints, Bools]) -> LeftOut:
        block, local, index, real = job
        x = scaling.features(gather(rows.x, index))
        x -= block.mean_x[local, None]
        y = scaling.targets(gather(rows.y, index)) - block.mean_y[local, None]
        coordinates = np.empty((*index.shape, block.design.shape[1]))
        dual = block.root[local] * block.inverse_eigen[local, :, None]
        coordinates[..., :-1] = x @ np.ascontiguousarray(dual.mT)
        coordinates[..., -1] = block.weight[local, None] ** -0.5
        removed = np.ones(index.shape) if rows.count is None else np.minimum(rows.count[index], 1)
        slack = 1 - removed * squared_norm(coordinates)
        residual = y - coordinates[..., :-1] @ block.targets[local]
        exact = np.abs(slack) < _INTERPOLATED
        slack[exact], residual[exact] = 0, 0
        return LeftOut(block, local, index, real, coordinates, removed, slack, residual)

    jobs = [(block, *batch) for block in factors.blocks for batch in _row_batches(block, groups)]
    return list(parallel_map(prepare, jobs))


def leave_one_out(batches: Sequence[LeftOut], solution: Solution) -> tuple[Floats, Floats]:
    """Exact leave-one-out residuals (n, q), and their variances (n,) in units of the noise.

    The residual is e / (1 − h). Both are computed as the task's least-squares part, which is
    exactly 0 in a short task, plus what the penalty adds; so neither cancels to rounding.
    """
    n = sum(int(batch.real.sum()) for batch in batches)
    residuals, variances = np.empty((n, solution.shared.coef.shape[1])), np.empty(n)

    def fill(batch: LeftOut) -> None:
        white = whiten(batch.block, solution.prior)
        inverse = white.inverse()[batch.local]
        design = white.design[batch.local]
        pull = white.response[batch.local] - right_multiply(design, solution.shared.coef)
        through = right_multiply(design, solution.shared.spread)
        kept = np.eye(inverse.shape[1]) - through @ np.ascontiguousarray(through.mT)
        u = batch.coordinates
        added = np.einsum("bnk,bnk->bn", u @ (inverse.mT @ kept @ inverse), u)
        slack = np.maximum(batch.slack + batch.removed * added, np.finfo(float).tiny ** 0.25)
        residual = (batch.residual + u @ (inverse.mT @ pull)) / slack[..., None]
        index = batch.index[batch.real]
        residuals[index] = residual[batch.real]
        variances[index] = (1 + (1 / slack - 1) / batch.removed)[batch.real]

    for _ in parallel_map(fill, batches):
        pass
    return residuals, variances


def fitted_variance(factors: Factors, solution: Solution, design: Floats, task: Ints) -> Floats:
    """vᵀP_tt v (n,) for scaled vectors ``design`` (n, 1 + d), in units of the noise."""
    groups, result = Groups.of(task, factors.n_tasks), np.empty(len(task))

    def fill(job: tuple[Block, Ints, Ints, Bools]) -> None:
        # With W the whitened design, R = Ω − ΩWᵀWΩ and Mᵀ = I − WᵀWΩ; P = R + M S⁻¹ Mᵀ.
        block, local, index, real = job
        white, vectors = whiten(block, solution.prior).design[local], design[index]
        loaded = solution.prior.times(vectors, block.tasks[local])
        seen = loaded @ np.ascontiguousarray(white.mT)
        own = np.maximum(np.einsum("bnm,bnm->bn", vectors, loaded) - squared_norm(seen), 0)
        result[index[real]] = (own + solution.shared.variance_of(vectors - seen @ white))[real]

    jobs = [(block, *batch) for block in factors.blocks for batch in _row_batches(block, groups)]
    for _ in parallel_map(fill, jobs):
        pass
    return result


def squared_errors(factors: Factors, coef: Floats) -> Floats:
    """(T, q) each task's sum of squared errors under coefficients (T, 1 + d, q)."""
    return error_products(factors, coef[:, None])[..., 0, 0]


def error_products(factors: Factors, coefs: Floats) -> Floats:
    """(T, q, C, C) cross-products of the errors of C sets of coefficients (T, C, 1 + d, q)."""
    return factors.collect(_error_products, coefs)[0]


def _error_products(block: Block, coefs: Floats) -> tuple[Floats]:
    errors = block.response[:, None] - block.design[:, None] @ coefs[block.tasks]
    errors = np.ascontiguousarray(errors.transpose(0, 3, 1, 2))
    return (errors @ errors.mT + block.residual[..., None, None],)
