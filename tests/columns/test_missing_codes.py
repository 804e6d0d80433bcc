"""Codes for "missing" are told from ordinary values, however the rows are cut."""

import numpy as np
import pytest

from tandemfit import TandemfitWarning
from tandemfit._columns.missing_codes import Fringe, report_codes

RNG = np.random.default_rng(0)
NORMAL, LIKERT = RNG.normal(size=300), RNG.integers(1, 6, 300)
AGES, WEATHER = RNG.integers(18, 91, 300), RNG.uniform(-30, 40, 300)


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        *((NORMAL, {code: 1}) for code in (-9999, -999, -99, 99, 999, 9999, -999.25, 1e20)),
        (WEATHER, {-99.99: 1}),
        (WEATHER.astype(np.float32), {-99.99: 2, 999.9: 1}),
        (LIKERT, {9: 5}),
        (LIKERT, {98: 2, 99: 4}),
        (AGES, {-1: 4}),
        (AGES, {-9: 3, 999: 1}),
        (RNG.lognormal(11, 1, 300), {-999: 1}),
        (np.append(NORMAL, np.nan), {-32768: 1}),
    ],
)
def test_codes_are_found_in_whole_columns_and_in_pieces(values, codes):
    column = np.append(values, np.repeat(list(codes), list(codes.values())).astype(np.float32))
    assert Fringe.of(column).suspects() == codes
    pieces = [Fringe.of(piece) for piece in np.array_split(column, 150)]
    assert Fringe.merge(pieces).suspects() == codes


@pytest.mark.parametrize(
    "values",
    [
        np.arange(100),
        np.arange(-999, 1000),
        [0, 1, 1, 2, 3, 9],
        [-1, 0, 1] * 9,
        [-1, 1] * 9,
        [0, 99] * 9,
        [999] * 9,
        [95, 96, 97] * 9,
        [990, 992, 995, 999],
        [np.nan],
        np.append(AGES, 99),
        np.append(NORMAL, 5000),
        [0.5, 2.0**31 + 64],
    ],
)
def test_ordinary_values_are_no_codes(values):
    assert not Fringe.of(np.array(values)).suspects()


def test_the_flag_names_its_column_where_the_code_is_real_in_another():
    fringes = {"x": Fringe.of(np.append(NORMAL, 999)), "age": Fringe.of(AGES)}
    with pytest.warns(TandemfitWarning, match=r"999 occurs 1 time in 'x'.*--missing-value 999\)"):
        report_codes(fringes, "drop {}")
    with pytest.warns(TandemfitWarning, match="--missing-value 'x=999'"):
        report_codes(fringes | {"price": Fringe(10, 5000)}, "drop {}")
