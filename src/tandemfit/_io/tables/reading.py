"""The one way in for tables: CSV and its relatives, Parquet and workbooks, one file or many.

    files -> chunks of raw cells -> a rule per column, decided once -> parts that cast themselves

`Scan.read` joins the parts, and a stream or a cluster reads them one by one, so both see the same
values.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain

import polars as pl

from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.casting import Declared, Rule, Stored, narrow
from tandemfit._io.tables.cells.inference import Inference, habit_of
from tandemfit._io.tables.cells.judge import Wanted
from tandemfit._io.tables.cells.rules import DayNumber, Number, Text
from tandemfit._io.tables.files import File, unpack
from tandemfit._io.tables.filling import filled
from tandemfit._io.tables.finding import Paths, find_files
from tandemfit._io.tables.guesses import Guesses
from tandemfit._io.tables.options import NO_HABIT, Habit, ReadOptions
from tandemfit._io.tables.parquet import ParquetChunk, parquet_chunks
from tandemfit._io.tables.parts import TablePart, chunk_schema
from tandemfit._io.tables.sampling import Sample
from tandemfit._io.tables.statistical import as_parquet
from tandemfit._io.tables.text_file import TextChunk, text_chunks
from tandemfit._limits import require_memory
from tandemfit._progress import progress
from tandemfit._text import find_name, listing, match_name, quoted

_GUESS_ALL = ReadOptions()


@dataclass(frozen=True)
class Scan:
    """A table whose columns have been chosen and whose guesses have been made."""

    name: str
    size: int  # bytes on disk, unpacked
    parts: list[TablePart]
    habits: dict[str, Habit] = field(default_factory=dict)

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
            size = self.size * len(self.columns) / len(first.schema) / 2
            if isinstance(first, ParquetChunk):  # a small file may hold any number of rows
                size = sum(part.size for part in self.parts) / 2
            require_memory(size, f"holding {self.name}")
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
        known: Mapping[str, Habit] | None = None,
        features: bool = False,
        predictors: Iterable[str] | None = None,
        ordered: bool = False,
    ) -> Scan:
        """Choose the columns, and decide how to read each.

        `labels` stay as typed, `numbers` must be numbers, and `dates` may also be written 20240131;
        any of these may be absent. Columns outside `only` are never cast, so cannot stop the work.
        `predictors` may be given once for each subject; they are the other columns, unless named.
        If `ordered`, labels whose order the files declare come as an enum. For `known` and
        `features`, see `Inference`.
        """
        names = self.columns
        kept = set(names)
        if only is not None:
            kept = {name if name in kept else find_name(name, names, self.name) for name in only}
        labels, numbers, dates = (_matches(group, names) for group in (labels, numbers, dates))
        if only is None:
            kept -= self.row_numbers([*labels, *numbers, *dates])
        names = [name for name in names if name in kept]
        fitted = {
            own: habit
            for name, habit in (known or {}).items()
            if (own := name if name in kept else match_name(name, names))
        }
        counted_days = {find_name(name, self.columns, self.name) for name in self.options.dates}
        counted_days |= dates & fitted.keys()  # where a model has dates, numbers can only be such
        wanted: dict[str, Wanted] = dict.fromkeys(numbers, "number")
        wanted |= dict.fromkeys(dates | counted_days, "date")

        parts = [part.with_codes(wanted) for part in self.parts]
        by_file = {part.chunk.file.name: part.stored for part in parts}
        _require_everywhere(names, by_file)
        fill = self.options.fill_down
        if predictors is None:
            predictors = kept - labels - set(wanted)
        predictors = _matches(predictors, names) if features or fill else ()
        habits = None if known is None else fitted
        parts = filled(parts, kept, labels & kept, predictors, fill, habits)

        # Semicolons are what spreadsheets use where the comma is the decimal mark.
        points = getattr(parts[0].chunk, "separator", ",") != ";"
        inference = Inference(self.options, self.name, points, known=fitted, features=features)
        rules: dict[str, Rule] = {}
        for name in names:
            types = {file: own[name] for file, own in by_file.items()}
            missing = inference.missing(name, labels=name in labels)
            if rule := _stored_rule(name, types, name in labels, name in wanted, missing):
                rules[name] = rule
        sample = Sample.of(parts, [name for name in names if name not in rules])
        rules |= inference.rules(sample.columns(wanted, skip=labels))
        rules |= {n: Text(inference.missing(n, labels=True)) for n in labels & kept - set(rules)}
        sample.report_leading_zeros(rules, wanted, features)

        for name, rule in rules.items():
            is_number = isinstance(rule, Number) or getattr(rule, "dtype", pl.Null).is_numeric()
            if name in counted_days and is_number:
                rules[name] = DayNumber(inference.missing(name))
                if name in fitted and not fitted[name].day_numbers:
                    notify(f"Read the numbers in {quoted(name)} as dates: 45322 or 20240131.")
        texts = {name: rule for name, rule in rules.items() if isinstance(rule, Text)}
        for name in sample.lacking_na(texts, labels) if features else ():
            rules[name] = texts[name] = Text((*texts[name].missing, "NA"))
        for name, rule in texts.items() if ordered else ():
            if order := _declared_order(parts, name):
                rules[name] = Declared(order, rule.missing)
        return _settled(self, parts, {name: rules[name] for name in names})


def _matches(wanted: Iterable[str], names: Sequence[str]) -> set[str]:
    exact = set(names)
    return {own for name in wanted if (own := name if name in exact else match_name(name, names))}


def _settled(table: OpenTable, parts: list[TablePart], rules: dict[str, Rule]) -> Scan:
    blank = {*parts[0].above, *parts[0].by_subject}
    habits = {n: replace(habit_of(rule), fill_down=n in blank) for n, rule in rules.items()}
    habits = {name: habit for name, habit in habits.items() if habit != NO_HABIT}
    return Scan(table.name, table.size, [replace(part, rules=rules) for part in parts], habits)


def _stored_rule(
    name: str, types: dict[str, pl.DataType], label: bool, value: bool, missing: tuple[str, ...]
) -> Rule | None:
    """The rule that follows from a column's type in each file; None if its text must tell.

    The column may be wanted as a `label` or as a `value`.
    """
    types = {file: dtype for file, dtype in types.items() if dtype != pl.Null} or types
    (first_file, first), *others = types.items()
    distinct = set(types.values())
    if all(dtype in (pl.String, pl.Categorical, pl.Enum) for dtype in distinct):
        return None if distinct == {pl.String()} or value else Text(missing)
    if label and all(t == pl.Binary or getattr(t, "scale", None) == 0 for t in distinct):
        return Text(missing)  # UUIDs, and decimals with more digits than a float has
    if all(dtype.is_numeric() or dtype == pl.Null for dtype in distinct):
        if len(distinct) > 1 and all(dtype.is_integer() for dtype in distinct) and label:
            first, distinct = pl.Int64(), {pl.Int64()}
        as_stored = len(distinct) == 1 and not first.is_decimal() and not missing
        return Stored(first) if as_stored else Number(".", missing=missing)
    if len(distinct) == 1:
        return Stored(first)
    zones = {getattr(dtype, "time_zone", None) for dtype in distinct}
    if len(zones) == 1 and all(dtype in (pl.Date, pl.Datetime) for dtype in distinct):
        return Stored(pl.Datetime("us", zones.pop()))
    file, dtype = next((file, dtype) for file, dtype in others if dtype != first)
    ours, theirs = ("labels" if own == pl.Enum else own for own in (first, dtype))
    raise TandemfitError(
        f"Column {quoted(name)} changes type between files: it is {ours} in {first_file} and "
        f"{theirs} in {file}. Write them with one type"
        + ", or give every code a value label in each" * ("labels" in (str(ours), str(theirs)))
        + "."
    )


def _declared_order(parts: Sequence[TablePart], name: str) -> tuple[str, ...]:
    """The longest list of a column's labels, then what others add; if every file has one."""
    orders = []
    for part in {part.chunk.file.name: part for part in parts}.values():
        chunk, own = part.chunk, part.spellings[name]
        order = (
            isinstance(chunk, ParquetChunk) and own in chunk.stored and chunk.declared_order(own)
        )
        if not order:
            return ()
        orders.append(order)
    orders.sort(key=len, reverse=True)
    return tuple(dict.fromkeys(chain.from_iterable(orders)))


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
    spellings = _align([list(chunk_schema(chunks[0])) for chunks in cut])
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
        return parquet_chunks(file if form == "parquet" else as_parquet(file, form, options))
    return text_chunks(file, options, expected, guesses)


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
