"""`tandemfit predict`."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tandemfit._cli import options, regression, series
from tandemfit._cli.mixed import MixedPredictor
from tandemfit._cli.output import write_result
from tandemfit._cli.saved_forecaster import forecast_from
from tandemfit._cli.session import Command
from tandemfit._errors import TandemfitError, TandemfitWarning, notify
from tandemfit._io.tables.options import ReadOptions
from tandemfit._text import counted, listing

if TYPE_CHECKING:
    import polars as pl

    from tandemfit._sources.files import Files


_FLAGS = "unseen_task", "imputed", "out_of_range", "unseen_level"


@click.command(
    "predict",
    cls=Command,
    epilog="""
    tandemfit predict model.npz flights_test.csv --level 90 -o predictions.xlsx
    tandemfit predict model.npz houses.parquet --out-of-range clip --log-output mean
    tandemfit predict forecaster.npz new_rows.csv --future plan.csv --quantiles 0.95
    cat today.csv | tandemfit predict model.npz - > predictions.csv
    """,
)
@regression.model_argument
@regression.data_argument
@options.output_option()
@options.levels_option
@click.option(
    "--log-output",
    type=click.Choice(["median", "mean"]),
    help="What to predict of a logged target.  [default: as fitted]",
)
@regression.policy_options
@click.option("--population", is_flag=True, help="Leave out a mixed model's random effects.")
@click.option("--explain", is_flag=True, help="Add the parts that sum to each prediction.")
@click.option("--future", metavar="FILE", help="A forecaster's known columns for the coming steps.")
@series.origin_option
@series.quantiles_option
@series.cumulative_option
@options.json_option
@options.scheduler_option
@options.reading_options
def command(
    model_path: str,
    data: tuple[str, ...],
    output: str | None,
    levels: list[float],
    population: bool,
    explain: bool,
    future: str | None,
    origin: str,
    quantiles: list[float],
    cumulative: bool,
    as_json: bool,
    scheduler: str | None,
    reading: ReadOptions,
    **policies: str | None,
) -> None:
    """Add predictions to a table's rows.

    The rows keep their order and their cells. After them come prediction, any intervals, and the
    flags unseen_task, imputed and out_of_range. A classifier adds each probability-CLASS.

    With a forecaster, the rows are joined to its saved history, and what follows is forecast.
    """
    import polars as pl

    from tandemfit._io.writing import output_format, write_table
    from tandemfit._levels import checked_levels
    from tandemfit._load import load, load_core
    from tandemfit._sources.dask.client import connect
    from tandemfit._sources.files import Files

    regression.protect([model_path], output)
    written = output_format(output)
    form = "json" if as_json else written
    levels = checked_levels(levels or None)
    model: Any = load_core(model_path, **regression.given(**policies))
    forecasting = {"future": future, "quantiles": quantiles, "cumulative": cumulative}
    if model is None and (saved := load(model_path))._kind.endswith("Forecaster"):
        others = {"population": population, "scheduler": scheduler, **policies}
        _refuse(others, "is not for a forecaster. Leave it out.")
        asked = {"quantiles": quantiles, "cumulative": cumulative, "components": explain}
        forecast_from(
            saved, data, reading, future, output, as_json, level=levels, origin=origin, **asked
        )
        return
    _refuse(
        forecasting | {"origin": origin != "auto"}, "is for the models of `tandemfit forecast`."
    )
    if model is None:
        refused = {"level": levels, "scheduler": scheduler, "explain": explain or None, **policies}
        model = MixedPredictor.load(model_path, population, **refused)
        scan = model.scan(data, reading)
    elif population:
        raise TandemfitError("--population is for the models of `tandemfit mixed`.")
    else:
        scan = regression.scan_for(model.schema.layout, data, reading, targets=False)
    if output is not None and regression.uses(data, output) and not scan.is_one_whole_file:
        raise TandemfitError(
            f"Writing {output} would destroy what it holds besides these rows, such as other "
            "sheets, formulas or notes, or would mix in other files' rows. Give another name."
        )
    with connect(scheduler) as client:
        frames = _with_predictions(Files(scan, client), model, levels, form, explain)
        if as_json:
            write_result(pl.concat(frames, how="vertical_relaxed"), output, as_json=True)
        else:
            write_table(frames, output)


def _refuse(flags: Mapping[str, object], why: str) -> None:
    for name, value in flags.items():
        if value:
            raise TandemfitError(f"--{name.replace('_', '-')} {why}")


def _with_predictions(
    files: "Files", model: Any, levels: list[float], form: str, explain: bool
) -> Iterator["pl.DataFrame"]:
    """Each part's rows beside their predictions. A kind of notice is given once, where it arose."""
    if files.client is not None:
        model = model.portable(intervals=bool(levels))
    parts, told, flagged = files.scan.parts, set[str](), Counter[str]()
    results = files.map(partial(_predict, model, levels, explain))
    for (added, notices), part in zip(results, parts, strict=True):
        for notice in notices:
            if (kind := re.split(r"[\d(]", notice)[0]) not in told:
                told.add(kind)
                notify(
                    notice if len(parts) == 1 else f"In the batch from {part.where(0)}: {notice}"
                )
        flagged.update({flags.name: int(flags.sum()) for flags in added if flags.name in _FLAGS})
        rows = part.whole_rows(form)
        yield _make_room(rows, added.columns).hstack(added)
    if len(parts) > 1 and flagged.total():
        counts = [f"{counted(count, 'row')} {flag}" for flag, count in flagged.items() if count]
        notify(f"Flagged in all: {', '.join(counts)}.")


def _predict(
    model: Any, levels: list[float], explain: bool, _frame: "pl.DataFrame", columns: Any
) -> tuple["pl.DataFrame", list[str]]:
    """The new columns, and the notices, which could not otherwise leave a worker."""
    import polars as pl

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TandemfitWarning)
        table = model.predict_columns(columns, levels)
        if explain:
            from tandemfit._models.results.explanation import explained_columns

            table |= explained_columns(model, columns)
    added = pl.DataFrame(table)
    return added, [str(warning.message) for warning in caught]


def _make_room(rows: "pl.DataFrame", added: list[str]) -> "pl.DataFrame":
    """Scripts must find the new columns under their usual names, so the input's give way."""
    renamed = {}
    for name in filter(added.__contains__, rows.columns):
        renamed[name] = f"input_{name}"
        while renamed[name] in rows.columns:
            renamed[name] = f"input_{renamed[name]}"
    if renamed:
        notify(f"The input's columns {listing(renamed)} are kept as {listing(renamed.values())}.")
    return rows.rename(renamed)
