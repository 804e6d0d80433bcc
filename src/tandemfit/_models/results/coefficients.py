"""The table of coefficients: a row for each task, target and feature."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from tandemfit._columns.labels import Labels
from tandemfit._columns.roles import column_keys
from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats
from tandemfit._engine.statistics import Statistics
from tandemfit._errors import TandemfitError, notify
from tandemfit._models.fitted.cluster_errors import ClusterErrors
from tandemfit._models.fitted.contrasts import references
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.summaries import Findings, needs_data
from tandemfit._models.fitting.cluster_errors import cluster_errors
from tandemfit._models.fitting.findings import have_varied
from tandemfit._models.results.outcomes import ratio_columns
from tandemfit._models.results.reading import INTERCEPT, cautions, notes_on
from tandemfit._sources import open_source
from tandemfit._text import counted, find_name, format_number, listing, match_name
from tandemfit._uncertainty.units import contrast_bounds, contrasted

_FEW_CLUSTERS = 10
_MISLEADING = 1.5
"""Cluster-robust errors this many times the model's own are worth a notice."""


def coefficient_table(
    model: FittedModel, findings: Findings, level: float, clustered: ClusterErrors | None
) -> dict[str, Any]:
    """The columns. Without ``clustered``, the errors are those of the model's own posterior."""
    schema, reference = model.schema, references(model.schema)
    every = contrasted(model.coef.mT, reference).mT
    coef, variance = every[: schema.n_tasks], findings.variance
    if model.terms.line_variance is not None:
        of_terms = contrast_bounds(model.terms.line_variance.mT, reference).mT
        variance = variance + of_terms[schema.groups]
    dof, own = np.array([part.first.residual_dof for part in model.parts]), findings.of_reference
    if clustered is not None:
        assert own is not None
        variance = variance - own + _with_clusters(model, clustered, own)
        dof = clustered.n_clusters - 1
    elif model.clustered is not None and own is not None and schema.roles.cluster is None:
        _suggest_clusters(schema, model.clustered, variance, variance - own)
    varied = have_varied(np.array([part.first.scaling.gain for part in model.parts]), reference)
    varied[:, 1 + reference[reference >= 0]] = True
    error = np.where(varied[schema.groups, :, None], np.sqrt(variance), np.nan)
    multiple = scipy.special.stdtrit(np.maximum(dof, 1), (1 + level / 100) / 2)
    half = error * multiple[schema.groups, None, None]

    # Without an intercept, the reference labels make one.
    first = 0 if model.parts[0].first.scaling.intercept or (reference >= 0).any() else 1
    names = np.array([INTERCEPT, *schema.coef_names], object)
    for caution in cautions(schema, findings):
        notify(caution)
    count = model.count
    by_task = (slice(None), None, None)
    values = {
        "feature": names[:, None],
        "estimate": coef,
        "std_error": error,
        "lower": coef - half,
        "upper": coef + half,
        "population": every[schema.n_tasks + schema.groups],
        "between_task_sd": findings.spread[schema.groups],
        "rows": (count.astype(np.int64) if (count % 1 == 0).all() else count)[by_task],
        "unidentified": findings.unidentified[schema.groups, :, None],
    }
    if ratio := model.family.ratio_name:
        values |= ratio_columns(ratio, coef, half)
    values["constant_within_tasks"] = findings.constant[schema.groups, :, None]
    values["note"] = notes_on(schema, findings)[schema.groups]
    if coef.shape[2] > 1:
        kind = "target" if schema.layout.classes is None else "class"
        values = {kind: np.array(schema.predictors, object), **values}
    labels = label_columns(schema, schema.tasks, taken=list(values))
    for name, own_labels in zip(schema.layout.within, schema.group_labels.parts, strict=True):
        if name not in labels and name not in values:
            labels[name] = own_labels[schema.groups]
    columns = {name: value[by_task] for name, value in labels.items()} | values
    return {
        name: np.broadcast_to(value, coef.shape)[:, first:].mT.ravel()
        for name, value in columns.items()
    }


def label_columns(schema: Schema, tasks: Labels, taken: list[str]) -> dict[str, Any]:
    """``task`` and, if that joins several columns, each of them, to filter and join on."""
    names = schema.layout.task
    parts = dict(zip(names, tasks.parts, strict=True)) if len(names) > 1 else {}
    free = {name: part for name, part in parts.items() if name not in ("task", *taken)}
    return {"task": tasks.values, **free}


