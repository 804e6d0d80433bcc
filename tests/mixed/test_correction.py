import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.mixed import simulate
from tandemfit import MixedModel

FORMULA = "y ~ arm + x + (1 | g)"


def both(rows, family, formula=FORMULA, **options):
    return [MixedModel(formula, family, **options, correction=c).fit(rows) for c in ("auto", None)]


@pytest.mark.parametrize("family", ["binomial", "poisson", "ordinal", "gamma"])
def test_without_overdispersion_only_the_degrees_of_freedom_change(family):
    rows = simulate(np.random.default_rng(0), family, 8, 30, 1, extra=0.3 * (family == "gamma"))
    mended, plain = (model.effects() for model in both(rows, family))
    assert_allclose(mended.iloc[:, 1:3], plain.iloc[:, 1:3])
    assert np.isinf(plain.df).all()
    assert mended.df.iloc[-2] < 10 < 100 < mended.df.iloc[-1] < np.inf


def test_few_large_groups_get_the_critical_value_of_their_means_t_test():
    rows = simulate(np.random.default_rng(0), "poisson", 6, 20, 1, mean=8)
    model, smaller = (MixedModel(f, "poisson").fit(rows) for f in (FORMULA, "y ~ x + (1 | g)"))
    logs = np.log(rows.groupby("g").y.mean())
    expected = stats.ttest_ind(logs[1::2], logs[::2])
    found = model.effects().iloc[1]
    assert_allclose([found.lower, found.upper], expected.confidence_interval(), 3e-3)
    assert model.compare(smaller).p_value[0] == pytest.approx(expected.pvalue, 1e-2)


@pytest.mark.parametrize(
    ("family", "options"),
    [("poisson", {"extra": 0.5, "mean": 2}), ("binomial", {"extra": 0.6, "trials": 20})],
)
def test_overdispersed_errors_match_the_scatter_of_the_estimates(family, options):
    rng, weights = np.random.default_rng(0), "n" if family == "binomial" else None
    model = MixedModel(FORMULA, family, weights=weights)
    found = [model.fit(simulate(rng, family, 20, 8, 0.7, **options)).effects() for _ in range(100)]
    # Between groups and within them alike. The ratio's own error is 0.07.
    assert_allclose(np.std([own.statistic[1:] for own in found], axis=0), 1, atol=0.2)
    assert "The data are overdispersed" in str(model.summary())


def test_overdispersion_leaves_the_estimates_and_reaches_every_test():
    rows = simulate(np.random.default_rng(1), "poisson", 30, 20, 0.5, extra=0.5, mean=2)
    mended, plain = both(rows, "poisson")
    assert_allclose(mended.effects().estimate, plain.effects().estimate)
    proper = MixedModel(FORMULA, "negative_binomial").fit(rows)
    assert_allclose(mended.effects().std_error, proper.effects().std_error, 0.2)
    assert mended.effects().std_error[2] > 2 * plain.effects().std_error[2]
    smaller = MixedModel("y ~ arm + (1 | g)", "poisson").fit(rows)
    for table in mended.anova()[1:], mended.test("x"), mended.compare(smaller):
        assert table.p_value.iloc[0] == pytest.approx(mended.effects().p_value[2], 0.02)


def test_frequencies_of_yes_and_no_are_not_overdispersion():
    rows = simulate(np.random.default_rng(0), "binomial", 12, 30, 1)
    cells = rows.groupby(["g", "arm", "y"]).size().reset_index(name="n")
    counted = MixedModel("y ~ arm + (1 | g)", "binomial", weights="n").fit(cells)
    each = MixedModel("y ~ arm + (1 | g)", "binomial").fit(rows)
    assert_allclose(counted.effects().iloc[:, 1:], each.effects().iloc[:, 1:], 1e-3)
