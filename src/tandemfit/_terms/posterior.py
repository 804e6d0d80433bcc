"""The joint model's posterior under given variances, and the update that it asks of them.

At the restricted likelihood's maximum, each variance is its coefficients' sum of squares over the
degrees of freedom that they use (MacKay's update). Those are traces of the posterior covariance.
The levels' part of it is never formed: it is probed with signed indicators, one a level where the
levels are few.
"""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._terms.design import Design, Tall, reduce_rows
from tandemfit._terms.joint import Joint, Variances
from tandemfit._terms.system import Eliminated, Solved, System

_KINSHIP = 1.0
"""Variances of one kind are drawn to their mean as by this many degrees of freedom."""
_SAY = 0.7
"""A variance flatters the error as this share of a coefficient does, as folds that retune show."""
_PROBE_TOLERANCE, TUNING_TOLERANCE = 1e-2, 3e-3
_PROBE_WORK = 3e6
_SKETCH_WORK, _SKETCH_COLUMNS = 1e7, 16


class Whole(NamedTuple):
    """What a problem keeps for those of its folds."""

    centre: float
    tall: Tall


class Problem:
    """What stays the same while the variances change."""

    def __init__(
        self,
        design: Design,
        y: Floats,
        weight: Floats,
        n_rows: float,
        *,
        within: Floats | float = 0.0,
        known_noise: bool = False,
        frozen: bool = False,
        like: Joint | None = None,
        whole: Whole | None = None,
        n_solves: float = np.inf,
    ) -> None:
        """To fit ``y`` (n,), each row with its ``weight`` (n,). A weight of zero leaves it out.

        ``n_rows`` counts repeats. If the rows stand for others, ``within`` has the cross-products
        that they lack, as in ``Reduced``. With ``known_noise`` the weights are exact precisions,
        and if ``frozen`` the shared part is zero. Beside a fit ``like`` this one, to nearly the
        same rows, the levels' errors are taken from that; and ``whole`` is what its problem kept.
        """
        self.design, self.weight, self.like = design, weight, like
        self.known_noise, self.frozen = known_noise, frozen
        ones = design.lines[:, 0]
        self.intercept = bool(ones.any()) and not frozen
        self.centre = float((weight * ones) @ y / (weight @ ones**2)) if self.intercept else 0.0
        self.centre, tall = whole or (self.centre, None)
        y = y - self.centre * ones
        self.n_rows = n_rows - self.intercept
        reduced = reduce_rows(
            design, y, weight, with_basis=known_noise, n_solves=n_solves, whole=tall
        )
        self.reduced = replace(reduced, within=reduced.within + within)
        self.floor = 1e-14 * float(weight @ np.square(y)) + 1e-300
        """Keeps the noise positive on noiseless data."""
        self.grouping = np.repeat(np.arange(len(design.n_levels)), design.n_levels)
        present = np.count_nonzero(weight)
        few = min(max(2, 3e4 / present), 8) if like else max(16, 3e5 / present)
        self.probes, self.exact = _probes(design, few)
        # Among so many levels, the few degrees of freedom of the curves change little.
        costly = self.probes.size * design.width > _PROBE_WORK
        self.probed_width = design.lines.shape[1] if costly else design.width
        self.information = like.information if like else None

    def solve(
        self, variances: Variances, earlier: "Posterior | None" = None, care: float = 1.0
    ) -> "Posterior":
        """``care`` is a factor on the tolerances of the levels' solves."""
        penalty, level_penalty = variances.penalties(self.design)
        eliminated = Eliminated(self.reduced, variances.own * self.design.own_factor)
        system = System(eliminated, penalty + self.frozen * 1e30, level_penalty)
        if len(self.probes) and self.information is None:
            self.information = eliminated.level_information
        return Posterior(self, variances, system, earlier, care)


