"""The default on awkward but ordinary tables: totals, estimates and intervals all hold."""

import warnings

import numpy as np
import pandas as pd
import pytest
from simulations import truth
from sklearn.linear_model import RidgeCV

from tandemfit import SharedRidge, TandemfitWarning, TandemRegressor, load, theory

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def fit(X, y, kind=TandemRegressor, weight=None, **arguments):
    arguments = {"curves": False} | arguments
    return kind(task=0, out_of_range="ignore", unseen="ignore", **arguments).fit(X, y, weight)


def error(model, X, y):
    return np.mean((model.predict(X) - y) ** 2)


def covered(model, X, y):
    lower, upper = model.predict_interval(X, 90)
    return (lower <= y) & (y <= upper)


NOISES = {
    "skewed": lambda rng, mean: np.exp(0.4 * mean + 0.5 * rng.normal(size=len(mean))),
    "zero-inflated": lambda rng, mean: (
        (rng.random(len(mean)) < 0.3) * rng.gamma(2, np.exp(0.3 * mean))
    ),
    "counts": lambda rng, mean: rng.poisson(np.exp(2 + 0.5 * mean)).astype(float),
    "ratings": lambda rng, mean: np.clip(
        np.round(3 + 0.5 * mean + rng.normal(size=len(mean))), 1, 5
    ),
    "heavy tails": lambda rng, mean: 10 + mean + rng.standard_t(5, len(mean)),
}


def generated(seed, noise):
    """Training and test rows of tasks of unequal sizes; one feature is constant within tasks."""
    rng = np.random.default_rng(seed)
    sizes = np.clip(rng.lognormal(3.3, 0.8, 80).astype(int), 2, 200)
    level, slope, trait = rng.normal(size=(3, 80))

    def draw(times):
        task = np.repeat(np.arange(80), times * sizes)
        x = rng.integers(3, size=len(task)) - 1.0 if seed % 2 else rng.uniform(-2, 2, len(task))
        mean = 0.6 * level[task] + 0.4 * trait[task] + (0.6 + 0.2 * slope[task]) * x
        return np.column_stack([task, x, trait[task]]), NOISES[noise](rng, mean)

    return draw(1), draw(8)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("noise", NOISES)
def test_totals_estimates_and_intervals_hold(noise, seed):
    (X, y), new = generated(seed, noise)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(far beyond|Outliers)")
        model = fit(X, y)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.01)
    facts = model.summary().to_dict()
    assert abs(facts["error"] - error(model, *new)) < 3 * facts["error_se"]
    assert error(model, *new) < 1.03 * error(fit(X, y, SharedRidge), *new)
    inside, prediction = covered(model, *new), model.predict(new[0])
    size = np.bincount(X[:, 0].astype(int))[new[0][:, 0].astype(int)]
    for key in prediction, size:
        thirds = np.array_split(inside[np.argsort(key, kind="stable")], 3)
        # A lower bound takes in all of a task's zeros or none, so their coverage is rougher.
        slack = 0.08 if noise == "zero-inflated" else 0.05
        np.testing.assert_allclose([third.mean() for third in thirds], 0.9, atol=slack)
    assert model.predict_interval(new[0], 99)[0].min() >= 0 or y.min() < 0


def test_intervals_lean_with_the_skew():
    (X, y), (X_new, y_new) = generated(0, "skewed")
    lower, upper = fit(X, y + 100).predict_interval(X_new, 90)
    assert np.mean(y_new + 100 < lower) == pytest.approx(0.05, abs=0.02)
    assert np.mean(y_new + 100 > upper) == pytest.approx(0.05, abs=0.02)


