"""The exact solver: eliminate the tasks, solve for the shared part, substitute back.

It minimises Σ_t ‖Y_t − X_t B_t‖² + a_0 ‖B_0‖² + Σ_t V_tᵀ Ω_t⁻¹ V_t over B_t = B_0 + V_t, with the
shared intercept unpenalised. Coefficients are (1 + d, q), intercept first, in scaled units.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Block, BlockSums, Factors, squared_norm
from tandemfit._engine.kernels.search import deviances
from tandemfit._engine.priors import Prior, prior_times, whiten
from tandemfit._engine.whitened import Whitened, right_multiply

SMALLEST_PENALTY = 1e-10
"""The floor of a penalty on slopes, in units of ``Factors.mean_square``."""
SMALLEST_INTERCEPT_PENALTY = 1e-12
LARGEST_VARIANCE = 1e8
"""The most that tuning gives a prior variance, in the inverse of those units."""
_NOISE_FLOOR = 1e-14
_SAFE_PENALTY = 1e-7
_TRIALS = np.geomspace(np.exp(-32), LARGEST_VARIANCE, 51)
_FINER = np.geomspace(1, _TRIALS[2] / _TRIALS[0], 33)


@dataclass(frozen=True)
class Shared:
    """The shared coefficients and their posterior."""

    coef: Floats
    """(1 + d, q)"""
    spread: Floats
    """(1 + d, r): the posterior covariance S⁻¹ is spread spreadᵀ, in units of the noise."""
    variance: float
    """The slopes' prior variance 1 / a_0, which still holds outside the span of ``spread``."""
    noise: Floats
    """(q,) the likelihood's noise variance."""

    @property
    def alpha(self) -> float:
        return 1 / self.variance if self.variance else np.inf

    def frozen(self) -> "Shared":
        """The same coefficients taken as known, as they are to tasks that came later."""
        return replace(self, spread=self.spread[:, :0], variance=0.0)

    def variance_of(self, vectors: Floats) -> Floats:
        """vᵀS⁻¹v for vectors (B, c, 1 + d)."""
        result = squared_norm(right_multiply(vectors, self.spread))
        if self.variance and self.spread.shape[1] < self.spread.shape[0]:
            axes = self.spread[1:, 1:] / np.sqrt(squared_norm(self.spread[1:, 1:].T))
            slopes = vectors[..., 1:]
            outside = squared_norm(slopes) - squared_norm(right_multiply(slopes, axes))
            result += self.variance * np.maximum(outside, 0)
        return result


