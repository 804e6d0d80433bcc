"""Forecasters of format 2: calendars, labels and uneven grids. Never save these fixtures again."""

import json
from pathlib import Path

import numpy as np
import pytest

from tandemfit import load

FOLDER = Path(__file__).parents[1] / "fixtures" / "models" / "forecaster-2"
PINNED = {
    name: pinned
    for path in sorted(FOLDER.glob("*forecasts.json"))
    for name, pinned in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize("name", PINNED)
@pytest.mark.parametrize("kind", ["steps", "totals"])
def test_a_saved_file_forecasts_as_it_did(name, kind):
    model = load(FOLDER / f"{name}.npz")
    result = model.predict(quantiles=[0.1, 0.9], cumulative=kind == "totals", components=True)
    assert list(result.columns) == list(PINNED[name][kind])
    for column, pinned in PINNED[name][kind].items():
        if column.startswith(("forecast", "component")):
            np.testing.assert_allclose(result[column], pinned, rtol=1e-5, atol=1e-4, err_msg=column)
        else:
            assert list(map(str, result[column])) == pinned
