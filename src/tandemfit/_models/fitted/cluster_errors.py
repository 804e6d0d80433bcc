"""Cluster-robust errors, as a model keeps them."""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class ClusterErrors:
    variance: Floats
    """(T, 1 + d, q) of the reference's coefficients; NaN for a task that ``adapt`` fitted."""
    n_clusters: Floats
    """(G,) in each ``share_within`` group."""

    def adapted(self, place: Ints, refitted: Bools) -> "ClusterErrors":
        """With task t moved to ``place[t]``, and nothing known of the ``refitted`` tasks."""
        variance = np.empty((len(refitted), *self.variance.shape[1:]))
        variance[place] = self.variance
        variance[refitted] = np.nan
        return replace(self, variance=variance)
