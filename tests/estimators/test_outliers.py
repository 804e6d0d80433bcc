"""An isolated few outliers are errors. Those that recur keep their mean, and bend no slope."""

import warnings

import numpy as np
import pandas as pd
import pytest

from tandemfit import TandemClassifier, TandemfitWarning, TandemRegressor, load

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
FAMILIES = ["gaussian", "poisson", "gamma"]


def table(family, n, seed=0, n_tasks=30):
    """Rows whose mean is about 5, with a slope of 0.2 on its logarithm; and their generator."""
    rng, task = np.random.default_rng(seed), np.arange(n) % n_tasks
    X = pd.DataFrame({"t": task, "x": rng.normal(size=n), "z": rng.normal(size=n)})
    mean = 5 * np.exp(0.2 * np.sin(task) + 0.2 * X["x"].to_numpy())
    return X, rng.gamma(8, mean / 8) if family == "gamma" else 1.0 * rng.poisson(mean), rng


def with_orders(family, n, seed=0, share=0.05):
    X, y, rng = table(family, n, seed)
    return X, y + (rng.random(n) < share) * rng.normal(300, 30, n).round()


def fit(X, y, family="gaussian", curves=False, **arguments):
    model = TandemRegressor(task="t", family=family, curves=curves, out_of_range="ignore")
    return model.set_params(**arguments).fit(X, y)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("n", "n_tasks", "rows"), [(1200, 30, [5, 301, 700]), (1200, 30, [0, 30, 60]), (144, 12, [0])]
)
def test_an_isolated_few_are_errors(family, n, n_tasks, rows):
    for seed, size in enumerate([5e3, 5e4, 1e6]):
        X, y, _ = table(family, n, seed, n_tasks)
        dirty = y.copy()
        dirty[rows] = size
        assert np.abs(fit(X, dirty, family).predict(X) - fit(X, y, family).predict(X)).mean() < 0.25


@pytest.mark.parametrize("curves", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_large_values_that_recur_keep_their_mean(family, curves, tmp_path):
    (X, y), (X_new, y_new) = with_orders(family, 1500), with_orders(family, 6000, 1)
    fit(X, y, family, curves).save(tmp_path / "model.npz")
    model, clean = load(tmp_path / "model.npz"), fit(*table(family, 1500)[:2], family, curves)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.02)
    assert np.corrcoef(model.predict(X), clean.predict(X))[0, 1] > 0.98
    assert model.evaluate(X_new, y_new).to_dict()["coverage"] == pytest.approx(0.9, abs=0.03)
    loss = model._fitted.family.loss(y, model.predict(X)).mean()
    assert model.risk_.test.mean() == pytest.approx(loss, rel=0.1)
    assert model.risk_.new_task == pytest.approx(loss, rel=0.1)


def test_a_typing_error_among_them_is_still_an_error_and_all_is_told_at_once():
    X, y = with_orders("gaussian", 3000)
    total, y[7], X.loc[9, "x"] = y.sum(), 1e9, 1e4
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", TandemfitWarning)
        model = fit(X, y)
    (notice,) = (str(own.message) for own in notices if "robust=False" in str(own.message))
    assert "1 row whose 'x'" in notice and "1 row whose target" in notice and "recur" in notice
    X = X.drop(9)
    assert model.predict(X).sum() == pytest.approx(total, rel=0.01)
    lines = model.intercept_[X["t"]] + (X[["x", "z"]] * model.coef_[X["t"]]).sum(axis=1)
    np.testing.assert_allclose(model.predict(X), lines)


@pytest.mark.parametrize("where", ["t < 6", "abs(z) > 1.3"])
def test_large_values_that_can_be_predicted_stay_where_they_are(where):
    X, y, rng = table("gaussian", 3000)
    prone = X.eval(where).to_numpy()
    y += prone * (rng.random(3000) < 0.25) * rng.normal(300, 30, 3000)
    assert fit(X, y, curves=True).predict(X)[~prone].mean() < 10


def test_small_amounts_where_large_ones_are_expected_are_no_outliers():
    for seed in 1, 2:
        X, _, rng = table("gaussian", 8000, seed, n_tasks=6)
        X["z"] = rng.random(8000) < 0.02
        y = np.exp(1.5 * rng.normal(size=8000) + 2 * X["z"] * (X["t"] == 0) + X["z"])
        assert fit(X, y).predict(X).sum() == pytest.approx(y.sum(), rel=0.01)


