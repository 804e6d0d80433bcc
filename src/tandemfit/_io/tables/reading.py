"""The one way in for tables: CSV and its relatives, Parquet and workbooks, one file or many.

    files -> chunks of raw cells -> a rule per column, decided once -> parts that cast themselves

`Scan.read` joins the parts, and a stream or a cluster reads them one by one, so both see the same
values.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import polars as pl

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.casting import BadCell, Number, Rule, Stored, Text, gently, narrow
from tandemfit._io.tables.files import File, Paths, find_files, unpack
from tandemfit._io.tables.guesses import Guesses
from tandemfit._io.tables.inference import Inference
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.parquet import ParquetChunk, parquet_chunks
from tandemfit._io.tables.text_file import TextChunk, text_chunks
from tandemfit._io.tables.workbook import sheet_as_csv
from tandemfit._limits import require_memory
from tandemfit._progress import progress
from tandemfit._text import find_name, listing, match_name, quoted

_SAMPLE_ROWS = 10_000
_GUESS_ALL = ReadOptions()


@dataclass(frozen=True)
class TablePart:
    """A bounded run of rows. It can be pickled, and read wherever its file can be seen."""

    chunk: TextChunk | ParquetChunk
    spellings: dict[str, str]  # a column's name in the table -> its name in this file
    rules: dict[str, Rule] = field(default_factory=dict)

    @property
    def stored(self) -> dict[str, pl.DataType]:
        """Each column's type in the file."""
        schema = _schema(self.chunk)
        return {name: schema[spelling] for name, spelling in self.spellings.items()}

    def read(self) -> pl.DataFrame:
        """The chosen columns, with the same types in every part. Missing cells are null."""
        plain = {
            name for name, rule in self.rules.items() if isinstance(rule, Number) and rule.plain
        }
        return self.cast(self.cells(list(self.rules), plain))

    def cells(self, columns: Sequence[str], plain: Collection[str] = ()) -> pl.DataFrame:
        """Columns as they stand in the file. Those that are `plain` may come as numbers."""
        own, keys = self.chunk.schema, dict(self.chunk.file.keys)
        wanted = {name: self.spellings[name] for name in columns}
        held = [spelling for spelling in wanted.values() if spelling in own] or list(own)[:1]
        cells = self.chunk.load(held, {wanted[name] for name in plain})
        return pl.DataFrame(
            {
                name: cells[spelling]
                if spelling in own
                else pl.repeat(keys[spelling], len(cells), dtype=pl.String, eager=True)
                for name, spelling in wanted.items()
            }
        )

    def whole_rows(self, *, as_typed: bool) -> pl.DataFrame:
        """Every column, chosen or not, for an output that repeats the input.

        Unless the cells are wanted `as_typed`, text becomes numbers and dates where that is safe.
        """
        cells = self.cells(list(self.spellings))
        if as_typed or isinstance(self.chunk, ParquetChunk):
            return cells
        cast = self.cast(cells)
        return pl.DataFrame([narrow(cast[c.name] if c.name in cast else gently(c)) for c in cells])

    def cast(self, cells: pl.DataFrame) -> pl.DataFrame:
        # The plain casts, which are most of the work, run in parallel.
        numbers = [name for name, rule in self.rules.items() if isinstance(rule, Number)]
        plain = cells[numbers].cast(pl.Float64, strict=False)
        try:
            return pl.DataFrame(
                [
                    rule.cast(cells[n], plain[n])
                    if isinstance(rule, Number)
                    else rule.cast(cells[n])
                    for n, rule in self.rules.items()
                ]
            )
        except BadCell as bad:
            place = f"{self.where(bad.index)}, column {quoted(bad.column)}"
            raise TandemfitError(f"{place}: {bad}") from None

    def where(self, index: int) -> str:
        """The file and row of row `index` of this part, for a message."""
        return self.chunk.where(index)


@dataclass(frozen=True)
class Scan:
    """A table whose columns have been chosen and whose guesses have been made."""

    name: str
    size: int  # bytes on disk, unpacked
    parts: list[TablePart]

    @property
    def columns(self) -> list[str]:
        return list(self.parts[0].rules)

    def read(self) -> pl.DataFrame:
        """All the rows. Columns read from text become integers or dates where nothing is lost."""
        if len(self.parts) > 1:
            first = self.parts[0].chunk
            share = len(self.columns) / len(first.schema)
            require_memory(self.size * share / 2, f"holding {self.name}")
        frames = []
        # Each part is parsed in parallel. A second thread only fills the gaps between parts.
        pool = ThreadPoolExecutor(min(2, pl.thread_pool_size()))
        try:
            with progress(f"Reading {self.name}", len(self.parts)) as advance:
                for frame in pool.map(TablePart.read, self.parts):
                    frames.append(frame)
                    advance()
        finally:
            pool.shutdown(cancel_futures=True)
        table = pl.concat(frames, rechunk=False)
        if table.is_empty():
            raise TandemfitError(f"{self.name} has a header but no rows.")
        typed = self.parts[0].chunk.schema if isinstance(self.parts[0].chunk, ParquetChunk) else {}
        return pl.DataFrame(
            [values if values.name in typed else narrow(values) for values in table]
        )


