"""How far sharing pulled each task's coefficients towards the shared ones."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit.plot._axes import axes_or_new, plain_label
from tandemfit.plot._targets import target_index, target_label
from tandemfit.theory._risk.design import as_whole

_OWN = "0.62"
_HALF_ROW = 0.27
_FLAT = 1e-10
"""A feature with less than this share of a task's sum of squares does not vary in that task."""


@dataclass(frozen=True)
class CoefficientGaps:
    """B tasks' coefficients less the shared ones, in the target's units. Each is (B, 1 + d).

    The first is the level at the task's mean row. The others are slopes times the feature's
    standard deviation within a typical task. NaN marks what a task's rows say nothing about.
    """

    fitted: Floats
    own: Floats
    """By least squares on the task's rows, with its other coefficients held as fitted."""


def shrinkage(
    model: TaskRegressor,
    *,
    target: str | int = 0,
    max_features: int = 6,
    max_tasks: int = 80,
    ax: Axes | None = None,
) -> Axes:
    """Each task's own estimate of a coefficient, joined to the one that it got by sharing.

    Both are shown as departures from the shared coefficient, in the target's units: the task's
    level, and the effect of one standard deviation of the features on which tasks differ most.
    An own estimate is least squares for that coefficient with the others as fitted, so it exists
    however few rows the task has. Of many tasks, a sample of all sizes is drawn.
    """
    fitted, column = model._fitted.as_lines, target_index(model, target)
    if not fitted.family.squared_loss:
        raise TandemfitError(
            "This plot is for squared loss: a task with one class or only zeros has no estimate "
            "of its own to shrink. See coef_table."
        )
    max_features = as_whole(max_features, "max_features")
    if fitted.schema.n_tasks < 2:
        raise TandemfitError("There is only one task, so nothing is shared and nothing shrinks.")
    found = departures(fitted, _sample(fitted, as_whole(max_tasks, "max_tasks")), column)
    known = np.isfinite(found.own)
    spread = np.where(known, np.abs(found.fitted), 0).mean(axis=0)
    rows = [j for j in np.argsort(-spread, kind="stable") if j and known[:, j].any()]
    rows = [0] * bool(known[:, 0].any()) + rows[:max_features]
    if not rows:
        raise TandemfitError("No feature varies within a task, so no coefficient can shrink.")

    ax = axes_or_new(ax)
    row, task = np.nonzero(known[:, rows].T)
    own, shrunk = (values[:, rows][task, row] for values in (found.own, found.fitted))
    ends = np.stack([np.c_[own, row - _HALF_ROW], np.c_[shrunk, row + _HALF_ROW]], axis=1)
    size = 10 if len(known) > 25 else 20
    ax.add_collection(LineCollection(list(ends), colors=_OWN, linewidths=0.5, alpha=0.45))
    ax.scatter(
        own, row - _HALF_ROW, s=size, color=_OWN, linewidths=0, label="own rows alone", zorder=2
    )
    ax.scatter(
        shrunk, row + _HALF_ROW, s=size, color="C0", linewidths=0, label="with sharing", zorder=3
    )
    # The own estimates of the smallest tasks are wild, and would squeeze the rest into a point.
    reach = 1.15 * max(np.quantile(np.abs(own), 0.93), np.quantile(np.abs(shrunk), 0.99))
    if reach > 0:
        ax.set_xlim(-reach, reach)
    names = ["(level)", *fitted.schema.coef_names]
    ax.set_yticks(range(len(rows)), [plain_label(names[j]) for j in rows])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlabel(f"departure from the shared effect on {target_label(model, column)}")
    ax.legend(
        frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.99), handletextpad=0
    )
    return ax


def departures(model: FittedModel, tasks: Ints, target: int) -> CoefficientGaps:
    """For the given tasks, ordered by their ``share_within`` group and then by their code."""
    found = [
        _in_part(
            model.parts[group].first, np.flatnonzero(np.isin(model.members[group], tasks)), target
        )
        for group in np.unique(model.schema.groups[tasks])
    ]
    fitted, step, squares, count = map(np.concatenate, zip(*found, strict=True))
    unit = np.sqrt(squares.sum(axis=0) / count.sum())
    return CoefficientGaps(fitted * unit, (fitted + step) * unit)


def _sample(model: FittedModel, size: int) -> Ints:
    by_size = np.argsort(model.count, kind="stable")
    places: Ints = np.linspace(0, len(by_size) - 1, size).round().astype(np.intp)
    return by_size[np.unique(places)]


def _in_part(part: Lines, tasks: Ints, target: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Departures, least-squares steps and centred sums of squares (B, 1 + d), and weights (B,)."""
    scaling, statistics = part.scaling, part.statistics.take(tasks)
    coef, gain = part.coef[tasks, :, target], scaling.gain
    unit = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
    # One coordinate's step is Xⱼᵀ r / XⱼᵀXⱼ, for the residuals r of the fitted coefficients.
    pull, squares = np.zeros_like(coef), np.zeros_like(coef)
    for block in factorize(statistics, scaling).blocks:
        rows = slice(-1 if scaling.intercept else None)
        x = block.design[:, rows, 1:] * unit
        residual = block.response[:, rows, target] - np.einsum(
            "bkd,bd->bk", x, coef[block.tasks, 1:]
        )
        pull[block.tasks, 1:] = np.einsum("bkd,bk->bd", x, residual)
        squares[block.tasks, 1:] = np.einsum("bkd,bkd->bd", x, x)
    scaled = squares[:, 1:] * np.square(gain)
    squares[:, 1:] *= scaled > _FLAT * scaled.sum(axis=1, keepdims=True)

    fitted = coef - part.population[:, target]
    if scaling.intercept:
        mean = np.column_stack([np.ones(len(tasks)), statistics.mean[:, : len(gain)]])
        residual = statistics.mean[:, len(gain) + target] - np.einsum("bd,bd->b", mean, coef)
        fitted[:, 0] = np.einsum("bd,bd->b", mean, fitted)
        pull[:, 0], squares[:, 0] = statistics.weight * residual, statistics.weight
    step = np.divide(pull, squares, out=np.full_like(pull, np.nan), where=squares > 0)
    return fitted, step, squares, statistics.weight
