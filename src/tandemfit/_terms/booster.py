"""Gradient boosting of trees on binned features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.kernels.growing import grow_tree
from tandemfit._engine.parallel import parallel_map
from tandemfit._terms.forest import Forest

_BINNED_ROWS = 20_000
_FEWEST_IN_BIN = 3
"""No threshold may speak of a row or two."""


@dataclass(frozen=True)
class Binned:
    """n rows of f features, as ``grow_tree`` reads them."""

    bins: NDArray[np.uint8]
    """(f, n)"""
    starts: Ints
    """(f + 1,) each feature's first slot."""
    commonest: Ints
    """(f,) slots."""
    pointers: Ints
    """(n + 1,) where each row's ``slots`` begin."""
    slots: NDArray[np.uint32]
    """Twice the number of each that a row has, unless it is its feature's commonest."""
    thresholds: Floats
    """For each slot, the largest value in it."""

    @classmethod
    def of(cls, features: Floats, most: int = 255) -> "Binned":
        """In at ``most`` so many bins, of about equal counts."""
        (n, f), sample = features.shape, np.sort(features[:: 1 + len(features) // _BINNED_ROWS].T)
        edges = [_edges(values, most) for values in sample]
        bins = np.empty((f, n), np.uint8)

        def fill(j: int) -> None:
            own, values = edges[j], features[:, j]
            bins[j] = values > own if len(own) == 1 else own.searchsorted(values)

        list((parallel_map if n > _BINNED_ROWS else map)(fill, range(f)))
        starts = np.cumsum([0, *(len(own) + 1 for own in edges)])
        commonest = np.array([np.bincount(column[:_BINNED_ROWS]).argmax() for column in bins])
        listed = commonest != bins.T
        slots = 2 * (bins.T + starts[:-1].astype(np.uint32))[listed]
        thresholds = np.concatenate([np.append(own, np.inf) for own in edges])
        pointers = np.append(0, listed.sum(axis=1).cumsum())
        return cls(bins, starts, starts[:-1] + commonest, pointers, slots, thresholds)


def _edges(ordered: Floats, most: int = 255) -> Floats:
    """Half-way between neighbouring values."""
    n = len(ordered)
    # Rounding must not part equal values.
    after = 1 + np.flatnonzero(np.diff(ordered) > 1e-9 * (ordered[-1] - ordered[0]))
    after = after[(after >= _FEWEST_IN_BIN) & (after <= n - _FEWEST_IN_BIN)]
    if len(after) > 1:
        width = max(_FEWEST_IN_BIN, -(-n // (most - 1))) if len(after) >= most else _FEWEST_IN_BIN
        after = after[np.diff(after // width, prepend=-1) > 0]
    return (ordered[after - 1] + ordered[after]) / 2


class Style(NamedTuple):
    """How trees are grown."""

    rate: float
    penalty: float
    """On a leaf's squared value."""
    longest: float
    """The largest value of a leaf, before the rate."""
    feature_share: float
    """Those tried at each split."""
    fewest_rows: int
    exact: bool
    """Otherwise each feature is tried at one random threshold."""
    leaves: int
    """At most 128."""


class Booster:
    """It learns from some of the rows, and follows them all. Its styles take turns."""

    def __init__(
        self, binned: Binned, rows: Ints, start: Floats, styles: Sequence[Style], seed: int
    ) -> None:
        self.link = start.copy()
        """(n,) the start, plus the trees so far."""
        self._binned, self._rows, self._styles = binned, rows, styles
        self._state, self._trees = np.array([seed], np.intp), list[Floats]()

    def advance(self, derivatives: Callable[[Floats], tuple[Floats, Floats]], rounds: int) -> None:
        """``derivatives`` gives the first two of the weighted loss in each row's link."""
        binned, styles = self._binned, np.array(self._styles, float)
        leaves = max(style.leaves for style in self._styles)
        data = binned.bins, binned.starts, binned.commonest, binned.pointers, binned.slots
        sums = np.empty((leaves, 2 * binned.starts[-1] + 2))
        room = np.empty_like(self._rows), np.empty(len(self.link), np.uint8), sums
        for tree in np.zeros((rounds, 8, 2 * leaves - 1)):
            style = styles[len(self._trees) % len(styles)]
            given = *data, *derivatives(self.link), self._rows, style
            self._trees.append(tree[:, : grow_tree(*given, self._state, *room, tree, self.link)])

    def forest(self, rounds: int, scale: float) -> Forest:
        """The first trees, times ``scale``."""
        sizes = np.array([tree.shape[1] for tree in self._trees[:rounds]])
        nodes, roots = np.hstack(self._trees[:rounds]), np.cumsum(sizes) - sizes
        left, feature, threshold = nodes[:3].astype(np.intp)
        splits, feature = left >= 0, feature * (left >= 0)
        slot = self._binned.starts[feature] + threshold * splits
        value = np.where(splits, self._binned.thresholds[slot], scale * nodes[3])
        return Forest(roots, np.where(splits, left + roots.repeat(sizes), -1), feature, value)
