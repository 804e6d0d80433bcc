"""Map-and-merge over pieces that are made, or held, by Dask's workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tandemfit._errors import TandemfitError
from tandemfit._sources.dask import client as dask_client
from tandemfit._sources.shards import Merge, R, Shards, T, merge_in_turn

_INLINE_BYTES = 100_000


@dataclass(frozen=True)
class DaskShards(Shards[T]):
    """An item is ``(load, *inputs)``: the inputs are delayed, and ``load`` makes a list of pieces.

    Loading is in the same task as the work, so rows are not moved. Dask recomputes whatever a lost
    worker held.
    """

    client: Any = None
    """Set once the pieces are held by this client's workers."""
    local = False

    @classmethod
    def holding(cls, lists: Sequence[Any], client: Any = None) -> "DaskShards[Any]":
        """Compute delayed lists of pieces, and leave them on the workers."""
        client = client or dask_client.current_client()
        return DaskShards([(list, held) for held in dask_client.persist(lists, client)], client)

    def loaders(self) -> Sequence[Any]:
        return self.items

    def tasks(self, function: Callable[..., Any], *delayed: Any) -> list[Any]:
        """For each item, the delayed ``function(pieces, *delayed)``."""
        if self.client is not None and self.client.status != "running":
            raise TandemfitError(
                "This model's data were on a Dask cluster that is now closed. It can still predict "
                "from a table; for anything else, save it while the cluster is up and load that."
            )
        # A large function is sent once, as a task; for a small one that would double the latency.
        large = len(dask_client.dask_module("cloudpickle").dumps(function)) > _INLINE_BYTES
        bound, shared = ((), [dask_client.constant(function)]) if large else ((function,), [])
        return [
            dask_client.call(partial(_apply, load, len(inputs), *bound), *shared, *inputs, *delayed)
            for load, *inputs in self.loaders()
        ]

    def expand(self, function: Callable[[T], Sequence[R]]) -> Shards[R]:
        lists = self.tasks(lambda pieces: [new for piece in pieces for new in function(piece)])
        return self.holding(lists, self.client)

    def collect(self, function: Callable[[T], R]) -> list[R]:
        lists = self.tasks(lambda pieces: [function(piece) for piece in pieces])
        return [result for part in dask_client.compute(lists, self.client) for result in part]

    def reduce(
        self, function: Callable[[T], R | None], merge: Merge[R], doing: str = dask_client.WORKING
    ) -> R:
        merged = self.tasks(lambda pieces: merge_in_turn(map(function, pieces), merge))
        return dask_client.compute(dask_client.tree(merged, merge), self.client, doing)


def _apply(load: Callable[..., Any], count: int, function: Callable[..., R], *values: Any) -> R:
    return function(load(*values[:count]), *values[count:])
