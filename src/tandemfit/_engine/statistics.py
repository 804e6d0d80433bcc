"""Per-task statistics: all that a linear solve reads. They merge, and are in raw units."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise, starmap
from math import prod

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import BATCH_CELLS, Segments, stable_order
from tandemfit._engine.kernels.lines import add_rows, add_squared_gaps
from tandemfit._engine.kernels.moments import summarize_tasks
from tandemfit._engine.parallel import parallel_each
from tandemfit._engine.rows import Rows

_JOB_CELLS = 4 * BATCH_CELLS
"""The numbers that a thread reads in one job: enough to outweigh handing it over."""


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
        own = _as_slice(tasks)
        return Statistics(self.count[own], self.weight[own], self.mean[own], *self._moved(number))

    def split(self, members: Sequence[slice]) -> list["Statistics"]:
        """``take`` for each of many consecutive runs of tasks, at the cost of one."""
        order, edges = stable_order(self.owner), [*(own.start for own in members), self.n_tasks]
        owner, values, weight = self.owner[order], self.values[order], self.row_weight[order]
        slots, rows = (
            starmap(slice, pairwise(own.searchsorted(edges).tolist())) for own in (self.tall, owner)
        )
        return [
            Statistics(
                *(self.count[t], self.weight[t], self.mean[t]),
                *(self.tall[a] - t.start, self.products[a], self.squares[a]),
                *(owner[k] - t.start, values[k], weight[k]),
            )
            for t, a, k in zip(members, slots, rows, strict=True)
        ]

    def rescaled(self, centre: Floats, gain: Floats) -> "Statistics":
        """Of (values − ``centre``) · ``gain``, where both are each task's own: (T, d + q)."""
        d, own = self.n_features, gain[self.tall]
        return replace(
            self,
            mean=(self.mean - centre) * gain * (self.weight[:, None] > 0),
            products=self.products * own[:, :d, None] * own[:, None],
            squares=self.squares * np.square(own[:, d:]),
            values=(self.values - centre[self.owner]) * gain[self.owner],
        )

    def reweighted(self, factor: float) -> "Statistics":
        """Of the same rows, each with its weight multiplied."""
        sums = "count", "weight", "products", "squares", "row_weight"
        return replace(self, **{name: getattr(self, name) * factor for name in sums})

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
        return Statistics(count, weight, mean, *self._moved(number))

    def _moved(self, number: Ints) -> tuple[Ints, Floats, Floats, Ints, Floats, Floats]:
        kept = number >= 0
        tall = np.flatnonzero(kept[self.tall])
        tall = tall[np.argsort(number[self.tall[tall]])]
        slots, rows = _as_slice(tall), _as_slice(np.flatnonzero(kept[self.owner]))
        moments = number[self.tall[slots]], self.products[slots], self.squares[slots]
        short = number[self.owner[rows]], self.values[rows], self.row_weight[rows]
        return *moments, *short

    def dense(self) -> "Statistics":
        """The same statistics with every task tall, so ``products`` is (T, d, d + q)."""
        if len(self.tall) == self.n_tasks:
            return self
        return _combine([self], np.ones(self.n_tasks, bool))

    def merged_with(self, others: Sequence["Statistics"]) -> "Statistics":
        """As ``merge``. It is a method so that statistics kept elsewhere can merge there."""
        parts = [self, *others]
        owner = np.concatenate([part.owner for part in parts])
        is_tall = np.bincount(owner, minlength=self.n_tasks) > self.n_features
        for part in parts:
            is_tall[part.tall] = True
        return _combine(parts, is_tall)

    def scatter(self, first: int = 0) -> Floats:
        """Each column's weighted sum of squares about its task's mean: (T, d + q − first)."""
        mean, d = self.mean[:, first:], self.n_features
        result = np.zeros(mean.shape)
        if len(self.owner):
            add_squared_gaps(self.owner, self.values[:, first:], self.row_weight, mean, result)
        own = np.diagonal(self.products, 0, 1, 2)[:, first:], self.squares[:, max(first - d, 0) :]
        result[self.tall] = np.hstack(own)
        return result


def _as_slice(index: Ints) -> Ints | slice:
    """The same selection, as one that gives a view if the positions are consecutive."""
    consecutive = len(index) and (np.diff(index) == 1).all()
    return slice(index[0], index[-1] + 1) if consecutive else index


def sum_by(codes: Ints, values: Floats, n_groups: int, weight: Floats | None = None) -> Floats:
    """Weighted sums (n_groups, ...) of the rows of ``values`` that share a code."""
    n, shape = len(codes), values.shape[1:]
    total, weight = np.zeros((n_groups, prod(shape))), np.zeros(0) if weight is None else weight
    if len(weight) not in (0, n) or not add_rows(
        codes, values.reshape(n, prod(shape)), weight, total
    ):
        raise ValueError("Each row needs a weight, and a code below the number of groups.")
    return total.reshape(n_groups, *shape)


