"""A fitted model as the theory sees it: a shared ridge for each set of tasks that share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.posterior import in_sample
from tandemfit._engine.priors import Isotropic
from tandemfit._engine.solver import Solution, solve
from tandemfit._engine.tuning import Penalties, tune_by_likelihood
from tandemfit._errors import TandemfitError
from tandemfit._families import names
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.estimators.ridge import SharedRidge
from tandemfit._models.fitted.lines import Lines
from tandemfit._text import counted, format_percent, listing
from tandemfit.theory._risk.estimates import task_noise
from tandemfit.theory._risk.similarity import PooledCovariance, covariate_shift

Array = TypeVar("Array", bound=NDArray[Any])

_DISAGREEMENT = 0.15
_ROUGH_ERROR = 0.1
_MANY_SHIFTED = 0.05
"""A share of all rows."""


@dataclass(frozen=True)
class RidgeView:
    """A `SharedRidge`'s own fit; for other models, the likeliest one on the same weighted rows."""

    lines: Lines
    is_the_model: bool
    held_out: Floats
    """(T,) the model's errors on new rows."""

    @cached_property
    def weight(self) -> Floats:
        """(T,) the mean internal weight of a task's rows. Errors are divided by it."""
        statistics = self.lines.statistics
        return self.lines.weights.weight * statistics.weight / statistics.count

    @cached_property
    def plain(self) -> Factors:
        """The tasks with rows that weigh 1 on average."""
        return (
            self.lines.factors.reweighted(1 / self.weight) if self._weighted else self.lines.factors
        )

    @property
    def _weighted(self) -> bool:
        return bool(np.any(self.weight != 1))

    @cached_property
    def likeliest(self) -> Solution:
        return tune_by_likelihood(self.lines.factors, Penalties())

    @cached_property
    def solution(self) -> Solution:
        if not self.is_the_model:
            return self.likeliest
        # Solved anew, because after `adapt` the stored shared part has not seen every task.
        return solve(
            self.lines.factors, self.lines.reference.prior, self.lines.reference.shared.alpha
        )

    @property
    def prior(self) -> Isotropic:
        return self.solution.prior.isotropic()

    def risks(self, solution: Solution) -> Floats:
        """(T, 2) the training risk, and the test risk: train / (1 − df/n)²."""
        return self._risks_of_lines(solution) + np.array([0, self._error_of_terms])

    @cached_property
    def _error_of_terms(self) -> float:
        """Lines beside terms were fitted to residuals, which show nothing of the terms' errors."""
        if self.lines.are_of_data:
            return 0.0
        gap = self.held_out - self._risks_of_lines(self.solution)[:, 1]
        count = self.lines.statistics.count * np.isfinite(gap)
        return max(float(count @ np.nan_to_num(gap) / max(count.sum(), 1)), 0)

    def _risks_of_lines(self, solution: Solution) -> Floats:
        fit = in_sample(self.lines.factors, solution)
        test = np.where(fit.slack > 0, fit.gcv().sum(axis=1), np.nan)
        train = fit.squares.sum(axis=1) / fit.count
        return np.column_stack([train, test]) / self.weight[:, None]

    @cached_property
    def noise(self) -> Floats:
        """(T,)"""
        if not self.lines.are_of_data:
            return self.lines.noise.sum(axis=1)
        return task_noise(self.lines.factors, self.likeliest) / self.weight

    @cached_property
    def covariance(self) -> PooledCovariance:
        return PooledCovariance.of(self.plain, standardize=True)

    @cached_property
    def shift(self) -> tuple[Floats, Bools]:
        return covariate_shift(self.plain, self.covariance)


class Fitted:
    """Per-task arrays are in the order of ``tasks_``."""

    def __init__(self, estimator: TaskRegressor) -> None:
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
        self.model = estimator._fitted.as_lines
        self.labels = self.model.schema.tasks.values
        self.ridges = [
            RidgeView(part.first, isinstance(estimator, SharedRidge), part.test.sum(axis=1))
            for part in self.model.parts
        ]
        self.count = self.model.count
        self.held_out = self.model.by_task(lambda part: part.test.sum(axis=1))

    def by_task(self, value: Callable[[RidgeView], Array]) -> Array:
        ridges = {id(ridge.lines): ridge for ridge in self.ridges}
        return self.model.by_task(lambda part: value(ridges[id(part.first)]))  # type: ignore[return-value]

    def mean(self, values: Floats) -> float:
        """The mean over rows of a (T,) figure, where it is known."""
        known = np.isfinite(values)
        return (
            float(np.average(values[known], weights=self.count[known])) if known.any() else np.nan
        )

    @cached_property
    def risks(self) -> Floats:
        return self.by_task(lambda ridge: ridge.risks(ridge.solution))

    @cached_property
    def shifted(self) -> list[Any]:
        """The tasks whose feature covariance is far from the rest, the farthest first."""
        far = np.flatnonzero(self.by_task(lambda ridge: ridge.shift[1]))
        distance = self.by_task(lambda ridge: ridge.shift[0])[far]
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
        estimated, held_out = self.mean(self.risks[:, 1]), self.mean(self.held_out)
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
        if self.mean(1.0 * self.by_task(lambda ridge: ridge.shift[1])) > _MANY_SHIFTED:
            doubts.append(
                f"The features of {counted(len(self.shifted), 'task')} "
                f"({listing(self.shifted, 3)}) vary unlike the others'. Plans and similarities "
                "assume one covariance, and sharing gains less across such a shift."
            )
        return doubts
