import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import SHAPES, JointFit, factors_of, random_rows

from tandemfit._engine.factoring import factorize
from tandemfit._engine.posterior import (
    fitted_variance,
    in_sample,
    leave_one_out,
    leverage_bound,
    squared_errors,
)
from tandemfit._engine.priors import Covariance, Isotropic
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import solve
from tandemfit._engine.statistics import summarize
from tandemfit._robust.judging import PilotFit, beyond, fade
from tandemfit._robust.outlier_tasks import TaskWeights, Weighing


def fitted(shape, weighted=True, intercept=True, general=False):
    sizes, d = SHAPES[shape]
    sizes, d = [min(n, 15) for n in sizes[:7]], min(d, 60)
    rows = random_rows(sizes, d, weighted=weighted)
    factors = factors_of(rows, intercept)
    diagonal = np.array([2.0] + [0.3] * d)
    solution = solve(factors, Covariance(diagonal) if general else Isotropic(0.3, 2.0), 1.7)

    def slow(count=None):
        return JointFit(rows, factors.scaling, [np.diag(diagonal)] * len(sizes), 1.7, count)

    return rows, factors, solution, slow


@pytest.mark.parametrize(("weighted", "intercept"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("shape", SHAPES)
def test_leave_one_out_equals_refitting(shape, weighted, intercept):
    rows, factors, solution, slow = fitted(shape, weighted, intercept)
    (residuals,), (variances,) = leave_one_out(factors, [solution], rows)
    count = rows.count if weighted else np.ones(len(rows))
    for i in range(0, len(rows), 2):
        without = slow(count - (np.arange(len(rows)) == i))
        assert_allclose(residuals[i], without.residual(rows)[i], atol=1e-8)
        assert_allclose(variances[i], without.variance(rows.x, rows.task)[i], rtol=1e-8)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_bound_on_leverage_holds(shape, intercept):
    rows, factors, _, slow = fitted(shape, intercept=intercept)
    assert (leverage_bound(factors, rows) >= slow().variance(rows.x, rows.task)).all()


@pytest.mark.parametrize("intercept", [False, True])
def test_clearing_rows_by_a_bound_gives_the_weights_of_leaving_each_out(intercept, monkeypatch):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(12), [400] * 9 + [20, 3, 1])
    x = rng.normal(size=(len(task), 4))
    y = x.sum(axis=1, keepdims=True) + rng.standard_t(3, (len(task), 2))
    # Far out, a wrong row draws the fit to itself, and its plain residual is small.
    x[0] *= 1e4
    rows, before = Rows(x, y, task), rng.uniform(0.5, 1, len(task))
    statistics = summarize(rows, 12, before)
    factors = factorize(statistics, Scaling.of(statistics, intercept=intercept, standardize=True))
    weights = TaskWeights(rng.uniform(0.5, 2, 12), np.zeros((12, 2)))
    solution = solve(weights.apply(factors), Isotropic(1e6, 2.0), 1e-6)
    pilot, limits = PilotFit(factors, Weighing(weights, solution)), rng.uniform(4, 6, (12, 2, 2))
    expected = fade(beyond(pilot.leave_out(rows, before, task < 0)[1], limits[task]))
    assert expected[0] < 1 and (expected < 1).sum() > 50

    judged, leave_out = [], PilotFit.leave_out
    monkeypatch.setattr(PilotFit, "leave_out", lambda *a: judged.append(len(a[1])) or leave_out(*a))
    assert_allclose(pilot.weigh(rows, before, np.ones(len(task)), limits)[0], expected, rtol=1e-9)
    assert 0 < sum(judged) < len(rows) / 4


def test_a_few_rows_get_what_they_get_among_all():
    rows = random_rows([8] * 20, 3)
    factors, few = factors_of(rows), np.flatnonzero(rows.task % 9 == 4)
    solution = solve(factors, Covariance(np.array([2.0, 0.3, 0.1, 0.5])), 1.7)
    whole, part = (leave_one_out(factors, [solution], own) for own in (rows, rows.take(few)))
    assert_allclose(part[0], whole[0][:, few])
    assert_allclose(part[1], whole[1][:, few])


def test_leave_one_out_keeps_its_digits_in_interpolated_tasks():
    rows = random_rows([4, 3, 5], 20, q=1)
    factors = factors_of(rows)
    solution = solve(factors, Isotropic(1e9, 1e9), np.inf)
    (residuals,), _ = leave_one_out(factors, [solution], rows)
    # As the variances grow, the noise stops mattering: the kernel form has no small numbers.
    design, y = factors.scaling.design(rows.x), factors.scaling.targets(rows.y)
    precision = np.linalg.inv(design @ design.T * (rows.task[:, None] == rows.task))
    precision -= np.outer(precision.sum(1), precision.sum(0)) / precision.sum()
    assert_allclose(residuals, precision @ y / np.diag(precision)[:, None], rtol=1e-6)


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_degrees_of_freedom_errors_and_variances_equal_the_joint_fit(shape, general):
    rows, factors, solution, slow = fitted(shape, general=general)
    joint, fit = slow(), in_sample(factors, solution)
    leverage = rows.count * joint.variance(rows.x, rows.task)
    squares = [np.bincount(rows.task, rows.count * e**2) for e in joint.residual(rows).T]
    assert_allclose(fit.slack, factors.count - np.bincount(rows.task, leverage), atol=1e-8)
    assert_allclose(fit.squares.T, squares, atol=1e-8)
    assert_allclose(squared_errors(factors, joint.coef).T, squares, atol=1e-8)
    new = np.random.default_rng(5).normal(size=rows.x.shape)
    fast = fitted_variance(factors, solution, factors.scaling.design(new), rows.task)
    assert_allclose(fast, joint.variance(new, rows.task), rtol=1e-8)
