"""Time across the columns: a row for each series, and a column for each period."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.labels import Labels
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Bools, Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells.dates import MONTH_NAME
from tandemfit._io.tables.cells.periods import WORDS, words
from tandemfit._text import listing

_COUNTED = (WORDS - {"x", "y"}) | {"d", "day", "t", "p", "period", "step", "hour", "v"}
_YEAR = re.compile(r"(?<!\d)(?:1[89]|20)\d\d")
_FEWEST = 3
_MOST_ID_CANDIDATES = 8


def time_names(names: Sequence[str]) -> list[str]:
    """Those of a table's names that are times: 2019, 2020, ..., Jan-24, ... or d_1, d_2, ..."""
    shapes = defaultdict(list)
    for name in names:
        shapes[re.sub(r"\d+", "0", MONTH_NAME.sub("m", name)).lower()].append(name)
    timed = [
        group
        for shape, group in shapes.items()
        if "0" in shape
        and len(group) >= _FEWEST
        and (_COUNTED.issuperset(words(shape)) or all(map(_YEAR.search, group)))
    ]
    timed.sort(key=len, reverse=True)
    # With sales_2019, ... beside price_2019, ..., it is not clear what to forecast.
    return timed[0] if timed and all(2 * len(g) <= len(timed[0]) for g in timed[1:]) else []


def row_names(columns: Columns, others: Sequence[str], filled: Bools) -> list[str]:
    """The first of the ``others`` that tells the ``filled`` rows apart; none if there is none."""
    factors = {name: columns.factor(name) for name in others}
    labels = [name for name in others if factors[name].levels.dtype.kind != "f"]
    labels = sorted(labels, key=lambda name: columns.kind(name) == "number")
    for size in (1, 2, 3):
        for names in combinations(labels[:_MOST_ID_CANDIDATES], size):
            _, codes = Labels.of(with_blanks([factors[name] for name in names]), len(columns))
            if codes[filled].min() >= 0 and len(np.unique(codes[filled])) == filled.sum():
                if size == 1:
                    return list(names)
                raise _needs_id(f"{listing(names)} together tell its rows apart")
    if labels:
        raise _needs_id(f"none of {listing(labels)} tells its rows apart")
    return []


def with_blanks(factors: list[Coded]) -> list[Coded]:
    """Among several ids, empty text is a label: a country without provinces has none."""

    def filled(codes: Ints, levels: NDArray[Any]) -> Coded:
        if len(factors) == 1 or levels.dtype != object or "" in levels:
            return Coded(codes, levels)
        return Coded(np.where(codes < 0, len(levels), codes), np.append(levels, ""))

    return [filled(*factor) for factor in factors]


def _needs_id(reason: str) -> TandemfitError:
    return TandemfitError(
        f"The table has a column for each time, and {reason}. Name the series with id_col= (--id)."
    )
