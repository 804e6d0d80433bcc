"""From rows to each task's means and cross-products, or to its contrasts."""

import math

from tandemfit._engine.compiled import (
    Codes,
    Flags,
    Matrix,
    Out,
    Stack,
    Strided,
    Vector,
    kernel,
    subroutine,
)
from tandemfit._engine.lanes import WIDTH, Grid, grid, prefetch

_PANEL = 64
"""Rows that are gathered before they are multiplied."""
_TILE = 6
_AHEAD = 6
"""Rows are fetched this far ahead of their use, since a task's may lie anywhere in memory."""


@subroutine
def _add_products(panel: Grid, n: int, d: int, sums: Grid) -> None:
    """Add the upper triangle of panelᵀ panel in tiles of 6 × 8; past row d, only its diagonal.

    Six sums are as many as fit in the sixteen half-width registers of AVX2.
    """
    for j in range(panel.columns):
        for i in range(0, WIDTH * (j + 1), _TILE):
            if d < i <= WIDTH * j - _TILE:
                continue
            s0, s1, s2 = sums[i, j], sums[i + 1, j], sums[i + 2, j]
            s3, s4, s5 = sums[i + 3, j], sums[i + 4, j], sums[i + 5, j]
            for r in range(n):
                right = panel[r, j]
                s0 += panel[r, 0, i] * right
                s1 += panel[r, 0, i + 1] * right
                s2 += panel[r, 0, i + 2] * right
                s3 += panel[r, 0, i + 3] * right
                s4 += panel[r, 0, i + 4] * right
                s5 += panel[r, 0, i + 5] * right
            sums[i, j], sums[i + 1, j], sums[i + 2, j] = s0, s1, s2
            sums[i + 3, j], sums[i + 4, j], sums[i + 5, j] = s3, s4, s5


@kernel
def summarize_tasks(
    x: Strided,
    y: Strided,
    weight: Vector,
    order: Codes,
    sizes: Codes,
    is_tall: Flags,
    total: Out[Vector],
    mean: Out[Matrix],
    products: Out[Stack],
    squares: Out[Matrix],
    values: Out[Matrix],
) -> None:
    """Fill in the statistics of consecutive tasks, whose rows are ``order``, one after another.

    An empty ``weight`` is one for each row. The tall tasks fill ``products`` and ``squares`` in
    turn, and the others' rows fill ``values``, unless that is empty.
    """
    d, q = x.shape[1], y.shape[1]
    tiles = (d + q) // WIDTH + 1
    origin = _PANEL if len(products) else 1
    panel = grid(origin + 1, tiles)
    sums = grid(WIDTH * tiles + _TILE if len(products) else 1, tiles)
    stop = slot = kept = 0
    for task in range(len(sizes)):
        start, stop = stop, stop + sizes[task]
        tall = is_tall[task]
        for i in range(sums.rows if tall else 1):
            for j in range(i // WIDTH, sums.columns):
                sums[i, j] = 0.0
        # Measuring from one of the task's own rows keeps the digits of features far from zero,
        # and makes a constant column exactly zero. The heaviest row cannot lie far out.
        heaviest = start
        for at in range(start, stop if len(weight) else start):
            if weight[order[at]] > weight[order[heaviest]]:
                heaviest = at
        n = 0
        for at in range(start - 1, stop if sizes[task] else start - 1):
            row = order[heaviest if at < start else at]
            if at + _AHEAD < len(order):
                for j in range(0, d, WIDTH):
                    prefetch(x, order[at + _AHEAD], j)
                prefetch(y, order[at + _AHEAD], 0)
            # With a column of ones before the rows, the products hold their sums too.
            place = origin if at < start else n
            for j in range(d):
                panel[place, 0, 1 + j] = x[row, j]
            for j in range(q):
                panel[place, 0, 1 + d + j] = y[row, j]
            if at < start:
                continue
            panel[n, 0, 0] = 1.0
            own = weight[row] if len(weight) else 1.0
            if tall:
                length = math.sqrt(own)
                for j in range(panel.columns):
                    panel[n, j] = length * (panel[n, j] - panel[origin, j])
                n += 1
                if n == origin or at == stop - 1:
                    _add_products(panel, n, d, sums)
                    n = 0
            else:
                for j in range(d + q if len(values) else 0):
                    values[kept, j] = panel[n, 0, 1 + j]
                for j in range(panel.columns):
                    sums[0, j] += own * (panel[n, j] - panel[origin, j])
                kept += 1
        total[task] = sums[0, 0, 0]
        share = 1 / sums[0, 0, 0] if sums[0, 0, 0] > 0 else 0.0
        for j in range(d + q):
            mean[task, j] = panel[origin, 0, 1 + j] + share * sums[0, 0, 1 + j] if share else 0.0
        if tall:
            for i in range(d):
                offset = share * sums[0, 0, 1 + i]
                for j in range(i):
                    products[slot, i, j] = products[slot, j, i]
                for j in range(d + q - i):
                    at = 1 + i + j
                    products[slot, i, i + j] = sums[1 + i, 0, at] - offset * sums[0, 0, at]
            for j in range(q):
                at = 1 + d + j
                squares[slot, j] = sums[at, 0, at] - share * sums[0, 0, at] * sums[0, 0, at]
            slot += 1


@kernel
def contrast_rows(
    values: Matrix,
    weight: Vector,
    order: Codes,
    starts: Codes,
    sizes: Codes,
    gain: Vector,
    running: Out[Vector],
    x: Out[Stack],
    y: Out[Stack],
) -> None:
    """Each row's gap from the mean of the rows before it: n − 1 contrasts with the same scatter."""
    d = len(gain)
    for b in range(len(sizes)):
        first = order[starts[b]]
        before = weight[first]
        for j in range(len(running)):
            running[j] = 0
        for i in range(sizes[b] - 1):
            row = order[starts[b] + i + 1]
            share = weight[row] / (before + weight[row])
            length = math.sqrt(before * share)
            before += weight[row]
            for j in range(d):
                gap = values[row, j] - values[first, j]
                x[b, i, j] = length * gain[j] * (gap - running[j])
                running[j] += share * (gap - running[j])
            for j in range(y.shape[2]):
                gap = values[row, d + j] - values[first, d + j]
                y[b, i, j] = length * (gap - running[d + j])
                running[d + j] += share * (gap - running[d + j])
