"""The closed-form layer in simulation: what it gains, what it costs, and how long it takes.

python -m benchmarks.leads [followers] [independent] [time]

For real data, `benchmarks.panels` takes --no-cross-series and `benchmarks.long_horizon` --sharing
no-cross-series.
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from benchmarks.harness import hardware, print_table
from tandemfit import TandemfitWarning
from tandemfit.forecast import Forecaster

PROCESSES = {"white noise": 0.0, "AR(0.9)": 0.9, "random walk": 1.0}
WINDOWS, NOISE, SEEDS = 8, 0.3, 5


def simulated(n_series, followers, length, horizon, memory, seed):
    """Daily series, of which the first leads the next ``followers`` by a horizon."""
    random = np.random.default_rng(seed)
    values = lfilter([1], [1, -memory], random.normal(size=(n_series, length + horizon)))
    led = random.uniform(0.7, 1.3, (followers, 1)) * values[0, :length]
    values = values[:, horizon:]
    values[1 : 1 + followers] = led + NOISE * random.normal(size=led.shape)
    ids, days = np.divmod(np.arange(values.size), length)
    times = np.datetime64("2020-01-06") + days
    return pd.DataFrame({"unique_id": ids, "ds": times, "y": 100 + values.ravel()})


def compare(n_series, followers, length, horizon, process):
    """Over the followers, or without any over all series."""
    errors, covered = [], []
    for seed in range(SEEDS):
        size = n_series, followers, length + WINDOWS * horizon, horizon
        frame, both = simulated(*size, PROCESSES[process], [seed, length]), []
        for choice in (False, "auto"):
            model = Forecaster(horizon, cross_series=choice)
            rows = model.cross_validation(frame, WINDOWS, level=80, refit=False)
            rows = rows[rows["unique_id"].between(1, followers)] if followers else rows
            both.append(((rows["y"] - rows["forecast"]) ** 2).mean())
        errors.append(both[1] / both[0])
        covered.append(rows["y"].between(rows["forecast-lo-80"], rows["forecast-hi-80"]).mean())
    return {
        "process": process,
        "series": n_series,
        "points": length,
        "horizon": horizon,
        "squared error over that without": np.mean(errors),
        "worst seed": max(errors),
        "80% bands cover": np.mean(covered),
    }


def _table(followers, title):
    sizes = (4, 150, 6), (20, 500, 14)
    rows = [compare(n, followers, *rest, name) for n, *rest in sizes for name in PROCESSES]
    print_table(rows, title)


def timed():
    rows = []
    for length, horizon, followers in (40, 4, 0), (200, 7, 0), (200, 7, 9_999):
        frame, seconds = simulated(10_000, followers, length, horizon, 0.9, 0), {}
        Forecaster(horizon).fit(frame[frame["unique_id"] < 9])  # compiles, untimed
        for name, choice in ("without", False), ("with", "auto"):
            start = time.process_time()
            Forecaster(horizon, cross_series=choice).fit(frame).predict(level=80)
            seconds[name] = time.process_time() - start
        ratio = seconds["with"] / seconds["without"]
        rows.append({"points": length, "followers": followers, **seconds, "ratio": ratio})
    print_table(rows, "CPU seconds to fit and forecast 10,000 series")


def main():
    parts = {
        "followers": lambda: _table(3, "One series leads three"),
        "independent": lambda: _table(0, "Independent series"),
        "time": timed,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    warnings.simplefilter("ignore", TandemfitWarning)
    print(hardware())
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
