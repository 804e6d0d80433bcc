"""The first rows of a table's text columns, and the way to the rest, for deciding their rules."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import polars as pl

from tandemfit._errors import notify
from tandemfit._io.tables.casting import Rule, sample_of
from tandemfit._io.tables.cells import judge, numbers
from tandemfit._io.tables.cells.inference import TextColumn
from tandemfit._io.tables.cells.judge import are_codes
from tandemfit._io.tables.cells.rules import Number
from tandemfit._io.tables.parts import TablePart
from tandemfit._text import quoted

_SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class Sample:
    cells: pl.DataFrame
    parts: Sequence[TablePart]
    taken: int
    """How many of the parts the cells come from."""

    @classmethod
    def of(cls, parts: Sequence[TablePart], columns: Sequence[str]) -> "Sample":
        frames: list[pl.DataFrame] = []
        for part in parts if columns else ():
            frames.append(part.cells(columns).cast(pl.String))
            if part.chunk.file.is_excerpt:
                part.require_calculated(frames[-1])
            if sum(map(len, frames)) >= _SAMPLE_ROWS:
                break
        return cls(pl.concat(frames) if frames else pl.DataFrame(), parts, len(frames))

    def columns(
        self, wanted: Mapping[str, judge.Wanted], skip: Collection[str]
    ) -> list[TextColumn]:
        if not (names := [name for name in self.cells.columns if name not in skip]):
            return []
        # Clean number columns are found all at once, since a table may have thousands.
        cells = self.cells[names]
        floats = cells.cast(pl.Float64, strict=False)
        finite = floats.head(judge.JUDGED_CELLS).select(pl.all().is_finite().any()).row(0)
        return [
            TextColumn(
                text.name,
                partial(sample_of, text),
                partial(self._search, text),
                wanted.get(text.name),
                plain=has_numbers and own.null_count() == text.null_count(),
            )
            for text, own, has_numbers in zip(cells, floats, finite, strict=True)
        ]

    def _search(self, first: pl.Series, pattern: str) -> Iterator[Iterable[str]]:
        later = (part.cells([first.name]).to_series() for part in self.parts[self.taken :])
        for cells in chain([first], later):
            text = cells.cast(pl.String)
            yield text.filter(text.str.contains(pattern))

    def report_leading_zeros(
        self, rules: Mapping[str, Rule], wanted: Collection[str], features: bool
    ) -> None:
        names = [n for n in self.cells.columns if isinstance(rules[n], Number) and n not in wanted]
        padded = self.cells[names].head(judge.JUDGED_CELLS).select(pl.all().str.contains(r"^0\d+$"))
        for name in (column.name for column in padded if column.any()):
            notify(
                f"Column {quoted(name)} has leading zeros, but was read as numbers."
                + " If they are codes, fit with --categorical, or C() in a formula." * features
            )

    def lacking_na(self, texts: Collection[str], labels: Collection[str]) -> list[str]:
        """Those of the `texts` in which NA is a missing value, and no label as Namibia's is.

        It is among numbers, and where R left it bare of quotes. In a file that has it among
        numbers, so it is in text that nobody called `labels`, unless that is codes such as EU.
        """
        having = [c.name for c in self.cells.select(pl.all() == "NA") if c.any()]
        if not (doubtful := [name for name in having if name in texts]):
            return []
        if getattr(self.parts[0].chunk, "leaves_na_bare", False):
            return doubtful
        others = {name: set(sample_of(self.cells[name])) - {"NA"} for name in having}
        numeric = [n for n in having if len(others[n]) > 1 and all(map(numbers.spell, others[n]))]
        return [
            name
            for name in doubtful
            if name in numeric or (numeric and name not in labels and not are_codes(others[name]))
        ]
