"""Tables laid out for people: totals, notes, rows of names, merged cells and formulas."""

import io
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from opening import read_table
from polars.testing import assert_frame_equal

from tandemfit import TandemfitError, TandemfitWarning
from tandemfit._io.tables.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

RNG = np.random.default_rng(0)
SHOPS = pl.DataFrame(
    {
        "shop": np.repeat(["North", "South", "West"], 4),
        "price": RNG.uniform(1, 9, 12).round(2),
        "units": RNG.integers(10, 99, 12),
    }
)
MONTHS = "month,a,b\n" + "".join(f"2024-{m:02},{m},{10 * m}\n" for m in range(1, 13))


@pytest.fixture
def read(tmp_path):
    def read(content, options=None, **columns):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ReadOptions(**options or {}), **columns)

    return read


def with_subtotals(label, combine=pl.Series.sum):
    lines = ["shop,price,units\n"]
    for (shop,), rows in SHOPS.group_by("shop", maintain_order=True):
        lines.append(rows.write_csv(include_header=False))
        lines.append(f"{label.format(shop)},{rows['price'].mean():.2f},{combine(rows['units'])}\n")
    return "".join(lines)


def sheet(fill):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as book:
        page = book.add_worksheet()
        for index, row in enumerate([SHOPS.columns, *SHOPS.rows()]):
            page.write_row(index, 0, row)
        fill(book, page)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        with_subtotals("{} Total"),
        with_subtotals("Total for {}"),
        with_subtotals("Total"),
        with_subtotals("Subtotal") + f"Grand total,,{SHOPS['units'].sum()}\n",
        with_subtotals("Subtotal") + f"Total,,{SHOPS['units'].sum()}\n\nSource: tills, 2024\n",
        with_subtotals("Mean", pl.Series.mean),
        SHOPS.write_csv() + "Mean,4.1,50\nSD,2.2,20\nN,12,12\n",
        SHOPS.write_csv() + "\nMin,1,10\nMax,9,99\nAverage,5,50\n",
        SHOPS.write_csv() + "\nCompiled by the office, 2024\n",
        SHOPS.write_csv() + "Notes: prices in euros, units in cases, all shops\n",
        SHOPS.write_csv() + ",,\n:,not available,\np,provisional,\n",
        SHOPS.write_csv() + "* estimated, see the annex\n",
        SHOPS.write_csv() + f"All,{SHOPS['price'].mean()},{SHOPS['units'].mean()}\n",
        SHOPS.write_csv().replace("\n", f"\nTotal,,{SHOPS['units'].sum()}\n", 1),
        SHOPS[:5].write_csv() + SHOPS[5:].write_csv(),
    ],
)
def test_rows_that_are_not_data_are_left_out(read, text):
    with pytest.warns(TandemfitWarning, match="Left out"):
        assert_frame_equal(read(text, labels=["shop"]), SHOPS)


def test_subtotals_may_stand_above_their_rows(read):
    header, *lines = with_subtotals("{} total").splitlines(keepends=True)
    assert_frame_equal(read("".join([header, *lines[::-1]])), SHOPS.reverse())


def test_levels_of_columns_as_pandas_writes_them(read):
    rows = SHOPS.with_columns(year=2021 + pl.int_range(12) % 4).to_pandas()
    pivot = rows.pivot_table(["units"], "shop", "year")
    assert read(pivot.to_csv()).columns == ["shop", "2021", "2022", "2023", "2024"]
    means = rows.groupby(["shop", "year"]).agg({"price": ["min", "max"], "units": ["sum"]})
    table = read(means.to_csv())
    assert table.columns == ["shop", "year", "price min", "price max", "units sum"]
    assert table["units sum"].to_list() == SHOPS["units"].to_list()
    assert read("shop,y\nNorth,1\nSouth,\nWest,3\n").shape == (3, 2)
    assert read("shop,kind\nNorth,big\nSouth,\nWest,big\n").shape == (3, 2)


def test_they_can_be_kept(read):
    assert len(read(with_subtotals("{} Total"), {"footer_rows": 0})) == 15


