"""Reading the files of `forecast` and `backtest`: the series, their future and the events."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import polars as pl

from tandemfit._cli import series_columns as guessing
from tandemfit._cli.options import split_commas
from tandemfit._columns.table import Place
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.cells import dates
from tandemfit._io.tables.cells.rules import Stamp
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.reading import OpenTable, Scan, open_table
from tandemfit._text import find_name, listing, match_name
from tandemfit.forecast._series.across import time_names
from tandemfit.forecast._series.roles import DEFAULT_ID, DEFAULT_TARGET, DEFAULT_TIME, SeriesRoles

_FLAGS = {
    DEFAULT_TIME: "the time (--time)",
    DEFAULT_ID: "the id (--id)",
    DEFAULT_TARGET: "the value (--value)",
}


@dataclass(frozen=True)
class SeriesFile:
    """A table of series, and what its columns were found to be."""

    frame: Any
    place: Place
    roles: SeriesRoles
    """With the columns that were guessed."""
    usual: dict[str, str]
    """The name that each guessed column has in results."""
    labels: list[str]
    """The columns that were kept as typed."""
    options: ReadOptions
    """With the order of its dates, for other files that may not show it."""

    def read_future(self, path: str) -> pl.DataFrame:
        roles = self.roles
        table = open_table(path, self.options, expected=roles.known)
        # The future may use the names of the results.
        own = {u: name for name, u in self.usual.items() if not match_name(name, table.columns)}
        spelled = {name: usual for usual, name in own.items()}
        labels = [spelled.get(name, name) for name in self.labels]
        times = [spelled.get(name, name) for name in roles.times]
        wanted = [match_name(name, table.columns) for name in (*labels, *times, *roles.known)]
        has_time = all(match_name(name, table.columns) for name in times)
        scan = table.scan(
            labels=labels,
            numbers=[name for name in roles.known if name not in labels],
            dates=[name for name in times if name not in labels],
            only=filter(None, wanted) if has_time else None,
        )
        future = scan.read().rename(own, strict=False)
        dated = [name for name, dtype in future.schema.items() if dtype in (pl.Date, pl.Datetime)]
        return future if has_time or len(dated) != 1 else future.rename({dated[0]: roles.times[0]})


def read_series_file(
    paths: Sequence[str], options: ReadOptions, roles: SeriesRoles, client: Any = None
) -> SeriesFile:
    """Read what the roles name, and guess the columns that they leave at their usual names."""
    stated = [
        *roles.times,
        roles.target,
        *roles.ids,
        *roles.known,
        *roles.past,
        *roles.share_within,
    ]
    stated = [name for name in split_commas(stated) if name not in _FLAGS]
    table = open_table(paths, options, expected=stated)
    if not match_name(roles.times[0], table.columns):
        roles = replace(roles, times=split_commas(roles.times) or roles.times)

    def find(names: Sequence[str], usual: str = "") -> list[str]:
        if tuple(names) == (usual,):
            return [*filter(None, [match_name(usual, table.columns)])]
        return [find_name(name, table.columns, table.name) for name in names]

    ids, known, kinds = find(roles.ids, DEFAULT_ID), find(roles.known), find(roles.share_within)
    past = find(roles.past)
    unwanted = table.row_numbers([*stated, *ids, *known, *past, *kinds])
    names = [name for name in table.columns if name not in unwanted]
    sample, across = table.parts[0].cells(names), time_names(names)
    guessed: dict[str, list[str]] = {}
    if across and len(roles.times) == 1 and not match_name(roles.times[0], table.columns):
        others = sample.drop(across)
        # An item's date of launch may repeat; the dates of a wide table do not.
        time = guessing.guess_time(others) if others.width else []
        if not time or others.n_unique(time) < len(others) or len(others) < 3:
            return _read_across(table, roles, across, others.columns, client)
    times, value = find(roles.times, DEFAULT_TIME), find([roles.target], DEFAULT_TARGET)
    taken = {*times, *value, *ids, *known, *past, *kinds}
    free = [name for name in names if name not in taken]
    if not times:
        times = guessed[DEFAULT_TIME] = guessing.guess_time(sample[free]) if free else []
        if not times:
            raise guessing.needs_time(sample[free], table.name)
        free = [name for name in free if name not in times]
    elif len(times) == 1 and roles.duplicates == "error":
        finer = guessing.with_companions(sample[[*times, *free]], times[0])
        if finer and sample.n_unique([*ids, *finer]) > sample.n_unique([*ids, *times]):
            raise TandemfitError(
                f"The times in {listing(times)} of {table.name} repeat. If {listing(finer)} make "
                f"the time together, give --time {guessing.flag_value(finer)}."
            )

    if len(times) > 1:
        labels = [name for name in times if not guessing.holds_dates(sample[name])]
    else:
        labels = times * bool(guessing.periods_in(sample[times[0]]))
    labels += [name for name in known if guessing.holds(sample[name]) in ("text", "date")]
    labels += [*ids, *kinds]
    # A column that is not a value can only be the id. As text it cannot stop the work.
    free = [] if ids and value else free
    numbers = value or guessing.number_columns(sample[free])
    scan = table.scan(
        labels=[*labels, *(name for name in free if name not in numbers)],
        numbers=[name for name in (*known, *past, *numbers) if name not in labels],
        dates=[name for name in times if name not in labels],
        only=[*times, *ids, *value, *known, *past, *kinds, *free],
        predictors=known,
    )
    frame = scan.read() if client is None else scan.parts[0].read()
    free += [name for name in kinds if name not in ids]
    found = guessing.guess_id_and_value(
        frame, table.name, times, ids, next(iter(value), None), free, roles.duplicates == "sum"
    )
    for usual, name in zip((DEFAULT_ID, DEFAULT_TARGET), found, strict=True):
        guessed |= {usual: [name]} if name else {}
    if guessed:
        notify(f"Took {', '.join(f'{listing(n)} as {_FLAGS[u]}' for u, n in guessed.items())}.")
    roles = replace(
        roles,
        times=tuple(guessed.get(DEFAULT_TIME, roles.times)),
        ids=tuple(guessed.get(DEFAULT_ID, roles.ids)),
        target=guessed.get(DEFAULT_TARGET, [roles.target])[0],
    )
    for name in times:
        if isinstance(rule := scan.parts[0].rules[name], Stamp) and rule.ordered:
            options = replace(options, date_order=rule.order)
    return SeriesFile(
        frame if client is None else _dask_frame(scan, client),
        _place(scan),
        roles,
        {names[0]: usual for usual, names in guessed.items() if len(names) == 1},
        [*labels, *guessed.get(DEFAULT_ID, ())],
        options,
    )


def _read_across(
    table: OpenTable, roles: SeriesRoles, across: list[str], others: list[str], client: Any
) -> SeriesFile:
    if client is not None:
        raise TandemfitError(
            f"{table.name} has a column for each time, and --scheduler needs a long table: an id, "
            "a time and a value in each row. Leave out --scheduler."
        )
    scan = table.scan(labels=others, numbers=across, only=[*others, *across])
    frame = scan.read()
    if (order := table.options.date_order) and all(map(dates.depends_on_order, across)):
        days = dates.parse(across, order).local.astype("M8[D]").tolist()
        frame = frame.rename(
            {name: str(day or name) for name, day in zip(across, days, strict=True)}
        )
    return SeriesFile(frame, _place(scan), roles, {}, others, table.options)


def read_events(path: str, options: ReadOptions) -> pl.DataFrame:
    """The dates and names of events. Only what is said of dates holds for this file too."""
    table = open_table(path, ReadOptions(date_order=options.date_order))
    sample = table.parts[0].cells(table.columns)
    dated = [cells.name for cells in sample if guessing.holds_dates(cells)]
    return table.scan(labels=set(table.columns) - set(dated), dates=dated).read()


def _place(scan: Scan) -> Place:
    return Place(scan.name, partial(_where, scan), judged=True)


def _where(scan: Scan, row: int) -> str:
    for part in scan.parts[:-1]:
        if row < (length := len(part.read())):
            return part.where(row)
        row -= length
    return scan.parts[-1].where(row)


def _dask_frame(scan: Scan, client: Any) -> Any:
    from tandemfit._sources.dask.client import call, dask_module
    from tandemfit._sources.files import Files

    parts = [call(pl.DataFrame.to_pandas, part) for part in Files(scan, client).delayed()]
    frame = dask_module("dask.dataframe").from_delayed(parts, verify_meta=False)
    return frame.repartition(npartitions=max(len(parts), sum(client.nthreads().values())))