@dataclass(frozen=True)
class OpenTable:
    """A table whose layout and column names are known, and nothing more yet."""

    name: str
    size: int
    parts: list[TablePart]
    options: ReadOptions

    @property
    def columns(self) -> list[str]:
        return list(self.parts[0].spellings)

    def scan(
        self,
        *,
        labels: Iterable[str] = (),
        numbers: Iterable[str] = (),
        dates: Iterable[str] = (),
        only: Iterable[str] | None = None,
    ) -> Scan:
        """Choose the columns, and decide how to read each.

        `labels` stay as typed, `numbers` must be numbers, and `dates` may also be written 20240131;
        any of these may be absent. Columns outside `only` are never cast, so cannot stop the work.
        """
        names = self.columns
        kept = set(names)
        if only is not None:
            kept = {name if name in kept else find_name(name, names, self.name) for name in only}
        labels, numbers, dates = (
            {found for name in group if (found := match_name(name, names))}
            for group in (labels, numbers, dates)
        )
        by_file = {part.chunk.file.name: part.stored for part in self.parts}
        rules = {
            name: self._stored_rule(name, {f: s[name] for f, s in by_file.items()}, name in labels)
            for name in names
            if name in kept
        }
        open_columns = [name for name, rule in rules.items() if rule is None]
        inferred = self._infer(open_columns, numbers, dates) if open_columns else {}
        settled = {name: rule or inferred[name] for name, rule in rules.items()}
        return Scan(self.name, self.size, [replace(part, rules=settled) for part in self.parts])

    def _stored_rule(self, name: str, types: dict[str, pl.DataType], is_label: bool) -> Rule | None:
        """The rule that follows from a column's type in each file; None if its text must tell."""
        types = {file: dtype for file, dtype in types.items() if dtype != pl.Null} or types
        (first_file, first), *others = types.items()
        distinct, missing = set(types.values()), self.options.missing_values
        if all(dtype in (pl.String, pl.Categorical, pl.Enum) for dtype in distinct):
            if distinct == {pl.String()} and not is_label:
                return None
            return Text(() if is_label else missing)
        if all(dtype.is_numeric() or dtype == pl.Null for dtype in distinct):
            if len(distinct) > 1 and all(dtype.is_integer() for dtype in distinct) and is_label:
                return Stored(pl.Int64())
            as_stored = len(distinct) == 1 and not first.is_decimal() and (is_label or not missing)
            return Stored(first) if as_stored else Number(".", missing=() if is_label else missing)
        if len(distinct) == 1:
            return Stored(first)
        zones = {getattr(dtype, "time_zone", None) for dtype in distinct}
        if len(zones) == 1 and all(dtype in (pl.Date, pl.Datetime) for dtype in distinct):
            return Stored(pl.Datetime("us", zones.pop()))
        file, dtype = next((file, dtype) for file, dtype in others if dtype != first)
        raise TandemfitError(
            f"Column {quoted(name)} changes type between files: it is {first} in {first_file} and "
            f"{dtype} in {file}. Write them with one type."
        )

    def _infer(
        self, columns: Sequence[str], numbers: Collection[str], dates: Collection[str]
    ) -> dict[str, Rule]:
        frames: list[pl.DataFrame] = []
        while len(frames) < len(self.parts) and sum(map(len, frames)) < _SAMPLE_ROWS:
            frames.append(self.parts[len(frames)].cells(columns).cast(pl.String))

        def later(name: str) -> Iterator[pl.Series]:
            return (part.cells([name])[name].cast(pl.String) for part in self.parts[len(frames) :])

        # Semicolons are what spreadsheets use where the comma is the decimal mark.
        trust_points = getattr(self.parts[0].chunk, "separator", ",") != ";"
        inference = Inference(self.options, self.name, later, trust_points)
        return inference.rules(pl.concat(frames), numbers, dates)


def open_table(
    paths: Paths, options: ReadOptions = _GUESS_ALL, *, expected: Collection[str] = ()
) -> OpenTable:
    """Find the files and their layout. Column names that are `expected` help to find the header."""
    files, guesses = find_files(paths), Guesses()
    parts: list[TablePart] = []
    size = 0
    with progress("Opening the files", len(files)) as advance:
        for file in files:
            chunks = _chunks(file, options, expected, guesses)
            spellings = _align(chunks[0], parts[0] if parts else None)
            parts += [TablePart(chunk, spellings) for chunk in chunks]
            size += chunks[0].file.size
            advance()
    name = files[0].name if len(files) == 1 else f"{files[0].name} and the files after it"
    return OpenTable(name, size, parts, options)


def _chunks(
    file: File, options: ReadOptions, expected: Collection[str], guesses: Guesses
) -> Sequence[TextChunk | ParquetChunk]:
    file, form = unpack(file)
    if form == "parquet":
        return parquet_chunks(file)
    if form == "workbook":
        file = sheet_as_csv(file, options, guesses)
        options = replace(options, separator=",", encoding="utf-8")
    return text_chunks(file, options, expected, guesses)


def _schema(chunk: TextChunk | ParquetChunk) -> dict[str, pl.DataType]:
    own = chunk.schema
    return own | {key: pl.String() for key, _ in chunk.file.keys if key not in own}


def _align(chunk: TextChunk | ParquetChunk, first: TablePart | None) -> dict[str, str]:
    """Match a file's columns to the first file's, in any order and letter case."""
    own = list(_schema(chunk))
    if first is None:
        return dict(zip(own, own, strict=True))
    found = {name: match for name in first.spellings if (match := match_name(name, own))}
    lacking = [name for name in first.spellings if name not in found]
    extra = [name for name in own if name not in found.values()]
    if lacking or extra:
        changes = [f"lacks {listing(lacking)}"] * bool(lacking)
        changes += [f"adds {listing(extra)}"] * bool(extra)
        raise TandemfitError(
            f"The columns change between files: beside {first.chunk.file.name}, {chunk.file.name} "
            f"{' and '.join(changes)}. Give files that have the same columns."
        )
    return found
