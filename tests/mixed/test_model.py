import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tandemfit import MixedModel, TandemfitError, TandemfitWarning

pytestmark = pytest.mark.filterwarnings("error")


def fit(formula, rows, *family, **options):
    return MixedModel(formula, *family, **options).fit(rows)


def test_a_balanced_study_gives_the_t_test_of_its_groups_means(growth):
    rows = growth[growth.feed != "seaweed"].assign(y=growth.aphids + growth.index // 7 % 5)
    model = fit("y ~ feed + (1 | plant)", rows)
    means = rows.groupby(["feed", "plant"]).y.mean()
    test, found = stats.ttest_ind(means["water"], means["compost"]), model.effects(90).iloc[1]
    assert_allclose([found.statistic, found.df, found.p_value], [test[0], 30, test[1]], 1e-4)
    assert_allclose([found.lower, found.upper], test.confidence_interval(0.9), 1e-4)
    between, within = model.variance_components().variance
    assert model.icc_ == pytest.approx(between / (between + within))


def test_units_origins_and_order_change_nothing(model, complete):
    moved = complete.assign(week=1e9 + 3600 * complete.week, height=1e7 + complete.height / 1000)
    moved = moved.sample(frac=1, random_state=0)
    other = fit(model.formula, moved)
    slopes = [1, 4, 5]
    for column in "statistic", "df":
        assert_allclose(other.effects()[column][slopes], model.effects()[column][slopes], 1e-3)
    assert_allclose(1000 * (other.predict(moved) - 1e7), model.predict(complete)[moved.index], 1e-4)
    assert other.icc_ == pytest.approx(model.icc_, 1e-4)


@pytest.mark.parametrize("noise", [1e-2, 1e-4])
def test_groups_that_dwarf_the_noise(noise):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(30, 1)) + noise * rng.normal(size=(30, 4))
    model = fit("y ~ (1 | g)", pd.DataFrame({"y": y.ravel(), "g": np.arange(120) // 4}))
    within = y.var(axis=1, ddof=1).mean()
    expected = [y.mean(axis=1).var(ddof=1) - within / 4, within]
    assert_allclose(model.variance_components().variance, expected, 1e-3)
    assert model.effects().df[0] == pytest.approx(29, 0.01)


def test_predictions_with_and_without_the_levels(model, complete):
    coef = model.effects().set_index("term").estimate
    levels = model.level_effects().set_index(["level", "term"]).estimate
    new = pd.DataFrame({"week": [2, 2, np.nan], "feed": "compost", "plant": ["P02", "?", "P02"]})
    population = coef["Intercept"] + 2 * coef["week"]
    assert_allclose(model.predict(new[["week", "feed"]][:1], population=True), population)
    with pytest.warns(TandemfitWarning) as notices:
        found = model.predict(new.assign(tray="A"))
    tray, plant = levels["A", "Intercept"], levels["P02", "Intercept"] + 2 * levels["P02", "week"]
    assert_allclose(found, [population + tray + plant, population + tray, np.nan])
    assert [str(n.message)[:24] for n in notices] == [
        "'plant' is missing or ne",
        "No prediction for 1 row ",
    ]
    with pytest.raises(TandemfitError, match=r"'rain' in row 0.*was not estimated"):
        model.predict(new.assign(feed="rain"), population=True)
    assert model.predict(complete[:0]).shape == (0,)


def test_a_variance_of_zero_is_a_stated_result(complete):
    rows = complete.assign(y=complete.aphids - complete.groupby("tray").aphids.transform("mean"))
    model, plain = fit("y ~ feed + (1 | tray)", rows), fit("y ~ feed", rows)
    assert model.singular_
    assert model.variance_components().std_dev[0] == model.icc_ == 0
    assert_allclose(model.effects().iloc[:, 1:], plain.effects().iloc[:, 1:], 1e-5)
    assert "'Intercept' by 'tray' is estimated at zero" in str(model.summary())
    assert model.compare(plain).p_value[0] == pytest.approx(1, abs=1e-4)


def test_a_redundant_column_is_a_stated_result(complete):
    rows = complete.assign(day=7 * complete.week + 1).query("feed != 'water' or buds == 'no'")
    model = fit("height ~ week + day + feed * buds + (1 | plant)", rows)
    assert model.redundant_ == ["day", "feed[T.water]:buds[T.yes]"]
    assert "Redundant, and left out: 'day'" in str(model.summary())
    assert model.effects().equals(model.effects().dropna())
    assert_allclose(
        model.predict(rows), fit(model.formula.replace("day +", ""), rows).predict(rows)
    )
    with pytest.warns(TandemfitWarning, match="could not be estimated"):
        assert np.isnan(model.predict(rows[:1].assign(feed="water", buds="yes"))).all()
    with pytest.raises(TandemfitError, match="'day' is redundant"):
        model.test("day")


@pytest.mark.parametrize("terms", ["(1 | plant) + (1 | plant:feed)", "tray + (1 | tray)"])
def test_variances_that_cannot_be_told_apart_are_a_notice(complete, terms):
    with pytest.warns(TandemfitWarning, match="cannot tell some of the variances apart"):
        fit(f"height ~ week + {terms}", complete)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_level_without_events_spoils_only_its_own_effect(growth, family):
    rows = growth.assign(y=((growth.buds == "yes") & (growth.feed != "water")) * 1)
    with pytest.warns(TandemfitWarning, match=r"no finite estimate of 'feed\[T.water\]':"):
        model = fit("y ~ week + feed + (1 | plant)", rows, family)
    without = fit(model.formula, rows[rows.feed != "water"], family)
    columns = ["estimate", "std_error"]
    assert_allclose(model.effects()[columns][:3], without.effects()[columns], 2e-3)


def test_the_icc_does_not_depend_on_the_scale_of_the_weights(field):
    formula = "height ~ dose + (1 | block)"
    one, other = (fit(formula, field.assign(w=field.sown * k), weights="w") for k in (1, 1e-3))
    assert one.icc_ == pytest.approx(other.icc_)
    constant = fit(formula, field.assign(w=30), weights="w")
    assert constant.variance_components().icc[0] == pytest.approx(fit(formula, field).icc_)


def test_a_missing_value_code_is_missing_unless_it_is_kept(trial):
    rows = trial.assign(baseline=trial.baseline.mask(trial.index < 4, -999))
    with pytest.warns(TandemfitWarning) as notices:
        model = fit("score ~ scale(baseline)", rows)
    assert "taken as missing. If it is real, write I(baseline)" in str(notices[0].message)
    assert_allclose(model.effects().estimate, fit(model.formula, rows[4:]).effects().estimate)
    with pytest.warns(TandemfitWarning, match="No prediction for 4 rows"):
        assert np.isnan(model.predict(rows)).sum() == 4
    assert fit("score ~ I(baseline)", rows).summary().to_dict()["rows"] == len(rows)


@pytest.mark.parametrize("days", [{0: -7}, {2: 14, 4: 42, 8: 98}])
def test_a_day_that_looks_like_a_code_stays(trial, days):
    with pytest.warns(TandemfitWarning, match="is read as a number"):
        model = fit("score ~ week", trial.assign(week=trial.week.replace(days)))
    assert model.summary().to_dict()["rows"] == len(trial)


def test_the_forms_of_a_hypothesis_agree(model):
    def found(hypothesis):
        return model.test(hypothesis).iloc[0, 1:].to_numpy(float)

    gap = found("week:feed[T.seaweed] - week:feed[T.water]")
    assert_allclose(found({"week:feed[T.seaweed]": 1, "week:feed[T.water]": -1}), gap)
    assert_allclose(found([0, 0, 0, 0, 1, -1]), gap)
    assert_allclose(found("`week:feed[T.seaweed]` == week:feed[T.water]"), gap)
    assert_allclose(found("week = 0")[:-1], model.effects().iloc[1, 1:].to_numpy(float))
    assert_allclose(found("2 * week = -1e-1")[3], found("week = -0.05")[3])
    both = found("feed")
    assert_allclose(found("feed[T.seaweed] = 0, feed[T.water] = 0"), both)
    assert_allclose(found(["feed", "feed[T.seaweed] - feed[T.water]"])[[3, 7]], both[[3, 7]])


@pytest.mark.parametrize(
    ("hypothesis", "message"),
    [
        ("weeks = 0", "no effect 'weeks'"),
        ("week * week = 0", "not a linear equation"),
        ("week = ", "not a linear equation"),
        ("week = 1, week = 2", "contradict"),
        ("week - week", "not all 0"),
        ("", "not a linear equation"),
        ("print('ran')", "no effect 'print'"),
        ([1, 2], "6 effects"),
        ({"month": 1}, "no effect 'month'"),
    ],
)
def test_a_bad_hypothesis_is_refused(model, hypothesis, message):
    with pytest.raises(TandemfitError, match=message):
        model.test(hypothesis)


def test_models_that_cannot_be_compared(model, complete):
    for other, message in [
        (fit("height ~ week + (1 | plant)", complete[1:]), "rows that are complete for both"),
        (fit("log(height) ~ week + (1 | plant)", complete), "different responses"),
        (model, "neither is a special case"),
        (MixedModel("height ~ week"), "not fitted"),
        ("height ~ week", "needs a fitted MixedModel"),
    ]:
        with pytest.raises(TandemfitError, match=message):
            model.compare(other)
    with pytest.warns(TandemfitWarning, match="only it uses 'aphids'"):
        model.compare(fit("height ~ aphids + (1 | plant)", complete))


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("height ~ week", {"family": "tweedie"}, "not 'tweedie'. Other families.*zero inflation"),
        ("height ~ week", {"correction": "kenward-roger"}, "Kenward-Roger's is not supported"),
        ("aphids ~ week", {"family": "gamma"}, "must be above 0"),
        ("feed ~ week", {"family": "ordinal"}, "order of the labels of 'feed' matters"),
        ("aphids ~ 0 + feed", {"family": "ordinal"}, "Keep the 1"),
        ("height ~ week", {"family": "ordinal"}, "ordered categories are over the limit"),
        ("aphids ~ ar1(week | plant)", {"family": "poisson"}, "is for Gaussian models"),
        ("height ~ ar1(week | tray)", {}, "'tray' 'A' has two rows at 'week' 0"),
        ("height ~ ar1(feed | plant)", {}, "order of the labels of 'feed' matters"),
        ("height ~ us(week | plant) + (1 | plant)", {}, "already gives each 'plant'"),
        ("height ~ ar1(week | plant) + (1 | buds)", {}, "changes within a level of 'plant'"),
        ("height ~ (1 | plant:week)", {"weights": "w"}, "Known sampling variances"),
        ("I(share + 0.01) ~ week", {"family": "binomial", "weights": "trials"}, "or rounded"),
        ("height ~ week", {"quadrature": 5}, "needs no quadrature"),
        ("buds ~ (week | plant)", {"family": "binomial", "quadrature": 5}, "single random effect"),
        ("height ~ week", {"family": "poisson"}, "'height' is 7.5 in row 0.*whole number"),
        ("I(-aphids) ~ week", {"family": "poisson"}, "is -1 in row 2"),
        ("aphids ~ week", {"family": "binomial"}, "0 or 1, one of two labels"),
        ("share ~ week", {"family": "binomial"}, "given as weights"),
        ("feed ~ week", {"family": "binomial"}, "two labels, and 'feed' has 3"),
        ("cbind(aphids, 1 - aphids) ~ week", {"family": "binomial"}, "cannot be negative"),
        ("I(0 * week) ~ feed", {}, "in every row"),
        ("I(2 * week) ~ week + (1 | plant)", {}, "reproduce the response exactly"),
        ("I(feed == 'water') ~ week + (1 | plant)", {}, "reproduce the response exactly"),
        ("height ~ (1 | plant:week)", {}, "a level for every row"),
        ("height ~ (1 | I(week > 9))", {}, "has one level"),
        ("height ~ (week + w | plant)", {}, "'w' is zero or a combination"),
        ("height ~ (C(aphids) + plant | tray)", {}, "over the limit"),
    ],
)
def test_bad_data_and_arguments_are_one_clear_error(complete, formula, options, message):
    with pytest.raises(TandemfitError, match=message):
        fit(formula, complete, **options)


def test_incomplete_and_weightless_rows_are_left_out_and_counted(growth):
    with pytest.warns(TandemfitWarning) as notices:
        model = fit("height ~ w + (1 | plant)", growth, weights="week")
    assert [str(notice.message) for notice in notices] == [
        "Left out: 11 rows with a missing value in 'height'.",
        f"Left out: {len(growth.dropna().query('week == 0'))} rows with no weight.",
    ]
    kept = fit(model.formula, growth.dropna().query("week > 0"), weights="week")
    assert model.effects().equals(kept.effects())


def test_the_summary_reads_like_a_table_in_a_paper(model):
    lines = [" ".join(line.split()) for line in str(model.summary()).splitlines()]
    assert lines[1] == "325 rows; 48 levels of plant; 8 levels of tray"
    assert "week:feed[T.water] -0.617 0.155 -0.931 to -0.304 44.5 -3.97 <0.001" in lines
    facts = json.loads(json.dumps(model.summary().to_dict(), allow_nan=False))
    assert facts["effects"] == model.effects().to_dict("records")


def test_an_odds_ratio_has_its_own_interval(growth):
    model = fit("buds ~ week + (1 | plant)", growth, "binomial", correction=None)
    found = model.effects().iloc[1]
    ratios = found[["ratio", "ratio_lower", "ratio_upper"]].to_numpy(float)
    assert_allclose(np.log(ratios), found[["estimate", "lower", "upper"]].to_numpy(float))
    lines = [" ".join(line.split()) for line in str(model.summary()).splitlines()]
    assert lines[3] == "term estimate std. error odds ratio 95% interval z p"
    assert "{:.3g} {:.3g} to {:.3g}".format(*ratios) in lines[5]


def test_labels_stay_text_in_a_summary(complete):
    rows = complete.assign(feed=complete.feed + "<b>\x1b[2J\n")
    summary = fit("height ~ feed + (1 | plant)", rows).summary()
    assert "\x1b" not in str(summary)
    assert "<b>" not in summary._repr_html_()


def test_quadrature_is_advised_where_laplace_is_far_off():
    rng = np.random.default_rng(0)
    g = np.arange(3000) // 2
    rows = pd.DataFrame({"g": g, "y": rng.logistic(size=3000) < 2 * rng.normal(size=1500)[g]})
    rough, exact = (fit("y ~ (1 | g)", rows, "binomial", quadrature=n) for n in (1, 15))
    assert rough.variance_components().std_dev[0] < 1.6
    assert exact.variance_components().std_dev[0] == pytest.approx(2, abs=0.2)
    assert ["quadrature=15" in str(model.summary()) for model in (rough, exact)] == [True, False]


def test_labels_that_look_alike_are_a_notice(complete):
    rows = complete.assign(tray=complete.tray.mask(complete.index == 0, "a"))
    with pytest.warns(TandemfitWarning, match="differ only in case"):
        fit("height ~ week + (1 | tray)", rows)
