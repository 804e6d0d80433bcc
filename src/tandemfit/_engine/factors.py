"""Each task's statistics as a few orthogonal pseudo-rows, found once for all penalties."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, singledispatch
from operator import add, iadd
from sys import getsizeof
from typing import Any, Concatenate, ParamSpec, Protocol

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import BATCH_CELLS, Segments, batches
from tandemfit._engine.kernels.moments import contrast_rows
from tandemfit._engine.kernels.spectra import decompose
from tandemfit._engine.lanes import WIDTH
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics

Arguments = ParamSpec("Arguments")

_NULL = 1e-13
"""Eigenvalues below this share of a task's largest are rounding."""
_BLOCK_CELLS = BATCH_CELLS // 2
_WORTH_THREADS = 500_000
"""Bytes of statistics. Fewer are factored sooner than a thread wakes."""
_WIDE = 128
_LEAST_STEP = 3
_SAMPLE_TASKS, _SAMPLE_ROWS = 1000, 10_000
"""Tasks and pseudo-rows that pin a few variances far closer than predictions can tell."""
_LARGEST_IN_LANES = 110
"""Eight larger matrices overflow a core's cache, and LAPACK is quicker."""


@dataclass(frozen=True)
class Block:
    """B tasks, each as k + 1 pseudo-rows that have the same cross-products as its real rows.

    The first k are the principal directions of the centred rows, padded with zeros. The last is
    the task's mean row times the root of its weight. For any coefficients b, the task's sum of
    squared errors is ‖response − design b‖² + residual.
    """

    tasks: Ints
    count: Floats
    weight: Floats
    design: Floats
    """(B, k + 1, 1 + d), the intercept's column first."""
    response: Floats
    """(B, k + 1, q)"""
    eigen: Floats
    """(B, k) the directions' squared lengths, descending."""
    residual: Floats
    """(B, q) the squared error of the task's own least-squares fit."""
    mean_y: Floats
    freedom: Floats | None = None
    """(B, 2) variances added to any prior's, for an outlier's slopes and its intercept."""
    support: Ints | None = None
    """(B, c) the columns of ``design`` outside which the directions are 0, where they are few."""

    @property
    def root(self) -> Floats:
        """(B, k, d), with rootᵀ root the centred Gram matrix."""
        return self.design[:, :-1, 1:]

    @property
    def mean_x(self) -> Floats:
        """(B, d)"""
        length = np.sqrt(np.where(self.weight > 0, self.weight, 1))
        return self.design[:, -1, 1:] / length[:, None]

    @property
    def targets(self) -> Floats:
        """(B, k, q), with rootᵀ targets the centred cross-products."""
        return self.response[:, :-1]

    @cached_property
    def narrow(self) -> Floats:
        """(B, k + 1, c + 2) the intercept's column, the support's, and the length of the others."""
        assert self.support is not None
        (b, n, m), others = self.design.shape, self.design[:, -1].copy()
        np.put_along_axis(others, self.support, 0, axis=1)
        columns = np.pad(self.support, ((0, 0), (1, 1)))[:, None]
        result = self.design.take(np.arange(0, b * n * m, m).reshape(b, n, 1) + columns)
        result[:, -1, -1] = np.sqrt(squared_norm(others[:, 1:]))
        return result

    @cached_property
    def live(self) -> Bools:
        """(B, k + 1) the pseudo-rows that are not padding."""
        return np.column_stack([self.eigen, self.weight]) > 0

    @cached_property
    def rank(self) -> Ints:
        return self.live.sum(axis=1)

    @cached_property
    def inverse_eigen(self) -> Floats:
        return np.reciprocal(self.eigen, out=np.zeros_like(self.eigen), where=self.eigen > 0)

    @cached_property
    def unexplained(self) -> Floats:
        """(q,) the sum of ``residual``."""
        return self.residual.sum(axis=0)

    @cached_property
    def squares(self) -> Floats:
        """(q,) the targets' sum of squares."""
        return self.unexplained + np.einsum("bkq,bkq->q", self.response, self.response)

    @cached_property
    def through_origin(self) -> tuple[Floats, Floats, Floats, Floats]:
        """``root``, ``eigen``, ``targets`` and ``residual`` with the mean as one more row."""
        rows = self.design[..., 1:]
        keep = min(rows.shape[1:])
        eigen, vectors, _ = spectrum(_row_products(rows))
        real = (eigen > 0) & (np.arange(rows.shape[1]) < keep)
        targets = vectors @ self.response
        residual = self.residual + squared_norm((targets * ~real[..., None]).mT)
        real = real[:, :keep, None]
        root = vectors[:, :keep] * real @ rows
        return root, eigen[:, :keep] * real[..., 0], targets[:, :keep] * real, residual

    def take(self, local: Ints) -> "Block":
        arrays = {own.name: getattr(self, own.name) for own in fields(self)}
        return replace(self, **{name: a[local] for name, a in arrays.items() if a is not None})

    def reweighted(self, factor: Floats, freedom: Floats | None = None) -> "Block":
        own, room = factor[self.tasks], None if freedom is None else freedom[self.tasks]
        room = room if room is not None and room.any() else None
        if (own == 1).all():
            return self if room is self.freedom else replace(self, freedom=room)
        root = np.sqrt(own)[:, None, None]
        return replace(
            self,
            weight=self.weight * own,
            design=self.design * root,
            response=self.response * root,
            eigen=self.eigen * own[:, None],
            residual=self.residual * own[:, None],
            freedom=room,
        )


