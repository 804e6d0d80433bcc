"""Files of earlier formats, rewritten as today's before anything reads them.

This is the only code that knows what a format looked like. It works on a file's plain header and
arrays, and imports nothing that predicts, so it stays true as the rest of the project changes.
"""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from tandemfit._io.migrations import forecasts, mixed, tasks

Upgrade = Callable[[dict[str, Any], dict[str, NDArray[Any]]], None]
"""Rewrites, in place, the header and the arrays of a file of format 1 or 2."""

UPGRADES: dict[str, Upgrade] = {
    **dict.fromkeys(tasks.KINDS, tasks.upgrade),
    "Forecaster": forecasts.upgrade_forecaster,
    "NeuralForecaster": forecasts.upgrade_series,
    "MixedModel": mixed.upgrade,
}
"""By the kind of model. A kind that is not listed has kept its layout."""
