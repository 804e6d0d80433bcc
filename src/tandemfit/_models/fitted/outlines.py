"""From the tasks' statistics to the outlines that predictions read in their place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._engine.solver import Solution
from tandemfit._models.fitted.batches import Batch, in_batches
from tandemfit._models.fitted.contrasts import references
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.summaries import Outline
from tandemfit._uncertainty.new_tasks import population_errors, prior_shares
from tandemfit._uncertainty.row_variance import Blur, Moments, are_rare, frequencies, task_numbers


def outlined(schema: Schema, parts: Sequence[GroupFit]) -> tuple[GroupFit, ...]:
    """The ``parts``, with an outline for all their lines. Each of those remembers its own."""
    lacking = [v for part in parts for v in part.lines if not (v.outline or v.outlined)]
    with one_blas_thread():
        found = (outline for batch in in_batches(lacking) for outline in _outlines(schema, batch))
        for lines, outline in zip(lacking, found, strict=True):
            lines.remember(outline)
    return tuple(replace(p, lines=tuple(v.outlined or v for v in p.lines)) for p in parts)


def _outlines(schema: Schema, batch: Batch) -> Iterator[Outline]:
    factors, posteriors, weights = batch.factors, batch.posteriors, batch.weights
    moments = Moments.of(factors, posteriors, np.where(batch.original, weights.weight, np.inf))
    statistics, gain, d = batch.statistics, posteriors.units.gain, schema.n_features
    mean = posteriors.means(statistics.mean[:, :d], statistics.weight * batch.original)
    variance = moments.variances[1] - np.square((mean - posteriors.units.centre[:, :d]) * gain)
    frequency = frequencies(variance, *((end - mean) * gain for end in schema.bounds))
    rare = are_rare(frequency, posteriors.sums(statistics.count * batch.original))

    solutions = list(posteriors.solutions)
    if rare.any():
        blur = Blur.of(rare, mean, gain, references(schema))
        moments = Moments(blur.covariance(moments.within), blur.covariance(moments.total))
        information = variance * posteriors.sums(statistics.weight * weights.weight)[:, None]
        roots = blur.shared_errors(posteriors.errors, information)
        for group in np.flatnonzero(rare.any(axis=1)).tolist():
            if (own := solutions[group]).shared.variance:
                solutions[group] = Solution(own.prior, replace(own.shared, spread=roots[group]))
    blurred = posteriors.with_solutions(solutions)
    population = np.array([own.population for own in batch.lines])
    shares = prior_shares(factors, posteriors, population, batch.noise, weights, batch.scored)
    return map(
        Outline,
        (own.shared.spread for own in solutions),
        map(Moments, moments.within[:, None], moments.total[:, None]),
        frequency,
        batch.split(task_numbers(factors, blurred, moments, frequency)),
        shares,
        _new_task_errors(batch),
    )


def _new_task_errors(batch: Batch) -> Sequence[Floats]:
    if len(batch.lines) == 1 or all(own.chosen_error is not None for own in batch.lines):
        return [own.new_task_error for own in batch.lines]
    found = population_errors(batch.statistics, batch.factors, batch.posteriors, batch.weights)
    each = zip(batch.lines, found, strict=True)
    return [error if own.chosen_error is None else own.chosen_error for own, error in each]
