"""One Gaussian model of tasks' lines, levels' intercepts and shared curves, with its variances.

    y = lines (b + v_task) + curves c + Σ_g u_g[level] + noise

Every coefficient but the shared intercept has a normal prior of mean zero. At the restricted
likelihood's maximum, each variance is its coefficients' sum of squares over the degrees of freedom
that they use (MacKay's update). Those are traces of the posterior covariance. The levels' part of
it is never formed: it is probed with signed indicators, one a level where the levels are few.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._terms.design import Design, Reduced, reduce_rows
from tandemfit._terms.system import Eliminated, Response, System

_LOWEST, _HIGHEST = 1e-10, 1e8
_MOST_STEPS = 60
_KINSHIP = 1.0
"""Variances of one kind are drawn to their mean as by this many degrees of freedom."""
_PROBE_TOLERANCE, _TUNING_TOLERANCE = 3e-3, 1e-3
_SKETCH_WORK, _SKETCH_COLUMNS = 1e8, 32


@dataclass(frozen=True)
class Variances:
    """Prior variances, in units of the noise."""

    own: Floats
    """(p,) of a task's deviations."""
    shared: Floats
    """(1 + blocks,) of the shared slopes, then of each block of curves."""
    levels: Floats
    """(G,)"""

    @classmethod
    def guess(cls, design: Design, known: "Variances | None" = None) -> "Variances":
        """A start, which takes from ``known`` whatever parts of this design it has."""
        sample = design.curves[:: len(design.curves) // 2000 + 1]
        sizes = np.bincount(design.blocks, sample.var(axis=0)) if sample.size else np.zeros(0)
        curves = 0.5 / np.maximum(sizes * len(sizes), 1e-8)
        own = np.append(0.3, np.full(design.n_own, 0.1 / design.n_own))[: design.n_own]
        first = (
            own,
            np.append(1 / design.lines.shape[1], curves),
            np.full(len(design.n_levels), 0.3),
        )
        for start, better in zip(first, vars(known).values() if known else (), strict=False):
            start[: len(better)] = np.maximum(better, 1e-3 * start[: len(better)])[: len(start)]
        return cls(*first)

    @property
    def flat(self) -> Floats:
        return np.concatenate([self.own, self.shared, self.levels])

    def like(self, flat: Floats) -> "Variances":
        return Variances(*np.split(flat, np.cumsum([len(self.own), len(self.shared)])))


@dataclass(frozen=True)
class Joint:
    """A fit to one target. Posterior variances are in units of the noise."""

    variances: Variances
    noise: float
    shared: Floats
    """(width,) of the lines' columns, then of the curves'."""
    own: Floats
    """(T, p) the tasks' deviations."""
    effects: Floats
    """(L,) the levels' intercepts, one grouping after another."""
    spread: Floats
    """(width, width) upper triangular: given the levels, ``shared`` has the covariance S Sᵀ."""
    effect_variance: Floats
    """(L,) exact in a grouping of few levels. In the others, its sum is."""
    row_variance: Floats | None = None
    """(n,) of the whole sum on the rows that were fitted, if it was asked for."""

    def coef(self, design: Design) -> Floats:
        """(T, 1 + d) each task's line."""
        coef = np.tile(self.shared[: design.lines.shape[1]], (len(self.own), 1))
        coef[:, : self.own.shape[1]] += self.own
        return coef

    def lines(self, design: Design) -> Floats:
        """(n,)"""
        own = np.einsum("np,np->n", design.lines[:, : design.n_own], self.own[design.task])
        return own + design.lines @ self.shared[: design.lines.shape[1]]

    def terms(self, design: Design) -> Floats:
        """(n,) the curves and the levels' intercepts."""
        curves = design.curves @ self.shared[design.lines.shape[1] :]
        return curves + design.level_sum(self.effects)

    def predict(self, design: Design) -> Floats:
        return self.lines(design) + self.terms(design)


def fit_joint(
    design: Design,
    y: Floats,
    weight: Floats,
    *,
    n_rows: float | None = None,
    squares: float = 0.0,
    known_noise: bool = False,
    start: Variances | None = None,
    steps: int = _MOST_STEPS,
    enough: float = 0.01,
    tolerance: float = 1e-9,
    row_variance: bool = False,
) -> Joint:
    """Fit ``y`` (n,), each row with its ``weight`` (n,). A weight of zero leaves a row out.

    ``n_rows`` counts the rows, repeats included, and is the weights' sum by default. If the rows
    are means of others, ``squares`` is the scatter about them. With ``known_noise`` the weights are
    exact precisions. The variances take at most ``steps`` steps from ``start``, and stop once a step
    would gain less than ``enough`` in deviance. ``tolerance`` is that of the levels' last solve.
    """
    intercept = bool(design.lines[:, 0].any())
    centre = float(weight @ y / weight.sum()) * intercept
    n_rows = (float(weight.sum()) if n_rows is None else n_rows) - intercept
    reduced = reduce_rows(design, y - centre, weight, with_basis=row_variance)
    floor = 1e-14 * float(weight @ np.square(y - centre)) + 1e-300
    problem = _Problem(design, reduced, weight, n_rows, squares, floor, known_noise)
    variances = start or Variances.guess(design)
    state, pace, last = problem.solve(variances), np.ones(len(variances.flat)), None
    for _ in range(steps):
        step, dof = state.step()
        if last is not None:
            # The update converges linearly, so two steps show how far there is still to go.
            ratio = np.divide(step, last, out=np.zeros_like(step), where=last != 0)
            pace = np.clip(pace / np.maximum(1 - ratio, 0.5), 1, 6)
        moved = np.clip(variances.flat * np.exp(np.clip(pace * step, -3, 3)), _LOWEST, _HIGHEST)
        if dof @ (step * np.log(moved / variances.flat)) < enough:
            break
        variances, last = variances.like(moved), step
        state = problem.solve(variances, state)
    state.refine(tolerance)
    shared = state.target.shared[:, 0].copy()
    shared[0] += centre
    return Joint(
        variances,
        state.noise(state.dof.sum()) if steps else state.noise(None),
        shared,
        state.own,
        state.effects,
        state.system.spread,
        state.effect_variance(),
        state.row_variance() if row_variance else None,
    )


@dataclass
class _Problem:
    """What stays the same while the variances change."""

    design: Design
    reduced: Reduced
    weight: Floats
    n_rows: float
    """Less one for a free intercept."""
    squares: float
    floor: float
    """Keeps the noise positive on noiseless data."""
    known_noise: bool

    def __post_init__(self) -> None:
        design = self.design
        self.block = np.concatenate([np.zeros(design.lines.shape[1] - 1, int), 1 + design.blocks])
        self.grouping = np.repeat(np.arange(len(design.n_levels)), design.n_levels)
        self.probes, self.exact = _probes(design, np.count_nonzero(self.weight))
        self.information: Floats | None = None

    def solve(self, variances: Variances, earlier: "_State | None" = None) -> "_State":
        penalty = np.append(0, 1 / variances.shared[self.block])
        eliminated = Eliminated(self.reduced, variances.own)
        system = System(eliminated, penalty, 1 / variances.levels[self.grouping])
        solved = np.zeros((len(self.probes), 1 + self.probes.shape[1]))
        if len(solved):
            if self.information is None:
                self.information = eliminated.level_information()
            sides = np.column_stack([system.level_target(), self.probes])
            tolerance = np.append(_TUNING_TOLERANCE, np.full(len(sides.T) - 1, _PROBE_TOLERANCE))
            start = earlier.solved if earlier else solved
            solved = system.solve_levels(sides, start, self.information, tolerance)
        return _State(self, variances, system, solved)


def _probes(design: Design, n_rows: int) -> tuple[Floats, Ints]:
    """Vectors (L, P) whose outer products sum to the identity on average, and whether exactly (L,).

    Neighbouring levels, which are the likeliest to be nested in one parent, go to different ones.
    """
    exact = np.array([n <= max(16, 3e5 / n_rows) for n in design.n_levels], bool)
    counts = [
        n if few else min(-(-3000 // n), 16) for n, few in zip(design.n_levels, exact, strict=True)
    ]
    firsts, result = np.cumsum([0, *counts]), np.zeros((design.level_starts[-1], sum(counts)))
    generator = np.random.default_rng(0)
    for g, n in enumerate(design.n_levels):
        level = np.arange(n)
        signs = generator.choice([-1.0, 1.0], n)
        result[design.level_starts[g] + level, firsts[g] + level % counts[g]] = signs
    return result, np.repeat(exact, design.n_levels)


class _State:
    """The solution under some variances."""

    def __init__(
        self, problem: _Problem, variances: Variances, system: System, solved: Floats
    ) -> None:
        self.problem, self.variances, self.system, self.solved = problem, variances, system, solved
        self._take(solved[:, 0])

    def _take(self, effects: Floats) -> None:
        design, eliminated = self.problem.design, self.system.eliminated
        self.effects, self.target = effects, self.system.fit_target(effects)
        self.own = np.zeros((design.n_tasks, design.n_own))
        for stack, inverse in zip(eliminated.reduced.stacks, eliminated.inverses, strict=True):
            pull = np.einsum("bjk,bk->bj", inverse, stack.of(self.target.left)[..., 0])
            rows = stack.of(eliminated.reduced.pseudo)[..., : design.n_own]
            self.own[stack.tasks] = np.einsum("bk,bkp->bp", pull, rows) * self.variances.own

    def refine(self, tolerance: float) -> None:
        if (information := self.problem.information) is not None:
            side, start = self.system.level_target()[:, None], self.effects[:, None]
            solved = self.system.solve_levels(side, start, information, np.array([tolerance]))
            self._take(solved[:, 0])

    def _sums(self, own: Floats, shared: Floats, levels: Floats) -> Floats:
        """Values of the coefficients, summed over those that share a variance."""
        problem, variances = self.problem, self.variances
        by_block = np.bincount(problem.block, shared[1:], len(variances.shared))
        return np.concatenate([own, by_block, np.bincount(problem.grouping, levels)])

    @property
    def energy(self) -> Floats:
        squares = np.square(self.own).sum(axis=0), self.target.shared[:, 0] ** 2, self.effects**2
        return self._sums(*squares)

    def noise(self, dof: float | None) -> float:
        """The residuals' variance given the ``dof`` in use; or the likeliest under these ratios."""
        problem, eliminated = self.problem, self.system.eliminated
        if problem.known_noise:
            return 1.0
        shared = np.append(-self.target.shared[:, 0], 1)
        total = shared @ eliminated.gram @ shared + self.system.penalty @ shared[:-1] ** 2
        if len(effects := self.effects):
            image = eliminated.level_times(effects[:, None])[:, 0]
            image += self.system.level_penalty * effects - 2 * eliminated.level_cross @ shared
            total += effects @ image
        total = max(total + problem.squares, problem.floor)
        if dof is None or dof > problem.n_rows - 1:
            return float(total / max(problem.n_rows, 1))
        residual = max(total - (self.energy / self.variances.flat).sum(), problem.floor)
        return float(residual / (problem.n_rows - dof))

    @cached_property
    def _level_dof(self) -> Floats:
        """(L,) each level's degrees of freedom, exactly or with an error of mean zero."""
        variance = np.einsum("lp,lp->l", self.problem.probes, self.solved[:, 1:])
        return 1 - self.system.level_penalty * variance

    @cached_property
    def dof(self) -> Floats:
        """For each variance, Σ (1 − posterior variance / prior variance) over its coefficients."""
        system, problem, p = self.system, self.problem, self.problem.design.n_own
        pseudo, spread = problem.reduced.pseudo, system.spread
        variance = np.einsum("ij,ij->i", spread, spread)
        given_levels = 1 - system.penalty * variance
        if pseudo.size * len(spread) > _SKETCH_WORK and len(spread) > _SKETCH_COLUMNS:
            signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(spread), _SKETCH_COLUMNS))
            spread = spread @ signs / np.sqrt(_SKETCH_COLUMNS)
        # The doubt about the shared part and the levels, as it shows on the pseudo-rows.
        left = right = pseudo[:, :-1] @ spread
        if len(self.effects):
            probed, solved = self._probed
            variance = variance + np.einsum("ip,ip->i", probed.shared, solved.shared)
            left, right = np.hstack([left, probed.left]), np.hstack([right, solved.left])
        alone, lost = np.zeros((2, p))
        for stack, inverse in zip(problem.reduced.stacks, system.eliminated.inverses, strict=True):
            rows = np.ascontiguousarray(stack.of(pseudo)[..., :p])
            gain = inverse @ rows
            alone += np.einsum("bkp,bkp->p", gain, rows)
            lost += np.einsum("bkp,bkp->p", gain, stack.of(left) @ stack.of(right).mT @ gain)
        own, levels = self.variances.own, np.zeros(0)
        if problem.information is not None:
            levels = problem.information / (problem.information + system.level_penalty)
        dof = self._sums(own * (alone - lost), 1 - system.penalty * variance, self._level_dof)
        # Each is below what it would be were the others known. Probing may err on either side.
        most = np.maximum(self._sums(own * alone, given_levels, 2 * levels), 1e-12)
        return np.clip(dof, 1e-3 * most, most)

    @cached_property
    def _probed(self) -> tuple[Response, Response]:
        fit = self.system.fit_levels
        return fit(self.problem.probes), fit(np.ascontiguousarray(self.solved[:, 1:]))

    def step(self) -> tuple[Floats, Floats]:
        """The change in each log variance that MacKay's update asks for, and its weight."""
        dof, p = self.dof.copy(), self.problem.design.n_own
        energy = self.energy / self.noise(dof.sum())
        for kind in slice(1, p), slice(p + 1, p + 1 + self.problem.design.n_alike):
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
        information = self.system.eliminated.level_information() / penalty
        wanted = self.dof[-len(self.variances.levels) :]
        share = np.ones(len(wanted))
        for _ in range(8):
            signal = information * share[problem.grouping]
            dof = np.bincount(problem.grouping, signal / (1 + signal))
            slope = np.bincount(problem.grouping, signal / (1 + signal) ** 2)
            share = np.minimum(share * np.exp(np.clip((wanted - dof) / (slope + 1e-300), -2, 2)), 1)
        left = np.clip(1 - self._level_dof, 1 / (1 + information), 1)
        return np.where(problem.exact, left, 1 / (1 + signal)) / penalty

    def row_variance(self) -> Floats:
        """(n,) exact without levels. Each level adds what it would were the others known, and one
        factor on those odds makes the leverages sum to the degrees of freedom.
        """
        problem, eliminated = self.problem, self.system.eliminated
        design, basis, root = problem.design, problem.reduced.basis, np.sqrt(problem.weight)
        own = basis.multiply(eliminated.absorbing @ basis).sum(axis=0)
        table = np.hstack([design.lines, design.curves]) * root[:, None]
        table -= basis.T @ eliminated.absorbed(problem.reduced.pseudo)[:, :-1]
        leverage = own + np.square(table @ self.system.spread).sum(axis=1)
        if len(self.effects):
            precision = eliminated.level_information() + self.system.level_penalty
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
