import numpy as np
import pandas as pd
import pytest


def _long(values, freq="D", start="2023-01-02"):
    times = pd.date_range(start, periods=values.shape[1], freq=freq)
    ids = [f"s{i:0{len(str(len(values) - 1))}}" for i in range(len(values))]
    return pd.DataFrame(
        {
            "unique_id": np.repeat(ids, len(times)),
            "ds": times[np.tile(np.arange(len(times)), len(ids))],
            "y": values.ravel(),
        }
    )


def _seasonal(n_series=6, length=120, season=7, noise=0.3, seed=0):
    random = np.random.default_rng(seed)
    phase = 2 * np.pi * (np.arange(length) / season + random.random((n_series, 1)))
    level = random.uniform(10, 30, (n_series, 1))
    return level + 3 * np.sin(phase) + noise * random.normal(size=(n_series, length))


@pytest.fixture(scope="session")
def long():
    """(series, points) values as a long frame."""
    return _long


@pytest.fixture(scope="session")
def seasonal():
    """(series, points) noisy waves."""
    return _seasonal


@pytest.fixture(scope="session")
def sales():
    """Weekly sales that answer to the price: 80 weeks of history, and the 4 after them."""
    random = np.random.default_rng(0)
    price = random.uniform(1, 3, (10, 84))
    units = random.uniform(30, 60, (10, 1)) - 6 * price + 0.5 * random.normal(size=price.shape)
    frame = _long(units, "W-MON").assign(price=price.ravel())
    coming = frame.groupby("unique_id").cumcount() >= 80
    return frame[~coming].reset_index(drop=True), frame[coming].reset_index(drop=True)
