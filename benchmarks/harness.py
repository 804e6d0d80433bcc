"""What the benchmarks share: finding data, timing, measuring memory and printing results."""

import gc
import os
import platform
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from tandemfit._limits import total_memory
from tandemfit._text import Table, format_bytes

T = TypeVar("T")


class Timed(NamedTuple, Generic[T]):
    seconds: float
    result: T
    cpu: float
    """Seconds on all cores together."""


class Measured(NamedTuple, Generic[T]):
    bytes: int
    result: T


def find_data_dir() -> Path | None:
    """The public data sets: in $TANDEMFIT_DATA, or else in ../shared/data beside the project."""
    beside = Path(__file__).resolve().parents[2] / "shared" / "data"
    folders = [Path(name) for name in (os.environ.get("TANDEMFIT_DATA"), beside) if name]
    return next((folder.resolve() for folder in folders if folder.is_dir()), None)


def data_dir() -> Path:
    """As `find_data_dir`, for a benchmark that cannot run without the data."""
    return find_data_dir() or sys.exit("Set TANDEMFIT_DATA to the folder of public data sets.")


def best_of(function: Callable[[], T], repeats: int = 3, *, budget: float = 10.0) -> Timed[T]:
    """The shortest wall time of `repeats` calls, or of fewer once `budget` seconds are spent.

    Whatever else the machine does can only add time, so the minimum is the steadiest estimate.
    """
    times: list[float] = []
    cpu: list[float] = []
    while True:
        gc.collect()
        start, used = time.perf_counter(), time.process_time()
        result = function()
        times.append(time.perf_counter() - start)
        cpu.append(time.process_time() - used)
        if len(times) >= repeats or sum(times) >= budget:
            return Timed(min(times), result, min(cpu))
        del result


def peak_extra_memory(function: Callable[[], T]) -> Measured[T]:
    """How far resident memory rose above its level before the call, native libraries included.

    Linux keeps an exact high-water mark; elsewhere memory is sampled every millisecond.
    """
    import psutil

    process = psutil.Process()
    gc.collect()
    before = peak = process.memory_info().rss
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the mark
    except OSError:
        pass
    else:
        result = function()
        mark = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        return Measured(max(0, 1024 * int(mark) - before), result)

    done = threading.Event()

    def sample() -> None:
        nonlocal peak
        while not done.wait(0.001):
            peak = max(peak, process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        result = function()
    finally:
        done.set()
        sampler.join()
    return Measured(max(peak, process.memory_info().rss) - before, result)


def hardware(*packages: str) -> str:
    """One line that names the machine, Python, and the versions of NumPy and `packages`."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        line = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0]
        processor = line.strip(" \t:")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = f", {format_bytes(size)}" if (size := total_memory()) else ""
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", *packages))
    return f"{cores} cores of {processor}{memory}; Python {platform.python_version()}, {versions}"


def print_table(rows: Sequence[Mapping[str, Any]], title: str = "") -> None:
    """Print one dictionary per row. Keys that a row lacks show as a dash."""
    names = dict.fromkeys(name for row in rows for name in row)
    table = Table({name: [row.get(name) for row in rows] for name in names}, title=title)
    print(table.to_text(max_rows=None), end="\n\n", flush=True)
