"""Grow one regression tree on binned features, always splitting the leaf that gains most.

A leaf's histogram has the sums of the gradients and of the curvatures in each *slot*, which is a
feature's bin. A row lists only the slots that are not their feature's commonest, whose sums follow
from the leaf's totals; so labels and flags cost next to nothing. Of two children only the smaller
is summed, and the other is what is left of their parent.
"""

import numpy as np

from tandemfit._engine.compiled import (
    ByteMatrix,
    Bytes,
    Codes,
    Matrix,
    Out,
    Slots,
    Vector,
    kernel,
    subroutine,
)
from tandemfit._engine.lanes import add_pair, prefetch_entry

_AHEAD = 12
"""Rows. A leaf's lie scattered, and in a large table each would be waited for."""


@subroutine
def _uniform(state: Codes) -> float:
    """Knuth's linear congruential generator."""
    state[0] = state[0] * 6364136223846793005 + 1442695040888963407
    return float((state[0] >> 33) & 0xFFFFFF) / 0x1000000


@subroutine
def _fill(
    sums: Vector, rows: Codes, pointers: Codes, slots: Slots, gradient: Vector, curvature: Vector
) -> None:
    """The last pair of ``sums`` gets the totals."""
    for i in range(len(sums)):
        sums[i] = 0.0
    total_g = total_h = 0.0
    for j in range(len(rows)):
        if j + 2 * _AHEAD < len(rows):
            far, near = rows[np.uintp(j + 2 * _AHEAD)], np.uintp(rows[np.uintp(j + _AHEAD)])
            prefetch_entry(pointers, far)
            prefetch_entry(gradient, far)
            prefetch_entry(curvature, far)
            for line in range(3):
                prefetch_entry(slots, pointers[near] + 16 * line)
        row = np.uintp(rows[j])
        g, h = gradient[row], curvature[row]
        total_g += g
        total_h += h
        for i in range(np.uintp(pointers[row]), np.uintp(pointers[row + np.uintp(1)])):
            add_pair(sums, slots[i], g, h)
    sums[len(sums) - 2], sums[len(sums) - 1] = total_g, total_h


@subroutine
def _best_split(
    sums: Vector,
    starts: Codes,
    commonest: Codes,
    least: float,
    penalty: float,
    share: float,
    exact: bool,
    state: Codes,
) -> tuple[float, int, int]:
    """The gain, the feature and the last bin on the left. Each side needs ``least`` curvature."""
    total_g, total_h = sums[len(sums) - 2], sums[len(sums) - 1]
    before = total_g * total_g / (total_h + penalty)
    best, feature, threshold = before, 0, 0
    for j in range(len(commonest)):
        if _uniform(state) >= share:
            continue
        first, last, found, place = starts[j], starts[j + 1] - 1, 0.0, 0
        chosen = -1
        if not exact:
            # At random among the bins that the leaf may have.
            low, high = first, last
            while low < commonest[j] and sums[2 * low + 1] < 1e-6 * least:
                low += 1
            while high > commonest[j] and sums[2 * high + 1] < 1e-6 * least:
                high -= 1
            chosen = low + int(_uniform(state) * (high - low))
        # From each end towards the commonest bin, which thus is never read.
        for side in range(2):
            g, h = 0.0, 0.0
            slot, step = (last, -1) if side else (first, 1)
            while slot != commonest[j] and total_h - h > least:
                g += sums[np.uintp(2 * slot)]
                h += sums[np.uintp(2 * slot + 1)]
                if (exact or slot - side == chosen) and h > least and total_h - h > least:
                    a, b = h + penalty, total_h - h + penalty
                    top = g * g * b + (total_g - g) * (total_g - g) * a
                    # Rounding must not decide between equal splits.
                    if top > found * a * b * (1 + 1e-9):
                        found, place = top / (a * b), slot - side - first
                slot += step
        if found > best * (1 + 1e-9):
            best, feature, threshold = found, j, place
    return best - before, feature, threshold


@kernel
def grow_tree(
    bins: ByteMatrix,
    starts: Codes,
    commonest: Codes,
    pointers: Codes,
    slots: Slots,
    gradient: Vector,
    curvature: Vector,
    training: Codes,
    style: Vector,
    state: Out[Codes],
    rows: Out[Codes],
    leaf: Out[Bytes],
    sums: Out[Matrix],
    tree: Out[Matrix],
    link: Out[Vector],
) -> int:
    """Grow a ``tree`` on the ``training`` rows, add it to each row's ``link``, and count nodes.

    The first five arguments and ``style`` are as in ``_terms/booster.py``. The first four rows of
    ``tree`` (8, nodes) get each node's left child or -1, its feature, its last bin on the left, and
    its value as a leaf. The rest of it, ``rows``, ``leaf`` and ``sums`` are room to work in.
    """
    rate, penalty, longest, share = style[0], style[1], style[2], style[3]
    fewest, exact, most = style[4], style[5] > 0, 2 * int(style[6]) - 1
    left, feature, last_bin, value = tree[0], tree[1], tree[2], tree[3]
    # A node has the rows from `begin` to `end`, and its histogram at `home` in the sums.
    gain, begin, end, home = tree[4], tree[5], tree[6], tree[7]
    for i in range(len(rows)):
        rows[i] = training[i]
    for i in range(len(leaf)):
        leaf[i] = 0
    begin[0], end[0], home[0] = 0, len(rows), 0
    done, size, smaller, parent = 0, 1, 0, -1
    while True:
        summed, its_rows = sums[int(home[smaller])], rows[int(begin[smaller]) : int(end[smaller])]
        _fill(summed, its_rows, pointers, slots, gradient, curvature)
        if parent >= 0:
            rest = sums[int(home[parent])]
            for i in range(len(summed)):
                rest[i] -= summed[i]
        for node in range(done, size):
            histogram, count = sums[int(home[node])], end[node] - begin[node]
            g, h = histogram[len(histogram) - 2], histogram[len(histogram) - 1]
            left[node], gain[node] = -1, 0.0
            value[node] = -rate * min(max(g / (h + penalty), -longest), longest)
            if count >= 2 * fewest and size < most:
                least = (fewest - 0.5) * h / count
                gain[node], feature[node], last_bin[node] = _best_split(
                    histogram, starts, commonest, least, penalty, share, exact, state
                )
        done = size
        while done == size:
            parent = 0
            for node in range(size):
                if gain[node] > gain[parent] * (1 + 1e-9):
                    parent = node
            if gain[parent] <= 0 or size == most:
                for i in range(len(leaf)):
                    link[i] += value[leaf[i]]
                return size
            column, threshold = bins[int(feature[parent])], np.uint8(last_bin[parent])
            first, last, gain[parent] = int(begin[parent]), int(end[parent]), 0.0
            middle = first
            for i in range(first, last):
                row = rows[np.uintp(i)]
                rows[np.uintp(i)] = rows[np.uintp(middle)]
                rows[np.uintp(middle)] = row
                middle += column[np.uintp(row)] <= threshold
            # The histogram told the rows only by their curvature.
            if min(middle - first, last - middle) < fewest:
                continue
            left[parent] = size
            begin[size], end[size], begin[size + 1], end[size + 1] = first, middle, middle, last
            smaller = size + (middle - first > last - middle)
            home[smaller], home[2 * size + 1 - smaller] = (size + 1) // 2, home[parent]
            old, new = np.uint8(parent), np.uint8(size)
            for i in range(len(leaf)):
                moved = np.uint8(new + np.uint8(column[i] > threshold))
                leaf[i] = moved if leaf[i] == old else leaf[i]
            size += 2
