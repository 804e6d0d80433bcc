import json

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from benchmarks.studies import FOLDER
from tandemfit import MixedModel, TandemfitError, TandemfitWarning


@pytest.fixture(scope="module")
def rows(complete):
    return complete.assign(x=np.sin(np.arange(len(complete))) + 2)


@pytest.mark.parametrize(
    "terms",
    [
        "week * feed * buds",
        "0 + feed + week",
        "feed / week - 1",
        "(week + x + buds) ** 2 - week:x",
        "log(x) + I(x ** 2 / 3) + np.sqrt(week) + center(x):scale(week)",
        "poly(x, 3) * buds",
        "C(feed, Treatment('water')) * x",
        "C(feed, contr.treatment(base='seaweed')) + C(week)",
        "C(feed, Sum) * buds",
    ],
)
def test_columns_and_their_names_are_formulaics(rows, terms):
    x = formulaic.model_matrix(terms, rows)
    model = MixedModel(f"height ~ {terms}").fit(rows)
    effects = model.effects()
    assert list(effects.term) == list(x.columns)
    coef, squares, *_ = np.linalg.lstsq(x, rows.height)
    assert_allclose(effects.estimate, coef, atol=1e-9)
    errors = np.sqrt(np.linalg.inv(x.T @ x).diagonal() * squares / (len(x) - len(coef)))
    assert_allclose(effects.std_error, errors)
    assert_allclose(effects.df, len(x) - len(coef))
    # A few rows are coded as they were among all, with the same levels, means and polynomials.
    assert_allclose(model.predict(rows[:3]), x[:3] @ coef)


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        ("I(x^2 + 1)", "I(1 + x * x)"),
        ("I(-x^2)", "I(0 - x * x)"),
        ("I(x > 2 & week < 3 | week == 6)", "I((x > 2) * (week < 3) + (week == 6))"),
        ("poly(x, 2, raw = TRUE)", "x + I(x**2)"),
        ("relevel(factor(feed), ref = 'water')", "C(feed, Treatment(reference='water'))"),
        ("as.factor(week)", "C(week)"),
        ("I(buds == 'yes')", "buds"),
        ("feed + week %in% feed", "feed / week"),
        ("(week + x)^2", "week * x"),
        ("log(Leaf.Area) + sqrt(yield) + `dry mass (g)`", "log(x) + sqrt(week) + aphids"),
        ("week + (1 | tray / feed)", "week + (1 | tray) + (1 | feed:tray)"),
        ("week + (week || plant)", "week + (1 | plant) + (0 + week | plant)"),
        ("week + (week - 1 | plant)", "(0 + week | plant) + week"),
        ("week + ((week + x)^1 | factor(tray))", "week + (1 + week + x | tray)"),
    ],
)
def test_rs_spellings(rows, spelled, plain):
    rows = rows.assign(**{"Leaf.Area": rows.x, "yield": rows.week, "dry mass (g)": rows.aphids})
    one, other = (MixedModel(f"height ~ {terms}").fit(rows) for terms in (spelled, plain))
    assert_allclose(one.effects().estimate, other.effects().estimate, atol=1e-5)
    assert one.aic_ == pytest.approx(other.aic_)


@pytest.mark.filterwarnings("ignore:'baseline' is")
@pytest.mark.parametrize(
    "fit",
    [*map(json.loads, (FOLDER / "lm.jsonl").read_text().splitlines())],
    ids=lambda fit: fit["terms"],
)
def test_a_formula_means_what_it_does_to_r(trial, fit):
    """The figures are those of R 4.2's lm, with predictions beyond the fitted range."""
    model = MixedModel(f"score ~ {fit['terms']}").fit(trial)
    assert_allclose(np.sort(model.effects().estimate), fit["estimates"], 1e-6)
    assert_allclose(
        model.predict(trial.iloc[[0, 59]].assign(baseline=[8, 33])), fit["beyond"], 1e-6
    )


@pytest.mark.parametrize("kind", [bool, "boolean", object])
def test_truth_values_are_labels_in_random_terms_too(trial, kind):
    rows = trial.assign(late=(trial.week > 2).astype(kind), text=(trial.week > 2).map("t{}".format))
    one, other = (MixedModel(f"score ~ {x} + (0 + {x} | site)").fit(rows) for x in ("late", "text"))
    assert one.log_likelihood_ == pytest.approx(other.log_likelihood_)
    assert list(one.effects().term) == ["Intercept", "late"]
    assert list(one.variance_components().term[:2]) == ["late[False]", "late[True]"]
    assert_allclose(one.predict(rows.assign(late=(trial.week > 2) * 1)), other.predict(rows))


def test_a_response_may_be_arithmetic(trial):
    one = MixedModel("score - baseline ~ arm").fit(trial)
    other = MixedModel("score ~ arm + offset(baseline)").fit(trial)
    assert_allclose(one.effects().estimate, other.effects().estimate)


def test_dates_as_text_are_not_taken_for_labels(trial):
    rows = trial.assign(day=[f"2024-03-{day:02}" for day in trial.days])
    with pytest.raises(TandemfitError, match="'day' holds dates"):
        MixedModel("score ~ day").fit(rows)
    assert len(MixedModel("score ~ C(day)").fit(rows).effects()) == 20


