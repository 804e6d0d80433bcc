"""Penalties as users give them."""

from numbers import Real
from typing import Literal

from tandemfit._errors import TandemfitError

Penalty = float | Literal["auto"]


def is_penalty(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) >= 0


def require_penalty(name: str, value: object, other_forms: str = "") -> None:
    if not (is_penalty(value) or (isinstance(value, str) and value == "auto")):
        raise TandemfitError(
            f"{name} must be 'auto' or a number from 0 to infinity{other_forms}; got {value!r}."
        )


def fixed(penalty: Penalty) -> float | None:
    return None if isinstance(penalty, str) else float(penalty)
