"""A source's rows, one ``share_within`` group at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tandemfit._engine.arrays import Bools, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.passes import InMemory, Mapped, Result, RowSource, gather, join_lists
from tandemfit._engine.rows import Rows
from tandemfit._sources import Source

KEPT_CELLS = 1 << 25
"""Rows from files or a cluster are gathered if they hold at most this many numbers."""


def gathered(source: Source, rows: RowSource) -> RowSource:
    """Some of a source's ``rows``: in one place, unless the source is too large for that."""
    room = KEPT_CELLS * (4 if source.in_memory else 1)
    fits = source.n_rows * (source.schema.n_features + 8) <= room
    return InMemory(gather(rows)) if fits else rows


def rows_by_group(
    source: Source, groups: Sequence[int] | None = None
) -> Iterator[RowSource | None]:
    """The rows of each group, or of some, with tasks numbered from 0; ``None`` if they are gone."""
    schema = source.schema
    groups = range(schema.n_groups) if groups is None else groups
    local = Segments.of(schema.groups, 0).positions()
    if not source.has_rows or schema.n_groups == 1:
        yield from [source if source.has_rows else None] * len(groups)
    elif source.in_memory and groups:
        batches = source.reduce(lambda rows: [rows], join_lists)
        places = [Segments.of(schema.groups[rows.task], schema.n_groups) for rows in batches]
        for group in groups:
            parts = [
                rows.take(found.order[found.starts[group] :][: found.sizes[group]])
                for rows, found in zip(batches, places, strict=True)
            ]
            yield _Kept([replace(rows, task=local[rows.task]) for rows in parts])
    else:
        for group in groups:
            yield Mapped(source, partial(_of_members, schema.groups == group, local))


@dataclass(frozen=True)
class _Kept:
    batches: list[Rows]

    @property
    def n_rows(self) -> int:
        return sum(map(len, self.batches))

    def reduce(
        self, function: Callable[[Rows], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        return merge([function(rows) for rows in self.batches if len(rows)])

    def thinned(self, max_rows: int) -> "_Kept":
        return self


def _of_members(member: Bools, local: Ints, rows: Rows) -> Rows:
    rows = rows.take(member[rows.task])
    return replace(rows, task=local[rows.task])
