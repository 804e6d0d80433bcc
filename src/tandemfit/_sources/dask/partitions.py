"""A table whose chunks are Dask tasks: a Dask frame's partitions, or runs of a file."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tandemfit._columns.table import Place, as_columns
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics
from tandemfit._errors import TandemfitError
from tandemfit._sources.dask import client as dask_client
from tandemfit._sources.dask.sharded import shard_folds
from tandemfit._sources.source import Merge, R
from tandemfit._sources.stream import Chunk, Chunks, StreamSource

MAX_MERGED_BYTES = 1_000_000_000
"""Larger statistics stay on the workers."""
_SHARD_BYTES = 250_000_000


@dataclass(frozen=True)
class Partitions(Chunks):
    """Each chunk is ``load(*inputs)``, where the inputs are delayed."""

    loaders: list[tuple[Callable[..., Chunk], tuple[Any, ...]]]

    @property
    def max_bytes(self) -> float:
        return np.inf if dask_client.current_client() is None else MAX_MERGED_BYTES

    def __len__(self) -> int:
        return len(self.loaders)

    def take(self, positions: list[int]) -> "Partitions":
        return replace(self, loaders=[self.loaders[position] for position in positions])

    def map(self, function: Callable[[Chunk], Any]) -> list[Any]:
        """A delayed result for each chunk. Loading is in the same task, so rows are not moved."""
        # The function holds the schema. As a task of its own it is sent once, not per chunk.
        shared = dask_client.constant(function)
        return [
            dask_client.call(partial(_apply, load), shared, *inputs)
            for load, inputs in self.loaders
        ]

    def shard(self, source: StreamSource, size: float) -> list[Statistics]:
        threads = sum(dask_client.current_client().nthreads().values())
        schema, n_shards = source.schema, max(threads, math.ceil(size / _SHARD_BYTES))

        def map_rows(function: Callable[[Rows | None], Any]) -> list[Any]:
            return self.map(partial(_compose, function, source.pipeline))

        return shard_folds(map_rows, schema.n_tasks, schema.n_features, source.n_folds, n_shards)

    def reduce(self, function: Callable[[Chunk], R], merge: Merge[R], doing: str) -> R:
        result: R = dask_client.compute(dask_client.tree(self.map(function), merge), doing)
        return result


def frame_partitions(frame: Any, y: Any, sample_weight: Any) -> Partitions:
    """The partitions of a Dask frame, each with its share of ``y`` and the weights."""
    require_frame(frame)
    by_name = isinstance(y, str | int) or (
        isinstance(y, list | tuple) and all(isinstance(name, str) for name in y)
    )
    others = {} if by_name or y is None else {"y": y}
    others |= {} if sample_weight is None else {"sample_weight": sample_weight}
    for argument, value in others.items():
        if not dask_client.is_dask(value) or getattr(value, "npartitions", 0) != frame.npartitions:
            choice = "the name of a column, or " if argument == "y" else ""
            raise TandemfitError(
                f"With a Dask DataFrame, {argument} must be {choice}a Dask series in the same "
                f"{frame.npartitions} partitions."
            )
    # Optimising each collection alone could merge partitions of the narrow ones only.
    delayed = [part.to_delayed(optimize_graph=False) for part in (frame, *others.values())]
    names = {"y": y} if "y" not in others else {}
    return Partitions(
        [
            (partial(_load_partition, number, names, list(others)), inputs)
            for number, inputs in enumerate(zip(*delayed, strict=True))
        ]
    )


def require_frame(frame: Any) -> None:
    if not (hasattr(frame, "npartitions") and hasattr(frame, "columns")):
        raise TandemfitError(
            "X is a Dask collection, but not a Dask DataFrame. Convert it, for instance with "
            "dask.dataframe.from_dask_array."
        )


def partition_place(number: int) -> Place:
    return Place(f"partition {number}", partial(_partition_row, number))


def _partition_row(number: int, row: int) -> str:
    return f"row {row} of partition {number} (both counting from 0)"


def _load_partition(
    number: int, given: dict[str, Any], arguments: list[str], frame: Any, *values: Any
) -> Chunk:
    if any(len(value) != len(frame) for value in values):
        raise TandemfitError(
            f"In partition {number}, X and {' or '.join(arguments)} differ in length. Take them "
            "from one Dask DataFrame."
        )
    columns = as_columns(frame, place=partition_place(number))
    return Chunk(columns, **given, **dict(zip(arguments, values, strict=True)))


def _compose(outer: Callable[[Any], R], inner: Callable[[Chunk], Any], chunk: Chunk) -> R:
    return outer(inner(chunk))


def _apply(load: Callable[..., Chunk], function: Callable[[Chunk], R], *inputs: Any) -> R:
    return function(load(*inputs))
