"""A lazy view of some rows of a table, whichever library holds it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from tandemfit._columns import text
from tandemfit._columns.missing_codes import blanked
from tandemfit._columns.roles import ColumnKey
from tandemfit._columns.vectors import (
    ArrayVector,
    Coded,
    ExtensionVector,
    Kind,
    SeriesVector,
    Vector,
    WrongTypeError,
)
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells.judge import Wanted
from tandemfit._io.tables.options import NO_HABIT, Habit
from tandemfit._text import find_name, match_name, quoted

ISO_DATE = re.compile(r"\d{4}-(0[1-9]|1[0-2])(-\d\d([T ]\d\d:\d\d.*)?)?")
DAYS_IN_YEAR = 365.2425
_SHORTEST_BLOCK = 8192


def _position(row: int) -> str:
    return f"row {row} (counting from 0)"


@dataclass(frozen=True)
class Place:
    """Where a table came from, so that an error can point at it or at one of its rows."""

    name: str = "the data"
    row: Callable[[int], str] = field(default_factory=lambda: _position)
    judged: bool = False
    """Whether a reader of files has made numbers and dates of all the text that holds them."""
    habits: Mapping[str, Habit] = field(default_factory=dict)
    """How columns were written: in the file that was read, or else in a model's training data."""
    weights: str | None = None
    """The column of a file that holds the rows' weights."""


_ANYWHERE = Place()


@dataclass(frozen=True)
class Columns:
    """Named columns, and a selection of their rows that is applied only when one is read."""

    vectors: dict[str, Vector]
    rows: "range | Ints"
    """Increasing positions in the vectors."""
    named: bool
    """False when the names are only ``x0``, ``x1``, ..."""
    place: Place = _ANYWHERE
    matrix: NDArray[Any] | None = None
    """The vectors side by side, when they came as one numeric array."""
    index: Mapping[str, Vector] = field(default_factory=dict)
    """The named levels of a pandas index. They are columns only once something names them."""
    codes: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """By column, numbers that are read as missing."""

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def names(self) -> list[str]:
        return list(self.vectors)

    def take(self, index: slice | Bools | Ints) -> "Columns":
        if isinstance(index, slice):
            return replace(self, rows=self.rows[index])
        if isinstance(self.rows, range):
            return replace(self, rows=np.arange(self.rows.start, self.rows.stop)[index])
        return replace(self, rows=self.rows[index])

    def with_index(self, keys: Iterable[object]) -> "Columns":
        """With the levels of the index that these keys name, and that no column answers to."""
        if not self.index:
            return self
        lacking = [key for key in keys if isinstance(key, str) and not match_name(key, self.names)]
        named = {match_name(key, list(self.index)) for key in lacking}
        added = {name: vector for name, vector in self.index.items() if name in named}
        return replace(self, vectors=self.vectors | added, named=True) if added else self

    def with_codes(self, codes: Mapping[str, Sequence[float]]) -> "Columns":
        return replace(self, codes=codes, matrix=None) if codes else self

    def find(self, key: ColumnKey, argument: str) -> str:
        """The name of the column that the user means, forgiving padding and case."""
        if isinstance(key, int):
            if not -len(self.names) <= key < len(self.names):
                raise TandemfitError(
                    f"{argument} is the position {key}, but X has {len(self.names)} columns."
                )
            return self.names[key]
        if key in self.vectors:
            return key
        if not self.named:
            raise TandemfitError(
                f"{argument} is {quoted(key)}, but X has no column names. Give a position, or "
                "pass a frame."
            )
        return find_name(key, self.names, f"{self.place.name} (for {argument})")

    def where(self, row: int) -> str:
        return self.place.row(int(self.rows[row]))

    def kind(self, name: str) -> Kind:
        return self.vectors[name].kind

    def holds(self, name: str) -> Kind:
        """As ``kind``, but text counts as the numbers or dates that it spells."""
        if self.kind(name) != "text" or self.place.judged:
            return self.kind(name)
        return text.text_kind(self.vectors[name])

    def used_as(self, name: str) -> Literal["number", "date", "category"]:
        """What a feature or a predictor is taken for, with a notice of each guess."""
        kind = self.kind(name)
        if kind == "text" and not self.place.judged:
            kind = text.settle_feature(name, self.vectors[name], self.named)
        return kind if kind == "number" or kind == "date" else "category"

    def order(self, name: str) -> list[Any]:
        """The labels in the order that the column's type declares, if it does."""
        return self.vectors[name].order

    def habit(self, name: str) -> Habit:
        """How a column of numbers or dates was written, if it was text."""
        if name in self.place.habits or self.kind(name) != "text":
            return self.place.habits.get(name, NO_HABIT)
        return text.text_habit(name, self.vectors[name])

    def factor(self, name: str) -> Coded:
        """A column as labels. Levels may include some that only unselected rows hold."""
        codes, levels = self.vectors[name].factor
        return Coded(self._select(codes[self._span]), levels)

    def numbers(self, name: str) -> NDArray[Any]:
        """A column as (n,) real numbers, NaN where missing; a view where the library allows."""
        vector = self.vectors[name]
        plain = vector.kind == "number"
        values = self._select(vector.numbers(self._span)) if plain else self._parse(name, "number")
        return blanked(values, self.codes[name]) if name in self.codes else values

    def years(self, name: str) -> Floats:
        """A date column as (n,) years since 1970, NaN where missing."""
        vector = self.vectors[name]
        dated = vector.kind == "date"
        stamps = self._select(vector.stamps(self._span)) if dated else self._parse(name, "date")
        days = (stamps - np.datetime64(0, "us")) / np.timedelta64(1, "D")
        return np.asarray(days / DAYS_IN_YEAR)

    def blocks(self, size: int) -> list[slice]:
        """Runs of at most ``size`` rows, cut where that spares copying the columns."""
        cuts = [0, len(self)]
        if isinstance(self.rows, range) and len(self) > _SHORTEST_BLOCK and self.vectors:
            for seam in next(reversed(self.vectors.values())).seams:
                if cuts[-2] + _SHORTEST_BLOCK <= seam - self.rows.start < len(self):
                    cuts.insert(-1, seam - self.rows.start)
        return [
            slice(start, min(start + size, stop))
            for first, stop in pairwise(cuts)
            for start in range(first, stop, size)
        ]

    def pieces(self, names: Sequence[str]) -> Iterator[NDArray[Any]]:
        """Number columns as (n, k) arrays that lie side by side: as few as need no copy."""
        if self.matrix is None:
            yield from (self.numbers(name)[:, None] for name in names)
            return
        for run in _runs_among(tuple(self.vectors), tuple(names)):
            yield self._select(self.matrix[self._span, run])

    @property
    def _span(self) -> slice:
        rows = self.rows
        return slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0, 0)

    def _select(self, span: NDArray[Any]) -> NDArray[Any]:
        return span if isinstance(self.rows, range) else span[self.rows - self._span.start]

    def _parse(self, name: str, kind: Wanted) -> NDArray[Any]:
        codes, known = self.factor(name).codes, self.place.habits.get(name)
        return text.parse_text(name, self.vectors[name], codes, kind, self.where, known)


