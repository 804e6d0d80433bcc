"""Test error on the long-horizon benchmarks, with the default settings.

    python -m benchmarks.long_horizon [--sharing auto pooled separate] [--data ETTh1 Exchange]

Data: ETTh1 and ETTh2, Zhou et al. 2021; Weather, Max Planck Institute for Biogeochemistry, Jena,
as prepared by Wu et al. 2021; Exchange, Lai et al. 2018.
"""

import argparse
import sys
import time
import warnings
from functools import partial

import numpy as np

from benchmarks.harness import data_dir, hardware, peak_extra_memory, print_table
from tandemfit._errors import TandemfitWarning
from tandemfit._io.tables.reading import open_table
from tandemfit.forecast import Forecaster
from tandemfit.forecast._long_horizon import score_split

DATA = {
    "ETTh1": ("ETTh1.csv.gz", (8640, 11520, 14400)),
    "ETTh2": ("ETTh2.csv.gz", (8640, 11520, 14400)),
    "Weather": ("weather.csv.gz", (36887, 42157, 52696)),
    "Exchange": ("exchange_rate.csv", (5311, 6071, 7588)),
}
SHARING = {
    "auto": {},
    "pooled": {"alpha_task": np.inf},
    "separate": {"alpha_shared": np.inf},
    "no-cross-series": {"cross_series": False},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--horizons", nargs="+", type=int, default=[96, 192, 336, 720])
    parser.add_argument("--sharing", nargs="+", choices=SHARING, default=list(SHARING))
    options = parser.parse_args()
    warnings.simplefilter("ignore", TandemfitWarning)
    print(hardware())

    for sharing in options.sharing:
        rows = []
        for name in options.data:
            file, split = DATA[name]
            frame = open_table(data_dir() / file).scan().read()
            for horizon in options.horizons:
                forecaster = Forecaster(horizon, **SHARING[sharing])
                wall, cpu = time.perf_counter(), time.process_time()
                peak, scores = peak_extra_memory(partial(score_split, forecaster, frame, split))
                rows.append(
                    {
                        "data": name,
                        "horizon": horizon,
                        "mse": scores.mse,
                        "mae": scores.mae,
                        "last value": scores.naive_mse,
                        "seconds": time.perf_counter() - wall,
                        "cpu seconds": time.process_time() - cpu,
                        "peak GB": peak / 1e9,
                    }
                )
                print(*rows[-1].values(), file=sys.stderr)
        if cells := [row for row in rows if row["data"] != "Exchange"]:
            ways = {"mse": np.mean, "mae": np.mean, "seconds": sum, "cpu seconds": sum}
            total = {key: way([row[key] for row in cells]) for key, way in ways.items()}
            rows.append({"data": f"{len(cells)} cells without Exchange", **total})
        print_table(rows, f"Sharing: {sharing}")


if __name__ == "__main__":
    main()
