"""Held-out errors of lines under squared loss, from statistics and a sample of the rows.

Folds are scored through their factors. Without folds, each row is left out in closed form; and
without rows, or with very many, the random-matrix estimate stands in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tandemfit._engine import posterior
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.noise import own_noise
from tandemfit._engine.passes import (
    ROWS_FOR_BANDS,
    SAMPLE_ROWS,
    Mapped,
    RowSource,
    add_terms,
    even_spread,
    sample_size,
)
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution
from tandemfit._families.intervals.residuals import Unseen
from tandemfit._models.fitting.held_out import HeldOut
from tandemfit._models.fitting.training import Fit, Learned, Training
from tandemfit._uncertainty.assessment import MODEL, SEPARATE, Assessment, unit_sums

_GCV_SAMPLE_ROWS = 25_000
_FEW_ROWS = 2000
STILL_ROWS = 5
"""Among fewer rows, a target may stand still by chance."""


@dataclass(frozen=True)
class _FitNoise:
    """What a fit knows of each task's noise."""

    variance: Floats
    """(T, q)"""
    dof: Floats
    telling: Bools
    """(T,) all but those whose target never moves: they say nothing of the others' errors."""
    weight: Floats
    """(T,) the tasks' weights in the fit."""
    unit: Floats | float = 1.0
    """(q,) the fit's overall noise variance, over that of the fit to all rows."""

    @classmethod
    def of(cls, training: Training, fit: Fit) -> "_FitNoise":
        statistics = training.statistics
        moves = statistics.scatter(statistics.n_features).any(axis=1)
        own = own_noise(fit.errors, training.weights.weight)
        return cls(*own, moves | (statistics.count < STILL_ROWS), training.weights.weight)

    def in_fold(self, fit: Fit, whole: Fit) -> "_FitNoise":
        # A fold may split the same total variance differently between noise and coefficients.
        own, overall = fit.solution.shared.noise, whole.solution.shared.noise
        unit = np.divide(own, overall, out=np.ones_like(own), where=(own > 0) & (overall > 0))
        return _FitNoise(*own_noise(fit.errors, self.weight), self.telling, self.weight, unit)

    def unseen(self, rows: Rows, errors: Floats, inflation: Floats) -> Unseen:
        """For ``errors`` (n, q) whose variance is the noise's times ``inflation`` (n,)."""
        count, noise = self.telling[rows.task] * rows.repeats, self.variance[rows.task] / self.unit
        given = rows.y, rows.y - errors, np.zeros_like(errors), count, np.ones(len(rows))
        return Unseen(
            *given, inflation[:, None] * self.unit + 0 * errors, noise, self.dof[rows.task]
        )


def gcv_will_do(training: Training) -> bool:
    """Whether the rows are gone, or so many that no row has leverage to speak of."""
    count, d = training.statistics.count, training.statistics.n_features
    if training.rows is None:
        return True
    return training.rows.n_rows > SAMPLE_ROWS and 10 * np.minimum(count, d + 1).sum() < count.sum()


@dataclass(frozen=True)
class FoldSums:
    training: Training
    learned: Learned

    def held_out(self) -> HeldOut:
        training, learned = self.training, self.learned
        method, errors, unseen = self._scored(sampling=True)
        squares = posterior.squared_errors(training.splits[0].plain, learned.coefs[0])
        if unseen is not None and not unseen.repeats.all():
            unseen = unseen.take(unseen.repeats > 0) if unseen.repeats.any() else None
        train = squares / training.statistics.weight[:, None]
        unseen = unseen if unseen and len(unseen.repeats) else None
        trusted = errors.squares[:, MODEL].sum(axis=0)
        return HeldOut(method, self._with_outliers(errors), trusted, train, unseen)

    def errors(self) -> Assessment:
        return self._with_outliers(self._scored(sampling=False)[1])

    def _with_outliers(self, errors: Assessment) -> Assessment:
        return errors.with_misses(*self.training.outliers.powers[1:])

    def _scored(self, *, sampling: bool) -> tuple[str, Assessment, Unseen | None]:
        """``sampling`` asks for single rows too."""
        training, learned, folds = self.training, self.learned, self.training.folds
        held = sum(split.held.count.sum() for split in training.splits if split.held is not None)
        # The rows of a model that partial_fit goes on from are in no fold.
        if folds.sampled or held > (0 if folds.asked else training.statistics.count.sum() / 2):
            method, (errors, unseen) = "folds", _by_folds(training, learned, sampling)
        elif gcv_will_do(training) or training.statistics.count.sum() < 2:
            method, (errors, unseen) = "gcv", _by_gcv(training, _contenders(training, learned))
        else:
            method, (errors, unseen) = "loo", _by_leaving_out(training, learned)
        return method, errors, unseen


def _contenders(training: Training, learned: Learned) -> tuple[Fit, ...]:
    return learned.references[0], training.pooled[0], training.separate[0]