class Reduced(NamedTuple):
    """What is left once the tasks and the shared intercept are eliminated: one ridge problem."""

    basis: Floats | None
    """(d, r) the span in which it is posed, unless that is all d slopes."""
    precision: Floats
    """(r, r)"""
    cross: Floats
    """(r, q)"""
    size: float
    """The trace before the intercept went, which sets the rounding."""
    anchor: Floats
    """(d + q,) the features' and targets' means under the whitening."""
    anchor_variance: float
    energy: Floats
    """(q,) the penalised sum of squares with zero shared slopes."""
    floor: Floats
    """(q,) keeps that sum positive on noiseless data; 0 for a constant target."""
    logdet: float
    dof: float
    unit: float
    known_noise: bool

    @classmethod
    def of(
        cls, factors: BlockSums, prior: Prior, basis: Floats | None, sums: tuple[Any, ...]
    ) -> "Reduced":
        gram, cross, energy, total, logdet = sums
        r, anchor_variance = len(gram) - 1, 0.0
        edge = np.concatenate([gram[0, 1:], cross[0]])
        if factors.scaling.intercept:
            anchor_variance = 1 / gram[0, 0]
            logdet = logdet + np.log(gram[0, 0])
        anchor = edge * anchor_variance
        return cls(
            basis=basis,
            precision=gram[1:, 1:] - edge[:r, None] * anchor[:r],
            cross=cross[1:] - edge[:r, None] * anchor[r:],
            size=gram.diagonal()[1:].sum(),
            anchor=anchor if basis is None else np.concatenate([basis @ anchor[:r], anchor[r:]]),
            anchor_variance=anchor_variance,
            energy=energy - edge[r:] * anchor[r:],
            floor=_NOISE_FLOOR * (total + factors.scaling.known_noise),
            logdet=logdet,
            dof=max(float(factors.count.sum()) - free_intercepts(factors, prior), 0),
            unit=factors.mean_square,
            known_noise=factors.scaling.known_noise,
        )

    def diagonalised(self) -> "Pooled":
        eigen, axes = np.linalg.eigh(self.precision)
        real = eigen > 1e-14 * self.size
        cross = axes.T @ self.cross * real[:, None]
        return Pooled(self, axes if self.basis is None else self.basis @ axes, eigen * real, cross)

    def shared(self, alpha_shared: float | None) -> Shared:
        """The shared part under one penalty; ``None`` chooses it by the likelihood."""
        if (upper := self._factor(alpha_shared)) is None or not alpha_shared:
            return self.diagonalised().shared(alpha_shared)
        root = scipy.linalg.lapack.dtrtri(upper, overwrite_c=True)[0]
        return self.with_root(root, root.T @ self.cross, 1 / alpha_shared)

    def coefficients(self, alpha_shared: float) -> Floats:
        """(1 + d, q) the shared ones, without their posterior."""
        if (upper := self._factor(alpha_shared)) is None:
            return self.diagonalised().shared(alpha_shared).coef
        return self._with_intercept(scipy.linalg.lapack.dpotrs(upper, self.cross)[0])

    def _factor(self, alpha: float | None) -> Floats | None:
        """A Cholesky factor is a tenth of the work of diagonalising. It will do if the penalty
        outweighs the rounding in directions that the rows do not see."""
        least = max(_SAFE_PENALTY * self.size, SMALLEST_PENALTY * self.unit)
        if self.basis is not None or not self.size or not alpha or not least < alpha < np.inf:
            return None
        matrix = self.precision.copy()
        matrix.flat[:: len(matrix) + 1] += alpha
        upper, failed = scipy.linalg.lapack.dpotrf(matrix.T, overwrite_a=True)
        return None if failed else upper

    def _with_intercept(self, slopes: Floats) -> Floats:
        d = len(slopes)
        return np.concatenate([(self.anchor[d:] - self.anchor[:d] @ slopes)[None], slopes])

    def with_root(self, root: Floats, pull: Floats, variance: float) -> Shared:
        """From a ``root`` (d, r) of the slopes' posterior covariance, and rootᵀ cross."""
        d, r = len(root), root.shape[1] if variance else 0
        coef = self._with_intercept(root @ pull)
        spread = np.zeros((1 + d, 1 + r))
        spread[1:, 1:] = root[:, :r]
        spread[0] = -self.anchor[:d] @ spread[1:]
        spread[0, 0] = self.anchor_variance**0.5
        if self.known_noise:
            return Shared(coef, spread, variance, np.ones(len(self.floor)))
        squares = np.maximum(self.energy - (pull * pull).sum(axis=0), 0) + self.floor
        return Shared(coef, spread, variance, squares * (self.floor > 0) / max(self.dof, 1e-9))


@dataclass(frozen=True)
class Pooled:
    """The reduced problem, diagonalised. Any shared penalty is then a matter of d divisions."""

    reduced: Reduced
    axes: Floats
    """(d, r) eigenvectors of the slopes' precision."""
    eigen: Floats
    """(r,)"""
    cross: Floats
    """(r, q) along the axes."""

    @property
    def unit(self) -> float:
        return self.reduced.unit

    def _profile(self, variances: Floats) -> tuple[Floats, int]:
        values, own = np.empty(len(variances)), self.reduced
        sums = self.eigen, self.cross.T, own.energy, own.floor, own.logdet, own.dof
        return values, deviances(variances, *sums, own.known_noise, values)

    def deviance(self, variance: float | Floats) -> Floats:
        """−2 log restricted likelihood, any unknown noise profiled out, up to a constant."""
        variances = np.asarray(variance)
        return self._profile(variances.ravel())[0].reshape(variances.shape)

    def likeliest_variance(self) -> float:
        """The shared slopes' prior variance that maximises the likelihood."""
        if not len(self.eigen):
            return 0.0
        values, best = self._profile(_TRIALS / self.unit)
        # Where the data cannot tell, rounding must not choose.
        if values[best] > values[0] - 1e-7 * max(self.reduced.dof, 1) ** 0.5:
            return 0.0
        if best == len(values) - 1:
            return float(_TRIALS[best] / self.unit)
        trials = _TRIALS[best - 1] / self.unit * _FINER
        values, best = self._profile(trials)
        best = min(max(best, 1), len(trials) - 2)
        below, middle, above = values[best - 1 : best + 2].tolist()
        bend = below + above - 2 * middle
        vertex = min(max((below - above) / (2 * bend), -1), 1) if bend > 0 else 0
        return float(trials[best] * _FINER[1] ** vertex)

    def prior_variance(self, alpha_shared: float | None) -> float:
        """1 / alpha_shared, floored; ``None`` asks for the likeliest."""
        if alpha_shared is None:
            return self.likeliest_variance()
        return 1 / max(alpha_shared, SMALLEST_PENALTY * self.unit)

    def shared(self, alpha_shared: float | None) -> Shared:
        """The shared part under a penalty; ``None`` chooses it by the likelihood."""
        variance = self.prior_variance(alpha_shared)
        root = np.sqrt(variance / (1 + variance * self.eigen))
        return self.reduced.with_root(self.axes * root, root[:, None] * self.cross, variance)


