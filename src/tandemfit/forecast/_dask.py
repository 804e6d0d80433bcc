"""A Dask frame of many series. Each series is moved whole to one partition and stays there."""

import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tandemfit._columns.table import as_columns
from tandemfit._errors import TandemfitError, TandemfitWarning, notify
from tandemfit._sources.dask import client as dask_client
from tandemfit._sources.dask.partitions import partition_place, require_frame
from tandemfit._sources.dask.shards import DaskShards
from tandemfit._sources.shards import R, Shards, T
from tandemfit._text import find_name, match_name
from tandemfit.forecast._series.blank_ends import Ends
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._series.covariates import Covariates, text_columns
from tandemfit.forecast._series.frames import require_same_time
from tandemfit.forecast._series.grid import place_on_grid
from tandemfit.forecast._series.reading import Points, read_points
from tandemfit.forecast._series.repeats import extent, settle
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._series.writing import FrameStyle

_ORDER = "tandemfit row order"
_NOTICES = threading.Lock()


def series_frame(parts: Shards[T], function: Callable[[T, Any], Any], table: Any = None) -> Any:
    """The frame that ``function`` makes of each part and a table; with Dask, a lazy one."""
    if not isinstance(parts, DaskShards):
        return function(parts.items[0], table.compute() if dask_client.is_dask(table) else table)
    if dask_client.is_dask(table):
        (table,) = table.repartition(npartitions=1).to_delayed()
    else:
        table = dask_client.constant(table)
    filled = parts.take(np.flatnonzero(dask_client.compute(parts.tasks(len))))
    frames = filled.tasks(lambda pieces, table: function(pieces[0], table), table)
    meta = dask_client.compute(dask_client.call(lambda frame: frame.iloc[:0], frames[0]))
    return dask_client.dask_module("dask.dataframe").from_delayed(frames, meta, verify_meta=False)


def distinct_ids(table: Any, roles: SeriesRoles) -> Any:
    """A frame in memory that has every id of ``table``."""
    if not dask_client.is_dask(table):
        return table
    names = list(map(str, table.columns))
    ids = [found for name in roles.ids if (found := match_name(name, names))]
    return table[ids or names[:1]].drop_duplicates().compute()


def read_dask(
    table: Any, roles: SeriesRoles, fitted: tuple[Calendar, FrameStyle] | None
) -> tuple[Shards[SeriesSet], Calendar, FrameStyle]:
    require_frame(table)
    if table.index.name is not None and table.index.name not in table.columns:
        table = table.reset_index()
    where = "the Dask frame, which must be long: an id, a time and a value in each row"
    ids = [find_name(name, list(map(str, table.columns)), where) for name in roles.ids]
    shuffled = table.map_partitions(_numbered, meta=_numbered(table._meta)).shuffle(on=ids)
    frames: Shards[pd.DataFrame] = DaskShards([(_listed, part) for part in shuffled.to_delayed()])
    calendar, like = fitted or (None, None)
    text = None
    if like is None and roles.known:
        # A partition's own cells may all look like numbers, or all be empty.
        text = set().union(*frames.collect(lambda f: text_columns(as_columns(f), roles.known)))
    read = partial(read_points, roles=roles, fitted=like, text=text)
    try:
        points = _with_notices(frames, lambda f: [read(f)] if _has_values(f, roles) else [])
    except TandemfitError:
        # The shuffle has lost the place of a bad row; reading the partitions as given finds it.
        for number, part in enumerate(table.to_delayed()):
            dask_client.compute(dask_client.call(partial(_check, read, roles, number), part))
        raise
    found = points.collect(lambda part: (len(part.values), part.style))
    if not found:
        raise TandemfitError("The Dask frame has no value to forecast.")
    most, style = max(found, key=lambda pair: pair[0])
    if like is None and any(own.time_type.periods != style.time_type.periods for _, own in found):
        # A partition with few rows may have taken weeks for months.
        read = partial(read, fitted=style, text=text or ())
        points = _with_notices(frames, lambda f: [read(f)] if _has_values(f, roles) else [])
        found = points.collect(lambda part: (len(part.values), part.style))
    if calendar is None:
        # The largest partition speaks for all, and a time off its grid is named where it lies.
        calendars = points.collect(lambda p: p.calendar(roles) if len(p.values) == most else None)
        calendar = next(filter(None, calendars))
    for _, own in found:
        require_same_time(own.time_type, calendar, "the Dask frame")
    grid = calendar
    if grid.rounding or grid.gathered:
        extents = points.collect(lambda part: extent(part, grid))
        points = _with_notices(points, lambda part: [settle(part, grid, roles, extents)])
    tallies, ends = zip(*points.collect(lambda p: (p.known.tally(), Ends.of(p))), strict=True)
    covariates = like.covariates if like else Covariates.of(roles.known, tallies)
    end = Ends.merge(ends)
    parts = _with_notices(points, lambda part: [place_on_grid(part, grid, roles, covariates, end)])
    return parts, grid, replace(style, covariates=covariates)


def _numbered(frame: pd.DataFrame, partition_info: dict[str, int] | None = None) -> pd.DataFrame:
    """The shuffle may reorder rows, and which of two repeats is the first must not change."""
    first = (partition_info or {"number": 0})["number"] << 40
    return frame.assign(**{_ORDER: first + np.arange(len(frame))})


def _listed(frame: pd.DataFrame) -> list[pd.DataFrame]:
    return [frame.sort_values(_ORDER).drop(columns=_ORDER)] if len(frame) else []


def _has_values(frame: pd.DataFrame, roles: SeriesRoles) -> bool:
    return len(frame) > 0 and (roles.target not in frame or bool(frame[roles.target].notna().any()))


def _check(
    read: Callable[..., Points], roles: SeriesRoles, number: int, frame: pd.DataFrame
) -> None:
    if _has_values(frame, roles):
        _noting(lambda part: read(part, place=partition_place(number)), frame)


def _noting(function: Callable[[T], R], item: T) -> tuple[R, list[str]]:
    """A result and its notices, which could not otherwise leave a worker."""
    with _NOTICES, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TandemfitWarning)
        return function(item), [str(warning.message) for warning in caught]


def _with_notices(shards: Shards[T], function: Callable[[T], list[R]]) -> Shards[R]:
    """Expand the shards, and give the first notice of each kind."""
    results = shards.map(partial(_noting, function))
    kinds: dict[str, str] = {}
    for notices in results.collect(lambda result: result[1]):
        for notice in notices:
            kinds.setdefault(re.sub(r"[\d,.-]+", "", notice)[:12], notice)
    for notice in kinds.values():
        notify(f"In one partition, and perhaps in others: {notice}")
    return results.expand(lambda result: result[0])
