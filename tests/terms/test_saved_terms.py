"""A saved model with every kind of term opens whole. Never save this fixture again."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import TandemfitError, load

PATH = Path(__file__).parents[1] / "fixtures" / "models" / "terms-2.npz"
PINNED = json.loads(PATH.with_suffix(".json").read_text())


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_it_predicts_and_explains_as_it_did():
    model, rows = load(PATH), pd.DataFrame(PINNED["rows"])
    assert model._fitted.terms.curves[0].trees[0].share > 0
    assert_allclose(model.predict(rows), PINNED["prediction"], rtol=1e-9)
    assert_allclose(model.predict_interval(rows, 80), PINNED["interval"], rtol=1e-7)
    assert_allclose(model.explain(rows), PINNED["parts"], atol=1e-8)
    assert_allclose(model.level_effects()["std_error"], PINNED["level_errors"])


@pytest.mark.parametrize(
    ("key", "message"), [("curves0/trees0/left", "not trees"), ("curves0/knots", "out of order")]
)
def test_damaged_trees_and_knots_are_refused(key, message, tmp_path):
    with np.load(PATH) as file:
        arrays = dict(file)
    arrays[key] = 0 * arrays[key]
    np.savez(tmp_path / "damaged.npz", **arrays)
    with pytest.raises(TandemfitError, match=message):
        load(tmp_path / "damaged.npz")
