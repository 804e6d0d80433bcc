"""Step 1 for a fixed central basis A.

The paper penalises ‖A_t A_tᵀ − A Aᵀ‖₂, the sine of the largest principal angle between a task's
basis and A. Among the bases that hold given slopes b, the least value is the sine of the angle
between b and A. So no per-task basis is needed, and each task minimises over b alone

    ½‖targets − R b‖² + ½ ridge ‖b − mean‖² + strength · sine(b).
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._subspace.descent import find_minima
from tandemfit._subspace.tasks import Tasks, apply


@dataclass(frozen=True)
class Minimum:
    """Each regression's best point for one basis."""

    values: Floats
    """(U,)"""
    point: Floats
    """(U, m) in the coordinates of the `SineProblem`."""
    slack: Floats
    """(U,) sine · ‖b‖²/strength, which is 0 inside the subspace."""
    axes: Floats
    """(U, r, m) the basis in those coordinates."""


class SineProblem:
    """The U problems in coordinates that make every loss ½ Σ curvature (b − own)² + floor.

    The coordinates are b's components along the task's own pseudo-rows. If those do not span
    the features, b's remainder is appended; lengths and angles are the same either way.
    """

    def __init__(self, tasks: Tasks, strength: Floats, ridge: Floats, mean: Floats) -> None:
        self.tasks, self.strength, self.ridge = tasks, strength, ridge
        self._unit = np.sqrt(tasks.inverse_eigen)
        self._spanned = bool(np.all(tasks.observed.sum(axis=1) == tasks.n_features))
        length, targets = np.sqrt(tasks.eigen), tasks.targets
        if not self._spanned:
            length, targets = (
                np.pad(a, ((0, 0), (0, tasks.n_features))) for a in (length, targets)
            )
        index = np.arange(len(tasks))
        prior = self._coordinates(mean.T)[index, index % len(mean)]
        self.curvature = np.square(length) + ridge[:, None]
        gap = targets - length * prior
        self.own = prior + length * gap / self.curvature
        self.floor = (tasks.residual + ridge * np.vecdot(gap, gap / self.curvature)) / 2

    def _coordinates(self, columns: Floats) -> Floats:
        along = self.tasks.project(columns).mT * self._unit[:, None]
        if self._spanned:
            return np.ascontiguousarray(along)
        rest = columns.T - self.tasks.back(along * self._unit[:, None])
        return np.concatenate([along, rest], axis=2)

    def slopes(self, point: Floats) -> Floats:
        """Coordinates (U, m) as slopes (U, p)."""
        width = self._unit.shape[1]
        along = self.tasks.back(point[:, :width] * self._unit)
        return along if self._spanned else along + point[:, width:]

    def minimize(self, basis: Floats, start: Minimum | None, tolerance: float) -> Minimum:
        """The better of the fit inside ``basis`` and the minimum reached from ``start``.

        The problem is not convex: the fit inside can be a local minimum while a better one lies
        near the task's own fit. That is where the descent begins without a ``start``.
        """
        axes = self._coordinates(basis)
        if np.isinf(self.strength).all():  # as in the default blend, which then compiles no more
            weighted = axes * self.curvature[:, None]
            theta = np.linalg.solve(weighted @ axes.mT, weighted @ self.own[..., None])
            inside = (theta.mT @ axes)[:, 0]
            values = self.floor + np.vecdot(self.curvature, np.square(inside - self.own)) / 2
            return Minimum(values, inside, np.zeros_like(values), axes)
        (n, r, m), problem = axes.shape, (self.curvature, self.own, self.floor, self.strength)
        point = np.empty((n, m)) if start is None else start.point.copy()
        slack = np.full(n, -1.0) if start is None else start.slack.copy()
        room, values = (np.empty((r, r)), np.empty(r), np.empty((6, m))), np.empty(n)
        find_minima(axes, *problem, tolerance, *room, values, point, slack)
        return Minimum(values, point, slack, axes)

    def gradient(self, minimum: Minimum, weights: Floats) -> Floats:
        """The derivative (p, r) of ``weights @ minimum.values`` by the basis.

        Turning b and the basis together leaves the sine alone, so only the loss changes, by
        (g bᵀ − b gᵀ) A with g its gradient. The caller removes the part inside the basis.
        """
        point, axes = minimum.point, minimum.axes
        pull = weights[:, None] * self.curvature * (point - self.own)
        return self.slopes(pull).T @ apply(axes, point) - self.slopes(point).T @ apply(axes, pull)
