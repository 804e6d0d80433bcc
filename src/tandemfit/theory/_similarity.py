"""The signal and cross-signal of every pair of tasks, and their similarity."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.summaries import Likeness
from tandemfit._models.results.sharing import likeness
from tandemfit._text import Table, counted, listing
from tandemfit.theory._fitted import Fitted
from tandemfit.theory._records import Printable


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
    fitted = Fitted(model, "task_similarity")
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
    return as_similarity(fitted.model, likeness(fitted, codes))


def as_similarity(model: FittedModel, found: Likeness) -> Similarity:
    labels, count = model.schema.tasks.values[found.tasks], model.count[found.tasks]
    return Similarity(labels, count, found.signal, found.similarity, found.standard_error)
