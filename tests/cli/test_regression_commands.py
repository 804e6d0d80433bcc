"""fit, predict, adapt and inspect give what the library gives, from the files people have."""

import io
import json

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from opening import read_table
from polars.testing import assert_frame_equal
from sklearn.base import clone

from tandemfit import SharedRidge, load
from tandemfit._io.tables import decoding, text_file

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

STORES = ["007", "07", "NA", "None", "Genève", "=1+1"]
FIT = ["--task", "store", "--target", "units", "--model", "ridge"]
ADDED = ["prediction", "unseen_task", "imputed", "out_of_range"]


def make_sales(stores=STORES, rows=120):
    rng = np.random.default_rng(0)
    store = rng.integers(len(stores), size=rows)
    price1, price2 = rng.uniform(1, 3, (2, rows)).round(2)
    units = 2_000 + 50 * store - (100 + 10 * store) * price1 + rng.normal(0, 20, rows)
    return pl.DataFrame(
        {
            "store": np.array(stores)[store],
            "day": np.datetime64("2024-01-01") + rng.integers(300, size=rows),
            "price1": price1,
            "price2": price2,
            "shelf": rng.integers(1, 4, rows),
            "units": units.round(1),
        }
    )


SALES = make_sales()


def parse(text):
    return pl.read_csv(io.StringIO(text), schema_overrides={"store": pl.String})


@pytest.fixture(scope="module")
def expected():
    return SharedRidge(task="store").fit(SALES, "units")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, expected):
    monkeypatch.chdir(tmp_path)
    SALES.write_csv("sales.csv")
    expected.save("model.npz")
    return tmp_path


def test_a_messy_export_fits_as_the_clean_frame_does(cli, folder, expected):
    lines = ["Sales 2024", "", " Store ;Day;Price1;Price2;Shelf;Units;Remark"]
    for store, day, price1, price2, shelf, units in SALES.rows():
        numbers = f"{price1} €;{price2};{shelf};{units:,}".translate({44: ".", 46: ","})
        lines.append(f"{store};{day:%d/%m/%Y};{numbers};12..5")
    (folder / "messy.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    result = cli("fit", "messy.csv", *FIT, "--drop", "remark", "-o", "messy.npz")
    for flag in ("--encoding", "--separator", "--header-row", "--decimal", "--date-order"):
        assert result.stderr.count(flag) == 1
    assert "Note" not in result.stdout
    assert list(load("messy.npz").tasks_) == sorted(STORES)
    predicted = parse(cli("predict", "messy.npz", "sales.csv").stdout)["prediction"]
    assert_allclose(predicted, expected.predict(SALES), rtol=1e-9)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("auto", "TandemRegressor"),
        ("diagonal", "CovarianceRidge"),
        ("full", "CovarianceRidge"),
        ("subspace", "SubspaceRegressor"),
    ],
)
def test_each_model_from_standard_input(cli, kind, name):
    arguments = ["fit", "-", *FIT, "--model", kind, "--json", "-o", "fitted.npz"]
    summary = json.loads(cli(*arguments, stdin=SALES.write_csv()).stdout)
    assert (summary["model"], summary["n_rows"], len(summary["tasks"])) == (name, 120, 6)
    assert summary["error"] < summary["pooled"]["error"]
    assert getattr(load("fitted.npz"), "structure", kind) == kind


def test_flags_become_the_estimator_s_arguments(cli):
    flags = "--features price* --drop price2 --categorical shelf --log units,price* --time day"
    cli("fit", "sales.csv", *FIT, *flags.split(), "--cv", 3, "--unseen", "error", "-o", "m.npz")
    arguments = {"categorical": "shelf", "log": ["units", "price*"], "time": "day", "cv": 3}
    direct = SharedRidge(task="store", **arguments).fit(SALES.drop("price2"), "units")
    assert_allclose(load("m.npz").coef_, direct.coef_)
    shown = json.loads(cli("inspect", "m.npz", "--json").stdout)
    assert shown["arguments"].items() >= (arguments | {"unseen": "error"}).items()
    assert {row["column"]: row["role"] for row in shown["columns"]}["shelf"] == "category"


