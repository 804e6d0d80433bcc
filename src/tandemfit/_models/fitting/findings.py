"""From the tasks' statistics to what is known of the coefficients, found when first needed.

An average effect's error is that of the same mean fitted without shrinkage, plus the gap between
the two. Where features are collinear that mean is undefined, and the shrunk one's error stands in.
"""

from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._models.fitted.batches import Batch, in_batches
from tandemfit._models.fitted.contrasts import references
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.summaries import AverageEffects, Findings
from tandemfit._uncertainty.average_effects import Unshrunk, unshrunk
from tandemfit._uncertainty.posteriors import is_partial
from tandemfit._uncertainty.standard_errors import Posterior, posterior, prior_information
from tandemfit._uncertainty.units import contrasted
from tandemfit._uncertainty.within_between import WithinBetween, unidentified

_VAGUE = 0.75
"""Under a prior that fits T tasks, the shared part's error is 1 / T of their variance."""
_MOST_INFLATION = 100
"""A feature is collinear if the others multiply its coefficient's variance by more."""


class TaskErrors(NamedTuple):
    """(T, 1 + d, q) each."""

    coef: Floats
    of_reference: Floats
    added: Floats
    """By the blend's gap to the reference, and by tuning."""
    of_noise: Floats
    """The part of the reference's that the task's own noise causes."""


class _Found(NamedTuple):
    """Of the tasks (T, 1 + d, q), and then of the groups (G, 1 + d, q)."""

    of_reference: Floats
    added: Floats
    information: Floats
    spread: Floats
    unidentified: Floats
    constant: Floats
    slopes: Floats
    mean: Floats
    gap: Floats
    variance: Floats
    unsteadiness: Floats
    """The variance's square over its degrees of freedom."""
    collinear: Floats


def findings_of(model: FittedModel, *, tuned: bool) -> Findings:
    """``tuned`` says that the amount of sharing was estimated, and so is uncertain too."""
    if model.findings is not None:
        return model.findings
    known: dict[bool, Findings] = vars(model).setdefault("_findings", {})
    if tuned not in known:
        with one_blas_thread():
            known[tuned] = _findings(model, tuned)
    return known[tuned]


def _findings(model: FittedModel, tuned: bool) -> Findings:
    schema, reference, each = model.schema, references(model.schema), []
    for k in range(len(model.parts[0].lines)):
        batches = in_batches([part.lines[k] for part in model.parts], reference)
        each.append(
            [_joined(v, 0) for v in zip(*(_in_batch(b, tuned) for b in batches), strict=True)]
        )
    found = _Found(*(_joined(values, 2) for values in zip(*each, strict=True)))
    own, added = found[:2]
    if len(model.parts) > 1:
        order = np.argsort(np.concatenate(model.members))
        own, added = own[order], added[order]
    variance = found.variance
    if model.clustered is not None:
        # A shock that is common to the tasks moves their mean as much as it moves each.
        excess = (model.clustered.variance[tasks] - own[tasks] for tasks in model.members)
        known = (values[~np.isnan(values[:, 0, 0])] for values in excess)
        common = [np.median(v, axis=0) if len(v) else 0 * variance[0] for v in known]
        variance = variance + np.maximum(common, 0)
    return Findings(
        own + added,
        own,
        found.information if tuned else None,
        found.spread,
        found.unidentified[..., 0] > 0,
        found.constant[..., 0] > 0,
        found.slopes,
        _average(found._replace(variance=variance), np.bincount(schema.groups) * 1.0),
        _scales(model),
    )


def _joined(arrays: tuple[Floats, ...], axis: int) -> Floats:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def task_errors(batch: Batch, known: Posterior) -> TaskErrors:
    noise = batch.posteriors.noise[batch.posteriors.groups, None]
    coef = _joined(tuple(own.coef for own in batch.lines), 0)
    coef = contrasted(coef.mT, batch.posteriors.units.reference).mT
    of_noise = known.own_noise[..., None] * (batch.noise * batch.weights.weight[:, None])[:, None]
    added = np.square(coef - known.coef) + known.tuning[..., None] * noise
    return TaskErrors(coef, of_noise + known.borrowed[..., None] * noise, added, of_noise)


def _in_batch(batch: Batch, tuned: bool) -> _Found:
    factors, posteriors = batch.factors, batch.posteriors
    units, n_tasks = posteriors.units, np.bincount(posteriors.groups)
    information = prior_information(factors, posteriors, batch.original)
    information[n_tasks < 2] = np.inf
    known = posterior(factors, posteriors, information if tuned else None)
    errors, noise = task_errors(batch, known), posteriors.noise[:, None]
    mean = posteriors.means(errors.coef, batch.or_all(~batch.weights.outliers) * 1.0)
    spread = np.where((n_tasks > 1)[:, None, None], _spread(batch, known, errors), np.nan)

    shrunk = posteriors.errors.reported(units)
    marked, constant, slopes, free = _identified(batch, Unshrunk(mean, shrunk, shrunk))
    collinear = marked | (free.variance > _MOST_INFLATION * free.alone)
    collinear[:, 0] = False
    # What tasks' differences add is known to as many degrees of freedom as there are tasks.
    between = posteriors.prior_variances() / n_tasks[:, None]
    total = np.where(collinear, shrunk + between, free.variance)
    between = np.where(constant, total, np.minimum(between, total)) * (n_tasks > 1)[:, None]
    rows = np.maximum(posteriors.sums(factors.count) - total.shape[1], 1)[:, None]
    unsteadiness = between**2 / np.maximum(n_tasks - 1, 1)[:, None] + (total - between) ** 2 / rows
    total[~have_varied(units.gain, units.reference)] = np.nan

    def each(values: Floats | Bools) -> Floats:
        return values[..., None] * np.ones_like(noise)

    return _Found(
        *(errors.of_reference, errors.added, each(information), spread),
        *(each(marked), each(constant), slopes, mean, (mean - free.coef) * each(~collinear)),
        *(each(total) * noise, each(unsteadiness) * noise**2, each(collinear)),
    )


