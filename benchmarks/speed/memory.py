"""Extreme shapes in memory."""

from functools import partial

import numpy as np
from sklearn.linear_model import Ridge

from benchmarks import peers
from benchmarks.harness import best_of, peak_extra_memory
from benchmarks.speed import Figure
from tandemfit import SharedRidge, TandemRegressor

LINES, DEFAULT = "TandemRegressor(curves=False)", "the default"
MODELS = {
    "SharedRidge": SharedRidge,
    LINES: partial(TandemRegressor, curves=False),
    DEFAULT: TandemRegressor,
}


def shuffled_tasks(n_tasks, rows_each, d):
    """Rows in random order, with the task in column 0."""
    rng = np.random.default_rng(0)
    task = rng.permutation(n_tasks * rows_each) % n_tasks
    X = rng.standard_normal((len(task), 1 + d))
    coef = (rng.normal(size=1 + d) + 0.5 * rng.normal(size=(n_tasks, 1 + d))) / np.sqrt(1 + d)
    y = coef[task, 0] + rng.normal(size=len(task))
    for start in range(0, len(y), 10_000):
        rows = slice(start, start + 10_000)
        y[rows] += np.einsum("nd,nd->n", X[rows, 1:], coef[task[rows], 1:])
    X[:, 0] = task
    return X, y


def grouped_tasks(n_groups):
    """Two tasks of 20 rows and 5 features to a group, which is the last column."""
    X, y = shuffled_tasks(2 * n_groups, 20, 5)
    return np.column_stack([X, X[:, 0] // 2]), y


def warm_up():
    for kind in MODELS.values():
        kind(task=0).fit(*shuffled_tasks(20, 20, 3))


def timed(estimator, X, y):
    return best_of(partial(estimator.fit, X, y))


def tall(options):
    X, y = shuffled_tasks(round(500 * options.scale), 2000, 100)
    ridge = timed(Ridge(), np.ascontiguousarray(X[:, 1:]), y)
    for name, goal in ("SharedRidge", 1), (LINES, 5), (DEFAULT, 5):
        work = f"1M × 100 × 500 tasks over one Ridge: {name}"
        yield from Figure.of_times(work, timed(MODELS[name](task=0), X, y), ridge, goal)


def groups(options):
    for n_groups, name, goal in (200, DEFAULT, 10), (500, LINES, 10), (500, "SharedRidge", None):
        X, y = grouped_tasks(round(n_groups * options.scale))
        apart = timed(MODELS[name](task=0, share_within=6), X, y)
        together = timed(MODELS[name](task=0), X[:, :-1], y)
        work = f"{n_groups} share_within groups of 40 rows over none: {name}"
        yield from Figure.of_times(work, apart, together, goal)


def tiny(options):
    X, y = shuffled_tasks(round(125_000 * options.scale), 2, 3)
    ours, theirs = timed(SharedRidge(task=0), X, y)[0], best_of(partial(peers.gpboost, X, y), 1)[0]
    work = "125,000 tasks of 2 rows: SharedRidge, times as fast as GPBoost"
    yield Figure(work, theirs / ours, behind=f"{ours:.2f} s and {theirs:.1f} s")


def wide(options):
    X, y = shuffled_tasks(round(2000 * options.scale), 10, 1000)
    taken, memory, _ = best_of(lambda: peak_extra_memory(partial(SharedRidge(task=0).fit, X, y)), 1)
    work = "2,000 tasks of 10 rows and 1,000 features: SharedRidge, seconds"
    yield Figure(work, taken, behind=f"{(memory.bytes + X.nbytes) / 1e9:.2f} GB with X")
