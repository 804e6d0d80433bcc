"""How far sharing pulled each task's coefficients towards the shared ones."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.fitted.summaries import Shrinkage, needs_data
from tandemfit._models.results.sharing import shrinkage_of
from tandemfit.plot._axes import axes_or_new, plain_label
from tandemfit.plot._targets import target_index, target_label
from tandemfit.theory._risk.design import as_whole

_OWN = "0.62"
_HALF_ROW = 0.27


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
    if not fitted.has_data:
        raise needs_data("This plot")
    found = shrinkage_of(fitted, column, max_features, as_whole(max_tasks, "max_tasks"))
    return draw_shrinkage(model, found, column, ax)


def draw_shrinkage(model: TaskRegressor, found: Shrinkage, column: int, ax: Axes | None) -> Axes:
    known, rows = np.isfinite(found.own), found.places.tolist()
    if not rows:
        raise TandemfitError("No feature varies within a task, so no coefficient can shrink.")
    ax = axes_or_new(ax)
    row, task = np.nonzero(known.T)
    own, shrunk = (values[task, row] for values in (found.own, found.fitted))
    ends = np.stack([np.c_[own, row - _HALF_ROW], np.c_[shrunk, row + _HALF_ROW]], axis=1)
    size = 10 if len(known) > 25 else 20
    ax.add_collection(LineCollection(list(ends), colors=_OWN, linewidths=0.5, alpha=0.45))
    ax.scatter(
        own, row - _HALF_ROW, s=size, color=_OWN, linewidths=0, label="without sharing", zorder=2
    )
    ax.scatter(
        shrunk, row + _HALF_ROW, s=size, color="C0", linewidths=0, label="with sharing", zorder=3
    )
    # The own estimates of the smallest tasks are wild, and would squeeze the rest into a point.
    reach = 1.15 * max(np.quantile(np.abs(own), 0.93), np.quantile(np.abs(shrunk), 0.99))
    if reach > 0:
        ax.set_xlim(-reach, reach)
    names = ["(intercept)", *model.coef_names_]
    ax.set_yticks(range(len(rows)), [plain_label(names[j]) for j in rows])
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_xlabel(f"deviation from the shared effect on {target_label(model, column)}")
    ax.legend(
        frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.99), handletextpad=0
    )
    return ax
