"""From each task's statistics to its pseudo-rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, singledispatch
from sys import getsizeof

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import Segments, batches
from tandemfit._engine.factors import (
    BLOCK_CELLS,
    LARGEST_IN_LANES,
    NULL,
    Block,
    Factors,
    row_products,
    spectrum,
    squared_norm,
)
from tandemfit._engine.kernels.moments import contrast_rows
from tandemfit._engine.lanes import WIDTH
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics

_WORTH_THREADS = 500_000
"""Bytes of statistics. Fewer are factored sooner than a thread wakes."""
_WIDE = 128


@singledispatch
def factorize(statistics: Statistics, scaling: Scaling, *, to_score: bool = False) -> Factors:
    """Factor every task: a tall one through its d × d Gram matrix, a short one through n × n.

    Rows that are only ``to_score`` on need no orthogonal directions, which are most of the work.
    Their blocks give squared errors, and cannot be fitted.
    """
    d = statistics.n_features
    if not to_score and (statistics.n_tasks - len(statistics.tall)) * (d**3 + 1000) < 1e6:
        # A few small matrices more cost less than a second block does in every later step.
        statistics = statistics.dense()
    cells = max(BLOCK_CELLS, 2 * d * d)
    groups = Segments.of(statistics.owner, statistics.n_tasks)
    empty = groups.sizes == 0
    empty[statistics.tall] = False
    jobs: list[Callable[[], Block]] = [
        partial(_triangle_block if to_score else _tall_block, statistics, scaling, slots)
        for slots in _even_batches(len(statistics.tall), (d + 1) ** 2, cells)
    ]
    jobs += [
        partial(_short_block, statistics, scaling, groups, tasks, to_score)
        for tasks in batches(groups.sizes, d + 1, cells)
    ]
    if empty.any():
        jobs.append(partial(_empty_block, statistics, scaling, np.flatnonzero(empty)))
    run = parallel_map if getsizeof(statistics) > _WORTH_THREADS else map
    return Factors(tuple(run(lambda job: job(), jobs)), scaling, statistics.count)


def _even_batches(n: int, each: int, cells: int) -> list[Ints]:
    step = -(-n // max(-(-n * each // cells), 1)) or 1
    if each <= (LARGEST_IN_LANES + 1) ** 2:
        step += -step % WIDTH
    return [np.arange(start, min(start + step, n)) for start in range(0, n, step)]


def _tall_block(statistics: Statistics, scaling: Scaling, slots: Ints) -> Block:
    d, span = statistics.n_features, slice(slots[0], slots[-1] + 1)
    products, gain = statistics.products[span], scaling.gain[:, None]
    eigen, vectors, k = spectrum(products[..., :d] * (gain * gain.T))
    eigen, vectors = eigen[:, :k], vectors[:, :k]
    length = np.sqrt(eigen)[..., None]
    targets = vectors @ (products[..., d:] * gain) / np.where(length > 0, length, np.inf)
    residual = np.maximum(statistics.squares[span] - squared_norm(targets.mT), 0)
    block = _block(statistics, scaling, statistics.tall[span], targets, eigen, residual)
    np.multiply(vectors, length, out=block.root)
    return block


def _triangle_block(statistics: Statistics, scaling: Scaling, slots: Ints) -> Block:
    """The directions are the rows of a Cholesky factor, whose border holds the targets."""
    d, q, span = statistics.n_features, statistics.n_targets, slice(slots[0], slots[-1] + 1)
    gain, squares = np.append(scaling.gain, np.ones(q)), statistics.squares[span]
    bordered = np.zeros((len(slots), d + q, d + q))
    np.multiply(statistics.products[span].mT, gain[:, None] * gain[:d], out=bordered[..., :d])
    diagonal = bordered.reshape(len(slots), -1)[:, :: d + q + 1]
    diagonal[:, :d] += NULL * diagonal[:, :d] + 1e-200
    diagonal[:, d:] = 2 * q * squares + 1
    try:
        upper = np.linalg.cholesky(bordered).mT[:, :d]
    except np.linalg.LinAlgError:
        return _tall_block(statistics, scaling, slots)
    residual = np.maximum(squares - squared_norm(upper[..., d:].mT), 0)
    unknown = np.zeros((len(slots), d))
    block = _block(statistics, scaling, statistics.tall[span], upper[..., d:], unknown, residual)
    block.root[...] = upper[..., :d]
    return block


def _short_block(
    statistics: Statistics, scaling: Scaling, groups: Segments, tasks: Ints, to_score: bool
) -> Block:
    d, q, sizes = statistics.n_features, statistics.n_targets, groups.sizes[tasks]
    x, y = np.zeros((len(tasks), sizes[0] - 1, d)), np.zeros((len(tasks), sizes[0] - 1, q))
    rows = statistics.values, statistics.row_weight, groups.order, groups.starts[tasks], sizes
    contrast_rows(*rows, scaling.gain, np.empty(d + q), x, y)
    if to_score:
        block = _block(statistics, scaling, tasks, y, np.zeros(y.shape[:2]), np.zeros((len(y), q)))
        block.root[...] = x
        return block
    if (support := _support(x)) is not None:
        x = np.take_along_axis(x, support[:, None], axis=2)
    eigen, vectors, k = spectrum(row_products(x))
    kept, targets = (eigen > 0)[..., None], vectors @ y
    residual = squared_norm((targets * ~kept).mT)
    block = _block(statistics, scaling, tasks, (targets * kept)[:, :k], eigen[:, :k], residual)
    if support is None:
        np.matmul((vectors * kept)[:, :k], x, out=block.root)
        return block
    block.root[...] = 0
    np.put_along_axis(block.root, support[:, None], (vectors * kept)[:, :k] @ x, axis=2)
    return replace(block, support=1 + support)


def _support(x: Floats) -> Ints | None:
    """(B, c) distinct columns that hold all that varies in each task, if that spares work.

    A task of 100 rows meets at most 100 labels of a text feature, however many there are.
    """
    _, n, d = x.shape
    if d < _WIDE or not n:
        return None
    varies = x.any(axis=1)
    c = int(varies.sum(axis=1).max())
    # Picking a column out costs about as much as multiplying it into a dozen rows.
    return np.argsort(~varies, kind="stable")[:, :c] if 2 * c * (12 + n) <= n * d else None


def _empty_block(statistics: Statistics, scaling: Scaling, tasks: Ints) -> Block:
    b, q = len(tasks), statistics.n_targets
    nothing = np.zeros((b, 0, q)), np.zeros((b, 0)), np.zeros((b, q))
    return _block(statistics, scaling, tasks, *nothing)


def _block(
    statistics: Statistics,
    scaling: Scaling,
    tasks: Ints,
    targets: Floats,
    eigen: Floats,
    residual: Floats,
) -> Block:
    """A block whose ``root`` is still to be filled in."""
    (b, k), d = eigen.shape, statistics.n_features
    weight, mean = statistics.weight[tasks], statistics.mean[tasks]
    mean[weight == 0] = scaling.centre
    mean_x, mean_y = scaling.features(mean[:, :d]), scaling.targets(mean[:, d:])
    design, length = np.empty((b, k + 1, 1 + d)), np.sqrt(weight)[:, None]
    design[:, :k, 0] = 0
    design[:, k, :1] = length * scaling.intercept
    np.multiply(length, mean_x, out=design[:, k, 1:])
    response = np.concatenate([targets, (length * mean_y)[:, None]], axis=1)
    count, eigen = statistics.count[tasks], np.ascontiguousarray(eigen)
    return Block(tasks, count, weight, design, response, eigen, residual, mean_y)