def test_levels_sort_by_code_point_unless_their_type_orders_them(rows):
    def names(frame):
        return list(MixedModel("height ~ feed").fit(frame).effects().term[1:])

    assert names(rows.replace("water", "Water")) == ["feed[T.compost]", "feed[T.seaweed]"]
    order = ["water", "unused", "seaweed", "compost"]
    ordered = rows.assign(feed=pd.Categorical(rows.feed, order))
    enum = pl.DataFrame({"height": rows.height.to_numpy(), "feed": pl.Series(list(rows.feed))})
    enum = enum.cast({"feed": pl.Enum(order)})
    assert names(ordered) == names(enum) == ["feed[T.seaweed]", "feed[T.compost]"]


def test_numbers_held_as_text_are_labels_and_that_is_said(rows):
    with pytest.warns(TandemfitWarning, match=r"numbers as text.*I\(x\)"):
        MixedModel("height ~ x").fit(rows.assign(x=(10 * rows.x).astype(int).astype(str)))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("height ~ s(week, 3)", "function 's' is not supported"),
        ("height ~ bs(week, 2)", "df of at least 3"),
        ("height ~ ns(week, knots=c(3, 6))", "between 0 and 6, and not at either"),
        ("height ~ week + ar1(week + 0 | plant)", r"form ar1\(time . subject\)"),
        ("height ~ week + cs(week | plant)", "structure 'cs' is not supported"),
        ("height ~ week:us(week | plant)", "term of its own"),
        ("height ~ us(week | plant) + ar1(week | plant)", "one residual structure"),
        ("height ~ C(week, contr.treatment(3))", "has 7 levels, and its contrasts are for 3"),
        ("height ~ relevel(feed, ref=4)", "in place 4"),
        ("height ~ factor(feed, levels=c('watr', 'compost'))", "level 'watr' .* not in the data"),
        ("height ~ factor(feed, labels=c(1, 2, 3))", "labels= in factor"),
        ("height ~ 1:week", "a variable on each side"),
        ("height ~ C(feed, Helmert)", "contrasts 'Helmert' are not supported"),
        ("height ~ log(x, 2)", r"The form is log\(x\)"),
        ("height ~ .", "not supported"),
        ("height ~ 0 + (1 | plant)", "no fixed effect"),
        ("height ~ week | plant", "needs brackets"),
        ("height ~ week * (1 | plant)", "not multiplied"),
        ("height ~ (1 | plant | tray)", "a random term has the form"),
        ("height ~ ((1 | plant) | tray)", "a random term has the form"),
        ("height ~ (week | 1)", "a random term has the form"),
        ("height ~ (1 | )", "a random term has the form"),
        ("height ~ (1 | plant", "needs brackets"),
        ("height ~ week +", "cannot be read"),
        ("height ~ dry mass", "backticks"),
        ("height ~ 2 * week", "cannot be read"),
        ("height ~ week:offset(x)", "term of its own"),
        ("height ~ log(poly(x, 2))", "several columns"),
        ("height ~ poly(x, 1000)", "1 to 20"),
        ("height ~ poly(week, 7)", "8 different values"),
        ("height ~ height + week", "both sides"),
        ("week + (1 | plant)", "one ~"),
        ("cbind(aphids, week) ~ x", "needs family='binomial'"),
        ("height ~ wek", "Did you mean 'week'"),
        ("height ~ log(week)", r"'log\(week\)' is infinite in row 0"),
        ("height ~ log(feed)", "needs numbers from column 'feed'"),
        ("feed ~ week", "needs numbers from column 'feed'"),
        ("height ~ C(feed, Treatment('rain'))", "reference level 'rain'.*'compost'"),
        ("height ~ C(x):plant", "over the limit.*random term"),
        (f"height ~ ({' + '.join('abcdefghijklmnopqrst')})^40", "over the limit"),
        ("height ~ I(9**9**9**9)", "infinite"),
        ("height ~ " + "x + " * 2000 + "x", "over the limit"),
        ("height ~ " + "(" * 900 + "x +" + ")" * 900, "cannot be read"),
        ("height ~ I(" + "-" * 3000 + "x)", "cannot be read|too long"),
        (None, "must be text"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_not_supported_is_refused_by_name(rows, formula, message):
    with pytest.raises(TandemfitError, match=message):
        MixedModel(formula).fit(rows)


@pytest.mark.parametrize(
    "term",
    [
        "open('ran', 'w')",
        "{open('ran', 'w')}",
        "I(open('ran', 'w'))",
        "np.save('ran', x)",
        "x.to_csv('ran')",
        "I(x).to_csv('ran')",
        "C(feed, Treatment(open('ran', 'w')))",
        "poly(x, open('ran', 'w'))",
        "I([open('ran', 'w') for x in x])",
        "I((lambda: open('ran', 'w'))())",
        'I(f\'{open("ran", "w")}\')',
        "I(x[0])",
        "log(**x)",
        "(1 | open('ran', 'w'))",
        "offset(open('ran', 'w'))",
    ],
)
def test_a_formula_runs_no_code(rows, term, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TandemfitError):
        MixedModel(f"height ~ week + {term}").fit(rows)
    assert not list(tmp_path.iterdir())
