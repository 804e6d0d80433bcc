"""The fit of one set of tasks to classes or counts."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import Factors
from tandemfit._engine.posterior import fitted_variance
from tandemfit._engine.priors import prior_variance
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._uncertainty.assessment import Assessment
from tandemfit._uncertainty.widths import Widths


@dataclass(frozen=True, kw_only=True)
class OutcomeFit(GroupFit):
    """Each linear predictor is a Gaussian fit to working rows of its own, whose noise is 1.

    Coefficients, losses and variances have a column for each. The other fields are the first's.
    """

    columns: tuple[GroupFit, ...]

    @classmethod
    def of(cls, columns: Sequence[GroupFit]) -> "OutcomeFit":
        first = columns[0]
        values = {field.name: getattr(first, field.name) for field in fields(GroupFit)}
        for name in "coef", "population", "noise", "train", "test":
            values[name] = np.concatenate([getattr(own, name) for own in columns], axis=-1)
        values["chosen_error"] = np.concatenate([own.new_task_error for own in columns])
        squares = np.concatenate([own.errors.squares for own in columns], axis=-1)
        values["errors"] = Assessment(first.errors.count, squares, first.errors.covariance)
        values["widths"] = Widths(
            *(
                np.concatenate([getattr(own.widths, field.name) for own in columns])
                for field in fields(Widths)
            )
        )
        return cls(**values, columns=tuple(columns))

    @cached_property
    def factors(self) -> Factors:
        return self.columns[0].factors

    def variance(self, x: Floats, task: Ints) -> Floats:
        """(n, K) that of the linear predictors. The family adds a row's own randomness."""
        design, seen = self.scaling.design(x), task >= 0
        result = np.empty((len(x), len(self.columns)))
        for column, own in zip(result.T, self.columns, strict=True):
            if seen.any():
                column[seen] = fitted_variance(own.factors, own.reference, design[seen], task[seen])
            column[~seen] = own.reference.shared.variance_of(design[~seen][None])[0]
        result[~seen] += self.between_tasks(x[~seen])
        return result

    def between_tasks(self, x: Floats) -> Floats:
        design = self.scaling.design(x)
        return np.column_stack([prior_variance(c.reference.prior, design) for c in self.columns])

    def imputation_variance(self, imputed: Bools, task: Ints) -> Floats:
        """None: the coefficients were fitted to rows that were filled in the same way."""
        return np.zeros((len(task), len(self.columns)))


def columns_of(part: GroupFit) -> tuple[GroupFit, ...]:
    """The Gaussian fits whose targets, side by side, are the part's."""
    return part.columns if isinstance(part, OutcomeFit) else (part,)
