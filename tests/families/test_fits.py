"""Limits, identities and calibration of the fits to classes and counts."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss, mean_poisson_deviance

from benchmarks.families import simulate
from tandemfit import SharedRidge, TandemClassifier, TandemfitWarning, TandemRegressor
from tandemfit._models.fitting import share_within
from tandemfit._models.fitting.terms import design as term_design
from tandemfit._solving import lines

EXACT = {"tol": 1e-12, "max_iter": 1000}
LIMITS = {
    "pooled": {"alpha_shared": 2.0, "alpha_task": np.inf, "alpha_intercept": np.inf},
    "separate": {"alpha_shared": np.inf, "alpha_task": 2.0, "alpha_intercept": 0.0},
}


@pytest.fixture(scope="module")
def make(make):
    """These tests are of the straight lines, unless they ask for curves."""
    return partial(make, curves=False)


@pytest.fixture(scope="module")
def fitted(make, data):
    return make().fit(*data)


@pytest.mark.parametrize("limit", LIMITS)
def test_the_limits_are_scikit_learns(draw, target, limit):
    X, targets = draw(3, 80, spread=0.3)
    y, arguments = targets[target], {"task": "task", "standardize": False, **LIMITS[limit]}
    if target == "claims":
        model = SharedRidge(family="poisson", exposure="years", **arguments).fit(X, y)
    else:
        model = TandemClassifier(curves=False, **arguments).fit(X := X.drop(columns="years"), y)
    for task in range(3):
        own = (X["task"] == task) | (limit == "pooled")
        x = X.loc[own, ["a", "b"]]
        if target == "claims":
            years = X.loc[own, "years"]
            peer = PoissonRegressor(alpha=2 / years.sum(), solver="newton-cholesky", **EXACT)
            peer.fit(x, y[own] / years, sample_weight=years)
            assert_allclose(model.predict(X[own]), peer.predict(x) * years, rtol=1e-6)
        else:
            peer = LogisticRegression(C=0.5, solver="newton-cg", **EXACT).fit(x, y[own])
            assert_allclose(model.predict_proba(X[own]), peer.predict_proba(x), atol=1e-6)
        assert_allclose(model.coef_[task], np.squeeze(peer.coef_), atol=1e-6)


@pytest.mark.parametrize("size", [2, 5, 50])
def test_probabilities_are_calibrated_in_each_fifth(size):
    (X, logits), (new, truth) = simulate(size, -1.0, 1.5, 0.0, 20_000, seed=1)
    y = np.random.default_rng(0).random(len(X)) < expit(logits[:, 0])
    model = TandemClassifier(task=0, curves=False, out_of_range="ignore")
    found = model.fit(X, y).predict_proba(new)[:, 1]
    gaps = (found - expit(truth[:, 0]))[found.argsort()]
    assert np.abs(gaps.reshape(5, -1).mean(axis=1)).max() < 0.02


@pytest.mark.parametrize("size", [2, 5, 50])
def test_overdispersion_is_learned_and_intervals_cover(size):
    rng = np.random.default_rng(0)
    (X, y), (new, actual) = [
        (x, rng.poisson(np.exp(eta[:, 0]) * rng.gamma(2, 0.5, len(x))))
        for x, eta in simulate(size, 1.0, 0.7, 0.0, 3000)
    ]
    model = TandemRegressor(task=0, family="poisson", out_of_range="ignore").fit(X, y)
    lower, upper = model.predict_interval(new)
    assert 0.88 < np.mean((lower <= actual) & (actual <= upper)) < 0.96
    assert model.dispersion_.scale + 4 * model.dispersion_.excess == pytest.approx(3, rel=0.2)
    assert model.predict(new).sum() == pytest.approx(actual.sum(), rel=0.06)


def real_loss(model, X, y):
    if hasattr(model, "classes_"):
        return log_loss(y, model.predict_proba(X))
    return mean_poisson_deviance(y, model.predict(X))


def test_the_expected_loss_is_the_real_one_and_sharing_pays(draw, target, fitted):
    X, targets = draw(size=100, seed=1)
    facts = fitted.summary().to_dict()
    assert fitted.risk_.loss == ("Poisson deviance" if target == "claims" else "log loss")
    assert 0.8 < fitted.risk_.test.mean() / real_loss(fitted, X, targets[target]) < 1.25
    assert facts["error"] < min(facts["pooled"]["error"], facts["separate"]["error"])
    assert fitted.risk_.train.mean() < facts["error"] < fitted.risk_.new_task


def test_folds_equal_refits_without_them(make, data):
    (X, y), fold = data, np.arange(len(data[1])) % 3
    model = make(cv=fold).fit(X, y)
    slow = [
        real_loss(make().fit(X[fold != k], y[fold != k]), X[fold == k], y[fold == k])
        for k in range(3)
    ]
    assert model.risk_.method == "folds"
    assert model.risk_.test.mean() == pytest.approx(np.mean(slow), rel=0.02)


def test_weights_are_repeats_and_order_is_nothing(make, data, means):
    (X, y), rng = data, np.random.default_rng(0)
    weight = rng.integers(0, 3, len(y))
    repeated = rng.permutation(np.repeat(np.arange(len(y)), weight))
    weighted, plain = make().fit(X, y, weight), make().fit(X.iloc[repeated], y.iloc[repeated])
    assert_allclose(means(weighted, X), means(plain, X), rtol=1e-6)
    assert_allclose(weighted.risk_.test, plain.risk_.test, rtol=1e-6)


def test_amounts_and_exposures_follow_their_units(draw):
    X, targets = draw()
    amount = targets["claims"] * np.random.default_rng(0).gamma(5, 1, len(X))
    small, large = (
        TandemRegressor(task="task", family="poisson", exposure="years").fit(table, amount * unit)
        for table, unit in [(X, 1e-4), (X.assign(years=365 * X["years"]), 1e3)]
    )
    daily = X.assign(years=365 * X["years"])
    assert_allclose(small.predict(X) * 1e7, large.predict(daily), rtol=1e-5)
    assert_allclose(small.predict(X.assign(years=2 * X["years"])), 2 * small.predict(X))
    lower, upper = large.predict_interval(daily)
    assert 0.87 < np.mean((lower <= 1e3 * amount) & (1e3 * amount <= upper)) < 0.99


def test_a_slope_that_varies_gets_a_variance_of_its_own():
    rng = np.random.default_rng(0)
    task, x = np.repeat(np.arange(60), 40), rng.standard_normal((2400, 4))
    y = rng.random(2400) < expit(1.5 * rng.standard_normal(60)[task] * x[:, 0] + x[:, 1])
    spread = (
        TandemClassifier(task=0, curves=False).fit(np.column_stack([task, x]), y).coef_.std(axis=0)
    )
    assert spread[0] > 1 > 0.15 > spread[1:].max()


def hard_cases():
    rng = np.random.default_rng(0)
    task, x = np.repeat(np.arange(20), 50), rng.standard_normal((1000, 2))
    X, rate = np.column_stack([task, x]), np.exp(rng.standard_normal(20)[task] + 0.5 * x[:, 0])
    yield "separated by a feature", X, x[:, 0] > 0, 0.03
    yield "separated by the task", X, task % 2 == 0, 0.03
    yield "three separated", X, np.digitize(x[:, 0], [-0.5, 0.5]).astype(str), 0.1
    yield "one event", X, np.arange(1000) == 7, 0.01
    yield "a row a task", X[::50], x[::50, 0] > 0, 0.7
    yield "no features", X[:, :1], x[:, 0] > 0, 0.7
    yield "two rows", X[49:51], np.array([False, True]), 0.7
    yield "wide", np.column_stack([task, rng.random((1000, 60))])[::40], x[::40, 0] > 0, 0.7
    yield "tasks of zeros", X, rng.poisson(rate) * (task > 9), 1.0
    yield "only zeros", X, np.zeros(1000, int), 0.01
    yield "one count", X, 1 * (np.arange(1000) == 7), 0.02
    yield "millions", X, rng.poisson(1e7 * rate), 1.3
    yield "millions and zeros", X, rng.poisson(1e7 * rate) * (task > 2), 1.3
    yield "no noise", X, rate, 1e-6
    yield "constant", X, np.full(1000, 3), 1e-3


@pytest.mark.parametrize(("X", "y", "most"), [pytest.param(*c[1:], id=c[0]) for c in hard_cases()])
def test_it_never_fails_to_fit(X, y, most):
    counts = y.dtype.kind in "if"
    model = TandemRegressor(task=0, family="poisson") if counts else TandemClassifier(task=0)
    with warnings.catch_warnings(action="error"):
        model.fit(X, y)
        assert np.isfinite(model.summary().to_dict()["error"])
        assert real_loss(model, X, y) < most
        if counts:
            lower, upper = model.predict_interval(X)
            assert np.mean((lower <= y) & (y <= upper)) > 0.85


@pytest.mark.filterwarnings("error")
def test_a_group_with_one_class_or_only_zeros_is_fitted(make, data, means):
    X, y = data[0].assign(region=data[0]["task"] // 20), data[1]
    y = y.where(X["region"] == 0, y.min())
    found = means(make(share_within="region").fit(X, y), X)[X["region"] == 1]
    assert (found < 0.02).all() if found.ndim == 1 else (found[:, 0] > 0.98).all()


def test_passes_over_rows_agree_with_rows_in_memory(make, data, fitted, means, monkeypatch):
    monkeypatch.setattr(share_within, "KEPT_CELLS", 0)
    streamed = make().fit(*data)
    assert_allclose(means(streamed, data[0]), means(fitted, data[0]), rtol=0.06, atol=0.01)
    ours, theirs = (model.summary().to_dict() for model in (streamed, fitted))
    assert ours["error"] == pytest.approx(theirs["error"], rel=0.01)
    for key in "pooled", "separate":
        assert ours[key]["error"] == pytest.approx(theirs[key]["error"], rel=0.05)
    assert make(cv=3).fit(*data).risk_.test.mean() == pytest.approx(ours["error"], rel=0.1)


def test_tall_tasks_may_share_one_variance_among_their_rows(draw, make, target, means, monkeypatch):
    X, targets = draw(6, 300)
    exact = make().fit(X, targets[target])
    monkeypatch.setattr(lines, "_MANY_ROWS", 0)
    rough = make().fit(X, targets[target])
    assert not np.array_equal(rough.coef_, exact.coef_)
    assert_allclose(means(rough, X), means(exact, X), rtol=0.02, atol=0.003)
    assert rough.risk_.test.mean() == pytest.approx(exact.risk_.test.mean(), rel=0.005)


def crossed(target, seed, n=1200):
    """Raters cross the tasks, and the feature's effect bends."""
    effects, rng = np.random.default_rng(0).standard_normal((2, 30)), np.random.default_rng(seed)
    task, rater, a = rng.integers(30, size=n), rng.integers(30, size=n), rng.uniform(-2, 2, n)
    eta = 0.5 * effects[0, task] + effects[1, rater] + 1 - 0.7 * a**2
    X = pd.DataFrame({"task": task, "rater": rater, "a": a, "years": 1.0, "region": task % 2})
    scores = np.column_stack([eta, 0 * eta, -eta])[:, : 2 + (target == "kind")]
    classes = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    return X, pd.Series(rng.poisson(np.exp(eta)) if target == "claims" else classes)


