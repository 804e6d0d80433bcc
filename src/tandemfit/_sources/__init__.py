"""Rows in memory, in files or on a Dask cluster: each offers map-and-merge over batches."""

from typing import Any

from tandemfit._columns.disguises import report_digits
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._sources.dask.client import is_dask
from tandemfit._sources.dask.partitions import frame_partitions
from tandemfit._sources.memory import MemorySource
from tandemfit._sources.shards import Shards
from tandemfit._sources.source import Chunk, Source
from tandemfit._sources.stream import InFiles, StreamSource

__all__ = ["Source", "open_source"]


def open_source(
    table: Any,
    y: Any,
    sample_weight: Any,
    roles: Roles,
    *,
    n_folds: int,
    seed: int,
    schema: Schema | None = None,
) -> Source:
    """Check and survey training data.

    ``n_folds`` is the number of folds unless ``roles.cv`` says otherwise; 0 asks for none. Given
    a fitted ``schema``, the features stay as they are and the source's schema has the new tasks
    added: ``schema.index_in(source.schema)`` says where the old ones went.
    """
    chunks: Shards[Chunk] | None = None
    if is_dask(table):
        chunks = frame_partitions(table, y, sample_weight)
        source = StreamSource(chunks, roles, n_folds=n_folds, seed=seed, schema=schema)
        if schema is None:
            report_digits(source.schema)
        return source
    if isinstance(table, InFiles):
        if table.fits_in_memory:
            table = table.read()
        else:
            chunks = table.chunks(y, roles)
    if chunks is not None:
        return StreamSource(chunks, roles, n_folds=n_folds, seed=seed, schema=schema)
    return MemorySource(table, y, sample_weight, roles, n_folds=n_folds, seed=seed, schema=schema)
