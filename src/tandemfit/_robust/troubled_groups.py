"""Which of many small groups need a fit of their own, for an outlier, an outlier task or a pattern.

The tests lean towards alarm, since a false one costs only time.
"""

from functools import partial

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import Block, spectrum, squared_norm
from tandemfit._engine.groups import GroupedFactors
from tandemfit._engine.likelihood import noise_scale
from tandemfit._engine.noise import STANDS_OUT, normal_score
from tandemfit._engine.passes import RowSource, join_terms
from tandemfit._engine.posterior import leave_one_out
from tandemfit._engine.priors import whiten
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution, white_residual
from tandemfit._engine.statistics import sum_by
from tandemfit._robust.fences import SCORE, fences
from tandemfit._robust.outlier_tasks import FEWEST_TASKS, SUSPECT, target_moments
from tandemfit._robust.outliers import LOG_MEAN, STRICT

_DOUBT = 10.0
"""Half of that of the fences."""
_PATTERN = 2.0
"""A normal score. Below it a group's own covariance would be shrunk to nearly nothing."""


def with_outlier_tasks(
    factors: GroupedFactors, solution: Solution, noise: Floats, dof: Floats
) -> Bools:
    """(G,) given each task's own ``noise`` (T, q) and its degrees of freedom (T,)."""
    groups, n = factors.groups, factors.n_groups

    def stands_out(variance: Floats, dof: Floats) -> Bools:
        squares, dof = variance * dof[:, None], dof[:, None]
        others, rest = (sum_by(groups, own, n)[groups] - own for own in (squares, dof))
        ratio = variance * rest / np.maximum(others, 1e-16 * squares + 1e-300)
        score = normal_score(ratio, np.maximum(dof, 0.5), np.maximum(rest, 0.5))
        return (score.max(axis=1) > STANDS_OUT) & (np.minimum(dof, rest)[:, 0] >= 0.5)

    within, mean = factors.collect(target_moments)
    between = np.square(mean - _medians(groups, mean)[groups])
    far = np.maximum(within, between) > SUSPECT * _medians(groups, within + between)[groups]
    apart = far.any(axis=1) | stands_out(*factors.collect(_slope_residuals, solution))
    apart &= factors.sizes[1, groups] >= FEWEST_TASKS
    return np.bincount(groups, apart | stands_out(noise, dof), n) > 0


def _slope_residuals(block: Block, solution: Solution) -> tuple[Floats, Floats]:
    """The mean square of a task's whitened residuals along its directions, and their number."""
    white, shared = whiten(block, solution.prior), solution.shared.at(block.tasks)
    n = np.count_nonzero(block.eigen, axis=1) * 1.0
    return squared_norm(white_residual(white, shared.coef)[:, :-1].mT) / (n[:, None] + 1e-300), n


def _medians(groups: Ints, values: Floats) -> Floats:
    """(G, q) of ``values`` (T, q)."""
    sizes = np.bincount(groups)
    ranked = np.column_stack([own[np.lexsort([own, groups])] for own in values.T])
    starts = np.cumsum(sizes) - sizes
    return (ranked[starts + (sizes - 1) // 2] + ranked[starts + sizes // 2]) / 2


def with_outliers(factors: GroupedFactors, solution: Solution, source: RowSource) -> Bools:
    """(G,) by the leave-one-out errors, in units of their geometric mean in the group."""
    task, count, scores = source.reduce(partial(_left_out, factors, solution), join_terms)
    total = partial(sum_by, group := factors.groups[task], n_groups=factors.n_groups, weight=count)
    rows = factors.sizes[0][:, None]
    squares = np.square(scores)
    squares += 1e-12 * (total(squares) / rows)[group] + 1e-300
    squares /= np.exp(total(np.log(squares)) / rows - LOG_MEAN)[group]
    tail = [fences(own, count).min() for own in np.copysign(np.sqrt(squares), scores).T]
    beyond = total(squares > np.square(np.maximum(SCORE * (1 + _DOUBT / rows), tail))[group]) > 0
    masked = total(squares * (squares > STRICT**2)) > total(squares) / 2
    return np.asarray((beyond | masked).any(axis=1))


def _left_out(factors: GroupedFactors, solution: Solution, rows: Rows) -> tuple[Floats | Ints, ...]:
    errors, variance = leave_one_out(factors, [solution], rows)
    count = np.ones(len(rows)) if rows.count is None else rows.count
    return rows.task, count, errors[0] / np.sqrt(1 + variance[0, :, None])


def with_own_directions(factors: GroupedFactors, solution: Solution) -> Bools:
    """(G,) whether the tasks differ along some directions more than along others.

    This is John's test of sphericity, on the tasks' pulls in units of their expected covariance.
    """
    expected, seen = factors.total(_pull_products, solution, factors.groups, factors.n_groups)
    eigen, axes, _ = spectrum(expected)
    real = eigen > 1e-6 * eigen[:, :1]
    axes = axes / np.sqrt(np.where(real, eigen, np.inf))[..., None]
    seen, m = axes @ seen @ axes.mT, real.sum(axis=1)
    uneven = m * squared_norm(seen).sum(axis=1) / (seen.trace(0, 1, 2) ** 2 + 1e-300) - 1
    draws, dof = (factors.sizes[1] - 1) * factors.n_targets, np.maximum((m - 1) * (m + 2) / 2, 1)
    return normal_score((draws * m + 2) * uneven / (2 * dof), dof) > _PATTERN


def _pull_products(
    block: Block, solution: Solution, groups: Ints, n_groups: int
) -> tuple[Floats, ...]:
    white, shared = whiten(block, solution.prior), solution.shared.at(block.tasks)
    pulls = white.pull(white_residual(white, shared.coef) * noise_scale(shared))
    own = groups[block.tasks]
    return tuple(sum_by(own, rows.mT @ rows, n_groups) for rows in (white.design, pulls))
