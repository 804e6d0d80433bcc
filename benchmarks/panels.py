"""Accuracy and CPU time on real panels, beside Chronos-2 and AutoETS in the same run.

    python -m benchmarks.panels [PANEL...] [--peer PYTHON] [--peer-series N] [--origins K]

The panels lie in `series` beside the data folder and in `series/rough`, listed in each sets.csv.
The peers need an environment of their own, with chronos-forecasting and statsforecast: give its
interpreter. Both forecast each series from its own rows, so their time on a sample is extended to
the whole panel; our fit always has every series. Chronos-2 gets the last 2,048 values, with the
known columns or else a flag for holidays.
"""

import argparse
import json
import subprocess
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import holidays
import numpy as np
import pandas as pd

from benchmarks import panel_peers
from benchmarks.harness import data_dir, hardware, print_table
from benchmarks.panel_peers import PEERS, QUANTILES
from tandemfit import TandemfitWarning
from tandemfit.forecast import Forecaster

KEYS = ["unique_id", "ds"]


@dataclass
class Case:
    """A panel, cut at one origin."""

    name: str
    horizon: int
    season: int
    freq: str
    known: list[str]
    country: str
    history: pd.DataFrame
    truth: pd.DataFrame
    sample: np.ndarray
    """The series that the peers forecast."""

    @property
    def n_series(self):
        return self.truth["unique_id"].nunique()


def read_cases(folder, names, n_origins, n_sampled):
    for row in pd.read_csv(folder / "sets.csv", dtype=str).fillna("").to_dict("records"):
        if names and row["name"] not in names:
            continue
        panel = pd.read_csv(folder / f"{row['name']}.csv.gz", dtype={"unique_id": str})
        panel["ds"] = pd.to_datetime(panel["ds"])
        from_end = panel.groupby("unique_id")["ds"].rank(ascending=False)
        horizon = int(row["horizon"])
        for unused in map(int, row["steps_back"].split()[:n_origins]):
            history = panel[from_end > unused + horizon]
            truth = panel[(from_end > unused) & (from_end <= unused + horizon)]
            truth = truth[truth["unique_id"].isin(history["unique_id"])]
            sample = np.random.default_rng(0).permutation(sorted(set(truth["unique_id"])))
            facts = int(row["season"]), row["freq"], row["known"].split(), row["holidays"]
            yield Case(row["name"], horizon, *facts, history, truth, sample[:n_sampled])


def ours(case, cross_series="auto"):
    """The quantiles, and the CPU seconds of the fit and the forecast."""
    future = case.truth[[*KEYS, *case.known]] if case.known else None
    start = time.process_time()
    inputs = {"known": case.known or None, "holidays": case.country or None}
    model = Forecaster(case.horizon, cross_series=cross_series, **inputs)
    result = model.fit(case.history).predict(future=future, quantiles=list(QUANTILES.values()))
    seconds = time.process_time() - start
    return result.rename(columns={f"forecast-q-{name[1:]}": name for name in QUANTILES}), seconds


def seasonal_naive(case):
    def repeat(values):
        return np.resize(values.to_numpy()[-case.season :], case.horizon)

    cycles = case.history.groupby("unique_id")["y"].apply(repeat)
    steps = case.truth.groupby("unique_id").cumcount()
    forecast = [
        cycles[name][step] for name, step in zip(case.truth["unique_id"], steps, strict=True)
    ]
    return case.truth[KEYS].assign(**dict.fromkeys(QUANTILES, forecast))


def scores(case, result, series=None):
    """MASE of the median, the mean pinball loss on the same scale, and the 80% range's coverage."""
    past = case.history.set_index("unique_id")["y"]
    scale = (past - past.groupby(level=0).shift(case.season)).abs().groupby(level=0).mean()
    rows = case.truth if series is None else case.truth[case.truth["unique_id"].isin(series)]
    rows = rows.assign(scale=rows["unique_id"].map(scale)).query("scale > 0 and y == y")
    rows = rows.merge(result[[*KEYS, *QUANTILES]], "left", KEYS, validate="1:1")
    over = (rows[list(QUANTILES)].to_numpy() - rows[["y"]].to_numpy()) / rows[["scale"]].to_numpy()
    return {
        "mase": np.abs(over[:, 1]).mean(),
        "pinball": (over * ((over > 0) - np.array(list(QUANTILES.values())))).mean(),
        "coverage": ((over[:, 0] <= 0) & (over[:, 2] >= 0)).mean(),
    }


