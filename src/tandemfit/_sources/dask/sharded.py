"""Statistics and factors that stay on a cluster's workers, each worker holding some tasks.

The solvers read factors through ``total`` and ``collect``, so running those two on the workers
distributes them all. The client holds a few vectors for each task, and never a task's matrix,
unless something asks for the arrays themselves: then they are fetched, if they fit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter, getitem
from sys import getsizeof
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.passes import join_terms
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics, merge, summarize
from tandemfit._limits import require_memory
from tandemfit._sources.dask import client as dask_client
from tandemfit._sources.dask.shards import DaskShards
from tandemfit._sources.shards import Shards, T

MAX_MERGED_BYTES = 1_000_000_000
"""Larger statistics stay on the workers."""
_SHARD_BYTES = 250_000_000
_SMALL = attrgetter("count", "weight", "mean")


class _Piece(NamedTuple):
    """Statistics of just some tasks, so that a chunk's are no larger than it is."""

    tasks: Ints
    statistics: Statistics


def most_merged_bytes(chunks: Shards[Any]) -> float:
    """The largest statistics of these chunks that should be merged in one place."""
    return np.inf if chunks.local or dask_client.current_client() is None else MAX_MERGED_BYTES


def _fetch(shards: Shards[T], size: Callable[[T], int]) -> list[T]:
    fix = "Predictions and the summary do not need them; or use a machine with more memory."
    require_memory(2 * shards.total(size), "fetching every task's statistics", fix)
    return shards.collect(lambda piece: piece)


class ShardedStatistics(Statistics):
    """Counts, weights and means are here; cross-products and kept rows are on the workers."""

    def __init__(self, shards: Shards[_Piece], n_features: int) -> None:
        count, weight, mean = shards.in_order(lambda p: (p.tasks, *_SMALL(p.statistics)))
        vars(self).update(count=count, weight=weight, mean=mean)
        self.shards, self._n_features = shards, n_features

    @property
    def n_features(self) -> int:
        return self._n_features

    @property
    def n_targets(self) -> int:
        return int(self.mean.shape[1]) - self._n_features

    def scatter(self, first: int = 0) -> Floats:
        return self.shards.in_order(lambda p: (p.tasks, p.statistics.scatter(first)))[0]

    def take(self, tasks: Ints) -> Statistics:
        number = np.full(self.n_tasks, -1)
        number[tasks] = np.arange(len(tasks))

        def keep(piece: _Piece) -> list[_Piece]:
            own = np.flatnonzero(number[piece.tasks] >= 0)
            return [_Piece(number[piece.tasks[own]], piece.statistics.take(own))] * bool(len(own))

        return ShardedStatistics(self.shards.expand(keep), self._n_features)

    def merged_with(self, others: Sequence[Statistics]) -> Statistics:
        parts = [part.shards for part in (self, *others) if isinstance(part, ShardedStatistics)]
        if len(parts) <= len(others):
            return self.fetched.merged_with(others)
        held = zip(*([lists for _, lists in part.items] for part in parts), strict=True)
        merged = [dask_client.call(_merge_alike, *lists) for lists in held]
        return ShardedStatistics(DaskShards.holding(merged), self._n_features)

    @cached_property
    def fetched(self) -> Statistics:
        return _merge_pieces(_fetch(self.shards, lambda p: getsizeof(p.statistics))).statistics

    def only(self, kept: Bools) -> Statistics:
        return self.fetched.only(kept)

    def dense(self) -> Statistics:
        return self.fetched.dense()

    def __getattr__(self, name: str) -> Any:
        if name in Statistics.__dataclass_fields__:
            return getattr(self.fetched, name)
        raise AttributeError(name)

    def __reduce__(self) -> Any:
        return dask_client.holding(self.fetched), ()

    def __repr__(self) -> str:
        return f"ShardedStatistics({self.n_tasks} tasks in {len(self.shards)} shards)"


def _merge_alike(*lists: list[_Piece]) -> list[_Piece]:
    return [
        _Piece(alike[0].tasks, merge([piece.statistics for piece in alike]))
        for alike in zip(*lists, strict=True)
    ]


