"""A file's columns as values. polars reads the usual forms, and the rule itself all the others."""

import math
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from tandemfit._io.tables.cells import judge, numbers
from tandemfit._io.tables.cells.rules import (
    NOT_FINITE,
    BadCells,
    DayNumber,
    Number,
    Stamp,
    Text,
    Truth,
    ValueRule,
)
from tandemfit._limits import MAX_CLASSES
from tandemfit._text import quoted

_ISO_FORMATS = {10: "%Y-%m-%d", 16: "%Y-%m-%d{}%H:%M", 19: "%Y-%m-%d{}%H:%M:%S"}
_SIMPLER: dict[pl.DataType, pl.DataType] = {
    pl.String(): pl.Int64(),
    pl.Float64(): pl.Int64(),
    pl.Datetime("us"): pl.Date(),
}


@dataclass(frozen=True)
class Stored:
    """A column that has a type in the file already."""

    dtype: pl.DataType


@dataclass(frozen=True)
class Declared:
    """Labels that the files list in an order."""

    labels: tuple[str, ...]
    missing: tuple[str, ...] = ()


Rule = Text | ValueRule | Stored | Declared


class BadCell(Exception):
    """The first cell that breaks its column's rule, for whoever knows the file and the row."""

    def __init__(self, cells: pl.Series, rule: Rule, bad: BadCells) -> None:
        wrong = cells.cast(pl.String).is_in(bad.cells).fill_null(False)
        self.column, self.index = cells.name, int(wrong.arg_true()[0])
        cell, others = str(cells[self.index]).strip(), int(wrong.sum()) - 1
        self.is_word = not cell[:1].isdigit()
        fix = (
            bad.fix or f"Correct it, or pass --missing-value {quoted(cell)} to treat it as missing."
        )
        most = 2 * others >= cells.count() - 1 and len(bad.cells) > judge.MOST_MARKS
        if not bad.fix and (
            most or (others and not cells.cast(pl.String).str.contains(r"\d").any())
        ):
            fix = "Nor is most of the column: check that it is the one meant."
            if cells.n_unique() <= MAX_CLASSES:
                fix += " To predict classes, fit with --family binomial."
        if not bad.fix and getattr(rule, "could_be_codes", isinstance(rule, Truth)):
            flag = f"--categorical {quoted(cells.name)}"
            fix += f" If the column holds categories, fit with {flag}, or C() in a formula."
        more = f" ({others:,} more after it)" if others else ""
        super().__init__(f"{quoted(cell)} {bad.problem}{more}. {fix}")


def cast(cells: pl.Series, rule: Rule, floats: pl.Series | None = None) -> pl.Series:
    """Missing cells become null. ``floats`` is polars's own cast, if that has been made."""
    try:
        match rule:
            case Stored():
                return cells.cast(rule.dtype)
            case Text():
                return as_labels(cells, rule.missing)
            case Declared():
                order = as_labels(pl.Series(rule.labels, dtype=pl.String), rule.missing)
                enum = pl.Enum(order.drop_nulls().unique(maintain_order=True))
                return as_labels(cells, rule.missing).cast(enum)
            case Number():
                floats = cells.cast(pl.Float64, strict=False) if floats is None else floats
                return _numbers(cells, rule, floats)
            case Stamp():
                return _stamps(cells, rule)
            case Truth():
                return _read_distinct(cells, rule).cast(pl.Boolean)
        return _read_distinct(cells, rule)
    except BadCells as bad:
        raise BadCell(cells, rule, bad) from None


def as_labels(cells: pl.Series, missing: Sequence[str] = ()) -> pl.Series:
    def tidy(text: pl.Series) -> pl.Series:
        text = text.str.strip_chars().str.strip_chars("\0\ufeff\u200b").str.normalize("NFC")
        text = text.str.replace(r"^'([-=+@])", "$1")  # the guard that CSV output puts on formulas
        return _blank(text, text.is_in(["", *numbers.SPREADSHEET_ERRORS, *missing]))

    text = binary_as_text(cells) if cells.dtype == pl.Binary else cells.cast(pl.String)
    # Checking the distinct cells first spares clean columns every copy.
    distinct = text.unique()
    return text if tidy(distinct).equals(distinct) else tidy(text)


