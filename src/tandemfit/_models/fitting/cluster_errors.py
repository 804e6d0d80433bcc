"""Cluster-robust errors: found while the rows are at hand, and kept with the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile
from tandemfit._limits import require_memory
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitting.share_within import members, rows_by_group
from tandemfit._sources import Source
from tandemfit._text import listing
from tandemfit._uncertainty.jackknife import Jackknife, cluster_variance

_CHEAP_FEATURES, _CHEAP_CELLS = 100, 10_000_000


def wants_clusters(source: Source) -> bool:
    """Whether a fit should find them: on request, or by its time column if that costs little."""
    schema = source.schema
    cheap = (
        schema.n_features <= _CHEAP_FEATURES and source.n_rows * schema.n_features <= _CHEAP_CELLS
    )
    asked = schema.roles.cluster is not None
    return source.has_rows and bool(source.n_clusters) and (asked or cheap)


@dataclass(frozen=True)
class ClusterErrors:
    variance: Floats
    """(T, 1 + d, q) of the reference's coefficients; NaN for a task that ``adapt`` fitted."""
    n_clusters: Floats
    """(G,) in each ``share_within`` group."""

    @classmethod
    def of(cls, source: Source, parts: Sequence[GroupFit]) -> "ClusterErrors":
        """Two more passes over the rows that the ``parts`` were fitted to."""
        schema = source.schema
        if source.n_clusters < 2 and schema.roles.cluster is not None:
            raise TandemfitError(
                f"cluster needs several labels, but {listing(schema.layout.cluster)} has one."
            )
        variance, counts = np.empty((schema.n_tasks, *parts[0].coef.shape[1:])), []
        for part, tasks, rows in zip(
            parts, members(schema.groups), rows_by_group(source), strict=True
        ):
            assert rows is not None
            fit, width = _jackknife(part, source.n_clusters), part.reference.shared.spread.shape[1]
            fix = "Use fewer features, or leave out cluster."
            require_memory(8 * 4 * fit.n_clusters * width**2, "clustering the errors", fix)
            variance[tasks], count = cluster_variance(rows, fit)
            counts.append(count)
        return cls(variance, np.array(counts, float))

    def adapted(self, place: Ints, refitted: Bools) -> "ClusterErrors":
        """With task t moved to ``place[t]``, and nothing known of the ``refitted`` tasks."""
        variance = np.empty((len(refitted), *self.variance.shape[1:]))
        variance[place] = self.variance
        variance[refitted] = np.nan
        return replace(self, variance=variance)

    def to_file(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        return {}, {"coef_variance": self.variance, "count": self.n_clusters}

    @classmethod
    def from_file(cls, file: ModelFile, schema: Schema) -> "ClusterErrors":
        shape = schema.n_tasks, schema.n_features + 1, len(schema.target_names)
        variance = file.array("coef_variance", shape)
        count = file.array("count", [schema.n_groups], finite=True)
        if (variance < 0).any() or (count < 0).any():
            raise file.damaged("its cluster-robust errors hold negative values")
        return cls(variance, count)


def _jackknife(part: GroupFit, n_labels: int) -> Jackknife:
    statistics = part.statistics
    coef = part.scaling.to_user(part.reference.coefficients(part.factors))
    tamed = (statistics.weight < (1 - 1e-9) * statistics.count)[:, None] & (part.noise > 0)
    wild_noise = np.where(tamed, part.noise, np.inf)
    return Jackknife(part.factors, part.weights, part.reference, coef, wild_noise, n_labels)
