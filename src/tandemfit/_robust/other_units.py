"""A few tasks that have a feature in other units must not set its scale for the rest.

At their standard deviation, the others' slopes would be huge, and shrunk to nothing.
"""

from dataclasses import replace

import numpy as np

from tandemfit._engine.factors import APART
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics


def without_other_units(scaling: Scaling, statistics: Statistics) -> Scaling:
    """Such features get the mean and the standard deviation of the other tasks."""
    d, weight = statistics.n_features, statistics.weight
    half = np.count_nonzero(weight) / 2
    if np.count_nonzero(statistics.count > 1) <= half:
        return scaling
    scatter = statistics.scatter()[:, :d]
    overall = scatter.sum(axis=0) / weight.sum()
    usual = scatter <= weight[:, None] * overall
    mass, sums = np.einsum("t,td->d", weight, usual), scatter.sum(axis=0, where=usual)
    most_vary = (usual & (scatter > 0)).sum(axis=0) > half
    if not len(apart := np.flatnonzero(most_vary & (APART * sums < overall * mass))):
        return scaling
    share, means = weight[:, None] * usual[:, apart] / mass[apart], statistics.mean[:, apart]
    centre, gain = scaling.centre.copy(), scaling.gain.copy()
    centre[apart] = (share * means).sum(axis=0)
    between = (share * np.square(means - centre[apart])).sum(axis=0)
    gain[apart] = (sums[apart] / mass[apart] + between) ** -0.5
    return replace(scaling, centre=centre, gain=gain)
