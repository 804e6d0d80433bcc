"""Boosted trees on the held-out predictions of lines, intercepts and curves."""

from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.terms import Curves, tree_features
from tandemfit._models.fitting.group import LinesFit
from tandemfit._models.fitting.held_out import RowPredictions, Seen, with_model
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._terms import boosting
from tandemfit._terms.forest import Trees
from tandemfit._uncertainty.assessment import MODEL

_CORRUPT = 1e-3
"""Trees take tasks alike however noisy they are, unless their weight is below this."""


def add_trees(joint: JointFit, fit: LinesFit) -> tuple[Curves, LinesFit]:
    """The curves, with trees where they help. Competing classes get theirs in turn."""
    rows, family, predictions = joint.rows, fit.family, fit.predictions
    assert isinstance(predictions, RowPredictions) and rows.fold is not None
    seen, actual = predictions.views[MODEL](rows), family.actual(rows.y)
    corrupt = np.where(joint.group.task_weight < _CORRUPT, joint.group.task_weight, 1)
    weight = rows.repeats * rows.trust * corrupt[rows.task]
    # Within a task, a leave-one-out prediction is lowest for the rows whose outcome is highest.
    # Trees would read the outcome from it, so they see predictions only from refitted folds.
    informed = predictions.refitted
    full = informed and len(rows) >= boosting.MANY_ROWS
    order, fold = joint.terms.order.rows, np.where(seen.scored, rows.fold, -1)
    held, added = seen.held.mean.copy(), np.zeros_like(seen.held.mean)
    factor, trees = np.ones_like(held), list[Trees | None]([None] * held.shape[1])
    for k in np.argsort(weight @ actual, kind="stable") if family.coupled else range(len(trees)):
        before = Normal(held.copy(), seen.held.variance)
        without, final = _features(joint, seen, k, informed=informed, full=full)
        d, blend = rows.x.shape[1], without.shape[1] > rows.x.shape[1]
        columns = np.arange(without.shape[1])
        if blend:  # every feature is curved
            columns[:d] = joint.terms.order.features
        shift, cut = family.shift(rows, before)[order, k], np.ix_(order, columns)
        grown = boosting.grow(
            boosting.Seen(without[cut], held[order, k]),
            boosting.Seen(final[cut], seen.fitted.mean[order, k]),
            boosting.Goal(
                actual[order, k], weight[order], shift, family.deviance, family.tree_settings
            ),
            fold[order],
            blend=blend,
        )
        if grown is None:
            continue
        held[order, k] += grown.held_out
        tried, after = grown.scored[np.argsort(order)], Normal(held, seen.held.variance)
        # Trees fit their own rows too well, and so predict too little of what is rare.
        level = family.shortfall(actual, family.predicted(rows, after), weight * tried)[k]
        held[tried, k] += level
        added[order, k] = grown.fitted + level
        forest = replace(grown.trees.forest, feature=columns[grown.trees.forest.feature])
        trees[k] = replace(grown.trees, forest=forest.plus(level))
        # Rows that the trees were not tried on are taken to gain as the others did.
        losses = (family.loss(actual, family.predicted(rows, own)) for own in (before, after))
        among = slice(None) if family.coupled else slice(k, k + 1)
        old, new = (weight * tried @ loss[:, among].sum(axis=1) for loss in losses)
        factor[~tried, among] *= new / max(old, 1e-300)
    curves = joint.terms.curves(joint.splits[0], joint.group.count, joint.new_task_variance, added)
    seen = seen._replace(
        fitted=Normal(seen.fitted.mean + added, seen.fitted.variance),
        held=Normal(held, seen.held.variance),
        factor=seen.factor * factor,
        inflation=seen.inflation / factor,
    )
    curves = replace(curves, trees=tuple(trees), trees_see_prediction=full)
    return curves, replace(fit, predictions=with_model(predictions, seen))


def _features(
    joint: JointFit, seen: Seen, k: int, *, informed: bool, full: bool
) -> tuple[Floats, Floats]:
    """(n, f) of the rows as they are held out, and as the final fit has them."""
    rows, design, basis = joint.rows, joint.terms.design, joint.terms.basis
    assert basis is not None
    sizes = [joint.group.count[rows.task]]
    if (intercepts := joint.levels[0]) is not None:
        sizes += intercepts.of_rows(intercepts.rows, rows.level)
    closed, common = np.zeros((2, 2, len(rows)))
    if informed:
        closed[:] = seen.held.mean[:, k], seen.fitted.mean[:, k]
        size, shared = design.lines.shape[1], np.stack([s[k].shared for s in joint.splits], axis=1)
        each = design.lines @ shared[:size] + design.curves @ shared[size:]
        common[:] = each[:, 0]
        for held, values in zip(joint.holds, each.T[1:], strict=True):
            common[0, held] = values[held]
    # A held-out row stands for a new one, which is not among its task's rows.
    others = [own - rows.repeats for own in sizes]
    return (
        tree_features(rows.x, basis, closed[0], common[0], others, full),
        tree_features(rows.x, basis, closed[1], common[1], sizes, full),
    )
