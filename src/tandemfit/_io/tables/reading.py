"""The one way in for tables: CSV and its relatives, Parquet and workbooks, one file or many.

    files -> chunks of raw cells -> a rule per column, decided once -> parts that cast themselves

`Scan.read` joins the parts, and a stream or a cluster reads them one by one, so both see the same
values.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import polars as pl

from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.casting import BadCell, Named, Number, Rule, Stored, Text, gently, narrow
from tandemfit._io.tables.files import File, unpack
from tandemfit._io.tables.finding import Paths, find_files
from tandemfit._io.tables.guesses import Guesses
from tandemfit._io.tables.inference import Inference
from tandemfit._io.tables.numbers import UNCALCULATED
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.parquet import ParquetChunk, parquet_chunks
from tandemfit._io.tables.statistical import as_parquet
from tandemfit._io.tables.text_file import TextChunk, text_chunks
from tandemfit._limits import require_memory
from tandemfit._progress import progress
from tandemfit._text import find_name, listing, match_name, quoted

_SAMPLE_ROWS = 10_000
_GUESS_ALL = ReadOptions()


@dataclass(frozen=True)
class TablePart:
    """A bounded run of rows. It can be pickled, and read wherever its file can be seen."""

    chunk: TextChunk | ParquetChunk
    spellings: dict[
        str, str
    ]  # a column's name in the table -> its name in this file, if it is there
    rules: dict[str, Rule] = field(default_factory=dict)

    @property
    def stored(self) -> dict[str, pl.DataType]:
        """Each column's type in the file."""
        schema = _schema(self.chunk)
        return {name: schema[own] for name, own in self.spellings.items() if own in schema}

    def read(self) -> pl.DataFrame:
        """The chosen columns, with the same types in every part. Missing cells are null."""
        plain = {
            name for name, rule in self.rules.items() if isinstance(rule, Number) and rule.plain
        }
        return self.cast(self.cells(list(self.rules), plain))

    def cells(
        self, columns: Sequence[str], plain: Collection[str] = (), *, as_stored: bool = False
    ) -> pl.DataFrame:
        """Columns as they stand in the file. Those that are `plain` may come as numbers."""
        own, keys = self.chunk.schema, dict(self.chunk.file.keys)
        wanted = {name: self.spellings[name] for name in columns}
        held = [spelling for spelling in wanted.values() if spelling in own] or list(own)[:1]
        if as_stored and isinstance(self.chunk, ParquetChunk):
            cells = self.chunk.as_stored(held)
        else:
            cells = self.chunk.load(held, {wanted[name] for name in plain})
        return pl.DataFrame(
            {
                name: cells[spelling]
                if spelling in own
                else pl.repeat(keys.get(spelling), len(cells), dtype=pl.String, eager=True)
                for name, spelling in wanted.items()
            }
        )

    def whole_rows(self, form: str) -> pl.DataFrame:
        """Every column, chosen or not, for an output in this format that repeats the input.

        In a text output cells stay as typed. In others, text becomes numbers and dates where that
        is safe.
        """
        cells = self.cells(list(self.spellings), as_stored=form == "parquet")
        if form in ("csv", "tsv") or isinstance(self.chunk, ParquetChunk):
            return cells
        cast = self.cast(cells)
        return pl.DataFrame([narrow(cast[c.name] if c.name in cast else gently(c)) for c in cells])

    def cast(self, cells: pl.DataFrame) -> pl.DataFrame:
        # The plain casts, which are most of the work, run in parallel.
        numbers = [name for name, rule in self.rules.items() if isinstance(rule, Number)]
        plain = cells[numbers].cast(pl.Float64, strict=False)
        if self.chunk.file.is_excerpt:
            self.require_calculated(cells[list(self.rules)])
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
            ending = self.chunk.ending(bad.index, len(cells)) if bad.is_word else ""
            raise TandemfitError(f"{place}: {bad}{ending}") from None

    def require_calculated(self, cells: pl.DataFrame) -> None:
        for column in cells.select(pl.col(pl.String) == UNCALCULATED):
            if column.any():
                raise TandemfitError(
                    f"{self.where(column.arg_true()[0])}, column {quoted(column.name)}: the "
                    "formula has never been calculated, so the file holds no value for it. Open "
                    "the workbook in a spreadsheet program, recalculate it and save it."
                )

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

    @property
    def is_one_whole_file(self) -> bool:
        """Whether its rows are all that a single file holds, so that they could replace it."""
        file = self.parts[0].chunk.file
        return not file.is_excerpt and all(part.chunk.file is file for part in self.parts)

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
        chunk = self.parts[0].chunk
        stored = chunk.schema if isinstance(chunk, ParquetChunk) else {}
        typed = {name for name, dtype in stored.items() if not dtype.is_decimal()}
        return pl.DataFrame([c if c.name in typed else narrow(c) for c in table])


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

    def row_numbers(self, wanted: Collection[str]) -> set[str]:
        """The column in which pandas or R numbered the rows, if any, unless it is wanted."""
        name = getattr(self.parts[0].chunk, "row_numbers", None)
        if name is None or name in wanted:
            return set()
        notify(
            f"Left out the first column of {self.name}, which has no name and numbers the rows. To "
            f"use it, name it in a flag as {quoted(name)}."
        )
        return {name}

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
        if only is None:
            kept -= self.row_numbers([*labels, *numbers, *dates])
        by_file = {part.chunk.file.name: part.stored for part in self.parts}
        _require_everywhere([name for name in names if name in kept], by_file)
        rules = {
            name: self._stored_rule(name, {f: s[name] for f, s in by_file.items()}, name in labels)
            for name in names
            if name in kept
        }
        for name, names_of in self.parts[0].chunk.file.value_labels.items():
            if name in rules and name not in numbers and name not in dates:
                rules[name] = Named(names_of, self.options.missing_in(name))
        open_columns = [name for name, rule in rules.items() if rule is None]
        inferred = self._infer(open_columns, numbers, dates) if open_columns else {}
        settled = {name: rule or inferred[name] for name, rule in rules.items()}
        return Scan(self.name, self.size, [replace(part, rules=settled) for part in self.parts])

    def _stored_rule(self, name: str, types: dict[str, pl.DataType], is_label: bool) -> Rule | None:
        """The rule that follows from a column's type in each file; None if its text must tell."""
        types = {file: dtype for file, dtype in types.items() if dtype != pl.Null} or types
        (first_file, first), *others = types.items()
        distinct, missing = set(types.values()), self.options.missing_in(name)
        if all(dtype in (pl.String, pl.Categorical, pl.Enum) for dtype in distinct):
            if distinct == {pl.String()} and not is_label:
                return None
            return Text(() if is_label else missing)
        if is_label and all(t == pl.Binary or getattr(t, "scale", None) == 0 for t in distinct):
            return Text()  # UUIDs, and decimals with more digits than a float has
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
            if self.parts[len(frames) - 1].chunk.file.is_excerpt:
                self.parts[len(frames) - 1].require_calculated(frames[-1])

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
    files, guesses = find_files(paths, expected), Guesses()
    cut = []
    with progress("Opening the files", len(files)) as advance:
        for file in files:
            cut.append(_chunks(file, options, expected, guesses))
            advance()
    spellings = _align([list(_schema(chunks[0])) for chunks in cut])
    parts = [
        TablePart(chunk, own)
        for chunks, own in zip(cut, spellings, strict=True)
        for chunk in chunks
    ]
    name = files[0].name if len(files) == 1 else f"{files[0].name} and the files after it"
    return OpenTable(name, sum(chunks[0].file.size for chunks in cut), parts, options)


