"""The networks and their parts, against plain versions."""

# ruff: noqa: E402

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="the neural extra is not installed")

from tandemfit import TandemfitError
from tandemfit.forecast._training import direct_coefficients
from tandemfit.forecast._windows.moments import direct_forecast
from tandemfit.neural import DLinearM, DLinearU, PatchTST, RevIN, Trainer, Windows
from tandemfit.neural._blocks import Attention, Dropout
from tandemfit.neural._catalogue import NETWORKS

SMALL = {"patchtst": {"layers": 1, "hidden": 16, "dropout": 0.1}, "itransformer": {"width": 16}}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def scrambled(name, *shape):
    network = NETWORKS[name].build(*shape, **SMALL.get(name, {})).eval()
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return network


@pytest.mark.parametrize("name", NETWORKS)
def test_only_the_multivariate_networks_mix_channels(name):
    network, x = scrambled(name, 3, 21, 5), torch.randn(4, 3, 21)
    changed = x.clone()
    changed[:, 0] = torch.randn(4, 21)
    moved = (network(changed) - network(x)).abs().amax((0, 2)) > 1e-6
    assert moved.tolist() == [True] + [name in ("samformer", "itransformer")] * 2


@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "dlinear-m"])
def test_normalised_networks_follow_a_change_of_units(name):
    network, x = scrambled(name, 2, 21, 5), torch.randn(4, 2, 21)
    scale, shift = torch.tensor([[3.0], [40.0]]), torch.tensor([[-7.0], [100.0]])
    back = (network(x * scale + shift) - shift) / scale
    torch.testing.assert_close(back, network(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", NETWORKS)
def test_shortest_windows_and_constant_ones_give_finite_forecasts(name):
    forecast = scrambled(name, 1, 1, 1).train()(torch.ones(1, 1, 1))
    assert forecast.shape == (1, 1, 1)
    assert forecast.isfinite().all()


@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_learns_two_cycles(name):
    steps = np.arange(300)[:, None]
    noise = np.random.default_rng(0).normal(0, 0.1, (300, 2))
    values = np.sqrt(2) * np.sin(2 * np.pi * steps / [8, 12]) + noise
    train, validation, test = (
        Windows(values, lookback=24, horizon=4, start=start, stop=stop)
        for start, stop in [(0, 200), (200, 250), (250, 300)]
    )
    network = NETWORKS[name].build(2, 24, 4, **SMALL.get(name, {}))
    trainer = Trainer(learning_rate=0.01, max_epochs=3, sharpness=NETWORKS[name].sharpness / 10)
    assert trainer.evaluate(network, test)[0] > 0.5
    trainer.fit(network, train, validation)
    assert trainer.evaluate(network, test)[0] < 0.08


@pytest.mark.parametrize("affine", [False, True])
def test_revin_standardises_and_inverts(affine):
    revin, x, seen = RevIN(2, affine=affine), 5 + 3 * torch.randn(4, 2, 30), []
    scale, shift = (2.0, -1.0) if affine else (1.0, 0.0)
    if affine:
        revin.load_state_dict(
            {"scale": torch.full((2, 1), scale), "shift": torch.full((2, 1), shift)}
        )
    torch.testing.assert_close(revin(x, lambda normal: seen.append(normal) or normal), x)
    expected = torch.nn.functional.instance_norm(x, eps=1e-5) * scale + shift
    torch.testing.assert_close(seen[0], expected)


def test_no_gradient_flows_through_revins_statistics():
    x = torch.randn(2, 1, 9, requires_grad=True)
    RevIN(1)(x, lambda normal: 0 * normal + 1).sum().backward()
    assert not x.grad.any()


def test_dlinear_trend_is_a_moving_average_with_repeated_edges():
    network, x = DLinearM(2, 40, 3), torch.randn(4, 2, 40)
    padded = torch.nn.functional.pad(x, (12, 12), mode="replicate")
    trend = torch.nn.functional.avg_pool1d(padded, 25, stride=1)
    torch.testing.assert_close(network(x), network.trend(trend) + network.remainder(x - trend))


def test_dlinear_u_can_start_as_the_closed_form_fit():
    steps = np.arange(400)[:, None]
    values = np.sin(steps / [1.0, 2.0]) + np.random.default_rng(0).normal(0, 0.2, (400, 2))
    network = DLinearU(2, 16, 4)
    network.fit_closed_form(values, train_end=250, validation_end=330)
    x, y = Windows(values, lookback=16, horizon=4, start=330)[:]
    coef = direct_coefficients(values.T, 250, 330, 16, 4)
    expected = direct_forecast(x.double().numpy().swapaxes(0, 1), coef).swapaxes(0, 1)
    np.testing.assert_allclose(network(x).detach(), expected, atol=1e-4)
    assert (network(x) - y).square().mean() < 0.1


def test_attention_agrees_with_pytorchs():
    ours, theirs = Attention(16, 16, 4), torch.nn.MultiheadAttention(16, 4, batch_first=True)
    theirs.in_proj_weight, theirs.in_proj_bias = ours.project.weight, ours.project.bias
    theirs.out_proj = ours.combine
    x = 3 * torch.randn(5, 7, 16)
    torch.testing.assert_close(ours(x), theirs(x, x, x)[0])


def test_dropout_masks_are_unbiased_and_unrelated():
    dropout, x = Dropout(0.3), torch.ones(100, 200)
    first, second = dropout(x), dropout(x)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
    # Four standard errors of a mean, and of a correlation, over 20,000 entries.
    assert abs(first.mean() - 1) < 4 * (0.3 / 0.7 / 20_000) ** 0.5
    assert abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 4 / 20_000**0.5
    assert dropout.eval()(x) is x


def test_patchtst_has_the_published_number_of_patches():
    assert PatchTST(7, 336, 96).head.in_features == 42 * 16


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"heads": 5}, "multiple of heads"), ({"dropout": 1}, "below 1"), ({"layers": 0}, "layers")],
)
def test_impossible_sizes_are_named(sizes, message):
    with pytest.raises(TandemfitError, match=message):
        PatchTST(2, 32, 4, **sizes)