def summarize(rows: Rows, n_tasks: int, weight: Floats | None = None) -> Statistics:
    """The statistics of ``rows``. ``weight`` (n,) is internal: it leaves the count alone."""
    d = rows.x.shape[1]
    count = np.bincount(rows.task, rows.count, n_tasks).astype(float)
    if rows.count is not None:
        weight = rows.count if weight is None else weight * rows.count
    groups = Segments.of(rows.task, n_tasks)
    return _summarize(rows.x, rows.y, weight, groups, groups.sizes > d, count)


def _summarize(
    x: Floats,
    y: Floats,
    weight: Floats | None,
    groups: Segments,
    is_tall: Bools,
    count: Floats,
    added: Sequence[Statistics] = (),
    keep_rows: bool = True,
) -> Statistics:
    """Cross-products for the groups that are tall, plus those in ``added``; else the rows."""
    d, q, n_tasks = x.shape[1], y.shape[1], len(count)
    tall, kept = np.flatnonzero(is_tall), groups.sizes * (~is_tall & keep_rows)
    owner = np.repeat(np.arange(n_tasks), kept)
    total, mean = np.empty(n_tasks), np.empty((n_tasks, d + q))
    products, squares = np.empty((len(tall), d, d + q)), np.empty((len(tall), q))
    values, weights = np.empty((len(owner), d + q)), np.zeros(0) if weight is None else weight

    def fill(ends: tuple[int, int]) -> None:
        tasks = slice(*ends)
        slots, rows = slice(*tall.searchsorted(ends)), slice(*owner.searchsorted(ends))
        own = groups.order[groups.starts[ends[0]] :], groups.sizes[tasks], is_tall[tasks]
        results = total[tasks], mean[tasks], products[slots], squares[slots], values[rows]
        summarize_tasks(x, y, weights, *own, *results)
        for part in added:
            there = slice(*part.tall.searchsorted(ends))
            same = there.stop - there.start == slots.stop - slots.start
            here = slots if same else tall.searchsorted(part.tall[there])
            products[here] += part.products[there]
            squares[here] += part.squares[there]

    job = np.cumsum((groups.sizes + d * is_tall * (1 + len(added))) * (d + q)) // _JOB_CELLS
    edges = [0, *(np.flatnonzero(job[1:] != job[:-1]) + 1).tolist(), n_tasks]
    parallel_each(fill, list(pairwise(edges)) if n_tasks else [])
    row_weight: Floats = np.ones(len(owner))
    if weight is not None and len(owner):
        row_weight = weight[groups.order[np.repeat(~is_tall, groups.sizes)]]
    return Statistics(count, total, mean, tall, products, squares, owner, values, row_weight)


def gather(values: Floats, index: Ints) -> Floats:
    """``values[index]``. ``take`` is quicker, but would first copy a strided array whole."""
    return values.take(index, axis=0) if values.flags.c_contiguous else values[index]


def merge(parts: Sequence[Statistics]) -> Statistics:
    """The statistics of all the parts' rows together. The parts number their tasks alike."""
    return parts[0] if len(parts) == 1 else parts[0].merged_with(parts[1:])


def side_by_side(parts: Sequence[Statistics]) -> Statistics:
    """The tasks of all parts, numbered on from one part to the next."""
    if len(parts) == 1:
        return parts[0]
    columns = {field.name: [getattr(p, field.name) for p in parts] for field in fields(Statistics)}
    joined = {name: np.concatenate(arrays) for name, arrays in columns.items()}
    starts = np.cumsum([0, *map(len, columns["count"][:-1])])
    for name in "tall", "owner":
        joined[name] += np.repeat(starts, [*map(len, columns[name])])
    return Statistics(**joined)


def _combine(parts: Sequence[Statistics], is_tall: Bools) -> Statistics:
    """Merge, turning the kept rows of the tasks that are to be tall into cross-products."""
    # The scatter of a union is its tall pieces' own, plus that of their means and of the kept rows.
    added = [part for part in parts if len(part.tall)]
    pieces = [(part.owner, part.values, part.row_weight) for part in parts]
    pieces += [(part.tall, part.mean[part.tall], part.weight[part.tall]) for part in added]
    owners, arrays, weights = zip(*pieces, strict=True)
    owner, weight = np.concatenate(owners), np.concatenate(weights)
    d, count = parts[0].n_features, sum((part.count for part in parts[1:]), parts[0].count)
    stays = ~is_tall[owner]
    if 2 * (n := int(np.count_nonzero(stays))) <= len(owner):
        values, groups = np.concatenate(arrays), Segments.of(owner, len(count))
        return _summarize(values[:, :d], values[:, d:], weight, groups, is_tall, count, added)
    # Most rows stay rows. They are copied once, to the front, and kept there.
    order, values = stable_order(~stays), np.empty((len(owner), arrays[0].shape[1]))
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    for array, own in zip(arrays, np.split(places, np.cumsum([*map(len, arrays)])), strict=False):
        values[own] = array
    owner, weight = owner[order], weight[order]
    groups = Segments.of(owner, len(count))
    tall = _summarize(values[:, :d], values[:, d:], weight, groups, is_tall, count, added, False)
    return replace(tall, owner=owner[:n], values=values[:n], row_weight=weight[:n])
