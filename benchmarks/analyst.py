"""The analyst's two jobs, and the coverage of coefficient intervals in simulation.

python -m benchmarks.analyst [elasticities] [valuations] [coverage] [--repeats N]
"""

import argparse
import warnings
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.harness import data_dir, print_table
from tandemfit import (
    CovarianceRidge,
    SharedRidge,
    SubspaceRegressor,
    TandemfitWarning,
    TandemRegressor,
)

PRICES = [f"price{brand}" for brand in range(1, 12)]
MODELS = {
    "TandemRegressor(curves=False)": partial(TandemRegressor, curves=False),
    "SharedRidge": SharedRidge,
    "CovarianceRidge": CovarianceRidge,
    "SubspaceRegressor": SubspaceRegressor,
}


def own_price(table):
    """The rows of a coefficient table that hold a brand's own price."""
    return table[table["feature"] == "price" + table["brand"].astype(str)]


def least_squares_elasticities(sales):
    """Each brand's mean, over the stores, of the own-price slope of a separate fit."""
    slopes = {}
    for (store, brand), rows in sales.groupby(["store", "brand"]):
        design = np.column_stack([np.log(rows[PRICES]), rows[["deal", "feat"]], np.ones(len(rows))])
        slopes[store, brand] = np.linalg.lstsq(design, rows["logmove"])[0][brand - 1]
    return pd.Series(slopes).groupby(level=1).mean()


def elasticities(_repeats):
    sales = pd.read_csv(data_dir() / "orange_juice.csv.gz").drop(columns=["constant", "profit"])
    model = partial(
        TandemRegressor, task=["store", "brand"], log="price*", time="week", curves=False
    )
    within = model(share_within="brand").fit(sales, "logmove")
    plain, clustered = (own_price(within.coef_table(cluster=by)) for by in (False, "week"))
    table = pd.DataFrame({"least squares": least_squares_elasticities(sales)})
    table["share_within"] = plain.groupby("brand")["estimate"].mean()
    table["gap %"] = 100 * (table["share_within"] / table["least squares"] - 1)
    table["own error"] = plain.groupby("brand")["std_error"].median()
    table["clustered"] = clustered.groupby("brand")["std_error"].median()
    rows = table.rename_axis("brand").reset_index().to_dict("records")
    print_table(rows, "Mean own-price elasticity, and median errors, curves=False")

    new = sales["store"].isin(np.unique(sales["store"])[::5])
    rows = []
    for name, groups in ("share_within", "brand"), ("flat", None):
        scores = model(share_within=groups).fit(sales[~new], "logmove").evaluate(sales[new])
        facts = scores.to_dict()
        rows.append(
            {"sharing": name, **{k: facts[k] for k in ("error", "expected_error", "coverage")}}
        )
    print_table(rows, "Every fifth store held out, curves=False")


def valuations(_repeats):
    houses = pd.read_csv(data_dir() / "king_county_houses.csv.gz").drop(columns="id")
    splits = {
        "a random quarter": np.random.default_rng(0).random(len(houses)) < 0.25,
        "March to May 2015": houses["date"] >= "2015-03",
    }
    rows = []
    for name, held in splits.items():
        for log in None, "price", ["price", "sqft_living*", "sqft_lot*"]:
            model = TandemRegressor(task="zipcode", log=log, curves=False)
            model.fit(houses[~held], "price")
            table, price = model.predict_table(houses[held], 90), houses["price"][held]
            covered = price.between(table["prediction-lo-90"], table["prediction-hi-90"])
            fifths = covered.groupby(pd.qcut(table["prediction"], 5, labels=False)).mean()
            rows.append(
                {
                    "held out": name,
                    "log": ",".join(np.atleast_1d(log or "-")),
                    **{f"fifth {i + 1}": round(100 * share, 1) for i, share in fifths.items()},
                    "below zero": int((table["prediction-lo-90"] < 0).sum()),
                    "median error %": round(
                        100 * (table["prediction"] / price - 1).abs().median(), 1
                    ),
                }
            )
    print_table(rows, "Coverage of 90% intervals, curves=False")


def panel(seed, n_tasks=40, n_weeks=30, d=4, spread=0.3, shock=0.0, common=0.0):
    """A row for each task and week, and the true coefficients (tasks, 1 + d).

    Each week has a ``shock`` that hits all tasks, and a share ``common`` of the features' variance
    is the week's too, as when a chain sets its prices centrally.
    """
    rng = np.random.default_rng(seed)
    coef = rng.normal(size=d + 1) + spread * rng.normal(size=(n_tasks, d + 1))
    task, week = np.divmod(np.arange(n_tasks * n_weeks), n_weeks)
    x = np.sqrt(1 - common) * rng.normal(size=(len(task), d))
    x += np.sqrt(common) * rng.normal(size=(n_weeks, d))[week]
    noise = rng.normal(size=len(task)) + shock * rng.normal(size=n_weeks)[week]
    frame = pd.DataFrame(x, columns=[f"x{j}" for j in range(d)]).assign(task=task, week=week)
    return frame.assign(y=coef[task, 0] + np.einsum("nd,nd->n", x, coef[task, 1:]) + noise), coef


def covered(table, coef):
    """The share of a coefficient table's intervals that hold the truth."""
    return float(((table["lower"] <= coef.ravel()) & (coef.ravel() <= table["upper"])).mean())


INDEPENDENT = {
    "40 tasks of 30 rows": {},
    "200 tasks of 5 rows": {"n_tasks": 200, "n_weeks": 5},
    "8 tasks of 30 rows": {"n_tasks": 8},
    "tasks nearly alike": {"spread": 0.1},
    "tasks far apart": {"spread": 2.0},
    "unequal spreads": {"spread": np.array([1, 0.6, 0.3, 0.1, 0])},
}
SHOCKED = {
    "shocks, common features": {"n_weeks": 60, "shock": 1.0, "common": 0.8},
    "large shocks, 30 weeks": {"shock": 2.0, "common": 0.95},
    "shocks, tasks nearly alike": {"n_weeks": 60, "shock": 1.0, "common": 0.8, "spread": 0.1},
    "shocks, own features": {"n_weeks": 60, "shock": 1.0},
}


def coverage(repeats):
    rows = []
    for designs in INDEPENDENT, SHOCKED:
        for position, (name, settings) in enumerate(designs.items()):
            # The slower models are tried on the first design of each kind.
            for label in list(MODELS)[: 2 if position else None]:
                shares = []
                for seed in range(repeats * (3 if label == "SharedRidge" else 1)):
                    frame, coef = panel(seed, **settings)
                    cluster = "week" if designs is SHOCKED else None
                    frame = frame if cluster else frame.drop(columns="week")
                    model = MODELS[label](task="task", cluster=cluster).fit(frame, "y")
                    shares.append(
                        [covered(model.coef_table(cluster=c), coef) for c in (None, False)]
                    )
                (share, plain), spread = 100 * np.mean(shares, axis=0), np.std(shares, axis=0)[0]
                row = {"design": name, "model": label, "coverage": round(share, 1)}
                row["±"] = round(100 * spread / np.sqrt(len(shares)), 1)
                rows.append(row | ({"without cluster": round(plain, 1)} if cluster else {}))
    print_table(rows, "Coverage of 95% intervals")


def main():
    parts = {part.__name__: part for part in (elasticities, valuations, coverage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--repeats", type=int, default=12, help="simulated tables for each design")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", TandemfitWarning)
    for name in arguments.parts or parts:
        parts[name](arguments.repeats)


if __name__ == "__main__":
    main()
