"""A table in files, which estimators take in the place of X. A large one is never held whole."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from tandemfit._columns.roles import Roles, column_keys
from tandemfit._columns.table import Columns, Place, as_columns
from tandemfit._io.tables.casting import narrow
from tandemfit._io.tables.parquet import ParquetChunk
from tandemfit._io.tables.parts import TablePart
from tandemfit._io.tables.reading import Scan
from tandemfit._progress import Advance, progress
from tandemfit._sources.dask import client as dask_client
from tandemfit._sources.dask.shards import DaskShards
from tandemfit._sources.shards import Merge, R, Shards, merge_in_turn
from tandemfit._sources.source import Chunk
from tandemfit._sources.stream import InFiles
from tandemfit._text import match_name

WHOLE_BYTES = 200_000_000
"""Files of about this many bytes of values are read whole."""
CHUNK_BYTES = 270_000_000
"""Merging statistics costs as much as summarizing d rows of every task, so chunks are large."""


_LABELS = ("task", "share_within", "categorical", "random_intercepts")


@dataclass(frozen=True)
class Files(InFiles):
    """Scanned files, and the Dask client that reads them, if there is one."""

    scan: Scan
    client: Any = None
    weights: str | None = None
    """The column that holds the rows' weights."""

    @property
    def _place(self) -> Place:
        return Place(self.scan.name, judged=True, habits=self.scan.habits, weights=self.weights)

    @property
    def fits_in_memory(self) -> bool:
        small = (
            len(self.scan.parts) == 1 or sum(part.size for part in self.scan.parts) <= WHOLE_BYTES
        )
        return small and self.client is None

    @property
    def whole_place(self) -> Place:
        return replace(self._place, row=partial(_where, self.scan.parts, ()))

    def read(self) -> Columns:
        return as_columns(self.scan.read(), place=self.whole_place)

    def chunks(self, y: Any, roles: Roles) -> Shards[Chunk]:
        # Labels that are all whole numbers are read as such, as they are from a small file.
        keys = [key for role in _LABELS for key in column_keys(getattr(roles, role), role)]
        labels = {match_name(key, self.scan.columns) for key in keys if isinstance(key, str)}
        load = partial(_load, self._place, y, [name for name in labels if name])
        if self.client is None:
            return FileShards(self.scan.parts, load)
        return RemoteFiles(self.scan.parts, self.client, load=load)

    def delayed(self) -> list[Any]:
        """A delayed polars frame for each part."""
        return [dask_client.call(part.read) for part in self.scan.parts]

    def map(self, function: Callable[[pl.DataFrame, Columns], R]) -> Iterator[R]:
        """Yield ``function(frame, columns)`` for each part, in order. Only a few are held at once.

        ``columns`` is the frame again, in a form whose errors name the file and the row.
        """
        on_part = partial(_on_part, function, self._place)
        parts, client = self.scan.parts, self.client
        with progress(f"Reading {self.scan.name}", len(parts)) as advance:
            if client is not None:
                shared = dask_client.share(client, on_part)
                futures = (dask_client.submit(client, partial(_call_on, p), shared) for p in parts)
                yield from _in_order(futures, 2 * sum(client.nthreads().values()), advance)
                return
            for part in parts:
                yield on_part(part)
                advance()


@dataclass(frozen=True)
class FileShards(Shards[Chunk]):
    """The parts of files, read in this process on every pass."""

    load: Callable[[Sequence[TablePart]], Chunk]

    def collect(self, function: Callable[[Chunk], R]) -> list[R]:
        return [function(self.load([part])) for part in self.items]

    def reduce(
        self, function: Callable[[Chunk], R | None], merge: Merge[R], doing: str = "Reading"
    ) -> R:
        runs = _runs(self.items, CHUNK_BYTES)
        if len(runs) == 1:
            return merge_in_turn([function(self.load(runs[0]))], merge)
        # Reading the next chunk fills the gaps in the work on this one; more would cost memory.
        with ThreadPoolExecutor(1) as pool, progress(doing, len(runs)) as advance:
            chunks = _in_order((pool.submit(self.load, run) for run in runs), 1, advance)
            return merge_in_turn(map(function, chunks), merge)


@dataclass(frozen=True, kw_only=True)
class RemoteFiles(DaskShards[Chunk]):
    """The parts of files, read by a cluster's workers in runs that keep all their threads busy."""

    load: Callable[[Sequence[TablePart]], Chunk]

    def loaders(self) -> list[Any]:
        threads, load = max(sum(self.client.nthreads().values()), 1), self.load
        size = min(CHUNK_BYTES, sum(part.size for part in self.items) / threads)
        return [(lambda run=run: [load(run)],) for run in _runs(self.items, size)]


def _in_order(futures: Iterator[Any], ahead: int, advance: Advance) -> Iterator[Any]:
    """The results of futures that start as they are drawn, with ``ahead`` running at a time."""
    running = deque(islice(futures, max(ahead, 1)))
    while running:
        # Held in a list and popped, so that the caller's reference is the only one.
        done = [running.popleft().result()]
        running.extend(islice(futures, 1))
        advance()
        yield done.pop()


def _runs(parts: Sequence[TablePart], size: float) -> list[list[TablePart]]:
    runs: list[list[TablePart]] = []
    held = np.inf
    for part in parts:
        if held + part.size > size:
            runs.append([])
            held = 0
        runs[-1].append(part)
        held += part.size
    return runs


def _load(place: Place, y: Any, labels: Sequence[str], parts: Sequence[TablePart]) -> Chunk:
    parts = _joined(parts)
    frames = [part.read() for part in parts]
    frame = pl.concat(frames, rechunk=False)
    if not isinstance(parts[0].chunk, ParquetChunk):
        frame = frame.with_columns(narrow(frame[label]) for label in labels)
    place = replace(place, row=partial(_where, parts, [len(frame) for frame in frames]))
    return Chunk(as_columns(frame, place=place), y)


def _joined(parts: Sequence[TablePart]) -> list[TablePart]:
    """Read neighbours in a Parquet file as one, or a row group between them is decoded twice."""
    joined = [parts[0]]
    for part in parts[1:]:
        last, chunk = joined[-1].chunk, part.chunk
        if isinstance(last, ParquetChunk) and (last.file, last.stop) == (chunk.file, chunk.start):
            joined[-1] = replace(part, chunk=replace(last, stop=chunk.stop))
        else:
            joined.append(part)
    return joined


def _where(parts: Sequence[TablePart], lengths: Sequence[int], row: int) -> str:
    for position, part in enumerate(parts[:-1]):
        length = lengths[position] if lengths else len(part.read())
        if row < length:
            return part.where(row)
        row -= length
    return parts[-1].where(row)


def _on_part(function: Callable[[pl.DataFrame, Columns], R], place: Place, part: TablePart) -> R:
    frame = part.read()
    return function(frame, as_columns(frame, place=replace(place, row=part.where)))


def _call_on(part: TablePart, function: Callable[[TablePart], R]) -> R:
    return function(part)
