"""Each task's statistics as a few orthogonal pseudo-rows, found once for all penalties."""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, fields, replace
from functools import cached_property
from operator import add, iadd
from typing import Any, Concatenate, ParamSpec, Protocol

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import BATCH_CELLS
from tandemfit._engine.kernels.spectra import decompose
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.scaling import Scaling

Arguments = ParamSpec("Arguments")

NULL = 1e-13
"""Eigenvalues below this share of a task's largest are rounding."""
BLOCK_CELLS = BATCH_CELLS // 2
_LEAST_STEP = 3
_SAMPLE_TASKS, _SAMPLE_ROWS = 1000, 10_000
"""Tasks and pseudo-rows that pin a few variances far closer than predictions can tell."""
APART = 100.0
"""Times the usual variance: tasks so far out have a feature in other units."""
LARGEST_IN_LANES = 110
"""Eight larger matrices overflow a core's cache, and LAPACK is quicker."""
_SIZE_A_LANE = 24
"""So it is where the matrices are too few for their size to fill the lanes."""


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
        eigen, vectors, _ = spectrum(row_products(rows))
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
        if len(self.blocks) < 2 or sum(block.design.size for block in self.blocks) < BLOCK_CELLS:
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
        if "_sampled" in vars(self):
            vars(result)["_sampled"] = self._sampled
        return result

    @cached_property
    def mean_square(self) -> float:
        """The average squared scaled feature: the unit of a penalty.

        The median task's, where a few dwarf it: a search that starts at their scale stays there.
        """
        energy, weight = self.collect(_energy)
        if not (used := (energy > 0) & (weight > 0)).any():
            return 1.0
        mean, median = energy.sum() / weight.sum(), np.median(energy[used] / weight[used])
        return float(median if mean > APART * median else mean) / self.n_features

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
    return block.eigen.sum(axis=1) + squared_norm(block.design[:, -1, 1:]), block.weight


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
        if alike and dense and sum(block.design.size for block in run) < BLOCK_CELLS:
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


def row_products(rows: Floats) -> Floats:
    """(B, n, n). On small matrices BLAS's general product is quicker than its symmetric one."""
    return rows @ (rows.mT if rows.shape[1] > 32 else np.ascontiguousarray(rows.mT))


def spectrum(gram: Floats) -> tuple[Floats, Floats, int]:
    """Descending eigenvalues with the null ones zeroed, eigenvectors as rows, the top rank."""
    if gram.shape[-1] <= 1:
        eigen, vectors = np.diagonal(gram, 0, 1, 2), np.ones_like(gram)
    elif gram.shape[-1] <= min(LARGEST_IN_LANES, _SIZE_A_LANE * len(gram)):
        eigen, vectors = np.empty(gram.shape[:2]), np.empty(gram.shape)
        decompose(gram, eigen, vectors)
    else:
        eigen, vectors = np.linalg.eigh(gram)
        eigen, vectors = eigen[:, ::-1], np.ascontiguousarray(vectors.mT[:, ::-1])
    eigen = np.where(eigen > NULL * np.abs(eigen[:, :1]), eigen, 0)
    return eigen, vectors, int(np.count_nonzero(eigen.any(axis=0)))
