"""Per-task statistics: all that a linear solve reads. They merge, and are in raw units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import BATCH_CELLS, Segments, batches
from tandemfit._engine.parallel import parallel_each
from tandemfit._engine.rows import Rows

_LAYER_CELLS = 8 * BATCH_CELLS
"""A task with more numbers than this is summarized in pieces, to bound the memory."""
_WIDE = 80
"""From this many features, BLAS's symmetric product is quicker than its general one."""


@dataclass(frozen=True)
class Statistics:
    """T tasks with d features and q targets.

    A tall task keeps its centred cross-products. A short one, of at most d rows, keeps the rows,
    which are fewer numbers. So the size is of order Σ min(n_t, d) · d.
    """

    count: Floats
    """(T,) rows, counting repeats."""
    weight: Floats
    """(T,) the same, times any internal weights."""
    mean: Floats
    """(T, d + q) weighted means of the features, then the targets; 0 for an empty task."""
    tall: Ints
    """(A,) the tall tasks, ascending."""
    products: Floats
    """(A, d, d + q) centred Xᵀ[X, Y]."""
    squares: Floats
    """(A, q) the diagonal of centred YᵀY."""
    owner: Ints
    """(K,) the task of each kept row."""
    values: Floats
    """(K, d + q) the kept rows."""
    row_weight: Floats
    """(K,)"""

    @classmethod
    def from_moments(
        cls, count: Floats, mean: Floats, products: Floats, squares: Floats
    ) -> "Statistics":
        """Statistics of tasks that are all tall."""
        tall, none = np.arange(len(count)), np.zeros(0, np.intp)
        return cls(count, count, mean, tall, products, squares, none, mean[:0], count[:0])

    @property
    def n_tasks(self) -> int:
        return len(self.count)

    @property
    def n_features(self) -> int:
        return int(self.products.shape[1])

    @property
    def n_targets(self) -> int:
        return int(self.squares.shape[1])

    def __sizeof__(self) -> int:
        """Dask reads this to decide where to merge, and when a worker is full."""
        return sum(a.nbytes for a in vars(self).values() if isinstance(a, np.ndarray))

    def take(self, tasks: Ints) -> "Statistics":
        """The given distinct tasks, renumbered from 0 in that order."""
        number = np.full(self.n_tasks, -1)
        number[tasks] = np.arange(len(tasks))
        return self._renumbered(number, len(tasks))

    def only(self, kept: Bools) -> "Statistics":
        """The same tasks, with those that are not ``kept`` emptied."""
        return self._renumbered(np.where(kept, np.arange(self.n_tasks), -1), self.n_tasks)

    def expand(
        self, tasks: Ints, n_tasks: int, features: Ints | None = None, n_features: int = 0
    ) -> "Statistics":
        """Move task t to ``tasks[t]`` and feature j to ``features[j]``.

        The other tasks are empty, and the other features are 0 on every row seen so far.
        """
        moved = self._renumbered(tasks, n_tasks)
        if features is None:
            return moved
        width = n_features + self.n_targets
        columns = np.concatenate([features, np.arange(n_features, width)])
        mean, values = np.zeros((n_tasks, width)), np.zeros((len(moved.owner), width))
        products = np.zeros((len(moved.tall), n_features, width))
        mean[:, columns], values[:, columns] = moved.mean, moved.values
        products[:, features[:, None], columns] = moved.products
        return replace(moved, mean=mean, values=values, products=products)

    def _renumbered(self, number: Ints, n_tasks: int) -> "Statistics":
        kept = number >= 0
        count, weight = np.zeros((2, n_tasks))
        mean = np.zeros((n_tasks, self.mean.shape[1]))
        for new, old in (count, self.count), (weight, self.weight), (mean, self.mean):
            new[number[kept]] = old[kept]
        tall = np.flatnonzero(kept[self.tall])
        tall = tall[np.argsort(number[self.tall[tall]])]
        slots, rows = _as_slice(tall), _as_slice(np.flatnonzero(kept[self.owner]))
        moments = number[self.tall[slots]], self.products[slots], self.squares[slots]
        short = number[self.owner[rows]], self.values[rows], self.row_weight[rows]
        return Statistics(count, weight, mean, *moments, *short)

    def dense(self) -> "Statistics":
        """The same statistics with every task tall, so ``products`` is (T, d, d + q)."""
        if len(self.tall) == self.n_tasks:
            return self
        return _combine([self], np.arange(self.n_tasks))

    def merged_with(self, others: Sequence["Statistics"]) -> "Statistics":
        """As ``merge``. It is a method so that statistics kept elsewhere can merge there."""
        parts = [self, *others]
        owner = np.concatenate([part.owner for part in parts])
        is_tall = np.bincount(owner, minlength=self.n_tasks) > self.n_features
        for part in parts:
            is_tall[part.tall] = True
        return _combine(parts, np.flatnonzero(is_tall))

    def scatter(self) -> Floats:
        """(T, d + q) each column's weighted sum of squares about its task's mean."""
        result = np.zeros_like(self.mean)
        if len(self.owner):
            centred = self.values - self.mean[self.owner]
            centred *= centred
            result = sum_by(self.owner, centred, self.n_tasks, self.row_weight)
        result[self.tall] = np.hstack([np.diagonal(self.products, 0, 1, 2), self.squares])
        return result


