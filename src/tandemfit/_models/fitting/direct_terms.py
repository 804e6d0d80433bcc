"""Lines under squared loss, beside terms.

The estimator learns them in its own way from what the joint model's terms leave, on each split.
So every kind of sharing works with terms.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factoring import factorize
from tandemfit._engine.noise import NoisePrior, own_noise
from tandemfit._engine.passes import InMemory, Mapped, RowSource
from tandemfit._engine.posterior import fitted_variance, linear_prediction
from tandemfit._engine.priors import Covariance, Isotropic, Prior
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import solve
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._families.intervals.residuals import TaskNoise
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.lines import Lines, ResidualLines
from tandemfit._models.fitted.rules import Blend
from tandemfit._models.fitting.group import LinesFit, drops_slopes
from tandemfit._models.fitting.held_out import RowPredictions, Seen, fixed
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.sums import FoldSums
from tandemfit._models.fitting.terms.joint import JointFit
from tandemfit._models.fitting.terms.passes import fold_statistics, with_targets
from tandemfit._models.fitting.training import Fit, Learned, Split, Training, map_folds
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._sources.source import Source
from tandemfit._uncertainty.assessment import POOLED, Assessment, optimism
from tandemfit._uncertainty.new_tasks import population_error


@dataclass(frozen=True)
class Baselines:
    """One pooled line and separate ones, as a fit without terms has them."""

    coefs: list[dict[int, Floats]]
    """For each of the two, the coefficients without each fold, and for -1 with all."""
    errors: Assessment
    weights: TaskWeights

    @classmethod
    def of(
        cls, source: Source, method: Method, rows: RowSource, training: Training
    ) -> tuple["Baselines", Scaling]:
        """With the scaling of all the features, which the ``training`` may lack."""
        errors, pooling = FoldSums(training, Learned.gaussian(training.pooled)).errors(), training
        if drops_slopes(source, method):
            cells = fold_statistics(Mapped(rows, _as_one_task), 1, source.n_folds)
            whole, equal = merge(cells), TaskWeights.equal(1)
            given = cells, whole, factorize(whole, method.scaling(whole)), equal, training.outliers
            pooling = Training.of(training.tasks[:1], training.folds, None, *given)
            errors.squares[:, POOLED] = np.nan
        coefs = [
            {s.fold: s.plain.scaling.to_user(f.coef) for s, f in zip(own.splits, fits, strict=True)}
            for own, fits in ((pooling, pooling.pooled), (training, training.separate))
        ]
        return cls(coefs, errors, training.weights), pooling.whole.scaling

    def seen(self, rows: Rows) -> list[Seen]:
        found = []
        for coefs in self.coefs:
            x, task = rows.x[:, : coefs[-1].shape[1] - 1], rows.task % len(coefs[-1])
            mean = linear_prediction(x, task, coefs[-1])
            for fold in coefs.keys() - {-1}:
                held = np.flatnonzero(rows.in_fold(fold))
                mean[held] = linear_prediction(x[held], task[held], coefs[fold])
            belief = Normal(mean, np.zeros_like(mean))
            found.append(Seen.of(belief, belief))
        return found


def _as_one_task(rows: Rows) -> Rows:
    return replace(rows, task=np.zeros(len(rows), np.intp))


def fit_beside_terms(joint: JointFit, baselines: Baselines) -> LinesFit:
    group, rows = joint.group, joint.rows
    training, learned = _learn(joint, baselines.weights)
    seen = _seen(joint, training, learned)
    noise = TaskNoise.of(training.statistics, learned.references[0].errors, group.task_weight)
    noise = replace(noise, understated=True)
    if drops_slopes(group.source, group.method) or not seen.scored.any():
        # The residuals cannot tell the tasks apart, so all get the likelihood's noise.
        likeliest = np.array([[fit.noise for fit in joint.splits[0]]])
        prior, each = NoisePrior.of(likeliest, np.ones(1)), likeliest.repeat(len(noise.dof), axis=0)
        noise = replace(noise, unshrunk=each, dof=0 * noise.dof, prior=prior)
    views = [*map(fixed, [seen, *baselines.seen(rows)])]
    predictions = RowPredictions(
        InMemory(rows), views, group.family, group.count, True, baselines.errors
    )
    # The folds' factors are most of the memory, and have served.
    whole = replace(learned, coefs=learned.coefs[:1], references=learned.references[:1])
    lines = partial(_lines, joint, replace(training, splits=training.splits[:1]), whole)
    return LinesFit(group.family, predictions, noise, lines, (*learned.notes,), joint.as_terms())


def _joint_prior(joint: JointFit, i: int) -> Prior:
    """Split i's prior of the tasks' lines; over several targets, a geometric mean."""
    group, size = joint.group, joint.group.schema.n_features + 1
    own = np.exp(np.mean([np.log(fit.variances.own[:size]) for fit in joint.splits[i]], axis=0))
    # Tuning works on the logarithms of a covariance, so a variance that is not wanted stays tiny.
    own[0] *= 1 if group.method.intercept and len(group.tasks) > 1 else 1e-12
    return Covariance(own) if len(own) == size > 1 else Isotropic(0.0, float(own[0]))


def _learn(joint: JointFit, weights: TaskWeights) -> tuple[Training, Learned]:
    """One pass: the statistics of what each split's terms leave, and the estimator's lines."""
    group, q = joint.group, len(joint.splits[0])
    assert group.rows is not None
    slopes = not drops_slopes(group.source, group.method)
    n_folds, n_splits = (group.source.n_folds, len(joint.splits)) if slopes else (0, 1)
    left = Mapped(group.rows, joint.offsets(n_splits).left_of)
    cells = fold_statistics(left, len(group.tasks), n_folds)

    def of_split(i: int) -> list[Statistics]:
        return [with_targets(cell, slice(i * q, i * q + q)) for cell in cells]

    whole = merge(of_split(0) if n_folds else cells)
    plain = factorize(whole, group.method.scaling(whole))
    used = [i for i, held in enumerate(joint.holds, 1) if n_folds and held.any()]
    splits = map_folds(
        lambda i: Split.without(joint.folds.held[i - 1], of_split(i), plain.scaling, weights),
        used,
        plain,
    )
    training = Training(
        group.tasks,
        whole,
        [Split(weights.apply(plain), plain), *splits],
        Mapped(group.rows, joint.offsets(1).left_of),
        weights,
        group.outliers,
        joint.folds,
        priors=[_joint_prior(joint, i) for i in [0, *used]],
    )
    if slopes:
        return training, group.method.learn(training, group.schema)
    fit = Fit.of(training.whole, solve(training.whole, training.priors[0], None))
    rule = Blend({"joint": 1.0}, {"joint": fit.solution}, fit.solution.population)
    note = "The tasks have too few rows for slopes of their own on so many features."
    return training, Learned(rule, [fit.coef], [fit], [note])


def _seen(joint: JointFit, training: Training, learned: Learned) -> Seen:
    """Each row under the lines and terms of the fit that left it out.

    Its task's noise is that fit's too. Held-out errors would not do: they are correlated, so a row
    would vouch for itself.
    """
    group, rows, design = joint.group, joint.rows, joint.terms.design
    weight, scaling = group.task_weight, training.whole.scaling
    fitted = linear_prediction(rows.x, rows.task, scaling.to_user(learned.coefs[0]))
    fitted += joint.terms_at(0).mean
    mean, (variance, noise) = fitted.copy(), np.zeros((2, *fitted.shape))
    leverage, dof = np.zeros((2, len(rows)))
    places = {split.fold: k for k, split in enumerate(training.splits)}
    for i, (fold, held) in enumerate(zip(joint.folds.held, joint.holds, strict=True), 1):
        x, task, terms = rows.x[held], rows.task[held], joint.terms_at(i, held)
        if (k := places.get(fold)) is not None:
            reference = learned.references[k]
            lines = linear_prediction(x, task, scaling.to_user(learned.coefs[k]))
            leverage[held] = weight[task] * fitted_variance(
                reference.factors, reference.solution, scaling.design(x), task
            )
            whole, own = (learned.references[j].solution.shared.noise for j in (0, k))
            unit = np.divide(whole, own, out=np.ones_like(own), where=own > 0)
            task_noise, task_dof = own_noise(reference.errors, weight)
            noise[held], dof[held] = (task_noise * unit)[task], task_dof[task]
        else:
            lines = np.column_stack([fit.lines(design)[held] for fit in joint.splits[i]])
            mass = sum_by(rows.task, joint.model.latents[0].weight * ~held, len(weight))[task]
            leverage[held] = weight[task] / (mass + 1 / joint.splits[i][0].variances.own[0])
        mean[held], variance[held] = lines + terms.mean, terms.variance
    scored = np.any([np.zeros(len(rows), bool), *joint.holds], axis=0)
    factor, counted = np.full(mean.shape, _gain_from_all_rows(joint) * _optimism(joint)), scored
    if joint.folds.sampled:
        assert rows.fold is not None
        counted = rows.fold >= 0
        factor[~scored] *= _as_if_held_out(joint, rows.y - mean, rows.y - fitted, scored)[~scored]
    inflation = np.broadcast_to(1 + leverage[:, None], mean.shape)
    beliefs = Normal(fitted, 0 * variance), Normal(mean, variance)
    return Seen(*beliefs, scored, counted, factor, inflation, noise, dof)


def _as_if_held_out(joint: JointFit, held: Floats, fitted: Floats, scored: Floats) -> Floats:
    """(n, q) on the squares of ``fitted`` errors, to make them as large as ``held``-out ones."""
    group, rows = joint.group, joint.rows
    variance = _joint_prior(joint, 0).isotropic().intercept * group.task_weight
    leverage = variance / (1 + variance * np.maximum(group.count, 2))
    factor, mass = (1 - leverage)[rows.task, None] ** -2, rows.repeats * rows.trust * scored
    scale = mass @ np.square(held) / (mass @ (factor * np.square(fitted)) + 1e-300)
    return factor * np.where(rows.trust[:, None] < 0.5, 1, scale)


def _optimism(joint: JointFit) -> Floats:
    """(q,) folds that kept the variances of all rows have seen that much of their own rows."""
    each = zip(joint.splits[0], joint.splits[-1], strict=True)
    seen = [fit.n_tuned * np.isnan(fold.dof) + fold.borrowed_dof for fit, fold in each]
    return np.array([optimism(dof, joint.model.latents[0].n_rows) for dof in seen])


def _gain_from_all_rows(joint: JointFit) -> float:
    """The error with all the rows over that with a fold's, by the random-matrix estimate."""
    if joint.folds.asked or not (joint.holds and joint.complete):
        return 1.0
    ratios = []
    sizes = np.array([fit.latents[0].n_rows for fit in (joint.model, *joint.refits.values())])
    for fits in zip(*joint.splits, strict=True):
        if np.isnan(fits[1].dof):  # the folds kept the variances, and so have the same noise
            errors = np.array([fit.inflation for fit in fits])
        else:
            noise, dof = np.array([(fit.noise, fit.dof) for fit in fits]).T
            errors = noise * sizes / np.maximum(sizes - dof, 1)
        ratios.append(errors[0] / errors[1:].mean())
    return float(np.clip(np.mean(ratios), 0.6, 1))


def _lines(
    joint: JointFit,
    training: Training,
    learned: Learned,
    noise: TaskNoise | None,
    errors: Assessment,
) -> tuple[Lines]:
    """With the noise that held-out rows show, and the terms that a new task lacks."""
    lines, group, rows = (
        learned.lines(ResidualLines, training, noise, errors),
        joint.group,
        joint.rows,
    )
    reference, error = lines.reference, lines.chosen_error
    if error is None:
        plain = training.splits[0].plain
        error = population_error(training.statistics, plain, training.weights, reference)
    if (intercepts := joint.levels[0]) is not None:
        each = intercepts.of_rows(intercepts.effects, joint.levels_within_tasks(rows))
        error = error + sum(rows.repeats @ np.square(own) for own in each) / rows.repeats.sum()
    level = (group.count * group.task_weight) @ lines.noise / group.count.sum()
    error = error + joint.new_task_variance + np.maximum(level - reference.shared.noise, 0)
    honest = replace(reference, shared=replace(reference.shared, noise=level))
    return (replace(lines, reference=honest, chosen_error=error, factored=training.whole),)
