"""Straight lines where sharing is useless or total, under contamination, and on new tasks.

python -m benchmarks.sharing [extremes] [contamination] [newcomers]
"""

import sys
import warnings

import numpy as np

from benchmarks import peers
from benchmarks.harness import print_table
from benchmarks.tables import load_tables
from tandemfit import TandemfitWarning, TandemRegressor

DRAWS = 3


def lines(**arguments):
    return TandemRegressor(curves=False, **arguments)


def draw(rng, coef, rows_each, noise=1.0):
    task = np.repeat(np.arange(len(coef)), rows_each)
    x = rng.normal(size=(len(task), coef.shape[1]))
    y = (x * coef[task]).sum(axis=1) + noise * rng.normal(size=len(task))
    return np.column_stack([task, x]), y


def mse(predict, X, y):
    return np.mean((predict(X) - y) ** 2)


def extremes():
    rows = []
    for n_tasks, n, d in (5, 40, 10), (20, 15, 20), (50, 8, 4), (10, 100, 30):
        row = {"tasks": n_tasks, "rows each": n, "features": d}
        for name, distinct in ("identical", 1), ("unrelated", n_tasks):
            errors = []
            for seed in range(DRAWS):
                rng = np.random.default_rng(seed)
                coef = np.broadcast_to(2 * rng.normal(size=(distinct, d)) / d**0.5, (n_tasks, d))
                train, test = draw(rng, coef, n), draw(rng, coef, 1000)
                fits = peers.pooled_ridge(*train), peers.separate_ridges(*train)
                ours = lines(task=0).fit(*train).predict
                errors.append([mse(predict, *test) for predict in (ours, *fits)])
            ours, *theirs = np.mean(errors, axis=0)
            row[name] = ours / min(theirs)
        rows.append(row)
    print_table(rows, "curves=False: test error over the better of pooled and separate ridge")


def contamination():
    def wild_rows(rng, X, y):
        return y + (rng.random(len(y)) < 0.02) * rng.choice([-50, 50], len(y))

    faults = {
        "none": lambda rng, X, y: y,
        "2% of rows 50 sd out": wild_rows,
        "one task times 1e6": lambda rng, X, y: np.where(X[:, 0] == 0, 1e6 * y, y),
    }
    rows = []
    for name, fault in faults.items():
        errors = []
        for seed in range(DRAWS):
            rng = np.random.default_rng(seed)
            coef = rng.normal(size=8) + 0.3 * rng.normal(size=(30, 8))
            (X, y), (X_new, y_new) = draw(rng, coef, 25), draw(rng, coef, 500)
            y, others = fault(rng, X, y), X_new[:, 0] > 0
            fits = (lines(task=0, robust=robust).fit(X, y) for robust in (True, False))
            errors.append([mse(fit.predict, X_new[others], y_new[others]) for fit in fits])
        robust, plain = np.mean(errors, axis=0)
        rows.append({"fault": name, "robust=True": robust, "robust=False": plain})
    print_table(rows, "curves=False: test error of the sound tasks; the noise variance is 1")


def newcomers():
    rows = []
    for table in load_tables(["lenk", "orange_juice"]):
        X, y, rng = table.X.to_numpy(), table.y, np.random.default_rng(0)
        task = X[:, 0].astype(int)
        new = (rng.random(task.max() + 1) < 0.2)[task]
        few = np.zeros(len(y), bool)
        for t in np.unique(task[new]):
            few[rng.choice(np.flatnonzero(task == t), 5, replace=False)] = True
        model = lines(task=0).fit(X[table.train & ~new], y[table.train & ~new])
        fits = {
            "adapted": model.adapt(X[few], y[few]).predict,
            "population": model.predict,
            "own ridge": peers.separate_ridges(X[few], y[few]),
        }
        test = X[new & ~few], y[new & ~few]
        errors = {name: mse(predict, *test) / test[1].var() for name, predict in fits.items()}
        rows.append({"table": table.name, **errors})
    print_table(rows, "curves=False, a fifth of the tasks adapted from 5 rows: error over variance")


if __name__ == "__main__":
    warnings.simplefilter("ignore", TandemfitWarning)
    cases = {"extremes": extremes, "contamination": contamination, "newcomers": newcomers}
    for case in sys.argv[1:] or cases:
        cases[case]()
