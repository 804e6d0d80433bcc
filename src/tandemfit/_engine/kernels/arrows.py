"""A task under an isotropic prior, where I + ZΩZᵀ is diagonal but for the mean's row and column."""

import math

from tandemfit._engine.compiled import Matrix, Out, Stack, Vector, kernel


@kernel
def whiten_arrows(
    design: Stack,
    response: Stack,
    eigen: Matrix,
    weight: Vector,
    mean_x: Matrix,
    slope: Vector,
    intercept: Vector,
    apart: Out[Vector],
    pivots: Out[Matrix],
    explained: Out[Matrix],
    white: Out[Stack],
    white_response: Out[Stack],
) -> None:
    """L⁻¹ scales each direction, and takes from the mean row what the directions explain.

    That row is built from the mean's parts along the directions and ``apart`` from them, because
    computing it from L⁻¹ would cancel to rounding.
    """
    k, d, q = eigen.shape[1], mean_x.shape[1], response.shape[2]
    for b in range(len(design)):
        size = unexplained = outside = 0.0
        for j in range(d):
            apart[j], white[b, k, 1 + j] = mean_x[b, j], 0.0
            size += mean_x[b, j] * mean_x[b, j]
        for i in range(k):
            signal = slope[b] * eigen[b, i]
            pivots[b, i] = pivot = 1 / math.sqrt(1 + signal)
            along = white[b, i, 0] = 0.0
            for j in range(d):
                along += design[b, i, 1 + j] * mean_x[b, j]
                white[b, i, 1 + j] = pivot * design[b, i, 1 + j]
            along = along / eigen[b, i] if eigen[b, i] > 0 else 0.0
            left = along * pivot * pivot
            for j in range(d):
                apart[j] -= along * design[b, i, 1 + j]
                white[b, k, 1 + j] += left * design[b, i, 1 + j]
            unexplained += left * along * eigen[b, i]
            explained[b, i] = left * signal
        for j in range(d):
            outside += apart[j] * apart[j]
        # What rounding leaves of a mean inside the span would be magnified by a tiny penalty.
        real = 0.0 if outside < 1e-22 * size else 1.0
        level = design[b, k, 0] * design[b, k, 0] * intercept[b]
        variance = 1 + level + weight[b] * slope[b] * (unexplained + real * outside)
        pivots[b, k] = 1 / math.sqrt(variance)
        length = math.sqrt(weight[b] / variance)
        white[b, k, 0] = design[b, k, 0] * pivots[b, k]
        for j in range(d):
            white[b, k, 1 + j] = length * (white[b, k, 1 + j] + real * apart[j])
        for j in range(q):
            white_response[b, k, j] = pivots[b, k] * response[b, k, j]
        for i in range(k):
            explained[b, i] *= length
            for j in range(q):
                white_response[b, i, j] = pivots[b, i] * response[b, i, j]
                white_response[b, k, j] -= explained[b, i] * response[b, i, j]


@kernel
def arrow_scores(
    white: Stack,
    through: Stack,
    residual: Stack,
    slope: Vector,
    intercept: Vector,
    sums: Out[Matrix],
) -> None:
    """Add the slope's and the intercept's terms to the rows of ``sums`` (5, 2).

    The rows are: what the shared part absorbs of the trace, the energy, the whole trace, and the
    Fisher matrix. W Ω_slope Wᵀ is an arrow too: a diagonal, and the mean's border.
    """
    k = white.shape[1] - 1
    for b in range(len(white)):
        for i in range(k + 1):
            own = border = absorbed = passed = energy = shared = 0.0
            for j in range(white.shape[2] - 1):
                own += white[b, i, 1 + j] * white[b, i, 1 + j]
                border += white[b, i, 1 + j] * white[b, k, 1 + j]
            for j in range(through.shape[2]):
                absorbed += through[b, i, j] * through[b, i, j]
                passed += through[b, i, j] * through[b, k, j]
            for j in range(residual.shape[2]):
                energy += residual[b, i, j] * residual[b, i, j]
                shared += residual[b, i, j] * residual[b, k, j]
            own, border = slope[b] * own, slope[b] * border if i < k else 0.0
            corner = intercept[b] * white[b, i, 0] * white[b, i, 0]
            sums[0, 0] += own * absorbed + 2 * border * passed
            sums[0, 1] += corner * absorbed
            sums[1, 0] += own * energy + 2 * border * shared
            sums[1, 1] += corner * energy
            sums[2, 0] += own
            sums[2, 1] += corner
            sums[3, 0] += own * own + 2 * border * border
            sums[3, 1] += own * corner
            sums[4, 1] += corner * corner
    sums[4, 0] = sums[3, 1]
