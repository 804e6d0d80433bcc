"""One Gaussian model of tasks' lines, levels' intercepts and shared curves, with its variances.

    y = lines (b + v_task) + curves c + Σ_g u_g[level] + noise

Every coefficient but the shared intercept has a normal prior of mean zero. At the restricted
likelihood's maximum, each variance is its coefficients' sum of squares over the degrees of freedom
that they use (MacKay's update). Those are traces of the posterior covariance. The levels' part of
it is never formed: it is probed with signed indicators, one a level where the levels are few.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._terms.design import Design, Reduced, reduce_rows
from tandemfit._terms.system import Eliminated, Solved, System

_LOWEST, _HIGHEST = 1e-10, 1e8
MOST_STEPS = 60
_KINSHIP = 1.0
"""Variances of one kind are drawn to their mean as by this many degrees of freedom."""
_PROBE_TOLERANCE, _TUNING_TOLERANCE = 1e-2, 3e-3
_PROBE_WORK, _FEW_ROWS = 3e6, 20_000
_SKETCH_WORK, _SKETCH_COLUMNS = 1e7, 16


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
    dof: float
    """The degrees of freedom in use; NaN after no steps."""
    information: Floats | None = None
    """(L,) the precision that each level's rows give it beside their tasks."""
    row_variance: Floats | None = None
    """(n,) of the whole sum on the rows that were fitted, if it was asked for."""
    next_step: tuple[Floats, Floats] | None = None
    """With that, the update's change in each log variance, and the degrees of freedom behind it."""
    line_doubt: Floats | None = None
    """(1 + d, 1 + d) what not knowing the terms adds to the shared line's covariance; likewise."""

    def coef(self, design: Design) -> Floats:
        """(T, 1 + d) each task's line."""
        size = design.lines.shape[1]
        coef = np.tile(self.shared[:size], (len(self.own), 1))
        coef[:, : self.own.shape[1]] += self.own[:, :size]
        return coef

    def lines(self, design: Design) -> Floats:
        """(n,)"""
        size = design.lines.shape[1]
        own = self.own[:, :size].take(design.task, axis=0)
        return (
            np.einsum("np,np->n", design.lines[:, : design.n_own], own)
            + design.lines @ self.shared[:size]
        )

    def terms(self, design: Design) -> Floats:
        """(n,) the curves and the levels' intercepts."""
        size = design.lines.shape[1]
        own = self.own[:, size:].take(design.task, axis=0)
        bent = np.einsum("np,np->n", design.curves[:, : own.shape[1]], own)
        return bent + design.curves @ self.shared[size:] + design.level_sum(self.effects)

    def predict(self, design: Design) -> Floats:
        return self.lines(design) + self.terms(design)


def fit_joint(
    design: Design,
    y: Floats,
    weight: Floats,
    *,
    n_rows: float | None = None,
    within: Floats | float = 0.0,
    known_noise: bool = False,
    start: Variances | None = None,
    steps: int = MOST_STEPS,
    enough: float = 0.01,
    level_change: float = np.inf,
    tolerance: float = 1e-9,
    row_variance: bool = False,
    frozen: bool = False,
    given: Variances | None = None,
    like: Joint | None = None,
    line_doubt: bool = False,
) -> Joint:
    """Fit ``y`` (n,), each row with its ``weight`` (n,). A weight of zero leaves a row out.

    ``n_rows`` counts the rows, repeats included, and is the weights' sum by default. If the rows
    stand for others, ``within`` has the cross-products that they lack, as in ``Reduced``. With
    ``known_noise`` the weights are exact precisions, and if ``frozen`` the shared part is zero.

    The variances take at most ``steps`` steps from ``start``. They stop once a step would gain less
    than ``enough`` in deviance, and change no grouping's by more than the share ``level_change``.
    Those that are ``given``, and not NaN, stay. ``tolerance`` is that of the levels' last solve.
    Beside a fit ``like`` this one, to nearly the same rows, the levels' errors are taken from that.
    """
    ones = design.lines[:, 0]
    intercept = bool(ones.any()) and not frozen
    centre = float((weight * ones) @ y / (weight @ ones**2)) if intercept else 0.0
    y = y - centre * ones
    n_rows = (float(weight.sum()) if n_rows is None else n_rows) - intercept
    reduced = reduce_rows(design, y, weight, with_basis=row_variance)
    reduced = replace(reduced, within=reduced.within + within)
    floor = 1e-14 * float(weight @ np.square(y)) + 1e-300
    problem = _Problem(design, reduced, weight, n_rows, floor, known_noise, frozen, like)
    if level_change < np.inf and len(y) < _FEW_ROWS:
        problem.slack = 0.01
    variances = start or Variances.guess(design)
    free = np.ones(len(variances.flat), bool) if given is None else np.isnan(given.flat)
    if given is not None:
        variances = variances.like(np.where(free, variances.flat, given.flat.clip(1e-30, 1e12)))
    watched = (np.arange(len(free)) >= len(free) - len(design.n_levels)) & (level_change < np.inf)
    state, pace, last = problem.solve(variances), np.ones(len(variances.flat)), None
    for _ in range(steps):
        step, dof = state.step()
        step *= free
        if last is not None:
            # The update converges linearly, so two steps show how far there is still to go.
            ratio = np.divide(step, last, out=np.zeros_like(step), where=last != 0)
            pace = np.clip(pace / np.maximum(1 - ratio, 0.5), 1, np.where(watched, 30, 6))
        moved = np.clip(variances.flat * np.exp(np.clip(pace * step, -3, 3)), _LOWEST, _HIGHEST)
        moved = np.where(free, moved, variances.flat)
        change = np.log(moved / variances.flat)
        # A variance of few degrees of freedom can be far off at next to no cost in deviance.
        if (
            dof @ (step * change) < enough
            and (np.abs(change)[watched & (dof > 0.02)] < level_change).all()
        ):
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
        like.effect_variance if like else state.effect_variance(),
        float(state.dof.sum()) + intercept if steps else np.nan,
        problem.information,
        state.row_variance() if row_variance else None,
        state.step() if row_variance else None,
        state.line_doubt() if line_doubt else None,
    )