def _as_slice(index: Ints) -> Ints | slice:
    """The same selection, as one that gives a view if the positions are consecutive."""
    consecutive = len(index) and (np.diff(index) == 1).all()
    return slice(index[0], index[-1] + 1) if consecutive else index


def sum_by(codes: Ints, values: Floats, n_groups: int, weight: Floats | None = None) -> Floats:
    """Weighted sums (n_groups, ...) of the rows of ``values`` that share a code."""
    n, shape = len(codes), values.shape[1:]
    weight = np.ones(n) if weight is None else weight
    indicator = scipy.sparse.csc_array((weight, codes, np.arange(n + 1)), shape=(n_groups, n))
    total: Floats = indicator @ values.reshape(n, int(np.prod(shape)))
    return total.reshape(n_groups, *shape)


def summarize(rows: Rows, n_tasks: int, weight: Floats | None = None) -> Statistics:
    """The statistics of ``rows``. ``weight`` (n,) is internal: it leaves the count alone."""
    d = rows.x.shape[1]
    count = np.bincount(rows.task, rows.count, n_tasks).astype(float)
    if rows.count is not None:
        weight = rows.count if weight is None else weight * rows.count
    groups = Segments.of(rows.task, n_tasks)
    is_tall = groups.sizes > d
    tall_groups = replace(groups, sizes=groups.sizes * is_tall)
    layers = tall_groups.layers(max(_LAYER_CELLS // max(d, 1), 4 * d))
    result = merge([_moments(rows.x, rows.y, weight, layer) for layer in layers])
    short_groups = replace(groups, sizes=groups.sizes * ~is_tall)
    return _with_rows(replace(result, count=count), rows, weight, short_groups)


def _moments(x: Floats, y: Floats, weight: Floats | None, groups: Segments) -> Statistics:
    """Tall statistics of every non-empty group."""
    d, q = x.shape[1], y.shape[1]
    tall = np.flatnonzero(groups.sizes)
    total, mean = groups.sizes.astype(float), np.zeros((len(groups.sizes), d + q))
    products, squares = np.empty((len(tall), d, d + q)), np.empty((len(tall), q))

    def fill(slots: Ints) -> None:
        tasks = tall[slots]
        index, real = groups.padded(tasks)
        roots = real if weight is None else np.sqrt(weight[index]) * real
        # Measuring from one of the task's own rows keeps the digits of features far from zero,
        # and makes a constant column exactly zero. The heaviest row cannot lie far out.
        pivot = np.take_along_axis(index, roots.argmax(axis=1)[:, None], axis=1)
        x_pivot, y_pivot = gather(x, pivot), gather(y, pivot)
        # With a column of ones beside the rows, one product gives their sums too.
        table = np.empty((*index.shape, d + q + 1))
        np.subtract(gather(x, index), x_pivot, out=table[..., :d])
        np.subtract(gather(y, index), y_pivot, out=table[..., d:-1])
        table[..., -1] = real
        # Unweighted padding repeats the pivot, and so is zero already.
        if weight is not None:
            table *= roots[..., None]
        block, rest = _feature_products(table, d), np.ascontiguousarray(table[..., d:].mT)
        sums = np.vecdot(rest, rest[:, -1:])
        total[tasks], moment = sums[:, q], np.hstack([block[..., -1], sums[:, :q]])
        offset = moment / sums[:, q:]
        mean[tasks] = np.concatenate([x_pivot, y_pivot], axis=2)[:, 0] + offset
        shift = np.einsum("bi,bj->bij", moment[:, :d], offset)
        products[slots] = np.subtract(block[..., :-1], shift, out=shift)
        squares[slots] = np.vecdot(rest[:, :q], rest[:, :q]) - (moment * offset)[:, d:]

    parallel_each(fill, batches(groups.sizes[tall], d + q))
    moments = Statistics.from_moments(total, mean, products, squares)
    return replace(moments, tall=tall)


def _with_rows(tall: Statistics, rows: Rows, weight: Floats | None, groups: Segments) -> Statistics:
    """Add the groups' rows as they are. The arrays of ``tall`` are filled in, and reused."""
    n, width = int(groups.sizes.sum()), tall.mean.shape[1]
    if not n:
        return tall
    owner, values, row_weight = np.empty(n, np.intp), np.empty((n, width)), np.empty(n)

    def fill(job: tuple[Ints, int]) -> None:
        tasks, start = job
        index, real = groups.padded(tasks)
        own = real.astype(float) if weight is None else weight[index] * real
        table = np.concatenate([gather(rows.x, index), gather(rows.y, index)], axis=2)
        kept = np.flatnonzero(real)
        place = slice(start, start + len(kept))
        owner[place], row_weight[place] = np.repeat(tasks, groups.sizes[tasks]), own.take(kept)
        table.reshape(-1, width).take(kept, axis=0, out=values[place], mode="clip")
        first = table[:, 0].copy()
        table -= first[:, None]
        tall.weight[tasks] = total = own.sum(axis=1)
        tall.mean[tasks] = first + (own[:, None] @ table)[:, 0] / total[:, None]

    jobs = batches(groups.sizes, width)
    starts = accumulate((int(groups.sizes[tasks].sum()) for tasks in jobs), initial=0)
    parallel_each(fill, list(zip(jobs, starts, strict=False)))
    return replace(tall, owner=owner, values=values, row_weight=row_weight)


def _feature_products(table: Floats, d: int) -> Floats:
    """(B, d, m) the first d columns of each table (n, m) times all of them."""
    if d >= _WIDE and 4 * table.shape[2] < 5 * d:
        return (table.mT @ table)[:, :d]
    return table[..., :d].mT @ table


def gather(values: Floats, index: Ints) -> Floats:
    """``values[index]``. ``take`` is quicker, but would first copy a strided array whole."""
    return values.take(index, axis=0) if values.flags.c_contiguous else values[index]


def merge(parts: Sequence[Statistics]) -> Statistics:
    """The statistics of all the parts' rows together. The parts number their tasks alike."""
    return parts[0] if len(parts) == 1 else parts[0].merged_with(parts[1:])


def _combine(parts: Sequence[Statistics], tall: Ints) -> Statistics:
    """Merge, turning the kept rows of the tasks in ``tall`` into cross-products."""
    n_tasks, d, q = parts[0].n_tasks, parts[0].n_features, parts[0].n_targets
    weights = np.stack([part.weight for part in parts], axis=1)
    means = np.stack([part.mean for part in parts], axis=1)
    weight = weights.sum(axis=1)
    anchor = means[np.arange(n_tasks), weights.argmax(axis=1)]
    offset = np.einsum("tp,tpm->tm", weights, means - anchor[:, None])
    mean = anchor + offset / np.where(weight > 0, weight, 1)[:, None]

    is_tall = np.zeros(n_tasks, bool)
    is_tall[tall] = True
    holders = [part for part in parts if len(part.owner)] or parts[:1]
    owner, values, row_weight = (
        np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        for arrays in zip(*((p.owner, p.values, p.row_weight) for p in holders), strict=True)
    )
    groups = Segments.of(owner, n_tasks)
    place = np.full((n_tasks, len(parts)), -1)
    for i, part in enumerate(parts):
        place[part.tall, i] = np.arange(len(part.tall))
    products, squares = np.empty((len(tall), d, d + q)), np.empty((len(tall), q))

    def fill(slots: Ints) -> None:
        # The scatter of a union is its tall pieces' own, plus that of their means and of the kept
        # rows about the common mean.
        tasks = tall[slots]
        index, real = groups.padded(tasks)
        present = place[tasks] >= 0
        table = np.concatenate([means[tasks], gather(values, index)], axis=1)
        table -= mean[tasks, None]
        table *= np.sqrt(np.hstack([weights[tasks] * present, row_weight[index] * real]))[..., None]
        block = _feature_products(table, d)
        own = np.einsum("bnq,bnq->bq", table[..., d:], table[..., d:])
        for i in np.flatnonzero(present.any(axis=0)).tolist():
            here = _as_slice(np.flatnonzero(present[:, i]))
            there = _as_slice(place[tasks[here], i])
            block[here] += parts[i].products[there]
            own[here] += parts[i].squares[there]
        products[slots], squares[slots] = block, own

    parallel_each(fill, batches(groups.sizes[tall] + len(parts) + d, d + q))
    count, stays = np.sum([part.count for part in parts], axis=0), ~is_tall[owner]
    short = owner[stays], values[stays], row_weight[stays]
    return Statistics(count, weight, mean, tall, products, squares, *short)
