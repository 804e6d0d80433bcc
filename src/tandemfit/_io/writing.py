"""Tables out: CSV, Parquet or a workbook, by the file's name. Text never becomes a formula."""

import gzip
import io
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, Literal

import polars as pl

from tandemfit._errors import TandemfitError
from tandemfit._io.atomic import StrPath, atomic_write
from tandemfit._io.tables.casting import binary_as_text
from tandemfit._io.tables.files import Scratch
from tandemfit._progress import hide_progress

OutputFormat = Literal["csv", "tsv", "parquet", "xlsx"]

_FORMATS: dict[str, OutputFormat] = {
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
}
_UNWRITTEN = {
    ".xls",
    ".xlsm",
    ".ods",
    ".json",
    ".npz",
    ".html",
    ".feather",
    ".arrow",
    ".dta",
    ".sav",
    ".sas7bdat",
    ".xpt",
    ".xlsb",
    ".zip",
    ".bz2",
    ".xz",
}
_SHEET_ROWS, _SHEET_COLUMNS, _SHEET_CELL = 1_048_576, 16_384, 32_767
_ROWS_AT_ONCE = 100_000

# A spreadsheet runs a cell that starts with one of these, unless it is just a signed number.
_FORMULA = r"^\s*[-=+@]|^[\t\r]"
_SIGNED_NUMBER = r"^\s*[-+][\s\d.,'%\p{Sc}]*(?:[eE][-+]?\d+)?\s*$"
_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


def output_format(path: StrPath | None) -> OutputFormat:
    """What `write_table` would write there. A name that promises another format is refused."""
    suffix = Path(str(path or "").lower().removesuffix(".gz")).suffix
    if suffix in _UNWRITTEN:
        raise TandemfitError(f"Cannot write a table as {path}. Use .csv, .parquet or .xlsx.")
    return _FORMATS.get(suffix, "csv")


def write_table(rows: pl.DataFrame | Iterable[pl.DataFrame], path: StrPath | None) -> None:
    """Write a frame, or frames one after another, atomically. None is CSV on standard output."""
    frames = [rows] if isinstance(rows, pl.DataFrame) else rows
    form = output_format(path)
    if path is None:
        sys.stdout.flush()
        terminal = sys.stdout.isatty()
        with hide_progress() if terminal else nullcontext():  # a bar would overwrite rows
            _write_text(frames, sys.stdout.buffer, ",", terminal=terminal)
        sys.stdout.buffer.flush()
        return
    with atomic_write(path) as file:
        packed = str(path).lower().endswith(".gz")
        stream: Any = gzip.GzipFile("", "wb", 6, file, mtime=0) if packed else file
        try:
            if form == "parquet":
                _write_parquet(frames, stream)
            elif form == "xlsx":
                _write_workbook(frames, stream)
            else:
                _write_text(frames, stream, "\t" if form == "tsv" else ",")
        finally:
            if packed:
                stream.close()


def _write_text(
    frames: Iterable[pl.DataFrame], stream: IO[bytes], separator: str, *, terminal: bool = False
) -> None:
    def guard(text: pl.Series) -> pl.Series:
        if terminal:
            text = text.str.replace_all(_CONTROL, "\ufffd")
        if (risky := text.str.contains(_FORMULA)).any():
            risky &= ~text.str.contains(_SIGNED_NUMBER)
            text = ("'" + text).zip_with(risky.fill_null(False), text).alias(text.name)
        return text

    for index, frame in enumerate(frames):
        if index == 0:
            names = guard(pl.Series(frame.columns)).to_list()
            header = pl.DataFrame([names], orient="row")
            stream.write(header.write_csv(separator=separator, include_header=False).encode())
        columns = [_flatten(values) for values in frame]
        safe = pl.DataFrame([guard(c) if c.dtype == pl.String else _stamp_text(c) for c in columns])
        for piece in safe.iter_slices(_ROWS_AT_ONCE):
            stream.write(piece.write_csv(separator=separator, include_header=False).encode())


