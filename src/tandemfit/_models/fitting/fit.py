"""A fit from top to bottom: summarize the rows, weigh them, learn, and assess."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Factors
from tandemfit._engine.groups import GroupedFactors
from tandemfit._engine.noise import NoisePrior, own_noise
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._engine.passes import RowSource, enough_folds
from tandemfit._engine.posterior import squared_errors
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics, merge
from tandemfit._limits import require_memory
from tandemfit._models.fitted.cluster_errors import ClusterErrors
from tandemfit._models.fitted.families import Gaussian
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.fitting import advice
from tandemfit._models.fitting.assessing import assess, expected_error
from tandemfit._models.fitting.cluster_errors import cluster_errors, wants_clusters
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._models.fitting.small_groups import Stack, stack_groups, unstack
from tandemfit._models.fitting.training import Learned, Split, Training, map_folds
from tandemfit._progress import progress
from tandemfit._robust.judging import Pilot, RowJudge
from tandemfit._robust.odd_tasks import TaskWeights, find_odd_tasks, weigh_by_noise
from tandemfit._robust.wild_rows import Wild, downweight_rows
from tandemfit._sources.source import Source
from tandemfit._uncertainty.assessment import MODEL

_SMALL_MATRICES = 1500
"""Below this many features, BLAS's own threads cost more than they give."""


class Weighed(NamedTuple):
    cells: list[Statistics]
    """Each fold's, with wild rows down-weighted."""
    whole: Statistics
    plain: Factors
    weights: TaskWeights
    wild: Wild
    start: Solution | None
    judge: RowJudge | None = None


def fit_model(source: Source, method: Method) -> FittedModel:
    schema, fits, wild = source.schema, dict[int, GroupFit](), []
    _require_room(source)
    with (
        one_blas_thread() if schema.n_features < _SMALL_MATRICES else nullcontext(),
        progress("Fitting", schema.n_groups if schema.n_groups > 1 else None) as advance,
    ):
        n_folds, resize = source.n_folds, not schema.roles.asks_for_folds
        if n_folds and resize and source.has_rows and schema.n_groups == 1:
            n_folds = enough_folds(np.full(n_folds, source.n_rows / n_folds))
        folds = source.fold_statistics(n_folds) if n_folds else [source.statistics()]
        each = source.n_rows / sum(fold.count.sum() for fold in folds)
        advice.warn_of_light_weights(folds, source.n_rows)
        if stack := stack_groups(source, folds, method):
            fits |= _fit_stack(stack, folds, each, method)
            wild.append(Wild.none(stack.whole))
            advance(len(fits))
        members = Segments.of(schema.groups, 0)
        alone = [group for group in range(schema.n_groups) if group not in fits]
        for group, rows in zip(alone, rows_by_group(source, alone), strict=True):
            tasks = members.order[members.starts[group] :][: members.sizes[group]]
            cells = folds if schema.n_groups == 1 else [fold.take(tasks) for fold in folds]
            sizes = np.array([each * cell.count.sum() for cell in cells[:n_folds]])
            # The judge's pilots and the cells before weighing are each as large as the factors.
            weighed = weigh(cells, n_folds, rows, schema.bounds, method)._replace(judge=None)
            cells.clear()
            scored = enough_folds(sizes) if resize else n_folds
            training = split_training(tasks, scored, rows, weighed)
            training = replace(training, sampled=scored < (source.folding.parts or source.n_folds))
            wild.append(weighed.wild)
            learned = method.learn(training, schema)
            if not (method.blends or training.start):
                training = replace(training, start=learned.references[0].solution)
            fits[group] = _assess(training, learned, resize=resize)
            advance(1)
        parts = [fits[group] for group in range(schema.n_groups)]
        clustered = cluster_errors(source, parts) if wants_clusters(source) else None
    return gaussian_model(source, parts, wild, clustered, Terms())


def _fit_stack(
    stack: Stack, folds: list[Statistics], each: float, method: Method
) -> dict[int, GroupFit]:
    """The fits of the stacked groups, by their codes. A unit of weight is ``each`` rows."""
    source, whole, n_folds = stack.source, stack.scaled(stack.whole), stack.source.n_folds
    cells = [stack.scaled(fold.take(stack.tasks)) for fold in folds] if n_folds else []
    if resize := not source.schema.roles.asks_for_folds:
        n_folds = enough_folds(np.array([each * cell.count.sum() for cell in cells[:n_folds]]))
    weights = TaskWeights.equal(whole.n_tasks)
    weighed = Weighed(cells, whole, stack.factors, weights, Wild.none(whole), None)
    training = split_training(stack.tasks, n_folds, stack.rows, weighed)
    grouped = [GroupedFactors.of(split.plain, stack.groups) for split in training.splits]
    splits = [
        replace(old, train=new, plain=new)
        for old, new in zip(training.splits, grouped, strict=True)
    ]
    training = replace(training, splits=splits, sampled=n_folds < source.n_folds)
    fit = _assess(training, method.learn(training, source.schema), resize=resize)
    if method.blends:
        note = f"{len(stack.chosen):,} small groups were fitted together, and share one blend."
        fit = replace(fit, notes=(*fit.notes, note))
    return dict(zip(stack.chosen.tolist(), unstack(stack, fit), strict=True))


