"""A fit with random intercepts or curves. Rows too many to hold are read in a few passes."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._engine.passes import ROWS_FOR_BANDS, add_terms, enough_folds
from tandemfit._engine.rows import Rows
from tandemfit._engine.tuning import Penalties
from tandemfit._errors import TandemfitError
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.terms import Intercepts, Terms
from tandemfit._models.fitting import advice
from tandemfit._models.fitting.cluster_errors import cluster_errors, wants_clusters
from tandemfit._models.fitting.fit import gaussian_model
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.share_within import rows_by_group
from tandemfit._models.fitting.term_design import counts_of, intercepts_of
from tandemfit._models.fitting.term_group import TermGroup, fit_splits
from tandemfit._models.fitting.term_lines import finish_group
from tandemfit._models.fitting.term_passes import Cells
from tandemfit._progress import progress
from tandemfit._sources.source import Source
from tandemfit._terms.design import Design

_MANY_ROWS = 30_000


def fit_with_terms(
    source: Source, method: Method, penalties: Callable[[Schema, Ints], Penalties]
) -> FittedModel:
    schema = source.schema
    if not source.has_rows:
        raise TandemfitError(
            "The tasks' statistics are too large to leave the workers, and random_intercepts and "
            "curves need them in one place. Use fewer features or fewer tasks."
        )
    # Large products with the curves' columns are worth BLAS's own threads.
    large = bool(schema.layout.curved) and source.n_rows > _MANY_ROWS * schema.n_groups
    threads = nullcontext() if large else one_blas_thread()
    with threads, progress("Fitting", 2 * schema.n_groups) as advance:
        sizes = _fold_sizes(source)
        folds = np.flatnonzero(sizes[1:] * (np.count_nonzero(sizes) > 1))
        # Trees learn from every row's held-out prediction, but enough rows will do for the rest.
        if not (schema.layout.curved or schema.layout.within or schema.roles.asks_for_folds):
            folds = folds[: enough_folds(sizes[1:][folds], ROWS_FOR_BANDS)] if len(folds) else folds
        groups = []
        for tasks, rows in zip(
            Segments.of(schema.groups, 0).members(), rows_by_group(source), strict=True
        ):
            assert rows is not None
            groups.append(TermGroup(source, tasks, rows, method, penalties(schema, tasks), folds))
            advance(1)
        splits = _intercepts(groups, folds)
        finished = []
        for group in groups:
            group.refine_curves(splits[0])
            finished.append(finish_group(group, splits))
            advance(1)
        parts = [part for part, _ in finished]
        terms = Terms(
            splits[0],
            tuple(curves for _, curves in finished if curves),
            np.stack([group.line_doubt for group in groups]),
        )
        clustered = cluster_errors(source, parts, terms=terms) if wants_clusters(source) else None
    advice.warn_of_light_weights([part.statistics for part in parts], source.n_rows)
    return gaussian_model(source, parts, [group.wild for group in groups], clustered, terms)


def _fold_sizes(source: Source) -> Floats:
    """The rows that no fold holds out, and then each fold's."""

    def count(rows: Rows) -> Floats:
        assert rows.fold is not None
        return np.bincount(rows.fold + 1, minlength=source.n_folds + 1).astype(float)

    if source.in_memory:
        return source.reduce(count, add_terms)
    sizes = [cell.count.sum() for cell in source.fold_statistics()]
    return np.array([sum(sizes[source.n_folds :]), *sizes[: source.n_folds]])


def _intercepts(groups: list[TermGroup], folds: Ints) -> list[Intercepts | None]:
    """For all the rows, and then without each fold. A level has one intercept across the groups."""
    first, schema = groups[0], groups[0].schema
    if not schema.levels:
        return [None] * (len(folds) + 1)
    if first.has_all_levels:
        design, count, holds = first.terms.design, counts_of(first.rows), first.holds
        fits = first.fits
    else:
        cells = Cells.merge([group.cells() for group in groups])
        count, weight, sums = cells.sums[:, 0], cells.sums[:, 1], cells.sums[:, 2:]
        totals, squares = np.split(sums, 2, axis=1)
        means, q = totals / (weight[:, None] + 1e-300), len(first.fits)
        within = np.maximum(squares - totals * means, 0)
        ones = np.full((len(count), 1), float(first.method.intercept))
        n_levels, none = first.terms.n_levels, np.zeros(0, np.intp)
        design = Design(
            ones,
            1,
            cells.keys[:, 1],
            schema.n_tasks,
            cells.keys[:, 2:],
            n_levels,
            ones[:, :0],
            none,
        )
        holds = [cells.keys[:, 0] == fold for fold in folds]
        fits = [
            fit_splits(design, means[:, j::q], weight, count, holds, within[:, j::q])
            for j in range(q)
        ]
    kept = [count, *(count * ~held for held in holds)]
    return [intercepts_of([own[i] for own in fits], design, rows) for i, rows in enumerate(kept)]
