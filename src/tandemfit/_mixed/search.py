"""Minimise a deviance over coefficients and a covariance, given its exact gradient.

Steps are Newton's on the average information, which is nearly the Hessian when levels are many.
Where that converges slowly, BFGS corrects it. The Hessian itself, from differences of the gradient,
has the last word on convergence, and gives the standard errors and degrees of freedom.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._mixed.chart import Blocks, Chart, Root

FLAT = 1e-5
"""Less curvature than this, in a direction of natural length, is no information."""
_TOLERANCE = 1e-9
"""The fall in deviance that is left. Estimates are then within 3e-5 standard errors."""
_ACCEPTABLE = 1e-4
_LONGEST_STEP = 2.0
_MAX_STEPS = 500
_RESTART = 40


class Evaluation(Protocol):
    """A deviance and its derivatives, at p coefficients and one covariance."""

    @property
    def deviance(self) -> float: ...

    @property
    def rounding(self) -> float:
        """How far rounding may have moved the deviance."""

    @property
    def by_coef(self) -> Floats: ...

    @property
    def by_covariance(self) -> Floats: ...

    def information(self, changes: Floats) -> Floats:
        """(p + k, p + k) a semi-definite stand-in for the Hessian, for (k, m, m) changes of Σ."""


E = TypeVar("E", bound=Evaluation)
Criterion = Callable[[Floats, Root, E | None], E]
"""Of coefficients, Λ and an evaluation nearby. It raises ``LinAlgError`` where it has no value."""


@dataclass(frozen=True)
class Minimum(Generic[E]):
    value: E
    coef: Floats
    root: Root
    hessian: Floats
    """(p + k, p + k)"""
    slopes: Floats
    """(p + k, ...) the derivatives of what was watched."""
    converged: bool
    identified: bool
    """False if the deviance is flat along some change of the covariance."""

    @property
    def shifts(self) -> Floats:
        """Independent changes of what was watched, as the parameters move by their errors."""
        return np.tensordot(covariance_root(self.hessian / 2).T, self.slopes, 1)


def covariance_root(information: Floats) -> Floats:
    """R such that RRᵀ is the inverse, apart from flat directions."""
    sizes, axes = np.linalg.eigh(information)
    return axes[:, sizes > FLAT] / np.sqrt(sizes[sizes > FLAT])


@dataclass(frozen=True)
class _Point(Generic[E]):
    chart: Chart
    x: Floats
    """The coefficients, then the chart's coordinates."""
    root: Root
    value: E

    @property
    def n_coef(self) -> int:
        return len(self.x) - len(self.chart.basis)

    @property
    def gradient(self) -> Floats:
        own = self.chart.gradient(self.x[self.n_coef :], self.value.by_covariance)
        return np.concatenate([self.value.by_coef, own])


def minimize(
    criterion: Criterion[E], blocks: Blocks, coef: Floats, root: Root, watch: Callable[[E], Floats]
) -> Minimum[E]:
    p = len(coef)

    def centred(coef: Floats, root: Root, value: E) -> _Point[E]:
        x = np.concatenate([coef, np.zeros(len(blocks.entries[0]))])
        return _Point(Chart(blocks, root), x, root, value)

    def moved(point: _Point[E], step: Floats) -> _Point[E]:
        x = point.x + step
        root = blocks.root(point.chart.at(x[p:]))
        return _Point(point.chart, x, root, criterion(x[:p], root, point.value))

    point, steps = centred(coef, root, criterion(coef, root, None)), 0
    last = np.inf
    while steps < _RESTART:
        hessian = point.value.information(point.chart.tangents())
        hessian[p:, p:] += point.chart.curvature(point.value.by_covariance)
        step, fall, hessian = _newton(point.gradient, hessian)
        slow = fall > last / 20 and np.abs(step).max(initial=0) < 0.2
        if slow or (ahead := _line_search(moved, point, step, fall)) is None:
            break
        point, last, steps = centred(ahead.x[:p], ahead.root, ahead.value), fall, steps + 1

    while True:
        for _ in range(_RESTART):
            step, fall, hessian = _newton(gradient := point.gradient, hessian)
            if (ahead := _line_search(moved, point, step, fall)) is None:
                break
            hessian = _bfgs(hessian, ahead.x - point.x, ahead.gradient - gradient)
            point, steps = ahead, steps + 1
        coef, root = point.x[:p], blocks.snapped(point.root)
        value = point.value if root is point.root else criterion(coef, root, point.value)
        point = centred(coef, root, value)
        hessian, slopes = _differences(moved, point, watch)
        step, fall, definite = _newton(gradient := point.gradient, hessian)
        settled = fall < 100 * max(_TOLERANCE, value.rounding) or steps > _MAX_STEPS
        if settled or (ahead := _line_search(moved, point, step, fall)) is None:
            left = gradient @ np.linalg.solve(definite, gradient) / 2
            converged = bool(left < _ACCEPTABLE + 100 * value.rounding)
            identified = _identified(point, hessian)
            return Minimum(value, coef, root, hessian, slopes, converged, identified)
        point, steps = ahead, steps + 10


