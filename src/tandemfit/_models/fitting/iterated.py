"""Lines under any other loss: working rows are solved and improved in turn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.passes import InMemory, RowSource, gather, mapped
from tandemfit._engine.priors import prior_variance
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics
from tandemfit._engine.tuning import Penalties
from tandemfit._errors import TandemfitError
from tandemfit._families.family import Family
from tandemfit._families.intervals.residuals import TaskNoise
from tandemfit._families.sites import Normal, Sites
from tandemfit._models.fitted.lines import Lines, WorkingLines
from tandemfit._models.fitting.folds import Folds
from tandemfit._models.fitting.group import Group, JointStart, LinesFit, drops_slopes, targets_of
from tandemfit._models.fitting.held_out import RowPredictions, View, view_of
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.share_within import gathered
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._models.fitting.terms.passes import fold_statistics
from tandemfit._models.fitting.weighing import RowWeights, judge_if_suspect, with_weights
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._solving.lines import LinePosterior, LineSolver
from tandemfit._solving.loop import ROUGH, Settled, iterate, settle
from tandemfit._solving.working import Beliefs, Kept, Linearised, Streamed, guessed, mean_at, start
from tandemfit._sources.source import Source
from tandemfit._sources.weight_unit import as_observations
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Variances
from tandemfit._uncertainty.assessment import MODEL, Assessment

_ROUGH_SWEEPS, _ROUGH_TUNING = 6, 0.5
_PILOT_ROWS, _DISPERSION_STEPS = 20_000, 12
_SEPARATE = Penalties(shared=np.inf, intercept=1 / 9)
"""A task with one class has no finite intercept of its own, so it gets a wide prior."""


@dataclass(frozen=True, kw_only=True)
class IteratedGroup(Group):
    rows: RowSource
    sample: Rows
    pooled: Settled[LinePosterior]
    """One model for the sample's rows, which starts the others."""

    @staticmethod
    def summarize(source: Source, method: Method) -> list[Statistics]:
        """Nothing: the statistics that count are those of the working rows."""
        return []

    @classmethod
    def weighed(
        cls,
        source: Source,
        method: Method,
        code: int,
        tasks: Ints,
        rows: RowSource | None,
        cells: list[Statistics],
    ) -> "IteratedGroup":
        assert rows is not None
        schema, targets, rows = source.schema, targets_of(source), gathered(source, rows)
        given = [p is not None for p in vars(method.penalties(schema, tasks)).values()]
        if any(given) and schema.layout.has_terms:
            raise TandemfitError(
                "For classes and counts, random_intercepts and curves are tuned together with the "
                "tasks' lines, so no penalty can be given. Leave the alpha arguments at 'auto'."
            )
        if isinstance(rows, InMemory):
            n_repeats = float(rows.rows.repeats.sum())
            rows = rows if any(given) else InMemory(as_observations(rows.rows))
            count = np.bincount(rows.rows.task, rows.rows.count, len(tasks)) * 1.0
            share = 1 if rows.n_rows <= 2 * _PILOT_ROWS else _PILOT_ROWS / rows.n_rows
        else:
            count = source.statistics().count[tasks]
            n_repeats = float(count.sum())
            share = _PILOT_ROWS / source.n_rows * source.statistics().count.sum() / count.sum()

        def begin(rows: RowSource) -> tuple[Rows, Family]:
            sample = gather(rows, share)
            known = rows.rows if isinstance(rows, InMemory) else sample
            return sample, schema.family.start(targets, known, float(count.sum()))

        sample, family = begin(rows)
        judge, outliers = judge_if_suspect(source, method, family, rows, sample, len(tasks))
        if judge is not None:
            weights = RowWeights(judge, family, schema.n_features)
            rows, outliers = with_weights(source, rows, weights, outliers)
            sample, family = begin(rows)
        passes = isinstance(rows, InMemory) or judge is not None
        scaling = method.scaling(
            fold_statistics(rows, len(tasks), 0)[0] if passes else source.statistics().take(tasks)
        )
        centre = np.append(scaling.centre[: schema.n_features], family.level * method.intercept)
        scaling, pooling = (
            replace(scaling, centre=centre, known_noise=True),
            family.for_pooling(sample),
        )
        solver = LineSolver(scaling, 1, Penalties(), False, family.coupled, None, _ROUGH_TUNING)
        pooled = iterate(
            guessed(sample, pooling, family.level), pooling, solver, ROUGH, _ROUGH_SWEEPS
        )
        # A cavity holds a row out for nothing, so folds are refitted only on request.
        folds = Folds.of_rows(source, rows) if schema.roles.asks_for_folds else Folds.none()
        return cls(
            source=source,
            method=method,
            codes=[code],
            tasks=tasks,
            family=replace(family, averaged=not all(given)),
            folds=folds,
            rows=rows,
            count=count,
            scaling=scaling,
            task_weight=np.ones(len(tasks)),
            outliers=outliers,
            sample=sample,
            pooled=pooled,
            n_repeats=n_repeats,
        )

    def _solver(self, penalties: Penalties, *, diagonal: bool = False) -> LineSolver:
        return LineSolver(self.scaling, len(self.count), penalties, diagonal, self.family.coupled)

    def _start(self, rows: RowSource) -> Kept | Streamed:
        latents = self.pooled.latents
        variance = self.family.first_variance(self.sample, mean_at(latents, self.sample))
        return start(rows, Linearised(self.family, latents, False, variance))

    def start_joint(self, rows: Rows) -> JointStart:
        """The lines alone are cheap. They give a start, and show whether tasks need slopes."""
        allowed, working = not drops_slopes(self.source, self.method), self._start(InMemory(rows))
        assert isinstance(working, Kept)
        solver = self._solver(Penalties() if allowed else Penalties(task=np.inf))
        # Until a count's dispersion has settled, it hides the slopes.
        lines = iterate(working, self.family, solver, 0.1, 2 + 6 * self.family.learns)
        vary = bool(self.schema.layout.curved) or any(own.slopes_vary for own in lines.latents)
        family, first = working.improve(lines.family, lines.latents), partial(_first, lines.latents)
        return JointStart(replace(working, posterior=None), family, allowed and vary, first)

    def fit_lines(self, joint: JointFit | None) -> LinesFit:
        model: Settled[Any]
        if joint is None:
            solver = self._solver(self.penalties, diagonal=self.method.chooses_form)
            model = settle(self._start(self.rows), self.family, solver)
            rows, lines, refits = self.rows, model.latents, model.refits(self.folds.held)
        else:
            model, rows, refits = joint.model, InMemory(joint.rows), joint.refits
            lines = joint.lines if joint.is_final else self._lines_given(joint)
        family = model.family if model.family.averaged else self._with_dispersion(model)
        views = [view_of(model, refits), *self._baselines(rows, model)]
        predictions = RowPredictions(rows, views, family, self.count, bool(refits))
        kept = partial(_lines, lines, self._new_task_loss(family, lines, joint))
        fit = LinesFit(family, predictions, None, kept)
        return fit if joint is None else replace(fit, terms=joint.as_terms())

    def _baselines(self, rows: RowSource, model: Settled[Any]) -> list[View]:
        """One pooled fit, and separate fits."""
        fits = [self.pooled] * 2
        if not (isinstance(rows, InMemory) and self.sample is rows.rows):
            # From so near, one Newton step on all the rows is enough.
            family, latents = self.pooled.family.frozen(), self.pooled.latents
            working = start(rows, Linearised(family, latents, False, 0 * family.level))
            fits = [iterate(working, family, self.pooled.solver, 0, 1, latents)] * 2
        if len(self.count) > 1:
            solver = replace(self._solver(_SEPARATE), tolerance=_ROUGH_TUNING)
            working, family = model.working.outside(None), model.family.frozen()
            fits[1] = iterate(working, family, solver, ROUGH, _ROUGH_SWEEPS)
        return [view_of(fit, fit.refits(self.folds.held)) for fit in fits]

    def _with_dispersion(self, fit: Settled[Any]) -> Family:
        """Given penalties ask for the plain likelihood, but intervals still need the variance."""
        beliefs, family = fit.working.beliefs(fit.latents), replace(self.family, averaged=True)
        for _ in range(_DISPERSION_STEPS * family.learns):
            on_rows = partial(_evidence, family, beliefs)
            family = family.stepped(self.rows.reduce(on_rows, partial(np.sum, axis=0)))
        return replace(family, averaged=False)

    def _lines_given(self, joint: JointFit) -> list[LinePosterior]:
        """From all the rows. The prior stays, since known terms would make the tasks look alike."""
        family, rows = joint.model.family.frozen(), mapped(self.rows, joint.offsets(1).added_to)
        solver = replace(self._solver(Penalties()), prior=joint.lines[0].solution.prior)
        return settle(start(rows, Linearised(family, joint.lines, False)), family, solver).latents

    def _new_task_loss(
        self, family: Family, lines: Sequence[LinePosterior], joint: JointFit | None
    ) -> Floats:
        """(K,) were each row's task unseen; NaN if there is no other."""
        rows, n_tasks = self.sample, len(self.count)
        added: Floats | float = 0.0
        if n_tasks < 2:
            return np.full(len(lines), np.nan)
        if joint is not None:
            # A level that only one task has would be unseen too, and so would the task's bends.
            if (intercepts := joint.levels[0]) is not None and rows.level is not None:
                level = np.where(joint.levels_within_tasks(rows) < 0, rows.level, -1)
                rows, added = replace(rows, level=level), intercepts.variance(level)
            rows = replace(joint.offsets(1), bends=None).added_to(rows)
            added = added + joint.new_task_variance
        design, means, variances = self.scaling.design(rows.x), [], []
        for own in lines:
            shared = own.solution.shared
            population = design @ shared.coef[:, 0] + own.factors.scaling.centre[-1]
            # A task drew the population towards itself, by its share of all the tasks.
            means.append(population - (own.mean(rows) - population) / (n_tasks - 1))
            variances.append(prior_variance(own.solution.prior, design))
            variances[-1] += shared.variance_of(design[None])[0]
        belief = Normal(np.column_stack(means), np.column_stack(variances) + added)
        loss = family.loss(family.actual(rows.y), family.predicted(rows, belief))
        return np.asarray(np.average(loss, axis=0, weights=rows.count))


