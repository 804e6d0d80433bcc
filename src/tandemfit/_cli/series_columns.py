"""Which of a file's columns are the time, the id and the value, where no flag says so."""

import shlex
from collections.abc import Sequence
from itertools import combinations

import polars as pl

from tandemfit._errors import TandemfitError, notify
from tandemfit._text import listing, name_key, printable, quoted

_TIME_NAMES = frozenset(
    word + ending
    for word in (
        "t",
        "date",
        "time",
        "period",
        "step",
        "hour",
        "day",
        "week",
        "month",
        "quarter",
        "year",
    )
    for ending in ("", "s", "stamp")
)
_MOST_ID_CANDIDATES = 8


def guess_columns(
    frame: pl.DataFrame,
    file: str,
    time: str | None,
    ids: Sequence[str],
    value: str | None,
    known: Sequence[str],
) -> dict[str, str]:
    """The usual name for each column whose role is clear. What is not clear is one error."""
    guessed: dict[str, str] = {}
    free = [name for name in frame.columns if name not in (time, value, *ids, *known)]
    if time is None:
        time = _time(frame, file, free)
        guessed[time] = "ds"
        free.remove(time)

    needs = []
    long = bool(ids) or frame[time].drop_nulls().n_unique() < 0.8 * frame[time].count()
    if long and not ids:
        found = _ids(frame, time, free)
        free = [name for name in free if name not in found]
        if len(found) == 1 and not frame[found[0]].dtype.is_numeric():
            guessed[found[0]] = "unique_id"
        elif found:
            needs.append(f"--id {printable(shlex.quote(','.join(found)))}, since its times repeat")
        else:
            long = False
    if long and value is None:
        numbers = [name for name in free if frame[name].dtype.is_numeric()]
        if len(numbers) == 1:
            guessed[numbers[0]] = "y"
        else:
            needs.append(f"--value with what to forecast: {listing(numbers or free, 8, last='or')}")
    if needs:
        raise TandemfitError(f"{file} needs {', and '.join(needs)}.")

    flags = {"ds": "the time (--time)", "unique_id": "the id (--id)", "y": "the value (--value)"}
    if guessed:
        roles = [f"{quoted(name)} as {flags[usual]}" for name, usual in guessed.items()]
        notify(f"Took {', '.join(roles)}.")
    others = [name for name in free if frame[name].dtype.is_numeric()]
    if not long and others and value is not None and name_key(value) == "y":
        notify(f"Only {quoted(value)} is forecast (--value); {listing(others)} are not used.")
    return guessed


def _time(frame: pl.DataFrame, file: str, free: Sequence[str]) -> str:
    dates = [name for name in free if frame[name].dtype in (pl.Date, pl.Datetime)]
    found = dates or [name for name in free if name_key(name) in _TIME_NAMES]
    if len(found) != 1:
        raise TandemfitError(
            f"{file} needs --time with its column of dates or of whole numbers that count time: "
            f"{listing(found or free, 12, last='or')}."
        )
    return found[0]


def _ids(frame: pl.DataFrame, time: str, free: Sequence[str]) -> list[str]:
    """The fewest columns of labels that leave hardly any time repeated, text before numbers."""
    labels = [
        name
        for name in sorted(free, key=lambda name: frame[name].dtype.is_numeric())
        if not frame[name].dtype.is_float() and 1 < frame[name].n_unique() <= len(frame) / 3
    ][:_MOST_ID_CANDIDATES]
    for size in (1, 2, 3):
        for names in combinations(labels, size):
            if frame.n_unique([*names, time]) >= 0.98 * len(frame):
                return list(names)
    return []