def gaussian_model(
    source: Source,
    parts: list[GroupFit],
    wild: list[Wild],
    clustered: ClusterErrors | None,
    terms: Terms,
) -> FittedModel:
    """Put the groups together, and give the notices that they call for."""
    schema = source.schema
    family = Gaussian(schema.log_targets)
    model = FittedModel(schema, family, tuple(parts), source.folds_about, clustered, terms)
    nonnegative = (source.survey.target_range[0] >= 0) & ~schema.log_targets
    model = replace(model, nonnegative=np.tile(nonnegative, (schema.n_tasks + 1, 1)))
    advice.warn_of_wild_rows(model, wild)
    advice.suggest_share_within(model)
    advice.warn_of_lone_rows(model)
    return model


def _require_room(source: Source) -> None:
    if source.in_memory:
        d, n_tasks = source.schema.n_features, source.schema.n_tasks
        cells = min(source.n_rows, n_tasks * (d + 1)) * (d + 1) * (source.n_folds + 1)
        fix = "Use fewer features, or SharedRidge, which needs no folds."
        require_memory(8 * (3 * cells + 4 * d * min(d, source.n_rows)), "this fit", fix)


def weigh(
    cells: list[Statistics], n_folds: int, rows: RowSource | None, bounds: Floats, method: Method
) -> Weighed:
    """Down-weight wild rows and noisy tasks. ``cells`` are the folds', then any other rows'."""
    n_tasks, pilot = cells[0].n_tasks, None
    wild, judge = Wild.none(cells[0]), None
    if method.robust and rows is not None:
        cells, pilot, wild, judge = downweight_rows(
            rows, cells, n_folds, bounds, partial(_pilot, method)
        )
    whole = merge(cells)
    if not method.robust:
        plain = factorize(whole, method.scaling(whole))
        return Weighed([*cells], whole, plain, TaskWeights.equal(n_tasks), wild, None)
    pilot = pilot or _pilot(method, whole, None)
    weights, start, _ = weigh_by_noise(pilot.factors, pilot.weighing)
    return Weighed([*cells], whole, pilot.factors, weights, wild, start, judge)


def _pilot(method: Method, statistics: Statistics, known: Pilot | None) -> Pilot:
    scaling = method.scaling(statistics)
    if scaling.intercept:
        # Any centre gives the same fit, but one dragged off by a corrupt task costs digits.
        d = statistics.n_features
        middle = np.median(statistics.mean[statistics.count > 0, d:], axis=0)
        scaling = replace(scaling, centre=np.concatenate([scaling.centre[:d], middle]))
    factors = factorize(statistics, scaling)
    return Pilot(factors, find_odd_tasks(factors, known.weighing if known else None))


def split_training(tasks: Ints, n_folds: int, rows: RowSource | None, weighed: Weighed) -> Training:
    """Factor each fold's rows, to be scored on, and the others."""
    cells, weights, plain = weighed.cells, weighed.weights, weighed.plain
    advice.warn_of_repeats(plain)
    sizes = [cell.count.sum() for cell in cells]
    folds = [i for i in range(n_folds) if sizes[i] and np.count_nonzero(sizes) > 1]

    def others(fold: int) -> Factors:
        return factorize(merge(cells[:fold] + cells[fold + 1 :]), plain.scaling)

    trains = map_folds(others, folds, plain)
    helds = map_folds(lambda i: factorize(cells[i], plain.scaling, to_score=True), folds, plain)
    cells.clear()
    splits = [Split(weights.apply(plain), plain)]
    for fold, train, held in zip(folds, trains, helds, strict=True):
        splits.append(Split(weights.apply(train), train, held, fold))
    return Training(tasks, weighed.whole, splits, rows, weights, weighed.wild, weighed.start)


def _assess(training: Training, learned: Learned, *, resize: bool) -> GroupFit:
    """Find each task's noise and error, calibrate the intervals, and keep the result."""
    reference, plain = learned.references[0], training.splits[0].plain
    own = own_noise(reference.errors, training.weights.weight)
    assessed = assess(training, learned, NoisePrior.of(*own), resize=resize)
    noise = assessed.noise.shrink(*own)
    errors = assessed.errors.with_misses(*training.wild.powers[1:])
    coef, new_error = learned.new_tasks or (learned.rule.population, None)
    if new_error is not None:
        new_error = new_error + training.wild.powers[1].sum(axis=0) / plain.count.sum()
    test = np.divide(
        errors.squares[:, MODEL],
        errors.count[:, None],
        out=expected_error(noise, reference.errors),
        where=errors.count[:, None] > 0,
    )
    fit = GroupFit(
        statistics=training.statistics,
        scaling=plain.scaling,
        weights=training.weights,
        wild=training.wild.rows,
        rule=learned.rule,
        reference=reference.solution,
        coef=plain.scaling.to_user(learned.coefs[0]),
        population=plain.scaling.to_user(coef),
        noise=noise,
        noise_prior=assessed.noise,
        train=squared_errors(plain, learned.coefs[0]) / training.statistics.weight[:, None],
        test=test,
        method=assessed.method,
        errors=errors,
        widths=assessed.widths,
        notes=tuple(learned.notes),
        chosen_error=new_error,
    )
    vars(fit)["factors"] = training.whole  # a model from a file factors its statistics again
    return fit
