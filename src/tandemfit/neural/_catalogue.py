"""The built-in networks by name, each with the settings it was published with."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from tandemfit.neural._blocks import Network
from tandemfit.neural._dlinear import DLinearM, DLinearU
from tandemfit.neural._transformers import ITransformer, PatchTST, SAMformer, Transformer

Channels = Literal["shared", "separate", "mixed"]
"""Whether a network has one map for all channels, a map for each, or reads them together."""


class NetworkSpec(NamedTuple):
    build: Callable[..., Network]
    lookback: int
    channels: Channels
    learning_rate: float = 1e-3
    sharpness: float = 0.0


NETWORKS = {
    "dlinear-u": NetworkSpec(DLinearU, 512, "separate"),
    "dlinear-m": NetworkSpec(DLinearM, 96, "shared"),
    "transformer": NetworkSpec(Transformer, 512, "shared"),
    "patchtst": NetworkSpec(PatchTST, 336, "shared"),
    "samformer": NetworkSpec(SAMformer, 512, "mixed", sharpness=0.5),
    "itransformer": NetworkSpec(ITransformer, 96, "mixed", learning_rate=1e-4),
}
