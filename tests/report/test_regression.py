import re
import warnings

import matplotlib
import numpy as np
import pytest

import tandemfit
from tandemfit import (
    CovarianceRidge,
    MixedModel,
    SharedRidge,
    SubspaceRegressor,
    TandemfitError,
    TandemRegressor,
)
from tandemfit._models.results.effects import main_effects
from tandemfit.report import _tables, write_report

pytestmark = pytest.mark.filterwarnings("error")

SHARING = [
    "Which features matter most",
    "How far coefficients shrink",
    "Which tasks are alike",
    "How much to share",
    "What more data would bring",
]
RESIDUALS = ["Against the prediction", "Their distribution"]


@pytest.fixture(scope="module")
def rows(make_rows):
    return make_rows([f"s{number:02}" for number in range(30)])


@pytest.fixture(scope="module")
def model(rows):
    return SharedRidge(task="store").fit(rows, "sales")


def test_the_page_says_what_the_summary_found(report, model, rows):
    page = report(model, data=rows, notes=["The separator is ';'."])
    facts = model.summary().to_dict()
    assert page.sections == ["effects", "tasks", "sharing", "residuals", "input", "model"]
    assert list(page.images) == SHARING + RESIDUALS
    assert f"Expect an error of about {facts['error'] ** 0.5:.3g} in sales." in page.text
    assert f"with no rows yet, expect {model.risk_.new_task**0.5:.3g} in sales." in page.text
    assert "Sharing pays." in page.text
    assert f"{facts['pooled']['gain']:.0%} lower than with one pooled model" in page.text
    assert f"{facts['separate']['gain']:.0%} lower than with a separate model" in page.text
    assert "The separator is ';'." in page.text
    labels, _, errors, *_ = page.grids[0]["cells"]
    assert labels == model.tasks_.tolist()
    np.testing.assert_allclose(np.array(errors, float), np.sqrt(model.risk_.test), atol=0.005)


def test_it_opens_with_the_effects_in_the_users_units(report, make_rows):
    rows = make_rows([f"s{number:02}" for number in range(30)], 20)
    rng = np.random.default_rng(1)
    rows = rows.assign(
        a=1000 * rows.a, kind=rng.choice(list("xxxy"), 600), idle=rng.normal(size=600)
    )
    rows = rows.assign(sales=rows.sales + 5 * (rows.kind == "y"))
    model = TandemRegressor(task="store").fit(rows, "sales")
    mixed = MixedModel("sales ~ a + b + c + kind + idle + (a + b + c || store)").fit(rows).effects()
    found, half = main_effects(model._fitted, 95), (mixed.upper - mixed.estimate)[1:]
    np.testing.assert_allclose((found.estimate[:, 0] - mixed.estimate[1:]) / half, 0, atol=0.35)
    np.testing.assert_allclose(found.half[:, 0], half, rtol=0.2)
    np.testing.assert_allclose(found.spread[1:3], 0.4, atol=0.12)

    opening = report(model).text.partition("Expect an error")[0]
    assert f"With kind y rather than x: +{found.estimate[3, 0]:.2f} in sales. The 95%" in opening
    assert opening.count("With ") + opening.count("Per ") == 3
    assert "idle" not in opening
    assert f"per 100 units of a +{100 * found.estimate[0, 0]:.3f}" in report(model).text


def test_a_logged_target_changes_by_a_share_and_noise_has_no_effects(report, rows):
    prices = rows.assign(a=np.exp(rows.a), sales=np.exp(rows.sales))
    model = SharedRidge(task="store", log=["a", "sales"]).fit(prices, "sales")
    change = 100 * (1.1 ** model.coef_[:, 0].mean() - 1)
    assert f"Per 10% increase in a: +{change:.1f}% in sales." in report(model).text
    noise = rows.assign(sales=np.random.default_rng(1).normal(size=len(rows)))
    page = report(SharedRidge(task="store").fit(noise, "sales"))
    assert "No single feature has a clear effect." in page.text
    assert "Which tasks are alike" not in page.images
    assert "too few rows to show which of them are most alike" in page.text


def test_a_curve_is_told_from_its_lowest_point_to_its_highest(report, rows):
    bent = rows.assign(sales=rows.sales - rows.a + 6 * np.tanh(3 * rows.a))
    page = report(SharedRidge(task="store", curves=["a"]).fit(bent, "sales"))
    size = re.search(r"With a \S+ rather than -\S+: \+(\S+) in sales. The 95% band", page.text)
    assert float(size[1]) == pytest.approx(12, abs=1.5)
    assert "Per unit of b" in page.text


def test_coverage_is_judged_only_on_rows_that_were_not_fitted(report, model, rows):
    assert "Rows that were fitted flatter them" in report(model, data=rows).text
    noisy = rows.assign(sales=rows.sales + np.random.default_rng(1).normal(size=len(rows)))[1:]
    assert "so they are too narrow here" in report(model, data=noisy).text
    assert "so they are wider than needed here" in report(model, data=rows[1:]).text


def test_a_loaded_model_needs_no_rows(report, model, tmp_path):
    model.save(tmp_path / "model.npz")
    page = report(tandemfit.load(tmp_path / "model.npz"), title="Stores")
    assert list(page.images) == SHARING
    assert page.text.startswith("Stores")
    assert page.grids[0]["cells"][0] == model.tasks_.tolist()


