"""Estimate a fitted model's error on new rows, and calibrate its intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tandemfit._engine import posterior
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Factors
from tandemfit._engine.noise import NoisePrior, own_noise
from tandemfit._engine.passes import SAMPLE_ROWS, add_terms
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution
from tandemfit._models.fitting.training import Fit, Learned, Training
from tandemfit._uncertainty.assessment import Assessment, unit_sums
from tandemfit._uncertainty.calibration import N_BINS
from tandemfit._uncertainty.widths import N_BANDS, banded_histogram

_GCV_SAMPLE_ROWS = 25_000


@dataclass(frozen=True)
class ErrorEstimate:
    method: str
    errors: Assessment
    calibration: Floats
    """(q, bands, bins) the sizes of standardised out-of-sample residuals; 0 without rows."""


@dataclass(frozen=True)
class _TaskNoise:
    """The terms of each task's noise variance, so that a row's own part can be taken out."""

    prior: Floats
    own: Floats
    rows: Floats
    overall: Floats

    @classmethod
    def of(cls, training: Training, learned: Learned, noise: NoisePrior) -> "_TaskNoise":
        variance, dof = own_noise(learned.references[0].errors, training.weights.weight)
        prior, own, strength = noise.posterior(variance, dof)
        return cls(
            prior,
            own,
            strength + np.maximum(dof - 1, 0)[:, None],
            learned.references[0].solution.shared.noise,
        )

    def relative(self, solution: Solution) -> Floats:
        """(q,) a fold's overall noise variance over that of all rows."""
        own = solution.shared.noise
        return np.divide(
            own, self.overall, out=np.ones_like(own), where=(own > 0) & (self.overall > 0)
        )

    def scores(self, squares: Floats, task: Ints) -> Floats:
        """Residuals in standard deviations, from their ``squares`` (n, q) without leverage."""
        # A row must not vouch for itself through its task's noise.
        rest = (self.prior[task] + np.maximum(self.own[task] - squares, 0)) / self.rows[task]
        return np.sqrt(squares / np.maximum(rest, 1e-300))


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
    if len(training.splits) > 1:
        return _by_folds(training, learned, noise, resize)
    fits = learned.references[0], training.pooled[0], training.separate[0]
    if gcv_will_do(training) or training.statistics.count.sum() < 2:
        return _by_gcv(training, fits, noise)
    assert training.rows is not None
    solutions = [fit.solution for fit in fits]
    score = partial(
        _score_left_out,
        training.whole,
        solutions,
        _TaskNoise.of(training, learned, noise),
        training.bands,
    )
    calibration, *sums = training.rows.reduce(score, add_terms)
    return ErrorEstimate("loo", Assessment.of_units(tuple(sums)), calibration)


def _score_left_out(
    factors: Factors, solutions: list[Solution], noise: _TaskNoise, bands: Floats, rows: Rows
) -> tuple[Floats, ...]:
    errors, variances = posterior.leave_one_out(factors, solutions, rows)
    squares = np.square(errors)
    scores = noise.scores(squares[0] / (1 + variances[0, :, None]), rows.task)
    calibration = banded_histogram(scores, rows.count, rows.y - errors[0], bands)
    by_row = np.ascontiguousarray(squares.transpose(1, 0, 2))
    return calibration, *unit_sums(rows.task, factors.n_tasks, by_row, None, rows.count)


def _by_gcv(training: Training, fits: tuple[Fit, ...], noise: NoisePrior) -> ErrorEstimate:
    errors = np.stack([fit.errors.gcv() for fit in fits], axis=1)
    model = fits[0].errors
    calibration: Floats = np.zeros((errors.shape[2], N_BANDS, N_BINS))
    if training.rows is not None:
        # A residual on a fitted row is smaller than the noise by its task's share of slack.
        expected = noise.shrink(*own_noise(model)) * (model.slack / model.count)[:, None]
        coef = training.whole.scaling.to_user(fits[0].coef)
        sample = training.rows.thinned(_GCV_SAMPLE_ROWS)
        (calibration,) = sample.reduce(
            partial(_score_fitted, coef, expected, training.bands), add_terms
        )
    scored = model.count * (model.slack > 0)
    return ErrorEstimate("gcv", Assessment.normal(scored, errors), calibration)


