"""The blockwise variances against one dense fit of all unknowns, and against refitting."""

from dataclasses import replace

import numpy as np
import pytest
from references import SHAPES, JointFit, factors_of, random_rows

from tandemfit._engine.priors import Covariance, Isotropic
from tandemfit._engine.solver import solve
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._uncertainty import jackknife as clusters
from tandemfit._uncertainty import standard_errors
from tandemfit._uncertainty.jackknife import Jackknife, jackknife_variance
from tandemfit._uncertainty.posteriors import Posteriors
from tandemfit._uncertainty.standard_errors import posterior, shrinkage_variance
from tandemfit._uncertainty.units import Units
from tandemfit._uncertainty.within_between import unidentified

ALPHA = 0.7


def prior_of(kind, m):
    if kind == "isotropic":
        return Isotropic(0.3, 2.0), np.diag([2.0] + [0.3] * (m - 1))
    root = np.random.default_rng(1).normal(size=(m, m)) / np.sqrt(m)
    return Covariance(root @ root.T), root @ root.T


def user_basis(joint, scaling):
    """(T, 1 + d, unknowns) what each unknown adds to the user's coefficients."""
    slopes = joint.basis[:, 1:] * scaling.gain[:, None]
    intercept = joint.basis[:, 0] * scaling.intercept - scaling.centre[: joint.m - 1] @ slopes
    return np.concatenate([intercept[:, None], slopes], axis=1)


def alone(factors, solution, reference=None):
    units = Units.of([factors.scaling], reference)
    return Posteriors([solution], np.zeros(factors.n_tasks, np.intp), units)


def diagonals(basis, covariance):
    return np.einsum("tmu,tmu->tm", basis @ covariance, basis)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("kind", ["isotropic", "full"])
@pytest.mark.parametrize("shape", ["tall", "mixed", "wide"])
def test_posterior_and_its_shrinkage_part_match_the_dense_fit(shape, kind, intercept, monkeypatch):
    monkeypatch.setattr(standard_errors, "BATCH_CELLS", 2)
    sizes, d = SHAPES[shape]
    rows = random_rows(sizes, d, weighted=True)
    factors, (prior, matrix) = factors_of(rows, intercept), prior_of(kind, d + 1)
    solution = solve(factors, prior, ALPHA)
    joint = JointFit(rows, factors.scaling, [matrix] * len(sizes), ALPHA)
    # The second and third features are read as labels, and compared with the third.
    posteriors = alone(factors, solution, np.array([-1, 2, 2] + [-1] * (d - 3)))
    basis, known = user_basis(joint, factors.scaling), posterior(factors, posteriors)
    basis[:, 0] += basis[:, 3]
    basis[:, 2:4] -= basis[:, [3]]
    expected = diagonals(basis, joint.posterior)
    np.testing.assert_allclose(known.own_noise + known.borrowed, expected, rtol=1e-7)

    penalised = joint.posterior[:, int(intercept) :]
    np.testing.assert_allclose(
        shrinkage_variance(factors, solution, prior, posteriors.units),
        diagonals(basis, penalised @ penalised.T),
        rtol=1e-6,
        atol=1e-12,
    )


def test_shrinkage_under_a_wider_truth_matches_noiseless_simulation():
    rows = random_rows([12, 30, 6, 20], 3, q=4000)
    rng, scaling = np.random.default_rng(0), factors_of(rows).scaling
    spread = np.array([1.0, 0.2, 0.5, 1.5])
    truth = rng.normal(size=(4, 4000)) / np.sqrt(ALPHA)
    truth = truth + spread[:, None] * rng.normal(size=(4, 4, 4000))
    y = np.einsum("nm,nmq->nq", scaling.design(rows.x), truth[rows.task])
    factors = factors_of(replace(rows, y=y))
    solution = solve(factors, Isotropic(0.02, 0.1), ALPHA)
    truth[:, 0] -= factors.scaling.centre[3:]
    errors = factors.scaling.to_user(solution.coefficients(factors)) - factors.scaling.to_user(
        truth
    )
    expected = shrinkage_variance(
        factors, solution, Covariance(spread**2), Units.of([factors.scaling])
    )
    np.testing.assert_allclose(np.square(errors).mean(axis=-1), expected, rtol=0.08)


