"""Each task's noise level, shrunk towards the others' by as much as the data supports."""

from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats
from tandemfit._engine.posterior import InSample

_WEAKEST, _STRONGEST = 2.0, 1e4
STANDS_OUT = 4.0
"""Standard deviations beyond which a task's noise is not like the others'."""


@dataclass(frozen=True)
class NoisePrior:
    """Noise variances are scaled inverse χ²: about ``level``, worth ``strength`` rows; (q,)."""

    level: Floats
    strength: Floats

    @classmethod
    def of(cls, variance: Floats, dof: Floats) -> "NoisePrior":
        """Match the moments of the logarithms of estimates (T, q) with ``dof`` (T,) each."""
        fits = [_match_moments(own[own > 0], dof[own > 0]) for own in variance.T * (dof >= 0.5)]
        return cls(*np.array(fits).T)

    def posterior(self, variance: Floats, dof: Floats) -> tuple[Floats, Floats, Floats]:
        """Each task's prior sum of squares, own sum of squares and prior strength; (T, q) each."""
        dof = dof[:, None]
        ratio = variance / np.where(self.level > 0, self.level, 1)
        apart = np.abs(normal_score(ratio, np.maximum(dof, 0.5), self.strength)) > STANDS_OUT
        strength = np.where(apart, _WEAKEST, self.strength)
        return strength * self.level, dof * variance, strength

    def shrink(self, variance: Floats, dof: Floats) -> Floats:
        """(T, q) the tasks' noise variances."""
        prior, own, strength = self.posterior(variance, dof)
        return (prior + own) / (strength + dof[:, None])


def own_noise(fit: InSample, task_weight: Floats | float = 1.0) -> tuple[Floats, Floats]:
    """Each task's noise variance (T, q) from its own residuals, and its degrees of freedom."""
    known = fit.slack > 1e-9
    divisor = np.where(known, fit.slack * task_weight, np.inf)
    return fit.squares / divisor[:, None], fit.dof * known


def normal_score(ratio: Floats, dof: Floats, denominator_dof: Floats | float = np.inf) -> Floats:
    """An F or χ²/dof statistic as a standard normal one, by its cube root (Paulson)."""
    top, bottom, root = 2 / (9 * dof), 2 / (9 * denominator_dof), np.cbrt(ratio)
    return ((1 - bottom) * root - (1 - top)) / np.sqrt(bottom * root**2 + top)


def _trigamma(x: Floats | float) -> Floats | float:
    # Within 0.2% for x ≥ 1/4, and a hundred times as fast as the exact function.
    y = 1 / (x + 1)
    return 1 / x**2 + y * (1 + y * (0.5 + y / 6))


def _match_moments(variance: Floats, dof: Floats) -> tuple[float, float]:
    if not len(variance):
        return 0.0, _STRONGEST
    half = dof / 2
    logs, sampling = (
        np.log(variance * half) - scipy.special.digamma(half),
        np.asarray(_trigamma(half)),
    )
    usual, centre, between = np.ones(len(logs), bool), float(np.median(logs)), 0.0
    if len(logs) > 3:
        # Medians first, so that one corrupt task does not make everyone look different.
        spread = (1.4826 * np.median(np.abs(logs - centre))) ** 2
        between = max(float(spread - np.median(sampling)), 0.0)
        usual = np.square(logs - centre) < (STANDS_OUT + 1) ** 2 * (sampling + between)
    logs, sampling = logs[usual], sampling[usual]
    for _ in range(3):
        weight = 1 / (sampling + between)
        centre = float(weight @ logs / weight.sum())
        excess = np.square(logs - centre) - sampling + 1 / weight.sum()
        between = max(float(weight**2 @ excess / (weight @ weight)), 0.0)
    between = float(np.clip(between, _trigamma(_STRONGEST / 2), _trigamma(_WEAKEST / 2)))
    prior_half = scipy.optimize.brentq(
        lambda x: _trigamma(x) - between, _WEAKEST / 4, _STRONGEST, xtol=1e-12
    )
    return float(np.exp(centre + scipy.special.digamma(prior_half)) / prior_half), 2 * prior_half
