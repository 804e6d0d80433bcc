"""t and F tests of linear functions of the effects, and their degrees of freedom."""

from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._levels import checked_level
from tandemfit._mixed.fitted import FixedEffects, Reference

Results = dict[str, Any]
"""A table, as a dictionary of columns."""

FIGURES = (
    *("estimate", "std_error", "df", "statistic", "p_value", "lower", "upper"),
    *("ratio", "ratio_lower", "ratio_upper"),
)
_MATCHED = 0.95


def t_tests(fixed: FixedEffects, rows: Floats, level: float, null: Floats | float = 0) -> Results:
    from scipy import special

    estimate, error = rows @ fixed.coef, np.sqrt(_variances(fixed.covariance, rows))
    df = np.full(len(rows), np.inf)
    if reference := fixed.reference:
        shrinkage = _variances(reference.covariance, rows) / _variances(reference.shrunk, rows)
        df = _allowing_for(shrinkage, 1, _satterthwaite(reference, rows))
    statistic = (estimate - null) / error
    half = error * special.stdtrit(df, 0.5 + checked_level(level) / 200)
    return {
        **{"estimate": estimate, "std_error": error, "df": df, "statistic": statistic},
        "p_value": 2 * special.stdtr(df, -np.abs(statistic)),
        **{"lower": estimate - half, "upper": estimate + half},
    }


def ratios(found: Results, log_base: float) -> Results:
    """Estimates and their intervals as ratios, if they are logarithms."""
    names = (
        {"ratio": "estimate", "ratio_lower": "lower", "ratio_upper": "upper"} if log_base else {}
    )
    with np.errstate(over="ignore"):
        return {name: np.exp(log_base * np.asarray(found[own])) for name, own in names.items()}


def f_test(
    fixed: FixedEffects, rows: Floats, null: Floats | float = 0
) -> tuple[float, float, float]:
    """F, its residual degrees of freedom and its p-value, for rows that are independent."""
    from scipy import special

    count, gaps = len(rows), rows @ fixed.coef - null
    statistic = float(gaps @ np.linalg.solve(rows @ fixed.covariance @ rows.T, gaps)) / count
    if fixed.reference is None:
        return statistic, np.inf, float(special.chdtrc(count, count * statistic))
    df, shrinkage = joint_df(fixed.reference, rows)
    df = float(_allowing_for(np.array(shrinkage), count, np.array(df)))
    return statistic, df, float(special.fdtrc(count, df, statistic))


def joint_df(reference: Reference, rows: Floats) -> tuple[float, float]:
    """Fai and Cornelius's degrees of freedom, and by what factor the variances were shrunk.

    They are those of the F whose mean is that of the independent contrasts' squared t.
    """
    each = _satterthwaite(
        reference, np.linalg.eigh(rows @ reference.covariance @ rows.T)[1].T @ rows
    )
    df = 2 + len(rows) / (1 / (each - 2)).sum() if each.min() > 2 else min(each.max(), 2)
    return float(df), mean_ratio(reference.covariance, reference.shrunk, rows)


def mean_ratio(one: Floats, other: Floats, rows: Floats) -> float:
    """Of the variances under two covariances, over the contrasts that the rows span."""
    return float(np.linalg.solve(rows @ other @ rows.T, rows @ one @ rows.T).trace()) / len(rows)


def _variances(covariance: Floats, rows: Floats) -> Floats:
    return ((rows @ covariance) * rows).sum(axis=-1)


def _satterthwaite(reference: Reference, rows: Floats) -> Floats:
    """2v² / var(v), for each contrast's variance v.

    The noise variance, measured from its best value given the other variances, is independent of
    them, and adds 2v²/ν.
    """
    variance = _variances(reference.covariance, rows)
    moved = sum(
        ((_variances(shift, rows) / variance) ** 2 for shift in reference.shifts), 0 * variance
    )
    return 1 / (moved / 2 + 1 / reference.noise_df)


def _allowing_for(shrinkage: Floats, count: int, df: Floats) -> Floats:
    """Fewer degrees of freedom, for a variance that is too small by the factor ``shrinkage``.

    Wald's statistic is then that multiple of an F. The result's F has the same 5% point, so the
    standard errors can stay the likelihood's own.
    """
    from scipy import special

    if not (shrunk := shrinkage > 1 + 1e-6).any():
        return df
    point = np.where(shrunk, shrinkage, 1) * special.fdtri(count, df, _MATCHED)
    return np.where(shrunk, np.fmin(special.fdtridfd(count, _MATCHED, point), df), df)
