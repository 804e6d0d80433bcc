"""The two steps against their definitions, on the raw rows."""

import numpy as np
import pytest
from references import SHAPES, factors_of, random_rows
from scipy.optimize import minimize

from tandemfit._engine.rows import Rows
from tandemfit._subspace.basis import angles, spectral_basis, turned_bases
from tandemfit._subspace.correction import correct, slack_at
from tandemfit._subspace.fitting import Settings, learn
from tandemfit._subspace.sine import SineProblem
from tandemfit._subspace.tasks import Tasks, fit_inside
from tandemfit.datasets import make_subspace_tasks


def random_basis(p, r, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(p, r))).Q


def regressions(rows, intercept=False):
    """(X, y) for each task and target, in the order of `Tasks`."""
    for task in range(rows.task.max() + 1):
        x, y = rows.x[rows.task == task], rows.y[rows.task == task]
        if intercept:
            x, y = x - x.mean(axis=0), y - y.mean(axis=0)
        yield from ((x, column) for column in y.T)


def tasks_of(rows, intercept=False):
    return Tasks.of(factors_of(rows, intercept, standardize=False))


def distance(first, second):
    return np.linalg.norm(first @ first.T - second @ second.T, 2)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_fit_inside_a_basis_is_a_ridge_on_the_projected_rows(shape, intercept):
    rows = random_rows(*SHAPES[shape])
    tasks, basis = tasks_of(rows, intercept), random_basis(rows.x.shape[1], 2)
    mean = np.array([[1.0, -2.0], [0.5, 0.0]])
    fit = fit_inside(tasks, basis, np.full(len(tasks), 0.7), mean @ basis.T)
    for i, (x, y) in enumerate(regressions(rows, intercept)):
        z = x @ basis
        theta = np.linalg.solve(z.T @ z + 0.7 * np.eye(2), z.T @ y + 0.7 * mean[i % 2])
        np.testing.assert_allclose(fit.theta[i], theta, atol=1e-8)
        squares = fit.errors[i] @ fit.errors[i] + tasks.residual[i]
        assert squares == pytest.approx(np.sum((y - z @ theta) ** 2), abs=1e-8)


def test_damped_rows_give_the_posterior_mean_with_departures():
    rows = random_rows(*SHAPES["mixed"])
    tasks, basis = tasks_of(rows), random_basis(6, 2)
    slack, ridge = np.linspace(0.1, 2, len(tasks)), np.full(len(tasks), 0.5)
    theta = fit_inside(tasks.damped(slack), basis, ridge, np.zeros((2, 6))).theta
    slopes = correct(tasks, theta @ basis.T, slack)
    for i, (x, y) in enumerate(regressions(rows)):
        prior = basis @ basis.T / 0.5 + slack[i] * np.eye(6)
        expected = prior @ x.T @ np.linalg.solve(x @ prior @ x.T + np.eye(len(y)), y)
        np.testing.assert_allclose(slopes[i], expected, atol=1e-8)


@pytest.mark.parametrize("shape", SHAPES)
def test_step_two_meets_its_optimality_condition(shape):
    rows = random_rows(*SHAPES[shape])
    tasks, rng = tasks_of(rows), np.random.default_rng(1)
    centres = rng.normal(size=(len(tasks), tasks.n_features))
    pulls = [x.T @ (y - x @ z) for (x, y), z in zip(regressions(rows), centres, strict=True)]
    shares = np.resize([1e-4, 0.3, 0.999, 1.2], len(tasks))
    threshold = shares * np.linalg.norm(pulls, axis=1)
    slopes = correct(tasks, centres, slack_at(tasks, centres, threshold))
    for i, (x, y) in enumerate(regressions(rows)):
        move = slopes[i] - centres[i]
        if shares[i] > 1:
            assert not move.any()
        else:
            subgradient = threshold[i] * move / np.linalg.norm(move)
            np.testing.assert_allclose(x.T @ (y - x @ slopes[i]), subgradient, atol=1e-8)


def test_the_turned_basis_is_the_nearest_that_holds_the_slopes():
    rng, central = np.random.default_rng(0), random_basis(7, 3)
    slopes = np.vstack([rng.normal(size=(4, 7)), central[:, 0], np.zeros(7)])
    for b, basis, angle in zip(
        slopes, turned_bases(central, slopes), angles(central, slopes), strict=True
    ):
        np.testing.assert_allclose(basis.T @ basis, np.eye(3), atol=1e-12)
        np.testing.assert_allclose(basis @ basis.T @ b, b, atol=1e-12)
        assert distance(basis, central) == pytest.approx(np.sin(angle), abs=1e-12)
        for _ in range(30):
            others = basis @ rng.normal(size=(3, 2)) + 0.1 * rng.normal(size=(7, 2))
            rival = np.linalg.qr(np.column_stack([b, others])).Q
            assert distance(rival, central) >= np.sin(angle) - 1e-12


