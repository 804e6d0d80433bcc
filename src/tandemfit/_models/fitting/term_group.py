"""One ``share_within`` group in a fit with terms: its joint fits, and then its lines and trees.

The joint model settles the terms, on all the rows and again without each fold. The estimator then
learns the tasks' lines in its own way from what those terms leave, so that every kind of sharing
works with them. Trees come last, and learn from the held-out predictions.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from tandemfit._engine import posterior
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import factorize
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import RowSource
from tandemfit._engine.priors import Covariance, Isotropic, Prior
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import solve
from tandemfit._engine.statistics import Statistics, merge, sum_by, summarize
from tandemfit._engine.tuning import Penalties
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.rules import Blend
from tandemfit._models.fitted.terms import Curves, Intercepts, tree_features
from tandemfit._models.fitting import term_passes
from tandemfit._models.fitting.assessing import gain_from_all_rows
from tandemfit._models.fitting.fit import Method, Weighed, split_training, weigh
from tandemfit._models.fitting.term_design import (
    SAMPLE_CELLS,
    TermDesign,
    counts_of,
    design_of,
    learns_slopes,
    sample_share,
)
from tandemfit._models.fitting.term_errors import HeldOut, assess_terms
from tandemfit._models.fitting.term_passes import Mapped, Offsets
from tandemfit._models.fitting.training import Fit, Learned, Split, Training
from tandemfit._robust.judging import RowJudge
from tandemfit._sources.source import Source
from tandemfit._terms.boosting import MANY_ROWS, Seen, grow
from tandemfit._terms.design import Design
from tandemfit._terms.joint import MOST_STEPS, Joint, Variances, fit_joint
from tandemfit._uncertainty.assessment import MODEL

_NEGLIGIBLE = 5e-4
"""Tuning for prediction stops once a step would save less than this share of the error."""
_ROWS_A_VARIANCE = 2000
"""With so many, the folds keep the variances of all rows, which flatters their error by 0.1%."""
_PARALLEL_CELLS = 15_000_000


@dataclass(frozen=True)
class RobustWeights:
    """Rows' weights, as a function that can be sent to them."""

    judge: RowJudge | None
    n_features: int
    """Of the features, the judge saw only the first so many."""
    by_task: Floats | None = None

    def __call__(self, rows: Rows) -> Floats:
        weight = np.ones(len(rows)) if self.by_task is None else self.by_task[rows.task]
        if self.judge is None or not len(rows):
            return weight
        return weight * self.judge.weigh(_first_features(self.n_features, rows))[-1].weight


def _first_features(n_features: int, rows: Rows) -> Rows:
    return replace(rows, x=rows.x[:, :n_features])


def _as_one_task(rows: Rows) -> Statistics:
    return summarize(replace(rows, task=np.zeros(len(rows), np.intp)), 1)


def fit_splits(
    design: Design,
    y: Floats,
    weight: Floats,
    count: Floats,
    holds: list[Bools],
    within: Floats | None = None,
    given: Variances | None = None,
) -> list[Joint]:
    """Fit all the rows, and then the rest of each of the ``holds``, tuning each on its own rows.

    With ``within``, y is (n, splits), and each row is a mean with that scatter (n, splits) about it.
    """

    def fit(i: int, whole: Joint | None) -> Joint:
        kept = ~holds[i - 1] if i else np.ones(len(y), bool)
        n_rows, extra = float(count @ kept), np.zeros((design.width + 1,) * 2)
        extra[-1, -1] = 0 if within is None else within[:, i] @ kept
        # The variances of intercepts are results in themselves; the rest only serve to predict.
        exact = not i and not design.curves.size
        return fit_joint(
            design,
            y if within is None else y[:, i],
            weight * kept,
            n_rows=n_rows,
            within=extra,
            start=whole and whole.variances,
            steps=0
            if whole and n_rows > _ROWS_A_VARIANCE * len(whole.variances.flat)
            else MOST_STEPS,
            like=whole,
            given=given,
            line_doubt=not i,
            enough=max(0.003, 1e-6 * n_rows) if exact else max(0.3, _NEGLIGIBLE * n_rows),
            tolerance=3e-3 if i else 1e-8 if exact else 1e-4,
        )

    whole = fit(0, None)
    each = parallel_map if design.curves.size < _PARALLEL_CELLS else map
    return [whole, *each(partial(fit, whole=whole), range(1, len(holds) + 1))]


