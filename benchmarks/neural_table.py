"""The tables of docs/neural.md, made from the results of `benchmarks.neural`."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

RESULTS = Path(__file__).parent / "results" / "neural.jsonl"
PAGE = Path(__file__).parents[1] / "docs" / "neural.md"
HORIZONS = (96, 192, 336, 720)
ROWS = list(product(("ETTh1", "ETTh2", "Weather"), HORIZONS))
NAMES = {
    "linear": "Closed form",
    "dlinear-u": "DLinearU",
    "dlinear-u-zero": "DLinearU from zero",
    "transformer": "Transformer",
    "patchtst": "PatchTST",
    "dlinear-m": "DLinearM",
    "samformer": "SAMformer",
    "itransformer": "iTransformer",
}
# The paper's test MSE in thousandths, in the order of ROWS, by model and whether it has the layer.
# These only ever stand beside a measured figure.
PAPER = {
    ("dlinear-u", False): (397, 422, 431, 428, 294, 361, 361, 395, 196, 243, 283, 339),
    ("dlinear-u", True): (367, 405, 431, 454, 267, 331, 367, 412, 149, 206, 249, 326),
    ("transformer", False): (370, 411, 437, 470, 273, 339, 369, 428, 170, 214, 260, 326),
    ("transformer", True): (368, 407, 433, 455, 270, 337, 366, 405, 154, 198, 258, 331),
    ("patchtst", False): (387, 424, 442, 451, 295, 351, 342, 393, 149, 193, 246, 322),
    ("patchtst", True): (385, 422, 433, 430, 291, 346, 332, 384, 148, 190, 242, 316),
    ("dlinear-m", False): (386, 437, 481, 519, 333, 477, 594, 831, 196, 237, 283, 345),
    ("samformer", False): (381, 409, 423, 427, 295, 340, 350, 391, 197, 235, 276, 334),
    ("itransformer", False): (386, 441, 487, 503, 297, 380, 428, 427, 174, 221, 278, 358),
}

Run = dict[str, Any]
Cells = dict[tuple[str, int, str, bool], list[Run]]


def read_results(path: Path = RESULTS) -> list[Run]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def with_tables(page: str, results: Sequence[Run]) -> str:
    """The page, with what lies between `<!-- NAME -->` and `<!-- end -->` made afresh."""
    cells: Cells = defaultdict(list)
    for run in sorted(results, key=lambda run: run["seed"]):
        cells[run["data"], run["horizon"], run["model"], run["multi_task"]].append(run)
    tables = {"errors": _errors(cells), "times": _times(cells), "layer": _layer(cells)}
    pattern = r"(<!-- (errors|times|layer) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: m[1] + tables[m[2]] + m[3], page, flags=re.DOTALL)


def paired_p_value(without: Sequence[float], with_layer: Sequence[float]) -> float | None:
    """Of Student's t-test on the seeds' differences, two-sided; None if they cannot show one.

    The test is paired because each run with the layer starts from the same seed's run without.
    """
    if np.ptp(np.subtract(with_layer, without)) == 0:
        return None
    return float(stats.ttest_rel(with_layer, without).pvalue)


def _errors(cells: Cells) -> str:
    def text(row: int, column: tuple[str, bool], runs: list[Run]) -> str:
        mse = _mean(runs, "mse")
        gap = f" ({1000 * mse / PAPER[column][row] - 1:+.1%})" if column in PAPER else ""
        return f"{mse:.3f}{gap}"

    return _grid(cells, text)


def _times(cells: Cells) -> str:
    def text(row: int, column: tuple[str, bool], runs: list[Run]) -> str:
        seeds = f" ({len(runs)})" if column[0] != "linear" else ""
        return f"{_mean(runs, 'cpu_seconds'):.0f}{seeds}"

    return _grid(cells, text, skip_empty=True)


def _grid(
    cells: Cells, text: Callable[[int, tuple[str, bool], list[Run]], str], skip_empty: bool = False
) -> str:
    columns = [("linear", False), *PAPER]
    lines = []
    for row, (data, horizon) in enumerate(ROWS):
        found = {column: cells[data, horizon, *column] for column in columns}
        if any(found.values()) or not skip_empty:
            texts = [text(row, c, runs) if runs else "not run" for c, runs in found.items()]
            lines.append([f"{data}-{horizon}", *texts])
    return _markdown(["", *("+ layer" if layer else NAMES[m] for m, layer in columns)], lines)


def _layer(cells: Cells) -> str:
    lines = []
    for model, (data, horizon) in product(NAMES, ROWS):
        base, wrapped = (cells[data, horizon, model, layer] for layer in (False, True))
        if not wrapped:
            continue
        without, with_layer = ([run["mse"] for run in runs] for runs in (base, wrapped))
        p_value = paired_p_value(without, with_layer)
        kept = sum(int(np.argmin(run["validation"]) > 0) for run in wrapped)
        lines.append(
            [
                NAMES[model],
                f"{data}-{horizon}",
                f"{np.mean(without):.4f}",
                f"{np.mean(with_layer) / np.mean(without) - 1:+.1%}" if kept else "none",
                f"{kept} of {len(wrapped)}",
                _p_text(p_value),
            ]
        )
    return _markdown(["Base", "", "MSE without", "Change", "Seeds that kept it", "p"], lines)


def _p_text(value: float | None) -> str:
    if value is None:
        return "–"
    return ("< 0.001" if value < 0.001 else f"{value:.3f}") + " *" * (value < 0.05)


def _mean(runs: Sequence[Run], key: str) -> float:
    return float(np.mean([run[key] for run in runs]))


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])