def test_the_reduced_objective_is_the_papers():
    sizes = [40, 25, 60, 30, 45]
    data = make_subspace_tasks(
        n_tasks=4, n_outliers=1, n_samples=sizes, n_features=6, rank=2, distance=0.6
    )
    rows = Rows(data.X[:, 1:], data.y[:, None], data.X[:, 0].astype(int))
    settings = Settings(rank=2, subspace_penalty=0.5, task_penalty=np.inf, exact=True)
    factors = factors_of(rows, intercept=False, standardize=False)
    rule = learn(factors, settings)
    slopes = rule.coefficients(factors)[:, 1:, 0]
    penalty = 0.5 * np.sqrt(2 * (6 + np.log(5)))

    def original(central, bases):
        total = 0
        for (x, y), basis in zip(regressions(rows), bases, strict=True):
            errors = y - x @ basis @ np.linalg.lstsq(x @ basis, y)[0]
            total += errors @ errors / 2 + penalty * np.sqrt(len(y)) * distance(basis, central)
        return total / sum(sizes)

    bases = turned_bases(rule.basis, slopes)
    assert angles(rule.basis, slopes).max() > 0.1
    assert original(rule.basis, bases) == pytest.approx(rule.objective, abs=1e-9)
    rng = np.random.default_rng(0)
    for size in np.geomspace(1e-3, 0.1, 40):
        common = size * rng.normal(size=(6, 2))
        nudged = np.linalg.qr(bases + common + 0.1 * size * rng.normal(size=bases.shape)).Q
        assert original(np.linalg.qr(rule.basis + common).Q, nudged) > rule.objective


@pytest.mark.parametrize("shape", ["tall", "mixed"])
def test_the_inner_minimum_is_no_higher_than_a_general_optimiser_finds(shape):
    rows = random_rows(*SHAPES[shape], q=1)
    tasks, basis = tasks_of(rows), random_basis(rows.x.shape[1], 2)
    mean, ridge = np.full((1, tasks.n_features), 0.2), np.full(len(tasks), 0.3)
    strength = np.resize([0.5, 300, 4], len(tasks)) * np.sqrt(tasks.count)
    problem = SineProblem(tasks, strength, ridge, mean)
    minimum = problem.minimize(basis, None, 1e-9)
    slopes, rng = problem.slopes(minimum.point), np.random.default_rng(0)
    assert 0 < np.count_nonzero(minimum.slack) < len(tasks)
    for i, (x, y) in enumerate(regressions(rows)):

        def value(b, x=x, y=y, i=i):
            loss = np.sum((y - x @ b) ** 2) + 0.3 * np.sum((b - 0.2) ** 2)
            return loss / 2 + strength[i] * np.sin(angles(basis, b))

        assert minimum.values[i] == pytest.approx(value(slopes[i]))
        for start in np.linalg.lstsq(x, y)[0], rng.normal(size=tasks.n_features):
            assert minimum.values[i] <= minimize(value, start, options={"maxiter": 30}).fun + 1e-7


@pytest.mark.parametrize("shape", ["tall", "short"])
def test_the_gradient_by_the_basis_matches_finite_differences(shape):
    tasks = tasks_of(random_rows(*SHAPES[shape]))
    rng, p = np.random.default_rng(2), tasks.n_features
    weights, basis = rng.uniform(1, 2, len(tasks)), random_basis(p, 2)
    strength = np.resize([1.0, 1e3], len(tasks))
    problem = SineProblem(tasks, strength, np.ones(len(tasks)), rng.normal(size=(2, p)))
    turn = (np.eye(p) - basis @ basis.T) @ rng.normal(size=(p, 2))
    up, down = (
        weights @ problem.minimize(np.linalg.qr(basis + step * turn).Q, None, 1e-12).values
        for step in (1e-6, -1e-6)
    )
    gradient = problem.gradient(problem.minimize(basis, None, 1e-12), weights)
    assert np.sum(gradient * turn) == pytest.approx((up - down) / 2e-6, rel=1e-5)


def test_clipping_keeps_one_long_fit_from_taking_the_spectral_basis():
    fits = np.vstack([np.outer(np.linspace(1, 2, 9), [1, 0, 0]), [0, 1e6, 0]])
    np.testing.assert_allclose(np.abs(spectral_basis(fits, 1)[:, 0]), [1, 0, 0], atol=1e-12)
