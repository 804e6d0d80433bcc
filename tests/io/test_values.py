"""Numbers, dates and labels, cell by cell."""

import csv
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from itertools import product
from zoneinfo import ZoneInfo

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opening import read_table

from tandemfit import TandemfitError, TandemfitWarning
from tandemfit._io.tables import casting
from tandemfit._io.tables.cells.rules import Number
from tandemfit._io.tables.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


@pytest.fixture(scope="module")
def column(tmp_path_factory):
    """Read cells as the column `x` of a file, beside a column `other`."""
    path = tmp_path_factory.mktemp("values") / "table.csv"

    def read(cells, *, role=None, other="1", delimiter=",", **options):
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = [["other", "x"], *([other, cell] for cell in cells)]
            csv.writer(file, delimiter=delimiter).writerows(rows)
        return read_table(path, ReadOptions(**options), **({role: ["X"]} if role else {}))["x"]

    return read


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([" 1.5 ", "+2", "3e-2", ".5", "6."], [1.5, 2, 0.03, 0.5, 6]),
        (["1,234.5", "1,234", "12,34,567"], [1234.5, 1234, 1234567]),
        (["1.234,5", "1.234", "0,5"], [1234.5, 1234, 0.5]),
        (["1\u202f234,5", "1 234"], [1234.5, 1234]),
        (["1'234.5", "7"], [1234.5, 7]),
        (["$1,200.00", "-$3", "$-4", "($5)", "6"], [1200, -3, -4, -5, 6]),
        (["1,5 €", "2 €"], [1.5, 2]),
        (["12.3%", "-5 %", "0"], [0.123, -0.05, 0]),
        (["(1.5)", "2-", "−3", "４２"], [-1.5, -2, -3, 42]),
        (["4 kg", "5.5kg"], [4, 5.5]),
        (["1", "", "NA", "n/a", "#N/A", "NaN", "-", "#DIV/0!"], [1, *[None] * 7]),
        (["TRUE", "false", "NA"], [True, False, None]),
        (["None", "Brick", "NA", "", "#N/A"], ["None", "Brick", "NA", None, None]),
        (["1", "23", "46", "7p"] * 30, ["1", "23", "46", "7p"] * 30),
        (["1 year", "2 years"], ["1 year", "2 years"]),
        (["2010-11", "2011-12", "2012-13"], ["2010-11", "2011-12", "2012-13"]),
        (["1.2.10", "1.3.11"], ["1.2.10", "1.3.11"]),
        (["7"] * 30_000 + ["1.5"], [7] * 30_000 + [1.5]),
        (["7"] * 30_000 + ["1,5"], [7] * 30_000 + [1.5]),
    ],
    ids=lambda cells: str(cells[-1]),
)
def test_cells_are_read_as_what_they_are(column, cells, values):
    assert column(cells).to_list() == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "12..5", "3"], r"row 3, column 'x': '12..5' is not a number.*--categorical 'x'"),
        (["1,234", "5"], "row 2.*'1,234' could have.*--decimal"),
        (["1.5", "2.5", "3,5"], "row 4.*'3,5' is not a number with a decimal point"),
        (["1", "inf"], "row 3.*not a finite number"),
        (["5%", "6%", "7"], "row 4.*'7' is not in the column's unit, '%'"),
        (["$5", "$6", "€7"], "row 4.*not in the column's unit"),
        (["1", "2", "3 kg"], "row 4.*'3 kg'"),
        (["03/04/2024", "05/04/2024"], "'03/04/2024'.*--date-order dmy.*--date-order mdy"),
        (["2024-01-30", "2024-02-30", "2024-03-30"], "row 3.*'2024-02-30' is not a date"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], "row 4.*is not a date"),
        (["2024-01-01 10:00Z", "2024-01-01 11:00Z", "2024-01-01 12:00"], "row 4.*no UTC offset"),
    ],
)
def test_doubtful_cells_are_named(column, cells, message):
    with pytest.raises(TandemfitError, match=message):
        column(cells)


def test_the_decimal_mark_comes_from_a_flag_or_from_other_columns(column):
    assert column(["1,234"], decimal=",")[0] == 1.234
    assert column(["1,234"], decimal=".")[0] == 1234
    assert column(["1,234"], other="0.5")[0] == 1234
    assert column(["1.234"], other="0,5")[0] == 1234
    assert column(["1.234"])[0] == 1.234
    with pytest.raises(TandemfitError, match="--decimal"):
        column(["1.234"], delimiter=";")


def test_stated_missing_values(column):
    cells = ["-9999", "-9999.0", "lost", "2"]
    assert column(cells, missing_values=("-9999", "lost")).to_list() == [None, None, None, 2]


def test_a_column_never_turns_to_text_silently(column):
    with pytest.warns(TandemfitWarning, match="read as text, although 50% of its cells"):
        column(["1", "2", "x1", "x2"])
    with pytest.raises(TandemfitError, match=r"row 2.*'high' is not a number"):
        column(["high", "low"], role="numbers")


def test_labels_stay_as_typed(column):
    typed = ["NA", "None", "007", "07", "7.0", "Genève"]
    assert column(typed, role="labels").to_list() == typed
    assert column(["007", "7"], role="labels").to_list() == ["007", "7"]
    assert column(["7", "9007199254740993"], role="labels").to_list() == [7, 9007199254740993]


