"""Cluster-robust errors, as a model keeps them."""

from dataclasses import dataclass, replace

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._io.model_file import ModelFile, Section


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

    def to_file(self) -> Section:
        return {}, {"coef_variance": self.variance, "count": self.n_clusters}

    @classmethod
    def from_file(cls, file: ModelFile, schema: Schema) -> "ClusterErrors":
        shape = schema.n_tasks, schema.n_features + 1, len(schema.target_names)
        variance = file.array("coef_variance", shape)
        count = file.array("count", [schema.n_groups], finite=True)
        if (variance < 0).any() or (count < 0).any():
            raise file.damaged("its cluster-robust errors hold negative values")
        return cls(variance, count)
