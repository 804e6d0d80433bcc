"""`tandemfit coef`."""

from fnmatch import fnmatchcase
from typing import Any

import click

from tandemfit._cli import regression
from tandemfit._cli.options import columns_option, json_option, output_option, reading_options
from tandemfit._cli.output import write_result
from tandemfit._cli.session import Command
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.options import ReadOptions
from tandemfit._text import Table, listing, name_key, quoted


@click.command(
    "coef",
    cls=Command,
    epilog="""
    tandemfit coef model.npz -o coefficients.xlsx
    tandemfit coef model.npz --features 'price*' --level 90
    tandemfit coef model.npz sales.csv --cluster week
    """,
)
@regression.model_argument
@click.argument("data", metavar="[DATA...]", nargs=-1)
@regression.level_option(95, "The confidence of the bounds.")
@columns_option("--features", help="Give only these; * matches any part of a name.")
@columns_option(
    "--cluster", help="Allow for shocks common to the rows with one label.  [default: as fitted]"
)
@click.option("--no-cluster", is_flag=True, help="Take the rows to be independent.")
@click.option("--levels", is_flag=True, help="List the levels of --random-intercepts instead.")
@output_option()
@json_option
@reading_options
def command(
    model_path: str,
    data: tuple[str, ...],
    level: float,
    features: tuple[str, ...],
    cluster: tuple[str, ...],
    no_cluster: bool,
    levels: bool,
    output: str | None,
    as_json: bool,
    reading: ReadOptions,
) -> None:
    """List each task's coefficients, with standard errors and bounds.

    DATA, the rows that the model was fitted on, is needed only to cluster by a column that fit had
    as neither --cluster nor --time.
    """

    if cluster and no_cluster:
        raise TandemfitError("Give --cluster or --no-cluster, not both.")
    if levels and (features or cluster or no_cluster):
        raise TandemfitError("--levels lists intercepts, so it takes no features or clusters.")
    if data and not cluster:
        raise TandemfitError("DATA is only read for --cluster. To write a file, use -o.")
    regression.protect([model_path, *data], output)
    model = regression.load_regressor(model_path)
    rows = regression.training_rows(model, data, reading, also=cluster) if data else None
    clusters = False if no_cluster else list(cluster) or None
    table = model.level_effects() if levels else model.coef_table(level, cluster=clusters, X=rows)
    if features:
        table = table[table["feature"].isin(_matching(features, table["feature"].unique()))]
    columns = {name: values.to_numpy() for name, values in table.items()}
    write_result(Table(columns), output, as_json=as_json)


def _matching(patterns: tuple[str, ...], names: Any) -> list[str]:
    """A column stands for all that it was encoded as: a category's labels, or a date's parts."""
    found = []
    for pattern in patterns:
        key = name_key(pattern)
        own = [name for name in names if name_key(name) == key] or [
            name
            for name in names
            if any(fnmatchcase(name_key(name), key + rest) for rest in ("", "[=:]*"))
        ]
        if not own:
            raise TandemfitError(
                f"The model has no feature {quoted(pattern)}. It has {listing(names, 12)}."
            )
        found += own
    return found
