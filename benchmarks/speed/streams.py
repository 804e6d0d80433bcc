"""Streaming and Dask: time beside a plain scan, peak memory, and the gain from a second worker.

The Parquet files take 250 MB for a million rows. Each fit runs in a fresh process.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from benchmarks.harness import best_of
from benchmarks.speed import Figure
from benchmarks.speed.one_fit import peak_gigabytes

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
    """What `tandemfit fit --no-curves` does, from opening the files to the summary."""
    import tandemfit
    from tandemfit._io.tables.reading import open_table
    from tandemfit._sources.files import Files

    estimator = getattr(tandemfit, model)(task="task", curves=False, missing="impute")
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
    return function(*arguments), peak_gigabytes()


def measure(function: Callable[..., T], *arguments: Any) -> tuple[T, float]:
    """The result, and the peak resident gigabytes of a fresh process."""
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        return process.submit(_with_peak, function, *arguments).result()


@contextmanager
def parquet_files(options: Any) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        yield write_files(options.folder or Path(scratch), max(round(50 * options.scale), 1))


def stream(options: Any) -> Iterator[Figure]:
    with parquet_files(options) as paths:
        scan(paths)  # fills the page cache, so that neither side waits for the disk
        for model, most, room in ("TandemRegressor", 5, 2), ("SharedRidge", None, None):
            scanning, (seconds, peak) = measure(scan, paths)[0], measure(fit, paths, model)
            work = f"{len(paths)}M rows from Parquet: {model}(curves=False)"
            behind = f"{seconds:.0f} s and {scanning:.1f} s"
            yield Figure(f"{work} over the scan", seconds / scanning, most, behind=behind)
            yield Figure(f"{work}, GB", peak, room, behind="the whole process")


def workers(options: Any) -> Iterator[Figure]:
    with parquet_files(options) as paths:
        scan(paths)
        one, two = (measure(on_workers, paths, n)[0] for n in (1, 2))
    for job in one:
        behind = f"{one[job]:.1f} s and {two[job]:.1f} s"
        yield Figure(
            f"Speed-up from a second Dask worker: {job}", one[job] / two[job], behind=behind
        )
