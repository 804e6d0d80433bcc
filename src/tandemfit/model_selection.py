"""Cross-validation that keeps every task on both sides of each split."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import check_random_state

from tandemfit._columns.batch import label_factor
from tandemfit._columns.labels import Labels
from tandemfit._columns.roles import column_keys
from tandemfit._columns.table import as_columns
from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError
from tandemfit._text import counted

__all__ = ["WithinTaskKFold"]


class WithinTaskKFold(BaseCrossValidator):  # type: ignore[misc]
    """Split each task's rows evenly over the folds, to estimate the error on known tasks.

    Plain ``KFold`` on rows sorted by task holds out whole tasks, which measures something else.
    Every row is tested once. Folds differ in size by at most one row, within each task and
    overall. A task with a single row is unseen in the fold that tests it.

    Parameters
    ----------
    n_splits : int
        The number of folds, at least 2.
    task : str, int or list of them
        The column or columns of X that hold the task, as in the estimators.
    shuffle : bool
        Whether to shuffle each task's rows first. Otherwise they are dealt in the given order.
    random_state : int, RandomState or None
        Seeds the shuffle.
    """

    def __init__(
        self, n_splits: int = 5, *, task: Any, shuffle: bool = True, random_state: Any = 0
    ) -> None:
        if not isinstance(n_splits, int | np.integer) or n_splits < 2:
            raise TandemfitError(f"n_splits must be a whole number, at least 2; got {n_splits!r}.")
        self.n_splits = n_splits
        self.task = task
        self.shuffle = shuffle
        self.random_state = random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """The number of folds."""
        return self.n_splits

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple[Ints, Ints]]:
        """Yield the positions of the training and test rows of each fold. Only X is read."""
        columns = as_columns(X)
        n_rows = len(columns)
        if n_rows < self.n_splits:
            raise TandemfitError(
                f"{counted(n_rows, 'row')} cannot fill {self.n_splits} folds. Lower n_splits."
            )
        names = [columns.find(key, "task") for key in column_keys(self.task, "task")]
        _, task = Labels.of([label_factor(columns, name) for name in names], n_rows)
        order: Ints = np.arange(n_rows)
        if self.shuffle:
            order = check_random_state(self.random_state).permutation(n_rows)
        fold = np.empty(n_rows, dtype=np.intp)
        fold[order[np.argsort(task[order], kind="stable")]] = np.arange(n_rows) % self.n_splits
        for held_out in range(self.n_splits):
            yield np.flatnonzero(fold != held_out), np.flatnonzero(fold == held_out)
