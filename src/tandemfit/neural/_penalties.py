"""Add the multi-task layer to a trained network, choosing its penalties on validation."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import nn

from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory
from tandemfit.neural._devices import precision, seeded, with_gradients
from tandemfit.neural._multi_task import MultiTaskLayer, is_trainable
from tandemfit.neural._training import BYTES_PER_WEIGHT, History, Trainer
from tandemfit.neural._windows import Windows

# A correction penalty λ shrinks what other channels add by 1 / (1 + λ): to 91%, 50% and 9%.
_CORRECTION_PENALTIES = (0.1, 1.0, 10.0)
_BASE_PENALTIES = (0.0, 0.03, 0.3)
_TRIAL_STEPS = 96


@with_gradients()
def train_multi_task(
    base: nn.Module,
    train: Windows,
    validation: Windows,
    *,
    trainer: Trainer | None = None,
    correction_penalty: float | Literal["auto"] = "auto",
    base_penalty: float | Sequence[float] | Literal["auto"] = "auto",
    rank: int | Literal["auto"] | None = "auto",
    weight_decay: float = 0.0,
) -> tuple[MultiTaskLayer, History]:
    """Wrap a copy of the trained `base` in the layer, train W₀ alone, and then the two together.

    Each stage chooses its penalty, if "auto", by the validation error after a short trial, and
    keeps its best weights. So where the layer does not help on validation, the result forecasts
    exactly as `base` does. The history runs through both stages; a frozen base has no second.
    """
    trainer = trainer or Trainer()
    check_layer_arguments(
        train.channels, train.horizon, correction_penalty, base_penalty, rank, weight_decay
    )
    with seeded(trainer.random_state):
        layer = MultiTaskLayer(
            copy.deepcopy(base),
            channels=train.channels,
            horizon=train.horizon,
            rank=rank,
            correction_penalty=0.0 if isinstance(correction_penalty, str) else correction_penalty,
            base_penalty=0.0 if isinstance(base_penalty, str) else base_penalty,
            weight_decay=weight_decay,
        ).to(precision(base))
    short = replace(trainer, max_epochs=1, epoch_steps=_TRIAL_STEPS)

    def trial(penalty: str, value: float) -> float:
        candidate = copy.deepcopy(layer)
        setattr(candidate, penalty, value)
        return short.fit(candidate, train, validation).validation[-1]

    # A base that stopped early overfits as soon as it trains on, which would hide the layer's gain.
    with _frozen(layer.base):
        if isinstance(correction_penalty, str):
            score = partial(trial, "correction_penalty")
            layer.correction_penalty = min(_CORRECTION_PENALTIES, key=score)
        alone = trainer.fit(layer, train, validation)
    if not is_trainable(layer.base):
        return layer, alone
    if isinstance(base_penalty, str):
        layer.base_penalty = min(_BASE_PENALTIES, key=partial(trial, "base_penalty"))
    together = trainer.fit(layer, train, validation)
    return layer, History(alone.validation + together.validation[1:])


@contextmanager
def _frozen(network: nn.Module) -> Iterator[None]:
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    network.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


def check_layer_arguments(
    channels: int,
    horizon: int,
    correction_penalty: float | str,
    base_penalty: float | Sequence[float] | str,
    rank: int | Literal["auto"] | None,
    weight_decay: float,
) -> None:
    """Refuse now what would otherwise fail only once the base network is trained."""
    for penalty in (correction_penalty, base_penalty):
        if isinstance(penalty, str) and penalty != "auto":
            raise TandemfitError(f"A penalty is a number or 'auto', not {penalty!r}.")
    with torch.device("meta"):
        outline = MultiTaskLayer(
            nn.Identity(),
            channels=channels,
            horizon=horizon,
            rank=rank,
            correction_penalty=0 if isinstance(correction_penalty, str) else correction_penalty,
            base_penalty=0 if isinstance(base_penalty, str) else base_penalty,
            weight_decay=weight_decay,
        )
    weights = sum(weight.numel() for weight in outline.parameters())
    require_memory(BYTES_PER_WEIGHT * weights, "training the layer", "Give it a lower rank.")
