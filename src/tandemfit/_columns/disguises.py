"""Notices about columns that may not be what their type says: dates as numbers, numbers as text."""

import re

import numpy as np

from tandemfit._columns.layout import Layout
from tandemfit._columns.schema import Schema
from tandemfit._columns.survey import Survey
from tandemfit._errors import notify
from tandemfit._text import name_key, quoted

_SHEET_DAYS = (10_000, 60_000)  # 1927 to 2064
_DATE_NAME = re.compile(r"date\b|datum|fecha|\b(day|dt|ds|week|month|period|time(stamp)?|dob)$")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def report_day_numbers(layout: Layout, survey: Survey) -> None:
    for name in layout.of_kind("number"):
        low, high = survey.ranges[name]
        if _SHEET_DAYS[0] <= low < high <= _SHEET_DAYS[1] and _DATE_NAME.search(name_key(name)):
            first, last = (np.datetime64("1899-12-30") + int(day) for day in (low, high))
            what = f"Excel's day numbers for {first} to {last}"
        elif 1e7 < low < high and all(_COMPACT_DATE.fullmatch(f"{v:.11g}") for v in (low, high)):
            what = f"dates written like {low:.0f}"
        else:
            continue
        notify(
            f"Column {quoted(name)} seems to hold {what}, but is used as a plain number, without a "
            f"season. To use it as a date, convert it (in commands: --dates {quoted(name)})."
        )


def report_digits(schema: Schema) -> None:
    """For a Dask frame, in which a column of text may have been numbers until Dask met it."""
    for name, tally in schema.encoder.tallies.items():
        labels = tally.labels.values.tolist()
        if name not in schema.layout.declared and all(
            isinstance(label, str) and re.fullmatch(r"-?(0|[1-9]\d*)(\.0)?", label)
            for label in labels
        ):
            notify(
                f"Column {quoted(name)} holds whole numbers as text, so they are taken as labels. "
                "Dask makes text of every object column: if these are amounts, convert them with "
                "astype(float). If they are codes, list the column in categorical."
            )
