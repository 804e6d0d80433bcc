"""What `forecast` and `backtest` share: their flags, reading the series, and building the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import click

from tandemfit._cli import options
from tandemfit._cli.regression import data_argument
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.options import ReadOptions

if TYPE_CHECKING:
    from tandemfit._cli.series_files import SeriesFile
    from tandemfit.forecast._base import BaseForecaster
    from tandemfit.forecast._data import Data

_MODELS = (
    *("linear", "dlinear-u", "dlinear-m"),
    *("transformer", "patchtst", "samformer", "itransformer"),
)


def _quantiles(_context: click.Context, _option: click.Parameter, values: list[str]) -> list[float]:
    try:
        shares = [float(value) for value in options.split_commas(values)]
    except ValueError:
        shares = [0.0]
    if not all(0 < share < 1 for share in shares):
        raise click.BadParameter("give shares above 0 and below 1, such as 0.9 or 0.1,0.5,0.9.")
    return shares


origin_option = click.option(
    "--origin",
    metavar="WHEN",
    default="auto",
    help="Where series end: each at its 'own' end, at the 'common' latest one, or at a time.  "
    "[default: own; for a hierarchy, common; for a backtest, the time that half the series reach]",
)
quantiles_option = click.option(
    "--quantiles",
    metavar="SHARES",
    multiple=True,
    callback=_quantiles,
    help="Add quantiles: 0.9, or 0.1,0.5,0.9.",
)
cumulative_option = click.option(
    "--cumulative", is_flag=True, help="Forecast running totals, as for safety stock."
)
series_options = options.stacked(
    data_argument,
    click.option(
        "--horizon", required=True, metavar="H", type=click.IntRange(min=1), help="Steps ahead."
    ),
    click.option(
        "--time",
        metavar="COLS",
        help="The time, in one column or as in YEAR,WEEK.  [default: ds, or the column of dates]",
    ),
    options.columns_option("--id", "ids", help="What tells series apart.  [default: unique_id]"),
    click.option(
        "--value",
        metavar="COL",
        help="What to forecast.  [default: y; without ids, every column of numbers]",
    ),
    options.columns_option("--known", help="Covariates whose future is known, such as a price."),
    click.option(
        "--future",
        metavar="FILE",
        help="Their values for the steps to forecast.  [default: last rows without a value]",
    ),
    options.columns_option("--past", help="Numbers known only up to the origin, which may lead."),
    click.option(
        "--cross-series/--no-cross-series",
        default=True,
        help="Correct a series by those that lead it.  [default: where held-out origins gain]",
    ),
    click.option("--holidays", metavar="CODE", help="A country's or region's holidays: US, DE-BY."),
    click.option(
        "--events", metavar="FILE", help="Dates and names of other events, past and coming."
    ),
    options.columns_option(
        "--share-within", help="Kinds of series, within which they share their season and effects."
    ),
    click.option(
        "--exclude", metavar="FILE", help="Abnormal periods: start, end and optionally the id."
    ),
    click.option("--cap", metavar="N|COL", help="A number or a column that no forecast passes."),
    click.option(
        "--freq", metavar="F", help="15min, h, D, B, W, MS, ME, QS...  [default: inferred]"
    ),
    click.option(
        "--season-length",
        metavar="N",
        type=click.IntRange(min=1),
        help="Steps in a season; 1 for none.  [default: inferred]",
    ),
    click.option(
        "--gaps",
        type=click.Choice(["interpolate", "zero", "error"]),
        default="interpolate",
        show_default=True,
        help="For missing times and values.",
    ),
    click.option(
        "--duplicates",
        type=click.Choice(["error", "first", "mean", "sum"]),
        default="error",
        show_default=True,
        help="For a time that a series has twice. With --freq, sum and mean gather finer rows.",
    ),
    origin_option,
    options.levels_option,
    quantiles_option,
    cumulative_option,
    click.option(
        "--model",
        type=click.Choice(_MODELS),
        metavar="NAME",
        default="linear",
        show_default=True,
        help=f"Or, with the neural extra: {', '.join(_MODELS[1:])}.",
    ),
    click.option("--multi-task", is_flag=True, help="Add the multi-task layer to a neural model."),
    options.output_option(),
    options.output_option("--report", metavar="PAGE", help="Write a report, as one HTML page."),
    options.json_option,
    options.scheduler_option,
    options.reading_options,
)


@dataclass(frozen=True)
class Request:
    """The flags that say which series to forecast, and with what."""

    data: Sequence[str]
    horizon: int
    time: str | None
    ids: Sequence[str]
    value: str | None
    known: Sequence[str]
    future: str | None
    past: Sequence[str]
    cross_series: bool
    holidays: str | None
    events: str | None
    share_within: Sequence[str]
    exclude: str | None
    cap: str | None
    freq: str | None
    season_length: int | None
    gaps: str
    duplicates: str
    model: str
    multi_task: bool
    reading: ReadOptions

    @property
    def inputs(self) -> list[str | None]:
        return [*self.data, self.future, self.events, self.exclude]

    @cached_property
    def _tables(self) -> dict[str, Any]:
        from tandemfit._cli.series_files import read_events

        paths = {"events": self.events, "exclude": self.exclude}
        return {name: read_events(path, self.reading) for name, path in paths.items() if path}

    @property
    def _cap(self) -> float | str | None:
        try:
            return None if self.cap is None else float(self.cap)
        except ValueError:
            return self.cap

    def forecaster(self, found: "SeriesFile | None" = None) -> "BaseForecaster":
        """The model that the flags ask for, on the columns that were ``found``."""
        common: dict[str, Any] = {
            "horizon": self.horizon,
            "freq": self.freq,
            "season_length": self.season_length,
            "known": list(self.known) or None,
            "id_col": _one_or_more(found.roles.ids if found else self.ids or ["unique_id"]),
            "time_col": _one_or_more(found.roles.times if found else [self.time or "ds"]),
            "target_col": found.roles.target if found else self.value or "y",
            "gaps": self.gaps,
            "duplicates": self.duplicates,
            "time_zone": self.reading.time_zone,
            "holidays": self.holidays,
            "events": self._tables.get("events"),
            "share_within": list(self.share_within) or None,
        }
        forecaster: BaseForecaster
        if self.model == "linear":
            if self.multi_task:
                raise TandemfitError(
                    "--multi-task adds a layer to a neural --model. The linear one has its own, "
                    "which is on by default."
                )
            from tandemfit.forecast import Forecaster

            forecaster = Forecaster(
                **common,
                exclude=self._tables.get("exclude"),
                cap=self._cap,
                past=list(self.past) or None,
                cross_series=self.cross_series and "auto",
            )
        elif self.exclude or self.cap or self.past or not self.cross_series:
            raise TandemfitError(
                "A network takes no --exclude or --cap, --past or --no-cross-series. Use --model "
                "linear."
            )
        else:
            try:
                from tandemfit.neural import NeuralForecaster
            except ModuleNotFoundError as error:
                if error.name != "torch":
                    raise
                raise TandemfitError(str(error)) from None
            forecaster = NeuralForecaster(model=self.model, multi_task=self.multi_task, **common)
        forecaster._check_arguments()
        return forecaster

    def read(self, client: Any = None) -> "SeriesFile":
        from tandemfit._cli.series_files import read_series_file

        return read_series_file(self.data, self.reading, self.forecaster()._roles, client)

    def open(self, client: Any) -> tuple["BaseForecaster", "Data", "SeriesFile"]:
        """The model, and the series on their calendar."""
        from tandemfit.forecast._data import open_data
        from tandemfit.forecast._series.time_type import TimeType

        found = self.read(client)
        forecaster = self.forecaster(found)
        data = open_data(found.frame, forecaster._roles, place=found.place)
        time = data.style.time_type
        if data.calendar.gathered and data.calendar.step_days >= 1 and time == TimeType("datetime"):
            data = replace(data, style=replace(data.style, time_type=TimeType("date")))
        return forecaster, data, found


def _one_or_more(names: Sequence[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else list(names)


def as_polars(result: Any, found: "SeriesFile") -> Any:
    """A result as a polars frame, the same with or without a cluster."""
    import polars as pl

    from tandemfit._io.tables.casting import narrow

    if not isinstance(result, pl.DataFrame):
        result, roles = pl.from_pandas(result.compute()), found.roles
        keys = [name for name in (*roles.ids, *roles.times, "cutoff") if name in result]
        result = result.with_columns(narrow(result[key]) for key in keys)
        result = result.sort(roles.ids, maintain_order=True)
    return result.rename(found.usual, strict=False)
