import datetime
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tandemfit import TandemfitError, TandemfitWarning
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema_file import schema_from_file, schema_to_file
from tandemfit._io.model_file import read_model, write_model
from tandemfit._sources import open_source

pytestmark = pytest.mark.filterwarnings("error")

SHOPS = {
    "store": ["b", "a", "b", "a", "c", "a"],
    "price": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    "colour": ["red", "blue", "red", "red", "blue", "green"],
    "open": [True, False, True, True, False, True],
    "sales": [2.0, 1.0, 4.0, 3.0, 6.0, 5.0],
}


def arrow_table(columns):
    return pytest.importorskip("pyarrow", reason="pyarrow is not installed").table(columns)


def nullable_frame(columns):
    return pd.DataFrame(columns).convert_dtypes()


every_library = pytest.mark.parametrize(
    "frame", [pd.DataFrame, nullable_frame, pl.DataFrame, arrow_table]
)


def read(table, y="sales", weight=None, schema=None, **roles):
    source = open_source(table, y, weight, Roles(**roles), n_folds=0, seed=0, schema=schema)
    return source.schema, source.reduce(lambda rows: rows, None)


def shops(**changes):
    return pd.DataFrame(SHOPS | changes)


@every_library
def test_every_library_gives_the_same_rows(frame):
    schema, rows = read(frame(SHOPS), task="store")
    assert schema.tasks.values.tolist() == ["a", "b", "c"]
    assert schema.coef_names == ["price", "colour=blue", "colour=green", "colour=red", "open"]
    assert_array_equal(rows.task, [1, 0, 1, 0, 2, 0])
    assert_array_equal(rows.x[:2], [[1, 0, 0, 1, 1], [2, 1, 0, 0, 0]])
    assert_array_equal(rows.y[:, 0], SHOPS["sales"])
    assert_array_equal(schema.encode(frame(SHOPS)).x, rows.x)


@pytest.mark.parametrize("convert", [list, np.array, lambda rows: np.array(rows, dtype=object)])
def test_rows_of_mixed_text_and_numbers(convert):
    table = convert([["b", 1, "red"], ["a", 2.5, "blue"], ["b", 3, "red"]])
    schema, rows = read(table, [1, 2, 3], task=0)
    assert schema.coef_names == ["x1", "x2=blue", "x2=red"]
    assert_array_equal(rows.x, [[1, 0, 1], [2.5, 1, 0], [3, 0, 1]])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("task", [0, 2, -1])
def test_arrays_with_the_task_anywhere(dtype, order, task):
    table = np.random.default_rng(0).integers(0, 5, (40, 4)).astype(dtype, order=order)
    schema, rows = read(table, np.arange(40), task=task)
    assert_array_equal(rows.x, np.delete(table, task, axis=1))
    assert_array_equal(schema.tasks.values[rows.task], table[:, task])
    assert np.shares_memory(rows.x, table) == (dtype == np.float64 and order == "C" and task != 2)


def test_shapes_and_names_of_targets():
    table = shops().drop(columns="sales")
    for y, names, flat in [
        (SHOPS["sales"], ["y"], True),
        (shops()["sales"], ["sales"], True),
        (pl.Series("units", SHOPS["sales"]), ["units"], True),
        (np.ones((6, 2)), ["y0", "y1"], False),
        (shops()[["sales"]], ["sales"], False),
        (["price", "open"], ["price", "open"], False),
    ]:
        schema, rows = read(table, y, task="store")
        assert (schema.target_names, schema.layout.flat) == (names, flat)
        assert rows.y.shape == (6, len(names))
    assert "price" not in schema.coef_names


def test_a_target_left_among_the_features_gets_a_notice():
    with pytest.warns(TandemfitWarning, match="also a feature"):
        read(shops(), shops()["sales"])


