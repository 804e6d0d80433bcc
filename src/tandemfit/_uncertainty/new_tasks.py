"""The error on tasks that have no rows yet, and the best line for them, by holding out tasks.

The population's slopes are learned mostly within tasks. Between tasks they may be quite wrong: a
person's wage rises fast with experience, yet older people earn little more. Known tasks make up
for that in their intercepts, but a new one cannot, and is then better served by one pooled fit.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.blend import blend_weights
from tandemfit._engine.factors import Factors
from tandemfit._engine.groups import GroupedFactors
from tandemfit._engine.posterior import error_products
from tandemfit._engine.priors import Isotropic
from tandemfit._engine.reduced import Reduced
from tandemfit._engine.solver import Solution, reduce_without, solve
from tandemfit._engine.statistics import Statistics, sum_by
from tandemfit._robust.fences import fences
from tandemfit._robust.outlier_tasks import TaskWeights

_FOLDS = 5
_FEWEST_TASKS = 4
"""Among fewer, held-out tasks cannot tell one line from another."""
_APART = 0.1
"""A few tasks cannot vouch for a population this far from the pooled fit, as a share of error."""
_AS_GOOD = 1.02
"""Within this factor of the best error, the population stays: its slopes are the more precise."""


class NewTasks(NamedTuple):
    coef: Floats
    """(1 + d, q) in scaled units."""
    error: Floats
    """(q,) mean squared error; NaN if there is one task."""


def population_error(
    statistics: Statistics, plain: Factors, weights: TaskWeights, solution: Solution
) -> Floats:
    """(q,) the mean squared error of the ``solution``'s population on tasks it has not seen."""
    fold = _task_folds(statistics)
    if not fold.any():
        return np.full(statistics.n_targets, np.nan)
    coefs = _held_out_populations(plain, weights, solution, fold)
    return error_products(plain, [coefs], fold).sum(axis=(0, 2, 3)) / statistics.count.sum()


def choose_for_new_tasks(
    statistics: Statistics,
    plain: Factors,
    weights: TaskWeights,
    population: Floats,
    reference: Solution,
    pooled: Solution,
) -> NewTasks:
    """The ``population``, which is close to that of ``reference``, or a mix with pooled ridges."""
    if isinstance(plain, GroupedFactors):
        return _choose_in_groups(statistics, plain, population, reference, pooled)
    if statistics.n_tasks < _FEWEST_TASKS:
        return NewTasks(population, population_error(statistics, plain, weights, reference))
    fold, sound = _task_folds(statistics), _sound_tasks(statistics, weights)

    # The likelihood counts rows, but a feature of the tasks has only as many values as they.
    rows = np.bincount(fold, plain.count * sound)
    strong = 0.3 * plain.mean_square * (rows.sum() - np.append(rows, 0))
    problems = reduce_without(plain, Isotropic(0.0), np.where(sound, fold, -1), len(rows))

    def ridges(problem: Reduced, strong: float) -> list[Floats]:
        alpha = pooled.shared.alpha
        return [problem.coefficients(own) for own in (alpha, max(alpha, strong))]

    lines = np.array([*map(ridges, problems, strong)])
    own = _held_out_populations(plain, weights, reference, fold)
    products = error_products(plain, [own, lines[:-1, 0], lines[:-1, 1]], fold)
    chosen, errors = population.copy(), []
    every = np.concatenate([population[None], lines[-1]])
    for target in range(statistics.n_targets):
        loss, share = products[sound, target].sum(axis=0), np.array([1.0, 0, 0])
        if (least := np.diagonal(loss).min()) > 0:
            # The evidence is in tasks, not in rows, and a few large ones may hold most of it.
            each = products[sound, target, 1, 1]
            evidence = each.sum() ** 2 / (each @ each)
            best = blend_weights(loss * (evidence / least), np.array([0, 1.0, 0]))
            worse = loss[0, 0] > _AS_GOOD * (best @ loss @ best)
            apart = loss[0, 0] + loss[1, 1] - 2 * loss[0, 1] > _APART * least
            share = best if worse or (apart and len(fold) < 2 * _FOLDS) else share
        chosen[:, target] = share @ every[..., target]
        errors.append(share @ products[:, target].sum(axis=0) @ share)
    return NewTasks(chosen, np.array(errors) / statistics.count.sum())


def _choose_in_groups(
    statistics: Statistics,
    plain: GroupedFactors,
    population: Floats,
    reference: Solution,
    pooled: Solution,
) -> NewTasks:
    """One mix with the pooled ridge for all groups; the error is NaN in those of too few tasks."""
    groups, (rows, sizes, _) = plain.groups, plain.sizes
    judged, errors = sizes >= _FEWEST_TASKS, np.full((plain.n_groups, plain.n_targets), np.nan)
    if not judged.any():
        return NewTasks(population, errors)
    order = np.lexsort([statistics.mean[:, -1], groups])
    fold = np.argsort(order) % np.minimum(sizes, _FOLDS).astype(np.intp)[groups]
    lines = np.empty((2, plain.n_tasks, *population.shape[1:]))
    for k in range(fold.max() + 1):
        others = plain.reweighted(1.0 - ((fold == k) & judged[groups]))
        for line, solution in zip(lines, (reference, pooled), strict=True):
            line[fold == k] = solve(others, solution.prior, None).population[groups[fold == k]]
    products = sum_by(groups, error_products(plain, lines), plain.n_groups)
    chosen = population.copy()
    for target, loss in enumerate(products[judged].sum(axis=0)):
        evidence = sizes[judged].sum() / np.diagonal(loss).min()
        best = blend_weights(loss * evidence, np.array([0, 1.0]))
        share = best if loss[0, 0] > _AS_GOOD * (best @ loss @ best) else np.array([1.0, 0])
        chosen[judged, :, target] += share[1] * (pooled.population - population)[judged, :, target]
        errors[judged, target] = products[judged, target] @ share @ share / rows[judged]
    return NewTasks(chosen, errors)


def _task_folds(statistics: Statistics) -> Ints:
    """(T,) dealt in the order of their mean targets, which does not depend on their names."""
    fold = np.empty(statistics.n_tasks, np.intp)
    fold[np.argsort(statistics.mean[:, -1], kind="stable")] = np.arange(len(fold)) % _FOLDS
    return fold


def _held_out_populations(
    plain: Factors, weights: TaskWeights, solution: Solution, fold: Ints
) -> Floats:
    """(folds, 1 + d, q) at the ``solution``'s penalties, without each fold's tasks."""
    others = reduce_without(weights.apply(plain), solution.prior, fold, n := fold.max() + 1)
    return np.stack([kept.coefficients(solution.shared.alpha) for kept in islice(others, n)])


def _sound_tasks(statistics: Statistics, weights: TaskWeights) -> Bools:
    """(T,) all but the outliers whose targets lie far beyond the tail of the other tasks'."""
    sound, d = ~weights.outliers, statistics.n_features
    if sound.all():
        return sound
    mean, within = statistics.mean[:, d:], statistics.scatter(d) / statistics.weight[:, None]
    sizes = np.sqrt(within + np.square(mean - np.median(mean, axis=0)))
    moves = (within > 0) | (statistics.count[:, None] <= 1)
    limits = [fences(size, own * 1.0)[1] for size, own in zip(sizes.T, moves.T, strict=True)]
    return sound | (sizes <= limits).all(axis=1)
