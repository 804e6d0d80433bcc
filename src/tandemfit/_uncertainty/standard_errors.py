"""How far each task's coefficients may lie from the truth.

With W a task's whitened design, M = I − ΩWᵀW is the share of the shared part that it keeps. Its
error is what the noise moved, plus what shrinkage withheld of its deviation v:

    b − β = R Xᵀe − M v + M (b_0 − β_0)

Each term's variance is taken as a sum of squares, so a tiny penalty cancels no digits. Results
are (T, 1 + d), for the user's intercept and slopes, in units of the noise variance.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import BATCH_CELLS
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.priors import Prior, prior_times, whiten
from tandemfit._engine.reduced import Shared
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Solution
from tandemfit._engine.whitened import right_multiply

_COLLINEAR = 1e-9
"""An eigenvalue of the features' correlations below this is only the rounding of the input."""


@dataclass(frozen=True)
class Posterior:
    own_noise: Floats
    """The variance of R Xᵀe, the only term that follows the task's own noise level."""
    borrowed: Floats
    """The rest of P_tt's diagonal."""
    deviation: Floats
    """The variance of the task's deviation from the shared part."""
    common: Floats
    """The part of that which is the shared part's own error, and so is common to the tasks."""


def to_user(scaling: Scaling, vectors: Floats) -> Floats:
    """Changes (..., 1 + d) in the scaled coefficients, as changes in the user's."""
    slopes = vectors[..., 1:] * scaling.gain
    intercept = vectors[..., 0] * scaling.intercept - slopes @ scaling.centre[: len(scaling.gain)]
    return np.concatenate([intercept[..., None], slopes], axis=-1)


@dataclass(frozen=True)
class _Chunk:
    """A few tasks of a block, so that their (1 + d)² matrices stay small."""

    local: Ints
    white: Floats
    """W (B, k + 1, 1 + d)"""
    pull: Floats
    """ΩWᵀ (B, 1 + d, k + 1), its rows in the user's units."""
    scaling: Scaling

    def kept(self, root: Floats) -> Floats:
        """M times ``root`` (1 + d, r), its rows in the user's units."""
        return to_user(self.scaling, root.T).T - self.pull @ right_multiply(self.white, root)

    def keeping(self, units: Floats) -> Floats:
        """M itself, given the map ``units`` (1 + d, 1 + d) to the user's coefficients."""
        return units - self.pull @ self.white


