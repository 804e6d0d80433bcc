"""`tandemfit adapt`."""

from dataclasses import replace

import click

from tandemfit._cli import regression
from tandemfit._cli.options import json_option, output_option, reading_options, scheduler_option
from tandemfit._cli.output import print_json, print_text
from tandemfit._cli.session import Command
from tandemfit._io.tables.options import ReadOptions
from tandemfit._text import counted, listing


@click.command(
    "adapt",
    cls=Command,
    epilog="""
    tandemfit adapt model.npz new_stores.csv -o grown.npz
    tandemfit adapt model.npz this_week.csv --existing update -o model.npz
    """,
)
@regression.model_argument
@regression.data_argument
@output_option(metavar="MODEL", required=True, help="Where to save the new model.")
@click.option(
    "--existing",
    type=click.Choice(["refuse", "update", "replace"]),
    default="refuse",
    show_default=True,
    help="For a task that the model has already: stop, add the rows to it, or refit it from them.",
)
@click.option(
    "--weights", metavar="COL", help="How often each row counts; '' for once.  [default: as fitted]"
)
@click.option(
    "--keep-data",
    is_flag=True,
    help="Save each task's statistics, if the model has them.  [default: as fitted]",
)
@json_option
@scheduler_option
@reading_options
def command(
    model_path: str,
    data: tuple[str, ...],
    output: str,
    existing: str,
    weights: str | None,
    keep_data: bool,
    as_json: bool,
    scheduler: str | None,
    reading: ReadOptions,
) -> None:
    """Add tasks to a saved model, from a few rows of each.

    The original data are not needed. What the tasks share stays as it is, and so do the other
    tasks' predictions.
    """
    from tandemfit._sources.dask.client import connect

    regression.protect(data, output)
    model = regression.load_regressor(model_path)
    rows = regression.training_rows(model, data, reading, weights)
    with connect(scheduler) as client:
        grown = model.adapt(replace(rows, client=client), existing=existing)
        grown.set_params(keep_data=keep_data or model.keep_data).save(output)
    is_new = grown._fitted.schema.tasks.index_in(model._fitted.schema.tasks) < 0
    added, total = grown.tasks_[is_new].tolist(), len(grown.tasks_)
    if as_json:
        print_json({"added": added, "n_tasks": total})
        return
    news = f"Added {counted(len(added), 'task')}: {listing(added)}." if added else "No task is new."
    others = "" if existing == "refuse" else f" Any known tasks in the data were {existing}d."
    print_text(f"{news}{others} {output} has {counted(total, 'task')}.")
