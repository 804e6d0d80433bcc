"""What an xlsx sheet's XML says that its reader does not: how far it reaches, and its formulas.

The reader holds every cell of a sheet's rectangle, empty or not, so the rectangle must be known
before the sheet is opened.
"""

import posixpath
import re
import zipfile
import zlib
from dataclasses import dataclass
from xml.etree import ElementTree

import polars as pl

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.files import File

_BOOK, _LINKS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_TAG = r"<(?:\w+:)?"
_FILLED = rf"{_TAG}c\s[^>]*[^/]>\s*{_TAG}"
_FORMULA = rf"{_FILLED}f\b[^>]*?(?:/>|>[^<]*</[\w:]+>)\s*(?:{_TAG}v(?:\s[^>]*)?>[^<]*)?"
_ADDRESS = r"""\sr=["'](?<letters>[A-Z]{1,3})(?<row>\d{1,9})["']"""


@dataclass(frozen=True)
class Outline:
    filled: int
    height: int
    width: int
    farthest: tuple[str, ...] = ()
    """The addresses of a cell in the last row, and of one in the last column."""
    uncalculated: tuple[tuple[int, int], ...] = ()
    """The row and column, from 0, of each formula that has no result."""


def outline(file: File, sheet: str) -> Outline | None:
    """None for a workbook in another format than xlsx."""
    if file.read(0, 2) != b"PK":
        return None
    try:
        with zipfile.ZipFile(file.path) as archive:
            if _BOOK not in archive.namelist():
                return None
            book = archive.read(_BOOK)
            xml = archive.read(_member(book, archive.read(_LINKS), sheet)).decode(errors="replace")
    except (LookupError, ElementTree.ParseError, zipfile.BadZipFile, zlib.error) as error:
        raise TandemfitError(f"{file.name} is damaged, or not a workbook: {error}") from error
    cells = _cells(xml, _FILLED + r"(?:v|is|f)\b")
    if cells.is_empty():
        return None
    last = [cells.row(cells[axis].arg_max() or 0, named=True) for axis in ("row", "column")]
    # A program that cannot calculate stores no result, or stores zeros and asks for a calculation.
    result = pl.col("xml").str.extract(rf"{_TAG}v\b[^>]*>([^<]*)$").fill_null("")
    is_zero = result.is_in(["", "0"])
    all_zero = is_zero.all() | (is_zero.all() & (pl.len() > 2)).over("column")
    stale = bool(re.search(rb"fullCalcOnLoad=.(1|true)", book))
    formulas = _cells(xml, _FORMULA).filter(
        ((result == "") & ~pl.col("xml").str.contains("t=.str.")) | (all_zero & stale)
    )
    return Outline(
        len(cells),
        last[0]["row"],
        last[1]["column"],
        tuple(dict.fromkeys(f"{cell['letters']}{cell['row']}" for cell in last)),
        tuple((row - 1, column - 1) for row, column in formulas["row", "column"].rows()),
    )


def _member(book: bytes, links: bytes, sheet: str) -> str:
    targets = {link.get("Id"): link.attrib["Target"] for link in ElementTree.fromstring(links)}
    sheets = {own.get("name"): own for own in ElementTree.fromstring(book).iterfind(".//{*}sheet")}
    keys = {name.rpartition("}")[2]: value for name, value in sheets[sheet].items()}
    return posixpath.normpath(posixpath.join("/xl", targets[keys["id"]])).lstrip("/")


def _cells(xml: str, pattern: str) -> pl.DataFrame:
    found = pl.Series("xml", [xml]).str.extract_all(pattern)[0].alias("xml")
    cells = found.str.extract_groups(_ADDRESS).struct.unnest().hstack([found]).drop_nulls()
    numbers = {
        letters: sum((ord(letter) - 64) * 26**place for place, letter in enumerate(letters[::-1]))
        for letters in cells["letters"].unique()
    }
    column = pl.col("letters").replace_strict(numbers, return_dtype=pl.Int64)
    return cells.with_columns(pl.col("row").cast(pl.Int64), column=column.cast(pl.Int64))
