"""The four attention networks: two attend over time, two over channels."""

import torch
from torch import Tensor, nn

from tandemfit.neural._blocks import Attention, Dropout, EncoderLayer, Network, RevIN


class _Normalised(Network):
    """A network that forecasts inside RevIN."""

    revin: RevIN

    def forward(self, x: Tensor) -> Tensor:
        return self.revin(x, self._forecast)

    def _forecast(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Transformer(_Normalised):
    """One head of attention over time, with a residual, then a linear map. Univariate.

    A token is `width` consecutive values as they stand, so the residual path is a linear
    forecaster of the whole window and attention has only to learn what that misses.
    """

    def __init__(self, channels: int, lookback: int, horizon: int, *, width: int = 16) -> None:
        super().__init__(channels, lookback, horizon, width=width)
        self.padding = -lookback % width
        self.revin = RevIN(channels)
        self.position = _positions((lookback + self.padding) // width, width)
        self.attention = Attention(width, width, heads=1)
        self.head = nn.Linear(lookback + self.padding, horizon)
        # Random weights in directions that the data hardly visit would never be trained away.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _forecast(self, x: Tensor) -> Tensor:
        tokens = nn.functional.pad(x, (self.padding, 0)).reshape(-1, *self.position.shape)
        tokens = tokens + self.attention(tokens + self.position)
        return self.head(tokens.view(*x.shape[:2], -1))


class PatchTST(_Normalised):
    """PatchTST (Nie et al. 2023): an encoder on overlapping patches of one channel. Univariate.

    The defaults are its authors' for small data sets. For large ones they use
    `width=128, heads=16, hidden=256, dropout=0.2`.
    """

    def __init__(
        self,
        channels: int,
        lookback: int,
        horizon: int,
        *,
        patch: int = 16,
        stride: int = 8,
        layers: int = 3,
        width: int = 16,
        heads: int = 4,
        hidden: int = 128,
        dropout: float = 0.3,
    ) -> None:
        encoder = {"layers": layers, "width": width, "heads": heads, "hidden": hidden}
        super().__init__(
            channels, lookback, horizon, patch=patch, stride=stride, dropout=dropout, **encoder
        )
        self.patch, self.stride = patch, stride
        # The end is padded by one stride, or by what a very short window needs for two patches.
        self.padding = stride + max(patch - lookback, 0)
        patches = (lookback + self.padding - patch) // stride + 1
        self.revin = RevIN(channels)
        self.embed = nn.Linear(patch, width)
        self.position = _positions(patches, width)
        self.dropout = Dropout(dropout)
        self.encoder = nn.Sequential(
            *(EncoderLayer(width, heads, hidden, dropout, nn.BatchNorm1d) for _ in range(layers))
        )
        self.head = nn.Linear(patches * width, horizon)

    def working_bytes(self) -> float:
        size, patches = self.settings, len(self.position)
        per_patch = 3 * size["hidden"] + size["heads"] * patches + 10 * size["width"]
        return 4 * size["channels"] * size["layers"] * patches * per_patch

    def _forecast(self, x: Tensor) -> Tensor:
        padded = nn.functional.pad(x, (0, self.padding), mode="replicate")
        patches = padded.flatten(0, 1).unfold(-1, self.patch, self.stride)
        tokens = self.encoder(self.dropout(self.embed(patches) + self.position))
        return self.head(tokens.view(*x.shape[:2], -1))


class SAMformer(_Normalised):
    """SAMformer (Ilbert et al. 2024): one head of attention over channels, then a linear map.

    It is meant for sharpness-aware training: `Trainer(sharpness=0.5)`.
    """

    def __init__(self, channels: int, lookback: int, horizon: int, *, width: int = 16) -> None:
        super().__init__(channels, lookback, horizon, width=width)
        self.revin = RevIN(channels, affine=True)
        self.attention = Attention(lookback, width, heads=1)
        self.head = nn.Linear(lookback, horizon)

    def working_bytes(self) -> float:
        return super().working_bytes() + 12 * self.settings["channels"] ** 2

    def _forecast(self, x: Tensor) -> Tensor:
        return self.head(x + self.attention(x))


class ITransformer(_Normalised):
    """iTransformer (Liu et al. 2024): an encoder whose tokens are the channels' whole windows."""

    def __init__(
        self,
        channels: int,
        lookback: int,
        horizon: int,
        *,
        layers: int = 2,
        width: int = 128,
        heads: int = 8,
        dropout: float = 0.1,
    ) -> None:
        super().__init__(
            channels, lookback, horizon, layers=layers, width=width, heads=heads, dropout=dropout
        )
        self.revin = RevIN(channels)
        self.embed = nn.Linear(lookback, width)
        self.dropout = Dropout(dropout)
        self.encoder = nn.Sequential(
            *(EncoderLayer(width, heads, width, dropout, nn.LayerNorm) for _ in range(layers))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, horizon)

    def working_bytes(self) -> float:
        size = self.settings
        return super().working_bytes() + 8 * size["layers"] * size["heads"] * size["channels"] ** 2

    def _forecast(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.encoder(self.dropout(self.embed(x)))))


def _positions(tokens: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(tokens, width).uniform_(-0.02, 0.02))
