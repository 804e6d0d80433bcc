"""Figures and names as they read in a report's sentences and columns."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._models.results.inspection import setting_text
from tandemfit._text import counted, format_number, format_percent, format_value
from tandemfit.report._tables import Column, Grid, fixed


def names(labels: Iterable[object], limit: int = 4) -> str:
    """Labels without quotes: "a, b and c", or "a, b and 98 more"."""
    items = list(labels)
    words = [
        f"({format_value(item)})" if isinstance(item, tuple) else format_value(item)
        for item in items[:limit]
    ]
    words += [f"{len(items) - limit:,} more"] * (len(items) > limit)
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def percent(share: float, *, signed: bool = False) -> str:
    """With a decimal only where it tells: 0.4%, 3.5%, 35%."""
    return format_percent(share, signed=signed, decimals=int(abs(share) < 0.0995))


def aligned(values: Floats, digits: int = 3) -> Callable[[float], str]:
    """A format that gives all of these values the decimals that a typical one needs."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    typical = float(np.median(sizes)) if len(sizes) else 1.0
    decimals = max(digits - 1 - math.floor(math.log10(typical)), 0)

    def show(value: float) -> str:
        if decimals > 6 or not abs(value) < 1e12:
            return format_number(value, digits)
        return f"{round(value, decimals) + 0.0:,.{decimals}f}"

    return show


def settings_grid(model: Any, chosen: Mapping[str, Any] | None = None) -> Grid:
    """The arguments that differ from their defaults, then what the data decided."""
    defaults = inspect.signature(type(model)).parameters
    given = {
        name: value
        for name, value in model.get_params(deep=False).items()
        if repr(value) != repr(defaults[name].default)
    }
    settings = given | {name: value for name, value in (chosen or {}).items() if name not in given}
    columns = [
        Column("Setting", list(settings), kind="text"),
        Column("Value", list(map(_setting, settings.values())), str, kind="text"),
        Column(
            "From",
            ["an argument" if name in given else "the data" for name in settings],
            kind="text",
        ),
    ]
    return fixed(columns if chosen else columns[:2])


def _setting(value: Any) -> str:
    if hasattr(value, "columns"):
        return f"a table of {counted(len(value), 'row')}"
    if isinstance(value, Mapping | list | np.ndarray):
        return setting_text(value)[1:-1] or "none"
    return setting_text(value)