def test_intercepts_and_curves_lower_the_loss(make, target, monkeypatch):
    how = {"answer": "in groups", "kind": "whole", "claims": "from a sample"}[target]
    train, test = crossed(target, 1), crossed(target, 2)
    arguments = {"share_within": "region"} if how == "in groups" else {}
    if how == "from a sample":
        monkeypatch.setattr(term_design, "SAMPLE_CELLS", 400_000)
    plain = real_loss(make(**arguments).fit(*train), *test)
    model = make(random_intercepts="rater", curves=["a"], **arguments).fit(*train)
    assert real_loss(model, *test) < 0.85 * plain
    assert 0.8 < model.risk_.test.mean() / real_loss(model, *test) < 1.25
    effects = model.level_effects()["estimate"][:30]
    assert (
        abs(np.corrcoef(effects, np.random.default_rng(0).standard_normal((2, 30))[1])[0, 1]) > 0.85
    )


def test_trees_find_thresholds_and_cannot_read_left_out_predictions():
    rng = np.random.default_rng(0)
    task, x = np.tile(np.arange(300), 6), rng.uniform(-1, 1, (1800, 2))
    sharp = 4 * ((x[:, 0] > 0.3) ^ (x[:, 1] > 0)) - 2
    X, y = np.column_stack([task, x]), rng.random(1800) < expit(rng.normal(size=300)[task] + sharp)
    with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
        model = TandemClassifier(task=0, curves=True).fit(X[:900], y[:900])
        loss = real_loss(model, X[900:], y[900:])
    assert loss < 0.52
    assert 0.85 < model.risk_.test.mean() / loss < 1.2


