"""Rows sent down regression trees, a block of them at a time.

A walk from root to leaf waits for a load at every step, and cannot be vectorised. Here every split
of a tree is put to all rows of a block in turn, and moves those that stand at it. That is several
times the comparisons, but of 16-bit ranks in place of the features, 16 or 32 to an instruction.
"""

import numpy as np

from tandemfit._engine.compiled import Codes, Out, Strided, Vector, kernel

BLOCK = 256


@kernel
def add_leaves(
    x: Strided,
    thresholds: Vector,
    starts: Codes,
    features: Codes,
    run_of: Codes,
    rank_of: Codes,
    roots: Codes,
    left: Codes,
    value: Vector,
    result: Out[Vector],
) -> None:
    """Add the ``value`` of each leaf that a row of ``x`` (n, f) reaches.

    Run j of the ``thresholds`` rises from ``starts[j]`` on, and is of ``features[j]``. A split's
    threshold is number ``rank_of`` in its run. ``starts`` and ``roots`` close with the end.
    """
    ranks, at = np.empty((len(features) + 1, BLOCK), np.int16), np.empty(BLOCK, np.int16)
    column, below = np.empty(BLOCK), np.empty(BLOCK, np.intp)
    for first in range(0, len(x), BLOCK):
        n = BLOCK if len(x) - first > BLOCK else len(x) - first
        for j in range(len(features)):
            for i in range(n):
                column[i], below[i] = x[first + i, features[j]], starts[j]
            # How many thresholds lie below each row, by bisection without branches.
            size = starts[j + 1] - starts[j]
            while size:
                half = (size + 1) >> 1
                for i in range(n):
                    below[i] += half & -(column[i] > thresholds[np.uintp(below[i] + half - 1)])
                size -= half
            for i in range(n):
                ranks[j, i] = below[i] - starts[j]
        for tree in range(len(roots) - 1):
            root = roots[tree]
            for i in range(BLOCK):
                at[i] = 0
            for node in range(root, roots[tree + 1]):
                if left[node] >= 0:
                    k, rank = np.uintp(run_of[node]), np.int16(rank_of[node])
                    here, child = np.int16(node - root), np.int16(left[node] - root)
                    for i in range(BLOCK):
                        moved = np.int16((at[i] == here) * (child + (ranks[k, i] > rank)))
                        at[i] = max(at[i], moved)
            for i in range(n):
                result[np.uintp(first + i)] += value[np.uintp(root + at[i])]