def test_predict_repeats_the_input_and_flags_rows(cli, folder):
    cli("fit", "sales.csv", *FIT, "-o", "model.npz")
    rows = [
        "note,shelf,price2,price1,day,store",
        '"a, b",1,2.0,$2.50,2024-02-01,07',
        "0012,1,2.0,n/a,2024-02-01,07",
        "12..5,1,2.0,900,2024-02-01,Lyon",
    ]
    (folder / "new.csv").write_text("\n".join(rows))
    result = cli("predict", "model.npz", "new.csv", "--level", "80,95", "--out-of-range", "clip")
    assert all(map(str.startswith, result.stdout.splitlines(), rows))
    table = parse(result.stdout)
    assert table.select(ADDED[1:]).rows() == [(0, 0, 0), (0, 1, 0), (1, 0, 1)]
    assert (table["prediction-lo-95"] < table["prediction-lo-80"]).all()
    assert table["prediction"].min() > 1_000


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx"])
def test_predictions_in_parts_and_in_each_format(cli, expected, monkeypatch, name):
    monkeypatch.setattr(text_file, "CHUNK_BYTES", 1_000)
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 100)
    rows = SALES.with_columns(pl.col("store").replace("NA", "Lyon"))
    rows.write_csv("new.csv")
    result = cli("predict", "model.npz", "new.csv", "-o", name)
    assert result.stdout == ""
    assert result.stderr.count("population model") == 1
    assert f"{(rows['store'] == 'Lyon').sum()} rows unseen_task" in result.stderr
    written = read_table(name, labels=["store"])
    assert_frame_equal(written.drop(ADDED), rows)
    assert_allclose(written["prediction"], expected.predict(rows))


def test_predicting_on_predictions_keeps_both(cli):
    cli("predict", "model.npz", "sales.csv", "-o", "out.csv")
    first = json.loads(cli("predict", "model.npz", "out.csv", "--json").stdout)[0]
    assert first["prediction"] == first["input_prediction"]


@pytest.mark.parametrize("labels", [[7.0, 8.0, 10.0], ["7", "8", "10"], ["7.0", "8.0", "10.0"]])
def test_a_number_is_the_same_task_in_any_type(cli, labels):
    make_sales([7, 8, 10]).write_csv("numbered.csv")
    make_sales(labels).write_parquet("other.parquet")
    cli("fit", "numbered.csv", *FIT, "-o", "m.npz")
    assert load("m.npz").tasks_.tolist() == [7, 8, 10]
    same, other = (
        parse(cli("predict", "m.npz", name).stdout) for name in ("numbered.csv", "other.parquet")
    )
    assert_frame_equal(same[ADDED], other[ADDED])


def test_a_model_fitted_on_an_array_takes_columns_by_position(cli):
    table = make_sales([7, 8, 10])["store", "price1", "price2"]
    model = SharedRidge(task=0).fit(table.to_numpy(), SALES["units"])
    model.save("m.npz")
    table.write_csv("new.csv")
    predicted = parse(cli("predict", "m.npz", "new.csv").stdout)["prediction"]
    assert_allclose(predicted, model.predict(table.to_numpy()))


def test_adapt(cli, expected):
    new = make_sales(["Lyon"], rows=5)
    new.write_csv("new.csv")
    assert "'Lyon'" in cli("adapt", "model.npz", "new.csv", "-o", "grown.npz").stdout
    assert_allclose(load("grown.npz").coef_, expected.adapt(new).coef_)
    again = ["adapt", "grown.npz", "new.csv", "-o", "grown.npz"]
    assert "--existing update" in cli(*again, status=2).stderr
    assert "--keep-data" in cli(*again, "--existing", "update", status=2).stderr
    clone(expected).set_params(keep_data=True).fit(SALES, "units").adapt(new).save("grown.npz")
    result = cli(*again, "--existing", "update", "--json")
    assert json.loads(result.stdout) == {"added": [], "n_tasks": 7}
    assert_allclose(load("grown.npz").coef_, expected.adapt(pl.concat([new, new])).coef_, atol=1e-6)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv --target units", "no file absent.csv"),
        ("fit sales.csv --task stor --target units", "Did you mean 'store'?"),
        ("fit sales.csv --target store", "column 'store':"),
        ("fit sales.csv --target units --drop units", "another flag needs"),
        ("fit sales.csv --target units -o sales.csv", "would destroy"),
        ("fit sales.csv --target units -o absent/m.npz", "no folder absent"),
        ("fit sales.csv --target units --encoding klingon", "not a text encoding"),
        ("fit model.npz --target units", "is a model"),
        ("predict sales.csv model.npz", "not a tandemfit model"),
        ("predict model.npz sales.csv --level 0.9", "percent"),
        ("predict model.npz sales.csv -o model.npz", "would destroy"),
    ],
)
def test_a_mistake_is_one_message_and_changes_no_file(cli, folder, line, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = cli(*line.split(), status=2)
    assert result.stdout == ""
    assert result.stderr.count("Error: ") == 1
    assert message in result.stderr.splitlines()[-1]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "task", "target", "rows"),
    [
        ("school.csv", "school", "score", 15_362),
        ("lenk_computer.csv", "person", "rating", 3_800),
        ("parkinsons_telemonitoring.csv", "subject#", "total_UPDRS", 5_875),
        ("king_county_houses.csv.gz", "zipcode", "price", 21_613),
        ("ames.csv.gz", "Neighborhood", "Sale_Price", 2_930),
        ("orange_juice.csv.gz", "store,brand", "logmove", 106_139),
        ("chem97.csv.gz", "school", "score", 31_022),
        ("radon.csv", "county", "log.radon", 919),
        ("sleepstudy.csv", "Subject", "Reaction", 180),
    ],
)
def test_public_tables_fit_straight_from_their_files(cli, data_dir, name, task, target, rows):
    flags = ["--task", task, "--target", target, "--model", "ridge", "--json"]
    summary = json.loads(cli("fit", data_dir / name, *flags).stdout)
    assert summary["n_rows"] == rows
    assert summary["error"] < 1.02 * summary["pooled"]["error"]


