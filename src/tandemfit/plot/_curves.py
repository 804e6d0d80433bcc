"""Each feature's shared curve."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import scipy
from matplotlib.axes import Axes

from tandemfit._columns.labels import as_text
from tandemfit._columns.roles import column_keys
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._levels import checked_level
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.explanation import FeatureCurve, feature_curves
from tandemfit._text import find_name, listing, match_name, quoted
from tandemfit.plot._axes import plain_label

_MOST_PANELS, _MOST_GROUPS = 12, 8
_FINER = 8
_DASHES = "-", "--", "-.", ":"
_SECONDS_A_YEAR = 365.2425 * 86400


def curves(
    model: TaskEstimator,
    features: str | Sequence[str] | None = None,
    *,
    tasks: Any = None,
    level: float = 90,
    target: str | int = 0,
    ax: Any = None,
) -> Any:
    """Each feature's shared effect, its line and its curve together, with a ``level``% band.

    Effects are on the scale of the link, and average zero over the training rows. Without
    ``features``, it shows up to 12, those that bend most. Ticks mark the feature's quantiles.
    The curves of any ``tasks`` are drawn beside the shared one, without their intercepts.
    ``ax`` is an axes for each feature. The result is the one axes, or an array of them.
    """
    fitted = model._fitted
    if not fitted.terms.curves:
        raise TandemfitError("The model has no curves to draw. Fit it with curves=True.")
    index, names = _predictor(fitted, target), curved_features(fitted, _predictor(fitted, target))
    if not names:
        raise TandemfitError("No curved feature has more than two values, so there is no curve.")
    codes = [] if tasks is None else _task_codes(fitted, tasks)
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
        draw_curve(fitted, name, index, checked_level(level), panel, codes)
    return panels[0] if len(panels) == 1 else panels


def curved_features(model: FittedModel, target: int) -> list[str]:
    """The features that have a curve, the most bent first."""
    sizes: dict[str, float] = {}
    for group in _largest_groups(model):
        for curve in feature_curves(model, group, target):
            sizes[curve.name] = sizes.get(curve.name, 0) + curve.size
    return sorted(sizes, key=lambda name: -sizes[name])


def draw_curve(
    model: FittedModel, name: str, target: int, level: float, ax: Axes, tasks: Sequence[int] = ()
) -> None:
    """``tasks`` are codes in the schema."""
    schema, reach = model.schema, NormalDist().inv_cdf(0.5 + level / 200)
    groups = sorted({*schema.groups[[*tasks]].tolist()}) or _largest_groups(model)
    for colour, group in enumerate(groups):
        codes = [code for code in tasks if schema.groups[code] == group]
        found = feature_curves(model, group, target, model.places[codes].tolist())
        for curve in (own for own in found if own.name == name):
            style = "0.3" if tasks else f"C{colour}"
            x, (values, deviations, *of_tasks) = _smoothed(model, curve)
            low, high = values - reach * deviations, values + reach * deviations
            ax.fill_between(x, low, high, color=style, alpha=0.2, linewidth=0)
            label = (
                plain_label(schema.group_labels.values[group]) if schema.n_groups > 1 else "shared"
            )
            dashes = _DASHES[colour % len(_DASHES) if tasks else 0]
            ax.plot(x, values, color=style, linestyle=dashes, label=f" {label}")
            for code, own in zip(codes, of_tasks, strict=True):
                label = plain_label(schema.tasks.values[code])
                ax.plot(x, own, color=f"C{tasks.index(code)}", linewidth=1, label=f" {label}")
            if not colour:
                x, along = x[::_FINER], ax.get_xaxis_transform()
                ax.plot(x, np.full(len(x), 0.02), "|", color="0.5", transform=along)
    ax.axhline(0, color="0.4", linestyle=":", linewidth=1)
    if name in schema.layout.log_features:
        ax.set_xscale("log")
    if schema.layout.features[name] == "date":
        ax.tick_params(axis="x", labelrotation=30)
    if schema.n_groups > 1 or tasks:
        ax.legend(frameon=False, fontsize="small")
    label = model.family.scale_name(plain_label(schema.predictors[target]), target)
    ax.set(xlabel=plain_label(name), ylabel=f"effect on {label}")


def _smoothed(model: FittedModel, curve: FeatureCurve) -> tuple[Any, Floats]:
    """Places between the knots; and the values, their deviations and the tasks' values there."""
    steps = np.arange(len(curve.knots))
    x = np.interp(np.linspace(0, steps[-1], _FINER * steps[-1] + 1), steps, curve.knots)
    table = np.column_stack([curve.values, curve.deviations, curve.of_tasks])
    table = scipy.interpolate.PchipInterpolator(curve.knots, table)(x).T
    is_date = model.schema.layout.features[curve.name] == "date"
    return (x * _SECONDS_A_YEAR).astype("datetime64[s]") if is_date else x, table


def _task_codes(model: FittedModel, tasks: Any) -> list[int]:
    names = [*map(as_text, model.schema.tasks.values.tolist())]
    wanted = [tasks] if isinstance(tasks, str | tuple) or not np.iterable(tasks) else tasks
    if missing := [task for task in wanted if as_text(task) not in names]:
        raise TandemfitError(f"The model has no task {listing(missing)}. It has {listing(names)}.")
    return [names.index(as_text(task)) for task in wanted]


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