@pytest.mark.parametrize("last", ["Max", "SD", "Average", "Mean Street", "Total Fitness"])
def test_a_last_row_with_such_a_name_is_data(read, last):
    assert read(SHOPS.write_csv() + f"{last},4.5,20\n")["shop"][-1] == last


def test_grades_called_average_are_data(read):
    """Years and small counts are often the mean or the sum of a few others."""
    rng = np.random.default_rng(1)
    for rows in [6, 12] * 20:
        grade = [*rng.choice(["Poor", "Average", "Good", "Fair"], rows - 1), "Above average"]
        year, count = rng.integers(2018, 2022, rows), rng.integers(0, 3, rows)
        table = pl.DataFrame({"grade": grade, "year": year, "count": count})
        assert len(read(table.write_csv())) == rows


def test_a_total_beside_other_series_is_kept_with_a_notice(read):
    rows = [
        f"{y},N,{y - 2000}\n{y},S,{y - 1990}\n{y},Total,{2 * y - 3990}\n" for y in range(2010, 2020)
    ]
    with pytest.warns(TandemfitWarning, match="Kept 10 rows of totals.*row 4"):
        assert len(read("year,region,y\n" + "".join(rows))) == 30


def test_a_word_near_the_end_names_the_flag_that_leaves_it_out(read):
    text = MONTHS + "Year so far,78,780\nChange,1,10\n\nSource: tills\n"
    with pytest.raises(TandemfitError, match=r"row 14.*--footer-rows 3\."):
        read(text)
    assert len(read(text, {"footer_rows": 3})) == len(read(MONTHS + "Average,6.5,65\n")) == 12


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (
            "Price,Close,Close,Volume,Volume\nTicker,AAA,7203.T,AAA,7203.T\nDate,,,,\n",
            ["Date", "Close AAA", "Close 7203.T", "Volume AAA", "Volume 7203.T"],
        ),
        (
            "Price,Open,Low,High,Close\nTicker,A,A,A,A\nDate,,,,\n",
            ["Date", "Open", "Low", "High", "Close"],
        ),
        (
            ",Oslo,,Rome,\nday,rain,sun,rain,sun\n",
            ["day", "Oslo rain", "Oslo sun", "Rome rain", "Rome sun"],
        ),
        (
            "day,a,b,c,d\nWhen?,Age in 2020?,Why?,How?,Who?\n"
            + ",".join(['"{""ImportId"":""Q1""}"'] * 5)
            + "\n",
            ["day", "a", "b", "c", "d"],
        ),
    ],
)
def test_names_in_several_rows(read, header, names):
    table = read(header + "".join(f"2024-01-{day:02},{day},2.5,3,4\n" for day in range(1, 20)))
    assert (table.columns, len(table)) == (names, 19)


@pytest.mark.parametrize(
    "names", ["2024-11-01,2024-12-01,2025-01-01", "202411,202412,202501", "11/24,12/24,1/25"]
)
def test_times_can_be_the_names(read, names):
    assert read(f"shop,{names}\na,1.5,2,3\nb,4,5,6\nc,7,8,9\n").columns == [
        "shop",
        *names.split(","),
    ]


@pytest.mark.parametrize("name", ["", '""', "Unnamed: 0"])
def test_row_numbers_are_left_out_unless_named(read, name):
    text = SHOPS.with_row_index("N").write_csv().replace("N,", f"{name},", 1)
    with pytest.warns(TandemfitWarning, match="numbers the rows"):
        assert_frame_equal(read(text), SHOPS)
    assert read(text, labels=["column_1", "Unnamed: 0"]).width == 4
    assert read(MONTHS.removeprefix("month")).width == 3


def test_a_merged_cell_holds_for_its_rows(read):
    def merge(_, page):
        for top in 1, 5, 9:
            page.merge_range(top, 0, top + 3, 0, SHOPS["shop"][top])

    assert_frame_equal(read(sheet(merge)), SHOPS)


