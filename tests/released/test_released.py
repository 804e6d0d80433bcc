"""What earlier releases saved opens whole. Never save these fixtures again."""

import json
import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from released import cases, every_kind

from tandemfit import load

FOLDER = Path(__file__).parents[1] / "fixtures" / "models"

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def pinned(folder, name):
    return json.loads((FOLDER / folder / "results.json").read_text())[name]


@pytest.mark.parametrize("name", cases.CASES)
def test_a_file_of_format_1_with_any_options(name):
    for key, values in cases.results(name, load(FOLDER / "options-1" / f"{name}.npz")).items():
        assert_allclose(values, pinned("options-1", name)[key], rtol=1e-10, err_msg=key)


@pytest.mark.parametrize("name", every_kind.CASES)
def test_a_file_of_format_2_of_any_kind_and_the_same_saved_again(name, tmp_path):
    old, expected = load(FOLDER / "kinds-2" / f"{name}.npz"), pinned("kinds-2", name)
    old.save(tmp_path / "again.npz")
    found = every_kind.results(name, old)
    for key, values in every_kind.results(name, load(tmp_path / "again.npz")).items():
        assert_allclose(values, found[key], rtol=1e-12, err_msg=key)
        # That release gave a new task of classes or counts no bends of its own.
        bends = key in ("adapted", "updated") and name.endswith("terms") and "tandem" not in name
        assert_allclose(values, expected[key], 1e-7, 0.02 if bends else 1e-10, err_msg=key)


def test_a_pickle_of_format_2():
    model = pickle.loads((FOLDER / "kinds-2" / "tandem.pickle").read_bytes())
    found = every_kind.results("tandem-adapted", model)["prediction"]
    assert_allclose(found, pinned("kinds-2", "tandem-adapted")["prediction"], rtol=1e-10)


def test_a_stream_that_was_pickled_part_way_goes_on():
    model = pickle.loads((FOLDER / "kinds-2" / "stream.pickle").read_bytes())
    model.partial_fit(every_kind.rows("tandem-adapted", 2, range(6, 10), 5), "y")
    assert model.summary().to_dict()["n_rows"] == 8 * 30 + 4 * 5
    assert len(model.tasks_) == 10
