"""`tandemfit forecast`."""

from typing import Any

import click

from tandemfit._cli.output import print_text, write_result
from tandemfit._cli.regression import protect
from tandemfit._cli.series import Request, as_polars, series_options
from tandemfit._cli.session import Command, notices_so_far
from tandemfit._errors import TandemfitError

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
        --known price --future plan.csv
    """,
)
@series_options
def command(
    origin: str,
    levels: list[float],
    output: str | None,
    report: str | None,
    as_json: bool,
    scheduler: str | None,
    **flags: Any,
) -> None:
    """Forecast every series in a table.

    The table is long (an id, a time and a value in each row), or has a column for each series,
    or a column for each time. The result is long: the id, the time, forecast and any bands. With
    -o, what was chosen is printed.
    """
    from tandemfit._levels import checked_levels
    from tandemfit._sources.dask.client import connect

    request, levels = Request(**flags), checked_levels(levels)
    protect([*request.data, request.future], output)
    protect([*request.data, request.future, output], report)
    if request.future and not request.known:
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
        result = forecaster.fit(data).predict(future=future, level=levels)
        write_result(as_polars(result, found), output, as_json=as_json)
        if output is not None and not as_json and hasattr(forecaster, "summary"):
            print_text(forecaster.summary())
        if report is not None:
            from tandemfit.report import write_report

            write_report(forecaster, report, data=data, future=future, notes=notices_so_far())
