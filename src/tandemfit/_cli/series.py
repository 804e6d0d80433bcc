"""What `forecast` and `backtest` share: their flags, reading the series, and building the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from tandemfit._cli import options
from tandemfit._cli.regression import data_argument
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.options import ReadOptions
from tandemfit._text import find_name, match_name

if TYPE_CHECKING:
    from tandemfit.forecast._base import BaseForecaster

_MODELS = (
    *("linear", "dlinear-u", "dlinear-m"),
    *("transformer", "patchtst", "samformer", "itransformer"),
)


series_options = options.stacked(
    data_argument,
    click.option(
        "--horizon", required=True, metavar="H", type=click.IntRange(min=1), help="Steps ahead."
    ),
    click.option("--time", metavar="COL", help="The time.  [default: ds, or the column of dates]"),
    options.columns_option("--id", "ids", help="What tells series apart.  [default: unique_id]"),
    click.option(
        "--value",
        metavar="COL",
        help="What to forecast.  [default: y; without ids, every column of numbers]",
    ),
    options.columns_option("--known", help="Covariates whose future is known, such as a price."),
    click.option("--future", metavar="FILE", help="Their values for the steps to forecast."),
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
        type=click.Choice(["error", "first", "mean"]),
        default="error",
        show_default=True,
        help="For a time that a series has twice.",
    ),
    click.option(
        "--origin",
        metavar="WHEN",
        default="own",
        show_default=True,
        help="Where series end: each at its 'own' end, at the 'common' latest one, or at a time.",
    ),
    options.levels_option,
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
    freq: str | None
    season_length: int | None
    gaps: str
    duplicates: str
    model: str
    multi_task: bool
    reading: ReadOptions

    def forecaster(self) -> "BaseForecaster":
        common: dict[str, Any] = {
            "horizon": self.horizon,
            "freq": self.freq,
            "season_length": self.season_length,
            "known": list(self.known) or None,
            "id_col": list(self.ids) or "unique_id",
            "time_col": self.time or "ds",
            "target_col": self.value or "y",
            "gaps": self.gaps,
            "duplicates": self.duplicates,
        }
        forecaster: BaseForecaster
        if self.model == "linear":
            if self.multi_task:
                raise TandemfitError(
                    "--multi-task adds a layer to a neural --model. The linear one needs none."
                )
            from tandemfit.forecast import Forecaster

            forecaster = Forecaster(**common)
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

    def read(self, client: Any = None) -> tuple[Any, Any]:
        """The series and their future, if given. A column that was guessed gets its usual name."""
        from tandemfit._cli.series_columns import guess_columns
        from tandemfit._io.tables.reading import open_table

        stated = [name for name in (self.time, self.value, *self.ids, *self.known) if name]
        table = open_table(self.data, self.reading, expected=stated)

        def find(name: str | None, usual: str) -> str | None:
            if name is None:
                return match_name(usual, table.columns)
            return find_name(name, table.columns, table.name)

        time, value = find(self.time, "ds"), find(self.value, "y")
        named: Sequence[str | None] = self.ids or (None,)
        ids = [found for name in named if (found := find(name, "unique_id"))]
        known = [find_name(name, table.columns, table.name) for name in self.known]
        scan = table.scan(
            labels=ids,
            numbers=[*known, *filter(None, [value])],
            dates=[time] if time else [],
            only=[*ids, time, value, *known] if ids and time and value else None,
        )
        frame = scan.read() if client is None else scan.parts[0].read()
        names = guess_columns(frame, table.name, time, ids, value, known)
        frame = frame.rename(names) if client is None else _dask_frame(scan, client, names)
        if self.future is None:
            return frame, None
        ids += [name for name, usual in names.items() if usual == "unique_id"]
        times = [time] if time else [name for name, usual in names.items() if usual == "ds"]
        coming = open_table(self.future, self.reading, expected=known)
        future = coming.scan(labels=ids, numbers=known, dates=times).read()
        return frame, future.rename(names, strict=False)


def _dask_frame(scan: Any, client: Any, names: dict[str, str]) -> Any:
    from tandemfit._sources.dask.client import call, dask_module
    from tandemfit._sources.files import Files

    parts = [
        call(lambda part: part.rename(names).to_pandas(), p) for p in Files(scan, client).delayed()
    ]
    frame = dask_module("dask.dataframe").from_delayed(parts, verify_meta=False)
    return frame.repartition(npartitions=max(len(parts), sum(client.nthreads().values())))


def as_polars(result: Any, forecaster: "BaseForecaster") -> Any:
    """A result as the polars frame that it would have been without a cluster."""
    import polars as pl

    from tandemfit._io.tables.casting import narrow

    if isinstance(result, pl.DataFrame):
        return result
    frame, roles = pl.from_pandas(result.compute()), forecaster._roles
    keys = [name for name in (*roles.ids, *roles.times, "cutoff") if name in frame]
    return frame.with_columns(narrow(frame[key]) for key in keys).sort(
        roles.ids, maintain_order=True
    )