def test_only_an_adapted_task_with_negative_targets_loses_its_floor(tmp_path):
    (X, y), _ = generated(0, "zero-inflated")
    newcomer = np.column_stack([np.full(20, 99), X[:20, 1:]])
    fit(X, y, SharedRidge).adapt(newcomer, y[:20] - 5).save(tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    assert model.predict_interval(X, 99)[0].min() == 0
    assert model.predict_interval(newcomer, 99)[0].max() < 0


@pytest.mark.parametrize("seed", [0, 17, 18])
def test_rare_large_amounts_keep_their_total(seed):
    rng, task = np.random.default_rng(seed), np.repeat(np.arange(40), 50)
    x = rng.normal(size=2000)
    y = (rng.random(2000) < 0.05) * np.exp(4 + 0.3 * x + rng.normal(size=2000))
    X = np.column_stack([task, x])
    assert fit(X, y).predict(X).sum() == pytest.approx(y.sum(), rel=0.01)


@pytest.mark.parametrize("size", [30, 3000])
def test_a_task_that_is_really_large_keeps_its_level(size):
    rng, task = np.random.default_rng(0), np.repeat(np.arange(50), 6)
    X = np.column_stack([task, rng.normal(size=300)])
    y = rng.gamma(10, 0.1, 300) * np.where(task == 0, size, rng.uniform(1, 2, 50)[task])
    assert fit(X, y).predict(X[:6]).mean() == pytest.approx(y[:6].mean(), rel=0.1)


def test_a_high_and_noisy_task_keeps_its_own_slopes():
    world = truth(40, 2, spread=0.5, noise=np.r_[5.0, np.ones(39)])
    world.intercept[0], world.coef[0] = 500, world.coef[0] + 2.5
    X, y = world.draw(20)
    model, plain = fit(X, y), fit(X, y, robust=False)
    assert list(model.outlier_tasks_) == [0]
    assert world.excess(model, slice(1)) < 1.5 * world.excess(plain, slice(1))


@pytest.mark.parametrize("level", [0, 10])
def test_active_tasks_are_covered_among_dormant_ones(level):
    world = truth(60, 2)
    world.intercept += level
    world.coef[10:], world.intercept[10:], world.noise = 0, 0, 1.0 * (np.arange(60) < 10)
    model, (X, y) = fit(*world.draw(40)), world.draw(200)
    assert 0.85 < covered(model, X, y)[X[:, 0] < 10].mean() < 0.95


@pytest.mark.parametrize("seed", range(3))
def test_one_row_a_task_is_covered(seed):
    world = truth(300)
    world.rng = np.random.default_rng(seed + 1)
    assert covered(fit(*world.draw(1)), *world.draw(10)).mean() > 0.85


def ratings(seed=0):
    rng, task = np.random.default_rng(seed), np.tile(np.arange(100), 120)
    X = pd.DataFrame({"t": task, "x": rng.integers(2, size=len(task))})
    y = (rng.normal(0, 0.5, 100)[task] + 0.3 * X["x"] + rng.normal(size=len(task)) > 0.4) * 1.0
    return X.assign(y=y)[:4000], X.assign(y=y)[4000:]


@pytest.mark.parametrize("form", ["rows", "counted", "chunks"])
def test_answers_that_agree_by_chance_are_separate_rows(form):
    train, test = ratings()
    model = TandemRegressor(task="t")
    if form == "counted":
        counted = train.value_counts().reset_index()
        model.fit(counted.drop(columns="count"), "y", counted["count"])
    elif form == "chunks":
        model.partial_fit(train[:1500], "y").partial_fit(train[1500:], "y")
    else:
        model.fit(train, "y")
    actual = error(model, test, test["y"])
    assert model.summary().to_dict()["error"] == pytest.approx(actual, rel=0.05)
    assert actual < 1.01 * error(SharedRidge(task="t").fit(train, "y"), test, test["y"])


def test_copies_of_a_row_do_not_vouch_for_each_other():
    world = truth(20)
    X, y = world.draw(15)
    model = fit(np.tile(X, (3, 1)), np.tile(y, 3))
    assert model.risk_.test.mean() == pytest.approx(error(model, *world.draw(200)), rel=0.25)


@pytest.mark.parametrize(("value", "share"), [(-9999, 0.001), (999, 0.05), (1e12, 0.01)])
def test_a_code_in_a_feature_is_left_out_and_named(value, share):
    world = truth(40)
    X, y = world.draw(30)
    dirty = X.copy()
    dirty[:: round(1 / share), 2] = value
    with pytest.warns(TandemfitWarning, match="Left out of the fit: .* whose 'x2'"):
        model = fit(dirty, y)
    assert world.excess(model) < 1.15 * world.excess(fit(X, y))
    assert len(model.outlier_tasks_) == 0


def test_far_features_that_are_real_stay():
    world = truth(30, spread=0)
    X, y = world.draw(30)
    far = (X[:, 0] == 3) | (np.arange(len(y)) == 500)
    X[far, 1] += 50
    y[far] += 50 * world.coef[0, 0]
    assert "Down-weighted" not in str(fit(X, y).summary())


@pytest.mark.parametrize("kind", ["label", "amount", "area"])
def test_rare_labels_rare_amounts_and_skewed_features_cost_no_rows(kind):
    rng, task = np.random.default_rng(0), np.arange(1500) % 30
    rare, hole = rng.random(1500) < 0.01, rng.random(1500) < 0.1
    values = {
        "label": np.where(hole, None, np.where(rare, "rare", "usual")),
        "amount": np.where(hole, np.nan, rare * rng.uniform(300, 800, 1500)),
        "area": np.r_[1e4 + 1e4 * 1.5 ** np.arange(8), rng.normal(1e4, 2e3, 1492)],
    }
    X = pd.DataFrame({"t": task, "x": rng.normal(size=1500), "z": values[kind]})
    y = X["x"] + rng.normal(size=1500) + 3 * rare * rng.choice([-1, 1], 1500)
    y += np.log(X["z"]) if kind == "area" else 0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*'z.*far beyond")
        TandemRegressor(task="t", missing="impute", curves=False).fit(X, y)


@pytest.mark.parametrize("errors", ["spread", "code"])
def test_corrupt_targets_are_named_and_cost_little(errors):
    world = truth(40)
    X, y = world.draw(100)
    wrong = y + 20 * world.rng.normal(size=len(y)) if errors == "spread" else 120
    dirty = np.where(world.rng.random(len(y)) < 0.04, wrong, y)
    model, new = fit(X, dirty), world.draw(200)
    assert "Down-weighted as outliers" in str(model.summary())
    assert error(model, *new) < 1.02 * error(fit(X, y), *new)


def test_a_new_task_gets_the_slope_that_holds_between_tasks(tmp_path):
    rng, task = np.random.default_rng(0), np.repeat(np.arange(300), 6)
    years = np.tile(np.arange(6), 300)
    X = np.column_stack([task, rng.uniform(0, 40, 300)[task] + years])
    y = 0.1 * years + rng.normal(0, 0.3, 300)[task] + 0.1 * rng.normal(size=1800)
    old = task < 150
    fit(X[old], y[old]).save(tmp_path / "model.npz")
    model, pooled = load(tmp_path / "model.npz"), RidgeCV().fit(X[old, 1:], y[old])
    actual = error(model, X[~old], y[~old])
    assert actual < 1.03 * error(pooled, X[~old, 1:], y[~old])
    assert model.risk_.new_task == pytest.approx(actual, rel=0.25)
    assert "For a new task" in str(model.summary())
    assert 0.85 < covered(model, X[~old], y[~old]).mean() < 0.97
    ridge = fit(X[old], y[old], SharedRidge)
    assert ridge.risk_.new_task == pytest.approx(error(ridge, X[~old], y[~old]), rel=0.25)
    assert ridge.risk_.new_task > 3 * model.risk_.new_task


@pytest.mark.parametrize("known", [10, 40])
def test_a_new_task_beside_a_lone_one_gets_room(known):
    world = truth(200)
    (X, y), (X_new, y_new) = world.draw(20), world.draw(10)

    def grouped(X):
        group = np.where((X[:, 0] >= 10) & (X[:, 0] < known), 10, X[:, 0] % 10)
        return np.column_stack([X, group])

    model = fit(grouped(X)[X[:, 0] < known], y[X[:, 0] < known], SharedRidge, share_within=5)
    new = X_new[:, 0] >= known
    assert 0.83 < covered(model, grouped(X_new)[new], y_new[new]).mean() < 0.97


def test_one_more_row_leaves_the_estimate_as_it_was():
    world = truth(40)
    model = fit(*world.draw(30))
    before = model.risk_.test.mean()
    model.partial_fit(*(values[:1] for values in world.draw(1)))
    assert model.summary().to_dict()["error"] == pytest.approx(before, rel=0.05)


def test_a_survey_weight_is_left_out_whole():
    world = truth(100)
    X, y = world.draw(30)
    weight = np.exp(world.rng.normal(size=len(y)))
    model = fit(X, y, SharedRidge, weight / weight.mean())
    assert model.risk_.test.mean() == pytest.approx(error(model, *world.draw(50)), rel=0.1)


@pytest.mark.parametrize("rows", [1, 3, 12])
def test_no_task_clearly_loses_by_chance(rows):
    summary = fit(*truth(2000, 2, spread=0.3).draw(rows), SharedRidge).summary().to_frame()
    assert (summary["sharing"] == "loses").sum() < 3
    assert rows > 1 or not (summary["sharing"] == "gains").any()


def test_the_noise_floor_is_below_what_other_models_reach():
    world = truth(150, 8, spread=0)
    world.coef[:, 0] += 2 * world.rng.normal(size=150)
    X, y = world.draw(6)
    best = error(fit(X, y), *world.draw(50))
    for arguments in {}, {"alpha_task": np.inf}:
        plan = theory.plan(fit(X, y, SharedRidge, **arguments))
        assert 0.7 < plan.floor < best
        assert plan.error(1e9) == pytest.approx(plan.floor, rel=0.01)


def test_random_intercepts_lead_where_slopes_are_common():
    assert fit(*truth(60, spread=0).draw(4)).blend_weights_["intercepts"] > 0.15
