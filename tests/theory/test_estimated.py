import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from benchmarks.theory_reference import true_test_risk
from tandemfit import SharedRidge, TandemfitError, TandemRegressor, load
from tandemfit.datasets import make_related_tasks
from tandemfit.theory import estimate_curve, estimate_risk, expected_risk, plan, task_similarity

PLAIN = {"task": 0, "fit_intercept": False, "standardize": False}
FIXED = {"alpha_shared": 15.0, "alpha_task": 40.0}


def test_equals_the_dense_hat_matrix():
    data = make_related_tasks(n_tasks=3, n_samples=[4, 30, 50], n_features=6, noise_var=0.1)
    model = SharedRidge(**PLAIN, **FIXED).fit(data.X, data.y)
    risk = estimate_risk(model)

    task, x, n = data.X[:, 0].astype(int), data.X[:, 1:], data.n_samples
    residual = np.linalg.inv(np.eye(84) + x @ x.T * (1 / 15 + (task[:, None] == task) / 40))
    inflation = (n / np.bincount(task, residual.diagonal())) ** 2
    train = np.bincount(task, (residual @ data.y) ** 2) / n
    noise = np.bincount(task, residual**2 @ risk.noise_var[task]) / n * inflation
    assert_allclose([risk.train, risk.test], [train, train * inflation])
    assert_allclose(risk.noise, np.minimum(noise, risk.test))
    assert_allclose(risk.signal + risk.noise, risk.test)
    assert risk.signal.max() > 0


def test_estimates_average_to_the_truth():
    sizes, noise = [60, 90, 120], [0.5, 0.25, 1]
    data = make_related_tasks(n_tasks=3, n_features=40, n_targets=30, noise_var=noise)
    risks, truths = [], []
    for seed in range(8):
        draw = data.sample(sizes, random_state=seed)
        model = SharedRidge(**PLAIN, **FIXED).fit(draw.X, draw.y)
        risk = estimate_risk(model)
        risks.append([risk.test, risk.noise, risk.noise_var])
        truths.append(true_test_risk(data, model.coef_))
    expected = expected_risk(data.coef, sizes, noise, **FIXED)
    assert_allclose(np.mean(risks, 0), [np.mean(truths, 0), expected.noise, noise], rtol=0.05)


@pytest.mark.parametrize("over", list(FIXED))
def test_curve_equals_refits(over):
    data = make_related_tasks(n_tasks=4, n_samples=[3, 8, 20, 40], n_features=10)

    def fit(**change):
        return SharedRidge(task=0, alpha_intercept=2, **FIXED | change).fit(data.X, data.y)

    curve = estimate_curve(fit(), over=over, values=[np.inf, 0.5, 90])
    assert curve.fitted == pytest.approx(FIXED[over])
    for i, value in enumerate(curve.values):
        risk = estimate_risk(fit(**{over: value}))
        assert_allclose([curve.task_train[i], curve.task_test[i]], [risk.train, risk.test])
        assert_allclose(curve.test[i], np.average(risk.test, weights=data.n_samples))


def test_default_curve_has_its_minimum_near_the_tuned_penalty():
    data = make_related_tasks(n_tasks=20, n_samples=30, n_features=10)
    curve = estimate_curve(SharedRidge(task=0).fit(data.X, data.y))
    assert curve.fitted / 2 < curve.best < 2 * curve.fitted
    assert np.all(np.diff(curve.train) > 0)


def test_names_the_task_that_loses_by_sharing():
    data = make_related_tasks(n_tasks=30, n_samples=60, n_features=8, similarity=1)
    y = np.where(data.X[:, 0] == 7, -data.y, data.y)
    risk = estimate_risk(SharedRidge(task=0, alpha_task=100).fit(data.X, y))
    assert risk.negative_transfer == [7]
    assert risk.gain[7] < 0 < np.median(risk.gain)
    assert "clearly lose by sharing: 7." in repr(risk)


