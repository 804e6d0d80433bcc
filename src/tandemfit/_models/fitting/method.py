"""What an estimator asks of a fit."""

from collections.abc import Callable
from dataclasses import dataclass

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Ints
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics
from tandemfit._engine.tuning import Penalties
from tandemfit._models.fitting.training import Learned, Training


@dataclass(frozen=True)
class Method:
    learn: Callable[[Training, Schema], Learned]
    """The lines under squared loss."""
    penalties: Callable[[Schema, Ints], Penalties]
    """Of some tasks' ridge, by their codes."""
    intercept: bool
    standardize: bool
    robust: bool
    chooses_form: bool = False
    """Whether the form of the sharing is left to the rows: a blend of several, a variance for each
    slope, or no slopes of the tasks' own."""
    stacks: bool = False
    """Whether many small groups may be fitted as one."""

    def scaling(self, statistics: Statistics) -> Scaling:
        return Scaling.of(statistics, intercept=self.intercept, standardize=self.standardize)
