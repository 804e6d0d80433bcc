"""Typed files from other programs, and tables that are spread over folders."""

import struct
import uuid
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pandas as pd
import polars as pl
import pyreadstat
import pytest
from opening import read_table, scan_table
from polars.testing import assert_frame_equal

from tandemfit import TandemfitError, TandemfitWarning
from tandemfit._io.writing import write_table

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

TABLE = pl.DataFrame({"store": [7, 7, 8, 8], "town": ["Genève"] * 4, "y": [1.5, None, 2.5, 4.0]})
WRITERS = {
    "t.dta": pyreadstat.write_dta,
    "t.sav": pyreadstat.write_sav,
    "t.zsav": lambda table, path: pyreadstat.write_sav(table, path, compress=True),
    "t.xpt": pyreadstat.write_xport,
    "t.feather": lambda table, path: table.write_ipc(path, compression="zstd"),
    "t.arrow": pl.DataFrame.write_ipc_stream,
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", WRITERS)
def test_files_of_other_programs(name, tmp_path):
    WRITERS[name](TABLE, name)
    assert_frame_equal(read_table(".", labels=["store"]), TABLE)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:100])
    with pytest.raises(TandemfitError, match=f"Cannot read the .* file {name}"):
        read_table(name)


def test_value_labels_and_declared_missing_values():
    table = pl.DataFrame({"sex": [1.0, 2, 1], "mood": [1.0, 3, 5], "age": [30.0, 999, 41]})
    labels = {"sex": {1: "woman", 2: "man"}, "mood": {1: "low", 5: "high"}}
    pyreadstat.write_sav(
        table, "t.sav", variable_value_labels=labels, missing_ranges={"age": [999]}
    )
    assert read_table("t.sav").rows() == [("woman", 1, 30), ("man", 3, None), ("woman", 5, 41)]
    assert read_table("t.sav", numbers=["sex"])["sex"].to_list() == [1, 2, 1]


def sas_catalogue(name, labels):
    """One numeric format, in a header and four pages. No Python library writes these."""
    keys = b"".join(
        struct.pack("<2xH6xI8x", 24, i) + struct.pack(">d", -code) for i, code in enumerate(labels)
    )
    words = b"".join(struct.pack("<8xH", len(w)) + w.encode() + b"\0" for w in labels.values())
    block = struct.pack("<8x8s22xII60x", name.encode().ljust(8), len(labels), len(labels))
    block += keys + words
    magic = bytes(12) + bytes.fromhex("c2ea8163b31411cfbd92080009c7318c181f1011")
    pieces = {
        0: magic + b'"\0\0"\0\1\0001',
        70: b"\x14",  # UTF-8
        196: struct.pack("<III8x8s", 1024, 4096, 4, b"9.0101M0"),
        1024 + 4096 + 856: struct.pack("<4sIH40xc", b"XLSR", 4, 16, b"O"),
        1024 + 3 * 4096 + 16: struct.pack("<6xH8x", len(block)) + block,
    }
    content = bytearray(1024 + 4 * 4096)
    for start, piece in pieces.items():
        content[start : start + len(piece)] = piece
    return content


@pytest.mark.parametrize("name", ["t.sas7bcat", "formats.sas7bcat"])
@pytest.mark.parametrize("table", ["t.xpt", "t.sas7bdat"])
def test_sas_labels_come_from_the_catalogue_beside_the_file(name, table, tmp_path):
    write = getattr(pyreadstat, "write_xport" if table == "t.xpt" else "write_sas7bdat", None)
    if write is None:
        pytest.skip("this pyreadstat cannot write the file")
    write(pl.DataFrame({"visit": [2.0, 1, 2]}), table, variable_format={"visit": "TIMEPT"})
    (tmp_path / name).write_bytes(sas_catalogue("TIMEPT", {1: "start", 2: "end"}))
    visit = read_table(".", ordered=True)["visit"]
    assert visit.to_list() == ["end", "start", "end"] and visit.dtype == pl.Enum(["start", "end"])
    assert read_table(table, numbers=["visit"])["visit"].to_list() == [2, 1, 2]
    (tmp_path / name).write_bytes(b"damaged")
    with pytest.warns(TandemfitWarning, match=f"without value labels.*{name}"):
        read_table(table)


