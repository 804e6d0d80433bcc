"""Add the multi-task layer to a trained network, choosing its penalties on validation."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Literal

import torch
from torch import nn

from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory
from tandemfit.neural._devices import seeded
from tandemfit.neural._multi_task import MultiTaskLayer
from tandemfit.neural._training import BYTES_PER_WEIGHT, History, Trainer
from tandemfit.neural._windows import Windows

# A correction penalty λ shrinks what other channels add by 1 / (1 + λ): to 91%, 50% and 9%.
_CORRECTION_PENALTIES = (0.1, 1.0, 10.0)
_BASE_PENALTIES = (0.0, 0.03, 0.3)
_TRIAL_STEPS = 96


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
    """Wrap a copy of the trained `base` in the layer, and train the two together.

    Each "auto" penalty is chosen in turn by the validation error after a short trial from
    `base`. Training starts from W₀ = 0 and keeps the best weights, so where the layer does not
    help on validation the result forecasts exactly as `base` does.
    """
    trainer = trainer or Trainer()
    trial = replace(trainer, max_epochs=1, epoch_steps=_TRIAL_STEPS)
    check_layer_arguments(
        train.channels, train.horizon, correction_penalty, base_penalty, rank, weight_decay
    )

    def wrap(correction: float, own: float | Sequence[float]) -> MultiTaskLayer:
        with seeded(trainer.random_state):
            return MultiTaskLayer(
                copy.deepcopy(base),
                channels=train.channels,
                horizon=train.horizon,
                rank=rank,
                correction_penalty=correction,
                base_penalty=own,
                weight_decay=weight_decay,
            )

    @cache
    def score(correction: float, own: float | None) -> float:
        layer = wrap(correction, start if own is None else own)
        return trial.fit(layer, train, validation).validation[-1]

    start = _BASE_PENALTIES[0] if isinstance(base_penalty, str) else base_penalty
    if isinstance(correction_penalty, str):
        correction_penalty = min(_CORRECTION_PENALTIES, key=lambda value: score(value, None))
    if isinstance(base_penalty, str):
        chosen = correction_penalty
        base_penalty = min(_BASE_PENALTIES, key=lambda value: score(chosen, value or None))
    layer = wrap(correction_penalty, base_penalty)
    return layer, trainer.fit(layer, train, validation)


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
