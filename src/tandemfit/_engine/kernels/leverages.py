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
from tandemfit._engine.lanes import WIDTH, Grid, Lanes, grid, load, spread, store, total

_INTERPOLATED = 1e-9
"""A row this close to leverage 1 in its task's own least-squares fit has exactly 1."""


@subroutine
def _times(vectors: Grid, matrices: Stack, b: int, out: Grid) -> Lanes:
    """out ← matrices[b]ᵀ vectors, for grids of one column. Returns the squared lengths."""
    square, last = spread(0.0), matrices.shape[2] - 1
    for j in range(0, last + 1, 4):
        second, third, fourth = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        s = t = u = v = spread(0.0)
        for i in range(matrices.shape[1]):
            entry = vectors[i, 0]
            s += entry * matrices[b, i, j]
            t += entry * matrices[b, i, second]
            u += entry * matrices[b, i, third]
            v += entry * matrices[b, i, fourth]
        out[j, 0], out[second, 0], out[third, 0], out[fourth, 0] = s, t, u, v
    for j in range(last + 1):
        square += out[j, 0] * out[j, 0]
    return square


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
    pivots: Matrix,
    below: Stack,
    pull: Stack,
    through: Stack,
    errors: Out[Matrix],
    variances: Out[Vector],
) -> None:
    """``posterior.leave_one_out`` for one block and one solution, eight rows at a time.

    ``dual`` (B, d, k) and ``share`` (B,) write a row as a mix of its task's pseudo-rows.
    ``pivots`` and ``below`` are L⁻¹, as in ``Whitened``.
    """
    d, q, k = x.shape[1], y.shape[1], dual.shape[2]
    n = 2 + d + q
    row, mix, white, fit, sizes_of = grid(n, 1), grid(n, 1), grid(n, 1), grid(n, 1), grid(2, 1)
    for b in range(len(sizes)):
        for first in range(starts[b], starts[b] + sizes[b], WIDTH):
            lanes = min(WIDTH, starts[b] + sizes[b] - first)
            for lane in range(WIDTH):
                i = order[first + min(lane, lanes - 1)]
                for j in range(d):
                    row[j, 0, lane] = x[i, j]
            for j in range(d):
                row[j, 0] = (row[j, 0] - centre[j]) * gain[j] - mean_x[b, j]
            sizes_of[0, 0] = _times(row, dual, b, mix) + share[b] * share[b]
            mix[k, 0] = share[b]
            square, skipped = spread(0.0), k + 1 - below.shape[1]
            for i in range(k + 1):
                entry = pivots[b, i] * mix[i, 0]
                for j in range(i if i >= skipped else 0):
                    entry += below[b, i - skipped, j] * mix[j, 0]
                white[i, 0] = entry
                square += entry * entry
            sizes_of[1, 0] = square - _times(white, through, b, fit)
            _times(mix, targets, b, fit)
            _times(white, pull, b, mix)
            for lane in range(lanes):
                i, reach, added = order[first + lane], sizes_of[0, 0, lane], sizes_of[1, 0, lane]
                own = 1 - removed[i] * reach
                inexact = 0.0 if abs(own) < _INTERPOLATED else 1.0
                slack = inexact * own + removed[i] * added
                slack = slack if slack > 1e-60 else 1e-60
                variances[i] = (reach - added) / slack if reach > added else 0.0
                for j in range(q):
                    own = y[i, j] - centre[d + j] - mean_y[b, j] - fit[j, 0, lane]
                    errors[i, j] = (inexact * own + mix[j, 0, lane]) / slack


@kernel
def sum_in_sample(
    eigen: Matrix,
    weight: Vector,
    count: Vector,
    pivots: Matrix,
    below: Stack,
    residual: Stack,
    through: Stack,
    sums: Out[Matrix],
) -> None:
    """Each task's slack and degrees of freedom, then its pseudo-rows' squared errors: (B, 2 + q).

    On the pseudo-rows, I − hat = L⁻ᵀ(I − YYᵀ)L⁻¹ with Y in ``through``. Taking the complement
    directly keeps its digits when a task is nearly interpolated. The degrees of freedom are
    Satterthwaite's, with the squared pivots standing in for the eigenvalues of I − hat.
    """
    n, skipped = pivots.shape[1], pivots.shape[1] - below.shape[1]
    for b in range(len(sums)):
        free, slack, kept, kept_squares, seen = count[b], 0.0, 0.0, 0.0, spread(0.0)
        for j in range(sums.shape[1]):
            sums[b, j] = 0.0
        for i in range(n):
            pivot, first = pivots[b, i], max(i + 1, skipped)
            for j in range(residual.shape[2]):
                error = pivot * residual[b, i, j]
                for row in range(first, n):
                    error += below[b, row - skipped, i] * residual[b, row, j]
                sums[b, 2 + j] += error * error
            if (eigen[b, i] if i < n - 1 else weight[b]) > 0:
                square = pivot * pivot
                free, kept, kept_squares = free - 1, kept + square, kept_squares + square * square
                for row in range(first, n):
                    slack += below[b, row - skipped, i] * below[b, row - skipped, i]
                for j in range((through.shape[2] + WIDTH - 1) // WIDTH):
                    entries = pivot * load(through, b, i, j)
                    for row in range(first, n):
                        entries += below[b, row - skipped, i] * load(through, b, row, j)
                    seen += entries * entries
        sums[b, 0], free = free + (kept + slack - total(seen)), max(free, 0.0)
        sums[b, 1] = (free + kept) * (free + kept) / max(free + kept_squares, 1e-300)


@kernel
def remove_seen(
    loaded: Stack,
    white: Stack,
    block_task: Codes,
    vectors: Stack,
    unseen: Out[Stack],
    own: Out[Vector],
) -> None:
    """For rows v of ``vectors`` (1, n, m), with Ωv in ``loaded`` and s = WΩv: v − Wᵀs.

    ``own`` is vᵀΩv − sᵀs, the variance that the task's rows leave, given the shared part.
    """
    pair = grid(2, (white.shape[2] - 1) // WIDTH + 1)
    for row in range(len(own)):
        b, terms = block_task[row], spread(0.0)
        for j in range(pair.columns):
            pair[0, j], pair[1, j] = load(vectors, 0, row, j), load(loaded, 0, row, j)
            terms += pair[0, j] * pair[1, j]
        left = total(terms)
        for i in range(white.shape[1]):
            terms = spread(0.0)
            for j in range(pair.columns):
                terms += load(white, b, i, j) * pair[1, j]
            seen = total(terms)
            left -= seen * seen
            for j in range(pair.columns):
                pair[0, j] -= seen * load(white, b, i, j)
        for j in range(pair.columns):
            store(unseen, 0, row, j, pair[0, j])
        own[row] = left if left > 0 else 0.0
