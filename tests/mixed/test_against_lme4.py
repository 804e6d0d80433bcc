"""The figures are those of lme4 1.1.31 and lmerTest on the example study, with bobyqa."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import MixedModel

FITS = [
    json.loads(line) for line in Path(__file__).with_name("lme4.jsonl").read_text().splitlines()
]

pytestmark = pytest.mark.filterwarnings("ignore:Left out")


@pytest.mark.parametrize("fit", FITS, ids=lambda fit: fit["arguments"]["formula"])
def test_a_fit_has_lme4s_figures(growth, fit):
    model = MixedModel(**fit["arguments"], correction=None).fit(growth)
    effects, levels = model.effects(), model.level_effects()
    # glmer.nb alternates between its parameters, and stops sooner.
    tolerance = 3e-3 if model.family == "negative_binomial" else 5e-4
    assert_allclose((effects.estimate - fit["estimate"]) / effects.std_error, 0, atol=tolerance)
    assert_allclose(effects.std_error, fit["std_error"], rtol=tolerance)
    assert_allclose(effects.df, fit["df"] or np.inf, rtol=2e-3)
    spreads = np.sort(model.variance_components().std_dev.dropna())
    assert_allclose(spreads, fit["std_dev"], rtol=tolerance, atol=1e-5)
    assert model.log_likelihood_ == pytest.approx(fit["log_likelihood"], abs=2e-3)
    assert model.aic_ == pytest.approx(fit["aic"], abs=1e-2)
    own = levels[levels.level == "P01"]
    assert_allclose([own.estimate, own.std_error], [fit["P01"], fit["P01_error"]], atol=tolerance)


def test_a_term_is_tested_as_lmertest_does(model):
    found = model.test("week:feed").iloc[0]
    assert found.constraints == 2
    assert_allclose(
        [found.statistic, found.df, found.p_value], [8.041754, 44.60854, 0.001041386], 1e-3
    )


def test_a_contrast_is_tested_as_lmertest_does(model):
    found = model.test("week + week:feed[T.seaweed] = 2").iloc[0]
    figures = found[["estimate", "std_error", "df", "statistic", "p_value"]].to_numpy(float)
    assert_allclose(figures, [2.070937, 0.1100904, 44.80412, 0.6443491, 0.5226345], 1e-3)


def test_reml_fits_are_compared_by_maximum_likelihood(model, complete):
    smaller = MixedModel("height ~ week + feed + (week | plant) + (1 | tray)").fit(complete)
    found = model.compare(smaller).iloc[0]
    figures = found[["statistic", "df", "p_value", "log_likelihood", "aic_smaller"]]
    assert_allclose(figures, [14.67129, 2, 0.00065188, -472.1297, 976.9308], 1e-4)
    assert smaller.compare(model).equals(model.compare(smaller))


def test_a_small_variance_is_not_mistaken_for_zero():
    # The likelihood has no slope at a variance of zero, even when that is no maximum.
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(40, 50))
    noise -= noise.mean(axis=1, keepdims=True)
    within, means = np.sum(noise**2) / (40 * 49), rng.normal(size=40)
    means *= np.sqrt(1.02 * within / 50) / means.std(ddof=1)
    rows = pd.DataFrame({"g": np.repeat(np.arange(40), 50), "y": (noise + means[:, None]).ravel()})
    model = MixedModel("y ~ 1 + (1 | g)").fit(rows)
    assert_allclose(model.variance_components().variance, [0.02 * within / 50, within], 1e-3)
    assert model.effects().df[0] == pytest.approx(39, 1e-3)