def sample_of(cells: pl.Series) -> list[str]:
    """The cells from which the judge tells a column's kind."""
    spread = cells.drop_nulls().gather_every(cells.count() // judge.JUDGED_CELLS + 1)
    return spread.cast(pl.String).to_list()


def _read_distinct(cells: pl.Series, rule: ValueRule) -> pl.Series:
    text = cells.cast(pl.String)
    distinct = text.drop_nulls().unique()
    values = pl.Series(rule.read(distinct.to_list()), nan_to_null=True)
    dtype = pl.Datetime("us") if isinstance(rule, Stamp | DayNumber) else pl.Float64()
    return text.replace_strict(distinct, values, default=None, return_dtype=dtype)


def _numbers(cells: pl.Series, rule: Number, values: pl.Series) -> pl.Series:
    if cells.dtype == pl.String and not _are_settled(cells, rule, values):
        text = cells.str.strip_chars()
        values = _in_usual_form(text, rule)
        rows = (values.is_null() & text.is_not_null()).arg_true()
        values = values.scatter(rows, _read_distinct(cells.gather(rows), rule))
    if codes := rule.missing_numbers:
        values = _blank(values, values.is_in(codes))
    if not math.isfinite(values.sum()):
        if len(infinite := cells.filter(values.is_infinite())):
            raise BadCells(infinite.cast(pl.String).unique().to_list(), NOT_FINITE, "")
        values = values.fill_nan(None)
    return values


def _are_settled(cells: pl.Series, rule: Number, floats: pl.Series) -> bool:
    return (
        floats.null_count() == cells.null_count()
        and not rule.unit
        and (rule.points_are_decimal or not cells.str.contains(".", literal=True).any())
    )


def _in_usual_form(text: pl.Series, rule: Number) -> pl.Series:
    """The cells that have just the column's own marks and unit, as -$1,200.50 has; else null."""
    values = pl.repeat(None, len(text), dtype=pl.Float64, eager=True).alias(text.name)
    if rule.points_are_decimal and not rule.unit:
        values = text.cast(pl.Float64, strict=False)
    others = (values.is_null() & text.is_not_null()).arg_true()
    if rule.decimal is None or others.is_empty():
        return values
    text, thousands = text.gather(others), "," if rule.decimal == "." else "."
    digits = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}][0-9]{{3}})+)(?:[{rule.decimal}][0-9]+)?"
    unit = re.escape(rule.unit)
    leading = f"|{unit}{digits}" * numbers.is_money(rule.unit)
    text = _blank(text, ~text.str.contains(f"^-?(?:{digits} ?{unit}{leading})$"))
    if rule.unit:
        text = text.str.replace(f" ?{unit}", "e-2" * (rule.unit == "%"))
    plain = text.str.replace_many([thousands, rule.decimal], ["", "."])
    return values.scatter(others, plain.cast(pl.Float64, strict=False))


def _stamps(cells: pl.Series, rule: Stamp) -> pl.Series:
    if cells.dtype.is_temporal():
        return cells.cast(pl.Datetime("us", rule.zone))
    if rule.zone:
        utc = _read_distinct(cells, rule).dt.replace_time_zone("UTC")
        return utc.dt.convert_time_zone(rule.zone)
    iso = None if rule.missing else _iso_stamps(cells.cast(pl.String))
    return _read_distinct(cells, rule) if iso is None else iso


def _iso_stamps(cells: pl.Series) -> pl.Series | None:
    """None unless every cell is in one ISO form, without an offset."""
    present = cells.drop_nulls()
    first = present[0] if len(present) else ""
    if len(first) not in _ISO_FORMATS or first[4] != "-" or first[10:11] not in "T ":
        return None
    if (present.str.len_bytes() != len(first)).any():
        return None
    layout = _ISO_FORMATS[len(first)].format(first[10:11])
    stamps = cells.str.to_datetime(layout, time_unit="us", strict=False)
    return stamps if stamps.null_count() == cells.null_count() else None


def gently(cells: pl.Series) -> pl.Series:
    """Plain numbers and ISO dates as such. Anything else, 007 and long ids too, stays text."""
    plain = cells.cast(pl.Float64, strict=False)
    if plain.null_count() == cells.null_count():
        return cells if cells.str.contains(r"^(0\d|\+|-?\d{16,}$)|[a-zA-Z]{2}").any() else plain
    stamps = _iso_stamps(cells)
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
