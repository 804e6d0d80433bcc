"""A task under an isotropic prior, where I + ZΩZᵀ is diagonal but for the mean's row and column."""

import math

from tandemfit._engine.compiled import Codes, Matrix, Out, Stack, kernel
from tandemfit._engine.lanes import WIDTH, grid, load, spread, store, total


@kernel
def whiten_arrows(
    design: Stack,
    response: Stack,
    eigen: Matrix,
    variances: Matrix,
    pivots: Out[Matrix],
    last_row: Out[Matrix],
    white: Out[Stack],
    white_response: Out[Stack],
) -> None:
    """L⁻¹ scales each direction, and takes from the mean row what the directions explain.

    That row is built from the mean's parts along the directions and apart from them, because
    computing it from L⁻¹ would cancel to rounding. ``variances`` (2, B) are the slopes' and the
    intercept's.
    """
    k, tiles = eigen.shape[1], (design.shape[2] - 1) // WIDTH + 1
    rows, apart, kept = grid(2, tiles), 0, 1
    for b in range(len(design)):
        slope, level = variances[0, b], design[b, k, 0]
        for j in range(tiles):
            rows[apart, j], rows[kept, j] = load(design, b, k, j), 0.0
        rows[apart, 0, 0] = unexplained = 0.0
        size = outside = spread(0.0)
        for j in range(tiles):
            size += rows[apart, j] * rows[apart, j]
        for i in range(k):
            signal, terms = slope * eigen[b, i], spread(0.0)
            pivots[b, i] = pivot = 1 / math.sqrt(1 + signal)
            for j in range(tiles):
                terms += load(design, b, i, j) * load(design, b, k, j)
            along = total(terms) / eigen[b, i] if eigen[b, i] > 0 else 0.0
            left = along * pivot * pivot
            for j in range(tiles):
                direction = load(design, b, i, j)
                store(white, b, i, j, pivot * direction)
                rows[apart, j] -= along * direction
                rows[kept, j] += left * direction
            unexplained += left * along * eigen[b, i]
            last_row[b, i] = -left * signal
        for j in range(tiles):
            outside += rows[apart, j] * rows[apart, j]
        # What rounding leaves of a mean inside the span would be magnified by a tiny penalty.
        real = 0.0 if total(outside) < 1e-22 * total(size) else 1.0
        unexplained += real * total(outside)
        last = 1 / math.sqrt(1 + level * level * variances[1, b] + slope * unexplained)
        pivots[b, k], last_row[b, k], rows[kept, 0, 0] = last, last, level
        for j in range(tiles):
            store(white, b, k, j, last * (rows[kept, j] + real * rows[apart, j]))
        for i in range(k):
            last_row[b, i] *= last
        for j in range(response.shape[2]):
            mean = last * response[b, k, j]
            for i in range(k):
                white_response[b, i, j] = pivots[b, i] * response[b, i, j]
                mean += last_row[b, i] * response[b, i, j]
            white_response[b, k, j] = mean


@kernel
def arrow_scores(
    white: Stack, through: Stack, residual: Stack, variances: Matrix, part: Codes, sums: Out[Matrix]
) -> None:
    """The slope's and the intercept's trace, energy and whole trace, then Fisher's matrix.

    Each task adds to the row of its ``part``.
    W Ω_slope Wᵀ is an arrow too: a diagonal, and the mean's border.
    """
    k, slopes = white.shape[1] - 1, grid(1, (white.shape[2] - 1) // WIDTH + 1)
    for j in range(1, white.shape[2]):
        slopes[0, 0, j] = 1.0
    absorbed = energy = last_absorbed = last_energy = spread(0.0)
    whole = squares = mixed = 0.0
    for b in range(len(white)):
        level, at = white[b, k, 0], part[b]
        corner = variances[1, b] * level * level
        for i in range(k + 1):
            square = cross = spread(0.0)
            for j in range(slopes.columns):
                row = load(white, b, i, j) * slopes[0, j]
                square += row * row
                cross += row * load(white, b, k, j)
            own, last = variances[0, b] * total(square), corner if i == k else 0.0
            border = 0.0 if i == k else 2 * variances[0, b] * total(cross)
            for j in range((through.shape[2] - 1) // WIDTH + 1):
                row = load(through, b, i, j)
                absorbed += row * (own * row + border * load(through, b, k, j))
                last_absorbed += last * row * row
            for j in range((residual.shape[2] - 1) // WIDTH + 1):
                row = load(residual, b, i, j)
                energy += row * (own * row + border * load(residual, b, k, j))
                last_energy += last * row * row
            whole += own
            squares += own * own + border * border / 2
            mixed += own * last
        sums[at, 1] += corner
        sums[at, 5] += corner
        sums[at, 9] += corner * corner
        if b == len(white) - 1 or part[b + 1] != at:
            sums[at, 0] += whole - total(absorbed)
            sums[at, 1] -= total(last_absorbed)
            sums[at, 2] += total(energy)
            sums[at, 3] += total(last_energy)
            sums[at, 4] += whole
            sums[at, 6] += squares
            sums[at, 7] = sums[at, 8] = sums[at, 7] + mixed
            absorbed = energy = last_absorbed = last_energy = spread(0.0)
            whole = squares = mixed = 0.0
