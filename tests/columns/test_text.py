"""Text means the same in a frame as in a file, and reading it needs no heavy library."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from opening import scan_table

from tandemfit import SharedRidge, TandemfitError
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
