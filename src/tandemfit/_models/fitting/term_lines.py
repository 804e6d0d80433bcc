"""The lines of a group with terms, and the errors of the whole.

The estimator learns the tasks' lines in its own way from what the joint model's terms leave, on
each split. So every kind of sharing works with them. Curves and trees are added last.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factoring import factorize
from tandemfit._engine.noise import own_noise
from tandemfit._engine.passes import Mapped
from tandemfit._engine.posterior import fitted_variance, linear_prediction
from tandemfit._engine.priors import Covariance, Isotropic, Prior
from tandemfit._engine.solver import solve
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.rules import Blend
from tandemfit._models.fitted.terms import Curves, Intercepts
from tandemfit._models.fitting import term_passes
from tandemfit._models.fitting.term_design import (
    counts_of,
)
from tandemfit._models.fitting.term_errors import HeldOut, assess_terms
from tandemfit._models.fitting.term_group import TermGroup
from tandemfit._models.fitting.term_trees import add_curves
from tandemfit._models.fitting.training import Fit, Learned, Split, Training, map_folds
from tandemfit._uncertainty.assessment import MODEL, SEPARATE
from tandemfit._uncertainty.new_tasks import population_error

Splits = Sequence[Intercepts | None]
"""The intercepts from all the rows, and then without each fold."""


def finish_group(group: TermGroup, splits: Splits) -> tuple[GroupFit, Curves | None]:
    training, learned = _learn_lines(group, splits)
    rows, scaling, n_tasks = group.rows, training.whole.scaling, len(group.tasks)
    assert rows.fold is not None
    coef = scaling.to_user(learned.coefs[0])
    held, leverage = _held_lines(group, training, learned)
    final, doubt = linear_prediction(rows.x, rows.task, coef), np.zeros_like(held)
    scored = np.any([np.zeros(len(rows), bool), *group.holds], axis=0)
    if splits[0] is not None and rows.level is not None:
        final += splits[0].predict(rows.level)
        for index, intercepts in zip(map(np.flatnonzero, group.holds), splits[1:], strict=True):
            assert intercepts is not None
            held[index] += intercepts.predict(rows.level[index])
            doubt[index] = intercepts.variance(rows.level[index])
    held[~scored] = final[~scored]
    curves = add_curves(group, held, final, splits[0]) if group.terms.basis else None

    errors = rows.y[:, None] - np.concatenate([held[:, None], group.baselines], axis=1)
    counted = scored
    if group.samples_folds:
        errors[:, MODEL], counted = (
            _for_all_rows(group, errors[:, MODEL], rows.y - final, scored),
            rows.fold >= 0,
        )
    gains = np.ones((n_tasks, 3))
    if not group.schema.roles.asks_for_folds:
        gains[:, MODEL], gains[:, SEPARATE] = _gain_from_all_rows(group), group.separate_gain
    judged = HeldOut(
        rows,
        scored,
        counted,
        group.row_weight,
        errors,
        leverage,
        doubt,
        *_held_noise(group, training, learned),
    )
    likeliest = np.array([fit.noise for fit in group.of_split(0)])
    estimate, noise = assess_terms(
        judged, gains, training.statistics, likeliest, _task_noise(group, learned, 0)
    )

    # The lines were fitted to what the terms left, in which the noise looks smaller than it is.
    reference, count = learned.references[0].solution, counts_of(rows)
    level = (group.count * group.weights.weight) @ noise / group.count.sum()
    honest = replace(reference, shared=replace(reference.shared, noise=level))
    population, new_error = learned.new_tasks or (learned.rule.population, None)
    if new_error is None:
        new_error = population_error(
            training.statistics, training.splits[0].plain, group.weights, reference
        )
    missed = _missed_on_new_tasks(group, splits[0]) + (curves.doubt if curves else 0)
    sizes, n_scored = sum_by(rows.task, count, n_tasks)[:, None], estimate.errors.count[:, None]
    train = sum_by(rows.task, np.square(rows.y - final), n_tasks, count * group.row_weight)
    test, typical = estimate.errors.squares[:, MODEL], noise * (1 + leverage.mean())
    part = GroupFit(
        statistics=training.statistics,
        scaling=scaling,
        weights=group.weights,
        wild=group.wild.rows,
        rule=honest if learned.rule is reference else learned.rule,
        reference=honest,
        coef=coef,
        population=scaling.to_user(population),
        noise=noise,
        noise_prior=estimate.noise,
        train=np.divide(train, sizes, out=noise.copy(), where=sizes > 0),
        test=np.divide(test, n_scored, out=typical, where=n_scored > 0),
        method=estimate.method,
        errors=estimate.errors,
        widths=estimate.widths,
        notes=tuple(learned.notes),
        chosen_error=new_error + missed + np.maximum(level - reference.shared.noise, 0),
    )
    vars(part)["factors"] = training.whole
    return part, curves


def _for_all_rows(group: TermGroup, held: Floats, fitted: Floats, scored: Bools) -> Floats:
    """(n, q) the ``held``-out errors; elsewhere the ``fitted`` ones, scaled to be as large."""
    variance = _joint_prior(group, 0).isotropic().intercept * group.weights.weight
    fitted = (
        fitted / (1 - variance / (1 + variance * np.maximum(group.count, 2)))[group.rows.task, None]
    )
    mass = counts_of(group.rows) * group.row_weight * scored
    scale = np.sqrt(mass @ np.square(held) / (mass @ np.square(fitted) + 1e-300))
    return np.where(
        scored[:, None], held, fitted * np.where(group.row_weight[:, None] < 0.5, 1, scale)
    )


def _joint_prior(group: TermGroup, i: int) -> Prior:
    """Split i's prior of the tasks' lines; over several targets, a geometric mean."""
    size = group.schema.n_features + 1
    own = np.exp(np.mean([np.log(fit.variances.own[:size]) for fit in group.of_split(i)], axis=0))
    own[0] *= group.method.intercept and len(group.tasks) > 1
    return Covariance(own) if len(own) == size > 1 else Isotropic(0.0, float(own[0]))


def _learn_lines(group: TermGroup, splits: Splits) -> tuple[Training, Learned]:
    """One pass: the statistics of what each split's terms leave, and the estimator's lines."""
    q, n_folds, weights = len(group.fits), group.n_folds * group.has_slopes, group.weights
    offsets = group.offsets(splits if group.has_slopes else splits[:1])
    cells = term_passes.fold_statistics(
        group.source, group.weigh, offsets, len(group.tasks), n_folds
    )

    def of_split(i: int) -> list[Statistics]:
        return [term_passes.with_targets(cell, slice(i * q, i * q + q)) for cell in cells]

    whole = merge(of_split(0) if n_folds else cells)
    plain = factorize(whole, group.method.scaling(whole))

    def split(i: int) -> Split:
        own, fold = of_split(i), group.folds[i - 1]
        train = factorize(merge(own[:fold] + own[fold + 1 :]), plain.scaling)
        held = factorize(own[fold], plain.scaling, to_score=True)
        return Split(weights.apply(train), train, held, fold)

    used = [i for i, held in enumerate(group.holds, 1) if n_folds and held.any()]
    found = [Split(weights.apply(plain), plain), *map_folds(split, used, plain)]
    rows = Mapped(group.source, group.offsets(splits[:1]).left_of)
    priors = [_joint_prior(group, i) for i in [0, *used]]
    training = Training(
        group.tasks,
        whole,
        found,
        rows,
        weights,
        group.wild,
        priors=priors,
        sampled=group.samples_folds,
    )
    if group.has_slopes:
        return training, group.method.learn(training, group.schema)
    fit = Fit.of(training.whole, solve(training.whole, priors[0], None))
    rule = Blend({"joint": 1.0}, {"joint": fit.solution}, fit.solution.population)
    note = "The tasks have too few rows for slopes of their own on so many features."
    return training, Learned(rule, [fit.coef], [fit], [note])


def _held_lines(group: TermGroup, training: Training, learned: Learned) -> tuple[Floats, Floats]:
    """Each row's line (n, q) from the fit that left it out, and its leverage (n,) there."""
    rows, weight = group.rows, group.weights.weight
    lines, leverage = np.zeros_like(rows.y), np.zeros(len(rows))
    places = {split.fold: k for k, split in enumerate(training.splits)}
    for i, held in enumerate(group.holds, 1):
        index = np.flatnonzero(held)
        task, design = rows.task[index], group.terms.design.lines.take(index, axis=0)
        if not group.has_slopes:
            for j, fit in enumerate(group.of_split(i)):
                lines[index, j] = design @ fit.shared[: design.shape[1]] + fit.own[task, 0]
            mass = sum_by(rows.task, group.weight * ~held, len(weight))[task]
            leverage[index] = weight[task] / (mass + 1 / group.fits[0][i].variances.own[0])
        elif len(index):
            k, x = places[group.folds[i - 1]], rows.x[index]
            factors, solution = training.splits[k].train, learned.references[k].solution
            lines[index] = linear_prediction(x, task, factors.scaling.to_user(learned.coefs[k]))
            leverage[index] = weight[task] * fitted_variance(
                factors, solution, factors.scaling.design(x), task
            )
    return lines, leverage


