import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks.theory_reference import dense_risk, random_covariances, simulated_risk
from tandemfit import TandemfitError
from tandemfit.datasets import make_related_tasks
from tandemfit.theory import expected_curve, expected_risk
from tandemfit.theory._risk import equivalent as risk_maths

COEF = make_related_tasks(n_tasks=3, n_features=12).coef
BASE = {"coef": COEF, "n_samples": 20, "noise_var": 0.5, "alpha_shared": 3.0, "alpha_task": 7.0}


@settings(max_examples=40)
@given(
    n_tasks=st.sampled_from([1, 2, 5, 30]),
    d=st.sampled_from([1, 3, 8]),
    q=st.integers(1, 2),
    kind=st.sampled_from(["identity", "common", "distinct", "singular"]),
    seed=st.integers(0, 1000),
)
def test_equals_the_dense_iteration(n_tasks, d, q, kind, seed):
    rng = np.random.default_rng(seed)
    covariance = random_covariances(n_tasks, d, seed)
    if kind == "singular":
        root = rng.standard_normal((n_tasks, d, max(d // 8, 1)))
        covariance = root @ root.mT
    given_covariance = {"identity": None, "common": covariance[0]}.get(kind, covariance)
    if kind in ("identity", "common"):
        covariance = np.tile(np.eye(d) if kind == "identity" else covariance[0], (n_tasks, 1, 1))
    arguments = (
        rng.standard_normal((n_tasks, q, d)),
        rng.integers(1, 3 * d, n_tasks),
        rng.uniform(0, 2, n_tasks),
        10 ** rng.uniform(-1, 2),
        10 ** rng.uniform(-1, 2, n_tasks),
    )
    risk = expected_risk(*arguments, given_covariance)
    train, signal, noise, _ = dense_risk(*arguments, covariance)
    assert_allclose([risk.train, risk.signal, risk.noise], [train, signal, noise], rtol=1e-6)
    assert_allclose(risk.test, signal + noise, rtol=1e-6)


@pytest.mark.parametrize("features", ["gaussian", "sign", "sphere", "tanh"])
def test_matches_simulation(features):
    d, sizes, penalties = 100, [50, 100, 250], (30, [30, 60, 100])
    data = make_related_tasks(
        n_tasks=3,
        n_samples=sizes,
        n_features=d,
        n_targets=8,
        noise_var=[0.25, 1, 0.5],
        covariance=random_covariances(3, d),
        features=features,
    )
    draws = [simulated_risk(data.sample(sizes, random_state=s), *penalties) for s in range(16)]
    risk = expected_risk(data.coef, sizes, data.noise_var, *penalties, data.covariance)
    assert_allclose([risk.train, risk.test], np.mean(draws, axis=0), rtol=0.03)
    assert np.all(risk.test > 1.5 * risk.train)


def test_gap_to_simulation_shrinks_with_dimension():
    def gap(d, repeats):
        data = make_related_tasks(n_samples=d, n_features=d, n_targets=8)
        draws = [
            simulated_risk(data.sample(d, random_state=s), d / 3, d / 3) for s in range(repeats)
        ]
        risk = expected_risk(data.coef, d, 0.25, d / 3, d / 3)
        return abs(np.mean(draws, axis=(0, 2))[0] / risk.train.mean() - 1)

    assert gap(5, 400) > 2 * gap(20, 200) > 4 * gap(80, 30)


@pytest.mark.parametrize("covariance", [None, random_covariances(3, 12)])
def test_infinite_penalties_are_the_separate_and_pooled_limits(covariance):
    sizes = np.array([6, 12, 30])
    separate = expected_risk(COEF, sizes, 0.5, np.inf, 4, covariance)
    for t in range(3):
        own = None if covariance is None else covariance[t]
        alone = expected_risk(COEF[[t]], sizes[t], 0.5, 4, np.inf, own)
        assert_allclose(separate.test[t], alone.test[0])

    common = None if covariance is None else covariance[0]
    pooled = expected_risk(COEF[[0, 0, 0]], sizes, 0.5, 4, np.inf, common)
    assert_allclose(pooled.test, expected_risk(COEF[:1], 48, 0.5, np.inf, 4, common).test[0])

    nothing = expected_risk(COEF, sizes, 0.5, np.inf, np.inf)
    assert_allclose([nothing.train, nothing.test], 1.5)


@pytest.mark.parametrize("distinct", [False, True])
def test_zero_penalties_give_least_squares_on_both_sides_of_n_equal_d(distinct):
    covariance = np.eye(12) * np.array([1, 1, 1 + distinct])[:, None, None]
    risk = expected_risk(COEF, [6, 12, 36], 0.5, np.inf, 0, covariance)
    assert_allclose(risk.test[[0, 2]], [0.5 + 0.5 * 2, 0.5 * 1.5], rtol=1e-6)
    assert_allclose(risk.train[[0, 2]], [0, 0.5 * 2 / 3], atol=1e-6)
    assert risk.test[1] > 1e4
    assert_allclose(expected_risk(COEF, 36, 0.5, 0, 0, covariance).test, 0.75, rtol=1e-6)


def test_changing_units_changes_nothing():
    covariance = random_covariances(3, 12)
    scaled = expected_risk(COEF / 1e6, 20, 0.5, 3e12, 7e12, covariance * 1e12)
    assert_allclose(scaled.test, expected_risk(**BASE, covariance=covariance).test)


def test_covariate_shift_lowers_the_gain_from_sharing():
    coef = make_related_tasks(n_features=40, similarity=1).coef
    spectrum = np.geomspace(0.02, 4, 40)

    def first_task_risk(other):
        return expected_risk(coef, 30, 0.25, 10, 1e3, [np.diag(spectrum), np.diag(other)]).test[0]

    assert first_task_risk(spectrum[::-1]) > 1.1 * first_task_risk(spectrum)


@pytest.mark.parametrize("fixed", ["alpha_shared", "alpha_task"])
def test_curve_equals_its_points(fixed):
    truth = COEF, [6, 12, 30], 0.5
    covariance = random_covariances(3, 12)
    curve = expected_curve(*truth, covariance=covariance, values=[5, np.inf, 0, 50], **{fixed: 9})
    assert curve.values.tolist() == [0, 5, 50, np.inf]
    for value, train, test in zip(curve.values, curve.train, curve.task_test, strict=True):
        point = expected_risk(*truth, covariance=covariance, **{fixed: 9, curve.over: value})
        assert_allclose([train, *test], [point.train.mean(), *point.test], rtol=1e-5)
    assert f"Risk over {curve.over}" in repr(curve)


def test_a_fixed_point_that_does_not_converge_is_an_error(monkeypatch):
    monkeypatch.setattr(risk_maths, "MAX_NEWTON_STEPS", 2)
    with pytest.raises(TandemfitError, match="did not converge"):
        expected_risk(**BASE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coef": COEF[0]}, "coef has shape"),
        ({"coef": COEF * np.nan}, "coef holds NaN"),
        ({"n_samples": [5, 5]}, "there are 3 tasks"),
        ({"n_samples": 0}, "at least one row"),
        ({"noise_var": -1}, "noise_var holds -1"),
        ({"alpha_shared": "auto"}, "alpha_shared is not numeric"),
        ({"alpha_shared": [1, 2]}, "single number"),
        ({"alpha_task": None}, "alpha_task is not numeric"),
        ({"covariance": np.eye(5)}, r"Give \(12, 12\) or \(3, 12, 12\)"),
        ({"covariance": np.tri(12)}, "not symmetric"),
        ({"covariance": -np.eye(12)}, "negative eigenvalue"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(TandemfitError, match=message):
        expected_risk(**BASE | change)


def test_a_curve_needs_exactly_one_fixed_penalty():
    with pytest.raises(TandemfitError, match="exactly one"):
        expected_curve(**BASE)


def test_risk_prints_and_converts():
    risk = expected_risk(**BASE)
    assert repr(risk).splitlines()[1].split() == ["task", "train", "test", "signal", "noise"]
    assert "<table>" in risk._repr_html_()
    assert_allclose(risk.table().to_pandas()["test"], risk.test)
