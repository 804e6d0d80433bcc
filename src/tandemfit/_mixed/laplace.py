"""The deviance of a generalised linear mixed model, by Laplace's approximation or by quadrature.

With η = offset + Xβ + ZΛu, and u at the mode of its posterior,

    deviance = -2 Σ log p(yᵢ | ηᵢ) + |u|² + log|A|,

where A's weights are the rows' curvatures, as in glmmTMB and clmm; for the negative binomial they
are their expectations, as in lme4. The first two terms are stationary in u, but log|A| moves with
it, by t·dη, tᵢ being the slope of row i's weight times zᵢᵀΛA⁻¹Λᵀzᵢ. One further solve,
v = A⁻¹ΛᵀZᵀt, carries that into the derivatives in β and Σ all at once.

The negative binomial's α cannot be negative and may be zero, like a variance. It is searched for
as one: the last diagonal entry of Σ. Other families' parameters ψ follow β among the coefficients.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.linalg import block_diag

from tandemfit._engine.arrays import Floats
from tandemfit._mixed.chart import Root
from tandemfit._mixed.cholesky import Cholesky
from tandemfit._mixed.gaussian import weighted_square
from tandemfit._mixed.outcomes import Counts, Outcome
from tandemfit._mixed.random_design import RandomDesign

_MODE_TOLERANCE = 1e-9
_SAFE_STEP = 0.5
"""A step in η this short changes no weight by more than e^0.5, so it cannot overshoot."""
_MAX_MODE_STEPS = 100


@dataclass(frozen=True)
class _Mode:
    u: Floats
    """(q, 1)"""
    eta: Floats
    score: Floats
    curvature: Floats
    curvature_slope: Floats
    factor: Cholesky
    """With the curvatures as weights, as they were before the last step."""
    last_step: Floats


@dataclass(frozen=True)
class _Integral:
    """The first two terms of the deviance, and what its derivatives need: posterior means."""

    deviance: float
    score: Floats
    """(n,)"""
    slope: Floats | float
    """(q, 1) of the log posterior."""
    moment: Floats
    """(m, m) ΛᵀZᵀ score uᵀ, summed over levels."""
    stretch: Floats | float
    """(n, 1) the factor by which each row's A⁻¹ counts in the derivatives."""
    eta: Floats
    """(nodes, n)"""
    mass: Floats
    """(nodes, n) or (1, 1)"""


