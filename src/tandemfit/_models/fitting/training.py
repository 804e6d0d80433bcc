"""What a model learns from, and what it hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Factors
from tandemfit._engine.parallel import parallel_map
from tandemfit._engine.passes import RowSource
from tandemfit._engine.posterior import InSample, in_sample
from tandemfit._engine.priors import Prior
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics
from tandemfit._engine.tuning import POOLED, SEPARATE, Penalties, tune_by_likelihood
from tandemfit._models.fitted.rules import Rule
from tandemfit._robust.odd_tasks import TaskWeights
from tandemfit._robust.wild_rows import Wild
from tandemfit._uncertainty.new_tasks import NewTasks

Result = TypeVar("Result")

ROUGH = 0.05
"""A tolerance on the deviance, for fits that only serve to be scored or to start others."""
_ENOUGH = 4.0
"""After a step this small, what is left to gain is below one standard error."""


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
    wild: Wild
    start: Solution | None = None
    """A tuned shared ridge, if weighing the tasks left one."""
    priors: Sequence[Prior] = ()
    """For each split, the prior that was learned together with any further terms."""

    @property
    def whole(self) -> Factors:
        return self.splits[0].train

    def refit(self, learn: Callable[[int, Split, Result | None], Result]) -> list[Result]:
        """``learn(i, split, None)`` on all rows, then on each fold with that result as a start."""

        first = learn(0, self.splits[0], None)
        folds = range(1, len(self.splits))
        return [first, *parallel_map(lambda i: learn(i, self.splits[i], first), folds)]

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
    new_tasks: NewTasks | None = None
    """The line for a task without rows, where that is not just the rule's population."""

    @classmethod
    def gaussian(cls, fits: Sequence[Fit]) -> "Learned":
        return cls(fits[0].solution, [fit.coef for fit in fits], fits)
