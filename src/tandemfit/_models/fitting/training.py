"""What a model learns from, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from sys import getsizeof
from typing import TypeVar

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Factors
from tandemfit._engine.likelihood import negligible, noise_scale
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import RowSource
from tandemfit._engine.posterior import InSample, in_sample
from tandemfit._engine.priors import Isotropic, Prior, keeps_whitening, whitened_under
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Solution, solve
from tandemfit._engine.statistics import Statistics, merge
from tandemfit._engine.tuning import SEPARATE, Penalties, tune_by_likelihood
from tandemfit._families.intervals.residuals import TaskNoise
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.rules import Rule
from tandemfit._models.fitting.folds import Folds
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._robust.outliers import Outliers
from tandemfit._uncertainty.assessment import Assessment
from tandemfit._uncertainty.new_tasks import NewTasks

Result = TypeVar("Result")

ROUGH = 0.05
"""A tolerance on the deviance, for fits that only serve to be scored or to start others."""
_ENOUGH = 4.0
"""After a step this small, what is left to gain is below one standard error."""
_ROWS_TO_SETTLE = 400
"""With this many rows for each variance, the folds keep those of all rows. A parameter flatters an
error by about 2 / rows, so their errors are then too low by half a percent at most."""
_SIDE_BY_SIDE = range(400_000, 10_000_000)
"""Bytes of factors at which folds run at once. Below, threads would only queue for the interpreter;
above, each fold's blocks keep them all busy."""


def map_folds(
    function: Callable[[int], Result], folds: Sequence[int], like: Factors
) -> list[Result]:
    """``function`` of each fold, whose factors are about as large as ``like``."""
    at_once = getsizeof(like) in _SIDE_BY_SIDE or "blocks" not in vars(like)
    return list((parallel_map if at_once else map)(function, folds))


@dataclass(frozen=True)
class Fit:
    """A solution on some tasks, with their coefficients and their errors on their own rows."""

    solution: Solution
    coef: Floats
    factors: Factors

    @cached_property
    def errors(self) -> InSample:
        return in_sample(self.factors, self.solution)

    @classmethod
    def of(cls, factors: Factors, solution: Solution) -> "Fit":
        if keeps_whitening(factors, solution.prior):
            factors = whitened_under(factors, solution.prior)
        return cls(solution, solution.coefficients(factors), factors)

    @classmethod
    def under(cls, factors: Factors, other: Solution) -> "Fit":
        """Solve with the penalties of an ``other`` solution."""
        return cls.solved(factors, other.prior, other.shared.alpha)

    @classmethod
    def solved(cls, factors: Factors, prior: Prior, alpha_shared: float | None) -> "Fit":
        white = whitened_under(factors, prior)
        solution = solve(white, prior, alpha_shared)
        kept = white if keeps_whitening(factors, prior) else factors
        return cls(solution, solution.coefficients(white), kept)


@dataclass(frozen=True)
class Split:
    """The rows to fit on and, in a fold, the rows to be scored on."""

    train: Factors
    plain: Factors
    """The same without the tasks' weights."""
    held: Factors | None = None
    fold: int = -1

    @classmethod
    def without(
        cls, fold: int, cells: list[Statistics], scaling: Scaling, weights: TaskWeights
    ) -> "Split":
        """Factor one fold's rows, to be scored on, and the other ``cells``."""
        train = factorize(merge(cells[:fold] + cells[fold + 1 :]), scaling)
        return cls(
            weights.apply(train), train, factorize(cells[fold], scaling, to_score=True), fold
        )


