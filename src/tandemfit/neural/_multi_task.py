"""The multi-task layer and its loss."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from tandemfit._errors import TandemfitError
from tandemfit.neural._windows import mean_squared_error

# Up to this many forecast values W₀ costs about as much as a linear base model does.
_LARGEST_DENSE = 1024
_DEFAULT_RANK = 64


def is_trainable(network: nn.Module) -> bool:
    return any(weight.requires_grad for weight in network.parameters())


class MultiTaskLayer(nn.Module):
    """A univariate forecaster, plus a linear correction from all channels' forecasts.

    `base` maps (batch, channels, lookback) to (batch, channels, horizon), and may already be
    trained. With z its forecasts, each measured from its window's mean, the correction is
    u = W₀ vec(z) and the forecast is base(x) + u. W₀ starts at zero. `loss` is

        MSE(base(x) + u, y) + correction_penalty · mean(u²) + mean_t base_penalty_t · mean(z_t²)
                            + weight_decay · ‖W₀‖² / (channels · horizon)

    so the channels should be standardised. `base_penalty` is one number, or one per channel.

    A dense W₀ (`rank=None`) has (channels · horizon)² entries; a `rank` makes it the product of
    two thin matrices. "auto" is dense up to 1,024 forecast values and rank 64 beyond.
    """

    def __init__(
        self,
        base: nn.Module,
        *,
        channels: int,
        horizon: int,
        rank: int | Literal["auto"] | None = "auto",
        correction_penalty: float = 1.0,
        base_penalty: float | Sequence[float] = 0.0,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__()
        size = channels * horizon
        if rank == "auto":
            rank = None if size <= _LARGEST_DENSE else _DEFAULT_RANK
        if rank is not None and not (isinstance(rank, int) and rank >= 1):
            raise TandemfitError(f"rank must be 'auto', None or at least 1, not {rank!r}.")
        per_channel = np.ravel(base_penalty)
        if len(per_channel) not in (1, channels):
            raise TandemfitError(
                f"base_penalty has {len(per_channel)} values. Give one, or one for each of the "
                f"{channels} channels."
            )
        if not all(0 <= p < torch.inf for p in [correction_penalty, weight_decay, *per_channel]):
            raise TandemfitError("Penalties must be finite and not negative.")
        self.base = base
        self.channels, self.horizon, self.rank = channels, horizon, rank
        self.correction_penalty, self.base_penalty = correction_penalty, base_penalty
        self.weight_decay = weight_decay
        # W₀ = write @ read. Only `write` starts at zero, or neither would get a gradient.
        self.write = nn.Parameter(torch.zeros(size, rank or size))
        self.read = nn.Parameter(torch.randn(rank, size) / size**0.5) if rank else None

    def train(self, mode: bool = True) -> "MultiTaskLayer":
        """A frozen base stays in evaluation mode, or batch normalisation would go on learning."""
        super().train(mode)
        if not is_trainable(self.base):
            self.base.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self._parts(x)[0]

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        """The objective on inputs x and targets y (batch, channels, horizon); NaN is not scored."""
        forecast, own, correction = self._parts(x)
        loss = (
            mean_squared_error(forecast, y)
            + self.correction_penalty * correction.square().mean()
            + (own.new_tensor(self.base_penalty) * own.square().mean((0, 2))).mean()
        )
        if self.weight_decay:
            loss = loss + self.weight_decay * self._squared_norm() / len(self.write)
        return loss

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        forecast = self.base(x)
        if forecast.shape[1:] != (self.channels, self.horizon):
            raise TandemfitError(
                f"The base model returned shape {tuple(forecast.shape)}; the layer was built for "
                f"(batch, {self.channels} channels, {self.horizon} steps)."
            )
        # Levels drift, and a correction that read them would not carry over to later data.
        own = forecast - x.mean(-1, keepdim=True)
        features = own.flatten(1) if self.read is None else own.flatten(1) @ self.read.T
        correction = (features @ self.write.T).view(own.shape)
        return forecast + correction, own, correction

    def _squared_norm(self) -> Tensor:
        if self.read is None:
            return self.write.square().sum()
        # ‖AB‖² = ⟨AᵀA, BBᵀ⟩ needs only rank × rank matrices.
        return ((self.write.T @ self.write) * (self.read @ self.read.T)).sum()
