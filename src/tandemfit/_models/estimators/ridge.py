"""Shared coefficients plus ridge deviations."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np

from tandemfit._arguments import require_choice
from tandemfit._columns.schema import Schema
from tandemfit._engine import tuning
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.priors import Isotropic
from tandemfit._engine.reduced import SMALLEST_PENALTY
from tandemfit._errors import TandemfitError, notify
from tandemfit._families import family_named
from tandemfit._models.estimators.base import N_FOLDS
from tandemfit._models.estimators.penalties import Penalty, fixed, is_penalty, require_penalty
from tandemfit._models.estimators.regressor import FamilyRegressor
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.sums import gcv_will_do
from tandemfit._models.fitting.training import Fit, Learned, Split, Training
from tandemfit._models.results.inspection import read_infinity
from tandemfit._text import listing


@dataclass(kw_only=True, eq=False, repr=False)
class SharedRidge(FamilyRegressor, home="tandemfit"):
    """Coefficients B_t = B_0 + V_t and intercepts c + c_t that minimise

        Σ_t ‖y_t − X_t B_t − c − c_t‖² + a_0 ‖B_0‖² + Σ_t (a_t ‖V_t‖² + a_I c_t²)

    exactly, with the penalties tuned unless given. It never down-weights rows. With
    ``family="poisson"`` and all three penalties given, the Poisson deviance takes the place of the
    squared error. The other arguments are described in ``TandemRegressor``.

    Parameters
    ----------
    alpha_shared
        a_0. Infinity shares no slopes.
    alpha_task
        a_t: one number, or a mapping from each task's label to its own. Infinity gives all tasks
        the same slopes.
    alpha_intercept
        a_I, on the tasks' intercepts at the overall mean of the features.
    criterion
        What ``"auto"`` optimises: the marginal ``"likelihood"``, the exact leave-one-out error
        (``"loo"``), or the random-matrix estimate of the test error (``"gcv"``).
    """

    alpha_shared: Penalty = "auto"
    alpha_task: Penalty | Mapping[Any, float] = "auto"
    alpha_intercept: Penalty = "auto"
    criterion: Literal["likelihood", "loo", "gcv"] = "likelihood"

    @property
    def alpha_shared_(self) -> Any:
        return self._chosen("alpha_shared", lambda lines: lines.reference.shared.variance)

    @property
    def alpha_task_(self) -> Any:
        """A number; for a mapping, an array with a value for each of ``tasks_``."""
        if np.ndim(_prior(self._fitted.parts[0].first).slope):
            return _reciprocal(self._by_task(lambda lines: np.asarray(_prior(lines).slope)))
        return self._chosen("alpha_task", lambda lines: _prior(lines).slope)

    @property
    def alpha_intercept_(self) -> Any:
        return self._chosen("alpha_intercept", lambda lines: _prior(lines).intercept)

    def _chosen(self, argument: str, variance: Any) -> Any:
        def penalty(lines: Lines) -> Any:
            found, given = _reciprocal(variance(lines)), getattr(self, argument)
            # 1 / (1 / a) need not be a to the last digit.
            return (
                float(given)
                if isinstance(given, Real) and np.isclose(found, float(given), 1e-12, 0)
                else found
            )

        return self._by_group(penalty)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        require_choice("criterion", self.criterion, ["likelihood", "loo", "gcv"])
        for name in "alpha_shared", "alpha_task", "alpha_intercept":
            value = getattr(self, name)
            if name == "alpha_task" and hasattr(value, "to_dict"):
                raise TandemfitError("alpha_task takes a dict, not a series. Add .to_dict().")
            mapping = ", or a mapping from labels to such numbers" * (name == "alpha_task")
            if mapping and isinstance(value, Mapping):
                # Within a mapping, "auto" is no penalty.
                value = next((v for v in value.items() if not is_penalty(v[1])), 0)
            require_penalty(name, value, mapping)
        if not family_named(self.family).squared_loss and self.criterion != "likelihood":
            raise TandemfitError(
                f"criterion={self.criterion!r} estimates a squared error, so it does not apply to "
                f"family={self.family!r}. Leave it out."
            )

    def _method(self) -> Method:
        return replace(super()._method(), stacks=self.criterion == "likelihood")

    def _n_folds(self) -> int:
        return N_FOLDS if self._roles().asks_for_folds else 0

    def _is_ridge(self) -> bool:
        return True

    def _tunes_sharing(self) -> bool:
        return isinstance(self.alpha_task, str)

    def _penalties(self, schema: Schema, tasks: Ints) -> tuning.Penalties:
        task = self._task_penalties(schema, tasks)
        if isinstance(task, np.ndarray) and np.isnan(task).any():
            labels = schema.tasks.values[tasks[np.isnan(task)]].tolist()
            raise TandemfitError(
                f"alpha_task has no penalty for {listing(labels)}. Give each task one."
            )
        return tuning.Penalties(fixed(self.alpha_shared), task, fixed(self.alpha_intercept))

    def _learn(self, training: Training, schema: Schema) -> Learned:
        penalties = self._penalties(schema, training.tasks)
        if self.criterion == "loo" and training.rows is None:
            notify("The rows are gone, so the penalties are tuned by gcv, not by leave-one-out.")

        def learn(_: int, split: Split, first: Fit | None) -> Fit:
            factors = split.train
            solution = tuning.tune_by_likelihood(
                factors, penalties, start=first.solution if first else None
            )
            if self.criterion != "likelihood":
                error = partial(tuning.gcv_error, factors)
                if self.criterion == "loo" and training.rows and not gcv_will_do(training):
                    error = partial(tuning.loo_error, factors, training.rows, split.fold)
                solution = tuning.tune_by_error(factors, penalties, error, solution)
            return Fit.of(factors, solution)

        return Learned.gaussian(training.refit(learn))

    def _task_penalties(self, schema: Schema, tasks: Ints) -> float | Floats | None:
        """For a mapping (T,), with NaN where it is silent. It may name tasks that are absent."""
        if not isinstance(self.alpha_task, Mapping):
            return fixed(self.alpha_task)
        penalties = np.full(schema.n_tasks + 1, np.nan)
        penalties[schema.tasks.codes(list(self.alpha_task))] = list(self.alpha_task.values())
        return penalties[tasks]

    def _before_adapting(self, lines: Lines, schema: Schema, tasks: Ints) -> Lines:
        given, prior = self._task_penalties(schema, tasks), _prior(lines)
        if not (isinstance(given, np.ndarray) and isinstance(prior.slope, np.ndarray)):
            return lines
        new = (lines.statistics.count == 0) & ~np.isnan(given)
        slope = np.where(new, 1 / np.maximum(given, SMALLEST_PENALTY), prior.slope)
        return replace(lines, reference=replace(lines.reference, prior=replace(prior, slope=slope)))

    def _choices(self) -> dict[str, Any]:
        names = "alpha_shared", "alpha_task", "alpha_intercept"
        return {name: getattr(self, f"{name}_") for name in names}

    @classmethod
    def _loaded_arguments(cls, saved: dict[str, Any]) -> dict[str, Any]:
        arguments = super()._loaded_arguments(saved)
        if isinstance(pairs := arguments.get("alpha_task"), list):
            arguments["alpha_task"] = {
                tuple(label) if isinstance(label, list) else label: read_infinity(value)
                for label, value in pairs
            }
        return arguments


def _prior(lines: Lines) -> Isotropic:
    return lines.reference.prior.isotropic()


def _reciprocal(variance: float | Floats) -> Any:
    with np.errstate(divide="ignore"):
        penalty = 1 / np.asarray(variance, float)
    return penalty if penalty.ndim else float(penalty)
