"""Each tuning constant of the default earns its place: a case that is worse without it."""

import numpy as np
import pytest
from simulations import truth

from tandemfit import TandemRegressor
from tandemfit._engine import blend, noise
from tandemfit._models.fitting import blending
from tandemfit._robust import outlier_tasks, outliers
from tandemfit._uncertainty import new_tasks

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def excess(world, X, y):
    return world.excess(TandemRegressor(task=0, curves=False).fit(X, y), slice(1, None))


def tasks_far_apart(seed):
    world = truth(8, 3, spread=1, seed=seed)
    return excess(world, *world.draw(12))


def tiny_tasks(seed):
    worlds = truth(12, 4, seed=seed), truth(40, 3, seed=seed)
    return sum(excess(world, *world.draw(5)) for world in worlds)


def one_task_in_other_units(seed):
    world = truth(8, 3, seed=seed)
    X, y = world.draw(12)
    return excess(world, X, np.where(X[:, 0] == 0, 1e4 * y, y))


def a_shifted_task_is_missed(seed):
    X, y = truth(6, 3, seed=seed).draw(15)
    return (
        0
        not in TandemRegressor(task=0, curves=False).fit(X, y + 1e3 * (X[:, 0] == 0)).outlier_tasks_
    )


def outliers_without_noise(seed):
    world = truth(30, 3, noise=0, seed=seed)
    model = TandemRegressor(task=0, curves=False).fit(*world.draw(world.rng.integers(2, 30, 30)))
    return len(model.outlier_tasks_)


def errors_of_all_sizes(seed):
    world = truth(40, 3, seed=seed)
    X, y = world.draw(30)
    wrong = 12 * world.rng.normal(size=len(y)) * (world.rng.random(len(y)) < 0.06)
    return excess(world, X, y + wrong)


def shared_slopes_under_wide_intercepts(seed):
    world = truth(15, 4, seed=seed)
    world.intercept *= 12
    model = TandemRegressor(task=0, curves=False).fit(*world.draw(15))
    return np.square(model.shared_coef_ - world.coef.mean(axis=0)).sum()


def weights_for_slight_differences(seed):
    world = truth(60, 3, noise=np.exp(0.3 * np.random.default_rng(seed).normal(size=60)), seed=seed)
    return (
        TandemRegressor(task=0, curves=False)
        .fit(*world.draw(8))
        ._fitted.parts[0]
        .first.weights.power
    )


SWITCHES = [
    (tasks_far_apart, blending, "_CLEAR", 0),
    (tiny_tasks, blend.blend_weights, "__kwdefaults__", {"pull": 1e-6}),
    (one_task_in_other_units, noise, "STANDS_OUT", 1e9),
    (a_shifted_task_is_missed, outlier_tasks, "SUSPECT", 1e300),
    (outliers_without_noise, outlier_tasks, "_NOISELESS", 0),
    (errors_of_all_sizes, outliers._Survey, "is_even", lambda _: False),
    (shared_slopes_under_wide_intercepts, new_tasks, "_AS_GOOD", 0),
    (
        weights_for_slight_differences,
        outlier_tasks,
        "_POWERS",
        dict.fromkeys(outlier_tasks._POWERS, 0),
    ),
]


@pytest.mark.parametrize(("case", "owner", "name", "off"), SWITCHES, ids=[s[2] for s in SWITCHES])
def test_it_is_worse_without(case, owner, name, off, monkeypatch):
    with_it = sum(map(case, range(4)))
    monkeypatch.setattr(owner, name, off)
    assert sum(map(case, range(4))) > 1.02 * with_it
