"""Labels read as contrasts, and features are ranked by what they contribute."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import SharedRidge, TandemClassifier, TandemRegressor, load

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


@pytest.fixture(scope="module")
def houses():
    """The area is the sum of two floors, and a pool is rare but dear."""
    rng, n = np.random.default_rng(0), 1200
    rows = pd.DataFrame(rng.normal(size=(n, 5)), columns=["lower", "upper", "age", "u", "v"])
    rows = rows.assign(
        town=np.arange(n) % 12,
        week=rng.integers(40, size=n),
        area=rows["lower"] + rows["upper"],
        pool=np.where(np.arange(n) < 6, "yes", "no"),
        roof=rng.choice(["slate", "tile", "tin"], n, p=[0.2, 0.5, 0.3]),
    )
    signal = 3 * rows.area + 8 * (rows.pool == "yes") + (rows.roof == "tin")
    return rows.assign(price=signal + 0.5 * rng.normal(size=n))


@pytest.mark.parametrize("intercept", [True, False])
def test_labels_are_the_contrasts_of_least_squares(houses, intercept):
    rows = houses[["area", "pool", "roof", "price"]]
    table = SharedRidge(alpha_shared=1e-6, fit_intercept=intercept).fit(rows, "price").coef_table()
    table = table.set_index("feature")
    design = pd.get_dummies(rows, prefix_sep="=", dtype=float).assign(**{"(intercept)": 1.0})
    design = design.drop(columns=["price", "pool=no", "roof=tile"])
    coef, (squares,), *_ = np.linalg.lstsq(design, rows.price)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T @ design)) * squares / (len(rows) - 5))
    assert_allclose(table.estimate[design.columns], coef, atol=1e-5)
    assert_allclose(table.std_error[design.columns], errors, rtol=0.01)
    assert not table.loc[["pool=no", "roof=tile"], ["estimate", "std_error"]].any(axis=None)
    assert not table.unidentified.any()


def test_a_yes_or_no_feature_has_its_odds_ratio_also_with_clusters(houses, tmp_path):
    rng, plan = np.random.default_rng(1), houses.u > 0
    rows = houses[["town", "week"]].assign(plan=np.where(plan, "yes", "no"))
    left = np.log(6) * plan - 1 + rng.logistic(size=len(rows)) > 0
    model = TandemClassifier(task="town", cluster="week", curves=False).fit(rows, left)
    model.save(tmp_path / "m.npz")
    cells = pd.crosstab(plan, left).to_numpy()
    for cluster in False, None:
        table = load(tmp_path / "m.npz").coef_table(cluster=cluster).query("feature == 'plan=yes'")
        assert_allclose(table.estimate, model.coef_[:, 1] - model.coef_[:, 0])
        odds = cells.diagonal().prod() / (cells[0, 1] * cells[1, 0])
        assert table.odds_ratio.median() == pytest.approx(odds, rel=0.1)
        # Between the error of all towns together and that of one alone.
        assert 1 < table.std_error.median() / np.sqrt((1 / cells).sum()) < 12**0.5


def test_collinear_features_stay_and_a_rare_label_comes_late(report, houses):
    model = SharedRidge(task="town").fit(houses.drop(columns="week"), "price")
    text = report(model).text
    assert "What matters most: area, " in text
    table = text.partition("95% interval In most")[2] or text.partition("Feature Effect")[2]
    assert table.index("unit of area") < table.index("unit of upper") < table.index("pool yes")
    assert "Collinear with other features: area, " in text


def test_a_feature_that_only_bends_is_told_by_its_curve(report, houses, tmp_path):
    rows = houses[["town", "age", "u", "roof"]].assign(y=houses.eval("3 * age**2 + u + 0.3 * v"))
    model = TandemRegressor(task="town", curves="auto").fit(rows[:600], "y")
    model.save(tmp_path / "m.npz")
    page, again = report(model), report(load(tmp_path / "m.npz"))
    assert (again.text, again.images) == (page.text, page.images)
    assert page.text.index("With age ") < page.text.index("Per unit of u")
    assert "Not straight: age." in page.text
