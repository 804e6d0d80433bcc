"""Never save the fixtures again: each folder is from the release that wrote its format."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tandemfit import MixedModel, TandemfitError, TandemfitWarning, load
from tandemfit._io.model_file import read_model, write_model

pytestmark = pytest.mark.filterwarnings("error")
MODELS = Path(__file__).parents[1] / "fixtures" / "models"
SAVED = MODELS / "mixed-2.npz"


@pytest.mark.parametrize(
    "arguments",
    [
        ("log(height) ~ poly(week, 2) * C(feed, Sum) + offset(w / 9) + (scale(w) | tray/feed)",),
        ("buds ~ week + w + I(feed == 'water' | week > 3) + (1 | plant)", "binomial"),
        ("aphids ~ week + offset(I(week > 1 & week < 4))", "negative_binomial"),
        ("aphids ~ ns(week, 2) + feed + (1 | tray)", "poisson"),
        ("height ~ bs(week, 4) + (1 | tray)", "gamma"),
        ("aphids ~ I(week > 3) / feed + (1 | tray)", "ordinal"),
        ("height ~ week + us(week | plant)",),
        ("height ~ week + ar1(C(week) | plant) + (1 | tray)",),
    ],
)
def test_saving_and_pickling_keep_everything(complete, arguments, tmp_path):
    model = MixedModel(*arguments).fit(complete)
    smaller = MixedModel(f"{model.formula.split()[0]} ~ 1", model.family).fit(complete)
    model.save(tmp_path / "model.npz")
    for twin in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert repr(twin) == repr(model)
        assert twin.summary().to_dict() == model.summary().to_dict()
        assert twin.level_effects().equals(model.level_effects())
        assert twin.compare(smaller).equals(model.compare(smaller))
        assert_array_equal(twin.predict(complete[:9]), model.predict(complete[:9]))
        assert_array_equal(
            twin.predict_interval(complete[:9]), model.predict_interval(complete[:9])
        )
        assert twin.anova().equals(model.anova())
        assert twin.means("week").equals(model.means("week"))


def test_a_file_of_format_2_predicts_as_it_did(complete):
    model = load(SAVED)
    assert_allclose(
        model.predict(complete[::100]),
        [6.998114703, 5.89231356, 13.646397124, 13.087418178],
        rtol=1e-8,
    )


@pytest.mark.parametrize(
    "change",
    [
        {"terms": [[], ["open('ran', 'w')"]]},
        {"offsets": ["I(__import__('os').mkdir('ran'))"]},
        {"terms": [[]]},
        {"inputs": read_model(SAVED).header["inputs"] | {"memory": {}}},
        {"n_groupings": 10**12},
        {"family": "tweedie"},
        {"thresholds": [0.0]},
        {"structure": ["us", "open('ran', 'w')", "plant"]},
    ],
)
def test_an_edited_file_is_damaged_and_runs_no_code(change, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = read_model(SAVED)
    write_model("edited.npz", file.kind, {**file.header, **change}, file.arrays)
    with pytest.raises(TandemfitError, match="damaged"):
        load("edited.npz")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "path", sorted(MODELS.glob("mixed-options-*/*.npz")), ids=lambda path: "/".join(path.parts[-2:])
)
def test_a_saved_file_of_any_family_opens_whole(complete, path, tmp_path):
    pinned = json.loads(path.with_name("results.json").read_text())[path.stem]
    load(path).save(tmp_path / "again.npz")
    rows = complete.assign(late=complete.week > 3)[::60]
    for model in load(path), load(tmp_path / "again.npz"):
        assert_allclose(model.predict(rows), pinned["predictions"], 1e-10)
        assert list(model.effects().term) == pinned["terms"]
        assert_allclose(model.effects().p_value, pinned["p_values"], 1e-8)
        assert_allclose([model.aic_, model.icc_], [pinned["aic"], pinned["icc"]], 1e-10)
        lower, upper = model.predict_interval(rows)
        assert (lower < upper).all()


def test_a_file_of_format_2_gains_tests_and_means(complete):
    old = load(MODELS / "mixed-options-2" / "labels.npz")
    new = MixedModel(**{k: v for k, v in vars(old).items() if k != "_model"}).fit(complete)
    assert_allclose(old.anova().p_value, new.anova().p_value, 1e-3)
    assert_allclose(*(own.means("feed", at={"week": 2}).upper for own in (old, new)), 1e-4)
    assert_allclose(*(own.variance_components().variance for own in (old, new)), 1e-3, 1e-9)
    with pytest.raises(TandemfitError, match="lacks the mean of 'week'"):
        old.means("feed")


def test_a_model_whose_likelihood_has_no_maximum_is_saved_all_the_same(tmp_path):
    rng = np.random.default_rng(3)
    rows = {"g": np.arange(12) // 3, "t": np.arange(12) % 3, "x": rng.normal(size=12)}
    rows["y"] = rng.normal(size=12)
    with pytest.warns(TandemfitWarning):
        MixedModel("y ~ x + us(t | g)").fit(rows).save(tmp_path / "model.npz")
    with pytest.raises(TandemfitError, match="the likelihood shows no maximum"):
        load(tmp_path / "model.npz").compare(MixedModel("y ~ x").fit(rows))


def test_a_file_holds_no_rows(tmp_path):
    rng = np.random.default_rng(0)
    rows = {"g": np.arange(90) // 3, "t": np.arange(90) % 3, "x": rng.normal(size=90)}
    rows["y"] = rng.normal(size=30)[rows["g"]] + rng.normal(size=90)
    MixedModel("y ~ x + (x | g) + ar1(t | g)").fit(rows).save(tmp_path / "model.npz")
    file = read_model(tmp_path / "model.npz")
    stored = np.concatenate([array.ravel() for array in file.arrays.values()])
    assert max(array.size for array in file.arrays.values()) < 90
    assert not np.isclose(stored[:, None], [*rows["x"], *rows["y"]], 1e-9, 0).any()
    assert sum(repr(value) in json.dumps(file.header) for value in rows["x"].tolist()) == 2
