"""The peers of `benchmarks.panels`. This file runs in their environment, and needs no tandemfit.

    python panel_peers.py PEER FOLDER...

Each folder holds history.csv, future.csv and job.json, and gets PEER.csv and PEER.json. Loading a
model and its first call are not timed. The time on a sample is extended to the whole panel.
"""

import json
import sys
import time
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd

QUANTILES = {"q10": 0.1, "q50": 0.5, "q90": 0.9}


def chronos2():
    import torch
    from chronos import Chronos2Pipeline

    torch.set_num_threads(1)  # more threads only add to the CPU time

    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")

    def forecast(history, future, job):
        result = pipeline.predict_df(
            history.groupby("unique_id").tail(2048),
            future if future.shape[1] > 2 else None,
            id_column="unique_id",
            timestamp_column="ds",
            target="y",
            prediction_length=job["horizon"],
            quantile_levels=list(QUANTILES.values()),
        )
        result = result.rename(columns={str(share): name for name, share in QUANTILES.items()})
        return result[["unique_id", "ds", *QUANTILES]]

    return forecast


def autoets():
    from statsforecast.models import AutoETS

    def forecast(history, future, job):
        rows = []
        for _, series in history.groupby("unique_id", sort=True):
            y = series["y"].interpolate(limit_direction="both").to_numpy(float)
            try:
                fit = AutoETS(season_length=job["season"]).forecast(y, job["horizon"], level=[80])
                rows.append(np.c_[fit["lo-80"], fit["mean"], fit["hi-80"]])
            except NotImplementedError:  # a series of a few points
                rows.append(np.full((job["horizon"], 3), y[-1]))
        keys = future.sort_values(["unique_id", "ds"])[["unique_id", "ds"]]
        return keys.assign(**dict(zip(QUANTILES, np.vstack(rows).T, strict=True)))

    return forecast


PEERS = {"chronos2": (chronos2, "chronos-forecasting"), "autoets": (autoets, "statsforecast")}


def timed(forecast, *arguments):
    start = time.process_time()
    return forecast(*arguments), time.process_time() - start


def main(peer, *folders):
    build, package = PEERS[peer]
    forecast = build()
    for number, folder in enumerate(map(Path, folders)):
        job = json.loads((folder / "job.json").read_text())
        history, future = (
            pd.read_csv(folder / f"{name}.csv", parse_dates=["ds"], dtype=job["text"])
            for name in ("history", "future")
        )
        first = [rows[rows["unique_id"] == history["unique_id"][0]] for rows in (history, future)]
        if number == 0:
            forecast(*first, job)
        result, seconds = timed(forecast, history, future, job)
        if 1 < (given := history["unique_id"].nunique()) < job["series"]:
            # A network's call has a fixed cost, which a sample must not multiply.
            fixed = timed(forecast, *first, job)[1] if peer == "chronos2" else seconds / given
            seconds += max(seconds - fixed, 0) * (job["series"] - given) / (given - 1)
        facts = {"seconds": seconds, "version": metadata.version(package)}
        result.to_csv(folder / f"{peer}.csv", index=False)
        (folder / f"{peer}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
