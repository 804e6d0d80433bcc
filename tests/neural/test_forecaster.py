"""NeuralForecaster: frames in, frames out."""

# ruff: noqa: E402

import pickle
from contextlib import contextmanager

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.signal import lfilter

torch = pytest.importorskip("torch", reason="the neural extra is not installed")

from tandemfit import TandemfitError, load
from tandemfit._io.model_file import read_model, write_model
from tandemfit.forecast._long_horizon import score_split
from tandemfit.neural import DLinearM, NeuralForecaster, Trainer, Windows
from tandemfit.neural._devices import seeded

pytestmark = pytest.mark.filterwarnings(
    "ignore:Validation error was still|The multi-task layer did"
)

QUICK = {"lookback": 14, "max_epochs": 2, "learning_rate": 0.02, "device": "cpu"}
GIVEN = {"multi_task": True, "correction_penalty": 0.0, "base_penalty": 0.0}
LEVELS = {"a": (1000.0, 50.0), "b": (-3.0, 0.1)}


def weekly(name, days):
    level, swing = LEVELS[name]
    return level + swing * np.sin(2 * np.pi * (np.asarray(days) + level) / 7)


def long(series):
    """A long frame from {name: (first day, values)}."""
    return pd.concat(
        pd.DataFrame({"unique_id": name, "ds": dates(first, len(values)), "y": values})
        for name, (first, values) in series.items()
    )


def dates(first, count):
    return pd.Timestamp("2024-01-01") + pd.to_timedelta(first + np.arange(count), unit="D")


@pytest.fixture(scope="module")
def ragged():
    """Two weekly cycles in very different units, with different ends and some gaps."""
    rng = np.random.default_rng(0)
    spans = {"a": np.arange(200), "b": np.arange(31, 190)}
    series = {
        name: (days[0], weekly(name, days) + LEVELS[name][1] * rng.normal(0, 0.05, len(days)))
        for name, days in spans.items()
    }
    series["a"][1][[40, 41, 170]] = np.nan
    return long(series)


@pytest.fixture(scope="module")
def leading():
    """'lead' runs 3 days ahead of 'follow', which starts later."""
    leader = lfilter([0.45], [1, -0.9], np.random.default_rng(0).normal(size=903))
    return long({"lead": (0, leader[3:]), "follow": (50, 100 + 10 * leader[50:-3])})


@pytest.fixture(scope="module")
def mixing(leading):
    return NeuralForecaster(3, **QUICK | GIVEN | {"max_epochs": 8}).fit(leading)


def fit(frame, **arguments):
    with pytest.warns(UserWarning, match="(?i)gap|missing"):
        return NeuralForecaster(7, **QUICK | arguments).fit(frame)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"model": "transformer"}, {"model": "itransformer", "sizes": {"width": 16, "layers": 1}}],
)
def test_ragged_series_are_continued_in_their_own_units(ragged, arguments, tmp_path):
    model = fit(ragged, **arguments)
    result = model.predict(level=80)
    for name, end in [("a", 200), ("b", 190)]:
        own = result[result.unique_id == name]
        assert own.ds.tolist() == dates(end, 7).tolist()
        truth = weekly(name, end + np.arange(7))
        np.testing.assert_allclose(own.forecast, truth, atol=0.45 * LEVELS[name][1])
        assert (own["forecast-lo-80"] < own.forecast).all()
    model.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(loaded.predict(level=80), result, check_exact=True)
    assert str(loaded.summary()) == str(model.summary())
    pickled = pickle.dumps(model)
    assert b"tandemfit.neural._" not in pickled
    pd.testing.assert_frame_equal(pickle.loads(pickled).predict(level=80), result)


def test_the_layer_reads_the_leader_at_the_same_date(leading, mixing):
    wide = leading.pivot(index="ds", columns="unique_id", values="y")
    training = [wide.follow.dropna()[:680], wide.lead[:720]]
    centre, scale = np.array([[part.mean(), part.std(ddof=0)] for part in training]).T
    window = torch.tensor(
        ((wide[847:861] - centre) / scale).to_numpy().T[None], dtype=torch.float32
    )
    expected = mixing.network_(window).detach().numpy()[0] * scale[:, None] + centre[:, None]
    result = mixing.predict(leading, origin=wide.index[860])
    np.testing.assert_allclose(result.forecast, expected.ravel(), atol=1e-4)
    assert min(mixing.layer_history_.validation) < 0.7 * min(mixing.history_.validation)


def test_a_series_that_ends_early_does_not_read_the_others_future(leading, mixing):
    early = leading[(leading.unique_id == "lead") | (leading.ds <= dates(860, 1)[0])]
    own, common = mixing.predict(early), mixing.predict(leading, origin=dates(860, 1)[0])
    np.testing.assert_allclose(own.forecast[:3], common.forecast[:3], rtol=1e-6)
    assert own.unique_id[:3].eq("follow").all()


def test_a_mixing_network_needs_every_series(leading, mixing):
    with pytest.raises(TandemfitError, match="reads all 2 fitted series together"):
        mixing.predict(leading[leading.unique_id == "lead"])


@pytest.mark.parametrize("name", ["dlinear-u", "transformer"])
def test_a_subset_and_an_unseen_series_are_forecast_without_refitting(ragged, name):
    model = fit(ragged, model=name)
    expected = model.predict().query("unique_id == 'b'").forecast.to_numpy()
    only = ragged[ragged.unique_id == "b"]
    np.testing.assert_allclose(model.predict(only).forecast, expected, rtol=1e-6)
    with pytest.warns(UserWarning, match="has not seen 'c'"):
        unseen = model.predict(only.assign(unique_id="c", y=1e4 * only.y))
    np.testing.assert_allclose(unseen.forecast, 1e4 * expected, atol=300)


