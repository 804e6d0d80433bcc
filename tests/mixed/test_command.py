import io
import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import MixedModel

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


@pytest.fixture(autouse=True)
def folder(growth, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    growth.to_csv("growth.csv", index=False)


def test_the_command_gives_the_classs_figures(cli, model):
    smaller = "height ~ week + feed + (week | plant) + (1 | tray)"
    words = "mixed", "growth.csv", "--formula", model.formula, "--compare", smaller
    words += "--test", "week:feed", "--test", "week = 2"
    printed = cli(*words, "--effects", "e.csv", "--level-effects", "l.csv")
    assert "Left out: 11 rows" in printed.stderr
    assert "Test of week:feed: F(2, 44.6) = 8.04, p = 0.001." in printed.stdout
    assert f"against {smaller}: chi-square(2) = 14.7, p < 0.001." in printed.stdout
    pd.testing.assert_frame_equal(pd.read_csv("e.csv"), model.effects(), rtol=1e-4)
    pd.testing.assert_frame_equal(pd.read_csv("l.csv"), model.level_effects(), atol=1e-4)
    facts = json.loads(cli(*words, "--json", "--level", "80").stdout)
    assert_allclose([row["lower"] for row in facts["effects"]], model.effects(80).lower, 1e-4)
    assert [test["constraints"] for test in facts["tests"]] == [2, 1]
    assert facts["comparison"]["df"] == 2


def test_a_saved_model_predicts_and_is_inspected(cli, growth):
    formula = "buds ~ C(week) + log(w) * feed + (1 | plant)"
    words = "mixed", "growth.csv", "--formula", formula, "--family", "binomial"
    printed = cli(*words, "--quadrature", "5", "-o", "model.npz").stdout
    assert cli("inspect", "model.npz").stdout == printed
    model = MixedModel(formula, "binomial", quadrature=5).fit(growth)
    new = growth[::40].assign(plant=["new", *growth.plant[40::40]])
    new.to_csv("new.csv", index=False)
    found = pd.read_csv(io.StringIO(cli("predict", "model.npz", "new.csv").stdout))
    assert_allclose(found.prediction, model.predict(new), 1e-5)
    assert found.unseen_level.tolist() == [True] + [False] * 8
    new.drop(columns="plant").to_csv("new.csv", index=False)
    found = json.loads(cli("predict", "model.npz", "new.csv", "--population", "--json").stdout)
    assert_allclose([row["prediction"] for row in found], model.predict(new, population=True), 1e-5)
    assert "takes --level" in cli("predict", "model.npz", "new.csv", "--explain", status=2).stderr
    assert "holds a mixed model" in cli("coef", "model.npz", status=2).stderr


def test_the_smaller_model_gets_the_larger_ones_rows(cli):
    words = "--formula", "aphids ~ height + (1 | plant)", "--compare", "aphids ~ (1 | plant)"
    assert "chi-square(1)" in cli("mixed", "growth.csv", "--family", "poisson", *words).stdout


def test_a_file_from_r_with_missing_labels_and_a_code(cli, growth):
    rows = growth.assign(dose=growth.week % 3 * 5 + 2, land=growth.tray.map("N{}".format))
    rows = rows.astype(object).dropna().reset_index(drop=True)
    rows.loc[0, "feed"] = rows.loc[1, "plant"] = rows.loc[2, "dose"] = None
    rows.loc[3, "aphids"] = -999
    rows.to_csv("r.csv", na_rep="NA", index_label="")
    formula = "height ~ feed + C(dose) + aphids + (1 | plant) + (1 | land)"
    assert "--missing-value 'plant=NA'" in cli("mixed", "r.csv", "--formula", formula).stderr
    printed = cli("mixed", "r.csv", "--formula", formula, "--json", "--missing-value", "plant=NA")
    assert "-999 occurs 1 time in 'aphids'" in printed.stderr
    facts = json.loads(printed.stdout)
    assert (facts["rows"], facts["groups"]) == (len(rows) - 4, {"plant": 48, "land": 8})
    assert [row["term"] for row in facts["effects"]][3:5] == ["C(dose)[T.7]", "C(dose)[T.12]"]

    cli("mixed", "r.csv", "--formula", formula, "--missing-value", "-999", "-o", "model.npz")
    found = pd.read_csv(io.StringIO(cli("predict", "model.npz", "r.csv").stdout))
    assert found.prediction.isna()[:5].tolist() == [True, False, True, True, False]


def test_a_study_is_finished_by_flags(cli, model, growth):
    words = "mixed", "growth.csv", "--formula", model.formula, "--anova", "--means", "feed"
    words += "--pairs", "feed", "--by", "week", "--at", "week=0,6", "--test", "feed"
    printed = cli(*words, "--residuals", "r.csv").stdout
    lines = [" ".join(line.split()) for line in printed.splitlines()]
    assert {
        *("week:feed 2 44.6 8.04 0.001", "feed is tested where week is 0."),
        "water 6 17.162 0.774 15.604 to 18.719 46.7",
        "6 compost - water 3.75 1.07 1.16 to 6.34 44.3 3.51 0.003",
        "Test of feed, where week is 0: F(2, 38.6) = 1.71, p = 0.194.",
    } < set(lines)
    assert_allclose(pd.read_csv("r.csv").response, model.residuals(growth), atol=1e-4)
    facts = json.loads(cli(*words, "--adjust", "none", "--json").stdout)
    expected = model.pairs("feed", "week", None, at={"week": [0, 6]})
    pd.testing.assert_frame_equal(pd.DataFrame(facts["pairs"][0]), expected, rtol=1e-4)
    assert (len(facts["anova"]), len(facts["means"][0])) == (3, 6)


@pytest.mark.parametrize(
    ("formula", "family", "weights"),
    [
        ("score ~ smoker:week + us(visit | patient)", "gaussian", "days"),
        ("cbind(fits, days - fits) ~ arm + (1 | patient)", "binomial", None),
        ("factor(grade, levels=c('lo', 'mid', 'hi')) ~ arm + (1 | site)", "ordinal", None),
    ],
)
def test_a_saved_model_gives_intervals(cli, trial, formula, family, weights):
    rows = trial.assign(grade=trial.pain.map({1: "lo", 2: "mid", 3: "mid", 4: "hi", 5: "hi"}))
    rows.to_csv("rows.csv", index=False)
    options = ["--family", family, "--correction", "none", *["--weights", weights] * bool(weights)]
    cli("mixed", "rows.csv", "--formula", formula, *options, "-o", "model.npz")
    found = pd.read_csv(
        io.StringIO(cli("predict", "model.npz", "rows.csv", "--level", "60").stdout)
    )
    model = MixedModel(formula, family, weights=weights, correction=None).fit(rows)
    for side, expected in zip(("lo", "hi"), model.predict_interval(rows, 60), strict=True):
        own = found[f"prediction-{side}-60"].to_numpy()
        assert (own == expected).all() if family == "ordinal" else np.allclose(own, expected)
    if family == "ordinal":
        assert_allclose(found.filter(like="probability-"), model.predict(rows), 1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--formula", "height ~ s(week)"], "'s' is not supported"),
        (["--formula", "aphids ~ week", "--family", "zip"], "not 'zip'. Other families"),
        (["--formula", "height ~ week", "--correction", "kr"], "Kenward-Roger's is not supported"),
        (["--formula", "height ~ feed", "--by", "feed"], "need --means or --pairs"),
        (["--formula", "height ~ feed", "--means", "feed", "--at", "6"], "such as week=0,6"),
        (["--formula", "height ~ weeks"], "Did you mean 'week'"),
        (["--formula", "height ~ log(week)"], "infinite in growth.csv"),
        (["--formula", "height ~ week", "--effects", "growth.csv"], "would destroy"),
        (["--formula", "height ~ week", "-o", "a.csv", "--effects", "a.csv"], "would destroy"),
        (["--formula", "height ~ week", "--test", "month"], "no effect 'month'"),
    ],
)
def test_a_mistake_is_one_message(cli, words, message):
    assert message in cli("mixed", "growth.csv", *words, status=2).stderr
