"""Notices about columns that may not be what their type says: dates as numbers, numbers as text."""

import re

from tandemfit._columns.layout import Layout
from tandemfit._columns.schema import Schema
from tandemfit._columns.survey import Survey
from tandemfit._io.tables.cells import dates
from tandemfit._io.tables.cells.judge import kind_of
from tandemfit._notices import gathers_notices, notify_of
from tandemfit._text import name_key, quoted

_DATE_NAME = re.compile(r"date\b|datum|fecha|\b(day|dt|ds|week|month|period|time(stamp)?|dob)$")


def report_day_numbers(layout: Layout, survey: Survey) -> None:
    for name in layout.of_kind("number"):
        low, high = survey.ranges[name]
        if (span := dates.as_sheet_days(low, high)) and _DATE_NAME.search(name_key(name)):
            what = f"Excel's day numbers for {span}"
        elif 1e7 < low < high and kind_of([f"{low:.11g}", f"{high:.11g}"], "date") == "date":
            what = f"dates written like {low:.0f}"
        else:
            continue
        notify_of(
            f"Column {quoted(name)} seems to hold {what}, but is used as a plain number, without a "
            f"season. To use it as a date, convert it (in commands: --dates {quoted(name)}).",
            "day numbers",
            name,
        )


@gathers_notices
def report_digits(schema: Schema) -> None:
    """For a Dask frame, in which a column of text may have been numbers until Dask met it."""
    for name, tally in schema.encoder.tallies.items():
        labels = tally.labels.values.tolist()
        if name not in schema.layout.declared and all(
            isinstance(label, str) and re.fullmatch(r"-?(0|[1-9]\d*)(\.0)?", label)
            for label in labels
        ):
            notify_of(
                f"Column {quoted(name)} holds whole numbers as text, so they are taken as labels. "
                "Dask makes text of every object column: if these are amounts, convert them with "
                "astype(float). If they are codes, list the column in categorical.",
                "digits",
                name,
            )
