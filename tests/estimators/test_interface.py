"""What every estimator promises, whatever its model."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from simulations import truth
from sklearn.compose import ColumnTransformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from tandemfit import (
    CovarianceRidge,
    SharedRidge,
    TandemfitError,
    TandemfitWarning,
    TandemRegressor,
    load,
)
from tandemfit.model_selection import WithinTaskKFold

SIZES = [1, 2, 3, 5, 8, 13, 21, 34, 20, 20, 20, 20]


@pytest.fixture(scope="module")
def data():
    return truth().draw(SIZES)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@parametrize_with_checks([SharedRidge(), CovarianceRidge(structure="full"), TandemRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_pipelines_searches_and_cross_validation():
    X, y = truth().draw(30)
    scale = ColumnTransformer([("task", "passthrough", [0])], remainder=StandardScaler())
    folds = WithinTaskKFold(3, task=0)
    pipeline = make_pipeline(scale, SharedRidge(task=0, out_of_range="ignore"))
    search = GridSearchCV(pipeline, {"sharedridge__alpha_task": [5.0, 1e9]}, cv=folds).fit(X, y)
    assert search.best_params_ == {"sharedridge__alpha_task": 5.0}
    assert cross_val_score(pipeline, X, y, cv=folds).min() > 0.4


def test_coefficients_are_in_the_users_units(make, data):
    X, y = data
    model, task = make(curves=False).fit(X, y), X[:, 0].astype(int)
    by_hand = model.intercept_[task] + (X[:, 1:] * model.coef_[task]).sum(axis=1)
    assert_allclose(model.predict(X), by_hand)
    assert_array_equal(model.tasks_, np.arange(12))
    assert 0.6 < model.noise_var_ < 1.5
    assert_allclose(model.risk_.train, np.bincount(task, (y - by_hand) ** 2) / SIZES)


def test_order_names_and_units_change_nothing(make, data):
    X, y = data
    model, order = make().fit(X, y), np.random.default_rng(1).permutation(len(y))
    changed = X * [-7, 1e-6, 1e6, 1, 1] + [3, 0, 0, 1e6, 0]
    other = make().fit(changed[order], 100 * y[order] + 5)
    assert_allclose(other.predict(changed), 100 * model.predict(X) + 5, atol=1e-4)
    assert_allclose(other.risk_.test[::-1], 1e4 * model.risk_.test, rtol=1e-5)
    assert_allclose(
        other.predict_interval(changed)[1], 100 * model.predict_interval(X)[1] + 5, atol=1e-3
    )


def test_names_do_not_decide_between_tasks_of_equal_means():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.arange(80) // 2, rng.normal(size=(80, 2))])
    y = np.round(X[:, 1] + rng.normal(size=80))
    first, second = (
        TandemRegressor(task=0, curves=False).fit(own, y) for own in (X, X * [-1, 1, 1])
    )
    assert second.risk_.new_task == pytest.approx(first.risk_.new_task, rel=1e-6)


def test_a_weight_counts_repeats(make, data):
    X, y = data
    weight = np.random.default_rng(2).integers(0, 4, len(y))
    weight[:3] = 1
    weighted = make().fit(X, y, weight)
    repeated = make().fit(X.repeat(weight, axis=0), y.repeat(weight))
    assert_allclose(weighted.predict_interval(X), repeated.predict_interval(X), atol=1e-7)
    assert_allclose(weighted.risk_.test, repeated.risk_.test, rtol=1e-7)


def test_frames_give_the_same_fit(data):
    X, y = data
    frame = pd.DataFrame(X[:, 1:], columns=list("abcd")).assign(
        shop=[f"s{t:02.0f}" for t in X[:, 0]], y=y
    )
    expected = SharedRidge(task=0).fit(X, y).predict(X)
    for table in frame, pl.from_pandas(frame), pa.Table.from_pandas(frame):
        model = SharedRidge(task="shop").fit(table, "y")
        assert_allclose(model.predict(table), expected)
        assert model.coef_names_ == list("abcd")
        assert model.score(table, "y") > 0.5


def test_several_targets_keep_their_own_units(make, data):
    X, y = data
    second = X[:, 1] + np.random.default_rng(3).normal(size=len(y))
    model = make().fit(X, np.column_stack([y, second]))
    scaled = make().fit(X, np.column_stack([y, 1e4 * second]))
    assert model.coef_.shape == (12, 2, 4)
    assert model.shared_coef_.shape == (2, 4)
    assert model.predict_interval(X)[0].shape == (len(y), 2)
    assert_allclose(scaled.predict(X), model.predict(X) * [1, 1e4], rtol=1e-6, atol=1e-6)


def test_an_unseen_task_gets_the_population(make, data):
    X, y = data
    model, new = make(curves=False).fit(X, y), X[-5:] + np.array([50, 0, 0, 0, 0])
    with pytest.warns(TandemfitWarning, match="unseen task"):
        predicted = model.predict(new)
    assert_allclose(predicted, model.shared_intercept_ + new[:, 1:] @ model.shared_coef_)
    with pytest.raises(TandemfitError, match="adapt"):
        model.set_params(unseen="error").predict(new)


def awkward_tables():
    rng = np.random.default_rng(0)
    X, y = truth().draw(10)
    dummies = np.eye(3)[rng.integers(0, 3, len(y))]
    yield "collinear", np.column_stack([X, X[:, 1], dummies, np.ones(len(y)), X[:, 0] ** 2]), y
    yield "no feature varies", np.column_stack([X[:, 0], np.ones(len(y))]), y
    yield "no features", X[:, :1], y
    yield "one task", X[:10], y[:10]
    yield "one row", X[:1], y[:1]
    yield "two rows", X[9:11], y[9:11]
    yield "a row each", *truth(30).draw(1)
    yield "two rows each", *truth(100).draw(2)
    yield "wide", *truth(3, 50).draw(4)
    yield "rare events", X, (y > np.quantile(y, 0.97)).astype(float)


@pytest.mark.parametrize(
    ("X", "y"), [pytest.param(X, y, id=name) for name, X, y in awkward_tables()]
)
def test_awkward_tables_fit_without_a_numerical_warning(make, X, y):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "The target 'y' is only ever 0 or 1")
        model = make().fit(X, y)
        lower, upper = model.predict_interval(X)
        assert "rows" in str(model.summary())
    assert np.isfinite([lower, upper]).all()
    assert (lower <= upper).all()
    assert np.mean((model.predict(X) - y) ** 2) <= y.var() * (1 + 1e-6) + 1e-20


def test_a_constant_target_is_predicted(make, data):
    model = make().fit(data[0], np.full(len(data[1]), 0.1))
    assert_allclose(model.predict_interval(data[0]), 0.1, atol=1e-12)


def test_noiseless_tasks_are_recovered(make):
    world = truth(noise=0.0)
    assert world.excess(make().fit(*world.draw(12))) < 1e-9


def test_a_pickle_names_no_private_module(make, data):
    model = make().fit(*data)
    assert b"tandemfit._" not in pickle.dumps(model) + pickle.dumps(make())
    assert pickle.loads(pickle.dumps(model)).get_params() == model.get_params()


def test_saved_and_pickled_models_are_whole(make, data, tmp_path):
    X, y = data
    known = X[:, 0] < 11
    model = make(unseen="ignore").fit(X[known], y[known])
    model.save(tmp_path / "model.npz")
    for other in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert other.get_params() == model.get_params()
        assert_array_equal(other.predict(X), model.predict(X))
        assert_allclose(other.predict_interval(X), model.predict_interval(X), rtol=1e-12)
        assert other.summary().to_dict() == model.summary().to_dict()
        assert str(other.inspect()) == str(model.inspect())
        grown = [one.adapt(X[~known], y[~known]) for one in (other, model)]
        assert_allclose(grown[0].coef_, grown[1].coef_, rtol=1e-12)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (SharedRidge(alpha_task=-1), "alpha_task must be 'auto' or a number"),
        (SharedRidge(alpha_shared=float("nan")), "alpha_shared must be"),
        (SharedRidge(task=0, alpha_task={0: 1.0}), "no penalty for 1"),
        (SharedRidge(task=0, alpha_task=pd.Series({0: 1.0})), "to_dict"),
        (SharedRidge(criterion="aic"), "'likelihood', 'loo' or 'gcv'"),
        (CovarianceRidge(structure="sparse"), "'diagonal' or 'full'"),
        (TandemRegressor(robust="yes"), "robust must be"),
        (TandemRegressor(random_state=-1), "random_state must be"),
    ],
)
def test_wrong_arguments_are_named(estimator, message, data):
    with pytest.raises(TandemfitError, match=message):
        estimator.fit(*data)


def test_a_name_for_the_weights_is_told_what_to_be(data):
    with pytest.raises(TandemfitError, match="Pass the column itself"):
        SharedRidge().fit(*data, sample_weight="w")


def test_a_file_with_a_weightless_row_is_refused(tmp_path):
    SharedRidge(task=0, keep_data=True).fit(*truth(10, 8).draw(4)).save(tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as file:
        arrays = {key: file[key] for key in file}
    (key,) = (key for key in arrays if key.endswith("row_weight"))
    np.savez(tmp_path / "m.npz", **arrays | {key: 0 * arrays[key]})
    with pytest.raises(TandemfitError, match=r"row_weight.* holds values below"):
        load(tmp_path / "m.npz")


def test_repeats_that_hide_the_noise_are_pointed_out():
    X, y = truth(10, 8).draw(4)
    with pytest.warns(TandemfitWarning, match="repeats agree exactly"):
        SharedRidge(task=0, alpha_task=1).fit(X, y, np.full(len(y), 2))


def test_wildly_uneven_scales_without_standardizing_are_pointed_out(data):
    with pytest.warns(TandemfitWarning, match="standardize=True"):
        SharedRidge(task=0, standardize=False).fit(data[0] * [1, 1e8, 1, 1, 1], data[1])
