"""The levels of intervals, and the names of their columns."""

from collections.abc import Iterable
from numbers import Real

from tandemfit._errors import TandemfitError


def checked_level(level: object) -> float:
    if not isinstance(level, Real) or not 1 < float(level) < 100:
        raise TandemfitError(
            f"A level is a percentage above 1 and below 100, such as 80 or 95, not {level!r}."
        )
    return float(level)


def checked_levels(level: object) -> list[float]:
    """None, one level or several, as a list that holds each once."""
    if isinstance(level, Iterable) and not isinstance(level, str):
        return list(dict.fromkeys(map(checked_level, level)))
    return [] if level is None else [checked_level(level)]


def band_names(name: str, level: float) -> tuple[str, str]:
    return f"{name}-lo-{level:g}", f"{name}-hi-{level:g}"
