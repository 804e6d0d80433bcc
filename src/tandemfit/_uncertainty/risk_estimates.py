"""The noise, and its share of the test risk, from a fit's statistics alone."""

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.priors import whiten
from tandemfit._engine.solver import Solution
from tandemfit._engine.whitened import right_multiply

_ENOUGH_SPARE_ROWS = 10
"""With fewer residual degrees of freedom, a task's own noise variance is off by half or more."""


def task_noise(factors: Factors, likeliest: Solution) -> Floats:
    """(T,) noise variances, summed over targets.

    A task with rows to spare gets the residual variance of its own least-squares fit, the paper's
    limit λ → 0, γ → ∞. The others get the likelihood's.
    """
    residual, spare = factors.collect(_least_squares)
    shared = np.full(factors.n_tasks, likeliest.shared.noise.sum())
    return np.divide(residual, spare, out=shared, where=spare >= _ENOUGH_SPARE_ROWS)


def _least_squares(block: Block) -> tuple[Floats, Floats]:
    return block.residual.sum(axis=1), block.count - block.rank


def noise_squares(factors: Factors, solution: Solution, noise: Floats) -> Floats:
    """(T,) the part of each task's expected squared residuals that the (T,) ``noise`` causes.

    It is Σ_v σ_v² ‖(I − H)_tv‖², and the hat matrix's blocks on the pseudo-rows are
    (I − H)_tv = [t = v] V_t⁻¹ − Z_t Z_vᵀ. So other tasks enter only through Σ_v σ_v² Z_vᵀZ_v.
    """
    (passed_on,) = factors.total(_passed_on, solution, noise)
    return factors.collect(_noise_squares, solution, noise, passed_on)[0]


def _hat_parts(block: Block, solution: Solution) -> tuple[Floats, Floats]:
    """V⁻¹ (B, k + 1, k + 1) and Z (B, k + 1, r)."""
    white = whiten(block, solution.prior)
    inverse = white.inverse() * block.live[:, None]
    return inverse.mT @ inverse, inverse.mT @ right_multiply(white.design, solution.shared.spread)


def _passed_on(block: Block, solution: Solution, noise: Floats) -> tuple[Floats]:
    z = _hat_parts(block, solution)[1] * np.sqrt(noise[block.tasks, None, None])
    rows = z.reshape(-1, z.shape[2])
    return (rows.T @ rows,)


def _noise_squares(
    block: Block, solution: Solution, noise: Floats, passed_on: Floats
) -> tuple[Floats]:
    kept, z = _hat_parts(block, solution)
    own = squared_norm(kept).sum(axis=1) - 2 * np.vecdot(kept @ z, z).sum(axis=1)
    others = np.vecdot(right_multiply(z, passed_on), z).sum(axis=1)
    return (noise[block.tasks] * (block.count - block.rank + own) + others,)
