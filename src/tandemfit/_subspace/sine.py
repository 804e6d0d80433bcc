"""Step 1 for a fixed central basis A.

The paper penalises ‖A_t A_tᵀ − A Aᵀ‖₂, the sine of the largest principal angle between a task's
basis and A. Among the bases that hold given slopes b, the least value is the sine of the angle
between b and A. So no per-task basis is needed, and each task minimises over b alone

    ½‖targets − R b‖² + ½ ridge ‖b − mean‖² + strength · sine(b).
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._subspace.descent import descend
from tandemfit._subspace.tasks import TINY, Tasks, apply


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
        weighted = axes * self.curvature[:, None]
        theta = np.linalg.solve(weighted @ axes.mT, weighted @ self.own[..., None])
        inside = (theta.mT @ axes)[:, 0]
        values = self._loss(inside)
        if np.isinf(self.strength).all():
            return Minimum(values, inside, np.zeros_like(values), axes)

        strength = np.maximum(self.strength, 1e-14 * (values - self.floor) + TINY)
        if start is None:
            point = self.own
            slack = _sine(axes, point) * np.vecdot(point, point) / strength
            free = np.flatnonzero(slack)
        else:
            point, slack = np.where(start.slack[:, None] > 0, start.point, inside), start.slack
            # The kink holds the fit inside as long as ‖gradient‖ ‖b‖ is below the strength.
            gradient = self.curvature * (inside - self.own)
            pull = np.sqrt(np.vecdot(gradient, gradient) * np.vecdot(inside, inside))
            free = np.flatnonzero((slack > 0) | (pull > strength))
        if not len(free):
            return Minimum(values, inside, np.zeros_like(slack), axes)
        point, reached = point.copy(), np.zeros_like(slack)
        reached[free], (_, r, m) = slack[free], axes.shape
        problem = free, axes, self.curvature, self.own, strength, tolerance
        descend(*problem, np.empty((r, r)), np.empty(r), np.empty((5, m)), point, reached)
        outside = self._loss(point) + strength * _sine(axes, point)
        # Just past the kink the two values agree to rounding, but only one has the right gradient.
        better = (reached > 0) & (outside <= values * (1 + 1e-13))
        point = np.where(better[:, None], point, inside)
        return Minimum(np.where(better, outside, values), point, reached * better, axes)

    def gradient(self, minimum: Minimum, weights: Floats) -> Floats:
        """The derivative (p, r) of ``weights @ minimum.values`` by the basis.

        Turning b and the basis together leaves the sine alone, so only the loss changes, by
        (g bᵀ − b gᵀ) A with g its gradient. The caller removes the part inside the basis.
        """
        point, axes = minimum.point, minimum.axes
        pull = weights[:, None] * self.curvature * (point - self.own)
        return self.slopes(pull).T @ apply(axes, point) - self.slopes(point).T @ apply(axes, pull)

    def _loss(self, point: Floats) -> Floats:
        return self.floor + np.vecdot(self.curvature, np.square(point - self.own)) / 2


def _sine(axes: Floats, point: Floats) -> Floats:
    apart = point - apply(axes.mT, apply(axes, point))
    return np.sqrt(np.vecdot(apart, apart) / (np.vecdot(point, point) + TINY))
