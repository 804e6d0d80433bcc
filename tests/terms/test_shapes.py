"""What the learned kernels and the root of the target do for a default fit."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tandemfit
from tandemfit import TandemClassifier, TandemRegressor, plot
from tandemfit._families.power import Power
from tandemfit._families.sites import Normal

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def courses(n, seed, n_tasks=20):
    """Each task has its own course in t, beside a shared bend in a and four useless features."""
    rng, task = np.random.default_rng(seed), np.arange(n) % n_tasks
    rows = pd.DataFrame(rng.uniform(-1, 1, (n, 6)), columns=[*"tabcde"]).assign(task=task)
    own = np.sin(4 * rows["t"] + np.random.default_rng(0).uniform(0, 7, n_tasks)[task])
    return rows, (np.square(rows["a"]) * 2 + own).to_numpy(), rng


def prices(n, seed, tasks=range(30)):
    """Effects that multiply, and noise that grows with the mean."""
    rng, task = np.random.default_rng(seed), np.resize(tasks, n)
    rows = pd.DataFrame(rng.uniform(-1, 1, (n, 3)), columns=[*"abc"]).assign(task=task)
    level = np.random.default_rng(0).normal(0, 0.5, 400)[task]
    mean = 100 * np.exp(level + rows["a"] + 0.6 * np.sin(2 * rows["b"])).to_numpy()
    return rows, mean, mean * rng.gamma(16, 1 / 16, n)


@pytest.fixture(scope="module")
def bent():
    rows, mean, rng = courses(600, 1)
    return TandemRegressor(task="task").fit(rows, mean + 0.2 * rng.normal(size=600))


@pytest.fixture(scope="module")
def rooted():
    rows, _, y = prices(900, 1)
    return TandemRegressor(task="task", keep_data=True).fit(rows, y)


def test_each_task_gets_its_own_course(bent):
    rows, mean, _ = courses(3000, 2)
    assert np.mean(np.square(bent.predict(rows) - mean)) < 0.03  # the courses' variance is 0.5


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_so_it_does_for_classes_and_counts(family):
    (rows, link, rng), (new, truth, _) = courses(2000, 1, 10), courses(3000, 2, 10)
    if family == "poisson":
        model = TandemRegressor(task="task", family=family).fit(rows, rng.poisson(np.exp(link)))
        found = np.log(model.predict(new))
    else:
        model = TandemClassifier(task="task").fit(rows, rng.logistic(size=2000) < 2 * link - 1)
        found = (np.log(np.divide(*model.predict_proba(new).T[::-1])) + 1) / 2
    assert np.mean(np.square(found - truth)) < 0.15


def test_a_new_task_learns_its_course(bent):
    rows, _, rng = courses(540, 3)
    rows["task"], mean = 99, (2 * np.square(rows["a"]) + np.cos(4 * rows["t"])).to_numpy()
    grown = bent.adapt(rows[:40], mean[:40] + 0.2 * rng.normal(size=40))
    assert np.mean(np.square(grown.predict(rows[40:]) - mean[40:])) < 0.03


def test_the_plot_shows_a_tasks_own_curve(bent):
    phase = np.random.default_rng(0).uniform(0, 7, 20)
    drawn = {own.get_label(): own for own in plot.curves(bent, "t", tasks=[3, "7"]).lines}
    for task in 3, 7:
        t, values = drawn[f" {task}"].get_data()
        assert np.std(values - np.sin(4 * t + phase[task])) < 0.15
    with pytest.raises(tandemfit.TandemfitError, match="no task 77"):
        plot.curves(bent, tasks=77)


@pytest.mark.parametrize("root", [1, 2, 3])
def test_a_mean_comes_back_from_a_root(root):
    power, z = Power(np.array([1.0 * root]), np.array([7.0])), np.array([[12.0], [30.0]])
    draws = z[:, None] + 2 * np.random.default_rng(0).standard_normal((1, 200_000, 1))
    mean = power.mean(Normal(z, 4 + 0 * z))
    assert_allclose(mean, power.back(draws).mean(axis=1), rtol=3e-3)
    assert_allclose(power.forward(power.back(z)), z)
    again = power.of_root(Normal(mean, 4 * power.slope(mean) ** 2))
    assert_allclose(again, [z, 4 + 0 * z])


def test_effects_that_multiply_are_fitted_on_a_root_and_totals_hold(rooted):
    assert "root of" in str(rooted.summary())
    rows, mean, y = prices(20_000, 2)
    found, (lower, upper) = rooted.predict(rows), rooted.predict_interval(rows)
    assert np.mean(np.square(found - mean)) < 0.25 * np.var(y - mean)
    assert found.sum() / y.sum() == pytest.approx(1, abs=0.025)
    for part in np.array_split(np.argsort(found), 3):
        assert 0.83 < np.mean((lower <= y)[part] & (y <= upper)[part]) < 0.96
    assert np.mean(upper - found) > 1.1 * np.mean(found - lower)
    loss = np.mean(np.square(found - y))
    assert 0.7 < np.mean(rooted.risk_.test) / loss < 1.4
    assert rooted.evaluate(rows, y).to_dict()["mse"] == pytest.approx(loss)
    new, _, y = prices(20_000, 3, range(30, 400))
    assert rooted.predict(new).sum() / y.sum() == pytest.approx(1, abs=0.15)


def test_a_root_is_explained_saved_and_adapted(rooted, tmp_path):
    rows, mean, y = prices(400, 4, [350])
    known = rows.assign(task=np.arange(400) % 30)
    parts = rooted.explain(known)
    assert_allclose(parts.sum(axis=1), rooted.predict(known))
    assert parts["a"].std() > 3 * max(parts["c"].std(), parts["interactions"].std())
    rooted.save(tmp_path / "model.npz")
    for copy in tandemfit.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(rooted)):
        pd.testing.assert_frame_equal(copy.predict_table(known), rooted.predict_table(known))
        found = copy.adapt(rows[:60], y[:60]).predict(rows[60:])
        assert np.median(np.abs(found / mean[60:] - 1)) < 0.1


@pytest.mark.parametrize("size", [0.2, 1, 5])
def test_adapted_tasks_errors_are_the_targets_not_the_roots(rooted, size):
    rows, _, y = prices(3000, 4, [350])
    grown = rooted.adapt(rows[:200], size * y[:200])
    squares, risk = np.square(grown.predict(rows) - size * y), grown.risk_
    assert risk.train[-1] == pytest.approx(squares[:200].mean())
    assert 0.5 < risk.test[-1] / squares[200:].mean() < 2
    assert_allclose(risk.test[:-1], rooted.risk_.test)


def test_an_update_keeps_the_errors_on_the_targets_scale(rooted):
    rows, _, y = prices(900, 5)
    updated = rooted.adapt(rows, y, existing="update")
    assert np.mean(updated.risk_.test) == pytest.approx(np.mean(rooted.risk_.test), rel=0.15)
    with pytest.raises(tandemfit.TandemfitError, match="negative values of 'y'"):
        rooted.adapt(rows, y - 50, existing="update")


@pytest.mark.parametrize("shift", [-60, 60])
def test_an_adapted_task_is_not_held_to_limits_that_its_rows_pass(shift, tmp_path):
    rows, _, rng = courses(600, 1)
    y = 10 + rows["a"] + rng.normal(size=20)[rows["task"]] + 0.1 * rng.normal(size=600)
    model, new = TandemRegressor(task="task").fit(rows, y), rows[::20].assign(task=99)
    grown = model.adapt(new, y[::20] + shift).adapt(new.assign(task=-1), y[::20])
    grown.save(tmp_path / "model.npz")
    for copy in grown, tandemfit.load(tmp_path / "model.npz"):
        assert_allclose(copy.predict(new), y[::20] + shift, atol=1)
        lower, upper = copy.predict_interval(new)
        assert ((lower < copy.predict(new)) & (copy.predict(new) < upper)).all()
        assert_allclose(copy.predict(rows.assign(a=-1e9)), model.predict(rows.assign(a=-1e9)))


def test_one_wildly_bent_task_leaves_the_others_their_curves():
    def table(n, seed):
        rng, task = np.random.default_rng(seed), np.arange(n) % 12
        rows = pd.DataFrame(rng.uniform(-1, 1, (n, 3)), columns=[*"abc"]).assign(task=task)
        own = np.where(task, 0.3, 30) * np.sin(4 * rows["a"] + task)
        return rows, 2 * rows["b"] ** 2 + own + 0.2 * rng.normal(size=n)

    rows, y = table(2400, 2)
    squares = np.square(TandemRegressor(task="task").fit(*table(720, 1)).predict(rows) - y)
    assert squares[rows["task"] > 0].mean() < 0.08  # the noise is 0.04


@pytest.mark.parametrize("unit", [1e-100, 1e3])
def test_rounding_does_not_choose_the_centres(rooted, unit):
    rows, _, y = prices(900, 1)
    other = rows.assign(a=rows["a"] * unit).iloc[::-1, ::-1]
    model = TandemRegressor(task="task").fit(other, y[::-1] * unit)
    assert_allclose(model.predict(other)[::-1] / unit, rooted.predict(rows), rtol=1e-6)


def test_the_plot_tells_the_groups_of_its_tasks_apart():
    rows, mean, rng = courses(400, 1, 4)
    model = TandemRegressor(task="task", share_within="g", curves=True)
    model.fit(rows.assign(g=np.where(rows["task"] % 2, "x", "y")), mean + rng.normal(size=400))
    drawn = {own.get_label(): own for own in plot.curves(model, "t", tasks=[0, 1]).lines}
    assert drawn[" x"].get_linestyle() != drawn[" y"].get_linestyle()


def test_a_plan_says_that_it_is_for_the_lines(rooted):
    assert "straight lines alone" in str(tandemfit.theory.plan(rooted))


def test_effects_that_add_get_no_root():
    rows, mean, rng = courses(600, 1)
    model = TandemRegressor(task="task").fit(rows, 2 + mean + 0.2 * rng.normal(size=600))
    assert "root of" not in str(model.summary())


def test_a_typing_error_in_one_of_several_near_copies_does_not_run_away():
    rng = np.random.default_rng(0)
    size = rng.uniform(4, 9, 1200)
    rows = pd.DataFrame(size[:, None] + 0.05 * rng.normal(size=(1200, 3)), columns=[*"xyz"])
    rows["task"] = np.arange(1200) % 6
    model = TandemRegressor(task="task").fit(rows, 3 * rows["y"] + 0.1 * rng.normal(size=1200))
    new = pd.DataFrame({"x": [5, 11], "y": [50, 11], "z": [5, 11], "task": 0})
    assert_allclose(model.predict(new), [15, 33], atol=1.6)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_curves_cost_nothing_on_tiny_nested_tasks(family):
    ratios, totals = [], []
    for seed in range(3):
        rng, task = np.random.default_rng(seed), np.tile(np.arange(160), 23)
        rows = pd.DataFrame(rng.normal(size=(len(task), 3)), columns=[*"abc"])
        rows = rows.assign(task=task, region=task // 8)
        link = 0.5 * rows["a"] + rng.normal(0, 0.6, 160)[task] + rng.normal(0, 0.6, 20)[task // 8]
        y = (
            rng.poisson(np.exp(link))
            if family == "poisson"
            else np.exp(link / 2) * rng.gamma(9, 1, len(task))
        )
        train, options = np.arange(len(task)) < 400, {"task": "task", "family": family}
        curved, straight = (
            TandemRegressor(**options, random_intercepts="region", curves=curves)
            .fit(rows[train], y[train])
            .evaluate(rows[~train], y[~train])
            .to_dict()
            for curves in ("auto", False)
        )
        ratios.append(curved["error"] / straight["error"])
        totals.append((curved["bias"] - straight["bias"]) / y.mean())
    assert np.mean(ratios) < 1.015
    assert np.abs(totals).max() < 0.04


def test_noise_that_follows_a_feature_does_not_bias_its_totals():
    rows, mean, _ = prices(3000, 1)
    rng, noisy = np.random.default_rng(0), rows["c"] > 0
    y = mean * np.where(noisy, rng.gamma(1.5, 1 / 1.5, 3000), rng.gamma(50, 1 / 50, 3000))
    found = TandemRegressor(task="task").fit(rows, y).predict(rows)
    assert found[~noisy].sum() / y[~noisy].sum() == pytest.approx(1, abs=0.03)


def test_one_very_noisy_task_does_not_cost_the_others_their_curves():
    (rows, mean, rng), (new, truth, _) = courses(720, 1, 12), courses(1200, 2, 12)
    y = mean + rng.normal(size=720) * np.where(rows["task"] == 0, 30, 0.2)
    found = TandemRegressor(task="task").fit(rows, y).predict(new)
    assert np.square(found - truth)[new["task"] > 0].mean() < 0.03
