"""Table 1 of the paper: test MSE of each network, with and without the multi-task layer.

    python -m benchmarks.neural --data ETTh1 --horizon 96 --model dlinear-u --seeds 3
    python -m benchmarks.neural --table        # rewrite the tables in docs/neural.md

Each finished run is appended to the results file and is not run again, so the command can be
stopped at any time. Every cell gets its first seed before any gets a second. The two columns of
a model share one base run: the layer starts from its weights.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
import torch

from benchmarks.harness import data_dir
from benchmarks.neural_table import HORIZONS, PAGE, RESULTS, read_results, with_tables
from tandemfit.forecast import Forecaster
from tandemfit.forecast._long_horizon import score_split
from tandemfit.neural import History, Trainer, Windows, train_multi_task
from tandemfit.neural._catalogue import NETWORKS
from tandemfit.neural._devices import find_device, seeded

DATA = {
    "ETTh1": ("ETTh1.csv.gz", (8640, 11520, 14400)),
    "ETTh2": ("ETTh2.csv.gz", (8640, 11520, 14400)),
    "Weather": ("weather.csv.gz", (36887, 42157, 52696)),
}
# "linear" is the closed-form forecaster, and "dlinear-u-zero" is DLinearU not started from it.
MODELS = ("linear", *NETWORKS, "dlinear-u-zero")
WRAPPED = ("dlinear-u", "dlinear-u-zero", "transformer", "patchtst")
# Where the networks' authors depart from the sizes that are the defaults here.
SIZES: dict[tuple[str, str], dict[str, float]] = {
    ("itransformer", "ETTh1"): {"width": 256},
    ("itransformer", "Weather"): {"width": 512, "layers": 3},
    ("patchtst", "Weather"): {"width": 128, "heads": 16, "hidden": 256, "dropout": 0.2},
}


def read(data: str) -> pl.DataFrame:
    return pl.read_csv(data_dir() / DATA[data][0], infer_schema_length=None, try_parse_dates=True)


def run_linear(data: str, horizon: int) -> Iterator[dict[str, Any]]:
    frame, start = read(data), time.process_time()
    scores = score_split(Forecaster(horizon), frame, DATA[data][1])
    yield {
        "multi_task": False,
        "mse": round(scores.mse, 6),
        "mae": round(scores.mae, 6),
        "cpu_seconds": round(time.process_time() - start, 1),
    }


def run_network(
    data: str, horizon: int, model: str, seed: int, device: str
) -> Iterator[dict[str, Any]]:
    """Train and score one network, and then, if the table has that column, with the layer."""
    spec, ends = NETWORKS[model.removesuffix("-zero")], DATA[data][1]
    values = read(data)[:, 1:].to_numpy()
    values = (values - values[: ends[0]].mean(0)) / values[: ends[0]].std(0)
    train, validation, test = (
        Windows(values, lookback=spec.lookback, horizon=horizon, start=start, stop=stop)
        for start, stop in itertools.pairwise((0, *ends))
    )
    trainer = Trainer(
        learning_rate=1e-4 if data == "Weather" else spec.learning_rate,
        batch_size=256 if data == "Weather" else 32,
        sharpness=spec.sharpness,
        device=device,
        random_state=seed,
    )

    def record(network: torch.nn.Module, history: History) -> dict[str, Any]:
        mse, mae = trainer.evaluate(network, test)
        return {
            "multi_task": False,
            "mse": round(mse, 6),
            "mae": round(mae, 6),
            "cpu_seconds": round(time.process_time() - start, 1),
            "device": find_device(device).type,
            "threads": torch.get_num_threads(),
            "validation": [round(score, 6) for score in history.validation],
        }

    start = time.process_time()
    with seeded(seed):
        sizes = SIZES.get((model, data), {})
        base = spec.build(train.channels, spec.lookback, horizon, **sizes)
    if model == "dlinear-u":
        base.fit_closed_form(values, train_end=ends[0], validation_end=ends[1])
    yield record(base, trainer.fit(base, train, validation))
    if model in WRAPPED:
        layer, history = train_multi_task(base, train, validation, trainer=trainer)
        yield record(layer, history) | {
            "multi_task": True,
            "correction_penalty": layer.correction_penalty,
            "base_penalty": layer.base_penalty,
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--horizon", nargs="+", type=int, choices=HORIZONS, default=HORIZONS)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--table", action="store_true", help="run nothing; update the page")
    options = parser.parse_args()
    results = read_results(options.results)
    if options.table:
        PAGE.write_text(with_tables(PAGE.read_text("utf-8"), results), "utf-8")
        return

    done = {(r["seed"], r["horizon"], r["model"], r["data"]) for r in results}
    cells = itertools.product(range(options.seeds), options.horizon, options.model, options.data)
    for seed, horizon, model, data in cells:
        if (seed, horizon, model, data) in done or (model == "linear" and seed):
            continue
        cell = {"data": data, "horizon": horizon, "model": model, "seed": seed}
        if model == "linear":
            records = run_linear(data, horizon)
        else:
            records = run_network(data, horizon, model, seed, options.device)
        lines = "".join(json.dumps(cell | record) + "\n" for record in records)
        with options.results.open("a") as file:
            file.write(lines)
        print(lines, end="", flush=True)


if __name__ == "__main__":
    main()
