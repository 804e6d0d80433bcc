"""Arguments and flags that several commands share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import click

from tandemfit._io.atomic import require_writable
from tandemfit._io.tables.options import ReadOptions

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

_MARK_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "point": "."}


def stacked(*decorators: Decorator) -> Decorator:
    """Several flags as one decorator, listed in help in the order given."""
    return lambda function: functools.reduce(lambda f, add: add(f), reversed(decorators), function)


def split_commas(values: Sequence[str]) -> tuple[str, ...]:
    r"""The items of a repeatable, comma-separated flag. `\,` is a comma within an item."""
    items = [item for value in values for item in value.replace("\\,", "\0").split(",")]
    return tuple(item.replace("\0", ",").strip() for item in items if item.strip())


def columns_option(*names: str, metavar: str = "COLS", **settings: Any) -> Decorator:
    """A flag that takes columns, as `--flag a,b` or `--flag a --flag b`, and gives a tuple."""
    return click.option(
        *names,
        metavar=metavar,
        multiple=True,
        callback=lambda _context, _option, values: split_commas(values),
        **settings,
    )


def output_option(
    *names: str, metavar: str = "OUT", help: str | None = None, required: bool = False
) -> Decorator:
    """A file to write (`-o`, unless named), checked before work starts. None if not given."""

    def check(_context: click.Context, _option: click.Parameter, path: str | None) -> str | None:
        if path == "-" and metavar != "OUT":
            raise click.BadParameter("give a file's name; only tables can go to standard output.")
        if path is None or path == "-":
            return None
        require_writable(path)
        return path

    help = help or "Write a .csv, .parquet or .xlsx file.  [default: CSV on standard output]"
    return click.option(
        *(names or ("-o", "--output")),
        metavar=metavar,
        callback=check,
        help=help,
        required=required,
    )


json_option: Decorator = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as JSON, for scripts."
)
scheduler_option: Decorator = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Work on this Dask cluster, or on this machine's cores with 'local'.",
)


def _levels(_context: click.Context, _option: click.Parameter, values: list[str]) -> list[float]:
    try:
        return [float(value.removesuffix("%")) for value in split_commas(values)]
    except ValueError:
        raise click.BadParameter("give percentages, such as 90 or 80,95.") from None


levels_option: Decorator = click.option(
    "--level",
    "levels",
    metavar="PERCENT",
    multiple=True,
    callback=_levels,
    help="Add intervals that hold this share of rows: 90, or 80,95.",
)


def _mark(_context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    mark = _MARK_NAMES.get(value.lower(), value)
    if option.name == "decimal" and mark not in (".", ","):
        raise click.BadParameter("give '.' or ','.")
    if len(mark) != 1 or not mark.isascii() or mark in '"\r\n':
        raise click.BadParameter("give one character, such as ';', or the word tab.")
    return mark


def reading_options(function: Callback) -> Callback:
    """Add the flags that override guesses about files. They arrive as `reading: ReadOptions`."""

    @stacked(
        click.option(
            "--separator", metavar="CHAR", callback=_mark, help="What separates cells: ';', tab."
        ),
        click.option("--decimal", metavar="CHAR", callback=_mark, help="Decimal mark: '.' or ','."),
        click.option("--encoding", metavar="NAME", help="Text encoding, such as cp1250."),
        click.option(
            "--header-row",
            metavar="N",
            type=click.IntRange(min=0),
            help="The row that names the columns; 0 if none does.",
        ),
        click.option(
            "--footer-rows",
            metavar="N",
            type=click.IntRange(min=0),
            help="Rows of totals or notes at the end, to leave out.",
        ),
        click.option("--sheet", metavar="NAME", help="The sheet of a workbook, by name or number."),
        click.option(
            "--date-order",
            type=click.Choice(["dmy", "mdy", "ymd"]),
            help="How to read dates such as 03/04/2024.",
        ),
        click.option(
            "--time-zone", metavar="ZONE", help="The zone of stamps that carry a UTC offset."
        ),
        click.option(
            "--missing-value",
            "missing_values",
            metavar="V",
            multiple=True,
            help="A further mark for missing values: -9999, or age=99 for one column. Repeatable.",
        ),
        columns_option("--dates", help="Numbers that are dates: 45322 in Excel, or 20240131."),
        click.option(
            "--fill-down/--no-fill-down",
            default=None,
            help="Whether a blank label, or a subject's blank value, repeats the one above it.",
        ),
        click.option(
            "--censored",
            type=click.Choice(["half", "limit"]),
            help="Take a cell such as <1 as half its limit, or as the limit. >9 is its limit.",
        ),
    )
    @functools.wraps(function)
    def command(**arguments: Any) -> Any:
        stated = {name: arguments.pop(name) for name in ReadOptions.__dataclass_fields__}
        return function(reading=ReadOptions(**stated), **arguments)

    return command
