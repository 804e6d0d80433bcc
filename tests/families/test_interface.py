"""What users do with a model of classes or counts."""

import json
import pickle
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, mean_poisson_deviance
from sklearn.utils.estimator_checks import parametrize_with_checks

from tandemfit import (
    TandemClassifier,
    TandemfitError,
    TandemfitWarning,
    TandemRegressor,
    load,
    plot,
    theory,
)
from tandemfit.report import write_report

FIXTURES = Path(__file__).parents[1] / "fixtures" / "models"


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@parametrize_with_checks([TandemClassifier()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "labels",
    [[False, True], [-1, 7], [1.0, 2.0], ["N", "Y"], np.array(["2020", "2021"], "datetime64[D]")],
    ids=str,
)
def test_labels_are_of_any_type(draw, labels, tmp_path):
    X, targets = draw(10)
    y = np.asarray(labels)[(targets["answer"] == "yes") * 1]
    model = TandemClassifier(task="task").fit(X, y.tolist() if y.dtype.kind == "U" else y)
    model.save(tmp_path / "model.npz")
    assert_array_equal(load(tmp_path / "model.npz").classes_, labels)
    assert model.score(X, y) == np.mean(model.predict(X) == y) > 0.65


def test_saved_models_predict_as_they_did(fitted, data, means):
    copy = pickle.loads(pickle.dumps(fitted))
    assert_allclose(means(copy, data[0]), means(fitted, data[0]), rtol=1e-9)
    assert str(copy.summary()) == str(fitted.summary())


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_files_of_format_2_open():
    """Never save these fixtures again."""
    pinned = json.loads((FIXTURES / "outcomes-2.json").read_text())
    rows, classes, counts = (
        pd.DataFrame(pinned["rows"]),
        *(load(FIXTURES / f"{name}-2.npz") for name in ("classes", "counts")),
    )
    assert_allclose(classes.predict_proba(rows), pinned["probabilities"], rtol=1e-7)
    assert_allclose(counts.predict(rows), pinned["means"], rtol=1e-7)
    assert_array_equal(counts.predict_interval(rows, 80), pinned["interval"])


def test_adapt_fits_new_tasks_as_a_full_fit_would(make, data, means):
    make = partial(make, curves=False)  # fits to other rows may choose other curves
    fitted = make().fit(*data)
    (X, y), new = data, data[0]["task"] >= 37
    old = pickle.loads(pickle.dumps(make(keep_data=True).fit(X[~new], y[~new])))
    grown = old.adapt(X[new], y[new])
    assert_allclose(means(grown, X[~new]), means(old, X[~new]), rtol=1e-9)
    assert_allclose(means(grown, X[new]), means(fitted, X[new]), rtol=0.2, atol=0.04)
    first = new & (np.arange(len(y)) % 2 == 0)
    with pytest.warns(TandemfitWarning, match="update of 3 tasks is approximate"):
        halves = old.adapt(X[first], y[first]).adapt(
            X[new & ~first], y[new & ~first], existing="update"
        )
    assert_allclose(means(halves, X[new]), means(grown, X[new]), rtol=0.1, atol=0.03)
    assert np.isfinite(halves.risk_.test).all()


def test_adapt_gives_new_levels_their_intercepts(make, data, target):
    X, y = data[0].assign(rater=np.arange(len(data[1])) % 7), data[1]
    y = y.where(X["rater"] % 3 != 0, y.max())
    new = X["task"] >= 35
    model = make(random_intercepts="rater").fit(X[~new], y[~new])
    levels = model.adapt(X[new].assign(rater=X["rater"] + 7), y[new]).level_effects().tail(14)
    assert_allclose(levels["estimate"][:7], model.level_effects()["estimate"].tail(7))
    assert np.corrcoef(levels["estimate"][:7], levels["estimate"][7:])[0, 1] > 0.8


def test_evaluate_gives_the_familys_loss_and_calibration(draw, target, data, fitted, means):
    X, y = (X := draw(seed=1))[0], X[1][target]
    facts, found = fitted.evaluate(X, y).to_dict(), means(fitted, X)
    score = mean_poisson_deviance if target == "claims" else log_loss
    assert facts["error"] == pytest.approx(score(y, found))
    curve = facts["by_target"][0]["calibration"][-1]
    assert np.mean(curve["predicted"]) == pytest.approx(found.reshape(len(y), -1)[:, -1].mean())
    assert np.mean(curve["observed"]) == pytest.approx(
        np.mean(y if target == "claims" else y == y.max())
    )
    with pytest.warns(TandemfitWarning, match="the rows that the model was fitted on"):
        assert facts["loss"] in str(fitted.evaluate(*data))


def test_the_table_has_ratios_and_clustered_errors(make, data, fitted, target):
    table, ratio = fitted.coef_table(), "rate_ratio" if target == "claims" else "odds_ratio"
    assert_allclose(table[[ratio, f"{ratio}_lower"]], np.exp(table[["estimate", "lower"]]))
    assert ("class" in table) == (target == "kind")
    if target != "kind":
        slopes = table[table["feature"] == "a"]
        assert ((slopes["lower"] < 0.8) & (slopes["upper"] > 0.8)).mean() > 0.8
    # Four near copies of each row hold no more information, which only clusters can know.
    X, y = (pd.concat([part] * 4) for part in data)
    X["a"] += np.linspace(0, 1e-3, len(X))
    model = make(cluster="row").fit(X.assign(row=X.index), y)
    errors = [model.coef_table(cluster=own)["std_error"] for own in (None, False)]
    assert np.median(errors[0] / errors[1]) > 1.15


def test_explanations_sum_to_the_link(fitted, data, target):
    X = data[0].head()
    link = np.log(fitted.predict(X)) if target == "claims" else fitted.decision_function(X)
    parts = fitted.explain(X)
    total = parts.T.groupby(level=0).sum().T if target == "kind" else parts.sum(axis=1)
    assert_allclose(total, link, atol=1e-9)


def test_the_report_shows_calibration(fitted, data, tmp_path):
    write_report(fitted, tmp_path / "page.html", data=data[0], y=data[1])
    page = (tmp_path / "page.html").read_text()
    assert "show no bias" in page
    assert "On held-out rows" in page
    assert "squared" not in page


def test_what_needs_squared_loss_or_no_rows_is_refused(fitted, data):
    assert not hasattr(fitted, "partial_fit")
    for call, reason in [
        (lambda: fitted.partial_fit(*data), "weighs the rows again"),
        (lambda: theory.plan(fitted), "risk theory is for squared loss"),
        (lambda: plot.residuals(fitted, *data), "see calibration"),
    ]:
        with pytest.raises(TandemfitError, match=reason):
            call()


def test_bad_input_names_the_row_or_the_cause(draw):
    X, targets = draw(5)
    counts, spoiled = TandemRegressor(task="task", family="poisson", exposure="years"), X.index == 3
    classifier = TandemClassifier(task="task")
    for model, table, y, reason in [
        (counts, X, targets["claims"].mask(spoiled, -1), "holds -1 in row 3"),
        (counts, X.assign(years=X["years"] * ~spoiled), targets["claims"], "'years' is 0 in row 3"),
        (classifier, X, np.full(len(X), "no"), "only one class, 'no'"),
        (classifier, X, X["a"].to_numpy(), "is continuous"),
        (TandemRegressor(), X, targets["answer"], "use TandemClassifier"),
        (TandemRegressor(exposure="years"), X, targets["claims"], "needs family='poisson'"),
        (
            TandemRegressor(family="poisson", log="claims"),
            X,
            targets["claims"],
            "Log only features",
        ),
    ]:
        with pytest.raises(TandemfitError, match=reason):
            model.fit(table, y)
    with pytest.raises(TandemfitError, match=r"class in row 3 .* has not seen"):
        classifier.fit(X, targets["answer"]).evaluate(X, targets["answer"].mask(spoiled, "maybe"))


def test_a_gaussian_fit_says_what_the_target_plainly_is(draw):
    X, targets = draw(10)
    for y, advice in (
        (targets["answer"] == "yes", "TandemClassifier"),
        (targets["claims"], "poisson"),
    ):
        with pytest.warns(TandemfitWarning, match=advice):
            TandemRegressor(task="task").fit(X, y)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_the_commands_give_what_the_library_gives(cli, data, target, fitted, means, tmp_path):
    table, model, output = (tmp_path / name for name in ("rows.csv", "model.npz", "out.csv"))
    data[0].assign(y=data[1]).to_csv(table, index=False)
    flags = ["poisson", "--exposure", "years"] if target == "claims" else ["binomial"]
    cli("fit", table, "--task", "task", "--target", "y", "--family", *flags, "-o", model)
    cli("predict", model, table, "-o", output)
    names = [f"probability-{label}" for label in getattr(fitted, "classes_", ())] or "prediction"
    assert_allclose(pd.read_csv(output)[names], means(fitted, data[0]), rtol=1e-6)
    assert json.loads(cli("evaluate", model, table, "--json").stdout)["loss"] == fitted.risk_.loss
    assert "squared loss" in cli("plan", model, status=2).output
    if target != "claims":
        assert "--family binomial" in cli("fit", table, "--target", "y", status=2).output
