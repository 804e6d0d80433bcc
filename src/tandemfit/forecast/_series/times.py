"""A column of times as stamps (see `calendar`), whether it holds dates, text or numbers."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from tandemfit._columns.labels import as_text
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import Coded, code_values
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.cells import dates
from tandemfit._io.tables.cells.dates import DAY
from tandemfit._io.tables.cells.inference import Inference, TextColumn
from tandemfit._io.tables.cells.periods import find_periods, own_periods, words
from tandemfit._io.tables.cells.rules import Stamp
from tandemfit._io.tables.cells.stacked import require_one_length
from tandemfit._text import quoted
from tandemfit.forecast._series.time_type import JOINT, TimeType, from_wall, to_wall


class Times(NamedTuple):
    stamps: Ints
    """(n,) of no meaning where a time is not present."""
    present: Bools
    type: TimeType


def read_times(
    table: Any, columns: Columns, name: str, fitted: TimeType | None = None, *, plain: bool = False
) -> Times:
    """Read a column as the ``fitted`` one was, if it can be. ``plain`` numbers are never dates."""
    kind = columns.kind(name)
    if kind == "date":
        times, time_type = (
            columns.vectors[name].stamps(slice(None)),
            _date_type(table, columns, name),
        )
        if time_type is not None:
            return Times(times.view(np.int64), ~np.isnat(times), time_type)
        codes, moments = code_values(table.iloc[:, columns.names.index(name)].to_numpy())
        return read_labels(Coded(codes, moments), columns, name, fitted)
    if kind == "number":
        return _from_numbers(columns.numbers(name), columns, name, fitted, plain)
    codes, levels = columns.factor(name)
    if all(as_text(level).strip().isdecimal() for level in levels) or levels.dtype.kind in "iuf":
        numbers = np.append(levels.astype(np.float64), np.nan)[codes]
        return _from_numbers(numbers, columns, name, fitted, plain)
    return read_labels(Coded(codes, levels), columns, name, fitted)


def read_labels(
    labels: Coded, columns: Columns, name: str, fitted: TimeType | None, *, spread: bool = False
) -> Times:
    """Text as periods or as dates. Labels that are ``spread`` over columns are always periods."""
    text = [str(level).strip() for level in labels.levels]
    codes = np.append(np.where([bool(cell) for cell in text], np.arange(len(text)), -1), -1)
    codes = codes[labels.codes]
    # In the order of the rows, which tells where a century of two-digit years ends.
    used = pd.unique(codes[codes >= 0])
    cells = [text[code] for code in used]
    require_one_length(cells, name)
    periods = fitted.periods if fitted else None
    if periods is None or not periods.read(cells)[1].any():
        periods = find_periods(cells, name) if spread else own_periods(cells, name)
    if periods is None:
        stamps, fits, time_type = _dates(cells, name, columns.place.name)
        problem = "a date like 2024-03-31 14:00, or a period like 2024-W13"
    else:
        (stamps, fits), time_type = periods.read(cells), TimeType("text", periods=periods)
        example = periods.write(stamps[fits][:1]) or ["2024-W01"]
        problem = f"a period like {quoted(example[0].replace(JOINT, ' '))}, numbered from 1"
    if not fits.all():
        row = int((codes == used[fits.argmin()]).argmax())
        raise TandemfitError(
            f"The time column {quoted(name)} holds {quoted(text[codes[row]].replace(JOINT, ' '))} "
            f"in {columns.where(row)}, which is not {problem}. Correct it, or convert the column "
            "to dates."
        )
    by_code = np.zeros(len(text) + 1, dtype=np.int64)
    by_code[used] = stamps
    return Times(by_code[codes], codes >= 0, time_type)


def _dates(cells: Sequence[str], name: str, table: str) -> tuple[Ints, Bools, TimeType]:
    inference = Inference(table=table, tell=lambda *_: None, features=False)
    rule = inference.rules([TextColumn.of(name, cells, np.arange(len(cells)), "date")])[name]
    rule = rule if isinstance(rule, Stamp) else Stamp()
    parsed = dates.parse(cells, rule.order, rule.first_year)
    stamps, zone = parsed.local.view(np.int64), None
    if parsed.zoned.any():
        # Days and months follow the local clock, which only a zone can continue.
        daily = len(np.unique(stamps[parsed.fits] % DAY)) == 1
        if zone := dates.find_zone(parsed) if daily else "UTC":
            stamps = parsed.utc.view(np.int64)
    return stamps, parsed.fits, TimeType("datetime", "us", zone)


def _from_numbers(
    numbers: Floats, columns: Columns, name: str, fitted: TimeType | None, plain: bool
) -> Times:
    present = ~np.isnan(numbers)
    numbers = np.where(present, numbers, 0)
    wrong = ~(np.abs(numbers) < 2**62) | (numbers != np.round(numbers))
    if wrong.any():
        row = int(wrong.argmax())
        raise TandemfitError(
            f"The time column {quoted(name)} holds {numbers[row]} in {columns.where(row)}. Times "
            "must be dates or whole numbers: convert it, or name another with time_col= (--time)."
        )
    stamps = numbers.astype(np.int64)
    given = stamps[present]
    counts = plain or (fitted == TimeType("integer"))
    span = len(given) and dates.as_sheet_days(given.min(), given.max())
    if span and not counts and "date" in words(name):
        notify(
            f"The numbers in {quoted(name)} seem to be a spreadsheet's day numbers, from {span}, "
            "but are only counted. For weekdays and holidays, convert them to dates (in commands: "
            f"--dates {quoted(name)})."
        )
    if counts or not len(given) or not 19_000 < given.min() <= given.max() < 22_000_000:
        return Times(stamps, present, TimeType("integer"))
    distinct, index = np.unique(given, return_inverse=True)
    if (packed := _unpacked(distinct, name, fitted)) is None:
        return Times(stamps, present, TimeType("integer"))
    if fitted is None:
        periods = packed[1].periods
        notify(
            f"The numbers in {quoted(name)}, such as {given[0]}, were read as "
            f"{'a year and a period of it' if periods else 'dates'}. To count them as plain "
            "numbers, give the step with freq= (--freq)."
        )
    stamps[present] = packed[0][index]
    return Times(stamps, present, packed[1])


def _unpacked(numbers: Ints, name: str, fitted: TimeType | None) -> tuple[Ints, TimeType] | None:
    """Stamps, if sorted numbers are YYYYMMDD or YYYYWW and the like, and jump where those do."""
    labels, jumps = numbers.astype(str).tolist(), numbers[-1] // 100 > numbers[0] // 100
    if numbers[0] > 19_000_000 and (jumps or fitted) and (days := dates.parse(labels)).fits.all():
        return days.local.view(np.int64), TimeType("date")
    periods = (fitted.periods if fitted else None) or find_periods(labels, name)
    if periods is None:
        return None
    stamps, fits = periods.read(labels)
    one_year = labels[0][:4] == labels[-1][:4]
    if not fits.all() or (one_year and not fitted and (np.diff(numbers) > 1).any()):
        return None
    if (periods.unit, periods.per_year) == ("months", 12):
        return stamps, TimeType("date")
    return stamps, TimeType("integer", periods=periods)


def in_zone(times: Times, series: Ints, zone: str | None, fitted: TimeType | None) -> Times:
    """Times in the stated zone. Those without an offset are what its clocks showed.

    Where a series has a time twice because the clocks went back, the rows' order tells them apart.
    """
    stamps, present, time_type = times
    if zone is None or time_type.periods or not time_type.dated:
        return times
    if time_type.zone is not None:
        return Times(stamps, present, replace(time_type, zone=zone))
    wall = np.where(present, stamps, 0)
    distinct = np.unique(wall[present])
    if not (fitted.zone if fitted else len(np.unique(distinct % DAY)) > 1):
        return times
    if fitted is None and (to_wall(from_wall(distinct, zone), zone) != distinct).any():
        notify(f"The times include an hour that clocks in {zone} skip, so the zone was not used.")
        return times
    keep: Any = "last" if np.sign(np.diff(wall)).sum() < 0 else "first"
    again = pd.DataFrame({"series": series, "wall": wall}).duplicated(keep=keep).to_numpy()
    stamps = from_wall(wall, zone, ~again)
    if (twice := present & (stamps != from_wall(wall, zone))).any():
        notify(
            f"A clock change in {zone} repeats {pd.Timestamp(wall[twice][0], unit='us')}. The rows "
            "of such an hour were told apart by their order."
        )
    return Times(stamps, present, replace(time_type, zone=zone, naive=True))


def read_moment(moment: object, time_type: TimeType) -> int:
    """The stamp of one time that a user typed. Without a zone it is taken in the data's."""
    wanted = "a date like 2024-03-31" if time_type.dated else "a whole number"
    if periods := time_type.periods:
        typed = str(moment).strip()
        spread = [JOINT.join(typed.rsplit(mark, 1)) for mark in "-, "]
        stamps, fits = periods.read([typed, *spread])
        if fits.any():
            return int(stamps[fits][0])
        example = periods.write(np.array([19_800 * DAY if periods.dated else 1]))[0]
        wanted = f"a period like {quoted(example.replace(JOINT, '-'))}"
    try:
        if periods and not (periods.dated and len(typed) >= len("2024-03-31")):
            raise ValueError
        if not time_type.dated:
            return int(str(moment))
        if isinstance(moment, str) and dates.depends_on_order(moment):
            (order,) = dates.likely_orders([moment])  # pandas would take the month first
            moment = dates.parse([moment], order).local[0].item() or moment
        time = pd.NaT if isinstance(moment, int | float) else pd.Timestamp(moment)
        if time.tzinfo is None and time_type.zone is not None:
            time = time.tz_localize(time_type.zone, ambiguous=True)
        return int(time.as_unit("us").to_datetime64().astype(np.int64))
    except (ValueError, TypeError, AttributeError):
        raise TandemfitError(
            f"origin must be 'own', 'common' or {wanted}, not {quoted(moment)}."
        ) from None


def _date_type(table: Any, columns: Columns, name: str) -> TimeType | None:
    """None for times that each have an offset of their own, and so share no zone."""
    if not isinstance(table, pd.DataFrame):
        dtype = nw.from_native(table, eager_only=True).schema[name]
        if isinstance(dtype, nw.Datetime):
            return TimeType("datetime", dtype.time_unit, dtype.time_zone)
        return TimeType("date")
    column = table.iloc[:, columns.names.index(name)]
    example = column.iloc[int(column.notna().to_numpy().argmax())]
    if not isinstance(example, datetime.datetime):
        return TimeType("date" if isinstance(example, datetime.date) else "datetime")
    if column.dtype == object and example.tzinfo:
        return None
    return TimeType("datetime", getattr(example, "unit", "us"), _zone_name(example.tzinfo))


def _zone_name(zone: datetime.tzinfo | None) -> str | None:
    if zone is None:
        return None
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if (offset := zone.utcoffset(None)) is not None:
        return str(datetime.timezone(offset))
    return str(getattr(zone, "_filename", "UTC")).rpartition("zoneinfo/")[2]
