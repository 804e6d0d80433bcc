"""The plot of a shared subspace."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.subspace import SubspaceRegressor
from tandemfit.plot._axes import axes_or_new, plain_label

_MOST_TICKS = 25
_MOST_NAMED = 5


def subspace_angles(model: SubspaceRegressor, *, ax: Axes | None = None) -> Axes:
    """Each task's angle from the shared subspace, in order, with the outlier tasks marked.

    With several targets a task is drawn at its largest angle.
    """
    if not isinstance(model, SubspaceRegressor):
        raise TandemfitError(
            f"A {type(model).__name__} has no subspace to plot. Fit a SubspaceRegressor."
        )
    degrees = np.degrees(model._angles()).max(axis=1)
    order = np.argsort(degrees, kind="stable")
    degrees, outlier, labels = degrees[order], model._is_outlier()[order], model.tasks_[order]
    place = np.arange(1, len(order) + 1)

    ax = axes_or_new(ax)
    size = 6 if len(order) <= 100 else 3
    ax.plot(place[~outlier], degrees[~outlier], "o", markersize=size, label="related")
    if outlier.any():
        ax.plot(
            place[outlier], degrees[outlier], "X", markersize=size + 2, color="C3", label="outlier"
        )
        ax.legend(frameon=False, loc="center left")
    if len(order) <= _MOST_TICKS:
        ax.set_xticks(
            place, map(plain_label, labels), rotation=45, ha="right", rotation_mode="anchor"
        )
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        named = [plain_label(label) for label in labels[outlier][::-1][:_MOST_NAMED]]
        if named:
            more = ", …" if np.count_nonzero(outlier) > len(named) else ""
            ax.set_title(f"Outliers: {', '.join(named)}{more}", loc="left", fontsize="medium")
    ax.set(xlabel="tasks, nearest first", ylabel="degrees from the shared subspace", ylim=(-3, 93))
    return ax
