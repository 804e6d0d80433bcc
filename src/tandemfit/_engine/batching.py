"""Ragged groups as a few padded, rectangular batches, so that no loop runs over tasks."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tandemfit._engine.arrays import Bools, Ints

BATCH_CELLS = 1 << 18
"""Numbers in one batch: 2 MB, which stays in a core's cache."""
_FREE_PADDING = 1 << 14
"""Padding that costs less than the Python overhead of one more batch."""


def batches(sizes: Ints, width: int, cells: int = BATCH_CELLS) -> list[Ints]:
    """Split the groups of positive size into batches of similar size, largest group first.

    A group takes ``size * width`` numbers. A batch holds about ``cells`` numbers once it is
    padded to its first group, and always at least one group.
    """
    order = stable_order(sizes.max(initial=0) - sizes)[: np.count_nonzero(sizes)]
    descending = -sizes[order]
    result, start = [], 0
    while start < len(order):
        largest = -int(descending[start])
        each = largest * max(width, 1)
        similar = int(np.searchsorted(descending, -(3 * largest // 4), side="right"))
        stop = min(max(similar, start + _FREE_PADDING // each), start + max(cells // each, 1))
        result.append(order[start:stop])
        start = stop
    return result


def stable_order(codes: Ints) -> Ints:
    """A stable argsort of non-negative codes; NumPy sorts 16-bit keys in linear time."""
    order = np.argsort(codes.astype(np.uint16), kind="stable")
    top = int(codes.max(initial=0))
    for shift in range(16, top.bit_length(), 16):
        order = order[np.argsort((codes[order] >> shift).astype(np.uint16), kind="stable")]
    return order


@dataclass(frozen=True)
class Segments:
    """Where each group's rows are."""

    order: Ints
    starts: Ints
    sizes: Ints

    @classmethod
    def of(cls, codes: Ints, n_groups: int) -> "Segments":
        sizes = np.bincount(codes, minlength=n_groups)
        return cls(stable_order(codes), np.cumsum(sizes) - sizes, sizes)

    def members(self) -> list[Ints]:
        """Each group's rows, ascending."""
        edges = [0, *self.starts[1:].tolist(), len(self.order)]
        return [self.order[start:stop] for start, stop in pairwise(edges)]

    def positions(self) -> Ints:
        """(n,) each row's place in its group."""
        position = np.empty(len(self.order), np.intp)
        position[self.order] = np.arange(len(position)) - np.repeat(self.starts, self.sizes)
        return position

    def padded(self, groups: Ints) -> tuple[Ints, Bools]:
        """Row numbers (B, n) of the groups, padded with their first, and which are real."""
        sizes = self.sizes[groups, None]
        position = np.arange(sizes.max())
        real = position < sizes
        return self.order.take(self.starts[groups, None] + position * real, mode="clip"), real

    def layers(self, depth: int) -> list["Segments"]:
        """The first ``depth`` rows of every group, then the next ``depth``, and so on."""
        return [
            Segments(self.order, self.starts + skip, np.clip(self.sizes - skip, 0, depth))
            for skip in range(0, int(self.sizes.max(initial=1)) or 1, depth)
        ]
