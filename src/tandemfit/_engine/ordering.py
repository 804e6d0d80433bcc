"""Orders of features, rows, tasks and levels that follow from their values alone.

Folds, probes and trees each deal something at random. Dealt in these orders, the result does not
depend on where a column or a row stands, on the names of labels, or on units.
"""

from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.rows import Rows

_CACHED_VALUES = 2**16
_CHUNKS_A_JOB = 32


def _jobs(n_rows: int, width: int) -> list[list[slice]]:
    step = max(_CACHED_VALUES // max(width, 1), 1)
    chunks = [slice(start, start + step) for start in range(0, n_rows, step)]
    return [chunks[i : i + _CHUNKS_A_JOB] for i in range(0, len(chunks), _CHUNKS_A_JOB)]


def _gain(bounds: Floats) -> Floats:
    return 1 / np.where(bounds[1] > bounds[0], bounds[1] - bounds[0], np.inf)


def by_frequency(y: Floats, count: Floats | None) -> Floats:
    """(n, 1) codes of labels, numbered anew from the rarest."""
    code = y[:, 0].astype(np.intp)
    return np.argsort(np.argsort(np.bincount(code, count), kind="stable"))[code, None] * 1.0


def feature_keys(x: Floats, y: Floats, count: Floats, bounds: Floats) -> Floats:
    """(d,) sums over the rows that differ between features, unless nothing tells those apart.

    ``bounds`` (2, d + q) are the smallest and largest values.
    """
    d, low, gain = x.shape[1], bounds[0], _gain(bounds)

    def part(chunks: list[slice]) -> Floats:
        total = np.zeros(d)
        for rows in chunks:
            place = (x[rows] @ gain[:d] - low[:d] @ gain[:d]) + 2 * ((y[rows] - low[d:]) @ gain[d:])
            weight = count[rows] * (2 + np.sin(place))
            total += weight @ x[rows] - weight.sum() * low[:d]
        return total

    return sum(parallel_map(part, _jobs(len(x), d)), np.zeros(d)) * gain[:d]


def fingerprints(x: Floats, y: Floats, bounds: Floats, features: Ints, seed: int) -> Floats:
    """(n,) a random projection of the rows [x, y], each column scaled to its (2, d + q) bounds.

    Equal rows get equal values, and different rows almost surely do not. Sorting by it stands in
    for a lexicographic sort at the cost of one pass, and new units change it only by rounding.
    The direction is dealt to the ``features`` (d,) in their order.
    """
    d, low, result = x.shape[1], bounds[0], np.empty(len(x))
    direction = np.random.default_rng(seed).standard_normal(len(low))
    direction[features] = direction[:d].copy()
    direction *= _gain(bounds)

    def fill(chunks: list[slice]) -> None:
        # Not BLAS, whose rounding depends on where a row stands in the block.
        for rows in chunks:
            pieces = (x[rows], slice(d)), (y[rows], slice(d, None))
            result[rows] = sum(
                np.einsum("ij,j->i", np.subtract(values, low[own], order="C"), direction[own])
                for values, own in pieces
            )

    list(parallel_map(fill, _jobs(len(x), len(low))))
    return result


class Order(NamedTuple):
    features: Ints
    rows: Ints
    tasks: Ints
    levels: tuple[Ints, ...]
    """For each grouping. Levels that lie within one task are neighbours."""

    @classmethod
    def of(cls, rows: Rows, bounds: Floats, n_levels: tuple[int, ...], *, labels: bool) -> "Order":
        """``bounds`` (2, d) are the features', and ``labels`` says that y holds codes."""
        y = by_frequency(rows.y, rows.count) if labels else rows.y
        bounds = np.hstack([bounds, [y.min(axis=0), y.max(axis=0)]])
        features = np.argsort(feature_keys(rows.x, y, rows.repeats, bounds), kind="stable")
        key = np.sin(1009 * fingerprints(rows.x, y, bounds, features, 0))

        def means(code: Ints, values: Floats, size: int) -> Floats:
            total = np.bincount(code + 1, rows.repeats, size + 1)
            return np.roll(
                np.bincount(code + 1, values * rows.repeats, size + 1) / (total + 1e-300), -1
            )

        tasks = means(rows.task, key, int(rows.task.max()) + 1)
        each = [*zip(() if rows.level is None else rows.level.T, n_levels, strict=False)]
        levels = [means(code, tasks[rows.task] + 1e-4 * key, n) for code, n in each]
        key += (
            sum((own[code] for own, (code, _) in zip(levels, each, strict=True)), tasks[rows.task])
            / 1009
        )
        orders = [np.argsort(own[:-1], kind="stable") for own in (tasks, *levels)]
        return cls(features, np.argsort(key, kind="stable"), orders[0], tuple(orders[1:]))
