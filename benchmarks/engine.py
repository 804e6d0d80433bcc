"""SharedRidge's time and memory on extreme shapes, with tuning and error estimates included.

python -m benchmarks.engine [tall] [tiny] [wide] [growth]
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

from benchmarks import peers
from benchmarks.harness import best_of, hardware, peak_extra_memory, print_table
from tandemfit import SharedRidge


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


def fit(X, y):
    return SharedRidge(task=0).fit(X, y)


def tall():
    X, y = shuffled_tasks(500, 2000, 100)
    features = np.ascontiguousarray(X[:, 1:])
    ridge = best_of(lambda: Ridge().fit(features, y), budget=4).seconds
    floor = best_of(lambda: features.T @ features).seconds
    rows = []
    for name, table in ("NumPy", X), ("pandas", pd.DataFrame(X).add_prefix("x")):
        memory = peak_extra_memory(partial(fit, table, y)).bytes
        seconds = best_of(partial(fit, table, y), budget=4).seconds
        times = {"seconds": seconds, "over Ridge": seconds / ridge, "over X.T @ X": seconds / floor}
        rows.append({"input": name, **times, "extra memory over X": memory / X.nbytes})
    print_table(rows, f"1,000,000 rows, 100 features, 500 tasks; Ridge takes {ridge:.2f} s")


def tiny():
    X, y = shuffled_tasks(125_000, 2, 3)
    ours = best_of(partial(fit, X, y)).seconds
    theirs = best_of(partial(peers.gpboost, X, y), 1).seconds
    row = {"seconds": ours, "GPBoost": theirs, "times as fast": theirs / ours}
    print_table([row], "125,000 tasks of 2 rows and 3 features")


def wide():
    X, y = shuffled_tasks(2000, 10, 1000)
    seconds, measured = best_of(lambda: peak_extra_memory(partial(fit, X, y)), 1)
    row = {"seconds": seconds, "GB with X": (measured.bytes + X.nbytes) / 1e9}
    print_table([row], "2,000 tasks of 10 rows and 1,000 features")


def growth():
    shapes = {
        "base": (1000, 100),
        "ten times the tasks": (10_000, 100),
        "ten times the rows": (1000, 1000),
    }
    times = {
        name: best_of(partial(fit, *shuffled_tasks(*shape, 20)), budget=3).seconds
        for name, shape in shapes.items()
    }
    rows = [
        {"size": name, "seconds": t, "over base": t / times["base"]} for name, t in times.items()
    ]
    print_table(rows, "From 1,000 tasks of 100 rows and 20 features")


if __name__ == "__main__":
    print(hardware("scikit-learn"), end="\n\n")
    cases = {"tall": tall, "tiny": tiny, "wide": wide, "growth": growth}
    for case in sys.argv[1:] or cases:
        cases[case]()
