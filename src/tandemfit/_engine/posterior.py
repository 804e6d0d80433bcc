"""What a solution knows about its own error: leverages, degrees of freedom and variances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import BATCH_CELLS, Segments, batches
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.kernels.leverages import leave_rows_out, remove_seen, sum_in_sample
from tandemfit._engine.kernels.lines import squared_distances, subtract_lines
from tandemfit._engine.parallel import parallel_each
from tandemfit._engine.priors import prior_times, whiten
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution, white_residual


@dataclass(frozen=True)
class InSample:
    """A solution's errors on the rows that it was fitted to."""

    squares: Floats
    """(T, q) weighted sums of squared residuals."""
    slack: Floats
    """(T,) residual degrees of freedom n_t − df_t, with df_t = tr(G_t P_tt)."""
    count: Floats
    dof: Floats
    """(T,) degrees of freedom of the χ² that is nearest to each sum of squares."""

    @property
    def inflation(self) -> Floats:
        """(T,) n_t / (n_t − df_t): a new row's squared error over the noise; NaN without slack."""
        return np.divide(self.count, self.slack, out=np.nan * self.slack, where=self.slack > 0)

    def gcv(self) -> Floats:
        """(T, q) the random-matrix estimate of the test error: train_t / (1 − df_t / n_t)²."""
        ratio = np.divide(
            self.count, self.slack**2, out=np.zeros_like(self.count), where=self.slack > 0
        )
        return self.squares * ratio[:, None]


def in_sample(factors: Factors, solution: Solution) -> InSample:
    squares, slack, dof = factors.collect(_in_sample, solution)
    return InSample(squares, slack, factors.count, dof)


def _in_sample(block: Block, solution: Solution) -> tuple[Floats, Floats, Floats]:
    white, shared = whiten(block, solution.prior), solution.shared.at(block.tasks)
    fit = white.pivots, white.below, white_residual(white, shared.coef), white.through(shared)
    sums = np.empty((len(block.tasks), 2 + block.residual.shape[1]))
    sum_in_sample(block.eigen, block.weight, block.count, *fit, sums)
    return block.residual + sums[:, 2:], sums[:, 0], sums[:, 1]


