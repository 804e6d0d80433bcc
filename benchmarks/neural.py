"""Table 1 of the paper: test MSE of each network, with and without the multi-task layer.

    python -m benchmarks.neural --data ETTh1 --horizon 96 --model dlinear-u --seeds 3
    python -m benchmarks.neural --joint --data ETTh1 --horizon 96 --seeds 1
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
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path

import polars as pl
import torch

from benchmarks.harness import data_dir
from benchmarks.neural_table import HORIZONS, PAGE, RESULTS, Run, read_results, with_tables
from tandemfit.forecast import Forecaster
from tandemfit.forecast._long_horizon import score_split
from tandemfit.neural import History, MultiTaskLayer, Trainer, Windows, train_multi_task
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
JOINT = ("dlinear-u-zero", "transformer")
LAMBDAS, GAMMAS = (0.01, 1.0, 100.0), (0.0, 0.03, 0.3)
# Where the networks' authors depart from the sizes that are the defaults here.
SIZES: dict[tuple[str, str], dict[str, float]] = {
    ("itransformer", "ETTh1"): {"width": 256},
    ("itransformer", "Weather"): {"width": 256},  # Published: 512 and three layers.
    ("patchtst", "Weather"): {"width": 128, "heads": 16, "hidden": 256, "dropout": 0.2},
}

# To be within a CPU's reach, these train on Weather as on ETT, with epochs of as many windows.
SHORTENED = ("transformer", "samformer", "itransformer")


def read(data: str) -> pl.DataFrame:
    return pl.read_csv(data_dir() / DATA[data][0], infer_schema_length=None, try_parse_dates=True)


def run_linear(data: str, horizon: int) -> Iterator[Run]:
    frame, start = read(data), time.process_time()
    scores = score_split(Forecaster(horizon), frame, DATA[data][1])
    yield {
        "multi_task": False,
        "mse": round(scores.mse, 6),
        "mae": round(scores.mae, 6),
        "cpu_seconds": round(time.process_time() - start, 1),
    }


@dataclass(frozen=True)
class Cell:
    data: str
    horizon: int
    model: str
    seed: int


class Experiment:
    """A cell's untrained network, its windows and its trainer."""

    def __init__(self, cell: Cell, device: str) -> None:
        data, horizon, model, seed = astuple(cell)
        spec, ends = NETWORKS[model.removesuffix("-zero")], DATA[data][1]
        values = read(data)[:, 1:].to_numpy()
        values = (values - values[: ends[0]].mean(0)) / values[: ends[0]].std(0)
        self.train, self.validation, self.test = (
            Windows(values, lookback=spec.lookback, horizon=horizon, start=start, stop=stop)
            for start, stop in itertools.pairwise((0, *ends))
        )
        self.trainer = Trainer(
            learning_rate=spec.learning_rate,
            sharpness=spec.sharpness,
            device=device,
            random_state=seed,
        )
        if data == "Weather" and model in SHORTENED:
            self.trainer = replace(self.trainer, epoch_steps=256)
        elif data == "Weather":
            self.trainer = replace(self.trainer, learning_rate=1e-4, batch_size=256)
        elif model == "patchtst" and horizon >= 336:
            # At the shorter horizons this would have kept the same weights, with fewer epochs.
            self.trainer = replace(self.trainer, patience=1)
        self.start = time.process_time()
        with seeded(seed):
            sizes = SIZES.get((model, data), {})
            self.base = spec.build(self.train.channels, spec.lookback, horizon, **sizes)
        if model == "dlinear-u":
            self.base.fit_closed_form(values, train_end=ends[0], validation_end=ends[1])

    def fit(self, network: torch.nn.Module) -> Run:
        return self.record(network, self.trainer.fit(network, self.train, self.validation))

    def record(self, network: torch.nn.Module, history: History) -> Run:
        mse, mae = self.trainer.evaluate(network, self.test)
        run = {
            "multi_task": isinstance(network, MultiTaskLayer),
            "mse": round(mse, 6),
            "mae": round(mae, 6),
            "cpu_seconds": round(time.process_time() - self.start, 1),
            "device": find_device(self.trainer.device).type,
            "threads": torch.get_num_threads(),
            "validation": [round(score, 6) for score in history.validation],
        }
        penalties = ("correction_penalty", "base_penalty") if run["multi_task"] else ()
        return run | {name: getattr(network, name) for name in penalties}


def run_network(cell: Cell, device: str) -> Iterator[Run]:
    """Train and score one network, and then, if the table has that column, with the layer."""
    own = Experiment(cell, device)
    yield own.fit(own.base)
    if cell.model in WRAPPED:
        yield own.record(
            *train_multi_task(own.base, own.train, own.validation, trainer=own.trainer)
        )


def run_jointly(cell: Cell, device: str) -> Iterator[Run]:
    """The paper's way: base and layer trained together from the start, at each λ and γ."""
    for correction_penalty, base_penalty in itertools.product(LAMBDAS, GAMMAS):
        own = Experiment(cell, device)
        with seeded(cell.seed):
            layer = MultiTaskLayer(
                own.base,
                channels=own.train.channels,
                horizon=cell.horizon,
                correction_penalty=correction_penalty,
                base_penalty=base_penalty,
            )
        yield own.fit(layer)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--horizon", nargs="+", type=int, choices=HORIZONS, default=HORIZONS)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--joint", action="store_true", help="train with the layer from the start")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--table", action="store_true", help="run nothing; update the page")
    options = parser.parse_args()
    results = read_results(options.results)
    if options.table:
        PAGE.write_text(with_tables(PAGE.read_text("utf-8"), results), "utf-8")
        return

    done = {
        Cell(run["data"], run["horizon"], run["model"], run["seed"])
        for run in results
        if run.get("joint", False) == options.joint
    }
    models = [model for model in options.model if model in JOINT or not options.joint]
    for seed, horizon, model, data in itertools.product(
        range(options.seeds), options.horizon, models, options.data
    ):
        if (cell := Cell(data, horizon, model, seed)) in done or (model == "linear" and seed):
            continue
        if options.joint:
            runs = (run | {"joint": True} for run in run_jointly(cell, options.device))
        elif model == "linear":
            runs = run_linear(data, horizon)
        else:
            runs = run_network(cell, options.device)
        lines = "".join(json.dumps(asdict(cell) | run) + "\n" for run in runs)
        with options.results.open("a") as file:
            file.write(lines)
        print(lines, end="", flush=True)


if __name__ == "__main__":
    main()
