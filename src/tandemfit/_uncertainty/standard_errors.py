"""How far each task's coefficients may lie from the truth.

With W a task's whitened design, M = I − ΩWᵀW is the share of the shared part that it keeps. Its
error is what the noise moved, plus what shrinkage withheld of its deviation v:

    b − β = R Xᵀe − M v + M (b_0 − β_0)

Results are (T, 1 + d), for the coefficients as they are reported, in units of the noise variance.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import BATCH_CELLS
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.priors import Isotropic, Prior, prior_times, whiten
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import sum_by
from tandemfit._engine.whitened import right_multiply
from tandemfit._uncertainty.posteriors import Posteriors, is_partial, times
from tandemfit._uncertainty.units import Units, of_groups

_CANCELS = 1e-5
"""A variance below this share of the terms that it is a difference of has lost too many digits."""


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
    tuning: Floats
    """What is added because the prior's variances ω were estimated (Prasad and Rao, 1990).

    A change in ω_j moves b_t by M e_j times a score of variance H_jj, where H = WᵀW, and ω_j is
    known to a variance of 2 / Σ_t H_jj². The term counts twice, because the posterior at an
    estimated ω is itself too narrow by as much. It fades as 1 / T.
    """
    coef: Floats
    """(T, 1 + d, q) the posterior means."""


@dataclass(frozen=True)
class _Chunk:
    """A few tasks of a block."""

    local: Ints
    white: Floats
    """W (B, k + 1, 1 + d)"""
    pull: Floats
    """ΩWᵀ (B, 1 + d, k + 1), its rows in the reported units."""
    units: Units

    def kept(self, root: Floats) -> Floats:
        """M times ``root`` (1 + d, r), its rows in the reported units."""
        return self.units.changes(root.T[None]).mT - self.pull @ right_multiply(self.white, root)

    def keeping(self) -> Floats:
        """M itself, in the same way."""
        return self.units.changes(np.eye(self.white.shape[2])[None]).mT - self.pull @ self.white

    def diagonal(
        self, loaded: Floats, alone: Floats, form: Callable[[Floats], Floats]
    ) -> tuple[Floats, Floats]:
        """Of M A Mᵀ and of (I − M) A (I − M)ᵀ, from WA, A's own diagonal, and v ↦ vᵀAv.

        Multiplying out spares each task a (1 + d)² matrix. But under a vague prior the result is
        then what is left of much larger terms, so there, and for the intercept, ``form`` gives it.
        """
        pull = self.pull.mT
        passed = np.einsum("bkm,bkm->bm", loaded @ self.white.mT @ pull, pull)
        result = alone + passed - 2 * np.einsum("bkm,bkm->bm", self.units.changes(loaded), pull)
        if (result < _CANCELS * alone)[:, 1:].any():
            return form(self.keeping()), passed
        result[:, :1] = form(self.units.of_intercept[:, None] - self.pull[:, :1] @ self.white)
        return result, passed


def _chunks(
    block: Block, prior: Prior, units: Units, groups: Ints | None = None, step: int | None = None
) -> Iterator[_Chunk]:
    """By default so few tasks that their (1 + d)² matrices stay small."""
    white = whiten(block, prior).design
    step = step or max(BATCH_CELLS // white.shape[2] ** 2, 1)
    for start in range(0, len(white), step):
        local = np.arange(start, min(start + step, len(white)))
        own = units if groups is None else units.at(groups[block.tasks[local]])
        pull = own.changes(prior_times(block, prior, white[local], local))
        yield _Chunk(local, white[local], pull.mT, own)


def _inner(left: Floats, right: Floats) -> Floats:
    return np.einsum("...i,...i->...", left, right)


def posterior(
    factors: Factors, posteriors: Posteriors, information: Floats | None = None
) -> Posterior:
    """The diagonal of P_tt = R G R + M (Ω + S⁻¹) Mᵀ. Without ``information``, ω was given."""
    shared = posteriors.errors.reported(posteriors.units)
    return Posterior(*factors.collect(_posterior, posteriors, shared, information))


def _posterior(
    block: Block, posteriors: Posteriors, shared: Floats, information: Floats | None
) -> tuple[Floats, ...]:
    prior, whitened = posteriors.prior, whiten(block, posteriors.prior)
    (n, _, m), inverse = block.design.shape, whitened.inverse()
    own, borrowed, deviation, common, tuning = np.zeros((5, n, m))
    coef = np.empty((n, m, block.response.shape[2]))
    step = max(64 * BATCH_CELLS // m**2, 1)
    for chunk in _chunks(block, prior, posteriors.units, posteriors.groups, step):
        local, white, units = chunk.local, chunk.white, chunk.units
        group, omega = posteriors.groups[block.tasks[local]], partial(prior_times, block, prior)
        errors, centre = posteriors.errors.at(group), of_groups(posteriors.coef, group)
        left = whitened.response[local] - times(white, centre)
        coef[local] = units.coefficients(centre) + chunk.pull @ left
        own[local] = squared_norm(chunk.pull @ inverse[local])
        form = partial(_quadratic, partial(omega, local=local))
        if posteriors.parted[1] is not None:
            withheld = form(chunk.keeping())
        else:
            alone = units.variances(omega(np.ones_like(white[:, :1]), local)[:, 0])
            withheld = chunk.diagonal(omega(white, local), alone, form)[0]
        inherited, common[local] = chunk.diagonal(
            errors.times(white), of_groups(shared, group), errors.variance_of
        )
        borrowed[local], deviation[local] = withheld + inherited, withheld
        if information is not None:
            reach = np.einsum("bkm,bkm->bm", white, white)
            # At worst a task is on its own, which adds 1 / H_jj.
            extra = reach / np.maximum(
                np.maximum(of_groups(information, group) / 4, reach**2), 1e-300
            )
            form = partial(_quadratic, partial(times, matrices=extra))
            tuning[local] = chunk.diagonal(times(white, extra), units.variances(extra), form)[0]
    return own, borrowed, deviation + own + common, common, tuning, coef


def _quadratic(product: Callable[[Floats], Floats], vectors: Floats) -> Floats:
    return _inner(vectors, product(vectors))


def prior_information(factors: Factors, posteriors: Posteriors, tuned_on: Bools) -> Floats:
    """(G, 1 + d) Σ H_jj² over the tasks ``tuned_on``, and the coefficients that share ω_j."""
    (sums,) = factors.total(_information, posteriors, tuned_on)
    tied = np.array([isinstance(own.prior, Isotropic) for own in posteriors.solutions])
    sums[tied, 1:] = sums[tied, 1:].sum(axis=1, keepdims=True)
    return np.asarray(sums)


def _information(block: Block, posteriors: Posteriors, tuned_on: Bools) -> tuple[Floats]:
    white = whiten(block, posteriors.prior).design
    squares = np.square(np.einsum("bkm,bkm->bm", white, white)) * tuned_on[block.tasks, None]
    return (sum_by(posteriors.groups[block.tasks], squares, posteriors.n_groups),)


def inherited_variance(factors: Factors, prior: Prior, root: Floats, units: Units) -> Floats:
    """What a shared part with error covariance ``root`` rootᵀ passes on to each task."""
    return factors.collect(_inherited, prior, units, root)[0]


def _inherited(block: Block, prior: Prior, units: Units, root: Floats) -> tuple[Floats]:
    chunks = _chunks(block, prior, units)
    return (np.concatenate([squared_norm(chunk.kept(root)) for chunk in chunks]),)


def shrinkage_variance(factors: Factors, solution: Solution, truth: Prior, units: Units) -> Floats:
    """The error that would be left without any noise, if the deviations followed ``truth``.

    With H = WᵀW and Λ_0 the shared penalty, it is −M v_t + M S⁻¹ (Σ_u H_u v_u − Λ_0 β_0).
    """
    spread = solution.shared.spread
    (passed,) = factors.total(_passed_to_shared, solution, truth)
    if solution.shared.variance:
        passed = passed + spread[1:].T @ spread[1:] / solution.shared.variance
    return factors.collect(_shrinkage, solution, truth, units, passed)[0]


def _passed_to_shared(block: Block, solution: Solution, truth: Prior) -> tuple[Floats]:
    white = whiten(block, solution.prior).design
    through = right_multiply(white, solution.shared.spread)
    loaded = prior_times(block, truth, white) @ white.mT @ through
    return (np.tensordot(through, loaded, axes=([0, 1], [0, 1])),)


def _shrinkage(
    block: Block, solution: Solution, truth: Prior, units: Units, passed: Floats
) -> tuple[Floats]:
    shared, result = solution.shared, np.empty(block.design.shape[::2])
    for chunk in _chunks(block, solution.prior, units):
        keeping, kept = chunk.keeping(), chunk.kept(shared.spread)
        loaded = prior_times(block, truth, keeping, chunk.local)
        # A task pulls the shared part towards itself, and so gets some of its deviation back.
        through = right_multiply(chunk.white, shared.spread)
        returned = _inner(loaded @ chunk.white.mT, kept @ through.mT)
        variance = _inner(keeping, loaded) - 2 * returned
        variance += _inner(right_multiply(kept, passed), kept)
        if is_partial(shared):
            variance += shared.variance_of(keeping) - squared_norm(kept)
        result[chunk.local] = np.maximum(variance, 0)
    return (result,)
