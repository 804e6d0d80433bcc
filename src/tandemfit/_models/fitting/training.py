"""What a model learns from, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Block, Factors, factorize
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import RowSource
from tandemfit._engine.posterior import InSample, in_sample
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics, merge
from tandemfit._engine.tuning import POOLED, SEPARATE, Penalties, tune_by_likelihood
from tandemfit._errors import notify
from tandemfit._robust.odd_tasks import TaskWeights, weigh_tasks
from tandemfit._robust.wild_rows import Pilot, downweight_rows
from tandemfit._uncertainty.widths import band_centres

Result = TypeVar("Result")

ROUGH = 0.05
"""A tolerance on the deviance, for fits that only serve to be scored or to start others."""
_ENOUGH = 4.0
"""After a step this small, what is left to gain is below one standard error."""


class Rule(Protocol):
    """What tasks share, frozen. Coefficients are (1 + d, q), intercept first, in scaled units."""

    @property
    def population(self) -> Floats:
        """The coefficients of a task without rows."""

    def transfer(self, factors: Factors) -> Floats:
        """(T, 1 + d, q) for tasks that had no part in the rule."""


@dataclass(frozen=True)
class Fit:
    """A solution on some tasks, with their coefficients and their errors on their own rows."""

    solution: Solution
    coef: Floats
    factors: Factors

    @cached_property
    def errors(self) -> InSample:
        errors = in_sample(self.factors, self.solution)
        self.factors.forget()
        return errors

    @classmethod
    def of(cls, factors: Factors, solution: Solution) -> "Fit":
        return cls(solution, solution.coefficients(factors), factors)


@dataclass(frozen=True)
class Split:
    """The rows to fit on and, in a fold, the rows to be scored on."""

    train: Factors
    plain: Factors
    """The same without the tasks' weights."""
    held: Factors | None = None
    fold: int = -1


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
    wild: Floats
    """(T,) the rows that were down-weighted."""
    start: Solution | None = None
    """A tuned shared ridge, if weighing the tasks left one."""

    @property
    def whole(self) -> Factors:
        return self.splits[0].train

    def refit(self, learn: Callable[[int, Split, Result | None], Result]) -> list[Result]:
        """``learn(i, split, None)`` on all rows, then on each fold with that result as a start."""

        def on_split(i: int, start: Result | None) -> Result:
            result = learn(i, self.splits[i], start)
            self.splits[i].train.forget()
            return result

        first = on_split(0, None)
        return [first, *parallel_map(lambda i: on_split(i, first), range(1, len(self.splits)))]

    def ridges(self, penalties: Penalties, *, plain: bool = False) -> list[Fit]:
        """A shared ridge, roughly tuned by the likelihood, on every split."""

        def learn(_: int, split: Split, first: Fit | None) -> Fit:
            factors = split.plain if plain else split.train
            start = first.solution if first else self.start
            solution = tune_by_likelihood(
                factors, penalties, start=start, tolerance=ROUGH, enough=_ENOUGH
            )
            return Fit.of(factors, solution)

        return self.refit(learn)

    @cached_property
    def bands(self) -> Floats:
        """(q, bands) the predictions at which intervals are calibrated."""
        return band_centres(self.statistics)

    @cached_property
    def pooled(self) -> list[Fit]:
        return self.ridges(POOLED, plain=True)

    @cached_property
    def separate(self) -> list[Fit]:
        return self.ridges(SEPARATE)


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

    @classmethod
    def gaussian(cls, fits: Sequence[Fit]) -> "Learned":
        return cls(fits[0].solution, [fit.coef for fit in fits], fits)


def prepare(
    tasks: Ints,
    cells: list[Statistics],
    n_folds: int,
    rows: RowSource | None,
    *,
    intercept: bool,
    standardize: bool,
    robust: bool,
) -> Training:
    """Factor all rows and every fold. ``cells`` are the folds' statistics, then any other rows'."""
    scale = partial(Scaling.of, intercept=intercept, standardize=standardize)
    weights, start = TaskWeights.equal(len(tasks)), None
    wild: Floats = np.zeros(len(tasks))
    training_cells, pilot = cells, None
    if robust and rows is not None:
        training_cells, pilot, wild = downweight_rows(rows, cells, n_folds, partial(_pilot, scale))
    statistics = merge(training_cells)
    if robust:
        pilot = pilot or _pilot(scale, statistics)
        plain, weights, start = pilot.factors, pilot.weights, pilot.solution
    else:
        plain = factorize(statistics, scale(statistics))
    _warn_of_repeats(plain)

    sizes = [cell.count.sum() for cell in cells]
    folds = [i for i in range(n_folds) if sizes[i] and np.count_nonzero(sizes) > 1]
    trains = list(parallel_map(partial(_factor_others, training_cells, plain.scaling), folds))
    # The down-weighted statistics are as large as the factors still to come.
    del training_cells
    helds = parallel_map(lambda fold: factorize(cells[fold], plain.scaling), folds)
    splits = [Split(weights.apply(plain), plain)]
    for fold, train, held in zip(folds, trains, list(helds), strict=True):
        splits.append(Split(weights.apply(train), train, held, fold))
    return Training(tasks, statistics, splits, rows, weights, wild, start)


def _factor_others(cells: list[Statistics], scaling: Scaling, fold: int) -> Factors:
    return factorize(merge([cell for i, cell in enumerate(cells) if i != fold]), scaling)


def warn_of_light_weights(cells: list[Statistics], n_rows: int) -> None:
    """Weights that sum to 1, overall or in each task, leave nothing to learn from."""
    total = float(sum(cell.count.sum() for cell in cells))
    if total < min(1.001 * cells[0].n_tasks, n_rows / 2):
        notify(
            f"A weight counts repeats of its row, so these {n_rows:,} rows count as only "
            f"{total:.3g}, and the fit is shrunk as if there were no more. Scale the weights to "
            "average 1."
        )


def _warn_of_repeats(factors: Factors) -> None:
    repeats, residual, total, highest = factors.total(_exactness)
    if repeats > 0.5 and not highest and (residual < 1e-12 * total).any():
        notify(
            "Rows are repeated, or weighted above 1, in tasks that have fewer distinct rows than "
            "features. The repeats agree exactly, so the noise is taken to be zero and the "
            "estimated errors are too low. Drop the repeats, or scale the weights to at most 1."
        )


def _exactness(block: Block) -> tuple[Any, ...]:
    """Rows beyond the rank; squares left by least squares, and in all; tasks of full rank."""
    residual = block.residual.sum(axis=0)
    total = residual + np.square(block.targets).sum(axis=(0, 1))
    full = np.count_nonzero(block.rank == block.design.shape[2])
    return np.maximum(block.count - block.rank, 0).sum(), residual, total, full


def _pilot(scale: Callable[[Statistics], Scaling], statistics: Statistics) -> Pilot:
    scaling = scale(statistics)
    if scaling.intercept:
        # Any centre gives the same fit, but one dragged off by a corrupt task costs digits.
        d = statistics.n_features
        middle = np.median(statistics.mean[statistics.count > 0, d:], axis=0)
        scaling = replace(scaling, centre=np.concatenate([scaling.centre[:d], middle]))
    factors = factorize(statistics, scaling)
    return Pilot(factors, *weigh_tasks(factors))
