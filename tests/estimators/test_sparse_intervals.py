"""Intervals and expected errors where a table, a group or a task has next to no rows."""

import numpy as np
import pandas as pd
import pytest

from tandemfit import SharedRidge, TandemRegressor, load

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def grouped(n_groups, n_tasks, n_rows, units=1.0):
    """Training and test rows. ``n_rows`` and ``units`` may be each group's."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(n_groups), n_tasks)
    slopes = rng.normal(size=(n_groups, 3))[group] + rng.normal(0, 0.3, (len(group), 3))
    level = rng.normal(0, 2, n_groups)[group] + rng.normal(0, 0.5, len(group))

    def draw(n):
        task = np.repeat(np.arange(len(group)), np.broadcast_to(n, n_groups)[group])
        x = rng.normal(size=(len(task), 3))
        y = level[task] + (x * slopes[task]).sum(axis=1) + rng.normal(size=len(task))
        y *= np.broadcast_to(units, n_groups)[group[task]]
        return pd.DataFrame(x).add_prefix("x").assign(task=task, group=group[task], y=y)

    return draw(n_rows), draw(40)


def fit(kind, train):
    arguments = {"curves": False, "out_of_range": "ignore"}
    return kind(task="task", share_within="group", **arguments).fit(train, "y")


def covered(model, test):
    lower, upper = model.predict_interval(test, 90)
    return (lower <= test["y"]) & (test["y"] <= upper)


def small_table(rng, n_rows, family="gaussian", noise=1.0):
    """Training and test rows of two tasks. ``noise`` may be each task's."""
    coef = rng.normal(size=4) + rng.normal(0, 0.4, (2, 4))

    def draw(n):
        task, x = np.arange(n) % 2, rng.normal(size=(n, 3))
        line = coef[task, 0] + (x * coef[task, 1:]).sum(axis=1)
        y = line + np.broadcast_to(noise, 2)[task] * rng.normal(size=n)
        if family != "gaussian":
            y = rng.gamma(8, np.exp(3 + 0.3 * line) / 8)
            y = rng.poisson(y) if family == "poisson" else y
        return pd.DataFrame(x).add_prefix("x").assign(task=task, y=y)

    return draw(n_rows), draw(100)


@pytest.mark.parametrize(
    ("kind", "family"),
    [(SharedRidge, "gaussian"), *((TandemRegressor, f) for f in ("gaussian", "poisson", "gamma"))],
)
def test_tables_of_five_to_ten_rows_are_covered(kind, family, tmp_path):
    rng, inside = np.random.default_rng(0), []
    for n_rows in np.resize(range(5, 11), 60):
        train, test = small_table(rng, n_rows, family)
        model = kind(task="task", family=family).fit(train, "y")
        inside.append(covered(model, test).mean())
    assert 0.85 < np.mean(inside) < 0.96
    model.save(tmp_path / "model.npz")
    again = load(tmp_path / "model.npz").predict_interval(test)
    np.testing.assert_allclose(again, model.predict_interval(test))


def test_a_small_table_is_not_widened_by_an_outlier_or_by_its_noisiest_task():
    train, test = small_table(np.random.default_rng(0), 28)
    train.loc[0, "y"] += 1000
    lower, upper = TandemRegressor(task="task").fit(train, "y").predict_interval(test)
    assert np.median(upper - lower) < 6
    train, test = small_table(np.random.default_rng(0), 28, noise=[1, 30])
    lower, upper = TandemRegressor(task="task").fit(train, "y").predict_interval(test)
    quiet, noisy = pd.Series(upper - lower).groupby(test["task"]).median()
    assert quiet < noisy / 2


@pytest.mark.parametrize("kind", [TandemRegressor, SharedRidge])
@pytest.mark.parametrize("shape", [(60, 3, 4), (20, 3, 4), (29, 2, 2), (29, 1, 1)])
def test_tiny_groups_are_covered_and_expect_their_error(kind, shape, tmp_path):
    train, test = grouped(*shape)
    fit(kind, train).save(tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    assert 0.86 < covered(model, test).mean() < 0.96
    assert (covered(model, test).groupby(test["group"]).mean() < 0.6).mean() < 0.1
    assert 0.65 < model.risk_.test.mean() / np.mean((model.predict(test) - test["y"]) ** 2) < 1.5


def test_tiny_groups_among_large_ones_allow_for_what_they_have_not_learned():
    train, test = grouped(30, 1, np.repeat([1, 3, 150], 10))
    inside = covered(fit(SharedRidge, train), test).groupby(test["group"] // 10).mean()
    np.testing.assert_allclose(inside, 0.9, atol=0.08)


def test_groups_in_other_units_lend_nothing():
    units = 1e3 ** (np.arange(21) % 3)
    train, test = grouped(21, 3, 4, units)
    model = fit(SharedRidge, train)
    lower, upper = model.predict_interval(test, 90)
    assert np.median((upper - lower)[test["group"] % 3 == 0]) < 12
    assert covered(model, test).groupby(test["group"] % 3).mean().min() > 0.8


@pytest.mark.parametrize("seed", [1, 4])
def test_two_rows_a_task_and_one_a_level_are_covered(seed):
    rng = np.random.default_rng(seed)
    level, slope, other = rng.normal(size=500), rng.normal(0.5, 0.3, 500), rng.normal(0, 0.7, 900)

    def draw(task):
        code, (x, z) = rng.integers(900, size=len(task)), rng.normal(size=(2, len(task)))
        y = level[task] + slope[task] * x + other[code] + np.sin(2 * z) + rng.normal(0, 0.3, len(x))
        return pd.DataFrame({"task": task, "code": code, "x": x, "z": z, "y": y})

    model = TandemRegressor(task="task", random_intercepts="code", curves=True)
    model.fit(draw(np.repeat(np.arange(500), 2)), "y")
    assert 0.85 < covered(model, draw(rng.integers(500, size=3000))).mean() < 0.95
