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
from tandemfit._mixed.outcomes import Amounts, Counts, Ratings, Successes
from tandemfit._mixed.random_design import RandomDesign
from tandemfit._mixed.repeated import RepeatedDeviance, stacked
from tandemfit._mixed.tukey import tukey_p, tukey_point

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


def test_the_gaussian_deviance_with_known_noise():
    design, blocks, root = make_design("crossed")
    table, z = np.random.default_rng(1).normal(size=(N, 3)), expanded(design, root)
    criterion = GaussianDeviance.of(design, table, np.ones(N), reml=True).with_known_noise()
    gram = table.T @ np.linalg.solve(covariance := np.eye(N) + z @ z.T, table)
    rss = 1 / np.linalg.inv(gram)[-1, -1]
    deviance = np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(gram[:2, :2])[1] + rss
    found = criterion(np.zeros(0), blocks.root(root), None)
    assert found.deviance == pytest.approx(deviance + 1)
    assert_allclose(found.coef_covariance, np.linalg.inv(gram[:2, :2]))
    assert_gradient(criterion, blocks, np.zeros(0), root)


@pytest.mark.parametrize("reml", [True, False])
@pytest.mark.parametrize("kind", ["us", "ar1", "uneven"])
def test_the_deviance_of_correlated_residuals_and_its_gradient(kind, reml):
    rng = np.random.default_rng(3)
    subject, time = np.divmod(rng.choice(80 * 4, N, replace=False), 4)
    subject = np.unique(subject, return_inverse=True)[1]
    time = time + rng.uniform(0, 0.5, N) * (kind == "uneven")
    design = RandomDesign.of([subject // 8], [2], rng.normal(1, 1, (N, 2)))
    blocks, root = Blocks((slice(0, 2),), np.full(2, 0.3)), np.array([[0.5, 0], [0.2, 0.4]])
    table, weight = rng.normal(size=(N, 3)), rng.uniform(0.5, 2, N)
    structure, stacks = stacked("us" if kind == "us" else "ar1", subject, time, table[:, -1])
    psi = structure.start + rng.normal(0, 0.3, len(structure.start))
    criterion = RepeatedDeviance(design, table, weight, structure, stacks, reml)

    if kind == "us":
        within = structure.values(psi)[0].reshape(4, 4)[np.ix_(*[time.astype(int)] * 2)]
    else:
        within = structure.correlation(psi)[0] ** (np.abs(time[:, None] - time) / structure.step)
    within *= (subject[:, None] == subject) / np.sqrt(weight[:, None] * weight)
    z, freedom = expanded(design, root), N - 2 * reml
    gram = table.T @ np.linalg.solve(covariance := within + z @ z.T, table)
    deviance = freedom * (1 + np.log(2 * np.pi / np.linalg.inv(gram)[-1, -1] / freedom))
    deviance += np.linalg.slogdet(covariance)[1] + reml * np.linalg.slogdet(gram[:2, :2])[1]
    assert criterion(psi, blocks.root(root), None).deviance == pytest.approx(deviance)
    assert_gradient(criterion, blocks, psi, root)


def make_laplace(kind, family, nodes):
    design, blocks, root = make_design(kind)
    rng = np.random.default_rng(2)
    trials = rng.integers(1, 5, N).astype(float)
    y = rng.binomial(trials.astype(int), 0.4).astype(float)
    count, shape = rng.uniform(0.5, 2, N), {"gamma": [0.7], "ordinal": [0.2, -0.3, 0.1]}
    outcome = {
        "binomial": Successes(y, count, trials),
        "gamma": Amounts(y + trials / 4, count),
        "ordinal": Ratings(y, count),
    }.get(family, Counts(y**2, count))
    if family == "negative_binomial":
        m = len(root)
        blocks = Blocks((*blocks.slices, slice(m, m + 1)), np.append(blocks.unit, 1))
        root = block_diag(root, 0.6)
    criterion = LaplaceDeviance(design, rng.normal(size=(N, 2)), trials / 9, outcome, nodes)
    return criterion, blocks, np.array([0.3, -0.2, *shape.get(family, [])]), root


def log_density(outcome, family, eta, rows):
    y, mean = outcome.y[rows], np.exp(eta)
    if family == "binomial":
        each = stats.binom.logpmf(y, outcome.trials[rows], expit(eta))
    elif family == "poisson":
        each = stats.poisson.logpmf(y, mean)
    elif family == "gamma":
        each = stats.gamma.logpdf(y, np.exp(0.7), scale=mean / np.exp(0.7))
    elif family == "ordinal":
        inner = np.cumsum([0, *np.exp([0.2, -0.3, 0.1])])
        edges, y = np.array([-np.inf, *(inner - inner.mean()), np.inf]), y.astype(int)
        each = np.log(expit(edges[y + 1] - eta) - expit(edges[y] - eta))
    else:
        each = stats.nbinom.logpmf(y, 1 / 0.36, 1 / (1 + 0.36 * mean))
    return outcome.count[rows] @ each


FAMILIES = ["binomial", "poisson", "negative_binomial", "gamma", "ordinal"]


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
        criterion.offset + criterion.x @ coef[:2],
    )
    grid, laplace, exact = np.linspace(-7, 7, 29), 0, 0
    for level in range(24):
        rows = design.index[:, 0] == level
        z = design.z[rows, 0] * root[0, 0]

        def height(u, rows=rows, z=z):
            return log_density(outcome, family, fixed[rows] + z * u, rows) - u**2 / 2

        top = optimize.minimize_scalar(lambda u: -height(u))
        mean = np.exp(fixed[rows] + z * top.x)
        weight = mean / (1 + 0.36 * mean)
        precision = 1 + (outcome.count[rows] * weight) @ z**2
        if family != "negative_binomial":
            precision = -(height(top.x + 1e-3) + 2 * top.fun + height(top.x - 1e-3)) / 1e-6
        laplace += 2 * top.fun + np.log(precision)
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
    assert_allclose(Counts(y, np.ones(5), alpha=alpha)._sums(), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("k", [2, 3, 12])
def test_the_studentized_range_is_scipys(k):
    t, df = np.array([0.4, 2.5, 4, 5.5]), np.array([1.5, 200, 8, 30])
    assert_allclose(tukey_p(t, k, df), stats.studentized_range.sf(t * 2**0.5, k, df), 1e-5)
    if k > 2:
        assert_allclose(tukey_p(tukey_point(0.05, k, df[1:]), k, df[1:]), 0.05, 2e-3)
    else:
        assert_allclose(tukey_p(10 * t, k, df), 2 * stats.t.sf(10 * t, df), 1e-5)
