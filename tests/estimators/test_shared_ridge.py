import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import SHAPES, random_rows
from simulations import truth
from sklearn.linear_model import LinearRegression, Ridge

from tandemfit import SharedRidge, load
from tandemfit._models.fitting import sums


def table(shape):
    rows = random_rows(*SHAPES[shape])
    return np.column_stack([rows.task, rows.x]), rows.y, rows.task


@pytest.mark.parametrize("shape", SHAPES)
def test_coefficients_equal_the_papers_kernel_formula(shape):
    X, y, task = table(shape)
    n_tasks, d = task.max() + 1, X.shape[1] - 1
    shared, own = 2.5, np.linspace(0.5, 4, n_tasks)
    Z = (np.eye(n_tasks)[task][:, :, None] * X[:, None, 1:]).reshape(len(y), -1).T
    A = np.kron(np.diag(own) + shared, np.eye(d))
    Q = np.linalg.inv(Z.T @ A @ Z / (n_tasks * d) + np.eye(len(y)))
    expected = (A @ Z @ Q @ y / (n_tasks * d)).reshape(n_tasks, d, -1).mT
    model = SharedRidge(
        task=0,
        alpha_shared=n_tasks * d / shared,
        alpha_task=dict(enumerate(n_tasks * d / own)),
        fit_intercept=False,
        standardize=False,
    ).fit(X, y)
    assert_allclose(model.coef_, expected, atol=1e-10)
    assert_allclose(model.alpha_task_, n_tasks * d / own)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_limits_are_scikit_learns_ridges(shape, intercept):
    X, y, task = table(shape)
    common = {"task": 0, "standardize": False, "fit_intercept": intercept}
    ridge = Ridge(3.0, fit_intercept=intercept)
    pooled = SharedRidge(alpha_shared=3, alpha_task=np.inf, alpha_intercept=np.inf, **common)
    assert_allclose(
        pooled.fit(X, y).predict(X), ridge.fit(X[:, 1:], y).predict(X[:, 1:]), atol=1e-9
    )
    separate = SharedRidge(alpha_shared=np.inf, alpha_task=3, alpha_intercept=0, **common).fit(X, y)
    for t in np.unique(task):
        ridge.fit(X[task == t, 1:], y[task == t])
        assert_allclose(separate.coef_[t], ridge.coef_, atol=1e-9)
        assert_allclose(separate.intercept_[t], ridge.intercept_, atol=1e-9)


def test_one_task_is_one_ridge():
    X, y, _ = table("tall")
    model = SharedRidge(alpha_shared=30, standardize=False).fit(X, y)
    assert_allclose(model.coef_[0], Ridge(30).fit(X, y).coef_)


def test_zero_penalties_give_least_squares():
    X, y, task = table("tall")
    model = SharedRidge(task=0, alpha_shared=0, alpha_task=0, alpha_intercept=0).fit(X, y)
    for t in np.unique(task):
        own = LinearRegression().fit(X[task == t, 1:], y[task == t])
        assert_allclose(model.coef_[t], own.coef_, atol=1e-8)


def test_the_reported_risk_is_brute_force_leave_one_out():
    X, y = truth(4, 3).draw([2, 3, 6, 9])
    penalties = {"alpha_shared": 1, "alpha_task": 4, "alpha_intercept": np.inf}
    model = SharedRidge(
        task=0, standardize=False, fit_intercept=False, out_of_range="ignore", **penalties
    )
    errors = [
        y[i] - model.fit(np.delete(X, i, 0), np.delete(y, i)).predict(X[[i]])[0] for i in range(20)
    ]
    risk, task = model.fit(X, y).risk_, X[:, 0].astype(int)
    assert risk.method == "loo"
    assert_allclose(risk.test, np.bincount(task, np.square(errors)) / np.bincount(task))


@pytest.mark.parametrize("criterion", ["likelihood", "loo", "gcv"])
def test_every_criterion_finds_the_true_penalty(criterion):
    X, y = truth(80, 5, spread=0.25).draw(15)
    model = SharedRidge(task=0, criterion=criterion).fit(X, y)
    assert 0.65 < model.alpha_task_ / 16 < 1.5


def test_tuning_by_leave_one_out_minimises_it():
    X, y = truth().draw(9)
    tuned = SharedRidge(task=0, criterion="loo").fit(X, y)
    chosen = tuned.summary().to_dict()["choices"]
    for name, value in chosen.items():
        for factor in 0.7, 1.4:
            other = SharedRidge(task=0, **{**chosen, name: value * factor}).fit(X, y)
            assert other.risk_.test.mean() > tuned.risk_.test.mean()


def test_free_intercepts_do_not_pass_for_a_lack_of_noise():
    X, y = truth(300, 12, shared=0.0, spread=0.25).draw(8)
    model = SharedRidge(task=0, alpha_shared=np.inf, alpha_intercept=0).fit(X, y)
    assert 0.6 < model.alpha_task_ / 16 < 1.6


def test_identical_tasks_are_pooled():
    model = SharedRidge(task=0).fit(*truth(40, spread=0.0).draw(20))
    assert model.coef_.std(axis=0).max() < 0.02


def test_with_very_many_rows_gcv_stands_in_for_leave_one_out(monkeypatch):
    X, y = truth(10).draw(400)
    exact = SharedRidge(task=0).fit(X, y)
    monkeypatch.setattr(sums, "SAMPLE_ROWS", 1000)
    quick = SharedRidge(task=0).fit(X, y)
    assert quick.risk_.method == "gcv"
    assert_allclose(quick.risk_.test, exact.risk_.test, rtol=0.01)
    assert_allclose(quick.predict_interval(X), exact.predict_interval(X), atol=0.03)
    ours, theirs = (model.summary().to_dict()["error_se"] for model in (quick, exact))
    assert ours == pytest.approx(theirs, rel=0.1)


def test_penalties_by_label_survive_saving_and_adapting(tmp_path):
    X, y = truth(3).draw(10)
    penalties, known = {0: 2.0, 1: np.inf, 2: 0.5}, X[:, 0] < 2
    SharedRidge(task=0, alpha_shared=np.inf, alpha_task=penalties).fit(X[known], y[known]).save(
        tmp_path / "m"
    )
    model = load(tmp_path / "m")
    assert (model.alpha_task, model.alpha_shared) == (penalties, np.inf)
    assert_allclose(model.adapt(X[~known], y[~known]).alpha_task_, [2, np.inf, 0.5])
