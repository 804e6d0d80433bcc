"""Checks of the arguments that users give."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np

from tandemfit._errors import TandemfitError
from tandemfit._text import listing


def require_choice(name: str, value: object, choices: Sequence[str | bool]) -> None:
    if not isinstance(value, str | bool | np.bool_) or value not in choices:
        raise TandemfitError(f"{name} must be {listing(choices, 9, last='or')}, not {value!r}.")


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise TandemfitError(f"{name} must be a whole number of at least 1, not {value!r}.")
