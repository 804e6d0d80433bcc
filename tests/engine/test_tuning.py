from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from references import SHAPES, factors_of, random_rows
from scipy.optimize import minimize

from tandemfit._engine.blend import blend_weights
from tandemfit._engine.covariance import diagonal_scores, full_scores
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.priors import Covariance, Isotropic
from tandemfit._engine.solver import Solution, pool, solve
from tandemfit._engine.tuning import Penalties, isotropic_scores, tune_by_likelihood
from tandemfit._families.intervals.calibration import histogram, multipliers


def deviance(factors, prior):
    return pool(factors, prior).choose(None)[0, 1]


@pytest.mark.parametrize("kind", ["isotropic", "diagonal", "full"])
@pytest.mark.parametrize("shape", SHAPES)
def test_gradients_equal_finite_differences(shape, kind):
    sizes, d = SHAPES[shape]
    factors, rng = (
        factors_of(random_rows(sizes, d, weighted=shape == "tall")),
        np.random.default_rng(0),
    )
    direction = rng.normal(size={"isotropic": 2, "diagonal": d + 1, "full": (d + 1, d + 1)}[kind])
    direction = direction + direction.T
    root = Covariance(np.cov(rng.normal(size=(d + 1, 3 * d + 3)))).root

    def prior(step):
        if kind == "full":
            return Covariance(root @ (np.eye(d + 1) + step * direction) @ root.T)
        variances = 0.4 * np.exp(step * direction)
        return Isotropic(*variances) if kind == "isotropic" else Covariance(variances)

    scores = {"isotropic": isotropic_scores, "diagonal": diagonal_scores, "full": full_scores}[kind]
    start = prior(0)
    if kind == "full":
        root = start.root
    trace, energy, *_ = factors.total(scores, start, solve(factors, start, 2.0).shared)
    above, below = (pool(factors, prior(step)).choose(2.0)[0, 1] for step in (1e-4, -1e-4))
    numeric = (above - below) / 2e-4
    assert np.vdot(2 * trace - energy, direction) == pytest.approx(numeric, rel=1e-4)


@pytest.mark.parametrize("start", [None, Isotropic(1e-12, 1e-12), Isotropic(1e5, 1e-9)])
@pytest.mark.parametrize("shape", ["tall", "mixed", "short"])
def test_scoring_reaches_the_optimum_from_anywhere(shape, start):
    factors = factors_of(random_rows(*SHAPES[shape]))
    slow = minimize(
        lambda logs: deviance(factors, Isotropic(*np.exp(logs))), [0, 0], method="Nelder-Mead"
    )
    start = start and Solution(start, solve(factors, start, None).shared)
    fast = tune_by_likelihood(factors, Penalties(), start=start)
    assert deviance(factors, fast.prior) < slow.fun + 0.02


@pytest.mark.parametrize("shape", ["tall", "mixed", "short"])
def test_a_known_noise_is_not_profiled_out(shape):
    rows = random_rows(*SHAPES[shape])
    rows = replace(rows, y=rows.y[:, :1])
    factors = factors_of(rows)
    factors = replace(factors, scaling=replace(factors.scaling, known_noise=True))
    design, same = factors.scaling.design(rows.x), rows.task[:, None] == rows.task

    def dense(logs):
        slope, intercept = np.exp(logs)
        slopes = design[:, 1:] @ design[:, 1:].T
        covariance = np.eye(len(rows)) + 1e6 + 0.5 * slopes + same * (slope * slopes + intercept)
        y = factors.scaling.targets(rows.y)[:, 0]
        return y @ np.linalg.solve(covariance, y) + np.linalg.slogdet(covariance)[1]

    fast = tune_by_likelihood(factors, Penalties(shared=2.0))
    slow = minimize(dense, [0, 0], method="Nelder-Mead", options={"xatol": 0.01})
    assert fast.shared.noise == 1
    assert dense(np.log([fast.prior.slope, fast.prior.intercept])) < slow.fun + 0.02


def test_blend_weights_equal_a_general_optimiser():
    rng = np.random.default_rng(0)
    errors = rng.normal(size=(200, 1)) + rng.normal(size=(200, 4)) * [0.2, 0.5, 0.3, 3]
    errors[:, 3] += 5 * errors[:, 0]
    loss, prior = errors.T @ errors, np.array([0.5, 0.5, 0, 0])
    slow = minimize(
        lambda w: w @ loss @ w + 8 * np.square(w - prior).sum(),
        prior,
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
    )
    assert_allclose(blend_weights(loss, prior, pull=8), slow.x, atol=1e-3)
    assert slow.x[3] < 1e-6 < slow.x[2]


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.99])
def test_the_histograms_quantile_is_the_samples(coverage):
    scores = np.random.default_rng(0).gamma(4, size=20_000) - 4
    counts = histogram(scores, np.ones(len(scores)))[0]
    ends = np.quantile(scores, [(1 - coverage) / 2, (1 + coverage) / 2])
    assert_allclose(multipliers(counts, coverage, 1e4), np.abs(ends), rtol=0.02)
    both = multipliers(counts.sum(axis=0, keepdims=True), coverage, 1e4)
    assert_allclose(both, np.quantile(np.abs(scores), coverage), rtol=0.01)


def test_the_noise_prior_is_recovered_despite_a_corrupt_task():
    rng, dof = np.random.default_rng(0), np.full(4000, 10.0)
    variance = 3 * 8 / rng.chisquare(8, 4000) * rng.chisquare(dof) / dof
    variance[0] = 1e12
    prior = NoisePrior.of(variance[:, None], dof)
    assert_allclose([prior.level[0], prior.strength[0]], [3, 8], rtol=0.1)
    assert prior.shrink(variance[:, None], dof)[0, 0] > 5e11
