"""What a feature does within tasks, beside what it does between them; and what cannot be told.

A model with task intercepts takes its slopes from both. Where the two disagree, something about the
tasks goes with the feature, and the slope is a compromise that answers neither question.
Every array has a first axis of G groups.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.statistics import sum_by
from tandemfit._uncertainty.posteriors import Posteriors, products_by
from tandemfit._uncertainty.units import Units

_FLAT = 1e-12
"""A feature with less than this share of its sum of squares within tasks is constant in each."""
_COLLINEAR = 1e-9
"""An eigenvalue of the features' correlations below this is only the rounding of the input."""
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
    def of(cls, factors: Factors, posteriors: Posteriors) -> "WithinBetween":
        gain, groups, ones = posteriors.units.gain, posteriors.groups, np.ones(factors.n_tasks)
        gram, cross, squares = factors.total(_within_sums, posteriors)
        x, y, weight = factors.collect(_means)
        apart = posteriors.sums(np.square(x - posteriors.means(x, weight)[groups]), weight)
        n_tasks, inside = posteriors.sums(ones), gram.diagonal(0, 1, 2)
        free = posteriors.sums(factors.count) - n_tasks
        constant = (inside <= _FLAT * apart) & (apart > 0) & (gain > 0)
        constant &= ((n_tasks > 1) & (free > 0))[:, None]
        # The weights of working rows follow their outcomes, so the tasks' means would mislead.
        used = (gain > 0) & posteriors.units.intercept & (not factors.scaling.known_noise)
        x, y = ((v - posteriors.means(v, ones)[groups])[:, None] for v in (x, y))
        sums = [products_by(groups, len(gain), x, v) for v in (x, y)]
        differs, total = used & (apart > _FLAT * inside), posteriors.sums(np.square(y[:, 0]))
        between, also = _least_squares(sums[0], sums[1], total, n_tasks - 1, differs)
        varies = used & ~constant & (also.sum(axis=(1, 2)) > 0)[:, None]
        within, clear = _least_squares(gram, cross, squares, free, varies)
        opposed = clear & also & (within * between < 0)
        return cls(constant, within * gain[..., None], between * gain[..., None], opposed)


def _within_sums(block: Block, posteriors: Posteriors) -> tuple[Floats, Floats, Floats]:
    group, n, x, y = posteriors.groups[block.tasks], posteriors.n_groups, block.root, block.targets
    squares = sum_by(group, block.residual + np.square(y).sum(axis=1), n)
    return products_by(group, n, x, x), products_by(group, n, x, y), squares


def _means(block: Block) -> tuple[Floats, Floats, Floats]:
    return block.mean_x, block.mean_y, block.weight


def inverse_root(gram: Floats, used: Bools) -> tuple[Floats, Floats, Floats]:
    """Of the ``used`` columns' Gram matrix: a root of its generalised inverse, the null vectors of
    their correlations, and one over their lengths. A direction is a column of one of the first two,
    and zeros in the other."""
    used = used & (gram.diagonal(0, 1, 2) > 0)
    gain = np.where(used, gram.diagonal(0, 1, 2), np.inf) ** -0.5
    correlations = gram * gain[:, None] * gain[..., None] - np.eye(used.shape[1]) * ~used[:, None]
    sizes, axes = np.linalg.eigh(correlations)
    root = axes * gain[..., None] / np.sqrt(np.where(sizes > _COLLINEAR, sizes, np.inf))[:, None]
    return root, axes * (np.abs(sizes) <= _COLLINEAR)[:, None], gain


def _least_squares(
    gram: Floats, cross: Floats, squares: Floats, rows: Floats, used: Bools
) -> tuple[Floats, Bools]:
    """(d, q) slopes, and which are clear even after allowing for there being d of them."""
    slopes, clear = np.zeros(cross.shape), np.zeros(cross.shape, bool)
    some = used.any(axis=1) & (used.sum(axis=1) < rows - 1)
    if not some.any():
        return slopes, clear
    root, null, _ = inverse_root(gram[some], used[some])
    along, free = root.mT @ cross[some], rows[some] - root.any(axis=1).sum(axis=1)
    slopes[some] = root @ along
    noise = np.maximum(squares[some] - np.square(along).sum(axis=1), 0) / free[:, None]
    bar = scipy.special.stdtrit(free, 1 - _FALSE_ALARM / (2 * used[some].sum(axis=1)))
    variance = squared_norm(root)[..., None] * (noise * bar[:, None] ** 2)[:, None]
    alone = used[some] & (squared_norm(null) < 1e3 * _COLLINEAR)
    clear[some] = alone[..., None] & (np.square(slopes[some]) > variance)
    return slopes, clear


def unidentified(factors: Factors, posteriors: Posteriors) -> Bools:
    """(1 + d,) the reported coefficients that can change without changing any fitted value."""
    units: Units = posteriors.units
    (gram,) = factors.total(_gram, posteriors)
    _, null, gain = inverse_root(gram, np.ones(gram.shape[:2], bool))
    # What rounding leaves in the other entries would otherwise reach the intercept.
    free = null.mT * (gain * (squared_norm(null) > 1e3 * _COLLINEAR))[:, None]
    changes = squared_norm(units.changes(free).mT)
    marked = changes > 1e3 * _COLLINEAR * units.variances(np.square(gain))
    # The intercept is free when the changes do not cancel at the features' means.
    terms = squared_norm(np.vecdot(np.abs(free), np.abs(units.of_intercept)[:, None]))
    marked[:, 0] = changes[:, 0] > 1e-8 * terms
    marked[:, 1:] |= gain[:, 1:] == 0
    return marked


def _gram(block: Block, posteriors: Posteriors) -> tuple[Floats]:
    group = posteriors.groups[block.tasks]
    return (products_by(group, posteriors.n_groups, block.design, block.design),)