def test_a_tiny_penalty_gives_each_tasks_least_squares_variance():
    rows = random_rows([3000, 40, 12], 4)
    factors = factors_of(rows)
    known = posterior(factors, alone(factors, solve(factors, Isotropic(1e10, 1e10), np.inf)))
    for task, variance in enumerate(known.own_noise + known.borrowed):
        design = np.insert(rows.x[rows.task == task], 0, 1, axis=1)
        np.testing.assert_allclose(variance, np.diag(np.linalg.inv(design.T @ design)), rtol=1e-6)


class Batches:
    def __init__(self, rows, n):
        self.parts = [rows.take(index) for index in np.array_split(np.arange(len(rows)), n)]

    def reduce(self, function, merge):
        return merge([function(part) for part in self.parts])


@pytest.mark.parametrize("kind", ["isotropic", "full"])
def test_jackknife_matches_refitting_without_each_cluster(kind, monkeypatch):
    monkeypatch.setattr(clusters, "_STEP_CELLS", 100)
    sizes, rng = [14, 3, 9, 14, 1, 12], np.random.default_rng(0)
    rows, cluster = random_rows(sizes, 3), np.empty(sum(sizes), int)
    for task, size in enumerate(sizes):
        cluster[rows.task == task] = rng.permutation(14)[:size]
    rows = replace(rows, cluster=cluster, count=rng.uniform(0.3, 1, len(rows)))
    factors, (prior, matrix) = factors_of(rows), prior_of(kind, 4)
    scaling, solution = factors.scaling, solve(factors, prior, ALPHA)
    coef = scaling.to_user(solution.coefficients(factors))

    def without(label):
        count = rows.count * (cluster != label)
        return scaling.to_user(JointFit(rows, scaling, [matrix] * 6, ALPHA, count).coef)

    expected = 13 / 14 * sum(np.square(without(label) - coef) for label in range(14))
    fit = Jackknife(factors, TaskWeights.equal(6), solution, coef, np.full((6, 2), np.inf), 14)
    variance, n_clusters, _ = jackknife_variance(Batches(rows, 3), fit)
    assert n_clusters == 14
    np.testing.assert_allclose(variance, expected, rtol=1e-7)


def test_jackknife_leaves_out_whole_tasks_exactly():
    rows = random_rows([14, 3, 9, 14, 2, 12, 7, 5], 3)
    rows = replace(rows, cluster=rows.task // 2)
    factors, (prior, _) = factors_of(rows), prior_of("full", 4)
    scaling, solution = factors.scaling, solve(factors, prior, ALPHA)
    coef = solution.coefficients(factors)

    def moved(label):
        shared = solve(factors.reweighted(1.0 * (np.arange(8) // 2 != label)), prior, ALPHA).shared
        other = replace(solution, shared=shared).coefficients(factors)
        return scaling.to_user(other) - scaling.to_user(coef)

    own = posterior(factors, alone(factors, solution)).own_noise[..., None] * solution.shared.noise
    expected = 3 / 4 * sum(np.square(moved(label)) for label in range(4)) + own
    wild = np.full((8, 2), np.inf)
    fit = Jackknife(factors, TaskWeights.equal(8), solution, scaling.to_user(coef), wild, 4)
    np.testing.assert_allclose(jackknife_variance(Batches(rows, 3), fit)[0], expected, rtol=1e-7)


@pytest.mark.parametrize("standardize", [True, False])
def test_only_the_coefficients_in_a_dependency_are_unidentified(standardize):
    rows = random_rows([30, 40, 50], 4)
    a, b, c, e = (rows.x + 5).T

    def marked(*columns, reference=None):
        factors = factors_of(replace(rows, x=np.column_stack(columns)), standardize=standardize)
        posteriors = alone(factors, solve(factors, Isotropic(1.0), 1), reference)
        return unidentified(factors, posteriors)[0].astype(int).tolist()

    assert marked(a, b, a + 0.01 * c, rows.task) == [0, 0, 0, 0, 0]
    assert marked(a, b, c, a + 30 * b) == [0, 1, 1, 0, 1]
    assert marked(a, e > 5, e <= 5) == [1, 0, 1, 1]
    assert marked(a, e > 5, e <= 5, reference=np.array([-1, 1, 1])) == [0, 0, 0, 0]
    assert marked(a, np.full_like(a, 3)) == [0, 0, 1]
