"""The search for each kind of outcome, and the errors at its end. X's columns are orthonormal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory
from tandemfit._mixed.chart import Blocks, Root
from tandemfit._mixed.cholesky import SelectedInverse
from tandemfit._mixed.correction import correct
from tandemfit._mixed.families import FAMILIES, MixedFamily
from tandemfit._mixed.fitted import Overdispersion, Reference, ResidualCovariance, Settings
from tandemfit._mixed.gaussian import GaussianDeviance
from tandemfit._mixed.laplace import LaplaceDeviance, LaplaceFit
from tandemfit._mixed.outcomes import Amounts, Counts, Outcome, Ratings, Successes
from tandemfit._mixed.random_design import RandomDesign
from tandemfit._mixed.repeated import Autoregressive, RepeatedDeviance, Structure, stacked
from tandemfit._mixed.sample import Repeats, Sample
from tandemfit._mixed.search import FLAT, covariance_root, minimize

_NO_NOISE = 1e-5
"""With noise below this share of the response's standard deviation, rounding decides."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    family: MixedFamily
    coef: Floats
    covariance: Floats
    """Of the coefficients, then of any thresholds."""
    uncorrected: Floats
    reference: Reference | None
    """Of the coefficients alone."""
    unbounded: Floats
    """(p, ·) directions in which the likelihood rises for ever."""
    root: Root
    scale: float = 1.0
    """The effects are scale · Λu."""
    modes: Floats
    """(q, 1) u"""
    inverse: SelectedInverse
    """The conditional covariance of u."""
    noise_var: float
    residual: ResidualCovariance | None = None
    overdispersion: Overdispersion | None = None
    log_likelihood: float
    maximum_likelihood: Callable[[], float | None]
    converged: bool
    identified: bool


def fit_gaussian(
    design: RandomDesign, slices: Sequence[slice], x: Floats, sample: Sample, settings: Settings
) -> Estimate:
    # The residuals of least squares stand in for y, so that a large mean costs no digits.
    y, n, typical = sample.y - sample.offset, len(sample), sample.weight.mean()
    rough = y @ x / n
    residuals = y - x @ rough
    if (size := float(np.sqrt(np.mean(residuals**2)))) <= 1e-13 * np.abs(y).max():
        raise _no_noise()
    table, weight = np.column_stack([x, residuals / size]), sample.weight / typical
    plain = GaussianDeviance.of(design, table, weight, reml=settings.reml)
    blocks, watch = Blocks(tuple(slices), _units(design, n)), attrgetter("coef_covariance")
    problem: Any = plain
    psi: Floats = np.zeros(0)
    std_devs = plain.rough_std_devs()
    if repeats := sample.repeats:
        structure, stacks = stacked(repeats.kind, repeats.subject, repeats.time, table[:, -1])
        problem = RepeatedDeviance(design, table, weight, structure, stacks, settings.reml)
        psi, std_devs = structure.start, np.minimum(std_devs, 1)
    found = minimize(problem, blocks, psi, blocks.root(np.diag(std_devs)), watch)
    fit, root, psi = found.value, found.root, found.coef
    if (noise := np.sqrt(fit.noise_var)) < _NO_NOISE:
        raise _no_noise()
    log_likelihood = float(-fit.deviance / 2 - plain.freedom * np.log(size))

    @cache
    def maximum_likelihood() -> float | None:
        if not settings.reml:
            return log_likelihood
        try:
            again = minimize(replace(problem, reml=False), blocks, psi, root, watch)
        except np.linalg.LinAlgError:  # with very few rows, it may rise for ever
            return None
        return float(-again.value.deviance / 2 - n * np.log(size)) if again.converged else None

    covariance, noise_var = size**2 * fit.coef_covariance, (size * noise) ** 2 * typical
    residual, identified = None, found.identified
    if repeats:
        residual, noise_var = _residual(repeats, structure, psi, noise_var)
        identified &= covariance_root(found.hessian[: len(psi), : len(psi)]).shape[1] == len(psi)
    return Estimate(
        family=MixedFamily(),
        coef=rough + size * fit.coef,
        covariance=covariance,
        uncorrected=covariance,
        reference=Reference(covariance, size**2 * found.shifts, plain.freedom, covariance),
        unbounded=np.zeros((len(rough), 0)),
        root=root,
        scale=size * noise,
        modes=fit.modes / noise,
        inverse=fit.inverse,
        noise_var=noise_var,
        residual=residual,
        log_likelihood=log_likelihood,
        maximum_likelihood=maximum_likelihood,
        converged=found.converged,
        identified=identified,
    )


def _residual(
    repeats: Repeats, structure: Structure, psi: Floats, noise_var: float
) -> tuple[ResidualCovariance, float]:
    """With the residual variance of the average row."""
    n_subjects = int(repeats.subject.max()) + 1
    if isinstance(structure, Autoregressive):
        rho = structure.correlation(psi)[0]
        covariance = noise_var * np.array([[1, rho], [rho, 1]])
        return ResidualCovariance(covariance, repeats.visits, structure.step, n_subjects), noise_var
    visit = repeats.time.astype(np.intp)
    covariance = noise_var * structure.values(psi)[0].reshape(visit.max() + 1, -1)
    mean = float(covariance.diagonal()[visit].mean())
    return ResidualCovariance(covariance, repeats.visits, 0.0, n_subjects), mean


