"""Text in a frame, judged and read by the same rules as the cells of a file."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tandemfit._columns.vectors import Kind, Vector
from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.casting import BadCell, Rule, Stamp, Text
from tandemfit._io.tables.inference import JUDGED_CELLS, Inference
from tandemfit._io.tables.options import ReadOptions
from tandemfit._text import quoted

# A column is read in blocks, all of which must follow one rule.
_RULES: WeakKeyDictionary[Vector, Rule] = WeakKeyDictionary()


def guess_kind(name: str, vector: Vector, tell: bool) -> Kind:
    rule = _rule(name, vector, None, notify if tell else lambda _: None)
    return "text" if isinstance(rule, Text) else "date" if isinstance(rule, Stamp) else "number"


def parse_text(
    name: str, vector: Vector, codes: Ints, kind: Kind, where: Callable[[int], str]
) -> NDArray[Any]:
    """The numbers or UTC times that rows spell. Each of their distinct cells is read once."""
    if vector not in _RULES:
        _RULES[vector] = _rule(name, vector, kind, lambda _: None)
    used, index = np.unique(codes, return_inverse=True)
    cells = _cells(name, vector, used)
    try:
        values = _RULES[vector].cast(cells)
    except BadCell as bad:
        row = int(bad.wrong.to_numpy()[index].argmax())
        raise TandemfitError(
            f"Column {quoted(name)} holds {quoted(cells[int(index[row])])} in {where(row)}, which "
            f"{bad.problem}. Correct it; or, if this is a feature made of labels, list it in "
            "categorical."
        ) from None
    return values.cast(pl.Float64 if kind == "number" else pl.Datetime("us")).to_numpy()[index]


def _rule(name: str, vector: Vector, kind: Kind | None, tell: Callable[[str], None]) -> Rule:
    codes, levels = vector.factor
    sample = _cells(name, vector, codes[:: len(codes) // JUDGED_CELLS + 1])

    def later(_: str) -> Any:
        yield _cells(name, vector, np.arange(len(levels)))

    inference = Inference(ReadOptions(), "the data", later, True, tell)
    numbers, dates = [name] * (kind == "number"), [name] * (kind == "date")
    rule = inference.rules(sample.to_frame(), numbers, dates)[name]
    return Stamp("ymd") if dates and not isinstance(rule, Stamp) else rule


def _cells(name: str, vector: Vector, codes: Ints) -> pl.Series:
    levels = vector.factor.levels
    return pl.Series(name, [str(levels[c]) if c >= 0 else None for c in codes.tolist()], pl.String)
