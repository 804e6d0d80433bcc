"""Imputing after the rows are gone.

Write a stand-in c for each missing value of a feature x, and keep an indicator m of those rows as
one more feature. The feature imputed with its task's mean μ_t is x + (μ_t − c) m. Within a task
that is linear in (x, m), so its statistics follow exactly from theirs, whenever μ_t becomes known.
"""

from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.statistics import Statistics


def select_features(statistics: Statistics, features: Ints) -> Statistics:
    """The statistics of some of the features."""
    d = statistics.n_features
    if np.array_equal(features, np.arange(d)):
        return statistics
    columns = np.concatenate([features, d + np.arange(statistics.n_targets)])
    return replace(
        statistics,
        mean=statistics.mean[:, columns],
        values=statistics.values[:, columns],
        products=np.ascontiguousarray(statistics.products[:, features[:, None], columns]),
    )


def present_sums(statistics: Statistics, features: Ints, flags: Ints, stand_in: Floats) -> Floats:
    """(2, T, d) the weighted sum of each feature's values that are not missing, and their weight.

    ``flags`` (d,) is the position of each feature's indicator, or -1 if it has none.
    """
    missing = np.where(flags >= 0, statistics.mean[:, flags], 0)
    present = np.where(missing < 1 - 1e-13, 1 - missing, 0)
    sums = np.where(present > 0, statistics.mean[:, features] - stand_in * missing, 0)
    return np.stack([sums * statistics.weight[:, None], present * statistics.weight[:, None]])


def imputed(statistics: Statistics, features: Ints, flags: Ints, shift: Floats) -> Statistics:
    """The statistics of ``features`` after adding ``shift`` (T, d) where values were missing."""
    result = select_features(statistics, features)
    holed = np.flatnonzero(flags >= 0)
    if not len(holed):
        return result
    flags, shift = flags[holed], shift[:, holed]
    result.mean[:, holed] += shift * statistics.mean[:, flags]
    result.values[:, holed] += shift[statistics.owner] * statistics.values[:, flags]

    columns = np.concatenate([features, statistics.n_features + np.arange(statistics.n_targets)])
    products, shift = statistics.products, shift[statistics.tall]
    # With x' = x + s m:  x'ᵀz' = xᵀz + (xᵀm) s + s (mᵀz').
    result.products[..., holed] += products[:, features[:, None], flags] * shift[:, None]
    flag_rows = products[:, flags[:, None], columns]
    flag_rows[..., holed] += products[:, flags[:, None], flags] * shift[:, None]
    result.products[:, holed] += shift[..., None] * flag_rows
    return result
