"""Results, on standard output or in a file."""

import json
import sys
from typing import TYPE_CHECKING

from tandemfit._text import Table, jsonable, printable

if TYPE_CHECKING:
    import polars as pl


def print_text(result: object) -> None:
    """Print for a person. What the terminal's encoding lacks is spelled as an escape."""
    text = "\n".join(map(printable, str(result).split("\n")))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def print_json(result: object) -> None:
    """Print strict JSON. Arrays, dates and tables are converted, and NaN is null."""
    print(json.dumps(jsonable(result), indent=2, allow_nan=False))


def write_result(table: "Table | pl.DataFrame", path: str | None, *, as_json: bool = False) -> None:
    """Write rows to `path`; without one, print them as CSV. `as_json` prints them as records."""
    from tandemfit._io.writing import write_table

    if path is not None or not as_json:
        write_table(table.to_polars() if isinstance(table, Table) else table, path)
    if as_json:
        print_json(table if isinstance(table, Table) else table.to_dicts())
