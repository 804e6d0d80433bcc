"""The compiled inner loop of step 1: each task's best point outside the subspace."""

import math

from tandemfit._engine.compiled import Codes, Matrix, Out, Stack, Vector, kernel, subroutine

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


@kernel
def descend(
    free: Codes,
    axes: Stack,
    curvature: Matrix,
    own: Matrix,
    strength: Vector,
    tolerance: float,
    lower: Out[Matrix],
    theta: Out[Vector],
    room: Out[Matrix],
    point: Out[Matrix],
    slack: Out[Vector],
) -> None:
    """Solve the ``free`` tasks' stationarity conditions, for the point and its slack t.

    With W the curvature, write b = Aθ + t u where u ⟂ A. The conditions are then

        W (b − own) + u = ν b,      ‖u‖ ‖b‖ = strength,      ν = t strength²/‖b‖⁴.

    For fixed t and ν b, the first is an r × r system that stays regular at the kink, t = 0. The
    second takes a Newton step on 1/‖u‖, which is nearly linear in t. ``lower`` (r, r), ``theta``
    (r,) and ``room`` (5, m) are to work in.
    """
    m = point.shape[1]
    damping, stiffness, pull, new, drift = room[0], room[1], room[2], room[3], room[4]
    for u in free:
        for _ in range(_MOST_STEPS):
            size = force = _TINY
            for k in range(m):
                size += point[u, k] * point[u, k]
            # A sine cannot pass 1, whatever the slack of an early step implies.
            t = min(slack[u], size / strength[u])
            outward = t * strength[u] / size * (strength[u] / size)
            for k in range(m):
                damping[k] = 1 / (1 + t * curvature[u, k])
                stiffness[k] = curvature[u, k] * damping[k]
                new[k] = pull[k] = stiffness[k] * own[u, k] + damping[k] * outward * point[u, k]
            _factor(axes[u], stiffness, lower)
            _smooth(axes[u], lower, theta, new)
            length = decay = 0.0
            for k in range(m):
                pull[k] -= stiffness[k] * new[k]
                new[k] += t * pull[k]
                drift[k] = stiffness[k] * pull[k]
                force += pull[k] * pull[k]
                length += new[k] * new[k]
            # db/dt and −u · du/dt, with θ following.
            _smooth(axes[u], lower, theta, drift)
            for k in range(m):
                drift[k] = pull[k] - drift[k]
                decay += stiffness[k] * drift[k] * drift[k]
            decay = decay / force + _TINY
            change = max((math.sqrt(force * length) / strength[u] - 1) / decay, -t)
            stride, slack[u] = change / max(1 + change * decay, 1e-16), t + change
            # The sine ignores b's length, so the best length is that of the loss alone.
            fitted, weight, moved = 0.0, _TINY, 0.0
            for k in range(m):
                new[k] += stride * damping[k] * drift[k]
                fitted += curvature[u, k] * own[u, k] * new[k]
                weight += curvature[u, k] * new[k] * new[k]
            for k in range(m):
                gap = fitted / weight * new[k] - point[u, k]
                point[u, k] = fitted / weight * new[k]
                moved += gap * gap
            if not moved > tolerance * tolerance * size:
                break
