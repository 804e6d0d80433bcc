"""The summaries against the exact variances, and many groups at once against one at a time."""

import copy
from dataclasses import astuple, replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import CovarianceRidge, SharedRidge, TandemClassifier, TandemRegressor, theory
from tandemfit._models.fitted import batches
from tandemfit._models.fitted.outlines import outlined
from tandemfit._models.fitting.findings import findings_of

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def firms(n_tasks, size, seed, skew=0.0):
    """The first feature is constant in a task. With ``skew``, tasks differ greatly in scale."""
    truth, rng = np.random.default_rng(0), np.random.default_rng(seed)
    task = np.repeat(np.arange(n_tasks), size)
    slopes, means = 0.5 + 0.4 * truth.normal(size=(2, n_tasks, 4))
    x = 2 * means[task] + rng.normal(size=(len(task), 4)) * [0, 1, 1, 1]
    y = (x * slopes[task]).sum(axis=1) + 0.5 * rng.normal(size=len(task))
    x[:, 1:] *= np.exp(skew * truth.normal(size=(n_tasks, 1)))[task]
    return pd.DataFrame(x, columns=list("abcd")).assign(task=task, y=y)


def exact(model):
    twin = copy.copy(model)
    twin._model = replace(model._fitted, exact=True)
    return twin


@pytest.mark.parametrize(("size", "skew"), [(2, 0), (5, 0), (50, 0), (8, 1.5)])
def test_intervals_hold_as_they_do_with_the_statistics(size, skew):
    model = SharedRidge(task="task").fit(firms(800 // size, size, 1, skew), "y")
    new = firms(800 // size, 5 * size, 2, skew)
    bounds = [own.predict_interval(new) for own in (model, exact(model))]
    held = [np.mean((lower <= new.y) & (new.y <= upper)) for lower, upper in bounds]
    assert held[0] == pytest.approx(held[1], abs=0.015)
    ratio = np.subtract(*bounds[0]) / np.subtract(*bounds[1])
    assert np.median(ratio) == pytest.approx(1, abs=0.07)
    assert ratio.std() > 0


def test_with_one_task_they_are_exact():
    rows = firms(1, 30, 1).drop(columns=["a", "task"]).eval("c = b + 0.1 * c")
    model, new = SharedRidge().fit(rows, "y"), firms(1, 9, 2)
    assert_allclose(model.predict_interval(new), exact(model).predict_interval(new))


@pytest.mark.parametrize(
    "model",
    [
        SharedRidge(fit_intercept=False),
        SharedRidge(alpha_task={task: 1 + task for task in range(24)}),
        CovarianceRidge(structure="full"),
        TandemClassifier(curves=False),
    ],
)
def test_groups_together_are_summed_up_as_each_is_alone(model, monkeypatch):
    rows = firms(24, 12, 1)
    rows = rows.assign(
        group=rows.task**2 // 150, kind=np.random.default_rng(0).choice(list("pq"), 288)
    )
    rows.loc[5, "kind"] = "rare"
    y = rows.pop("y")
    model.set_params(task="task", share_within="group")
    fitted = model.fit(rows, y > 2 if isinstance(model, TandemClassifier) else y)._fitted

    def summaries():
        fresh = replace(fitted, parts=tuple(map(replace, fitted.parts)))
        found, outlines = findings_of(fresh, tuned=True), outlined(fresh.schema, fresh.parts)
        new = fresh.schema.encode(pd.concat([rows, rows.assign(task=99)]))
        errors = [part.first.outline.new_task_error for part in outlines]
        each = found.variance, found.spread, found.unidentified, *astuple(found.average)
        return [fresh.belief(new).variance, errors, *each]

    assert len([*batches.in_batches([part.first for part in fitted.parts])]) == 1
    together = summaries()
    monkeypatch.setattr(batches, "_MOST_CELLS", 0)
    for found, expected in zip(together, summaries(), strict=True):
        assert_allclose(found, expected, rtol=1e-6, atol=1e-9)


def test_a_plan_for_many_groups_is_near_the_one_from_their_statistics():
    rows = firms(150, 12, 1)
    model = TandemRegressor(task="task", share_within="group", curves=False)
    model.fit(rows.assign(group=rows.task % 30), "y")
    assert theory.plan(model).error(48) == pytest.approx(theory.plan(exact(model)).error(48), 0.1)
