"""Classes and counts from a Dask cluster."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tandemfit import TandemClassifier, TandemRegressor
from tandemfit._models.fitting import share_within


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@pytest.mark.parametrize("counts", [False, True])
def test_passes_over_partitions_agree_with_memory(sales, client, counts, monkeypatch):
    import dask.dataframe as frames

    # Sorted by the target, so that each outer partition lacks a class.
    rows = sales[["store", "price", "sold"]].dropna().sort_values("sold", ignore_index=True)
    noisy = np.random.default_rng(0).poisson(np.exp(rows["sold"] / 2))
    rows["sold"] = noisy if counts else np.where(rows["sold"] > 0, "many", "few")
    model = TandemRegressor(family="poisson") if counts else TandemClassifier()
    predict = getattr(model.set_params(task="store"), "predict" if counts else "predict_proba")
    model.fit(rows, "sold")
    expected, frame = predict(rows), frames.from_pandas(rows, npartitions=3)
    monkeypatch.setattr(share_within, "KEPT_CELLS", 0)
    model.fit(frame, "sold")
    assert_allclose(predict(frame).compute(), expected, rtol=0.04, atol=0.015)
