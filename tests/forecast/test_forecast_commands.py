import io
import json

import numpy as np
import pandas as pd
import pytest

from tandemfit.forecast import Forecaster


@pytest.fixture(scope="module")
def frame(long, seasonal):
    return long(seasonal(2, 50))


@pytest.fixture(scope="module")
def expected(frame):
    return Forecaster(3).fit(frame).predict(level=[80, 95])


@pytest.mark.parametrize(
    "write",
    [
        lambda f, path: f.to_csv(path, index=False),
        lambda f, path: f.set_axis(["shop", "day", "sold"], axis=1).to_csv(path),
        lambda f, path: (
            f.pivot(index="ds", columns="unique_id", values="y")
            .rename_axis("Datum")
            .to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y", encoding="utf-16")
        ),
    ],
)
def test_files_forecast_with_only_a_horizon(cli, tmp_path, frame, expected, write):
    write(frame, tmp_path / "data.csv")
    printed = cli("forecast", tmp_path / "data.csv", "--horizon", 3, "--level", "80,95").stdout
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(printed), parse_dates=["ds"]), expected)


def test_named_columns_and_known_prices(cli, tmp_path, sales):
    names = {"unique_id": "store", "ds": "week", "y": "units"}
    history, plan = (frame.rename(columns=names) for frame in sales)
    history.to_csv(tmp_path / "sales.csv", index=False)
    plan.drop(columns="units").to_csv(tmp_path / "plan.csv", index=False)
    flags = [tmp_path / "sales.csv", "--horizon", 4, "--id", "store", "--time", "week"]
    assert "--value with what to forecast" in cli("forecast", *flags, status=2).stderr
    flags += ["--value", "units", "--known", "price"]
    assert "--known and --future go together" in cli("forecast", *flags, status=2).stderr
    done = cli(
        "forecast", *flags, "--future", tmp_path / "plan.csv", "-o", tmp_path / "out.parquet"
    )
    result = pd.read_parquet(tmp_path / "out.parquet")
    assert list(result.columns) == ["store", "week", "forecast"]
    np.testing.assert_allclose(result["forecast"], plan["units"], atol=2.5)
    assert "covariates" in done.stdout


def test_backtest_reports_by_step_and_by_series(cli, tmp_path, frame):
    frame.to_csv(tmp_path / "data.csv", index=False)
    flags = ["backtest", tmp_path / "data.csv", "--horizon", 3, "--windows", 2]
    scores = json.loads(cli(*flags, "--json", "-o", tmp_path / "rows.csv").stdout)
    rows = pd.read_csv(tmp_path / "rows.csv")
    assert scores["wape"] == pytest.approx(
        (rows["forecast"] - rows["y"]).abs().sum() / rows["y"].sum()
    )
    assert [row["step"] for row in scores["by_step"]] == [1, 2, 3]
    assert {"series", "wape", "mase", "bias", "coverage-80"} < set(scores["by_series"][0])
    assert "seasonal_naive" in cli(*flags, "--no-refit").stdout


def test_backtest_by_the_protocol(cli, tmp_path, frame):
    frame.to_csv(tmp_path / "data.csv", index=False)
    flags = ["backtest", tmp_path / "data.csv", "--horizon", 3, "--split"]
    scores = json.loads(cli(*flags, "30,40,50", "--json").stdout)
    assert scores["windows"] == 8
    assert 0 < scores["mse"] < scores["naive_mse"] / 10
    assert "Leave out --windows" in cli(*flags, "30,40,50", "--windows", 2, status=2).stderr
    assert "three row counts" in cli(*flags, "30,40", status=2).stderr
    assert "increasing" in cli(*flags, "40,30,50", status=2).stderr


def test_outputs_never_replace_the_data(cli, tmp_path, frame):
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    assert "would destroy" in cli("forecast", path, "--horizon", 3, "-o", path, status=2).stderr
    assert (
        "neural --model" in cli("forecast", path, "--horizon", 3, "--multi-task", status=2).stderr
    )


@pytest.mark.parametrize(
    ("file", "flags"),
    [
        ("weather.csv.gz", ["--duplicates first", "--missing-value -9999"]),
        ("orange_juice.csv.gz", ["--id store,brand", "--value"]),
    ],
)
def test_public_files_say_which_flags_they_need(cli, data_dir, file, flags):
    message = cli("forecast", data_dir / file, "--horizon", 8, status=2).stderr
    assert all(flag in message for flag in flags)


