"""`tandemfit inspect`."""

import click

from tandemfit._cli.options import json_option
from tandemfit._cli.output import print_json, print_text
from tandemfit._cli.regression import model_argument
from tandemfit._cli.session import Command


@click.command(
    "inspect",
    cls=Command,
    epilog="""
    tandemfit inspect model.npz
    tandemfit inspect model.npz --summary --json
    """,
)
@model_argument
@click.option("--summary", is_flag=True, help="Show the expected errors instead, for every task.")
@json_option
def command(model_path: str, summary: bool, as_json: bool) -> None:
    """List a saved model's columns, their roles, and every choice made."""
    from tandemfit._load import load

    model = load(model_path)
    # A forecaster has no columns with roles; its summary holds its choices.
    table = model.summary() if summary or not hasattr(model, "inspect") else model.inspect()
    if as_json:
        print_json(table.to_dict() if hasattr(table, "to_dict") else table)
    else:
        print_text(table.to_text(max_rows=None))
