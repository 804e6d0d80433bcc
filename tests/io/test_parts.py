"""Reading in parts gives what reading whole does, and errors still name the file and row."""

import gc
import gzip
import pickle

import numpy as np
import polars as pl
import pytest
from opening import read_table, scan_table
from polars.testing import assert_frame_equal

from tandemfit import TandemfitError
from tandemfit._io.tables import decoding, parquet, sampling, text_file

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

TABLE = pl.DataFrame(
    {
        "store": ["a", 'two\n"lines"', "007", "b,c"] * 75,
        "x": np.random.default_rng(0).normal(size=300),
        "y": np.arange(300.0) / 2,
    }
)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch, tmp_path):
    monkeypatch.setattr(text_file, "CHUNK_BYTES", 1_000)
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(parquet, "CHUNK_CELLS", 200)
    monkeypatch.setattr(sampling, "_SAMPLE_ROWS", 1)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("write", [pl.DataFrame.write_csv, pl.DataFrame.write_parquet])
def test_pickled_parts_add_up_to_the_table(write):
    write(TABLE, "table")
    scan = scan_table("table", labels=["store"])
    frames = [pickle.loads(pickle.dumps(part)).read() for part in scan.parts]
    assert len(frames) > 4
    assert all(frame.schema == TABLE.schema for frame in frames)
    assert_frame_equal(pl.concat(frames), TABLE, check_exact=True)


def test_a_late_bad_cell_is_placed_unless_its_column_is_skipped(tmp_path):
    text = TABLE.write_csv().replace(",140.5\n", ",140..5\n").replace(",3.0\n", ",3.0\n\n")
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(TandemfitError, match=r"table.csv, row 284, column 'y': '140..5'"):
        read_table("table.csv", labels=["store"])
    assert read_table("table.csv", labels=["store"], only=["store", "X"]).shape == (300, 2)


def test_guesses_wait_for_the_rows_that_settle_them(tmp_path):
    rows = ['03/04/2024,"1,234",'] * 200 + ['04/25/2024,"1,5",word']
    (tmp_path / "table.csv").write_text("\n".join(["day,x,note", *rows]))
    table = read_table("table.csv")
    assert (table["day"][0].month, table["x"][0], table["note"][-1]) == (3, 1.234, "word")


def test_folders_and_patterns(tmp_path):
    for number, piece in zip((2, 10, 11), TABLE.iter_slices(100), strict=True):
        piece.write_csv(f"part.{number}.csv")
    TABLE[100:200].select(Y="y", x="x", store="store").write_csv("part.10.csv")
    TABLE.clear().write_csv("part.1.csv")
    (tmp_path / "_SUCCESS").touch()
    for paths in (tmp_path, "part.*.csv"):
        assert_frame_equal(read_table(paths, labels=["store"]), TABLE)


def test_folder_names_are_columns():
    table = pl.DataFrame({"y": [1.5, 2.5], "store": ["a b", "c"]})
    for store, y in zip(("a%20b", "c"), table["y"], strict=True):
        pl.DataFrame({"y": [y]}).write_parquet(f"data/store={store}/0.parquet", mkdir=True)
    assert_frame_equal(read_table("data"), table)


def test_changes_between_files():
    TABLE.write_parquet("a.parquet")
    TABLE.cast({"y": pl.Int32}).write_parquet("whole.parquet")
    TABLE.rename({"y": "z"}).write_parquet("renamed.parquet")
    TABLE.cast({"y": pl.String}).write_parquet("text.parquet")
    assert read_table(["whole.parquet", "a.parquet"])["y"][-1] == 149.5
    with pytest.raises(TandemfitError, match=r"renamed.parquet lacks 'y' and adds 'z'"):
        read_table(["a.parquet", "renamed.parquet"])
    with pytest.raises(TandemfitError, match=r"'y' .* Float64 in a.parquet and String in text"):
        read_table(["a.parquet", "text.parquet"])


def test_an_unpacked_copy_goes_with_its_scan(tmp_path):
    (tmp_path / "table.gz").write_bytes(gzip.compress(TABLE.write_csv().encode()))
    scan = scan_table("table.gz")
    copy = scan.parts[0].chunk.file.path
    pickle.loads(pickle.dumps(scan))
    assert copy.exists()
    del scan
    gc.collect()
    assert not copy.exists()


@pytest.mark.parametrize(
    ("path", "message"),
    [("absent.csv", "no file absent.csv"), ("*.tsv", "No file matches"), (".", "holds no CSV")],
)
def test_nothing_to_read(path, message):
    with pytest.raises(TandemfitError, match=message):
        read_table(path)
