"""The built-in networks by name, each with the settings it was published with."""

from collections.abc import Callable
from typing import NamedTuple

from tandemfit.neural._blocks import Network
from tandemfit.neural._linear import DLinearM, DLinearU
from tandemfit.neural._transformers import ITransformer, PatchTST, SAMformer, Transformer


class Recipe(NamedTuple):
    build: Callable[..., Network]
    lookback: int
    mixes_channels: bool = False
    learning_rate: float = 1e-3
    sharpness: float = 0.0


RECIPES = {
    "dlinear-u": Recipe(DLinearU, 512),
    "dlinear-m": Recipe(DLinearM, 96),
    "transformer": Recipe(Transformer, 512),
    "patchtst": Recipe(PatchTST, 336),
    "samformer": Recipe(SAMformer, 512, mixes_channels=True, sharpness=0.5),
    "itransformer": Recipe(ITransformer, 96, mixes_channels=True, learning_rate=1e-4),
}
