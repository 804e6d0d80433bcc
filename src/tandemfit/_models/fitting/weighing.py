"""Robust weights for rows and tasks, by one judge for every family.

The judge reads the residuals of a Gaussian pilot fit to the family's stabilised targets.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Factors
from tandemfit._engine.passes import SAMPLE_ROWS, InMemory, RowSource, add_terms, gather, mapped
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics, merge, sum_by, summarize
from tandemfit._families.family import Family, offset_of
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitting.method import Method
from tandemfit._robust.far_values import far_columns
from tandemfit._robust.fences import ANY_SKEW, SKEW_OF_LOGS
from tandemfit._robust.judging import PilotFit, RowJudge
from tandemfit._robust.outlier_tasks import TaskWeights, find_outlier_tasks, weigh_by_noise
from tandemfit._robust.outliers import Outliers, downweight_rows
from tandemfit._robust.recurring import recurring_side
from tandemfit._sources.source import Source


class Weighed(NamedTuple):
    cells: list[Statistics]
    """Each fold's, with outliers down-weighted. ``Training.of`` empties the list to save memory."""
    whole: Statistics
    plain: Factors
    weights: TaskWeights
    outliers: Outliers
    start: Solution | None = None
    judge: RowJudge | None = None


def weigh(
    cells: list[Statistics],
    n_folds: int,
    rows: RowSource | None,
    bounds: Floats,
    method: Method,
    family: Family,
) -> Weighed:
    """Down-weight outliers and noisy tasks. ``cells`` are the folds', then any other rows'."""
    n_tasks, d, pilot = cells[0].n_tasks, cells[0].n_features, None
    outliers, judge = Outliers.none(n_tasks, d, cells[0].n_targets), None
    if method.robust and rows is not None:
        cells, pilot, outliers, judge = downweight_rows(
            *(rows, cells, n_folds, bounds, partial(_pilot, method)),
            shifts=method.intercept,
            side=method.recurring_side,
        )
        outliers = _with_shift(outliers, judge, family, rows, d)
    if outliers.shift is not None:
        centre = np.tile(np.append(np.zeros(d), -outliers.shift), (n_tasks, 1))
        cells, pilot = [cell.rescaled(centre, np.ones_like(centre)) for cell in cells], None
    whole = merge(cells)
    if not method.robust:
        plain = factorize(whole, method.scaling(whole))
        return Weighed([*cells], whole, plain, TaskWeights.equal(n_tasks), outliers)
    pilot = pilot or _pilot(method, whole)
    weights, start, _ = weigh_by_noise(pilot.factors, pilot.weighing)
    return Weighed([*cells], whole, pilot.factors, weights, outliers, start, judge)


def _pilot(method: Method, statistics: Statistics) -> PilotFit:
    scaling = method.scaling(statistics)
    if scaling.intercept:
        # Any centre gives the same fit, but one dragged off by a corrupt task costs digits.
        d = statistics.n_features
        middle = np.median(statistics.mean[statistics.count > 0, d:], axis=0)
        scaling = replace(scaling, centre=np.concatenate([scaling.centre[:d], middle]))
    factors = factorize(statistics, scaling)
    return PilotFit(factors, find_outlier_tasks(factors))


def judge_if_suspect(
    source: Source, method: Method, family: Family, rows: RowSource, sample: Rows, n_tasks: int
) -> tuple[RowJudge | None, Outliers]:
    """Where the fit has no use for the pilot, that waits for a value beyond its column's tail."""
    schema, n_rows = source.schema, source.n_rows
    none = Outliers.none(n_tasks, schema.n_features, 1)
    if not method.robust:
        return None, none
    if not len(far_columns(InMemory(sample), column_bounds(source), n_rows)[0]):
        return None, none
    stabilised = mapped(rows, partial(_stabilised, family, schema.n_features))
    cells = [stabilised.reduce(partial(summarize, n_tasks=n_tasks), merge)]
    pilot = partial(_pilot, replace(method, intercept=True, standardize=True))
    shifts, skew = (False, ANY_SKEW) if family.takes_labels else (method.intercept, SKEW_OF_LOGS)
    # The stabilised targets' range is not known, and only serves to spare the search.
    bounds = np.hstack([schema.bounds, np.full((2, cells[0].n_targets), [[-np.inf], [np.inf]])])
    found = downweight_rows(
        stabilised, cells, 0, bounds, pilot, shifts=shifts, skew=skew, side=method.recurring_side
    )
    outliers = found.outliers._replace(powers=none.powers)
    return found.judge, _with_shift(outliers, found.judge, family, rows, schema.n_features)


def across_groups(source: Source, method: Method, outliers: list[Outliers]) -> Method | None:
    """The method with which to weigh again, if outliers that each group took for errors recur."""
    cuts = [own.cut for own in outliers if own.cut is not None]
    if len(cuts) < 2:
        return None
    side = recurring_side(cuts, source.n_rows, np.zeros(cuts[0].y.shape[1]))
    return replace(method, recurring_side=side) if side.any() else None


