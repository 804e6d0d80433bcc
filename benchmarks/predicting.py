"""Predicting one row: the command beside its two libraries' import, the call beside Ridge's."""

import argparse
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

from benchmarks.harness import hardware, print_table
from tandemfit import TandemRegressor

EXAMPLES = Path(__file__).parents[1] / "examples"


def in_turns(works: Mapping[str, Callable[[], object]], repeats: int, calls: int) -> list[dict]:
    """The best time of each, and its ratio to the first's. Taking turns evens out other load."""
    rounds = [
        [timeit.timeit(w, number=calls) / calls for w in works.values()] for _ in range(repeats)
    ]
    best = np.min(rounds, axis=0)
    return [
        {"work": name, "milliseconds": 1000 * seconds, "ratio": seconds / best[0]}
        for name, seconds in zip(works, best, strict=True)
    ]


def commands(model: TandemRegressor, row: pd.DataFrame, repeats: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder) / "model.npz")
        row.to_csv(table := Path(folder) / "row.csv", index=False)
        predict = ["-m", "tandemfit", "predict", saved, table]
        lines = {
            'python -c "import numpy, polars"': ["-c", "import numpy, polars"],
            "tandemfit predict": predict,
            "tandemfit predict --level 90": [*predict, "--level", "90"],
        }
        run = partial(subprocess.run, check=True, capture_output=True)
        return in_turns(
            {n: partial(run, [sys.executable, *w]) for n, w in lines.items()}, repeats, 1
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", choices=["command", "call"])
    arguments = parser.parse_args()
    print(hardware("polars", "pandas", "scikit-learn"))
    flights = pd.read_csv(EXAMPLES / "flights.csv").dropna()
    X, y = flights.drop(columns="air_time"), flights["air_time"]
    model = TandemRegressor(task="dest", curves=False).fit(X, y)
    if arguments.only != "call":
        title = "A process that predicts one row, curves=False"
        print_table(commands(model, X[:1], arguments.repeats), title)
    if arguments.only == "command":
        return
    numbers = X.select_dtypes("number").astype(float)
    array = np.column_stack([X["dest"].factorize()[0], numbers])
    # Ridge is given the numbers alone; it has no task or category to look up.
    cases = {
        "a pandas frame": (Ridge().fit(numbers, y), numbers[:1], model, X[:1]),
        "an array": (
            Ridge().fit(array, y),
            array[:1],
            TandemRegressor(task=0, curves=False).fit(array, y),
            array[:1],
        ),
    }
    for kind, (ridge, theirs, ours, row) in cases.items():
        works = {
            "Ridge.predict": partial(ridge.predict, theirs),
            "predict": partial(ours.predict, row),
        }
        title = f"A call on one row of {kind}, curves=False"
        print_table(in_turns(works, 5 * arguments.repeats, 20), title)


if __name__ == "__main__":
    main()