def fit_laplace(
    design: RandomDesign, slices: Sequence[slice], x: Floats, sample: Sample, settings: Settings
) -> Estimate:
    (n, p), m = x.shape, design.z.shape[1]
    require_memory(100 * n * settings.quadrature, "quadrature", "Use fewer nodes.")
    outcome, dispersed = (
        _outcome(settings.family, sample, x),
        settings.family == "negative_binomial",
    )
    blocks = effects = Blocks(tuple(slices), _units(design, outcome.information))
    mean = float(np.average(sample.y, weights=sample.count))
    if dispersed:
        blocks = Blocks((*slices, slice(m, m + 1)), np.append(blocks.unit, mean**-0.5))
    problem = LaplaceDeviance(design, x, sample.offset, outcome, settings.quadrature)
    start = np.append((outcome.start() - sample.offset) @ x / n, outcome.shape)
    size = np.exp(-outcome.shape[0] / 2) if isinstance(outcome, Amounts) else 1
    root = blocks.root(min(size, 1) * np.eye(m + dispersed) / 2)
    found = minimize(problem, blocks, start, root, lambda _: np.zeros(0))
    fit, alpha = found.value, float(found.root.std_devs[-1] ** 2) if dispersed else 0.0
    # As in lme4, the errors take the negative binomial's α as known.
    kept = slice(len(found.hessian) - dispersed)
    covariance, unbounded = _wald(fit, found.hessian[kept, kept] / 2)

    # The noise on the link's scale is a logistic variable's, or the log of a lognormal one's.
    slopes: Floats = np.zeros((0, len(outcome.shape)))
    noise_var, thresholds = np.pi**2 / 3, slopes.sum(axis=1)
    if isinstance(fit.outcome, Ratings):
        thresholds, slopes = fit.outcome.thresholds, fit.outcome.threshold_slopes
    elif not isinstance(outcome, Successes):
        alpha = float(np.exp(-fit.coef[p])) if isinstance(outcome, Amounts) else alpha
        noise_var = float(np.log1p(isinstance(outcome, Counts) / mean + alpha))
    family = FAMILIES[settings.family](alpha, tuple(thresholds.tolist()))
    covariance = (change := block_diag(np.eye(p), slopes)) @ covariance @ change.T
    log_likelihood = -fit.deviance / 2
    estimate = Estimate(
        family=family,
        coef=fit.coef[:p],
        covariance=covariance,
        uncorrected=covariance,
        reference=None,
        unbounded=unbounded,
        root=found.root.corner(m),
        modes=fit.modes,
        inverse=fit.factor.inverse(),
        noise_var=noise_var,
        log_likelihood=log_likelihood,
        maximum_likelihood=lambda: log_likelihood,
        converged=found.converged,
        identified=found.identified,
    )
    if settings.correction is None:
        return estimate
    mended = correct(fit, effects, known_noise=not family.n_parameters)
    return replace(
        estimate,
        covariance=covariance if mended.covariance is None else mended.covariance,
        reference=mended.reference,
        overdispersion=mended.overdispersion,
    )


def _outcome(family: str, sample: Sample, x: Floats) -> Outcome:
    """With a first guess at its shape."""
    if family == "binomial":
        return Successes(sample.y, sample.count, sample.weight)
    if family == "ordinal":
        return Ratings.of(sample.y, sample.count)
    if family != "gamma":
        return Counts(sample.y, sample.count)
    logs = np.log(sample.y) - sample.offset
    if (variance := np.mean((logs - x @ (logs @ x) / len(x)) ** 2)) < _NO_NOISE**2:
        raise _no_noise()
    return Amounts(sample.y, sample.count, shape=np.log([variance**-0.5 + 1 / variance]))


def _wald(fit: LaplaceFit, information: Floats) -> tuple[Floats, Floats]:
    """The covariance of β and ψ, allowing for Σ's being estimated; and β's unbounded directions.

    Differences are too coarse for a direction with next to no information, so it is set apart.
    """
    p, n_shape = len(fit.coef), len(fit.outcome.shape)
    sizes, axes = np.linalg.eigh(fit.coef_information())
    flat = np.append(sizes <= FLAT, np.zeros(n_shape, bool))
    axes = block_diag(axes, np.eye(n_shape))
    free, shared = axes[:, ~flat], information[:p, p:] @ covariance_root(information[p:, p:])
    own, turn = np.linalg.eigh(free.T @ (information[:p, :p] - shared @ shared.T) @ free)
    root = np.hstack([axes[:, flat], free @ turn])
    root /= np.sqrt(np.maximum(np.append(sizes[sizes <= FLAT], own), 1e-12))
    return root @ root.T, axes[: p - n_shape, flat]


def _units(design: RandomDesign, total_weight: float) -> Floats:
    units = np.empty(design.z.shape[1])
    for span in design.spans:
        units[span.columns] = np.sqrt(span.n_levels / total_weight)
    return units


def _no_noise() -> TandemfitError:
    return TandemfitError(
        "The terms reproduce the response exactly, which leaves no noise to measure errors by. "
        "Look for a term that is computed from it, for a response that is constant within "
        "levels, or for as many random effects as rows."
    )
