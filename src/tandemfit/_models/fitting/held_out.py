"""The record of a fit's held-out rows, and how single rows' predictions fill it.

A row is held out by a refit without its fold, or by taking its site out of the posterior. Where
the lines are solved from statistics alone, ``sums`` fills the same record.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import RowSource, add_terms, even_spread
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import sum_by
from tandemfit._families.family import Family, with_offset
from tandemfit._families.intervals.residuals import Unseen
from tandemfit._families.reliability import tally
from tandemfit._families.sites import Normal
from tandemfit._solving.loop import Settled
from tandemfit._solving.working import Beliefs, Predictor
from tandemfit._uncertainty.assessment import MODEL, Assessment, unit_sums

_JOB_ROWS = 1 << 16


@dataclass(frozen=True)
class HeldOut:
    method: str
    """``"folds"``, ``"loo"`` or ``"gcv"``."""
    errors: Assessment
    """Of the model and its two baselines."""
    trusted: Floats
    """(K,) the model's summed loss without the outliers, which would decide any comparison."""
    train: Floats
    """(T, K) mean losses on the rows that were fitted."""
    unseen: Unseen | None
    """Some of the rows, if any count, to calibrate by."""
    reliability: Floats | None = None
    """A ``tally`` of the rows that were scored."""

    @property
    def of_outliers(self) -> Floats:
        """(K,) their share of the model's loss."""
        total = self.errors.squares[:, MODEL].sum(axis=0)
        return 1 - np.divide(self.trusted, total, out=np.ones_like(total), where=total > 0)


class Seen(NamedTuple):
    """What a fit believes of n of its rows."""

    fitted: Normal
    held: Normal
    """In a fit without the row, or without its fold; as ``fitted`` where there is none."""
    scored: Bools
    """(n,) the rows that were held out."""
    counted: Bools
    """(n,) those, and any others whose losses stand in for held-out ones."""
    factor: Floats
    """(n, K) on those losses."""
    inflation: Floats
    """This and the rest are as in ``Unseen``."""
    noise: Floats
    dof: Floats

    @classmethod
    def of(cls, fitted: Normal, held: Normal, scored: Bools | bool = True) -> "Seen":
        """With a noise that is known."""
        n, one = len(held.mean), np.broadcast_to(1.0, held.mean.shape)
        scored = np.broadcast_to(scored, n)
        return cls(fitted, held, scored, scored, one, one, one, np.broadcast_to(np.inf, n))

    def take(self, span: slice) -> "Seen":
        fitted, held = (Normal(own.mean[span], own.variance[span]) for own in self[:2])
        return Seen(fitted, held, *(values[span] for values in self[2:]))  # type: ignore[arg-type]


View = Callable[[Rows], Seen]


def view_of(fit: Settled[Any], refits: Mapping[int, Settled[Any]]) -> View:
    """By the folds' ``refits``. Without any, each row's cavity is its leave-one-out posterior."""
    folds = {fold: own.working.predictor(own.latents) for fold, own in refits.items()}
    return partial(_see, fit.working.beliefs(fit.latents), folds)


def _see(beliefs: Beliefs, folds: dict[int, Predictor], rows: Rows) -> Seen:
    fitted, left_out = beliefs(rows)
    if not folds:
        return Seen.of(fitted, left_out)
    held, scored = Normal(*map(np.array, left_out)), np.zeros(len(rows), bool)
    for fold, predictor in folds.items():
        if (own := rows.in_fold(fold)).any():
            held.mean[own], held.variance[own] = predictor(rows, own)
            scored |= own
    return Seen.of(fitted, held, scored)


def fixed(seen: Seen) -> View:
    """For rows that are all in one place."""
    return lambda _: seen


class _Sums(NamedTuple):
    terms: tuple[Floats, ...]
    unseen: Unseen

    @staticmethod
    def merge(parts: list["_Sums"]) -> "_Sums":
        return _Sums(add_terms([p.terms for p in parts]), Unseen.join([p.unseen for p in parts]))


