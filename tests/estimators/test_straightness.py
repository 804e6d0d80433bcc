"""A large table skips the curves only if it is straight."""

from functools import cache

import numpy as np
import pytest

from tandemfit import TandemClassifier, TandemfitWarning, TandemRegressor
from tandemfit._models.fitting import pipeline
from tandemfit._models.fitting.straightness import FEWEST_ROWS


@cache
def table():
    rng = np.random.default_rng(0)
    task, x = rng.integers(100, size=FEWEST_ROWS), rng.normal(size=(FEWEST_ROWS, 6))
    coef = 0.3 + 0.2 * rng.normal(size=(100, 7))
    return task, x, coef[task, 0] + (coef[task, 1:] * x).sum(axis=1)


BENDS = {
    "none": lambda x, task: 0,
    "curve": lambda x, task: 0.13 * np.sin(3 * x[:, 0]),
    "step": lambda x, task: 0.5 * (x[:, 1] > 1.5),
    "product": lambda x, task: 0.07 * x[:, 2] * x[:, 3],
    "own curves": lambda x, task: 0.3 * np.sin(2 * x[:, 4] + task),
}


def tries_curves(model, X, y, monkeypatch):
    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(pipeline, "choose_power", stop)
    try:
        model.fit(X, y)
    except InterruptedError:
        return True
    return False


@pytest.mark.parametrize("bend", BENDS)
def test_a_faint_bend_of_any_kind_is_enough(bend, monkeypatch):
    task, x, line = table()
    y = line + BENDS[bend](x, task) + np.random.default_rng(1).normal(size=len(x))
    X = np.column_stack([task, x])
    assert tries_curves(TandemRegressor(task=0), X, y, monkeypatch) == (bend != "none")


@pytest.mark.parametrize("size", [0, 0.3])
def test_so_it_is_for_classes(size, monkeypatch):
    task, x, line = table()
    y = np.random.default_rng(1).logistic(size=len(x)) < line + size * np.abs(x[:, 0])
    X = np.column_stack([task, x])
    assert tries_curves(TandemClassifier(task=0), X, y, monkeypatch) == bool(size)


def test_a_feature_of_the_tasks_themselves_is_enough(monkeypatch):
    task, x, line = table()
    y = line + np.random.default_rng(1).normal(size=len(x))
    assert tries_curves(
        TandemRegressor(task=0), np.column_stack([task, x, task % 7]), y, monkeypatch
    )


def test_a_straight_fit_of_classes_or_counts_names_a_plain_curve():
    task, x, _ = (values[:2000] for values in table())
    rng, X, link = np.random.default_rng(1), np.column_stack([task % 10, x]), np.abs(x[:, 0]) - 0.8
    for model, y in [
        (TandemClassifier(task=0, curves=False), rng.logistic(size=2000) < 3 * link),
        (TandemRegressor(task=0, curves=False, family="poisson"), rng.poisson(np.exp(1 + link))),
    ]:
        with pytest.warns(TandemfitWarning, match="A curve in .* curves=True"):
            model.fit(X, y)
