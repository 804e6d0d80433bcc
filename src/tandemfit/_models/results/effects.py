"""What each feature does in the average task, and how well that is known.

The estimate is the mean of the tasks' coefficients. Its error is that of the same mean fitted
without shrinkage, as a mixed model would give it, plus the gap between the two.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._columns.labels import as_text
from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.priors import prior_variance
from tandemfit._engine.solver import pool
from tandemfit._engine.statistics import Statistics
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.coefficients import task_variances
from tandemfit._models.results.reading import Reading
from tandemfit._uncertainty.standard_errors import posterior


@dataclass(frozen=True)
class Effects:
    """E effects on q linear predictors. Features with curves are left out.

    A number has one. A category has one for each label but the most common, which they are measured
    from. A date has its trend, and two between opposite seasons.
    """

    column: list[str]
    label: list[tuple[str, str] | None]
    """A label, and the one that it is compared with."""
    scale: Floats
    """(E,) the feature's standard deviation."""
    estimate: Floats
    """(E, q)"""
    half: Floats
    """(E, q) half the width of the interval; NaN where the data say nothing."""
    spread: Floats
    """(E, q) the standard deviation of the tasks' true slopes; NaN for labels."""
    opposed: Floats
    """(E, q, 2) as ``Reading.slopes``."""


def main_effects(model: FittedModel, level: float) -> Effects:
    schema, contrasts = model.schema, list(_contrasts(model.schema))
    place, base = (np.array([c[i] for c in contrasts], np.intp) for i in (2, 3))
    found = [
        _in_part(model, part, tasks, place, base)
        for part, tasks in zip(model.parts, model.members, strict=True)
    ]
    mean, gap, variance, unsteadiness, spread, opposed = map(np.stack, zip(*found, strict=True))
    # A group in which a feature tells nothing has no say in its effect.
    share = np.array(list(map(len, model.members)))[:, None, None] * ~np.isnan(variance)
    with np.errstate(invalid="ignore", divide="ignore"):
        share = share / share.sum(axis=0)
        estimate, variance = (share * mean).sum(axis=0), (share**2 * np.nan_to_num(variance)).sum(0)
        dof = np.maximum(variance**2 / (share**4 * np.nan_to_num(unsteadiness)).sum(axis=0), 1)
    error = np.sqrt(variance + np.square((share * gap).sum(axis=0)))
    spread = np.sqrt((share * (spread**2 + np.square(mean - estimate))).sum(axis=0))
    first = np.isnan(opposed[..., :1]).argmin(axis=0)
    # A sine or a cosine moves by 2 between opposite seasons.
    step = np.array([2 if c[1] and not c[3] else 1 for c in contrasts])[:, None]
    return Effects(
        *([c[0] for c in contrasts], [c[1] for c in contrasts]),
        scale=_spreads([part.first.statistics for part in model.parts])[place - 1] / step[:, 0],
        estimate=step * estimate,
        half=step * error * scipy.special.stdtrit(dof, 0.5 + level / 200),
        spread=np.where((base == 0)[:, None] & (schema.n_tasks > 1), step * spread, np.nan),
        opposed=np.take_along_axis(opposed, first[None], axis=0)[0],
    )


def _contrasts(schema: Schema) -> Iterator[tuple[str, tuple[str, str] | None, int, int]]:
    """Column, labels, and places among the 1 + d coefficients; the second is 0 if there is none."""
    for name, kind in schema.layout.features.items():
        start = schema.encoder.spans[name].start + 1
        if name in schema.layout.curved:
            continue
        if kind == "date":
            yield name, ("in April", "October"), start + 1, 0
            yield name, ("in January", "July"), start + 2, 0
        if kind != "category":
            yield name, None, start, 0
            continue
        tally = schema.encoder.tallies[name]
        labels, usual = (
            list(map(as_text, tally.labels.values.tolist())),
            int(tally.weights.argmax()),
        )
        for code in sorted(set(range(len(labels))) - {usual}):
            yield name, (labels[code], labels[usual]), start + code, start + usual


def _in_part(
    model: FittedModel, part: GroupFit, tasks: Ints, place: Ints, base: Ints
) -> tuple[Floats, ...]:
    """(E, q) each: the estimate, its gap, the variance v, v² / freedom, and the tasks' spread."""
    reading, gain = Reading.of(model.schema, part), np.append(0, part.first.scaling.gain)
    vectors = np.zeros((len(place), len(gain)))
    for places, sign in (place, 1), (base, -1):
        vectors[np.arange(len(place)), places] = sign * gain[places]
    usual = (
        ~part.first.weights.outliers
        if not part.first.weights.outliers.all()
        else part.first.weights.outliers
    )
    average = part.coef[usual].mean(axis=0)
    mean = average[place] - average[base] * (base > 0)[:, None]

    columns, n_tasks = [], len(tasks)
    for own in part.lines:
        free = pool(own.factors, own.reference.prior).shared(0)
        total = free.variance_of(vectors[None])[0]
        # What tasks' differences add is known to as many degrees of freedom as there are tasks.
        between = np.minimum(prior_variance(own.reference.prior, vectors) / n_tasks, total)
        between = np.where(reading.constant[place], total, between) * (n_tasks > 1)
        rows = max(float(own.statistics.count.sum()) - len(gain), 1)
        unsteadiness = between**2 / max(n_tasks - 1, 1) + (total - between) ** 2 / rows
        noise, spread = own.reference.shared.noise, task_variances(own, False)[2][place]
        columns.append(
            (vectors @ free.coef, np.outer(total, noise), np.outer(unsteadiness, noise**2), spread)
        )
    unshrunk, variance, unsteadiness, spread = map(np.hstack, zip(*columns, strict=True))

    if model.clustered is not None:
        # A shock that is common to the tasks moves their mean as much as it moves each.
        plain = [posterior(own.factors, own.reference) for own in part.lines]
        noises = [own.reference.shared.noise for own in part.lines]
        each = [
            (p.own_noise + p.borrowed)[..., None] * n for p, n in zip(plain, noises, strict=True)
        ]
        excess = model.clustered.variance[tasks] - np.concatenate(each, axis=2)
        if len(excess := excess[~np.isnan(excess[:, 0, 0])]):
            common = np.maximum(np.median(excess, axis=0), 0)
            variance = variance + common[place] + common[base] * (base > 0)[:, None]
    variance[reading.unidentified[place] | (reading.unidentified[base] & (base > 0))] = np.nan
    spread = np.where(reading.constant[place, None], np.nan, spread if n_tasks > 1 else 0)
    return mean, mean - unshrunk, variance, unsteadiness, spread, reading.slopes[place]


def _spreads(parts: list[Statistics]) -> Floats:
    """(d,) over all rows."""
    weight, mean = (
        np.concatenate(own) for own in zip(*((p.weight, p.mean) for p in parts), strict=True)
    )
    squares = sum(part.scatter().sum(axis=0) for part in parts)
    squares += weight @ np.square(mean - weight @ mean / weight.sum())
    return np.sqrt(squares / weight.sum())[: parts[0].n_features]
