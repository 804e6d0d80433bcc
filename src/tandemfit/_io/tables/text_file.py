"""A delimited text file as chunks of rows, with every cell as text."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tandemfit import _limits
from tandemfit._errors import TandemfitError
from tandemfit._io.tables import decoding
from tandemfit._io.tables.files import File
from tandemfit._io.tables.guesses import Guesses
from tandemfit._io.tables.header import (
    SAMPLE_ROWS,
    find_header,
    guess_separator,
    row_number_column,
    sparse_columns,
)
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.sections import choose_table
from tandemfit._io.tables.totals import (
    count_footer,
    find_longer_periods,
    find_subtotals,
    may_hold_totals,
    may_stack_periods,
)
from tandemfit._text import counted, quoted

CHUNK_BYTES = 32_000_000

_SAMPLE_BYTES = 1 << 18
_FOOTER_ROWS = 30
# A file with subtotals or several tables was laid out for people, so it is small.
_REPORT_BYTES, _REPORT_ROWS = 8_000_000, 200_000
_SPARE_CELLS = 100  # empty cells that a row may have beyond the header's
_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", " ": "spaces"}


@dataclass(frozen=True)
class TextChunk:
    """The whole rows between two byte offsets."""

    file: File
    separator: str
    names: tuple[str, ...]
    start: int
    stop: int
    row_numbers: str | None = None  # a first column that only numbers the rows
    sparse: tuple[str, ...] = ()  # columns that begin with a value and are then mostly blank
    skipped: tuple[int, ...] = ()  # subtotals and repeats of the header, as positions in `_parse`
    footer_rows: int | None = None  # how many rows follow, if this chunk ends the table

    @property
    def schema(self) -> dict[str, pl.DataType]:
        return {name: pl.String() for name in self.names if name}

    def load(self, columns: Sequence[str], plain: Collection[str] = ()) -> pl.DataFrame:
        """These columns of every row that is not blank.

        Those expected to hold `plain` numbers come as floats if they all do, which saves a step.
        """
        cells, blank = self._parse(plain)
        positions = {name: position for position, name in enumerate(self.names)}
        cells = cells[:, [positions[name] for name in columns]]
        cells.columns = list(columns)
        return cells if blank is None else cells.filter(~blank)

    @cached_property
    def leaves_na_bare(self) -> bool:
        """Whether names and text are in quotes and NA never is, as R writes a missing value."""
        head, rows = self.file.read(0, self.start), self.file.read(self.start, self.stop)
        quoted_names = head.count(b'"') >= 2 * len(self.names)
        return quoted_names and b'"' in rows and b'"NA"' not in rows

    def where(self, index: int) -> str:
        """The place of a loaded row, numbered as a spreadsheet would show it."""
        _, blank = self._parse()
        return self._place(index if blank is None else int((~blank).arg_true()[index]))

    def ending(self, index: int, count: int) -> str:
        """For a message about one of `count` loaded rows: how to end the table above it."""
        if self.footer_rows is None or not 0 < count - index <= min(_FOOTER_ROWS, index):
            return ""
        rows = self.footer_rows + count - index
        return f" If the table ends above this row, pass --footer-rows {rows}."

    def _place(self, index: int) -> str:
        data = self.file.read(self.start, self.stop)
        if self._is_mostly_blank(data):
            rows = re.finditer(rb'(%s)?(?:[^"\n]++|"[^"]*+")*+\n?' % self._blank_rows, data)
            index += sum(data.count(b"\n", *row.span(1)) for row in islice(rows, index + 1))
        # Counting rows costs a pass over the file, so it waits until there is something to report.
        row, inside = index + 1, False
        for offset in range(0, self.start, CHUNK_BYTES):
            data = self.file.read(offset, min(offset + CHUNK_BYTES, self.start))
            plain = not inside and b'"' not in data
            row += data.count(b"\n") if plain else len(_unquoted(data, "\n", inside))
            inside ^= data.count(b'"') % 2 == 1
        return f"{self.file.name}, row {row}"

    def _parse(self, plain: Collection[str] = ()) -> tuple[pl.DataFrame, pl.Series | None]:
        """The cells, in columns named by position, and which rows are blank (None if none is)."""
        data = self.file.read(self.start, self.stop)
        if len(data) < self.stop - self.start:
            raise TandemfitError(f"{self.file.name} changed while it was being read.")
        if self._is_mostly_blank(data):
            data = re.sub(rb'("[^"]*+")|(?m:^)%s' % self._blank_rows, rb"\1", data)
            if data and self._is_mostly_blank(data):
                counts = _count_cells(data, self.separator)
                self._refuse_rows(counts < len(self.names) / 2, counts)
        try:
            types = [pl.Float64() if name in plain else pl.String() for name in self.names]
            cells = self._split(data, types, has_header=False)
        except pl.exceptions.PolarsError:
            if plain:
                return self._parse()
            cells = self._split_uneven(data)
        cells, blank = self._mark_blanks(cells, data)
        if self.skipped:
            blank = pl.repeat(False, len(cells), eager=True) if blank is None else blank
            blank = blank.scatter(self.skipped, True)
        return cells, blank

    def _is_mostly_blank(self, data: bytes) -> bool:
        """The parser gives every line all its cells, so blank ones could fill any memory."""
        lines = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        if len(self.names) == 1:  # there a blank row is a missing value, within reason
            return int(lines) > max(0.99 * len(data), _limits.MAX_BLANK_VALUES)
        return int(lines) * len(self.names) > 1.5 * len(data)

    @property
    def _blank_rows(self) -> bytes:
        return rb"[\s%s]*\n" % re.escape(self.separator).encode()

    def _mark_blanks(
        self, cells: pl.DataFrame, data: bytes
    ) -> tuple[pl.DataFrame, pl.Series | None]:
        """Mark the blank rows, and refuse short ones, which the parser fills with nulls."""
        last = max(position for position, name in enumerate(self.names) if name)
        # Only a row whose last cell is empty can be blank or short. In a file of one column, a
        # blank row is a missing value.
        if len(self.names) == 1 or not _all_empty(cells[[str(last)]]).any():
            return cells, None
        blank = _all_empty(cells)
        if cells[str(last)].filter(~blank).has_nulls():
            counts = _count_cells(data, self.separator)[: len(cells)]
            self._refuse_rows((counts <= last) & ~blank.to_numpy(), counts)
        return cells, blank

    def _split(
        self, data: bytes, types: Sequence[pl.DataType], *, has_header: bool
    ) -> pl.DataFrame:
        schema = {str(position): dtype for position, dtype in enumerate(types)}
        if not data:
            return pl.DataFrame(schema=schema)
        return pl.read_csv(data, has_header=has_header, separator=self.separator, schema=schema)

    def _split_uneven(self, data: bytes) -> pl.DataFrame:
        """Allow a blank first row, and extra cells as long as they are empty."""
        width, counts = len(self.names), _count_cells(data, self.separator)
        self._refuse_rows(counts > width + _SPARE_CELLS, counts)
        widest = max(width, int(counts.max()))
        header = self.separator.join(f'"{position}"' for position in range(widest)) + "\n"
        try:
            cells = self._split(header.encode() + data, [pl.String()] * widest, has_header=True)
        except pl.exceptions.PolarsError as error:
            reason = str(error).partition("\n")[0]
            raise TandemfitError(f"Cannot read {self.file.name} as a table: {reason}") from error
        if extra := cells.columns[width:]:
            self._refuse_rows(~_all_empty(cells[extra]).to_numpy(), counts)
        return cells.drop(extra)

    def _refuse_rows(self, wrong: NDArray[np.bool_], counts: NDArray[np.intp]) -> None:
        if wrong.any():
            index, width = int(wrong.argmax()), len(self.names)
            fix = (
                f"Put quotes around a cell that holds {quoted(self.separator)}"
                if counts[index] > width
                else "Complete the row or remove it"
            )
            raise TandemfitError(
                f"{self._place(index)} has {counted(int(counts[index]), 'cell')}, but the header "
                f"has {width}. {fix}; or, if the layout was misjudged, pass --separator, "
                "--header-row or --footer-rows."
            )


def text_chunks(
    file: File, options: ReadOptions, expected: Collection[str], guesses: Guesses
) -> list[TextChunk]:
    """Work out a text file's layout, and cut its rows into at least one chunk."""
    file = decoding.as_utf8(file, options.encoding, guesses)
    decoding.require_short_rows(file)
    try:
        return _cut(file, options, expected, guesses)
    except csv.Error as error:  # a quoted cell of many lines, past the limit on a row
        raise TandemfitError(f"Cannot read {file.name} as a table: {error}.") from error


