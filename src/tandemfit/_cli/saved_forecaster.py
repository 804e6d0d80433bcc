"""`tandemfit predict` with a saved forecaster: the weekly job."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tandemfit._cli.output import write_result
from tandemfit._cli.regression import protect
from tandemfit._cli.series import as_polars
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.options import ReadOptions

if TYPE_CHECKING:
    from tandemfit.forecast._base import BaseForecaster


def forecast_from(
    model: "BaseForecaster",
    data: Sequence[str],
    reading: ReadOptions,
    future: str | None,
    output: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Forecast from the rows, joined to the model's history. ``options`` are `predict`'s."""
    from tandemfit._cli.series_files import read_series_file
    from tandemfit.forecast._data import open_data

    protect([*data, future], output)
    roles = model._roles
    if future and not roles.known:
        raise TandemfitError("The model has no known columns, so it has no use for --future.")
    # A fitted series keeps its kind, so the rows need not repeat it.
    found = read_series_file(data, reading, replace(roles, share_within=()))
    names = zip(found.roles.ids + found.roles.times, roles.ids + roles.times, strict=False)
    frame = found.frame.rename(dict(names) | {found.roles.target: roles.target}, strict=False)
    rows = open_data(frame, roles, (model._calendar, model._style), found.place)
    plan = found.read_future(future).rename(found.usual, strict=False) if future else None
    result = model.predict(rows, future=plan, **options)
    write_result(as_polars(result, found), output, as_json=as_json)
