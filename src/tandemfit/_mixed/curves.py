"""The columns of poly(), ns() and bs(), which are R's. A missing x gives a row of NaN."""

from collections.abc import Sequence

import numpy as np

from tandemfit._engine.arrays import Floats


def learn_polynomials(x: Floats, degree: int) -> list[float]:
    """The recurrence that makes them orthonormal over x: a start, then shifts and norms."""
    known = [len(x) ** -0.5]
    before, last, norm = np.zeros(len(x)), np.full(len(x), known[0]), 0.0
    for _ in range(degree):
        shift = float(x @ last**2)
        raised = (x - shift) * last - norm * before
        known += [shift, norm := float(np.linalg.norm(raised))]
        before, last = last, raised / norm
    return known


def polynomials(x: Floats, known: Sequence[float]) -> Floats:
    columns, norms = [np.zeros(len(x)), np.full(len(x), known[0])], [0.0, *known[2::2]]
    for order, shift in enumerate(known[1::2]):
        columns.append(((x - shift) * columns[-1] - norms[order] * columns[-2]) / norms[order + 1])
    return np.column_stack(columns[2:])


def b_spline(x: Floats, knots: Sequence[float], degree: int, intercept: bool) -> Floats:
    """``knots`` ascend from one boundary to the other. Beyond them the outer pieces go on."""
    return _b_splines(x, knots, degree)[:, not intercept :]


def natural_spline(x: Floats, knots: Sequence[float], intercept: bool) -> Floats:
    """The cubic splines that have no curvature at the boundaries, and are straight beyond them."""
    inside, ends = np.clip(x, knots[0], knots[-1]), np.array([knots[0], knots[-1]])
    columns = _b_splines(inside, knots, 3) + (x - inside)[:, None] * _b_splines(inside, knots, 3, 1)
    curvatures = _b_splines(ends, knots, 3, 2)[:, not intercept :]
    return columns[:, not intercept :] @ np.linalg.qr(curvatures.T, mode="complete")[0][:, 2:]


def _b_splines(x: Floats, knots: Sequence[float], degree: int, derivative: int = 0) -> Floats:
    from scipy.interpolate import BSpline

    padded = np.pad(knots, degree, mode="edge")
    return BSpline(padded, np.eye(len(knots) + degree - 1), degree)(x, derivative)
