"""Random intercepts and curves: accuracy, time and memory beside lme4, GPBoost and published fits.

python -m benchmarks.terms [PART ...] [--tables NAME ...] [--no-peers] [--rounds N]

The parts are `crossed`, `reference`, `many-levels` and `scale`. For curves on the suite of grouped
tables, beside CatBoost, run `python -m benchmarks.suite --curves --peers catboost`.
"""

import argparse
import subprocess
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import gmean

from benchmarks import peers
from benchmarks.harness import best_of, data_dir, hardware, peak_extra_memory, print_table
from benchmarks.suite import load_cases, model_of
from benchmarks.tables import load_tables
from tandemfit import SharedRidge, TandemfitWarning, TandemRegressor

# The target, the task and the further groupings; then the lowest error on fold 0 in Sigrist 2023,
# "A Comparison of Machine Learning Methods for Data with High-Cardinality Categorical Variables".
MANY_LEVELS = {
    "wages": ("ln_wage", ["idcode"], 0.0801),
    "spotify": ("danceability", ["artist_id", "album_id", "playlist_id", "subgenre_id"], 0.00868),
    "inst_eval": ("y", ["d", "s", "dept"], 1.425),
    "imdb": ("score", ["director_id", "type_id"], 0.842),
}
LME4 = """
suppressMessages(library(lme4)); a <- commandArgs(TRUE); d <- read.csv(a[1])
took <- system.time(m <- lmer(as.formula(a[2]), d))
cat(took[["elapsed"]], sapply(a[-(1:2)], function(g) VarCorr(m)[[g]][1]))
"""


def lme4_intercepts(case):
    """Seconds, and each further grouping's variance."""
    x = case.design()
    table = x.set_axis([f"x{j}" for j in range(x.shape[1])], axis=1)
    formula = "y ~ " + " + ".join([*table, *(f"(1 | {name})" for name in case.groups)])
    with tempfile.TemporaryDirectory() as folder:
        script, rows = Path(folder, "fit.R"), Path(folder, "rows.csv")
        script.write_text(LME4)
        table.join(case.X[case.groups]).assign(y=case.y).to_csv(rows, index=False)
        command = ["Rscript", script, rows, formula, *case.groups[1:]]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seconds, *variances = map(float, output.split())
    return seconds, variances


def gpboost_intercepts(case):
    from gpboost import GPModel

    fixed = np.column_stack([np.ones(len(case.y)), case.design()])
    GPModel(group_data=case.X[case.groups].to_numpy(), likelihood="gaussian").fit(case.y, fixed)


def crossed(options):
    variances, times = [], []
    for case in load_cases(["lme4.InstEval", "mlmRev.ScotsSec"]):
        seconds, model, _ = best_of(
            lambda case=case: model_of(case, curves=False).fit(case.X, case.y)
        )
        row, theirs = {"table": case.name, "seconds": seconds}, [np.nan] * len(model.level_var_)
        if options.peers:
            took, theirs = lme4_intercepts(case)
            row["lme4 over ours"] = took / seconds
            row["GPBoost over ours"] = best_of(lambda c=case: gpboost_intercepts(c), 1)[0] / seconds
        times.append(row)
        # lme4's model has no slopes by task.
        alike = SharedRidge(
            task=case.groups[0], random_intercepts=case.groups[1:], alpha_task=np.inf
        )
        for (name, ours), other in zip(
            alike.fit(case.X, case.y).level_var_.items(), theirs, strict=True
        ):
            ratios = {"over lme4's": ours / other, "with slopes": model.level_var_[name] / other}
            variances.append({"column": name, "variance": ours, **ratios})
    print_table(variances, "Variances of random intercepts, curves=False")
    print_table(times, "Time to fit all rows, curves=False")


