"""A fitted model as the theory sees it: a shared ridge for each set of tasks that share."""

from functools import cached_property
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._families import names
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.fitted.summaries import Pilot, needs_data
from tandemfit._models.results.ridges import Ridges
from tandemfit._text import counted, format_percent, listing

_DISAGREEMENT = 0.15
_ROUGH_ERROR = 0.1
_MANY_SHIFTED = 0.05
"""A share of all rows."""


class Fitted(Ridges):
    """Per-task arrays are in the order of ``tasks_``."""

    def __init__(self, estimator: TaskRegressor, reader: str | None = None) -> None:
        """A ``reader`` is the name of a function that needs the tasks' statistics."""
        if (family := getattr(estimator, "family", None)) in names(lambda f: not f.squared_loss):
            raise TandemfitError(
                f"The risk theory is for squared loss, so it does not hold for the {family} "
                "family. The summary gives the expected loss; to see what more data would bring, "
                "fit the model to a part of the rows too, and compare."
            )
        if not isinstance(estimator, TaskRegressor):
            raise TandemfitError(
                f"The theory needs a fitted tandemfit regressor, not a {type(estimator).__name__}. "
                "From a pipeline, pass its last step. A forecaster's windows overlap, so the "
                "theory does not hold for them."
            )
        super().__init__(estimator._fitted.as_lines, estimator._is_ridge())
        self.labels, self._reader = self.model.schema.tasks.values, reader
        if reader and not self.model.has_data:
            raise needs_data(reader)

    @cached_property
    def pilots(self) -> list[Pilot]:
        return (
            [r.pilot(diagonal=False) for r in self.ridges] if self._reader else self.kept_pilots()
        )

    def of_pilots(self, name: str) -> Floats:
        """One of their per-task arrays."""
        return self.joined([getattr(pilot, name) for pilot in self.pilots])

    @cached_property
    def shifted(self) -> list[Any]:
        """The tasks whose feature covariance is far from the rest, the farthest first."""
        far = np.flatnonzero(shift := self.of_pilots("shifted"))
        distance = shift[far]
        return list(self.labels[far[np.argsort(-distance, kind="stable")]].tolist())

    def doubts(self) -> list[str]:
        """Where the data speaks against the theory's assumptions."""
        doubts, roles = [], self.model.schema.roles
        if roles.time is not None or roles.cluster is not None:
            doubts.append(
                f"The rows are {'clustered' if roles.time is None else 'ordered in time'}, and the "
                "theory takes them to be independent. It overstates what each further row adds."
            )
        if self.model.terms:
            doubts.append(
                "The theory is for the tasks' lines. It takes further rows to have the same levels "
                "of any random intercepts, and leaves out what they add to curves and trees."
            )
        estimated, held_out = (
            self.mean(self.of_pilots("test_risks")[:, 0]),
            self.mean(self.held_out),
        )
        if estimated < (1 - _DISAGREEMENT) * held_out:
            gap = format_percent(1 - estimated / held_out, decimals=0)
            doubts.append(
                f"The theory's test error is {gap} below that on held-out rows. It takes a task's "
                "rows to be alike and independent; extreme rows and rare categories are not. "
                "Trust the held-out figure."
            )
        sums, variances = self.model.errors.contrast(np.eye(3)[0])
        if np.sqrt(variances.sum()) > _ROUGH_ERROR * sums.sum():
            spread = format_percent(np.sqrt(variances.sum()) / sums.sum(), decimals=0)
            doubts.append(
                f"Today's error is itself known only to ± {spread}, as is any plan from it."
            )
        if self.mean(1.0 * (self.of_pilots("shifted") > 0)) > _MANY_SHIFTED:
            doubts.append(
                f"The features of {counted(len(self.shifted), 'task')} "
                f"({listing(self.shifted, 3)}) vary unlike the others'. Plans and similarities "
                "assume one covariance, and sharing gains less across such a shift."
            )
        return doubts
