import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def sales():
    """Uneven tasks, a far-off feature, a rare label, a date, an id and holes of every kind."""
    rng = np.random.default_rng(0)
    n = 1500
    store = np.minimum(rng.geometric(0.08, n), 40)
    price, clock = rng.standard_normal(n), rng.standard_normal(n)
    colour = rng.choice(["red", "green", "blue", "rare"], n, p=[0.4, 0.3, 0.29, 0.01])
    slope = 1 + 0.5 * rng.standard_normal(41)
    signal = slope[store] * price + 0.5 * clock + (colour == "red") + rng.standard_normal(41)[store]
    table = pd.DataFrame(
        {
            "id": rng.permutation(n),
            "store": store,
            "owner": [f"owner {code}" for code in store],
            "price": np.where((rng.random(n) < 0.1) | (store == 7), np.nan, price),
            "colour": np.where(rng.random(n) < 0.05, None, colour),
            "clock": np.where(rng.random(n) < 0.01, np.nan, 1e9 + 1e5 * clock),
            "day": pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(900, size=n), "D"),
            "sold": np.where(rng.random(n) < 0.01, np.nan, signal + 0.5 * rng.standard_normal(n)),
        }
    )
    return table.astype({"colour": "str"}) if pd.__version__ >= "3" else table


@pytest.fixture(scope="session")
def worker_cluster():
    pytest.importorskip("distributed", reason="the dask extra is not installed")
    from tandemfit._sources.dask.client import local_cluster

    with local_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(worker_cluster):
    """The default client of two worker processes on loopback, for the length of one test."""
    import dask
    from distributed import Client

    # A test that closes the client early would otherwise leave it as Dask's default scheduler.
    with dask.config.set(scheduler=None), Client(worker_cluster) as client:
        yield client