def runs(positions: Sequence[int]) -> list[slice]:
    """Cut a list of positions into the fewest slices that give it back."""
    found: list[slice] = []
    for position in positions:
        if found and found[-1].stop == position:
            found[-1] = slice(found[-1].start, position + 1)
        else:
            found.append(slice(position, position + 1))
    return found


@lru_cache(8)
def _runs_among(names: tuple[str, ...], wanted: tuple[str, ...]) -> list[slice]:
    positions = {name: position for position, name in enumerate(names)}
    return runs([positions[name] for name in wanted])


def as_columns(table: Any, *, argument: str = "X", place: Place | None = None) -> Columns:
    """View a frame, an array, a dict or a list of rows as columns. Nothing large is copied."""
    if isinstance(table, Columns):
        return table
    place = place or _ANYWHERE
    if isinstance(table, np.ndarray):
        return _from_array(table, argument, place)
    if isinstance(table, list | tuple) and table and all(isinstance(r, Mapping) for r in table):
        keys = dict.fromkeys(key for row in table for key in row)
        table = {key: [row.get(key) for row in table] for key in keys}
    # A sparse matrix of SciPy's may be a dict too.
    if isinstance(table, Mapping) and not hasattr(table, "shape"):
        return _from_mapping(table, argument, place)
    if nw.dependencies.is_pandas_dataframe(table):
        headings = table.columns.tolist()
        named = any(isinstance(name, str) for name in headings)
        names = tuple(map(str, headings)) if named else _positional(len(headings))
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise TandemfitError(f"{argument} has two columns named {quoted(twice)}. Rename one.")
        vectors = [*map(_pandas_vector, _pandas_columns(table), names)]
        index = {
            name: _pandas_vector(table.index.get_level_values(level), name)
            for level, name in enumerate(table.index.names)
            if isinstance(name, str)
        }
        by_name = dict(zip(names, vectors, strict=True))
        return Columns(by_name, range(len(table)), named, place, index=index)
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise WrongTypeError(f"{argument} is a lazy frame. Collect it first.")
    if isinstance(frame, nw.DataFrame):
        found: dict[str, Vector] = {s.name: SeriesVector(s) for s in frame.iter_columns()}
        return Columns(found, range(len(frame)), True, place)
    return _from_array(table, argument, place)


