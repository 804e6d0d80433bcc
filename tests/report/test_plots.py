import numpy as np
import pytest
from matplotlib.figure import Figure

from tandemfit import SharedRidge, TandemfitError, plot
from tandemfit._models.results.sharing import departures
from tandemfit.forecast import Forecaster


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n_rows", [2, 12])
def test_own_estimates_are_least_squares_on_partial_residuals(make_rows, intercept, n_rows):
    rows = make_rows(list("pqrstu"), n_rows).eval("a = 100 * a + 7")
    arguments = {"alpha_task": 3.0, "alpha_intercept": 2.0, "fit_intercept": intercept}
    model = SharedRidge(task="store", **arguments).fit(rows, "sales")
    fitted, alone = departures(model._fitted, np.arange(6), 0)

    x = rows[list("abc")].to_numpy().reshape(6, n_rows, 3)
    y, residual = (
        v.to_numpy().reshape(6, -1) for v in (rows.sales, rows.sales - model.predict(rows))
    )
    centred = x - intercept * x.mean(axis=1, keepdims=True)
    unit = np.sqrt(np.square(centred).mean(axis=(0, 1)))
    for t, j in np.ndindex(6, 3):
        design = np.column_stack([x[t, :, j], np.full(n_rows, intercept)])
        own = np.linalg.lstsq(design, residual[t] + x[t, :, j] * model.coef_[t, j])[0][0]
        assert alone[t, 1 + j] == pytest.approx((own - model.shared_coef_[j]) * unit[j])
    np.testing.assert_allclose(fitted[:, 1:], (model.coef_ - model.shared_coef_) * unit)
    level = (y - x @ model.shared_coef_ - model.shared_intercept_).mean(axis=1)
    np.testing.assert_allclose(alone[:, 0], level if intercept else np.nan)


def test_shrinkage_draws_the_features_that_differ_and_vary(make_rows, ax):
    rows = make_rows(list("pqrstu"), 40, spread=0)
    number = np.repeat(np.arange(6), 40)
    rows = rows.assign(sales=rows.sales + number * rows.b, size=0.1 * number)
    model = SharedRidge(task="store").fit(rows, "sales")
    labels = [label.get_text() for label in plot.shrinkage(model, ax=ax).get_yticklabels()]
    assert labels[:2] == ["(intercept)", "b"]
    assert sorted(labels[2:]) == ["a", "c"]
    with pytest.raises(TandemfitError, match=r"no target 'price'\. It has 'sales'"):
        plot.shrinkage(model, target="price")


def test_residuals_are_those_of_predict_for_seen_and_unseen_tasks(make_rows, ax):
    rows = make_rows(list("pqrstu"), 10).assign(sales=lambda rows: np.exp(rows.sales))
    model = SharedRidge(task="store", log="sales", unseen="ignore", out_of_range="ignore")
    model.fit(rows[rows.store != "q"], "sales")
    drawn = np.asarray(plot.residuals(model, rows, ax=ax).collections[0].get_offsets())
    predicted = np.log(model.predict(rows))
    expected = np.column_stack([predicted, np.log(rows.sales) - predicted])
    np.testing.assert_allclose(drawn, expected[np.argsort(predicted)])
    assert ax.get_xlabel() == "predicted log sales"


def test_backtest_error_is_that_of_cross_validation(make_series, ax):
    frame = make_series(["a", "b"])
    model = Forecaster(horizon=3, lookback=7, strategy="recursive")
    lines = plot.backtest_error(model, frame, n_windows=2, ax=ax).get_lines()
    scores = model.cross_validation(frame, 2, refit=False)
    step = scores.ds - scores.cutoff
    for line, name in zip(lines, ["forecast", "naive", "seasonal_naive"], strict=True):
        wape = (scores[name] - scores.y).abs().groupby(step).sum() / scores.y.groupby(step).sum()
        np.testing.assert_allclose(line.get_ydata(), wape)
