import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from tandemfit import SharedRidge, plot, theory
from tandemfit.datasets import make_related_tasks


@pytest.fixture(scope="module")
def model():
    data = make_related_tasks(n_tasks=50, n_samples=np.arange(20, 70), n_features=4)
    frame = pd.DataFrame(data.X[:, 1:]).add_prefix("x")
    frame["store"] = [rf"$\bad{{{code:02.0f}$" for code in data.X[:, 0]]
    return SharedRidge(task="store").fit(frame, data.y * (-1) ** data.X[:, 0])


@pytest.fixture
def ax():
    return Figure(figsize=(4, 3)).subplots()


def test_risk_curve_draws_the_estimate(model, ax):
    assert plot.risk_curve(model, over="alpha_shared", ax=ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), theory.estimate_curve(model, over="alpha_shared").test)


def test_similarity_shows_the_largest_tasks_alike_together_and_labels_as_text(model, ax):
    plot.similarity(model, max_tasks=10, ax=ax)
    ax.figure.savefig(io.BytesIO(), format="svg")
    codes = [int(label.get_text()[-4:-2]) for label in ax.get_yticklabels()]
    assert sorted(codes) == list(range(40, 50))
    assert np.count_nonzero(np.diff(np.array(codes) % 2)) == 1
    assert ax.get_xlabel() == "the 10 largest of 50 tasks"


def test_learning_curve_falls_towards_the_floor(model, ax):
    result = theory.plan(model)
    errors = plot.learning_curve(result, ax=ax).lines[0].get_ydata()
    assert errors[0] > result.error() > errors[-1] > result.floor


def test_covariate_shift_has_a_point_for_each_task(model, ax):
    points = plot.covariate_shift(model, ax=ax).collections[0].get_offsets()
    assert_allclose(points[:, 1], 100 * model.summary()["gain"])
