"""The coming values of covariates that are known in advance."""

from typing import Any

import numpy as np
import pandas as pd

from tandemfit._columns.labels import Labels
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._text import counted, listing, match_name, quoted
from tandemfit.forecast._series import frames
from tandemfit.forecast._series.covariates import read_known
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.settling import rounded
from tandemfit.forecast._series.writing import FrameStyle


def with_future(
    history: SeriesSet, table: Any, roles: SeriesRoles, style: FrameStyle, horizon: int
) -> SeriesSet:
    """The series with ``horizon`` more points, whose covariates come from ``table``.

    Without a table they come from the rows without a value that ended the data.
    """
    if not roles.known:
        return history
    wanted = history.lengths[:, None] + np.arange(horizon)
    stamps = history.stamps(np.arange(len(history))[:, None], wanted)
    if table is not None:
        future = _read(table, roles, style, history, stamps)
    elif history.plan.shape[1]:
        future = np.full((len(history), horizon, history.plan.shape[2]), np.nan)
        future[:, : history.plan.shape[1]] = history.plan[:, :horizon]
    elif roles.hidden_cap and len(roles.known) == 1:
        return history.resized(history.lengths + horizon)
    else:
        raise TandemfitError(
            f"The model uses {listing(roles.known)}, so it needs their coming values. Give "
            "future= (--future), with a row for each series and step, or end the data with such "
            "rows and leave their value empty."
        )
    lacking = np.array(style.covariates.sources)[np.isnan(future).any(axis=(0, 1))]
    fault = f"no value of {listing(dict.fromkeys(lacking.tolist()), last='or')}"
    _refuse(np.isnan(future).any(axis=2), fault, history, stamps)
    extended = history.resized(history.lengths + horizon)
    extended.known[extended.offsets[:, None] + wanted] = future
    return extended


def name_new_series(table: Any, roles: SeriesRoles, labels: Labels) -> None:
    """Say which series of a future have no history, and so get no forecast."""
    _, columns = frames.open_frame(table, roles, "The future")
    if factors := _id_factors(columns, roles):
        theirs, _ = Labels.of(factors, len(columns))
        if (new := theirs.index_in(labels) < 0).any():
            notify(
                f"There is no forecast for {listing(theirs.values[new].tolist())} of the future: a "
                "series needs at least one value in the history."
            )


def _id_factors(columns: Columns, roles: SeriesRoles) -> list[Any]:
    if not any(match_name(name, columns.names) for name in roles.ids):
        return []
    return [columns.factor(name) for name in frames.id_columns(columns, roles)]


def _read(
    table: Any, roles: SeriesRoles, style: FrameStyle, history: SeriesSet, wanted: Ints
) -> Floats:
    """(T, H, k) known values at (T, H) stamps, or NaN. Rows without ids hold for all series."""
    table, columns = frames.open_frame(table, roles, "The future")
    cells = read_known(columns, roles.known, style.covariates.text, roles.missing_value)
    series: Ints = np.zeros(len(columns), dtype=np.intp)
    own = np.zeros(len(history), dtype=np.intp)
    if factors := _id_factors(columns, roles):
        series, own = history.labels.locate(factors, len(columns)), np.arange(len(history))
    stamps, present, time_type = frames.read_time(table, columns, roles, series, style)
    calendar = history.calendar
    frames.require_same_time(time_type, calendar, "the future")
    if calendar.rounding:
        stamps = rounded(np.where(present, stamps, 0), calendar.rounding, calendar.zone)
    used = present & (series >= 0) & np.isin(stamps, np.unique(wanted))
    rows = pd.DataFrame(style.covariates.encode(cells.take(used)))
    rows = rows.assign(series=series[used], stamp=stamps[used])
    given = rows.drop_duplicates().set_index(["series", "stamp"])
    index = pd.MultiIndex.from_arrays([np.repeat(own, wanted.shape[1]), wanted.ravel()])
    conflicts = index.isin(given.index[given.index.duplicated()]).reshape(wanted.shape)
    _refuse(conflicts, f"conflicting rows of {listing(roles.known, last='or')}", history, wanted)
    future = given[~given.index.duplicated()].reindex(index).to_numpy(dtype=np.float64)
    return np.asarray(future).reshape(*wanted.shape, len(style.covariates))


def _refuse(wrong: Any, fault: str, history: SeriesSet, stamps: Ints) -> None:
    if wrong.any():
        series, step = np.argwhere(wrong)[0]
        raise TandemfitError(
            f"The future has {fault} for series {quoted(history.labels.values.tolist()[series])} "
            f"at {history.calendar.show(int(stamps[series, step]))} "
            f"({counted(int(wrong.sum()), 'such row')}). It needs one row for each of the "
            f"{counted(wrong.shape[1], 'step')} after every series' end; none may be missing."
        )
