import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.theory_reference import correlated, true_similarity
from tandemfit import SharedRidge, TandemfitError
from tandemfit._uncertainty.similarity import _hat_overlaps
from tandemfit.datasets import make_related_tasks
from tandemfit.theory import task_similarity


def fit(X, y, **arguments):
    return SharedRidge(task=0, **arguments).fit(X, y)


@pytest.mark.parametrize("covariance", [None, correlated(40)])
@pytest.mark.parametrize(("n_samples", "largest_error"), [(20, 0.2), (80, 0.07)])
def test_is_unbiased_and_knows_its_error(covariance, n_samples, largest_error):
    data = make_related_tasks(
        n_tasks=30,
        n_samples=n_samples,
        n_features=40,
        n_targets=3,
        similarity=0.5,
        covariance=covariance,
    )
    result, (signal, truth) = task_similarity(fit(data.X, data.y)), true_similarity(data)
    pairs = np.triu_indices(30, 1)
    errors = (result.similarity - truth)[pairs]
    assert abs(errors.mean()) < 0.1
    assert np.abs(errors).mean() < largest_error
    assert 0.6 < np.std(errors / result.standard_error[pairs]) < 1.5
    assert result.signal.trace() == pytest.approx(signal.trace(), rel=0.15)


@pytest.mark.parametrize("shape", [(5, 2, 9), (5, 4, 6)])
def test_both_forms_of_the_overlap_are_the_trace(shape):
    rng = np.random.default_rng(0)
    root, weight = rng.standard_normal(shape), rng.random(shape[2])
    hats = root.mT @ root
    assert_allclose(_hat_overlaps(root, weight), np.einsum("tij,j,vji->tv", hats, weight, hats))


def test_ignores_units_redundant_columns_and_the_penalties():
    data = make_related_tasks(n_tasks=4, n_samples=60, n_features=6, similarity=0.4)
    expected = task_similarity(fit(data.X, data.y))
    X = np.column_stack([data.X * [1, 1e4, 1, 1e-3, 1, 1, 1], data.X[:, 0] ** 2, np.ones(240)])
    changed = task_similarity(fit(X, 10 * data.y + 5, alpha_task=np.inf))
    assert_allclose(changed.similarity, expected.similarity, atol=1e-6)
    assert_allclose(changed.signal, 100 * expected.signal, rtol=1e-5)


def test_chosen_tasks_come_in_the_order_given():
    data = make_related_tasks(n_tasks=4, n_samples=[1, 60, 60, 60], n_features=6)
    model = fit(data.X, np.where(data.X[:, 0] == 3, -data.y, data.y))
    chosen = task_similarity(model, tasks=[3, 1, 2, 0])
    assert chosen.tasks.tolist() == [3, 1, 2, 0]
    assert chosen.similarity[0, 1] < -0.7 < 0.7 < chosen.similarity[1, 2]
    assert np.isnan(chosen.similarity[3]).all()
    assert (chosen.table()["task"][0], chosen.table()["other"][0]) == (1, 2)
    with pytest.raises(TandemfitError, match="no task 9"):
        task_similarity(model, tasks=[1, 9])
    with pytest.raises(TandemfitError, match="once"):
        task_similarity(model, tasks=[1, 1])
