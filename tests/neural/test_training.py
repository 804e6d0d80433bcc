"""Windows and the trainer."""

# ruff: noqa: E402

import copy

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the neural extra is not installed")

from tandemfit import TandemfitError
from tandemfit.forecast._windows.panel import look_back
from tandemfit.neural import DLinearU, ITransformer, Trainer, Windows
from tandemfit.neural._devices import find_device

NOISE = np.random.default_rng(0).normal(size=(120, 2))
TRAIN = Windows(NOISE, lookback=30, horizon=4, stop=70)
VALIDATION = Windows(NOISE, lookback=30, horizon=4, start=70)


def test_inputs_reach_back_and_targets_stay_inside():
    values = np.arange(40.0).reshape(20, 2)
    x, y = Windows(values, lookback=5, horizon=3, start=10, stop=16)[:]
    np.testing.assert_array_equal(x, [values[o - 5 : o].T for o in range(10, 14)])
    np.testing.assert_array_equal(y, [values[o : o + 3].T for o in range(10, 14)])


def test_memory_does_not_grow_with_the_window():
    def held(lookback):
        windows = Windows(np.zeros((5000, 3)), lookback=lookback, horizon=lookback)
        tensors = [value for value in vars(windows).values() if torch.is_tensor(value)]
        return sum(tensor.untyped_storage().nbytes() for tensor in tensors)

    assert held(500) <= held(1) < 24 * 5000 * 3


def test_gaps_are_filled_as_in_forecasting_and_never_scored():
    values = NOISE.copy()
    values[1:, 0][np.random.default_rng(1).random(119) < 0.4] = np.nan
    x, y = Windows(values, lookback=6, horizon=2)[:]
    origins = np.tile(np.arange(6, 119), (2, 1))
    np.testing.assert_allclose(x, look_back(values.T, origins, 6).swapaxes(0, 1), atol=1e-6)
    np.testing.assert_allclose(y, [values[o : o + 2].T for o in origins[0]], atol=1e-6)


def test_a_channel_is_scored_only_once_it_has_begun_and_from_its_own_start():
    values = np.ones((12, 3))
    values[:6, 1] = np.nan
    x, y = Windows(values, lookback=3, horizon=2, start=[0, 0, 9])[:]
    origins = np.arange(3, 11)[:, None]
    np.testing.assert_array_equal(y.isfinite().all(2), origins >= [3, 7, 9])
    np.testing.assert_array_equal(x[:, 1].any(1), origins[:, 0] >= 7)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.zeros((10, 2)), "needs 12 rows, and there are 10"),
        (np.zeros(50), r"\(time, channels\)"),
        (np.full((50, 1), np.inf), "finite"),
        (np.full((50, 1), np.nan), "No value"),
    ],
)
def test_unusable_values_are_named(values, message):
    with pytest.raises(TandemfitError, match=message):
        Windows(values, lookback=8, horizon=4)


def test_evaluation_covers_every_window_including_the_last_batch():
    network = torch.nn.Linear(30, 4)
    x, y = VALIDATION[:]
    error = (network(x) - y).detach()
    expected = float(error.square().mean()), float(error.abs().mean())
    assert Trainer(batch_size=10).evaluate(network, VALIDATION) == pytest.approx(expected)


def test_training_stops_early_and_restores_the_best_weights():
    torch.manual_seed(0)
    network, trainer = torch.nn.Linear(30, 4), Trainer(learning_rate=0.003, patience=2)
    history = trainer.fit(network, TRAIN, VALIDATION)
    assert 0 < history.best_epoch == history.epochs - 2
    assert (
        trainer.evaluate(network, VALIDATION)[0] == min(history.validation) < history.validation[-1]
    )


def test_the_seed_alone_decides_and_the_callers_state_is_untouched():
    start = ITransformer(2, 30, 4, width=8, layers=1)

    def run(seed):
        state = torch.get_rng_state()
        trainer = Trainer(max_epochs=1, epoch_steps=5, random_state=seed, device="cpu")
        history = trainer.fit(copy.deepcopy(start), TRAIN, VALIDATION)
        assert torch.equal(torch.get_rng_state(), state)
        torch.rand(1)
        return history

    assert run(1) == run(1) != run(2)
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_a_sharpness_aware_step_uses_the_gradient_at_the_worst_neighbour():
    weight = torch.nn.Parameter(torch.tensor([3.0, 2.0]))
    curvature = torch.tensor([1.0, 2.0])
    optimiser = torch.optim.SGD([weight], lr=0.1)
    Trainer(sharpness=0.5)._step(lambda: (curvature * weight**2).sum() / 2, optimiser)
    # The gradient is (3, 4), so the neighbour is (3.3, 2.4) and the gradient there (3.3, 4.8).
    assert weight.tolist() == pytest.approx([3 - 0.33, 2 - 0.48])


def test_a_diverging_loss_names_the_fix_and_leaves_usable_weights():
    network = DLinearU(2, 30, 4)
    with pytest.raises(TandemfitError, match=r"loss is (inf|nan) in epoch 1. Lower learning_rate"):
        Trainer(learning_rate=1e30).fit(network, TRAIN, VALIDATION)
    assert not network.weight.any()


def test_a_network_of_the_wrong_shape_is_not_broadcast():
    with pytest.raises(TandemfitError, match="returned shape"):
        Trainer().fit(torch.nn.Linear(30, 1), TRAIN, VALIDATION)


@pytest.mark.parametrize(
    "setting",
    [{"batch_size": 0}, {"patience": 1.5}, {"learning_rate": 0}, {"learning_rate": "low"}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(TandemfitError, match=next(iter(setting))):
        Trainer(**setting)


@pytest.mark.parametrize(
    ("cuda", "mps", "expected"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_auto_prefers_cuda_then_mps(monkeypatch, cuda, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert find_device("auto").type == expected
    with pytest.raises(
        TandemfitError, match=f"no device 'gpu' here. Use one of 'auto', '{expected}'"
    ):
        find_device("gpu")
