"""The commands, on each format and spelling of a table. CI repeats this on the lowest versions."""

import io
import json
import re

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
ROWS["y"] = (ROWS.y + 0.5 * ROWS.price).round(2)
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


def with_cells(**cells):
    return ROWS.assign(**cells).to_csv(index=False)


CLEAN, DAYS = ROWS.to_csv(index=False), pd.to_datetime(ROWS.day).dt
VARIANTS = [
    "Sales by shop\r\n\r\n" + CLEAN.replace("\n", "\r\n") + f"Total,,,{ROWS.y.sum()}\r\n",
    "\ufeffsep=;\n" + ROWS.to_csv(index=False, sep=";", decimal=","),
    ROWS.rename(columns=lambda name: f" {name.upper()} ").to_csv(index=False, sep="\t", quoting=1),
    CLEAN.replace("\n", "\n,,EUR,kg\n", 1).replace("è", "e\u0300"),
    with_cells(day=DAYS.strftime("%m/%d/%y"), price=ROWS.price.map("${:.2f}".format)),
    with_cells(day=DAYS.strftime("%d %b %Y"), shop=" " + ROWS.shop, y=ROWS.y.map("{} kg".format)),
]
FIT, SERIES = ["--task", "shop", "--target", "y"], ["--id", "shop", "--value", "y", "--horizon", 1]
COMMANDS = [
    ["fit", "t.csv", *FIT, "--model", "ridge"],
    ["plan", "t.csv", *FIT],
    ["predict", "m.npz", "t.csv"],
    ["evaluate", "m.npz", "t.csv"],
    ["adapt", "m.npz", "t.csv", "--existing", "update", "-o", "grown.npz"],
    ["coef", "m.npz", "t.csv", "--cluster", "day"],
    ["mixed", "t.csv", "--formula", "y ~ price + (1 | shop)"],
    ["forecast", "t.csv", *SERIES],
    ["backtest", "t.csv", *SERIES],
]


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: words[0])
def test_every_command_reads_a_table_however_it_was_saved(cli, tmp_path, monkeypatch, words):
    def numbers(text):
        (tmp_path / "t.csv").write_bytes(text.encode())
        printed = cli(*words).stdout
        if words[0] == "predict":
            return pd.read_csv(io.StringIO(printed)).prediction.tolist()
        printed = cli("coef", "grown.npz").stdout if words[0] == "adapt" else printed
        return [float(number) for number in re.findall(r"-?\d+\.\d+", printed)]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_bytes(CLEAN.encode())
    cli(*COMMANDS[0], "--keep-data", "-o", "m.npz")
    assert len(expected := numbers(CLEAN)) > 3
    for text in VARIANTS:
        assert numbers(text) == pytest.approx(expected), text[:80]
