"""Tables for the page. A long one is carried as JSON, and only a few rows are ever laid out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._text import Table, format_value, printable

MOST_ROWS = 10_000
_PAGE_ROWS = 12
_UNPAGED_ROWS = 20
_MOST_ACROSS = 6


@dataclass(frozen=True)
class Column:
    heading: str
    values: Any
    """(n,) numbers, of which NaN is missing, or else labels."""
    show: Callable[[Any], str] = format_value
    hint: str = ""
    kind: str = "number"
    """``"number"``, ``"text"``, ``"label"`` for ids already in order, ``"tag"``, or ``"amount"``
    for numbers that are text already."""
    minor: bool = False
    """Whether it is left out on a narrow screen."""


@dataclass(frozen=True)
class Grid:
    columns: Sequence[Column]
    cells: list[list[str]]
    """By column."""
    ranks: list[list[int]]
    """By column: the order to sort in, and -1 for a missing value, which goes last."""
    page_rows: int
    noun: str
    """What the rows are, in the plural. A grid without one is not sortable."""
    note: str

    @property
    def across(self) -> int:
        """How many cells a phone sets side by side, under a line for the row's first.

        It is 0 for a table that is narrow or ends in prose, and so can stay as it is.
        """
        rest = len(self.columns) - 1
        if rest < 3 or self.columns[-1].kind == "text":
            return 0
        return rest if rest <= _MOST_ACROSS else (rest + 1) // 2

    @property
    def first_page(self) -> list[tuple[str, ...]]:
        return list(zip(*(cells[: self.page_rows] for cells in self.cells), strict=True))


def sortable(
    columns: Sequence[Column], noun: str, size: Floats, *, keep: Bools, note: str = ""
) -> Grid:
    """The largest rows first. If there are too many, those to ``keep`` and then the largest."""
    order = np.argsort(-size, kind="stable")
    if len(order) > MOST_ROWS:
        order = order[np.sort(np.argsort(~keep[order], kind="stable")[:MOST_ROWS])]
        note = (
            f"Of the {len(size):,} {noun}, the table holds {MOST_ROWS:,}: those that stand out, "
            f"and the largest. {note}"
        )
    cells, ranks = [], []
    for column in columns:
        values = np.asarray(column.values)[order]
        cells.append(_cells(values, column))
        missing = np.isnan(values) if values.dtype.kind == "f" else np.equal(cells[-1], "")
        keys = {"number": values, "label": order}.get(column.kind, cells[-1])
        ranks.append(np.where(missing, -1, np.unique(keys, return_inverse=True)[1]).tolist())
    page_rows = len(order) if len(order) <= _UNPAGED_ROWS else _PAGE_ROWS
    return Grid(columns, cells, ranks, page_rows, noun, note)


def fixed(columns: Sequence[Column], note: str = "") -> Grid:
    """A short table, shown whole and in its own order."""
    cells = [_cells(column.values, column) for column in columns]
    return Grid(columns, cells, [], len(cells[0]), "", note)


def columns_of(table: Table) -> list[Column]:
    """A printable table's columns, formatted as it would print them."""
    return [
        Column(name, cells, str, kind="number" if numeric else "text")
        for name, (cells, numeric) in table._shown(None)[0].items()
    ]


def _cells(values: Any, column: Column) -> list[str]:
    plain = Table({"values": values}).take(range(len(values)))["values"]
    return ["-" if value is None else printable(column.show(value)) for value in plain]