def test_a_format_that_is_not_read_is_named(tmp_path):
    (tmp_path / "t.db").write_bytes(b"SQLite format 3\0" + bytes(99))
    with pytest.raises(TandemfitError, match="is an SQLite database"):
        read_table("t.db")


@pytest.mark.parametrize(
    ("stored", "labels"),
    [
        ([Decimal(10**17), Decimal(10**17 + 1)], [10**17, 10**17 + 1]),
        ([Decimal(10**30), Decimal(10**30 + 1)], [str(10**30), str(10**30 + 1)]),
        ([uuid.UUID(int=n).bytes for n in (1, 2)], [str(uuid.UUID(int=n)) for n in (1, 2)]),
        ([b"north", None], ["north", None]),
    ],
)
def test_ids_stay_apart(stored, labels):
    pl.DataFrame({"id": stored, "y": [1, 2]}).write_parquet("t.parquet")
    assert read_table("t.parquet", labels=["id"])["id"].to_list() == labels


def test_periods_and_fixed_offsets():
    stamps = pd.date_range("2024-01-01", periods=2, tz=timezone(timedelta(hours=5.5)))
    table = pd.DataFrame({"q": pd.PeriodIndex(["2024Q2", None], freq="Q"), "at": stamps})
    table.to_parquet("t.parquet")
    read = read_table("t.parquet")
    assert read["q"].to_list() == [date(2024, 4, 1), None]
    assert [stamp.isoformat() for stamp in read["at"]] == [stamp.isoformat() for stamp in stamps]
    (part,) = scan_table("t.parquet").parts
    write_table(part.whole_rows("csv"), "out.csv")
    assert_frame_equal(read_table("out.csv"), read)
    write_table(part.whole_rows("parquet"), "out.parquet")
    assert_frame_equal(read_table("out.parquet"), read)


@pytest.mark.parametrize(
    "paths",
    ["hive", "hive/*/*.parquet", "hive/**/*", "hive/*", ["hive/store=7", "hive/store=8/0.parquet"]],
)
def test_folders_give_their_column_however_they_are_reached(paths, tmp_path):
    for (store,), rows in TABLE.group_by("store"):
        (tmp_path / f"hive/store={store}").mkdir(parents=True)
        rows.drop("store").write_parquet(f"hive/store={store}/0.parquet")
        (tmp_path / f"hive/store={store}/_SUCCESS").touch()
    assert_frame_equal(read_table(paths), TABLE, check_column_order=False)
    assert read_table("hive/store=7/0.parquet").columns == ["town", "y"]
    assert read_table("hive/store=7/0.parquet", labels=["store"])["store"].to_list() == [7, 7]


@pytest.mark.parametrize("paths", ["lake", "lake/*.parquet", ["lake/0.parquet", "lake/1.parquet"]])
def test_a_delta_table_is_refused(paths, tmp_path):
    (tmp_path / "lake/_delta_log").mkdir(parents=True)
    for number in 0, 1:
        TABLE.write_parquet(f"lake/{number}.parquet")
    with pytest.raises(TandemfitError, match=r"Delta Lake.*deleted"):
        read_table(paths)


def test_a_column_that_only_some_files_have_stops_only_what_uses_it():
    TABLE.write_csv("a.csv")
    TABLE.drop("town").with_columns(remark=pl.lit("late")).write_csv("b.csv")
    scan = scan_table("*.csv", only=["store", "y"])
    assert scan.read().shape == (8, 2)
    assert scan.parts[1].whole_rows("csv").row(0) == ("7", None, "1.5", "late")
    with pytest.raises(TandemfitError, match="lacks 'town'"):
        read_table("*.csv", only=["town"])


