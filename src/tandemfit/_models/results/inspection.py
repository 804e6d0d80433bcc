"""A model's arguments and choices, as JSON and as text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._models.results.summary import Report
from tandemfit._text import format_value, jsonable

INFINITY = {"number": "inf"}
"""JSON has no number for it."""


def spell_infinity(value: Any) -> Any:
    """An argument as JSON. A mapping becomes pairs, because JSON's keys are text only."""
    if isinstance(value, Mapping):
        return [[jsonable(key), spell_infinity(item)] for key, item in value.items()]
    return INFINITY if isinstance(value, float) and value == np.inf else jsonable(value)


def read_infinity(value: Any) -> Any:
    return np.inf if value == INFINITY else value


def setting_text(value: Any, limit: int = 12) -> str:
    if isinstance(value, Mapping):
        if value == INFINITY:
            return "inf"
        entries = list(value.items())
        items = [f"{format_value(key)}: {setting_text(item)}" for key, item in entries[:limit]]
    elif isinstance(value, list | np.ndarray):
        items = [setting_text(item) for item in value[:limit]]
    else:
        return format_value(value)
    more = [f"{len(value) - limit:,} more"] if len(value) > limit else []
    return f"({', '.join([*items, *more])})"


def inspect_model(
    name: str, schema: Schema, arguments: Mapping[str, Any], choices: Mapping[str, Any]
) -> Report:
    lines = [name, "", "Arguments:"]
    lines += [f"  {key}: {setting_text(value)}" for key, value in arguments.items()]
    lines += ["", "Choices:"]
    for key, value in choices.items():
        if schema.layout.within and isinstance(value, Mapping):
            lines += [f"  {key}, by group:"]
            lines += [f"    {format_value(g)}: {setting_text(v)}" for g, v in value.items()]
        else:
            lines += [f"  {key}: {setting_text(value)}"]
    columns = schema.describe()
    return Report(
        {key: columns[key] for key in columns.columns},
        "columns",
        {"model": name, "arguments": arguments, "choices": choices},
        title="\n".join([*lines, "", ""]),
        note=columns.note,
        formats={"detail": str},
    )