def test_an_adapted_task_is_covered_beside_a_kept_mean():
    X, y, _ = table("gaussian", 2000, 1, n_tasks=1)
    X["t"] = 99
    model = fit(*with_orders("gaussian", 1500)).adapt(X[:200], y[:200])
    assert model.evaluate(X[200:], y[200:]).to_dict()["coverage"] > 0.85


def test_a_typing_error_in_a_feature_leaves_a_classifier_its_slope():
    X, _, rng = table("gaussian", 450)
    y, X["x"] = X["x"] + rng.logistic(size=450) > 0, 70 + 10 * X["x"]
    model = TandemClassifier(task="t", curves=False)
    clean = model.fit(X, y).shared_coef_[0]
    X.loc[y.idxmin(), "x"] *= 100
    assert model.fit(X, y).shared_coef_[0] == pytest.approx(clean, rel=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_large_values_may_recur_only_across_groups(family):
    X, y = with_orders(family, 900)
    X = X.assign(group=X["t"] % 10)
    model = fit(X, y, family, share_within="group")
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.05)
    _, clean, _ = table(family, 900)
    coded = np.where(np.arange(900) % 31, clean, 7777)
    model = fit(X, coded, family, share_within="group")
    assert model.predict(X).sum() == pytest.approx(clean.sum(), rel=0.05)


@pytest.mark.parametrize("family", FAMILIES)
def test_intervals_reach_large_values_that_are_common(family):
    model = fit(*with_orders(family, 1500, share=0.12), family)
    facts = model.evaluate(*with_orders(family, 6000, 1, share=0.12)).to_dict()
    assert facts["coverage"] == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("family", FAMILIES)
def test_adapt_leaves_out_errors_but_not_a_task_that_is_large(family):
    model, (X, y, _) = fit(*table(family, 900)[:2], family), table(family, 12, 1, n_tasks=1)
    X = X.assign(t=99)
    clean = model.adapt(X[2:], y[2:]).predict(X)
    with pytest.warns(TandemfitWarning, match="Left out as errors: 2 rows"):
        found = model.adapt(X.assign(x=[1e4, *X["x"][1:]]), np.r_[y[0], 5e4, y[2:]])
    np.testing.assert_allclose(found.predict(X), clean, rtol=1e-6)
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always", TandemfitWarning)
        model.adapt(X, 100 * y)
    assert not any("Left out" in str(own.message) for own in notices)


@pytest.mark.parametrize("curves", [False, "auto"])
def test_the_mean_of_a_logged_target_has_the_total_of_all_but_the_errors(curves):
    X, _, rng = table("gaussian", 3000)
    y = pd.Series(np.exp(0.3 * X["x"] + np.log(rng.gamma(0.7, size=3000))), name="y")
    model = fit(X, y.mask(y.index == 5, 1e30), curves=curves, log="y", log_output="mean")
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.01)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_tiny_groups_borrow_their_dispersion(family):
    rng = np.random.default_rng(0)
    level, task = rng.normal(3, 1, 20), np.arange(2160) % 20
    X = pd.DataFrame({"t": task, "group": task, "x": rng.normal(size=2160)})
    X["z"] = rng.normal(size=2160)
    y = np.exp(level[task] + 0.3 * X["x"]) * rng.gamma(6, 1 / 6, 2160)
    y = y if family == "gamma" else rng.poisson(y)
    facts = fit(X[:160], y[:160], family, share_within="group").evaluate(X[160:], y[160:]).to_dict()
    assert 0.87 < facts["coverage"] < 0.96
    assert 0.7 < facts["expected_error"] / facts["error"] < 1.4


def test_an_odd_number_of_rows_is_judged_like_an_even_one():
    rng = np.random.default_rng(0)

    def cut(n_rows, n_tasks, error):
        task, x = np.arange(n_rows) % n_tasks, rng.normal(size=n_rows)
        y = x + rng.normal(size=n_rows) + error * (np.arange(n_rows) == 0)
        model = TandemRegressor(task=0).fit(np.column_stack([task, x]), y)
        return round(model._fitted.outlier_share * n_rows)

    assert not any(cut(5, 1, 0) for _ in range(20))
    assert sum(cut(21, 4, 100) == 1 for _ in range(20)) >= 15


def test_an_outlier_in_a_task_of_two_rows_counts_at_its_own_size():
    rng, task = np.random.default_rng(0), np.arange(36) % 18
    for _ in range(12):
        x = rng.normal(size=(36, 3))
        y = x @ [3, -2, 1] + rng.normal(size=18)[task] + rng.normal(size=36)
        y[0] += 1000
        model = TandemRegressor(task=0, curves=False).fit(np.column_stack([task, x]), y)
        assert model.risk_.test.mean() == pytest.approx(1000**2 / 36, rel=0.2)
