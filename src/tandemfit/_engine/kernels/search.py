"""The small sums of a step of tuning, which as array operations would be all overhead."""

import math

from tandemfit._engine.compiled import Matrix, Out, Vector, kernel

_SWEEPS = 500


@kernel
def deviances(
    variances: Vector,
    eigen: Vector,
    cross: Matrix,
    energy: Vector,
    floor: Vector,
    logdet: float,
    dof: float,
    known_noise: bool,
    values: Out[Vector],
) -> int:
    """The deviance at each shared variance. Returns the place of the first lowest."""
    best = 0
    for at in range(len(variances)):
        variance, volume, product = variances[at], logdet, 1.0
        for i in range(len(eigen)):
            # A logarithm costs more than all the rest, so one serves many factors.
            product *= 1 + variance * eigen[i]
            if product > 1e100:
                volume, product = volume + math.log(product), 1.0
        volume += math.log(product)
        values[at] = 0.0
        for j in range(len(floor)):
            explained = 0.0
            for i in range(len(eigen)):
                explained += cross[j, i] * cross[j, i] / (1 + variance * eigen[i])
            left = energy[j] - variance * explained
            squares = (left if left > 0 else 0.0) + floor[j]
            if floor[j] > 0:
                values[at] += volume + (squares if known_noise else dof * math.log(squares))
        if values[at] < values[best]:
            best = at
    return best


@kernel
def descend_in_box(
    gradient: Vector, hessian: Matrix, size: Vector, low: Vector, high: Vector, step: Out[Vector]
) -> None:
    """Lower gᵀs + sᵀHs/2 inside the box, from ``step``, by exact moves of one entry at a time.

    ``size`` is each entry's natural curvature. A small share of it is added to keep flat
    directions finite, and an entry that has none stays where it is.
    """
    for _ in range(_SWEEPS):
        moved = reach = 0.0
        for i in range(len(step)):
            if size[i] > 1e-24 and low[i] < high[i]:
                slope = gradient[i] + 1e-4 * size[i] * step[i]
                for j in range(len(step)):
                    slope += hessian[i, j] * step[j]
                new = step[i] - slope / (abs(hessian[i, i]) + 1e-4 * size[i])
                new = low[i] if new < low[i] else high[i] if new > high[i] else new
                moved += size[i] * (new - step[i]) * (new - step[i])
                reach += size[i] * new * new
                step[i] = new
        if moved <= 1e-10 * reach:
            break