def test_a_constant_and_a_tiny_series_beside_a_long_one():
    frame = long(
        {"a": (0, weekly("a", np.arange(99))), "flat": (0, [5.0] * 99), "new": (96, [1, 2, 3])}
    )
    result = NeuralForecaster(7, max_epochs=1).fit(pl.from_pandas(frame)).predict(level=90)
    assert np.isfinite(result[:, 2:].to_numpy()).all()
    np.testing.assert_allclose(result.filter(unique_id="flat")["forecast"], 5, rtol=1e-3)


def test_cross_validation_beats_the_naive_forecast(leading):
    model = NeuralForecaster(3, **QUICK | GIVEN | {"max_epochs": 6})
    table = model.cross_validation(leading, 6, refit=False).query("unique_id == 'follow'")
    assert (table.forecast - table.y).std() < 0.6 * (table.naive - table.y).std()


def test_the_protocol_scores_what_the_trainer_does():
    values = np.random.default_rng(0).normal(size=(200, 2)).cumsum(0)
    wide = pd.DataFrame({"ds": dates(0, 200), "a": values[:, 0], "b": values[:, 1]})
    scores = score_split(NeuralForecaster(4, model="dlinear-m", **QUICK), wide, (120, 160, 200))

    values = (values - values[:120].mean(0)) / values[:120].std(0)
    train, validation, test = (
        Windows(values, lookback=14, horizon=4, start=start, stop=stop)
        for start, stop in [(0, 120), (120, 160), (160, 200)]
    )
    with seeded(0):
        network = DLinearM(2, 14, 4)
    trainer = Trainer(max_epochs=2, learning_rate=0.02, device="cpu")
    trainer.fit(network, train, validation)
    assert (scores.mse, scores.mae) == pytest.approx(trainer.evaluate(network, test), rel=1e-4)


def test_a_module_of_ones_own_is_copied_and_cannot_be_saved(leading, tmp_path):
    module = torch.nn.Linear(14, 3)
    before = module.weight.clone()
    model = NeuralForecaster(3, model=module, **QUICK | GIVEN).fit(leading)
    assert torch.equal(module.weight, before)
    assert not torch.equal(model.network_.base.weight, before)
    with pytest.raises(TandemfitError, match="state_dict"):
        model.save(tmp_path / "model.npz")
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).predict(), model.predict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "lstm"}, "model must be 'dlinear-u'"),
        ({"model": "samformer", "multi_task": True}, "already reads the series together"),
        ({"model": "patchtst", "sizes": {"depth": 2}}, "no size 'depth'"),
        ({"model": torch.nn.Linear(4, 3)}, "needs lookback="),
        ({"known": "price"}, "no covariates"),
        ({"lookback": 800}, "needs 804 rows to train on"),
        ({"device": "tpu"}, "no device 'tpu'"),
        ({"multi_task": True, "rank": -1}, "rank must be"),
        ({"multi_task": True, "rank": 10**12}, "of memory"),
        ({"model": "itransformer", "sizes": {"width": 10**6}}, "of memory"),
    ],
)
def test_mistakes_are_named_before_any_training(leading, arguments, message, monkeypatch):
    monkeypatch.delattr(Trainer, "fit")
    with pytest.raises(TandemfitError, match=message):
        NeuralForecaster(3, **arguments).fit(leading)


def test_a_file_whose_sizes_do_not_match_its_weights_is_damaged(mixing, tmp_path):
    mixing.save(path := tmp_path / "model.npz")
    file = read_model(path)
    file.header["engine"]["sizes"]["lookback"] = 10**9
    write_model(path, file.kind, file.header, file.arrays)
    with pytest.raises(TandemfitError, match="damaged"):
        load(path)


@contextmanager
def double_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("setting", [double_by_default, torch.no_grad, torch.inference_mode])
def test_the_callers_torch_settings_change_nothing(setting, tmp_path):
    frame = long({name: (0, weekly(name, range(60))) for name in LEVELS})
    model = NeuralForecaster(3, model="dlinear-m", **QUICK | GIVEN | {"max_epochs": 1})
    expected = model.fit(frame).predict()
    with setting():
        model.fit(frame).save(tmp_path / "model.npz")
        pd.testing.assert_frame_equal(load(tmp_path / "model.npz").predict(), expected)


def test_a_module_in_double_precision_trains():
    frame = long({name: (0, weekly(name, range(60))) for name in LEVELS})
    with double_by_default(), seeded(0):
        module = torch.nn.Linear(14, 3)
    model = NeuralForecaster(3, model=module, **QUICK | GIVEN).fit(frame)
    np.testing.assert_allclose(model.predict()["forecast"][:3], weekly("a", range(60, 63)), atol=10)


def test_networks_give_quantiles_and_refuse_what_they_cannot_use():
    noise = np.random.default_rng(0).normal(size=80)
    frame = long({"a": (0, weekly("a", range(80)) + noise)})
    model = NeuralForecaster(3, **QUICK).fit(frame)
    result = model.predict(level=80, quantiles=[0.1, 0.9])
    np.testing.assert_allclose(result["forecast-q-90"], result["forecast-hi-80"])
    assert (result["forecast-q-90"] - result["forecast-q-10"]).between(1, 10).all()
    with pytest.raises(TandemfitError, match="no components"):
        model.predict(components=True)
    for name in ("known", "holidays", "events", "share_within"):
        with pytest.raises(TandemfitError, match=f"Leave out {name}="):
            NeuralForecaster(3, **{name: "US"}).fit(frame)
