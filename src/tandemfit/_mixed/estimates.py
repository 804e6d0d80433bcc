"""The search for each kind of outcome, and the errors at its end. X's columns are orthonormal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory
from tandemfit._mixed.chart import Blocks, Root
from tandemfit._mixed.cholesky import SelectedInverse
from tandemfit._mixed.fitted import Settings
from tandemfit._mixed.gaussian import GaussianDeviance
from tandemfit._mixed.laplace import LaplaceDeviance
from tandemfit._mixed.outcomes import Outcome
from tandemfit._mixed.random_design import RandomDesign
from tandemfit._mixed.sample import Sample
from tandemfit._mixed.search import minimize

_NO_NOISE = 1e-5
"""With noise below this share of the response's spread, rounding decides the likelihood."""
_FLAT = 1e-5
"""Less curvature than this, in a direction of natural length, is no information."""


@dataclass(frozen=True)
class Estimate:
    coef: Floats
    covariance: Floats
    wobble: Floats
    unbounded: Floats
    """(p, ·) directions in which the likelihood rises for ever."""
    root: Root
    scale: float
    """The effects are scale · Λu."""
    modes: Floats
    """(q, 1) u"""
    inverse: SelectedInverse
    """The conditional covariance of u."""
    noise_var: float
    alpha: float
    log_likelihood: float
    maximum_likelihood: Callable[[], float]
    converged: bool
    identified: bool


def fit_gaussian(
    design: RandomDesign, slices: Sequence[slice], x: Floats, sample: Sample, settings: Settings
) -> Estimate:
    # The residuals of least squares stand in for y, so that a large mean costs no digits.
    y, n, typical = sample.y - sample.offset, len(sample), sample.weight.mean()
    rough = y @ x / n
    residuals = y - x @ rough
    if (spread := float(np.sqrt(np.mean(residuals**2)))) <= 1e-13 * np.abs(y).max():
        raise _no_noise()
    table = np.column_stack([x, residuals / spread])
    problem = GaussianDeviance.of(design, table, sample.weight / typical, reml=settings.reml)
    blocks, watch = Blocks(tuple(slices), _units(design, n)), attrgetter("coef_covariance")
    start = blocks.root(np.diag(problem.rough_spreads()))
    found = minimize(problem, blocks, np.zeros(0), start, watch)
    fit, root = found.value, found.root
    if (noise := np.sqrt(fit.noise_var)) < _NO_NOISE:
        raise _no_noise()
    log_likelihood = float(-fit.deviance / 2 - problem.freedom * np.log(spread))

    @cache
    def maximum_likelihood() -> float:
        if not settings.reml:
            return log_likelihood
        again = minimize(replace(problem, reml=False), blocks, np.zeros(0), root, watch)
        return float(-again.value.deviance / 2 - n * np.log(spread))

    wobble = np.tensordot(_inverse_root(found.hessian / 2).T, found.slopes, 1)
    return Estimate(
        coef=rough + spread * fit.coef,
        covariance=spread**2 * fit.coef_covariance,
        wobble=spread**2 * wobble,
        unbounded=np.zeros((len(rough), 0)),
        root=root,
        scale=spread * noise,
        modes=fit.modes / noise,
        inverse=fit.inverse,
        noise_var=(spread * noise) ** 2 * typical,
        alpha=0.0,
        log_likelihood=log_likelihood,
        maximum_likelihood=maximum_likelihood,
        converged=found.converged,
        identified=found.identified,
    )


def fit_laplace(
    design: RandomDesign, slices: Sequence[slice], x: Floats, sample: Sample, settings: Settings
) -> Estimate:
    (n, p), m = x.shape, design.z.shape[1]
    require_memory(100 * n * settings.quadrature, "quadrature", "Use fewer nodes.")
    binomial, dispersed = settings.family == "binomial", settings.family == "negative_binomial"
    outcome = Outcome(sample.y, sample.weight if binomial else None)
    mean = sample.y.sum() / sample.weight.sum()
    blocks = Blocks(tuple(slices), _units(design, sample.y.sum() * (1 - mean * binomial)))
    if dispersed:
        blocks = Blocks((*slices, slice(m, m + 1)), np.append(blocks.unit, mean**-0.5))
    problem = LaplaceDeviance(design, x, sample.offset, outcome, settings.quadrature)
    start = (outcome.start() - sample.offset) @ x / n, blocks.root(np.eye(m + dispersed) / 2)
    found = minimize(problem, blocks, *start, lambda _: np.zeros(0))
    fit, alpha = found.value, float(found.root.spreads[-1] ** 2) if dispersed else 0.0

    # As in lme4, the errors allow for Σ's being estimated, and take α as known. Differences are
    # too coarse for a direction that has next to no information, so that is set apart first.
    hessian = found.hessian[: len(found.hessian) - dispersed, : len(found.hessian) - dispersed] / 2
    sizes, axes = np.linalg.eigh(fit.coef_information())
    free, unbounded = axes[:, sizes > _FLAT], axes[:, sizes <= _FLAT]
    shared = hessian[:p, p:] @ _inverse_root(hessian[p:, p:])
    own, turn = np.linalg.eigh(free.T @ (hessian[:p, :p] - shared @ shared.T) @ free)
    root = np.hstack([unbounded, free @ turn]) / np.sqrt(
        np.maximum(np.append(sizes[sizes <= _FLAT], own), 1e-12)
    )
    # The variance of a logistic variable, or that of the log of a lognormal one like the counts.
    noise_var = np.pi**2 / 3 if binomial else float(np.log1p(1 / mean + alpha))
    log_likelihood = -fit.deviance / 2
    return Estimate(
        coef=fit.coef,
        covariance=root @ root.T,
        wobble=np.zeros((0, p, p)),
        unbounded=unbounded,
        root=found.root.corner(m),
        scale=1.0,
        modes=fit.modes,
        inverse=fit.factor.inverse(),
        noise_var=noise_var,
        alpha=alpha,
        log_likelihood=log_likelihood,
        maximum_likelihood=lambda: log_likelihood,
        converged=found.converged,
        identified=found.identified,
    )


def _units(design: RandomDesign, total_weight: float) -> Floats:
    units = np.empty(design.z.shape[1])
    for span in design.spans:
        units[span.columns] = np.sqrt(span.n_levels / total_weight)
    return units


def _inverse_root(information: Floats) -> Floats:
    """R such that RRᵀ is the inverse, apart from flat directions."""
    sizes, axes = np.linalg.eigh(information)
    return axes[:, sizes > _FLAT] / np.sqrt(sizes[sizes > _FLAT])


def _no_noise() -> TandemfitError:
    return TandemfitError(
        "The terms reproduce the response exactly, which leaves no noise to measure errors by. "
        "Look for a term that is computed from it, for a response that is constant within "
        "levels, or for as many random effects as rows."
    )
