"""What a model leaves unexplained in some rows."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit._columns.schema import Encoded, Schema
from tandemfit._engine.arrays import Floats
from tandemfit._engine.rows import Rows
from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._sources import open_source
from tandemfit.plot._axes import axes_or_new
from tandemfit.plot._targets import target_index, target_label

_MOST_ROWS = 20_000
_MOST_DOTS = 4_000
_ROWS_PER_BIN = 40


@dataclass(frozen=True)
class Residuals:
    """An even sample of some rows, on the scale of the fit: a logged target stays logged."""

    predicted: Floats
    """(n, q)"""
    residual: Floats
    """(n, q) actual less predicted."""
    n_rows: int
    """Before sampling."""
    labels: list[str]

    @classmethod
    def of(cls, model: TaskRegressor, X: Any, y: Any = None) -> "Residuals":
        fitted, schema = model._fitted, model._fitted.schema
        if not fitted.family.squared_loss:
            raise TandemfitError(
                "Residuals are for numbers. For classes and counts, see calibration."
            )
        source = open_source(X, y, None, schema.roles, n_folds=0, seed=0, schema=schema)
        batches = source.thinned(_MOST_ROWS).reduce(_in_list, _joined)
        encode = partial(_as_fitted, schema, source.schema)
        predicted = np.concatenate([fitted.centre(encode(rows)) for rows in batches])
        actual = np.concatenate([rows.y for rows in batches])
        labels = [target_label(model, index) for index in range(actual.shape[1])]
        return cls(predicted, actual - predicted, source.n_rows, labels)

    def against_predictions(self, target: int, ax: Axes) -> Axes:
        order = np.argsort(self.predicted[:, target], kind="stable")
        predicted, residual = self.predicted[order, target], self.residual[order, target]
        dots, many = slice(None, None, -(-len(order) // _MOST_DOTS)), len(order) > 500
        style: dict[str, Any] = {"s": 6, "alpha": 0.3} if many else {"s": 14, "alpha": 0.6}
        ax.scatter(predicted[dots], residual[dots], linewidths=0, rasterized=many, **style)
        ax.axhline(0, color="0.4", linestyle=":")
        if (n_bins := min(len(order) // _ROWS_PER_BIN, 15)) > 2:
            centres = [np.median(part) for part in np.array_split(predicted, n_bins)]
            low, middle, high = np.transpose(
                [np.quantile(part, [0.05, 0.5, 0.95]) for part in np.array_split(residual, n_bins)]
            )
            ax.plot(centres, middle, color="C1", label="median")
            ax.plot(centres, low, "--", color="C1", linewidth=1, label="5% and 95%")
            ax.plot(centres, high, "--", color="C1", linewidth=1)
            ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 0.99))
        ax.set(xlabel=f"predicted {self.labels[target]}", ylabel="actual − predicted")
        return ax

    def histogram(self, target: int, ax: Axes) -> Axes:
        residual = self.residual[:, target]
        # Rows beyond the reach join the outer bars, so that one wild row cannot hide the shape.
        reach = 1.2 * float(np.quantile(np.abs(residual), 0.995)) or 1.0
        edges = np.linspace(-reach, reach, int(np.clip(len(residual) ** 0.5, 8, 50)) + 1)
        share = 100 * np.histogram(np.clip(residual, -reach, reach), edges)[0] / len(residual)
        ax.stairs(share, edges, fill=True, alpha=0.55)
        if (deviation := float(residual.std())) > 0:
            normal, grid = NormalDist(float(residual.mean()), deviation), np.linspace(-1, 1, 101)
            curve = [100 * (edges[1] - edges[0]) * normal.pdf(reach * point) for point in grid]
            ax.plot(reach * grid, curve, color="C1", label="normal with the same variance")
            ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 0.99))
        ax.set(xlabel=f"actual − predicted {self.labels[target]}", ylabel="rows (%)")
        return ax


def residuals(
    model: TaskRegressor, X: Any, y: Any = None, *, target: str | int = 0, ax: Axes | None = None
) -> Axes:
    """Residuals against predictions, with their running median and their 5% and 95% quantiles.

    ``y`` may be left out if ``X`` holds the target. Of many rows, an even sample is drawn.
    """
    index = target_index(model, target)
    return Residuals.of(model, X, y).against_predictions(index, axes_or_new(ax))


def _as_fitted(fitted: Schema, grown: Schema, rows: Rows) -> Encoded:
    """With the codes of ``grown`` turned into those of ``fitted``; -1 for what is new."""
    task, level = grown.tasks.index_in(fitted.tasks)[rows.task], rows.level
    group = grown.group_labels.index_in(fitted.group_labels)[grown.groups[rows.task]]
    if level is not None:
        each = zip(grown.levels, fitted.levels, level.T, strict=True)
        level = np.column_stack([np.append(a.index_in(b), -1)[code] for a, b, code in each])
    return Encoded(rows.x, task, group, None, np.zeros(len(rows), bool), level)


def _in_list(rows: Rows) -> list[Rows]:
    return [rows]


def _joined(lists: list[list[Rows]]) -> list[Rows]:
    return list(chain.from_iterable(lists))
