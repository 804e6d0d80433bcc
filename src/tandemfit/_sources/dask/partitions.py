"""The partitions of a Dask frame, as chunks of rows."""

from functools import partial
from typing import Any

from tandemfit._columns.table import Place, as_columns
from tandemfit._errors import TandemfitError
from tandemfit._sources.dask import client as dask_client
from tandemfit._sources.dask.shards import DaskShards
from tandemfit._sources.source import Chunk


def frame_partitions(frame: Any, y: Any, sample_weight: Any) -> DaskShards[Chunk]:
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
    # As one expression, the columns that are selected reach the reader, and X and y come from one
    # run of any shuffle. Dask's further optimisations would merge partitions and renumber them.
    joined = frame.map_partitions(
        _together, *others.values(), meta=frame._meta, enforce_metadata=False
    ).simplify()
    names = {"y": y} if "y" not in others else {}
    return DaskShards(
        [
            (partial(_load_partition, number, names, list(others)), inputs)
            for number, inputs in enumerate(joined.to_delayed(optimize_graph=False))
        ]
    )


def _together(*parts: Any) -> tuple[Any, ...]:
    return parts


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
    number: int, given: dict[str, Any], arguments: list[str], parts: tuple[Any, ...]
) -> list[Chunk]:
    frame, *values = parts
    if any(len(value) != len(frame) for value in values):
        raise TandemfitError(
            f"In partition {number}, X and {' or '.join(arguments)} differ in length. Take them "
            "from one Dask DataFrame."
        )
    columns = as_columns(frame, place=partition_place(number))
    return [Chunk(columns, **given, **dict(zip(arguments, values, strict=True)))]
