"""`tandemfit plan`."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tandemfit._cli.fitting import fitted, fitting_options
from tandemfit._cli.options import Decorator, json_option, split_commas
from tandemfit._cli.output import print_json, print_text
from tandemfit._cli.regression import load_regressor
from tandemfit._cli.session import Command
from tandemfit._errors import TandemfitError
from tandemfit._text import counted, format_number

if TYPE_CHECKING:
    from tandemfit.theory import Plan

_ERROR = click.FloatRange(min=0, max=1e150)


def _counts_option(name: str, help: str) -> Decorator:
    def parse(context: click.Context, option: click.Parameter, values: Sequence[str]) -> Any:
        whole: Any = click.IntRange(1, 10**12)  # converts text too, though typed for numbers
        return [whole.convert(value, option, context) for value in split_commas(values)] or None

    return click.option(name, metavar="N,...", multiple=True, callback=parse, help=help)


@click.command(
    "plan",
    cls=Command,
    epilog="""
    tandemfit plan pilot.csv --task store --target units
    tandemfit plan pilot.csv --task store --target units --rmse 12
    tandemfit plan model.npz --rows-per-task 100,500 --n-tasks 40,400 --json
    """,
)
@_counts_option(
    "--rows-per-task", "Mean rows per task to plan for.  [default: 1 to 16 times today's]"
)
@_counts_option("--n-tasks", "Numbers of tasks to plan for.")
@click.option("--error", metavar="MSE", type=_ERROR, help="Find the rows that reach this error.")
@click.option("--rmse", metavar="RMSE", type=_ERROR, help="The same, as a root mean square.")
@json_option
@fitting_options(target_required=False)
def command(
    data: tuple[str, ...],
    rows_per_task: list[int] | None,
    n_tasks: list[int] | None,
    error: float | None,
    rmse: float | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Say what more rows or more tasks would do to the error.

    DATA is a pilot table, which is fitted as by `tandemfit fit`, or a model saved by that command.
    """
    from tandemfit.theory import plan

    if error is not None and rmse is not None:
        raise TandemfitError("--error and --rmse both set the goal. Give one of them.")
    goal = error if rmse is None else rmse**2
    result = plan(_pilot(data, flags))
    table = result.table(rows_per_task, n_tasks)
    needed = (
        []
        if goal is None
        else [(tasks, result.rows_for(goal, tasks)) for tasks in n_tasks or [result.n_tasks]]
    )
    if as_json:
        today = {"rows_per_task": result.rows_per_task, "n_tasks": result.n_tasks}
        goals = [{"error": goal, "n_tasks": tasks, "rows_per_task": rows} for tasks, rows in needed]
        facts = {"error": result.error(), "floor": result.floor, "doubts": result.doubts}
        print_json({**today, **facts, "plans": table, "goals": goals})
        return
    if goal is not None:
        verdicts = dict.fromkeys(_verdict(result, goal, *case) for case in needed)
        table.note = "\n".join(["", *verdicts, table.note])
    print_text(table.to_text(max_rows=None))


def _pilot(data: tuple[str, ...], flags: dict[str, Any]) -> Any:
    context = click.get_current_context()
    used = [
        option.opts[0]
        for option in context.command.params
        if option.name in flags
        and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
    ]
    if len(data) == 1 and data[0].endswith(".npz"):
        if used:
            raise TandemfitError(f"{data[0]} is fitted already, so leave out {', '.join(used)}.")
        return load_regressor(data[0])
    if not flags["target"]:
        raise TandemfitError("Name what to predict with --target, or give a saved model (.npz).")
    with fitted(data, **flags) as (model, _):
        return model


def _verdict(result: "Plan", goal: float, n_tasks: int, rows: float) -> str:
    error = f"An error of {format_number(goal)} (rmse {format_number(math.sqrt(goal))})"
    if math.isinf(rows):
        return f"{error} is ruled out by the noise floor. It takes better features, not more rows."
    return (
        f"{error} takes about {counted(int(rows), 'row')} per task "
        f"with {counted(n_tasks, 'task')}: "
        f"{format_number(rows * n_tasks / (result.rows_per_task * result.n_tasks), 2)} times "
        "today's data."
    )
