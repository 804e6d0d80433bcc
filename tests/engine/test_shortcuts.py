"""Each way of doing less gives what the long way gives."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import SHAPES, JointFit, factors_of, random_rows

from tandemfit._engine.factoring import factorize
from tandemfit._engine.kernels.spectra import decompose
from tandemfit._engine.kernels.triangles import invert_factors
from tandemfit._engine.posterior import error_products, fitted_variance, in_sample, leave_one_out
from tandemfit._engine.priors import Covariance, Isotropic
from tandemfit._engine.solver import pool, reduce, reduce_without, solve
from tandemfit._engine.statistics import sum_by, summarize
from tandemfit._engine.tuning import Penalties, isotropic_scores, tune_by_likelihood
from tandemfit._engine.whitened import inverse_factors


@pytest.mark.parametrize("n", [2, 3, 13, 40])
def test_eigenvectors_in_lanes_equal_lapacks(n):
    x = np.random.default_rng(n).normal(size=(19, 2 * n, n))
    x[::2, n // 2 :], x[::3, :, 1], x[7] = 0, 0, 0
    x[::5, :, -1], x[9], x[11] = x[::5, :, 0], np.eye(2 * n, n), x[11] * np.logspace(0, -5, n)
    gram = x.mT @ x * np.logspace(-120, 120, len(x))[:, None, None]
    eigen, vectors = np.empty(gram.shape[:2]), np.empty(gram.shape)
    decompose(gram, eigen, vectors)
    size = np.trace(gram, axis1=1, axis2=2)[:, None] + 1e-300
    assert_allclose(eigen / size, np.linalg.eigvalsh(gram)[:, ::-1] / size, atol=1e-14)
    assert_allclose((vectors.mT * eigen[:, None] @ vectors - gram) / size[..., None], 0, atol=1e-14)
    assert_allclose(vectors @ vectors.mT - np.eye(n), 0, atol=1e-13)
    alone = np.empty((1, n)), np.empty((1, n, n))
    decompose(gram[13:14], *alone)
    assert (alone[0] == eigen[13]).all() and (alone[1] == vectors[13]).all()


@pytest.mark.parametrize("prior", [Isotropic(0.3, 2.0), Covariance(np.linspace(0.1, 1, 131))])
def test_tasks_that_meet_few_labels_are_solved_on_those_alone(prior):
    rows = random_rows([25, 22, 20, 24], 130)
    labels = np.random.default_rng(0).integers(130, size=len(rows))
    rows = replace(rows, x=np.eye(130)[labels])
    factors = factors_of(rows)
    assert all(block.support is not None for block in factors.blocks)
    dense = replace(factors, blocks=tuple(replace(b, support=None) for b in factors.blocks))
    slow = JointFit(rows, factors.scaling, [np.diag(prior.covariance(131).matrix)] * 4, 1.7)
    solution = solve(factors, prior, 1.7)
    assert_allclose(solution.coefficients(factors), slow.coef, atol=1e-8)
    design = factors.scaling.design(rows.x)
    leverage = slow.variance(rows.x, rows.task)
    assert_allclose(fitted_variance(factors, solution, design, rows.task), leverage, rtol=1e-7)
    for own in factors, dense:
        errors = leave_one_out(own, [solution], rows)[0][0]
        assert_allclose(errors, slow.residual(rows) / (1 - leverage[:, None]), rtol=1e-6)


@pytest.mark.parametrize("alpha", [1e-12, 0.5, 1e6])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_cholesky_factor_gives_what_eigenvectors_give(shape, alpha):
    factors, prior = factors_of(random_rows(*SHAPES[shape])), Isotropic(0.3, 2.0)
    fast, slow = solve(factors, prior, alpha).shared, pool(factors, prior).shared(alpha)
    assert_allclose(fast.coef, slow.coef, atol=1e-9)
    assert_allclose(fast.noise, slow.noise)
    assert_allclose(fast.spread @ fast.spread.T, slow.spread @ slow.spread.T, atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
def test_one_pass_leaves_out_each_part_of_the_tasks(shape):
    factors, prior = factors_of(random_rows(*SHAPES[shape])), Isotropic(0.3, 2.0)
    part = np.arange(factors.n_tasks) % 4 - 1
    for left, problem in enumerate(reduce_without(factors, prior, part, 3)):
        kept = factors.reweighted(1.0 * ((part >= 0) & (part != left)))
        assert_allclose(problem.coefficients(2.0), solve(kept, prior, 2.0).shared.coef, atol=1e-9)


def test_many_tasks_are_tuned_on_a_sample_that_ignores_their_names():
    rows = random_rows([2, 3, 4, 9] * 3500, 3, q=1)
    factors = factors_of(rows)
    renamed = factors_of(replace(rows, task=rows.task.max() - rows.task))
    taken = factors.sample().count > 0
    assert 0.2 < taken.mean() < 0.34
    assert (taken == (renamed.sample().count[::-1] > 0)).all()
    start = solve(factors, Isotropic(1.0, 1.0), None)
    best = tune_by_likelihood(factors, Penalties(), start=start).prior
    exact, rough = (tune_by_likelihood(factors, Penalties(), rough=r).prior for r in (False, True))
    assert_allclose([exact.slope, exact.intercept], [best.slope, best.intercept], rtol=2e-3)
    assert_allclose([rough.slope, rough.intercept], [best.slope, best.intercept], rtol=0.15)
    assert rough.slope != exact.slope


def test_sums_by_group_refuse_a_code_past_the_groups():
    values = np.arange(8.0).reshape(4, 2)
    assert sum_by(np.array([1, 0, 1, 1]), values, 2, values[:, 0]).tolist() == [[4, 6], [52, 62]]
    with pytest.raises(ValueError, match="code below"):
        sum_by(np.array([1, 0, 2, 1]), values, 2)


@pytest.mark.parametrize("alpha", [1.7, 1e-7])
def test_errors_and_scores_on_few_labels_equal_the_dense_ones(alpha):
    rows = random_rows([25, 22, 20, 24], 130)
    rows = replace(rows, x=np.eye(130)[np.random.default_rng(0).integers(130, size=len(rows))])
    factors, prior = factors_of(rows), Isotropic(0.3, 2.0)
    dense = replace(factors, blocks=tuple(replace(b, support=None) for b in factors.blocks))
    solution = solve(dense, prior, alpha)
    for function in _in_sample_sums, _isotropic_sums:
        for fast, slow in zip(*(function(own, solution) for own in (factors, dense)), strict=True):
            assert_allclose(fast, slow, rtol=1e-6, atol=1e-8)


def _in_sample_sums(factors, solution):
    return vars(in_sample(factors, solution)).values()


def _isotropic_sums(factors, solution):
    return factors.total(isotropic_scores, solution.prior, solution.shared)


@pytest.mark.parametrize("shape", SHAPES)
def test_rows_that_are_only_scored_give_the_same_errors(shape):
    rows = random_rows(*SHAPES[shape])
    rows = replace(rows, x=np.column_stack([rows.x, rows.x[:, :1], np.ones(len(rows))]))
    factors = factors_of(rows)
    quick = factorize(summarize(rows, factors.n_tasks), factors.scaling, to_score=True)
    shape = 2, factors.n_tasks, factors.n_features + 1, factors.n_targets
    coefs = np.random.default_rng(0).normal(size=shape)
    assert_allclose(error_products(quick, coefs), error_products(factors, coefs), rtol=1e-9)


def test_a_wide_shared_variance_is_found_from_one_nearby():
    problem = reduce(factors_of(random_rows([900] * 2, 300)), Isotropic(1e-4, 1.0), True)
    best, least = problem.scored(None)
    found, deviance = problem.scored(None, near=2 * best.variance)
    assert found.variance != best.variance and least < deviance < least + 0.2
    assert deviance == pytest.approx(problem.scored(found.alpha)[1], rel=1e-10)


def test_statistics_split_and_change_units_as_their_rows_do():
    rows, runs = random_rows([2, 30, 1, 9, 3, 20], 4), [slice(0, 2), slice(2, 3), slice(3, 6)]
    centre, gain = np.random.default_rng(0).normal(size=(2, 6, 4 + rows.y.shape[1]))
    values = (np.hstack([rows.x, rows.y]) - centre[rows.task]) * gain[rows.task]
    slow = summarize(replace(rows, x=values[:, :4], y=values[:, 4:]), 6)
    for run, fast in zip(runs, summarize(rows, 6).rescaled(centre, gain).split(runs), strict=True):
        for name, expected in vars(slow.take(np.arange(6)[run])).items():
            assert_allclose(getattr(fast, name), expected, atol=1e-9)


@pytest.mark.parametrize("size", [1.0, 1e12])
def test_large_tasks_are_whitened_as_in_lanes(size):
    rng = np.random.default_rng(0)
    loaded, scale = size * rng.normal(size=(2, 90, 60)), rng.random(60)
    invert_factors(loaded, scale, in_lanes := np.empty((2, 90, 90)))
    found = inverse_factors(loaded, scale)
    assert np.isfinite(found).all()
    np.testing.assert_allclose(size * found[:, :50], size * in_lanes[:, :50], atol=1e-9)
    assert size > 1 or np.allclose(found, in_lanes, atol=1e-12)