def reference(options):
    rows = []
    for table in load_tables(options.tables):
        model = TandemRegressor(task="task", curves=True).fit(table.X_train, table.y_train)
        rows.append({"table": table.name, "error": table.error(model.predict(table.X_test))})
        if options.peers:
            theirs = table.error(peers.gpboost(table.X_train, table.y_train)(table.X_test))
            rows[-1]["over GPBoost"] = rows[-1]["error"] / theirs
    means = {key: gmean([row[key] for row in rows]) for key in list(rows[0])[1:]}
    print_table([*rows, {"table": "geometric mean", **means}], "With curves: error over variance")


def gpboost_trees(X, y, groups, rounds):
    """Seconds for its boosting with random intercepts, untuned."""
    import gpboost

    start = time.perf_counter()
    effects = gpboost.GPModel(group_data=X[groups].to_numpy(), likelihood="gaussian")
    data = gpboost.Dataset(X.drop(columns=groups).to_numpy(float), y)
    settings = {"learning_rate": 0.1, "num_leaves": 31, "verbose": -1}
    gpboost.train(settings, data, gp_model=effects, num_boost_round=rounds)
    return time.perf_counter() - start


def many_levels(options):
    rows = []
    for name in options.tables or MANY_LEVELS:
        target, groups, published = MANY_LEVELS[name]
        X = pd.read_csv(data_dir().parent / "many-levels" / f"{name}.csv.gz")
        test, y = X.pop("fold").to_numpy() == 0, X.pop(target).to_numpy()
        model = TandemRegressor(task=groups[0], random_intercepts=groups[1:], curves=True)
        train = X[~test], y[~test]
        size, (seconds, _, _) = peak_extra_memory(
            lambda m=model, t=train: best_of(lambda: m.fit(*t), 1)
        )
        error = np.mean(np.square(model.predict(X[test]) - y[test]))
        lower, upper = model.predict_interval(X[test], 90)
        row = {"table": name, "error": error, "over the best published": error / published}
        row["expected"] = model.summary().to_dict()["error"] / error
        row["90% covers"] = np.mean((lower <= y[test]) & (y[test] <= upper))
        row |= {"seconds": seconds, "extra GB": size / 1e9}
        if options.peers and name == "imdb":
            row["GPBoost over ours"] = gpboost_trees(*train, groups, options.rounds) / seconds
        rows.append(row)
    mean = gmean([row["over the best published"] for row in rows])
    print_table([*rows, {"table": "geometric mean", "over the best published": mean}], "Fold 0")


def scale(options):
    """Simulated crossed levels, five rows to each, whose variance is 1."""
    rows, rng = [], np.random.default_rng(0)
    for n in 50_000, 500_000, 5_000_000:
        if n > options.rows:
            break
        task, level, x = rng.integers(0, 1000, n), rng.integers(0, n // 5, n), rng.normal(size=n)
        y = rng.normal(size=1000)[task] + rng.normal(size=n // 5)[level] + x + rng.normal(size=n)
        X = pd.DataFrame({"task": task, "level": level, "x": x})
        model = TandemRegressor(task="task", random_intercepts="level", curves=False)
        size, (seconds, _, _) = peak_extra_memory(
            lambda m=model, t=(X, y): best_of(lambda: m.fit(*t), 1)
        )
        row = {"rows": n, "levels": n // 5, "variance": model.level_var_["level"]}
        rows.append(row | {"seconds": seconds, "extra GB": size / 1e9})
    print_table(rows, "Growth with rows and levels, curves=False")


PARTS = {"crossed": crossed, "reference": reference, "many-levels": many_levels, "scale": scale}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--tables", nargs="*", help="of the one part that is run")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--rounds", type=int, default=300, help="of GPBoost's trees")
    parser.add_argument("--rows", type=int, default=5_000_000, help="the most, for scale")
    options = parser.parse_args()
    warnings.simplefilter("ignore", TandemfitWarning)
    print(hardware("lightgbm"), end="\n\n")
    # The first fit loads the compiled code and the booster.
    x = np.random.default_rng(0).integers(0, 9, (200, 4))
    TandemRegressor(task=0, random_intercepts=1, curves=True).fit(x[:, :3], x[:, 3])
    for part in options.parts or PARTS:
        PARTS[part](options)


if __name__ == "__main__":
    main()
