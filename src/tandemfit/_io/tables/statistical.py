"""Stata, SPSS, SAS and Feather files as Parquet, so that they take the path of any typed table."""

from dataclasses import replace
from typing import Any

import polars as pl

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.files import File, InputFormat
from tandemfit._io.tables.parquet import allow_fixed_offsets

_READERS = {
    "Stata": "read_dta",
    "SPSS": "read_sav",
    "SAS": "read_sas7bdat",
    "SAS transport": "read_xport",
}
# Stata counts months, quarters and half-years from 1960, and the library leaves them as numbers.
_STATA_MONTHS = {"%tm": 1, "%tq": 3, "%th": 6}


def as_parquet(file: File, form: InputFormat, encoding: str | None) -> File:
    """Values that the file declares to be missing are so. Labels of values come beside them."""
    copy = replace(file.blank_copy(), is_excerpt=True)
    if form == "Feather":
        _convert_arrow(file, copy)
        return copy
    import pyreadstat

    try:
        read = getattr(pyreadstat, _READERS[form])
        rows, about = read(str(file.path), encoding=encoding, output_format="polars")
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise TandemfitError(
            f"Cannot read the {form} file {file.name}: {error}. It may be damaged, or need "
            "--encoding."
        ) from error
    # These programs store whole numbers as floats, and a label must come out as it was typed.
    rows = rows.with_columns(c.cast(pl.Int64) for c in rows if _is_whole(c))
    if form == "Stata":
        formats = about.original_variable_types
        rows = rows.with_columns(_as_dated(c, formats[c.name] or "") for c in rows)
    rows.write_parquet(copy.path, compression="lz4")
    labels = about.variable_value_labels.items()
    return replace(copy, value_labels={n: own for n, own in labels if _are_named(rows[n], own)})


def _convert_arrow(file: File, copy: File) -> None:
    allow_fixed_offsets()
    try:
        if file.read(0, 6) == b"ARROW1":
            rows = pl.scan_ipc(file.path, glob=False, hive_partitioning=False)
        else:
            rows = pl.read_ipc_stream(file.path).lazy()
        rows.sink_parquet(copy.path, compression="lz4")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise TandemfitError(f"Cannot read the Feather file {file.name}: {reason}") from error


def _as_dated(values: pl.Series, shown_as: str) -> pl.Series:
    if shown_as[:3] not in _STATA_MONTHS or not values.dtype.is_integer():
        return values
    offsets = (values * _STATA_MONTHS[shown_as[:3]]).cast(pl.String) + "mo"
    return pl.select(
        pl.date(1960, 1, 1).dt.offset_by(pl.lit(offsets)).alias(values.name)
    ).to_series()


def _is_whole(values: pl.Series) -> bool:
    return values.dtype.is_float() and ((values % 1 == 0) & (values.abs() < 2**53)).all()


def _are_named(values: pl.Series, labels: dict[Any, str]) -> bool:
    """Whether each value has a name of its own. A scale that names only its ends is numbers."""
    names = [labels.get(value) for value in values.drop_nulls().unique().head(len(labels) + 1)]
    return values.dtype.is_integer() and all(names) and len(set(names)) == len(names) > 0
