"""The small fits that the files in fixtures/models/options-1 hold."""

import numpy as np
import pandas as pd

from tandemfit import CovarianceRidge, SharedRidge, SubspaceRegressor, TandemRegressor


def table(seed, tasks, size):
    """Rows of related tasks, with a column for every role."""
    rng = np.random.default_rng(seed)
    task = np.repeat(tasks, size)
    n, slopes = len(task), 1 + 0.4 * np.random.default_rng(0).normal(size=(20, 3))
    x = rng.normal(size=(n, 3))
    frame = pd.DataFrame(x, columns=["a", "b", "c"]).assign(
        shop=[f"s{t}" for t in task],
        region=np.where(task % 2, "north", "south"),
        price=np.exp(0.3 * rng.normal(size=n)),
        colour=rng.choice(["red", "green", "blue"], n),
        week=np.tile(np.arange(size), len(tasks)),
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 700, n), "D"),
    )
    signal = np.sin(task) + (x * slopes[task]).sum(axis=1)
    frame["y"] = signal + (frame.colour == "red") + 0.5 * rng.normal(size=n)
    frame["sales"] = np.exp(0.3 * signal + 0.2 * rng.normal(size=n)) / frame.price
    return frame


LINES = {"curves": False, "missing": "error"}
CASES = {
    "ridge-loo": (SharedRidge, {"criterion": "loo"}, "y", "colour"),
    "ridge-by-task": (SharedRidge, {"alpha_task": {f"s{t}": t + 1 for t in range(10)}}, "y", ""),
    "ridge-clustered": (SharedRidge, {"cluster": "week", "fit_intercept": False}, "y", "week"),
    "diagonal-two-targets": (CovarianceRidge, {"log": "sales"}, ["y", "sales"], "day"),
    "full-timed": (CovarianceRidge, {"structure": "full", "time": "week"}, "y", "week"),
    "subspace": (SubspaceRegressor, {"rank": 2}, "y", ""),
    "subspace-spectral": (SubspaceRegressor, {"method": "spectral", "cv": 3}, "y", "price"),
    "tandem": (TandemRegressor, LINES, "y", "colour"),
    "tandem-grouped": (TandemRegressor, LINES | {"share_within": "region"}, "y", "region"),
    "tandem-imputed": (
        TandemRegressor,
        LINES | {"missing": "impute", "out_of_range": "clip"},
        "y",
        "",
    ),
    "tandem-logged": (
        TandemRegressor,
        LINES | {"log": ["sales", "price"], "log_output": "mean", "robust": False},
        "sales",
        "price",
    ),
}


def rows(name, seed, tasks, size):
    _, arguments, target, more = CASES[name]
    frame = table(seed, tasks, size)[["shop", "a", "b", "c", *more.split(), *np.ravel(target)]]
    if arguments.get("missing") == "impute":
        frame.loc[::7, "b"] = np.nan
    return frame


def results(name, model):
    """What a user sees of a model, on rows of known tasks and of two new ones."""
    new = rows(name, 2, range(5, 10), 1)
    grown = model.adapt(rows(name, 3, [8], 6))
    return {
        "prediction": model.predict(new).tolist(),
        "interval": np.array(model.predict_interval(new, 80)).tolist(),
        "risk": model.risk_.test.tolist(),
        "std_error": model.coef_table()["std_error"][:5].tolist(),
        "adapted": grown.predict(new).tolist(),
    }
