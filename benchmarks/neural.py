"""Table 1 of the paper: test MSE of each network, with and without the multi-task layer.

    python -m benchmarks.neural --data ETTh1 --horizon 96 --model dlinear-u --seeds 3
    python -m benchmarks.neural --table

Each finished run is appended to the results file and is not run again, so the command can be
stopped at any time. Every cell gets its first seed before any gets a second. The two columns of
a model share one base run: the layer starts from its weights.
"""

import argparse
import itertools
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import torch

from benchmarks.harness import data_dir
from tandemfit.neural import History, Trainer, Windows, train_multi_task
from tandemfit.neural._catalogue import RECIPES
from tandemfit.neural._devices import find_device, seeded

RESULTS = Path(__file__).parent / "results" / "neural.jsonl"
DATA = {
    "ETTh1": ("ETTh1.csv.gz", (8640, 11520, 14400)),
    "ETTh2": ("ETTh2.csv.gz", (8640, 11520, 14400)),
    "Weather": ("weather.csv.gz", (36887, 42157, 52696)),
}
HORIZONS = (96, 192, 336, 720)
WRAPPED = ("dlinear-u", "transformer", "patchtst")
# Where the networks' authors depart from the sizes that are the defaults here.
SIZES: dict[tuple[str, str], dict[str, float]] = {
    ("itransformer", "ETTh1"): {"width": 256},
    ("itransformer", "Weather"): {"width": 512, "layers": 3},
    ("patchtst", "Weather"): {"width": 128, "heads": 16, "hidden": 256, "dropout": 0.2},
}


def run(
    data: str, horizon: int, model: str, seed: int, options: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Train and score one network, and then, if the table has that column, with the layer."""
    recipe, (file, ends) = RECIPES[model], DATA[data]
    values = pl.read_csv(data_dir() / file, infer_schema_length=None)[:, 1:].to_numpy()
    values = (values - values[: ends[0]].mean(0)) / values[: ends[0]].std(0)
    train, validation, test = (
        Windows(values, lookback=recipe.lookback, horizon=horizon, start=start, stop=stop)
        for start, stop in itertools.pairwise((0, *ends))
    )
    trainer = Trainer(
        learning_rate=1e-4 if data == "Weather" else recipe.learning_rate,
        batch_size=256 if data == "Weather" else 32,
        max_epochs=options.max_epochs,
        sharpness=recipe.sharpness,
        device=options.device,
        random_state=seed,
    )

    def record(network: torch.nn.Module, history: History, cap: int) -> dict[str, Any]:
        mse, mae = trainer.evaluate(network, test)
        return {
            "data": data,
            "horizon": horizon,
            "model": model,
            "multi_task": False,
            "seed": seed,
            "mse": round(mse, 6),
            "mae": round(mae, 6),
            "cpu_seconds": round(time.process_time() - start, 1),
            "device": find_device(options.device).type,
            "threads": torch.get_num_threads(),
            "max_epochs": cap,
            "validation": [round(score, 6) for score in history.validation],
        }

    start = time.process_time()
    with seeded(seed):
        sizes = SIZES.get((model, data), {})
        base = recipe.build(train.channels, recipe.lookback, horizon, **sizes)
    yield record(base, trainer.fit(base, train, validation), options.max_epochs)
    if model in WRAPPED:
        tuner = replace(trainer, max_epochs=options.layer_epochs)
        layer, history = train_multi_task(base, train, validation, trainer=tuner)
        yield record(layer, history, options.layer_epochs) | {
            "multi_task": True,
            "correction_penalty": layer.correction_penalty,
            "base_penalty": layer.base_penalty,
        }


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--horizon", nargs="+", type=int, choices=HORIZONS, default=HORIZONS)
    parser.add_argument("--model", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--max-epochs", type=int, default=100, help="for the base network")
    parser.add_argument("--layer-epochs", type=int, default=100, help="once the layer is added")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()

    done = {(r["seed"], r["horizon"], r["model"], r["data"]) for r in read_results(options.results)}
    for cell in itertools.product(
        range(options.seeds), options.horizon, options.model, options.data
    ):
        if cell not in done:
            seed, horizon, model, data = cell
            lines = "".join(json.dumps(r) + "\n" for r in run(data, horizon, model, seed, options))
            with options.results.open("a") as file:
                file.write(lines)
            print(lines, end="", flush=True)


if __name__ == "__main__":
    main()