class TermGroup:
    """Its tasks are numbered from 0. Split 0 is all the rows, and split i lacks ``folds[i - 1]``."""

    def __init__(
        self,
        source: Source,
        tasks: Ints,
        rows: RowSource,
        method: Method,
        penalties: Penalties,
        folds: Ints,
    ) -> None:
        schema = source.schema
        self.schema, self.tasks, self.source, self.method = schema, tasks, rows, method
        self.n_folds, self.folds, self.penalties = source.n_folds, folds.tolist(), penalties
        self.slopes = not method.blends or learns_slopes(
            source.n_rows, schema.n_tasks, schema.n_features
        )
        weighed, scaling = self._weigh(source)
        self.weights, self.wild, self.count = weighed.weights, weighed.wild, weighed.whole.count
        self.weigh = RobustWeights(weighed.judge, schema.n_features * self.slopes)

        share = sample_share(source)
        self.rows, self.complete = term_passes.gather(rows, share), share >= 1
        if not len(self.rows):
            self.rows, self.complete = term_passes.gather(rows), True
        self.row_weight = self.weigh(self.rows)
        # A fold that holds all of a group's rows leaves it nothing to learn from.
        self.holds = [own & ~own.all() for own in map(self.rows.in_fold, self.folds)]
        slopes = self.slopes and np.any(penalties.task != np.inf)
        self.terms = TermDesign.of(schema, self.rows, scaling, len(tasks), slopes=bool(slopes))
        self.baselines, self.separate_gain = self._baselines(weighed)
        self.fits = [self._fit(y) for y in self.rows.y.T]
        """For each target, each split's."""
        self.line_doubt = np.stack(
            [self.terms.line_doubt(fit) for fit in self.of_split(0)], axis=-1
        )
        self.line_doubt *= counts_of(self.rows).sum() / self.count.sum()

    def _weigh(self, source: Source) -> tuple[Weighed, Scaling]:
        schema, own = self.schema, self.schema.n_groups > 1
        if self.slopes:
            cells = [cell.take(self.tasks) if own else cell for cell in source.fold_statistics()]
            weighed = weigh(cells, self.n_folds, self.source, schema.bounds, self.method)
            return weighed, weighed.plain.scaling
        # Where tasks have only their levels, those judge the rows well enough.
        bare = Mapped(self.source, partial(_first_features, 0))
        cells = term_passes.fold_statistics(
            bare, RobustWeights(None, 0), Offsets(), len(self.tasks), self.n_folds
        )
        weighed = weigh(cells, self.n_folds, bare, schema.bounds[:, :0], self.method)
        wild = weighed.wild._replace(by_feature=np.zeros(schema.n_features))
        return weighed._replace(wild=wild), self.method.scaling(
            self.source.reduce(_as_one_task, merge)
        )

    def _baselines(self, weighed: Weighed) -> tuple[Floats, Floats]:
        """(n, 2, q) the held-out predictions of one pooled line and of separate ones, without terms."""
        raw = split_training(self.tasks, self.n_folds, self.source, weighed)
        rows, found = self.rows, np.zeros((len(self.rows), 2, self.rows.y.shape[1]))
        for i, split in enumerate(raw.splits[1:], 1):
            held = rows.in_fold(split.fold)
            x, task = rows.x[held, : split.plain.n_features], rows.task[held]
            for k, fits in enumerate([raw.pooled, raw.separate]):
                coef = split.plain.scaling.to_user(fits[i].coef)
                found[held, k] = posterior.linear_prediction(x, task, coef)
        if not self.slopes:
            one = design_of(
                replace(rows, task=0 * rows.task), self.terms.scaling, 1, (), None, False
            )
            for j, y in enumerate(rows.y.T):
                lines = fit_splits(
                    one, y, counts_of(rows) * self.row_weight, counts_of(rows), self.holds
                )
                for held, fit in zip(self.holds, lines[1:], strict=True):
                    found[held, 0, j] = one.lines[held] @ fit.shared
        return found, gain_from_all_rows(raw.separate) if len(raw.splits) > 1 else np.ones(
            len(self.tasks)
        )

    @cached_property
    def _weight(self) -> Floats:
        return counts_of(self.rows) * self.row_weight * self.weights.weight[self.rows.task]

    @property
    def has_all_levels(self) -> bool:
        return self.complete and self.schema.n_groups == 1

    def _fit(self, y: Floats) -> list[Joint]:
        design = self.terms.design
        if design.n_levels and not self.has_all_levels:
            found = [np.unique(np.append(code, -1), return_inverse=True) for code in design.level.T]
            level = np.column_stack([code[:-1] - 1 for _, code in found])
            design = replace(
                design, level=level, n_levels=tuple(max(len(v) - 1, 1) for v, _ in found)
            )
        fits = fit_splits(
            design, y, self._weight, counts_of(self.rows), self.holds, given=self._given(design)
        )
        return [*map(self.terms.shaper.straighten, fits)] if self.terms.basis else fits

    def _given(self, design: Design) -> Variances:
        """The variances that the estimator's penalties fix; NaN for the others."""
        guess = Variances.guess(design)
        given, size = guess.like(guess.flat * np.nan), design.lines.shape[1]
        penalties = self.penalties
        for place, penalty in [
            (given.own[:1], penalties.intercept),
            (given.own[1:size], penalties.task),
            (given.shared[:1], penalties.shared),
        ]:
            if penalty is not None:
                place[:] = 1 / max(np.median(penalty), 1e-12)
        return given

    def of_split(self, i: int) -> list[Joint]:
        return [fits[i] for fits in self.fits]

    @property
    def _side_by_side(self) -> list[Joint]:
        return [fit for i in range(len(self.folds) + 1) for fit in self.of_split(i)]

    def offsets(self, intercepts: Intercepts | None, *, whole: bool = False) -> Offsets:
        """The terms of all splits, or of the ``whole``. The ``intercepts`` must match."""
        if self.terms.basis is None:
            return Offsets(intercepts=intercepts)
        size, fits = self.schema.n_features + 1, self.of_split(0) if whole else self._side_by_side
        coef = np.stack([fit.shared[size:] for fit in fits], axis=-1)
        own = np.stack([fit.own[:, size:] for fit in fits], axis=-1)
        return Offsets(self.terms.basis, coef, own, intercepts)

    def _lines(self, fit: Joint, *, intercepts: bool = True) -> Floats:
        """(T, 1 + d) the joint model's, in the user's units."""
        coef, scaling = fit.coef(self.terms.design), self.terms.scaling
        slopes = coef[:, 1:] * scaling.gain
        level = coef[:, 0] if intercepts else fit.shared[0]
        return np.column_stack([level - slopes @ scaling.centre[: len(scaling.gain)], slopes])

    def cells(self) -> term_passes.Cells:
        """One pass: what is left for the intercepts of tasks and levels, with the schema's tasks."""
        lines = np.stack(
            [self._lines(fit, intercepts=False) for fit in self._side_by_side], axis=-1
        )
        weigh = replace(self.weigh, by_task=self.weights.weight)
        found = term_passes.cells(self.source, weigh, self.offsets(None), lines)
        found.keys[:, 1] = self.tasks[found.keys[:, 1]]
        return found

    def refine_curves(self, intercepts: Intercepts | None) -> None:
        """One pass: learn the curves from all the rows, unless the tasks' sums would be too large."""
        terms, design = self.terms, self.terms.design
        size = np.minimum(self.count, design.n_own).sum() * design.width * len(self.fits)
        if self.complete or terms.basis is None or size > SAMPLE_CELLS / 4:
            return
        build = partial(
            design_of,
            scaling=terms.scaling,
            n_tasks=len(self.tasks),
            n_levels=(),
            basis=terms.basis,
            slopes=terms.slopes,
        )
        centre = terms.scaling.centre[self.schema.n_features :]
        # Centred targets keep their digits in the sums of squares.
        weigh, step = (
            replace(self.weigh, by_task=self.weights.weight),
            SAMPLE_CELLS // 4 // design.width,
        )
        n_rows = float(self.count.sum())
        found = term_passes.compress(
            self.source, weigh, Offsets(intercepts=intercepts, centre=centre), build, step
        )
        for fits, own, mean in zip(self.fits, found, centre, strict=True):
            start = replace(fits[0].variances, levels=np.zeros(0))
            settings = {
                "n_rows": n_rows,
                "within": own.within,
                "start": start,
                "given": self._given(own.design),
            }
            fit = fit_joint(
                own.design, own.y, np.ones(len(own.y)), enough=max(0.2, 1e-5 * n_rows), **settings
            )
            fit.shared[0] += mean
            fits[0] = terms.shaper.straighten(fit)

    def _prior(self, i: int) -> Prior:
        """The joint model's prior of the tasks' lines; over several targets, a geometric mean."""
        size = self.schema.n_features + 1
        own = np.exp(
            np.mean([np.log(fit.variances.own[:size]) for fit in self.of_split(i)], axis=0)
        )
        own[0] *= self.method.intercept and len(self.tasks) > 1
        return Covariance(own) if len(own) == size > 1 else Isotropic(0.0, float(own[0]))

    def _learn_lines(self, splits: list[Intercepts | None]) -> tuple[Training, Learned]:
        """One pass: the statistics of what each split's terms leave, and the estimator's lines."""
        q, n_folds = len(self.fits), self.n_folds * self.slopes
        joined = side_by_side(splits if self.slopes else splits[:1])
        offsets = self.offsets(joined, whole=not self.slopes)
        cells = term_passes.fold_statistics(
            self.source, self.weigh, offsets, len(self.tasks), n_folds
        )

        def of_split(i: int) -> list[Statistics]:
            return [term_passes.with_targets(cell, slice(i * q, i * q + q)) for cell in cells]

        whole = merge(of_split(0))
        plain = factorize(whole, self.method.scaling(whole))

        def split(i: int) -> Split:
            own, fold = of_split(i), self.folds[i - 1]
            train = factorize(merge(own[:fold] + own[fold + 1 :]), plain.scaling)
            return Split(
                self.weights.apply(train), train, factorize(own[fold], plain.scaling), fold
            )

        used = [i for i, held in enumerate(self.holds, 1) if self.slopes and held.any()]
        found = [Split(self.weights.apply(plain), plain), *parallel_map(split, used)]
        rows = Mapped(self.source, self.offsets(splits[0], whole=True).left_of)
        priors = [self._prior(i) for i in [0, *used]]
        training = Training(self.tasks, whole, found, rows, self.weights, self.wild, None, priors)
        if self.slopes:
            return training, self.method.learn(training, self.schema)
        fit = Fit.of(training.whole, solve(training.whole, priors[0], None))
        rule = Blend({"joint": 1.0}, {"joint": fit.solution}, fit.solution.population)
        note = "The tasks have too few rows for slopes of their own on so many features."
        return training, Learned(rule, [fit.coef], [fit], [note])

    def _held_lines(self, training: Training, learned: Learned) -> tuple[Floats, Floats]:
        """Each row's line (n, q) from the fit that left it out, and its leverage (n,) there."""
        rows, weight = self.rows, self.weights.weight
        lines, leverage = np.zeros_like(rows.y), np.zeros(len(rows))
        places = {split.fold: k for k, split in enumerate(training.splits)}
        for i, held in enumerate(self.holds, 1):
            x, task = rows.x[held], rows.task[held]
            if not self.slopes:
                for j, fit in enumerate(self.of_split(i)):
                    lines[held, j] = (
                        self.terms.design.lines[held] @ fit.shared[: x.shape[1] + 1]
                        + fit.own[task, 0]
                    )
                mass = sum_by(rows.task, self._weight * ~held, len(weight))[task]
                leverage[held] = weight[task] / (mass + 1 / self.fits[0][i].variances.own[0])
            elif held.any():
                k = places[self.folds[i - 1]]
                factors, solution = training.splits[k].train, learned.references[k].solution
                lines[held] = posterior.linear_prediction(
                    x, task, factors.scaling.to_user(learned.coefs[k])
                )
                design = factors.scaling.design(x)
                leverage[held] = weight[task] * posterior.fitted_variance(
                    factors, solution, design, task
                )
        return lines, leverage

    def finish(self, splits: list[Intercepts | None]) -> tuple[GroupFit, Curves | None]:
        """Learn the lines and the trees, given each split's intercepts, and assess the whole."""
        training, learned = self._learn_lines(splits)
        rows, count, scaling = self.rows, counts_of(self.rows), training.whole.scaling
        coef = scaling.to_user(learned.coefs[0])
        held, leverage = self._held_lines(training, learned)
        final, doubt = posterior.linear_prediction(rows.x, rows.task, coef), np.zeros_like(held)
        scored = np.any([np.zeros(len(rows), bool), *self.holds], axis=0)
        if splits[0] is not None and rows.level is not None:
            final += splits[0].predict(rows.level)
            for own, intercepts in zip(self.holds, splits[1:], strict=True):
                assert intercepts is not None
                held[own] += intercepts.predict(rows.level[own])
                doubt[own] = intercepts.variance(rows.level[own])
        curves = None
        if self.terms.basis is not None:
            curves, held, final = self._add_curves(held, final, scored, splits[0])

        errors = rows.y[:, None] - np.concatenate([held[:, None], self.baselines], axis=1)
        gains = np.ones((len(self.tasks), 3))
        if not self.schema.roles.asks_for_folds:
            gains[:, MODEL], gains[:, 2] = self._gain_from_all_rows(), self.separate_gain
        reference, statistics = learned.references[0].solution, training.statistics
        judged = HeldOut(rows, scored, self.row_weight, errors, leverage, doubt)
        likeliest = np.array([fit.noise for fit in self.of_split(0)])
        estimate, noise = assess_terms(judged, gains, statistics, likeliest)

        # The lines were fitted to what the terms left, in which the noise looks smaller than it is.
        weights = self.count * self.weights.weight
        level = weights @ noise / self.count.sum()
        honest = replace(reference, shared=replace(reference.shared, noise=level))
        population, new_error = learned.new_tasks or (learned.rule.population, None)
        mass, squares = (
            sum_by(rows.task, count, len(coef))[:, None],
            estimate.errors.squares[:, MODEL],
        )
        train = sum_by(rows.task, np.square(rows.y - final), len(coef), count * self.row_weight)
        scored_rows = estimate.errors.count[:, None]
        part = GroupFit(
            statistics=statistics,
            scaling=scaling,
            weights=self.weights,
            wild=self.wild.rows,
            rule=honest if learned.rule is reference else learned.rule,
            reference=honest,
            coef=coef,
            population=scaling.to_user(population),
            noise=noise,
            noise_prior=estimate.noise,
            train=np.divide(train, mass, out=noise.copy(), where=mass > 0),
            test=np.divide(
                squares, scored_rows, out=noise * (1 + leverage.mean()), where=scored_rows > 0
            ),
            method=estimate.method,
            errors=estimate.errors,
            widths=estimate.widths,
            notes=tuple(learned.notes),
            chosen_error=new_error,
        )
        vars(part)["factors"] = training.whole
        missed = self._missed_on_new_tasks(splits[0], curves) + np.maximum(
            level - reference.shared.noise, 0
        )
        part = replace(part, chosen_error=part.new_task_error + missed)
        vars(part)["factors"] = training.whole
        return part, curves

    def _missed_on_new_tasks(self, intercepts: Intercepts | None, curves: Curves | None) -> Floats:
        """(q,) what the terms took from these tasks, and would not know of a new one."""
        missed = np.zeros(len(self.fits)) if curves is None else curves.doubt
        if intercepts is None or self.rows.level is None:
            return missed
        task, count = self.rows.task, counts_of(self.rows)
        for code, effects in zip(
            self.rows.level.T + 1,
            intercepts.of_rows(intercepts.effects, self.rows.level),
            strict=True,
        ):
            owner = np.zeros(code.max() + 1, np.intp)
            owner[code] = task
            nested = np.bincount(code, owner[code] != task)[code] == 0
            missed = missed + (count * nested) @ np.square(effects) / count.sum()
        return missed

    def _gain_from_all_rows(self) -> float:
        """The error with all the rows over that with a fold's, by the random-matrix estimate."""
        count, ratios = counts_of(self.rows), []
        sizes = [count.sum(), *(count @ ~held for held in self.holds)]
        for whole, *folds in self.fits:
            pairs = zip([whole, *folds], sizes, strict=True)
            # A fold that kept the variances has the same noise, and about as many effects.
            errors = [
                whole.noise * n / max(n - whole.dof, 1)
                if np.isnan(fit.dof)
                else fit.noise * n / max(n - fit.dof, 1)
                for fit, n in pairs
            ]
            ratios += [errors[0] / np.mean(errors[1:])] if folds and self.complete else [1.0]
        return float(np.clip(np.mean(ratios), 0.6, 1))

    def _add_curves(
        self, held: Floats, final: Floats, scored: Bools, intercepts: Intercepts | None
    ) -> tuple[Curves, Floats, Floats]:
        """Add the curves and any trees to the ``held``-out and the ``final`` predictions (n, q)."""
        terms, rows, design = self.terms, self.rows, self.terms.design
        assert terms.basis is not None and rows.fold is not None
        size, count, full = design.lines.shape[1], counts_of(rows), len(rows) >= MANY_ROWS
        sizes = [
            self.count[rows.task],
            *(intercepts.of_rows(intercepts.rows, rows.level) if intercepts else ()),
        ]
        split = np.zeros(len(rows), np.intp)
        for i, own in enumerate(self.holds, 1):
            split[own] = i
        grown, added = [], np.zeros_like(held)
        for j, fits in enumerate(self.fits):
            shared = np.stack([fit.shared for fit in fits], axis=1)
            curve, line = design.curves @ shared[size:], design.lines @ shared[:size]
            own_coef = np.stack([fit.own[:, size:] for fit in fits])

            def seen(total: Floats, which: Ints, sizes: list[Floats]) -> Seen:
                every = np.arange(len(rows))
                bend = np.einsum(
                    "no,no->n", design.curves[:, : terms.basis.n_own], own_coef[which, rows.task]
                )
                closed = total + curve[every, which] + bend
                common = (curve + line)[every, which]
                return Seen(tree_features(rows.x, terms.basis, closed, common, sizes, full), closed)

            # A held-out row stands for a new one, which is not among its task's rows.
            without = seen(
                np.where(scored, held[:, j], final[:, j]), split, [own - count for own in sizes]
            )
            last = seen(final[:, j], 0 * split, sizes)
            weight = (
                count
                * self.row_weight
                * np.where(self.weights.weight < 1e-3, self.weights.weight, 1)[rows.task]
            )
            blend = len(terms.basis.features) == rows.x.shape[1]
            found = grow(
                without, last, rows.y[:, j], weight, np.where(scored, rows.fold, -1), blend=blend
            )
            held[:, j], final[:, j] = without.closed, last.closed
            grown.append(found and found.trees)
            if found is not None:
                error = rows.y[:, j] - without.closed
                before, after = (
                    weight * found.scored @ e**2 for e in (error, error - found.held_out)
                )
                # Rows that the trees were not tried on are taken to gain as the others did.
                held[:, j] += np.where(
                    found.scored, found.held_out, error * (1 - np.sqrt(after / before))
                )
                final[:, j] += found.fitted
                added[:, j] = found.fitted
        curves = terms.curves(self.of_split(0), self.count, added)
        return replace(curves, trees=tuple(grown), trees_see_prediction=full), held, final


def side_by_side(splits: list[Intercepts | None]) -> Intercepts | None:
    """With the splits' effects as further columns, for ``Offsets``."""
    found = [own for own in splits if own is not None]
    return replace(found[0], effects=np.hstack([own.effects for own in found])) if found else None
