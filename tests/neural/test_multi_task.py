"""The multi-task layer, its loss, and the choice of its penalties."""

# ruff: noqa: E402

import copy

import numpy as np
import pytest
from scipy.signal import lfilter

torch = pytest.importorskip("torch", reason="the neural extra is not installed")

from tandemfit import TandemfitError
from tandemfit.neural import (
    DLinearU,
    MultiTaskLayer,
    PatchTST,
    Trainer,
    Transformer,
    Windows,
    train_multi_task,
)

BASES = {
    "dlinear-u": DLinearU,
    "transformer": Transformer,
    "patchtst": PatchTST,
    "own": lambda channels, lookback, horizon: torch.nn.Linear(lookback, horizon),
}
TRAINER = Trainer(learning_rate=0.02, max_epochs=4, batch_size=64)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def scramble(network):
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return network.eval()


@pytest.fixture(scope="module")
def leading():
    """Training, validation and test windows in which channel 0 runs 4 steps ahead of channel 1."""
    rng = np.random.default_rng(0)
    leader = lfilter([0.45], [1, -0.9], rng.normal(size=2004))
    values = np.c_[leader[4:], leader[:-4] + rng.normal(0, 0.05, 2000)]
    return [
        Windows(values, lookback=16, horizon=4, start=start, stop=stop)
        for start, stop in [(0, 1200), (1200, 1500), (1500, 2000)]
    ]


@pytest.fixture(scope="module")
def trained(leading):
    base = DLinearU(2, 16, 4)
    TRAINER.fit(base, *leading[:2])
    return base


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("name", BASES)
def test_the_layer_starts_as_its_base_and_mixes_channels_once_it_moves(name, rank):
    base, x = scramble(BASES[name](3, 20, 4)), torch.randn(5, 3, 20)
    layer = MultiTaskLayer(base, channels=3, horizon=4, rank=rank).eval()
    assert torch.equal(layer(x), base(x))

    layer.loss(x, torch.randn(5, 3, 4)).backward()
    layer.write.data -= layer.write.grad
    changed = x.clone()
    changed[:, 0] = torch.randn(5, 20)
    assert torch.equal(base(changed)[:, 1:], base(x)[:, 1:])
    assert ((layer(changed) - layer(x)).abs().amax((0, 2)) > 1e-4).all()


@pytest.mark.parametrize("rank", [None, 2])
def test_the_loss_is_the_documented_formula(rank):
    penalties = {"correction_penalty": 0.7, "base_penalty": [0.1, 0.0, 2.0], "weight_decay": 3.0}
    layer = scramble(
        MultiTaskLayer(DLinearU(3, 10, 4), channels=3, horizon=4, rank=rank, **penalties)
    )
    x, y = torch.randn(6, 3, 10), torch.randn(6, 3, 4)
    y[0, 1, 2] = torch.nan
    matrix = layer.write if rank is None else layer.write @ layer.read
    z = layer.base(x) - x.mean(2, keepdim=True)
    u = torch.stack([(matrix @ one.flatten()).reshape(3, 4) for one in z])
    expected = (
        ((layer.base(x) + u - y) ** 2).nanmean()
        + 0.7 * (u**2).mean()
        + sum(p * (z[:, t] ** 2).mean() for t, p in enumerate([0.1, 0.0, 2.0])) / 3
        + 3.0 * (matrix**2).sum() / 12
    )
    torch.testing.assert_close(layer.loss(x, y), expected)
    torch.testing.assert_close(layer(x), layer.base(x) + u)


def test_a_large_layer_is_factored():
    sizes = [
        sum(
            p.numel()
            for p in MultiTaskLayer(torch.nn.Identity(), channels=c, horizon=h).parameters()
        )
        for c, h in [(7, 96), (21, 720)]
    ]
    assert sizes == [(7 * 96) ** 2, 2 * 64 * 21 * 720]


def test_the_layer_cuts_test_error_where_one_channel_leads_another(leading, trained):
    before = copy.deepcopy(trained.state_dict())
    layer, _ = train_multi_task(trained, *leading[:2], trainer=TRAINER)
    torch.testing.assert_close(trained.state_dict(), before, atol=0, rtol=0)
    # The base network gets as many further epochs, so that the gain is the layer's own.
    alone = copy.deepcopy(trained)
    TRAINER.fit(alone, *leading[:2])
    assert TRAINER.evaluate(layer, leading[2])[0] < 0.8 * TRAINER.evaluate(alone, leading[2])[0]
    assert layer.correction_penalty == 0.1


def test_a_factored_layer_on_a_frozen_base_also_gains(leading, trained):
    frozen = copy.deepcopy(trained).requires_grad_(False)
    layer, _ = train_multi_task(
        frozen, *leading[:2], trainer=TRAINER, rank=4, correction_penalty=0, base_penalty=0
    )
    assert torch.equal(layer.base.weight, trained.weight)
    assert TRAINER.evaluate(layer, leading[2])[0] < 0.9 * TRAINER.evaluate(trained, leading[2])[0]


def test_a_frozen_base_keeps_its_batch_statistics(leading):
    base = PatchTST(2, 16, 4).requires_grad_(False)
    quick = Trainer(learning_rate=0.02, max_epochs=1)
    layer, history = train_multi_task(base, *leading[:2], trainer=quick, correction_penalty=0)
    assert (history.epochs, history.best_epoch) == (1, 1)
    torch.testing.assert_close(layer.base.state_dict(), base.state_dict(), atol=0, rtol=0)


def test_the_layer_keeps_its_gain_when_the_base_gets_worse_by_training_on(leading, trained):
    class Brittle(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = copy.deepcopy(trained).requires_grad_(False)
            self.shift = torch.nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return self.inner(x) + 1e6 * self.shift

    layer, history = train_multi_task(Brittle(), *leading[:2], trainer=TRAINER, base_penalty=0)
    assert history.validation[-1] > history.validation[0]
    assert layer.base.shift == 0
    assert TRAINER.evaluate(layer, leading[2])[0] < 0.8 * TRAINER.evaluate(trained, leading[2])[0]
    trainable = [name for name, p in layer.named_parameters() if p.requires_grad]
    assert trainable == ["write", "base.shift"]


def test_a_lead_that_reverses_on_validation_gets_the_strongest_penalty(leading, trained):
    leader = lfilter([0.45], [1, -0.9], np.random.default_rng(1).normal(size=304))
    reversed_lead = Windows(np.c_[leader[4:], -leader[:-4]], lookback=16, horizon=4)
    layer, history = train_multi_task(
        trained, leading[0], reversed_lead, trainer=TRAINER, base_penalty=0
    )
    assert (layer.correction_penalty, history.best_epoch) == (10, 0)
    x, _ = leading[2][:]
    assert torch.equal(layer(x), trained(x))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 0}, "rank must be"),
        ({"base_penalty": [1, 2, 3]}, "each of the 2 channels"),
        ({"correction_penalty": -1}, "not negative"),
        ({"base_penalty": float("nan")}, "finite"),
        ({"correction_penalty": "best"}, "number or 'auto'"),
    ],
)
def test_bad_arguments_are_named(leading, trained, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        train_multi_task(trained, *leading[:2], **arguments)


def test_a_base_of_another_shape_is_named():
    layer = MultiTaskLayer(torch.nn.Linear(8, 3), channels=2, horizon=4)
    with pytest.raises(TandemfitError, match=r"returned shape \(1, 2, 3\)"):
        layer(torch.zeros(1, 2, 8))
