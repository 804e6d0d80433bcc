"""The studentized range of k means, for many contrasts at once.

SciPy integrates each value adaptively, which takes longer than a fit. Here, with s the ratio of the
estimated standard deviation to the true one, and z the largest of k standard normal variables,

    P(range > qs) = E k Φ(z)^(k-1) (1 - (1 - Φ(z - qs) / Φ(z))^(k-1)),

by the trapezoid rule in z and log s, on nodes that follow the mass however small the chance is.
"""

import numpy as np

from tandemfit._engine.arrays import Floats

_Z = np.linspace(-7, 8, 41)
_T = np.linspace(-4.5, 2.5, 43)
_BLOCK = 256


def tukey_p(t: Floats, k: int, df: Floats) -> Floats:
    """The chance that the largest |t| among all the pairs of k means exceeds t."""
    blocks = [slice(start, start + _BLOCK) for start in range(0, len(t), _BLOCK)]
    return np.concatenate([t[:0], *(_tail(t[own, None], k, df[own, None]) for own in blocks)])


def tukey_point(p: float, k: int, df: Floats) -> Floats:
    """The t at which ``tukey_p`` is p.

    Its plain p-value lies between p and Bonferroni's. The logarithm of that is nearly in line with
    that of the adjusted one, so secants find it, and smooth in 1 / df, so a few df serve for all.
    """
    from scipy import special

    def point(log_p: Floats, df: Floats) -> Floats:
        return -special.stdtrit(df, np.exp(log_p) / 2)

    def solved(inverse_df: Floats) -> Floats:
        x, before = np.full((2, len(inverse_df)), np.log([[2 * p / (k * (k - 1))], [p]]))
        own = 1 / inverse_df
        missed = np.log(tukey_p(point(before, own), k, own) / p)
        for _ in range(3):
            now = np.log(tukey_p(point(x, own), k, own) / p)
            step = np.divide(
                now * (x - before), now - missed, np.zeros(len(x)), where=now != missed
            )
            x, before, missed = x - step, x, now
        return x

    ends = [(1 / df).min(), (1 / df).max() + 1e-6]
    return point(np.polynomial.Chebyshev.interpolate(solved, 3, ends)(1 / df), df)


def _tail(t: Floats, k: int, df: Floats) -> Floats:
    from scipy import special

    df = np.clip(df, 0.01, 1e8)
    width = (2 * df) ** -0.5
    log_s = np.sinh(_T) * width - np.log1p(t**2 / df) / 2
    log_density = df * (log_s - np.expm1(2 * log_s) / 2) + np.log(np.cosh(_T))
    # Its constant is that of the same rule at t = 0.
    centred = np.sinh(_T) * width
    total = (np.exp(df * (centred - np.expm1(2 * centred) / 2)) * np.cosh(_T)).sum(axis=1)
    gap = (np.sqrt(2) * np.abs(t) * np.exp(log_s))[..., None]
    z = _Z + gap / 2
    below = special.ndtr(z)
    with np.errstate(divide="ignore"):
        wider = -np.expm1((k - 1) * np.log1p(-special.ndtr(z - gap) / below))
    chances = (np.exp(-(z**2) / 2) * below ** (k - 1) * wider).sum(axis=2)
    chances *= k * (_Z[1] - _Z[0]) / np.sqrt(2 * np.pi)
    return np.minimum((np.exp(log_density) * chances).sum(axis=1) / total, 1)
