"""Each task's statistics as a few orthogonal pseudo-rows, found once for all penalties."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial, singledispatch
from typing import Any, Concatenate, ParamSpec, Protocol

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import BATCH_CELLS, Segments, batches
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics

Arguments = ParamSpec("Arguments")

_NULL = 1e-13
"""Eigenvalues below this share of a task's largest are rounding."""
_BLOCK_CELLS = BATCH_CELLS // 2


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
    mean_x: Floats
    mean_y: Floats
    freedom: Floats | None = None
    """(B, 2) variances added to any prior's, for an outlier's slopes and its intercept."""

    @property
    def root(self) -> Floats:
        """(B, k, d), with rootᵀ root the centred Gram matrix."""
        return self.design[:, :-1, 1:]

    @property
    def targets(self) -> Floats:
        """(B, k, q), with rootᵀ targets the centred cross-products."""
        return self.response[:, :-1]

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
    def mean_split(self) -> tuple[Floats, Floats]:
        """``along`` (B, k) and ``apart`` (B, d), with mean_x = rootᵀ along + apart."""
        along = np.einsum("bkd,bd->bk", self.root, self.mean_x) * self.inverse_eigen
        apart = self.mean_x - np.einsum("bk,bkd->bd", along, self.root)
        # What rounding leaves of a mean inside the span would be magnified by a tiny penalty.
        apart[squared_norm(apart) < 1e-22 * squared_norm(self.mean_x)] = 0
        return along, apart

    @cached_property
    def through_origin(self) -> tuple[Floats, Floats, Floats, Floats]:
        """``root``, ``eigen``, ``targets`` and ``residual`` with the mean as one more row."""
        rows = self.design[..., 1:]
        keep = min(rows.shape[1:])
        eigen, vectors = np.linalg.eigh(rows @ rows.mT)
        eigen, vectors = eigen[:, ::-1], np.ascontiguousarray(vectors.mT[:, ::-1])
        real = (eigen > _NULL * np.abs(eigen[:, :1])) & (np.arange(rows.shape[1]) < keep)
        targets = vectors @ self.response
        residual = self.residual + squared_norm((targets * ~real[..., None]).mT)
        real = real[:, :keep, None]
        root = vectors[:, :keep] * real @ rows
        return root, eigen[:, :keep] * real[..., 0], targets[:, :keep] * real, residual

    def take(self, local: Ints) -> "Block":
        arrays = {own.name: getattr(self, own.name) for own in fields(self)}
        return replace(self, **{name: a[local] for name, a in arrays.items() if a is not None})

    def reweighted(self, factor: Floats, freedom: Floats | None = None) -> "Block":
        own = factor[self.tasks]
        root = np.sqrt(own)[:, None, None]
        return replace(
            self,
            weight=self.weight * own,
            design=self.design * root,
            response=self.response * root,
            eigen=self.eigen * own[:, None],
            residual=self.residual * own[:, None],
            freedom=None if freedom is None else freedom[self.tasks],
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
        if sum(block.design.size for block in self.blocks) < _BLOCK_CELLS:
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
        sums = next(results)
        for terms in results:
            sums = tuple(a + b for a, b in zip(sums, terms, strict=True))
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
            arrays = arrays or [np.empty((self.n_tasks, *term.shape[1:])) for term in terms]
            for array, term in zip(arrays, terms, strict=True):
                array[tasks] = term
        return tuple(arrays)

    def reweighted(self, factor: Floats, freedom: Floats | None = None) -> "Factors":
        """Weight every row of task t ``factor[t]`` times more; the counts stay.

        ``freedom`` (T, 2) lets outlier tasks stray further than the prior allows the others.
        """
        freedom = freedom if freedom is not None and freedom.any() else None
        blocks = tuple(block.reweighted(factor, freedom) for block in self.blocks)
        return replace(self, blocks=blocks)

    @cached_property
    def mean_square(self) -> float:
        """The average squared scaled feature: the unit of a penalty."""
        energy, weight = self.total(_energy)
        return float(energy / weight / self.n_features) if energy > 0 else 1.0

    @cached_property
    def span(self) -> Floats | None:
        """An orthonormal basis (d, r) that holds all rows, if they are far fewer than d."""
        if 2 * self.total(_pseudo_rows)[0] > self.n_features:
            return None
        rows = [block.design[..., 1:].reshape(-1, self.n_features) for block in self.blocks]
        return np.linalg.qr(np.concatenate(rows).T).Q


def _energy(block: Block) -> tuple[Any, ...]:
    return block.eigen.sum() + block.weight @ squared_norm(block.mean_x), block.weight.sum()


def _pseudo_rows(block: Block) -> tuple[int]:
    return (block.design.shape[0] * block.design.shape[1],)


@singledispatch
def factorize(statistics: Statistics, scaling: Scaling) -> Factors:
    """Factor every task: a tall one through its d × d Gram matrix, a short one through n × n."""
    d = statistics.n_features
    if (statistics.n_tasks - len(statistics.tall)) * (d**3 + 1000) < 1e6:
        # A few small matrices more cost less than a second block does in every later step.
        statistics = statistics.dense()
    cells = max(_BLOCK_CELLS, d * d)
    groups = Segments.of(statistics.owner, statistics.n_tasks)
    empty = groups.sizes == 0
    empty[statistics.tall] = False
    jobs: list[Callable[[], Block]] = [
        partial(_tall_block, statistics, scaling, slots)
        for slots in _even_batches(len(statistics.tall), (d + 1) ** 2, cells)
    ]
    jobs += [
        partial(_short_block, statistics, scaling, groups, tasks)
        for tasks in batches(groups.sizes, d + 1, cells)
    ]
    if empty.any():
        jobs.append(partial(_empty_block, statistics, scaling, np.flatnonzero(empty)))
    return Factors(tuple(parallel_map(lambda job: job(), jobs)), scaling, statistics.count)


def _even_batches(n: int, each: int, cells: int) -> list[Ints]:
    return np.array_split(np.arange(n), min(-(-n * each // cells), n)) if n else []


def _spectrum(gram: Floats) -> tuple[Floats, Floats, int]:
    """Descending eigenvalues with the null ones zeroed, eigenvectors as rows, the top rank."""
    if gram.shape[-1] <= 1:
        eigen, vectors = np.diagonal(gram, 0, 1, 2), np.ones_like(gram)
    else:
        eigen, vectors = np.linalg.eigh(gram)
        eigen, vectors = eigen[:, ::-1], np.ascontiguousarray(vectors.mT[:, ::-1])
    eigen = np.where(eigen > _NULL * np.abs(eigen[:, :1]), eigen, 0)
    return eigen, vectors, int(np.count_nonzero(eigen.any(axis=0)))


def _tall_block(statistics: Statistics, scaling: Scaling, slots: Ints) -> Block:
    d = statistics.n_features
    products = statistics.products[slots] * scaling.gain[:, None]
    eigen, vectors, k = _spectrum(products[..., :d] * scaling.gain)
    eigen, vectors = eigen[:, :k], vectors[:, :k]
    length = np.sqrt(eigen)[..., None]
    targets = vectors @ products[..., d:] / np.where(length > 0, length, np.inf)
    residual = np.maximum(statistics.squares[slots] - squared_norm(targets.mT), 0)
    tasks = statistics.tall[slots]
    return _block(statistics, scaling, tasks, vectors * length, targets, eigen, residual)


def _short_block(statistics: Statistics, scaling: Scaling, groups: Segments, tasks: Ints) -> Block:
    d = statistics.n_features
    index, real = groups.padded(tasks)
    values = statistics.values[index]
    values = values - values[:, :1]
    weight = (statistics.row_weight[index] * real)[..., None]
    # Each row's gap from the mean of the rows before it: n − 1 contrasts with the same scatter.
    before = np.cumsum(weight, axis=1)
    running = np.cumsum(weight[:, :-1] * values[:, :-1], axis=1) / before[:, :-1]
    contrasts = (values[:, 1:] - running) * np.sqrt(weight[:, 1:] * before[:, :-1] / before[:, 1:])
    x = contrasts[..., :d] * scaling.gain
    eigen, vectors, k = _spectrum(np.einsum("bid,bjd->bij", x, x) if d < 8 else x @ x.mT)
    kept = (eigen > 0)[..., None]
    targets = vectors @ contrasts[..., d:]
    residual = squared_norm((targets * ~kept).mT)
    root = (vectors * kept)[:, :k] @ x
    return _block(statistics, scaling, tasks, root, (targets * kept)[:, :k], eigen[:, :k], residual)


def _empty_block(statistics: Statistics, scaling: Scaling, tasks: Ints) -> Block:
    b, d, q = len(tasks), statistics.n_features, statistics.n_targets
    nothing = np.zeros((b, 0, d)), np.zeros((b, 0, q)), np.zeros((b, 0)), np.zeros((b, q))
    return _block(statistics, scaling, tasks, *nothing)


def _block(
    statistics: Statistics,
    scaling: Scaling,
    tasks: Ints,
    root: Floats,
    targets: Floats,
    eigen: Floats,
    residual: Floats,
) -> Block:
    b, k, d = root.shape
    weight, mean = statistics.weight[tasks], statistics.mean[tasks]
    present, length = (weight > 0)[:, None], np.sqrt(weight)[:, None]
    mean_x, mean_y = scaling.features(mean[:, :d]) * present, scaling.targets(mean[:, d:]) * present
    design = np.zeros((b, k + 1, 1 + d))
    design[:, :k, 1:] = root
    design[:, k, :1] = length * scaling.intercept
    design[:, k, 1:] = length * mean_x
    response = np.concatenate([targets, (length * mean_y)[:, None]], axis=1)
    count = statistics.count[tasks]
    return Block(tasks, count, weight, design, response, eigen, residual, mean_x, mean_y)
