"""What sharing did: the risk along a penalty, how alike tasks are, and how far each was pulled."""

from contextlib import suppress

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import side_by_side
from tandemfit._errors import TandemfitError
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.summaries import Likeness, PenaltyCurve, Sharing, Shrinkage
from tandemfit._models.results.ridges import MOST_GROUPS, Ridges
from tandemfit._uncertainty.similarity import PooledCovariance, cross_signal

TARGETS_DRAWN, FEATURES_DRAWN, TASKS_DRAWN = 3, 6, 80
_SIMILAR_TASKS, _PENALTIES = 20, 16
_FLAT = 1e-10
"""A feature with less than this share of a task's sum of squares does not vary in that task."""


def has_slopes(model: FittedModel) -> bool:
    return any(part.first.scaling.gain.any() for part in model.parts)


def has_errors(model: FittedModel) -> bool:
    return any(part.train.any() for part in model.parts)


def sharing_of(fitted: Ridges) -> Sharing:
    """The same with the statistics and without them."""
    model, several, curve, alike = fitted.model, len(fitted.count) > 1, None, None
    if model.sharing is not None:
        return model.sharing
    studied = has_slopes(model) and has_errors(model)
    if studied and len(model.parts) <= MOST_GROUPS:
        low, high, chosen = fitted.penalty_range(several)
        points = np.geomspace(low, high, _PENALTIES)
        risks = fitted.by_task(lambda ridge: ridge.along(several, points, sampled=True)).T
        train, test = (np.array([*map(fitted.mean, risk)]) for risk in risks)
        curve = PenaltyCurve(points, train, test, chosen)
    if studied and several:
        largest = np.argsort(-fitted.count, kind="stable")[:_SIMILAR_TASKS]
        with suppress(TandemfitError):
            alike = likeness(fitted, np.sort(largest))
    targets = range(min(model.coef.shape[2], TARGETS_DRAWN) * several)
    pulled = (shrinkage_of(model, target, FEATURES_DRAWN, TASKS_DRAWN) for target in targets)
    return Sharing(curve, alike, tuple(pulled))


def likeness(fitted: Ridges, codes: Ints) -> Likeness:
    first = fitted.ridges[0]
    statistics, scaling = first.lines.statistics, first.lines.scaling
    if len(fitted.ridges) == 1:
        covariance = first.covariance
    else:
        # Groups are scaled apart, so comparing across them needs common units.
        statistics = side_by_side([ridge.lines.statistics for ridge in fitted.ridges])
        statistics = statistics.take(np.argsort(np.concatenate(fitted.model.members)))
        scaling = Scaling.of(statistics, intercept=scaling.intercept, standardize=True)
        covariance = PooledCovariance.of(factorize(statistics, scaling), standardize=True)
    chosen = statistics.take(codes)
    factors = factorize(chosen, scaling).reweighted(chosen.count / chosen.weight)
    places = zip(fitted.model.schema.groups[codes], fitted.model.places[codes], strict=True)
    noise = np.array([fitted.ridges[group].noise[place] for group, place in places])
    result = cross_signal(factors, noise, covariance)
    return Likeness(codes, result.signal, result.cosine, result.error)


def shrinkage_of(model: FittedModel, target: int, max_features: int, max_tasks: int) -> Shrinkage:
    """For the level and the features on which tasks differ most, in a sample of all sizes."""
    fitted, own = departures(model, _sample(model, max_tasks), target)
    known = np.isfinite(own)
    order = np.argsort(-np.where(known, np.abs(fitted), 0).mean(axis=0), kind="stable")
    slopes = [j for j in order if j and known[:, j].any()]
    places = np.array([0] * bool(known[:, 0].any()) + slopes[:max_features], np.intp)
    return Shrinkage(places, fitted[:, places], own[:, places])


def departures(model: FittedModel, tasks: Ints, target: int) -> tuple[Floats, Floats]:
    """(B, 1 + d) as fitted and on their own, by ``share_within`` group and then by their code."""
    groups = model.schema.groups[tasks]
    found = [
        _in_part(model.parts[group].first, model.places[np.sort(tasks[groups == group])], target)
        for group in np.unique(groups)
    ]
    fitted, step, squares, count = map(np.concatenate, zip(*found, strict=True))
    unit = np.sqrt(squares.sum(axis=0) / count.sum())
    return fitted * unit, (fitted + step) * unit


def _sample(model: FittedModel, size: int) -> Ints:
    by_size = np.argsort(model.count, kind="stable")
    places: Ints = np.linspace(0, len(by_size) - 1, size).round().astype(np.intp)
    return by_size[np.unique(places)]


def _in_part(part: Lines, tasks: Ints, target: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Departures, least-squares steps and centred sums of squares (B, 1 + d), and weights (B,)."""
    scaling, statistics = part.scaling, part.statistics.take(tasks)
    coef, gain = part.coef[tasks, :, target], scaling.gain
    unit = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
    # One coordinate's step is Xⱼᵀ r / XⱼᵀXⱼ, for the residuals r of the fitted coefficients.
    pull, squares = np.zeros_like(coef), np.zeros_like(coef)
    for block in factorize(statistics, scaling).blocks:
        rows = slice(-1 if scaling.intercept else None)
        x = block.design[:, rows, 1:] * unit
        residual = block.response[:, rows, target] - np.einsum(
            "bkd,bd->bk", x, coef[block.tasks, 1:]
        )
        pull[block.tasks, 1:] = np.einsum("bkd,bk->bd", x, residual)
        squares[block.tasks, 1:] = np.einsum("bkd,bkd->bd", x, x)
    scaled = squares[:, 1:] * np.square(gain)
    squares[:, 1:] *= scaled > _FLAT * scaled.sum(axis=1, keepdims=True)

    fitted = coef - part.population[:, target]
    if scaling.intercept:
        mean = np.column_stack([np.ones(len(tasks)), statistics.mean[:, : len(gain)]])
        residual = statistics.mean[:, len(gain) + target] - np.einsum("bd,bd->b", mean, coef)
        fitted[:, 0] = np.einsum("bd,bd->b", mean, fitted)
        pull[:, 0], squares[:, 0] = statistics.weight * residual, statistics.weight
    step = np.divide(pull, squares, out=np.full_like(pull, np.nan), where=squares > 0)
    return fitted, step, squares, statistics.weight
