"""The signal and cross-signal of every pair of tasks, and their similarity."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics
from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._text import Table, counted, listing
from tandemfit.theory._fitted import Fitted
from tandemfit.theory._records import Printable
from tandemfit.theory._risk.similarity import PooledCovariance, cross_signal


@dataclass(frozen=True, eq=False, repr=False)
class Similarity(Printable):
    """Matrices are (T, T), in the order of `tasks`; NaN for a task whose features never vary."""

    tasks: NDArray[Any]
    n_samples: Floats
    signal: Floats
    """B_tᵀ Σ B_v, summed over targets: the covariance of two tasks' noiseless responses to the
    same row. It is debiased, so sampling error can make a diagonal entry negative."""
    similarity: Floats
    """Their correlation, from −1 to 1. Intercepts play no part."""
    standard_error: Floats
    """Of `similarity`, approximately."""

    def table(self) -> Table:
        """A row for each pair, the most alike first."""
        first, second = np.triu_indices(len(self.tasks), 1)
        order = np.argsort(-self.similarity[first, second], kind="stable")
        pairs = first[order], second[order]
        matrices = "similarity", "standard_error", "signal"
        columns = {"task": self.tasks[pairs[0]], "other": self.tasks[pairs[1]]}
        return Table(
            columns | {name: getattr(self, name)[pairs] for name in matrices},
            title=f"Similarity of the slopes of {counted(len(self.tasks), 'task')}.",
        )


def task_similarity(model: TaskRegressor, *, tasks: Iterable[Any] | None = None) -> Similarity:
    """Estimate how alike the true coefficients are, for all tasks or the labels in ``tasks``.

    The estimate comes from separate fits with their shrinkage and noise taken out, so it does not
    depend on how much the model shares. Fitted coefficients would look more alike than they are.
    """
    fitted = Fitted(model)
    if tasks is None:
        return similarity_of(fitted, np.arange(len(fitted.count)))
    labels = list(tasks) if isinstance(tasks, Iterable) and not isinstance(tasks, str) else [tasks]
    codes = fitted.model.schema.tasks.codes(labels)
    if unknown := [label for label, code in zip(labels, codes, strict=True) if code < 0]:
        raise TandemfitError(f"The model has no task {listing(unknown)}. See its tasks_.")
    if not labels or len(np.unique(codes)) < len(codes):
        raise TandemfitError("tasks is empty or repeats a label. Name each task once.")
    return similarity_of(fitted, codes)


def similarity_of(fitted: Fitted, codes: Ints) -> Similarity:
    first = fitted.ridges[0]
    statistics, scaling = first.lines.statistics, first.lines.scaling
    if len(fitted.ridges) == 1:
        covariance = first.covariance
    else:
        # Groups are scaled apart, so comparing across them needs common units.
        statistics = _side_by_side([ridge.lines.statistics for ridge in fitted.ridges])
        statistics = statistics.take(np.argsort(np.concatenate(fitted.model.members)))
        scaling = Scaling.of(statistics, intercept=scaling.intercept, standardize=True)
        covariance = PooledCovariance.of(factorize(statistics, scaling), standardize=True)
    chosen = statistics.take(codes)
    factors = factorize(chosen, scaling).reweighted(chosen.count / chosen.weight)
    result = cross_signal(factors, fitted.by_task(lambda ridge: ridge.noise)[codes], covariance)
    return Similarity(
        fitted.labels[codes], chosen.count, result.signal, result.cosine, result.error
    )


def _side_by_side(parts: list[Statistics]) -> Statistics:
    """The tasks of all parts, numbered on from one part to the next."""
    starts = np.cumsum([0, *(part.n_tasks for part in parts[:-1])])
    columns = {field.name: [getattr(p, field.name) for p in parts] for field in fields(Statistics)}
    for name in "tall", "owner":
        columns[name] = [codes + start for codes, start in zip(columns[name], starts, strict=True)]
    return Statistics(**{name: np.concatenate(arrays) for name, arrays in columns.items()})