@pytest.mark.parametrize("fitted", [[7, 10], [7.0, 10.0], ["7", "10"], ["7.0", "10.0"]])
@pytest.mark.parametrize("later", [7, 7.0, "7", "7.0"])
def test_one_task_in_any_spelling(fitted, later):
    schema, rows = read(pd.DataFrame({"t": fitted, "sales": [1, 2]}), task="t")
    assert schema.tasks.values.tolist() == sorted(fitted)
    assert schema.encode(pl.DataFrame({"t": [later]})).task == rows.task[0]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_dates_as_task_labels(frame):
    days = [datetime.date(2024, 3, 1), datetime.date(2023, 3, 1)]
    schema, _ = read(frame({"t": days, "sales": [1, 2]}), task="t")
    assert schema.tasks.values.tolist() == sorted(days)
    for later in ["2024-03-01"], pd.to_datetime(["2024-03-01"]):
        assert schema.encode(pd.DataFrame({"t": later})).task == 1


def test_padded_labels_stay_apart():
    labels = ["007", "07", "7", "Genève", "NA", "None"]
    with pytest.warns(TandemfitWarning, match="'NA' is taken as a label"):
        schema, _ = read(shops(store=labels), task="store", unseen="ignore")
    assert schema.tasks.values.tolist() == labels
    assert_array_equal(schema.tasks.codes([7, "07", "0007", "None"]), [2, 1, -1, 5])


def test_several_task_columns_and_groups():
    schema, rows = read(shops(), task=["store", "colour"], share_within="colour", unseen="ignore")
    assert schema.tasks.values[rows.task].tolist() == list(
        zip(SHOPS["store"], SHOPS["colour"], strict=True)
    )
    assert schema.tasks.values.tolist() == sorted(schema.tasks.values)
    assert schema.group_labels.values[schema.groups[rows.task]].tolist() == SHOPS["colour"]
    new = schema.encode(shops(store=list("bzzcaa"), colour=["red", "red", "pink"] * 2))
    assert_array_equal(new.task, [3, -1, -1, -1, 2, -1])
    assert_array_equal(new.group, [2, 2, -1, 2, 2, -1])


def test_groups_from_a_column_that_is_not_a_task_column():
    table = shops(region=["north", "south", "north", "south", "north", "south"])
    schema, _ = read(table, task="store", share_within="region")
    assert_array_equal(schema.groups, [1, 0, 0])
    with pytest.raises(TandemfitError, match="Task 'a' is in more than one"):
        read(table, task="store", share_within="colour")


def test_rows_of_zero_weight_leave_no_trace():
    table = shops(price=[1, 2, 3, 4, np.inf, np.nan])
    schema, rows = read(table, weight=[1, 2, 1, 1, 0, 0], task="store")
    assert schema.tasks.values.tolist() == ["a", "b"]
    assert "colour=green" not in schema.coef_names
    assert schema.ranges["price"] == (1, 4)
    assert_array_equal(rows.count, [1, 2, 1, 1])


@every_library
def test_imputing_uses_the_weighted_mean_of_the_task(frame):
    holes = {
        "price": [1.0, None, 3.0, 4.0, None, 6.0],
        "colour": [None, "blue", "red", "red", "blue", "green"],
        "sales": [2.0, 1.0, 4.0, 3.0, 6.0, 5.0],
    }
    with pytest.warns(TandemfitWarning, match="Filled 3 missing values in 'price' and 'colour'"):
        schema, rows = read(
            frame(SHOPS | holes), weight=[10, 10, 10, 30, 10, 10], task="store", missing="impute"
        )
    overall = (1 + 3 + 12 + 6) / 6
    assert_allclose(rows.x[:, 0], [1, 4.5, 3, 4, overall, 6])
    assert_array_equal(rows.x[0, 1:4], [0, 0, 1])
    with pytest.warns(TandemfitWarning):
        new = schema.encode(shops(store=list("abzaaa"), price=[None] * 3 + [1.0] * 3))
    assert_allclose(new.x[:3, 0], [4.5, 2, overall])
    assert_array_equal(np.argwhere(new.imputed), [[0, 0], [1, 0], [2, 0]])


