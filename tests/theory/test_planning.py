import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.theory_reference import correlated, true_test_risk
from tandemfit import SharedRidge, TandemfitError
from tandemfit.datasets import make_related_tasks
from tandemfit.theory import plan
from tandemfit.theory._risk.equivalent import fixed_point
from tandemfit.theory._risk.spectra import CommonSpectra


def fit(data, **arguments):
    return SharedRidge(task=0, **arguments).fit(data.X, data.y)


@pytest.fixture(scope="module")
def pilot():
    return fit(make_related_tasks(n_tasks=30, n_samples=np.arange(5, 35), similarity=0.7))


@pytest.mark.parametrize(
    ("more", "covariance"),
    [
        ({"n_samples": 40}, None),
        ({"n_samples": 40}, correlated(30, 0.5)),
        ({"n_tasks": 64}, None),
    ],
)
def test_predicts_the_error_of_a_larger_study(more, covariance):
    design = {"n_tasks": 8, "n_samples": 10, "n_features": 30, "n_targets": 30}
    small, large = (make_related_tasks(**design | m, covariance=covariance) for m in ({}, more))
    pilots = [plan(fit(small.sample(10, random_state=seed))) for seed in range(3)]
    model = fit(large)
    actual = true_test_risk(large, model.coef_, model.intercept_).mean()
    planned = np.mean([p.error(more.get("n_samples"), more.get("n_tasks")) for p in pilots])
    assert planned == pytest.approx(actual, rel=0.07)
    assert pilots[0].error() > 1.2 * actual
    assert np.mean([p.floor for p in pilots]) == pytest.approx(0.25, rel=0.15)


def test_copies_of_a_task_equal_repeating_it():
    values, count, alpha = np.array([0.5, 1, 3]), np.array([2.0, 7]), np.array([[3.0], [9]])
    short = fixed_point(CommonSpectra(values, np.array([4.0, 1])), count, 2, alpha)
    kinds = [0, 0, 0, 0, 1]
    long = fixed_point(CommonSpectra(values, np.ones(5)), count[kinds], 2, alpha[kinds])
    assert_allclose(short.inflation[kinds], long.inflation)


def test_starts_at_the_summarys_error_and_falls_to_the_floor(pilot):
    result = plan(pilot)
    assert result.error() == pytest.approx(pilot.summary().to_dict()["error"])
    errors = [result.error(rows) for rows in (1, 10, 100, 1e4, 1e12)]
    assert np.all(np.diff(errors) < 0)
    assert errors[-1] == pytest.approx(result.floor)
    # More tasks teach the shared part only, so they stop short of the floor.
    assert 1.2 * result.floor < result.error(n_tasks=1e9) < result.error()


def test_rows_for_is_the_fewest_that_reach_the_error(pilot):
    result = plan(pilot)
    goal = 1.1 * result.floor
    rows = result.rows_for(goal)
    assert result.error(rows) <= goal < result.error(rows - 1)
    assert result.rows_for(result.error(50)) == 50
    assert result.rows_for(result.error(), n_tasks=3000) <= 20
    assert result.rows_for(0.99 * result.floor) == math.inf
    assert result.rows_for(100) == 1


def test_table_has_every_combination(pilot):
    table = plan(pilot).table([40, 80], [30, 60])
    assert list(zip(table["rows_per_task"], table["n_tasks"], strict=True)) == [
        *[(40, 30), (80, 30), (40, 60), (80, 60)]
    ]
    assert "Noise floor" in repr(plan(pilot))


def test_doubts_bad_penalties_a_small_pilot_and_no_signal():
    data = make_related_tasks(n_tasks=10, n_samples=50, n_features=5, similarity=0)
    assert "far from the best" in plan(fit(data, alpha_task=np.inf)).doubts[-1]
    small = data.sample(5, random_state=0)
    assert any("known only to" in doubt for doubt in plan(fit(small)).doubts)
    X = np.column_stack([np.repeat([0, 1], 200), np.tile([1, -1], 200)])
    flat = SharedRidge(task=0).fit(X, np.tile([1, 1, -1, -1], 100))
    assert "no effect of any feature" in plan(flat).doubts[-1]


def test_impossible_questions_are_refused(pilot):
    with pytest.raises(TandemfitError, match="rows_per_task holds 0"):
        plan(pilot).error(0)
    with pytest.raises(TandemfitError, match="error holds -1"):
        plan(pilot).rows_for(-1)
    with pytest.raises(TandemfitError, match="One task cannot tell"):
        plan(fit(make_related_tasks(n_tasks=1))).error(n_tasks=5)
