"""One column of any frame library, read as numbers, dates or labels without copying it whole."""

import datetime
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import accumulate
from numbers import Number
from typing import Any, Literal, NamedTuple
from uuid import UUID

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError

Kind = Literal["number", "date", "text", "category", "other"]

_DTYPE_KINDS: dict[str, Kind] = {
    **dict.fromkeys("biufm", "number"),
    **dict.fromkeys("OSUT", "text"),
    "M": "date",
}
_NUMBERS = (Number, np.bool_, type(None))
_DATES = (datetime.date, np.datetime64)
_MICROSECONDS = "datetime64[us]"


class WrongTypeError(TandemfitError, TypeError):
    """Input of a type that is not a table of values; scikit-learn expects a ``TypeError``."""


class Coded(NamedTuple):
    """Labels as ``levels[codes]``. Levels are distinct, in any order; code -1 is missing."""

    codes: Ints
    levels: NDArray[Any]


def code_values(values: NDArray[Any]) -> Coded:
    """Find the distinct values of a (n,) array."""
    if values.dtype.kind in "iuf" and len(values):
        if len(values) == 1 and values[0] == values[0]:
            return Coded(np.zeros(1, np.intp), values.copy())
        values = np.ascontiguousarray(values)
        low, high = values.min().item(), values.max().item()
        # Labels are usually small whole numbers, for which counting beats hashing.
        if high - low <= 4 * len(values) and max(-low, high) < 2**53:
            whole = values.astype(np.intp)
            if values.dtype.kind != "f" or np.array_equal(whole, values):
                whole -= int(low)
                present = np.bincount(whole) > 0
                levels = (np.flatnonzero(present) + int(low)).astype(values.dtype)
                return Coded(whole if present.all() else (present.cumsum() - 1)[whole], levels)
    if values.dtype.kind not in "OSUT":
        levels = np.unique(values[values == values])
        return Coded(np.where(values == values, np.searchsorted(levels, values), -1), levels)
    cells = (values.astype(str) if values.dtype.kind == "S" else values).tolist()
    distinct = dict.fromkeys(cells, -1)
    # NaN and NaT differ from themselves, and pandas's NA gives no truth value at all.
    kept = [v for v in distinct if v is not None and ((same := v == v) is True or same is np.True_)]
    distinct.update(zip(kept, range(len(kept)), strict=True))
    codes = np.fromiter(map(distinct.__getitem__, cells), np.intp, len(cells))
    return Coded(codes, np.fromiter(kept, object, len(kept)))


def as_stamp(value: Any) -> np.datetime64:
    """A date or a time of any library, in UTC if it has a zone."""
    if getattr(value, "tzinfo", None):
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value, "us")


class Vector(ABC):
    """A column. Dates are in UTC where they have a zone, and durations are in days."""

    @property
    @abstractmethod
    def kind(self) -> Kind:
        """What the column's type says that it holds."""

    @abstractmethod
    def numbers(self, rows: slice) -> NDArray[Any]:
        """A number column's values, in any real type, with NaN for missing ones."""

    @abstractmethod
    def stamps(self, rows: slice) -> NDArray[np.datetime64]:
        """A date column's values, with NaT for missing ones."""

    @property
    @abstractmethod
    def factor(self) -> Coded:
        """The whole column as labels."""

    @property
    def order(self) -> list[Any]:
        """The labels in the order that the column's type declares, if it does."""
        return []

    @property
    def seams(self) -> list[int]:
        """Where the column's blocks of memory end. Reading across a seam makes a copy."""
        return []