@pytest.mark.parametrize("family", ["gamma", "poisson"])
def test_tiny_groups_of_amounts_do_not_take_noise_for_signal(family):
    rng = np.random.default_rng(0)
    level, sizes = rng.normal(0, 0.4, 20), rng.integers(1, 13, 20)

    def draw(sizes):
        group = np.repeat(np.arange(20), sizes)
        x = rng.normal(size=(len(group), 3))
        y = rng.gamma(3, np.exp(1 + level[group] + x @ [0.3, -0.2, 0.1]) / 3)
        return pd.DataFrame(x).rename(columns=str).assign(group=group, t=0, y=y)

    train, test = draw(sizes), draw(30 * sizes)
    model = TandemRegressor(task=["group", "t"], share_within="group", family=family).fit(
        train, "y"
    )
    found = model.evaluate(test).to_dict()
    assert 0.4 < found["expected_error"] / found["error"] < 2.5


def test_trees_keep_the_total_when_the_fold_that_scores_them_is_lucky():
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.uniform(size=(8000, 3))).rename(columns=str).assign(t=np.arange(8000) % 5)
    y = rng.gamma(0.1, 10 * np.exp(2 * ((X["0"] > 0.5) ^ (X["1"] > 0.7))))
    model = TandemRegressor(task="t", family="poisson", curves=True, robust=False).fit(X, y)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.04)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@pytest.mark.parametrize(("column", "factor"), [(-1, 1e6), (1, 1e4)], ids=["counts", "a feature"])