def squared_norm(vectors: Floats) -> Floats:
    """Sums of squares over the last axis."""
    return np.einsum("...i,...i->...", vectors, vectors)


class BlockSums(Protocol):
    """Tasks as the solve for the shared part reads them: through sums over their blocks."""

    @property
    def scaling(self) -> Scaling: ...
    @property
    def count(self) -> Floats: ...
    @property
    def mean_square(self) -> float: ...
    @property
    def span(self) -> Floats | None: ...
    def total(self, function: Callable[..., tuple[Any, ...]], *args: Any) -> tuple[Any, ...]: ...


@dataclass(frozen=True)
class Factors:
    """All tasks, in blocks. Solvers read them through ``total`` and ``collect`` alone."""

    blocks: tuple[Block, ...]
    scaling: Scaling
    count: Floats
    """(T,)"""

    @property
    def n_groups(self) -> int:
        """How many shared parts the tasks have."""
        return 1

    @property
    def n_tasks(self) -> int:
        return len(self.count)

    @property
    def n_features(self) -> int:
        return len(self.scaling.gain)

    @property
    def n_targets(self) -> int:
        return len(self.scaling.centre) - self.n_features

    def __sizeof__(self) -> int:
        return sum(block.design.nbytes for block in vars(self).get("blocks", ()))

    def _map(self, function: Callable[[Block], Any]) -> Iterator[Any]:
        # Handing a job to a thread costs more than a small block's arithmetic.
        if len(self.blocks) < 2 or sum(block.design.size for block in self.blocks) < _BLOCK_CELLS:
            return map(function, self.blocks)
        return parallel_map(function, self.blocks)

    def with_blocks(self, function: Callable[[Block], Block]) -> "Factors":
        """The same tasks, with each block in a form that is quicker for the work to come."""
        result = copy(self)
        vars(result)["blocks"] = tuple(self._map(function))
        return result

    def each(self, function: Callable[[Block], None], wanted: Bools) -> None:
        """Call ``function`` on blocks that hold the ``wanted`` (T,) tasks, in this process."""

        def visit(block: Block) -> None:
            local = np.flatnonzero(wanted[block.tasks])
            if len(local):
                function(block if 4 * len(local) > len(block.tasks) else block.take(local))

        for _ in self._map(visit):
            pass

    def total(
        self,
        function: Callable[Concatenate[Block, Arguments], tuple[Any, ...]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> tuple[Any, ...]:
        """Sum, term by term, the tuples that ``function`` returns for the blocks."""
        results = self._map(lambda block: function(block, *args, **kwargs))
        sums, plus = next(results), add
        for terms in results:
            # The first block's terms may be its own arrays, but a sum of two is ours to add to.
            sums, plus = tuple(map(plus, sums, terms)), iadd
        return tuple(sums)

    def collect(
        self,
        function: Callable[Concatenate[Block, Arguments], tuple[Any, ...]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> tuple[Floats, ...]:
        """Put the per-task arrays (B, ...) that ``function`` returns in task order (T, ...)."""
        arrays: list[Floats] = []
        results = self._map(lambda block: (block.tasks, function(block, *args, **kwargs)))
        for tasks, terms in results:
            arrays = arrays or [np.zeros((self.n_tasks, *term.shape[1:])) for term in terms]
            for array, term in zip(arrays, terms, strict=True):
                array[tasks] = term
        return tuple(arrays)

    def reweighted(self, factor: Floats, freedom: Floats | None = None) -> "Factors":
        """Weight every row of task t ``factor[t]`` times more; the counts stay.

        ``freedom`` (T, 2) lets outlier tasks stray further than the prior allows the others.
        """
        result = replace(self, blocks=tuple(self._map(lambda own: own.reweighted(factor, freedom))))
        vars(result)["_sampled"] = self._sampled
        return result

    @cached_property
    def mean_square(self) -> float:
        """The average squared scaled feature: the unit of a penalty."""
        energy, weight = self.total(_energy)
        return float(energy / weight / self.n_features) if energy > 0 else 1.0

    def sample(self) -> "Factors":
        """An even sample of the tasks that is enough to tune on; itself unless they are many.

        The others are emptied. Which are taken depends on their rows, and not on their names.
        """
        if (taken := self._sampled) is None:
            return self
        pieces = self._map(lambda block: block.take(np.flatnonzero(taken[block.tasks])))
        return Factors(_joined([*pieces]), self.scaling, self.count * taken)

    @cached_property
    def _sampled(self) -> Bools | None:
        m, present = self.n_features + 1, np.flatnonzero(self.count)
        rows = sum(_pseudo_rows(block)[0] for block in self.blocks)
        step = min(len(present) // max(_SAMPLE_TASKS, 10 * m), rows // max(_SAMPLE_ROWS, 50 * m))
        if step < _LEAST_STEP:
            return None
        taken = np.zeros(self.n_tasks, bool)
        taken[present[np.lexsort([key[present] for key in self.collect(_keys)])][1::step]] = True
        return taken

    @cached_property
    def span(self) -> Floats | None:
        """An orthonormal basis (d, r) that holds all rows, if they are far fewer than d."""
        if 2 * self.total(_pseudo_rows)[0] > self.n_features:
            return None
        rows = [block.design[..., 1:].reshape(-1, self.n_features) for block in self.blocks]
        return np.linalg.qr(np.concatenate(rows).T).Q


def _energy(block: Block) -> tuple[Any, ...]:
    return block.eigen.sum() + squared_norm(block.design[:, -1, 1:]).sum(), block.weight.sum()


def _keys(block: Block) -> tuple[Floats, ...]:
    return squared_norm(block.mean_x).round(6), block.mean_y[:, 0], block.count


def _joined(pieces: list[Block]) -> tuple[Block, ...]:
    """Neighbours of one shape as fewer blocks, since each costs a fixed time in every step."""
    runs: list[list[Block]] = []
    for piece in (piece for piece in pieces if len(piece.tasks)):
        run = runs[-1] if runs else []
        alike = run and run[0].design.shape[1] == piece.design.shape[1]
        alike = alike and (run[0].freedom is None) == (piece.freedom is None)
        dense = all(block.support is None for block in (*run[:1], piece))
        if alike and dense and sum(block.design.size for block in run) < _BLOCK_CELLS:
            run.append(piece)
        else:
            runs.append([piece])
    return tuple(
        replace(
            run[0],
            **{
                own.name: np.concatenate([getattr(block, own.name) for block in run])
                for own in fields(Block)
                if getattr(run[0], own.name) is not None
            },
        )
        for run in runs
    )


def _pseudo_rows(block: Block) -> tuple[int]:
    return (block.design.shape[0] * block.design.shape[1],)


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
    cells = max(_BLOCK_CELLS, 3 * d * d)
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
    if each <= (_LARGEST_IN_LANES + 1) ** 2:
        step += -step % WIDTH
    return [np.arange(start, min(start + step, n)) for start in range(0, n, step)]


def _row_products(rows: Floats) -> Floats:
    """(B, n, n). On small matrices BLAS's general product is quicker than its symmetric one."""
    return rows @ (rows.mT if rows.shape[1] > 32 else np.ascontiguousarray(rows.mT))


def spectrum(gram: Floats) -> tuple[Floats, Floats, int]:
    """Descending eigenvalues with the null ones zeroed, eigenvectors as rows, the top rank."""
    if gram.shape[-1] <= 1:
        eigen, vectors = np.diagonal(gram, 0, 1, 2), np.ones_like(gram)
    elif gram.shape[-1] <= _LARGEST_IN_LANES:
        eigen, vectors = np.empty(gram.shape[:2]), np.empty(gram.shape)
        decompose(gram, eigen, vectors)
    else:
        eigen, vectors = np.linalg.eigh(gram)
        eigen, vectors = eigen[:, ::-1], np.ascontiguousarray(vectors.mT[:, ::-1])
    eigen = np.where(eigen > _NULL * np.abs(eigen[:, :1]), eigen, 0)
    return eigen, vectors, int(np.count_nonzero(eigen.any(axis=0)))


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
    diagonal[:, :d] += _NULL * diagonal[:, :d] + 1e-200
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
    eigen, vectors, k = spectrum(_row_products(x))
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
