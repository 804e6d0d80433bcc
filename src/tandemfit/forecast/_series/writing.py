"""Results as a long frame of the user's library, with ids and times in the user's types."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd
from numpy.typing import NDArray

from tandemfit._columns.labels import Labels
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Floats, Ints
from tandemfit.forecast._series.covariates import Covariates
from tandemfit.forecast._series.roles import SeriesRoles
from tandemfit.forecast._series.time_type import TimeType

LIBRARIES = ("pandas", "polars", "pyarrow")


@dataclass(frozen=True)
class FrameStyle:
    """How the user's frame holds its series. Results match it, and later frames are read alike."""

    library: str
    ids: tuple[str, ...]
    id_types: tuple[Any, ...]
    """A pandas or narwhals type for each id column, or None to let the library choose."""
    time: str
    time_type: TimeType
    target: str
    covariates: Covariates = Covariates()  # noqa: RUF009

    @classmethod
    def of(
        cls,
        table: Any,
        columns: Columns,
        found_ids: Sequence[str],
        roles: SeriesRoles,
        time_type: TimeType,
    ) -> "FrameStyle":
        if isinstance(table, pd.DataFrame):
            library = "pandas"
            types = [table.dtypes.iloc[columns.names.index(name)] for name in found_ids]
        else:
            frame = nw.from_native(table, eager_only=True)
            library = str(frame.implementation)
            types = [frame.schema[name] for name in found_ids]
        time = ",".join(roles.times)
        return cls(library, roles.ids, tuple(types) or (None,), time, time_type, roles.target)

    def frame(
        self, labels: Labels, series: Ints, times: Mapping[str, Ints], values: Mapping[str, Floats]
    ) -> Any:
        """A row for each of the (n,) ``series``: its id, then the times, then the values."""
        columns = {
            name: self._id_column(name, part, dtype)[series]
            for name, part, dtype in zip(self.ids, labels.parts, self.id_types, strict=True)
        }
        for name, stamps in times.items():
            if name == self.time:
                columns |= self.time_type.columns(name, stamps, self.library)
            else:
                columns[name] = self.time_type.column(name, stamps, self.library)
        if self.library == "pandas":
            ids = {name: pd.Series(columns[name], dtype=columns[name].dtype) for name in self.ids}
            return pd.DataFrame({**columns, **ids, **values}, copy=False)
        backend: Any = self.library
        for name, array in values.items():
            columns[name] = nw.new_series(name, array, backend=backend)
        # polars would read narwhals' own series through pyarrow, which may not be installed.
        native = {name: column.to_native() for name, column in columns.items()}
        return nw.from_dict(native, backend=backend).to_native()

    def _id_column(self, name: str, part: NDArray[Any], dtype: Any) -> Any:
        if self.library == "pandas":
            column = pd.Series(part)
            if isinstance(dtype, pd.DatetimeTZDtype):
                column = column.dt.tz_localize("UTC")
            column = column if dtype is None else column.astype(dtype)
            return column.values if column.dtype == object else column.array
        backend: Any = self.library
        cells = part.tolist() if part.dtype.kind == "O" else part
        series = nw.new_series(name, cells, backend=backend)
        return series if dtype is None else series.cast(dtype)
