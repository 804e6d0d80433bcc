"""The shortcut for a row or two gives what the general way gives, or gives up."""

import warnings
from datetime import date, datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tandemfit import TandemfitError
from tandemfit._columns.roles import Roles
from tandemfit._columns.table import as_columns
from tandemfit._sources import open_source

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "shop": RNG.choice(["007", "7", "a"], 60),
        "till": RNG.integers(2, size=60) + 2**60,
        "clerk": RNG.integers(5, size=60),
        "day": pd.date_range("2024-01-01", periods=60),
        "colour": RNG.choice(["red", "blue"], 60),
        "price": RNG.uniform(1, 9, 60),
        "open": RNG.random(60) < 0.5,
    }
)
MATRIX = ROWS[["price", "clerk", "open"]].to_numpy(float)
ROW = ROWS[5:6].to_dict("records")[0]


def learn(table, **roles):
    roles = Roles(missing="impute", **roles)
    return open_source(table, RNG.normal(size=60), None, roles, n_folds=0, seed=0).schema


@pytest.fixture(scope="module")
def schema():
    return learn(
        ROWS, task=["shop", "till"], share_within="shop", random_intercepts="clerk", log="price"
    )


def outcome(schema, table):
    with warnings.catch_warnings(record=True, action="always") as notices:
        try:
            return schema.encode(table), [str(notice.message) for notice in notices]
        except TandemfitError as error:
            return (), [str(error)]


def assert_as_the_general_way(schema, table):
    (ours, said), (general, expected) = outcome(schema, table), outcome(schema, as_columns(table))
    assert said == expected
    assert_allclose(ours[:1], general[:1], rtol=1e-12, atol=1e-12)
    for own, other in zip(ours[1:], general[1:], strict=True):
        assert_array_equal(own, other)


@pytest.mark.parametrize(
    "table",
    [
        ROWS[:3],
        ROWS[:3][ROWS.columns[::-1]].assign(extra="x"),
        ROWS[:3].to_numpy(),
        pl.DataFrame(ROWS[:3].to_dict("list")),
        ROWS[:3].to_dict("records"),
        *(ROW | {"day": day} for day in ("2024-02-01", date(2024, 2, 1), datetime(2024, 2, 1, 9))),
    ],
)
def test_plain_rows_take_the_shortcut(schema, table):
    assert schema._few_rows.encode(table) is not None
    assert_as_the_general_way(schema, table)


def test_so_does_a_matrix():
    schema = learn(MATRIX, task=1, categorical=2)
    assert schema._few_rows.encode(MATRIX[:2]) is not None
    assert_as_the_general_way(schema, MATRIX[:2])
    assert_as_the_general_way(schema, MATRIX[:2] + 0.5)


@pytest.mark.parametrize("name", ROW)
def test_any_odd_cell_is_left_to_the_general_way(schema, name):
    odd = [None, np.nan, np.inf, -1, 0, 7, 1e9, True, "7", "RED", "2,5", "2024-02-30", pd.NaT]
    for cell in [*odd, pd.Timestamp("2024-02-01 23:00-05:00"), [1, 2]]:
        assert_as_the_general_way(schema, ROW | {name: cell})
    assert_as_the_general_way(schema, {key: cell for key, cell in ROW.items() if key != name})
