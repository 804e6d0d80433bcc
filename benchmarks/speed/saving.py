"""A model file's size, and the time to save and to load it beside the time to fit."""

import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.harness import best_of, data_dir
from benchmarks.speed import Figure
from benchmarks.speed.memory import grouped_tasks
from tandemfit import TandemRegressor, load


def against_the_fit(options):
    """The file with its statistics is as large as that of release 0.1.0."""
    frame = pd.read_csv(data_dir().parent / "many-levels" / "imdb.csv.gz")
    frame = frame[(frame.director_id % 100 < 100 * options.scale) & (frame.fold != 0)]
    X = frame.drop(columns=["score", "type_id", "fold"])
    lines = partial(TandemRegressor, curves=False)
    yield from figures("imdb, curves=False", lines(task="director_id"), X, frame.score)
    X, y = grouped_tasks(round(2000 * options.scale))
    yield from figures("2,000 groups, curves=False", lines(task=0, share_within=6), X, y)


def figures(work, model, X, y):
    with tempfile.TemporaryDirectory() as folder:
        plain, kept = Path(folder, "plain.npz"), Path(folder, "kept.npz")
        # Once each, because a model remembers the summaries that its first save works out.
        steps = partial(model.fit, X, y), partial(model.save, plain), partial(load, plain)
        fit, *others = (best_of(step, 1).seconds for step in steps)
        model.set_params(keep_data=True).save(kept)
        size, whole = (path.stat().st_size / 1e6 for path in (plain, kept))
    behind = f"{size:.1f} MB and {whole:.1f} MB"
    yield Figure(f"{work}, the file over one with keep_data", size / whole, 1, behind=behind)
    for name, seconds in zip(("saving", "loading"), others, strict=True):
        behind = f"{seconds:.2f} s and {fit:.2f} s"
        yield Figure(f"{work}, {name} over the fit", seconds / fit, 1, behind=behind)