def column_bounds(source: Source, n_features: int | None = None) -> Floats:
    """(2, d + q) of the first features, and the targets."""
    return np.hstack([source.schema.bounds[:, :n_features], source.survey.target_range])


def _stabilised(family: Family, n_features: int, rows: Rows) -> Rows:
    return replace(rows, x=rows.x[:, :n_features], y=family.stabilised(rows), fold=None)


def _with_shift(
    outliers: Outliers, judge: RowJudge | None, family: Family, rows: RowSource, n_features: int
) -> Outliers:
    """The step that gives the predictions the total of all the rows that are not errors."""
    if judge is None or judge.recurring is None or judge.restores:
        return outliers
    real, n, actual, fitted = rows.reduce(partial(_totals, judge, family, n_features), add_terms)
    actual, fitted = actual / n, fitted / n
    shift = actual - fitted if family.squared_loss else family.link(actual) - family.link(fitted)
    return outliers._replace(recurring=real, shift=shift, saving=family.loss(actual, fitted))


def _totals(judge: RowJudge, family: Family, n_features: int, rows: Rows) -> tuple[Any, ...]:
    """Real outliers; rows; the targets' total, and the same with those outliers as predicted."""
    seen = _stabilised(family, n_features, rows)
    weight, error, _, real = judge.weigh(seen)
    kept, lost = rows.repeats * weight, rows.repeats * real
    predicted = family.predicted(rows, Normal(seen.y - error, np.zeros_like(error)))
    totals = (kept + lost) @ rows.y, kept @ rows.y + lost @ predicted
    return lost.sum(), (kept + lost).sum(), *totals


def shifted(rows: RowSource, family: Family, shift: Floats | None) -> RowSource:
    """The rows that lead a fit to linear predictors which are higher by ``shift`` (K,)."""
    return rows if shift is None else mapped(rows, partial(_shifted, family, shift))


def _shifted(family: Family, shift: Floats, rows: Rows) -> Rows:
    if family.squared_loss:
        return replace(rows, y=rows.y + shift)
    return replace(rows, offset=offset_of(rows) - shift)


def with_kept_mean(fit: GroupFit, outliers: Outliers) -> GroupFit:
    """Held-out rows were scored without the shift, so their losses are too high by its saving."""
    if outliers.shift is None:
        return fit
    loss = fit.count @ fit.test / fit.count.sum()
    share = np.clip(1 - outliers.saving / loss, 0.01, 1)
    errors = replace(fit.errors, squares=fit.errors.squares * share)
    lines = tuple(
        own if own.chosen_error is None else replace(own, chosen_error=own.chosen_error - saving)
        for own, saving in zip(fit.lines, np.split(loss * (1 - share), len(fit.lines)), strict=True)
    )
    return replace(fit, lines=lines, shift=outliers.shift, test=fit.test * share, errors=errors)


@dataclass(frozen=True)
class RowWeights:
    """Gives rows their weights. It can be sent to them."""

    judge: RowJudge
    family: Family
    n_features: int
    """Of the features, the judge saw only the first so many."""
    far_levels: tuple[Bools, ...] = ()
    """For each grouping, the levels whose rows keep their weight; and last, no level."""

    def __call__(self, rows: Rows) -> Rows:
        if not len(rows):
            return replace(rows, weight=np.ones(0))
        weight = self.judge.weigh(_stabilised(self.family, self.n_features, rows)).weight
        for far, code in zip(
            self.far_levels, () if rows.level is None else rows.level.T, strict=False
        ):
            weight = np.where(far[code], 1, weight)
        return replace(rows, weight=weight)


def with_weights(
    source: Source, rows: RowSource, weights: RowWeights, outliers: Outliers
) -> tuple[RowSource, Outliers]:
    """The judge knows no levels. Where it cut most of one's rows, the level itself is far."""
    if not source.schema.levels:
        return shifted(mapped(rows, weights), weights.family, outliers.shift), outliers
    some = weights(gather(rows.thinned(SAMPLE_ROWS)))
    assert some.level is not None
    count, cut, far = some.repeats, some.trust < 0.5, []
    for code, levels in zip(some.level.T + 1, source.schema.levels, strict=True):
        size, lost = (np.bincount(code, own, len(levels) + 1) for own in (count, count * cut))
        # One value in all of them is a code for "missing", and no effect.
        low, high = np.full((2, len(size)), [[np.inf], [-np.inf]])
        np.minimum.at(low, code[cut], some.y[cut, 0])
        np.maximum.at(high, code[cut], some.y[cut, 0])
        far.append(np.append(((lost >= 3) & (2 * lost > size) & (high > low))[1:], False))
    if any(map(np.any, far)):
        weights = replace(weights, far_levels=tuple(far))
        still = sum_by(some.task, count * (weights(some).trust < 0.5), len(outliers.rows))
        outliers = outliers._replace(rows=still, powers=0 * outliers.powers)
    return shifted(mapped(rows, weights), weights.family, outliers.shift), outliers
