"""Neural forecasters, and a layer that lets a univariate network use the other channels.

Every network maps windows (batch, channels, lookback) to forecasts (batch, channels, horizon).
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "Neural models need PyTorch: pip install torch", name="torch"
    ) from None

from tandemfit.neural._blocks import RevIN
from tandemfit.neural._dlinear import DLinearM, DLinearU
from tandemfit.neural._forecaster import NeuralForecaster
from tandemfit.neural._multi_task import MultiTaskLayer
from tandemfit.neural._penalties import train_multi_task
from tandemfit.neural._training import History, Trainer
from tandemfit.neural._transformers import ITransformer, PatchTST, SAMformer, Transformer
from tandemfit.neural._windows import Windows

__all__ = [
    "DLinearM",
    "DLinearU",
    "History",
    "ITransformer",
    "MultiTaskLayer",
    "NeuralForecaster",
    "PatchTST",
    "RevIN",
    "SAMformer",
    "Trainer",
    "Transformer",
    "Windows",
    "train_multi_task",
]
