"""One column of any frame library, read as numbers, dates or labels without copying it whole."""

import datetime
from abc import ABC, abstractmethod
from functools import cached_property
from itertools import accumulate
from numbers import Number
from typing import Any, Literal, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError

Kind = Literal["number", "date", "text", "category", "other"]

_INFERRED: dict[str, Kind] = {
    **dict.fromkeys(("floating", "integer", "mixed-integer-float"), "number"),
    **dict.fromkeys(("decimal", "boolean", "empty"), "number"),
    **dict.fromkeys(("date", "datetime", "datetime64"), "date"),
}
_DTYPE_KINDS: dict[str, Kind] = {
    **dict.fromkeys("biufm", "number"),
    **dict.fromkeys("OSUT", "text"),
    "M": "date",
}
_CELL_TYPES = (str, Number, datetime.date, np.bool_, np.datetime64, type(None), type(pd.NA))
_MICROSECONDS = "datetime64[us]"


class WrongTypeError(TandemfitError, TypeError):
    """Input of a type that is not a table of values; scikit-learn expects a ``TypeError``."""


class Coded(NamedTuple):
    """Labels as ``levels[codes]``. Levels are distinct, in any order; code -1 is missing."""

    codes: Ints
    levels: NDArray[Any]


def code_values(values: NDArray[Any]) -> Coded:
    """Find the distinct values of a (n,) array in linear time."""
    if values.dtype.kind in "iuf" and len(values):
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
    if values.dtype.kind in "SUT":
        values = values.astype(str if values.dtype.kind == "S" else object).astype(object)
    if values.dtype.kind == "M":
        # pandas would turn days into seconds.
        codes, levels = pd.factorize(values.astype(_MICROSECONDS))
        return Coded(codes, levels.astype(values.dtype))
    return Coded(*pd.factorize(values))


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

    @abstractmethod
    def _factorize(self) -> Coded: ...

    @property
    def seams(self) -> list[int]:
        """Where the column's blocks of memory end. Reading across a seam makes a copy."""
        return []

    @cached_property
    def factor(self) -> Coded:
        """The whole column as labels."""
        return self._factorize()


class ArrayVector(Vector):
    """A NumPy array or a pandas extension array."""

    def __init__(self, values: Any, name: str) -> None:
        self._values, self._name = values, name
        self._plain = isinstance(values, np.ndarray)

    @cached_property
    def kind(self) -> Kind:
        dtype = self._values.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            return "category"
        if isinstance(dtype, pd.PeriodDtype):
            return "date"
        if dtype.kind != "O" or isinstance(dtype, pd.StringDtype):
            return _DTYPE_KINDS.get(dtype.kind, "other")
        cells = np.asarray(self._values, dtype=object)
        inferred = pd.api.types.infer_dtype(cells, skipna=True)
        if inferred not in _INFERRED and inferred != "string":
            for cell_type in set(map(type, cells)):
                if not issubclass(cell_type, _CELL_TYPES):
                    raise WrongTypeError(
                        f"Column {self._name!r} holds a {cell_type.__name__}: each cell of the "
                        "argument must be a string, a date or a number."
                    )
        return _INFERRED.get(inferred, "text")

    def numbers(self, rows: slice) -> NDArray[Any]:
        values = self._values[rows]
        if values.dtype.kind == "m":
            return _days(np.asarray(values))
        if not self._plain:
            return np.asarray(values.to_numpy(dtype=np.float64, na_value=np.nan))
        if values.dtype.kind == "O":
            return np.where(pd.isna(values), np.nan, values).astype(np.float64)
        return np.asarray(values)

    def stamps(self, rows: slice) -> NDArray[np.datetime64]:
        values = self._values[rows]
        if isinstance(values.dtype, pd.PeriodDtype):
            values = values.to_timestamp()
        if not (self._plain and values.dtype.kind == "M"):
            values = pd.to_datetime(values, utc=True).tz_localize(None)
        return np.asarray(values, dtype=_MICROSECONDS)

    def _factorize(self) -> Coded:
        if self.kind == "date":
            stamps = self.stamps(slice(None))
            days = pd.api.types.infer_dtype(self._values) == "date" and _at_midnight(stamps)
            return code_values(stamps.astype("datetime64[D]") if days else stamps)
        if self._plain:
            codes, levels = code_values(self._values)
        else:
            codes, levels = pd.factorize(self._values, sort=self.kind == "text")
            levels = np.asarray(levels)
            if self.kind == "category" and levels.dtype.kind == "O":
                # Intervals, as made by ``pandas.cut``, are known by their text.
                levels = np.array(
                    [v if isinstance(v, _CELL_TYPES) else str(v) for v in levels], "O"
                )
        if levels.dtype.kind == "O" and self.kind == "number" and len(levels):
            levels = np.array(levels.tolist())
        return Coded(codes, levels)


class SeriesVector(Vector):
    """A column of any other library that narwhals knows, such as polars or Arrow."""

    def __init__(self, series: "nw.Series[Any]") -> None:
        self._series, self._native = series, series.to_native()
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
        if getattr(self._dtype, "time_zone", None):
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        return series.to_numpy().astype(_MICROSECONDS)

    def _slice(self, rows: slice) -> "nw.Series[Any]":
        whole = rows.indices(len(self._series))[:2] == (0, len(self._series))
        return self._series if whole else self._series[rows]

    def _factorize(self) -> Coded:
        series = self._series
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
        # The library hashes and sorts, so that only distinct labels become Python strings.
        series = series.cast(nw.String)
        levels = series.unique().sort().to_list()
        codes = series.replace_strict(levels, range(len(levels)), return_dtype=nw.Int64)
        return Coded(codes.to_numpy(), np.array(levels, dtype=object))


def _at_midnight(stamps: NDArray[np.datetime64]) -> bool:
    return np.array_equal(stamps, stamps.astype("datetime64[D]"), equal_nan=True)


def _days(durations: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(durations / np.timedelta64(1, "D"))
