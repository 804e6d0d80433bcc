import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from simulations import truth

from tandemfit import SharedRidge, TandemfitError


def width(model, task):
    lower, upper = model.predict_interval(np.array([[task, 0.5, -1, 1, 0.3]]))
    return (upper - lower)[0]


def test_intervals_and_the_predicted_error_hold_on_new_rows(make):
    world = truth(400, spread=np.array([0.6, 0.1, 0.3, 0.0]))
    model = make().fit(*world.draw(8))
    X, y = world.draw(25)
    for level in 50, 90:
        lower, upper = model.predict_interval(X, level)
        assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(level / 100, abs=0.03)
    facts = model.summary().to_dict()
    assert abs(facts["error"] - np.mean((y - model.predict(X)) ** 2)) < 2.5 * facts["error_se"]
    assert 0.02 < facts["error_se"] / facts["error"] < 0.035


def test_intervals_are_wider_for_small_noisy_and_unseen_tasks(make):
    world = truth(20, spread=0.7, noise=np.r_[1, 1, 4, np.ones(17)])
    model = make(unseen="ignore").fit(*world.draw(np.r_[2, np.full(19, 60)]))
    ordinary = width(model, 1)
    assert ordinary * 1.15 < width(model, 0) < width(model, 99) * 1.05
    assert ordinary * 1.3 < width(model, 99)
    assert ordinary * 2.5 < width(model, 2)


@pytest.mark.parametrize("level", [0.9, 1, 100, "90"])
def test_a_level_is_a_percentage(level):
    X, y = truth().draw(5)
    with pytest.raises(TandemfitError, match="percentage"):
        SharedRidge(task=0).fit(X, y).predict_interval(X, level)


def test_adapting_adds_tasks_and_leaves_the_rest_alone(make):
    world = truth(60, spread=0.7)
    X, y = world.draw(np.tile([25, 5], 30))
    old = X[:, 0] % 2 == 0
    model = make().fit(X[old], y[old])
    grown = model.adapt(X[~old], y[~old])
    assert (len(model.tasks_), len(grown.tasks_)) == (30, 60)
    assert_array_equal(grown.coef_[::2], model.coef_)
    assert_array_equal(grown.shared_coef_, model.shared_coef_)
    assert_allclose(grown.predict_interval(X[old]), model.predict_interval(X[old]))
    population = np.square(model.shared_coef_ - world.coef[1::2]).sum(axis=1).mean()
    assert np.square(grown.coef_ - world.coef)[1::2].sum(axis=1).mean() < 0.6 * population
    assert np.isfinite(grown.risk_.test).all()
    X, y = world.draw(np.tile([0, 100], 30))
    lower, upper = grown.predict_interval(X)
    assert 0.85 < np.mean((lower <= y) & (y <= upper)) < 0.95


def test_tasks_that_exist_are_refused_updated_or_replaced(make):
    world = truth()
    X, y = world.draw(20)
    model, own = make().fit(X, y), X[:, 0] == 3
    more_X, more_y = world.draw(6 * (np.arange(12) == 3))
    with pytest.raises(TandemfitError, match="existing='update'"):
        model.adapt(more_X, more_y)
    assert_allclose(model.adapt(X[own], y[own], existing="replace").coef_, model.coef_, atol=0.03)
    updated = model.adapt(more_X, more_y, existing="update")
    both = model.adapt(np.vstack([X[own], more_X]), np.r_[y[own], more_y], existing="replace")
    assert_allclose(updated.coef_, both.coef_, atol=1e-10)
    assert np.abs(updated.coef_[3] - model.coef_[3]).max() > 0.01
