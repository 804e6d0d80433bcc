"""Forecasters of formats 1 and 2, in the layout of format 3."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Header = dict[str, Any]
Arrays = dict[str, NDArray[Any]]

_LATER_KEYS = {
    "calendar": {"cycle": 0, "slots": [], "leaps": [], "rounding": []},
    "frame": {"time_naive": False, "time_fields": [], "time_ends_day": False},
}
_UNLIMITED = 1e300


def upgrade_series(header: Header, arrays: Arrays) -> None:
    """What all forecasters hold: the calendar, the frame's style, the history and the bands."""
    known = header["arguments"]["known"]
    n_known = 1 if isinstance(known, str) else len(known or ())
    n_series = len(arrays["signed"])
    header.setdefault("infinite", [])
    arrays["caps"] = np.full(n_series + 1, np.inf)
    for part, defaults in _LATER_KEYS.items():
        header[part] = defaults | header[part]
    header["frame"].setdefault("known_labels", [[]] * n_known)
    if "history/values" in arrays:
        header.setdefault("history", {"kinds": [""] * n_series})
        arrays.setdefault("history/plan", np.empty((n_series, 0, arrays["history/known"].shape[1])))
    if "bands/growth" in arrays:
        _symmetric_bands(header["bands"], arrays, n_series)
    else:
        header["bands"]["disagreement"] = 1.0
        for part in "steps", "totals":
            arrays[f"bands/{part}/edges"] = 0.02 * np.sinh(np.linspace(-11, 11, 881))
    # Errors did not grow with the forecast, and no zero was taken as foreseen.
    header["bands"]["power"] = 0.0
    arrays["bands/traits"] = np.c_[arrays["bands/traits"], np.ones(n_series)]


def upgrade_forecaster(header: Header, arrays: Arrays) -> None:
    upgrade_series(header, arrays)
    engine, n_series = header["engine"], len(arrays["signed"])
    if "adjustment" not in engine:
        _linear_covariates(engine, arrays, n_series)
    for name in [name for name in arrays if name.endswith("/change")]:
        arrays.setdefault(name.replace("/change", "/lift"), np.zeros(n_series))
        arrays[name.replace("/change", "/cycles")] = np.zeros(0, np.int64)
    for number in range(engine["candidates"]):
        candidate = engine[f"candidate{number}"]
        candidate["effects"] = candidate.pop("covariates")
    if "terms" in engine:
        values = arrays["engine/terms/values"]
        arrays["engine/terms/values"] = np.c_[values, np.full(len(values), np.nan)]
    adjustment = engine["adjustment"]
    adjustment["inputs"] = []
    # No run of zeros is a stock-out, nothing is shifted, and there are no steps or bulk orders.
    later = np.tile([np.inf, 0, 1, np.inf, np.inf, np.inf, 0, np.inf], (n_series, 1))
    arrays["engine/adjustment/screens"] = np.c_[arrays["engine/adjustment/screens"], later]
    if "effects" in adjustment:
        parts = ["weekday"] * ("weekday" in adjustment["blocks"])
        adjustment["effects"]["known"] = {"parts": parts, "lags": []}


def _symmetric_bands(header: Header, arrays: Arrays, n_series: int) -> None:
    """Format 1 measured absolute errors of single steps, in units of the recent changes alone."""
    edges, share = np.geomspace(1e-3, 1e3, 601), arrays.pop("bands/cumulative")
    growth = arrays["bands/steps/growth"] = arrays.pop("bands/growth")
    arrays["bands/steps/edges"] = np.r_[-edges[::-1], edges]
    arrays["bands/steps/cumulative"] = np.r_[1 - share[::-1], 1 + share] / 2
    arrays["bands/steps/shape"] = np.zeros((growth.shape[1], 2))
    # The traits of a series that is no count, may be negative, and has any range.
    traits = [-_UNLIMITED, _UNLIMITED, 0, 1 / _UNLIMITED, 0, 1, 1]
    arrays["bands/traits"] = np.tile(traits, (n_series, 1))
    header.update(season=1, disagreement=0.0)


def _linear_covariates(engine: Header, arrays: Arrays, n_series: int) -> None:
    """Format 1 had one slope a known column, and no calendar, closures or screens."""
    nothing: Header = {"names": []}
    engine["adjustment"] = {"blocks": [], "holidays": nothing, "events": nothing}
    own: Arrays = {
        "closures": np.zeros((n_series + 1, 0), dtype=bool),
        "screens": np.tile([0, 1, np.inf, np.inf], (n_series, 1)),
    }
    for name in "holidays/days", "holidays/codes", "events/days", "events/codes":
        own[name] = np.zeros(0, np.int64)
    views = [arrays.get(f"engine/{name}-covariates/effects") for name in ("plain", "log")]
    if found := [view for view in views if view is not None]:
        engine["adjustment"]["effects"] = {"kinds": []}
        coef = np.dstack([np.zeros_like(found[0]) if view is None else view for view in views])
        k, unit = coef.shape[1], _mean_sizes(arrays, n_series)
        # Slopes are now shares of a series' size, and a new series gets their mean.
        coef[:-1, :, 0] /= unit[:, None]
        coef[-1] = coef[:-1].mean(axis=0)
        effects = {"unit": unit, "mean": np.zeros((n_series, k)), "coef": coef}
        known = {"flag": True, "centred": False, "relative": False, "scale": 1.0}
        effects |= {f"known/{name}": np.full(k, value) for name, value in known.items()}
        effects["known/knots"] = np.zeros((k, 3))
        effects["known/limits"] = np.tile([-_UNLIMITED, _UNLIMITED], (k, 1))
        own |= {f"effects/{name}": array for name, array in effects.items()}
    arrays.update({f"engine/adjustment/{name}": array for name, array in own.items()})


def _mean_sizes(arrays: Arrays, n_series: int) -> NDArray[np.float64]:
    if "history/values" not in arrays:
        return np.ones(n_series)
    each = np.split(arrays["history/values"], np.cumsum(arrays["history/lengths"])[:-1])
    return np.array([np.nanmean(np.abs(values)) or 1.0 for values in each])
