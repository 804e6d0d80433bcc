"""Text means the same in a frame as in a file, and reading it needs no heavy library."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from opening import scan_table

from tandemfit import SharedRidge, TandemClassifier, TandemfitError
from tandemfit._columns.table import as_columns
from tandemfit._sources.files import Files

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

NUMBERS = [str(number + 0.5) for number in range(40)]
DATE = ["x:trend", "x:sin", "x:cos"]


@pytest.fixture
def both(tmp_path):
    def tables(cells):
        frame = pd.DataFrame({"x": cells, "y": np.sin(np.arange(len(cells)))})
        frame.to_csv(tmp_path / "t.csv", index=False)
        return frame, Files(scan_table(tmp_path / "t.csv"))

    return tables


@pytest.mark.parametrize(
    ("cells", "features"),
    [
        (NUMBERS + ["-"] * 17, ["x"]),
        (["1", "2", "?", "n.a.", "None", "#DIV/0!"] * 5, ["x"]),
        ([f"${number}" for number in NUMBERS], ["x"]),
        ([number.replace(".", ",") for number in NUMBERS], ["x"]),
        (["TRUE", "false", "NA"] * 9, ["x"]),
        (["1", "2", "3+"] * 9, ["x=1", "x=2", "x=3+"]),
        (["1", "2", "other"] * 9, ["x=1", "x=2", "x=other"]),
        (["31/01/2024", "01/06/2024", "-"] * 9, DATE),
        (["2024-01-31T10:00+01:00", "2024-07-01T10:00+02:00"] * 9, DATE),
    ],
)
def test_a_frame_and_a_file_give_one_model(both, cells, features):
    ours, theirs = (SharedRidge(missing="impute").fit(table, "y") for table in both(cells))
    assert ours.coef_table()["feature"].tolist()[-len(features) :] == features
    np.testing.assert_allclose(ours.coef_, theirs.coef_)


def test_typos_are_named_in_both(both):
    for table in both(NUMBERS + [f"{number}..5" for number in range(20)]):
        with pytest.raises(TandemfitError, match=r"'0\.\.5'.* is not a number"):
            SharedRidge().fit(table, "y")


@pytest.mark.parametrize("hole", [None, np.nan, pd.NA, pd.NaT])
def test_every_mark_of_a_missing_object(hole):
    cells = {"n": [1.5, hole], "t": ["a", hole], "d": [pd.Timestamp("2024-01-01", tz="CET"), hole]}
    columns = as_columns(pd.DataFrame(cells, dtype=object))
    assert [columns.kind(name) for name in cells] == ["number", "text", "date"]
    assert all(columns.factor(name).codes.tolist() == [0, -1] for name in cells)
    assert_array_equal(columns.numbers("n"), [1.5, np.nan])
    assert columns.factor("d").levels[0] == np.datetime64("2023-12-31T23")


def test_columns_are_read_without_pandas_or_scikit_learn():
    script = """
import sys, numpy as np, polars as pl
from tandemfit._columns import schema_file, labels, table
cells = {"t": ["a", "7"], "n": ["1.5", "-"], "d": ["2024-01-31", None]}
for rows in pl.DataFrame(cells), np.array(list(cells.values()), dtype=object).T:
    columns = table.as_columns(rows)
    t, n, d = columns.names
    labels.Labels.of([columns.factor(t)], 2)[0].codes([7]), columns.numbers(n), columns.years(d)
assert not {"pandas", "sklearn"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


FORKING = """
import faulthandler, os, numpy as np, pandas as pd, polars as pl
from tandemfit import MixedModel, TandemClassifier, TandemRegressor
from tandemfit.forecast import Forecaster

x = np.random.default_rng(0).normal(size=200)
days = pd.date_range("2024-01-01", periods=50).strftime("%d/%m/%Y").tolist() * 4
rows = pd.DataFrame({"g": np.repeat(list("abcd"), 50), "day": days, "y": x + np.sin(range(200))})
rows["price"] = [f"${value:.2f}" for value in 5 + x]

frame = pl.DataFrame(rows.to_dict("list")).with_columns(
    pl.col.day.str.to_datetime("%d/%m/%Y", time_zone="Asia/Kolkata"),
    kind=pl.Series(["u", "v", None, "u"] * 50, dtype=pl.Categorical),
    flag=pl.Series(x > 0),
)

def work(rows, signs):
    series = Forecaster(horizon=1, id_col="g", time_col="day").fit(rows).predict()
    return np.hstack([
        TandemRegressor(task="g", curves=True, missing="impute").fit(rows, "y").predict(rows),
        TandemClassifier(task="g").fit(signs, "y").predict_proba(rows)[:, 1],
        MixedModel("y ~ I(price) + (1 | g)").fit(rows).predict(rows),
        series["forecast"],
    ])

tables = (rows, rows.assign(y=rows.y > 0)), (frame, frame.with_columns(pl.col.y > 0))
expected = [work(*own) for own in tables]
if not (child := os.fork()):
    faulthandler.dump_traceback_later(60, exit=True)
    os._exit(not np.allclose([work(*own) for own in tables], expected))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_text_is_fitted_and_predicted_again_in_a_fork():
    threads = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", FORKING], check=True, env=os.environ | threads)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["no", "yes", "NA"], ["no", "yes"]),
        (["NO", "YES", "NA", "None", "-"], ["NO", "YES"]),
        (["no", "yes", "Yes", "yes "], ["no", "yes"]),
        (["no", "No", "Yes"], ["No", "Yes"]),
        (["died", "lived", "n/a"], ["died", "lived"]),
        (["Mild", "None", "Severe"], ["Mild", "None", "Severe"]),
        (["APAC", "EU", "NA"], ["APAC", "EU", "NA"]),
        (["+", "-"], ["+", "-"]),
    ],
)
def test_marks_and_spellings_make_no_classes(labels, classes):
    rows = pd.DataFrame({"x": np.sin(range(60)), "y": labels * (60 // len(labels))})
    model = TandemClassifier(missing="impute").fit(rows, "y")
    assert model.classes_.tolist() == classes
    meant = rows.y.str.strip().str.lower().map({label.lower(): label for label in classes})
    clean = TandemClassifier(missing="impute").fit(rows.assign(y=meant), "y")
    np.testing.assert_allclose(model.predict_proba(rows), clean.predict_proba(rows))


def test_a_declared_order_is_known_in_every_library():
    order = ["low", "mid", "high"]
    frame = pd.DataFrame({"x": pd.Categorical(["high", "low", "mid"], order)})
    for table in frame, pa.table(frame), pl.DataFrame({"x": list(frame.x)}, {"x": pl.Enum(order)}):
        assert as_columns(table).order("x") == order
    assert as_columns(pl.DataFrame({"x": order}, {"x": pl.Categorical})).order("x") == []
