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
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.groups import GroupedFactors
from tandemfit._engine.posterior import error_products, squared_errors
from tandemfit._engine.priors import Isotropic, whiten
from tandemfit._engine.reduced import Reduced
from tandemfit._engine.solver import Solution, reduce_without, solve
from tandemfit._engine.statistics import Statistics, sum_by
from tandemfit._robust.fences import fences
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._uncertainty.posteriors import Posteriors, times
from tandemfit._uncertainty.units import of_groups

_FOLDS = 5
_TASKS_TO_JUDGE = 10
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


def population_errors(
    statistics: Statistics, factors: Factors, posteriors: Posteriors, weights: TaskWeights
) -> Floats:
    """(G, q) the ``population_error`` of many small groups, with weighted ``factors``."""
    groups, n = posteriors.groups, posteriors.n_groups
    rank = np.argsort(_in_order(statistics, groups)) - posteriors.starts[groups]
    cell, m = groups * _FOLDS + rank % _FOLDS, posteriors.coef.shape[1]
    (sums,) = factors.total(_sums_by_cell, posteriors, cell)
    others = np.einsum("kl,glij->gkij", 1 - np.eye(_FOLDS), sums.reshape(n, _FOLDS, m, -1))
    # In units of the shared prior, so that an infinite penalty needs no care.
    scale = np.ones((n, 1, m, 1))
    scale[:, 0, 1:, 0] = np.sqrt([[own.shared.variance] for own in posteriors.solutions])
    gram = others[..., :m] * scale * scale.mT + np.diag(np.arange(m) > 0)
    gram[..., 0, 0] += gram[..., 0, 0] == 0
    coef = scale * np.linalg.solve(gram, scale * others[..., m:])
    squares = squared_errors(factors, coef.reshape(n * _FOLDS, m, -1)[cell])
    errors = posteriors.sums(squares, 1 / weights.weight) / posteriors.sums(factors.count)[:, None]
    return np.where((np.bincount(groups) > 1)[:, None], errors, np.nan)


def _sums_by_cell(block: Block, posteriors: Posteriors, cell: Ints) -> tuple[Floats]:
    white = whiten(block, posteriors.prior)
    products = white.design.mT @ np.concatenate([white.design, white.response], axis=2)
    return (sum_by(cell[block.tasks], products, posteriors.n_groups * _FOLDS),)


def prior_shares(
    factors: Factors,
    posteriors: Posteriors,
    population: Floats,
    noise: Floats,
    weights: TaskWeights,
    scored: Bools,
) -> Floats:
    """(G, 2, q) the share of the prior's variance that known tasks show, up to 1; and their own.

    Slopes that vary on a feature which also tells tasks apart, such as latitude, are offset by the
    intercepts. A prior cannot know that, and would make a new task far too uncertain.
    """
    scaled = posteriors.units.scaled(population)
    squares, reach = factors.collect(_against_population, posteriors, scaled)
    # Tasks that `adapt` added have no scored rows, and must not change what is shared.
    known = 1.0 * (scored & ~weights.freedom.any(axis=1))
    excess, n = squares - noise, posteriors.sums(known)[:, None]
    mean = posteriors.means(excess, known)
    variance = posteriors.means(np.square(excess - mean[posteriors.groups]), known)
    # Three standard errors up, so that a prior that fits is left alone.
    seen = mean + 3 * np.sqrt(variance / np.maximum(n, 1))
    expected = posteriors.means(reach, known)[:, None] * posteriors.noise
    usable = (expected > 0) & (n >= _TASKS_TO_JUDGE)
    share = np.divide(seen, expected, out=np.ones_like(seen), where=usable)
    return np.stack([np.clip(share, 0.01, 1), mean], axis=1)


def _against_population(
    block: Block, posteriors: Posteriors, population: Floats
) -> tuple[Floats, Floats]:
    """A task's mean squared error under the ``population``, and what the prior expects of it."""
    group, design = posteriors.groups[block.tasks], block.design
    errors = block.response - times(design, of_groups(population, group))
    diagonal, roots = posteriors.parted
    reach = np.vecdot(np.einsum("bkm,bkm->bm", design, design), of_groups(diagonal, group))
    if roots is not None:
        reach += np.square(times(design, of_groups(roots, group))).sum(axis=(1, 2))
    mass = np.where(block.weight > 0, block.weight, np.inf)
    return (block.residual + np.square(errors).sum(axis=1)) / mass[:, None], reach / mass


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
            each = products[sound, target, 1, 1] / least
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
    order = _in_order(statistics, groups)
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


def _in_order(statistics: Statistics, groups: Ints) -> Ints:
    """The tasks by group and mean target. Their features, and not their names, decide ties."""
    distance = scores = np.zeros(statistics.n_tasks)
    # A few columns at a time, since the means of many tasks are as large as the table.
    for means in np.array_split(statistics.mean, 1 + statistics.n_features // 8, axis=1):
        scores = (means - means.mean(axis=0)) / (means.std(axis=0) + 1e-300)
        distance = distance + np.square(scores).sum(axis=1)
    distance, target = distance.round(6), scores[:, -1].round(9)
    return np.lexsort([distance, statistics.count, target, groups])


def _task_folds(statistics: Statistics) -> Ints:
    """(T,) dealt in turn."""
    fold = np.zeros(statistics.n_tasks, np.intp)
    fold[_in_order(statistics, fold)] = np.arange(len(fold)) % _FOLDS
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
