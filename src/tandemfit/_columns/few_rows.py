"""A shortcut for encoding a row or two, where the general way spends its time on setting up.

It takes only rows that need no decision: known labels, numbers as numbers, and plain dates. For
any others it gives up, and the general way reads them and says what there is to say.
"""

import math
import re
from collections.abc import Sequence
from datetime import date, datetime
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from tandemfit._columns.encoding import Encoder
from tandemfit._columns.labels import Labels
from tandemfit._columns.table import DAYS_IN_YEAR
from tandemfit._engine.arrays import Floats, Ints

_MOST_ROWS = 16
_NUMBERS = {float, int, bool, np.float64, np.int64}
_LABELS = {str, *_NUMBERS}
_ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")


class FewRows:
    def __init__(self, encoder: Encoder, tasks: Labels, levels: Sequence[Labels]) -> None:
        layout, spans = encoder.layout, encoder.spans
        self._layout, self._width, self._names = layout, encoder.width, list(layout.names)
        self._numbers = layout.of_kind("number")
        self._places = np.array([spans[name].start for name in self._numbers], np.intp)
        self._others = {name: position for position, name in enumerate(layout.names)}
        self._positions = np.array([self._others.pop(name) for name in self._numbers], np.intp)
        self._logged = [spans[name].start for name in self._numbers if name in layout.log_features]
        self._dates = {name: spans[name] for name in layout.of_kind("date")}
        self._categories = [
            (n, spans[n].start, _codes(t.labels)) for n, t in encoder.tallies.items()
        ]
        self._labels = tasks, *levels

    @cached_property
    def _lookups(self) -> list[dict[tuple[Any, ...], int]]:
        """For the tasks, then each grouping. They may be large, so wait until they are needed."""
        return [_codes(labels) for labels in self._labels]

    def encode(self, table: Any) -> tuple[Floats, Ints, Ints | None] | None:
        """Features (n, d), tasks (n,) and any levels (n, G); or None. Features may be NaN."""
        is_matrix = type(table) is np.ndarray and table.dtype.kind in "fiu"
        rows = self._records(table, is_matrix)
        if not rows or self._layout.exposure is not None:
            return None
        x = np.zeros((len(rows), self._width))
        try:
            x[:, self._places] = (
                table[:, self._positions] if is_matrix else [*map(self._read_numbers, rows)]
            )
            for row, features in zip(rows, x, strict=True):
                self._write(row, features)
            tasks, *levels = self._lookups
            groupings = list(zip(self._layout.groupings, levels, strict=True))
            task = [tasks[_label(row, self._layout.task)] for row in rows]
            level = [[codes[_label(row, [name])] for name, codes in groupings] for row in rows]
        except (KeyError, ValueError, OverflowError):
            return None
        if self._logged:
            if not (x[:, self._logged] > 0).all():
                return None
            x[:, self._logged] = np.log(x[:, self._logged])
        return x, np.array(task, np.intp), np.array(level, np.intp) if levels else None

    def _records(self, table: Any, is_matrix: bool) -> Sequence[dict[Any, Any]]:
        if type(table) is dict:  # a list among its values would make it several rows
            table = (
                [table]
                if all(type(v) in _LABELS or isinstance(v, date) for v in table.values())
                else []
            )
        if type(table) is list:
            usable = len(table) <= _MOST_ROWS and all(type(row) is dict for row in table)
            return table if usable and self._layout.named else ()
        if type(table) is np.ndarray:
            fits = table.shape[1:] == (len(self._names),) and table.dtype.kind in "fiuO"
            if not fits or len(table) > _MOST_ROWS:
                return ()
            if is_matrix:  # its numbers need no check
                return [
                    {name: row[j] for name, j in self._others.items()} for row in table.tolist()
                ]
            names, cells = self._names, table.tolist()
        elif not self._layout.named:
            return ()
        elif nw.dependencies.is_pandas_dataframe(table) and len(table) <= _MOST_ROWS:
            names, cells = table.columns.tolist(), table.to_numpy(dtype=object).tolist()
        elif nw.dependencies.is_polars_dataframe(table) and len(table) <= _MOST_ROWS:
            names, cells = table.columns, table.rows()
        else:
            return ()
        rows = [dict(zip(names, row, strict=True)) for row in cells]
        return rows if rows and len(rows[0]) == len(names) else ()

    def _read_numbers(self, row: dict[Any, Any]) -> list[float]:
        numbers = [row[name] for name in self._numbers]
        if not _NUMBERS.issuperset(map(type, numbers)):
            raise ValueError
        return numbers

    def _write(self, row: dict[Any, Any], x: Floats) -> None:
        for name, start, codes in self._categories:
            x[start + codes[_label(row, [name])]] = 1
        for name, span in self._dates.items():
            years = _days(row[name]) / DAYS_IN_YEAR
            x[span] = years, math.sin(math.tau * years), math.cos(math.tau * years)


def _codes(labels: Labels) -> dict[tuple[Any, ...], int]:
    if any(levels.dtype.kind not in "Obiuf" for levels in labels.levels):
        return {}
    keys = zip(*(part.tolist() for part in labels.parts), strict=True) if labels.levels else [()]
    return {key: code for code, key in enumerate(keys)}


def _label(row: dict[Any, Any], names: Sequence[str]) -> tuple[Any, ...]:
    label = tuple(row[name] for name in names)
    if not _LABELS.issuperset(map(type, label)):
        raise ValueError
    return label


def _days(cell: Any) -> float:
    if type(cell) is str and _ISO_DAY.fullmatch(cell):
        cell = date.fromisoformat(cell)
    if type(cell) is date:
        return (cell - date(1970, 1, 1)).days
    if isinstance(cell, datetime) and cell.tzinfo is None and cell == cell:
        return (cell - datetime(1970, 1, 1)).total_seconds() / 86_400
    raise ValueError
