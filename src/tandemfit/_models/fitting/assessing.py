"""Estimate a fitted model's error on new rows, and calibrate its intervals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tandemfit._engine import posterior
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.noise import NoisePrior, own_noise
from tandemfit._engine.passes import (
    ROWS_FOR_BANDS,
    SAMPLE_ROWS,
    Mapped,
    RowSource,
    add_terms,
    even_spread,
    join_terms,
    sample_size,
)
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution
from tandemfit._models.fitting.training import Fit, Learned, Training
from tandemfit._uncertainty.assessment import MODEL, SEPARATE, Assessment, unit_sums
from tandemfit._uncertainty.residuals import Unseen, calibrate
from tandemfit._uncertainty.widths import Widths

_GCV_SAMPLE_ROWS = 25_000
_FEW_ROWS = 2000
_STILL_ROWS = 5
"""Among fewer rows, a target may stand still by chance."""


@dataclass(frozen=True)
class ErrorEstimate:
    method: str
    errors: Assessment
    noise: NoisePrior
    widths: Widths


@dataclass(frozen=True)
class _TaskNoise:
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
    def of(cls, training: Training, fit: Fit) -> "_TaskNoise":
        statistics = training.statistics
        moves = statistics.scatter(statistics.n_features).any(axis=1)
        own = own_noise(fit.errors, training.weights.weight)
        return cls(*own, moves | (statistics.count < _STILL_ROWS), training.weights.weight)

    def in_fold(self, fit: Fit, whole: Fit) -> "_TaskNoise":
        # A fold may split the same total variance differently between noise and coefficients.
        own, overall = fit.solution.shared.noise, whole.solution.shared.noise
        unit = np.divide(own, overall, out=np.ones_like(own), where=(own > 0) & (overall > 0))
        return _TaskNoise(*own_noise(fit.errors, self.weight), self.telling, self.weight, unit)

    def residuals(self, rows: Rows, errors: Floats, inflation: Floats) -> Unseen:
        """For ``errors`` (n, q) whose variance is the noise's times ``inflation`` (n,)."""
        count = self.telling[rows.task] * (1.0 if rows.count is None else rows.count)
        scaled = errors / np.sqrt(inflation[:, None] * self.unit)
        variance = self.variance[rows.task] / self.unit
        return Unseen(scaled, rows.y - errors, count, variance, self.dof[rows.task])


def _calibrated(
    method: str,
    errors: Assessment,
    training: Training,
    noise: NoisePrior,
    terms: Sequence[Floats] | None,
) -> ErrorEstimate:
    if terms is None or not (residuals := Unseen(*terms)).repeats.any():
        return ErrorEstimate(method, errors, noise, Widths.normal(training.statistics))
    return ErrorEstimate(method, errors, *calibrate(residuals, noise))


def gcv_will_do(training: Training) -> bool:
    """Whether the rows are gone, or so many that no row has leverage to speak of."""
    count, d = training.statistics.count, training.statistics.n_features
    if training.rows is None:
        return True
    return training.rows.n_rows > SAMPLE_ROWS and 10 * np.minimum(count, d + 1).sum() < count.sum()


