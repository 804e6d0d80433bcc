"""The one judge of what a column of text holds: numbers, dates or labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import compress, filterfalse
from operator import not_
from typing import Literal

import numpy as np

from tandemfit._io.tables.cells import dates, numbers
from tandemfit._io.tables.cells.numbers import Spelled

CellKind = Literal["empty", "number", "truth", "duration", "date", "text"]
Wanted = Literal["number", "date"] | None

# Cells spread over a column, from which its kind is judged. Every cell is still checked when it is
# read.
JUDGED_CELLS = 2_000
MOST_MARKS = 3
_DIGIT = re.compile(r"\d")
_SEASON = re.compile(r"\d{4}[-/]\d\d")  # 2012-13 shows that 2010-11 was no November
_OPEN_ENDED = re.compile(r"[<>≤≥]=? ?\d+|\d+ ?(\+|(or )?more)")
_MOST_GRADES = 20
_MOST_SHIFTS = 24  # so few times of day are labels


def present(cells: Iterable[str], missing: Collection[str] = ()) -> list[str]:
    """Without padding, and without the marks of missing values."""
    stripped = list(map(str.strip, cells))
    marks = {cell for cell in set(stripped) if numbers.is_missing(cell, missing)}
    return list(filterfalse(marks.__contains__, stripped))


def has_digit(cell: str) -> bool:
    return _DIGIT.search(cell) is not None


def spellings(cells: Sequence[str]) -> list[Spelled | None]:
    """``spell`` of each cell. Labels repeat, so each distinct one is read once."""
    distinct = {cell: numbers.spell(cell) for cell in set(cells)}
    return list(map(distinct.__getitem__, cells))


def kind_of(sample: Sequence[str], wanted: Wanted = None, *, features: bool = False) -> CellKind:
    """What most of a sample of cells are. It is empty if each is a usual mark of a missing number.

    A column is given the benefit of the doubt if it is ``wanted`` as numbers or dates. Only among
    ``features`` are times of day numbers; among series they may complete a column of dates.
    """
    if not (cells := present(sample)):
        is_label = wanted is None and any(cell.strip() in ("None", "none") for cell in sample)
        return "text" if is_label else "empty"
    counts = Counter(cells)
    if all(map(numbers.is_plain, counts)):
        compact = wanted == "date" and all(re.fullmatch(r"(19|20)\d{6}", cell) for cell in counts)
        return "date" if compact and dates.parse(cells).fits.all() else "number"
    if sum(n for cell, n in counts.items() if cell.lower() in numbers.TRUTHS) > 0.9 * len(cells):
        return "truth"
    if wanted != "date" and _are_durations(counts, wanted, features):
        return "duration"
    if wanted == "number":
        return "number"
    if not any(map(has_digit, counts)):
        return "text"
    each = spellings(cells)
    spelled, others = list(filter(None, each)), Counter(compress(cells, map(not_, each)))
    mostly = 2 * len(spelled) > len(cells)
    in_months = any(own.unit.lower() in dates.MONTH_NUMBERS for own in set(spelled))  # 2024 JAN
    if (in_months or not mostly) and _are_dates(counts, wanted):
        return "date"
    amounts = (mostly and not _are_grades(spelled, others)) or _are_marked(spelled, others)
    return "number" if amounts and _have_one_unit(spelled) else "text"


def are_labels(sample: Sequence[str]) -> bool:
    """Whether cells that must be either numbers or labels are labels."""
    return kind_of(sample) in ("text", "date")


def are_codes(labels: Iterable[str]) -> bool:
    """As EU and APAC are. Beside such, NA is one more."""
    return all(re.fullmatch("[A-Z]{2,5}", label) for label in labels)


def _are_durations(counts: Counter[str], wanted: Wanted, features: bool) -> bool:
    read = {c: own for c in counts if ":" in c and (own := numbers.duration(c)) is not None}
    if 2 * sum(map(counts.__getitem__, read)) <= counts.total():
        return False
    days = set(read.values())
    no_clock = any("day" in cell for cell in counts) or not 0 <= min(days) <= max(days) <= 1
    return wanted == "number" or no_clock or (features and len(days) > _MOST_SHIFTS)


def _are_dates(counts: Counter[str], wanted: Wanted) -> bool:
    cells, rows = list(counts), np.array([*counts.values()])
    if wanted is None and 2 * rows @ [*map(has_digit, cells)] <= rows.sum():
        return False
    fits = dates.parse(cells, dates.likely_orders(cells)[0]).fits
    if wanted == "date":
        return bool(fits.any())
    return 2 * rows @ fits > rows.sum() and not any(map(_SEASON.fullmatch, compress(cells, ~fits)))


def _have_one_unit(spelled: Sequence[Spelled]) -> bool:
    """1 year and 2 years are labels."""
    units = Counter(own.unit for own in spelled)
    words = [unit for unit in units if unit not in ("", "%") and not numbers.is_money(unit)]
    return len(words) < 2 or 2 * units[""] > len(spelled)


def _are_grades(spelled: Sequence[Spelled], others: Counter[str]) -> bool:
    """A few whole numbers beside "3+", "<5", a word that recurs or a frequent "7p": no typos."""
    values = {own.point for own in spelled if own.point is not None}
    graded = bool(others) and all(
        count > (_MOST_GRADES if has_digit(cell) else 1) or _OPEN_ENDED.fullmatch(cell)
        for cell, count in others.items()
    )
    return graded and 0 < len(values) <= _MOST_GRADES and all(map(float.is_integer, values))


def _are_marked(spelled: Sequence[Spelled], others: Counter[str]) -> bool:
    """Measurements, however few, among a few marks such as X or <0.5 for those withheld."""
    values = {own.point or own.comma or 0.0 for own in spelled}
    fewest = _MOST_GRADES if all(map(float.is_integer, values)) else _MOST_GRADES // 2
    return len(values) > fewest and len(others) <= MOST_MARKS
