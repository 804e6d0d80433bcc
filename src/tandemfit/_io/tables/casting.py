"""Turning a column's cells into values, by a rule that was decided once for the whole table."""

import math
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from tandemfit._io.tables import dates, numbers
from tandemfit._io.tables.options import DateOrder
from tandemfit._limits import MAX_CLASSES
from tandemfit._text import quoted

# From 1908 to 2173. A smaller number is more likely a year, and a larger one a month, as 202401.
_SHEET_DAYS, _SHEET_DAYS_BEFORE_1970 = (3_000, 99_999), 25_569
_MOST_MARKS = 3
_SIMPLER: dict[pl.DataType, pl.DataType] = {
    pl.String(): pl.Int64(),
    pl.Float64(): pl.Int64(),
    pl.Datetime("us"): pl.Date(),
}


class BadCell(Exception):
    """A cell that breaks its column's rule. Whoever knows the file and row tells the user."""

    def __init__(self, cells: pl.Series, wrong: pl.Series, problem: str, fix: str) -> None:
        self.column, self.problem, self.wrong = cells.name, problem, wrong.fill_null(False)
        self.index = int(wrong.arg_true()[0])
        self.is_word = not any(map(str.isdigit, str(cells[self.index])[:1]))
        others = int(wrong.sum()) - 1
        more = f" ({others:,} more after it)" if others else ""
        super().__init__(f"{quoted(cells[self.index])} {problem}{more}. {fix}")


@dataclass(frozen=True)
class Text:
    """Labels and words: as typed, but for padding and the way accents are stored."""

    missing: tuple[str, ...] = ()

    def cast(self, cells: pl.Series) -> pl.Series:
        text = binary_as_text(cells) if cells.dtype == pl.Binary else cells.cast(pl.String)
        # Checking the distinct cells first spares clean columns every copy.
        distinct = text.unique()
        return text if self._tidy(distinct).equals(distinct) else self._tidy(text)

    def _tidy(self, text: pl.Series) -> pl.Series:
        text = text.str.strip_chars().str.strip_chars("\0\ufeff\u200b").str.normalize("NFC")
        text = text.str.replace(r"^'([-=+@])", "$1")  # the guard that CSV output puts on formulas
        return _blank(text, text.is_in(["", *numbers.SPREADSHEET_ERRORS, *self.missing]))


@dataclass(frozen=True)
class Number:
    decimal: str | None = None  # None: no cell so far has had a mark
    unit: str = ""
    missing: tuple[str, ...] = ()
    could_be_codes: bool = False  # nobody said that this column must hold numbers
    trust_points: bool = True  # whether 1.234, with nothing else to go by, is a little over one
    plain: bool = False  # no cell so far has needed cleaning

    def cast(self, cells: pl.Series, plain: pl.Series | None = None) -> pl.Series:
        """Only the cells that polars's `plain` cast cannot be trusted with are cleaned."""
        plain = cells.cast(pl.Float64, strict=False) if plain is None else plain
        if cells.dtype == pl.String and not self._is_settled(cells, plain):
            plain = self._clean(cells, plain)
        if self.missing:
            marks = pl.Series(self.missing).str.replace(",", ".").cast(pl.Float64, strict=False)
            plain = _blank(plain, plain.is_in(marks.drop_nulls().to_list()))
        if not math.isfinite(plain.sum()):
            if (infinite := plain.is_infinite()).any():
                raise BadCell(cells, infinite, "is not a finite number", _mend(cells, infinite))
            plain = plain.fill_nan(None)
        return plain

    @property
    def points_are_decimal(self) -> bool:
        return self.decimal == "." or (self.decimal is None and self.trust_points)

    def _is_settled(self, cells: pl.Series, plain: pl.Series) -> bool:
        return (
            plain.null_count() == cells.null_count()
            and not self.unit
            and (self.points_are_decimal or not cells.str.contains(".", literal=True).any())
        )

    def _clean(self, cells: pl.Series, plain: pl.Series) -> pl.Series:
        cells = cells.str.strip_chars()
        plain = cells.cast(pl.Float64, strict=False)
        if self._is_settled(cells, plain):
            return plain
        if self.decimal == "," and not self.unit:
            # Most such cells need only their comma changed. Those with a point are doubted below.
            plain = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        doubtful = plain.is_null()
        if self.unit:
            doubtful |= plain.is_finite()
        elif not self.points_are_decimal:
            doubtful |= cells.str.contains(".", literal=True)
        positions = (doubtful & cells.is_not_null()).arg_true()
        text = cells.gather(positions)
        present = ~numbers.is_missing(text, self.missing)
        if not present.any():
            return plain.scatter(positions, None)
        spelled = numbers.spell(text)

        def refuse(wrong: pl.Series, problem: str, fix: str | None = None) -> None:
            if (wrong := wrong & present).any():
                rows = pl.repeat(False, len(cells), eager=True).scatter(positions, wrong)
                raise BadCell(cells, rows, problem, fix or _mend(cells, rows, self.could_be_codes))

        refuse(~spelled.is_number, "is not a number")
        decimal = self.decimal or spelled.decimal
        if decimal is None:
            doubt = spelled.is_ambiguous & (text.str.contains(",") | (not self.trust_points))
            refuse(doubt, "could have a decimal mark or a thousands mark", _ASK_DECIMAL)
        values = spelled.read(decimal or ".")
        mark = "comma" if decimal == "," else "point"
        refuse(values.is_null(), f"is not a number with a decimal {mark}, as the others are")
        # A bare number may stand among prices, but among percentages or weights it is a riddle.
        is_money = spelled.unit.str.contains(numbers.MONEY)
        bare_is_fine = not self.unit or pl.Series([self.unit]).str.contains(numbers.MONEY)[0]
        fits = (spelled.unit == self.unit) | ((spelled.unit == "") & (bare_is_fine | (values == 0)))
        fits |= is_money & (not self.unit)
        refuse(~fits, f"is not in the column's unit, {quoted(self.unit) if self.unit else 'none'}")
        return plain.scatter(positions, _blank(values, ~present))


