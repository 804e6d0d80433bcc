"""The compiled inner loop of step 1: each task's best point outside the subspace."""

import math

from tandemfit._engine.compiled import Matrix, Out, Stack, Vector, kernel, subroutine

_MOST_STEPS = 60
_TINY = 1e-150


@subroutine
def _factor(axes: Matrix, stiffness: Vector, lower: Out[Matrix]) -> None:
    """The Cholesky factor of A diag(stiffness) Aᵀ."""
    for i in range(len(lower)):
        for j in range(i + 1):
            entry = 0.0
            for k in range(len(stiffness)):
                entry += axes[i, k] * stiffness[k] * axes[j, k]
            least = 1e-16 * entry + _TINY
            for k in range(j):
                entry -= lower[i, k] * lower[j, k]
            lower[i, j] = entry / lower[j, j] if j < i else math.sqrt(max(entry, least))


@subroutine
def _smooth(axes: Matrix, lower: Matrix, theta: Out[Vector], vector: Out[Vector]) -> None:
    """vector ← Aᵀ (LLᵀ)⁻¹ A vector"""
    for i in range(len(theta)):
        entry = 0.0
        for k in range(len(vector)):
            entry += axes[i, k] * vector[k]
        for k in range(i):
            entry -= lower[i, k] * theta[k]
        theta[i] = entry / lower[i, i]
    for k in range(len(vector)):
        vector[k] = 0.0
    for i in range(len(theta) - 1, -1, -1):
        for k in range(i + 1, len(theta)):
            theta[i] -= lower[k, i] * theta[k]
        theta[i] /= lower[i, i]
        for k in range(len(vector)):
            vector[k] += theta[i] * axes[i, k]


@subroutine
def _descend(
    axes: Matrix,
    curvature: Vector,
    own: Vector,
    strength: float,
    slack: float,
    tolerance: float,
    lower: Out[Matrix],
    theta: Out[Vector],
    room: Out[Matrix],
    point: Out[Vector],
) -> float:
    """Solve a task's stationarity conditions, from a ``point`` and its slack t, which is returned.

    With W the curvature, write b = Aθ + t u where u ⟂ A. The conditions are then

        W (b − own) + u = ν b,      ‖u‖ ‖b‖ = strength,      ν = t strength²/‖b‖⁴.

    For fixed t and ν b, the first is an r × r system that stays regular at the kink, t = 0. The
    second takes a Newton step on 1/‖u‖, which is nearly linear in t.
    """
    m = len(point)
    damping, stiffness, pull, new, drift = room[0], room[1], room[2], room[3], room[4]
    for _ in range(_MOST_STEPS):
        size = force = _TINY
        for k in range(m):
            size += point[k] * point[k]
        # A sine cannot pass 1, whatever the slack of an early step implies.
        t = min(slack, size / strength)
        outward = t * strength / size * (strength / size)
        for k in range(m):
            damping[k] = 1 / (1 + t * curvature[k])
            stiffness[k] = curvature[k] * damping[k]
            new[k] = pull[k] = stiffness[k] * own[k] + damping[k] * outward * point[k]
        _factor(axes, stiffness, lower)
        _smooth(axes, lower, theta, new)
        length = decay = 0.0
        for k in range(m):
            pull[k] -= stiffness[k] * new[k]
            new[k] += t * pull[k]
            drift[k] = stiffness[k] * pull[k]
            force += pull[k] * pull[k]
            length += new[k] * new[k]
        # db/dt and −u · du/dt, with θ following.
        _smooth(axes, lower, theta, drift)
        for k in range(m):
            drift[k] = pull[k] - drift[k]
            decay += stiffness[k] * drift[k] * drift[k]
        decay = decay / force + _TINY
        change = max((math.sqrt(force * length) / strength - 1) / decay, -t)
        stride, slack = change / max(1 + change * decay, 1e-16), t + change
        # The sine ignores b's length, so the best length is that of the loss alone.
        fitted, weight, moved = 0.0, _TINY, 0.0
        for k in range(m):
            new[k] += stride * damping[k] * drift[k]
            fitted += curvature[k] * own[k] * new[k]
            weight += curvature[k] * new[k] * new[k]
        for k in range(m):
            gap = fitted / weight * new[k] - point[k]
            point[k] = fitted / weight * new[k]
            moved += gap * gap
        if not moved > tolerance * tolerance * size:
            break
    return slack


@subroutine
def _loss(curvature: Vector, own: Vector, point: Vector) -> float:
    total = 0.0
    for k in range(len(point)):
        total += curvature[k] * (point[k] - own[k]) * (point[k] - own[k])
    return total / 2


@subroutine
def _sine(axes: Matrix, point: Vector, apart: Out[Vector]) -> float:
    outside, size = 0.0, _TINY
    for k in range(len(point)):
        apart[k] = point[k]
    for i in range(len(axes)):
        along = 0.0
        for k in range(len(point)):
            along += axes[i, k] * point[k]
        for k in range(len(point)):
            apart[k] -= along * axes[i, k]
    for k in range(len(point)):
        outside, size = outside + apart[k] * apart[k], size + point[k] * point[k]
    return math.sqrt(outside / size)


@kernel
def find_minima(
    axes: Stack,
    curvature: Matrix,
    own: Matrix,
    floor: Vector,
    strengths: Vector,
    tolerance: float,
    lower: Out[Matrix],
    theta: Out[Vector],
    room: Out[Matrix],
    values: Out[Vector],
    point: Out[Matrix],
    slack: Out[Vector],
) -> None:
    """The better of each task's fit inside the basis and the minimum reached from its ``point``.

    A ``slack`` of 0 starts from the fit inside, and a negative one from the task's own fit.
    ``lower`` (r, r), ``theta`` (r,) and ``room`` (6, m) are to work in.
    """
    inside = room[5]
    for u in range(len(point)):
        basis, weight, best, at = axes[u], curvature[u], own[u], point[u]
        for k in range(len(at)):
            inside[k] = weight[k] * best[k]
        _factor(basis, weight, lower)
        _smooth(basis, lower, theta, inside)
        loss, t, force, size, own_size = _loss(weight, best, inside), slack[u], 0.0, 0.0, 0.0
        strength = max(strengths[u], 1e-14 * loss + _TINY)
        for k in range(len(at)):
            gradient = weight[k] * (inside[k] - best[k])
            force, size = force + gradient * gradient, size + inside[k] * inside[k]
            own_size += best[k] * best[k]
            at[k] = at[k] if t > 0 else best[k] if t < 0 else inside[k]
        # The kink holds the fit inside as long as ‖gradient‖ ‖b‖ is below the strength.
        leaves = t == 0 and math.sqrt(force * size) > strength
        if t < 0:
            t = _sine(basis, at, room[0]) * own_size / strength
        values[u], slack[u] = floor[u] + loss, 0.0
        if t > 0 or leaves:
            t = _descend(basis, weight, best, strength, t, tolerance, lower, theta, room, at)
            outside = floor[u] + _loss(weight, best, at) + strength * _sine(basis, at, room[0])
            # Just past the kink the two agree to rounding, but only one has the right gradient.
            if t > 0 and outside <= values[u] * (1 + 1e-13):
                values[u], slack[u] = outside, t
        for k in range(0 if slack[u] else len(at)):
            at[k] = inside[k]
