"""Tables of terms, marginal means and pairs.

R's figures are from lmerTest 3.1.3, emmeans 1.8.4, nlme 3.1.162, ordinal 2022.11.16 and glmmTMB
1.1.5, as `python -m benchmarks.studies --record` wrote them.
"""

import json
import warnings
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks.studies import FOLDER, STUDIES, gaps
from tandemfit import MixedModel, TandemfitError, TandemfitWarning

EXPECTED = list(map(json.loads, (FOLDER / "r.jsonl").read_text().splitlines()))
LIMITS = {"log-lik.": 0.005, "F": 0.5, "estimates": 0.1, "errors": 0.2, "bounds": 1}
LIMITS |= {"df": 2, "Tukey's p": 2}

pytestmark = pytest.mark.filterwarnings("error", "ignore:Left out")


@pytest.mark.parametrize(
    ("study", "expected"), [*zip(STUDIES, EXPECTED, strict=True)], ids=[s.formula for s in STUDIES]
)
def test_a_study_has_rs_figures(request, study, expected):
    rows = request.getfixturevalue(study.table)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No estimate for")
        found = gaps(study, rows, expected)
    assert {name: gap for name, gap in found.items() if not gap < LIMITS[name]} == {}


@pytest.mark.parametrize("response", ["height", "patchy"])
def test_a_term_is_tested_alike_under_any_coding_names_and_units(field, response):
    def table(terms, rows):
        return (
            MixedModel(f"{response} ~ dose + {terms} + (1 | block)").fit(rows).anova().iloc[:, 1:]
        )

    first = table("variety * season", field)
    assert list(first.df) == [1, 2, 3, 6 - (response == "patchy")]
    for terms in "C(variety, Sum) * C(season, Sum)", "C(variety, Treatment('oak')) * season":
        assert_allclose(table(terms, field), first, 1e-4)
    for names in {"ash": "yew"}, {"y3": "y0"}, {"y1": "y9", "elm": "alder"}:
        other = table("variety * season", field.replace(names).assign(dose=1e9 + 1e5 * field.dose))
        assert_allclose(other.statistic, first.statistic, 1e-4)
        assert_allclose(other.df_residual, first.df_residual, 1e-3)


@pytest.mark.parametrize("terms", ["arm * visit * sex", "arm / visit", "0 + arm * visit"])
def test_a_factors_test_is_that_of_equal_marginal_means(trial, terms):
    model = MixedModel(f"score ~ {terms} + (1 | site)").fit(trial)
    cells = pd.DataFrame(product(*map(set, (trial.arm, trial.visit, trial.sex))))
    cells.columns = "arm", "visit", "sex"
    rows = pd.DataFrame(model._prediction(cells, True).x).groupby(cells.arm).mean().to_numpy()
    assert model.test(rows[1:] - rows[0]).statistic[0] == pytest.approx(model.anova().statistic[0])
    predicted = pd.Series(model.predict(cells, population=True)).groupby(cells.arm).mean()
    assert_allclose(model.means("arm").estimate, predicted)


def test_a_term_may_be_typed_as_in_the_formula(trial):
    model = MixedModel("score ~ C(arm,Sum)*sex + poly(week,2) + I(baseline^2)").fit(trial)
    table = model.anova()
    typed = [
        ["C(arm,Sum)", "C(arm, Sum)", "arm"],
        [" sex "],
        ["poly(week,2)"],
        ["I(baseline^2)", "I(baseline ** 2)"],
        ["sex:C(arm,Sum)", "arm:sex"],
    ]
    for spellings, p_value in zip(typed, table.p_value, strict=True):
        assert_allclose([model.test(text).p_value[0] for text in spellings], p_value)
    assert model.test("sex").estimate[0] == pytest.approx(-model.pairs("sex").estimate[0])


