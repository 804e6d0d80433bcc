"""One group's joint model of lines, intercepts and curves: on a sample, if the rows are many."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.folds import merge_copies
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import Mapped, gather
from tandemfit._engine.priors import Covariance
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import solve
from tandemfit._engine.statistics import summarize
from tandemfit._engine.tuning import Penalties
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.terms import Intercepts, Terms
from tandemfit._models.fitting.folds import Folds
from tandemfit._models.fitting.group import Group
from tandemfit._models.fitting.terms.design import SAMPLE_CELLS, TermDesign, design_of, sample_share
from tandemfit._models.fitting.terms.passes import Offsets, compress, times_task_weight
from tandemfit._solving.joint import JointPosterior, JointSolver
from tandemfit._solving.lines import LinePosterior, column_scaling
from tandemfit._solving.loop import FOR_PREDICTING, TOLERANCE, Settled, settle
from tandemfit._solving.working import Kept, belief_at, held_in, row_weight
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Joint, Variances
from tandemfit._terms.posterior import Problem
from tandemfit._terms.tuning import Stopping, tune

_GROSS = 0.03


@dataclass(frozen=True)
class JointFit:
    """Split 0 is all the sample's rows, and split i lacks the i-th fold that is held out."""

    group: Group
    terms: TermDesign
    complete: bool
    """Whether the sample is all the rows."""
    model: Settled[JointPosterior]
    refits: dict[int, Settled[JointPosterior]]
    splits: list[list[Joint]]
    """For each split, each predictor's fit."""
    levels: list[Intercepts | None]
    """For each split, across all the groups."""

    @classmethod
    def of(cls, group: Group) -> "JointFit":
        """Still without ``levels``."""
        assert group.rows is not None
        share = sample_share(group.source, group.count)
        rows, layout = gather(group.rows, share), group.schema.layout
        unnamed = bool(layout.curved) or layout.inferred.issuperset(layout.groupings)
        merged = _without_copies(group, rows) if unnamed else None
        rows = merged or rows
        weight = _task_weight(group)
        start = group.start_joint(times_task_weight(weight, rows))
        terms = TermDesign.of(
            group.schema, rows, start.working, group.scaling, weight, start.slopes
        )
        terms = replace(terms, seldom_read=start.family.squared_loss and not group.folds.asked)
        design = terms.design
        if share < 1 or group.schema.n_groups > 1:
            design = design.with_present_levels()
        first, given = start.variances(design), _given(design, group.penalties)
        if terms.shapes is not None:
            first = terms.shapes.variances(design, first, start.working.sites.response.shape[1])
        solver = JointSolver(
            *(design, start.family, first),
            given=given,
            only_predicts=unnamed,
            has_copies=bool(merged),
            folds_are_random=not group.folds.asked,
        )
        model = settle(
            start.working, start.family, solver, FOR_PREDICTING if layout.curved else TOLERANCE
        )
        refits = model.refits(group.folds.held, map if terms.is_large else parallel_map)
        splits = [[terms.straightened(p.fit) for p in s.latents] for s in (model, *refits.values())]
        return cls(group, terms, share >= 1, model, refits, splits, [None] * len(splits))

    @property
    def rows(self) -> Rows:
        return self.terms.rows

    @property
    def folds(self) -> Folds:
        return self.group.folds

    @cached_property
    def holds(self) -> list[Bools]:
        """(n,) the rows that each later split lacks."""
        return [held_in(self.rows, fold) for fold in self.folds.held]

    @property
    def is_final(self) -> bool:
        """Whether no other rows have a say in its terms."""
        schema = self.group.schema
        return self.complete and not (schema.levels and schema.n_groups > 1)

    @cached_property
    def shared_curves(self) -> Floats:
        """(splits, K, n)"""
        design = self.terms.design
        coef = np.array(
            [[fit.shared[design.lines.shape[1] :] for fit in own] for own in self.splits]
        )
        found = design.curves @ np.concatenate(coef).T
        return found.T.reshape(*coef.shape[:2], len(found))

    def common(self, i: int, k: int) -> Floats:
        """(n,) split i's shared line and curves, for predictor k."""
        lines = self.terms.design.lines
        return lines @ self.splits[i][k].shared[: lines.shape[1]] + self.shared_curves[i, k]

    def terms_at(self, i: int, held: Bools | slice = slice(None)) -> Normal:
        """(n, K) split i's curves and intercepts on some rows, with the intercepts' variance."""
        bends = np.array([fit.bends(self.terms.design) for fit in self.splits[i]])
        mean = (self.shared_curves[i] + bends).T[held]
        if (intercepts := self.levels[i]) is None or self.rows.level is None:
            return Normal(mean, np.zeros_like(mean))
        level = self.rows.level[held]
        return Normal(mean + intercepts.predict(level), intercepts.variance(level))

    def offsets(self, n_splits: int, *, levels: bool = True) -> Offsets:
        """The terms of the first splits, side by side."""
        found = [own for own in self.levels[:n_splits] if own is not None and levels]
        joined = replace(found[0], effects=np.hstack([v.effects for v in found])) if found else None
        if self.terms.basis is None:
            return Offsets(intercepts=joined)
        size = self.group.schema.n_features + 1
        fits = [fit for split in self.splits[:n_splits] for fit in split]
        coef = np.stack([fit.shared[size:] for fit in fits], axis=-1)
        bends = np.stack([fit.own[:, size:] for fit in fits], axis=-1)
        return Offsets(self.terms.basis, coef, bends, joined)

    def levels_within_tasks(self, rows: Rows) -> Ints:
        """(n, G) the rows' levels that only one task has, and so a new task would lack; else -1."""
        assert rows.level is not None
        level = rows.level.copy()
        for code in level.T:
            owner = np.zeros(code.max() + 2, np.intp)
            owner[code] = rows.task
            code[np.bincount(code + 1, owner[code] != rows.task)[code + 1] > 0] = -1
        return level

    @cached_property
    def new_task_variance(self) -> Floats:
        """(K,) what the curves add to the error on an unseen task."""
        return np.array([*map(self.terms.new_task_variance, self.splits[0])])

    @cached_property
    def lines(self) -> list[LinePosterior]:
        """Each predictor's, with the posterior that they would have were the terms known."""
        working, rows, found = self.model.working, self.rows, []
        assert isinstance(working, Kept)
        for k, (latent, fit) in enumerate(zip(self.model.latents, self.splits[0], strict=True)):
            scaling, size = column_scaling(self.terms.scaling, k), latent.design.lines.shape[1]
            left = working.sites.response[:, k] - fit.terms(latent.design)
            weight, plain = row_weight(rows, working.sites, k), replace(rows, y=left[:, None])
            statistics = summarize(plain, self.terms.n_tasks, weight)
            factors, own = factorize(statistics, scaling), fit.variances.own[:size]
            prior = Covariance(np.pad(own, (0, size - len(own))))
            solution = solve(factors, prior, 1 / fit.variances.shared[0])
            level = scaling.centre[-1] * (np.arange(size) == 0)
            shared = replace(solution.shared, coef=(fit.shared[:size] - level)[:, None])
            coef = (fit.coef(latent.design) - level)[..., None]
            found.append(LinePosterior(statistics, factors, replace(solution, shared=shared), coef))
        return found

    @cached_property
    def line_variance_of_rows(self) -> Floats:
        """(n, K)"""
        return belief_at(self.lines, self.rows).variance

    def as_terms(self) -> Terms:
        """The intercepts, and what not knowing the terms adds to the lines' errors."""
        latents, intercepts, rows = self.model.latents, self.levels[0], self.rows
        if latents[0].row_variance is None:
            added = np.stack([*map(self.terms.line_variance, latents)], axis=-1)
            share = rows.repeats.sum() / self.group.count.sum()
            return Terms(intercepts, line_variance=share * added[None])
        left = belief_at(latents, rows).variance - self.line_variance_of_rows
        left -= 0 if intercepts is None else intercepts.variance(rows.level)
        left = np.average(left, axis=0, weights=np.column_stack([p.weight for p in latents]))
        return Terms(intercepts, row_variance=left.clip(0) * self.is_final)

    def with_all_rows(self) -> "JointFit":
        """One pass: learn the curves from all the rows, where their sums suffice and have room."""
        group, terms, room = self.group, self.terms, SAMPLE_CELLS // 4
        width, first = terms.design.width, self.splits[0]
        size = np.minimum(group.count, terms.design.n_own).sum() * width * len(first)
        if self.complete or terms.basis is None or size > room or not group.family.squared_loss:
            return self
        assert group.rows is not None
        build = partial(design_of, terms.scaling, terms.n_tasks, (), terms.basis, terms.slopes)
        # Centred targets keep their digits in the sums of squares.
        centre, n_rows = terms.scaling.centre[group.schema.n_features :], float(group.count.sum())
        rows = Mapped(group.rows, partial(times_task_weight, _task_weight(group)))
        left, fits = Mapped(rows, Offsets(intercepts=self.levels[0], centre=centre).left_of), []
        for before, own, mean in zip(
            first, compress(left, build, room // width), centre, strict=True
        ):
            problem = Problem(own.design, own.y, np.ones(len(own.y)), n_rows, within=own.within)
            start, stopping = (
                replace(before.variances, levels=np.zeros(0)),
                Stopping(max(0.3, 1e-5 * n_rows)),
            )
            fit = tune(problem, start, stopping, _given(own.design, group.penalties)).fit(
                0, tuned=True
            )
            fit.shared[0] += mean
            fits.append(terms.straightened(fit))
        return replace(self, splits=[fits, *self.splits[1:]])


def _without_copies(group: Group, rows: Rows) -> Rows | None:
    """Curves can pass through a row whose copies vouch for it; ``None`` if it has no such copies.

    Where the family fixes the noise, the weights are scaled to their effective number of rows.
    """
    if group.family.squared_loss:
        return merge_copies(rows)
    exposures = group.family.takes_exposure and (rows.y % 1).any()
    if exposures or not group.schema.layout.curved or (merged := merge_copies(rows)) is None:
        return None
    size = merged.repeats @ merged.repeats / merged.repeats.sum()
    return replace(merged, count=merged.repeats / size) if size > 1 else merged


def _task_weight(group: Group) -> Floats:
    """(T,) A line takes a task's curve for noise, so for curves only gross noise counts."""
    weight = group.task_weight
    if not group.schema.layout.curved:
        return weight
    return np.minimum(np.maximum(weight, np.square(weight / _GROSS)), 1)


def _given(design: Design, penalties: Penalties) -> Variances:
    """The variances that the estimator's penalties fix; NaN for the others."""
    guess = Variances.guess(design)
    given, size = guess.like(guess.flat * np.nan), design.lines.shape[1]
    for place, penalty in [
        (given.own[:1], penalties.intercept),
        (given.own[1:size], penalties.task),
        (given.shared[:1], penalties.shared),
    ]:
        if penalty is not None:
            place[:] = 1 / max(float(np.median(penalty)), 1e-12)
    return given
