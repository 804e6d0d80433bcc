"""Options and methods used together, as no single one of their own tests does."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import SharedRidge, TandemfitError, TandemfitWarning

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


@pytest.fixture
def table():
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    task = np.arange(40) % 4
    return pd.DataFrame({"task": task, "x": x, "y": (1 + task) * x + noise})


def test_score_leaves_out_rows_without_a_target(table):
    holed = table.assign(y=table["y"].mask(table.index < 3))
    model, weight = SharedRidge(task="task", missing="impute").fit(holed, "y"), np.arange(1, 41)
    assert model.score(holed, "y", weight) == pytest.approx(model.score(table[3:], "y", weight[3:]))
    with pytest.raises(TandemfitError, match="No row"):
        model.score(holed[:3], "y")
    with pytest.raises(TandemfitError, match="not negative"):
        model.score(table, "y", -weight)


def test_a_numpy_scalar_weighs_every_row(table):
    model = SharedRidge(task="task")
    assert_allclose(model.fit(table, "y", np.int64(2)).coef_, model.fit(table, "y", 2).coef_)


def test_chosen_penalties_describe_the_fit_and_not_later_arguments(table):
    each = {0: 1.0, 1: 2.0, 2: 3.0, 3: 4.0}
    model = SharedRidge(task="task", alpha_task=each).fit(table, "y").set_params(alpha_task=5)
    assert_allclose(model.alpha_task_, [1, 2, 3, 4])
    assert model.fit(table, "y").set_params(alpha_task=each).alpha_task_ == pytest.approx(5)


def test_adapt_leaves_the_intervals_of_other_tasks_imputed_rows_alone(table):
    model = SharedRidge(task="task", missing="impute").fit(table, "y")
    grown = model.adapt(table.assign(task=9, x=table["x"] * 30))
    holed = table.assign(x=np.nan)
    assert_allclose(grown.predict_interval(holed), model.predict_interval(holed))


def test_weights_that_sum_to_one_are_scaled(table):
    with pytest.warns(TandemfitWarning, match="scaled to average 1"):
        model = SharedRidge(task="task").fit(table, "y", np.full(40, 1 / 40))
    np.testing.assert_allclose(model.coef_, SharedRidge(task="task").fit(table, "y").coef_)
