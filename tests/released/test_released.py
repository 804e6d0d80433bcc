"""Results of the release that wrote format 1. Never save these fixtures again."""

import json
from pathlib import Path

import pytest
from numpy.testing import assert_allclose
from released import cases

from tandemfit import load

FOLDER = Path(__file__).parents[1] / "fixtures" / "models" / "options-1"
PINNED = json.loads((FOLDER / "results.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def assert_as_pinned(name, model):
    for key, values in cases.results(name, model).items():
        assert_allclose(values, PINNED[name][key], rtol=1e-10, err_msg=key)


@pytest.mark.parametrize("name", cases.CASES)
def test_a_file_saved_with_any_options_opens_whole(name):
    assert_as_pinned(name, load(FOLDER / f"{name}.npz"))