class ArrayVector(Vector):
    """A NumPy array."""

    def __init__(self, values: Any, name: str) -> None:
        self._values, self._name = values, name

    @cached_property
    def kind(self) -> Kind:
        if self._values.dtype.kind != "O":
            return _DTYPE_KINDS.get(self._values.dtype.kind, "other")
        types = set(map(type, self._values))
        if all(issubclass(cell, _NUMBERS) for cell in types):
            return "number"
        if all(cell.__hash__ is not None for cell in types):
            types = set(map(type, self._coded.levels))  # without the marks of missing cells
        for cell in types:
            if not issubclass(cell, (str, *_NUMBERS, *_DATES)):
                raise WrongTypeError(
                    f"Column {self._name!r} holds a {cell.__name__}: each cell of the argument "
                    "must be a string, a date or a number."
                )
        if all(issubclass(cell, _NUMBERS) for cell in types):
            return "number"
        return "date" if all(issubclass(cell, _DATES) for cell in types) else "text"

    def numbers(self, rows: slice) -> NDArray[Any]:
        values = np.asarray(self._values[rows])
        if values.dtype.kind != "O":
            return _days(values) if values.dtype.kind == "m" else values
        try:
            return values.astype(np.float64)
        except TypeError:  # pandas's NA
            codes, levels = code_values(values)
            return np.append(levels.astype(np.float64), np.nan)[codes]

    def stamps(self, rows: slice) -> NDArray[np.datetime64]:
        if self._values.dtype.kind != "O":
            return np.asarray(self._values[rows], dtype=_MICROSECONDS)
        codes, levels = self._coded
        return np.array([*map(as_stamp, levels), None], _MICROSECONDS)[codes[rows]]

    @cached_property
    def factor(self) -> Coded:
        kind, (codes, levels) = self.kind, self._coded
        if kind == "date":
            days = all(type(level) is datetime.date for level in levels)
            return code_values(self.stamps(slice(None)).astype("M8[D]" if days else _MICROSECONDS))
        return Coded(
            codes,
            np.array(levels.tolist()) if levels.dtype == object and kind == "number" else levels,
        )

    @cached_property
    def _coded(self) -> Coded:
        codes, levels = code_values(self._values)
        if len(levels) and isinstance(levels[0], UUID):
            levels = np.array([str(level) for level in levels], object)
        return Coded(codes, levels)


class ExtensionVector(ArrayVector):
    """A pandas extension array: nullable, categorical, zoned, periods, or held by Arrow."""

    @cached_property
    def kind(self) -> Kind:
        dtype = self._values.dtype
        if dtype.name == "category":
            return "category"
        if dtype.name.startswith("period"):
            return "date"
        if dtype.kind == "O" and dtype.type is not str:
            return ArrayVector(np.asarray(self._values, dtype=object), self._name).kind
        return _DTYPE_KINDS.get(dtype.kind, "other")

    def numbers(self, rows: slice) -> NDArray[Any]:
        if self._values.dtype.kind == "m":
            return super().numbers(rows)
        return np.asarray(self._values[rows].to_numpy(dtype=np.float64, na_value=np.nan))

    def stamps(self, rows: slice) -> NDArray[np.datetime64]:
        import pandas as pd

        values = self._values[rows]
        values = values.to_timestamp() if hasattr(values, "to_timestamp") else values
        return np.asarray(pd.to_datetime(values, utc=True).tz_localize(None), _MICROSECONDS)

    @cached_property
    def _coded(self) -> Coded:
        if len(self._values) == 1 and self.kind == "text":
            return code_values(np.array([self._values[0]], object))
        codes, levels = self._values.factorize()
        levels = np.asarray(levels)
        if self.kind == "category" and levels.dtype.kind == "O":
            levels = np.array([*map(_as_label, levels)], object)
        return Coded(codes, levels)

    @property
    def order(self) -> list[Any]:
        return [*map(_as_label, self._values.categories)] if self.kind == "category" else []


