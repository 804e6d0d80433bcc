import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import SHAPES, JointFit, factors_of, random_rows

from tandemfit._maths.posterior import (
    fitted_variance,
    in_sample,
    leave_one_out,
    squared_errors,
)
from tandemfit._maths.priors import Covariance, Isotropic
from tandemfit._maths.solver import solve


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
