"""`tandemfit evaluate`."""

import click

from tandemfit._cli import regression
from tandemfit._cli.options import json_option, output_option, reading_options, scheduler_option
from tandemfit._cli.output import print_json, print_text, write_result
from tandemfit._cli.session import Command
from tandemfit._io.tables.options import ReadOptions


@click.command(
    "evaluate",
    cls=Command,
    epilog="""
    tandemfit evaluate model.npz flights_test.csv
    tandemfit evaluate model.npz 'sales/2025-*.parquet' --level 80 -o by_store.xlsx --json
    """,
)
@regression.model_argument
@regression.data_argument
@regression.level_option(90, "The share of rows that the intervals should hold.")
@output_option(help="Write every task's figures to a .csv, .parquet or .xlsx file.")
@regression.policy_options
@json_option
@scheduler_option
@reading_options
def command(
    model_path: str,
    data: tuple[str, ...],
    level: float,
    output: str | None,
    as_json: bool,
    scheduler: str | None,
    reading: ReadOptions,
    **policies: str | None,
) -> None:
    """Score a model on later rows, whose targets are known.

    Gives the error beside the one that the model expected, the bias, and how often the intervals
    hold, overall and for each task.
    """
    from tandemfit._sources.dask.client import connect
    from tandemfit._sources.files import Files

    regression.protect([model_path, *data], output)
    model = regression.load_regressor(model_path, **policies)
    scan = regression.scan_for(model._fitted.schema.layout, data, reading, targets=True)
    with connect(scheduler) as client:
        evaluation = model.evaluate(Files(scan, client), level=level)
    if output is not None:
        write_result(evaluation, output)
    if as_json:
        print_json(evaluation.to_dict())
    else:
        print_text(evaluation)
