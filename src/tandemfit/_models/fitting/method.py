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
    intercept: bool
    standardize: bool
    robust: bool
    blends: bool = False
    """Whether it is the default, which may leave out what the rows cannot support."""
    ridge: Callable[[Schema, Ints], Penalties] | None = None
    """The penalties of the tasks' ridge, if many small groups may be fitted as one stack."""

    def scaling(self, statistics: Statistics) -> Scaling:
        return Scaling.of(statistics, intercept=self.intercept, standardize=self.standardize)
