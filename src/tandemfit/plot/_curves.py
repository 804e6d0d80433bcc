"""Each feature's shared curve."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit._columns.roles import column_keys
from tandemfit._errors import TandemfitError
from tandemfit._levels import checked_level
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.explanation import FeatureCurve, feature_curves
from tandemfit._text import find_name, listing, match_name, quoted
from tandemfit.plot._axes import plain_label

_MOST_PANELS, _MOST_GROUPS = 12, 8
_SECONDS_A_YEAR = 365.2425 * 86400


def curves(
    model: TaskEstimator,
    features: str | Sequence[str] | None = None,
    *,
    level: float = 90,
    target: str | int = 0,
    ax: Any = None,
) -> Any:
    """Each feature's shared effect, its line and its curve together, with a ``level``% band.

    Effects are on the scale of the link, and average zero over the training rows. Without
    ``features``, it shows up to 12, those that bend most. Ticks mark the feature's quantiles.
    ``ax`` is an axes for each feature. The result is the one axes, or an array of them.
    """
    fitted = model._fitted
    if not fitted.terms.curves:
        raise TandemfitError("The model has no curves to draw. Fit it with curves=True.")
    index, names = _predictor(fitted, target), curved_features(fitted, _predictor(fitted, target))
    if not names:
        raise TandemfitError("No curved feature has more than two values, so there is no curve.")
    panels = None if ax is None else np.ravel(np.array(ax, object))
    if features is None:
        shown = set(names[: _MOST_PANELS if panels is None else len(panels)])
        names = [name for name in fitted.schema.layout.features if name in shown]
    else:
        names = [
            find_name(str(key), names, "the curves") for key in column_keys(features, "features")
        ]
    if panels is None:
        panels = _new_panels(len(names))
    elif len(panels) < len(names):
        raise TandemfitError(f"ax must hold an axes for each of {listing(names)}.")
    for name, panel in zip(names, panels, strict=False):
        draw_curve(fitted, name, index, checked_level(level), panel)
    return panels[0] if len(panels) == 1 else panels


def curved_features(model: FittedModel, target: int) -> list[str]:
    """The features that have a curve, the most bent first."""
    sizes: dict[str, float] = {}
    for group in _largest_groups(model):
        for curve in feature_curves(model, group, target):
            sizes[curve.name] = sizes.get(curve.name, 0) + curve.size
    return sorted(sizes, key=lambda name: -sizes[name])


def draw_curve(model: FittedModel, name: str, target: int, level: float, ax: Axes) -> None:
    schema, reach = model.schema, NormalDist().inv_cdf(0.5 + level / 200)
    for colour, group in enumerate(_largest_groups(model)):
        for curve in (own for own in feature_curves(model, group, target) if own.name == name):
            x, half, style = _places(model, curve), reach * curve.deviations, f"C{colour}"
            label = plain_label(schema.group_labels.values[group])
            ax.fill_between(
                x, curve.values - half, curve.values + half, color=style, alpha=0.2, linewidth=0
            )
            ax.plot(x, curve.values, color=style, label=f" {label}")
            if not colour:
                ax.plot(
                    x, np.full(len(x), 0.02), "|", color="0.5", transform=ax.get_xaxis_transform()
                )
    ax.axhline(0, color="0.4", linestyle=":", linewidth=1)
    if name in schema.layout.log_features:
        ax.set_xscale("log")
    if schema.layout.features[name] == "date":
        ax.tick_params(axis="x", labelrotation=30)
    if schema.n_groups > 1:
        ax.legend(frameon=False, fontsize="small")
    label = model.family.scale_name(plain_label(schema.predictors[target]), target)
    ax.set(xlabel=plain_label(name), ylabel=f"effect on {label}")


def _places(model: FittedModel, curve: FeatureCurve) -> Any:
    if model.schema.layout.features[curve.name] != "date":
        return curve.knots
    return (curve.knots * _SECONDS_A_YEAR).astype("datetime64[s]")


def _largest_groups(model: FittedModel) -> list[int]:
    sizes = np.array([curves.rows.sum() for curves in model.terms.curves])
    return sorted(np.argsort(-sizes, kind="stable")[:_MOST_GROUPS].tolist())


def _predictor(model: FittedModel, target: str | int) -> int:
    names = [*map(str, model.schema.predictors)]
    if isinstance(target, str) and (name := match_name(target, names)) is not None:
        return names.index(name)
    if target in range(len(names)):
        return int(target)
    raise TandemfitError(f"The model has no target {quoted(target)}. It has {listing(names)}.")


def _new_panels(count: int) -> Any:
    from matplotlib import pyplot

    columns = count if count <= 3 else 2 if count == 4 else 3
    rows = -(-count // columns)
    figure = pyplot.figure(figsize=(1.2 + 3.4 * columns, 0.6 + 2.6 * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, 1 + i) for i in range(count)], object)
