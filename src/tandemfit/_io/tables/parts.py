"""A run of a table's rows that reads and casts itself."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.casting import BadCell, Rule, as_labels, cast, gently, narrow
from tandemfit._io.tables.cells.numbers import UNCALCULATED
from tandemfit._io.tables.cells.rules import Number
from tandemfit._io.tables.header import SAMPLE_ROWS
from tandemfit._io.tables.parquet import ParquetChunk
from tandemfit._io.tables.text_file import TextChunk
from tandemfit._text import quoted


@dataclass(frozen=True)
class TablePart:
    """A bounded run of rows. It can be pickled, and read wherever its file can be seen."""

    chunk: TextChunk | ParquetChunk
    # A column's name in the table -> its name in this file, if it is there.
    spellings: dict[str, str]
    rules: dict[str, Rule] = field(default_factory=dict)
    above: dict[str, str | None] = field(default_factory=dict)  # by column that is filled down
    # By column that is given once for each subject: the subjects' labels, and their values.
    by_subject: dict[str, tuple[pl.Series, pl.Series]] = field(default_factory=dict)

    @property
    def stored(self) -> dict[str, pl.DataType]:
        """Each column's type in the file."""
        schema = chunk_schema(self.chunk)
        return {name: schema[own] for name, own in self.spellings.items() if own in schema}

    @property
    def size(self) -> int:
        """Roughly the bytes that its chosen columns take in memory."""
        length = self.chunk.stop - self.chunk.start
        return 8 * length * len(self.rules) if isinstance(self.chunk, ParquetChunk) else length

    def with_codes(self, columns: Collection[str]) -> "TablePart":
        """With these columns as their codes, where the file has value labels for them."""
        if not isinstance(self.chunk, ParquetChunk):
            return self
        return replace(self, chunk=self.chunk.with_codes({self.spellings[n] for n in columns}))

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
        once = {name: self.by_subject[name] for name in columns if name in self.by_subject}
        needed = [*columns, *(subjects.name for subjects, _ in once.values())]
        wanted = {name: self.spellings[name] for name in needed}
        held = [spelling for spelling in wanted.values() if spelling in own] or list(own)[:1]
        if as_stored and isinstance(self.chunk, ParquetChunk):
            cells = self.chunk.as_stored(held)
        else:
            cells = self.chunk.load(held, {wanted[name] for name in plain})
        cells = pl.DataFrame(
            {
                name: cells[spelling]
                if spelling in own
                else pl.repeat(keys.get(spelling), len(cells), dtype=pl.String, eager=True)
                for name, spelling in wanted.items()
            }
        )
        for name in self.above.keys() & wanted.keys():
            filled = as_labels(cells[name]).forward_fill()
            cells = cells.with_columns(filled.fill_null(pl.lit(self.above[name], pl.String)))
        for name, (subjects, values) in once.items():
            filled = as_labels(cells[subjects.name]).replace_strict(subjects, values, default=None)
            cells = cells.with_columns(filled.alias(name))
        return cells[list(columns)] if once else cells

    def head(self, columns: Sequence[str]) -> pl.DataFrame:
        """The first rows, for a glance. Of a Parquet file, no more are read."""
        chunk = self.chunk
        if isinstance(chunk, ParquetChunk):
            chunk = replace(chunk, stop=min(chunk.stop, chunk.start + SAMPLE_ROWS))
        return replace(self, chunk=chunk).cells(columns).head(SAMPLE_ROWS)

    def whole_rows(self, form: str) -> pl.DataFrame:
        """Every column, chosen or not, for an output in this format that repeats the input.

        In a text output cells stay as typed. In others, text becomes numbers and dates where that
        is safe.
        """
        cells = self.cells(list(self.spellings), as_stored=form == "parquet")
        if form in ("csv", "tsv") or isinstance(self.chunk, ParquetChunk):
            return cells
        read = self.cast(cells)
        return pl.DataFrame([narrow(read[c.name] if c.name in read else gently(c)) for c in cells])

    def cast(self, cells: pl.DataFrame) -> pl.DataFrame:
        # The plain casts, which are most of the work, run in parallel.
        numbers = [name for name, rule in self.rules.items() if isinstance(rule, Number)]
        plain = cells[numbers].cast(pl.Float64, strict=False).to_dict()
        if self.chunk.file.is_excerpt:
            self.require_calculated(cells[list(self.rules)])
        try:
            return pl.DataFrame(
                [cast(cells[n], rule, plain.get(n)) for n, rule in self.rules.items()]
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


def chunk_schema(chunk: TextChunk | ParquetChunk) -> dict[str, pl.DataType]:
    own = chunk.schema
    return own | {key: pl.String() for key, _ in chunk.file.keys if key not in own}
