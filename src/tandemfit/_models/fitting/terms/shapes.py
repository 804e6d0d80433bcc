"""Learn a group's kernels from a few blocks of its working rows, and make their columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.ordering import Order
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._solving.working import Kept, row_weight
from tandemfit._terms.basis import Basis, Sample, WholeTasks
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Variances
from tandemfit._terms.length_scales import Block, Parameters, learn, shows_task_curves

BLOCK_ROWS, _BLOCKS = 400, 2
_TASK_ROWS = 40
"""A task gives at most so many rows, unless the blocks have room for more."""
_WITHIN_ROWS = 2000


class Chosen(NamedTuple):
    """Some distinct rows, task after task."""

    rows: Ints
    repeats: Floats

    @classmethod
    def of(cls, rows: Rows, order: Order, n_rows: int) -> "Chosen":
        """At least the first ``n_rows`` are spread over as few tasks as will do."""
        rank = np.argsort(order.tasks)[rows.task[order.rows]]
        index = order.rows[np.argsort(rank, kind="stable")]
        differs = np.zeros(len(index) - 1, bool)
        for column in (
            rows.task,
            *rows.y.T,
            *rows.x.T,
            *(() if rows.level is None else rows.level.T),
        ):
            differs |= np.diff(column[index]) != 0
        starts = np.flatnonzero(np.append(True, differs))
        index, repeats = index[starts], np.add.reduceat(rows.repeats[index], starts)
        firsts = np.flatnonzero(np.diff(rows.task[index], prepend=-1))
        place = np.arange(len(index)) - firsts.repeat(np.diff(firsts, append=len(index)))
        # Large tasks take the room that small ones leave.
        room = max(np.sort(place)[:n_rows][-1] + 1, _TASK_ROWS)
        taken = np.flatnonzero(place < room)[:_WITHIN_ROWS]
        return cls(index[taken], repeats[taken])


@dataclass(frozen=True)
class Shapes:
    basis: Basis
    learned: Parameters
    noise: float
    """Of a row of weight 1, in the units of the learned variances."""

    def variances(self, design: Design, lines: Sequence[Variances], n: int) -> list[Variances]:
        """A start for each of ``n`` predictors. What is known of their ``lines`` stays."""
        found, size, n_curved = self.learned, design.lines.shape[1], self.basis.n_own
        own = np.append(found.own_lines[: design.n_own - n_curved], found.own.repeat(n_curved))
        shared = np.append(found.lines, found.shared.repeat(design.blocks.max(initial=-1) + 1))
        shared[1 : 1 + design.n_alike] = found.ramps
        # The task kernel's columns have shared coefficients too, for which it leaves little to do.
        shared[1 + design.blocks[:n_curved]] = found.own / max(design.n_tasks, 10)
        starts = [
            Variances(*(v / self.noise for v in (own, shared, found.levels))) for _ in range(n)
        ]
        for start, known in zip(starts, lines, strict=False):
            start.own[:size], start.shared[0] = known.own[:size], known.shared[0]
        return starts


@dataclass(frozen=True)
class Learner:
    """What makes blocks of a group's rows."""

    rows: Rows
    chosen: Chosen
    sample: Sample
    basis: Basis
    """Without kernels."""
    scaling: Scaling
    task_variance: Floats
    """(T,) as in ``Design``."""
    slopes: bool

    @classmethod
    def of(
        cls,
        rows: Rows,
        order: Order,
        curved: Ints,
        scaling: Scaling,
        task_variance: Floats,
        *,
        slopes: bool,
    ) -> "Learner":
        sample = Sample.of(rows.x, curved, rows.count)
        chosen, basis = Chosen.of(rows, order, BLOCK_ROWS * _BLOCKS), Basis.of(sample, curved)
        return cls(rows, chosen, sample, basis, scaling, task_variance, slopes)

    def block(self, index: Ints, y: Floats, weight: Floats) -> Block:
        rows, basis = self.rows.take(index), self.basis
        lines, ramps = self.scaling.design(rows.x), basis.columns(rows.x)
        return Block(
            y=y,
            noise=1 / weight,
            lines=lines[:, 1:],
            ramps=ramps - ramps.mean(axis=0),
            own_lines=lines if self.slopes else lines[:, :1],
            places=basis.places(rows.x[:, basis.features]),
            task=rows.task,
            task_variance=self.task_variance[rows.task],
            level=np.zeros((len(rows), 0), np.intp) if rows.level is None else rows.level,
        )

    def shapes(self, working: Kept, *, known_noise: bool) -> Shapes:
        """Several predictors take the blocks in turn, and have the same length scales."""
        (index, repeats), n_predictors = self.chosen, working.sites.response.shape[1]
        each = [row_weight(working.rows, working.sites, k)[index] for k in range(n_predictors)]
        weight = np.column_stack(each) * repeats[:, None] + 1e-12
        y = working.sites.response[index]
        y, unit = y - np.average(y, axis=0, weights=weight), 1.0
        if not known_noise:
            unit = float(np.average(weight[:, 0], weights=repeats) / repeats.mean())
            y /= np.sqrt(np.average(y**2, axis=0, weights=weight)) + 1e-300
        n_rows = min(len(index), BLOCK_ROWS * _BLOCKS)
        parts = np.array_split(np.arange(n_rows), -(-n_rows // BLOCK_ROWS))
        blocks = []
        for i in range(max(len(parts), min(n_predictors, 2 * _BLOCKS))):
            some, k = parts[i % len(parts)], i % n_predictors
            blocks.append(self.block(index[some], y[some, k], weight[some, k] / unit))
        learned = learn(blocks, known_noise=known_noise)
        noise = float(learned.noise[0] * unit)
        precision = float(weight.mean(axis=1).sum() / repeats.sum() / noise)
        bends = self.slopes and shows_task_curves(blocks, learned)
        return Shapes(self._with_kernels(learned, precision, bends=bends), learned, noise)

    def _with_kernels(self, found: Parameters, precision: float, *, bends: bool) -> Basis:
        """``precision`` is that of a typical row, and with ``bends`` the tasks get curves."""
        rows, basis = self.rows, self.basis
        if len(self.sample.values) < 3:
            return basis
        sizes, (index, repeats) = np.bincount(rows.task, rows.repeats), self.chosen
        signal = found.shared[0] * precision * sizes.sum()
        basis = basis.with_shared_kernel(self.sample, np.sqrt(found.shared_scales), signal)
        # Among features of two values there is no curve to bend, only aliases of the slopes.
        if not (bends and basis.ramps):
            return basis
        signal = found.own[0] * precision * (sizes @ sizes) / sizes.sum()
        within = WholeTasks(rows.x[np.ix_(index, basis.features)], rows.task[index], repeats)
        return basis.with_task_kernel(self.sample, np.sqrt(found.own_scales), signal, within)
