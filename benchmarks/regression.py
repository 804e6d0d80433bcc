"""Accuracy and time on the eight tables, for tandemfit and its peers in one run.

python -m benchmarks.regression [--peers gpboost lightgbm pooled separate] [--tables NAME ...]
"""

import argparse
import warnings
from functools import partial

import numpy as np
from scipy.stats import gmean

from benchmarks import peers
from benchmarks.harness import best_of, hardware, print_table
from benchmarks.tables import load_tables
from tandemfit import CovarianceRidge, SharedRidge, TandemfitWarning, TandemRegressor

OURS = {
    "default": TandemRegressor,
    "curves=False": partial(TandemRegressor, curves=False),
    "diagonal": CovarianceRidge,
    "ridge": SharedRidge,
}
PEERS = {
    "gpboost": peers.gpboost,
    "lightgbm": peers.lightgbm,
    "pooled": peers.pooled_ridge,
    "separate": peers.separate_ridges,
}


def honesty(table, model):
    """How well a model's claims hold on the test rows."""
    lower, upper = model.predict_interval(table.X_test, 90)
    squares, facts = (table.y_test - model.predict(table.X_test)) ** 2, model.summary().to_dict()
    standard_error = np.hypot(facts["error_se"], squares.std() / np.sqrt(len(squares)))
    return {
        "table": table.name,
        "90% covers": np.mean((lower <= table.y_test) & (table.y_test <= upper)),
        "predicted / test error": facts["error"] / squares.mean(),
        "standard errors apart": (facts["error"] - squares.mean()) / standard_error,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--tables", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore", TandemfitWarning)
    print(hardware("scikit-learn", *({"gpboost", "lightgbm"} & set(options.peers))), end="\n\n")

    names, tables = [*OURS, *options.peers], load_tables(options.tables)
    errors, seconds, claims = [], [], {"default": [], "curves=False": []}
    # The first fit loads the compiled code.
    TandemRegressor(task="task").fit(tables[0].X_train, tables[0].y_train)
    for table in tables:
        X, y, error, time = table.X_train, table.y_train, {}, {}
        for name in names:
            fit = OURS[name](task="task").fit if name in OURS else PEERS[name]
            time[name], fitted, _ = best_of(partial(fit, X, y), budget=1.0)
            error[name] = table.error((fitted.predict if name in OURS else fitted)(table.X_test))
            if name in claims:
                claims[name].append(honesty(table, fitted))
        errors.append({"table": table.name, **error})
        seconds.append({"table": table.name, **time})

    total = {name: sum(row[name] for row in seconds) for name in names}
    seconds.append({"table": "all", **total})
    if "gpboost" in names:
        ratios = {name: gmean([row[name] / row["gpboost"] for row in errors]) for name in names}
        errors.append({"table": "over GPBoost's", **ratios})
        seconds.append(
            {"table": "times as fast", **{n: total["gpboost"] / total[n] for n in names}}
        )
    print_table(errors, "Test mean squared error over the target's variance")
    print_table(seconds, "Seconds to fit, with tuning and our error estimates")
    for name, rows in claims.items():
        print_table(rows, f"Intervals and predicted error: {name}")


if __name__ == "__main__":
    main()
