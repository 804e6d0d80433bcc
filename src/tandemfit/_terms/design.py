"""The rows of a joint fit, and their reduction to a few pseudo-rows a task."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments, batches
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.statistics import gather
from tandemfit._terms.on_demand import OnDemand

Sparse = Any
Result = TypeVar("Result")

_CHUNK_CELLS = 1 << 21
_FEWEST_CELLS, _JOBS = 1 << 18, 4
"""Stacks are cut so that several threads have work, unless that would be too little."""
_DENSER = 5
_MOST_COPIED = 8_000_000
"""Tasks that stay as they are get copied. Beyond so many cells, memory counts more."""


@dataclass(frozen=True)
class Design:
    """n rows: what multiplies each of the model's coefficients."""

    lines: Floats
    """(n, 1 + d) the intercept's column, then scaled features. Tasks share their coefficients."""
    n_own: int
    """Tasks deviate on this many columns, counted from the first and on into ``curves``."""
    task: Ints
    n_tasks: int
    level: Ints
    """(n, G) -1 where a row has none."""
    n_levels: tuple[int, ...]
    curves: Floats | OnDemand
    """(n, m) further columns with shared coefficients."""
    blocks: Ints
    """(m,) from 0: columns with one number share a variance."""
    n_alike: int = 0
    """The first so many blocks are of one kind, so their variances are drawn together."""
    level_order: tuple[Ints, ...] | None = None
    """Each grouping's levels in an order that does not depend on their names."""
    task_variance: Floats | None = None
    """(T,) a factor on the prior variance of each task's own curve."""

    @cached_property
    def own_factor(self) -> Floats:
        """(T, p) on the prior variances of the tasks' deviations."""
        factor = np.ones((self.n_tasks, self.n_own))
        if self.task_variance is not None:
            factor[:, self.lines.shape[1] :] = self.task_variance[:, None]
        return factor

    @property
    def width(self) -> int:
        """The number of shared coefficients."""
        return int(self.lines.shape[1] + self.curves.shape[1])

    @classmethod
    def of_intercepts(
        cls, ones: Floats, task: Ints, n_tasks: int, level: Ints, n_levels: tuple[int, ...]
    ) -> "Design":
        """Of tasks and levels alone. ``ones`` (n, 1) are zeros where tasks have no intercept."""
        return cls(ones, 1, task, n_tasks, level, n_levels, ones[:, :0], np.zeros(0, np.intp))

    @cached_property
    def shared_block(self) -> Ints:
        """(width − 1,) which of the shared variances each coefficient but the intercept has."""
        return np.append(np.zeros(self.lines.shape[1] - 1, np.intp), 1 + self.blocks)

    @cached_property
    def own_curves(self) -> Floats:
        """(n, o) those on which tasks deviate."""
        n = max(self.n_own - self.lines.shape[1], 0)
        return self.curves.first(n) if isinstance(self.curves, OnDemand) else self.curves[:, :n]

    @cached_property
    def level_starts(self) -> Ints:
        """(G + 1,) where each grouping's levels begin among all L."""
        return np.cumsum([0, *self.n_levels])

    @cached_property
    def of_tasks(self) -> "Design":
        """Without the curves on which no task deviates."""
        own = self.own_curves
        return replace(self, curves=own.copy(), blocks=self.blocks[: own.shape[1]], n_alike=0)

    def with_present_levels(self) -> "Design":
        """Numbered anew, without those that have no rows here."""
        if not self.n_levels:
            return self
        level, n_levels = np.empty_like(self.level), []
        for g, code in enumerate(self.level.T):
            order = np.arange(self.n_levels[g]) if self.level_order is None else self.level_order[g]
            present = order[np.bincount(code + 1, minlength=len(order) + 1)[order + 1] > 0]
            number = np.full(len(order) + 1, -1)
            number[present] = np.arange(len(present))
            level[:, g] = number[code]
            n_levels.append(max(len(present), 1))
        return replace(self, level=level, n_levels=tuple(n_levels), level_order=None)

    def own_columns(self, index: Ints) -> Floats:
        """(..., n_own)"""
        lines, curves = gather(self.lines[:, : self.n_own], index), self.own_curves
        return np.concatenate([lines, curves[index]], -1) if curves.size else lines

    def table(self, index: Ints, y: Floats, root: Floats, out: Floats | None = None) -> Floats:
        """(..., width + 1) the shared columns and the target of the rows at ``index``, weighted."""
        lines = gather(self.lines, index)
        result = np.concatenate([lines, self.curves[index], y[index, None]], axis=-1, out=out)
        result *= root[..., None]
        return result

    def of_levels(self, values: Floats) -> Floats:
        """(G, n) the ``values`` (L,) of each row's levels; 0 where it has none."""
        place = np.where(self.level < 0, -1, self.level + self.level_starts[:-1])
        return np.append(values, 0)[place.T]


