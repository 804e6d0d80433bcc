import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

from tandemfit import TandemfitWarning, load
from tandemfit.forecast import Forecaster


def test_a_saved_file_holds_the_arguments_of_the_fit(examples_dir, tmp_path):
    frame = pd.read_csv(examples_dir / "departures.csv", parse_dates=["ds"]).head(60)
    model = Forecaster(horizon=3).fit(frame)
    expected = model.predict()
    model.set_params(horizon=5).save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(load(tmp_path / "model.npz").predict(), expected)


def test_a_pickle_names_no_private_class_and_keeps_later_arguments(long, seasonal):
    model = Forecaster(3, lookback=5).fit(long(seasonal(3, 40))).set_params(log=False)
    pickled = pickle.dumps(model)
    assert b"tandemfit.forecast._" not in pickled
    for twin in pickle.loads(pickled), copy.deepcopy(model):
        assert twin.get_params() == model.get_params()
        pd.testing.assert_frame_equal(twin.predict(level=80), model.predict(level=80))
    assert pickle.loads(pickle.dumps(clone(model))).get_params() == model.get_params()


def test_a_known_label_may_be_typed_otherwise_later(sales):
    history, plan = (own.assign(promo=np.where(own["price"] < 2, "flyer", "none")) for own in sales)
    model = Forecaster(4, known="promo", lookback=4).fit(history)
    for typed in "Flyer", "flyer.", "ｆｌｙｅｒ":
        found = model.predict(future=plan.replace({"promo": {"flyer": typed}}))
        assert found.equals(model.predict(future=plan))
    history.loc[0, "promo"] = "FLYER"
    with pytest.warns(TandemfitWarning, match="differ only in case"):
        model.fit(history)
