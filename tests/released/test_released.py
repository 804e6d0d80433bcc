"""What earlier releases saved opens whole. Never save these fixtures again."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from released import cases, every_kind

from tandemfit import TandemfitWarning, load

FOLDER = Path(__file__).parents[1] / "fixtures" / "models"

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


def pinned(folder, name):
    return json.loads((FOLDER / folder / "results.json").read_text())[name]


def comparable(model, key, *results):
    """Those releases gave a label's coefficient, and not its contrast."""
    if key == "adapted" and model.missing == "impute":
        # They also filled a new task's values with its own mean, however few they were.
        return [np.delete(values, [3] if len(values) == 5 else [6, 7]) for values in results]
    labelled = key == "std_error" and "colour=red" in model.coef_names_
    return [values[1:4] if labelled else values for values in results]


@pytest.mark.parametrize("name", cases.CASES)
def test_a_file_of_format_1_with_any_options(name):
    model, expected = load(FOLDER / "options-1" / f"{name}.npz"), pinned("options-1", name)
    for key, values in cases.results(name, model).items():
        assert_allclose(*comparable(model, key, values, expected[key]), rtol=1e-10, err_msg=key)


@pytest.mark.parametrize("name", every_kind.CASES)
def test_a_file_of_format_2_of_any_kind_and_the_same_saved_again(name, tmp_path):
    old, expected = load(FOLDER / "kinds-2" / f"{name}.npz"), pinned("kinds-2", name)
    old.set_params(keep_data=True).save(tmp_path / "again.npz")
    found = every_kind.results(name, old)
    for key, values in every_kind.results(name, load(tmp_path / "again.npz")).items():
        assert_allclose(values, found[key], rtol=1e-12, err_msg=key)
        # That release gave a new task of classes or counts no bends of its own.
        bends = key in ("adapted", "updated") and name.endswith("terms") and "tandem" not in name
        assert_allclose(
            *comparable(old, key, values, expected[key]),
            1e-7,
            0.02 if bends else 1e-10,
            err_msg=key,
        )


@pytest.mark.parametrize("name", every_kind.SINCE_FORMAT_3)
def test_a_file_of_format_3_of_any_kind(name):
    expected = pinned("kinds-3", name)
    found = every_kind.results(name, load(FOLDER / "kinds-3" / f"{name}.npz"))
    assert found.keys() == expected.keys()
    for key, values in found.items():
        assert_allclose(values, expected[key], 1e-6, 1e-9, err_msg=key)


@pytest.mark.parametrize("name", ["tandem-imputed", "tandem-terms", "counts-terms", "yes-no"])
def test_saving_a_file_of_format_2_again_leaves_out_its_rows(name, tmp_path):
    old, new = load(FOLDER / "kinds-2" / f"{name}.npz"), every_kind.rows(name, 2, range(8), 20)
    with pytest.warns(TandemfitWarning, match="keep_data=True"):
        old.save(tmp_path / "again.npz")
    again = load(tmp_path / "again.npz")
    with np.load(tmp_path / "again.npz") as file:
        assert not [key for key in file if "/whole/" in key]
    for was, now in zip(old._fitted.terms.curves, again._fitted.terms.curves, strict=True):
        assert np.abs(was.basis.centres[:, None] - now.basis.centres).max(axis=2).min() > 1e-3
    before, after = (getattr(own, "predict_proba", own.predict)(new) for own in (old, again))
    assert np.std(after - before) < 0.02 * before.std()


def test_it_also_leaves_out_the_means_and_ranges_of_few_values():
    old = load(FOLDER / "options-1" / "tandem-imputed.npz")
    rows = cases.rows("tandem-imputed", 3, [8], 2)[1:].assign(a=30.0)
    model = old.adapt(rows).adapt(rows.assign(shop="s9", a=40.0))
    schema = model._fitted.schema
    # As that release would have left them:
    schema.means[8], schema.task_ranges[8, 1, 0] = rows[["a", "b", "c"]], 30
    saved = pickle.loads(pickle.dumps(model))._fitted.schema
    assert_allclose(saved.means[:9], schema.means[[*range(8), -1]])
    assert 30 not in saved.task_ranges


def test_a_pickle_of_format_2():
    model = pickle.loads((FOLDER / "kinds-2" / "tandem.pickle").read_bytes())
    found = every_kind.results("tandem-adapted", model)["prediction"]
    assert_allclose(found, pinned("kinds-2", "tandem-adapted")["prediction"], rtol=1e-10)


def test_a_stream_that_was_pickled_part_way_goes_on():
    model = pickle.loads((FOLDER / "kinds-2" / "stream.pickle").read_bytes())
    model.partial_fit(every_kind.rows("tandem-adapted", 2, range(6, 10), 5), "y")
    assert model.summary().to_dict()["n_rows"] == 8 * 30 + 4 * 5
    assert len(model.tasks_) == 10
