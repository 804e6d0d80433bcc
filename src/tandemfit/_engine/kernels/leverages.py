"""Single rows against their own task's matrices. A task's rows are ``order[start:][:size]``."""

from tandemfit._engine.compiled import (
    Codes,
    Matrix,
    Out,
    Stack,
    Strided,
    Vector,
    kernel,
    subroutine,
)
from tandemfit._engine.lanes import WIDTH, Grid, grid, load, spread, store, total

_INTERPOLATED = 1e-9
"""A row this close to leverage 1 in its task's own least-squares fit has exactly 1."""


@subroutine
def _times(vector: Grid, matrices: Stack, b: int, out: Grid) -> float:
    """out ← vector · matrices[b], for grids of one row. Returns its squared length."""
    square, n = spread(0.0), matrices.shape[1]
    for j in range((matrices.shape[2] + WIDTH - 1) // WIDTH):
        # Two sums, so that neither waits for the other's last addition.
        even = vector[0, 0, n - 1] * load(matrices, b, n - 1, j) if n & 1 else spread(0.0)
        odd = spread(0.0)
        for i in range(0, n - 1, 2):
            even += vector[0, 0, i] * load(matrices, b, i, j)
            odd += vector[0, 0, i + 1] * load(matrices, b, i + 1, j)
        out[0, j] = both = even + odd
        square += both * both
    return total(square)


@kernel
def leave_rows_out(
    x: Strided,
    y: Strided,
    removed: Vector,
    order: Codes,
    starts: Codes,
    sizes: Codes,
    centre: Vector,
    gain: Vector,
    mean_x: Matrix,
    mean_y: Matrix,
    share: Vector,
    dual: Stack,
    targets: Stack,
    inverse: Stack,
    pull: Stack,
    through: Stack,
    errors: Out[Matrix],
    variances: Out[Vector],
) -> None:
    """``posterior.leave_one_out`` for one block and one solution.

    ``dual`` (B, d, k) and ``share`` (B,) write a row as a mix of its task's pseudo-rows, and
    ``inverse`` is L⁻ᵀ.
    """
    d, q, k = x.shape[1], y.shape[1], dual.shape[2]
    tiles = (1 + d + q) // WIDTH + 1
    row, mix, white, fit = grid(1, tiles), grid(1, tiles), grid(1, tiles), grid(1, tiles)
    for b in range(len(sizes)):
        for at in range(sizes[b]):
            i = order[starts[b] + at]
            for j in range(d):
                row[0, 0, j] = (x[i, j] - centre[j]) * gain[j] - mean_x[b, j]
            reach = _times(row, dual, b, mix) + share[b] * share[b]
            mix[0, 0, k] = share[b]
            added = _times(mix, inverse, b, white) - _times(white, through, b, row)
            _times(mix, targets, b, fit)
            _times(white, pull, b, row)
            own = 1 - removed[i] * reach
            inexact = 0.0 if abs(own) < _INTERPOLATED else 1.0
            slack = inexact * own + removed[i] * added
            slack = slack if slack > 1e-60 else 1e-60
            variances[i] = (reach - added) / slack if reach > added else 0.0
            for j in range(q):
                own = y[i, j] - centre[d + j] - mean_y[b, j] - fit[0, 0, j]
                errors[i, j] = (inexact * own + row[0, 0, j]) / slack


@kernel
def remove_seen(
    loaded: Stack, white: Stack, block_task: Codes, vectors: Out[Stack], own: Out[Vector]
) -> None:
    """For rows v of ``vectors`` (1, n, m), with Ωv in ``loaded`` and s = WΩv: v ← v − Wᵀs.

    ``own`` is vᵀΩv − sᵀs, the variance that the task's rows leave, given the shared part.
    """
    tiles = (white.shape[2] - 1) // WIDTH + 1
    for row in range(len(own)):
        b, terms = block_task[row], spread(0.0)
        for j in range(tiles):
            terms += load(vectors, 0, row, j) * load(loaded, 0, row, j)
        left = total(terms)
        for i in range(white.shape[1]):
            terms = spread(0.0)
            for j in range(tiles):
                terms += load(white, b, i, j) * load(loaded, 0, row, j)
            seen = total(terms)
            left -= seen * seen
            for j in range(tiles):
                store(vectors, 0, row, j, load(vectors, 0, row, j) - seen * load(white, b, i, j))
        own[row] = left if left > 0 else 0.0
