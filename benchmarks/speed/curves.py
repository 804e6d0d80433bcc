"""A million rows with bends and interactions: the default beside LightGBM's defaults."""

import lightgbm
import numpy as np

from benchmarks.harness import best_of, peak_extra_memory
from benchmarks.speed import Figure
from tandemfit import TandemRegressor


def bent_tasks(n_tasks, n, d=20):
    """Rows in random order, with the task in column 0. The noise has a variance of 1."""
    rng = np.random.default_rng(0)
    X, task = rng.standard_normal((n, 1 + d)), rng.integers(n_tasks, size=n)
    coef = (rng.normal(size=1 + d) + 0.5 * rng.normal(size=(n_tasks, 1 + d))) / np.sqrt(1 + d)
    X[:, 0], y = 1, rng.normal(size=n)
    for j, column in enumerate(X.T):
        y += coef[task, j] * column
    y += np.sin(2 * X[:, 1]) + np.abs(X[:, 2]) + np.tanh(3 * X[:, 3])
    y += 0.7 * X[:, 4] * X[:, 5] + (X[:, 6] > 0.5) * X[:, 7]
    X[:, 0] = task
    return X, y


def ours(X, y):
    return TandemRegressor(task=0).fit(X, y)


def theirs(X, y):
    return lightgbm.LGBMRegressor(verbosity=-1).fit(X, y, categorical_feature=[0])


def million(options):
    """1,000,000 rows of 20 features and 2,000 tasks, and 100,000 more to predict."""
    n = round(1_000_000 * options.scale)
    X, y = bent_tasks(max(n // 500, 2), n + n // 10)
    X, new, y, actual = X[:n], X[n:], y[:n], y[n:]
    for warm_up in ours, theirs:
        warm_up(*bent_tasks(20, 2000)).predict(new[:10])
    fit = best_of(lambda: peak_extra_memory(lambda: ours(X, y)), 1)
    peer = best_of(lambda: theirs(X, y), 1)
    memory, model = fit.result
    work = "1M × 20 × 2,000 tasks with bends"
    yield from Figure.of_times(f"{work}: the default over LightGBM", fit, peer, 1.5)
    behind = f"{memory / 1e9:.2f} GB beside X's {X.nbytes / 1e9:.2f} GB"
    yield Figure(f"{work}: the fit's memory over X's", memory / X.nbytes, 3, behind=behind)
    times = [best_of(lambda own=own: own.predict(new)) for own in (model, peer.result)]
    yield from Figure.of_times(f"{work}: predicting 100,000 over LightGBM", *times, 1.5)
    error, other = (np.mean(np.square(own.result - actual)) for own in times)
    behind = f"{error:.3f} and {other:.3f}, of which noise is 1"
    yield Figure(f"{work}: test error over LightGBM's", error / other, 1, behind=behind)
