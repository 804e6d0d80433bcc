"""Batches of series, wherever they are. Fitting only maps over them and adds up small results."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Generic, TypeVar

from tandemfit._engine.parallel import parallel_map
from tandemfit._sources.dask.client import is_dask

T = TypeVar("T")
U = TypeVar("U")


class Shards(Generic[T]):
    """One item per batch of series, in this process. Dask's version keeps them on its workers."""

    local = True

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def expand(self, function: Callable[[T], Sequence[U]]) -> "Shards[U]":
        """Replace each item by any number of new ones, which stay where it is."""
        return Shards([new for items in self.collect(function) for new in items])

    def map(self, function: Callable[[T], U]) -> "Shards[U]":
        return self.expand(lambda item: [function(item)])

    def collect(self, function: Callable[[T], U]) -> list[U]:
        """Apply ``function`` to each item, and bring the results here."""
        return list(parallel_map(function, self._items))

    def total(self, function: Callable[[T], U]) -> U:
        """The sum of ``function`` over the items; tuples and lists add entry by entry."""
        return reduce(add, parallel_map(function, self._items))

    def frame(self, function: Callable[[T, Any], Any], table: Any = None) -> Any:
        """The frame that ``function`` makes of the one item and a table; with Dask, a lazy one."""
        (item,) = self._items
        return function(item, table.compute() if is_dask(table) else table)


def add(left: Any, right: Any) -> Any:
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple | list):
        return type(left)(add(*pair) for pair in zip(left, right, strict=True))
    return left + right
