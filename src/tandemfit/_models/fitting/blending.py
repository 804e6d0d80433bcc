"""The default model: the candidates, weighted by their errors on held-out folds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.batching import BATCH_CELLS
from tandemfit._engine.blend import blend_weights
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.posterior import error_products
from tandemfit._engine.solver import Solution, task_coefficients
from tandemfit._models.fitted.rules import Blend
from tandemfit._models.fitting.candidates import CANDIDATES
from tandemfit._models.fitting.training import Learned, Split, Training
from tandemfit._uncertainty.new_tasks import choose_for_new_tasks

_LEAST_GAIN = 0.05
"""Tasks that barely follow the shared intercept keep their own totals anyway."""
_CLEAR = 6.0
"""A saving, in the same units, that a useless candidate makes by chance one time in a hundred."""


def learn_blend(training: Training) -> Learned:
    """Fit each candidate that applies on every split, and weigh them."""
    fits: dict[str, Learned] = {}
    notes = []
    for name, candidate in CANDIDATES.items():
        if training.priors and not candidate.with_terms:
            continue
        if training.whole.n_features > candidate.most_features:
            notes.append(
                f"The {name} covariance was left out, as too costly for more than "
                f"{candidate.most_features} features."
            )
            continue
        folds = _promising_folds(training, fits, candidate.trial) if candidate.trial else []
        if folds is not None and (learned := candidate.fit(training, fits)) is not None:
            fits[name] = replace(learned, coefs=[*learned.coefs, *folds])
    weights, coefs = _weigh(training, fits)
    rules = {name: fits[name].rule for name, weight in weights.items() if weight > 0}
    best = max((name for name in fits if CANDIDATES[name].describes), key=weights.__getitem__)
    # The weight of a candidate that knows nothing of a new task passes to the best sharer.
    population = sum(
        weight * fits[name if CANDIDATES[name].shares else best].rule.population
        for name, weight in weights.items()
    )
    references = fits[best].references
    coefs, shift = _keep_totals(training, coefs, references[0].solution)
    rule = Blend(weights, rules, population + shift)
    new_tasks = choose_for_new_tasks(
        training.statistics,
        training.splits[0].plain,
        training.weights,
        rule.population,
        references[0].solution,
        training.pooled[0].solution,
    )
    return Learned(rule, coefs, references, notes, new_tasks)


def _keep_totals(
    training: Training, coefs: list[Floats], reference: Solution
) -> tuple[list[Floats], Floats]:
    """Move the shared intercept until the predictions add up; also return the move (1 + d, q).

    Where noise grows with the level, weighting by it favours the low tasks. Outliers do not count.
    """
    whole, none = training.whole, np.zeros_like(reference.population)
    if not (training.weights.power and whole.scaling.intercept):
        return coefs, none
    unit = none.copy()
    unit[0] = 1
    response = task_coefficients(whole, reference.prior, reference.population + unit)
    response -= reference.coefficients(whole)
    moves = []
    for split, coef in zip(training.splits, coefs, strict=True):
        x, y = (sums[~training.weights.outliers] for sums in split.plain.collect(_sums))
        missed, gain = (
            np.einsum("tm,tmq->q", x, own[~training.weights.outliers]) for own in (coef, response)
        )
        moves.append((y.sum(axis=0) - missed) / np.maximum(gain, _LEAST_GAIN * x[:, 0].sum()))
    return [coef + move * response for coef, move in zip(coefs, moves, strict=True)], moves[
        0
    ] * unit


def _sums(block: Block) -> tuple[Floats, Floats]:
    """Each task's sums of the intercept's column and the features, and of the targets."""
    weight = block.weight[:, None]
    return np.hstack([weight, weight * block.mean_x]), weight * block.mean_y


def _weigh(
    training: Training, candidates: Mapping[str, Learned]
) -> tuple[dict[str, float], list[Floats]]:
    """The weights, and the blend's coefficients on every split."""
    prior = np.array([CANDIDATES[name].prior_weight for name in candidates])
    prior /= prior.sum()
    doubted = np.array([CANDIDATES[name].doubted for name in candidates])
    by_split = list(zip(*(c.coefs for c in candidates.values()), strict=True))
    losses = _losses(training, training.splits[1:], by_split[1:])
    total = sum(losses, np.zeros((len(prior), len(prior))))
    weights = [cautious_weights(total, prior, doubted)] * len(by_split)
    if not (training.folds.sampled or training.settles(len(prior))):
        # A fold is scored with weights from the other folds, so the reported error stays honest.
        others = (np.delete(losses, i, 0).sum(axis=0) for i in range(len(losses)))
        weights[1:] = [cautious_weights(total, prior, doubted) for total in others]
    coefs = [_mixed(*pair) for pair in zip(weights, by_split, strict=True)]
    return dict(zip(candidates, weights[0].tolist(), strict=True)), coefs


