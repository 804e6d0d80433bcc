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
from tandemfit._io.tables.inference import JUDGED_CELLS, Inference, Tell
from tandemfit._io.tables.options import Habit, ReadOptions
from tandemfit._text import quoted

# A column is read in blocks, all of which must follow one rule.
_RULES: WeakKeyDictionary[Vector, Rule] = WeakKeyDictionary()


def guess_kind(name: str, vector: Vector, tell: bool) -> Kind:
    rule = _judge(name, vector, None, notify if tell else _silent)[0]
    return "text" if isinstance(rule, Text) else "date" if isinstance(rule, Stamp) else "number"


def guess_habit(name: str, vector: Vector) -> Habit:
    return _judge(name, vector, None, _silent)[1]


def parse_text(
    name: str,
    vector: Vector,
    codes: Ints,
    kind: Kind,
    where: Callable[[int], str],
    known: Habit | None,
) -> NDArray[Any]:
    """The numbers or UTC times that rows spell. Each of their distinct cells is read once."""
    if vector not in _RULES:
        _RULES[vector] = _judge(name, vector, kind, _silent, known)[0]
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


def _silent(_: str) -> None:
    pass


def _judge(
    name: str, vector: Vector, kind: Kind | None, tell: Tell, known: Habit | None = None
) -> tuple[Rule, Habit]:
    codes, levels = vector.factor
    sample = _cells(name, vector, codes[:: len(codes) // JUDGED_CELLS + 1])

    def later(_: str) -> Any:
        yield _cells(name, vector, np.arange(len(levels)))

    habits = {name: known} if known else {}
    inference = Inference(ReadOptions(), "the data", later, True, tell, known=habits)
    numbers, dates = [name] * (kind == "number"), [name] * (kind == "date")
    rule = inference.rules(sample.to_frame(), numbers, dates)[name]
    rule = Stamp("ymd") if dates and not isinstance(rule, Stamp) else rule
    return rule, inference.habit(name, rule)


def _cells(name: str, vector: Vector, codes: Ints) -> pl.Series:
    levels = vector.factor.levels
    return pl.Series(name, [str(levels[c]) if c >= 0 else None for c in codes.tolist()], pl.String)
