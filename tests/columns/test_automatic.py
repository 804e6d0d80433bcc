"""What curves="auto" makes of columns as they come."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest

from tandemfit import SharedRidge, TandemfitError, TandemfitWarning, TandemRegressor, load
from tandemfit._columns.roles import Roles
from tandemfit._columns.table import as_columns
from tandemfit._sources import open_source
from tandemfit._sources.accumulator import Accumulator
from tandemfit._sources.shards import Shards
from tandemfit._sources.source import Chunk
from tandemfit._sources.stream import StreamSource

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

AUTO = {"curves": "auto", "missing": "impute"}


def messy(seed=0, n=400):
    rng = np.random.default_rng(seed)
    hours = rng.integers(0, 24 * 200, n)
    table = pd.DataFrame(
        {
            "task": rng.integers(0, 8, n),
            "x": rng.normal(size=n),
            "income": np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n)),
            "colour": rng.choice(np.array(["red", "blue", None]), n),
            "maker": rng.choice(np.array([None, *(f"m{i}" for i in range(30))]), n),
            "note": [f"note {i}" for i in range(n)],
            "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"),
        }
    )
    table["y"] = table.x + 2 * table.income.isna() - 3 * table.colour.isna()
    table["y"] += 0.1 * rng.normal(size=n)
    table.loc[[150, 151, 390], "x"] = -999
    table.loc[200:209, "when"] = pd.NaT
    table.loc[[160, 300], "y"] = 9999
    return table


def schema_of(table, **roles):
    y = table.y if "y" in table else np.arange(len(table)) % 7 / 7
    features = table.drop(columns="y", errors="ignore")
    return open_source(features, y, None, Roles(**AUTO | roles), n_folds=0, seed=0).schema


def test_each_kind_of_column():
    schema = schema_of(messy(), task="task")
    layout, names = schema.layout, schema.coef_names
    assert names[:4] == ["x", "income", "income:missing", "colour=(missing)"]
    assert {"when:weekday_sin1", "when:hour_cos2", "when:missing"} <= set(names)
    assert layout.groupings == ("maker",) and "(missing)" in schema.levels[0].values
    assert list(layout.left_out) == ["note"]
    assert (layout.codes, layout.target_codes) == ({"x": (-999,)}, {"y": (9999,)})
    assert (schema.n_incomplete, names[schema.clock]) == (2, "when:trend")


@pytest.mark.parametrize("curves", [False, True])
def test_only_auto_changes_the_features(curves):
    schema = schema_of(messy(), task="task", curves=curves)
    assert schema.n_features == 2 + 2 + 30 + 3 and schema.ranges["x"][0] == -999
    assert not schema.layout.groupings and schema.clock is None


def test_categorical_keeps_indicators_for_many_labels():
    schema = schema_of(messy(), task="task", categorical="maker")
    assert not schema.layout.groupings and "maker=m29" in schema.coef_names


@pytest.mark.parametrize("streamed", ["chunks", "partial_fit"])
def test_rows_in_pieces_give_the_statistics_of_the_whole(streamed):
    table, roles = messy(), Roles(task="task", **AUTO)
    pieces = [table[start : start + 50] for start in range(0, len(table), 50)]
    if streamed == "chunks":
        chunks = Shards([Chunk(as_columns(piece), "y") for piece in pieces])
        source = StreamSource(chunks, roles, n_folds=5, seed=0)
    else:
        kept = Accumulator.start(pieces[0], "y", None, roles, n_folds=5, seed=0)
        for piece in pieces[1:]:
            kept = kept.add(piece, "y", None)
        source, roles = kept.source(roles), Roles(task="task", categorical="maker", **AUTO)
        assert not source.schema.layout.has_terms
    whole = open_source(table, "y", None, roles, n_folds=5, seed=0)
    assert source.schema.coef_names == whole.schema.coef_names
    assert source.schema.layout.groupings == whole.schema.layout.groupings
    assert source.schema.clock == whole.schema.clock
    ours, theirs = source.statistics(), whole.statistics()
    np.testing.assert_allclose(ours.mean, theirs.mean, atol=1e-9)
    np.testing.assert_allclose(ours.scatter(), theirs.scatter(), atol=1e-7)


def test_holes_inform_predictions_and_the_file_keeps_it_all():
    train, test = messy(0), messy(1)
    model = TandemRegressor(task="task", **AUTO).fit(train, "y")
    clean = (test.x > -999) & (test.y < 9999)
    assert np.sqrt(np.mean(np.square(model.predict(test) - test.y)[clean])) < 0.3
    loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(loaded.predict(test), model.predict(test))
    assert loaded._fitted.schema.clock == model._fitted.schema.clock
    np.testing.assert_allclose(model.explain(test).sum(axis=1), model.predict(test))
    holes = pd.DataFrame({name: [None] for name in train})
    assert np.isfinite(model.predict_interval(holes)).all()
    new = test.assign(task=test.task + 100, income=test.income.fillna(-9999))
    assert np.abs(model.adapt(new, "y").predict(new) - test.y)[clean].mean() < 0.3
    with pytest.raises(TandemfitError, match="partial_fit keeps only"):
        model.partial_fit(test, "y")


def test_partial_fit_goes_on_from_a_fitted_model():
    first, second = (messy(seed).drop(columns="maker") for seed in (0, 1))
    model = SharedRidge(task="task", **AUTO).partial_fit(first, "y")
    model._adopt(model._fitted)
    names = model.coef_names_
    assert model.partial_fit(second, "y").coef_names_ == names
    assert model.shared_coef_[names.index("income:missing")] == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(
    ("every", "zone", "cycles"),
    [
        ("MS", None, ("season",)),
        ("BME", None, ("season",)),
        ("W", None, ("season",)),
        ("D", None, ("weekday",)),
        ("D", "Europe/Berlin", ("weekday",)),
        ("5h", None, ("weekday", "hour")),
        ("20min", None, ("hour",)),
        ("s", None, ()),
    ],
)
def test_a_date_gives_the_cycles_that_the_rows_show(every, zone, cycles):
    table = pd.DataFrame({"when": pd.date_range("2020-01-01", periods=200, freq=every, tz=zone)})
    assert schema_of(table).layout.cycles["when"] == cycles


@pytest.mark.parametrize(
    ("ranges", "clock"),
    [
        ({"Year.Remod": (1950, 2010), "Yr.Sold": (2006, 2010), "area": (1900, 2100)}, "Yr.Sold"),
        ({"yearVeh": (1960, 2003), "yearacc": (1997, 2002)}, "yearacc"),
        ({"birth_year": (1990, 2000), "year": (2013, 2013), "years": (0, 40)}, None),
    ],
)
def test_the_clock_is_the_year_in_which_rows_happened(ranges, clock):
    table = pd.DataFrame({name: np.linspace(*ends, 50).round() for name, ends in ranges.items()})
    for own in table, table[table.columns[::-1]]:
        schema = schema_of(own)
        assert (None if schema.clock is None else schema.coef_names[schema.clock]) == clock


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        ([*range(18, 90), 999, -9999], (-9999, 999)),
        ([1, 2, 3, 4] * 10 + [9] * 3, (9,)),
        ([*range(700), 999], ()),
        ([2.99, 3.99, 9.99] * 12, ()),
        ([0, 999] * 20, ()),
        ([*range(40), 100_000], ()),
        ([1, 2, 3, 999], ()),
    ],
)
def test_only_a_code_far_from_all_else_is_missing(values, codes):
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        assert schema_of(pd.DataFrame({"x": values})).layout.codes.get("x", ()) == codes
    assert not any("99999.999" in str(notice.message) for notice in notices)


def test_a_code_is_missing_before_it_could_be_refused_and_at_predicting():
    table = pd.DataFrame({"x": np.arange(1.0, 41), "z": np.arange(40.0), "y": np.arange(40) % 5})
    table.loc[3, ["x", "y"]] = -99
    with pytest.warns(TandemfitWarning, match="Read -99 in 'x' and 'y' as missing.*To keep"):
        schema = schema_of(table, log="x", family="poisson")
    rows = schema.encode({"x": [-99, -9999, 5, 5], "z": [1, 1, 9999, 99]})
    assert rows.imputed.tolist() == [[True, False], [True, False], [False, True], [False, False]]
    assert schema_of(table, missing="error").ranges["x"][0] == -99


def test_a_row_to_predict_may_lack_its_exposure():
    table = pd.DataFrame({"x": np.arange(40.0), "days": [1.0, 3] * 20, "y": np.arange(40) % 5})
    schema = schema_of(table, family="poisson", exposure="days")
    with pytest.warns(TandemfitWarning, match="mean exposure, 2"):
        assert np.exp(schema.encode({"x": 1, "days": [None, 5]}).offset) == pytest.approx([2, 5])


def test_a_mean_or_a_range_of_few_values_is_not_kept():
    table = pd.DataFrame({"task": [0] * 10 + [1] * 11, "x": [*range(10), *[77.5] * 9, None, None]})
    schema = schema_of(table, task="task", curves=False)
    assert schema.means[:, 0] == pytest.approx([4.5, table.x.mean(), table.x.mean()])

    def adapted(schema, task, x):
        new, y = {"task": task, "x": x}, np.ones(len(x))
        return open_source(new, y, None, schema.roles, n_folds=0, seed=0, schema=schema).schema

    schema = adapted(schema, 3, [200.0])
    for n, mean, high in (9, table.x.mean(), 200), (10, 123.4, 123.4):
        grown = adapted(schema, 2, [123.4] * n)
        assert (grown.means[2, 0], grown.task_ranges[2, 1, 0]) == pytest.approx((mean, high))


def test_a_wide_table_gives_one_notice_on_each_topic():
    rng, kinds = np.random.default_rng(0), {}
    for i in range(20):
        kinds[f"label{i}"] = rng.choice(["a", "A", "b"], 100)
        kinds[f"level{i}"] = [f"l{code}" for code in rng.integers(30, size=100)]
        kinds[f"marked{i}"] = [*map(str, rng.random(90)), *["trace"] * 10]
        kinds[f"coded{i}"] = [*rng.random(99), -999]
    table = pd.DataFrame(kinds)
    with pytest.warns(TandemfitWarning) as notices:
        schema = schema_of(table)
    assert len(notices) == 4 and "Likewise in 'marked1'" in str(notices[0].message)
    with pytest.warns(TandemfitWarning) as notices:
        schema.encode(table.assign(**dict.fromkeys(table.filter(regex="^l"), "new")))
    assert len(notices) == 3 and all(notice.filename == __file__ for notice in notices)


def test_the_advice_on_a_skewed_target_keeps_its_total():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"task": np.arange(600) % 6, "x": rng.normal(size=600)})
    y = np.exp(0.3 * table.x + 1.2 * rng.normal(size=600))
    with pytest.warns(TandemfitWarning, match="strongly skewed.*family='gamma'"):
        schema_of(table.assign(y=y), task="task")
    model = TandemRegressor(task="task", family="gamma", curves=False).fit(table, y)
    assert model.predict(table).sum() == pytest.approx(y.sum(), rel=0.03)


@pytest.mark.parametrize(
    ("flags", "other", "curves"),
    [
        ([], "z", TandemRegressor().curves),
        (["--model", "ridge"], "z", False),
        (["--no-curves"], "z", False),
        (["--curves", "auto"], "z", "auto"),
        (["--curves", "auto"], "auto", ["auto"]),
    ],
)
def test_the_flags_for_curves(cli, tmp_path, flags, other, curves):
    data, saved = tmp_path / "data.csv", tmp_path / "model.npz"
    values = np.random.default_rng(0).normal(size=(40, 3))
    pd.DataFrame(values, columns=["x", other, "y"]).to_csv(data, index=False)
    cli("fit", data, "--target", "y", "-o", saved, *flags)
    assert load(saved).curves == curves
    assert "not both" in cli("fit", data, "--target=y", "--no-curves", "--curves", status=2).output


@pytest.mark.parametrize("seed", range(10))
def test_lines_follow_any_pattern_of_weekdays_and_a_daily_wave(seed):
    rng = np.random.default_rng(seed)
    days = pd.date_range("2024-01-01", periods=200)
    times = days + pd.to_timedelta(rng.integers(24, size=200), "h")
    for when, y in (
        (days, rng.normal(size=7)[days.day_of_week]),
        (times, np.cos(times.hour / 12 * np.pi)),
    ):
        table = pd.DataFrame({"when": when, "y": y})
        model = SharedRidge(**AUTO).partial_fit(table[:150], "y")
        np.testing.assert_allclose(model.predict(table[150:]), table.y[150:], atol=0.01)


def test_text_of_many_labels_matches_other_spellings_as_text_of_few_does():
    city = np.arange(300) % 30
    rows = pd.DataFrame({"city": [f"City {k}" for k in city], "y": city + np.sin(range(300))})
    model = TandemRegressor().fit(rows, "y")
    with pytest.warns(TandemfitWarning, match="'CITY 29' counted as the model's 'City 29'"):
        known, typed = model.predict({"city": ["City 29", "CITY 29"]})
    assert typed == pytest.approx(known) and known > 27
