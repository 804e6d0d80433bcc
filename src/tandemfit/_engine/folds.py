"""Folds that depend on the rows' values, and not on their order, their units or tasks' names."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.rows import Rows

_SAMPLE_SIZE = 4096
_TIED = 0.01
"""Fewer chance ties a row than this do no harm by sharing a fold."""

Hashes = NDArray[np.uint64]


def ties_are_by_chance(x: Floats, y: Floats, count: Floats | None) -> bool:
    """Whether equal rows are separate observations, as equal ratings are, and not copies.

    ``x`` and ``y`` (n,) are equal where the rows' features and targets are. Pairs with equal
    features and different targets show that features recur; the pairs with different features
    give the odds that targets agree anyway. Their product is the ties to expect by chance.
    """

    def pairs(codes: Ints) -> float:
        return float(np.square(np.bincount(codes, count).astype(float)).sum())

    (_, by_x), (targets, by_y) = (np.unique(key, return_inverse=True) for key in (x, y))
    both = pairs(np.unique(by_x * len(targets) + by_y, return_inverse=True)[1])
    n, same_x = len(x) if count is None else float(count.sum()), pairs(by_x)
    agree = (pairs(by_y) - both) / (n**2 - same_x) if by_x.any() else float(both > n)
    return (same_x - both) * agree > _TIED * n * (1 - agree)


def merge_copies(rows: Rows) -> Rows | None:
    """The copies of a row within a fold as one, with all their weight; ``None`` if equal rows are
    separate observations."""
    n, labels = len(rows), [rows.task, *(() if rows.level is None else rows.level.T)]
    labels += [] if rows.offset is None else [*rows.offset.reshape(n, -1).T]
    x, y = (project(key, n, 0) for key in ([*rows.x.T, *labels], rows.y.T))
    if ties_are_by_chance(x, y, rows.count):
        return None
    folds = [] if rows.fold is None else [rows.fold]
    order = np.lexsort([*folds, y, x])
    pairs = np.flatnonzero((np.diff(x[order]) == 0) & (np.diff(y[order]) == 0))
    # A projection may lose the digits of its smaller terms, so the values decide.
    is_first = np.ones(n, bool)
    before, after = (
        np.column_stack([own[order[at]] for own in (rows.x, rows.y, *labels, *folds)])
        for at in (pairs, pairs + 1)
    )
    is_first[pairs + 1] = (before != after).any(axis=1)
    if is_first.all():
        return rows
    starts = np.flatnonzero(is_first)
    return replace(rows.take(order[starts]), count=np.add.reduceat(rows.repeats[order], starts))


def deal_folds(
    fingerprint: Floats, task: Ints, n_folds: int, seed: int, *, copies: bool = True
) -> Ints:
    """(n,) folds: each task's rows are shuffled and dealt in turn, like cards.

    If equal rows are ``copies``, they go together as one card. Within a task the folds' numbers of
    cards differ by at most one.
    """
    n = len(task)
    if n == 0:
        return np.empty(0, dtype=np.intp)
    order = _sort_within(task, fingerprint)
    task, value = task[order], fingerprint[order]
    distinct = np.r_[True, (task[1:] != task[:-1]) | (value[1:] != value[:-1])] | (not copies)
    task, value = task[distinct], value[distinct]
    starts = np.flatnonzero(np.r_[True, task[1:] != task[:-1]])
    sizes = np.diff(starts, append=len(task))
    rank = np.arange(len(task)) - np.repeat(starts, sizes)

    # Each task has its own shuffle and first fold. They are keyed by its size and its extreme
    # rows, since its code changes with its name; the coarse grid absorbs rounding.
    key = _mix(sizes.astype(np.uint64) + np.uint64(seed))
    for extreme in (value[starts], value[starts + sizes - 1]):
        key = _mix(key + np.floor(128 * extreme + 0.37).astype(np.int64).view(np.uint64))
    if not copies:
        # Tasks of a few distinct rows have equal keys, and would all be dealt alike.
        key = _mix(key + np.add.reduceat(value, starts).argsort().argsort().astype(np.uint64))
    first = (key % np.uint64(n_folds)).astype(np.intp)
    shuffle = _sort_within(task, _mix(np.repeat(key, sizes) + rank.astype(np.uint64)))
    dealt = np.empty(len(task), dtype=np.intp)
    dealt[shuffle] = (rank + np.repeat(first, sizes)) % n_folds
    fold = np.empty(n, dtype=np.intp)
    fold[order] = dealt[np.cumsum(distinct) - 1]
    return fold


def project(columns: Iterable[NDArray[Any]], n_rows: int, seed: int) -> Floats:
    """(n,) a number that is equal for equal rows. A missing value counts as zero."""
    generator = np.random.default_rng(seed)
    projection: Floats = np.zeros(n_rows)
    term = np.empty(n_rows)
    for column in columns:
        np.multiply(column, generator.standard_normal(), out=term, dtype=np.float64)
        projection += np.nan_to_num(term) if np.isnan(term.sum()) else term
    return projection


def hash_folds(columns: Iterable[NDArray[Any]], n_rows: int, n_folds: int, seed: int) -> Ints:
    """(n,) folds from each row's own values, for rows that are never all in one place.

    They are balanced only on average.
    """
    high_bits = _hash(project(columns, n_rows, seed)) >> np.uint64(32)
    return ((high_bits * np.uint64(n_folds)) >> np.uint64(32)).astype(np.intp)


def time_edges(times: Floats, n_folds: int) -> Floats:
    """The first time of each later block, for blocks with equally many distinct times."""
    n_folds = min(n_folds, len(times))
    return np.sort(times)[np.arange(1, n_folds) * len(times) // n_folds]


def sample_distinct(values: Floats) -> Floats:
    """The distinct values with the smallest hashes: all of them, if they are few.

    This is a uniform sample, and the sample of joined samples is the sample of the whole.
    """
    values = np.unique(values)
    if len(values) <= _SAMPLE_SIZE:
        return values
    return values[np.argpartition(_hash(values), _SAMPLE_SIZE)[:_SAMPLE_SIZE]]


def count_distinct(sample: Floats) -> float:
    """How many distinct values a sample was drawn from; within about 2% when it is full.

    The k-th smallest of m uniform hashes lies near k / m of their range.
    """
    if len(sample) < _SAMPLE_SIZE:
        return len(sample)
    return (_SAMPLE_SIZE - 1) * 2.0**64 / float(_hash(sample).max())


def _sort_within(task: Ints, values: NDArray[Any]) -> Ints:
    """The order by task, then by value: several times faster than ``lexsort``."""
    order = np.argsort(values)
    shift = len(task).bit_length()
    keys = (task[order].astype(np.int64) << shift) | np.arange(len(task))
    keys.sort()
    keys &= (1 << shift) - 1
    return order.take(keys)


def _hash(values: Floats) -> Hashes:
    return _mix((values + 0.0).view(np.uint64))  # adding zero makes -0.0 and 0.0 one value


def _mix(state: Hashes) -> Hashes:
    """SplitMix64's output function: a bijection in which every bit affects every other."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
