"""One ``share_within`` group in a fit with terms: its rows' weights, and its joint fits.

The joint model settles the terms, on all the rows and again without each fold.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import Mapped, RowSource
from tandemfit._engine.posterior import linear_prediction
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics, merge, sum_by, summarize
from tandemfit._engine.tuning import Penalties
from tandemfit._models.fitted.terms import Intercepts
from tandemfit._models.fitting import term_passes
from tandemfit._models.fitting.assessing import gain_from_all_rows
from tandemfit._models.fitting.fit import Weighed, split_training, weigh
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.term_design import (
    SAMPLE_CELLS,
    TermDesign,
    counts_of,
    design_of,
    learns_slopes,
    sample_share,
)
from tandemfit._models.fitting.term_passes import Offsets, RobustWeights, first_features
from tandemfit._sources.source import Source
from tandemfit._terms.design import Design
from tandemfit._terms.joint import MOST_STEPS, Joint, Variances, fit_joint

_NEGLIGIBLE = 5e-4
"""Tuning for prediction stops once a step would save less than this share of the error."""
_ROWS_A_VARIANCE = 2000
"""With so many, the folds keep the variances of all rows, which flatters their error by 0.1%."""
_PARALLEL_CELLS = 15_000_000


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

    With ``within``, y is (n, splits), and each row is a mean with that scatter about it.
    """

    def fit(i: int, **settings: Any) -> Joint:
        kept, extra = (
            ~holds[i - 1] if i else np.ones(len(y), bool),
            np.zeros((design.width + 1,) * 2),
        )
        extra[-1, -1] = 0 if within is None else within[:, i] @ kept
        own, n_kept = y if within is None else y[:, i], float(count @ kept)
        return fit_joint(
            design, own, weight * kept, n_rows=n_kept, within=extra, given=given, **settings
        )

    n_rows = float(count.sum())
    enough = max(0.3, _NEGLIGIBLE * n_rows)
    # The variances of intercepts are results in themselves; the rest only serve to predict.
    exact = {"enough": enough / 30, "level_change": 0.01, "tolerance": 1e-8}
    rough = {"enough": enough, "tolerance": 1e-4}
    whole = fit(0, line_doubt=True, **(rough if design.curves.size else exact))
    steps = 0 if n_rows > _ROWS_A_VARIANCE * len(whole.variances.flat) else MOST_STEPS
    again = partial(
        fit, start=whole.variances, like=whole, steps=steps, enough=enough, tolerance=3e-3
    )
    each = parallel_map if design.curves.size < _PARALLEL_CELLS else map
    return [whole, *each(again, range(1, len(holds) + 1))]


