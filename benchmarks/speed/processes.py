"""Fits in fresh processes, whose whole peak of memory counts. One may run an older release."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import best_of, data_dir
from benchmarks.speed import Figure
from benchmarks.speed.memory import grouped_tasks, shuffled_tasks


def one_fit(job=None, **environment):
    command = [sys.executable, "-P", Path(__file__).with_name("one_fit.py")]
    with tempfile.TemporaryDirectory() as folder:
        if job:
            command.append(Path(folder, "job"))
            command[-1].write_bytes(pickle.dumps(job))
        return json.loads(subprocess.check_output(command, env=os.environ | environment))


def against_release(options, work, task, X, y, held, share, gigabytes=None):
    arguments, work = {"task": task, "curves": False}, f"{work}, curves=False"
    job = "TandemRegressor", arguments, X[~held], y[~held], (X[held], y[held])
    describe = "{seconds:.1f} s, {peak:.2f} GB, test error {error:.4f}".format_map
    now = one_fit(job)
    yield Figure(f"{work}, GB", now["peak"], gigabytes, behind=describe(now))
    if options.released:
        then = one_fit(job, PYTHONPATH=str(options.released / "src"))
        ratio = now["seconds"] / then["seconds"]
        yield Figure(f"{work}, time over the release's", ratio, share, behind=describe(then))
    else:
        yield Figure(f"{work}, seconds", now["seconds"], behind="give --released for a ratio")


def imdb(options):
    """38,000 directors, most with one film, and 102 features."""
    frame = pd.read_csv(data_dir().parent / "many-levels" / "imdb.csv.gz")
    frame = frame[frame.director_id % 100 < 100 * options.scale]
    X, held = frame.drop(columns=["score", "type_id", "fold"]), frame.fold == 0
    yield from against_release(options, "imdb", "director_id", X, frame.score, held, 0.1, 1.5)


def text(options):
    """10,000 rows of 100 tasks, with a number and a text feature of 1,000 labels."""
    rng, n, n_labels = np.random.default_rng(0), 12_000, round(1000 * options.scale)
    task, label, x = rng.integers(100, size=n), rng.integers(n_labels, size=n), rng.normal(size=n)
    level, slope = rng.normal([0, 1], [1, 0.5], size=(100, 2))[task].T
    y = level + slope * x + rng.normal(size=n_labels)[label] + rng.normal(size=n)
    X = pd.DataFrame({"task": task, "label": [f"label {code}" for code in label], "x": x})
    yield from against_release(options, "1,000 labels", "task", X, y, np.arange(n) >= 10_000, 0.2)


def growth(options):
    """The time and memory beyond an idle process's, with ten times as much."""
    for curves in False, "auto":
        yield from growth_of(round(1000 * options.scale), {"task": 0, "curves": curves})


def growth_of(n_tasks, alone):
    grouped = alone | {"share_within": 6}
    pairs = {
        "rows": [(alone, *shuffled_tasks(n_tasks, rows, 20)) for rows in (100, 1000)],
        "tasks": [(alone, *shuffled_tasks(times * n_tasks, 100, 20)) for times in (1, 10)],
        "groups": [(grouped, *grouped_tasks(max(n_tasks // part, 2))) for part in (20, 2)],
    }
    for name, jobs in pairs.items():
        small, large = (one_fit(("TandemRegressor", *job, None)) for job in jobs)
        seconds = small["seconds"], large["seconds"]
        # Ten megabytes are within the allocator's own slack.
        used = [max(run["peak"] - run["idle"], 0.01) for run in (small, large)]
        for what, (before, after), unit in ("time", seconds, "s"), ("memory", used, "GB"):
            behind = f"{before:.2f} and {after:.2f} {unit}"
            work = f"Ten times the {name}, curves={alone['curves']!r}: {what}"
            yield Figure(work, after / before, 12, behind=behind)


def first_fit(options):
    table = data_dir() / "sleepstudy.csv"
    fit = [sys.executable, "-m", "tandemfit", "fit", table, "--task=Subject", "--target=Reaction"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache}
        run = partial(subprocess.run, fit, env=environment, check=True, capture_output=True)
        cold, warm = best_of(run, 1).seconds, best_of(run).seconds
    work = "tandemfit fit on sleepstudy: the first run ever over a later one"
    yield Figure(work, cold / warm, 3, behind=f"{cold:.1f} s and {warm:.1f} s")
