"""The window statistics and forecasts, against building every window."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandemfit._sources.shards import Shards
from tandemfit.forecast._ridge import FactoredSeries, SeriesRidge, descend
from tandemfit.forecast._windows.moments import (
    direct_forecast,
    recursive_forecast,
    usable_windows,
    window_moments,
)
from tandemfit.forecast._windows.panel import Panel, interpolate, look_back, validation_origins
from tandemfit.forecast._windows.seasons import (
    find_season,
    repeat_profile,
    seasonal_profile,
    variogram_sums,
)


def built_windows(series, lookback, horizon, first, end, spread):
    """Features and targets, each window filled from nothing but what precedes its origin."""
    x, y = np.zeros((0, lookback + 1)), np.zeros((0, horizon))
    for origin in range(max(lookback, first), end - horizon + 1):
        if np.isnan(series[origin - 1 : origin + horizon]).any():
            continue
        seen = np.flatnonzero(~np.isnan(series[:origin]))
        inputs = np.interp(np.arange(origin - lookback, origin), seen, series[seen])
        x = np.vstack([x, np.r_[inputs - inputs.mean(), inputs.std() if spread else 1]])
        y = np.vstack([y, series[origin : origin + horizon] - inputs.mean()])
    return x, y


@settings(max_examples=25)
@given(
    st.integers(1, 9),
    st.integers(1, 5),
    st.sampled_from([0, 0.1, 0.4]),
    st.booleans(),
    st.integers(0, 99),
)
def test_moments_equal_those_of_the_built_windows(lookback, horizon, gaps, spread, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(3, 50)).cumsum(axis=1)
    values[:, 1:][random.random((3, 49)) < gaps] = np.nan
    first, end = random.integers(0, 20, 3), random.integers(5, 51, 3)
    steps = np.unique([0, horizon - 1])
    usable = usable_windows(values, lookback, horizon, first, end)
    moments = window_moments(values, usable, lookback, steps, spread=spread)
    coef = random.normal(size=(3, lookback + 1, len(steps)))
    for i in range(3):
        x, y = built_windows(values[i], lookback, horizon, first[i], end[i], spread)
        y = y[:, steps]
        assert moments.count[i] == len(x)
        np.testing.assert_allclose(moments.products[i], x.T @ np.hstack([x, y]), atol=2e-5)
        errors = ((x @ coef[i] - y) ** 2).sum(axis=0)
        np.testing.assert_allclose(moments.squared_error(coef)[i], errors, atol=2e-5)


@pytest.mark.parametrize("alpha_task", [0.5, 40.0, np.inf])
def test_sharded_ridge_equals_one_stacked_regression(alpha_task):
    random = np.random.default_rng(0)
    values, gain = random.normal(size=(4, 60)).cumsum(axis=1), random.uniform(0.5, 2, 6)
    usable = usable_windows(values, 5, 3, np.zeros(4, int), np.full(4, 60))
    parts = [
        FactoredSeries.of(
            rows, window_moments(values[rows], usable[rows], 5, np.arange(3), spread=True), gain
        )
        for rows in (np.array([2, 0, 3]), np.array([1]))
    ]
    coef = SeriesRidge(Shards(parts), gain).solve(alpha_task, 7.0, 4)

    xs, ys = zip(*(built_windows(series, 5, 3, 0, 60, True) for series in values), strict=True)
    design = np.vstack([np.hstack([x, np.kron(np.eye(4)[t], x)]) for t, x in enumerate(xs)])
    penalty = np.kron([7.0, *[min(alpha_task, 1e14)] * 4], gain**-2)
    solved = np.linalg.solve(design.T @ design + np.diag(penalty), design.T @ np.vstack(ys))
    shared, *own = solved.reshape(5, 6, 3)
    expected = np.array([*(shared + deviation for deviation in own), shared])
    np.testing.assert_allclose(np.broadcast_to(coef, expected.shape), expected, atol=1e-8)


@pytest.mark.parametrize(("lookback", "horizon"), [(1, 1), (5, 3), (4, 11)])
def test_forecasts_equal_the_obvious_loops(lookback, horizon):
    random = np.random.default_rng(0)
    windows = random.normal(size=(2, 3, lookback))
    one_step, steps = (
        random.normal(size=(2, lookback + 1)) / 3,
        random.normal(size=(2, lookback + 1, horizon)),
    )
    recursive, direct = (
        recursive_forecast(windows, one_step, horizon),
        direct_forecast(windows, steps),
    )
    for series, origin in np.ndindex(2, 3):
        x = windows[series, origin]
        expected = x.mean() + np.r_[x - x.mean(), x.std()] @ steps[series]
        np.testing.assert_allclose(direct[series, origin], expected, atol=1e-10)
        for step in range(horizon):
            x = np.r_[x[1:], x.mean() + np.r_[x - x.mean(), 1] @ one_step[series]]
            assert recursive[series, origin, step] == pytest.approx(x[-1])


def test_inputs_are_never_filled_from_beyond_the_origin():
    values = np.array([[1, np.nan, 3, np.nan, np.nan, 9]])
    np.testing.assert_array_equal(interpolate(values), [[1, 2, 3, 5, 7, 9]])
    windows = look_back(values, np.array([[2, 5, 6]]), 4)
    np.testing.assert_array_equal(windows, [[[1, 1, 1, 1], [2, 3, 3, 3], [3, 5, 7, 9]]])


def test_validation_origins_cover_every_hour_of_the_day():
    panel = Panel.aligned(np.zeros((1, 4000)), 4000 - 24 * 128 - 23)
    origins, counted = validation_origins(panel, 24, 128)
    assert counted.all()
    assert panel.training[0] <= origins.min() < origins.max() <= 4000 - 24
    assert len(np.unique(origins % 24)) == 24


@pytest.mark.parametrize("season", [2, 7, 12, 144])
def test_a_season_is_found_under_a_trend(season):
    time = np.arange(1200)
    noise = np.random.default_rng(0).normal(size=(2, 1200))
    values = np.cos(2 * np.pi * time / season) + 0.01 * time + 0.3 * noise
    assert find_season(variogram_sums(values)) == season


def test_noise_walks_and_lines_have_no_season():
    noise = np.random.default_rng(0).normal(size=(5, 300))
    for values in (noise, noise.cumsum(axis=1), np.arange(300.0)[None], np.ones((1, 300))):
        assert find_season(variogram_sums(values)) == 1


def test_a_profile_keeps_its_place_on_the_calendar_and_noise_gets_next_to_none():
    pattern, start = np.array([3.0, -1, 0, -2]), np.array([0, 7])
    values = repeat_profile(np.tile(pattern, (2, 1)), start, 40) + np.arange(40)
    np.testing.assert_allclose(seasonal_profile(values, start, 4), [pattern, pattern], atol=1e-9)
    noise = np.random.default_rng(0).normal(size=(50, 40))
    assert seasonal_profile(noise, np.zeros(50, int), 4).std() < 0.15


def test_descent_stops_at_the_minimum_or_where_gains_are_small():
    losses = [5, 3, 4, 6, 5.99]
    assert descend(losses.__getitem__, 3, 5, 0.01) == 1
    assert descend(losses.__getitem__, 3, 5, 0.0) == 4
