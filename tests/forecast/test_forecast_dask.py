"""A Dask frame gives what the same rows give in memory."""

import numpy as np
import pandas as pd
import pytest

from tandemfit import TandemfitError, load
from tandemfit._errors import TandemfitWarning
from tandemfit._sources.dask.client import local_cluster
from tandemfit.forecast import Forecaster
from tandemfit.forecast._series.reading import Points
from tandemfit.forecast._series.series_set import SeriesSet
from tandemfit.forecast._windows.panel import Panel

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")


def scattered(frame, partitions):
    return dd.from_pandas(frame.sample(frac=1, random_state=0).reset_index(drop=True), partitions)


def assert_same(lazy, expected, rtol=1e-7):
    result = lazy.compute().sort_values("unique_id", kind="stable").reset_index(drop=True)
    pd.testing.assert_frame_equal(result, expected, check_dtype=False, rtol=rtol)


@pytest.fixture
def in_process():
    with dask.config.set(scheduler="synchronous"):
        yield


def test_tuned_fits_agree_with_covariates_gaps_and_empty_partitions(in_process, sales):
    history, plan = (frame[frame["unique_id"] < "s3"] for frame in sales)
    history = history.drop([7, 100])
    with pytest.warns(TandemfitWarning, match="missing value"):
        expected = (
            Forecaster(4, known="price", lookback=6).fit(history).predict(future=plan, level=80)
        )
    with pytest.warns(TandemfitWarning, match="In one partition.*missing value"):
        model = Forecaster(4, known="price", lookback=6).fit(scattered(history, 4))
    # Blocks of other sizes round differently, which moves where the tuning stops.
    assert_same(model.predict(future=plan, level=80), expected, rtol=1e-5)
    assert_same(model.predict(future=scattered(plan, 2), level=80), expected, rtol=1e-5)


def test_calendars_kinds_closures_and_totals_agree(in_process, long, seasonal):
    values = seasonal(4, 60) * (np.arange(60) % 7 != 6)
    values[0] = np.random.default_rng(0).poisson(0.5, 60)
    frame = long(values).assign(kind=np.repeat(["a", "b"], 120))
    arguments = {"holidays": "US", "share_within": "kind", "lookback": 7, "log": False}
    expected, model = (Forecaster(7, **arguments).fit(own) for own in (frame, scattered(frame, 2)))
    options = {"quantiles": 0.9, "cumulative": True, "components": True}
    assert_same(model.predict(**options), expected.predict(**options))
    assert_same(model.fitted(), expected.fitted())
    pd.testing.assert_frame_equal(model.effects().to_pandas(), expected.effects().to_pandas())


def test_backtests_agree(in_process, long, seasonal):
    frame, model = long(seasonal(4, 50)), Forecaster(3, lookback=7, log=False)
    expected = model.cross_validation(frame, 2, level=80, refit=False)
    assert_same(model.cross_validation(scattered(frame, 2), 2, level=80, refit=False), expected)


def test_errors_name_the_partition(in_process, long, seasonal):
    frame = long(seasonal(4, 50))
    frame.loc[160, "y"] = np.inf
    with pytest.raises(TandemfitError, match="row 10 of partition 3"):
        Forecaster(3).fit(dd.from_pandas(frame, 4))
    with pytest.raises(TandemfitError, match="must be long"):
        Forecaster(3).fit(dd.from_pandas(frame.drop(columns="unique_id"), 4))


def test_on_a_worker_process_no_rows_reach_the_client(long, seasonal, monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    frame, arguments = long(seasonal(4, 50)), {"horizon": 3, "lookback": 7, "log": False}
    expected = Forecaster(**arguments).fit(frame).predict(level=80)

    def refuse(self, state):
        raise AssertionError(f"A {type(self).__name__} came to the client.")

    with local_cluster(1) as cluster, distributed.Client(cluster):
        for holder in (Points, SeriesSet, Panel):
            monkeypatch.setattr(holder, "__setstate__", refuse, raising=False)
        model = Forecaster(**arguments).fit(scattered(frame, 2))
        assert_same(model.predict(level=80), expected)
        model.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(loaded.predict(frame, level=80), expected, rtol=1e-7)
    with pytest.raises(TandemfitError, match="without its history"):
        loaded.predict()


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_partitions_agree_on_labels_of_time_and_text_and_on_the_end(in_process):
    weeks = [f"{year}-{week:02}" for year in (2022, 2023) for week in range(1, 53)][:63]
    rows = [
        (name, week, "tv" if name == "a" and at % 4 == 0 else "0", kind, at + 1.0)
        for name, kind, start in [("a", "x", 0), ("b", "x", 53), ("c", "z", 52), ("d", "z", 54)]
        for at, week in list(enumerate(weeks))[start:]
    ]
    frame = pd.DataFrame(rows, columns=["unique_id", "ds", "promo", "kind", "y"])
    frame["y"] = frame["y"].mask(frame["ds"] >= "2023-10") + 9 * (frame["promo"] == "tv")
    model = Forecaster(2, known="promo", share_within="kind", lookback=2)
    expected = model.fit(frame).predict()
    assert set(expected["ds"]) == {"2023-10", "2023-11"}
    assert_same(model.fit(scattered(frame, 5)).predict(), expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_transactions_are_gathered_alike(in_process, long, seasonal):
    frame = long(seasonal(3, 100), start="2023-01-04")
    model = Forecaster(2, freq="W", duplicates="sum", lookback=2)
    expected = model.fit(frame).predict()
    assert_same(model.fit(scattered(frame, 3)).predict(), expected)
