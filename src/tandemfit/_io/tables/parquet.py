"""A Parquet file as chunks of rows."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl

from tandemfit import _limits
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.files import File
from tandemfit._io.tables.header import tidy_name

CHUNK_CELLS = 9_000_000

_PANDAS_INDEX = "__index_level_0__"


@dataclass(frozen=True)
class ParquetChunk:
    """The rows from `start` to `stop`. Only the row groups that hold them are read."""

    file: File
    stored: dict[str, tuple[str, pl.DataType]]  # a column's tidy name -> its name and type on disk
    start: int
    stop: int

    @property
    def schema(self) -> dict[str, pl.DataType]:
        return {name: dtype for name, (_, dtype) in self.stored.items()}

    def load(self, columns: Sequence[str], plain: Collection[str] = ()) -> pl.DataFrame:
        with _scanning(self.file) as rows:
            picked = (pl.selectors.by_name(self.stored[name][0]).alias(name) for name in columns)
            return rows.slice(self.start, self.stop - self.start).select(picked).collect()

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
        if not (name == _PANDAS_INDEX and dtype.is_integer())
    }
    # Writers favour row groups of a power of two, which chunks of such a size never straddle.
    step = 1 << (CHUNK_CELLS // max(len(schema), 1)).bit_length() - 1
    starts = range(0, max(count, 1), step)
    return [ParquetChunk(file, stored, start, min(start + step, count)) for start in starts]


@contextmanager
def _scanning(file: File) -> Iterator[pl.LazyFrame]:
    try:
        yield pl.scan_parquet(file.path, glob=False, hive_partitioning=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise TandemfitError(f"Cannot read the Parquet file {file.name}: {reason}") from error