def _chunks(
    file: File, options: ReadOptions, expected: Collection[str], guesses: Guesses
) -> Sequence[TextChunk | ParquetChunk]:
    file, form = unpack(file)
    if form == "workbook":
        from tandemfit._io.tables.workbook import sheet_as_csv

        file = sheet_as_csv(file, options, guesses)
        options = replace(options, separator=",", encoding="utf-8")
    elif form != "text":
        return parquet_chunks(
            file if form == "parquet" else as_parquet(file, form, options.encoding)
        )
    return text_chunks(file, options, expected, guesses)


def _schema(chunk: TextChunk | ParquetChunk) -> dict[str, pl.DataType]:
    own = chunk.schema
    return own | {key: pl.String() for key, _ in chunk.file.keys if key not in own}


def _align(files: Sequence[list[str]]) -> list[dict[str, str]]:
    """For each file, its spelling of every column that any has, in any order and letter case."""
    names = list(files[0])
    found = []
    for own in files:
        exact = set(own)
        matches = {n: m for n in names if (m := n if n in exact else match_name(n, own))}
        taken = set(matches.values())
        added = [name for name in own if name not in taken]
        found.append(matches | {name: name for name in added})
        names += added
    return [{name: matches.get(name, "") for name in names} for matches in found]


def _require_everywhere(names: Sequence[str], by_file: dict[str, dict[str, pl.DataType]]) -> None:
    (first, usual), *others = by_file.items()
    for file, own in others:
        lacking = [name for name in names if name in usual and name not in own]
        extra = [name for name in names if name in own and name not in usual]
        if lacking or extra:
            changes = [f"lacks {listing(lacking)}"] * bool(lacking)
            changes += [f"adds {listing(extra)}"] * bool(extra)
            raise TandemfitError(
                f"The columns change between files: beside {first}, {file} "
                f"{' and '.join(changes)}. Every file needs the columns that the command uses."
            )