def test_a_task_in_other_units_leaves_the_other_counts_alone(column, factor):
    rng = np.random.default_rng(3)
    coef = 0.5 * rng.normal(size=3) + 0.15 * rng.normal(size=(10, 3))
    task, x = np.arange(400) // 40, rng.normal(size=(400, 3))
    mean = np.exp(1 + np.vecdot(x, coef[task]))
    clean = np.column_stack([task, x, rng.poisson(mean)])
    dirty = clean.copy()
    dirty[:40, column] *= factor

    def error(rows):
        model = TandemRegressor(task=0, family="poisson").fit(rows[:, :-1], rows[:, -1])
        # A count's root has a variance of a quarter.
        return 0.25 + np.square(model.predict(clean[40:, :-1]) ** 0.5 - mean[40:] ** 0.5).mean()

    assert error(dirty) < 2 * error(clean)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_the_counts_of_new_tasks_add_up_in_a_large_table():
    rng = np.random.default_rng(0)
    task, x = np.arange(9000) // 15, rng.normal(size=(9000, 3))
    steps = (x[:, 0] > 0) * (x[:, 1] > 0.3) * 2.0 - (x[:, 2] > 1)
    y = rng.poisson(np.exp(rng.normal(size=600)[task] + steps))
    model = TandemRegressor(task=0, family="poisson").fit(np.column_stack([task, x]), y)
    assert model._fitted.automatic.new_task_trees[0][0] is not None
    assert model.predict(np.column_stack([task + 600, x])).sum() == pytest.approx(y.sum(), rel=0.12)
