"""The package's errors and notices."""

import sys
import warnings
from pathlib import Path

_PACKAGE = str(Path(__file__).parent)


class TandemfitError(ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


class TandemfitWarning(UserWarning):
    """Something was guessed, left out or is doubtful. Commands print these as notices."""


def notify(message: str) -> None:
    """Warn, pointing at the nearest caller outside the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TandemfitWarning, stacklevel=level)
