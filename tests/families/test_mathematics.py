"""Each fast step beside a slow, obvious one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from tandemfit._families.binomial import mean_logistic, probabilities
from tandemfit._families.intervals.counts import RANKS, CountDistribution
from tandemfit._families.likelihoods import Likelihood
from tandemfit._families.sites import Normal, Sites, refine

ONE = np.ones(1)
LIKELIHOODS = {
    "a hit": Likelihood.binomial(ONE),
    "a third of a miss": Likelihood(0 * ONE, 1 / 3, 0.0),
    "no events": Likelihood.counts(0 * ONE),
    "overdispersed": Likelihood.counts(7 * ONE, 2.0),
    "thousands": Likelihood.counts(1000 * ONE),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize(("mean", "variance"), [(0, 0.05), (1, 0.3), (2, 4), (-6, 9), (5, 100)])
def test_a_site_gives_the_posterior_the_tilted_moments(name, mean, variance):
    reach = 10 * variance**0.5 + 15
    grid = np.linspace(mean - reach, mean + reach, 40_001)
    weight = special.softmax(LIKELIHOODS[name].log(grid) - (grid - mean) ** 2 / (2 * variance))
    centre = weight @ grid
    spread = weight @ (grid - centre) ** 2
    cavity = Normal(mean * ONE, variance * ONE)
    response, precision = refine(LIKELIHOODS[name], 0.0, cavity, Sites.none())
    found = 1 / (1 / variance + precision)
    assert_allclose(found, spread, rtol=0.01)
    assert_allclose(
        found * (mean / variance + precision * response), centre, atol=0.01 * spread**0.5
    )


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_without_variance_a_site_is_newtons(name):
    slope, weight, _ = LIKELIHOODS[name].derivatives(0.7 * ONE)
    sites = refine(LIKELIHOODS[name], 0.0, Normal(0.7 * ONE, 0 * ONE), Sites.none())
    assert_allclose(sites, [0.7 + slope / weight, weight], rtol=1e-8)


def test_the_mean_of_a_logistic_keeps_its_digits():
    mean, spread = np.meshgrid([-14.0, -3, 0.5, 6], [0, 0.39, 0.7, 1.5, 3, 6])
    grid = np.linspace(-12, 12, 4001)
    slow = special.expit(mean[..., None] + spread[..., None] * grid) @ special.softmax(
        -(grid**2) / 2
    )
    assert_allclose(mean_logistic(mean, spread**2), slow, rtol=2e-3)


@pytest.mark.parametrize(("variance", "gap"), [(0, 1e-12), (0.3, 0.012), (2, 0.035)])
def test_class_probabilities_are_near_the_mean_softmax(variance, gap):
    rng = np.random.default_rng(0)
    mean, variances = 1.5 * rng.standard_normal((20, 4)), variance * rng.uniform(0.5, 1.5, (20, 4))
    noise = stats.qmc.MultivariateNormalQMC(np.zeros(4), seed=0).random(4096)[:, None]
    slow = special.softmax(mean + np.sqrt(variances) * noise, axis=2).mean(axis=0)
    assert_allclose(probabilities(Normal(mean, variances)), slow, atol=gap)


@pytest.mark.parametrize("variance", [0.0, 0.1, 1.5])
@pytest.mark.parametrize("log_mean", [0.5, 3.0, 14.0])
def test_count_intervals_hold_their_share_of_draws(log_mean, variance):
    rng, n = np.random.default_rng(0), 40_000
    draws = rng.poisson(rng.lognormal(log_mean, variance**0.5, n) * rng.gamma(4, 0.25, n))
    counts = CountDistribution.of(Normal(log_mean * ONE, variance * ONE), 1.0, 0.25, True)
    bounds = np.array([counts.interval(level, RANKS) for level in np.linspace(0.5, 0.98, 13)])[
        ..., 0
    ]
    assert (np.diff(bounds[:, 0]) <= 0).all()
    assert (np.diff(bounds[:, 1]) >= 0).all()
    lower, upper = bounds[10]
    assert lower % 1 == upper % 1 == 0
    assert 0.88 < np.mean((lower <= draws) & (draws <= upper)) < 0.945
