"""Wald's errors and tests, mended for overdispersion and for few groups. The estimates stay.

Near its maximum, the likelihood is that of a linear mixed model of the *working rows*: responses
η + score / w, with weights w. Fitting that model by REML shows what Wald's figures ignore: how
uncertain the variances are, which gives Satterthwaite's degrees of freedom, and how much maximum
likelihood has shrunk them.

If counts or trials scatter more than the family allows, a working row's variance is taken to be
(a + bw) / w: quasi-likelihood's when b = 0, and a negative binomial's when a = 1. The estimates are
Gᵀ times the working responses, so their covariance is then GᵀVG, with V refitted to allow for it.
Multiplying all errors by one factor would not do, since the random effects have already absorbed
the extra scatter of whatever is compared between groups.
"""

from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._mixed.chart import Blocks
from tandemfit._mixed.fitted import Overdispersion, Reference
from tandemfit._mixed.gaussian import GaussianDeviance, GaussianFit
from tandemfit._mixed.laplace import LaplaceFit
from tandemfit._mixed.search import Minimum, minimize

_CLEAR = 0.02
"""The p-value of Pearson's statistic below which data are overdispersed."""
_LEAST_WEIGHT = 1e-8
"""Of the mean. Rows that are predicted perfectly would otherwise leave some effect no weight."""
_BENDS = np.append(0, np.geomspace(1e-2, 1e2, 25))
"""The values of b / a that are tried, in units of one over the mean weight."""


@dataclass(frozen=True)
class Correction:
    reference: Reference
    covariance: Floats | None
    """If it is not Wald's."""
    overdispersion: Overdispersion | None


def correct(fit: LaplaceFit, blocks: Blocks, *, known_noise: bool) -> Correction:
    """``known_noise`` is whether the family leaves no dispersion to estimate."""
    problem, outcome = fit.problem, fit.outcome
    design, x, p = problem.design, problem.x, problem.x.shape[1]
    weight = outcome.working_weights(fit.eta)
    weight = np.maximum(weight, _LEAST_WEIGHT * weight.mean())
    residual = outcome.derivatives(fit.eta)[0] / weight
    table = np.column_stack([x, fit.eta - problem.offset - x @ fit.coef[:p] + residual])
    n_rows = max(float(outcome.count.sum()), len(x))

    def working(weight: Floats, *, known: bool) -> GaussianDeviance:
        model = replace(GaussianDeviance.of(design, table, weight, reml=True), n_rows=n_rows)
        return model.with_known_noise() if known else model

    def fitted(model: GaussianDeviance) -> Minimum[GaussianFit]:
        return minimize(model, blocks, np.zeros(0), fit.root, attrgetter("coef_covariance"))

    model = working(weight, known=known_noise)
    if known_noise and (free := outcome.may_be_overdispersed).any():
        influence, leverage = _influence(model(np.zeros(0), fit.root, None), weight, fit)
        each = weight / outcome.count
        rest = np.maximum(outcome.count - leverage, 0)
        if found := _overdispersion((weight * residual**2)[free], rest[free], each[free]):
            pearson, bend = found
            refit = fitted(model := working(weight / (1 + bend * each), known=False))
            noise = refit.value.noise_var
            by_level = design.apply(refit.root.matrix.T, design.transpose @ influence)
            by_row = influence * np.sqrt((1 + bend * each) / weight)[:, None]
            restricted = refit.value.coef_covariance
            return Correction(
                Reference(restricted, refit.shifts, model.freedom, restricted),
                noise * (by_row.T @ by_row + by_level.T @ by_level),
                Overdispersion(pearson, noise, noise * bend),
            )
    refit, plain = fitted(model), fitted(replace(model, reml=False)).value.coef_covariance
    freedom = max(outcome.n_trials - p, 1) if known_noise else model.freedom
    return Correction(
        Reference(refit.value.coef_covariance, refit.shifts, freedom, plain), None, None
    )


def _influence(linear: GaussianFit, weight: Floats, fit: LaplaceFit) -> tuple[Floats, Floats]:
    """G = V⁻¹X(XᵀV⁻¹X)⁻¹, and each row's leverage on its own prediction."""
    design, root, whitener = fit.problem.design, fit.root.matrix, linear.whitener[:-1, :-1]
    rest = fit.problem.x @ whitener - design.matrix @ design.apply(root, linear.scores[:, :-1])
    z = design.z @ root
    variance = (z * linear.inverse.times(design.index, z)).sum(axis=1) + (rest**2).sum(axis=1)
    return weight[:, None] * rest @ whitener.T, weight * variance


def _overdispersion(squares: Floats, df: Floats, weight: Floats) -> tuple[float, float] | None:
    """Pearson's statistic over its degrees of freedom, and b / a, if that is clearly above 1.

    ``squares`` are the rows' parts of the statistic, and ``df`` their parts of its expectation.
    """
    from scipy import special

    if df.sum() < 1 or special.chdtrc(df.sum(), squares.sum()) > _CLEAR:
        return None

    def deviance(bend: float) -> float:
        shape = 1 + bend * weight
        return df.sum() * np.log((squares / shape).sum()) + df @ np.log(shape)

    return float(squares.sum() / df.sum()), float(min(_BENDS / weight.mean(), key=deviance))
