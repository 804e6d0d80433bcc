"""A fit, a forecast and a mixed model from each format. CI repeats it on the lowest versions."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest

from tandemfit._io.writing import write_table

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "shop": np.repeat(["Genève", "Köln", "Oslo", "Rome"], 60),
        "day": np.tile(pd.date_range("2024-01-01", periods=60).date, 4),
        "price": RNG.normal(size=240).round(2),
        "y": np.repeat([10, 20, 30, 40], 60) + RNG.normal(0, 0.1, 240).round(2),
    }
)
ROWS["y"] += 0.5 * ROWS.price
TABLE = pl.DataFrame(ROWS.to_dict("list"))
WRITERS = {
    "t.csv": lambda path: ROWS.to_csv(path, sep=";", decimal=",", encoding="cp1252", index=False),
    "t.csv.gz": lambda path: write_table(TABLE, path),
    "t.xlsx": lambda path: write_table(TABLE, path),
    "t.parquet": ROWS.astype({"shop": "category"}).to_parquet,
    "t.feather": ROWS.astype({"shop": "category"}).to_feather,
    "t.arrow": TABLE.cast({"shop": pl.Categorical}).write_ipc_stream,
    "t.dta": lambda path: pyreadstat.write_dta(ROWS, path),
    "t.xpt": lambda path: pyreadstat.write_xport(ROWS, path),
    "t.sav": lambda path: pyreadstat.write_sav(
        ROWS.assign(shop=np.repeat([0.0, 1, 2, 3], 60)),
        path,
        variable_value_labels={"shop": dict(enumerate(ROWS.shop.unique()))},
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_three_models(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    WRITERS[name](name)

    cli("fit", name, "--task", "shop", "--target", "y", "-o", "m.npz")
    rows = pd.read_csv(io.StringIO(cli("predict", "m.npz", name).stdout))
    assert rows.shop.tolist() == ROWS.shop.tolist()
    assert (rows.prediction - ROWS.y).std() < 0.12

    result = cli("forecast", name, "--id", "shop", "--value", "y", "--horizon", 1).stdout
    rows = pd.read_csv(io.StringIO(result))
    assert set(rows.ds) == {"2024-03-01"}
    assert rows.forecast.tolist() == pytest.approx([10, 20, 30, 40], abs=1)

    result = cli("mixed", name, "--formula", "y ~ price + (1 | shop)", "--json").stdout
    assert json.loads(result)["effects"][1]["estimate"] == pytest.approx(0.5, abs=0.02)