@every_library
def test_rows_without_task_or_target_are_left_out_and_counted(frame):
    table = frame(SHOPS | {"store": [1, None, 1, 2, 2, 3], "sales": [1.0, 2, 3, 4, 5, None]})
    with pytest.warns(TandemfitWarning, match="Left out 2 rows"):
        schema, rows = read(table, task="store", missing="impute")
    assert schema.tasks.values.tolist() == [1, 2]
    assert_array_equal(rows.x[:, 0], [1, 3, 4, 5])


def test_imputing_never_writes_to_the_table():
    table = np.array([[0, 1.0], [0, np.nan], [0, 3.0]])
    with pytest.warns(TandemfitWarning):
        assert read(table, [1, 2, 3], task=0, missing="impute")[1].x[1, 0] == 2
    assert np.isnan(table[1, 1])


def test_ids_and_free_text_are_left_out_and_real_numbers_are_not():
    n = 6000
    unique = np.random.default_rng(0).permutation(n)
    table = pd.DataFrame(
        {
            **dict.fromkeys(["id", "rownames", "orderID", "Unnamed: 0"], unique),
            **dict.fromkeys(["area", "paid", "day", "price_index", "sales"], unique),
            "shelf_id": unique % 9,
            "comment": [f"note {i}" if i else None for i in unique],
        }
    )
    with pytest.warns(TandemfitWarning, match="Left out"):
        schema, _ = read(table)
    assert schema.coef_names == ["area", "paid", "day", "price_index", "shelf_id"]
    assert schema.encode(table[schema.coef_names]).x.shape == (n, 5)
    with pytest.raises(TandemfitError, match="'comment' has more labels than the limit"):
        read(table[["comment", "sales"]].dropna(), categorical="comment")


def test_a_second_name_for_the_task_is_left_out():
    store = np.arange(20) % 5
    table = pd.DataFrame({"store": store, "sales": 1.0, "name": np.array(list("edcba"))[store]})
    with pytest.warns(TandemfitWarning, match="'name': another name for the task"):
        assert read(table, task="store")[0].n_features == 0
    assert (
        read(table.assign(name=list("abcde") * 3 + list("bcdea")), task="store")[0].n_features == 5
    )


def test_labels_that_look_alike_get_a_notice():
    with pytest.warns(TandemfitWarning, match="'LGA', 'LGA.' and 'lga' differ only"):
        schema, _ = read(shops(store=["LGA", "lga", "LGA.", "JFK", "JFK", "JFK"]), task="store")
    assert schema.n_tasks == 4


DAYS = [datetime.date(2020 + i, 1 + 6 * (i % 2), 1) for i in range(6)]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"day": DAYS}),
        pd.DataFrame({"day": pd.to_datetime(DAYS).tz_localize("UTC").tz_convert("Asia/Kolkata")}),
        pd.DataFrame({"day": [day.isoformat() for day in DAYS]}),
        pd.DataFrame({"day": [day.isoformat()[:7] for day in DAYS]}),
        pl.DataFrame({"day": DAYS}),
    ],
)
def test_a_date_becomes_a_trend_and_a_season(table):
    schema, rows = read(table, SHOPS["sales"])
    assert schema.coef_names == ["day:trend", "day:sin", "day:cos"]
    assert_allclose(rows.x[:, 0], [50, 51.5, 52, 53.5, 54, 55.5], atol=0.01)
    assert_allclose(rows.x[:, 2], [1, -1] * 3, atol=0.01)
    assert "2020-01-01 to 2025-07-01" in schema.describe()["detail"][0]
    assert not schema.encode(pd.DataFrame({"day": ["2026-03-01"]})).out_of_range.any()


