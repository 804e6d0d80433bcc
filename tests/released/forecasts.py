"""Small forecasts whose results are pinned."""

from pathlib import Path

import pandas as pd

CASES = {
    "auto": {},
    "direct": {"strategy": "direct", "log": True},
    "dlinear-u": {"max_epochs": 2, "lookback": 28, "device": "cpu"},
}


def fresh(name):
    if name == "dlinear-u":
        from tandemfit.neural import NeuralForecaster as Kind
    else:
        from tandemfit.forecast import Forecaster as Kind
    data = pd.read_csv(Path(__file__).parents[2] / "examples/departures.csv", parse_dates=["ds"])
    data["y"] += 1
    return Kind(3, **CASES[name]).fit(data).predict(level=80).iloc[:, 2:].to_numpy().tolist()
