"""`tandemfit fit`."""

from typing import Any

import click

from tandemfit._cli.fitting import fitted, fitting_options
from tandemfit._cli.options import json_option, output_option
from tandemfit._cli.output import print_json, print_text
from tandemfit._cli.regression import protect
from tandemfit._cli.session import Command, notices_so_far, tell


@click.command(
    "fit",
    cls=Command,
    epilog="""
    tandemfit fit flights.csv --task dest --target air_time -o model.npz --report report.html
    tandemfit fit sales.xlsx --task store,brand --share-within brand --target units \\
        --log 'units,price*' --time week --drop profit -o model.npz
    tandemfit fit 'events/*.parquet' --task user --target spend --scheduler local --json
    """,
)
@output_option(metavar="MODEL", help="Save the model, for predict and the other commands.")
@output_option("--report", metavar="PAGE", help="Write a report, as one HTML page.")
@json_option
@fitting_options()
def command(
    data: tuple[str, ...], output: str | None, report: str | None, as_json: bool, **flags: Any
) -> None:
    """Fit a model to a table, and say how large its errors will be.

    DATA is a CSV, Excel or Parquet file, several of them, a folder, or - for standard input. Large
    data are streamed. COLS are names with commas between them; * matches any part of a name.
    """
    protect(data, output)
    protect([*data, output], report)
    from tandemfit._engine.compiling_ahead import compile_ahead

    compile_ahead()  # while the libraries are imported and the files read
    with fitted(data, **flags) as (model, files):
        if output is not None:
            model.save(output)
        if report is not None:
            from tandemfit.report import write_report

            write_report(model, report, data=files, notes=notices_so_far())
        summary = model.summary()
    if as_json:
        print_json(summary.to_dict())
    else:
        print_text(summary)
        if output is None:
            tell("The model was not saved. To keep it, add -o model.npz.")
