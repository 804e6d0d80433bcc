"""How the forecaster's time and memory grow.

python -m benchmarks.forecast_scale [windows] [many] [long]
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

from benchmarks.harness import best_of, data_dir, hardware, peak_extra_memory, print_table
from tandemfit.forecast import Forecaster
from tandemfit.forecast._windows.moments import usable_windows, window_moments


def windows(channels=4, rows=36887, lookback=720):
    """The window statistics of Weather's training rows, beside multiplying the window matrix."""
    table = pd.read_csv(data_dir() / "weather.csv.gz", encoding="latin1", nrows=rows)
    values = table.iloc[:, 1 : 1 + channels].to_numpy().T
    values = (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)

    def recurrence(horizon):
        ends = np.zeros(channels, int), np.full(channels, rows)
        usable = usable_windows(values, lookback, horizon, *ends)
        return window_moments(values, usable, lookback, np.arange(horizon), spread=True).products

    def multiplied(horizon):
        products = []
        for series in values:
            window = sliding_window_view(series, lookback + horizon)
            window = window - window[:, :lookback].mean(axis=1, keepdims=True)
            x, y = window[:, :lookback], window[:, lookback:]
            products.append(np.hstack([x.T @ x, x.T @ y]))
        return np.array(products)

    results = []
    for horizon in (96, 720):
        ours, theirs = (
            best_of(partial(recurrence, horizon)),
            best_of(partial(multiplied, horizon), 1),
        )
        same = np.delete(ours.result[:, :lookback], lookback, axis=2)
        results.append(
            {
                "horizon": horizon,
                "recurrence, s": ours.seconds,
                "window matrix, s": theirs.seconds,
                "ratio": theirs.seconds / ours.seconds,
                "largest difference": np.abs(same - theirs.result).max() / np.abs(same).max(),
            }
        )
    print_table(results, f"Window statistics of {channels} Weather channels, look-back {lookback}")


def simulated(n_series, length, season):
    random = np.random.default_rng(0)
    phase = 2 * np.pi * (np.arange(length) / season + random.random((n_series, 1)))
    noise = lfilter([1], [1, -0.8], random.normal(size=(n_series, length)))
    values = 30 + random.uniform(1, 4, (n_series, 1)) * np.sin(phase) + noise
    ids, times = np.divmod(np.arange(values.size), length)
    return pd.DataFrame({"unique_id": ids, "ds": times, "y": values.ravel()})


def measure(n_series, length, horizon, season):
    frame, forecaster = (
        simulated(n_series, length, season),
        Forecaster(horizon, season_length=season),
    )
    wall, cpu = time.perf_counter(), time.process_time()
    peak, _ = peak_extra_memory(lambda: forecaster.fit(frame).predict(level=80))
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {
        "series": n_series,
        "points each": length,
        "seconds": wall,
        "cpu seconds": cpu,
        "cpu ms a series": 1000 * cpu / n_series,
        "peak GB": peak / 1e9,
        "frame GB": frame.memory_usage().sum() / 1e9,
    }


def many():
    print_table([measure(n, 40, 8, 4) for n in (1_000, 10_000, 100_000)], "Quarterly, 8 ahead")


def daily():
    rows = [measure(n, 400, 14, 7) for n in (250, 1_000, 4_000)]
    print_table(rows, "Daily, 14 ahead")


def long():
    print_table([measure(300, 26_000, 96, 24)], "Hourly, 96 ahead")


def main():
    parts = {"windows": windows, "many": many, "daily": daily, "long": long}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    print(hardware())
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
