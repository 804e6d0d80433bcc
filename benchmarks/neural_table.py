"""The tables of docs/neural.md, made from the results of `benchmarks.neural`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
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
        if not run.get("joint"):
            cells[run["data"], run["horizon"], run["model"], run["multi_task"]].append(run)
    joint = _joint(cells, [run for run in results if run.get("joint")])
    tables = {"errors": _errors(cells), "layer": _layer(cells), "joint": joint}
    pattern = r"(<!-- (errors|layer|joint) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: m[1] + tables[m[2]] + m[3], page, flags=re.DOTALL)


def paired_p_value(without: Sequence[float], with_layer: Sequence[float]) -> float | None:
    """Of Student's t-test on the seeds' differences, two-sided; None if they cannot show one.

    The test is paired because each run with the layer starts from the same seed's run without.
    """
    if np.ptp(np.subtract(with_layer, without)) == 0:
        return None
    return float(stats.ttest_rel(with_layer, without).pvalue)


def _errors(cells: Cells) -> str:
    """Ours, and in brackets the paper's."""

    def text(row: tuple[str, int], column: tuple[str, bool]) -> str:
        runs = cells[*row, *column]
        ours = _decimal(float(np.mean([run["mse"] for run in runs]))) if runs else "–"
        return f"{ours} ({_decimal(PAPER[column][ROWS.index(row)] / 1000)})"

    rows = [row for row in ROWS if any(cells[*row, *column] for column in PAPER)]
    header = ["", *("+ layer" if layer else NAMES[model] for model, layer in PAPER)]
    return _markdown(header, ([_name(row), *(text(row, c) for c in PAPER)] for row in rows))


def _joint(cells: Cells, results: Sequence[Run]) -> str:
    """Of each grid of λ and γ, the run that validation prefers and the one that the test does."""
    lines = []
    for model, row in product(NAMES, ROWS):
        cell = (*row, model, 0)
        if grid := [r for r in results if (r["data"], r["horizon"], r["model"], r["seed"]) == cell]:
            chosen = min(grid, key=lambda run: min(run["validation"]))
            oracle = min(grid, key=lambda run: run["mse"])
            alone, listed = cells[*row, model, False][0]["mse"], model.removesuffix("-zero")
            found = (
                f"{_decimal(run['mse'])}, {run['mse'] / alone - 1:+.1%} "
                f"(λ {run['correction_penalty']:g}, γ {run['base_penalty']:g})"
                for run in (chosen, oracle)
            )
            before, after = (PAPER[listed, layer][ROWS.index(row)] for layer in (False, True))
            lines.append(
                [NAMES[listed], _name(row), _decimal(alone), *found, f"{after / before - 1:+.1%}"]
            )
    header = ["Base", "Cell", "Alone", "Chosen on validation", "Oracle", "The paper's oracle"]
    return _markdown(header, lines)


def _layer(cells: Cells) -> str:
    lines = []
    for model, name in NAMES.items():
        changes, kept, clear = [], 0, 0
        for row in (row for row in ROWS if cells[*row, model, True]):
            runs = [cells[*row, model, layer] for layer in (False, True)]
            without, with_layer = ([run["mse"] for run in own] for own in runs)
            changes.append(np.mean(with_layer) / np.mean(without) - 1)
            kept += any(np.argmin(run["validation"]) > 0 for run in runs[1])
            p_value = paired_p_value(without, with_layer)
            clear += p_value is not None and p_value < 0.05 and changes[-1] < 0
        if changes:
            span = f"{min(changes):+.1%} to {max(changes):+.1%}"
            lines.append([name, str(len(changes)), span, str(kept), str(clear)])
    return _markdown(["Base", "Cells", "Change in MSE", "Layer kept", "Gain with p < 0.05"], lines)


def _name(row: tuple[str, int]) -> str:
    return f"{row[0]}-{row[1]}"


def _decimal(error: float) -> str:
    return f"{error:.3f}".removeprefix("0")


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])
