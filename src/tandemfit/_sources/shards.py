"""Map-and-merge over the pieces of some data: chunks of rows, batches of series, or statistics.

`Shards` holds them in this process, `FileShards` reads them on each pass, and `DaskShards` leaves
them on a cluster. Whoever maps and merges need not know which.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import add_terms, join_terms

T = TypeVar("T")
R = TypeVar("R")
Merge = Callable[[list[R]], R]


@dataclass(frozen=True)
class Shards(Generic[T]):
    """Pieces in this process, worked on by its threads."""

    items: Sequence[Any]
    local: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.items)

    def take(self, positions: Iterable[int]) -> Self:
        return replace(self, items=[self.items[position] for position in positions])

    def expand(self, function: Callable[[T], Sequence[R]]) -> "Shards[R]":
        """Replace each piece by any number of new ones, which stay where it is."""
        return Shards([new for items in self.collect(function) for new in items])

    def map(self, function: Callable[[T], R]) -> "Shards[R]":
        return self.expand(lambda item: [function(item)])

    def collect(self, function: Callable[[T], R]) -> list[R]:
        """Apply ``function`` to each piece, and bring the results here."""
        return list(parallel_map(function, self.items))

    def reduce(
        self, function: Callable[[T], R | None], merge: Merge[R], doing: str = "Working"
    ) -> R:
        """Map, and merge in order the results that are not None. ``doing`` labels the progress."""
        return merge_in_turn(parallel_map(function, self.items), merge)

    def total(self, function: Callable[[T], R]) -> R:
        """The sum of ``function`` over the pieces; tuples add entry by entry."""
        return self.reduce(function, add_terms)

    def in_order(self, function: Callable[[T], Sequence[Any]]) -> tuple[Any, ...]:
        """Join arrays (B, ...) in the order of a first one, (B,), which is not returned."""
        order, *arrays = join_terms(self.collect(function))
        return tuple(map(partial(np.take, indices=np.argsort(order), axis=0), arrays))


def merge_in_turn(results: Iterable[R | None], merge: Merge[R]) -> R:
    """Merge results as they come, so that only two are ever held. None if all are None."""
    # functools.reduce would keep the last pair alive while the next result is made.
    held: Any = None
    for result in results:
        if result is not None:
            held = result if held is None else merge([held, result])
        del result
    return held
