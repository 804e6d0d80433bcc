"""A fitted model as one HTML page that needs no network and no other file."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from tandemfit._errors import TandemfitError
from tandemfit._io.atomic import atomic_write, require_writable
from tandemfit._mixed.model import MixedModel
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._progress import progress
from tandemfit.forecast._base import BaseForecaster
from tandemfit.report._forecast import forecast_page
from tandemfit.report._mixed import mixed_page
from tandemfit.report._outcomes import outcome_page
from tandemfit.report._page import render
from tandemfit.report._regression import regression_page

__all__ = ["write_report"]


def write_report(
    model: TaskEstimator | MixedModel | BaseForecaster,
    path: str | PathLike[str],
    *,
    data: Any = None,
    y: Any = None,
    future: Any = None,
    title: str | None = None,
    notes: str | Iterable[str] = (),
) -> None:
    """Write the report on a fitted regressor, classifier, mixed model or forecaster to ``path``.

    Parameters
    ----------
    data
        The rows whose residuals to show. For a forecaster, the history to draw and to backtest on,
        which costs one more fit. Without it, those parts are left out.
    y
        A regressor's targets, unless ``data`` has them under the names that they were fitted with.
    future
        The coming values of a forecaster's ``known`` columns.
    title
        The heading. By default it names the target.
    notes
        Sentences to list under what was done to the input.
    """
    require_writable(path)
    with progress("Writing the report", None):
        if isinstance(model, TaskEstimator):
            if future is not None:
                raise TandemfitError("future= is for forecasters, and this model is a regressor.")
            if y is not None and data is None:
                raise TandemfitError("y= needs the rows that it belongs to. Give them as data=.")
            if isinstance(model, TaskRegressor) and model._fitted.family.squared_loss:
                page = regression_page(model, data, y, _sentences(notes))
            else:
                page = outcome_page(model, data, y, _sentences(notes))
        elif isinstance(model, MixedModel):
            if y is not None or future is not None:
                raise TandemfitError("A mixed model's report reads data= alone.")
            page = mixed_page(model, data, _sentences(notes))
        elif isinstance(model, BaseForecaster):
            if y is not None:
                raise TandemfitError("y= is for regressors. A forecaster reads data= alone.")
            page = forecast_page(model, data, future, _sentences(notes))
        else:
            raise TandemfitError(
                f"A report needs one of tandemfit's fitted models, not a {type(model).__name__}. "
                "Open a model file with tandemfit.load, and take a pipeline's last step."
            )
        text = render(page, title)
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def _sentences(notes: str | Iterable[str]) -> list[str]:
    return [notes] if isinstance(notes, str) else [str(note) for note in notes]