def assess(
    training: Training, learned: Learned, noise: NoisePrior, *, resize: bool
) -> ErrorEstimate:
    """Use the folds if there are any. ``resize`` corrects for their smaller training sets."""
    held = sum(split.held.count.sum() for split in training.splits if split.held is not None)
    # The rows of a model that partial_fit goes on from are in no fold.
    if training.sampled or held > (training.statistics.count.sum() / 2 if resize else 0):
        return _by_folds(training, learned, noise, resize)
    fits = learned.references[0], training.pooled[0], training.separate[0]
    if gcv_will_do(training) or training.statistics.count.sum() < 2:
        return _by_gcv(training, fits, noise)
    assert training.rows is not None
    score = partial(
        _score_left_out,
        training.whole,
        [fit.solution for fit in fits],
        _TaskNoise.of(training, fits[0]),
        -(-training.rows.n_rows // SAMPLE_ROWS),
    )
    scored, sums = training.rows.reduce(score, _merge_left_out)
    return _calibrated("loo", Assessment.of_units(sums), training, noise, scored)


_LeftOut = tuple[tuple[Floats, ...], tuple[Floats, ...]]


def _score_left_out(
    factors: Factors, solutions: list[Solution], noise: _TaskNoise, step: int, rows: Rows
) -> _LeftOut:
    """The scores of every ``step``-th row, and the sums over all."""
    weight = noise.weight[rows.task]
    errors, variances = posterior.leave_one_out(factors, solutions, rows, weight)
    some = slice(None) if step == 1 else even_spread(len(rows)) < 1 / step
    scored = noise.residuals(rows.take(some), errors[0, some], 1 + (weight * variances[0])[some])
    # A row must not vouch for itself through its task's noise.
    own = np.square(scored.error) * posterior.left_out(rows)[some, None]
    dof = np.maximum(scored.dof - 1, 0)
    rest = np.maximum(scored.variance * scored.dof[:, None] - own, 0)
    scored = scored._replace(variance=rest / np.maximum(dof, 0.5)[:, None], dof=dof)
    by_row = np.ascontiguousarray(np.square(errors).transpose(1, 0, 2))
    return scored, unit_sums(rows.task, factors.n_tasks, by_row, None, rows.count)


def _merge_left_out(parts: list[_LeftOut]) -> _LeftOut:
    return join_terms([part[0] for part in parts]), add_terms([part[1] for part in parts])


def _by_gcv(training: Training, fits: tuple[Fit, ...], noise: NoisePrior) -> ErrorEstimate:
    errors = np.stack([fit.errors.gcv() for fit in fits], axis=1)
    model, scored = fits[0].errors, None
    if training.rows is not None:
        # A residual on a fitted row is smaller than the noise by its task's share of slack.
        coef, slack = training.whole.scaling.to_user(fits[0].coef), model.slack / model.count
        score = partial(_score_fitted, coef, slack, _TaskNoise.of(training, fits[0]))
        scored = training.rows.thinned(_GCV_SAMPLE_ROWS).reduce(score, join_terms)
    assessment = Assessment.normal(model.count * (model.slack > 0), errors)
    return _calibrated("gcv", assessment, training, noise, scored)


def _score_fitted(coef: Floats, slack: Floats, noise: _TaskNoise, rows: Rows) -> tuple[Floats, ...]:
    errors = posterior.residuals(rows, coef)
    return noise.residuals(rows, errors, np.maximum(slack[rows.task], 1e-30))


def _by_folds(
    training: Training, learned: Learned, noise: NoisePrior, resize: bool
) -> ErrorEstimate:
    n_tasks = len(training.tasks)
    sample = training.rows.thinned(sample_size(training.statistics)) if training.rows else None
    sums, judges, whole = [], {}, _TaskNoise.of(training, learned.references[0])
    for i, split in enumerate(training.splits[1:], 1):
        assert split.held is not None
        coefs = learned.coefs[i], training.pooled[i].coef, training.separate[i].coef
        squares = np.diagonal(posterior.error_products(split.held, coefs), 0, 2, 3).mT
        sums.append(unit_sums(np.arange(n_tasks), n_tasks, squares, split.held.count))
        reference = learned.references[i]
        coef = split.train.scaling.to_user(coefs[0])
        own = whole.in_fold(reference, learned.references[0])
        judges[split.fold] = reference.factors, reference.solution, coef, own
    errors = Assessment.of_units(add_terms(sums))
    if resize:
        # A pooled fit has all the tasks' rows, so a fifth more changes little.
        gains = (
            gain_from_all_rows(learned.references),
            np.ones(n_tasks),
            gain_from_all_rows(training.separate),
        )
        errors = errors.scaled(np.column_stack(gains))
    score = partial(_score_held_out, judges)
    scored = None if sample is None else sample.reduce(score, join_terms)
    if training.sampled:
        errors = _for_all_rows(training, learned, errors, Unseen(*scored) if scored else None)
    if resize and scored and sample:
        scored = _with_left_out(Unseen(*scored), training, learned, whole, sample)
    return _calibrated("folds", errors, training, noise, scored)


def _with_left_out(
    held: Unseen, training: Training, learned: Learned, noise: _TaskNoise, sample: RowSource
) -> tuple[Floats, ...]:
    """The folds' residuals, and where those are few, the errors of leaving one row out.

    On few rows the deal of the folds moves a quantile, and leaving one out has no deal: half of
    each then counts. Where only the first folds were scored, other rows make up the number.
    """
    share, lacking = 1.0, ROWS_FOR_BANDS - len(held.repeats)
    if training.sampled and lacking > ROWS_FOR_BANDS / 5:
        folds = [split.fold for split in training.splits[1:]]
        size = lacking * sample.n_rows // max(sample.n_rows - len(held.repeats), 1)
        sample = Mapped(sample.thinned(size), partial(_outside, folds))
    elif sample.n_rows < _FEW_ROWS:
        share = 0.5
    else:
        return held
    reference = learned.references[0]
    score = partial(_score_left_out, reference.factors, [reference.solution], noise, 1)
    both = held, Unseen(*sample.reduce(score, _merge_left_out)[0])
    # Where the two disagree, the folds stand: a row's copies, for one, flatter leave-one-out.
    sizes = [own.repeats @ np.abs(own.error) / (own.repeats.sum() + 1e-300) for own in both]
    if (np.abs(sizes[0] - sizes[1]) > 0.1 * sizes[0]).any():
        return held
    return join_terms([own._replace(repeats=own.repeats * share) for own in both])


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
    folds = (split.held for split in training.splits[1:] if split.held is not None)
    seen = sum(posterior.squared_errors(fold, learned.coefs[0]).sum(axis=0) for fold in folds)
    everywhere = posterior.squared_errors(training.splits[0].plain, learned.coefs[0]).sum(axis=0)
    fits = learned.references[0], training.pooled[0], training.separate[0]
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
    unseen = max(1 - float(_ratio(np.sum(seen), held.squares[:, MODEL].sum(), 1)), 0)
    variance = variance * (1 + unseen * (count.sum() / held.count.sum() - 1))
    widen = max(float(_ratio(variance, result.covariance[:, MODEL, MODEL].sum(), 1)), 1)
    return replace(result, covariance=widen * result.covariance)


def _ratio(top: Any, bottom: Any, otherwise: float) -> Floats:
    return np.divide(top, bottom, out=np.full(np.shape(top), float(otherwise)), where=bottom > 0)


def gain_from_all_rows(fits: Sequence[Fit]) -> Floats:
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
    judges: dict[int, tuple[Factors, Solution, Floats, _TaskNoise]],
    rows: Rows,
) -> tuple[Floats, ...]:
    parts = []
    for fold, (factors, solution, coef, noise) in judges.items():
        held = rows.take(rows.in_fold(fold))
        fitted = posterior.fitted_variance(
            factors, solution, factors.scaling.design(held.x), held.task
        )
        errors = posterior.residuals(held, coef)
        parts.append(noise.residuals(held, errors, 1 + noise.weight[held.task] * fitted))
    return join_terms(parts)


def expected_error(noise: Floats, fit: posterior.InSample) -> Floats:
    """The model's own estimate σ_t² n_t / (n_t − df_t), for tasks with no rows held out."""
    inflation = np.divide(
        fit.count, fit.slack, out=np.full(len(noise), np.nan), where=fit.slack > 0
    )
    return noise * inflation[:, None]
