import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from tandemfit._families.likelihoods import Likelihood

Y = np.array([0.0, 1, 4, 7])[:, None]
CASES = {
    "binomial": (Likelihood.binomial(Y, 7), lambda eta: stats.binom(7, special.expit(eta))),
    "poisson": (Likelihood.counts(Y), lambda eta: stats.poisson(np.exp(eta))),
    "negative binomial": (
        Likelihood.counts(Y, 2.5),
        lambda eta: stats.nbinom(2.5, 2.5 / (2.5 + np.exp(eta))),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_form_gives_three_likelihoods_and_their_derivatives(name):
    likelihood, reference = CASES[name]
    eta, step = np.linspace(-6, 6, 9), 1e-5
    assert_allclose(np.diff(likelihood.log(eta)), np.diff(reference(eta).logpmf(Y)), atol=1e-9)

    def chain(eta):
        slope, weight, _ = likelihood.derivatives(eta)
        return np.stack(np.broadcast_arrays(likelihood.log(eta), -slope, weight))

    numeric = (chain(eta + step) - chain(eta - step)) / (2 * step)
    for found, expected in zip(likelihood.derivatives(eta), numeric, strict=True):
        assert_allclose(np.broadcast_to(found, expected.shape), expected, atol=1e-6)