def _task_noise(group: TermGroup, learned: Learned, k: int) -> tuple[Floats, Floats]:
    """The tasks' noise (T, q) in the k-th fit, on the first's scale, and its degrees of freedom."""
    variance, dof = own_noise(learned.references[k].errors, group.weights.weight)
    whole, own = (learned.references[i].solution.shared.noise for i in (0, k))
    return variance * np.divide(
        whole, own, out=np.ones_like(own), where=own > 0
    ), dof * group.has_slopes


def _held_noise(group: TermGroup, training: Training, learned: Learned) -> tuple[Floats, Floats]:
    """The same for each row, from the fit that left it out.

    A task's held-out errors would not do: they are correlated, so a row would vouch for itself.
    """
    rows = group.rows
    variance, dof = np.zeros_like(rows.y), np.zeros(len(rows))
    for k, split in enumerate(training.splits[1:], 1):
        index = np.flatnonzero(rows.in_fold(split.fold))
        variance[index], dof[index] = (
            own[rows.task[index]] for own in _task_noise(group, learned, k)
        )
    return variance, dof


def _missed_on_new_tasks(group: TermGroup, intercepts: Intercepts | None) -> Floats:
    """(q,) the mean square of the intercepts that lie within one task, which a new task lacks."""
    rows, missed = group.rows, np.zeros(len(group.fits))
    if intercepts is None or rows.level is None:
        return missed
    count, each = counts_of(rows), intercepts.of_rows(intercepts.effects, rows.level)
    for code, effects in zip(rows.level.T + 1, each, strict=True):
        owner = np.zeros(code.max() + 1, np.intp)
        owner[code] = rows.task
        nested = np.bincount(code, owner[code] != rows.task)[code] == 0
        missed += (count * nested) @ np.square(effects) / count.sum()
    return missed


def _gain_from_all_rows(group: TermGroup) -> float:
    """The error with all the rows over that with a fold's, by the random-matrix estimate."""
    if not group.holds or not group.complete:
        return 1.0
    count, ratios = counts_of(group.rows), []
    sizes = np.array([count.sum(), *(count @ ~held for held in group.holds)])
    for fits in group.fits:
        # A fold that kept the variances has the same noise, and about as many effects.
        noise, dof = np.array(
            [
                (own.noise, own.dof)
                for own in (fits[0] if np.isnan(fit.dof) else fit for fit in fits)
            ]
        ).T
        errors = noise * sizes / np.maximum(sizes - dof, 1)
        ratios.append(errors[0] / errors[1:].mean())
    return float(np.clip(np.mean(ratios), 0.6, 1))
