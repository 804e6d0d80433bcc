"""Labels that number the periods: 2024-W07, 202407, FY24 Q3, 2023/24, d_15.

A label is a few numbers in fixed text. Each period gets a stamp (its first day, or its count where
it has no date), and any stamp gets a label again, so that forecasts go on in the user's labels.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Bools, Ints
from tandemfit._io.tables.cells.dates import DAY, FIRST_YEAR, MONTH_NAME, first_year_for, parse

UNITS = ("count", "part", "months", "day", "span", "iso-week", "epi-week", "week")
_DIGITS = re.compile(r"(\d+)", re.ASCII)
_LONGEST_LABEL, _MOST_LABELS = 40, 50_000
_YEAR_WORDS = frozenset(("fy", "cy", "ay", "sy", "y", "yr", "year", "x", "jj"))
# Periods in a year, by the words that say so.
_PER_YEAR = {
    **dict.fromkeys(("w", "wk", "week", "weeks", "cw", "ww", "woche", "semaine", "semana"), 52),
    **dict.fromkeys(("kw", "yearweek", "yearwk", "yyyyww", "isoweek", "epiweek", "weeknum"), 52),
    **dict.fromkeys(("m", "mm", "month", "months", "yearmonth", "yyyymm", "monat", "月"), 12),
    **dict.fromkeys(("q", "fq", "qtr", "quarter", "quarters", "quartal", "季度"), 4),
    **dict.fromkeys(("h", "hy", "half", "semester"), 2),
}
WORDS = frozenset((*_YEAR_WORDS, *_PER_YEAR))
# 4 January lies in the first week. Days since 1970 begin on a Thursday.
_WEEK_STARTS = {"iso-week": 3, "epi-week": 4}


@dataclass(frozen=True)
class Periods:
    texts: tuple[str, ...]
    """What stands before, between and after the numbers."""
    fields: tuple[str, ...]
    """What each number is: the ``year``, the ``next`` year, or the period's ``number``.

    A ``span`` has the year, month and day of its first and of its last day instead.
    """
    widths: tuple[int, ...]
    """The fewest digits of each."""
    unit: str = "count"
    """One of UNITS. A ``part`` of a year has no date, and ``week`` follows no standard."""
    per_year: int = 1
    """Or the days in a span."""
    first_year: int = FIRST_YEAR
    """Of the hundred years in which two-digit ones lie."""
    anchor: int = 2000
    """For ``week``, a year that begins as its ISO year does."""
    long_years: tuple[int, ...] = ()
    """For ``week``, those with a week more."""

    @property
    def dated(self) -> bool:
        return self.unit not in ("count", "part")

    def read(self, labels: Sequence[str]) -> tuple[Ints, Bools]:
        """Each label's stamp, and whether it is a period of this form at all."""
        numbers, fits = self._numbers(labels)
        if self.unit == "span":
            stamps = _days(numbers[:, :3]) * DAY
        else:
            year, number = self._year_and_number(numbers)
            stamps = self._stamps(np.where(fits, year, self.anchor), number)
        for written, wanted in zip(numbers.T, self._fields(stamps), strict=True):
            fits &= written == wanted
        return stamps, fits

    def write(self, stamps: Ints) -> list[str]:
        return [
            self.texts[0]
            + "".join(
                f"{number:0{width}}{text}"
                for number, width, text in zip(row, self.widths, self.texts[1:], strict=True)
            )
            for row in np.column_stack(self._fields(stamps)).tolist()
        ]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        digits = [
            r"(\d{1,15})" if field == "number" else rf"(\d{{{width}}})"
            for field, width in zip(self.fields, self.widths, strict=True)
        ]
        texts = [re.escape(text.replace(" ", "")) for text in self.texts]
        pieces = (f" *{number} *{text}" for number, text in zip(digits, texts[1:], strict=True))
        return re.compile(texts[0] + "".join(pieces), re.IGNORECASE | re.ASCII)

    def _numbers(self, labels: Sequence[str]) -> tuple[Ints, Bools]:
        # Only a space between two numbers means anything.
        found = [self._pattern.fullmatch(re.sub(r"(?<!\d) | (?!\d)", "", t)) for t in labels]
        rows = [match.groups() if match else ["1"] * len(self.fields) for match in found]
        numbers = np.array(rows, dtype=str).astype(np.int64).reshape(len(labels), len(self.fields))
        return numbers, np.array([match is not None for match in found], dtype=bool)

    def _year_and_number(self, numbers: Ints) -> tuple[Ints, Ints]:
        def field(name: str, default: int) -> Ints:
            if name not in self.fields:
                return np.full(len(numbers), default)
            return numbers[:, self.fields.index(name)]

        year = field("year", self.anchor)
        short = self.first_year + (year - self.first_year) % 100
        return np.where(year < 100, short, year), field("number", 1)

    def _stamps(self, year: Ints, number: Ints) -> Ints:
        if self.unit == "count":
            return number
        if self.unit == "part":
            return year * self.per_year + number - 1
        number = np.minimum(number, 1000)
        if self.unit == "months":
            months = 12 * (year - 1970) + (number - 1) * (12 // self.per_year)
            return months.astype("M8[M]").astype("M8[us]").astype(np.int64)
        return (self._first_day(year) + (number - 1) * (1 if self.unit == "day" else 7)) * DAY

    def _fields(self, stamps: Ints) -> list[Ints]:
        if self.unit == "count":
            return [stamps]
        if self.unit == "span":
            return [*_date(stamps // DAY), *_date(stamps // DAY + self.per_year - 1)]
        if self.unit == "part":
            year, number = np.divmod(stamps, self.per_year)
        elif self.unit == "months":
            year, month = np.divmod(stamps.astype("M8[us]").astype("M8[M]").astype(np.int64), 12)
            year, number = year + 1970, month // (12 // self.per_year)
        else:
            day = stamps // DAY
            year = day.astype("M8[D]").astype("M8[Y]").astype(np.int64) + 1970
            # Years of 52 or 53 weeks drift against the calendar's.
            while (
                move := (day >= self._first_day(year + 1)) * 1 - (day < self._first_day(year))
            ).any():
                year = year + move
            number = (day - self._first_day(year)) // (1 if self.unit == "day" else 7)
        return [
            number + 1 if field == "number" else (year + (field == "next")) % 10**width
            for field, width in zip(self.fields, self.widths, strict=True)
        ]

    def _first_day(self, year: Ints) -> Ints:
        if self.unit == "week":
            start = replace(self, unit="iso-week")._first_day(np.array([self.anchor]))
            extra = np.searchsorted(self.long_years, year)
            extra -= np.searchsorted(self.long_years, self.anchor)
            return np.asarray(start + 7 * (self.per_year * (year - self.anchor) + extra))
        january = (year - 1970).astype("M8[Y]").astype("M8[D]").astype(np.int64)
        if self.unit == "day":
            return january
        return january + 3 - (january + 3 + _WEEK_STARTS[self.unit]) % 7


def _days(dates: Ints) -> Ints:
    """(n,) days since 1970 from (n, 3) years, months and days."""
    year, month, day = dates.T
    months = (12 * (year - 1970) + month - 1).astype("M8[M]")
    return np.asarray(months.astype("M8[D]").astype(np.int64) + day - 1)


def _date(days: Ints) -> list[Ints]:
    months = days.astype("M8[D]").astype("M8[M]")
    year, month = np.divmod(months.astype(np.int64), 12)
    return [year + 1970, month + 1, days - months.astype("M8[D]").astype(np.int64) + 1]


def words(text: str) -> list[str]:
    """The runs of letters in a name or label, in lower case. FiscalWeek is two."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())


def find_periods(labels: Sequence[str], name: str) -> Periods | None:
    """The form of most of a column's distinct labels, if they number periods.

    Where the labels leave open what they number, as 2024-01 to 2024-12 do, ``name`` may tell.
    """
    spread = labels[:: len(labels) // _MOST_LABELS + 1]
    pieces = [_DIGITS.split(label) for label in spread if len(label) <= _LONGEST_LABEL]
    shapes = [tuple(text.replace(" ", "").lower() for text in own[::2]) for own in pieces]
    if not shapes:
        return None
    shape = Counter(shapes).most_common(1)[0][0]
    pieces = [own for own, its in zip(pieces, shapes, strict=True) if its == shape]
    texts = pieces[0][::2]
    digits = [list(run) for run in zip(*(own[1::2] for own in pieces), strict=True)]
    if [len(run[0]) for run in digits] == [4, 2, 2] * 2:  # 2024-01-01/2024-01-07
        first, last = _days(np.array([int(run[0]) for run in digits]).reshape(2, 3))
        span = Periods(tuple(texts), ("year", "month", "day") * 2, (4, 2, 2) * 2, "span")
        return replace(span, per_year=int(last - first + 1)) if 0 <= last - first < 28 else None
    if any(map(MONTH_NAME.search, texts)):
        return None
    if not 1 <= len(digits) <= 3 or max(len(cell) for run in digits for cell in run) > 15:
        return None
    if len(digits) == 1 and _is_packed(digits[0]):
        texts = [texts[0], "", texts[1]]
        digits = [[cell[:4] for cell in digits[0]], [cell[4:] for cell in digits[0]]]
    if len(digits) > 1 and not any(map(int, digits[-1])):  # 2019JJ00
        texts = [*texts[:-2], texts[-2] + digits.pop()[0] + texts[-1]]
    numbers = np.array(digits).astype(np.int64)
    widths = tuple(min(map(len, run)) for run in digits)
    if (fields := _name_fields(numbers, widths, texts)) is None:
        return None
    periods = Periods(tuple(texts), fields, widths)
    if "year" not in fields:
        return periods
    if widths[fields.index("year")] == 2:
        years = list(dict.fromkeys(numbers[fields.index("year")].tolist()))
        periods = replace(periods, first_year=first_year_for(years, True))
    if "number" not in fields:
        return replace(periods, unit="months")
    return _with_unit(periods, *periods._year_and_number(numbers.T), name)


def own_periods(labels: Sequence[str], name: str) -> Periods | None:
    """As `find_periods`, unless the labels are better continued as dates, as 2024-03 is."""
    if (periods := find_periods(labels, name)) is None or periods.per_year >= 52:
        return periods
    stamps, fits = periods.read(labels)
    return None if (parse(labels, "ymd").local.view(np.int64) == stamps)[fits].all() else periods


def _is_packed(cells: Sequence[str]) -> bool:
    """Whether each is a year with more digits after it."""
    return len({*map(len, cells)}) == 1 and all(re.match(r"(19|20|21)\d{3,6}$", c) for c in cells)


def _name_fields(
    numbers: Ints, widths: Sequence[int], texts: Sequence[str]
) -> tuple[str, ...] | None:
    """What each row of (m, n) numbers is."""
    before = [(words(text) or [""])[-1] for text in texts[:-1]]
    full = [
        i
        for i, run in enumerate(numbers)
        if widths[i] == 4 and 1000 < run.min() <= run.max() < 2200
    ]
    short = [i for i, run in enumerate(numbers) if widths[i] == 2 and run.max() < 100]
    marked = [i for i in (*full, *short) if before[i] in _YEAR_WORDS]
    has_words = bool(words("".join(texts)))
    if len(numbers) == 1:
        return (("year",) if marked else ("number",)) if has_words else None
    year = (full or marked or sorted(short, key=lambda i: bool(before[i])) or [-1])[0]
    if year < 0:
        return None
    fields = []
    for i, run in enumerate(numbers):
        ahead = (run - numbers[year]) % 100
        could_be_year = (i in full or i in short) and before[i] not in _PER_YEAR
        # A lone 2011-12 is a month.
        could_be_year &= i in full or len(set(numbers[year])) > 1 or bool(marked) or run.min() > 12
        if i == year or (could_be_year and i in full and (ahead == 0).all()):
            fields.append("year")
        else:
            fields.append("next" if could_be_year and (ahead == 1).all() else "number")
    # Bare short numbers are a date or a clock time.
    plausible = full or has_words or fields == ["year", "next"]
    return tuple(fields) if plausible and fields.count("number") <= 1 else None


def _with_unit(periods: Periods, year: Ints, number: Ints, name: str) -> Periods | None:
    """Decide what the numbers count: by a word in the labels, where they turn, or the name."""
    if periods.widths[periods.fields.index("number")] > 3:
        return None
    most = int(number.max())
    turns = bool(np.isin(year[number == most] + 1, year[number == 1]).any())
    own = [word for word in words(" ".join(periods.texts)) if word not in _YEAR_WORDS]
    told, named = (
        next((_PER_YEAR[word] for word in reversed(found) if word in _PER_YEAR), 0)
        for found in (own, words(name))
    )
    if periods.widths[periods.fields.index("number")] == 3 and most <= 366 and not told:
        return replace(periods, unit="day")
    if told and not (told == 52 and turns and most == 4):  # KW is a week, or a Dutch quarter
        per_year = told
    elif turns and named != 12 and (most in (4, 12, 13) or (own and most < 52)):
        per_year = most
    elif named and most <= named + (named == 52):
        per_year = named
    elif periods.texts[1] == "" and periods.widths[1] == 1:
        per_year = 4
    else:
        per_year = 12 if most <= 12 else 52
    if per_year == 52:
        return _with_weeks(periods, year, number)
    return replace(periods, unit="part" if 12 % per_year else "months", per_year=per_year)


def _with_weeks(periods: Periods, year: Ints, number: Ints) -> Periods:
    """The numbering whose years of 53 weeks are the data's: ISO, epidemiological, or its own."""
    long = np.unique(year[number == 53])
    ended = np.union1d(long, np.intersect1d(year[number == 52], year[number == 1] - 1))
    for unit in _WEEK_STARTS:
        standard = replace(periods, unit=unit, per_year=52)
        days = standard._first_day(ended + 1) - standard._first_day(ended)
        if np.array_equal(ended[days > 364], long):
            return standard
    own = replace(periods, unit="week", per_year=52, anchor=int(year.max()))
    if len(long) > 1 and len(long) == len(ended):
        return replace(own, per_year=53)
    return replace(own, long_years=tuple(long.tolist()))