class Stack(NamedTuple):
    """B tasks with k pseudo-rows each, which lie together."""

    tasks: Ints
    rows: slice

    def of(self, values: Floats) -> Floats:
        """A view (B, k, c) of its part of ``values`` (K, c)."""
        size = (self.rows.stop - self.rows.start) // len(self.tasks)
        return values[self.rows].reshape(len(self.tasks), size, values.shape[1])


class Piece(NamedTuple):
    """How a stack's pseudo-rows come from its tasks' rows, which are padded to N."""

    places: Ints
    """(B, N) among all the rows."""
    real: Bools
    basis: Floats | None
    """(B, N, k) Q; ``None`` for the identity."""


class Tall(NamedTuple):
    """The rows of the tasks that were reduced."""

    root: Floats
    """(n,) of their weights, and 0 for the others."""
    y: Floats
    products: Floats
    """(width + 1, width + 1) FᵀF."""

    def products_of(self, design: Design, y: Floats, root: Floats) -> Floats | None:
        """Those of most of these rows; ``None`` for other rows, or if it costs time or digits."""
        gone = np.flatnonzero((self.root > 0) & (root == 0))
        same = np.array_equal(self.y, y) and np.allclose(self.root * (root > 0), root, 1e-14, 0)
        if not same or len(gone) >= np.count_nonzero(root):
            return None
        left = self.products - _products(design, y, self.root, gone)
        return left if left[-1, -1] > self.products[-1, -1] / 10 else None


@dataclass(frozen=True)
class Reduced:
    """All that a solve reads. With F the weighted table and Z the weighted indicators of levels:

    Q is an orthonormal basis, task by task, of the columns on which tasks deviate; for a short
    task, the identity. A deviation acts only on QᵀF and QᵀZ, so a new prior changes nothing else.
    """

    stacks: list[Stack]
    pseudo: Floats
    """(K, width + 1) QᵀF."""
    within: Floats
    """(width + 1, width + 1) FᵀF less the part of the pseudo-rows."""
    tall: Tall
    pieces: list[Piece]
    """For each stack; empty unless they were asked for, or there are levels."""
    basis: Sparse = None
    """(K, n) Qᵀ; ``None`` without levels, as are the rest."""
    levels: Sparse = None
    """(n, L) Z."""
    pseudo_levels: Sparse = None
    """(K, L) QᵀZ."""
    level_gram: Sparse = None
    """(L, L) ZᵀZ."""
    level_sums: Any = None
    """(L, width + 1) ZᵀF."""

    def each(self, function: Callable[[int], Result], like: Floats) -> Iterator[Result]:
        """``function`` of each stack's number, on all cores if an array ``like`` this is large."""
        return _each(function, len(self.stacks), like.size)

    @cached_property
    def levels_pseudo(self) -> Sparse:
        """(L, K)"""
        return self.pseudo_levels.T

    def by_level(self, values: Floats) -> Floats:
        """(L, c) ZᵀQ values, for pseudo-rows (K, c).

        Each pseudo-row of a tall task touches all its levels, so the way over its rows is shorter.
        """
        if self.pseudo_levels.nnz < _DENSER * self.levels.nnz:
            return np.asarray(self.levels_pseudo @ values)
        rows = np.zeros((self.levels.shape[0], values.shape[1]))
        for stack, (index, real, basis) in zip(self.stacks, self.pieces, strict=True):
            own = stack.of(values)
            rows[index[real]] = (own if basis is None else basis @ own)[real]
        return np.asarray(self.levels.T @ rows)


def _each(function: Callable[[int], Result], n: int, cells: int) -> Iterator[Result]:
    return (parallel_map if cells > _FEWEST_CELLS else map)(function, range(n))


def _worth_reducing(sizes: Ints, p: int, width: int, n_solves: float) -> Bools:
    """Whether p pseudo-rows in place of a task's rows save more work than it takes to find them."""

    def solving(k: Any) -> Any:
        return k * (width**2 + k * (4.0 * width + p + 3 * k))

    once = (sizes + p) * float(width) ** 2 + sizes * p * (2.0 * width + 8 * p)
    return np.asarray((sizes > p) & (solving(sizes) - solving(p) > once / n_solves))


