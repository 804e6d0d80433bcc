"""`tandemfit forecast`."""

from typing import Any

import click

from tandemfit._cli.output import print_text, write_result
from tandemfit._cli.regression import protect
from tandemfit._cli.series import Request, as_polars, series_options
from tandemfit._cli.session import Command, notices_so_far
from tandemfit._errors import TandemfitError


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

    The table is long (an id, a time and a value in each row) or wide (a time, and a column for
    each series). The result is long: the id, the time, forecast and any bands. With -o, what was
    chosen is printed.
    """
    from tandemfit._levels import checked_levels
    from tandemfit._sources.dask.client import connect

    request, levels = Request(**flags), checked_levels(levels)
    protect([*request.data, request.future], output)
    protect([*request.data, request.future, output], report)
    if bool(request.known) != bool(request.future):
        raise TandemfitError(
            "--known and --future go together: the first names the covariates, and the second is "
            "a file with their values for each series and coming step."
        )
    forecaster = request.forecaster()
    with connect(scheduler) as client:
        frame, future = request.read(client)
        data = forecaster._open(frame).until(origin)
        result = forecaster.fit(data).predict(future=future, level=levels)
        write_result(as_polars(result, forecaster), output, as_json=as_json)
        if output is not None and not as_json and hasattr(forecaster, "summary"):
            print_text(forecaster.summary())
        if report is not None:
            from tandemfit.report import write_report

            write_report(forecaster, report, data=data, future=future, notes=notices_so_far())