def pool(factors: BlockSums, prior: Prior, *, share_slopes: bool = True) -> Pooled:
    """Eliminate the tasks. Without ``share_slopes``, a_0 is infinite and no d × d sum is formed."""
    return _reduce(factors, prior, share_slopes).diagonalised()


def _reduce(factors: BlockSums, prior: Prior, share_slopes: bool) -> Reduced:
    basis = factors.span if share_slopes else np.zeros((len(factors.scaling.gain), 0))
    return Reduced.of(factors, prior, basis, factors.total(_pooled_sums, prior, _columns(basis)))


def reduce_without(factors: Factors, prior: Prior, part: Ints, n_parts: int) -> list[Reduced]:
    """The problem without each part's tasks in turn, then with all parts, from one pass.

    A task whose ``part`` (T,) is -1 is in none. The noise that these give means nothing.
    """
    sums = factors.total(_sums_by_part, prior, _columns(factors.span), part, n_parts)
    kept = 1 - np.eye(n_parts + 1, n_parts)
    # Adding the other parts keeps the digits that subtracting one from the whole would lose.
    terms = zip(*(np.tensordot(kept, term, 1) for term in sums), strict=True)
    return [Reduced.of(factors, prior, factors.span, own) for own in terms]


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
    flat = np.asarray(prior.isotropic().intercept).min() >= 1 / SMALLEST_INTERCEPT_PENALTY
    return factors.scaling.intercept * (int(np.count_nonzero(factors.count)) if flat else 1)


def _pooled_sums(block: Block, prior: Prior, basis: Floats | None) -> tuple[Any, ...]:
    white = whiten(block, prior)
    energy = block.unexplained + np.einsum("bkq,bkq->q", white.response, white.response)
    return *white.products(basis), energy, block.squares, -2 * np.log(white.pivots).sum()


def _sums_by_part(
    block: Block, prior: Prior, basis: Floats | None, part: Ints, n_parts: int
) -> tuple[Any, ...]:
    white, own = whiten(block, prior), part[block.tasks]
    grams, crosses = zip(*(white.products(basis, own == k) for k in range(n_parts)), strict=True)
    nothing = np.zeros((n_parts, block.response.shape[2]))
    return np.array(grams), np.array(crosses), nothing, nothing, nothing[:, 0]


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
        return task_coefficients(factors, self.prior, self.shared.coef)

    # A newcomer is fitted as the tasks behind the shared part were.
    transfer = coefficients


def solve(factors: Factors, prior: Prior, alpha_shared: float | None) -> Solution:
    """Solve under a prior; an ``alpha_shared`` of ``None`` is chosen by the likelihood."""
    return Solution(prior, _reduce(factors, prior, alpha_shared != np.inf).shared(alpha_shared))


def task_coefficients(factors: Factors, prior: Prior, shared: Floats) -> Floats:
    """Every task's coefficients (T, 1 + d, q), given the shared ones (1 + d, q)."""
    return factors.collect(_block_coefficients, prior, shared)[0]


def white_residual(white: Whitened, shared: Floats) -> Floats:
    """(B, k + 1, q) what the shared coefficients leave of the whitened pseudo-rows."""
    return white.response - white.times(shared)


def _block_coefficients(block: Block, prior: Prior, shared: Floats) -> tuple[Floats]:
    white = whiten(block, prior)
    pull = white.pull(white_residual(white, shared))
    return (shared + prior_times(block, prior, pull).mT,)