def row_batches(block: Block, groups: Segments) -> Iterator[tuple[Ints, Ints, Bools]]:
    """The block's rows in padded batches: positions in the block, row numbers, which are real."""
    width = block.design.shape[2]
    own = Segments(groups.order, groups.starts[block.tasks], groups.sizes[block.tasks])
    for layer in own.layers(max((1 << 20) // width, 1)):
        for local in batches(layer.sizes, width):
            yield local, *layer.padded(local)


def left_out(rows: Rows) -> Floats:
    """(n,) what goes when a row is left out: one repeat, or all of a weight that is no count."""
    return np.ones(len(rows)) if rows.count is None else np.where(rows.count % 1, rows.count, 1.0)


def leave_one_out(
    factors: Factors, solutions: Sequence[Solution], rows: Rows, weight: Floats | None = None
) -> tuple[Floats, Floats]:
    """Each row's residual (C, n, q) and xᵀPx (C, n) in a fit without it, for C solutions.

    ``rows`` are among those behind ``factors``, with internal ``weight`` (n,). One repeat of a
    row is left out. The residual is e / (1 − h), and both are computed as the part of the task's
    own least-squares fit, which is exactly 0 in a short task, plus what the penalty adds. So
    neither cancels to rounding when the penalty is small.
    """
    groups, scaling = Segments.of(rows.task, factors.n_tasks), factors.scaling
    unit = left_out(rows) if weight is None else left_out(rows) * weight
    errors = np.empty((len(solutions), *rows.y.shape))
    variances = np.empty((len(solutions), len(rows)))

    def fill(block: Block) -> None:
        own = groups.order, groups.starts[block.tasks], groups.sizes[block.tasks]
        centres = scaling.centre, scaling.gain, block.mean_x, block.mean_y
        share = np.where(block.weight > 0, block.weight, np.inf) ** -0.5
        # Along a direction that only a down-weighted outlier spans, the other rows have rounding.
        inverse = block.inverse_eigen * (block.eigen > 1e-20 * block.weight[:, None])
        dual = np.multiply(block.root.mT, inverse[:, None], order="C")
        given = rows.x, rows.y, unit, *own, *centres, share, dual, block.targets
        for solution, *results in zip(solutions, errors, variances, strict=True):
            white, shared = whiten(block, solution.prior), solution.shared.at(block.tasks)
            through = _narrowed(white.through(shared))
            fit = white.pivots, white.below, white_residual(white, shared.coef), through
            leave_rows_out(*given, *fit, *results)

    factors.each(fill, groups.sizes > 0)
    return errors, variances


def _narrowed(through: Floats) -> Floats:
    """Y (B, K, r), or if it is far wider than high a square root of YYᵀ, which is at most I."""
    n = through.shape[1]
    if n < 16 or through.shape[2] < 4 * n:
        return through
    return np.linalg.cholesky(through @ through.mT + 1e-13 * np.eye(n))


def leverage_bound(factors: Factors, rows: Rows) -> Floats:
    """(n,) at least xᵀPx under any prior, for ``rows`` among those behind ``factors``.

    A prior only lowers the leverage of the task's own least squares, 1 / weight + vᵀG⁺v with v
    the centred row; and vᵀG⁺v ≤ ‖v‖² / the smallest positive eigenvalue of G.
    """
    weight, mean, softest = factors.collect(_softest_direction)
    gain, result = factors.scaling.gain, np.empty(len(rows))
    mean += factors.scaling.centre[: len(gain)] * gain

    def fill(span: slice) -> None:
        squared_distances(rows.x[span], rows.task[span], gain, mean, result[span])

    parallel_each(fill, _spans(rows))
    return 1 / weight[rows.task] + result * softest[rows.task]


def _spans(rows: Rows) -> list[slice]:
    step = max(4 * BATCH_CELLS // (rows.x.shape[1] + 1), 1)
    return [slice(start, start + step) for start in range(0, len(rows), step)]


def _softest_direction(block: Block) -> tuple[Floats, Floats, Floats]:
    return block.weight, block.mean_x, block.inverse_eigen.max(axis=1, initial=0)


def fitted_variance(factors: Factors, solution: Solution, design: Floats, task: Ints) -> Floats:
    """vᵀP_tt v (n,) for scaled vectors ``design`` (n, 1 + d), in units of the noise."""
    groups, result = Segments.of(task, factors.n_tasks), np.empty(len(task))

    def fill(block: Block) -> None:
        # With W the whitened design, R = Ω − ΩWᵀWΩ and Mᵀ = I − WᵀWΩ; P = R + M S⁻¹ Mᵀ.
        white, sizes = whiten(block, solution.prior).design, groups.sizes[block.tasks]
        owner = np.repeat(np.arange(len(sizes)), sizes)
        skipped = groups.starts[block.tasks] - (np.cumsum(sizes) - sizes)
        places = groups.order[np.arange(len(owner)) + skipped[owner]]

        def some(start: int) -> None:
            index, local = places[start : start + step], owner[start : start + step]
            vectors = design[None, index]
            loaded = prior_times(block, solution.prior, vectors.swapaxes(0, 1), local)
            unseen, own = np.empty(vectors.shape), np.empty(len(index))
            remove_seen(loaded.swapaxes(0, 1), white, local, vectors, unseen, own)
            shared = solution.shared.at(block.tasks[local])
            result[index] = own + shared.variance_of(unseen.swapaxes(0, 1))[:, 0]

        step = max(BATCH_CELLS // (4 * white.shape[2]), 256)
        parallel_each(some, range(0, len(owner), step))

    factors.each(fill, groups.sizes > 0)
    return result


def residuals(rows: Rows, coef: Floats) -> Floats:
    """(n, q) under coefficients (T, 1 + d, q) in the user's units."""
    result, coef = np.array(rows.y, float, order="C"), np.ascontiguousarray(coef.mT)

    def fill(span: slice) -> None:
        subtract_lines(rows.x[span], rows.task[span], coef, result[span])

    parallel_each(fill, _spans(rows))
    return result


def linear_prediction(x: Floats, task: Ints, coef: Floats) -> Floats:
    """(n, q) for rows (n, d) and coefficients (T, 1 + d, q), a cache's worth of rows at a time.

    It needs no kernel, so a saved model can predict without loading any.
    """
    result = np.empty((len(x), coef.shape[2]))
    step = max(BATCH_CELLS // coef[0].size, 1)

    def fill(start: int) -> None:
        rows = slice(start, start + step)
        own = coef.take(task[rows], axis=0)
        result[rows] = own[:, 0] + np.einsum("nd,ndq->nq", x[rows], own[:, 1:])

    parallel_each(fill, range(0, len(x), step))
    return result


def squared_errors(factors: Factors, coef: Floats) -> Floats:
    """(T, q) each task's sum of squared errors under coefficients (T, 1 + d, q)."""
    return factors.collect(_squared_errors, coef)[0]


def _squared_errors(block: Block, coef: Floats) -> tuple[Floats]:
    errors = block.design @ coef[block.tasks] - block.response
    return (np.einsum("bkq,bkq->bq", errors, errors) + block.residual,)


def error_products(
    factors: Factors, coefs: Sequence[Floats] | Floats, which: Ints | None = None
) -> Floats:
    """(T, q, C, C) cross-products of the errors of C sets of coefficients (T, 1 + d, q).

    With ``which`` (T,), task t has row ``which[t]`` of each set.
    """
    return factors.collect(_error_products, coefs, which)[0]


def _error_products(
    block: Block, coefs: Sequence[Floats] | Floats, which: Ints | None
) -> tuple[Floats]:
    own = block.tasks if which is None else which[block.tasks]
    if not block.count.any():
        return (np.zeros((*block.residual.shape, len(coefs), len(coefs))),)
    lines = np.stack([coef[own].mT for coef in coefs], axis=2)
    errors = lines @ block.design.mT[:, None] - block.response.mT[:, :, None]
    return (errors @ errors.mT.copy() + block.residual[..., None, None],)
