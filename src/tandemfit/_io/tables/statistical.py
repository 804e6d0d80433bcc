"""Stata, SPSS, SAS and Feather files as Parquet, so that they take the path of any typed table."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.cells.dates import DAY
from tandemfit._io.tables.cells.rules import Number
from tandemfit._io.tables.files import File, InputFormat
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.parquet import CODES

_READERS = {
    "Stata": "read_dta",
    "SPSS": "read_sav",
    "SAS": "read_sas7bdat",
    "SAS transport": "read_xport",
}
# What the numbers of a column count, by the start of its display format. pyreadstat knows only a
# few formats in full, and leaves the others' numbers as they are.
_STATA = {
    "ms": r"%-?t[cC]",
    "days": r"%-?t?d",
    "weeks": r"%-?tw",
    "months": r"%-?tm",
    "quarters": r"%-?tq",
    "halves": r"%-?th",
}
_SPSS = {
    "seconds": r"DATETIME|YMDHMS",
    "days in seconds": r"[AEJS]?DATE|QYR|MOYR|WKYR",
    "duration": r"[DM]?TIME",
}
_SAS = {
    "seconds": r"DATETIME|DATEAMPM|MDYAMPM|DT[A-Z]|NLDATM|EURDFDT|(B|E|IS)8601(D[TNXZ]|LX)",
    "duration": r"TIME|TOD|HHMM|HOUR|MMSS|NLTIM|(B|E|IS)8601(T[MXZ]|LZ)",
    "days": r"(DATE|DAY|DOWNAME|MONTH|MONNAME|MONYY|QTRR?|YEAR|WEEK[UVW]|WEEKDAY|(WEEK|WORD)DAT[EX]"
    r"|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|YYMON|YYWEEK[UVW]|JULDAY|JULIAN|NENGO|MINGUO"
    r"|NLDATE[A-Z]*|EURDF[A-Z]+|(B|E|IS)8601DA)(?![A-Z])",
}
_MONTHS = {"months": 1, "quarters": 3, "halves": 6}


def as_parquet(file: File, form: InputFormat, options: ReadOptions) -> File:
    """Values that the file declares to be missing are so. Value labels become enums."""
    copy = replace(file.blank_copy(), is_excerpt=True)
    if form == "Feather":
        _convert_arrow(file, copy)
        return copy
    import pyreadstat

    try:
        rows, about = getattr(pyreadstat, _READERS[form])(
            str(file.path),
            encoding=options.encoding,
            output_format="polars",
            disable_datetime_conversion=True,
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise TandemfitError(
            f"Cannot read the {form} file {file.name}: {error}. It may be damaged, or need "
            "--encoding."
        ) from error
    # These programs store whole numbers as floats, and a label must come out as it was typed.
    rows = rows.with_columns(c.cast(pl.Int64) for c in rows if _is_whole(c))
    formats = dict(about.original_variable_types)
    if form.startswith("SAS"):
        catalogue = _catalogue_beside(file, options)
        for name, shown_as in formats.items():
            if labels := catalogue.get(_without_width(shown_as or "")):
                about.variable_value_labels[name], formats[name] = labels, None
    rows = rows.with_columns(_as_dated(c, form, formats.get(c.name) or "") for c in rows)
    _with_labels(rows, about, options).write_parquet(copy.path, compression="lz4")
    return copy


def _catalogue_beside(file: File, options: ReadOptions) -> dict[str, dict[Any, str]]:
    """SAS keeps value labels apart, by format: under the table's name, or else as ``formats``."""
    import pyreadstat

    path = file.path if file.scratch is None else Path(file.name)
    stems = path.name.partition(".")[0], path.stem, "formats", "FORMATS"
    beside = (path.with_name(stem + end) for stem in stems for end in (".sas7bcat", ".SAS7BCAT"))
    if (found := next(filter(Path.is_file, beside), None)) is None:
        return {}
    try:
        _, about = pyreadstat.read_sas7bcat(str(found), encoding=options.encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        notify(
            f"{file.name} is read without value labels, because its catalogue {found.name} cannot "
            f"be read: {error}. Name any columns of codes in --categorical."
        )
        return {}
    return {_without_width(name): labels for name, labels in about.value_labels.items()}


def _without_width(sas_format: str) -> str:
    return sas_format.rstrip(" .0123456789").upper()


def _convert_arrow(file: File, copy: File) -> None:
    """Through pyarrow, since polars loses the order of categories, and refuses their gaps."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    def writable(field: Any) -> Any:
        views = pa.types.is_dictionary(field.type) and field.type.value_type == pa.string_view()
        return (
            field.with_type(pa.dictionary(field.type.index_type, pa.string())) if views else field
        )

    try:
        with pa.OSFile(str(file.path)) as source:
            if file.read(0, 6) == b"ARROW1":
                reader = pa.ipc.open_file(source)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                reader = batches = pa.ipc.open_stream(source)
            schema = pa.schema(map(writable, reader.schema))
            with ParquetWriter(copy.path, schema, compression="lz4") as writer:
                for batch in batches:
                    writer.write_batch(batch.cast(schema))
    except (pa.ArrowException, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise TandemfitError(f"Cannot read the Feather file {file.name}: {reason}") from error


def _as_dated(values: pl.Series, form: InputFormat, shown_as: str) -> pl.Series:
    units = {"Stata": _STATA, "SPSS": _SPSS}.get(form, _SAS)
    shown_as = shown_as if form == "Stata" else shown_as.upper()
    unit = next((unit for unit, start in units.items() if re.match(start, shown_as)), None)
    if unit is None or not values.dtype.is_numeric():
        return values
    count = pl.first().cast(pl.Float64).fill_nan(None)
    whole = count.floor().cast(pl.Int64, strict=False)
    epoch = pl.datetime(*((1582, 10, 14) if form == "SPSS" else (1960, 1, 1)), time_unit="us")
    size = {"ms": 1e3, "days": DAY}.get(unit, 1e6)
    # SPSS's seconds are too many for a float to hold their microseconds.
    span = (
        ((count * (size / 1e3)).round() * 1e3).cast(pl.Int64, strict=False).cast(pl.Duration("us"))
    )
    if unit == "weeks":  # every year has 52, so only their labels are evenly spaced
        week = (whole % 52 + 1).cast(pl.String).str.zfill(2)
        dated = pl.format("{}w{}", 1960 + whole // 52, week)
    elif unit in _MONTHS:
        dated = epoch.dt.offset_by(pl.format("{}mo", whole * _MONTHS[unit])).dt.date()
    elif unit == "duration":
        is_clock = values.is_between(0, 86_400, closed="left").all()
        dated = (epoch + span).dt.time() if is_clock else span
    else:
        dated = (epoch + span).dt.date() if unit.startswith("days") else epoch + span
    return values.to_frame().select(dated.alias(values.name)).to_series()


def _is_whole(values: pl.Series) -> bool:
    return values.dtype.is_float() and ((values % 1 == 0) & (values.abs() < 2**53)).all()


def _with_labels(rows: pl.DataFrame, about: Any, options: ReadOptions) -> pl.DataFrame:
    """Labels in the order of their codes, which stay beside them for when numbers are wanted."""
    from pyreadstat import set_value_labels

    labelled, about.value_labels = {}, {}
    for name, labels in about.variable_value_labels.items():
        if not rows[name].dtype.is_integer():
            continue
        unwanted = Number(missing=options.missing_in(name)).missing_numbers
        codes = rows[name].set(rows[name].cast(pl.Float64).is_in(unwanted).fill_null(False), None)
        used = codes.drop_nulls().unique().sort().head(len(labels) + 1)
        names = {code: labels.get(code) for code in used}
        # A scale that names only its ends is numbers.
        if all(names.values()) and len(set(names.values())) == len(names) > 0:
            labelled[name], about.value_labels[name] = codes, names
    if not labelled:
        return rows
    about.variable_to_label = {name: name for name in labelled}
    enums = set_value_labels(pl.DataFrame(labelled), about, formats_as_ordered_category=True)
    return rows.with_columns(*enums, *(rows[name].alias(name + CODES) for name in labelled))
