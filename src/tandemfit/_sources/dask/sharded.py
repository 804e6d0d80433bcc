"""Statistics and factors that stay on a cluster's workers, each worker holding some tasks.

The solvers read factors through ``total`` and ``collect``, so running those two on the workers
distributes them all. The client holds a few vectors for each task, and never a task's matrix,
unless something asks for the arrays themselves: then they are fetched, if they fit.
"""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter, call, getitem
from sys import getsizeof
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.factors import Block, Factors, factorize
from tandemfit._engine.passes import add_terms
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics, merge, summarize
from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory
from tandemfit._sources.dask import client as dask_client

_INLINE_BYTES = 100_000


@dataclass(frozen=True)
class WorkerShards:
    """A future for each shard. Dask recomputes any that a lost worker held."""

    client: Any
    futures: list[Any]
    owners: Sequence[Ints]
    """Each shard's tasks."""

    def map(self, function: Callable[..., Any], *each: Sequence[Any]) -> "WorkerShards":
        """``function(shard, *values)`` on the workers; ``each`` has a value for every shard."""
        if self.client.status != "running":
            raise TandemfitError(
                "This model's statistics were on a Dask cluster that is now closed. It can still "
                "predict; for anything else, save it while the cluster is up and load the file."
            )
        jobs = list(zip(self.futures, *each, strict=True))
        # A large function is sent once, as a task; for a small one that would double the latency.
        if len(pickle.dumps(function)) > _INLINE_BYTES:
            shared = dask_client.share(self.client, function)
            function, jobs = call, [(shared, *job) for job in jobs]
        futures = [dask_client.submit(self.client, function, *job) for job in jobs]
        return replace(self, futures=futures)

    def gather(self, function: Callable[[Any], Any]) -> list[Any]:
        with dask_client.naming_lost_workers():
            return list(self.client.gather(self.map(function).futures))

    def by_task(self, function: Callable[[Any], Sequence[Floats]]) -> tuple[Floats, ...]:
        """Join arrays (B, ...) that follow each shard's ``owners`` into arrays (T, ...)."""
        order = np.argsort(np.concatenate(self.owners))
        return tuple(
            np.concatenate(terms)[order] for terms in zip(*self.gather(function), strict=True)
        )

    def fetch(self) -> list[Any]:
        fix = "Predictions and the summary do not need them; or use a machine with more memory."
        require_memory(2 * sum(self.gather(getsizeof)), "fetching every task's statistics", fix)
        return list(self.client.gather(self.futures))


class ShardedStatistics(Statistics):
    """Counts, weights and means are here; cross-products and kept rows are on the workers."""

    def __init__(self, shards: WorkerShards, n_features: int) -> None:
        count, weight, mean = shards.by_task(attrgetter("count", "weight", "mean"))
        vars(self).update(count=count, weight=weight, mean=mean)
        self.shards, self._n_features = shards, n_features

    @property
    def n_features(self) -> int:
        return self._n_features

    @property
    def n_targets(self) -> int:
        return int(self.mean.shape[1]) - self._n_features

    def scatter(self) -> Floats:
        return self.shards.by_task(_scatter)[0]

    def take(self, tasks: Ints) -> Statistics:
        number = np.full(self.n_tasks, -1)
        number[tasks] = np.arange(len(tasks))
        owners = [number[own] for own in self.shards.owners]
        kept = [np.flatnonzero(own >= 0) for own in owners]
        futures = self.shards.map(Statistics.take, kept).futures
        used = [shard for shard, local in enumerate(kept) if len(local)]
        futures, owners = [futures[s] for s in used], [owners[s][kept[s]] for s in used]
        return ShardedStatistics(
            WorkerShards(self.shards.client, futures, owners), self._n_features
        )

    def merged_with(self, others: Sequence[Statistics]) -> Statistics:
        futures = [other.shards.futures for other in others if isinstance(other, ShardedStatistics)]
        if len(futures) < len(others):
            return self.fetched.merged_with(others)
        return ShardedStatistics(self.shards.map(_merge, *futures), self._n_features)

    @cached_property
    def fetched(self) -> Statistics:
        parts = zip(self.shards.fetch(), self.shards.owners, strict=True)
        return _merge_pieces([_Piece(own, part) for part, own in parts]).statistics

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
        return f"ShardedStatistics({self.n_tasks} tasks in {len(self.shards.futures)} shards)"


def _scatter(statistics: Statistics) -> tuple[Floats]:
    return (statistics.scatter(),)


def _merge(*parts: Statistics) -> Statistics:
    return merge(parts)