def _probes(design: Design, few: float) -> tuple[Floats, Bools]:
    """Vectors (L, P) whose outer products sum to the identity on average; and where exactly (L,).

    In a grouping of ``few`` levels, each has its own. Else neighbouring levels, which are the
    likeliest to be nested in one parent, go to different ones.
    """
    exact = np.array([n <= few for n in design.n_levels], bool)
    counts = [n if n <= few else int(min(-(-3000 // n), few, 16)) for n in design.n_levels]
    firsts, result = np.cumsum([0, *counts]), np.zeros((design.level_starts[-1], sum(counts)))
    generator = np.random.default_rng(0)
    for g, n in enumerate(design.n_levels):
        level = np.arange(n) if design.level_order is None else design.level_order[g]
        signs = generator.choice([-1.0, 1.0], n)
        result[design.level_starts[g] + level, firsts[g] + np.arange(n) % counts[g]] = signs
    return result, np.repeat(exact, design.n_levels)


class Posterior:
    def __init__(
        self,
        problem: Problem,
        variances: Variances,
        system: System[Eliminated],
        earlier: "Posterior | None",
        care: float,
    ) -> None:
        self.problem, self.variances, self.system, self.care = problem, variances, system, care
        self.effects: Floats = earlier.effects if earlier else np.zeros(len(problem.probes))
        self._probe_start = earlier.probed.value if earlier else np.zeros_like(problem.probes)
        self.refine(TUNING_TOLERANCE * care)

    def fit(self, tolerance: float, *, tuned: bool) -> Joint:
        """With the levels solved to within ``tolerance``."""
        problem = self.problem
        self.refine(tolerance)
        shared, dof = self.target.shared[:, 0].copy(), float(self.dof.sum()) if tuned else None
        shared[0] += problem.centre
        return Joint(
            self.variances,
            self.noise(dof),
            shared,
            self.own,
            self.effects,
            self.system.spread,
            problem.like.effect_variance if problem.like else self.effect_variance(),
            np.nan if dof is None else dof + problem.intercept,
            problem.information,
            self._squares[0] / self._squares[1],
            _SAY * float((self.dof / (self.dof + _KINSHIP)).sum()) if tuned else 0.0,
        )

    @cached_property
    def probed(self) -> Solved:
        """The levels' posterior covariance times the probes."""
        problem, start = self.problem, self._probe_start
        if problem.information is None:
            return Solved(start, start)
        return self.system.solve_levels(
            problem.probes,
            start,
            problem.information,
            _PROBE_TOLERANCE * self.care,
            problem.probed_width,
        )

    def refine(self, tolerance: float) -> None:
        """Solve for the coefficients, the levels' to within ``tolerance``."""
        design, system, eliminated = self.problem.design, self.system, self.system.eliminated
        if (information := self.problem.information) is not None:
            side, start = system.level_target()[:, None], self.effects[:, None]
            solved = system.solve_levels(side, start, information, tolerance, design.width)
            self.effects = solved.value[:, 0]
        self.target = system.fit_target(self.effects)
        self.own = np.zeros((design.n_tasks, design.n_own))
        for stack, inverse in zip(eliminated.reduced.stacks, eliminated.inverses, strict=True):
            rows = stack.of(eliminated.reduced.pseudo)[..., : design.n_own]
            left = stack.of(self.target.left)
            prior = self.variances.own * design.own_factor[stack.tasks]
            # Very precise rows cost the inverse its digits, which a second round brings back.
            for _ in range(2):
                own = prior[..., None] * (rows.mT @ (pull := inverse @ left))
                self.own[stack.tasks] += own[..., 0]
                left = left - pull - rows @ own
        self._squares = self._sums_of_squares()

    def _sums(self, own: Floats, shared: Floats, levels: Floats) -> Floats:
        """Values of the coefficients, summed over those that share a variance."""
        problem, variances = self.problem, self.variances
        by_block = np.bincount(problem.design.shared_block, shared[1:], len(variances.shared))
        return np.concatenate([own, by_block, np.bincount(problem.grouping, levels)])

    @property
    def energy(self) -> Floats:
        own = (np.square(self.own) / self.problem.design.own_factor).sum(axis=0)
        return self._sums(own, self.target.shared[:, 0] ** 2, self.effects**2)

    def _sums_of_squares(self) -> tuple[float, float]:
        """With the penalties, and of the residuals alone."""
        problem, eliminated = self.problem, self.system.eliminated
        shared = np.append(-self.target.shared[:, 0], 1)
        total = shared @ eliminated.gram @ shared + self.system.penalty @ shared[:-1] ** 2
        if len(effects := self.effects):
            image = eliminated.level_times(effects[:, None])[:, 0]
            image += self.system.level_penalty * effects - eliminated.level_cross @ (2 * shared)
            total += effects @ image
        residual = total - (self.energy / self.variances.flat).sum()
        return float(max(total, problem.floor)), float(max(residual, problem.floor))

    def noise(self, dof: float | None) -> float:
        """The residuals' variance given the ``dof`` in use; or the likeliest under these ratios."""
        if self.problem.known_noise:
            return 1.0
        (total, residual), n_rows = self._squares, self.problem.n_rows
        if dof is None or dof > n_rows - 1:
            return total / max(n_rows, 1)
        return residual / (n_rows - dof)

    @cached_property
    def _level_dof(self) -> Floats:
        """(L,) each level's degrees of freedom, exactly or with an error of mean zero."""
        probes, (solved, residual) = self.problem.probes, self.probed
        # zᵀx + xᵀ(z − Ax) is off from zᵀA⁻¹z by only the square of the error in x.
        missed = np.einsum("lp,lp->p", solved, residual) / np.abs(probes).sum(axis=0)
        variance = np.einsum("lp,lp->l", probes, solved + probes * missed)
        return 1 - self.system.level_penalty * variance

    @cached_property
    def dof(self) -> Floats:
        """For each variance, Σ (1 − posterior variance / prior variance) over its coefficients."""
        system, problem, p = self.system, self.problem, self.problem.design.n_own
        pseudo, spread = problem.reduced.pseudo, system.spread
        variance = np.einsum("ij,ij->i", spread, spread)
        given_levels = 1 - system.penalty * variance
        if pseudo.size * len(spread) > _SKETCH_WORK and len(spread) > _SKETCH_COLUMNS:
            spread = spread @ _sketch(spread, problem.design.lines.shape[1])
        # The uncertainty of the shared part and the levels, as it shows on the pseudo-rows.
        left = right = pseudo[:, :-1] @ spread
        if len(self.effects):
            probed = system.fit_levels(problem.probes, problem.probed_width)
            solved = system.fit_levels(self.probed.value, problem.probed_width)
            variance = variance + np.einsum("ip,ip->i", probed.shared, solved.shared)
            left, right = np.hstack([left, probed.left]), np.hstack([right, solved.left])

        def of_tasks(i: int) -> Floats:
            stack = problem.reduced.stacks[i]
            rows = stack.of(pseudo)[..., :p] * np.sqrt(problem.design.own_factor[stack.tasks, None])
            gain, a, b = system.eliminated.inverses[i] @ rows, stack.of(left), stack.of(right)
            narrow = 2 * a.shape[2] < a.shape[1]
            pair = (a.mT @ gain, b.mT @ gain) if narrow else (gain, a @ b.mT @ gain)
            return np.array([np.einsum("bkp,bkp->p", *own) for own in ((gain, rows), pair)])

        alone, lost = sum(problem.reduced.each(of_tasks, pseudo), np.zeros((2, p)))
        own, levels = self.variances.own, np.zeros(0)
        if problem.information is not None:
            levels = problem.information / (problem.information + system.level_penalty)
        dof = self._sums(own * (alone - lost), 1 - system.penalty * variance, self._level_dof)
        # Each is below what it would be were the others known. Probing may err on either side.
        most = np.maximum(self._sums(own * alone, given_levels, 2 * levels), 1e-12)
        return np.clip(dof, 1e-3 * most, most)

    def step(self) -> tuple[Floats, Floats]:
        """The change in each log variance that MacKay's update asks for, and its weight."""
        dof, p = self.dof.copy(), self.problem.design.n_own
        energy = self.energy / self.noise(dof.sum())
        size = min(self.problem.design.lines.shape[1], p)
        # The task kernel's columns have one variance.
        energy[size:p] = energy[size:p].sum() * dof[size:p] / dof[size:p].sum()
        for kind in (
            slice(1, size),
            slice(size, p),
            slice(p + 1, p + 1 + self.problem.design.n_alike),
        ):
            if len(dof[kind]) > 1:
                pull = _KINSHIP * min(dof[kind].mean(), 1)
                energy[kind] += pull * energy[kind].sum() / dof[kind].sum()
                dof[kind] += pull
        step = np.log(np.maximum(energy / dof, 1e-300) / self.variances.flat)
        return np.clip(step, -10, 10), dof

    def effect_variance(self) -> Floats:
        """(L,) A level's information beside its tasks, scaled in each grouping to fit the trace."""
        problem, penalty = self.problem, self.system.level_penalty
        if not len(penalty):
            return np.zeros(0)
        information = self.system.eliminated.level_information / penalty
        wanted = self.dof[-len(self.variances.levels) :]
        share = np.ones(len(wanted))
        for _ in range(8):
            signal = information * share[problem.grouping]
            dof = np.bincount(problem.grouping, signal / (1 + signal))
            slope = np.bincount(problem.grouping, signal / (1 + signal) ** 2)
            share = np.minimum(share * np.exp(np.clip((wanted - dof) / (slope + 1e-300), -2, 2)), 1)
        left = np.clip(1 - self._level_dof, 1 / (1 + information), 1)
        return np.where(problem.exact, left, 1 / (1 + signal)) / penalty

    def line_variance(self) -> Floats:
        """(1 + d, 1 + d) what not knowing the terms adds to the shared line's covariance."""
        system, size = self.system, self.problem.design.lines.shape[1]
        own, rest = system.spread[:size, :size], system.spread[:size, size:]
        if (information := self.problem.information) is None:
            return rest @ rest.T
        sides = system.eliminated.level_cross[:, :size] @ own @ own.T
        solved = system.solve_levels(sides, 0 * sides, information, 3 * _PROBE_TOLERANCE, size)
        return rest @ rest.T + sides.T @ solved.value

    def row_variance(self) -> Floats:
        """(n,) of the whole sum, on rows of known noise. It is exact without levels.

        Each level adds what it would were the others known, and one factor on those odds makes the
        leverages sum to the degrees of freedom.
        """
        problem, eliminated = self.problem, self.system.eliminated
        design, basis, root = problem.design, problem.reduced.basis, np.sqrt(problem.weight)
        own, leverage = np.zeros((2, len(root)))
        reduced, absorbed = problem.reduced, eliminated.absorbed_pseudo

        def fill(i: int) -> None:
            stack, (index, real, columns) = reduced.stacks[i], reduced.pieces[i]
            taken, left = eliminated.shares[i], stack.of(absorbed)
            if columns is None:
                left, alone = stack.of(reduced.pseudo) - left, taken.diagonal(0, 1, 2)
            else:
                left = design.table(index, root, root[index]) - columns @ left
                alone = np.vecdot(columns @ taken, columns)
            own[index[real]] = alone[real]
            leverage[index[real]] = alone[real] + self.system.variance_of(left[real, :-1])

        list(reduced.each(fill, absorbed))
        if len(self.effects):
            precision = eliminated.level_information + self.system.level_penalty
            entries, odds = basis.tocoo(), np.zeros(len(root))
            for level, first in zip(design.level.T, design.level_starts, strict=False):
                code = np.maximum(level, 0) + first
                taken = entries.data * eliminated.absorbed_levels[entries.row, code[entries.col]]
                share = np.square(root - np.bincount(entries.col, taken, len(root))) * (level >= 0)
                odds += share / np.maximum(precision[code] * (1 - own) - share, 1e-12)
            wanted = self.dof.sum() + design.lines[:, 0].any() - leverage.sum()
            for _ in range(8):
                added = (1 - leverage) * odds / (1 + odds)
                slope = (added / (1 + odds)).sum() + 1e-300
                odds *= np.exp(np.clip((wanted - added.sum()) / slope, -1, 1))
            leverage += added
        return leverage / np.where(root > 0, problem.weight, np.inf)


def _sketch(root: Floats, size: int) -> Floats:
    """(width, few) columns whose outer products sum to the identity on average.

    A triangular ``root`` depends on the order of its first ``size`` columns, the features'. Their
    signs are therefore dealt along the principal axes, which do not.
    """
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(root), _SKETCH_COLUMNS))
    turn = np.linalg.eigh(root[:size, :size].T @ root[:size, :size]).eigenvectors
    axes = root[:size, :size] @ turn
    signs[:size] = turn * np.sign(np.sum(axes * axes * axes, axis=0) + 1e-300) @ signs[:size]
    return signs / np.sqrt(_SKETCH_COLUMNS)
