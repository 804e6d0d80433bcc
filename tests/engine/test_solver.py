import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import SHAPES, JointFit, factors_of, random_rows

from tandemfit._engine.priors import Covariance, Isotropic
from tandemfit._engine.solver import pool, solve


def priors(n_tasks, d):
    """Each prior beside the matrix that it gives every task."""
    rng = np.random.default_rng(1)
    each, diagonal = rng.uniform(0.1, 2, n_tasks), rng.uniform(0, 1, d + 1)
    low_rank = rng.normal(size=(d + 1, 2))
    singular = low_rank @ low_rank.T
    return {
        "isotropic": (Isotropic(0.3, 2.0), [np.diag([2.0] + [0.3] * d)] * n_tasks),
        "per task": (Isotropic(each, 0.0), [np.diag([0.0] + [v] * d) for v in each]),
        "diagonal": (Covariance(diagonal), [np.diag(diagonal)] * n_tasks),
        "singular": (Covariance(singular), [singular] * n_tasks),
    }


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", ["isotropic", "per task", "diagonal", "singular"])
@pytest.mark.parametrize("shape", SHAPES)
def test_solution_and_likelihood_equal_the_joint_fit(shape, kind, intercept):
    sizes, d = SHAPES[shape]
    sizes = sizes[:12]
    rows = random_rows(sizes, d, weighted=True)
    factors = factors_of(rows, intercept)
    prior, matrices = priors(len(sizes), d)[kind]
    slow = JointFit(rows, factors.scaling, matrices, 1.7)
    assert_allclose(solve(factors, prior, 1.7).coefficients(factors), slow.coef, atol=1e-8)
    assert_allclose(pool(factors, prior).choose(1.7)[0, 1], slow.deviance, rtol=1e-7)


@pytest.mark.parametrize("kind", ["isotropic", "singular"])
def test_freedom_adds_to_a_tasks_prior(kind):
    rows = random_rows(*SHAPES["tall"])
    freedom = np.array([[0, 0], [3.0, 0], [0, 0], [0.5, 9.0]])
    factors = factors_of(rows).reweighted(np.ones(4), freedom)
    prior, matrices = priors(4, 4)[kind]
    matrices = [m + np.diag([i] + [s] * 4) for m, (s, i) in zip(matrices, freedom, strict=True)]
    slow = JointFit(rows, factors.scaling, matrices, 1.7)
    assert_allclose(solve(factors, prior, 1.7).coefficients(factors), slow.coef, atol=1e-8)


def test_the_likeliest_shared_penalty_beats_a_fine_grid():
    pooled = pool(factors_of(random_rows(*SHAPES["mixed"])), Isotropic(0.3, 1.0))
    best, least = pooled.choose(None)[0]
    assert 0.1 < best < 100
    assert least <= min(pooled.choose(alpha)[0, 1] for alpha in np.logspace(-6, 6, 2000)) + 1e-9