def _write_parquet(frames: Iterable[pl.DataFrame], stream: IO[bytes]) -> None:
    """Pieces wait on disk, so that memory stays bounded and their types can still be widened."""
    pieces = []
    for frame in frames:
        pieces.append(Scratch())
        with _as_os_error():
            frame.write_parquet(pieces[-1].path, compression="lz4")
    scans = [pl.scan_parquet(piece.path, glob=False) for piece in pieces]
    with _as_os_error():
        pl.concat(scans, how="vertical_relaxed").sink_parquet(stream)


@contextmanager
def _as_os_error() -> Iterator[None]:
    """polars reports a full disk as an error of its own."""
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise OSError(str(error).partition("\n")[0].rpartition("IO error: ")[2]) from error


def _write_workbook(frames: Iterable[pl.DataFrame], stream: IO[bytes]) -> None:
    import xlsxwriter

    held: list[pl.DataFrame] = []
    for frame in frames:
        held.append(frame)
        if sum(map(len, held)) >= _SHEET_ROWS or frame.width > _SHEET_COLUMNS:
            raise TandemfitError(
                f"A sheet holds {_SHEET_ROWS - 1:,} rows of {_SHEET_COLUMNS:,} columns, and this "
                "table has more. Write a .csv or .parquet file."
            )
    columns = [_for_sheet(_flatten(c)) for c in pl.concat(held, how="vertical_relaxed")]
    as_text = {"strings_to_formulas": False, "strings_to_urls": False}
    packed = io.BytesIO()  # XlsxWriter does not clean up after a write that fails
    with xlsxwriter.Workbook(packed, {"in_memory": True, **as_text}) as book:
        sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
        looks = {
            pl.Date: book.add_format({"num_format": "yyyy-mm-dd"}),
            pl.Datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
        }
        for column, values in enumerate(columns):
            look = next((look for dtype, look in looks.items() if values.dtype == dtype), None)
            sheet.set_column(column, column, max(len(values.name) + 3, 19 if look else 11))
            sheet.write_string(0, column, values.name, bold)
            # The general `write` takes text like {=1+1} for a formula, whatever the options say.
            write = sheet.write_string if values.dtype == pl.String else sheet.write
            for row, value in enumerate(values, 1):
                if value in (math.inf, -math.inf):  # a sheet has no such number
                    sheet.write_string(row, column, str(value))
                elif value is not None:
                    write(row, column, value, look)
        sheet.freeze_panes(1, 0)
    stream.write(packed.getbuffer())


def _flatten(values: pl.Series) -> pl.Series:
    """Types that CSV and sheets lack become text, and NaN an empty cell."""
    dtype = values.dtype
    if dtype.is_float():
        return values.fill_nan(None)
    if dtype == pl.Binary:
        return binary_as_text(values)
    if dtype.is_nested() or dtype in (pl.Duration, pl.Object):
        return pl.Series(
            values.name, [v if v is None else str(v) for v in values.to_list()], pl.String
        )
    return values.cast(pl.String) if dtype in (pl.Categorical, pl.Enum, pl.Time) else values


def _stamp_text(values: pl.Series) -> pl.Series:
    if not isinstance(values.dtype, pl.Datetime):
        return values
    return values.dt.to_string("%Y-%m-%d %H:%M:%S%.f" + "%:z" * bool(values.dtype.time_zone))


def _for_sheet(values: pl.Series) -> pl.Series:
    """Text for what a sheet would change: zones, early dates and integers of over 15 digits."""
    dtype = values.dtype
    if dtype in (pl.Date, pl.Datetime):
        if getattr(dtype, "time_zone", None) or (values.dt.year() <= 1900).any():
            return _stamp_text(values).cast(pl.String)
    elif dtype.is_integer() and (values.cast(pl.Float64).abs() >= 1e15).any():
        return values.cast(pl.String)
    elif dtype == pl.String and (values.str.len_chars() > _SHEET_CELL).any():
        raise TandemfitError(
            f"A sheet's cell holds {_SHEET_CELL:,} characters, and this table has a longer one. "
            "Write a .csv or .parquet file."
        )
    return values
