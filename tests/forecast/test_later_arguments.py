import pandas as pd

from tandemfit import load
from tandemfit.forecast import Forecaster


def test_a_saved_file_holds_the_arguments_of_the_fit(examples_dir, tmp_path):
    frame = pd.read_csv(examples_dir / "departures.csv", parse_dates=["ds"]).head(60)
    model = Forecaster(horizon=3).fit(frame)
    expected = model.predict()
    model.set_params(horizon=5).save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(load(tmp_path / "model.npz").predict(), expected)