def write_job(case, folder):
    def unbroken(rows):
        return rows.set_index("ds").asfreq(case.freq).drop(columns="unique_id")

    history, future = (
        rows[rows["unique_id"].isin(case.sample)] for rows in (case.history, case.truth)
    )
    history = pd.concat(
        {name: unbroken(rows) for name, rows in history.groupby("unique_id")}, names=KEYS
    )
    history = history.reset_index()[[*KEYS, "y", *case.known]]
    history[case.known] = history[case.known].ffill()
    folder.mkdir()
    for name, rows in {"history": history, "future": future[[*KEYS, *case.known]]}.items():
        if case.country and not case.known:
            days = holidays.country_holidays(
                case.country, years=rows["ds"].dt.year.unique().tolist()
            )
            rows = rows.assign(holiday=rows["ds"].dt.date.isin(list(days)) * 1)
        rows.to_csv(folder / f"{name}.csv", index=False)
    text = ["unique_id", *history[case.known].select_dtypes(exclude="number")]
    job = {"horizon": case.horizon, "season": case.season, "series": case.n_series}
    job["text"] = dict.fromkeys(text, "str")
    (folder / "job.json").write_text(json.dumps(job))


def run_peer(peer, python, cases, results, folders):
    subprocess.run([python, panel_peers.__file__, peer, *folders], check=True)
    rows = []
    for case, (result, seconds), folder in zip(cases, results, folders, strict=True):
        theirs = pd.read_csv(folder / f"{peer}.csv", parse_dates=["ds"], dtype={"unique_id": str})
        facts = json.loads((folder / f"{peer}.json").read_text())
        own, its = (scores(case, forecasts, case.sample) for forecasts in (result, theirs))
        rows.append(
            {
                "panel": case.name,
                "series": len(case.sample),
                **{f"its {name}": its[name] for name in ("mase", "pinball")},
                **{f"our {name}": own[name] for name in ("mase", "pinball")},
                "its seconds": facts["seconds"],
                "our seconds": seconds,
            }
        )
    table = pd.DataFrame(rows).groupby("panel", sort=False).mean()
    for name in ("mase", "pinball", "seconds"):
        table[f"{name} ratio"] = table[f"our {name}"] / table[f"its {name}"]
    title = f"Beside {peer} ({PEERS[peer][1]} {facts['version']}); ratios are ours over its"
    print_table(table.reset_index().to_dict("records"), title)
    mase, pinball = (geometric_mean(table[f"{name} ratio"]) for name in ("mase", "pinball"))
    own, its = table["our seconds"].sum(), table["its seconds"].sum()
    print(
        f"{peer}: geometric mean MASE ratio {mase:.3f}, pinball ratio {pinball:.3f}; "
        f"CPU {own:.2f} s against {its:.1f} s an origin, ratio {own / its:.3f}\n",
        flush=True,
    )


def geometric_mean(ratios):
    return float(np.exp(np.log(ratios).mean(skipna=False)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("panels", nargs="*", help="by default all")
    parser.add_argument("--peer", metavar="PYTHON", help="an interpreter that has the peers")
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--peer-series", type=int, help="give the peers a seeded sample of a panel")
    parser.add_argument("--origins", type=int, help="use only the latest few")
    parser.add_argument("--no-cross-series", action="store_true", help="go without the layer")
    options = parser.parse_args()
    if options.peer_series is not None and options.peer_series < 2:
        parser.error("--peer-series must be at least 2")
    warnings.simplefilter("ignore", TandemfitWarning)
    print(hardware("pandas"))
    folder = data_dir().parent / "series"
    wanted = options.panels, options.origins, options.peer_series
    cases = [case for own in (folder, folder / "rough") for case in read_cases(own, *wanted)]
    if not cases:
        parser.error(f"{folder / 'sets.csv'} lists no such panel")
    ours(min(cases, key=lambda case: (not case.country, len(case.history))))  # imports, untimed
    results = [ours(case, False if options.no_cross_series else "auto") for case in cases]
    rows = [
        {
            "panel": case.name,
            "series": case.n_series,
            **scores(case, result),
            "seasonal naive mase": scores(case, seasonal_naive(case))["mase"],
            "cpu seconds": seconds,
        }
        for case, (result, seconds) in zip(cases, results, strict=True)
    ]
    table = pd.DataFrame(rows).groupby("panel", sort=False).mean().reset_index()
    print_table(table.to_dict("records"), "Forecaster, averaged over the origins")
    if options.peer:
        with tempfile.TemporaryDirectory() as scratch:
            folders = [Path(scratch, str(number)) for number in range(len(cases))]
            for case, job in zip(cases, folders, strict=True):
                write_job(case, job)
            for peer in options.peers:
                run_peer(peer, options.peer, cases, results, folders)


if __name__ == "__main__":
    main()
