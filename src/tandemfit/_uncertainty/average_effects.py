"""The mean of a group's coefficients without shrinkage, as a mixed model would give it."""

from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.priors import whiten
from tandemfit._uncertainty.posteriors import Posteriors, products_by
from tandemfit._uncertainty.within_between import inverse_root


class Unshrunk(NamedTuple):
    """Of G groups' reported coefficients. Variances are in units of the noise."""

    coef: Floats
    """(G, 1 + d, q)"""
    variance: Floats
    """(G, 1 + d)"""
    alone: Floats
    """(G, 1 + d) the slopes' variances if no feature went with another."""


def unshrunk(factors: Factors, posteriors: Posteriors) -> Unshrunk:
    units, (gram, cross) = posteriors.units, factors.total(_whitened_sums, posteriors)
    root, _, _ = inverse_root(gram, np.ones(gram.shape[:2], bool))
    corner = np.where(gram[:, 0, :1] > 0, gram[:, 0, :1], np.inf)
    centred = gram.diagonal(0, 1, 2) - np.square(gram[:, 0]) / corner
    alone = units.variances(1 / np.where(centred > 0, centred, np.inf))
    variance = squared_norm(units.changes(root.mT).mT)
    return Unshrunk(units.coefficients(root @ (root.mT @ cross)), variance, alone)


def _whitened_sums(block: Block, posteriors: Posteriors) -> tuple[Floats, ...]:
    white, group = whiten(block, posteriors.prior), posteriors.groups[block.tasks]
    sides = white.design, white.response
    return tuple(products_by(group, posteriors.n_groups, white.design, side) for side in sides)
