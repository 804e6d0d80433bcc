import csv
import os
import threading
import zipfile
from datetime import date, datetime

import polars as pl
import pytest
from opening import read_table
from polars.testing import assert_frame_equal

from tandemfit import TandemfitError
from tandemfit._io.writing import write_table

FORMULAS = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "{=1+1}", "<script>"]
TABLE = pl.DataFrame(
    {
        "=label": [*FORMULAS, "007", "-5"],
        "value": [-1.5, None, 1e-9, 1 / 4, 4, 5, 6, 7],
        "id": [2**60 + 1, *range(7)],
        "day": [date(2024, 1, 31)] * 8,
        "time": [datetime(2024, 1, 31, 17, 30)] * 8,
    }
)


@pytest.mark.parametrize("name", ["t.csv", "t.CSV.gz", "t.tsv", "t.parquet", "t.xlsx"])
def test_what_is_written_in_pieces_reads_back(tmp_path, name):
    write_table(TABLE.iter_slices(3), tmp_path / name)
    assert_frame_equal(read_table(tmp_path / name, labels=["=label", "id"]), TABLE)


def test_no_cell_is_a_formula(tmp_path):
    write_table(TABLE, tmp_path / "t.csv")
    cells = [row[0] for row in csv.reader((tmp_path / "t.csv").read_text().splitlines())]
    assert cells == ["'=label", *(f"'{text}" for text in FORMULAS[:4]), *FORMULAS[4:], "007", "-5"]
    write_table(TABLE, tmp_path / "t.xlsx")
    with zipfile.ZipFile(tmp_path / "t.xlsx") as book:
        assert b"<f" not in book.read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.xlsx"])
def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path, name):
    def interrupted():
        yield TABLE
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_table(interrupted(), tmp_path / name)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "old")]


@pytest.mark.skipif(os.name != "posix", reason="links, modes and named pipes need POSIX")
def test_links_modes_and_pipes_are_kept(tmp_path):
    real, link, pipe = (tmp_path / name for name in ("real.csv", "link.csv", "pipe"))
    real.touch(0o600)
    link.symlink_to(real)
    write_table(TABLE, link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600

    os.mkfifo(pipe)
    threading.Thread(target=write_table, args=(TABLE, pipe)).start()
    assert pipe.read_bytes() == real.read_bytes()


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("absent/t.csv", 1, "there is no folder"),
        (".", 1, "it is a folder"),
        ("t.xls", 1, "Use .csv, .parquet or .xlsx"),
        ("t.xlsx", 2**20, "A sheet holds 1,048,575 rows"),
    ],
)
def test_refusals(tmp_path, name, rows, message):
    with pytest.raises(TandemfitError, match=message):
        write_table(pl.select(x=pl.int_range(rows)), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_infinity_is_text_in_a_workbook_and_no_formula(tmp_path):
    write_table(pl.DataFrame({"df": [float("inf"), -float("inf"), 2.5]}), tmp_path / "t.xlsx")
    assert b"<f>" not in zipfile.ZipFile(tmp_path / "t.xlsx").read("xl/worksheets/sheet1.xml")
    assert read_table(tmp_path / "t.xlsx", labels=["df"])["df"].to_list() == ["inf", "-inf", "2.5"]