def _by_leaving_out(training: Training, learned: Learned) -> tuple[Assessment, Unseen]:
    assert training.rows is not None
    fits, step = _contenders(training, learned), -(-training.rows.n_rows // SAMPLE_ROWS)
    solutions, noise = [fit.solution for fit in fits], _FitNoise.of(training, fits[0])
    score = partial(_score_left_out, training.whole, solutions, noise, step)
    unseen, sums = training.rows.reduce(score, _merge_left_out)
    return Assessment.of_units(sums), unseen


_LeftOut = tuple[Unseen, tuple[Floats, ...]]


def _score_left_out(
    factors: Factors, solutions: list[Solution], noise: _FitNoise, step: int, rows: Rows
) -> _LeftOut:
    """The scores of every ``step``-th row, and the sums over all."""
    weight = noise.weight[rows.task]
    errors, variances = posterior.leave_one_out(factors, solutions, rows, weight)
    some = slice(None) if step == 1 else even_spread(len(rows)) < 1 / step
    scored = noise.unseen(rows.take(some), errors[0, some], 1 + (weight * variances[0])[some])
    # A row must not vouch for itself through its task's noise.
    own = np.square(scored.error) * posterior.left_out(rows)[some, None]
    dof = np.maximum(scored.dof - 1, 0)
    rest = np.maximum(scored.noise * scored.dof[:, None] - own, 0)
    scored = scored._replace(noise=rest / np.maximum(dof, 0.5)[:, None], dof=dof)
    by_row = np.ascontiguousarray(np.square(errors).transpose(1, 0, 2))
    return scored, unit_sums(rows.task, factors.n_tasks, by_row, None, rows.count)


def _merge_left_out(parts: list[_LeftOut]) -> _LeftOut:
    return Unseen.join([part[0] for part in parts]), add_terms([part[1] for part in parts])


def _by_gcv(training: Training, fits: tuple[Fit, ...]) -> tuple[Assessment, Unseen | None]:
    errors = np.stack([fit.errors.gcv() for fit in fits], axis=1)
    model, scored = fits[0].errors, None
    if training.rows is not None:
        # A residual on a fitted row is smaller than the noise by its task's share of slack.
        coef, slack = training.whole.scaling.to_user(fits[0].coef), model.slack / model.count
        score = partial(_score_fitted, coef, slack, _FitNoise.of(training, fits[0]))
        scored = training.rows.thinned(_GCV_SAMPLE_ROWS).reduce(score, Unseen.join)
    return Assessment.normal(model.count * (model.slack > 0), errors), scored


def _score_fitted(coef: Floats, slack: Floats, noise: _FitNoise, rows: Rows) -> Unseen:
    errors = posterior.residuals(rows, coef)
    return noise.unseen(rows, errors, np.maximum(slack[rows.task], 1e-30))


def _by_folds(
    training: Training, learned: Learned, sampling: bool
) -> tuple[Assessment, Unseen | None]:
    n_tasks, resize = len(training.tasks), not training.folds.asked
    sums, judges, whole = [], {}, _FitNoise.of(training, learned.references[0])
    for i, split in enumerate(training.splits[1:], 1):
        assert split.held is not None
        coefs = learned.coefs[i], training.pooled[i].coef, training.separate[i].coef
        squares = np.diagonal(posterior.error_products(split.held, coefs), 0, 2, 3).mT
        sums.append(unit_sums(np.arange(n_tasks), n_tasks, squares, split.held.count))
        if sampling:
            reference, coef = learned.references[i], split.train.scaling.to_user(coefs[0])
            noise = whole.in_fold(reference, learned.references[0])
            judges[split.fold] = reference.factors, reference.solution, coef, noise
    errors = Assessment.of_units(add_terms(sums))
    if resize:
        # A pooled fit has all the tasks' rows, so a fifth more changes little.
        model, separate = map(_gain_from_all_rows, (learned.references, training.separate))
        errors = errors.scaled(np.column_stack([model, np.ones(n_tasks), separate]))
    sample = (
        training.rows.thinned(sample_size(training.statistics))
        if training.rows and sampling
        else None
    )
    unseen = sample.reduce(partial(_score_held_out, judges), Unseen.join) if sample else None
    if training.folds.sampled:
        errors = _for_all_rows(training, learned, errors, unseen)
    # Leaving out a row that had no weight would push its prediction away from it.
    if resize and unseen and sample and not training.outliers.rows.any():
        unseen = _with_left_out(unseen, training, learned, whole, sample)
    return errors, unseen


def _with_left_out(
    held: Unseen, training: Training, learned: Learned, noise: _FitNoise, sample: RowSource
) -> Unseen:
    """The folds' residuals, and where those are few, the errors of leaving one row out.

    On few rows the deal of the folds moves a quantile, and leaving one out has no deal: half of
    each then counts. Where only the first folds were scored, other rows make up the number.
    """
    share, lacking = 1.0, ROWS_FOR_BANDS - len(held.repeats)
    if training.folds.sampled and lacking > ROWS_FOR_BANDS / 5:
        folds = [split.fold for split in training.splits[1:]]
        size = lacking * sample.n_rows // max(sample.n_rows - len(held.repeats), 1)
        sample = Mapped(sample.thinned(size), partial(_outside, folds))
    elif sample.n_rows < _FEW_ROWS:
        share = 0.5
    else:
        return held
    reference = learned.references[0]
    score = partial(_score_left_out, reference.factors, [reference.solution], noise, 1)
    both = held, sample.reduce(score, _merge_left_out)[0]
    # Where the two disagree, the folds stand: a row's copies, for one, flatter leave-one-out.
    sizes = [own.repeats @ np.abs(own.error) / (own.repeats.sum() + 1e-300) for own in both]
    if (np.abs(sizes[0] - sizes[1]) > 0.1 * sizes[0]).any():
        return held
    return Unseen.join([own._replace(repeats=own.repeats * share) for own in both])


def _outside(folds: list[int], rows: Rows) -> Rows:
    assert rows.fold is not None
    return rows.take(~np.isin(rows.fold, folds))


def _for_all_rows(
    training: Training, learned: Learned, held: Assessment, rows: Unseen | None
) -> Assessment:
    """From the errors on the first folds to every task's.

    The folds set the overall level of each fit's error, and the random-matrix estimate, which
    reads all the rows, how it is spread over the tasks. Whether the folds' rows happen to be hard
    shows in the errors that the fit to all rows makes on them, and is divided out.
    """
    count, weight = training.statistics.count, training.weights.weight[:, None]
    fits, folds = _contenders(training, learned), [split.held for split in training.splits[1:]]
    # Separate fits may pass through their rows, so the pooled one speaks for both baselines.
    coefs = learned.coefs[0], fits[1].coef

    def squares_on(factors: Factors) -> Floats:
        return np.diagonal(posterior.error_products(factors, coefs).sum(axis=0), 0, 1, 2).T[
            [0, 1, 1]
        ]

    seen = sum((squares_on(fold) for fold in folds if fold is not None), np.zeros((3, 1)))
    everywhere = squares_on(training.splits[0].plain)
    errors = np.stack([fit.errors.gcv() for fit in fits], axis=1)
    errors[:, [MODEL, SEPARATE]] /= weight[..., None]
    level = held.squares.sum(axis=0) * _ratio(everywhere, seen, count.sum() / held.count.sum())
    result = Assessment.normal(count, errors * _ratio(level, np.tensordot(count, errors, 1), 1))
    if rows is None or not rows.repeats.any():
        return result
    # Errors with heavy tails make the sum less certain than normal ones would.
    squares = np.square(rows.error).sum(axis=1)
    mean, second = (np.average(squares**power, weights=rows.repeats) for power in (1, 2))
    variance = (_ratio(second, mean**2, 1) - 1) * level[MODEL].sum() ** 2 / count.sum()
    # What a row adds by being unseen is known from the scored rows alone.
    unseen = max(1 - float(_ratio(seen[MODEL].sum(), held.squares[:, MODEL].sum(), 1)), 0)
    variance = variance * (1 + unseen * (count.sum() / held.count.sum() - 1))
    widen = max(float(_ratio(variance, result.covariance[:, MODEL, MODEL].sum(), 1)), 1)
    return replace(result, covariance=widen * result.covariance)


def _ratio(top: Any, bottom: Any, otherwise: float) -> Floats:
    return np.divide(top, bottom, out=np.full(np.shape(top), float(otherwise)), where=bottom > 0)


def _gain_from_all_rows(fits: Sequence[Fit]) -> Floats:
    """(T,) the error with all rows over that with a fold's, by the random-matrix estimate.

    One task's ratio is noisy, so all get the typical one. A task with no more rows than there are
    folds loses one row to each, which is leave-one-out already. That row's absence
    still costs a small task's mean: with leverage h, the error is 1 / (1 − h) in place of 1 + h.
    """
    whole, *folds = (fit.errors.gcv() for fit in fits)
    count, smaller = fits[0].errors.count, np.mean(folds, axis=0)
    large = count > len(folds)
    known = large[:, None] & (whole > 0) & (np.min(folds, axis=0) > 0)
    leverage = np.clip(count - fits[0].errors.slack, 0, 1) / np.maximum(count, 2) * (count > 1)
    if not known.any():
        return 1 - leverage**2
    logs = np.clip(np.log(whole[known] / smaller[known]), -1, 1)
    typical = np.average(logs, weights=count[np.nonzero(known)[0]])
    return np.where(large, np.clip(np.exp(typical), 0.6, 1), 1) * (1 - leverage**2)


def _score_held_out(
    judges: dict[int, tuple[Factors, Solution, Floats, _FitNoise]],
    rows: Rows,
) -> Unseen:
    parts = []
    for fold, (factors, solution, coef, noise) in judges.items():
        held = rows.take(rows.in_fold(fold))
        fitted = posterior.fitted_variance(
            factors, solution, factors.scaling.design(held.x), held.task
        )
        errors = posterior.residuals(held, coef)
        parts.append(noise.unseen(held, errors, 1 + noise.weight[held.task] * fitted))
    return Unseen.join(parts)