def have_varied(gain: Floats, reference: Ints) -> Bools:
    """(G, 1 + d). A feature that never varied was left out of the fit, and so is unknown."""
    varied = (gain > 0) & ((gain > 0)[:, reference] | (reference < 0))
    return np.pad(varied, ((0, 0), (1, 0)), constant_values=True)


def _identified(batch: Batch, shrunk: Unshrunk) -> tuple[Bools, Bools, Floats, Unshrunk]:
    """What the rows cannot tell, what is constant within tasks, the slopes that disagree, and the
    fit without shrinkage."""
    factors, posteriors = batch.factors, batch.posteriors
    slopes, units = np.full((*shrunk.coef.shape, 2), np.nan), posteriors.units
    if is_partial(posteriors.solutions[0].shared):
        # With twice as many features as rows nothing is identified, and d × d sums are large.
        marked, constant = np.ones((2, *shrunk.variance.shape), bool)
        constant[:], free = False, shrunk
    else:
        found, marked = WithinBetween.of(factors, posteriors), unidentified(factors, posteriors)
        constant, free = np.pad(found.constant, ((0, 0), (1, 0))), unshrunk(factors, posteriors)
        both = np.stack([found.within, found.between], axis=-1)
        slopes[:, 1:] = np.where(found.opposed[..., None], both, np.nan)
    flat = np.array([own.prior.flat for own in posteriors.solutions]) & units.intercept
    marked |= constant & flat[:, None]
    marked[:, 0] &= units.intercept or (units.reference >= 0).any()
    for flags in marked, constant:
        flags[:, 1 + units.reference[units.reference >= 0]] = False
    return marked, constant, slopes, free


def _spread(batch: Batch, known: Posterior, errors: TaskErrors) -> Floats:
    """Shrunk estimates differ less than the true values do, by their own uncertainty."""
    posteriors, usual = batch.posteriors, batch.or_all(batch.weights.freedom.sum(axis=1) == 0) * 1.0
    centre = posteriors.units.coefficients(np.array([v.rule.population for v in batch.lines]))
    noise, groups = posteriors.noise[:, None], posteriors.groups
    squares = posteriors.means(np.square(errors.coef - centre[groups]), usual)
    spread = squares + posteriors.means(known.deviation, usual)[..., None] * noise
    common, n = posteriors.means(known.common, usual)[..., None] * noise, posteriors.sums(usual)
    if (free := (common > _VAGUE * spread) & (n > 1)[:, None, None]).any():
        # A prior this wide shrinks nothing and says nothing. The estimates then differ more than
        # the true values do, by their own noise.
        gaps = errors.coef - posteriors.means(errors.coef, usual)[groups]
        seen = posteriors.sums(np.square(gaps), usual) / np.maximum(n - 1, 1)[:, None, None]
        spread = np.where(free, seen - posteriors.means(errors.of_noise, usual), spread)
    return np.sqrt(np.maximum(spread, 0))


def _average(found: _Found, n_tasks: Floats) -> AverageEffects:
    # A group in which a feature tells nothing, or less than in another, has no say in its effect.
    clear = ~np.isnan(found.variance) & (found.collinear == 0)
    counted = np.where(clear.any(axis=0), clear, ~np.isnan(found.variance))
    share, variance = n_tasks[:, None, None] * counted, np.nan_to_num(found.variance)
    with np.errstate(invalid="ignore", divide="ignore"):
        share = share / share.sum(axis=0)
        estimate, variance = (share * found.mean).sum(axis=0), (share**2 * variance).sum(axis=0)
        dof = np.fmax(variance**2 / (share**4 * found.unsteadiness).sum(axis=0), 1)
    error = np.sqrt(variance + np.square((share * found.gap).sum(axis=0)))
    spread = np.where(found.constant > 0, np.nan, np.nan_to_num(found.spread))
    spread = np.sqrt((share * (spread**2 + np.square(found.mean - estimate))).sum(axis=0))
    return AverageEffects(estimate, error, dof, spread, counted.any(axis=0) & ~clear.any(axis=0))


def _scales(model: FittedModel) -> Floats:
    """(d,) the standard deviations over all rows."""
    statistics = Batch([part.first for part in model.parts]).statistics
    weight, mean = statistics.weight / statistics.weight.sum(), statistics.mean
    squares = statistics.scatter().sum(axis=0) / statistics.weight.sum()
    return np.sqrt(squares + weight @ np.square(mean - weight @ mean))[: statistics.n_features]
