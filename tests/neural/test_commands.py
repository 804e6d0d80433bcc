"""The networks through `tandemfit forecast` and `tandemfit backtest`."""

import io
import json

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("torch", reason="the neural extra is not installed")


@pytest.fixture
def walk(tmp_path):
    values = np.random.default_rng(0).normal(size=(40, 2)).cumsum(0)
    frame = pd.DataFrame(values, pd.date_range("2024-01-01", periods=40, name="ds"), ["a", "b"])
    frame.to_csv(tmp_path / "walk.csv")
    return tmp_path / "walk.csv"


def test_forecast_writes_dates_and_bands(cli, walk):
    result = cli("forecast", walk, "--horizon", 2, "--model", "dlinear-u", "--level", 80)
    table = pd.read_csv(io.StringIO(result.stdout))
    assert table.ds.tolist() == ["2024-02-10", "2024-02-11"] * 2
    assert (table["forecast-lo-80"] < table.forecast).all()


def test_backtest_follows_the_protocol(cli, walk):
    arguments = ["backtest", walk, "--horizon", 2, "--split", "24,32,40", "--json"]
    neural, linear = (
        json.loads(cli(*arguments, "--model", model).stdout) for model in ("transformer", "linear")
    )
    assert 0 < neural["mse"] != linear["mse"]


def test_the_layer_is_refused_for_a_multivariate_network(cli, walk):
    result = cli("forecast", walk, "--horizon", 2, "--model", "samformer", "--multi-task", status=2)
    assert "already reads the series together" in result.stderr
