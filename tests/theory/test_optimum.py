import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.theory_reference import random_covariances
from tandemfit import TandemfitError
from tandemfit.datasets import make_related_tasks
from tandemfit.theory import (
    expected_curve,
    expected_risk,
    from_paper,
    optimal_penalties,
    to_paper,
    two_task_optimum,
    two_task_terms,
)
from tandemfit.theory._risk.design import as_design
from tandemfit.theory._risk.equivalent import fixed_point
from tandemfit.theory._risk.optimum import risk_and_gradient
from tandemfit.theory._risk.spectra import spectra_of


def pair(similarity, **more):
    return make_related_tasks(n_features=100, similarity=similarity, signal_var=0.5, **more).coef


def test_paper_penalties_convert_both_ways():
    assert to_paper(50, 400, n_tasks=2, n_features=100) == (4, 0.5)
    assert from_paper(0, np.inf, 2, 100) == (np.inf, 0)
    shared, task = from_paper(*to_paper(3, [1, 2], 2, 7), 2, 7)
    assert_allclose([shared, *task], [3, 1, 2])


@pytest.mark.parametrize("n", [50, 100, 250])
@pytest.mark.parametrize("penalties", [(40, 200), (np.inf, 20), (20, np.inf), (0, 30)])
def test_two_task_terms_add_up_to_the_general_risk(n, penalties):
    coef = pair(0.6, n_targets=2) * np.array([1, 2])[:, None, None]
    terms = two_task_terms(n, 100, *penalties)
    risk = expected_risk(coef, n, 0.3, *penalties)
    signal = terms.independent * np.sum(coef**2) + terms.multi_task * np.sum(coef[0] * coef[1])
    assert_allclose(signal, risk.signal.mean(), rtol=1e-4)
    assert_allclose(terms.negative_transfer * 0.3, risk.noise.mean(), rtol=1e-4)
    assert terms.multi_task <= 0
    assert "C_MTL" in repr(terms)


@pytest.mark.parametrize("n", [50, 250])
@pytest.mark.parametrize("similarity", [-0.5, 0.3, 0.9])
def test_closed_form_optimum_is_the_numerical_one(similarity, n):
    closed = two_task_optimum(pair(similarity), n, 0.25)
    searched = optimal_penalties(pair(similarity), n, 0.25)
    in_paper = [to_paper(o.alpha_shared, o.alpha_task, 2, 100) for o in (closed, searched)]
    kept = max(similarity, 0)
    assert_allclose(in_paper, [[4 * kept, 4 * (1 - kept)]] * 2, atol=2e-3)
    assert_allclose(closed.risk.test, searched.risk.test, rtol=1e-6)


def test_best_lambda_for_a_fixed_gamma_is_far_from_the_drafts():
    best = optimal_penalties(pair(0.9), 50, 0.25, alpha_task=200)
    assert to_paper(best.alpha_shared, best.alpha_task, 2, 100) == pytest.approx(
        (3.85, 1), abs=0.01
    )
    assert best.risk.test.mean() == pytest.approx(0.525, abs=0.001)
    printed = expected_risk(pair(0.9), 50, 0.25, *from_paper(1160, 1, 2, 100))
    assert printed.test.mean() == pytest.approx(3.11, abs=0.01)


@pytest.mark.parametrize(
    "covariance", [None, random_covariances(1, 6)[0], random_covariances(8, 6)]
)
def test_gradient_equals_finite_differences(covariance):
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((8, 2, 6)) + 1, rng.integers(2, 15, 8), rng.uniform(0.1, 2, 8)
    logs = rng.uniform(0, 2, 9)

    def risk(point):
        return expected_risk(*truth, np.exp(point[0]), np.exp(point[1:]), covariance).test.mean()

    design = as_design(*truth, covariance)
    spectra, alphas = spectra_of(design), np.exp(logs)
    state = fixed_point(spectra, design.count, alphas[0], alphas[1:, None])
    _, shared, task = risk_and_gradient(spectra, design, state, alphas[0], alphas[1:])
    slopes = [(risk(logs + step) - risk(logs - step)) / 2e-4 for step in 1e-4 * np.eye(9)]
    assert_allclose([shared, *task], slopes, rtol=1e-4, atol=1e-7)


def test_a_penalty_per_task_frees_the_outlier():
    coef = make_related_tasks(n_tasks=6, n_features=30, similarity=0.95).coef
    coef[0] *= -1
    common = optimal_penalties(coef, 25, 0.25)
    each = optimal_penalties(coef, 25, 0.25, per_task=True)
    assert each.alpha_task[0] < each.alpha_task[1:].min() / 10
    assert each.risk.test.mean() < 0.85 * common.risk.test.mean()
    curve = expected_curve(coef, 25, 0.25, alpha_shared=common.alpha_shared)
    assert common.risk.test.mean() <= curve.test.min()
    assert "Best penalties" in repr(each)


@pytest.mark.parametrize(("scale", "noise", "risk"), [(0, 1, 1), (1, 0, 0), (0, 0, 0)])
def test_optimum_without_signal_or_noise(scale, noise, risk):
    for optimum in two_task_optimum, optimal_penalties:
        assert_allclose(optimum(pair(0.5) * scale, 300, noise).risk.test, risk, atol=1e-5)


def test_requests_without_an_answer_are_refused():
    with pytest.raises(TandemfitError, match="needs two tasks"):
        two_task_optimum(np.ones((3, 4)), 10, 1)
    with pytest.raises(TandemfitError, match="Both penalties are fixed"):
        optimal_penalties(pair(0.5), 10, 1, alpha_shared=1, alpha_task=1)
    with pytest.raises(TandemfitError, match="nothing to choose"):
        optimal_penalties(pair(0.5), 10, 1, alpha_task=1, per_task=True)