@dataclass(frozen=True)
class Stamp:
    order: DateOrder = "dmy"
    zone: str | None = None  # set when the stamps carry UTC offsets
    missing: tuple[str, ...] = ()
    first_year: int = dates.FIRST_YEAR  # of the hundred in which two-digit years lie

    def cast(self, cells: pl.Series) -> pl.Series:
        if cells.dtype.is_temporal():
            return cells.cast(pl.Datetime("us", self.zone))
        cells = cells.cast(pl.String)
        if self.zone is None and not self.missing and (iso := dates.parse_iso(cells)) is not None:
            return iso
        absent = numbers.is_missing(cells, self.missing)
        stamps = dates.parse_stamps(_blank(cells, absent), self.order, self.first_year)
        if (wrong := stamps["local"].is_null() & ~absent).any():
            raise BadCell(cells, wrong, "is not a date like the others", _mend(cells, wrong))
        if (wrong := (stamps["offset"].is_null() == (self.zone is not None)) & ~absent).any():
            problem = "has no UTC offset, but others do" if self.zone else "alone has a UTC offset"
            raise BadCell(cells, wrong, problem, "Give every stamp an offset, or none.")
        if self.zone is None:
            return stamps["local"].alias(cells.name)
        zoned = dates.to_utc().dt.replace_time_zone("UTC").dt.convert_time_zone(self.zone)
        return stamps.select(zoned.alias(cells.name)).to_series()


@dataclass(frozen=True)
class DayNumber:
    """Days as a spreadsheet counts them, or as 20240131."""

    missing: tuple[str, ...] = ()

    def cast(self, cells: pl.Series) -> pl.Series:
        values, day = Number(".", missing=self.missing).cast(cells), pl.first()
        compact = (
            day.cast(pl.Int64, strict=False).cast(pl.String).str.to_date("%Y%m%d", strict=False)
        )
        seconds = ((day - _SHEET_DAYS_BEFORE_1970) * 86_400).round().cast(pl.Int64, strict=False)
        stamps = values.to_frame().select(
            pl.when(day.is_between(*_SHEET_DAYS))
            .then((seconds * 1_000_000).cast(pl.Datetime("us")))
            .when(day.is_between(1e7, 3e7))
            .then(compact.cast(pl.Datetime("us")))
        )
        if (wrong := stamps.to_series().is_null() & values.is_not_null()).any():
            problem = "is neither a spreadsheet's day number nor a date like 20240131"
            raise BadCell(cells, wrong, problem, _mend(cells, wrong))
        return stamps.to_series().alias(cells.name)


