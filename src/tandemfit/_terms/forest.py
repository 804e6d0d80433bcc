"""Regression trees as plain arrays, and their predictions without a booster."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.parallel import parallel_each

_CACHED_PAIRS = 1 << 16


@dataclass(frozen=True)
class Forest:
    """N nodes. A row goes to ``left`` if its feature is at most the threshold, else one further.

    Children come after their parent, so every walk ends. A leaf has a ``left`` of -1.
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

    def predict(self, features: Floats) -> Floats:
        """(n,) the sum of the leaves that rows (n, f) reach."""
        result, step = np.zeros(len(features)), max(_CACHED_PAIRS // max(len(self.roots), 1), 1)

        def fill(start: int) -> None:
            block = np.ascontiguousarray(features[start : start + step])
            row = np.repeat(np.arange(len(block)), len(self.roots))
            node = np.tile(self.roots, len(block))
            while len(node):
                left, value = self.left.take(node), self.value.take(node)
                if (done := left < 0).any():
                    result[start : start + step] += np.bincount(row, value * done, len(block))
                    going = np.flatnonzero(~done)
                    row, node, left = row.take(going), node.take(going), left.take(going)
                    value = value.take(going)
                node = left + (block.take(row * block.shape[1] + self.feature.take(node)) > value)

        parallel_each(fill, range(0, len(features), step))
        return result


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