def test_every_argument_is_a_flag(cli, tmp_path, long, seasonal):
    frame = long(seasonal(3, 70)).assign(kind=lambda f: f["unique_id"].str[1:].astype(int) % 2)
    events = pd.DataFrame({"day": frame["ds"][[9, 30, 51]].tolist(), "name": "fair"})
    frame["y"] += 20 * frame["ds"].isin(events["day"])
    events.loc[3] = frame["ds"].max() + pd.Timedelta(days=2), "fair"
    frame.to_csv(tmp_path / "data.csv", index=False)
    events.to_csv(tmp_path / "events.csv", index=False, date_format="%d/%m/%Y")
    flags = ["forecast", tmp_path / "data.csv", "--horizon", 3, "--holidays", "US"]
    flags += ["--events", tmp_path / "events.csv", "--share-within", "kind", "--cumulative"]
    flags += ["--components", "--quantiles", "0.5,0.9", "--fitted", tmp_path / "fitted.csv"]
    printed = cli(*flags, "--effects", tmp_path / "effects.csv").stdout

    model = Forecaster(3, holidays="US", events=events, share_within="kind").fit(frame)
    expected = model.predict(quantiles=[0.5, 0.9], cumulative=True, components=True)
    for source, rows in (io.StringIO(printed), expected), (tmp_path / "fitted.csv", model.fitted()):
        pd.testing.assert_frame_equal(pd.read_csv(source, parse_dates=["ds"]), rows, atol=1e-4)
    effects = pd.read_csv(tmp_path / "effects.csv", index_col="term")
    assert effects["estimate"]["fair"] == pytest.approx(20, abs=3)
    assert "would destroy" in cli(*flags, "--effects", tmp_path / "events.csv", status=2).stderr
    assert "shares above 0" in cli(*flags, "--quantiles", 90, status=2).stderr


def test_a_typo_gets_no_advice_that_only_fit_can_follow(cli, tmp_path):
    (tmp_path / "data.csv").write_text("day,sold\n1,4.5\n2,12..5\n3,5.5\n4,6\n")
    message = cli("forecast", tmp_path / "data.csv", "--horizon", 1, status=2).stderr
    assert "row 3, column 'sold'" in message
    assert "--categorical" not in message


def test_a_pandas_series_with_a_nameless_index(cli, tmp_path):
    pd.Series(5.0, pd.date_range("2024-01-01", periods=9), name="sold").to_csv(tmp_path / "d.csv")
    printed = cli("forecast", tmp_path / "d.csv", "--horizon", 1).stdout
    assert printed.splitlines()[1] == "sold,2024-01-10,5.0"


def test_the_weekly_job(cli, long, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    price = random.uniform(1, 3, (2, 70))
    rows = long(60 - 6 * price + random.normal(size=price.shape)).assign(price=price.ravel())
    rows = rows.rename(columns={"unique_id": "shop", "ds": "day", "y": "sold"})
    step = rows.groupby("shop").cumcount()
    rows[step < 60].to_csv("old.csv", index=False)
    rows[step.between(60, 66)].to_csv("new.csv", index=False)
    rows[step >= 60].drop(columns="sold").to_csv("plan.csv", index=False)
    (tmp_path / "odd.csv").write_text("shop,start,end\ns0,2023-01-10,2023-01-12\n")
    flags = "--horizon 3 --known price --future plan.csv --cap 50 --exclude odd.csv"
    cli("forecast", "old.csv", *flags.split(), "--save", "m.npz", "--set-aside", "aside.csv")
    assert pd.read_csv("aside.csv").iloc[0].tolist() == [
        "s0",
        "excluded",
        "2023-01-10",
        "2023-01-12",
        3,
    ]
    cli("predict", "m.npz", "new.csv", "--future", "plan.csv", "--quantiles", "0.9", "-o", "f.csv")
    found = pd.read_csv("f.csv")
    assert list(found) == ["shop", "day", "forecast", "forecast-q-90"]
    np.testing.assert_allclose(
        found["forecast"], np.minimum(60 - 6 * price[:, 67:], 50).ravel(), atol=1
    )
