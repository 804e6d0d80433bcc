"""`tandemfit backtest`."""

from typing import Any

import click

from tandemfit._cli.options import split_commas
from tandemfit._cli.output import print_json, print_text, write_result
from tandemfit._cli.regression import protect
from tandemfit._cli.series import Request, as_polars, series_options
from tandemfit._cli.session import Command, notices_so_far
from tandemfit._errors import TandemfitError, notify
from tandemfit._text import Table, counted

_STEPS_SHOWN = 24


def _split(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    ends = split_commas([text])
    if len(ends) != 3 or not all(end.isdecimal() and len(end) < 18 for end in ends):
        raise click.BadParameter("give three row counts, such as 8640,11520,14400.")
    return [int(end) for end in ends]


@click.command(
    "backtest",
    cls=Command,
    epilog="""
    tandemfit backtest departures.csv --horizon 14 --windows 4
    tandemfit backtest sales.csv --horizon 8 --known price --level 80,95 -o forecasts.csv --json
    tandemfit backtest ETTh1.csv --horizon 96 --split 8640,11520,14400
    """,
)
@click.option(
    "--windows", metavar="N", type=click.IntRange(min=1), help="Cutoffs to try.  [default: 3]"
)
@click.option(
    "--step", metavar="K", type=click.IntRange(min=1), help="Steps between them.  [default: H]"
)
@click.option(
    "--refit/--no-refit",
    default=None,
    help="Fit at every cutoff, or at the first.  [default: every one, for the linear model]",
)
@click.option(
    "--split",
    metavar="A,B,C",
    callback=_split,
    help="Follow the benchmark protocol instead: training, validation and test end at these rows.",
)
@series_options
def command(
    windows: int | None,
    step: int | None,
    refit: bool | None,
    split: list[int] | None,
    origin: str,
    levels: list[float],
    quantiles: list[float],
    cumulative: bool,
    output: str | None,
    report: str | None,
    as_json: bool,
    scheduler: str | None,
    **flags: Any,
) -> None:
    """Measure how well past values would have been forecast, beside the naive forecasts.

    Errors are given overall, by step and by series, the worst first. mase and rmsse are in units
    of each series' past seasonal changes. service is the share of values that a quantile covers.
    bias is the mean of forecast minus truth, and pinball the mean loss of
    the --quantiles, by default 0.1, 0.5 and 0.9. -o writes every forecast with its true value.

    With --split, rows are taken by position, channels are standardised by their training rows, and
    the errors are averaged over every test window.
    """
    from tandemfit._sources.dask.client import connect

    request = Request(**flags)
    if request.future is not None:
        notify("A backtest reads the known columns from the data, so --future is not used.")
    if split is not None:
        given: dict[str, object] = {"--windows": windows, "--step": step, "--refit": refit}
        given |= {"--level": levels, "--quantiles": quantiles, "-o": output, "--report": report}
        given |= {
            "--scheduler": scheduler,
            "--origin": origin != "auto",
            "--cumulative": cumulative,
        }
        if clashes := [flag for flag, value in given.items() if value]:
            raise TandemfitError(f"--split has a fixed protocol. Leave out {', '.join(clashes)}.")
        _by_protocol(request, split, as_json)
        return
    if cumulative and report is not None:
        raise TandemfitError("A report shows single steps. Leave out --cumulative or --report.")
    protect(request.inputs, output)
    protect([*request.inputs, output], report)
    refit = request.model == "linear" if refit is None else refit
    with connect(scheduler) as client:
        forecaster, data, found = request.open(client)
        result = forecaster._backtest(
            data, windows or 3, step, levels or [80], refit, origin, quantiles, cumulative
        )
        if output is not None:
            write_result(as_polars(result.frame(), found), output)
        models, by_step, by_series = result.overall(), result.by_step(), result.worst_first()
        if as_json:
            own = {name: models[name][0] for name in models.columns[1:]}
            print_json({**own, "models": models, "by_step": by_step, "by_series": by_series})
        else:
            stride = -(-len(by_step) // _STEPS_SHOWN)
            steps = sorted({0, *range(stride - 1, len(by_step), stride), len(by_step) - 1})
            print_text("\n\n".join(map(str, [models, by_step.take(steps), by_series])))
        if report is not None:
            from tandemfit.report import write_report

            write_report(forecaster, report, data=result, notes=notices_so_far())


def _by_protocol(request: Request, split: list[int], as_json: bool) -> None:
    from tandemfit.forecast._long_horizon import score_split

    found = request.read()
    forecaster = request.forecaster(found)
    scores = score_split(forecaster, found.frame, split)
    choices = forecaster.summary() if hasattr(forecaster, "summary") else Table({})
    errors = {"mse": scores.mse, "mae": scores.mae, "naive_mse": scores.naive_mse}
    if as_json:
        by_series = Table({"series": forecaster.series_, "mse": scores.mse_by_series})
        print_json(
            {**errors, "windows": scores.windows, "by_series": by_series, "choices": choices}
        )
        return
    title = f"Test error in standardised units, over {counted(scores.windows, 'window')}"
    print_text(f"{Table({name: [e] for name, e in errors.items()}, title=title)}\n\n{choices}")