@dataclass
class _Problem:
    """What stays the same while the variances change."""

    design: Design
    reduced: Reduced
    weight: Floats
    n_rows: float
    """Less one for a free intercept."""
    floor: float
    """Keeps the noise positive on noiseless data."""
    known_noise: bool
    frozen: bool
    like: Joint | None

    def __post_init__(self) -> None:
        design = self.design
        self.block = np.concatenate([np.zeros(design.lines.shape[1] - 1, int), 1 + design.blocks])
        self.grouping = np.repeat(np.arange(len(design.n_levels)), design.n_levels)
        n_rows = np.count_nonzero(self.weight)
        few = min(max(2, 3e4 / n_rows), 8) if self.like else max(16, 3e5 / n_rows)
        self.probes, self.exact = _probes(design, few)
        # Among so many levels, the few degrees of freedom of the curves change little.
        costly = self.probes.size * design.width > _PROBE_WORK
        self.probed_width = design.lines.shape[1] if costly else design.width
        self.slack = 1.0
        """A factor on the tolerances of the solves that tuning reads."""
        self.information = self.like.information if self.like else None

    def solve(self, variances: Variances, earlier: "_State | None" = None) -> "_State":
        penalty = np.append(0, 1 / variances.shared[self.block]) + self.frozen * 1e30
        eliminated = Eliminated(self.reduced, variances.own)
        system = System(eliminated, penalty, 1 / variances.levels[self.grouping])
        if len(self.probes) and self.information is None:
            self.information = eliminated.level_information
        return _State(self, variances, system, earlier)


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
        level = np.arange(n)
        signs = generator.choice([-1.0, 1.0], n)
        result[design.level_starts[g] + level, firsts[g] + level % counts[g]] = signs
    return result, np.repeat(exact, design.n_levels)


class _State:
    """The solution under some variances."""

    def __init__(
        self, problem: _Problem, variances: Variances, system: System, earlier: "_State | None"
    ) -> None:
        self.problem, self.variances, self.system = problem, variances, system
        self.effects: Floats = earlier.effects if earlier else np.zeros(len(problem.probes))
        self._probe_start = earlier.probed.value if earlier else np.zeros_like(problem.probes)
        self.refine(_TUNING_TOLERANCE * problem.slack)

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
            _PROBE_TOLERANCE * problem.slack,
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
            pull = np.einsum("bjk,bk->bj", inverse, stack.of(self.target.left)[..., 0])
            rows = stack.of(eliminated.reduced.pseudo)[..., : design.n_own]
            self.own[stack.tasks] = np.einsum("bk,bkp->bp", pull, rows) * self.variances.own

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
            image += self.system.level_penalty * effects - eliminated.level_cross @ (2 * shared)
            total += effects @ image
        total = max(total, problem.floor)
        if dof is None or dof > problem.n_rows - 1:
            return float(total / max(problem.n_rows, 1))
        residual = max(total - (self.energy / self.variances.flat).sum(), problem.floor)
        return float(residual / (problem.n_rows - dof))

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
            signs = np.random.default_rng(0).choice([-1.0, 1.0], (len(spread), _SKETCH_COLUMNS))
            spread = spread @ signs / np.sqrt(_SKETCH_COLUMNS)
        # The doubt about the shared part and the levels, as it shows on the pseudo-rows.
        left = right = pseudo[:, :-1] @ spread
        if len(self.effects):
            probed = system.fit_levels(problem.probes, problem.probed_width)
            solved = system.fit_levels(self.probed.value, problem.probed_width)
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

    def line_doubt(self) -> Floats:
        system, size = self.system, self.problem.design.lines.shape[1]
        own, rest = system.spread[:size, :size], system.spread[:size, size:]
        if (information := self.problem.information) is None:
            return rest @ rest.T
        sides = system.eliminated.level_cross[:, :size] @ own @ own.T
        solved = system.solve_levels(sides, 0 * sides, information, 3 * _PROBE_TOLERANCE, size)
        return rest @ rest.T + sides.T @ solved.value

    def row_variance(self) -> Floats:
        """(n,) exact without levels.

        Each level adds what it would were the others known, and one factor on those odds makes the
        leverages sum to the degrees of freedom.
        """
        problem, eliminated = self.problem, self.system.eliminated
        design, basis, root = problem.design, problem.reduced.basis, np.sqrt(problem.weight)
        own = basis.multiply(eliminated.absorbing @ basis).sum(axis=0)
        table = np.hstack([design.lines, design.curves]) * root[:, None]
        table -= basis.T @ eliminated.absorbed(problem.reduced.pseudo)[:, :-1]
        leverage = own + np.square(table @ self.system.spread).sum(axis=1)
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
