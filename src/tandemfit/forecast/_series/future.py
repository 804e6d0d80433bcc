"""The coming values of covariates that are known in advance."""

from typing import Any

import numpy as np
import pandas as pd

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._text import counted, find_name, listing, match_name, quoted
from tandemfit.forecast._series import reading
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.times import read_times


def read_future(table: Any, roles: reading.SeriesRoles, history: SeriesSet, horizon: int) -> Floats:
    """The (T, horizon, k) known values after each series' end. Without ids they hold for all."""
    table, columns = reading.open_frame(table, roles, "The future")
    calendar, where = history.calendar, "the future"
    time = reading.time_column(columns, roles, where)
    stamps, present, time_type = read_times(
        table, columns, time, plain_integers=calendar.clock == "integer"
    )
    reading.require_same_time(time_type, calendar, where)
    known = reading.read_numbers(
        columns, [find_name(name, columns.names, where) for name in roles.known]
    )
    if roles.missing_value is not None:
        known[known == roles.missing_value] = np.nan
    series: Ints = np.zeros(len(columns), dtype=np.intp)
    own = np.zeros(len(history), dtype=np.intp)
    if any(match_name(name, columns.names) for name in roles.ids):
        factors = [columns.factor(name) for name in reading.id_columns(columns, roles, where)]
        series, own = history.labels.locate(factors, len(columns)), np.arange(len(history))
    rows = pd.DataFrame(known).assign(series=series, stamp=stamps)[present & (series >= 0)]
    given = rows.drop_duplicates().set_index(["series", "stamp"])
    wanted = history.stamps(
        np.arange(len(history))[:, None], history.lengths[:, None] + np.arange(horizon)
    )
    index = pd.MultiIndex.from_arrays([np.repeat(own, horizon), wanted.ravel()])
    conflicts = index.isin(given.index[given.index.duplicated()])
    future = given[~given.index.duplicated()].reindex(index).to_numpy(dtype=np.float64)
    for wrong, fault in ((conflicts, "conflicting rows"), (np.isnan(future).any(1), "no value")):
        if wrong.any():
            at = int(wrong.argmax())
            raise TandemfitError(
                f"The future has {fault} of {listing(roles.known, last='or')} for series "
                f"{quoted(history.labels.values.tolist()[at // horizon])} at "
                f"{calendar.show(int(wanted.flat[at]))} ({counted(int(wrong.sum()), 'such row')}). "
                f"It needs one row for each of the {counted(horizon, 'step')} after every series' "
                "end; none may be missing."
            )
    return np.asarray(future).reshape(len(history), horizon, len(roles.known))
