"""Regression trees as plain arrays, and their predictions without a booster."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.kernels.trees import BLOCK, add_leaves
from tandemfit._engine.parallel import parallel_each

_MOST_NODES = np.iinfo(np.int16).max
_FEW, _SOONER = 2000, 1_000_000
"""So many pairs of a row and a tree are walked sooner than the kernel runs, and than it loads."""
_PAIRS_A_JOB = 1 << 16
"""Of a node and a block of rows: about a millisecond's work."""


@dataclass(frozen=True)
class Forest:
    """N nodes. A row goes to ``left`` if its feature is at most the threshold, else one further.

    A tree's nodes follow its root, at most 32,767 of them, and children come after their parent.
    A leaf has a ``left`` of -1.
    """

    roots: Ints
    left: Ints
    feature: Ints
    value: Floats
    """(N,) a leaf's value, or another node's threshold."""

    @classmethod
    def join(cls, forests: Sequence["Forest"]) -> "Forest":
        """The sum of at least one."""
        starts = np.cumsum([0, *(len(own.left) for own in forests)])
        each = list(zip(forests, starts, strict=False))
        return cls(
            np.concatenate([own.roots + start for own, start in each]),
            np.concatenate([np.where(own.left < 0, -1, own.left + start) for own, start in each]),
            np.concatenate([own.feature for own in forests]),
            np.concatenate([own.value for own in forests]),
        )

    @classmethod
    def leaf(cls, value: float) -> "Forest":
        return cls(np.zeros(1, np.intp), np.full(1, -1), np.zeros(1, np.intp), np.array([value]))

    def plus(self, constant: float) -> "Forest":
        return Forest.join([self, Forest.leaf(constant)])

    def fault(self) -> str | None:
        """What is wrong with arrays that come from a file, if anything."""
        nodes, splits = np.arange(len(self.left)), np.flatnonzero(self.left >= 0)
        left, sizes = self.left[splits], np.diff(self.roots, append=len(nodes))
        tree = np.searchsorted(self.roots, [splits, left + 1], side="right")
        sound = (
            np.array_equal(np.sort(np.concatenate([self.roots, left, left + 1])), nodes)
            and ((sizes > 0) & (sizes <= _MOST_NODES)).all()
            and ((left > splits) & (tree[0] == tree[1])).all()
        )
        return None if sound else "its trees are not trees"

    def predict(self, features: Floats) -> Floats:
        """(n,) the sum of the leaves that rows (n, f) reach. NaN goes left."""
        if len(features) * len(self.roots) <= (_FEW if add_leaves.is_loaded else _SOONER):
            return self._walked(features)
        if len(features.T) <= self._ranked[2].max(initial=-1):
            raise IndexError("The trees split on a feature that the rows lack.")
        result, step = np.zeros(len(features)), max(_PAIRS_A_JOB // len(self.left), 1) * BLOCK
        arrays = *self._ranked, np.append(self.roots, len(self.left)), self.left, self.value

        def fill(start: int) -> None:
            add_leaves(features[start : start + step], *arrays, result[start : start + step])

        parallel_each(fill, range(0, len(features), step))
        return result

    def _walked(self, features: Floats) -> Floats:
        """The same to the last digit, without the kernel."""
        node = np.tile(self.roots, len(features))
        going = np.flatnonzero(self.left[node] >= 0)
        while len(going):
            at = node[going]
            right = features[going // len(self.roots), self.feature[at]] > self.value[at]
            node[going] = at = self.left[at] + right
            going = going[self.left[at] >= 0]
        leaves = self.value[node].reshape(len(features), len(self.roots))
        return leaves.cumsum(axis=1)[:, -1] if len(self.roots) else np.zeros(len(features))

    @cached_property
    def _ranked(self) -> tuple[Floats, Ints, Ints, Ints, Ints]:
        """Each feature's distinct thresholds, as ``add_leaves`` takes them."""
        splits = np.flatnonzero(self.left >= 0)
        splits = splits[np.lexsort((self.value[splits], self.feature[splits]))]
        feature, value = self.feature[splits], self.value[splits]
        is_new = (np.diff(feature, prepend=-1) != 0) | (value != np.roll(value, 1))
        feature, place = feature[is_new], np.cumsum(is_new) - 1
        # A feature with more thresholds than a rank can count is ranked in several runs.
        rank = (np.arange(len(feature)) - np.searchsorted(feature, feature)) % _MOST_NODES
        starts = np.flatnonzero(rank == 0)
        run_of, rank_of = np.zeros((2, len(self.left)), np.intp)
        run_of[splits], rank_of[splits] = np.cumsum(rank == 0)[place] - 1, rank[place]
        return value[is_new], np.append(starts, len(rank)), feature[starts], run_of, rank_of


@dataclass(frozen=True)
class Trees:
    """What trees add to a closed-form prediction p: ``forest`` less ``share`` of p.

    That is a blend of p with a model of trees alone. Only the part of p between ``low`` and
    ``high`` gives way, so the addition is bounded.
    """

    forest: Forest
    share: float
    low: float
    high: float

    def predict(self, features: Floats, closed: Floats) -> Floats:
        return self.forest.predict(features) - self.share * closed.clip(self.low, self.high)