def test_logarithms_by_pattern():
    schema, rows = read(shops(price2=SHOPS["price"]), task="store", log=["price*", "sales"])
    assert_allclose(rows.x[:, [0, -1]].T, [np.log(SHOPS["price"])] * 2)
    assert_allclose(rows.y[:, 0], np.log(SHOPS["sales"]))
    assert schema.log_targets.tolist() == [True]
    assert_array_equal(schema.targets(shops())[:, 0], SHOPS["sales"])


def test_a_log_link_is_suggested_only_for_a_skewed_target():
    x = np.random.default_rng(0).standard_normal((500, 1))
    with pytest.warns(TandemfitWarning, match="family='gamma'"):
        read(x, np.exp(x[:, 0]))
    read(x, np.exp(x[:, 0]), log="y")
    read(x, 1e9 + x[:, 0])


def test_later_tables_may_differ_in_columns_and_labels():
    schema, rows = read(shops(), task="store")
    later = shops(extra=1)[["extra", "open", "colour", "price", "store"]]
    assert_array_equal(schema.encode(later.rename(columns={"price": " Price "})).x, rows.x)
    assert_array_equal(schema.encode(shops().drop(columns="sales").to_numpy()).x, rows.x)
    with pytest.warns(TandemfitWarning, match="'pink'"):
        assert_allclose(schema.encode(shops(colour="pink")).x[0, 1:4], [2 / 6, 1 / 6, 3 / 6])
    with pytest.raises(TandemfitError, match=r"no column 'price'.*'prices'"):
        schema.encode(later.rename(columns={"price": "prices"}))


def test_policies_for_unseen_tasks():
    schema, _ = read(shops(), task="store")
    later = shops(store=list("abzabz"))
    with pytest.warns(TandemfitWarning, match=r"2 rows of 1 unseen task \('z'\)"):
        assert_array_equal(schema.encode(later).task, [0, 1, -1] * 2)
    schema.with_policies(Roles(unseen="ignore")).encode(later)
    with pytest.raises(TandemfitError, match="first in row 2"):
        schema.with_policies(Roles(unseen="error")).encode(later)


def test_policies_for_values_out_of_range():
    schema, _ = read(shops(), task="store", log="price")
    assert schema.encode(shops(price=[1, 2, 3, 4, 6, 6.1])).out_of_range.tolist()[4:] == [0, 1]
    later = shops(price=[1, 2, 600, 4, 5, 6])
    with pytest.warns(TandemfitWarning, match=r"'price' is 600 in row 2.*range of 1 to 6"):
        schema.encode(later)
    clipped = schema.with_policies(Roles(out_of_range="clip")).encode(later)
    assert clipped.x[2, 0] == np.log(6)
    assert np.flatnonzero(clipped.out_of_range).tolist() == [2]
    with pytest.raises(TandemfitError, match="row 2"):
        schema.with_policies(Roles(out_of_range="error")).encode(later)


def test_new_tasks_join_with_the_features_frozen():
    first, weight = shops(store=[20, 10, 20, 10, 30, 10]), [10] * 6
    schema, _ = read(first, weight=weight, task="store", missing="impute")
    later = shops(store=["15", "15", "20", "15", "15", "15"], colour=["pink"] + ["red"] * 5)
    grown, rows = read(later, weight=weight, schema=schema, missing="impute")
    assert grown.tasks.values.tolist() == [10, 15, 20, 30]
    assert grown.coef_names == schema.coef_names
    assert_array_equal(schema.index_in(grown).tasks, [0, 2, 3])
    assert_array_equal(rows.task, [1, 1, 2, 1, 1, 1])
    assert_allclose(grown.means[:, 0], [4, 3.6, 2, 5, 3.5])


