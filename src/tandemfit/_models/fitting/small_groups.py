"""Errors and intervals for a table, or a ``share_within`` group, of a few rows.

A fit to a few rows may take its noise for signal, and its posterior treats the tuned variances as
known. So the held-out error is the least variance of a new row, and what remains unknown of it
gives the intervals Student's tails. Under a log link it raises the dispersion.

A few held-out rows are often close by luck. So the logarithm of a group's error is first shrunk
towards any other groups', by as much as they are alike; those in other units lend nothing.
"""

from dataclasses import replace

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.statistics import Statistics, sum_by
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.sums import STILL_ROWS
from tandemfit._sources.source import Source
from tandemfit._uncertainty.assessment import MODEL, optimism

_FEW_ROWS = 30
_ENOUGH_TO_TUNE = 100
"""From so many rows, tuning flatters their error by too little to matter."""
_DOF_A_ROW = 0.5
"""Held-out errors share their training rows, so they are worth fewer than independent ones."""
_LEAST_BETWEEN = 0.1
"""The variance of the groups' log errors that the luck of their fits alone gives."""
_SAMPLED_GROUPS, _STEP = 100, 0.01


def allowing_for_few_rows(
    model: FittedModel, source: Source, method: Method, of_outliers: Floats
) -> FittedModel:
    """``of_outliers`` (G, K) is their share of each group's held-out loss, which widens nothing."""
    schema = model.schema
    rows = np.array([part.count.sum() for part in model.parts])
    enough = _ENOUGH_TO_TUNE if len(rows) > 1 else _FEW_ROWS
    if model.family.takes_labels or rows.min() >= enough or rows.sum() < 2:
        return model
    factors = np.array([_flattered(model, method, group, n) for group, n in enumerate(rows)])
    scored = sum_by(schema.groups, model.errors.count, len(rows))
    squares = sum_by(schema.groups, model.errors.squares[:, MODEL], len(rows))
    unit = _loss_of_unit_variance(model, source)
    loss = np.nan_to_num(squares) / np.maximum(scored, 1e-300)[:, None]
    seen = loss * (1 - of_outliers) / unit
    each = (_borrowed(model, j, own * factors, rows, scored) for j, own in enumerate(seen.T))
    error, dof = np.stack([*each], axis=-1)
    parts = []
    for g, (part, factor) in enumerate(zip(model.parts, factors, strict=True)):
        # The errors of a whole table's folds are right on average as they stand.
        restated = len(rows) > 1 or part.method != "folds"
        if factor > 1 and restated:
            errors = part.errors.scaled(np.full((len(part.test), 3), factor))
            part = replace(part, errors=errors, test=part.test * factor)
        if rows[g] < _FEW_ROWS:
            family = part.family.for_few_rows(seen[g], error[g], float(dof[g].min()))
            expected = error[g] * unit[g] + loss[g] * of_outliers[g]
            test = np.where((error[g] > 0) & (len(rows) > 1), expected, part.test)
            least = error[g] * _quietest(part) if family.squared_loss else None
            part = replace(part, family=family, test=test, least_variance=least)
        parts.append(part)
    return replace(model, parts=tuple(parts))


def _quietest(part: GroupFit) -> Floats:
    """(K,) the least of the tasks' noise variances, over that of an average row."""
    noise = part.first.noise[part.count > 0]
    usual = np.average(noise, axis=0, weights=part.count[part.count > 0])
    return np.divide(noise.min(axis=0), usual, out=np.ones_like(usual), where=usual > 0)


def _loss_of_unit_variance(model: FittedModel, source: Source) -> Floats:
    """(G, K) near each group's mean. Errors are compared as variances on the scale of the link."""
    family, schema = model.family, model.schema
    rows = sum_by(schema.groups, model.count, schema.n_groups)
    if family.squared_loss:
        return np.ones((len(rows), len(schema.predictors)))
    tasks = source.statistics()
    totals = sum_by(schema.groups, tasks.mean[:, schema.n_features :], len(rows), tasks.count)
    mean = np.where(totals > 0, totals, 0.5) / rows[:, None]
    return family.deviance(mean, family.link(mean) + _STEP) / _STEP**2