def _newton(gradient: Floats, hessian: Floats) -> tuple[Floats, float, Floats]:
    """A step downhill, the fall that it promises, and the Hessian made positive definite."""
    scale = np.sqrt(np.maximum(np.abs(hessian.diagonal()), 1e-4))
    signed, axes = np.linalg.eigh(hessian / scale / scale[:, None])
    curvature, slope = np.maximum(np.abs(signed), 1e-7), (gradient / scale) @ axes
    length = np.abs(slope) / curvature
    if len(signed) and signed[0] < -1e-3:
        # A variance of zero has no slope even where it should grow, so leave a saddle outright.
        length[0] = max(length[0], 0.3 / np.abs(axes[:, 0] / scale).max())
    step = axes @ np.copysign(length, -slope) / scale
    sized = axes * scale[:, None]
    return step, float(curvature @ length**2 / 2), (sized * curvature) @ sized.T


def _line_search(
    moved: Callable[[_Point[E], Floats], _Point[E]], point: _Point[E], step: Floats, fall: float
) -> _Point[E] | None:
    """A lower point along the step; None if there is none worth having."""
    if not fall > _TOLERANCE:
        return None
    share = min(1.0, _LONGEST_STEP / np.abs(step).max())
    rounding = point.value.rounding
    # Close to the minimum the gradient still points the way, though the fall is lost in rounding.
    allowance = rounding if fall < 10 * rounding else -1e-4 * share * min(fall, 1)
    for _ in range(12):
        try:
            ahead = moved(point, share * step)
            if ahead.value.deviance < point.value.deviance + allowance:
                return ahead
        except np.linalg.LinAlgError:
            pass
        share, allowance = share / 3, -rounding
        if share * fall < max(_TOLERANCE, rounding):
            break
    return None


def _bfgs(hessian: Floats, step: Floats, change: Floats) -> Floats:
    expected = hessian @ step
    if step @ change <= 1e-3 * (step @ expected):
        return hessian
    added = np.outer(change, change / (step @ change))
    return hessian + added - np.outer(expected, expected / (step @ expected))


def _differences(
    moved: Callable[[_Point[E], Floats], _Point[E]], point: _Point[E], watch: Callable[[E], Floats]
) -> tuple[Floats, Floats]:
    """The derivatives of the gradient, and of what is watched."""
    size, width = len(point.x), float(np.clip(np.sqrt(point.value.rounding), 1e-5, 1e-3))
    gradient, watched = point.gradient, watch(point.value)
    hessian, slopes = np.empty((size, size)), np.empty((size, *watched.shape))
    for i, step in enumerate(width * np.eye(size)):
        near = moved(point, step)
        hessian[i], slopes[i] = near.gradient - gradient, watch(near.value) - watched
    return (hessian + hessian.T) / (2 * width), slopes / width


def _identified(point: _Point[E], hessian: Floats) -> bool:
    """Either matrix can be singular by chance, near a boundary. Both are only if the design is."""
    p = point.n_coef
    if np.linalg.eigvalsh(hessian[p:, p:]).min(initial=1) > 1e-2:
        return True
    information = point.value.information(point.chart.directions())[p:, p:]
    return bool(np.linalg.eigvalsh(information)[0] > 1e-8)