class ShardedFactors(Factors):
    """Each shard is a ``Factors`` whose blocks number their tasks as the whole does."""

    def __init__(self, shards: WorkerShards, scaling: Scaling, count: Floats) -> None:
        vars(self).update(scaling=scaling, count=count)
        self.shards = shards

    def total(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return add_terms(self.shards.gather(partial(_total, function, args, kwargs)))

    def collect(
        self, function: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> tuple[Floats, ...]:
        tasks, *terms = _joined(self.shards.gather(partial(_collect, function, args, kwargs)))
        order = np.argsort(tasks)
        return tuple(term[order] for term in terms)

    def reweighted(self, *args: Any, **kwargs: Any) -> Factors:
        shards = self.shards.map(partial(_reweighted, args, kwargs))
        return ShardedFactors(shards, self.scaling, self.count)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        return tuple(block for part in self.shards.fetch() for block in part.blocks)

    def __reduce__(self) -> Any:
        return Factors, (self.blocks, self.scaling, self.count)

    def __repr__(self) -> str:
        return f"ShardedFactors({self.n_tasks} tasks in {len(self.shards.futures)} shards)"


@factorize.register
def _factorize_on_workers(statistics: ShardedStatistics, scaling: Scaling) -> Factors:
    shards = statistics.shards.map(partial(_factorize, scaling), statistics.shards.owners)
    return ShardedFactors(shards, scaling, statistics.count)


def _factorize(scaling: Scaling, statistics: Statistics, tasks: Ints) -> Factors:
    own = factorize(statistics, scaling)
    return replace(own, blocks=tuple(replace(b, tasks=tasks[b.tasks]) for b in own.blocks))


def _total(function: Callable[..., Any], args: Any, kwargs: Any, factors: Factors) -> Any:
    return factors.total(function, *args, **kwargs)


def _collect(function: Callable[..., Any], args: Any, kwargs: Any, factors: Factors) -> Any:
    return _joined([(b.tasks, *function(b, *args, **kwargs)) for b in factors.blocks])


def _joined(parts: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    return tuple(np.concatenate(terms) for terms in zip(*parts, strict=True))


def _reweighted(args: Any, kwargs: Any, factors: Factors) -> Factors:
    return factors.reweighted(*args, **kwargs)


class _Piece(NamedTuple):
    """Statistics of just the tasks that have rows, so that a chunk's are no larger than it is."""

    tasks: Ints
    statistics: Statistics


def shard_folds(
    map_rows: Callable[[Callable[[Rows | None], Any]], list[Any]],
    n_tasks: int,
    n_features: int,
    n_folds: int,
    n_shards: int,
) -> list[Statistics]:
    """Each fold's statistics, then any other rows', left on the workers.

    ``map_rows`` gives a delayed result for each chunk. A chunk's statistics are cut by shard, and
    each shard's pieces are merged in a tree of their own.
    """
    client = dask_client.current_client()
    owners = np.array_split(np.arange(n_tasks), min(n_shards, n_tasks))
    edges = np.array([own[0] for own in owners] + [n_tasks])
    cut = map_rows(partial(_cut, edges, n_folds))
    trees = [
        dask_client.tree(
            [dask_client.call(getitem, pieces, shard) for pieces in cut], _merge_present
        )
        for shard in range(len(owners))
    ]
    shards = WorkerShards(client, client.compute(trees), owners)
    cells = [
        ShardedStatistics(
            shards.map(partial(_cell, fold), [len(own) for own in owners]), n_features
        )
        for fold in range(n_folds + 1)
    ]
    return [*cells] if cells[-1].count.any() else [*cells[:-1]]


def _cut(edges: Ints, n_folds: int, rows: Rows | None) -> list[list[_Piece]]:
    """For each shard, a piece if it has rows here. Task t of fold f is f · (shard's size) + t."""
    pieces: list[list[_Piece]] = [[] for _ in edges[1:]]
    if rows is None:
        return pieces
    by_shard = Segments.of(np.searchsorted(edges, rows.task, side="right") - 1, len(pieces))
    for shard in np.flatnonzero(by_shard.sizes):
        own = rows.take(by_shard.order[by_shard.starts[shard] :][: by_shard.sizes[shard]])
        fold = 0 if own.fold is None else np.where(own.fold < 0, n_folds, own.fold)
        stacked = fold * (edges[shard + 1] - edges[shard]) + own.task - edges[shard]
        tasks, task = np.unique(stacked, return_inverse=True)
        pieces[shard].append(_Piece(tasks, summarize(replace(own, task=task), len(tasks))))
    return pieces


def _merge_present(parts: list[list[_Piece]]) -> list[_Piece]:
    pieces = [piece for part in parts for piece in part]
    return [_merge_pieces(pieces)] if len(pieces) > 1 else pieces


def _merge_pieces(pieces: list[_Piece]) -> _Piece:
    tasks = np.unique(np.concatenate([piece.tasks for piece in pieces]))
    parts = [part.expand(np.searchsorted(tasks, own), len(tasks)) for own, part in pieces]
    return _Piece(tasks, merge(parts))


def _cell(fold: int, merged: list[_Piece], size: int) -> Statistics:
    ((tasks, statistics),) = merged
    own = np.flatnonzero(tasks // size == fold)
    return statistics.take(own).expand(tasks[own] % size, size)
