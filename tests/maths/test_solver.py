import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import SHAPES, JointFit, factors_of, random_rows

from tandemfit._maths.priors import Covariance, Isotropic
from tandemfit._maths.solver import pool, solve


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
        "singular": (Covariance(singular, each), [v * singular for v in each]),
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
    assert_allclose(pool(factors, prior).deviance(1 / 1.7), slow.deviance, rtol=1e-7)


def test_the_likeliest_shared_penalty_beats_a_fine_grid():
    pooled = pool(factors_of(random_rows(*SHAPES["mixed"])), Isotropic(0.3, 1.0))
    best = pooled.likeliest_variance()
    assert 0.1 < best < 100
    assert pooled.deviance(best) <= pooled.deviance(np.logspace(-6, 6, 2000)).min() + 1e-9
