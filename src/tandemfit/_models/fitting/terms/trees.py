"""Boosted trees on the held-out predictions of lines, intercepts and curves."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import sum_by
from tandemfit._families.family import Family
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.terms import Curves, Levels, tree_features
from tandemfit._models.fitting.group import LinesFit
from tandemfit._models.fitting.held_out import RowPredictions, Seen, with_model
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._terms import boosting
from tandemfit._terms.forest import Trees
from tandemfit._uncertainty.assessment import MODEL

_CORRUPT = 1e-3
"""Trees take tasks alike however noisy they are, unless their weight is below this."""
_DWARFS = 100.0
_LONGEST_STEP = 2.0
"""On the scale of a link, where Newton's method overshoots."""


class Boosted(NamedTuple):
    """Arrays are (n, K)."""

    trees: tuple[Trees | None, ...]
    held: Floats
    """The held-out predictions, with the trees."""
    added: Floats
    """To the final fit's predictions."""
    factor: Floats
    """On the loss of rows that the trees were not tried on, which gain as the others did."""


def add_trees(joint: JointFit, fit: LinesFit) -> tuple[Curves, LinesFit]:
    """The curves, with trees where they help."""
    rows, predictions = joint.rows, fit.predictions
    assert isinstance(predictions, RowPredictions) and rows.fold is not None
    seen = predictions.views[MODEL](rows)
    # Within a task, a leave-one-out prediction is lowest for the rows whose outcome is highest.
    # Trees would read the outcome from it, so they see predictions only from refitted folds.
    informed = predictions.refitted
    full = informed and len(rows) >= boosting.MANY_ROWS
    found = boost(
        joint,
        fit.family,
        seen.held,
        seen.fitted.mean,
        lambda k: known_features(joint, seen, k, informed=informed, full=full),
        np.where(seen.scored, rows.fold, -1),
    )
    count, variance = joint.group.count, joint.new_task_variance
    curves = joint.terms.curves(joint.splits[0], count, variance, found.added)
    seen = seen._replace(
        fitted=Normal(seen.fitted.mean + found.added, seen.fitted.variance),
        held=Normal(found.held, seen.held.variance),
        factor=seen.factor * found.factor,
        inflation=seen.inflation / found.factor,
    )
    curves = replace(curves, trees=found.trees, trees_see_prediction=full)
    return curves, replace(fit, predictions=with_model(predictions, seen))


def boost(
    joint: JointFit,
    family: Family,
    belief: Normal,
    fitted: Floats,
    features: Callable[[int], tuple[Floats, Floats]],
    fold: Ints,
) -> Boosted:
    """Beside a ``belief`` about each row without its ``fold``. Competing classes take turns.

    ``features`` gives a predictor's, as the rows are held out and as the final fit has them.
    """
    rows, order, actual = joint.rows, joint.terms.order.rows, family.actual(joint.rows.y)
    assert joint.terms.basis is not None
    corrupt = np.where(joint.group.task_weight < _CORRUPT, joint.group.task_weight, 1)
    weight = rows.repeats * rows.trust * corrupt[rows.task]
    lopsided = family.takes_exposure and _one_task_dwarfs(rows, family, belief)
    held, added = belief.mean.copy(), np.zeros_like(belief.mean)
    factor, trees = np.ones_like(held), list[Trees | None]([None] * held.shape[1])
    for k in np.argsort(weight @ actual, kind="stable") if family.coupled else range(len(trees)):
        before, (without, final) = Normal(held.copy(), belief.variance), features(k)
        d, columns = rows.x.shape[1], np.arange(without.shape[1])
        if blend := len(joint.terms.basis.features) == d:
            columns[:d] = joint.terms.order.features
        shift, cut = family.shift(rows, before)[order, k], np.ix_(order, columns)
        are_same, without = final is without, without[cut]
        final = without if are_same else final[cut]
        goal = actual[order, k], weight[order], shift, family.deviance, family.derivatives
        grown = boosting.grow(
            boosting.Inputs(without, held[order, k]),
            boosting.Inputs(final, fitted[order, k]),
            boosting.Goal(*goal, np.inf if family.squared_loss else _LONGEST_STEP),
            fold[order],
            blend=blend and not lopsided,
        )
        if grown is None:
            continue
        held[order, k] += grown.held_out
        tried, both = grown.scored[np.argsort(order)], (before, Normal(held, belief.variance))
        # Trees fit their own rows too well, and so predict too little of what is rare.
        old, new = (partial(family.shortfall, actual, family.predicted(rows, p)) for p in both)
        # The luck of the rows that were tried shows without the trees too, and is taken out.
        level = (new(weight * tried) - old(weight * tried) + old(weight))[k]
        held[tried, k] += level
        added[order, k] = grown.fitted + level
        forest = replace(grown.trees.forest, feature=columns[grown.trees.forest.feature])
        trees[k] = replace(grown.trees, forest=forest.plus(level))
        losses = (family.loss(actual, family.predicted(rows, own)) for own in both)
        among = slice(None) if family.coupled else slice(k, k + 1)
        was, now = (weight * tried @ loss[:, among].sum(axis=1) for loss in losses)
        factor[~tried, among] *= now / max(was, 1e-300)
    return Boosted(tuple(trees), held, added, factor)


def _one_task_dwarfs(rows: Rows, family: Family, belief: Normal) -> bool:
    """By its mean count. Trees that learned the target itself would then serve that task alone."""
    count = np.bincount(rows.task, rows.repeats)
    totals = sum_by(rows.task, family.predicted(rows, belief), len(count), rows.repeats)
    means = totals[count > 0] / count[count > 0, None]
    return bool((means.max(axis=0) > _DWARFS * np.quantile(means, 0.8, 0, method="lower")).any())


def known_features(
    joint: JointFit, seen: Seen, k: int, *, informed: bool, full: bool
) -> tuple[Floats, Floats]:
    """(n, f) of the rows as they are held out, and as the final fit has them."""
    rows, basis = joint.rows, joint.terms.basis
    assert basis is not None
    final = Levels.of(joint.levels[0], rows.level, *seen.held.mean.shape)
    sizes = [joint.group.count[rows.task], *final.rows]
    closed, common = np.zeros((2, 2, len(rows)))
    effects = np.zeros((2, *final.rows.shape))
    if informed:
        closed[:], effects[:] = (
            (seen.held.mean[:, k], seen.fitted.mean[:, k]),
            final.effects[..., k],
        )
        common[:] = joint.common(0, k)
        for i, held in enumerate(joint.holds, 1):
            common[0, held] = joint.common(i, k)[held]
            intercepts = joint.levels[i] if i < len(joint.levels) else None
            if intercepts is not None:
                effects[0][:, held] = Levels.of(intercepts, rows.level, 0, 0).effects[:, held, k]
    # A held-out row stands for a new one, which is not among its task's rows. Less all its repeats,
    # the size would tell trees how common the row's outcome is.
    others = [own - np.minimum(rows.repeats, 1) for own in sizes]
    without, last = (
        tree_features(
            rows.x, basis, [closed[i] - common[i], *own, *[closed[i]] * full, *effects[i]]
        )
        for i, own in enumerate([others, sizes])
    )
    return without, last
