"""The size of a report and the processor time that it takes, beside the fit's."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import hardware, print_table
from tandemfit import TandemRegressor
from tandemfit._text import format_bytes
from tandemfit.forecast import Forecaster
from tandemfit.report import write_report


def tasks(n_tasks: int, n_rows: int = 10, n_features: int = 5) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(n_tasks), n_rows)
    x = rng.normal(size=(len(task), n_features))
    slopes = 1 + 0.4 * rng.normal(size=(n_tasks, n_features))
    y = (x * slopes[task]).sum(axis=1) + rng.normal(size=len(task))
    return (
        pd.DataFrame(x).add_prefix("x").assign(store=np.char.add("store ", task.astype(str)), y=y)
    )


def series(n_series: int, length: int = 48) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    yearly = 1 + 0.3 * np.sin(np.arange(length) * np.pi / 6)
    values = rng.poisson(rng.lognormal(4, 1, (n_series, 1)) * yearly)
    ids = np.char.add("item ", np.repeat(np.arange(n_series), length).astype(str))
    months = np.tile(pd.date_range("2020-01-01", periods=length, freq="MS"), n_series)
    return pd.DataFrame({"unique_id": ids, "ds": months, "y": values.ravel()})


def measure(case: str, model: Any, data: pd.DataFrame, *target: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        page, start = Path(folder) / "report.html", time.process_time()
        model.fit(data, *target)
        fitted = time.process_time()
        write_report(model, page, data=data)
        seconds = {"fit (s)": fitted - start, "report (s)": time.process_time() - fitted}
        return {"case": case, "page": format_bytes(page.stat().st_size), **seconds}


def main() -> None:
    print(hardware("matplotlib"))
    lines = TandemRegressor(task="store", curves=False)
    rows = [
        *(measure(f"{n:,} tasks, curves=False", lines, tasks(n), "y") for n in (100, 10_000)),
        *(measure(f"{n:,} series", Forecaster(horizon=6), series(n)) for n in (100, 10_000)),
    ]
    print_table(rows, "Processor time")


if __name__ == "__main__":
    main()