@dataclass(frozen=True)
class Duration:
    """Hours and minutes, as days."""

    missing: tuple[str, ...] = ()

    def cast(self, cells: pl.Series) -> pl.Series:
        cells = cells.cast(pl.String)
        absent = numbers.is_missing(cells, self.missing)
        days = _blank(numbers.spell_durations(cells), absent)
        if (wrong := days.is_null() & ~absent).any():
            raise BadCell(cells, wrong, "is not a duration like the others", _mend(cells, wrong))
        return days


@dataclass(frozen=True)
class Truth:
    missing: tuple[str, ...] = ()

    def cast(self, cells: pl.Series) -> pl.Series:
        text = cells.cast(pl.String).str.strip_chars()
        values = text.str.to_lowercase().replace_strict(TRUTHS, default=None)
        if (wrong := values.is_null() & ~numbers.is_missing(text, self.missing)).any():
            raise BadCell(cells, wrong, "is neither true nor false", _mend(cells, wrong, True))
        return values


@dataclass(frozen=True)
class Stored:
    """A column that has a type in the file already."""

    dtype: pl.DataType

    def cast(self, cells: pl.Series) -> pl.Series:
        return cells.cast(self.dtype)


@dataclass(frozen=True)
class Named:
    """Codes for which the file gives names, as Stata's and SPSS's do."""

    names: Mapping[float, str]
    missing: tuple[str, ...] = ()

    def cast(self, cells: pl.Series) -> pl.Series:
        codes = Number(".", missing=self.missing).cast(cells)
        names = {code: self.names.get(code, f"{code:g}") for code in codes.drop_nulls().unique()}
        return Text(self.missing).cast(codes.replace_strict(names, return_dtype=pl.String))


Rule = Text | Number | Stamp | DayNumber | Duration | Truth | Stored | Named

TRUTHS = {"true": True, "false": False}
_ASK_DECIMAL = "Say which mark is the decimal one: --decimal . or --decimal ,"


def gently(cells: pl.Series) -> pl.Series:
    """Plain numbers and ISO dates as such. Anything else, 007 and long ids too, stays text."""
    plain = cells.cast(pl.Float64, strict=False)
    if plain.null_count() == cells.null_count():
        return cells if cells.str.contains(r"^(0\d|\+|-?\d{16,}$)|[a-zA-Z]{2}").any() else plain
    stamps = dates.parse_iso(cells)
    return cells if stamps is None else stamps


def narrow(values: pl.Series) -> pl.Series:
    """The simplest type that loses nothing: integers, or dates without a time. 007 stays text."""
    simpler = _SIMPLER.get(values.dtype)
    if simpler is None or not values.count():
        return values
    for part in (values.head(100), values):  # most columns are ruled out by their first cells
        narrowed = part.cast(simpler, strict=False)
        if not narrowed.cast(values.dtype).equals(part):
            return values
    return narrowed


def binary_as_text(cells: pl.Series) -> pl.Series:
    """Bytes as the text that they hold; else as a UUID if there are sixteen, or in hexadecimal."""

    def spell(cell: bytes) -> str:
        with suppress(UnicodeError):
            if (text := cell.decode()).isprintable():
                return text
        return str(uuid.UUID(bytes=cell)) if len(cell) == 16 else cell.hex()

    distinct = cells.drop_nulls().unique()
    texts = pl.Series(list(map(spell, distinct)), dtype=pl.String)
    return cells.replace_strict(distinct, texts, return_dtype=pl.String).cast(pl.String)


def _blank(values: pl.Series, where: pl.Series) -> pl.Series:
    return values.set(where.fill_null(False), None) if where.any() else values


def _mend(cells: pl.Series, wrong: pl.Series, could_be_codes: bool = False) -> str:
    cell = quoted(str(cells.filter(wrong)[0]).strip())
    fix = f"Correct it, or pass --missing-value {cell} to treat it as missing."
    if (2 * int(wrong.sum()) > cells.count() and cells.filter(wrong).n_unique() > _MOST_MARKS) or (
        wrong.sum() > 1 and not cells.cast(pl.String).str.contains(r"\d").any()
    ):
        fix = "Nor is most of the column: check that it is the one meant."
        if cells.n_unique() <= MAX_CLASSES:
            fix += " To predict classes, fit with --family binomial."
    codes = f" If the column holds categories, fit with --categorical {quoted(cells.name)}."
    return fix + codes * could_be_codes