def _first(lines: Sequence[LinePosterior], design: Design) -> list[Variances]:
    first, size = [], design.lines.shape[1]
    for own in lines:
        guess, prior = Variances.guess(design), own.solution.prior.covariance(size)
        guess.own[:size] = np.maximum(prior.matrix[: len(guess.own)], guess.own[:size] / 10)
        guess.shared[0] = max(own.solution.shared.variance, guess.shared[0] / 10)
        first.append(guess)
    return first


def _evidence(family: Family, beliefs: Beliefs, rows: Rows) -> Floats:
    left_out = beliefs(rows)[1]
    return family.evidence(rows, left_out, family.sites(rows, left_out, Sites.none()))


def _lines(
    lines: Sequence[LinePosterior], new_task: Floats, _: TaskNoise | None, errors: Assessment
) -> tuple[Lines, ...]:
    # The loss on new tasks rests on a fit to all of them, so it can come out too low.
    known = errors.squares[:, MODEL].sum() / max(errors.count.sum(), 1e-300)
    new_task, n_tasks = (
        new_task * np.maximum(known / (new_task.sum() + 1e-300), 1),
        len(errors.count),
    )
    return tuple(
        WorkingLines(
            statistics=own.statistics,
            scaling=own.factors.scaling,
            weights=TaskWeights.equal(n_tasks),
            reference=own.solution,
            other_rule=None,
            coef=own.factors.scaling.to_user(own.coef),
            population=own.factors.scaling.to_user(own.solution.population),
            noise=np.ones((n_tasks, 1)),
            noise_prior=NoisePrior(np.ones(1), np.ones(1)),
            scored=errors.count > 0,
            chosen_error=new_task[k : k + 1],
            factored=own.factors,
        )
        for k, own in enumerate(lines)
    )
