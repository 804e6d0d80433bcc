"""Files as statistical offices, analytics and survey tools export them."""

import calendar
import io
import json

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from opening import read_table

from tandemfit import TandemfitError, load
from tandemfit.forecast import Forecaster
from tandemfit.forecast._effects.days import read_events

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

RNG = np.random.default_rng(0)
YEARS = range(2019, 2025)
INDEX = (100 + np.arange(72) + RNG.normal(0, 0.1, 72)).round(1).reshape(6, 12)
MONTHS = [name.upper() for name in calendar.month_abbr[1:]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def forecast(cli, tmp_path):
    def run(lines, *flags):
        (tmp_path / "t.csv").write_text("\n".join(lines))
        printed = cli("forecast", "t.csv", "--horizon", 1, *flags)
        return pd.read_csv(io.StringIO(printed.stdout), dtype=str).iloc[0], printed.stderr

    return run


def effects(cli, *words):
    found = json.loads(cli("mixed", *words, "--json").stdout)["effects"]
    return {row["term"]: row["estimate"] for row in found}


def by_year(form, parts, values):
    return [
        form.format(year, part, round(value, 1))
        for year, own in zip(YEARS, values, strict=True)
        for part, value in zip(parts, own, strict=True)
    ]


QUARTERS = by_year("{} Q{},{}", range(1, 5), INDEX.reshape(6, 4, 3).mean(axis=2))
STACKED = [*QUARTERS, *by_year("{} {},{}", MONTHS, INDEX)]
THIRTEEN = np.column_stack([INDEX, INDEX.mean(axis=1)])


@pytest.mark.parametrize(
    "lines",
    [
        [
            *("Title,Index", "CDID,ZZ99", "Unit,", "Release date,15-01-2025", "Notes,"),
            *by_year("{}{},{}", [""], INDEX.mean(axis=1, keepdims=True)),
            *STACKED,
        ],
        ["when,y", *STACKED],
        ["year,period,y", *by_year("{},M{:02},{}", range(1, 14), THIRTEEN)],
        ["year,month,y", *by_year("{},{},{}", range(1, 14), THIRTEEN)[::-1]],
        ["year,month,y", *by_year("{},{},{}", [*MONTHS, "Annual"], THIRTEEN)],
        ["period,y", *by_year("{}M{:02},{}", range(1, 14), THIRTEEN)],
    ],
)
def test_rows_that_average_other_periods_are_left_out(forecast, lines):
    row, notices = forecast(lines)
    assert "2025" in " ".join(row) and "periods that span" in notices
    assert float(row.forecast) == pytest.approx(172, abs=0.7)


def test_in_a_frame_such_rows_are_named():
    rows = pd.read_csv(io.StringIO("\n".join(["ds,y", *STACKED])))
    with pytest.raises(TandemfitError, match="different lengths, such as '2019 Q1' and '2019 JAN'"):
        Forecaster(horizon=1).fit(rows)


@pytest.mark.parametrize(
    "lines",
    [
        by_year("a,{} {},{}", MONTHS, INDEX) + by_year("b,{}{},{}", [""], INDEX[:, :1]),
        [f"a,{year},1" for year in YEARS]
        + [f"a,{year}-{month:02},1" for year in YEARS for month in RNG.integers(1, 13, 50)],
        by_year("{},{},{}", range(1, 14), RNG.normal(50, 9, (6, 13))),
        by_year("{},Q{},{}", range(1, 6), RNG.integers(3, 5, (6, 5))),
    ],
    ids=["a yearly series", "vague dates", "a calendar of thirteen months", "five questions"],
)
def test_periods_that_restate_no_others_stay(tmp_path, lines):
    (tmp_path / "t.csv").write_text("\n".join(["id,month,y", *lines]))
    assert len(read_table("t.csv", labels=["month"])) == len(lines)


def test_a_grand_total_above_the_rows(forecast):
    days = pd.date_range("2024-03-01", periods=60).strftime("%Y%m%d")
    rows = RNG.permutation([f"{day},{100 + n % 2}" for n, day in enumerate(days)])
    row, _ = forecast(["# Free form", "", "Date,Sessions", ",6030,Grand total", *rows])
    assert (row.ds, float(row.forecast)) == ("2024-04-30", pytest.approx(100, abs=1))


def test_one_of_several_tables(forecast):
    lines = ["# Snapshot", "Nth day,Users", *(f"{n:04},{50 + n % 2}" for n in range(40)), ""]
    lines += ["# Start: 20240301", "Nth day,New users", *(f"{n:04},{n % 2}" for n in range(30))]
    lines += ["", "Country,Users,Share", "Chile,5,0.1", "Peru,4,0.2", "Cuba,3,0.1"]
    row, notices = forecast(lines)
    assert (row.unique_id, row.ds) == ("Users", "40")
    assert "holds 3 tables" in notices and "--header-row 45 or 77" in notices
    assert forecast(lines[:-5], "--footer-rows", 32)[0].ds == "40"
    for flags in ["--header-row", 45], ["--value", "new users"]:
        assert forecast(lines, *flags)[0].ds == "30"


def test_two_small_tables_do_not_displace_a_large_one_with_units(tmp_path):
    lines = ["t,mass,length", "s,kg,m", *(f"{n},{n},{n}" for n in range(30))]
    lines += ["", "code,count", "a,1", "b,2", "c,3", "", "site,size", "a,1", "b,2", "c,3"]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    assert read_table("t.csv").shape == (30, 3)


def test_censored_values_name_a_flag_that_works(cli, forecast):
    values = [n % 7 * 3.1 + n / 100 if n % 7 else "<1" for n in range(70)]
    lines = ["t,y", *(f"{n},{value}" for n, value in enumerate(values))]
    halved, _ = forecast([line.replace("<1", "0.5") for line in lines])
    assert forecast(lines, "--censored", "half")[0].equals(halved)
    assert "--censored half" in cli("forecast", "t.csv", "--horizon", 1, status=2).stderr


VISITS = pd.DataFrame({"id": np.repeat(np.arange(20), 3), "month": [0, 3, 6] * 20})
VISITS["arm"] = np.array(["care", "drug"])[VISITS.id % 2]
VISITS["age"] = (40.0 + VISITS.id * 7 % 23).mask(VISITS.id == 4)
VISITS["y"] = VISITS.id % 2 + VISITS.id % 5 + RNG.normal(size=60)


@pytest.mark.parametrize("flags", [[], ["--fill-down"]])
@pytest.mark.parametrize("write", [lambda t, p: t.to_csv(p, index=False), pd.DataFrame.to_parquet])
def test_values_on_a_subject_s_first_row_hold_for_that_subject_alone(cli, write, flags):
    write(VISITS, "full")
    write(VISITS.assign(**VISITS[["arm", "age"]].where(VISITS.month == 0)), "once")
    formula = ["--formula", "y ~ month + C(arm) + log(age) + (1 | id)"]
    assert effects(cli, "once", *formula, *flags, "-o", "m.npz") == effects(cli, "full", *formula)
    assert cli("predict", "m.npz", "once").stdout == cli("predict", "m.npz", "full").stdout


def test_fill_down_reaches_a_bare_term_of_text(cli):
    VISITS.to_csv("full.csv", index=False)
    VISITS.assign(arm=VISITS.arm.where(VISITS.month == 0)).to_csv("once.csv", index=False)
    words = ["--formula", "y ~ arm", "--fill-down"]
    assert effects(cli, "once.csv", *words) == effects(cli, "full.csv", *words)


def test_a_response_is_never_filled_in(cli):
    VISITS.assign(y=VISITS.y.where(VISITS.month == 0)).to_csv("t.csv", index=False)
    for flags in [], ["--fill-down"]:
        printed = cli("mixed", "t.csv", "--formula", "y ~ C(arm)", "--json", *flags)
        assert json.loads(printed.stdout)["rows"] == 20


def test_value_labels_give_the_reference_the_event_and_a_rating(cli):
    codes = VISITS.assign(wave=VISITS.month / 3, ill=(VISITS.y > 2) * 1.0, sat=VISITS.id % 3 + 1.0)
    labels = {
        "wave": {0: "Pre", 1: "Post", 2: "Later"},
        "ill": {0: "Well", 1: "Relapsed"},
        "sat": {1: "poor", 2: "fair", 3: "good"},
    }
    pyreadstat.write_sav(codes, "t.sav", variable_value_labels=labels)
    codes.to_csv("t.csv", index=False)
    for response, family in ("ill", "binomial"), ("sat", "gaussian"):
        words = ["--formula", f"{response} ~ age + C(wave)", "--family", family]
        ours, theirs = effects(cli, "t.sav", *words), effects(cli, "t.csv", *words)
        assert list(ours)[2:] == ["C(wave)[T.Post]", "C(wave)[T.Later]"]
        assert list(ours.values()) == pytest.approx(list(theirs.values()), abs=1e-9)
    for name in "t.csv", "t.sav":
        words = ["--target", "ill", "--features", "y", "--family", "binomial", "-o", "m.npz"]
        cli("fit", name, *words)
        assert load("m.npz").coef_.item() > 1
    assert load("m.npz").classes_.tolist() == ["Well", "Relapsed"]
    rows = pd.read_csv(io.StringIO(cli("predict", "m.npz", "t.sav").stdout))
    assert (rows.prediction == rows.ill).mean() > 0.9
    assert ((rows["probability-Relapsed"] > 0.5) == (rows.prediction == "Relapsed")).all()


def test_stata_s_years_of_52_weeks_are_continued(cli):
    rows = pd.DataFrame({"week": 60 * 52 + np.arange(156.0), "y": RNG.normal(size=156)})
    pyreadstat.write_dta(rows, "t.dta", variable_format={"week": "%tw"})
    assert ",2023w01," in cli("forecast", "t.dta", "--horizon", 1).stdout


def test_mixed_reads_a_file_as_fit_does(cli):
    rows = VISITS.assign(mg=VISITS.month + 2.5, g=np.array(["north", "NA"])[VISITS.id % 2])
    rows.assign(ill=["yes", "no", "Yes", "NA"] * 15).to_csv("t.csv", index=False)
    printed = cli("mixed", "t.csv", "--formula", "y ~ mg + (1 | g:mg)", "--json").stdout
    assert (json.loads(printed)["rows"], len(json.loads(printed)["effects"])) == (60, 2)
    found = effects(cli, "t.csv", "--formula", "ill ~ 1", "--family", "binomial")
    assert found["Intercept"] == pytest.approx(np.log(2), abs=1e-4)


def test_events_in_any_spelling_and_beside_other_columns():
    table = {
        "id": [1, 2, 3],
        "note": ["late", "", "rain"],
        "end": ["2024-01-02", None, "2024-03-01"],
        "start": ["2024-01-01", "2024-02-01", "2024-03-01"],
        "Event": ["Flash sale", " flash  SALE", "Flash sale"],
    }
    events = read_events(pd.DataFrame(table)).frame()
    assert set(events.event) == {"Flash sale"}
    assert events.ds.dt.strftime("%m-%d").tolist() == ["01-01", "01-02", "02-01", "03-01"]
