"""Each fast path beside a dense, obvious version."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats
from scipy.linalg import block_diag
from scipy.special import expit

from tandemfit import TandemfitError
from tandemfit._mixed import cholesky, random_design
from tandemfit._mixed.chart import Blocks, Chart
from tandemfit._mixed.gaussian import GaussianDeviance
from tandemfit._mixed.laplace import LaplaceDeviance
from tandemfit._mixed.outcomes import Outcome
from tandemfit._mixed.random_design import RandomDesign

N = 240


def make_design(kind):
    rng = np.random.default_rng(0)
    first = rng.permutation(np.arange(N) % 24)
    other = rng.permutation(np.arange(N) % 5)
    codes, widths = {
        "one": ([first], [1]),
        "slopes": ([first], [3]),
        "nested": ([first, first // 3, first // 12], [1, 2, 1]),
        "crossed": ([first, other], [2, 2]),
        "chained": ([np.arange(N) // 2, (np.arange(N) + 1) // 4, other], [1, 1, 1]),
    }[kind]
    design = RandomDesign.of(codes, widths, rng.normal(1, 1, (N, sum(widths))))
    blocks = Blocks(tuple(span.columns for span in design.spans), np.full(sum(widths), 0.3))
    root = block_diag(*(np.tril(rng.normal(0, 0.2, (w, w))) + np.eye(w) / 2 for w in widths))
    return design, blocks, root


def expanded(design, root):
    parts = [np.kron(np.eye(s.n_levels), root[s.columns, s.columns]) for s in design.spans]
    return design.matrix.toarray() @ block_diag(*parts)


def assert_gradient(criterion, blocks, coef, root):
    chart, p = Chart(blocks, blocks.root(root)), len(coef)
    start = np.append(coef, np.zeros(len(chart.basis)))

    def at(x):
        return criterion(x[:p], blocks.root(chart.at(x[p:])), None)

    steps = 1e-5 * np.eye(len(start))
    slopes = [(at(start + step).deviance - at(start - step).deviance) / 2e-5 for step in steps]
    exact = np.append(at(start).by_coef, chart.gradient(start[p:], at(start).by_covariance))
    assert np.abs(exact).min() > 1e-3
    assert_allclose(exact, slopes, rtol=1e-5, atol=1e-5)


KINDS = ["one", "slopes", "nested", "crossed", "chained"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_sparse_factor_equals_a_dense_one(kind):
    design, _, _ = make_design(kind)
    z, weight = design.matrix.toarray(), np.linspace(0.1, 2, N)
    dense = np.eye(z.shape[1]) + z.T * weight @ z
    factor = design.pattern.factor(design.index, design.z, weight)
    assert 0 < design.pattern.head < design.pattern.size
    assert factor.log_det == pytest.approx(np.linalg.slogdet(dense)[1])
    solved = np.linalg.solve(dense, z.T)
    assert_allclose(factor.solve(z.T), solved, atol=1e-12)
    own = np.take_along_axis(solved.T, design.index, axis=1)
    assert_allclose(factor.inverse().times(design.index, design.z), own, atol=1e-12)


def test_nesting_causes_no_fill_and_wide_crossing_is_refused(monkeypatch):
    monkeypatch.setattr(cholesky, "MAX_CROSSED_EFFECTS", 50)
    rows = np.arange(20_000)
    nested = RandomDesign.of([rows // 2, rows // 10, rows // 50], [1, 1, 1], np.ones((20_000, 3)))
    assert len(nested.pattern.rows) <= 3 * 10_000 + 2 * 2_000 + 400
    with pytest.raises(TandemfitError, match=r"cross too widely.*random_intercepts"):
        RandomDesign.of([rows % 101, rows % 100], [1, 1], np.ones((20_000, 2)))


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_gaussian_deviance_and_its_gradient(kind, reml, monkeypatch):
    monkeypatch.setattr(random_design, "_FEW_ROWS", 0)
    design, blocks, root = make_design(kind)
    rng = np.random.default_rng(1)
    table, weight = rng.normal(size=(N, 4)), rng.uniform(0.5, 2, N)
    criterion = GaussianDeviance.of(design, table, weight, reml=reml)
    assert (len(criterion.weight) < N) == (kind in ("one", "slopes", "nested"))
    found, z = criterion(np.zeros(0), blocks.root(root), None), expanded(design, root)

    x, y, precision = table[:, :3], table[:, 3], np.linalg.inv(np.diag(1 / weight) + z @ z.T)
    information, freedom = x.T @ precision @ x, N - 3 * reml
    coef = np.linalg.solve(information, x.T @ precision @ y)
    noise = (y - x @ coef) @ precision @ (y - x @ coef) / freedom
    deviance = freedom * (1 + np.log(2 * np.pi * noise)) - np.linalg.slogdet(precision)[1]
    assert found.deviance == pytest.approx(deviance + reml * np.linalg.slogdet(information)[1])
    assert_allclose(found.coef, coef)
    assert_allclose(found.coef_covariance, noise * np.linalg.inv(information))
    assert_gradient(criterion, blocks, np.zeros(0), root)


def make_laplace(kind, family, nodes):
    design, blocks, root = make_design(kind)
    rng = np.random.default_rng(2)
    trials = rng.integers(1, 5, N).astype(float)
    y = rng.binomial(trials.astype(int), 0.4).astype(float)
    outcome = Outcome(y, trials) if family == "binomial" else Outcome(y**2, None)
    if family == "negative_binomial":
        m = len(root)
        blocks = Blocks((*blocks.slices, slice(m, m + 1)), np.append(blocks.unit, 1))
        root = block_diag(root, 0.6)
    criterion = LaplaceDeviance(design, rng.normal(size=(N, 2)), trials / 9, outcome, nodes)
    return criterion, blocks, np.array([0.3, -0.2]), root


def log_density(outcome, family, eta, rows=slice(None)):
    if family == "binomial":
        return stats.binom.logpmf(outcome.y[rows], outcome.trials[rows], expit(eta)).sum()
    if family == "poisson":
        return stats.poisson.logpmf(outcome.y[rows], np.exp(eta)).sum()
    return stats.nbinom.logpmf(outcome.y[rows], 1 / 0.36, 1 / (1 + 0.36 * np.exp(eta))).sum()


FAMILIES = ["binomial", "poisson", "negative_binomial"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("kind", "nodes"), [("crossed", 1), ("one", 2), ("one", 7)])
def test_the_gradient_of_laplace_and_of_quadrature(kind, family, nodes):
    assert_gradient(*make_laplace(kind, family, nodes))


@pytest.mark.parametrize("family", FAMILIES)
def test_laplace_and_quadrature_against_each_levels_own_integral(family):
    criterion, blocks, coef, root = make_laplace("one", family, 1)
    outcome, design, fixed = (
        criterion.outcome,
        criterion.design,
        criterion.offset + criterion.x @ coef,
    )
    grid, laplace, exact = np.linspace(-7, 7, 57), 0, 0
    for level in range(24):
        rows = design.index[:, 0] == level
        z = design.z[rows, 0] * root[0, 0]

        def height(u, rows=rows, z=z):
            return log_density(outcome, family, fixed[rows] + z * u, rows) - u**2 / 2

        top = optimize.minimize_scalar(lambda u: -height(u))
        mean = np.exp(fixed[rows] + z * top.x)
        weight = mean / (1 + 0.36 * mean * (family == "negative_binomial"))
        if family == "binomial":
            weight = outcome.trials[rows] * mean / (1 + mean) ** 2
        laplace += 2 * top.fun + np.log(precision := 1 + weight @ z**2)
        points = top.x + grid / np.sqrt(precision)
        area = integrate.trapezoid(np.exp([height(u) + top.fun for u in points]), points)
        exact += 2 * top.fun - 2 * np.log(area / np.sqrt(2 * np.pi))
    assert criterion(coef, blocks.root(root), None).deviance == pytest.approx(laplace, abs=1e-5)
    precise = make_laplace("one", family, 25)[0](coef, blocks.root(root), None)
    assert precise.deviance == pytest.approx(exact, abs=1e-4)
    assert abs(exact - laplace) > 1e-2


@pytest.mark.parametrize("alpha", [1e-13, 1e-5, 0.3, 40])
def test_sums_over_large_counts_keep_their_digits(alpha):
    y = np.array([0.0, 3, 1000, 1001, 54_321])
    j = np.concatenate([np.arange(count) for count in y])
    expected = np.log1p(alpha * j).sum(), (j / (1 + alpha * j)).sum()
    assert_allclose(Outcome(y, None, alpha)._sums(), expected, rtol=1e-10, atol=1e-10)