def _products(design: Design, y: Floats, root: Floats, index: Ints) -> Floats:
    """FᵀF over the rows at ``index``."""
    width = design.width + 1
    jobs = np.array_split(index, 1 + len(index) * width // _CHUNK_CELLS)

    def of_job(i: int) -> Floats:
        return (table := design.table(jobs[i], y, root[jobs[i]])).T @ table

    return sum(_each(of_job, len(jobs), len(index) * width), np.zeros((width, width)))


def reduce_rows(
    design: Design,
    y: Floats,
    weight: Floats,
    *,
    with_basis: bool,
    n_solves: float = np.inf,
    whole: Tall | None = None,
) -> Reduced:
    """Reduce the rows that have a positive ``weight`` (n,), for about ``n_solves`` priors.

    If those are some of the rows of a ``whole``, its products serve, less those of the others.
    """
    p, width = design.n_own, design.width + 1
    present, root = np.flatnonzero(weight > 0), np.sqrt(weight)
    groups = Segments.of(design.task[present], design.n_tasks)
    groups = Segments(present[groups.order], groups.starts, groups.sizes)
    has_room = len(present) * width < _MOST_COPIED
    is_tall = _worth_reducing(groups.sizes, p, width, n_solves if has_room else np.inf)
    root_if_tall = root * is_tall[design.task]
    known = None if whole is None else whole.products_of(design, y, root_if_tall)
    cells = int(np.clip(len(present) * width // _JOBS, _FEWEST_CELLS, _CHUNK_CELLS))
    short, tall = (batches(groups.sizes * kind, width, cells) for kind in (~is_tall, is_tall))
    depths = [int(groups.sizes[tasks[0]]) for tasks in short] + [p] * len(tall)
    stops = np.cumsum([0, *(len(tasks) * k for tasks, k in zip(short + tall, depths, strict=True))])
    pseudo, within = np.zeros((stops[-1], width)), np.zeros((width, width))
    stacks = [Stack(tasks, slice(*stops[i : i + 2])) for i, tasks in enumerate(short + tall)]

    def fill(i: int) -> tuple[Piece, Floats | float, Floats | float]:
        stack = stacks[i]
        index, real = groups.padded(stack.tasks)
        roots, own = root[index] * real, stack.of(pseudo)
        if i < len(short):
            design.table(index, y, roots, out=own)
            return Piece(index, real, None), 0.0, 0.0
        basis = _orthonormal(design.own_columns(index) * roots[..., None])
        step, gram = max(_CHUNK_CELLS // (width * len(index)), 1), np.zeros_like(within)
        for start in range(0, index.shape[1], step):
            layer = slice(start, start + step)
            table = design.table(index[:, layer], y, roots[:, layer])
            own += basis[:, layer].mT @ table
            if known is None:
                gram += (flat := table.reshape(-1, width)).T @ flat
        return Piece(index, real, basis), gram, pseudo[stack.rows].T @ pseudo[stack.rows]

    pieces, products = [], np.zeros_like(within) if known is None else known
    for piece, gram, of_pseudo in _each(fill, len(stacks), len(present) * width):
        pieces += [piece] if with_basis or design.n_levels else []
        if piece.basis is not None:
            products += gram
            within -= of_pseudo
    within += products
    tall_rows = Tall(root_if_tall, y, products)
    within[:p] = within[:, :p] = 0  # exactly so, and rounding would outweigh a wide prior
    if not design.n_levels:
        return Reduced(stacks, pseudo, within, tall_rows, pieces)
    entries, places, lengths = map(np.concatenate, zip(*map(_entries, pieces), strict=True))
    basis = scipy.sparse.csr_array(
        (entries, places, np.append(0, lengths.cumsum())), (len(pseudo), len(y))
    )
    levels = _indicators(design, root)
    weighted = scipy.sparse.csr_array(
        (levels.data**2, levels.indices, levels.indptr), levels.shape
    ).T
    curves = design.curves
    of_curves = curves.summed(weighted) if isinstance(curves, OnDemand) else weighted @ curves
    sums = np.column_stack([weighted @ design.lines, of_curves, weighted @ y])
    of_levels = basis @ levels, (levels.T @ levels).tocsr(), sums
    return Reduced(stacks, pseudo, within, tall_rows, pieces, basis, levels, *of_levels)


def _entries(piece: Piece) -> tuple[Floats, Ints, Ints]:
    """Those of its rows of Qᵀ, their columns, and how many each row has."""
    index, real, basis = piece
    if basis is None:
        return np.ones(np.count_nonzero(real)), index[real], real.ravel().astype(np.intp)
    used = np.broadcast_to(real[:, None], basis.mT.shape)
    places = np.broadcast_to(index[:, None], used.shape)[used]
    return basis.mT[used], places, real.sum(axis=1).repeat(basis.shape[2])


def _indicators(design: Design, value: Floats) -> Sparse:
    """(n, L) each row's ``value`` (n,) at each of its levels."""
    used = (design.level >= 0) & (value > 0)[:, None]
    sizes = sum(own.astype(np.intp) for own in used.T)
    columns = (design.level + design.level_starts[:-1])[used]
    return scipy.sparse.csr_array(
        (np.repeat(value, sizes), columns, np.append(0, np.cumsum(sizes))),
        (len(value), design.level_starts[-1]),
    )


def _orthonormal(columns: Floats) -> Floats:
    if columns.shape[2] > 1:
        return np.linalg.qr(columns).Q
    length = np.linalg.norm(columns, axis=1, keepdims=True)
    return columns / np.where(length > 0, length, 1)
