"""Intervals follow noise that depends on the prediction, and are left alone when it does not."""

import numpy as np
import pytest

import tandemfit
from benchmarks.analyst import panel
from tandemfit import SharedRidge, TandemRegressor
from tandemfit._families.intervals.calibration import histogram
from tandemfit._families.intervals.widths import Scored, Widths


def test_alike_bands_and_sides_share_one_histogram():
    prediction, scores = np.random.default_rng(0).normal(size=(2, 5000, 1))
    widths = Widths.of(Scored(scores, prediction, np.ones(5000)))
    np.testing.assert_array_equal(widths.factors, 1)
    everything = histogram(scores[:, 0], np.ones(5000)).sum(axis=1)
    np.testing.assert_allclose(widths.counts, everything[None, None], atol=1e-8)


@pytest.mark.parametrize("kind", [SharedRidge, TandemRegressor])
def test_every_fifth_is_covered_when_the_noise_grows_with_the_prediction(kind, tmp_path):
    frame, coef = panel(0, n_tasks=10, n_weeks=1500, spread=0.1)
    signal = (coef[frame["task"], 1:] * frame.filter(like="x")).sum(axis=1)
    noise = np.exp(0.35 * signal / signal.std()) * np.random.default_rng(1).normal(size=len(frame))
    frame["y"], later = 3 * signal + noise, frame.pop("week") >= 500
    kind(task="task").fit(frame[~later], "y").save(tmp_path / "model.npz")
    model = tandemfit.load(tmp_path / "model.npz").set_params(out_of_range="ignore")
    for level in 50, 90:
        facts = model.evaluate(frame[later], level=level).to_dict()
        fifths = facts["by_target"][0]["coverage_by_fifth"]
        # One width for all would miss by 0.15 or more in the outer fifths.
        np.testing.assert_allclose(fifths, level / 100, atol=0.06)


def test_a_new_task_is_not_charged_for_slopes_that_its_intercept_offsets():
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(120), 40)
    place, slope, level = rng.normal(size=(3, 120)) * [[10], [1], [1]]
    local = rng.normal(size=len(task))
    X = np.column_stack([task, place[task] + local])
    y = level[task] + slope[task] * local + 0.5 * rng.normal(size=len(task))
    model = SharedRidge(task=0, unseen="ignore", out_of_range="ignore").fit(
        X[task < 60], y[task < 60]
    )
    facts = model.evaluate(X[task >= 60], y[task >= 60]).to_dict()
    assert 0.7 < facts["expected_error"] / facts["error"] < 2.5
    assert model._fitted.parts[0].first._prior_share[0] < 0.2
