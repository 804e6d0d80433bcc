"""SubspaceRegressor's defaults on 50 tasks, beside a wild task, and on the real tables.

python -m benchmarks.subspace_accuracy [large] [wild] [tables]
"""

import sys

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

from benchmarks import subspace_designs as designs
from benchmarks.harness import print_table
from benchmarks.tables import load_tables
from tandemfit import SubspaceRegressor


def fit(X, y):
    return SubspaceRegressor(task=0).fit(X, y)


def large(draws=20):
    rows = []
    for outliers in False, True:
        sums = dict.fromkeys(["ours", "single", "rank", "found", "flagged", "planted"], 0)
        transfer = np.zeros(4)
        for seed in range(draws):
            data = designs.large(seed, outliers=outliers)
            model = fit(data.X, data.y)
            sums["ours"] += designs.errors(data, model.coef_)[0]
            sums["single"] += designs.errors(data, designs.single_task(data))[0]
            sums["rank"] += model.rank_ == 5
            sums["found"] += np.isin(model.outlier_tasks_, data.outlier_tasks).sum()
            sums["flagged"] += len(model.outlier_tasks_)
            sums["planted"] += len(data.outlier_tasks)
            transfer += _transfer(model, data, seed)
        rows.append(
            {
                "error over single-task": sums["ours"] / sums["single"],
                "rank right": sums["rank"] / draws,
                **{f"outliers {key}": sums[key] for key in ("planted", "flagged", "found")},
                "new, 20 rows, over ridge": transfer[0] / transfer[1],
                "unrelated, 200 rows, over least squares": transfer[2] / transfer[3],
            }
        )
    print_table(rows, f"T = 50, n = 100, p = 50, r = 5, h = 0; {draws} draws")


def _transfer(model, data, seed):
    x, y, truth = designs.newcomers(data, 20, seed, count=10)
    errors = [
        designs.mean_error(b, truth)
        for b in (designs.transferred(model, x, y), designs.own_ridge(x, y))
    ]
    x, y, truth = designs.newcomers(data, 200, seed, related=False, count=5)
    alone = np.array([np.linalg.lstsq(*rows)[0] for rows in zip(x, y, strict=True)])
    return errors + [
        designs.mean_error(b, truth) for b in (designs.transferred(model, x, y), alone)
    ]


def wild():
    rows = []
    for design, draws in (designs.poster, 30), (designs.large, 6):
        sums = np.zeros(3)
        for seed in range(draws):
            data, rng = design(seed), np.random.default_rng(seed)
            last = data.X[:, 0] == data.X[-1, 0]
            noise = data.y[last].std() * rng.normal(size=len(last))
            fits = [fit(data.X[~last], data.y[~last])]
            fits += [fit(data.X, np.where(last, y, data.y)) for y in (1e6 * data.y, noise)]
            others = data.coef[:-1]
            sums += [np.linalg.norm(m.coef_[: len(others)] - others, axis=1).max() for m in fits]
        ratios = {"times 1e6": sums[1] / sums[0], "noise": sums[2] / sums[0]}
        rows.append({"design": design.__name__, "draws": draws, **ratios})
    print_table(
        rows, "The others' largest error with one task's target spoiled, over that without it"
    )


def tables():
    rows = []
    for table in load_tables():
        model = SubspaceRegressor(task="task", unseen="ignore", out_of_range="ignore")
        ours = table.error(model.fit(table.X_train, table.y_train).predict(table.X_test))
        separate = table.error(_separate_ridges(table))
        lower, upper = model.predict_interval(table.X_test, level=90)
        rows.append(
            {
                "table": table.name,
                "ours": ours,
                "separate ridges": separate,
                "ratio": ours / separate,
                "rank": model.rank_,
                "outliers": len(model.outlier_tasks_),
                "90% coverage": np.mean((lower <= table.y_test) & (table.y_test <= upper)),
            }
        )
    print_table(rows, "Test mean squared error over the target's variance")


def _separate_ridges(table):
    task, x = table.X["task"].to_numpy(), table.X.drop(columns="task").to_numpy()
    x = StandardScaler().fit(x[table.train]).transform(x)
    prediction = np.full(len(x), table.y_train.mean())
    for label in np.unique(task[table.train]):
        own = task == label
        features, target = x[own & table.train], table.y[own & table.train]
        if len(target) < 3:
            prediction[own] = target.mean()
        else:
            prediction[own] = (
                RidgeCV(np.geomspace(1e-3, 1e4, 15)).fit(features, target).predict(x[own])
            )
    return prediction[~table.train]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, wild, tables)}
    for name in sys.argv[1:] or parts:
        parts[name]()