@pytest.mark.parametrize("unit", ["td", "tm", "tq", "th"])
def test_stata_s_periods_are_their_first_days(unit):
    days = [date(1959, 7, 1), date(2024, 1, 1)]
    pd.DataFrame({"t": pd.to_datetime(days)}).to_stata("t.dta", convert_dates={"t": unit})
    assert read_table("t.dta")["t"].to_list() == days


def test_each_file_has_its_own_labels_in_the_order_of_their_codes():
    for name, labels in (
        ("a.dta", {0: "Well", 1: "Ill"}),
        ("b.dta", {1: "Ill", 2: "Dead", 3: "Well"}),
    ):
        table = pd.DataFrame({"state": sorted(labels, reverse=True)}, dtype="int32")
        pyreadstat.write_dta(table, name, variable_value_labels={"state": labels})
    assert read_table("*.dta")["state"].to_list() == ["Ill", "Well", "Well", "Dead", "Ill"]
    assert read_table("a.dta", ordered=True).schema["state"] == pl.Enum(["Well", "Ill"])
    pyreadstat.write_dta(table, "c.dta")
    with pytest.raises(TandemfitError, match="give every code a value label"):
        read_table("*.dta")


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
def test_categories_keep_their_order(write):
    order = ["low", "unused", "mid", "high"]
    write(pd.DataFrame({"x": pd.Categorical(["mid", None, "high", "low"], order)}), "t")
    read = read_table("t", ordered=True)["x"]
    assert read.dtype == pl.Enum(order) and read.to_list() == ["mid", None, "high", "low"]


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_ipc])
def test_of_polars_s_types_only_an_enum_has_an_order(write):
    types = {"x": pl.Enum(["b", "a"]), "y": pl.Categorical}
    write(pl.DataFrame({"x": ["a", "b"], "y": ["d", "c"]}, types), "t")
    assert read_table("t", ordered=True).schema == types | {"y": pl.String}


APRIL, EVENING = date(2024, 4, 1), datetime(2024, 4, 1, 17, 30)
DAYS = (APRIL - date(1960, 1, 1)).days
SPSS_SECONDS = 86_400 * (APRIL - date(1582, 10, 14)).days


@pytest.mark.parametrize(
    ("suffix", "shown_as", "stored", "meant"),
    [
        ("dta", "%tdnn/dd/CCYY", DAYS, APRIL),
        ("dta", "%-d", DAYS, APRIL),
        ("dta", "%-tmMon_CCYY", 64 * 12 + 3, APRIL),
        ("dta", "%tw", 64 * 52 + 13, datetime(2024, 4, 1)),
        ("dta", "%tcDD/NN/CCYY_HH:MM", 1000 * (86_400 * DAYS + 63_000), EVENING),
        ("dta", "%9.0g", DAYS, DAYS),
        ("sav", "MOYR8", SPSS_SECONDS, APRIL),
        ("sav", "QYR8", SPSS_SECONDS, APRIL),
        ("sav", "DATETIME23.2", SPSS_SECONDS + 63_000, EVENING),
        ("sav", "TIME8", 63_000, EVENING.time()),
        ("sav", "TIME8", 30 * 3600, timedelta(hours=30)),
        ("xpt", "MONYY7.", DAYS, APRIL),
        ("xpt", "YYMMDDN8.", DAYS, APRIL),
        ("xpt", "DTDATE9.", 86_400 * DAYS + 63_000, EVENING),
        ("xpt", "DOLLAR8.", DAYS, DAYS),
    ],
)
def test_dates_in_any_display_format(suffix, shown_as, stored, meant):
    table = pd.DataFrame({"t": [stored, None], "y": 1}, dtype=float)
    WRITERS[f"t.{suffix}"](table, "t", variable_format={"t": shown_as})
    assert read_table("t")["t"].to_list() == [meant, None]
