"""Text in a frame, judged and read by the same rules as the cells of a file."""

import re
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.vectors import Kind, Vector, code_values
from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells import judge
from tandemfit._io.tables.cells.inference import Inference, TextColumn, habit_of
from tandemfit._io.tables.cells.judge import Wanted
from tandemfit._io.tables.cells.rules import BadCells, Stamp, Text, ValueRule
from tandemfit._io.tables.options import Habit
from tandemfit._text import quoted

_WHOLE = re.compile(r"\s*[-+]?\d+(\.0*)?\s*")
_LEADING_ZERO = re.compile(r"\s*0\d+\s*")
# A column is read in blocks, all of which must follow one rule.
_RULES: WeakKeyDictionary[Vector, ValueRule] = WeakKeyDictionary()
# The survey and the encoding ask for the same cells several times.
_LATEST: WeakKeyDictionary[Vector, tuple[Ints, NDArray[Any]]] = WeakKeyDictionary()


def sample_of(vector: Vector) -> list[str]:
    """The cells from which the judge tells a column's kind."""
    return _column("", vector, None).sample()


def text_kind(vector: Vector) -> Kind:
    kind = judge.kind_of(sample_of(vector), features=True)
    return kind if kind == "text" or kind == "date" else "number"


def settle_feature(name: str, vector: Vector, named: bool) -> Kind:
    """As ``text_kind``, with a notice of each guess. The column is read by these from now on.

    Unlike a file or a bare array, a frame can say that digits are codes: by holding them as text.
    """
    levels = vector.factor.levels
    if named and all(isinstance(v, str) and _WHOLE.fullmatch(v) for v in levels):
        return "text"
    if any(isinstance(v, str) and _LEADING_ZERO.fullmatch(v) for v in levels[:1000]):
        return "text"
    rule = Inference().rules([_column(name, vector, None)])[name]
    if isinstance(rule, Text):
        return "text"
    _RULES[vector] = rule
    return "date" if isinstance(rule, Stamp) else "number"


def text_habit(name: str, vector: Vector) -> Habit:
    if vector in _RULES:
        return habit_of(_RULES[vector])
    return habit_of(_rule(name, vector, "date" if text_kind(vector) == "date" else "number", None))


def parse_text(
    name: str,
    vector: Vector,
    codes: Ints,
    wanted: Wanted,
    where: Callable[[int], str],
    known: Habit | None,
) -> NDArray[Any]:
    """The numbers or UTC times that rows spell. Each of their distinct cells is read once."""
    index, used = code_values(codes)
    if vector in _LATEST and np.array_equal(used, (latest := _LATEST[vector])[0]):
        return latest[1][index]
    levels = vector.factor.levels
    cells = [str(levels[code]) if code >= 0 else "" for code in used.tolist()]
    try:
        values = _rule(name, vector, wanted, known).read(cells)
    except BadCells as bad:
        wrong = set(bad.cells)
        row = int(np.array([cell in wrong for cell in cells])[index].argmax())
        raise TandemfitError(
            f"Column {quoted(name)} holds {quoted(cells[index[row]])} in {where(row)}, which "
            f"{bad.problem}. Correct it; or, if this is a feature made of labels, list it in "
            "categorical."
        ) from None
    _LATEST[vector] = used, values
    return values[index]


def _rule(name: str, vector: Vector, wanted: Wanted, known: Habit | None) -> ValueRule:
    if vector not in _RULES:
        inference = Inference(tell=lambda *_: None, known={name: known} if known else {})
        rule = inference.rules([_column(name, vector, wanted)])[name]
        no_dates = wanted == "date" and not isinstance(rule, Stamp)
        _RULES[vector] = Stamp() if no_dates or isinstance(rule, Text) else rule
    return _RULES[vector]


def _column(name: str, vector: Vector, wanted: Wanted) -> TextColumn:
    codes, levels = vector.factor
    return TextColumn.of(name, levels.tolist(), codes[codes >= 0], wanted)
