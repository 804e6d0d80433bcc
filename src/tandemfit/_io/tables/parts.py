"""A run of a table's rows that reads and casts itself."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import polars as pl

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.casting import BadCell, Number, Rule, Text, gently, narrow
from tandemfit._io.tables.numbers import UNCALCULATED
from tandemfit._io.tables.parquet import ParquetChunk
from tandemfit._io.tables.text_file import TextChunk
from tandemfit._text import quoted


@dataclass(frozen=True)
class TablePart:
    """A bounded run of rows. It can be pickled, and read wherever its file can be seen."""

    chunk: TextChunk | ParquetChunk
    spellings: dict[
        str, str
    ]  # a column's name in the table -> its name in this file, if it is there
    rules: dict[str, Rule] = field(default_factory=dict)
    above: dict[str, str | None] = field(default_factory=dict)  # by column that is filled down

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
        cells = pl.DataFrame(
            {
                name: cells[spelling]
                if spelling in own
                else pl.repeat(keys.get(spelling), len(cells), dtype=pl.String, eager=True)
                for name, spelling in wanted.items()
            }
        )
        for name in self.above.keys() & wanted.keys():
            filled = Text().cast(cells[name]).forward_fill()
            cells = cells.with_columns(filled.fill_null(pl.lit(self.above[name], pl.String)))
        return cells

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


def chunk_schema(chunk: TextChunk | ParquetChunk) -> dict[str, pl.DataType]:
    own = chunk.schema
    return own | {key: pl.String() for key, _ in chunk.file.keys if key not in own}
