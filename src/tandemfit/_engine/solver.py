"""The exact solver: eliminate the tasks, solve for the shared part, substitute back.

It minimises Σ_t ‖Y_t − X_t B_t‖² + a_0 ‖B_0‖² + Σ_t V_tᵀ Ω_t⁻¹ V_t over B_t = B_0 + V_t, with the
shared intercept unpenalised. Coefficients are (1 + d, q), intercept first, in scaled units.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import singledispatch
from typing import Any, Protocol

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Block, BlockSums, Factors
from tandemfit._engine.priors import Prior, prior_times, whiten
from tandemfit._engine.reduced import Pooled, Reduced, Shared
from tandemfit._engine.whitened import Whitened


def pool(factors: BlockSums, prior: Prior) -> Pooled:
    """Eliminate the tasks, and diagonalise what is left for any shared penalty."""
    return _reduce(factors, prior, share_slopes=True).diagonalised()


class Problem(Protocol):
    """The shared part's, once the tasks are eliminated."""

    def shared(self, alpha_shared: float | None, near: float = 0.0) -> Shared: ...
    def scored(self, alpha_shared: float | None, near: float = 0.0) -> tuple[Shared, float]: ...


@singledispatch
def reduce(factors: BlockSums, prior: Prior, share_slopes: bool) -> Problem:
    """Eliminate the tasks. Without ``share_slopes``, a_0 is infinite and no d × d sum is formed."""
    return _reduce(factors, prior, share_slopes)


def _reduce(factors: BlockSums, prior: Prior, share_slopes: bool) -> Reduced:
    basis = factors.span if share_slopes else np.zeros((len(factors.scaling.gain), 0))
    return _reduced(factors, prior, basis, factors.total(_pooled_sums, prior, _columns(basis)))


def _reduced(
    factors: BlockSums, prior: Prior, basis: Floats | None, sums: tuple[Any, ...]
) -> Reduced:
    dof = max(float(factors.count.sum()) - free_intercepts(factors, prior), 0)
    return Reduced.of(factors.scaling, basis, sums, dof, factors.mean_square)


def reduce_without(factors: Factors, prior: Prior, part: Ints, n_parts: int) -> Iterator[Reduced]:
    """The problem without each part's tasks in turn, then with all parts, from one pass.

    A task whose ``part`` (T,) is -1 is in none. The noise that these give means nothing.
    """
    sums = factors.total(_sums_by_part, prior, _columns(factors.span), part, n_parts)
    # Adding the other parts keeps the digits that subtracting one from the whole would lose.
    for kept in 1 - np.eye(n_parts + 1, n_parts):
        own = tuple((kept @ term.reshape(n_parts, -1)).reshape(term.shape[1:]) for term in sums)
        yield _reduced(factors, prior, factors.span, own)


def _columns(basis: Floats | None) -> Floats | None:
    """A basis of the slopes, behind the intercept."""
    if basis is None:
        return None
    columns = np.zeros((1 + len(basis), 1 + basis.shape[1]))
    columns[0, 0], columns[1:, 1:] = 1, basis
    return columns


def free_intercepts(factors: BlockSums, prior: Prior) -> int:
    """The unpenalised intercepts, each of which costs the restricted likelihood one row.

    Were the tasks' own not counted, their exact fit would pass for a sign of no noise.
    """
    return factors.scaling.intercept * (int(np.count_nonzero(factors.count)) if prior.flat else 1)


def _pooled_sums(block: Block, prior: Prior, basis: Floats | None) -> tuple[Any, ...]:
    white = whiten(block, prior)
    energy = block.unexplained + np.einsum("bkq,bkq->q", white.response, white.response)
    return *white.products(basis), energy, block.squares, -2 * np.log(white.pivots).sum()


def _sums_by_part(
    block: Block, prior: Prior, basis: Floats | None, part: Ints, n_parts: int
) -> tuple[Any, ...]:
    white, own = whiten(block, prior), part[block.tasks]
    m, q = block.design.shape[2] if basis is None else basis.shape[1], block.response.shape[2]
    grams, crosses = np.empty((n_parts, m, m)), np.empty((n_parts, m, q))
    for k in range(n_parts):
        grams[k], crosses[k] = white.products(basis, own == k)
    nothing = np.zeros((n_parts, q))
    return grams, crosses, nothing, nothing, nothing[:, 0]


@dataclass(frozen=True)
class Solution:
    """A prior and the shared part found under it: all that a task needs besides its own rows."""

    prior: Prior
    shared: Shared

    @property
    def population(self) -> Floats:
        """(1 + d, q) the coefficients of a task without rows."""
        return self.shared.coef

    def coefficients(self, factors: Factors) -> Floats:
        """(T, 1 + d, q)"""
        return factors.collect(_own_coefficients, self)[0]

    # A newcomer is fitted as the tasks behind the shared part were.
    transfer = coefficients


def solve(factors: Factors, prior: Prior, alpha_shared: float | None, near: float = 0) -> Solution:
    """Solve under a prior; an ``alpha_shared`` of ``None`` is chosen by the likelihood."""
    problem = reduce(factors, prior, alpha_shared != np.inf)
    return Solution(prior, problem.shared(alpha_shared, near))


def task_coefficients(factors: Factors, prior: Prior, shared: Floats) -> Floats:
    """Every task's coefficients (T, 1 + d, q), given the shared ones (1 + d, q)."""
    return factors.collect(_block_coefficients, prior, shared)[0]


def white_residual(white: Whitened, shared: Floats) -> Floats:
    """(B, k + 1, q) what the shared coefficients leave of the whitened pseudo-rows."""
    return white.response - white.times(shared)


def _own_coefficients(block: Block, solution: Solution) -> tuple[Floats]:
    return _block_coefficients(block, solution.prior, solution.shared.at(block.tasks).coef)


def _block_coefficients(block: Block, prior: Prior, shared: Floats) -> tuple[Floats]:
    white = whiten(block, prior)
    pull = white.pull(white_residual(white, shared))
    return (shared + prior_times(block, prior, pull).mT,)
