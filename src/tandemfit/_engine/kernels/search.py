"""The small sums of a step of tuning, which as array operations would be all overhead.

The first axis counts G problems: one, or the ``share_within`` groups that are tuned at once.
"""

import math

from tandemfit._engine.compiled import Matrix, Out, Stack, Vector, kernel, subroutine

SHRINK_AT_MOST = 0.03
GROW_AT_MOST = 300.0
_SWEEPS = 500
_FINER = 16
"""Each gap between two trials is searched in so many steps."""


@subroutine
def _deviance(variance: float, eigen: Matrix, cross: Stack, sums: Matrix, g: int) -> float:
    q = cross.shape[1]
    volume, product, value = sums[g, 2 * q], 1.0, 0.0
    for i in range(eigen.shape[1]):
        # A logarithm costs more than all the rest, so one serves many factors.
        product *= 1 + variance * eigen[g, i]
        if product > 1e100:
            volume, product = volume + math.log(product), 1.0
    volume += math.log(product)
    for j in range(q):
        explained = 0.0
        for i in range(eigen.shape[1]):
            explained += cross[g, j, i] * cross[g, j, i] / (1 + variance * eigen[g, i])
        left, floor, dof = sums[g, j] - variance * explained, sums[g, q + j], sums[g, 2 * q + 1]
        squares = (left if left > 0 else 0.0) + floor
        if floor > 0:
            value += volume + (squares if dof < 0 else dof * math.log(squares))
    return value


@kernel
def choose_variances(
    eigen: Matrix, cross: Stack, sums: Matrix, trials: Vector, given: float, found: Out[Matrix]
) -> None:
    """The shared variance and its deviance (G, 2): the ``given``, or if that is negative the best.

    A row of ``sums`` has each target's energy, each one's floor, the log-determinant, the degrees
    of freedom (negative if the noise is known) and the unit of the geometric ``trials``.
    """
    for g in range(len(eigen)):
        dof, unit = sums[g, -2], sums[g, -1]
        variance = given if given > 0 else 0.0
        if given < 0 and eigen.shape[1]:
            best, least, first = 0, math.inf, 0.0
            for at in range(len(trials)):
                value = _deviance(trials[at] / unit, eigen, cross, sums, g)
                first = first if at else value
                if value < least:
                    best, least = at, value
            # Where the data cannot tell, rounding must not choose.
            if least <= first - 1e-7 * math.sqrt(dof if dof > 1 else 1.0):
                variance = trials[best] / unit
            if variance and best < len(trials) - 1:
                ratio, way = (trials[1] / trials[0]) ** (1 / _FINER), 1.0
                ahead = _deviance(variance * ratio, eigen, cross, sums, g)
                behind = _deviance(variance / ratio, eigen, cross, sums, g)
                if behind < ahead:
                    ahead, behind, way = behind, ahead, -1.0
                for _ in range(_FINER - 1):
                    if ahead < least:
                        variance, behind, least = variance * ratio**way, least, ahead
                        ahead = _deviance(variance * ratio**way, eigen, cross, sums, g)
                if ahead >= least and behind + ahead > 2 * least:
                    variance *= ratio ** (way * (behind - ahead) / (behind + ahead - 2 * least) / 2)
        found[g, 0], found[g, 1] = variance, _deviance(variance, eigen, cross, sums, g)


@kernel
def scoring_moves(
    scores: Stack,
    fisher: Stack,
    bend: Matrix,
    logs: Matrix,
    bounds: Stack,
    n_targets: float,
    n_rows: Vector,
    hessian: Out[Matrix],
    moves: Out[Stack],
    gains: Out[Matrix],
) -> None:
    """Lower gᵀs + sᵀHs/2 inside a box, by exact moves of one relative change s at a time.

    ``scores`` (G, 3, p) are the trace, the energy and the whole trace, and ``bend`` (p, p) is the
    Hessian of a hyperprior that is quadratic in the ``logs``. The first three rows of ``moves``
    (G, 8, p) get s and the limits on the logarithms' change; the others are room to work in, as is
    ``hessian``. ``gains`` (G, 2) gets −gᵀs and the relative change of the noise.
    """
    p = logs.shape[1]
    step, low, high, lowest, highest, gradient, size, left = 0, 1, 2, 3, 4, 5, 6, 7
    for g in range(len(logs)):
        # The shared part absorbs a share of each variance's information; so does profiled noise.
        taken, rows = 0.0, n_rows[g]
        for i in range(p):
            share = scores[g, 0, i] / (scores[g, 2, i] + 1e-300)
            moves[g, left, i] = math.sqrt(max(min(share, 1.0), 0.0))
            taken, rows = taken + scores[g, 0, i], rows - scores[g, 2, i]
        rows = max(max(rows + taken, taken), 1e-9)
        for i in range(p):
            slope, own = n_targets * scores[g, 0, i] - scores[g, 1, i], 0.0
            for j in range(p):
                entry = n_targets * fisher[g, i, j] * moves[g, left, i] * moves[g, left, j]
                own = entry + bend[i, j] if i == j else own
                entry -= n_targets / rows * scores[g, 0, i] * scores[g, 0, j]
                hessian[i, j], slope = entry + bend[i, j], slope + bend[i, j] * logs[g, j]
            moves[g, step, i], moves[g, gradient, i], moves[g, size, i] = 0.0, slope, own
            # A variance too small to matter yet may grow by any factor: the likelihood is linear.
            room = math.log(GROW_AT_MOST / math.sqrt(min(max(own, 1e-24), 1.0)))
            moves[g, low, i] = max(bounds[g, 0, i] - logs[g, i], math.log(SHRINK_AT_MOST))
            moves[g, high, i] = min(bounds[g, 1, i] - logs[g, i], room)
            moves[g, lowest, i] = math.expm1(moves[g, low, i])
            moves[g, highest, i] = math.expm1(moves[g, high, i])
        for _ in range(_SWEEPS):
            moved = reach = 0.0
            for i in range(p):
                # A small share of its own curvature keeps a flat direction finite.
                own, old = moves[g, size, i], moves[g, step, i]
                if own > 1e-24 and moves[g, lowest, i] < moves[g, highest, i]:
                    slope = moves[g, gradient, i] + 1e-4 * own * old
                    for j in range(p):
                        slope += hessian[i, j] * moves[g, step, j]
                    new = old - slope / (abs(hessian[i, i]) + 1e-4 * own)
                    new = min(max(new, moves[g, lowest, i]), moves[g, highest, i])
                    moved, reach = moved + own * (new - old) * (new - old), reach + own * new * new
                    moves[g, step, i] = new
            if moved <= 1e-10 * reach:
                break
        gain = noise = 0.0
        for i in range(p):
            gain -= moves[g, gradient, i] * moves[g, step, i]
            noise -= scores[g, 0, i] * moves[g, step, i] / rows
        gains[g, 0], gains[g, 1] = gain, min(max(noise, SHRINK_AT_MOST - 1), 0.0)