@dataclass(frozen=True)
class Training:
    """The tasks that share with each other: all of them, or one ``share_within`` group."""

    tasks: Ints
    """Their codes in the schema."""
    statistics: Statistics
    splits: list[Split]
    """All the rows, then each fold."""
    rows: RowSource | None
    weights: TaskWeights
    outliers: Outliers
    folds: Folds
    start: Solution | None = None
    """A tuned shared ridge, if weighing the tasks left one. Baselines start from any near fit."""
    priors: Sequence[Prior] = ()
    """For each split, the prior that was learned together with any further terms."""

    @classmethod
    def of(
        cls,
        tasks: Ints,
        folds: Folds,
        rows: RowSource | None,
        cells: list[Statistics],
        whole: Statistics,
        plain: Factors,
        weights: TaskWeights,
        outliers: Outliers,
        start: Solution | None = None,
    ) -> "Training":
        """It empties ``cells``, the folds' statistics, which are as large as the factors."""
        split = partial(Split.without, cells=cells, scaling=plain.scaling, weights=weights)
        splits = [Split(weights.apply(plain), plain), *map_folds(split, folds.held, plain)]
        cells.clear()
        return cls(tasks, whole, splits, rows, weights, outliers, folds, start)

    @property
    def whole(self) -> Factors:
        return self.splits[0].train

    def refit(self, learn: Callable[[int, Split, Result | None], Result]) -> list[Result]:
        """``learn(i, split, None)`` on all rows, then on each fold with that result as a start."""
        first = learn(0, self.splits[0], None)
        return [first, *self.on_folds(lambda i, split: learn(i, split, first))]

    def on_folds(self, function: Callable[[int, Split], Result]) -> list[Result]:
        folds = range(1, len(self.splits))
        return map_folds(lambda i: function(i, self.splits[i]), folds, self.whole)

    def settles(self, n_variances: int) -> bool:
        """Whether a fold's rows have so little say in the variances that it need not retune."""
        n_rows = min(self.statistics.count.sum(), self.rows.n_rows if self.rows else np.inf)
        return bool(n_rows >= _ROWS_TO_SETTLE * n_variances)

    def ridges(self, penalties: Penalties, start: Solution | None = None) -> list[Fit]:
        """A shared ridge, roughly tuned by the likelihood, on every split."""
        free = [penalties.shared, penalties.task, penalties.intercept]
        n_groups = self.whole.n_groups
        settled = self.settles(n_groups * sum(penalty is None for penalty in free))
        # A small group's likelihood rises slowly at first, even where its tasks lie far apart.
        enough = max(_ENOUGH, negligible(self.whole)) if n_groups == 1 else 0.0

        def learn(_: int, split: Split, first: Fit | None) -> Fit:
            factors = split.train
            if first and settled:
                return Fit.under(factors, first.solution)
            solution = first.solution if first else start or self.start
            if first or not solution or any(penalty is not None for penalty in free):
                solution = tune_by_likelihood(
                    factors, penalties, start=solution, tolerance=ROUGH, enough=enough, rough=True
                )
            return Fit.of(factors, solution)

        return self.refit(learn)

    @cached_property
    def pooled(self) -> list[Fit]:
        def learn(_: int, split: Split, first: Fit | None) -> Fit:
            alpha = first.solution.shared.alpha if first and self.settles(1) else None
            near = self.start.shared.variance if self.start else 0.0
            solution = solve(split.plain, Isotropic(0.0), alpha, near)
            coef = solution.shared.at(tasks := np.arange(split.plain.n_tasks)).coef
            return Fit(solution, np.broadcast_to(coef, (len(tasks), *coef.shape[-2:])), split.plain)

        return self.refit(learn)

    @cached_property
    def separate(self) -> list[Fit]:
        if (start := self.start) is not None:
            # Without the shared slopes, each task's own must hold them too.
            own, slopes = start.prior.typical().isotropic(), start.population[1:]
            held = np.square(slopes * noise_scale(start.shared)).sum() / max(slopes.size, 1)
            start = replace(start, prior=replace(own, slope=own.slope + float(held)))
        return self.ridges(SEPARATE, start)


@dataclass(frozen=True)
class Learned:
    """A model's result. The lists follow ``Training.splits``."""

    rule: Rule
    coefs: Sequence[Floats]
    """(T, 1 + d, q) each."""
    references: Sequence[Fit]
    """A Gaussian fit close to the model, whose posterior gives intervals and standard errors."""
    notes: Sequence[str] = field(default_factory=tuple)
    """Sentences for the summary."""
    new_tasks: NewTasks | None = None
    """The line for a task without rows, where that is not just the rule's population."""

    @classmethod
    def gaussian(cls, fits: Sequence[Fit]) -> "Learned":
        return cls(fits[0].solution, [fit.coef for fit in fits], fits)

    def lines(
        self, kind: type[Lines], training: Training, noise: TaskNoise | None, errors: Assessment
    ) -> Lines:
        """As a model keeps them."""
        assert noise is not None
        scaling, reference = training.whole.scaling, self.references[0].solution
        population, error = self.new_tasks or (self.rule.population, None)
        if error is not None:
            error = error + training.outliers.powers[1].sum(axis=0) / training.whole.count.sum()
        return kind(
            statistics=training.statistics,
            scaling=scaling,
            weights=training.weights,
            reference=reference,
            other_rule=None if self.rule is reference else self.rule,
            coef=scaling.to_user(self.coefs[0]),
            population=scaling.to_user(population),
            noise=noise.variance,
            noise_prior=noise.prior,
            scored=errors.count > 0,
            chosen_error=error,
            factored=training.whole,
        )