class ShardedFactors(Factors):
    """Each shard is a ``Factors`` whose blocks number their tasks as the whole does."""

    def __init__(self, shards: Shards[Factors], scaling: Scaling, count: Floats) -> None:
        vars(self).update(scaling=scaling, count=count)
        self.shards = shards

    def total(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.shards.total(lambda factors: factors.total(function, *args, **kwargs))

    def collect(
        self, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[Floats, ...]:
        return self.shards.in_order(
            lambda own: join_terms([(b.tasks, *function(b, *args, **kwargs)) for b in own.blocks])
        )

    def with_blocks(self, function: Callable[[Block], Block]) -> Factors:
        return self

    def sample(self) -> Factors:
        return self

    def reweighted(self, *args: Any, **kwargs: Any) -> Factors:
        shards = self.shards.map(lambda factors: factors.reweighted(*args, **kwargs))
        return ShardedFactors(shards, self.scaling, self.count)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(block for part in _fetch(self.shards, getsizeof) for block in part.blocks)

    def __reduce__(self) -> Any:
        return Factors, (self.blocks, self.scaling, self.count)

    def __repr__(self) -> str:
        return f"ShardedFactors({self.n_tasks} tasks in {len(self.shards)} shards)"


@factorize.register
def _factorize_on_workers(
    statistics: ShardedStatistics, scaling: Scaling, *, to_score: bool = False
) -> Factors:
    def of_piece(piece: _Piece) -> Factors:
        own = factorize(piece.statistics, scaling, to_score=to_score)
        blocks = (replace(block, tasks=piece.tasks[block.tasks]) for block in own.blocks)
        return replace(own, blocks=tuple(blocks))

    return ShardedFactors(statistics.shards.map(of_piece), scaling, statistics.count)


def shard_folds(
    chunks: Shards[T],
    make_rows: Callable[[T], Rows | None],
    n_tasks: int,
    n_features: int,
    n_folds: int,
    size: float,
) -> list[Statistics]:
    """Each fold's statistics, then any other rows', left on the workers: ``size`` bytes in all.

    A chunk's statistics are cut by shard, and each shard's pieces are merged in their own tree.
    """
    assert isinstance(chunks, DaskShards)
    threads = sum(dask_client.current_client().nthreads().values())
    n_shards = max(threads, math.ceil(size / _SHARD_BYTES))
    owners = np.array_split(np.arange(n_tasks), min(n_shards, n_tasks))
    edges = np.array([own[0] for own in owners] + [n_tasks])
    cut = chunks.tasks(lambda loaded: _cut(edges, n_folds, make_rows(*loaded)))
    trees = [
        dask_client.tree([dask_client.call(getitem, of, shard) for of in cut], _merge_pieces)
        for shard in range(len(owners))
    ]
    shards = DaskShards.holding(
        [dask_client.call(partial(_owned, own), t) for own, t in zip(owners, trees, strict=True)]
    )
    cells = [
        ShardedStatistics(shards.map(partial(_cell, fold)), n_features)
        for fold in range(n_folds + 1)
    ]
    return [*cells] if cells[-1].count.any() else [*cells[:-1]]


def _cut(edges: Ints, n_folds: int, rows: Rows | None) -> list[_Piece | None]:
    """For each shard, a piece if it has rows here. Task t of fold f is f · (shard's size) + t."""
    pieces: list[_Piece | None] = [None] * (len(edges) - 1)
    if rows is None:
        return pieces
    by_shard = Segments.of(np.searchsorted(edges, rows.task, side="right") - 1, len(pieces))
    for shard in np.flatnonzero(by_shard.sizes):
        own = rows.take(by_shard.order[by_shard.starts[shard] :][: by_shard.sizes[shard]])
        fold = 0 if own.fold is None else np.where(own.fold < 0, n_folds, own.fold)
        stacked = fold * (edges[shard + 1] - edges[shard]) + own.task - edges[shard]
        tasks, task = np.unique(stacked, return_inverse=True)
        pieces[shard] = _Piece(tasks, summarize(replace(own, task=task), len(tasks)))
    return pieces


def _merge_pieces(pieces: list[_Piece]) -> _Piece:
    tasks = np.unique(np.concatenate([piece.tasks for piece in pieces]))
    parts = [part.expand(np.searchsorted(tasks, own), len(tasks)) for own, part in pieces]
    return _Piece(tasks, merge(parts))


def _owned(owners: Ints, stacked: _Piece) -> list[tuple[Ints, _Piece]]:
    return [(owners, stacked)]


def _cell(fold: int, shard: tuple[Ints, _Piece]) -> _Piece:
    owners, (tasks, statistics) = shard
    own = np.flatnonzero(tasks // len(owners) == fold)
    return _Piece(owners, statistics.take(own).expand(tasks[own] % len(owners), len(owners)))
