"""What a feature does within tasks, beside what it does between them.

A model with task intercepts takes its slopes from both. Where the two disagree, something about the
tasks goes with the feature, and the slope is a compromise that answers neither question.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Block, Factors

_FLAT = 1e-12
"""A feature with less than this share of its sum of squares within tasks is constant in each."""
_COLLINEAR = 1e-9
_FALSE_ALARM = 0.05


@dataclass(frozen=True)
class WithinBetween:
    constant: Bools
    """(d,) the features that differ between tasks, but within none."""
    within: Floats
    """(d, q) least squares with an intercept for each task, in the user's units."""
    between: Floats
    """(d, q) least squares on the tasks' means."""
    opposed: Bools
    """(d, q) where both are clearly other than zero, and differ in sign."""

    @classmethod
    def of(cls, factors: Factors) -> "WithinBetween":
        gain, n_tasks = factors.scaling.gain, factors.n_tasks
        gram, cross, squares = factors.total(_within_sums)
        x, y, weight = factors.collect(_means)
        apart = weight @ np.square(x - weight @ x / weight.sum())
        constant = (gram.diagonal() <= _FLAT * apart) & (apart > 0) & (gain > 0) & (n_tasks > 1)
        free = float(factors.count.sum()) - n_tasks
        if not factors.scaling.intercept or free <= 0:
            none = np.zeros(cross.shape)
            return cls(constant & (free > 0), none, none, none > 0)
        varies = (gain > 0) & ~constant
        within, clear = _least_squares(gram, cross, squares, free, varies)
        x, y = x - x.mean(axis=0), y - y.mean(axis=0)
        differs = (gain > 0) & (apart > _FLAT * gram.diagonal())
        between, also = _least_squares(x.T @ x, x.T @ y, np.square(y).sum(0), n_tasks - 1, differs)
        opposed = clear & also & (within * between < 0)
        return cls(constant, within * gain[:, None], between * gain[:, None], opposed)


def _within_sums(block: Block) -> tuple[Floats, Floats, Floats]:
    rows = block.root.shape[0] * block.root.shape[1]
    x, y = (own.reshape(rows, own.shape[2]) for own in (block.root, block.targets))
    return x.T @ x, x.T @ y, block.residual.sum(axis=0) + np.square(y).sum(axis=0)


def _means(block: Block) -> tuple[Floats, Floats, Floats]:
    return block.mean_x, block.mean_y, block.weight


def _least_squares(
    gram: Floats, cross: Floats, squares: Floats, rows: float, used: Bools
) -> tuple[Floats, Bools]:
    """(d, q) slopes, and which are clear even after allowing for there being d of them."""
    slopes, clear = np.zeros(cross.shape), np.zeros(cross.shape, bool)
    if not 0 < np.count_nonzero(used) < rows - 1:
        return slopes, clear
    length = np.sqrt(gram.diagonal()[used])
    sizes, axes = np.linalg.eigh(gram[np.ix_(used, used)] / length / length[:, None])
    real = sizes > _COLLINEAR
    root = axes[:, real] / np.sqrt(sizes[real]) / length[:, None]
    along, free = root.T @ cross[used], rows - real.sum()
    slopes[used] = root @ along
    noise = np.maximum(squares - np.square(along).sum(axis=0), 0) / free
    bar = scipy.special.stdtrit(free, 1 - _FALSE_ALARM / (2 * len(length)))
    alone = np.square(axes[:, ~real]).sum(axis=1, keepdims=True) < 1e3 * _COLLINEAR
    variance = np.square(root).sum(axis=1, keepdims=True) * noise
    clear[used] = alone & (np.square(slopes[used]) > bar**2 * variance)
    return slopes, clear
