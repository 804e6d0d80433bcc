"""Plan from half of each table's training rows, and compare with the test error at all of them.

python -m benchmarks.theory_planning
"""

import warnings
from functools import partial

import numpy as np

from benchmarks.harness import print_table
from benchmarks.tables import load_tables
from tandemfit import SharedRidge, TandemfitWarning, TandemRegressor
from tandemfit.theory import plan

HALVES = 10
MODELS = {
    "TandemRegressor(curves=False)": partial(TandemRegressor, curves=False),
    "SharedRidge": SharedRidge,
}


def compare(estimator, table):
    """Predictions as ratios to the test error; `all rows` is the model's own held-out estimate."""
    X, y = table.X_train, table.y_train
    full = estimator(task="task").fit(X, y)
    actual = np.mean((table.y_test - full.predict(table.X_test)) ** 2)
    predictions = []
    for seed in range(HALVES):
        half = np.random.default_rng(seed).permutation(len(y))[: len(y) // 2]
        pilot = plan(estimator(task="task").fit(X.iloc[half], y[half]))
        n_tasks = len(full.tasks_)
        predictions.append([pilot.error(len(y) / n_tasks, n_tasks), pilot.error()])
    planned, unchanged = np.mean(predictions, axis=0) / actual
    own = plan(full).error() / actual
    return {"table": table.name, "planned": planned, "no change": unchanged, "all rows": own}


if __name__ == "__main__":
    warnings.simplefilter("ignore", TandemfitWarning)
    tables = load_tables()
    for name, estimator in MODELS.items():
        rows = [compare(estimator, table) for table in tables]
        hits = {key: sum(abs(row[key] - 1) <= 0.1 for row in rows) for key in list(rows[0])[1:]}
        print_table(rows, f"{name}: predicted over test error. Within 10%: {hits}")
