"""Cluster-robust errors: found while the rows are at hand, and kept with the model."""

from dataclasses import replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.passes import Mapped, RowSource
from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory
from tandemfit._models.fitted.cluster_errors import ClusterErrors
from tandemfit._models.fitted.contrasts import references
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._models.fitting.terms.passes import Offsets, less_offset
from tandemfit._models.fitting.weighing import shifted
from tandemfit._solving.lines import LinePosterior
from tandemfit._solving.working import Linearised, working_rows
from tandemfit._sources import Source
from tandemfit._text import listing
from tandemfit._uncertainty.jackknife import Jackknife, cluster_variance

_CHEAP_FEATURES, _CHEAP_CELLS = 100, 10_000_000


def wants_clusters(source: Source) -> bool:
    """Whether a fit should find them: on request, or by its time column if that costs little."""
    schema = source.schema
    cheap = schema.family.squared_loss and schema.n_features <= _CHEAP_FEATURES
    cheap &= source.n_rows * schema.n_features <= _CHEAP_CELLS
    asked = schema.roles.cluster is not None
    return source.has_rows and bool(source.n_clusters) and (asked or cheap)


def cluster_errors(source: Source, model: FittedModel) -> ClusterErrors:
    """Two more passes over the rows that the model was fitted to."""
    schema = source.schema
    if source.n_clusters < 2 and schema.roles.cluster is not None:
        raise TandemfitError(
            f"cluster needs several labels, but {listing(schema.layout.cluster)} has one."
        )
    variance, counts = np.empty((schema.n_tasks, *model.coef.shape[1:])), []
    each = zip(model.parts, model.members, rows_by_group(source), strict=True)
    for group, (part, tasks, rows) in enumerate(each):
        assert rows is not None
        rows = shifted(Mapped(rows, part.counted), part.family, part.shift)
        if model.terms:
            rows = Mapped(rows, Offsets.of(*model.terms.of_group(group)).added_to)
        found = []
        for lines, (gaussian, weight) in zip(part.lines, _as_gaussian(part, rows), strict=True):
            fit = _jackknife(lines, weight, part.outlier_rows, source.n_clusters)
            fit = replace(fit, reference=references(schema))
            size, fix = (
                lines.reference.shared.spread.shape[1] ** 2,
                "Use fewer features, or leave out cluster.",
            )
            require_memory(8 * 4 * fit.n_clusters * size, "clustering the errors", fix)
            found.append(cluster_variance(gaussian, fit))
        variance[tasks] = np.concatenate([own for own, _ in found], axis=-1)
        counts.append(found[0][1])
    return ClusterErrors(variance, np.array(counts, float))


def _as_gaussian(part: GroupFit, rows: RowSource) -> list[tuple[RowSource, Floats]]:
    """For each of the lines, its working rows and the weight (T,) of a typical one."""
    if part.family.squared_loss:
        return [(Mapped(rows, less_offset), part.first.weights.weight)]
    posteriors = [LinePosterior.of(v.statistics, v.factors, v.reference) for v in part.lines]
    working = partial(working_rows, Linearised(part.family, posteriors))
    usual = [lines.statistics.weight / lines.statistics.count for lines in part.lines]
    return [(Mapped(rows, partial(working, k, weight)), weight) for k, weight in enumerate(usual)]


def _jackknife(lines: Lines, weight: Floats, outlier_rows: Floats, n_labels: int) -> Jackknife:
    coef = lines.scaling.to_user(lines.reference.coefficients(lines.factors))
    noise = lines.noise * (lines.weights.weight / weight)[:, None]
    cut = np.where((outlier_rows > 0)[:, None] & (noise > 0), noise, np.inf)
    weights = replace(lines.weights, weight=weight)
    return Jackknife(lines.factors, weights, lines.reference, coef, cut, n_labels)