@settings(max_examples=40)
@given(
    values=st.lists(st.decimals(-(10**9), 10**9, places=2), min_size=1, max_size=8),
    marks=st.sampled_from(
        [("", "."), (",", "."), (".", ","), ("\xa0", ","), ("", ","), ("'", ".")]
    ),
    unit=st.sampled_from(["{}", " {} ", "${}", "{} €", "CHF {}", "{}%"]),
    negative=st.sampled_from(["-{}", "−{}", "({})"]),
)
def test_any_spelling_of_a_number(column, values, marks, unit, negative):
    def spell(value):
        text = unit.format(f"{abs(value):,}".translate(dict(zip(b",.", marks, strict=True))))
        return negative.format(text.strip()) if value < 0 else text

    scale = Decimal("0.01") if "%" in unit else 1
    assert column(map(spell, values)).to_list() == [float(value * scale) for value in values]


DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y", "%d-%b-%y"]
DAYS += ["%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y"]


@settings(max_examples=30)
@given(
    stamps=st.lists(st.datetimes(datetime(1970, 1, 1), datetime(2060, 1, 1)), max_size=6),
    day=st.sampled_from(DAYS),
    clock=st.sampled_from(["", " %H:%M", "T%H:%M:%S", " %I:%M:%S %p", " %H:%M:%S.%f"]),
)
def test_any_spelling_of_a_date(column, stamps, day, clock):
    """The last stamp alone shows which number is the day. Python's parser is the reference."""
    cells = [stamp.strftime(day + clock) for stamp in [*stamps, datetime(2024, 1, 31, 0, 30)]]
    expected = [datetime.strptime(cell, day + clock) for cell in cells]
    assert column(cells).cast(pl.Datetime).to_list() == expected


@pytest.mark.parametrize("cell", ["2024-04", "Apr 2024", "Apr-24", "2024Q2", "Q2 2024", "20240401"])
def test_months_and_quarters(column, cell):
    assert column([cell], role="dates")[0] == date(2024, 4, 1)


def test_stated_date_order(column):
    assert column(["03/04/2024"], date_order="dmy")[0] == date(2024, 4, 3)
    assert column(["03/04/2024"], date_order="mdy")[0] == date(2024, 3, 4)
    assert column(["03/04/05"], date_order="ymd")[0] == date(2003, 4, 5)


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/New_York", "Europe/Paris"])
def test_offsets_survive_a_change_of_the_clocks(column, zone):
    start = datetime(2024, 3, 1, tzinfo=UTC)
    stamps = [(start + timedelta(hours=h)).astimezone(ZoneInfo(zone)) for h in range(1_000)]
    cells = [stamp.isoformat() for stamp in stamps]
    assert [stamp.isoformat() for stamp in column(cells)] == cells
    assert column(cells, time_zone="Asia/Tokyo").dtype.time_zone == "Asia/Tokyo"


@pytest.mark.parametrize("form", ["Jan-{:02}", "31/01/{:02}", "31-Jan-{:02} 20:15:00.2024"])
@pytest.mark.parametrize(
    "years",
    [range(1960, 1990), range(1949, 1961), range(2023, 1949, -1), range(1924, 2024), [1970, 2024]],
)
def test_two_digit_years_form_one_run_in_the_past(column, form, years):
    cells = [form.format(year % 100) for year in years]
    assert column(cells, role="dates").dt.year().to_list() == list(years)


def test_only_one_order_gives_evenly_spaced_times(column):
    months = [date(year, month, 1) for year in (2020, 2021) for month in range(1, 13)]
    for form in ("{0.month}/1/{0.year}", "1/{0.month}/{0.year}"):
        assert column(map(form.format, months), role="dates").to_list() == months
        with pytest.raises(TandemfitError, match="more than one order"):
            column(map(form.format, months[:12]), role="dates")


@pytest.mark.parametrize(
    ("cells", "hours"),
    [
        (["1:30", "27:00:00", "-0:45", "NA"], [1.5, 27, -0.75, None]),
        (["0 days 03:00:00", "1 day, 0:00:36", "-1 days +23:00:00"], [3, 24.01, -1]),
        ([f"{n}:30" for n in range(24)] + ["0:00"], [n + 0.5 for n in range(24)] + [0]),
    ],
)
def test_durations_are_days(column, cells, hours):
    assert (24 * column(cells)).round(9).to_list() == hours
    assert column(["06:00", "14:00", "22:00"]).to_list() == ["06:00", "14:00", "22:00"]


def test_day_numbers_are_dates_when_stated(column):
    days = column(["45322", "45322.75", "20240131", ""], dates=("X",)).to_list()
    assert days == [datetime(2024, 1, 31), datetime(2024, 1, 31, 18), datetime(2024, 1, 31), None]


def test_a_mark_may_hold_in_one_column(column):
    assert column(["99", "2"], missing_values=("X=99",)).to_list() == [None, 2]
    assert column(["99", "2"], missing_values=("other=99",)).to_list() == [99, 2]


def test_a_column_of_words_is_not_to_be_called_missing(column):
    with pytest.raises(TandemfitError, match="check that it is the one meant") as error:
        column(["flyer", "none", "flyer"], role="numbers")
    assert "--missing-value" not in str(error.value)


@pytest.mark.parametrize("decimal", ".,")
@pytest.mark.parametrize("unit", ["", "%", "$", "kr."])
def test_polars_reads_the_usual_forms_as_the_rule_does(decimal, unit):
    cells = pl.Series(
        [*map("".join, product([*"-0., ", "12", "345", "", unit], repeat=5))]
    ).unique()
    values = casting._in_usual_form(cells, rule := Number(decimal, unit))
    assert values.count() > 100
    assert rule.read(cells.filter(values.is_not_null())).tolist() == values.drop_nulls().to_list()
