"""Which rows are held out together: by value, in blocks of time, or as the user says."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.batch import Batch
from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.layout import Layout
from tandemfit._columns.roles import Roles
from tandemfit._columns.survey import Survey, fold_labels, read_times
from tandemfit._columns.table import Columns, checked_array
from tandemfit._columns.vectors import code_values
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.folds import hash_folds, project, ties_are_by_chance, time_edges
from tandemfit._engine.parallel import parallel_map
from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import require_at_most
from tandemfit._text import quoted

MAX_FOLDS = 100
_ROWS_FOR_TIES = 20_000
_HASHED_ROWS = 2**16


@dataclass(frozen=True)
class Folding:
    """A rule that gives each row its fold from that row alone."""

    layout: Layout
    n_folds: int = 0
    about: str = "a new row from the same tasks and period"
    seed: int | None = None
    """Set for folds by a hash of the values."""
    edges: Floats | None = None
    """Set for blocks of time."""
    labels: Labels | None = None
    """Set for a column of fold labels."""
    parts: int = 0
    """Set where the hash makes this many parts, of which only ``n_folds`` are held out."""
    copies: bool = True
    """Whether equal rows are copies, and so share a fold; else a row's place counts too."""

    def of(self, batch: Batch) -> Ints | None:
        layout = self.layout
        if self.edges is not None and layout.time:
            return np.searchsorted(self.edges, read_times(batch.columns, layout.time), side="right")
        if self.labels is not None and layout.fold:
            return self.labels.locate([batch.columns.factor(layout.fold)], len(batch))
        if self.seed is None:
            return None
        blocks = [batch.take(rows) for rows in batch.columns.blocks(_HASHED_ROWS)] or [batch]
        part = np.concatenate([*parallel_map(self._hashed, blocks)])
        return np.where(part < self.n_folds, part, -1) if self.parts else part

    def _hashed(self, batch: Batch) -> Ints:
        assert self.seed is not None
        place = [] if self.copies else [np.asarray(batch.columns.rows)]
        values = chain(batch.y.T, feature_values(self.layout, batch), place)
        return hash_folds(values, len(batch), self.parts or self.n_folds, self.seed)

    def finds_copies(self, batch: Batch) -> bool:
        """Whether equal rows are copies, as far as the start of a stream shows."""
        batch = batch.take(slice(_ROWS_FOR_TIES))
        x, y = (
            project(values, len(batch), 0)
            for values in (feature_values(self.layout, batch), batch.y.T)
        )
        return not (len(batch) and ties_are_by_chance(x, y, batch.count))


def feature_values(layout: Layout, batch: Batch) -> Iterator[NDArray[Any]]:
    """Each feature as numbers that do not depend on what else is in the batch."""
    for name, kind in sorted(layout.features.items()):
        if kind == "category":
            yield label_values(batch.columns, name)
        else:
            yield batch.columns.years(name) if kind == "date" else batch.columns.numbers(name)


def label_values(columns: Columns, name: str) -> Floats:
    from pandas.util import hash_array

    codes, levels = columns.factor(name)
    text = np.array([as_text(level) for level in levels.tolist()], dtype=object)
    return np.append(hash_array(text) / 2.0**64, 0)[codes]


def lists_rows(cv: Any) -> bool:
    """Whether ``cv`` is a splitter or an array, which speak of rows by their position."""
    return not (cv is None or isinstance(cv, str | Integral))


def count_folds(roles: Roles, default: int) -> int:
    """The number of folds to make, where they are not given by labels; 0 if none are wanted."""
    return _checked_count(int(roles.cv)) if default and isinstance(roles.cv, Integral) else default


def choose_folding(
    layout: Layout, roles: Roles, survey: Survey, n_folds: int, seed: int
) -> Folding:
    """The rule for any ``cv`` that does not list rows."""
    if n_folds == 0:
        return Folding(layout)
    n_folds = count_folds(roles, n_folds)
    if layout.time:
        edges = time_edges(survey.times, n_folds)
        if not len(edges):
            raise TandemfitError(
                f"The time column {quoted(layout.time)} has one value, so there are no blocks of "
                "time to hold out."
            )
        about = f"a row from a period of {quoted(layout.time)} that the model has not seen"
        return Folding(layout, len(edges) + 1, about, edges=edges)
    if layout.fold:
        labels = survey.folds
        about = f"a row with a value of {quoted(layout.fold)} that the model has not seen"
        return Folding(layout, _checked_count(len(labels)), about, labels=labels)
    return Folding(layout, n_folds, seed=seed)


def listed_folds(cv: Any, table: Any, y: Floats, task: Ints) -> tuple[Ints, int]:
    """(n,) folds from a splitter, its (train, test) pairs, or a label per row; and their number."""
    n = len(task)
    if hasattr(cv, "split"):
        # scikit-learn's group splitters need groups, and the others warn when given any.
        groups = {"groups": task} if "Group" in type(cv).__name__ else {}
        splits = cv.split(table, y[:, 0] if y.shape[1] == 1 else y, **groups)
    elif (isinstance(cv, list | tuple) and cv and isinstance(cv[0], list | tuple)) or hasattr(
        cv, "__next__"
    ):
        splits = cv
    else:
        if not hasattr(cv, "__len__") or np.shape(cv) != (n,):
            raise TandemfitError(
                "cv must be a number of folds, the name of a column of fold labels, a label for "
                f"each of the {n:,} rows, or a scikit-learn splitter."
            )
        labels, fold = fold_labels(code_values(checked_array(cv, "cv", table=False)))
        return fold, _checked_count(len(labels))
    fold, count, complete = np.full(n, -1), 0, True
    for train, test in splits:
        if (fold[test] >= 0).any():
            raise TandemfitError(
                "cv holds a row out more than once. Use a splitter whose test sets do not "
                "overlap, such as KFold."
            )
        fold[test] = count
        count += 1
        complete &= len(train) + len(test) >= n
        _checked_count(max(count, 2))
    if not complete:
        notify(
            "Only the test sets of cv are used: each fold is predicted from all the other rows, "
            "including those that the splitter leaves out of training."
        )
    return fold, _checked_count(count, fewest=1 if (fold < 0).any() else 2)


def _checked_count(n_folds: int, fewest: int = 2) -> int:
    require_at_most(n_folds, MAX_FOLDS, "folds", "Each is a refit; give cv fewer.")
    if n_folds < fewest:
        raise TandemfitError(f"cv must give at least 2 folds; it gives {n_folds}.")
    return n_folds