def test_a_model_reads_later_files_as_it_read_the_first(cli, folder):
    rows = SALES.with_columns(
        pl.col("day").dt.strftime("%d/%m/%Y"),
        serial=45_000 + pl.int_range(120) * 7 % 400,
        mass=pl.format("{},500 kg", pl.int_range(120) % 3 + 1).replace("3,500 kg", "3,5 kg"),
        price2=pl.when(pl.int_range(120) == 5).then(99).otherwise("price2"),
    )
    rows.write_csv("first.csv")
    flags = ["--dates", "serial", "--missing-value", "price2=99"]
    assert "Filled 1 missing" in cli("fit", "first.csv", *FIT, *flags, "-o", "m.npz").stderr
    assert "serial:sin" in load("m.npz").coef_table()["feature"].tolist()
    whole = parse(cli("predict", "m.npz", "first.csv").stdout)
    assert whole["imputed"].arg_true().to_list() == [5]
    open_ended = rows["day"].str.contains(r"^0") & rows["mass"].str.contains("500")
    rows.filter(open_ended).write_csv("later.csv")
    later = parse(cli("predict", "m.npz", "later.csv").stdout)
    assert_allclose(later["prediction"], whole.filter(open_ended)["prediction"])
    rows.with_columns(mass=pl.lit("3 lb")).write_csv("later.csv")
    assert "fitted on 'kg'" in cli("predict", "m.npz", "later.csv", status=2).stderr


@pytest.mark.parametrize("chunk_bytes", [1_000, 10**6])
def test_weights_count_repeats(cli, monkeypatch, chunk_bytes):
    monkeypatch.setattr(text_file, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 100)
    monkeypatch.setattr("tandemfit._sources.files.WHOLE_BYTES", 1_000)
    weights = np.arange(120) % 3
    SALES.with_columns(n=weights).write_csv("weighted.csv")
    cli("fit", "weighted.csv", *FIT, "--weights", "N", "--keep-data", "-o", "m.npz")
    direct = SharedRidge(task="store").fit(SALES, "units", weights)
    assert_allclose(load("m.npz").coef_, direct.coef_, rtol=1e-5, atol=1e-5)
    cli("predict", "m.npz", "sales.csv")
    cli("adapt", "m.npz", "weighted.csv", "--existing", "update", "-o", "grown.npz")
    grown = direct.adapt(SALES, "units", weights, existing="update")
    assert_allclose(load("grown.npz").coef_, grown.coef_, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("chunk_bytes", [500, 10**6])
def test_labels_that_stand_once_and_row_numbers(cli, expected, monkeypatch, chunk_bytes):
    monkeypatch.setattr(text_file, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 100)
    once = pl.when(pl.col("store").is_first_distinct()).then("store")
    SALES.sort("store").with_columns(once).to_pandas().to_csv("outline.csv")
    notices = cli("fit", "outline.csv", *FIT, "-o", "m.npz").stderr
    assert "--no-fill-down" in notices and "numbers the rows" in notices
    assert_allclose(load("m.npz").coef_, expected.coef_, rtol=1e-6)
    assert "114 rows" in cli("fit", "outline.csv", *FIT, "--no-fill-down").stderr


def test_robust_is_a_flag_of_the_default_model(cli):
    cli("fit", "sales.csv", *FIT[:4], "--features", "price1", "--no-robust", "-o", "m.npz")
    assert load("m.npz").robust is False
    assert "leave them out" in cli("fit", "sales.csv", *FIT, "--robust", status=2).stderr


def test_predict_follows_the_policies_that_were_saved(cli, expected):
    load("model.npz").set_params(unseen="error").save("strict.npz")
    make_sales(["Lyon"], rows=2).write_csv("new.csv")
    cli("predict", "strict.npz", "new.csv", status=2)
    assert cli("predict", "strict.npz", "new.csv", "--unseen", "ignore").stderr.count("Lyon") == 0


def test_numbers_are_days_where_the_model_has_dates(cli, expected):
    SALES.with_columns(pl.col("day").cast(pl.Int32) + 25_569).write_csv("serial.csv")
    result = cli("predict", "model.npz", "serial.csv")
    assert "'day' as dates" in result.stderr
    assert_allclose(parse(result.stdout)["prediction"], expected.predict(SALES))
    SALES.with_columns(day=2024).write_csv("years.csv")
    assert "row 2, column 'day'" in cli("predict", "model.npz", "years.csv", status=2).stderr