def _score_fitted(coef: Floats, expected: Floats, bands: Floats, rows: Rows) -> tuple[Floats]:
    spread = np.sqrt(np.maximum(expected[rows.task], 1e-300))
    errors = posterior.residuals(rows, coef)
    return (banded_histogram(errors / spread, rows.count, rows.y - errors, bands),)


def _by_folds(
    training: Training, learned: Learned, noise: NoisePrior, resize: bool
) -> ErrorEstimate:
    n_tasks, weight = len(training.tasks), training.weights.weight
    sample = training.rows.thinned(SAMPLE_ROWS) if training.rows else None
    sums, judges = [], {}
    for i, split in enumerate(training.splits[1:], 1):
        assert split.held is not None
        coefs = learned.coefs[i], training.pooled[i].coef, training.separate[i].coef
        squares = np.stack([posterior.squared_errors(split.held, coef) for coef in coefs], axis=1)
        sums.append(unit_sums(np.arange(n_tasks), n_tasks, squares, split.held.count))
        reference = learned.references[i]
        coef = split.train.scaling.to_user(coefs[0])
        judges[split.fold] = split.train, reference.solution, coef
    errors = Assessment.of_units(add_terms(sums))
    if resize:
        # A pooled fit has all the tasks' rows, so a fifth more changes little.
        gains = (
            _gain_from_all_rows(learned.references),
            np.ones(n_tasks),
            _gain_from_all_rows(training.separate),
        )
        errors = errors.scaled(np.column_stack(gains))
    calibration: Floats = np.zeros((training.statistics.n_targets, N_BANDS, N_BINS))
    if sample is not None:
        (calibration,) = sample.reduce(
            partial(
                _score_held_out,
                judges,
                _TaskNoise.of(training, learned, noise),
                weight,
                training.bands,
            ),
            add_terms,
        )
    return ErrorEstimate("folds", errors, calibration)


def _gain_from_all_rows(fits: Sequence[Fit]) -> Floats:
    """(T,) the error with all rows over that with a fold's, by the random-matrix estimate.

    One task's ratio is noisy, so all get the typical one. A task with no more rows than there are
    folds loses one row to each, which is leave-one-out already, and gets 1.
    """
    whole, *folds = (fit.errors.gcv() for fit in fits)
    count, smaller = fits[0].errors.count, np.mean(folds, axis=0)
    large = count > len(folds)
    known = large[:, None] & (whole > 0) & (np.min(folds, axis=0) > 0)
    if not known.any():
        return np.ones(len(count))
    logs = np.clip(np.log(whole[known] / smaller[known]), -1, 1)
    typical = np.average(logs, weights=count[np.nonzero(known)[0]])
    return np.where(large, np.clip(np.exp(typical), 0.6, 1), 1)


def _score_held_out(
    judges: dict[int, tuple[Factors, Solution, Floats]],
    noise: _TaskNoise,
    weight: Floats,
    bands: Floats,
    rows: Rows,
) -> tuple[Floats, ...]:
    parts = []
    for fold, (factors, solution, coef) in judges.items():
        held = rows.take(rows.in_fold(fold))
        fitted = posterior.fitted_variance(
            factors, solution, factors.scaling.design(held.x), held.task
        )
        errors = posterior.residuals(held, coef)
        # A fold may split the same total variance differently between noise and coefficients.
        expected = (1 + weight[held.task] * fitted)[:, None] * noise.relative(solution)
        scores = noise.scores(errors**2 / expected, held.task)
        parts.append((banded_histogram(scores, held.count, held.y - errors, bands),))
    return add_terms(parts)


def expected_error(noise: Floats, fit: posterior.InSample) -> Floats:
    """The model's own estimate σ_t² n_t / (n_t − df_t), for tasks with no rows held out."""
    inflation = np.divide(
        fit.count, fit.slack, out=np.full(len(noise), np.nan), where=fit.slack > 0
    )
    return noise * inflation[:, None]
