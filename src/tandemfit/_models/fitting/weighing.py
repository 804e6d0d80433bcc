"""Robust weights for rows and tasks, by one judge for every family.

The judge reads the residuals of a Gaussian pilot fit to the family's stabilised targets.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Factors
from tandemfit._engine.passes import SAMPLE_ROWS, InMemory, RowSource, gather, mapped
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics, merge, sum_by, summarize
from tandemfit._families.family import Family
from tandemfit._models.fitting.method import Method
from tandemfit._robust.far_features import FAR_SAMPLE_ROWS, far_columns
from tandemfit._robust.judging import Pilot, RowJudge
from tandemfit._robust.outlier_tasks import TaskWeights, find_outlier_tasks, weigh_by_noise
from tandemfit._robust.outliers import Outliers, downweight_rows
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
    cells: list[Statistics], n_folds: int, rows: RowSource | None, bounds: Floats, method: Method
) -> Weighed:
    """Down-weight outliers and noisy tasks. ``cells`` are the folds', then any other rows'."""
    n_tasks, pilot = cells[0].n_tasks, None
    outliers, judge = Outliers.none(cells[0]), None
    if method.robust and rows is not None:
        cells, pilot, outliers, judge = downweight_rows(
            rows, cells, n_folds, bounds, partial(_pilot, method)
        )
    whole = merge(cells)
    if not method.robust:
        plain = factorize(whole, method.scaling(whole))
        return Weighed([*cells], whole, plain, TaskWeights.equal(n_tasks), outliers)
    pilot = pilot or _pilot(method, whole, None)
    weights, start, _ = weigh_by_noise(pilot.factors, pilot.weighing)
    return Weighed([*cells], whole, pilot.factors, weights, outliers, start, judge)


def _pilot(method: Method, statistics: Statistics, known: Pilot | None) -> Pilot:
    scaling = method.scaling(statistics)
    if scaling.intercept:
        # Any centre gives the same fit, but one dragged off by a corrupt task costs digits.
        d = statistics.n_features
        middle = np.median(statistics.mean[statistics.count > 0, d:], axis=0)
        scaling = replace(scaling, centre=np.concatenate([scaling.centre[:d], middle]))
    factors = factorize(statistics, scaling)
    return Pilot(factors, find_outlier_tasks(factors, known.weighing if known else None))


def judge_if_suspect(
    source: Source, method: Method, family: Family, rows: RowSource, sample: Rows, n_tasks: int
) -> tuple[RowJudge | None, Outliers]:
    """Where the fit has no use for the pilot, that waits for a value beyond its column's tail."""
    schema, n_rows = source.schema, source.n_rows
    none = Outliers(np.zeros(n_tasks), np.zeros(schema.n_features), np.zeros((3, n_tasks, 1)))
    if not method.robust:
        return None, none
    ends = Rows(schema.bounds, source.survey.target_range, np.zeros(2, np.intp))
    as_features = mapped(InMemory(sample).thinned(FAR_SAMPLE_ROWS), partial(_side_by_side, family))
    bounds = np.sort(_side_by_side(family, ends).x, axis=0)
    if not len(far_columns(as_features, bounds, n_rows)[0]):
        return None, none
    stabilised = mapped(rows, partial(_stabilised, family, schema.n_features))
    cells = [stabilised.reduce(partial(summarize, n_tasks=n_tasks), merge)]
    pilot = partial(_pilot, replace(method, intercept=True, standardize=True))
    found = downweight_rows(stabilised, cells, 0, schema.bounds, pilot)
    return found.judge, found.wild._replace(powers=none.powers)


def _side_by_side(family: Family, rows: Rows) -> Rows:
    return replace(rows, x=np.hstack([rows.x, family.stabilised(replace(rows, offset=None))]))


def _stabilised(family: Family, n_features: int, rows: Rows) -> Rows:
    return replace(rows, x=rows.x[:, :n_features], y=family.stabilised(rows), fold=None)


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
        weight = self.judge.weigh(_stabilised(self.family, self.n_features, rows))[-1].weight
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
        return mapped(rows, weights), outliers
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
    return mapped(rows, weights), outliers
