"""Whether what a model of classes or counts predicts is what happens."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.fitted.model import FittedModel
from tandemfit._text import format_number
from tandemfit.plot._axes import axes_or_new, plain_label

MOST_CURVES = 4
_WIDE_RANGE = 30.0


def calibration(
    model: TaskEstimator, X: Any = None, y: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Mean outcomes against mean predictions, from the lowest predictions to the highest.

    Without rows it shows tenths of the training rows, each predicted by a fit that left it out;
    with ``X``, fifths of those rows. Of many classes or targets, the four most frequent are drawn.
    """
    fitted = model._fitted
    if fitted.family.squared_loss:
        raise TandemfitError("Calibration is for classes and counts. For numbers, see residuals.")
    if X is None:
        return draw_calibration(fitted, held_out_means(fitted), axes_or_new(ax))
    return draw_calibration(
        fitted, evaluated_means(model.evaluate(X, y).to_dict()), axes_or_new(ax)
    )


def held_out_means(model: FittedModel) -> Floats:
    """(K, shares, 2) predicted and observed."""
    assert model.reliability is not None
    return model.reliability[..., 1:] / np.maximum(model.reliability[..., :1], 1e-300)


def evaluated_means(facts: dict[str, Any]) -> Floats:
    curves = [curve for own in facts["by_target"] for curve in own["calibration"]]
    return np.array([[curve["predicted"], curve["observed"]] for curve in curves], float).mT


def draw_calibration(model: FittedModel, means: Floats, ax: Axes) -> Axes:
    labels, counts = model.schema.predictors, not model.family.takes_labels
    shown = np.sort(np.argsort(-means[..., 1].sum(axis=1), kind="stable")[:MOST_CURVES])
    low, high = float(means[shown].min()), float(means[shown].max())
    ax.plot([low, high], [low, high], color="0.4", linestyle=":", linewidth=1)
    for k in shown:
        ax.plot(*means[k].T, marker="o", markersize=4, label=plain_label(labels[k]))
    if low > 0 and high > _WIDE_RANGE * low and (counts or high < 0.5):
        ax.set(xscale="log", yscale="log")
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_formatter(lambda value, _: format_number(value))
            axis.set_minor_formatter(NullFormatter())
    of = f" of {plain_label(labels[0])}" * (len(labels) == 1)
    ax.set_xlabel(f"predicted {'mean' if counts else 'probability'}{of}")
    ax.set_ylabel(f"observed {'mean' if counts else 'share'}")
    if len(labels) > 1:
        ax.legend(frameon=False)
    return ax
