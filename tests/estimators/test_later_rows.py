"""Rows after the training period, under the default."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import TandemClassifier, TandemRegressor, load

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def panel(rng, signal, n_past, noise=0.5):
    """Past and later rows, for a ``signal`` of each shop on each day."""
    shop, day = np.indices(signal.shape).reshape(2, -1)
    x = rng.normal(size=len(day))
    frame = pd.DataFrame({"shop": shop, "x": x, "y": rng.normal(signal.ravel() + x, noise)})
    frame["date"] = pd.Timestamp("2023-01-01") + pd.to_timedelta(day, "D")
    return frame[day < n_past], frame[day >= n_past]


def scores(past, later, **arguments):
    return TandemRegressor(task="shop", **arguments).fit(past, "y").evaluate(later).to_dict()


@pytest.mark.parametrize("step", [0, 0.5], ids=["steady", "random walks"])
@pytest.mark.parametrize("arguments", [{}, {"time": "date"}, {"share_within": "chain"}], ids=str)
def test_intervals_and_the_expected_error_hold(step, arguments):
    rng = np.random.default_rng(0)
    signal = rng.normal(0, step, (90, 25)).cumsum(axis=1) + rng.normal(size=(90, 1))
    frames = panel(rng, signal, 20)
    if "share_within" in arguments:  # many small groups, in units of their own
        frames = [f.assign(chain=f.shop // 3, y=f.y * (1 + f.shop // 3)) for f in frames]
    facts = scores(*frames, **arguments)
    assert facts["coverage"] == pytest.approx(0.9, abs=0.06 if step else 0.04)
    assert 0.6 < facts["expected_error"] / facts["error"] < 1.4


@pytest.mark.parametrize("lasts", [True, False])
def test_a_tasks_own_level_counts_only_if_it_lasts(lasts):
    rng = np.random.default_rng(0)
    levels = rng.normal(size=(40, 1 if lasts else 8))
    past, later = panel(rng, levels.repeat(40 // levels.shape[1], axis=1), 30)
    best = later.x + lasts * levels[later.shop, 0]
    assert scores(past, later)["error"] < 1.15 * np.mean(np.square(later.y - best))


def test_after_one_year_a_season_may_come_back():
    rng, day = np.random.default_rng(0), np.arange(420)
    peak = 4 * np.exp(3 * np.cos(2 * np.pi * (day - 30) / 365) - 3)
    past, later = panel(rng, peak + rng.normal(size=(3, 1)), 340)
    facts = scores(past, later)
    assert facts["error"] < np.mean(np.square(peak[340:] - peak[339])) / 2
    assert facts["coverage"] > 0.8


def test_a_column_that_goes_missing_later_is_filled_with_recent_values(tmp_path):
    """It was missing at first too, in shops that then did badly. Sizes differ a thousandfold."""
    rng = np.random.default_rng(0)
    size = np.geomspace(1, 1000, 30)[:, None] * np.linspace(1, 3, 50)
    unknown = (np.arange(50) < 15) & (np.arange(30) % 2 == 0)[:, None]
    past, later = panel(rng, size / size[:, :1] - 4 * unknown, 40)
    past = past.assign(size=np.where(unknown, np.nan, size)[:, :40].ravel())
    model = TandemRegressor(task="shop").fit(past, "y")
    whole, holed = later.assign(size=size[:, 40:].ravel()), later.assign(size=np.nan)
    assert np.abs(np.mean(model.predict(holed) - model.predict(whole))) < 0.7
    model.save(tmp_path / "model.npz")
    assert_allclose(
        load(tmp_path / "model.npz").predict_interval(holed), model.predict_interval(holed)
    )


def test_an_outlier_is_no_drift():
    rng = np.random.default_rng(0)
    past, later = panel(rng, np.zeros((10, 40)), 30)
    past = past.assign(y=past.y.mask(np.arange(len(past)) == 25, 1e6))
    lower, upper = TandemRegressor(task="shop").fit(past, "y").predict_interval(later)
    assert np.mean(upper - lower) == pytest.approx(2 * 1.645 * 0.5, rel=0.2)


def test_several_targets_and_classes_follow_a_trend():
    past, later = panel(np.random.default_rng(0), np.tile(np.arange(40) / 10, (8, 1)), 30)
    model = TandemRegressor(task="shop").fit(past.assign(z=-100 * past.y), ["y", "z"])
    assert_allclose(model.predict(later).mean(axis=0), later.y.mean() * np.array([1, -100]), 0.05)
    kind, X = np.digitize(past.y, [1, 3]), past.drop(columns="y")
    found = TandemClassifier(task="shop").fit(X, kind).predict_proba(later[X.columns])
    assert found[:, 2].mean() == pytest.approx(np.mean(later.y > 3), abs=0.15)
