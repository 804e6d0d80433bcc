"""What a column means is noticed at the fit, and remembered for later rows."""

import uuid
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tandemfit import SharedRidge, TandemfitError, TandemfitWarning, load

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"g": np.arange(120) % 6, "x": RNG.normal(size=120)})
ROWS["y"] = 10 + ROWS.g + 2 * ROWS.x + RNG.normal(0, 0.3, 120)

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def fit(rows, **arguments):
    return SharedRidge(task="g", **arguments).fit(rows, "y")


@pytest.fixture
def reloaded(tmp_path):
    def again(model):
        model.save(tmp_path / "m.npz")
        return load(tmp_path / "m.npz")

    return again


@pytest.fixture(scope="module")
def model():
    with warnings.catch_warnings(action="error"):
        return fit(ROWS)


def with_cell(column, value, rows=ROWS):
    return rows.assign(**{column: rows[column].mask(rows.index == 7, value)})


@pytest.mark.parametrize(("column", "log"), [("x", None), ("y", None), ("y", "y")])
def test_a_code_is_named_wherever_rows_are_learned_from(model, column, log):
    rows, notice = with_cell(column, 999), rf"999 occurs 1 time in '{column}'.*--missing-value 999"
    with pytest.warns(TandemfitWarning, match=notice):
        fit(rows, log=log)
    stream = SharedRidge(task="g", log=log).partial_fit(rows[:60], "y").partial_fit(rows[60:], "y")
    with pytest.warns(TandemfitWarning, match=notice):
        stream.summary()
    with pytest.warns(TandemfitWarning, match=notice):
        model.adapt(rows.assign(g=9))
    with pytest.warns(TandemfitWarning, match="--missing-value 999"):
        model.evaluate(rows)


@pytest.mark.parametrize(
    ("days", "notice"),
    [
        (45292 + np.arange(120), "Excel's day numbers for 2024-01-01 to 2024-04-29"),
        (20240101 + np.arange(120) % 28, "dates written like 20240101"),
    ],
)
def test_numbers_that_are_dates_get_a_notice(days, notice):
    with pytest.warns(TandemfitWarning, match=notice):
        fit(ROWS.assign(OrderDate=days))
    with warnings.catch_warnings(action="error"):
        fit(ROWS.assign(price=45292 + np.arange(120), days=np.arange(120)))


@pytest.mark.parametrize("mark", ["X", "<0.5"])
def test_a_mark_among_a_feature_s_numbers_is_missing_but_stops_a_target(reloaded, mark):
    holes = ROWS.assign(x=ROWS.x.round(2).mask(ROWS.g > 3))
    marked = holes.assign(x=holes.x.map(str).where(holes.x.notna(), mark))
    with pytest.warns(
        TandemfitWarning, match=f"'{mark}' among the numbers in 'x' as missing, in 40"
    ):
        model = reloaded(fit(marked, missing="impute"))
    assert_allclose(model.predict(marked[4:5]), fit(holes, missing="impute").predict(holes[4:5]))
    with pytest.raises(TandemfitError, match=f"'x' holds '{mark}'"):
        SharedRidge(task="g", missing="impute").fit(marked, "x")


def test_the_order_of_dates_and_the_unit_are_remembered(reloaded):
    days = pd.date_range("2023-03-01", periods=120)
    rows = ROWS.assign(day=days.strftime("%d/%m/%Y"), mass=[f"{n % 7}.5 kg" for n in range(120)])
    model = reloaded(fit(rows))
    assert_allclose(model.predict(rows[1:3]), model.predict(rows.assign(day=days))[1:3])
    with pytest.raises(TandemfitError, match=r"'mass' is in 'lb'.*fitted on 'kg'"):
        model.predict(rows.assign(mass="3 lb"))
    assert_allclose(*(model.predict(rows.assign(mass=mass)) for mass in ("3 KG", 3)))


def test_a_label_in_another_case_is_the_known_one_unless_case_tells_labels_apart(reloaded):
    rows = ROWS.assign(member=np.where(ROWS.x > 0, "Yes", "No"), grade=["a", "A", "b", "c"] * 30)
    model = reloaded(fit(rows))
    with pytest.warns(TandemfitWarning, match="'YES'.* counted as the model's 'Yes'"):
        assert_allclose(
            model.predict(rows.assign(member=rows.member.str.upper())), model.predict(rows)
        )
    assert_allclose(*(model.predict(rows.assign(grade=grade)) for grade in ("a.", "new")))


