from types import SimpleNamespace

import pandas as pd
import pytest

import tandemfit
from tandemfit import TandemfitError
from tandemfit.forecast import Forecaster
from tandemfit.report import write_report
from tandemfit.report._forecast_opening import _bands

pytestmark = pytest.mark.filterwarnings("error")

QUICK = {"horizon": 4, "lookback": 7, "strategy": "recursive"}


@pytest.fixture(scope="module")
def frame(make_series):
    return make_series(["$x$", "<script>", "c"])


@pytest.fixture(scope="module")
def model(frame):
    return Forecaster(**QUICK).fit(frame)


def test_the_page_agrees_with_cross_validation(report, model, frame):
    page = report(model, data=frame)
    scores = model.cross_validation(frame, 3, level=80, refit=False)
    mae, naive = ((scores[name] - scores.y).abs().mean() for name in ("forecast", "naive"))
    held = scores.y.between(scores["forecast-lo-80"], scores["forecast-hi-80"]).mean()
    assert page.sections == ["forecast", "backtest", "series", "sharing", "input"]
    assert list(page.images)[:4] == ["c", "<script>", "$x$", "Error at each step"]
    assert f"off by about {mae / scores.y.mean():.1%}" in page.text
    assert f"{1 - mae / naive:.0%} lower than that of repeating the last value" in page.text
    assert f"The 80% band held {held:.0%}" in page.text
    assert "from 2024-01-01 to 2024-02-29, with 60 points" in page.text
    assert sorted(page.grids[0]["cells"][0]) == ["$x$", "<script>", "c"]


def test_a_loaded_forecaster_needs_no_data(report, model, tmp_path):
    model.save(tmp_path / "model.npz")
    page = report(tandemfit.load(tmp_path / "model.npz"))
    assert page.sections == ["forecast", "sharing", "input"]
    assert list(page.images) == ["c", "<script>", "$x$"]
    assert "There is no backtest" in page.text


def test_gaps_are_told_on_the_page_and_not_again_as_warnings(report, model, frame):
    page = report(model, data=frame.drop(index=[10, 11]))
    assert "Missing values: 2." in page.text
    assert "interpolated" in page.text


def test_known_columns_need_their_future(report, make_series):
    longer = make_series(["a"], 64).assign(price=lambda frame: frame.index % 5)
    frame, future = longer[:60], longer[60:].drop(columns="y")
    model = Forecaster(**QUICK, known="price").fit(frame)
    assert "The backtest's last forecast" in report(model, data=frame).text
    assert "needs the coming values of price" in report(model).text
    assert next(iter(report(model, future=future).images)) == "a"


@pytest.mark.parametrize(
    ("values", "says"),
    [([0.0] * 30, "all zero"), ([5.0] * 30, "does as well"), ([1.0, 3, 2, 4, 3, 5], "no backtest")],
    ids=["zeros", "constant", "short"],
)
def test_what_cannot_be_shown_is_explained(report, values, says):
    frame = pd.DataFrame({"unique_id": "a", "ds": range(len(values)), "y": values})
    page = report(Forecaster(horizon=4).fit(frame), data=frame)
    assert says in page.text
    assert not {"nan", "nan%", "None"} & set(page.text.replace(".", " ").split())


def test_a_neural_forecaster_shows_its_training(report, frame):
    pytest.importorskip("torch", reason="PyTorch is not installed")
    from tandemfit.neural import NeuralForecaster

    model = NeuralForecaster(horizon=4, model="dlinear-u", lookback=7, max_epochs=1).fit(frame)
    page = report(model)
    assert "How the network was trained" in page.text
    assert len(page.images) == 3


def test_the_backtest_command_reports_its_own_scores(cli, frame, tmp_path):
    frame[frame.unique_id == "c"].to_csv(tmp_path / "series.csv", index=False)
    page = tmp_path / "page.html"
    cli("backtest", tmp_path / "series.csv", "--horizon", 3, "--windows", 1, "--report", page)
    assert "1 window of 3 steps" in page.read_text(encoding="utf-8")


def test_mistakes_are_named(model, frame, tmp_path):
    with pytest.raises(TandemfitError, match="not fitted"):
        write_report(Forecaster(horizon=4), tmp_path / "page.html", data=frame)
    with pytest.raises(TandemfitError, match="for regressors"):
        write_report(model, tmp_path / "page.html", data=frame, y=frame.y)


@pytest.mark.parametrize(
    ("held", "verdict"),
    [
        ((0.89, 0.96), "wider than needed"),
        ((0.83, 0.94), "about right"),
        ((0.84, 0.9), "too narrow"),
        ((0.72, 0.99), "too narrow"),
    ],
)
def test_each_band_is_judged(held, verdict):
    scores = {"coverage-80": held[:1], "coverage-95": held[1:]}
    (sentence,) = _bands(SimpleNamespace(levels=[80, 95], overall=lambda: scores))
    assert sentence.claim == f"The bands were {verdict}."


def test_the_page_opens_with_the_effects(report, make_series):
    frame = make_series(["a", "b"], 64).assign(deal=lambda f: (f.index % 5 == 0) * 1)
    coming = frame.groupby("unique_id").cumcount() >= 60
    frame["y"] = (frame["y"] + 30 * frame["deal"]).mask(coming)
    with pytest.warns(tandemfit.TandemfitWarning, match="times to forecast"):
        model = Forecaster(**QUICK, known="deal").fit(frame)
    page, estimate = report(model), model.effects()["estimate"][0]
    assert estimate == pytest.approx(30, abs=2)
    assert page.text.index(f"deal adds {estimate:.3g} (") < page.text.index("no backtest")
    assert {"The clearest effects", "The parts of b"} < set(page.images)
