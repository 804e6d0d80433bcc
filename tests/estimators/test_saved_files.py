"""Files saved by earlier releases open whole. Never save these fixtures again."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import load

FOLDER = Path(__file__).parents[1] / "fixtures" / "models"
PINNED = json.loads((FOLDER / "regression-1.json").read_text())


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@pytest.mark.parametrize("name", PINNED["models"])
def test_a_saved_model_predicts_adapts_and_summarizes_as_it_did(name):
    model, pinned = load(FOLDER / name), PINNED["models"][name]
    rows, newcomer = pd.DataFrame(PINNED["rows"]), pd.DataFrame(PINNED["newcomer"])
    assert type(model).__name__ == pinned["kind"]
    assert_allclose(model.predict(rows), pinned["prediction"], rtol=1e-12)
    assert_allclose(model.predict_interval(rows, 80), pinned["interval"], rtol=1e-8)
    assert_allclose(model.adapt(newcomer).predict(rows), pinned["adapted"], rtol=1e-7)
    assert model.summary().to_dict()["error"] == pytest.approx(pinned["error"])
    # That table's intercept was not at the reference labels.
    assert_allclose(model.coef_table()["estimate"][1:3], pinned["estimates"][1:], rtol=1e-12)
    assert model.intercept_.flat[0] == pytest.approx(pinned["estimates"][0], rel=1e-12)


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_a_saved_default_keeps_its_skewed_intervals_and_its_line_for_new_tasks():
    model, pinned = (
        load(FOLDER / "tandem-2.npz"),
        json.loads((FOLDER / "tandem-2.json").read_text()),
    )
    rows = pd.DataFrame(pinned["rows"])
    assert_allclose(model.predict(rows), pinned["prediction"], rtol=1e-12)
    assert_allclose(model.predict_interval(rows, 95), pinned["interval"], rtol=1e-8)
    assert model.risk_.new_task == pytest.approx(pinned["new_task"])