@pytest.mark.parametrize("n_tasks", [3, 12])
def test_names_the_task_whose_covariance_differs(n_tasks):
    covariance = np.tile(np.eye(10), (n_tasks, 1, 1))
    covariance[1] = np.diag([0.1, 1.9] * 5)
    data = make_related_tasks(n_tasks=n_tasks, n_samples=300, n_features=10, covariance=covariance)
    risk = estimate_risk(SharedRidge(task=0).fit(data.X, data.y))
    assert risk.shifted == [1]
    assert risk.shift[1] == pytest.approx(0.9, abs=0.15)
    assert "vary unlike the others" in risk.doubts[0]


@pytest.mark.parametrize("n_samples", [8, 60])
def test_data_that_meets_the_assumptions_raises_no_doubt(n_samples):
    data = make_related_tasks(n_tasks=60, n_samples=n_samples)
    model = SharedRidge(task=0).fit(data.X, data.y)
    assert estimate_risk(model).doubts == plan(model).doubts == []
    assert estimate_risk(model).shifted == []


def test_extreme_rows_and_time_order_raise_doubts():
    data = make_related_tasks(n_tasks=8, n_samples=50, n_features=10)
    X = data.X.copy()
    X[::50, 1:] *= 30
    assert (
        "below that on held-out rows" in estimate_risk(SharedRidge(task=0).fit(X, data.y)).doubts[0]
    )
    frame = pd.DataFrame(data.X).add_prefix("x").assign(week=np.arange(400) % 50)
    timed = SharedRidge(task="x0", time="week").fit(frame, data.y)
    assert "ordered in time" in estimate_risk(timed).doubts[0]


def test_default_model_reports_in_the_users_units_also_when_loaded(tmp_path):
    noise = np.array([0.05, 0.2, 0.2, 1, 5])
    data = make_related_tasks(n_tasks=5, n_samples=300, n_features=4, noise_var=noise)
    model = TandemRegressor(task=0, curves=False, keep_data=True).fit(data.X, data.y)
    model.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    risk = estimate_risk(loaded)
    assert_allclose(risk.noise_var, noise, rtol=0.25)
    assert_allclose(risk.test, model.risk_.test, rtol=0.1)
    assert_allclose(risk.test, estimate_risk(model).test)
    assert plan(loaded).error(900) == pytest.approx(plan(model).error(900))


def test_groups_are_treated_as_separate_models():
    data = make_related_tasks(n_tasks=6, n_samples=[3, 5, 20, 20, 30, 40], n_features=5)
    frame = pd.DataFrame(data.X).add_prefix("x")
    odd = (frame.x0 % 2 == 1).to_numpy()
    both = SharedRidge(task="x0", share_within="odd").fit(frame.assign(odd=odd), data.y)
    alone = SharedRidge(task="x0").fit(frame[odd], data.y[odd])
    assert_allclose(estimate_risk(both).test[1::2], estimate_risk(alone).test)
    assert_allclose(
        estimate_curve(both, values=[3]).task_test[:, 1::2],
        estimate_curve(alone, values=[3]).task_test,
    )
    ungrouped = task_similarity(SharedRidge(task="x0").fit(frame, data.y))
    assert_allclose(
        task_similarity(both).similarity[2:, 2:], ungrouped.similarity[2:, 2:], atol=0.02
    )
    assert plan(both).floor < plan(both).error(100) < plan(both).error()


def test_refuses_what_it_cannot_explain():
    with pytest.raises(NotFittedError):
        estimate_risk(SharedRidge())
    with pytest.raises(TandemfitError, match="not a str"):
        estimate_risk("model.npz")
    data = make_related_tasks()
    with pytest.raises(TandemfitError, match="Use 'alpha_shared' or 'alpha_task'"):
        estimate_curve(SharedRidge(task=0).fit(data.X, data.y), over="lambda")
