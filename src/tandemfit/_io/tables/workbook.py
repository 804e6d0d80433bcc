"""A spreadsheet's sheet as CSV, so that it takes the same path as every other table."""

import csv
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from functools import partial
from typing import Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    MergedCellsNotSupported,
    PasswordError,
    SheetVisibleEnum,
)

from tandemfit import _limits
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells.numbers import UNCALCULATED
from tandemfit._io.tables.files import File
from tandemfit._io.tables.guesses import Guesses
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.sheet_outline import Outline, outline
from tandemfit._text import listing, match_name, quoted

_BYTES_PER_CELL = 40
# Times are fractions of a day, so adding 1/24 down a million rows drifts by less than this.
_DRIFT_MICROSECONDS = 250_000
# Of the two systems in which sheets count days.
_DAY_ZEROS = date(1899, 12, 31).toordinal(), date(1904, 1, 1).toordinal()

Cells = list[list[Any]]


def sheet_as_csv(file: File, options: ReadOptions, guesses: Guesses) -> File:
    """The chosen sheet, comma-separated, with each row at its number in the sheet."""
    try:
        with file.open() as stream, CalamineWorkbook.from_filelike(stream) as book:
            rows = _read_sheet(book, _choose_sheet(book, file, options.sheet, guesses), file)
    except PasswordError as error:
        raise TandemfitError(f"{file.name} has a password. Save a copy without one.") from error
    except CalamineError as error:
        raise TandemfitError(f"{file.name} is damaged, or not a workbook: {error}") from error
    _restore_durations(rows)
    _round_stamps(rows)
    copy = replace(file.blank_copy(), is_excerpt=True)
    decimal = options.decimal or "."
    with copy.path.open("w", encoding="utf-8", newline="") as target:
        csv.writer(target).writerows(
            [_as_text(cell, decimal) for cell in row] if row.count("") < len(row) else []
            for row in rows
        )
    return copy


def _choose_sheet(book: CalamineWorkbook, file: File, stated: str | None, guesses: Guesses) -> str:
    names = book.sheet_names
    if stated is not None:
        numbered = {str(number): sheet for number, sheet in enumerate(names, 1)}
        if found := match_name(stated, names) or numbered.get(stated):
            return found
        raise TandemfitError(
            f"{file.name} has no sheet {quoted(stated)}, only {listing(names, 12)}."
        )
    visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if len(visible) == 1:
        return visible[0]
    # The fullest sheet is the data far more often than the first, which may be a cover page.
    load = partial(book.get_sheet_by_name, load_merged_cells=False)
    outlines = {name: outline(file, name) or _measure(load(name)) for name in visible}
    sizes = {name: own.filled for name, own in outlines.items() if own.filled}
    if not sizes:
        raise TandemfitError(f"{file.name} is empty.")
    chosen = max(sizes, key=sizes.__getitem__)
    if others := [sheet for sheet in sizes if sheet != chosen]:
        guesses.tell(
            "sheet",
            f"Read the largest sheet of {file.name}, {quoted(chosen)}, and not {listing(others)} "
            "(override with --sheet).",
        )
    return chosen


def _read_sheet(book: CalamineWorkbook, name: str, file: File) -> Cells:
    if own := outline(file, name):
        _require_compact(own, name, file)
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges or []
    except MergedCellsNotSupported:  # OpenDocument
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    if own is None:
        _require_compact(own := _measure(sheet), name, file)
    rows: Cells = sheet.to_python(skip_empty_area=False)
    if own.uncalculated:
        rows += [[] for _ in range(own.height - len(rows))]
        rows = [cells + [""] * (own.width - len(cells)) for cells in rows]
        for row, column in own.uncalculated:
            rows[row][column] = UNCALCULATED
    # A merged cell holds for all its rows. Across columns it is a title, which stands once.
    for (top, left), (bottom, _) in merged:
        for cells in rows[top + 1 : bottom + 1]:
            cells[left : left + 1] = rows[top][left : left + 1]
    return rows


def _measure(sheet: CalamineSheet) -> Outline:
    if sheet.end is None:
        return Outline(0, 0, 0)
    filled = sum(len(row) - row.count("") for row in sheet.iter_rows())
    return Outline(filled, sheet.end[0] + 1, sheet.end[1] + 1)


def _require_compact(own: Outline, name: str, file: File) -> None:
    area = own.height * own.width
    if area > max(_limits.MAX_SHEET_CELLS, _limits.MAX_SHEET_RATIO * own.filled):
        where = f", out to {' and '.join(own.farthest)}" if own.farthest else ""
        raise TandemfitError(
            f"The sheet {quoted(name)} of {file.name} has {own.filled:,} values spread over "
            f"{own.height:,} rows and {own.width:,} columns{where}, which is over the limit for "
            "empty cells. Delete what lies far from the table, or save the sheet as CSV."
        )
    _limits.require_memory(_BYTES_PER_CELL * area, f"the sheet in {file.name}")


def _restore_durations(rows: Cells) -> None:
    """Shown as h:mm, 6 hours come as a time of day, and 30 hours as a stamp in January 1900."""
    early = {
        column
        for cells in rows
        for column, cell in enumerate(cells)
        if isinstance(cell, date) and cell.year <= 1904
    }
    for column in early:
        cells = [row[column] for row in rows if isinstance(row[column], date | time)]
        days = [cell.toordinal() for cell in cells if isinstance(cell, date)]
        # Without a time under a day among them, only what would be January 1900 is no date.
        reach = 366 if len(days) < len(cells) else 31
        zeros = (z for z in _DAY_ZEROS if z < min(days) <= max(days) <= z + reach)
        if (zero := next(zeros, None)) is None:
            continue
        for row in rows:
            if isinstance(cell := row[column], date | time):
                clock = cell.time() if isinstance(cell, datetime) else cell
                clock = clock if isinstance(clock, time) else time()
                count = cell.toordinal() - zero if isinstance(cell, date) else 0
                count += zero == _DAY_ZEROS[0] and count > 59  # sheets have a 29 February 1900
                row[column] = f"{count} days {clock}"


def _round_stamps(rows: Cells) -> None:
    """Put a column's times on whole seconds, if all are nearly there and no two become one."""
    adrift = {
        column
        for cells in rows
        for column, cell in enumerate(cells)
        if type(cell) is datetime and cell.microsecond
    }
    for column in adrift:
        stamps = {cells[column] for cells in rows if type(cells[column]) is datetime}
        whole = {s: (s + timedelta(seconds=0.5)).replace(microsecond=0) for s in stamps}
        drift = max(abs(stamp - rounded) for stamp, rounded in whole.items())
        if drift.microseconds < _DRIFT_MICROSECONDS and len(set(whole.values())) == len(whole):
            for cells in rows:
                cells[column] = whole.get(cells[column], cells[column])


def _as_text(cell: object, decimal: str) -> str:
    if isinstance(cell, float):
        # Sheets store 7 as 7.0, and a label must come out as it was typed.
        return repr(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, timedelta):  # as pandas writes one
        return f"{cell.days} days {(datetime.min + cell % timedelta(days=1)).time()}"
    return cell.isoformat(" ") if isinstance(cell, datetime) else str(cell)
