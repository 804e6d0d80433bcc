"""A survey's weights are scaled to 1; counts of observations are not."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import SharedRidge, TandemClassifier, TandemfitWarning, TandemRegressor
from tandemfit._columns.roles import Roles
from tandemfit._columns.table import as_columns
from tandemfit._sources import open_source
from tandemfit._sources.shards import Shards
from tandemfit._sources.source import Chunk
from tandemfit._sources.stream import StreamSource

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


def test_partial_fit_scales_them_by_the_mean_of_all_chunks():
    table, targets, weights = respondents(2)
    given, scaled = SharedRidge(task="task"), SharedRidge(task="task")
    for rows in np.array_split(np.arange(300), 20):
        given.partial_fit(table.iloc[rows], targets["gaussian"][rows], weights[rows])
        scaled.partial_fit(
            table.iloc[rows], targets["gaussian"][rows], weights[rows] / weights.mean()
        )
    assert_allclose(given.coef_, scaled.coef_, atol=1e-6)
