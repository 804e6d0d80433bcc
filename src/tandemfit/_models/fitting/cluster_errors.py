"""Cluster-robust errors: found while the rows are at hand, and kept with the model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.batching import Segments
from tandemfit._engine.passes import Mapped, RowSource
from tandemfit._errors import TandemfitError
from tandemfit._families.lines import Lines
from tandemfit._families.working import Linearised, working_rows
from tandemfit._limits import require_memory
from tandemfit._models.fitted.cluster_errors import ClusterErrors
from tandemfit._models.fitted.families import Binomial, Family, Poisson
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.outcome_fit import columns_of
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.fitting.outcome_group import with_terms
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._models.fitting.term_passes import less_terms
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


def cluster_errors(
    source: Source,
    parts: Sequence[GroupFit],
    family: Family | None = None,
    terms: Terms | None = None,
) -> ClusterErrors:
    """Two more passes over the rows that the ``parts`` were fitted to."""
    schema = source.schema
    if source.n_clusters < 2 and schema.roles.cluster is not None:
        raise TandemfitError(
            f"cluster needs several labels, but {listing(schema.layout.cluster)} has one."
        )
    variance, counts = np.empty((schema.n_tasks, *parts[0].coef.shape[1:])), []
    members = Segments.of(schema.groups, 0).members()
    for group, (part, tasks, rows) in enumerate(
        zip(parts, members, rows_by_group(source), strict=True)
    ):
        assert rows is not None
        fit = _jackknife(columns_of(part)[0], source.n_clusters)
        width = part.reference.shared.spread.shape[1]
        fix = "Use fewer features, or leave out cluster."
        require_memory(8 * 4 * fit.n_clusters * width**2, "clustering the errors", fix)
        if isinstance(family, Binomial | Poisson):
            rows = with_terms(rows, terms or Terms(), group)
            variance[tasks], count = _of_working_rows(rows, part, family, group, source.n_clusters)
        else:
            variance[tasks], count = cluster_variance(
                less_terms(rows, terms or Terms(), group), fit
            )
        counts.append(count)
    return ClusterErrors(variance, np.array(counts, float))


def _jackknife(part: GroupFit, n_labels: int) -> Jackknife:
    statistics = part.statistics
    coef = part.scaling.to_user(part.reference.coefficients(part.factors))
    tamed = (statistics.weight < (1 - 1e-9) * statistics.count)[:, None] & (part.noise > 0)
    wild_noise = np.where(tamed, part.noise, np.inf)
    return Jackknife(part.factors, part.weights, part.reference, coef, wild_noise, n_labels)


def _of_working_rows(
    rows: RowSource, part: GroupFit, family: Binomial | Poisson, group: int, n_labels: int
) -> tuple[Floats, int]:
    """Classes and counts: the same jackknife, on each linear predictor's working rows."""
    columns, variances = columns_of(part), []
    lines = [Lines.of(own.statistics, own.factors, own.reference) for own in columns]
    linearised = Linearised(family.outcome(group), lines, family.averaged)
    for column, own in enumerate(columns):
        usual = own.statistics.weight / own.statistics.count
        fit = _jackknife(own, n_labels)
        fit = replace(
            fit, weights=replace(fit.weights, weight=usual), wild_noise=own.noise * np.inf
        )
        working = Mapped(rows, partial(working_rows, linearised, column, usual))
        variance, count = cluster_variance(working, fit)
        variances.append(variance)
    return np.concatenate(variances, axis=-1), count
