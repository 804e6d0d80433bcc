"""Many small groups are fitted as one stack. The reference is the same groups, one by one."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import SharedRidge, TandemfitWarning, TandemRegressor, load
from tandemfit._engine import likelihood
from tandemfit._models.fitting import direct, stack
from tandemfit._robust import troubled_groups

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

FEATURES = ["a", "b", "c"]


def groups_of(n_tasks, n_rows, *, spread=0.3, n_groups=32, seed=0):
    """Training and test rows of groups that differ in their lines and in all their units."""
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(n_groups), n_tasks)
    unit = 10 ** rng.uniform(-3, 3, (n_groups, 4))
    coef = rng.normal(size=(n_groups, 4))[group]
    coef += np.broadcast_to(spread, (n_groups, 4))[group] * rng.normal(size=coef.shape)
    names = rng.permutation(len(group))

    def draw(sizes):
        task = rng.permutation(np.repeat(np.arange(len(group)), sizes))
        x, own = rng.normal(size=(len(task), 3)), unit[group[task]]
        y = coef[task, 0] + np.vecdot(x, coef[task, 1:]) + rng.normal(size=len(task))
        frame = pd.DataFrame((x + 2) * own[:, 1:], columns=FEATURES)
        return frame.assign(task=names[task], group=group[task]), y * own[:, 0], own[:, 0]

    return draw(n_rows)[:2], draw(60)


@pytest.fixture
def stacked(monkeypatch):
    """The groups that have been in a stack."""
    chosen, parts = [], stack.StackedGroups.parts

    def spy(group, fit):
        chosen.extend(group.codes)
        return parts(group, fit)

    monkeypatch.setattr(stack.StackedGroups, "parts", spy)
    return chosen


def model(kind, **arguments):
    arguments = {"curves": False} | arguments
    return kind(task="task", share_within="group", out_of_range="ignore", **arguments)


def one_by_one(estimator, *data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack, "FEWEST_GROUPS", 10**9)
        return type(estimator)(**estimator.get_params()).fit(*data)


def error(estimator, X, y, unit):
    return np.mean(np.square((estimator.predict(X) - y) / unit))


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"alpha_task": 3.0},
        {"alpha_shared": np.inf},
        {"alpha_shared": 2.0, "alpha_task": np.inf, "alpha_intercept": 0},
        {"alpha_task": {task: 1.0 + task for task in range(200)}},
        {"cv": 3},
    ],
    ids=lambda arguments: "-".join(arguments),
)
def test_a_stacked_ridge_equals_each_group_alone(arguments, stacked, monkeypatch):
    monkeypatch.setattr(direct, "_SHORT_TASK", 0)  # a stack never counts copies once
    n_tasks = 1 + np.arange(32) % 4
    sizes = np.random.default_rng(0).choice([3, 12, 25], n_tasks.sum())
    (X, y), (new, *_) = groups_of(n_tasks, sizes)
    X.loc[X["group"] % 5 == 0, "b"] = 7.0
    y = np.column_stack([y, y + X["a"] * X["c"]])
    weight = 1.0 + (np.arange(len(y)) % 3 == 0)
    fast = model(SharedRidge, **arguments).fit(X, y, weight)
    assert 20 < len(stacked) < 32
    slow = one_by_one(fast, X, y, weight)
    new.loc[::2, "task"] = -1
    assert_allclose(fast.predict(new), slow.predict(new), rtol=1e-5)
    assert_allclose(fast.risk_.train, slow.risk_.train, rtol=1e-4, atol=1e-20)
    assert_allclose(fast.risk_.test, slow.risk_.test, rtol=0.2 if "cv" in arguments else 1e-4)
    for ours, theirs in zip(fast._lines, slow._lines, strict=True):
        assert_allclose(ours.scaling.gain, theirs.scaling.gain)
        assert_allclose(ours.reference.shared.noise, theirs.reference.shared.noise, rtol=1e-4)
        assert_allclose(*(own.reference.shared.covariance for own in (ours, theirs)), 1e-3, 1e-6)


def test_the_stacked_default_is_as_accurate_and_knows_its_error(stacked):
    spread = np.resize([0, 0.3, 1.5], 32)[:, None]
    (X, y), (new, actual, unit) = groups_of(4, 12, spread=spread)
    fast = model(TandemRegressor).fit(X, y)
    assert len(stacked) > 20
    slow = one_by_one(fast, X, y)
    assert error(fast, new, actual, unit) < 1.01 * error(slow, new, actual, unit)
    own = pd.Series(unit).groupby(new["task"]).first().to_numpy()
    expected = np.mean(fast.risk_.test.ravel() / own**2)
    assert expected == pytest.approx(error(fast, new, actual, unit), rel=0.12)
    for rows in new, new.assign(task=-1):
        lower, upper = fast.predict_interval(rows)
        assert 0.86 < np.mean((lower < actual) & (actual < upper)) < 0.95
    assert error(fast, rows, actual, unit) < 1.05 * error(slow, rows, actual, unit)
    assert "fitted together" in str(fast.summary())


def test_new_tasks_in_a_stack_get_the_slope_that_holds_between_tasks(stacked):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(32 * 7), 8)
    level, step = 2 * rng.normal(size=32 * 7)[task], rng.normal(size=len(task))
    X = pd.DataFrame({"task": task, "group": task // 7, "age": level + step})
    y, known = step + 0.5 * rng.normal(size=len(task)), task % 7 > 0
    fast = model(TandemRegressor).fit(X[known], y[known])
    assert len(stacked) > 20
    assert error(fast, X[~known], y[~known], 1) < 1.5 < np.mean(np.square(level))


@pytest.mark.parametrize("trouble", ["wild row", "code", "odd task", "noisy task", "constant"])
def test_a_troubled_group_is_fitted_alone(trouble, stacked):
    (X, y), _ = groups_of(5, 12)
    rows = np.flatnonzero(X["group"] == 7)
    own, size = rows[X["task"].to_numpy()[rows] == X["task"][rows[0]]], y[rows].std()
    if trouble == "wild row":
        y[rows[0]] += 30 * size
    elif trouble == "code":
        X.loc[rows[:6], "a"] = 1e9
    elif trouble == "odd task":
        y[own] += 30 * size
    elif trouble == "noisy task":
        y[own] += 3 * size * np.resize([1, -1], len(own))
    else:
        y[rows] = 1
    fast = model(TandemRegressor).fit(X, y)
    assert len(stacked) > 20 and 7 not in stacked
    assert_allclose(fast.predict(X.loc[rows]), one_by_one(fast, X, y).predict(X.loc[rows]))


def test_groups_whose_tasks_differ_in_their_own_ways_are_fitted_alone(monkeypatch):
    (X, y), test = groups_of(10, 10, spread=1.5 * np.resize(np.eye(4), (32, 4)))
    screened = error(model(TandemRegressor).fit(X, y), *test)
    monkeypatch.setattr(troubled_groups, "_PATTERN", np.inf)
    assert error(model(TandemRegressor).fit(X, y), *test) > 1.05 * screened


def test_a_few_groups_of_tasks_far_apart_are_not_shrunk_like_the_others(stacked):
    (X, y), test = groups_of(2, 6, spread=np.resize([0.1] * 7 + [8], 64)[:, None], n_groups=64)
    fast = model(TandemRegressor).fit(X, y)
    assert len(stacked) > 32
    assert error(fast, *test) < 1.05 * error(one_by_one(fast, X, y), *test)


def test_a_stack_says_when_its_tuning_is_cut_short(monkeypatch, stacked):
    (X, y), _ = groups_of(2, 20)
    monkeypatch.setattr(likelihood, "MAX_STEPS", 1)
    with pytest.warns(TandemfitWarning, match="Tuning stopped after"):
        model(SharedRidge).fit(X, y)
    assert len(stacked) == 32


def test_groups_too_small_to_show_their_noise_are_fitted_alone(stacked):
    model(SharedRidge).fit(*groups_of(2, 3)[0])
    assert not stacked


@pytest.mark.parametrize("kind", [SharedRidge, TandemRegressor])
def test_a_stacked_model_is_saved_adapted_and_read_like_any_other(kind, stacked, tmp_path):
    (X, y), (new, *_) = groups_of(3, 15)
    fitted = model(kind).fit(X, y)
    assert len(stacked) > 20
    fitted.save(tmp_path / "model.npz")
    for other in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(fitted)):
        assert_allclose(other.predict_interval(new), fitted.predict_interval(new), rtol=1e-9)
    again = fitted.adapt(X.assign(task=X["task"] + 1000), y)
    assert_allclose(again.predict(new.assign(task=new["task"] + 1000)), fitted.predict(new), 1e-6)
    assert np.isfinite(fitted.coef_table()["std_error"]).all()
    assert np.isfinite(fitted.risk_.new_task).all()


@pytest.mark.parametrize("kind", [SharedRidge, TandemRegressor])
@pytest.mark.parametrize("how", ["chunks", "dask"])
def test_groups_are_stacked_from_any_source(kind, how, stacked):
    (X, y), test = groups_of(2, 20)
    whole = error(model(kind).fit(X, y), *test)
    stacked.clear()
    fitted, frame = model(kind), X.assign(y=y).sort_values("group")
    if how == "dask":
        fitted.fit(pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=40), "y")
    else:
        fitted.partial_fit(frame[:500], "y").partial_fit(frame[500:], "y")
    assert error(fitted, *test) == pytest.approx(whole, rel=0.02)
    assert len(stacked) > 20


@pytest.mark.parametrize("bends", [True, False])
def test_many_groups_get_curves_where_the_lines_plainly_need_them(bends):
    rng = np.random.default_rng(0)
    task, x = np.arange(1800) % 60, rng.normal(size=1800)
    X, signal = np.column_stack([task, task // 2, x]), np.sin(2 * x) if bends else x
    model = TandemRegressor(task=0, share_within=1).fit(X, signal + 0.3 * rng.normal(size=1800))
    assert np.mean((model.predict(X) - signal) ** 2) < 0.04
    assert bool(model._fitted.terms.curves) == bends