def _mixed(weights: Floats, coefs: Sequence[Floats]) -> Floats:
    first, *rest = np.flatnonzero(weights).tolist()
    total = weights[first] * coefs[first]
    step = max(BATCH_CELLS // total[0].size, 1)
    for c, start in product(rest, range(0, len(total), step)):
        total[start : start + step] += weights[c] * coefs[c][start : start + step]
    return total


def _losses(
    training: Training, folds: Sequence[Split], coefs: Sequence[Sequence[Floats]]
) -> Floats:
    """``fold_losses`` of each fold's C sets of coefficients."""
    held = [split.held for split in folds if split.held is not None]
    if not held:
        return np.zeros((0, 1, 1))
    products = np.stack([error_products(*pair) for pair in zip(held, coefs, strict=True)])
    # An outlier task may have too few rows to show its noise, and its luck would decide.
    say = training.weights.weight * ~training.weights.outliers
    return fold_losses(products, np.stack([own.count for own in held]), say)


def _promising_folds(
    training: Training, fits: Mapping[str, Learned], trial: Callable[[Factors, bool], Floats | None]
) -> list[Floats] | None:
    """A doubted candidate's coefficients on each fold, while it is on course for a clear saving."""
    folds, coefs, loss = training.splits[1:], list[Floats](), np.zeros((len(fits) + 1,) * 2)
    prior = np.array([*(CANDIDATES[name].prior_weight for name in fits), 0])
    prior /= prior.sum()
    for i, fold in enumerate(folds, 1):
        if (coef := trial(fold.plain, bool(coefs))) is None and not coefs:
            return None
        coefs.append(fits["ridge"].coefs[i] if coef is None else coef)
        each = [*(fit.coefs[i] for fit in fits.values()), coefs[-1]]
        loss += _losses(training, [fold], [each])[0]
        without, best = blend_weights(loss[:-1, :-1], prior[:-1]), blend_weights(loss, prior)
        if without @ loss[:-1, :-1] @ without - best @ loss @ best <= _CLEAR * i / len(folds):
            return None
    return coefs or None


def fold_losses(products: Floats, count: Floats, task_weight: Floats) -> Floats:
    """(F, C, C) each fold's error cross-products, in units of the evidence in one row.

    ``products`` (F, T, q, C, C) are the candidates' on each fold's rows of each task, of which
    there are ``count`` (F, T).
    """
    unit = np.diagonal(np.einsum("t,ftqab->qab", task_weight, products), 0, 1, 2).min(axis=1)
    gain = np.divide(count.sum(), unit, out=np.zeros_like(unit), where=unit > 0)
    losses: Floats = np.einsum("t,q,ftqab->fab", task_weight, gain, products)
    return losses


def cautious_weights(loss: Floats, prior: Floats, doubted: Bools) -> Floats:
    """As ``blend_weights``, but the ``doubted`` candidates join only if they clearly help."""

    def among(tried: Bools) -> Floats:
        weights = np.zeros_like(prior)
        weights[tried] = blend_weights(loss[np.ix_(tried, tried)], prior[tried])
        return weights

    admitted, best = ~doubted, among(~doubted)
    for candidate in np.flatnonzero(doubted):
        tried = admitted | (np.arange(len(prior)) == candidate)
        trial = among(tried)
        if best @ loss @ best - trial @ loss @ trial > _CLEAR:
            admitted, best = tried, trial
    return best