@pytest.mark.parametrize("stored", [0, ""])
def test_a_formula_without_a_result_stops_only_what_uses_it(read, stored):
    def formulas(_, page, value=lambda row: stored):
        page.write(0, 3, "sales")
        for row in range(1, 13):
            page.write_formula(row, 3, f"=B{row + 1}*C{row + 1}", value=value(row))
        page.write_row(13, 0, ["Total", None, "=SUM(C2:C13)"])

    with pytest.raises(TandemfitError, match="row 2, column 'sales': the formula has never been"):
        read(sheet(formulas))
    assert_frame_equal(read(sheet(formulas), only=SHOPS.columns), SHOPS)
    calculated = sheet(lambda book, page: formulas(book, page, lambda row: row - 1))
    assert read(calculated)["sales"].to_list() == list(range(12))


@pytest.mark.parametrize("step", [timedelta(hours=1), timedelta(milliseconds=10)])
def test_times_that_drifted_are_whole_seconds_again(read, step):
    times = [datetime(2024, 1, 1, 1) + row * step for row in range(12)]
    drift = timedelta(milliseconds=2) * (step.seconds > 0)

    def stamps(book, page):
        page.write(0, 3, "at")
        style = book.add_format({"num_format": "yyyy-mm-dd hh:mm"})
        page.write_column(1, 3, [time - drift for time in times], style)

    assert read(sheet(stamps))["at"].to_list() == times


@pytest.mark.parametrize("cell", ["Z1048576", "XFD1048576", "XFD900"])
def test_a_stray_cell_is_named(read, cell):
    with pytest.raises(TandemfitError, match=f"out to {cell}"):
        read(sheet(lambda _, page: page.write(cell, "x")))
    aside = sheet(lambda book, _: book.add_worksheet().write_column(1048570, 9999, "ab"))
    assert_frame_equal(read(aside), SHOPS)


def test_labels_within_labels_are_filled_down_but_missing_ones_are_not(read):
    rows = SHOPS.with_columns(aisle=pl.Series(["a", "a", "b", "b"] * 3))[:, [0, 3, 1, 2]]
    once = rows.with_columns(
        pl.when(pl.int_range(12) % 4 == 0).then("shop"),
        pl.when(pl.int_range(12) % 2 == 0).then("aisle"),
    )
    assert_frame_equal(read(once.write_csv(), labels=["shop", "aisle"]), rows)
    assert read(once.drop("shop").write_csv(), labels=["aisle"])["aisle"].null_count() == 6
    stated = read(once.drop("shop").write_csv(), {"fill_down": True}, labels=["aisle"])
    assert_frame_equal(stated, rows.drop("shop"))


@pytest.mark.parametrize("shown_as", ["h:mm", "[h]:mm", "d hh:mm"])
@pytest.mark.parametrize("days", [[0.25, 1, 1.25, 70.5], [1.5, 2.25, 1, 3]])
def test_durations_of_over_a_day(read, shown_as, days):
    def durations(book, page):
        page.write_column(0, 3, ["took", *days * 3], book.add_format({"num_format": shown_as}))

    assert read(sheet(durations))["took"].to_list() == days * 3


@pytest.mark.parametrize("year", [1900, 1904])
def test_old_dates_are_no_durations(read, year):
    days = [datetime(year, month, 15) for month in range(1, 13)]

    def stamps(book, page):
        page.write_column(0, 3, ["day", *days], book.add_format({"num_format": "yyyy-mm-dd"}))

    assert read(sheet(stamps))["day"].to_list() == [day.date() for day in days]


@pytest.mark.parametrize(
    ("row", "missing"),
    [
        ('"{}","{}",{}', True),  # as R writes it
        ("{},{},{}", False),
    ],
)
def test_na_is_a_label_unless_the_file_shows_otherwise(read, row, missing):
    lines = [row.format("shop", "kind", '"y"' if missing else "y")]
    lines += [row.format(shop, "big", y) for y, shop in enumerate(["North", "South", "NA"])]
    table = read("\n".join(lines).replace('"NA"', "NA"), labels=["shop"])
    assert table["shop"][2] == (None if missing else "NA")
    table = read("id,sex,zone,y\n1,M,EU,1\n2,F,US,2\nNA,NA,NA,3\n", labels=["id"])
    assert table.row(2) == (None, None, "NA", 3)
