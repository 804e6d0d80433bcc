"""A Parquet file as chunks of rows."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import numpy as np
import polars as pl

from tandemfit import _limits
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells import dates
from tandemfit._io.tables.files import File
from tandemfit._io.tables.header import tidy_name

CHUNK_CELLS = 9_000_000

CODES = "\x1fcodes"
"""Ends the name of a hidden column that holds the codes of another's value labels."""

_PANDAS_INDEX = "__index_level_0__"


@dataclass(frozen=True)
class ParquetChunk:
    """The rows from `start` to `stop`. Only the row groups that hold them are read."""

    file: File
    stored: dict[str, tuple[str, pl.DataType]]  # a column's tidy name -> its name and type on disk
    start: int
    stop: int
    codes: dict[str, tuple[str, pl.DataType]]  # as `stored`, for the columns with value labels

    @property
    def schema(self) -> dict[str, pl.DataType]:
        return {name: _plain_type(dtype) for name, (_, dtype) in self.stored.items()}

    def load(self, columns: Sequence[str], plain: Collection[str] = ()) -> pl.DataFrame:
        cells = self.as_stored(columns)
        odd = [
            name for name in columns if _plain_type(self.stored[name][1]) != self.stored[name][1]
        ]
        return cells.with_columns(_plain_values(cells[name]) for name in odd) if odd else cells

    def as_stored(self, columns: Sequence[str]) -> pl.DataFrame:
        """With the types that other libraries wrote, such as periods."""
        with _scanning(self.file) as rows:
            picked = (pl.selectors.by_name(self.stored[name][0]).alias(name) for name in columns)
            return rows.slice(self.start, self.stop - self.start).select(picked).collect()

    def with_codes(self, columns: Collection[str]) -> "ParquetChunk":
        """With these columns as their codes, where they have value labels."""
        codes = {name: own for name, own in self.codes.items() if name in columns}
        return replace(self, stored=self.stored | codes) if codes else self

    def declared_order(self, column: str) -> list[str] | None:
        """A column's categories, as the whole file lists them. polars keeps only its own enums."""
        name, dtype = self.stored[column]
        if dtype != pl.Categorical:
            return dtype.categories.to_list() if isinstance(dtype, pl.Enum) else None
        from pyarrow.parquet import ParquetFile

        with ParquetFile(self.file.path) as file:
            if any(key.startswith(b"_PL_") for key in file.schema_arrow.field(name).metadata or ()):
                return None  # polars lists its categoricals as they happened to come
            groups = (file.read_row_group(i, [name])[0] for i in range(file.num_row_groups))
            lists = (own.dictionary.to_pylist() for group in groups for own in group.chunks)
            return list(dict.fromkeys(chain.from_iterable(lists)))

    def ending(self, index: int, count: int) -> str:
        return ""

    def where(self, index: int) -> str:
        return f"{self.file.name}, row {self.start + index + 1}"


def parquet_chunks(file: File) -> list[ParquetChunk]:
    """Cut a file into at least one chunk."""
    with _scanning(file) as rows:
        schema = rows.collect_schema()
        count = rows.select(pl.len()).collect().item()
    _limits.require_at_most(len(schema), _limits.MAX_COLUMNS, f"columns in {file.name}")
    stored = {
        name if tidy_name(name) in schema else tidy_name(name): (name, dtype)
        for name, dtype in schema.items()
        if not (name == _PANDAS_INDEX and dtype.is_integer()) and not name.endswith(CODES)
    }
    codes = {
        name: (own + CODES, schema[own + CODES])
        for name, (own, _) in stored.items()
        if own + CODES in schema
    }
    file = replace(file, is_excerpt=True) if len(stored) < len(schema) else file
    # Writers favour row groups of a power of two, which chunks of such a size never straddle.
    step = 1 << (CHUNK_CELLS // max(len(schema), 1)).bit_length() - 1
    starts = range(0, max(count, 1), step)
    return [ParquetChunk(file, stored, start, min(start + step, count), codes) for start in starts]


def allow_fixed_offsets() -> None:
    """Arrow allows a zone such as +05:30. Without this switch, polars opens no file with one."""
    os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"


def _plain_type(dtype: pl.DataType) -> pl.DataType:
    """A period is its first moment, and a fixed offset is a zone that always has it."""
    if isinstance(dtype, pl.Extension):
        if dtype.ext_name() != "pandas.period":
            return pl.Series(dtype=dtype).ext.storage().dtype
        return pl.Date() if re.match(r"\d*[YAQMWDB]", _period(dtype)) else pl.Datetime("us")
    if isinstance(dtype, pl.Datetime) and (dtype.time_zone or "").startswith(("+", "-")):
        return pl.Datetime(dtype.time_unit, _zone_at(dtype.time_zone))
    return dtype


def _plain_values(values: pl.Series) -> pl.Series:
    dtype = values.dtype
    if not isinstance(dtype, pl.Extension):
        return values.to_physical().cast(_plain_type(dtype))
    values = values.ext.storage()
    if dtype.ext_name() != "pandas.period":
        return values
    import pandas as pd

    ordinals = values.fill_null(pd.NaT.value).to_numpy()
    starts = pd.PeriodIndex.from_ordinals(ordinals, freq=_period(dtype)).to_timestamp()
    return pl.Series(values.name, starts.to_numpy("datetime64[us]")).cast(_plain_type(dtype))


def _period(dtype: pl.Extension) -> str:
    return json.loads(dtype.ext_metadata() or "")["freq"]


@cache
def _zone_at(offset: str) -> str:
    seasons = np.array(["2010-01", "2010-07", "2025-01", "2025-07"], "M8[us]")
    offsets = np.full(len(seasons), float(dates.offset_minutes(offset)))
    return dates.find_zone(dates.Parsed(seasons, offsets)) or "UTC"


@contextmanager
def _scanning(file: File) -> Iterator[pl.LazyFrame]:
    allow_fixed_offsets()
    try:
        yield pl.scan_parquet(file.path, glob=False, hive_partitioning=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise TandemfitError(f"Cannot read the Parquet file {file.name}: {reason}") from error
