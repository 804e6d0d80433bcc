"""Passes over rows, wherever they are kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, summarize

Result = TypeVar("Result")

SAMPLE_ROWS = 200_000
"""Enough rows to place a quantile of the residuals to within a few parts in a thousand."""
ROWS_FOR_BANDS = 5000
"""Residuals that set an interval's coverage in each band of the prediction to about a point."""
ENOUGH_HELD_OUT = 3000
"""Rows that set a blend's weights to within 0.1% of the best error, and that error to about
2%. Folds that the user asks for are all scored."""
_SAMPLE_WORK, _SMALLEST_SAMPLE = 4e8, 40_000


def sample_size(statistics: Statistics) -> int:
    """The rows to judge one by one: ``SAMPLE_ROWS``, or fewer where each costs much."""
    count, m = statistics.count, statistics.n_features + 1
    each = m * (count @ np.minimum(count, m)) / count.sum()
    return int(min(max(_SAMPLE_WORK / each, _SMALLEST_SAMPLE), SAMPLE_ROWS))


class RowSource(Protocol):
    """Rows that can be read again. What is sent to them must be picklable."""

    @property
    def n_rows(self) -> int: ...

    def reduce(
        self, function: Callable[[Rows], Result], merge: Callable[[list[Result]], Result]
    ) -> Result: ...

    def thinned(self, max_rows: int) -> "RowSource": ...


@dataclass(frozen=True)
class Mapped:
    """A source whose rows are changed on their way."""

    source: RowSource
    change: Callable[[Rows], Rows]

    @property
    def n_rows(self) -> int:
        return self.source.n_rows

    def reduce(
        self, function: Callable[[Rows], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        return self.source.reduce(partial(_on_changed, function, self.change), merge)

    def thinned(self, max_rows: int) -> "Mapped":
        return Mapped(self.source.thinned(max_rows), self.change)


def _on_changed(
    function: Callable[[Rows], Result], change: Callable[[Rows], Rows], rows: Rows
) -> Result:
    return function(change(rows))


@dataclass(frozen=True)
class InMemory:
    """Rows in one place, as a source."""

    rows: Rows

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    def reduce(
        self, function: Callable[[Rows], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        return function(self.rows)

    def thinned(self, max_rows: int) -> "InMemory":
        return InMemory(gather(self, max_rows / max(self.n_rows, 1)))


def mapped(source: RowSource, change: Callable[[Rows], Rows]) -> RowSource:
    """As ``Mapped``, but rows that are in one place are changed once."""
    return InMemory(change(source.rows)) if isinstance(source, InMemory) else Mapped(source, change)


def gather(source: RowSource, share: float = 1.0) -> Rows:
    """A ``share`` of the rows, from every batch, in one place."""
    batches = source.reduce(partial(_some, share), join_lists)
    return batches[0] if len(batches) == 1 else Rows.join(batches)


def _some(share: float, rows: Rows) -> list[Rows]:
    return [rows if share >= 1 else rows.take(even_spread(len(rows)) < share)]


def join_lists(lists: list[list[Result]]) -> list[Result]:
    return list(chain(*lists))


def add_terms(parts: list[Result]) -> Result:
    """Merge sums, or tuples of sums entry by entry."""
    first: Any = parts[0]
    if isinstance(first, tuple):
        return cast(Result, tuple(add_terms(list(terms)) for terms in zip(*parts, strict=True)))
    return sum(cast(list[Any], parts[1:]), first)


def join_terms(parts: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    """Merge tuples of arrays, end to end."""
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def even_spread(n_rows: int) -> Floats:
    """(n,) numbers in [0, 1). Those below p pick a share p of the rows.

    Steps of the golden ratio are as even as a stride, and cannot lock onto a period in the table.
    """
    spread = np.arange(n_rows) * ((5**0.5 - 1) / 2)
    spread -= np.floor(spread)
    return spread


def summarize_folds(
    rows: Rows, n_tasks: int, n_folds: int, weight: Floats | None = None
) -> Statistics:
    """Statistics in which each fold of each task is a task: task t of fold f is f · T + t.

    Rows in no fold, or in a later one than asked for, count as fold ``n_folds``.
    """
    if rows.fold is not None:
        fold = np.where(rows.fold < 0, n_folds, np.minimum(rows.fold, n_folds))
        rows = replace(rows, task=fold * n_tasks + rows.task)
    return summarize(rows, (n_folds + 1) * n_tasks, weight)


def split_folds(statistics: Statistics, n_tasks: int, n_folds: int) -> list[Statistics]:
    """Each fold's statistics; then, if there are any, those of the rows never held out."""
    n_parts = n_folds + bool(statistics.count[n_folds * n_tasks :].any())
    return [statistics.take(fold * n_tasks + np.arange(n_tasks)) for fold in range(n_parts)]


def enough_folds(sizes: Floats, enough: float = ENOUGH_HELD_OUT) -> int:
    """How many of the folds, which have these numbers of rows, it takes to hold out enough."""
    return min(int(np.searchsorted(np.cumsum(sizes), enough)) + 1, len(sizes))
