"""Which of a file's columns are the time, the id and the value, where no flag says so."""

import shlex
from collections.abc import Sequence
from itertools import combinations

import polars as pl

from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.casting import as_labels, sample_of
from tandemfit._io.tables.cells.judge import CellKind, kind_of, present
from tandemfit._io.tables.cells.periods import WORDS, Periods, own_periods, words
from tandemfit._text import listing, name_key, printable
from tandemfit.forecast._series.fields import role_of

_TIME_NAMES = frozenset(
    word + ending
    for word in (
        *("t", "date", "time", "period", "step"),
        *("hour", "day", "week", "month", "quarter", "year"),
    )
    for ending in ("", "s", "stamp")
)
# The parts that make a time together, longest first.
_SPREAD = (
    *(("year", "month", "day", "hour", "minute")[:size] for size in (5, 4, 3)),
    *(("year", part) for part in ("week", "month", "period", "quarter")),
)
_MOST_ID_CANDIDATES = 8
_CELLS_JUDGED = 3_000


def holds(cells: pl.Series) -> CellKind:
    """What a column holds, by its type or else by its text."""
    if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
        return kind_of(sample_of(cells))
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return "number"
    return "date" if cells.dtype in (pl.Date, pl.Datetime) else "text"


def holds_dates(cells: pl.Series) -> bool:
    return holds(cells) == "date"


def periods_in(cells: pl.Series) -> Periods | None:
    """The form of labels such as 2024-W07, which are to be kept as they are typed."""
    if cells.dtype.is_temporal() or cells.dtype.is_nested() or holds(cells) == "number":
        return None
    labels = cells.drop_nulls().unique(maintain_order=True).head(_CELLS_JUDGED)
    return own_periods(present(as_labels(labels).drop_nulls()), cells.name)


def number_columns(sample: pl.DataFrame) -> list[str]:
    """The columns of a file's first cells that hold amounts, however they are written."""
    head, plain = sample.head(_CELLS_JUDGED), _plain_numbers(sample)
    return [
        cells.name
        for cells in head
        if (cells.name in plain or holds(cells) not in ("text", "date"))
        and not (cells.dtype == pl.String and cells.head(100).str.contains(r"^0\d+$").any())
    ]


def _plain_numbers(sample: pl.DataFrame) -> set[str]:
    """Found all at once, since a wide file may have thousands."""
    texts = sample.head(_CELLS_JUDGED).select(pl.col(pl.String))
    pairs = zip(texts, texts.cast(pl.Float64, strict=False), strict=True)
    return {text.name for text, floats in pairs if text.null_count() == floats.null_count()}


def guess_time(sample: pl.DataFrame) -> list[str]:
    """The column or columns of a file's first cells that are plainly its time, if any."""
    others = sample.drop(_plain_numbers(sample)).head(_CELLS_JUDGED)
    periods = {cells.name: own for cells in others if (own := periods_in(cells))}
    if dated := [
        cells.name for cells in others if cells.name not in periods and holds_dates(cells)
    ]:
        return [] if len(dated) > 1 else with_companions(sample, dated[0]) or dated
    named = [name for name in sample.columns if name_key(name).removeprefix("nth ") in _TIME_NAMES]
    named = named or [name for name in sample.columns if _names_a_period(name)]
    if named:
        spread = next(filter(None, (with_companions(sample, name) for name in named)), None)
        return spread or named * (len(named) == 1)
    labelled = [name for name, own in periods.items() if own.dated]
    return labelled * (len(labelled) == 1)


def _names_a_period(name: str) -> bool:
    """As fy, yearweek and FiscalQuarter do."""
    own = [word for word in words(name) if word not in ("fiscal", "iso", "calendar", "no")]
    return bool(own) and all(word in WORDS and len(word) > 1 for word in own)