@pytest.mark.parametrize("task", [None, "store", "day", ["store", "open"]])
def test_a_schema_survives_its_file_and_pickling(tmp_path, task):
    table = shops(day=DAYS, size=[1, 2, 1, 2, 1, 2])
    roles = {"log": "price", "categorical": "size", "missing": "impute", "out_of_range": "clip"}
    schema, _ = read(table, task=task, **roles)
    write_model(tmp_path / "m.npz", "Schema", *schema_to_file(schema))
    later = table.assign(price=[None, 50, 1, 2, 3, 4], colour="pink")
    for copy in (
        schema_from_file(read_model(tmp_path / "m.npz")),
        pickle.loads(pickle.dumps(schema)),
    ):
        assert copy.tasks.values.tolist() == schema.tasks.values.tolist()
        assert copy.describe().to_records() == schema.describe().to_records()
        with warnings.catch_warnings(action="ignore"):
            for ours, theirs in zip(copy.encode(later), schema.encode(later), strict=True):
                assert_array_equal(ours, theirs)


def test_every_damaged_entry_of_a_schema_file_is_refused(tmp_path):
    header, arrays = schema_to_file(read(shops(), task="store", missing="impute")[0])
    broken = [(header | {key: -3.5}, arrays) for key in header]
    broken += [(header, arrays | {key: array[:-1]}) for key, array in arrays.items()]
    for contents in broken:
        write_model(tmp_path / "m.npz", "Schema", *contents)
        with pytest.raises(TandemfitError, match="damaged"):
            schema_from_file(read_model(tmp_path / "m.npz"))


@pytest.mark.parametrize(
    ("table", "arguments", "message"),
    [
        (shops(), {"task": "stor"}, "Did you mean 'store'"),
        (shops(), {"task": 9}, "position 9, but X has 5 columns"),
        (shops(), {"task": 1.5}, "name or position"),
        (shops(), {"task": "sales"}, "cannot be the target"),
        (shops(), {"share_within": "store"}, "needs task"),
        (shops(), {"missing": "drop"}, "missing must be 'error' or 'impute'"),
        (shops(), {"log": "cost*"}, "matches no numeric"),
        (shops(), {"y": None}, "requires y to be passed"),
        (shops(), {"y": [1, 2]}, "inconsistent numbers of samples"),
        (shops(), {"y": "colour"}, "'colour' holds labels"),
        (shops(), {"weight": [0] * 6}, "weight is zero"),
        (shops(), {"weight": [1, 1, -1, 1, 1, 1]}, "-1.0 in row 2"),
        (shops(), {"weight": [1, 1]}, "one weight for each"),
        (shops(store=[0.5] * 6), {"task": "store"}, "ColumnTransformer"),
        (shops(price=[1, 2, np.nan, 4, 5, 6]), {}, r"'price' has a missing value \(NaN\) in row 2"),
        (shops(price=[1, 2, 3, -np.inf, 5, 6]), {"missing": "impute"}, "-inf in row 3"),
        (shops(price=[1, 2, 3, 4, 1e200, 6]), {}, "in row 4.*The limit is"),
        (np.ma.masked_equal(np.eye(6), 1), {"y": np.ones(6)}, "missing value"),
        (shops(price=[1, 0, 3, 4, 5, 6]), {"log": "price"}, "holds 0 in row 1"),
        (shops(sales=[1, 2, 3, 4, -5, 6]), {"log": "sales"}, "holds -5 in row 4"),
        (shops(price=["1.5", "2", "12..5", "4", "5", "6"]), {}, "'price' holds '12..5' in row 2"),
        (shops(price=[{}] * 6), {}, "must be a string, a date or a number"),
        (shops().rename(columns={"open": "price"}), {}, "two columns named 'price'"),
        (shops().iloc[:0], {}, "0 samples"),
        (pl.LazyFrame(SHOPS), {}, "Collect it"),
        (np.ones((6, 2)), {"y": np.ones(6), "task": "store"}, "no column names"),
        (np.ones(6), {"y": np.ones(6)}, "Reshape your data"),
        (np.ones((6, 2), complex), {"y": np.ones(6)}, "Complex data not supported"),
        (sparse.eye_array(6).tocsr(), {"y": np.ones(6)}, "[Ss]parse"),
    ],
)
def test_bad_input_is_named(table, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        read(table, **arguments)