def _with_clusters(model: FittedModel, clustered: ClusterErrors, own: Floats) -> Floats:
    """The jackknife is noisy, and blind to what one cluster decides, so ``own`` is its floor."""
    variance, fewest = np.maximum(clustered.variance, own), int(clustered.n_clusters.min())
    if fewest < _FEW_CLUSTERS:
        notify(f"With only {counted(fewest, 'cluster')}, cluster-robust errors are a rough guide.")
    if (late := np.isnan(variance[:, 0, 0])).any():
        ratio = np.divide(variance, own, out=np.ones_like(own), where=own > 0)
        for tasks in model.members:
            if len(peers := tasks[~late[tasks]]):
                ratio[tasks[late[tasks]]] = np.median(ratio[peers], axis=0)
        variance[late] = (own * ratio)[late]
        notify(
            f"For the {counted(int(late.sum()), 'task')} that adapt fitted, the model's own errors "
            "are raised by the factor that clustering gives the other tasks."
        )
    return variance


def _suggest_clusters(schema: Schema, clustered: ClusterErrors, own: Floats, added: Floats) -> None:
    known = (own > 0) & ~np.isnan(clustered.variance)
    ratio = np.sqrt((clustered.variance + added)[known] / own[known])
    if len(ratio) and (typical := float(np.median(ratio))) > _MISLEADING:
        name = listing(schema.layout.cluster)
        notify(
            f"These errors take the rows to be independent, but rows of the same {name} are not: "
            f"with cluster={name} (--cluster in commands), errors are typically "
            f"{format_number(typical, 2)} times as large."
        )


def find_clusters(
    model: FittedModel, cluster: Any, X: Any, y: Any, sample_weight: Any
) -> ClusterErrors | None:
    """The errors that ``coef_table``'s arguments ask for; ``None`` for the model's own."""
    schema, layout = model.schema, model.schema.layout
    if cluster is False or (cluster is None and schema.roles.cluster is None):
        return None
    keys = column_keys(schema.roles.cluster if cluster is None else cluster, "cluster")
    if any(
        isinstance(key, int) and not -len(layout.names) <= key < len(layout.names) for key in keys
    ):
        raise TandemfitError(f"cluster is {cluster!r}, but X had {len(layout.names)} columns.")
    names = tuple(
        layout.names[key] if isinstance(key, int) else match_name(key, layout.names) or key
        for key in keys
    )
    if not names:
        return None
    if model.clustered is not None and set(names) == set(layout.cluster):
        return model.clustered
    if X is None:
        held = f", only by {listing(layout.cluster)}" if model.clustered else ""
        argument = repr(names[0] if len(names) == 1 else list(names))
        raise TandemfitError(
            f"The model has no errors clustered by {listing(names)}{held}, because they need the "
            "training rows. Give those as X (DATA in commands), or call fit with "
            f"cluster={argument} (--cluster). cluster=False gives the model's own errors."
        )
    if not model.has_data:
        raise needs_data("Clustering by another column")
    return _from_rows(model, names, X, y, sample_weight)


def _from_rows(
    model: FittedModel, names: tuple[str, ...], X: Any, y: Any, weight: Any
) -> ClusterErrors:
    schema = model.schema
    if not schema.layout.named:
        names = tuple(find_name(name, schema.layout.names) for name in names)
    roles = replace(schema.roles, cluster=list(names), time=None, cv=None)
    layout = replace(schema.layout, cluster=names, time=None, fold=None)
    asked = replace(schema, roles=roles, encoder=replace(schema.encoder, layout=layout))
    source = open_source(X, y, weight, roles, n_folds=2, seed=0, schema=asked)
    _require_training_rows(model, source.schema, source.statistics())
    return cluster_errors(source, model)


def _require_training_rows(model: FittedModel, schema: Schema, statistics: Statistics) -> None:
    count = model.count
    if schema.n_tasks == len(count) and np.allclose(statistics.count, count):
        # Down-weighted rows move a task's means, so only the others can be compared.
        whole = model.by_task(lambda part: part.first.statistics.weight) > (1 - 1e-9) * count
        whole &= model.parts[0].first.are_of_data
        gap = np.abs(model.by_task(lambda part: part.first.statistics.mean) - statistics.mean)
        size = np.sqrt(statistics.scatter() / count[:, None]) + np.abs(statistics.mean)
        if (gap <= 1e-5 * size + 1e-12)[whole].all():
            return
    raise TandemfitError(
        "Cluster-robust errors need the very rows that the model was fitted on "
        f"({format_number(float(count.sum()), 12)} of them), with any weights, and these differ."
    )