def with_companions(frame: pl.DataFrame, time: str) -> list[str] | None:
    """The columns that make a finer time with ``time``: a year with a week, an hour with a date."""
    by_role = {
        role: name
        for name in reversed(frame.columns)
        if len(words(name)) <= 2 and (role := role_of(name)) and name != time
    }
    if holds_dates(frame[time]):
        hour = frame[by_role["hour"]] if "hour" in by_role else None
        if hour is None or not _is_time_of_day(hour):
            return None
        found = [time, hour.name]
    else:
        by_role[role_of(time) or ""] = time
        fitting = (roles for roles in _SPREAD if role_of(time) in roles and {*roles} <= {*by_role})
        found = [by_role[role] for role in next(fitting, ())]
    finer = len(found) > 1 and frame.n_unique(found) > frame[time].n_unique()
    return found if finer else None


def _is_time_of_day(cells: pl.Series) -> bool:
    text = cells.head(_CELLS_JUDGED).cast(pl.String).drop_nulls()
    clock = text.str.contains(r"^\s*\d\d?:\d\d").all()
    return clock or (name_key(cells.name) != "time" and text.str.contains(r"^\d\d?$").all())


def needs_time(sample: pl.DataFrame, file: str) -> TandemfitError:
    likely = [c.name for c in sample[:, :200] if holds_dates(c) or name_key(c.name) in _TIME_NAMES]
    return TandemfitError(
        f"{file} needs --time with its column of dates or of whole numbers that count time: "
        f"{listing(likely or sample.columns, 12, last='or')}."
    )


def guess_id_and_value(
    frame: pl.DataFrame,
    file: str,
    times: Sequence[str],
    ids: Sequence[str],
    value: str | None,
    free: Sequence[str],
    adds_up: bool,
) -> tuple[str | None, str | None]:
    """The id and the value among the ``free`` columns, where they are wanted and clear.

    What is not clear is one error. If the rows are to be added up, times may repeat in a series.
    """
    needs, id_found, value_found = [], None, None
    amounts = [
        name for name in free if holds(frame[name]) == "number" and frame[name].dtype != pl.Boolean
    ]
    long = bool(ids) or adds_up or frame.n_unique(times) < 0.8 * frame[times[0]].count()
    if long and not ids:
        labels = [name for name in free if _could_be_id(frame[name])]
        labels = sorted(labels, key=amounts.__contains__)[:_MOST_ID_CANDIDATES]
        texts = [name for name in labels if name not in amounts]
        found = _ids(frame, times, texts if adds_up else labels)
        if adds_up and not (len(found) == 1 and len(texts) == 1):
            found = texts * (len(texts) == 1)
            if len(texts) > 1:
                notify(
                    f"A time's rows are all added up; --id would part {listing(texts, last='or')}."
                )
        amounts = [name for name in amounts if name not in found]
        if len(found) == 1 and found[0] in texts:
            id_found = found[0]
        elif found:
            needs.append(f"--id {flag_value(found)}, since its times repeat")
        else:
            long = False
    if long and value is None:
        if len(amounts) == 1:
            value_found = amounts[0]
        else:
            needs.append(f"--value with what to forecast: {listing(amounts or free, 8, last='or')}")
    if needs:
        raise TandemfitError(f"{file} needs {', and '.join(needs)}.")
    if not long and amounts and value is not None and name_key(value) == "y":
        notify(f"Only {listing([value])} is forecast (--value); {listing(amounts)} are not used.")
    return id_found, value_found


def flag_value(names: Sequence[str]) -> str:
    return printable(shlex.quote(",".join(name.replace(",", "\\,") for name in names)))


def _could_be_id(cells: pl.Series) -> bool:
    fractions = (
        cells.dtype == pl.String and holds(cells) == "number" and cells.str.contains(r"\.").any()
    )
    return not (fractions or cells.dtype.is_float()) and 1 < cells.n_unique() <= len(cells) / 3


def _ids(frame: pl.DataFrame, times: Sequence[str], labels: Sequence[str]) -> list[str]:
    """The fewest and first of the labels that leave hardly any time repeated."""
    for size in (1, 2, 3):
        for names in combinations(labels, size):
            if frame.n_unique([*names, *times]) >= 0.98 * len(frame):
                return list(names)
    return []
