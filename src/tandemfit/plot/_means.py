"""A mixed model's estimated marginal means."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit._errors import TandemfitError
from tandemfit._mixed import means as marginal
from tandemfit._mixed.model import MixedModel
from tandemfit._mixed.summary import means_title
from tandemfit._text import format_value
from tandemfit.plot._axes import axes_or_new, plain_label

_CURVE_POINTS = 50
_MARKERS = "osD^v"
_LEVEL_TICKS = 36
"""With more characters than this in all, the levels' names are slanted."""


def means(
    model: MixedModel,
    factor: str | Sequence[str],
    by: str | None = None,
    *,
    level: float = 95,
    at: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """``model.means`` with their intervals: a line for each level of ``factor``, across ``by``.

    Without ``by``, the factor itself runs along the axis. A covariate there covers its fitted
    range, unless ``at`` gives its values.
    """
    if not isinstance(model, MixedModel):
        raise TandemfitError(f"means needs a fitted MixedModel, not a {type(model).__name__}.")
    grid = marginal.Grid.of(model._fitted, factor, by, at)
    *lines, across = grid.shown
    ends = grid.model.inputs.ranges.get(across)
    curve = bool(ends) and across not in (at or {}) and grid.size([across]) == 1
    if ends and curve:
        points = np.linspace(ends[0], ends[1], _CURVE_POINTS)
        grid = marginal.Grid.of(model._fitted, factor, by, {**(at or {}), across: points})
    found, ax, count = marginal.means(grid, level), axes_or_new(ax), grid.size(lines)
    estimate, lower, upper = (
        found[key].reshape(-1, count).T for key in ("estimate", "lower", "upper")
    )
    x = grid.values[across] if ends else np.arange(grid.size([across]))
    cells = [own.tolist() for own in grid.cells(lines).values()]
    labels = [plain_label(format_value(cell)) for cell in zip(*cells, strict=True)]
    step = np.ptp(x) / max(len(x) - 1, 1) or 1
    drawn = []
    for place, (middle, low, high) in enumerate(zip(estimate, lower, upper, strict=True)):
        if curve:
            drawn += ax.plot(x, middle)
            ax.fill_between(x, low, high, color=drawn[-1].get_color(), alpha=0.15, linewidth=0)
        else:
            moved = x + step * min(0.08, 0.5 / count) * (place - (count - 1) / 2)
            style = _MARKERS[place % len(_MARKERS)] + "-" * bool(lines)
            drawn += ax.plot(moved, middle, style, markersize=5, linewidth=1.2)
            ax.vlines(moved, low, high, color=drawn[-1].get_color(), linewidth=1.2)
    if not ends:
        ticks = list(map(plain_label, grid.values[across].tolist()))
        slant: dict[str, Any] = {"rotation": 40, "ha": "right"}
        ax.set_xticks(x, ticks, **slant if sum(map(len, ticks)) > _LEVEL_TICKS else {})
        ax.set_xlim(-0.5, len(x) - 0.5)
    if lines:
        beside: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
        ax.legend(drawn, labels, title=plain_label(tuple(lines)), handlelength=1.2, **beside)
    title = ", ".join(map(plain_label, means_title(grid.model).split(", ")))
    ax.set(xlabel=plain_label(across), ylabel=title)
    return ax
