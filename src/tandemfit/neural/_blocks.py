"""Parts that the networks share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from tandemfit._errors import TandemfitError


class Network(nn.Module):
    """A built-in forecaster. `settings` holds the arguments that build it again from a file."""

    def __init__(self, channels: int, lookback: int, horizon: int, **others: float) -> None:
        super().__init__()
        sizes = {"channels": channels, "lookback": lookback, "horizon": horizon}
        self.settings: dict[str, float] = {**sizes, **others}
        for name, value in self.settings.items():
            if name == "dropout":
                if not 0 <= value < 1:
                    raise TandemfitError(f"dropout must be at least 0 and below 1, not {value!r}.")
            elif not (value >= 1 and value == int(value)):
                raise TandemfitError(f"{name} must be a whole number above 0, not {value!r}.")

    def working_bytes(self) -> float:
        """Roughly the least memory that training takes for each window of a batch."""
        return (
            16 * self.settings["channels"] * (self.settings["lookback"] + self.settings["horizon"])
        )


class RevIN(nn.Module):
    """Reversible instance normalisation (Kim et al. 2022) around a forecasting function.

    `revin(x, forecast)` standardises each window and channel of x (batch, channels, lookback),
    calls `forecast`, and returns its result (batch, channels, horizon) in the units of x. No
    gradient flows through the mean and deviation. `affine` adds a learned scale and shift
    per channel.
    """

    def __init__(self, channels: int, *, affine: bool = False) -> None:
        super().__init__()
        self.affine = affine
        if affine:
            self.scale = nn.Parameter(torch.ones(channels, 1))
            self.shift = nn.Parameter(torch.zeros(channels, 1))

    def forward(self, x: Tensor, forecast: Callable[[Tensor], Tensor]) -> Tensor:
        mean = x.detach().mean(-1, keepdim=True)
        centred = x - mean
        deviation = (centred.detach().square().mean(-1, keepdim=True) + 1e-5).sqrt()
        normal = centred / deviation
        if self.affine:
            normal = (forecast(normal * self.scale + self.shift) - self.shift) / self.scale
        else:
            normal = forecast(normal)
        return torch.addcmul(mean, normal, deviation)


class Dropout(nn.Module):
    """Dropout whose mask is a slice, at a random offset, of a long pre-drawn one.

    On a CPU, drawing a random number per activation costs more than a narrow network's matrix
    products. Within a step the entries of a slice are independent, exactly as in `nn.Dropout`,
    and two steps share a mask only if they draw the same offset.
    """

    _OFFSETS = 1 << 16

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self._pool = torch.empty(0)

    def train(self, mode: bool = True) -> "Dropout":
        # A new pool every epoch: training depends on the seed alone, and evaluation holds none.
        self._pool = torch.empty(0)
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return x
        if x.device.type != "cpu":
            return nn.functional.dropout(x, self.rate)
        size, keep = x.numel(), 1 - self.rate
        if len(self._pool) < size + self._OFFSETS or self._pool.dtype != x.dtype:
            self._pool = x.new_empty(size + self._OFFSETS).bernoulli_(keep).div_(keep)
        offset = int(torch.randint(self._OFFSETS, ()))
        return x * self._pool[offset : offset + size].view(x.shape)


class Attention(nn.Module):
    """Self-attention on (batch, tokens, features), through `heads` heads of total `width`."""

    def __init__(self, features: int, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise TandemfitError(f"width ({width}) must be a multiple of heads ({heads}).")
        self.heads = heads
        self.project = nn.Linear(features, 3 * width)
        self.combine = nn.Linear(width, features)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        if x.device.type == "cpu":
            # The fused CPU kernel is built for long sequences; on these it is half again as slow.
            mixed = (query / query.shape[-1] ** 0.5 @ key.mT).softmax(-1) @ value
        else:
            mixed = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.combine(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    """Attention, then a GELU feed-forward block; each is added to its input and normalised."""

    def __init__(
        self, width: int, heads: int, hidden: int, dropout: float, norm: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        self.attention = Attention(width, width, heads)
        self.expand = nn.Linear(width, hidden)
        self.contract = nn.Linear(hidden, width)
        self.attention_norm = norm(width)
        self.output_norm = norm(width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.attention_norm((x + self.dropout(self.attention(x))).flatten(0, 1))
        hidden = self.dropout(nn.functional.gelu(self.expand(rows)))
        result: Tensor = self.output_norm(rows + self.dropout(self.contract(hidden)))
        return result.view(x.shape)
