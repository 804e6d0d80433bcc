import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.model_selection import GroupKFold, KFold, RepeatedKFold, TimeSeriesSplit

from tandemfit import TandemfitError, TandemfitWarning
from tandemfit._columns.roles import Roles
from tandemfit._engine.folds import count_distinct, hash_folds, sample_distinct
from tandemfit._sources import memory, open_source
from tandemfit.model_selection import WithinTaskKFold


def make_table(n=600, n_tasks=12):
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.standard_normal((n, 3)), columns=["a", "b", "y"])
    return table.assign(task=rng.integers(n_tasks, size=n), week=rng.integers(20, size=n))


def open_table(table, weight=None, seed=0, **roles):
    return open_source(table, "y", weight, Roles(task="task", **roles), n_folds=5, seed=seed)


def gathered(source, field):
    return source.reduce(lambda rows: getattr(rows, field), np.concatenate)


def folds(table, weight=None, **arguments):
    return gathered(open_table(table, weight, **arguments), "fold")


def test_folds_are_balanced_within_each_task():
    table = make_table()
    sizes = pd.crosstab(table.task, folds(table)).to_numpy()
    assert sizes.shape == (12, 5)
    assert np.ptp(sizes, axis=1).max() == 1
    assert (folds(table) != folds(table, seed=1)).mean() > 0.7


def test_tiny_tasks_fill_the_folds_evenly():
    table = make_table(4000).assign(task=np.arange(4000) // 2)
    assert np.ptp(np.bincount(folds(table), minlength=5)) < 160


def test_folds_ignore_order_names_and_units():
    table = make_table()
    changed = table.assign(
        task="t" + (99 - table.task).astype(str),
        a=table.a + 1e9,
        b=table.b * 1e-6,
        y=100 * table.y - 7,
    ).sample(frac=1, random_state=0)
    assert_array_equal(folds(changed), folds(table)[changed.index])


def test_a_weight_is_the_row_repeated():
    table = make_table()
    weight = np.random.default_rng(0).integers(0, 4, len(table))
    repeated = table.loc[table.index.repeat(weight)]
    assert_array_equal(folds(repeated), np.repeat(folds(table, weight), weight[weight > 0]))


def test_a_large_table_in_batches_gives_the_same_rows(monkeypatch):
    table = make_table().assign(colour=["red", "blue", None] * 200)
    arguments = {"weight": np.arange(600) % 4, "cluster": "week", "missing": "impute"}
    with pytest.warns(TandemfitWarning):
        whole = open_table(table, **arguments)
        monkeypatch.setattr(memory, "BATCH_BYTES", 2000)
        pieces = open_table(table, **arguments)
    assert pieces.reduce(lambda rows: 1, sum) > 5
    for field in "x", "y", "task", "count", "fold", "cluster":
        assert_array_equal(gathered(pieces, field), gathered(whole, field))
        assert_array_equal(gathered(pieces.thinned(99), field), gathered(whole.thinned(99), field))
    assert len(gathered(whole.thinned(99), "y")) == 99
    assert whole.n_clusters == 20


def test_blocks_of_time():
    table = make_table()
    source = open_table(table, time="week", cv=4)
    assert_array_equal(gathered(source, "fold"), table.week // 5)
    assert source.schema.coef_names == ["a", "b"]
    assert "period of 'week'" in source.folds_about
    dated = table.assign(week=pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * table.week, "D"))
    assert_array_equal(folds(dated, time="week"), table.week // 4)


def test_the_users_own_folds():
    table = make_table()
    labels = (table.week % 4 - 1).to_numpy()
    assert_array_equal(folds(table.assign(part=labels), cv="part"), labels)
    assert_array_equal(folds(table, cv=labels), labels)
    assert_array_equal(folds(table, np.arange(600) % 2, cv=KFold(3)), np.arange(300) // 100)
    assert pd.Series(folds(table, cv=GroupKFold(3))).groupby(table.task).nunique().max() == 1
    with pytest.warns(TandemfitWarning, match="Only the test sets"):
        assert_array_equal(folds(table, cv=TimeSeriesSplit(2)), np.arange(600) // 200 - 1)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"cv": 1}, "at least 2"),
        ({"cv": "a"}, "over the limit"),
        ({"cv": [0, 1]}, "a label for each of the 600 rows"),
        ({"cv": RepeatedKFold()}, "more than once"),
        ({"cv": KFold(), "time": "week"}, "both define"),
    ],
)
def test_unusable_folds_are_refused(roles, message):
    with pytest.raises(TandemfitError, match=message):
        folds(make_table(), **roles)


def test_hashed_folds_are_even_and_belong_to_the_row():
    values = np.random.default_rng(0).integers(0, 30, (5000, 4)).astype(float)
    fold = hash_folds(values.T, 5000, 5, seed=0)
    assert np.ptp(np.bincount(fold, minlength=5)) < 150
    assert_array_equal(hash_folds(values[:7:-1].T, 4992, 5, seed=0), fold[:7:-1])


def test_samples_of_distinct_values_merge_and_count():
    values = np.arange(100_000.0) % 60_000
    merged = sample_distinct(np.concatenate([*map(sample_distinct, np.split(values, 5))]))
    assert set(merged) == set(sample_distinct(values))
    assert count_distinct(merged) == pytest.approx(60_000, rel=0.05)


@pytest.mark.parametrize("shuffle", [False, True])
def test_within_task_folds_keep_every_task_on_both_sides(shuffle):
    table = make_table().sort_values("task")
    splits = list(WithinTaskKFold(4, task="task", shuffle=shuffle).split(table))
    assert sorted(np.concatenate([test for _, test in splits])) == list(range(600))
    assert all(len(train) == 450 and not set(train) & set(test) for train, test in splits)
    sizes = np.array([np.bincount(table.task.iloc[test], minlength=12) for _, test in splits])
    assert np.ptp(sizes, axis=0).max() == 1
