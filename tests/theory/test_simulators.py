import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.theory_reference import random_covariances
from tandemfit import TandemfitError
from tandemfit.datasets import make_related_tasks


@pytest.mark.parametrize(("n_tasks", "similarity"), [(2, -0.4), (2, 0), (5, 0.7), (5, 1)])
def test_similarity_and_signal_are_exact(n_tasks, similarity):
    data = make_related_tasks(n_tasks=n_tasks, n_targets=2, similarity=similarity, signal_var=3)
    flat = data.coef.reshape(n_tasks, -1)
    expected = 3 * (similarity + (1 - similarity) * np.eye(n_tasks))
    assert_allclose(flat @ flat.T, expected, atol=1e-12)


def test_similarity_holds_on_average_with_many_tasks():
    coef = make_related_tasks(n_tasks=500, n_samples=1, n_features=5, similarity=0.6).coef
    assert np.mean(coef @ coef.T) == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("features", ["gaussian", "sign", "sphere", "tanh"])
def test_rows_have_the_stated_covariance_and_noise(features):
    data = make_related_tasks(
        n_samples=[20_000, 30_000],
        n_features=3,
        n_targets=2,
        noise_var=[0.5, 2],
        covariance=random_covariances(2, 3),
        features=features,
    )
    for t in range(2):
        rows = data.X[:, 0] == t
        x, y = data.X[rows, 1:], data.y[rows]
        assert len(x) == data.n_samples[t]
        assert_allclose(x.T @ x / len(x), data.covariance[t], atol=0.05)
        assert 2 * np.mean((y - x @ data.coef[t].T) ** 2) == pytest.approx(data.noise_var[t], 0.03)


def test_draws_are_seeded_and_new_samples_keep_the_truth():
    data = make_related_tasks()
    assert_array_equal(data.y, make_related_tasks().y)
    fresh = data.sample(7, random_state=1)
    assert (fresh.X.shape, fresh.y.shape) == ((14, 21), (14,))
    assert_array_equal(fresh.coef, data.coef)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_tasks": 0}, "n_tasks is 0"),
        ({"n_samples": 2.5}, "whole numbers"),
        ({"similarity": 1.5}, "similarity is 1.5"),
        ({"n_tasks": 3, "similarity": -0.5}, "similarity holds -0.5"),
        ({"features": "cauchy"}, "gaussian, sign"),
        ({"n_samples": 10**13}, "memory"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(TandemfitError, match=message):
        make_related_tasks(**arguments)