class TermGroup:
    """Its tasks are numbered from 0. Split 0 is all the rows, and split i lacks the i-th fold."""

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
        sizes = source.n_rows, schema.n_tasks, schema.n_features
        self.has_slopes = not method.blends or learns_slopes(*sizes)
        weighed, scaling = self._weigh(source)
        self.weights, self.wild, self.count = weighed.weights, weighed.wild, weighed.whole.count

        share = sample_share(source)
        self.rows, self.complete = term_passes.gather(rows, share), share >= 1
        """The sample that the joint model sees, and whether that is all the rows."""
        if not len(self.rows):
            self.rows, self.complete = term_passes.gather(rows), True
        self.weigh = RobustWeights(weighed.judge, schema.n_features * self.has_slopes)
        self.row_weight = self.weigh(self.rows)
        self._pardon_levels()
        self.weight = counts_of(self.rows) * self.row_weight * self.weights.weight[self.rows.task]
        # A fold that holds all of a group's rows leaves it nothing to learn from.
        self.holds = [own & ~own.all() for own in map(self.rows.in_fold, self.folds)]

        slopes = self.has_slopes and bool(np.any(penalties.task != np.inf))
        self.terms = TermDesign.of(schema, self.rows, scaling, len(tasks), slopes=slopes)
        self.baselines, self.separate_gain = self._baselines(weighed)
        self.fits = [self._fit(y) for y in self.rows.y.T]
        """For each target, each split's."""
        doubt = np.stack([*map(self.terms.line_doubt, self.of_split(0))], axis=-1)
        self.line_doubt = doubt * counts_of(self.rows).sum() / self.count.sum()

    def _weigh(self, source: Source) -> tuple[Weighed, Scaling]:
        schema, several = self.schema, self.schema.n_groups > 1
        if self.has_slopes:
            cells = [own.take(self.tasks) if several else own for own in source.fold_statistics()]
            weighed = weigh(cells, self.n_folds, self.source, schema.bounds, self.method)
            return weighed, weighed.plain.scaling
        # Where tasks have only their intercepts, those judge the rows well enough.
        bare, equal = Mapped(self.source, partial(first_features, 0)), RobustWeights(None, 0)
        cells = term_passes.fold_statistics(bare, equal, Offsets(), len(self.tasks), self.n_folds)
        weighed = weigh(cells, self.n_folds, bare, schema.bounds[:, :0], self.method)
        wild = weighed.wild._replace(by_feature=np.zeros(schema.n_features))
        scaling = self.method.scaling(self.source.reduce(_as_one_task, merge))
        return weighed._replace(wild=wild), scaling

    def _pardon_levels(self) -> None:
        """The judge knows no levels. Where it cut most of one's rows, the level itself is far."""
        rows, cut = self.rows, self.row_weight < 0.5
        if rows.level is None or not cut.any():
            return
        count, far = counts_of(rows), []
        for code, levels in zip(rows.level.T + 1, self.schema.levels, strict=True):
            size, lost = (np.bincount(code, own, len(levels) + 1) for own in (count, count * cut))
            # One value in all of them is a code for "missing", and no effect.
            low, high = np.full((2, len(size)), [[np.inf], [-np.inf]])
            np.minimum.at(low, code[cut], rows.y[cut, 0])
            np.maximum.at(high, code[cut], rows.y[cut, 0])
            far.append(np.append(((lost >= 3) & (2 * lost > size) & (high > low))[1:], False))
        if any(map(np.any, far)):
            self.weigh = replace(self.weigh, far_levels=tuple(far))
            self.row_weight = self.weigh(rows)
            still = sum_by(rows.task, count * (self.row_weight < 0.5), len(self.tasks))
            self.wild = self.wild._replace(rows=still, powers=0 * self.wild.powers)

    def _baselines(self, weighed: Weighed) -> tuple[Floats, Floats]:
        """The held-out predictions (n, 2, q) of one pooled line and of separate ones.

        With them comes the gain (T,) that separate lines have from all the rows.
        """
        raw = split_training(self.tasks, self.n_folds, self.source, weighed)
        rows, found = self.rows, np.zeros((len(self.rows), 2, self.rows.y.shape[1]))
        for i, split in enumerate(raw.splits[1:], 1):
            held = rows.take(index := np.flatnonzero(rows.in_fold(split.fold)))
            for k, fits in enumerate([raw.pooled, raw.separate]):
                coef, x = (
                    split.plain.scaling.to_user(fits[i].coef),
                    held.x[:, : split.plain.n_features],
                )
                found[index, k] = linear_prediction(x, held.task, coef)
        if not self.has_slopes:
            one = design_of(
                replace(rows, task=0 * rows.task), self.terms.scaling, 1, (), None, False
            )
            count = counts_of(rows)
            for j, y in enumerate(rows.y.T):
                _, *lines = fit_splits(one, y, count * self.row_weight, count, self.holds)
                for own, fit in zip(self.holds, lines, strict=True):
                    found[own, 0, j] = (one.lines @ fit.shared)[own]
        several = len(raw.splits) > 1
        return found, gain_from_all_rows(raw.separate) if several else np.ones(len(self.tasks))

    @property
    def samples_folds(self) -> bool:
        """Whether the rows are so many that only the first folds are held out."""
        assert self.rows.fold is not None
        return 0 < len(self.folds) < len(np.flatnonzero(np.bincount(self.rows.fold + 1)[1:]))

    @property
    def has_all_levels(self) -> bool:
        return self.complete and self.schema.n_groups == 1

    def _fit(self, y: Floats) -> list[Joint]:
        design = self.terms.design
        if design.n_levels and not self.has_all_levels:
            found = [np.unique(np.append(code, -1), return_inverse=True) for code in design.level.T]
            level = np.column_stack([code[:-1] - 1 for _, code in found])
            n_levels = tuple(max(len(present) - 1, 1) for present, _ in found)
            design = replace(design, level=level, n_levels=n_levels)
        count, given = counts_of(self.rows), self._given(design)
        fits = fit_splits(design, y, self.weight, count, self.holds, given=given)
        return [*map(self.terms.shaper.straighten, fits)] if self.terms.basis else fits

    def _given(self, design: Design) -> Variances:
        """The variances that the estimator's penalties fix; NaN for the others."""
        guess = Variances.guess(design)
        given, size = guess.like(guess.flat * np.nan), design.lines.shape[1]
        for place, penalty in [
            (given.own[:1], self.penalties.intercept),
            (given.own[1:size], self.penalties.task),
            (given.shared[:1], self.penalties.shared),
        ]:
            if penalty is not None:
                place[:] = 1 / max(float(np.median(penalty)), 1e-12)
        return given

    def of_split(self, i: int) -> list[Joint]:
        return [fits[i] for fits in self.fits]

    def offsets(self, splits: Sequence[Intercepts | None]) -> Offsets:
        """The terms of the first splits, as many as have their intercepts given, side by side."""
        found = [own for own in splits if own is not None]
        joined = replace(found[0], effects=np.hstack([v.effects for v in found])) if found else None
        if self.terms.basis is None:
            return Offsets(intercepts=joined)
        size, fits = self.schema.n_features + 1, self._side_by_side(len(splits))
        coef = np.stack([fit.shared[size:] for fit in fits], axis=-1)
        own = np.stack([fit.own[:, size:] for fit in fits], axis=-1)
        return Offsets(self.terms.basis, coef, own, joined)

    def _side_by_side(self, n_splits: int) -> list[Joint]:
        return [fit for i in range(n_splits) for fit in self.of_split(i)]

    def cells(self) -> term_passes.Cells:
        """One pass: what is left for the intercepts of tasks and levels, by the schema's tasks."""
        scaling, n_splits, lines = self.terms.scaling, len(self.folds) + 1, []
        for fit in self._side_by_side(n_splits):
            slopes = fit.coef(self.terms.design)[:, 1:] * scaling.gain
            level = fit.shared[0] - slopes @ scaling.centre[: len(scaling.gain)]
            lines.append(np.column_stack([level, slopes]))
        weights, curves = (
            replace(self.weigh, by_task=self.weights.weight),
            self.offsets([None] * n_splits),
        )
        found = term_passes.cells(self.source, weights, curves, np.stack(lines, axis=-1))
        found.keys[:, 1] = self.tasks[found.keys[:, 1]]
        return found

    def refine_curves(self, intercepts: Intercepts | None) -> None:
        """One pass: learn the curves from all the rows, if there is room for the tasks' sums."""
        terms, width, room = self.terms, self.terms.design.width, SAMPLE_CELLS // 4
        size = np.minimum(self.count, terms.design.n_own).sum() * width * len(self.fits)
        if self.complete or terms.basis is None or size > room:
            return
        shape: dict[str, Any] = {"n_tasks": len(self.tasks), "n_levels": (), "slopes": terms.slopes}
        build = partial(design_of, scaling=terms.scaling, basis=terms.basis, **shape)
        # Centred targets keep their digits in the sums of squares.
        centre, n_rows = terms.scaling.centre[self.schema.n_features :], float(self.count.sum())
        offsets = Offsets(intercepts=intercepts, centre=centre)
        weights = replace(self.weigh, by_task=self.weights.weight)
        found = term_passes.compress(self.source, weights, offsets, build, room // width)
        for fits, own, mean in zip(self.fits, found, centre, strict=True):
            fit = fit_joint(
                own.design,
                own.y,
                np.ones(len(own.y)),
                n_rows=n_rows,
                within=own.within,
                start=replace(fits[0].variances, levels=np.zeros(0)),
                given=self._given(own.design),
                enough=max(0.3, 1e-5 * n_rows),
            )
            fit.shared[0] += mean
            fits[0] = terms.shaper.straighten(fit)


def _as_one_task(rows: Rows) -> Statistics:
    return summarize(replace(rows, task=np.zeros(len(rows), np.intp)), 1)