def _from_array(table: Any, argument: str, place: Place) -> Columns:
    if isinstance(table, np.ndarray) and table.dtype.names:
        fields: dict[str, Vector] = {n: ArrayVector(table[n], n) for n in table.dtype.names}
        return Columns(fields, range(len(table)), True, place)
    array = checked_array(table, argument)
    names, matrix = _positional(array.shape[1]), array if array.dtype.kind in "biuf" else None
    vectors: dict[str, Vector] = dict(zip(names, map(ArrayVector, array.T, names), strict=True))
    return Columns(vectors, range(len(array)), False, place, matrix)


def _pandas_columns(frame: Any) -> Iterator[Any]:
    """Making a Series of each column would be most of the work of predicting one row."""
    if hasattr(frame, "_iter_column_arrays"):
        return iter(frame._iter_column_arrays())
    return (column for _, column in frame.items())


def _pandas_vector(column: Any, name: str) -> Vector:
    """From a Series, an Index or the array inside one."""
    if isinstance(column.dtype, np.dtype):
        return ArrayVector(np.asarray(column), name)
    return ExtensionVector(getattr(column, "array", column), name)


def _from_mapping(table: Mapping[Any, Any], argument: str, place: Place) -> Columns:
    """Each value is a column, or a single cell that holds for every row."""
    cells = {str(name): own for name, own in table.items()}
    lengths = {
        name: len(own)
        for name, own in cells.items()
        if isinstance(own, Sized)
        and not isinstance(own, str | bytes)
        and getattr(own, "ndim", 1) != 0
    }
    length = max(lengths.values(), default=1)
    vectors: dict[str, Vector] = {}
    for name, own in cells.items():
        if isinstance(own, Mapping) or getattr(own, "ndim", 1) > 1:
            raise WrongTypeError(
                f"{argument}[{quoted(name)}] must be a value or a flat list of values."
            )
        if lengths.get(name, length) != length:
            raise TandemfitError(
                f"The columns of {argument} differ in length: {quoted(name)} has "
                f"{lengths[name]:,} values, and another has {length:,}."
            )
        if name not in lengths:
            own = [own[()] if isinstance(own, np.ndarray) else own] * length
        if nw.dependencies.is_pandas_series(own):
            vectors[name] = _pandas_vector(own, name)
        else:
            array = own if type(own) is np.ndarray else np.fromiter(own, object, length)
            vectors[name] = ArrayVector(array, name)
    return Columns(vectors, range(length), True, place)


def checked_array(values: Any, argument: str, *, table: bool = True) -> NDArray[Any]:
    """scikit-learn's checks of an array's type and shape, with this package's errors."""
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf":
        values = np.ma.filled(values.astype(np.float64), np.nan)
    shaped = type(values) is np.ndarray and values.size and values.ndim in (2, 2 if table else 1)
    if shaped and values.dtype.kind in "biufOU":
        return np.asarray(values)
    from sklearn.utils import check_array

    try:
        if isinstance(values, list | tuple) and np.asarray(values).dtype.kind == "U":
            values = np.array(values, dtype=object)  # keeps the numbers beside the text
        return np.asarray(
            check_array(
                values, dtype=None, ensure_all_finite=False, ensure_2d=table, input_name=argument
            )
        )
    except TypeError as error:
        raise WrongTypeError(str(error)) from None
    except ValueError as error:
        raise TandemfitError(str(error)) from None


@lru_cache(8)
def _positional(count: int) -> tuple[str, ...]:
    return tuple(f"x{position}" for position in range(count))