def _cut(
    file: File, options: ReadOptions, expected: Collection[str], guesses: Guesses
) -> list[TextChunk]:
    separator = options.separator or _guess_separator(file, guesses)
    ends = None if separator == " " else decoding.row_ends(file, separator)
    if ends is None:
        file = decoding.requote(file, separator)
        ends = decoding.row_ends(file, separator) or []

    if table := _one_of_several(file, separator, options, expected, guesses):
        file, ends = table, []

    count = SAMPLE_ROWS + (options.header_row or 0)
    records, offsets = _records(file, separator, decoding.text_start(file), count)
    _limits.require_at_most(
        max(map(len, records), default=0), _limits.MAX_COLUMNS, f"columns in {file.name}"
    )
    names, first_row = find_header(records, file.name, options.header_row, expected, guesses)

    start = offsets[first_row]
    numbered = row_number_column(names, records[:first_row], records[first_row:])
    whole = TextChunk(file, separator, tuple(names), start, file.size, numbered)
    whole = replace(whole, sparse=sparse_columns(names, records[first_row:]))
    stop, footer_rows = _footer(whole, ends, options.footer_rows, guesses)
    whole = replace(whole, stop=stop)
    if options.footer_rows != 0 and stop - start <= min(_REPORT_BYTES, CHUNK_BYTES):
        header = records[first_row - 1] if first_row else []
        whole = replace(whole, skipped=_rows_within(whole, header, guesses))
    if footer_rows or whole.skipped or sum(map(any, records[:first_row])) > 1 or not all(names):
        whole = replace(whole, file=replace(file, is_excerpt=True))
    cuts = [start]
    for end in ends if stop - start > CHUNK_BYTES else ():
        # The first chunk is also parsed as the sample, so it is a small one.
        if cuts[-1] + (CHUNK_BYTES if len(cuts) > 1 else CHUNK_BYTES // 8) <= end < stop:
            cuts.append(end)
    chunks = [replace(whole, start=a, stop=b) for a, b in pairwise([*cuts, stop])]
    return [*chunks[:-1], replace(chunks[-1], footer_rows=None if table else footer_rows)]


def _one_of_several(
    file: File, separator: str, options: ReadOptions, expected: Collection[str], guesses: Guesses
) -> File | None:
    """Blank rows stand for those above the table, so that its rows keep their numbers."""
    if file.size > _REPORT_BYTES or options.footer_rows is not None:
        return None
    data = file.read(0, file.size)
    if data.count(b"\n") > _REPORT_ROWS or not re.search(rb"\n[^\w\n]*+\n[^\w\n]*+\w", data):
        return None
    records, offsets = _records(file, separator, decoding.text_start(file), None)
    if not (rows := choose_table(records, file.name, options.header_row, expected, guesses)):
        return None
    table = b"\n" * rows.start + data[offsets[rows.start] : offsets[rows.stop]]
    return replace(file.filled_from(io.BytesIO(table)), is_excerpt=True)


def _rows_within(chunk: TextChunk, header: Sequence[str], guesses: Guesses) -> tuple[int, ...]:
    """The positions of rows that sum others, and of the header where files were joined."""
    data = chunk.file.read(chunk.start, chunk.stop)
    name = max(header, key=len, default="").encode()
    repeats = len(header) == len(chunk.names) > 1 and name in data
    text = data.decode(errors="replace")
    has_totals, has_periods = may_hold_totals(text), may_stack_periods(text, chunk.names)
    if not (repeats or has_totals or has_periods):
        return ()
    cells, blank = chunk._parse()
    cells = cells.select(pl.all().str.strip_chars())
    is_header = pl.repeat(False, len(cells), eager=True)
    if repeats:
        same = (c.fill_null("") == word.strip() for c, word in zip(cells, header, strict=True))
        is_header = pl.select(pl.all_horizontal(same)).to_series()
    if is_header.any():
        first = chunk._place(is_header.arg_true()[0])
        guesses.tell("header again", f"Left out repeats of the header, the first in {first}.")
    rows = (~is_header if blank is None else ~(is_header | blank)).arg_true()
    if has_periods and (longer := find_longer_periods(cells[rows], chunk.names)):
        guesses.tell(
            "periods",
            f"Left out {counted(len(longer), 'row')} for whole years or other periods that span "
            f"those of other rows, the first in {chunk._place(rows[longer[0]])} (--footer-rows 0 "
            "keeps them).",
        )
        return (*is_header.arg_true(), *rows.gather(longer))
    found, are_series = find_subtotals(cells[rows]) if has_totals else ([], False)
    if found:
        what = f"{counted(len(found), 'row')} of totals or means of other rows"
        first = chunk._place(rows[found[0]])
        guesses.tell(
            "subtotals",
            f"Kept {what}, the first in {first}. Remove them, unless they are a series or task of "
            "their own."
            if are_series
            else f"Left out {what}, the first in {first} (--footer-rows 0 keeps them).",
        )
    return (*is_header.arg_true(), *(() if are_series else rows.gather(found)))


def _guess_separator(file: File, guesses: Guesses) -> str:
    with file.open() as stream:
        head = stream.read(_SAMPLE_BYTES) + stream.readline()
    text = head.decode("utf-8-sig", "replace")
    if text.lstrip().startswith(('{"', "[{", "{\n", "[\n", "<?xml", "<!DOCTYPE", "<html", "%PDF")):
        raise TandemfitError(f"{file.name} is not a CSV, Parquet or Excel file. Save it as one.")
    if text.count("\0") > len(text) / 5:
        raise TandemfitError(
            f"{file.name} is not a CSV, Parquet or Excel file. If it is UTF-16 text without a "
            "byte-order mark, pass --encoding utf-16-le."
        )
    separator = guess_separator(list(islice(io.StringIO(text, None), SAMPLE_ROWS)))
    if separator != "," and not (separator == "\t" and ".tsv" in file.name.lower()):
        marks = _SEPARATOR_NAMES.get(separator, quoted(separator))
        guesses.tell(
            "separator",
            f"The cells of {file.name} are separated by {marks} (override with --separator).",
        )
    return separator


def _footer(
    chunk: TextChunk, ends: Sequence[int], stated: int | None, guesses: Guesses
) -> tuple[int, int]:
    """The offset at which the table's rows end, and the number of rows that follow."""
    file = chunk.file
    # Begin at a known row end, since no other place is sure to lie outside quotes.
    start = max([chunk.start, *(end for end in ends if end <= chunk.stop - _SAMPLE_BYTES)])
    breaks = _unquoted(file.read(start, chunk.stop), "\n")
    count = SAMPLE_ROWS + (stated or 0)
    if len(breaks) > count:
        start += int(breaks[-count - 1]) + 1
    records, offsets = _records(file, chunk.separator, start, None)
    filled = [index for index, record in enumerate(records) if any(map(str.strip, record))]
    if stated is not None:
        return (offsets[filled[-stated:][0]] if stated and filled else chunk.stop), stated
    end = len(records) - count_footer(records, len(chunk.names))
    if dropped := [records[index] for index in filled if index >= end]:
        first = next(cell for cell in dropped[0] if cell.strip())
        guesses.tell(
            "footer",
            f"Left out {counted(len(dropped), 'row')} of totals or notes at the end of "
            f"{file.name}, from {quoted(first)} on (override with --footer-rows).",
        )
    return offsets[end], len(dropped)


def _records(
    file: File, separator: str, start: int, count: int | None
) -> tuple[list[list[str]], list[int]]:
    """Up to `count` rows from `start` on; and the offset of each, then that of their end."""
    records, offsets = [], [start]
    with file.open() as stream:
        stream.seek(start)

        def lines() -> Iterator[str]:
            for line in stream:
                yield line.decode().replace("\r", "")

        for record in islice(decoding.parse_records(lines(), separator), count):
            records.append(record)
            offsets.append(stream.tell())
    return records, offsets


def _all_empty(cells: pl.DataFrame) -> pl.Series:
    """Per row, whether every cell is null or only spaces."""
    spaces = pl.col(pl.String).str.strip_chars().fill_null("") == ""
    return cells.select(pl.all_horizontal(spaces, pl.exclude(pl.String).is_null())).to_series()


def _unquoted(data: bytes, mark: str, inside: bool = False) -> NDArray[np.intp]:
    """The positions of `mark` outside quotes. `inside` says that the data begin within quotes."""
    array = np.frombuffer(data, np.uint8)
    positions = np.flatnonzero(array == ord(mark))
    if not inside and b'"' not in data:
        return positions
    quotes_before = np.searchsorted(np.flatnonzero(array == ord('"')), positions)
    return positions[quotes_before % 2 == inside]


def _count_cells(data: bytes, separator: str) -> NDArray[np.intp]:
    ends = _unquoted(data, "\n")
    if not data.endswith(b"\n"):
        ends = np.append(ends, len(data))
    return np.diff(np.searchsorted(_unquoted(data, separator), ends), prepend=0) + 1