def test_a_term_that_another_repeats_has_no_test(trial):
    model = MixedModel("score ~ arm + dosed + sex").fit(trial.assign(dosed=trial.arm != "control"))
    assert list(model.anova().df) == [1, 0, 1]
    assert list(model.anova().p_value.isna()) == [False, True, False]
    assert len(MixedModel("score ~ 1").fit(trial).anova()) == 0


def test_a_mean_that_needs_an_empty_cell_is_missing(field):
    model = MixedModel("patchy ~ variety * season").fit(field)
    with pytest.warns(TandemfitWarning, match="No estimate for 1 mean"):
        assert list(model.means("variety").estimate.isna()) == [True, False, False]
    assert model.means("variety", at={"season": ["y1", "y2"]}).estimate.notna().all()


def test_means_over_a_computed_factor_are_refused(trial):
    with pytest.raises(TandemfitError, match=r"levels of 'C\(week > 3\)', which are computed"):
        MixedModel("score ~ arm + C(week > 3)").fit(trial).means("arm")


def test_the_columns_and_the_adjustments(trial):
    model = MixedModel("score ~ arm * visit + (1 | patient)").fit(trial)
    assert list(model.anova()) == ["term", "df", "df_residual", "statistic", "p_value"]
    figures = ["estimate", "std_error", "df"]
    assert list(model.means("arm", "visit")) == ["arm", "visit", *figures, "lower", "upper"]
    plain, holm = (model.pairs("visit", "arm", adjust) for adjust in (None, "holm"))
    assert list(plain)[:6] == ["arm", "contrast", *figures, "p_value"]
    assert list(plain.iloc[7, :2]) == ["low", "v1 - v3"]
    assert_allclose(plain.p_value[0], model.effects().set_index("term").p_value["visit[T.v2]"])
    for arm, own in plain.groupby("arm").p_value:
        steps = np.maximum.accumulate(np.sort(own) * [6, 5, 4, 3, 2, 1]).clip(max=1)
        assert_allclose(holm.p_value[holm.arm == arm].to_numpy()[own.argsort()], steps)
    assert model.means("arm:visit").equals(model.means(["arm", "visit"]))


@pytest.mark.parametrize("response", ["log(y)", "log10(y)", "log(y + 2)", "log1p(y)", "sqrt(y)"])
def test_means_of_a_transformed_response_are_in_its_own_units(response):
    rows = {"arm": np.repeat(["a", "b"], 3), "y": [99.99, 100, 100.01, 24.99, 25, 25.01]}
    model = MixedModel(f"{response} ~ arm").fit(rows)
    means = model.means("arm")
    assert_allclose(means.estimate, [100, 25], 1e-6)
    assert_allclose((means.upper - means.lower) / means.std_error, 2 * 2.776445, 1e-4)
    assert model.pairs("arm").get("ratio", [4])[0] == pytest.approx(4, 1e-6)


def test_an_offset_is_at_its_mean_unless_it_is_given(trial):
    model = MixedModel("fits ~ arm + offset(log(days))", "poisson").fit(trial)
    rates = trial.groupby("arm").fits.sum() / trial.groupby("arm").days.sum()
    assert_allclose(model.means("arm", at={"days": 1}).estimate, rates, 1e-5)
    assert_allclose(model.means("arm").estimate, rates * np.exp(np.log(trial.days).mean()), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"factor": "plant"}, "'plant' is not a column of the model's fixed terms"),
        ({"factor": "feed", "by": "feed"}, "named twice"),
        ({"factor": "week"}, "has one value here"),
        ({"factor": "feed", "at": {"feed": "rain"}}, "among its levels"),
        ({"factor": "feed", "at": {"week": "late"}}, "must be numbers"),
        ({"factor": "feed", "at": 6}, "must be a dictionary"),
        ({"factor": "feed", "adjust": "sidak"}, "adjust must be"),
        ({"factor": "feed", "level": 0.95}, "A level is a percentage"),
    ],
)
def test_a_bad_request_is_one_clear_error(model, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        model.pairs(**arguments)
