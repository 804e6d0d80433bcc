"""From pilot data, the error to expect with more rows or more tasks."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from scipy.optimize import brentq

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.summaries import Pilot
from tandemfit._text import Table, counted, format_number, format_percent, listing
from tandemfit.theory._fitted import Fitted
from tandemfit.theory._records import Printable
from tandemfit.theory._risk.design import as_floats, as_number
from tandemfit.theory._risk.growth import Population

_LARGEST = 1e12
"""Rows per task, or tasks, that can be asked about."""
_DEFAULT_GROWTH = (1, 2, 4, 8, 16)
_BADLY_TUNED = 1.1


class Plan(Printable):
    """A model's test error at other amounts of data. Made by `plan`.

    Errors are mean squared errors over rows, summed over targets, after any logarithm. Tasks keep
    their relative sizes, so rows per task is a mean; further tasks are like those seen.

    Attributes
    ----------
    rows_per_task, n_tasks
        Today's.
    floor
        The error that no amount of data removes, with these features and a linear model.
    doubts
        Sentences on where the data speaks against the theory's assumptions.
    """

    def __init__(self, model: TaskRegressor) -> None:
        fitted = self._fitted = Fitted(model)
        if math.isnan(fitted.mean(fitted.held_out)):
            raise TandemfitError("There are too few rows to estimate today's error. Collect more.")
        self._populations = [*map(_population, fitted.pilots, fitted.model.parts)]
        self.rows_per_task: float = float(fitted.count.mean())
        self.n_tasks: int = len(fitted.count)
        self._noise = fitted.held_out / self._inflation(1, 1)
        self._own_floor = fitted.mean(self._noise)
        self.floor: float = min(self._own_floor, _floor_of_others(fitted, self._own_floor))
        self.doubts: list[str] = [*fitted.doubts(), *_tuning_doubts(fitted)]
        if model._fitted.straight is not None:
            self.doubts.append(
                "These figures are for the straight lines alone. With its curves, the model's "
                f"error today is {format_number(model._fitted.known_task_error.sum())}."
            )

    def error(self, rows_per_task: float | None = None, n_tasks: float | None = None) -> float:
        """The expected test error. What is left out stays as it is today."""
        rows = _growth(rows_per_task, "rows_per_task", self.rows_per_task)
        tasks = _growth(n_tasks, "n_tasks", self.n_tasks)
        if self.n_tasks == 1 and tasks != 1:
            raise TandemfitError(
                "One task cannot tell how tasks differ. Plan for rows, or add tasks to the pilot."
            )
        error = self._fitted.mean(self._noise * self._inflation(rows, tasks))
        # What this model loses to a better one fades like any other error of estimation.
        return error - (self._own_floor - self.floor) * max(1 - 1 / rows, 0)

    def rows_for(self, error: float, n_tasks: float | None = None) -> float:
        """The fewest whole rows per task that reach ``error``; ``inf`` below the floor."""
        goal = as_number(error, "error", low=0)
        if self.error(1, n_tasks) <= goal:
            return 1
        if goal <= self.floor or self.error(_LARGEST, n_tasks) > goal:
            return math.inf

        def excess(log_rows: float) -> float:
            return self.error(min(math.exp(log_rows), _LARGEST), n_tasks) - goal

        return math.ceil(math.exp(brentq(excess, 0, math.log(_LARGEST), xtol=1e-12)) - 1e-6)

    def table(
        self,
        rows_per_task: float | Sequence[float] | None = None,
        n_tasks: float | Sequence[float] | None = None,
    ) -> Table:
        """The error at every combination. With neither: up to 16 times the rows, then the tasks."""
        if rows_per_task is None and n_tasks is None:
            cases = [(self.rows_per_task * times, float(self.n_tasks)) for times in _DEFAULT_GROWTH]
            cases += [(self.rows_per_task, self.n_tasks * k) for k in (2, 8) if self.n_tasks > 1]
        else:
            rows = _choices(rows_per_task, "rows_per_task", self.rows_per_task)
            cases = [(r, t) for t, r in product(_choices(n_tasks, "n_tasks", self.n_tasks), rows)]
        errors, today = np.array([self.error(*case) for case in cases]), self.error()
        schema = self._fitted.model.schema
        names = zip(schema.target_names, schema.log_targets, strict=True)
        targets = listing(f"log({name})" if logged else name for name, logged in names)
        return Table(
            {
                "rows_per_task": [rows for rows, _ in cases],
                "n_tasks": [round(tasks) for _, tasks in cases],
                "error": errors,
                "rmse": np.sqrt(errors),
                "change": errors / today - 1 if today else np.zeros_like(errors),
            },
            title=f"Mean squared error in {targets}: {format_number(today)} today, with "
            f"{counted(self.n_tasks, 'task')} of {format_number(self.rows_per_task)} rows on "
            "average.\n"
            f"Noise floor, which no amount of data removes: {format_number(self.floor)} "
            f"(rmse {format_number(math.sqrt(self.floor))}).\n\n",
            note="".join(f"\nCaution: {doubt}" for doubt in self.doubts),
            formats={"change": lambda change: format_percent(change, signed=True)},
        )

    def _inflation(self, rows: float, tasks: float) -> Floats:
        return self._fitted.joined([own.inflation(rows, tasks) for own in self._populations])


def plan(model: TaskRegressor) -> Plan:
    """Treat a fitted or loaded model's data as a pilot, and extrapolate its test error.

    Each task's held-out error is scaled by the ratio of the theory's 1 + δ at the new amount of
    data to today's. That holds at well-tuned penalties.
    """
    return Plan(model)


def _population(pilot: Pilot, part: GroupFit) -> Population:
    intercept = part.first.scaling.intercept
    return Population.of(pilot.spectrum, pilot.alpha_shared, part.count, pilot.variances, intercept)


def _floor_of_others(fitted: Fitted, floor: float) -> float:
    """The noise that another model shows, if its error is below ``floor`` already."""
    errors = fitted.model.errors
    reached = errors.squares.sum(axis=(0, 2)).min() / errors.count.sum()
    terms = fitted.model.terms
    if terms:
        # The lines have seen only residuals, but the joint model has seen the noise.
        return float(
            min(floor, reached, terms.intercepts.noise.sum() if terms.intercepts else np.inf)
        )
    noise, error = map(fitted.mean, fitted.of_pilots("diagonal").T)
    if math.isnan(error):
        return float(min(floor, reached))
    return float(min(noise, reached)) if min(error, reached) < floor else floor


def _tuning_doubts(fitted: Fitted) -> list[str]:
    doubts = []
    own, tuned = map(fitted.mean, fitted.of_pilots("test_risks").T)
    if own > _BADLY_TUNED * tuned:
        doubts.append(
            "The penalties are far from the best, so part of the error is their doing. "
            "Leave them at 'auto' for planning."
        )
    if not any(pilot.shows_signal for pilot in fitted.pilots):
        doubts.append("The pilot shows no effect of any feature. A weak one would lower the floor.")
    return doubts


def _growth(value: float | None, name: str, today: float) -> float:
    if value is None or (np.isscalar(value) and value == today):
        return 1.0
    return as_number(value, name, low=1, high=_LARGEST) / today


def _choices(values: float | Sequence[float] | None, name: str, today: float) -> list[float]:
    return [today] if values is None else list(as_floats(values, name).ravel().tolist())
