import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.mixed import simulate
from tandemfit import MixedModel, TandemfitWarning

FORMULA = "y ~ arm + x + (1 | g)"
DESIGNS = [
    ("gaussian", {}),
    ("gamma", {"extra": 0.3}),
    ("poisson", {"mean": 4}),
    ("negative_binomial", {"mean": 4, "extra": 0.2}),
    ("binomial", {"trials": 100}),
]

pytestmark = pytest.mark.filterwarnings("error", "ignore:'g' is missing or new")


def fitted(family, rows):
    return MixedModel(FORMULA, family, weights="n" if family == "binomial" else None).fit(rows)


def test_without_random_effects_an_interval_is_that_of_least_squares(trial):
    model, x = MixedModel("score ~ week").fit(trial), np.vander(trial.week, 2)
    hat = x @ np.linalg.pinv(x)
    residuals, df = trial.score - hat @ trial.score, len(x) - 2
    half = stats.t.ppf(0.95, df) * np.sqrt(residuals @ residuals / df * (1 + hat.diagonal()))
    lower, upper = model.predict_interval(trial)
    assert_allclose([upper - model.predict(trial), model.predict(trial) - lower], [half] * 2, 1e-3)
    assert_allclose(model.residuals(trial), residuals)


@pytest.mark.parametrize(
    "terms", ["(1 | site/patient)", "(week | patient)", "(1 | site) + (1 | days)"]
)
def test_an_interval_is_near_that_of_the_exact_error_of_prediction(trial, terms):
    model = MixedModel(f"score ~ arm + week + {terms}").fit(trial)
    own, x = model._fitted, model._prediction(trial, False).x
    parts = []
    for grouping in own.groupings:
        level = trial.groupby([variable.name for variable in grouping.variables]).ngroup()
        z = np.vander(trial.week, len(grouping.parts), True) @ grouping.loading
        parts += [np.eye(level.max() + 1)[level] * column[:, None] for column in z.T]
    both = np.hstack([x, *parts])
    precision = both.T @ both / own.noise_var + np.diag(np.arange(both.shape[1]) >= x.shape[1])
    exact = own.noise_var + (both @ np.linalg.inv(precision) * both).sum(axis=1)
    lower, upper = model.predict_interval(trial)
    ratio = (upper - lower) / (2 * 1.65 * np.sqrt(exact))
    assert ratio.mean() == pytest.approx(1, abs=0.02)
    assert_allclose(ratio, 1, atol=0.12)


@pytest.mark.parametrize(("family", "options"), [*DESIGNS, ("poisson", {"mean": 4, "extra": 0.1})])
def test_intervals_hold_new_rows_of_known_and_new_groups(family, options):
    rows = simulate(np.random.default_rng(0), family, 600, 8, 0.7, **options)
    new = rows[1::2]
    lower, upper = fitted(family, rows[:2400:2]).predict_interval(new)
    held = ((lower <= new.y) & (new.y <= upper)).groupby(new.g >= 300).mean()
    assert_allclose(held, 0.905, atol=0.035)


@pytest.mark.parametrize("family", ["gamma", "poisson", "ordinal"])
def test_with_a_sure_mean_the_bounds_are_the_familys_quantiles(family):
    options = {"gamma": {"extra": 0.3}, "poisson": {"mean": 3}, "ordinal": {"mean": 1}}[family]
    rows = simulate(np.random.default_rng(0), family, 2, 4000, 0, **options)
    model = MixedModel("y ~ 1", family).fit(rows)
    mean, alpha = model.predict(rows[:1])[0], model.dispersion_
    if family == "ordinal":
        expected = np.searchsorted(mean.cumsum(), [0.1, 0.9])
    else:
        own = stats.gamma(1 / alpha, scale=mean * alpha) if alpha else stats.poisson(mean)
        expected = own.ppf([0.1, 0.9])
    assert_allclose(np.ravel(model.predict_interval(rows[:1], 80)), expected, 1e-3)


def test_a_yes_or_no_row_gets_the_interval_of_its_probability(growth):
    model = MixedModel("buds ~ feed", "binomial").fit(growth)
    means = model.means("feed", level=90)
    assert_allclose(model.predict_interval(means[["feed"]]), [means.lower, means.upper])


def test_the_noise_of_a_new_row_follows_its_visit_and_its_weight(trial):
    model = MixedModel("score ~ us(visit | patient)", weights="days").fit(trial)
    new = {"visit": ["v1", "v4", "v1"], "days": [1, 1, 4]}
    widths = np.diff(model.predict_interval(new), axis=0)[0]
    std_dev = model.variance_components().std_dev
    assert_allclose(widths / widths[0], [1, std_dev[3] / std_dev[0], 0.5], 0.01)


@pytest.mark.parametrize(("family", "options"), [*DESIGNS, ("binomial", {}), ("ordinal", {})])
def test_residuals_are_standard_if_the_model_holds(family, options):
    rows = simulate(np.random.default_rng(0), family, 10, 200, 0.7, **options)
    model = fitted(family, rows)
    assert stats.kstest(model.residuals(rows, "quantile"), "norm").pvalue > 0.05
    assert model.residuals(rows, "pearson").std() == pytest.approx(1, abs=0.05)
    if family != "ordinal":
        assert_allclose(model.residuals(rows), rows.y - model.predict(rows), atol=1e-12)
    holed = rows[:3].assign(y=[np.nan, *rows.y[1:3]])
    assert_allclose(model.residuals(holed), [np.nan, *model.residuals(rows)[1:3]])


def test_a_prediction_far_out_of_range_is_a_notice(model):
    assert model.predict({"week": 7, "feed": "water"}, population=True) > 17
    with pytest.warns(TandemfitWarning, match="'week' is 52, far outside .* 0 to 6"):
        model.predict({"week": [3, 52], "feed": "water"}, population=True)
    with pytest.warns(TandemfitWarning, match="'week' is 52, far outside"):
        model.means("feed", at={"week": 52})