@dataclass(frozen=True)
class LaplaceDeviance:
    design: RandomDesign
    x: Floats
    offset: Floats
    outcome: Outcome
    nodes: int
    """Of adaptive Gauss-Hermite quadrature. More than one needs a single effect for each level."""

    def __call__(self, coef: Floats, whole: Root, near: "LaplaceFit | None") -> "LaplaceFit":
        design, outcome, m, p = self.design, self.outcome, self.design.z.shape[1], self.x.shape[1]
        root, dispersed = whole.corner(m), None
        if len(coef) > p:
            outcome = replace(outcome, shape=coef[p:])
        if isinstance(outcome, Counts) and len(whole.std_devs) > m:
            outcome = dispersed = replace(outcome, alpha=float(whole.matrix[m, m]) ** 2)
        z = design.z @ root.matrix
        with np.errstate(over="ignore", invalid="ignore"):
            mode = self._mode(outcome, self.offset + self.x @ coef[:p], root, z, near)
            weight, weight_slope, factor = mode.curvature, mode.curvature_slope, mode.factor
            if dispersed:
                weight, weight_slope = dispersed.expected_weights(mode.eta)
                factor = design.pattern.factor(design.index, z, weight)
            solved = factor.inverse().times(design.index, z)
            if self.nodes > 1:
                integral = self._quadrature(outcome, mode, z, factor)
            else:
                integral = self._laplace(outcome, mode)
        solved *= integral.stretch
        leverage = np.einsum("nm,nm->n", z, solved)
        pull = weight_slope * leverage
        gathered = design.apply(root.matrix.T, (design.transpose @ pull)[:, None])
        adjoint = mode.factor.solve(gathered - 2 * integral.slope)
        moved = design.matrix @ design.apply(root.matrix, adjoint)[:, 0]

        deviance = integral.deviance + factor.log_det - 2 * outcome.constant
        deviance += 0 if dispersed else pull @ mode.last_step
        if not np.isfinite(deviance):
            raise np.linalg.LinAlgError("the likelihood overflows")
        by_coef = (pull - mode.curvature * moved - 2 * integral.score) @ self.x
        by_shape = outcome.through_shape(mode.eta, moved, leverage)
        by_shape -= 2 * outcome.by_shape(integral.eta, integral.mass).sum(axis=0)
        cross = design.outer(adjoint + integral.slope, mode.u)
        by_root = (z.T * weight) @ solved - integral.moment + (cross + cross.T) / 2
        by_covariance = np.zeros(whole.axes.shape)
        by_covariance[:m, :m] = root.inverse.T @ by_root @ root.inverse
        if dispersed:
            through_weights = (weight / outcome.count) @ (leverage * weight + moved * mode.score)
            by_alpha = (integral.mass * dispersed.by_alpha(integral.eta)).sum()
            by_covariance[m, m] = -2 * by_alpha - through_weights
        rounding = 2e-15 * (abs(integral.deviance) + abs(deviance))
        return LaplaceFit(
            self,
            outcome,
            coef,
            root,
            factor,
            weight,
            mode.u,
            mode.eta,
            float(deviance),
            rounding,
            np.append(by_coef, by_shape),
            by_covariance,
        )

    def _mode(
        self,
        outcome: Outcome,
        fixed: Floats,
        root: Root,
        z: Floats,
        near: "LaplaceFit | None",
    ) -> _Mode:
        """Newton's method, from the mode that a nearby fit's working rows give."""
        design = self.design

        def newton(score: Floats, curvature: Floats, u: Floats) -> tuple[Cholesky, Floats, Floats]:
            factor = design.pattern.factor(design.index, z, curvature)
            slope = design.apply(root.matrix.T, (design.transpose @ score)[:, None]) - u
            step = factor.solve(slope)
            return factor, step, design.matrix @ design.apply(root.matrix, step)[:, 0]

        def height(u: Floats, eta: Floats) -> float:
            return outcome.log(eta).sum() - np.vdot(u, u) / 2

        u: Floats = np.zeros((design.pattern.size, 1))
        eta = fixed
        guess = outcome.start() if near is None else near.eta
        score, curvature, _ = outcome.derivatives(guess)
        _, step, change = newton(score + curvature * (guess - fixed), curvature, u)
        close = np.abs(fixed + change - guess).max() < _SAFE_STEP
        if close or height(step, fixed + change) > height(u, fixed):
            u, eta = step, fixed + change
        for _ in range(_MAX_MODE_STEPS):
            score, curvature, slope = outcome.derivatives(eta)
            factor, step, change = newton(score, curvature, u)
            length, share = np.abs(change).max(), 1.0
            if length < _MODE_TOLERANCE:
                score -= curvature * change
                return _Mode(u + step, eta + change, score, curvature, slope, factor, change)
            if not np.isfinite(length):
                break
            if length > _SAFE_STEP:
                before = height(u, eta)
                while share * length > _SAFE_STEP and not (
                    height(u + share * step, eta + share * change) > before
                ):
                    share /= 2
            u, eta = u + share * step, eta + share * change
        raise np.linalg.LinAlgError("the levels' effects have no mode")

    def _laplace(self, outcome: Outcome, mode: _Mode) -> _Integral:
        deviance = np.vdot(mode.u, mode.u) - 2 * outcome.log(mode.eta).sum()
        moment = self.design.outer(mode.u, mode.u)
        return _Integral(deviance, mode.score, 0, moment, 1, mode.eta[None], np.ones((1, 1)))

    def _quadrature(self, outcome: Outcome, mode: _Mode, z: Floats, factor: Cholesky) -> _Integral:
        """Each level's nodes lie about its mode, at multiples of A^(-1/2)."""
        level, z, n_levels = self.design.index[:, 0], z[:, 0], len(mode.u)

        def by_level(values: Floats) -> Floats:
            return np.array([np.bincount(level, row, n_levels) for row in values])

        nodes, masses = hermegauss(self.nodes)
        offsets = nodes[:, None] * np.sqrt(factor.solve(np.ones((n_levels, 1)))).T
        u, eta = mode.u.T + offsets, mode.eta + z * offsets[:, level]
        heights = by_level(outcome.log(eta)) - u**2 / 2
        heights += (np.log(masses / masses.sum()) + nodes**2 / 2)[:, None]
        top = heights.max(axis=0)
        shares = np.exp(heights - top)
        shares /= (total := shares.sum(axis=0))
        own = shares[:, level]
        eta = np.where(own > 0, eta, mode.eta)  # a node of no mass may have overflowed
        scores = outcome.derivatives(eta)[0]
        gathered = by_level(scores * z)
        slopes = shares * (gathered - u)
        return _Integral(
            -2 * (top + np.log(total)).sum(),
            (own * scores).sum(axis=0),
            slopes.sum(axis=0)[:, None],
            np.array([[(shares * gathered * u).sum()]]),
            1 + (slopes * offsets).sum(axis=0)[level, None],
            eta,
            own,
        )


@dataclass(frozen=True)
class LaplaceFit:
    problem: LaplaceDeviance
    outcome: Outcome
    coef: Floats
    root: Root
    factor: Cholesky
    weight: Floats
    modes: Floats
    eta: Floats
    deviance: float
    rounding: float
    by_coef: Floats
    by_covariance: Floats

    def coef_information(self) -> Floats:
        """XᵀV⁻¹X of the working rows."""
        design, x = self.problem.design, self.problem.x
        weighted = x * self.weight[:, None]
        crossed = design.apply(self.root.matrix.T, design.transpose @ weighted)
        return weighted.T @ x - crossed.T @ self.factor.solve(crossed)

    def information(self, changes: Floats) -> Floats:
        """That of a linear mixed model of the working rows; for ψ, its scores' squares."""
        design, p, m = self.problem.design, len(self.coef), len(self.root.std_devs)
        scores = self.outcome.by_shape(self.eta[None], np.ones((1, 1)))
        variates = design.variates(changes, design.apply(self.root.inverse.T, self.modes))
        result = np.zeros((p + len(changes),) * 2)
        result[:p, :p] = 2 * block_diag(
            self.coef_information(), scores.T / self.outcome.count @ scores
        )
        result[p:, p:] = weighted_square(design, self.root, self.factor, self.weight, variates)
        if changes.shape[1] > m:
            result[-1, -1] = changes[-1, m, m] ** 2 * (self.weight**2 / self.outcome.count).sum()
        return result
