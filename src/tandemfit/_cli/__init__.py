"""The `tandemfit` command.

Each subcommand is the `command` of the module that bears its name. Those modules import the
numerical libraries inside their functions, so that help appears at once.
"""

from importlib import import_module
from typing import Any

import click

from tandemfit import __version__
from tandemfit._cli.session import Command, session

_COMMANDS = (
    *("fit", "predict", "evaluate", "adapt", "coef", "inspect", "plan"),
    *("mixed", "forecast", "backtest"),
)


class _Commands(click.Group, Command):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if not ctx.resilient_parsing and not cmd_name.startswith("-"):
                ctx.fail(f"No such command {cmd_name!r}. The commands are {', '.join(_COMMANDS)}.")
            return None
        return import_module(f"{__name__}.{cmd_name}").command

    def main(self, *arguments: Any, **settings: Any) -> Any:
        # On Windows click would expand every * against the files here, even in --drop 'leak*'.
        return super().main(*arguments, **{"windows_expand_args": False, **settings})

    def invoke(self, ctx: click.Context) -> Any:
        with session():
            return super().invoke(ctx)


@click.group(
    "tandemfit",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""
    tandemfit fit sales.csv --task store --target units -o model.npz
    tandemfit predict model.npz next_week.csv --level 90 -o predictions.csv
    tandemfit mixed growth.csv --formula 'height ~ week * feed + (week | plant)'
    tandemfit forecast demand.csv --horizon 14
    tandemfit fit --help
    """,
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def main() -> None:
    """Fit many small related data sets together, and forecast many related series.

    Tables may be CSV, Excel, Parquet, Feather, Stata, SPSS or SAS files.
    Results go to standard output, and notices and
    progress to standard error.
    """
