"""A spreadsheet's sheet as CSV, so that it takes the same path as every other table."""

import csv
from datetime import datetime

from python_calamine import CalamineError, CalamineWorkbook, PasswordError, SheetVisibleEnum

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.files import File
from tandemfit._io.tables.guesses import Guesses
from tandemfit._io.tables.options import ReadOptions
from tandemfit._limits import require_memory
from tandemfit._text import listing, match_name, quoted

_BYTES_PER_CELL = 40


def sheet_as_csv(file: File, options: ReadOptions, guesses: Guesses) -> File:
    """The chosen sheet, comma-separated, with each row at its number in the sheet."""
    try:
        with file.open() as stream, CalamineWorkbook.from_filelike(stream) as book:
            sheet = book.get_sheet_by_name(_choose_sheet(book, file.name, options.sheet, guesses))
            last_row, last_column = sheet.end or (0, 0)
            require_memory(_BYTES_PER_CELL * last_row * last_column, f"the sheet in {file.name}")
            rows = sheet.to_python(skip_empty_area=False)
    except PasswordError as error:
        raise TandemfitError(f"{file.name} has a password. Save a copy without one.") from error
    except CalamineError as error:
        raise TandemfitError(f"{file.name} is damaged, or not a workbook: {error}") from error
    copy = file.blank_copy()
    decimal = options.decimal or "."
    with copy.path.open("w", encoding="utf-8", newline="") as target:
        csv.writer(target).writerows([_as_text(cell, decimal) for cell in row] for row in rows)
    return copy


def _choose_sheet(book: CalamineWorkbook, name: str, stated: str | None, guesses: Guesses) -> str:
    names = book.sheet_names
    if stated is not None:
        numbered = {str(number): sheet for number, sheet in enumerate(names, 1)}
        if found := match_name(stated, names) or numbered.get(stated):
            return found
        raise TandemfitError(f"{name} has no sheet {quoted(stated)}, only {listing(names, 12)}.")
    visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    if len(visible) == 1:
        return visible[0]
    # The fullest sheet is the data far more often than the first, which may be a cover page.
    sheets = map(book.get_sheet_by_name, visible)
    sizes = {sheet.name: sheet.height * sheet.width for sheet in sheets if sheet.height}
    if not sizes:
        raise TandemfitError(f"{name} is empty.")
    chosen = max(sizes, key=sizes.__getitem__)
    if others := [sheet for sheet in sizes if sheet != chosen]:
        guesses.tell(
            "sheet",
            f"Read the largest sheet of {name}, {quoted(chosen)}, and not {listing(others)} "
            "(override with --sheet).",
        )
    return chosen


def _as_text(cell: object, decimal: str) -> str:
    if isinstance(cell, float):
        # Sheets store 7 as 7.0, and a label must come out as it was typed.
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return cell.isoformat(" ") if isinstance(cell, datetime) else str(cell)
