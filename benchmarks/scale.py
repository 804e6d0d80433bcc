"""Streaming and Dask: time beside a plain scan, peak memory, and the gain from a second worker.

    python -m benchmarks.scale [FOLDER] [--millions 50] [--only stream|default|workers]

The Parquet files (250 MB a million rows) are written to FOLDER and kept for the next run; without
it they go to a temporary folder. Each fit runs in a fresh process, whose whole peak is reported.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from benchmarks.harness import best_of, hardware, print_table

T = TypeVar("T")

N_TASKS, N_FEATURES, FILE_ROWS = 10_000, 30, 1_000_000


def write_files(folder: Path, millions: int) -> list[Path]:
    """Tasks are shuffled over all the files, which is the costliest order to summarize."""
    truth = np.random.default_rng(0)
    coef = truth.normal(size=N_FEATURES) + 0.3 * truth.normal(size=(N_TASKS, N_FEATURES))
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"part{number}.parquet" for number in range(millions)]
    for number, path in enumerate(paths):
        if not path.exists():
            rng = np.random.default_rng(1 + number)
            task, x = (
                rng.integers(N_TASKS, size=FILE_ROWS),
                rng.normal(size=(N_FEATURES, FILE_ROWS)),
            )
            y = np.einsum("dn,nd->n", x, coef[task]) + rng.normal(size=FILE_ROWS)
            columns = {"task": task, **{f"x{j}": values for j, values in enumerate(x)}, "y": y}
            pl.DataFrame(columns).write_parquet(partial := path.with_suffix(".partial"))
            partial.rename(path)
    return paths


def scan(paths: list[Path]) -> float:
    """Decode every value and do nothing with it."""
    start = time.perf_counter()
    for path in paths:
        pl.read_parquet(path)
    return time.perf_counter() - start


def fit(paths: list[Path], model: str, client: Any = None) -> float:
    """What `tandemfit fit` does, from opening the files to the summary."""
    import tandemfit
    from tandemfit._io.tables.reading import open_table
    from tandemfit._sources.files import Files

    estimator = getattr(tandemfit, model)(task="task", missing="impute")
    start = time.perf_counter()
    estimator.fit(Files(open_table(paths).scan(labels=["task"]), client), "y").summary()
    return time.perf_counter() - start


def on_workers(paths: list[Path], n_workers: int) -> dict[str, float]:
    """The fit, beside two jobs that share nothing and so show what the machine allows."""
    from distributed import Client

    from tandemfit._sources.dask.client import local_cluster

    with local_cluster(n_workers) as cluster, Client(cluster) as client:
        client.run(_import_readers)
        jobs = {
            "fit": lambda: fit(paths, "SharedRidge", client),
            "scan": lambda: client.gather(client.map(scan, [[path] for path in paths])),
            "matrix products": lambda: client.gather(client.map(_multiply, range(20))),
        }
        return {name: best_of(job, 1).seconds for name, job in jobs.items()}


def _multiply(seed: int) -> None:
    matrix = np.random.default_rng(seed).random((400, 400))
    for _ in range(150):
        np.matmul(matrix, matrix)


def _import_readers() -> None:
    import tandemfit._sources.files  # noqa: F401


def _with_peak(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    result = function(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """The result, and the peak resident gigabytes of a fresh process."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        return process.submit(_with_peak, function, *arguments).result()


def stream(paths: list[Path], model: str, sizes: list[int]) -> None:
    rows = []
    for millions in sizes:
        # The first scan also fills the page cache, so that neither side waits for the disk.
        scanning = min(measure(scan, paths[:millions])[0] for _ in range(2))
        seconds, peak = measure(fit, paths[:millions], model)
        times = {"scan s": scanning, "fit s": seconds, "fit / scan": seconds / scanning}
        rows.append({"million rows": millions, **times, "peak GB": peak})
    print_table(rows, f"{model}, {N_FEATURES} features, {N_TASKS:,} tasks, from Parquet")


def workers(paths: list[Path], rounds: int) -> None:
    scan(paths)
    rows = []
    for _ in range(rounds):
        one, two = (measure(on_workers, paths, n)[0] for n in (1, 2))
        rows += [
            {"job": job, "one s": one[job], "two s": two[job], "speed-up": one[job] / two[job]}
            for job in one
        ]
    print_table(rows, f"SharedRidge on single-threaded Dask workers, {len(paths)} million rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--millions", type=int, default=50)
    parser.add_argument("--only", choices=["stream", "default", "workers"])
    parser.add_argument("--rounds", type=int, default=2, help="of the comparison of workers")
    options = parser.parse_args()
    print(hardware("polars"), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        paths = write_files(options.folder or Path(scratch), options.millions)
        sizes = [max(len(paths) // 10, 1), len(paths)]
        if options.only in (None, "stream"):
            stream(paths, "SharedRidge", sizes)
        if options.only in (None, "default"):
            stream(paths, "TandemRegressor", sizes)
        if options.only in (None, "workers"):
            workers(paths, options.rounds)


if __name__ == "__main__":
    main()