class SeriesVector(Vector):
    """A column of any other library that narwhals knows, such as polars or Arrow.

    polars is asked for no expression and no sort, which wait for threads that a fork lacks.
    """

    def __init__(self, series: Any) -> None:
        self._series: nw.Series[Any] = series
        self._native = series.to_native()
        self._dtype = series.dtype

    @cached_property
    def kind(self) -> Kind:
        dtype = self._dtype
        if dtype.is_numeric() or dtype in (nw.Boolean, nw.Duration):
            return "number"
        if dtype in (nw.Date, nw.Datetime):
            return "date"
        if dtype in (nw.Categorical, nw.Enum):
            return "category"
        if dtype == nw.String:
            return "text"
        return "number" if self._series.null_count() == len(self._series) else "other"

    def numbers(self, rows: slice) -> NDArray[Any]:
        if self._sliced_natively:
            start, stop, _ = rows.indices(len(self._native))
            return np.asarray(self._native.slice(start, stop - start).to_numpy())
        series = self._slice(rows)
        if self._dtype == nw.Duration:
            return _days(series.to_numpy())
        return series.cast(nw.Float64).to_numpy()

    @property
    def order(self) -> list[Any]:
        if isinstance(self._dtype, nw.Enum):
            return list(self._dtype.categories)
        # polars's categoricals list their labels as they happened to come.
        if self.kind != "category" or not self._series.implementation.is_pyarrow():
            return []
        return list(self._series.cat.get_categories())

    @property
    def seams(self) -> list[int]:
        if self._series.implementation.is_polars():
            return list(accumulate(self._native.chunk_lengths()))
        return list(accumulate(map(len, getattr(self._native, "chunks", ()))))

    @cached_property
    def _sliced_natively(self) -> bool:
        """polars and Arrow slice alike, and far faster than through narwhals."""
        plain = self._dtype.is_float() or (self._dtype.is_integer() and self._dtype != nw.Int128)
        library = self._series.implementation
        return plain and (library.is_polars() or library.is_pyarrow())

    def stamps(self, rows: slice) -> NDArray[np.datetime64]:
        series = self._slice(rows)
        if self._series.implementation.is_polars():
            return np.asarray(series.to_native().to_numpy(), _MICROSECONDS)  # in UTC already
        if getattr(self._dtype, "time_zone", None):
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return series.to_numpy().astype(_MICROSECONDS)

    def _slice(self, rows: slice) -> "nw.Series[Any]":
        whole = rows.indices(len(self._series))[:2] == (0, len(self._series))
        return self._series if whole else self._series[rows]

    @cached_property
    def factor(self) -> Coded:
        series = self._series
        if self.kind == "other":
            raise WrongTypeError(
                f"Column {series.name!r} is of the type {self._dtype}, which cannot be labels. "
                "Convert it to text."
            )
        if self.kind == "date":
            stamps = self.stamps(slice(None))
            return code_values(stamps.astype("datetime64[D]") if self._dtype == nw.Date else stamps)
        if not series.null_count():
            return self._factorize_present(series)
        present = ~series.is_null().to_numpy()
        codes, levels = np.full(len(series), -1), np.empty(0)
        if present.any():
            codes[present], levels = self._factorize_present(series.drop_nulls())
        return Coded(codes, levels)

    def _factorize_present(self, series: "nw.Series[Any]") -> Coded:
        if self.kind == "number" or not len(series):
            return code_values(series.to_numpy())
        # The library hashes, so that only distinct labels become Python strings.
        series = series.cast(nw.String)
        levels = sorted(series.unique().to_list())
        if series.implementation.is_polars():
            numbered = series.cast(nw.Enum(levels)).to_native().to_physical()
            return Coded(numbered.to_numpy().astype(np.intp), np.array(levels, dtype=object))
        codes = series.replace_strict(levels, range(len(levels)), return_dtype=nw.Int64)
        return Coded(codes.to_numpy(), np.array(levels, dtype=object))


def _as_label(category: Any) -> Any:
    """Intervals, as made by ``pandas.cut``, are known by their text."""
    return category if isinstance(category, (str, *_NUMBERS, *_DATES)) else str(category)


def _days(durations: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(durations / np.timedelta64(1, "D"))