def _chunks(block: Block, prior: Prior, scaling: Scaling) -> Iterator[_Chunk]:
    white = whiten(block, prior).design
    step = max(BATCH_CELLS // white.shape[2] ** 2, 1)
    for start in range(0, len(white), step):
        local = np.arange(start, min(start + step, len(white)))
        pull = to_user(scaling, prior_times(block, prior, white[local], local))
        yield _Chunk(local, white[local], np.ascontiguousarray(pull.mT), scaling)


def _units(scaling: Scaling) -> Floats:
    return np.ascontiguousarray(to_user(scaling, np.eye(len(scaling.gain) + 1)).T)


def _inner(left: Floats, right: Floats) -> Floats:
    return np.einsum("...i,...i->...", left, right)


def _is_partial(shared: Shared) -> bool:
    """Whether some directions lie outside all rows, and so outside ``spread``."""
    return bool(shared.variance) and shared.spread.shape[1] < shared.spread.shape[0]


def posterior(factors: Factors, solution: Solution) -> Posterior:
    """The diagonal of P_tt = R G R + M (Ω + S⁻¹) Mᵀ."""
    return Posterior(*factors.collect(_posterior, solution, factors.scaling))


def _posterior(block: Block, solution: Solution, scaling: Scaling) -> tuple[Floats, ...]:
    prior, shared, units = solution.prior, solution.shared, _units(scaling)
    inverse = whiten(block, prior).inverse()
    own, borrowed, deviation, common = np.empty((4, len(block.tasks), len(units)))
    for chunk in _chunks(block, prior, scaling):
        local, keeping = chunk.local, chunk.keeping(units)
        own[local] = squared_norm(chunk.pull @ inverse[local])
        withheld = _inner(keeping, prior_times(block, prior, keeping, local))
        moved = chunk.pull @ right_multiply(chunk.white, shared.spread)
        common[local] = squared_norm(moved)
        deviation[local] = own[local] + withheld + common[local]
        if _is_partial(shared):
            borrowed[local] = withheld + shared.variance_of(keeping)
        else:
            borrowed[local] = withheld + squared_norm(to_user(scaling, shared.spread.T).T - moved)
    return own, borrowed, deviation, common


def tuning_variance(factors: Factors, prior: Prior, tuned_on: Bools) -> Floats:
    """What is added because the prior's variances ω were estimated (Prasad and Rao, 1990).

    A change in ω_j moves b_t by M e_j times a score of variance H_jj, where H = WᵀW, and ω_j is
    known to a variance of 2 / Σ_t H_jj². The term counts twice, because the posterior at an
    estimated ω is itself too narrow by as much. It fades as 1 / T, counting the tasks ``tuned_on``.
    """
    (information,) = factors.total(_information, prior, tuned_on)
    return factors.collect(_tuning, prior, factors.scaling, prior.tied(information))[0]


def _information(block: Block, prior: Prior, tuned_on: Bools) -> tuple[Floats]:
    squares = np.square(squared_norm(whiten(block, prior).design.mT))
    return (squares[tuned_on[block.tasks]].sum(axis=0),)


def _tuning(block: Block, prior: Prior, scaling: Scaling, information: Floats) -> tuple[Floats]:
    units = _units(scaling)
    result = np.empty((len(block.tasks), len(units)))
    for chunk in _chunks(block, prior, scaling):
        reach = squared_norm(chunk.white.mT)
        # At worst a task is on its own, which adds 1 / H_jj.
        extra = reach / np.maximum(np.maximum(information / 4, reach**2), 1e-300)
        result[chunk.local] = np.einsum("bij,bj->bi", np.square(chunk.keeping(units)), extra)
    return (result,)


def inherited_variance(factors: Factors, prior: Prior, root: Floats) -> Floats:
    """What a shared part with error covariance ``root`` rootᵀ passes on to each task."""
    return factors.collect(_inherited, prior, factors.scaling, root)[0]


def _inherited(block: Block, prior: Prior, scaling: Scaling, root: Floats) -> tuple[Floats]:
    chunks = _chunks(block, prior, scaling)
    return (np.concatenate([squared_norm(chunk.kept(root)) for chunk in chunks]),)


def shrinkage_variance(factors: Factors, solution: Solution, truth: Prior) -> Floats:
    """The error that would be left without any noise, if the deviations followed ``truth``.

    With H = WᵀW and Λ_0 the shared penalty, it is −M v_t + M S⁻¹ (Σ_u H_u v_u − Λ_0 β_0).
    """
    spread = solution.shared.spread
    (passed,) = factors.total(_passed_to_shared, solution, truth)
    if solution.shared.variance:
        passed = passed + spread[1:].T @ spread[1:] / solution.shared.variance
    return factors.collect(_shrinkage, solution, truth, factors.scaling, passed)[0]


def _passed_to_shared(block: Block, solution: Solution, truth: Prior) -> tuple[Floats]:
    white = whiten(block, solution.prior).design
    through = right_multiply(white, solution.shared.spread)
    loaded = prior_times(block, truth, white) @ white.mT @ through
    return (np.tensordot(through, loaded, axes=([0, 1], [0, 1])),)


def _shrinkage(
    block: Block, solution: Solution, truth: Prior, scaling: Scaling, passed: Floats
) -> tuple[Floats]:
    shared, units = solution.shared, _units(scaling)
    result = np.empty((len(block.tasks), len(units)))
    for chunk in _chunks(block, solution.prior, scaling):
        keeping, kept = chunk.keeping(units), chunk.kept(shared.spread)
        loaded = prior_times(block, truth, keeping, chunk.local)
        # A task pulls the shared part towards itself, and so gets some of its deviation back.
        through = right_multiply(chunk.white, shared.spread)
        returned = _inner(loaded @ chunk.white.mT, kept @ through.mT)
        variance = _inner(keeping, loaded) - 2 * returned
        variance += _inner(right_multiply(kept, passed), kept)
        if _is_partial(shared):
            variance += shared.variance_of(keeping) - squared_norm(kept)
        result[chunk.local] = np.maximum(variance, 0)
    return (result,)


def unidentified(factors: Factors, categories: Sequence[slice] = ()) -> Bools:
    """(1 + d,) the coefficients that can change without changing any fitted value of any task.

    A common shift of the labels of one of the ``categories`` does not count.
    """
    scaling = factors.scaling
    (gram,) = factors.total(_gram)
    for labels in categories:
        # Pin the sum of the labels' coefficients, as one more row of the design would.
        row, own = scaling.gain[labels], slice(labels.start + 1, labels.stop + 1)
        if row.any():
            gram[own, own] += np.outer(row, row) * (np.trace(gram[own, own]) / (row @ row))
    live = np.flatnonzero(np.diagonal(gram) > 0)
    length = np.sqrt(np.diagonal(gram)[live])
    eigen, vectors = np.linalg.eigh(gram[np.ix_(live, live)] / np.outer(length, length))
    null = vectors[:, eigen < _COLLINEAR]
    # What rounding leaves in the other entries would otherwise reach the intercept.
    null = null * (squared_norm(null) > 1e3 * _COLLINEAR)[:, None]
    free = np.zeros((null.shape[1], len(gram)))
    free[:, live] = null.T / length
    # The intercept is free when the changes do not cancel at the features' means.
    terms = np.abs(free[:, 1:] * scaling.gain) @ np.abs(scaling.centre[: len(scaling.gain)])
    intercept = (np.abs(to_user(scaling, free)[:, 0]) > 1e-4 * terms).any()
    return np.append(intercept, free[:, 1:].any(axis=0) | (np.diagonal(gram)[1:] == 0))


def _gram(block: Block) -> tuple[Any, ...]:
    design = block.design.reshape(-1, block.design.shape[2])
    return (design.T @ design,)