def test_losers_are_named_and_a_bad_fit_is_not_praised(report, make_rows):
    rows = make_rows(["a", "b", "c", "d", "odd"], 60, spread=0)
    rows.loc[rows.store == "odd", "sales"] *= -1
    model = SharedRidge(task="store", alpha_task=1e4).fit(rows, "sales")
    page = report(model)
    assert "A separate model per task does better." in page.text
    assert "Those that lose are odd, " in page.text
    assert page.grids[0]["cells"][-1] == model.summary()["sharing"].tolist()


def test_outlier_tasks_are_named_and_marked(report, make_rows):
    rows = make_rows([*"abcdefghijk", "odd"], 30, spread=0.1)
    rows.loc[rows.store == "odd", "sales"] -= 20 * rows.a
    page = report(TandemRegressor(task="store").fit(rows, "sales"))
    assert "1 task is an outlier: odd." in page.text
    assert page.grids[0]["cells"][-1] == [""] * 11 + ["outlier"]


def test_users_text_stays_text_whatever_their_plot_settings(report, make_rows):
    labels = ["<script>alert(1)</script>", "$x$", r"$\bad{$", "a&b", "東京", "<!--"]
    rows = make_rows(labels).rename(columns={"a": "$a_1$", "b": "<b>", "sales": "$<i>$"})
    model = SharedRidge(task="store").fit(rows, "$<i>$")
    with matplotlib.rc_context({"text.usetex": True}):
        page = report(model, data=rows, images=True, title="<u>", notes="<em>")
    assert sorted(page.grids[0]["cells"][0]) == sorted(labels)
    assert all(text in page.text for text in [*labels, "<b>", "$<i>$", "<u>", "<em>"])
    assert not {tag for tag, _ in page.tags} & {"b", "i", "u", "em"}
    assert sum(tag == "script" and not attrs for tag, attrs in page.tags) == 1
    assert set(labels[1:]) <= set(page.images["Which tasks are alike"])
    assert {"$a_1$", "<b>"} <= set(page.images["How far coefficients shrink"])
    assert "predicted $<i>$" in page.images["Against the prediction"]
    links = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    assert all(link.startswith(("data:", "#")) for link in links)


def test_groups_several_targets_and_logarithms(report, make_rows):
    rows = make_rows(list("abcdef"))
    rows = rows.assign(price=np.exp(rows.sales / 10), region=np.where(rows.store < "d", "N", "S"))
    model = CovarianceRidge(task="store", share_within="region", log="price")
    page = report(model.fit(rows, ["sales", "price"]), data=rows)
    share = np.expm1(model.summary().to_dict()["error_by_target"][1] ** 0.5)
    assert f"in sales and {share:.0%} in price." in page.text
    assert page.grids[0]["cells"][1] == list("NNNSSS")
    assert {"Their distribution: sales", "How far coefficients shrink: price"} <= set(page.images)


def test_a_subspace_model_on_arrays_shows_its_angles(report, rows):
    X = np.column_stack([np.repeat(np.arange(30), 12), rows[list("abc")]])
    y = rows.sales.to_numpy()
    page = report(SubspaceRegressor(task=0, rank=1).fit(X, y), data=X, y=y)
    assert list(page.images) == [*SHARING, "Which tasks fit the shared subspace", *RESIDUALS]


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda rows: rows.assign(store="only"), "There is one task"),
        (lambda rows: rows.assign(a=1, b=2, c=3), "No feature varies"),
        (lambda rows: rows[["store", "sales"]], "No feature varies"),
        (lambda rows: rows.assign(sales=3.0), "fits its rows exactly"),
        (lambda rows: rows.iloc[::12], "no slopes to compare"),
        (lambda rows: rows.iloc[:1], "too few rows"),
    ],
    ids=["one task", "flat features", "no features", "flat target", "a row each", "one row"],
)
def test_what_cannot_be_shown_is_explained(report, rows, change, says):
    rows = change(rows.iloc[:60])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tandemfit.TandemfitWarning)
        model = SharedRidge(task="store").fit(rows, "sales")
    page = report(model, data=rows)
    assert says in page.text
    assert not {"nan", "nan%", "None"} & set(page.text.replace(".", " ").split())


def test_ten_thousand_tasks_make_a_small_page(report, make_rows, tmp_path):
    rows = make_rows(
        [f"<{number:05}> of a chain with a long name & more" for number in range(10**4)], 3
    )
    rows = rows.drop(columns=["b", "c"])
    page = report(SharedRidge(task="store").fit(rows, "sales"), data=rows, images=True)
    assert len(page.grids[0]["cells"][0]) == 10_000
    assert (tmp_path / "report.html").stat().st_size < 5e6
    assert len(page.tags) < 1000


def test_a_table_that_is_cut_keeps_the_rows_that_stand_out(monkeypatch):
    monkeypatch.setattr(_tables, "MOST_ROWS", 3)
    size = np.array([1.0, 5, 2, 4, 3])
    columns = [_tables.Column("", list("abcde"), kind="label")]
    grid = _tables.sortable(columns, "tasks", size, keep=size == 1)
    assert grid.cells == [["b", "d", "a"]]
    assert grid.note.startswith("Of the 5 tasks, the table holds 3")


def test_mistakes_are_named_and_leave_the_old_page(model, rows, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    for mistake, message in [
        (lambda: write_report("model.npz", path), "tandemfit.load"),
        (lambda: write_report(model, path, data=rows.drop(columns="sales")), "'sales'"),
        (lambda: write_report(model, path, y=rows.sales), "data="),
        (lambda: write_report(model, path, future=rows), "for forecasters"),
        (lambda: write_report(model, tmp_path / "no" / "page.html"), "no folder"),
    ]:
        with pytest.raises(TandemfitError, match=message):
            mistake()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(path.name, "old")]
