"""Files written by earlier releases still open, and still forecast the same."""

import json
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("torch", reason="the neural extra is not installed")

from tandemfit import load

FOLDER = Path(__file__).parents[1] / "fixtures" / "models" / "neural-0.1"
PINNED = json.loads((FOLDER / "forecasts.json").read_text())


@pytest.mark.parametrize("name", PINNED)
@pytest.mark.parametrize("folder", ["neural-0.1", "neural-3"])
def test_forecasts_are_pinned(folder, name):
    result = load(FOLDER.parent / folder / f"{name}.npz").predict(level=80)
    for column, expected in PINNED[name].items():
        np.testing.assert_allclose(result[column], expected, atol=1e-4)
