"""A survey's weights are scaled to 1; counts of observations are not."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import SharedRidge, TandemClassifier, TandemfitWarning, TandemRegressor
from tandemfit._columns.roles import Roles
from tandemfit._columns.table import as_columns
from tandemfit._engine.rows import Rows
from tandemfit._sources import open_source
from tandemfit._sources.shards import Shards
from tandemfit._sources.source import Chunk
from tandemfit._sources.stream import StreamSource
from tandemfit._sources.weight_unit import as_observations

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def respondents(seed, n=300, values=None):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n) if values is None else rng.integers(values, size=n) / values
    table = pd.DataFrame({"task": rng.integers(10, size=n), "x": x})
    chance = 1 / (1 + np.exp(-x))
    targets = {
        "gaussian": x + rng.normal(size=n),
        "binomial": (rng.random(n) < chance) * 1,
        "poisson": rng.poisson(3 * chance),
        "gamma": rng.gamma(2, chance),
    }
    return table, targets, rng.uniform(500, 2500, n)


def unit(table, y, weights, family):
    """In memory, and in chunks that part the outcomes."""
    roles, y = Roles(task="task", family=family), np.asarray(y)
    whole = open_source(table, y, weights, roles, n_folds=0, seed=0)
    parts = np.array_split(np.argsort(y, kind="stable"), 3)
    chunks = Shards([Chunk(as_columns(table.iloc[i]), y[i], weights[i]) for i in parts])
    stream = StreamSource(chunks, roles, n_folds=0, seed=0)
    assert_allclose(stream.statistics().count, whole.statistics().count)
    assert_allclose(stream.statistics().scatter(), whole.statistics().scatter(), atol=1e-6)
    assert_allclose(stream.reduce(lambda r: r.count.sum(), sum), whole.statistics().count.sum())
    return whole.schema.layout.weight_unit


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("values", [None, 2, 20])
def test_the_weights_of_single_observations_are_scaled(family, values):
    for seed in range(5):
        table, targets, weights = respondents(seed, values=values)
        for own in weights, weights.round():
            assert unit(table, targets[family], own, family) == pytest.approx(own.mean())


@pytest.mark.parametrize("chance", [0.0003, 0.05, 0.5])
@pytest.mark.parametrize("values", [None, 1, 5])
def test_hits_out_of_trials_stay_counts(chance, values):
    for seed in range(5):
        table, _, trials = respondents(seed, 100, values)
        trials = trials.astype(int)
        hits = np.random.default_rng(seed).binomial(trials, chance)
        both = pd.concat([table, table]).assign(id=range(200))
        assert unit(both, np.repeat([1, 0], 100), np.r_[hits, trials - hits], "binomial") == 1


def test_copies_frequency_tables_and_exposures_stay_counts():
    table, targets, weights = respondents(0)
    assert unit(table, targets["gaussian"], (weights / 100).round(), "gaussian") == 1
    assert unit(table, targets["poisson"] / weights, weights, "poisson") == 1
    table, targets, _ = respondents(0, 50_000, values=3)
    cells = table.assign(y=targets["poisson"]).value_counts().reset_index()
    assert unit(cells[["task", "x"]], cells.y, cells["count"].to_numpy(), "poisson") == 1


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
def test_weights_in_the_thousands_give_the_model_of_those_scaled_to_1(family):
    table, targets, weights = respondents(1)
    y, new = targets[family], table.assign(task=table.task + 10)

    def fit(weights):
        own = {} if family == "binomial" else {"family": family}
        model = (TandemRegressor if own else TandemClassifier)(task="task", curves=False, **own)
        model = pickle.loads(pickle.dumps(model.fit(table, y, weights)))
        return model.adapt(new[:20], y[:20], weights[:20]).coef_

    with pytest.warns(TandemfitWarning, match="scaled to average 1"):
        given = fit(weights)
    assert_allclose(given, fit(weights / weights.mean()), atol=1e-6)


def amounts(family, rng, n_rows=240):
    """Training and test rows of 30 tasks."""
    coef = np.array([0, 1, -1, 0.5]) + rng.normal(0, 0.4, (30, 4))

    def draw(n):
        task, x = np.arange(n) % 30, rng.normal(size=(n, 3))
        line = coef[task, 0] + (x * coef[task, 1:]).sum(axis=1)
        y = rng.gamma(8, np.exp(3 + 0.3 * line) / 8)
        if family == "binomial":
            y = rng.logistic(line) > 0
        return np.column_stack([task, x]), rng.poisson(y) if family == "poisson" else y

    return draw(n_rows), draw(2000)


def estimator(family, **arguments):
    if family == "binomial":
        return TandemClassifier(task=0, curves=False, **arguments)
    return TandemRegressor(task=0, family=family, curves=False, **arguments)


WEIGHTS = {
    "whole": lambda rng, n: rng.integers(1, 6, n),
    "fractional": lambda rng, n: rng.uniform(1.5, 6.5, n),
    "uneven": lambda rng, n: (own := rng.lognormal(0, 0.8, n)) / own.mean(),
    "shares": lambda rng, n: rng.dirichlet(np.full(n, 8)),
}


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "gamma"])
@pytest.mark.parametrize("kind", WEIGHTS)
def test_weights_that_tell_nothing_cost_little_and_leave_the_errors_honest(family, kind):
    rng = np.random.default_rng(0)
    train, test = amounts(family, rng)
    plain = estimator(family).fit(*train).evaluate(*test).to_dict()
    found = estimator(family).fit(*train, WEIGHTS[kind](rng, 240)).evaluate(*test).to_dict()
    assert found["error"] < 1.25 * plain["error"]
    assert found["expected_error"] == pytest.approx(plain["expected_error"], rel=0.25)
    assert family == "binomial" or 0.83 < found["coverage"] < 0.95


@pytest.mark.parametrize("kind", [SharedRidge, TandemRegressor])
@pytest.mark.parametrize("weights", ["whole", "fractional"])
def test_weights_do_not_hide_the_noise_of_tasks_with_fewer_rows_than_features(kind, weights):
    rng = np.random.default_rng(0)
    train, test = amounts("gaussian", rng, 90)
    plain = kind(task=0).fit(*train).evaluate(*test).to_dict()
    found = kind(task=0).fit(*train, WEIGHTS[weights](rng, 90)).evaluate(*test).to_dict()
    assert found["error"] < 1.2 * plain["error"]
    assert found["coverage"] == pytest.approx(plain["coverage"], abs=0.05)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "gamma"])
def test_copies_of_every_row_change_nothing_but_the_number_of_rows(family):
    (X, y), (new, actual) = amounts(family, np.random.default_rng(0))
    X, new = (np.column_stack([own, np.arange(len(own)) % 23]) for own in (X, new[:40]))
    new[:, 0] += 30
    found = []
    for copies in 1, 3:
        model = estimator(family, cluster=4).fit(X.repeat(copies, axis=0), y.repeat(copies))
        assert model.summary().to_dict()["n_rows"] == pytest.approx(240 * copies)
        errors = model.coef_table()["std_error"]
        model = pickle.loads(pickle.dumps(model))
        found.append((errors, model.adapt(new, actual[:40], np.full(40, copies)).coef_))
    assert np.median(found[1][0] / found[0][0]) == pytest.approx(1, abs=0.1)
    assert_allclose(found[1][1], found[0][1], atol=1e-3)


def test_equal_rows_of_a_rare_class_or_with_other_exposures_are_no_copies():
    rng = np.random.default_rng(0)
    x, task = rng.normal(size=(5000, 1)).repeat(2, axis=0), np.zeros(10_000, np.intp)
    rare = Rows(x, 1.0 * (rng.random((10_000, 1)) < 0.002), task)
    assert as_observations(rare) is rare
    exposed = Rows(x, np.ones((10_000, 1)), task, offset=rng.normal(size=10_000))
    assert len(as_observations(exposed)) == 10_000


def test_partial_fit_scales_them_by_the_mean_of_all_chunks():
    table, targets, weights = respondents(2)
    given, scaled = SharedRidge(task="task"), SharedRidge(task="task")
    for rows in np.array_split(np.arange(300), 20):
        given.partial_fit(table.iloc[rows], targets["gaussian"][rows], weights[rows])
        scaled.partial_fit(
            table.iloc[rows], targets["gaussian"][rows], weights[rows] / weights.mean()
        )
    assert_allclose(given.coef_, scaled.coef_, atol=1e-6)
