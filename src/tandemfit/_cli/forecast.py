"""`tandemfit forecast`."""

from typing import Any

import click

from tandemfit._cli.options import output_option
from tandemfit._cli.output import print_text, write_result
from tandemfit._cli.regression import protect
from tandemfit._cli.series import Request, as_polars, series_options
from tandemfit._cli.session import Command, notices_so_far
from tandemfit._errors import TandemfitError
from tandemfit._text import Table

_GO_TOGETHER = (
    "--known and --future go together: the first names the covariates, and the second is a file "
    "with their values for each series and coming step. Such rows may instead end the data, with "
    "their value left empty."
)


@click.command(
    "forecast",
    cls=Command,
    epilog="""
    tandemfit forecast departures.csv --horizon 14 --level 80,95 -o forecast.csv
    tandemfit forecast sensors.csv --horizon 96 --missing-value -9999 --report report.html
    tandemfit forecast sales.csv --horizon 8 --id store,item --time week --value units \\
        --known price --future plan.csv --holidays US --share-within category
    tandemfit forecast orders.csv --horizon 14 --duplicates sum --gaps zero --origin common \\
        --cumulative --quantiles 0.95
    """,
)
@click.option("--components", is_flag=True, help="Add the parts that sum to the forecast.")
@output_option("--effects", metavar="FILE", help="Write what covariates, holidays and events add.")
@output_option("--fitted", metavar="FILE", help="Write the history beside its one-step forecasts.")
@output_option("--set-aside", metavar="FILE", help="Write what was set aside or went unused.")
@output_option("--save", metavar="FILE", help="Write the model, for `tandemfit predict`.")
@series_options
def command(
    cumulative: bool,
    components: bool,
    effects: str | None,
    fitted: str | None,
    set_aside: str | None,
    save: str | None,
    origin: str,
    levels: list[float],
    quantiles: list[float],
    output: str | None,
    report: str | None,
    as_json: bool,
    scheduler: str | None,
    **flags: Any,
) -> None:
    """Forecast every series in a table.

    The table is long (an id, a time and a value in each row), or has a column for each series,
    or a column for each time. The result is long: the id, the time, forecast and any bands. With
    -o, what was chosen and learned is printed.
    """
    from tandemfit._levels import checked_levels
    from tandemfit._sources.dask.client import connect

    request, levels = Request(**flags), checked_levels(levels)
    outputs = [output, report, effects, fitted, set_aside, save]
    for position, path in enumerate(outputs):
        protect([*request.inputs, *outputs[:position]], path)
    if request.model != "linear" and (components or effects or set_aside):
        raise TandemfitError(
            "A network has no --components, --effects or --set-aside. Use --model linear."
        )
    if request.future and not (request.known or request.cap):
        raise TandemfitError(_GO_TOGETHER)
    with connect(scheduler) as client:
        forecaster, whole, found = request.open(client)
        data = whole.until(origin)
        future = found.read_future(request.future) if request.future else None
        if request.known and future is None:
            if data.census.last.max() < whole.census.last.max():
                future = found.frame
            elif not any(data.parts.collect(lambda part: part.plan.shape[1])):
                raise TandemfitError(_GO_TOGETHER)
        result = forecaster.fit(data).predict(
            future=future,
            level=levels,
            quantiles=quantiles,
            cumulative=cumulative,
            components=components,
        )
        write_result(as_polars(result, found), output, as_json=as_json)
        if fitted is not None:
            write_result(as_polars(forecaster.fitted(), found), fitted)
        learned = forecaster.effects() if hasattr(forecaster, "effects") else Table({})
        if effects is not None:
            write_result(learned, effects)
        if set_aside is not None and hasattr(forecaster, "set_aside"):
            write_result(forecaster.set_aside(), set_aside)
        if save is not None:
            forecaster.save(save)
        if output is not None and not as_json:
            print_text("\n\n".join(map(str, filter(len, [forecaster.summary(), learned]))))
        if report is not None:
            from tandemfit.report import write_report

            write_report(forecaster, report, data=data, future=future, notes=notices_so_far())
