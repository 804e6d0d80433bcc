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
        cells[run["data"], run["horizon"], run["model"], run["multi_task"]].append(run)
    tables = {"errors": _errors(cells), "layer": _layer(cells)}
    pattern = r"(<!-- (errors|layer) -->\n).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: m[1] + tables[m[2]] + m[3], page, flags=re.DOTALL)


def paired_p_value(without: Sequence[float], with_layer: Sequence[float]) -> float | None:
    """Of Student's t-test on the seeds' differences, two-sided; None if they cannot show one.

    The test is paired because each run with the layer starts from the same seed's run without.
    """
    if np.ptp(np.subtract(with_layer, without)) == 0:
        return None
    return float(stats.ttest_rel(with_layer, without).pvalue)


def _errors(cells: Cells) -> str:
    """A table for each set of cells on which the same models were run."""
    groups = defaultdict(list)
    for row in ROWS:
        if columns := tuple(column for column in PAPER if cells[*row, *column]):
            groups[columns].append(row)

    def text(row: tuple[str, int], column: tuple[str, bool]) -> str:
        mse, seconds = (_mean(cells[*row, *column], key) for key in ("mse", "cpu_seconds"))
        return (
            f"{mse:.3f} ({1000 * mse / PAPER[column][ROWS.index(row)] - 1:+.1%}), {seconds:.0f} s"
        )

    tables = []
    for columns, rows in groups.items():
        lines = [["", *(NAMES[model] + " + layer" * layer for model, layer in columns)]]
        lines += [[f"{row[0]}-{row[1]}", *(text(row, c) for c in columns)] for row in rows]
        header, *body = lines if len(columns) <= 3 else zip(*lines, strict=True)
        tables.append(_markdown(header, body))
    return "\n".join(tables)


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


def _mean(runs: Sequence[Run], key: str) -> float:
    return float(np.mean([run[key] for run in runs]))


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *lines])