def _flattered(model: FittedModel, method: Method, group: int, n_rows: float) -> float:
    """Folds retune the penalties, but a blend's weights are chosen on them."""
    if n_rows >= _ENOUGH_TO_TUNE:
        return 1.0
    tasks = model.members[group]
    if model.parts[group].method == "folds":
        tuned = int(method.chooses_form)
    else:
        tuned = sum(own is None for own in vars(method.penalties(model.schema, tasks)).values())
        tuned = min(tuned, int(n_rows > 2)) if len(tasks) == 1 else tuned
    return optimism(tuned, n_rows)


def _borrowed(model: FittedModel, target: int, own: Floats, rows: Floats, scored: Floats) -> Floats:
    """(2, G) the groups' errors and their degrees of freedom, given their ``own`` errors (G,)."""
    known = (own > 0) & (scored > 1)
    if not known.any():
        # Only the differences between the groups are left to go by.
        means = [part.population[0, target] for part in model.parts]
        dof = max(len(rows) - 1.0, 1.0)
        return np.array([np.var(means) * len(rows) / dof * (rows < 2), np.full(len(rows), dof)])
    usual = _learning_curve(model, target, own, rows, np.flatnonzero(known))
    half = _DOF_A_ROW * (scored[known] - 1) / 2
    logs, precision = np.zeros((2, len(rows)))
    logs[known] = np.log(half * (own / usual)[known]) - scipy.special.digamma(half)
    precision[known] = 1 / scipy.special.polygamma(1, half)
    between = float(np.var(logs[known]))
    for _ in range(5):
        weight = precision / (1 + between * precision)
        centre = weight @ logs / weight.sum()
        excess = weight**2 @ (np.square(logs - centre) + 1 / weight.sum())
        excess -= weight @ (1 / (1 + between * precision))
        between = max(excess / (weight @ weight), _LEAST_BETWEEN)
    variance = 1 / (precision + 1 / (between + 1 / weight.sum()))
    error = usual * np.exp(centre + variance * precision * (logs - centre))
    # Shrinking moves errors between the groups, and leaves their level alone.
    error *= np.average((own / error)[known], weights=np.minimum(scored, _FEW_ROWS)[known])
    # A target that stands still in enough rows has no error to borrow.
    return np.array([error * (known | (scored < STILL_ROWS)), 2 / variance + 1])


def _learning_curve(
    model: FittedModel, target: int, own: Floats, rows: Floats, donors: Ints
) -> Floats:
    """(G,) roughly how the error falls with a group's rows, to compare groups of any size.

    One row misses by twice the target's variance. The signal is learned within about as many rows
    as there are coefficients, and estimating those then adds their number over the rows.
    """
    some = donors[np.argsort(own[donors])][:: 1 + len(donors) // _SAMPLED_GROUPS]
    total = [_variance(model.parts[group].first.statistics)[target] for group in some]
    ratio = np.quantile(total / own[some], 0.5, weights=rows[some], method="inverted_cdf")
    signal, size = max(ratio - 1, 0), model.schema.n_features + 1
    return np.asarray(1 + np.minimum(size / rows, 1) + 2 * signal * np.exp(2 * (1 - rows) / size))


def _variance(statistics: Statistics) -> Floats:
    """(q,) of the targets, over all the tasks."""
    weight, mean = statistics.weight, statistics.mean[:, statistics.n_features :]
    between = weight @ np.square(mean - weight @ mean / weight.sum())
    within = statistics.scatter(statistics.n_features).sum(axis=0)
    return np.asarray((between + within) / max(weight.sum() - 1, 1))