@pytest.mark.parametrize(
    ("known", "given", "hint"),
    [("00{}", 1, "1 may be the model's '001'.*zeros"), ("N{}", "n1", "'n1' may be.*'N1'.*case")],
)
def test_an_unseen_task_that_looks_like_a_known_one_is_pointed_out(known, given, hint):
    model = fit(ROWS.assign(g=ROWS.g.map(known.format)))
    with pytest.warns(TandemfitWarning, match=hint):
        assert model.predict_table(ROWS.assign(g=given))["unseen_task"].all()


def test_roles_are_found_in_the_index(model, reloaded):
    indexed = ROWS.assign(year=range(120)).set_index(["g", "year"])
    other = reloaded(fit(indexed))
    assert_allclose(other.coef_, model.coef_)
    for fitted, rows in (other, indexed), (other, ROWS), (model, indexed):
        assert_allclose(fitted.predict(rows), model.predict(ROWS))
    assert other.evaluate(indexed).to_dict() == model.evaluate(ROWS).to_dict()


@pytest.mark.parametrize(
    "rows",
    [
        ROWS[:2].to_dict("records"),
        ROWS[:2].to_dict("list"),
        ROWS[:2].to_dict("series"),
        {"x": ROWS.x[:2].to_numpy(), "g": pl.Series([0, 1])},
        [{"g": 0, "x": ROWS.x[0], "remark": "late"}, {"x": ROWS.x[1], "g": "1"}],
    ],
)
def test_dicts_are_tables(model, rows):
    assert_allclose(model.predict(rows), model.predict(ROWS[:2]))


def test_single_values_in_a_dict(model):
    assert_allclose(model.predict({"g": 0, "x": ROWS.x[0]}), model.predict(ROWS[:1]))
    assert_allclose(model.predict({"g": 0, "x": [0, 1]}) @ [-1, 1], model.coef_[0, 0])
    with pytest.raises(TandemfitError, match="'g' has 3 values, and another has 4"):
        model.predict({"g": [0, 1, 2], "x": [0, 1, 2, 3]})


@pytest.mark.parametrize("label", [lambda g: pd.Timedelta(days=g), lambda g: uuid.UUID(int=g)])
def test_durations_and_uuids_are_labels_that_can_be_saved(model, reloaded, label):
    rows = ROWS.assign(g=[label(g) for g in ROWS.g.tolist()])
    assert_allclose(reloaded(fit(rows)).predict(rows), model.predict(ROWS))


def test_adapting_widens_the_range_of_its_own_tasks_alone(reloaded):
    before = fit(ROWS, out_of_range="clip")
    after = before.adapt(pd.DataFrame({"g": -1, "x": [0, 50], "y": [10, 110]}))
    after = reloaded(after.adapt(pd.DataFrame({"g": 9, "x": [0, 1], "y": [10, 12]})))
    others = pd.DataFrame({"g": [0, 5, 77], "x": 40.0})
    pd.testing.assert_frame_equal(after.predict_table(others), before.predict_table(others))
    own = after.predict_table(others.assign(g=[-1, -1, 9], x=[40, 60, 40]))
    assert_array_equal(own["out_of_range"], [False, True, True])
    assert_allclose(own["prediction"][:2], [90, 110], rtol=0.05)


def test_numbers_that_dask_made_text_get_a_notice():
    dd = pytest.importorskip("dask.dataframe")
    frame = dd.from_pandas(ROWS.assign(n=(ROWS.index % 7).astype(object)), npartitions=2)
    with pytest.warns(TandemfitWarning, match="'n' holds whole numbers as text.*Dask"):
        fit(frame)


def test_a_file_holds_the_arguments_of_the_fit_and_the_latest_policies(reloaded):
    model = fit(ROWS, alpha_task=dict.fromkeys(range(6), 5.0))
    model.set_params(task="x", alpha_task=1.0, log="y", unseen="error")
    for again in reloaded(model), model.adapt(ROWS.assign(g=9)):
        assert (again.task, again.alpha_task, again.log) == (
            "g",
            dict.fromkeys(range(6), 5.0),
            None,
        )
        assert again.unseen == "error"


def test_a_saved_file_keeps_its_habits_and_each_task_s_range():
    """Never save this fixture again."""
    model = load(Path(__file__).parents[1] / "fixtures" / "models" / "habits-2.npz")
    rows = {"shop": [0, 9], "day": "01/04/2023", "mass": "20 kg", "member": "YES"}
    assert_allclose(model.predict(rows), [14.86626129, 40.911027171], rtol=1e-8)
    with pytest.raises(TandemfitError, match="fitted on 'kg'"):
        model.predict(rows | {"mass": "20 lb"})