@dataclass(frozen=True)
class RowPredictions:
    """Of the model, one pooled fit and separate fits."""

    rows: RowSource
    views: Sequence[View]
    family: Family
    count: Floats
    """(T,) the tasks' rows."""
    refitted: bool
    """Whether rows are held out by folds."""
    baselines: Assessment | None = None
    """Their errors, where the same fit without terms would give these and not the rows' own."""

    def held_out(self) -> HeldOut:
        share = self.family.calibration_rows / self.rows.n_rows
        score = _Scorer(self.views, self.family, self.count, self.refitted, share)
        (train, weight, trusted, reliability, *sums), unseen = self.rows.reduce(score, _Sums.merge)
        errors = Assessment.of_units(tuple(sums))
        return HeldOut(
            "folds" if self.refitted else "loo",
            errors if self.baselines is None else errors.with_baselines(self.baselines),
            trusted,
            task_means(train, weight),
            unseen if len(unseen.repeats) else None,
            reliability if reliability.size else None,
        )


@dataclass(frozen=True)
class _Scorer:
    """It holds no rows, so that it can be sent to them."""

    views: Sequence[View]
    family: Family
    count: Floats
    refitted: bool
    share: float
    """Of the rows, that calibrate intervals."""

    def __call__(self, rows: Rows) -> _Sums:
        found, step = [see(rows) for see in self.views], max(_JOB_ROWS, 4 * len(self.count))

        def some(start: int) -> _Sums:
            span = slice(start, start + step)
            return self._sums(rows.take(span), [seen.take(span) for seen in found])

        return _Sums.merge([*parallel_map(some, range(0, max(len(rows), 1), step))])

    def _sums(self, rows: Rows, found: list[Seen]) -> _Sums:
        family, n_tasks, model = self.family, len(self.count), found[MODEL]
        actual, predicted = family.actual(rows.y), [family.predicted(rows, s.held) for s in found]
        losses = [
            family.loss(actual, mean) * seen.factor * self._resized(rows, seen)
            for mean, seen in zip(predicted, found, strict=True)
        ]
        count = rows.repeats * model.counted
        reliability: Floats = np.zeros(0)
        if not family.squared_loss:
            bins, weight = family.size_bins([family], predicted[MODEL]), count * rows.trust
            reliability = tally(bins, predicted[MODEL], actual, weight[:, None])
        terms = (
            summed_loss(family, rows, model.fitted, n_tasks),
            sum_by(rows.task, rows.repeats * rows.trust, n_tasks),
            (count * rows.trust) @ losses[MODEL],
            reliability,
            *unit_sums(rows.task, n_tasks, np.stack(losses, axis=1), None, count),
        )
        unseen = Unseen(
            *(actual, *with_offset(model.held, rows), rows.repeats, rows.trust),
            *(model.inflation, model.noise, model.dof),
        )
        return _Sums(terms, unseen.take(model.scored & (even_spread(len(rows)) < self.share)))

    def _resized(self, rows: Rows, seen: Seen) -> Floats | float:
        """(n, K) the loss of a new row over that of one that was left out of its task.

        With a leverage h, the variance of the error is 1 + h times the noise for the one, and
        1 / (1 − h) times for the other. Only the task's level is sure to carry over to a new row.
        """
        if self.refitted or not self.family.loss_follows_variance:
            return 1.0
        leverage = 1 - seen.fitted.variance / np.maximum(seen.held.variance, 1e-300)
        return 1 - np.square(np.clip(leverage, 0, 1 / self.count[rows.task, None]))


def summed_loss(family: Family, rows: Rows, belief: Normal, n_tasks: int) -> Floats:
    """(T, K) under the robust weights."""
    loss = family.loss(family.actual(rows.y), family.predicted(rows, belief))
    return sum_by(rows.task, loss, n_tasks, rows.repeats * rows.trust)


def task_means(sums: Floats, count: Floats, otherwise: Floats | None = None) -> Floats:
    """(T, K) A task without rows gets ``otherwise``, or the mean of all."""
    if otherwise is None:
        otherwise = np.tile(sums.sum(axis=0) / max(count.sum(), 1e-300), (len(count), 1))
    return np.divide(sums, count[:, None], out=otherwise.copy(), where=count[:, None] > 0)


def with_model(predictions: RowPredictions, seen: Seen) -> RowPredictions:
    return replace(predictions, views=[fixed(seen), *predictions.views[1:]])
