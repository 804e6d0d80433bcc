import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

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
        MixedModel("height ~ x").fit(rows.assign(x=rows.x.round(1).astype(str)))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("height ~ bs(week, 3)", "function 'bs' is not supported"),
        ("height ~ week + ar1(week + 0 | plant)", "function 'ar1' is not supported"),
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
        ("height + x ~ week", "one response"),
        ("height ~ height + week", "both sides"),
        ("week + (1 | plant)", "one ~"),
        ("cbind(aphids, week) ~ x", "needs family='binomial'"),
        ("height ~ wek", "Did you mean 'week'"),
        ("height ~ log(week)", r"'log\(week\)' is infinite in row 0"),
        ("height ~ log(feed)", "needs numbers from column 'feed'"),
        ("feed ~ week", "needs numbers from column 'feed'"),
        ("height ~ C(feed, Treatment('rain'))", "reference level 'rain'.*'compost'"),
        ("height ~ C(x):plant", "over the limit.*random term"),
        ("height ~ (week + x + feed + buds)^40", "over the limit"),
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
