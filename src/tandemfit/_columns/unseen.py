"""Tasks, labels and levels in rows to predict that the training rows did not have."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.batch import missing_level, missing_value
from tandemfit._columns.encoding import Encoder, label_codes
from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import Layout
from tandemfit._columns.look_alikes import probably_meant
from tandemfit._columns.roles import Roles
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Bools, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._notices import notify_of
from tandemfit._text import counted, listing, quoted


def report_unseen_tasks(
    layout: Layout, roles: Roles, tasks: Labels, columns: Columns, unseen: Bools
) -> None:
    columns = columns.take(unseen)
    factors = [columns.factor(name) for name in layout.task]
    for name, factor in zip(layout.task, factors, strict=True):
        if roles.missing == "error" and (hole := factor.codes < 0).any():
            raise missing_value(name, columns.where(int(hole.argmax())), "use the population model")
    if roles.unseen == "ignore":
        return
    labels = Labels.of(factors, len(columns))[0].values.tolist()
    problem = (
        f"{counted(len(columns), 'row')} of {counted(max(len(labels), 1), 'unseen task')} "
        f"({listing(labels) or 'no label'})"
    )
    meant = "".join(
        probably_meant(levels[np.unique(codes[codes >= 0])].tolist(), known)
        for (codes, levels), known in zip(factors, tasks.levels, strict=True)
    )
    if roles.unseen == "error":
        raise TandemfitError(
            f"There {'is' if len(columns) == 1 else 'are'} {problem}, first in "
            f"{columns.where(0)}. Add the tasks with adapt, or set unseen='warn' to use the "
            f"population model.{meant}"
        )
    notify(f"The population model predicts {problem}.{meant}")


def report_new_categories(encoder: Encoder, roles: Roles, columns: Columns) -> None:
    for name, tally in encoder.tallies.items() if roles.unseen != "ignore" else ():
        codes, levels = factor = encoder.layout.factor(columns, name)
        new = (tally.labels.locate([factor], len(columns)) < 0) & (codes >= 0)
        if not new.any():
            continue
        known, used = label_codes(tally.labels, levels), np.unique(codes[new])
        _report_matches(name, tally.labels, levels[used], known[used])
        if labels := levels[used[known[used] < 0]].tolist():
            rows = counted(int((new & (known[codes] < 0)).sum()), "row")
            notify_of(
                f"Column {quoted(name)} has labels that the model has not seen "
                f"({listing(labels)}) in {rows}. They count as the average of the known "
                f"ones.{probably_meant(labels, tally.labels.values)}",
                "new labels",
                name,
            )


def _report_matches(name: str, known: Labels, new: NDArray[Any], codes: Ints) -> None:
    if (alike := codes >= 0).any():
        notify_of(
            f"In column {quoted(name)}, {listing(new[alike].tolist())} counted as the model's "
            f"{listing(known.values[codes[alike]].tolist())}: they differ only in case, spacing or "
            "a full stop.",
            "look-alikes",
            name,
        )


def report_new_levels(
    layout: Layout, roles: Roles, seen: Sequence[Labels], columns: Columns, level: Ints
) -> None:
    for name, known, found in zip(layout.groupings, seen, level.T, strict=True):
        if name in layout.inferred and roles.unseen != "ignore":
            codes, levels = factor = layout.factor(columns, name)
            rows = np.flatnonzero(known.locate([factor], len(columns)) != found)
            rows = rows[np.unique(codes[rows], return_index=True)[1]]
            _report_matches(name, known, levels[codes[rows]], found[rows])
        if not (own := found < 0).any():
            continue
        codes, levels = layout.factor(columns, name)
        if roles.missing == "error" and (hole := codes < 0).any():
            raise missing_level(name, columns.where(int(hole.argmax())))
        if roles.unseen == "ignore" or not (new := own & (codes >= 0)).any():
            continue
        problem = (
            f"Column {quoted(name)} has levels that the model has not seen "
            f"({listing(levels[np.unique(codes[new])].tolist())}) in "
            f"{counted(int(new.sum()), 'row')}"
        )
        if roles.unseen == "error" and name not in layout.inferred:
            raise TandemfitError(
                f"{problem}, first in {columns.where(int(new.argmax()))}. Add them with adapt, "
                "or set unseen='warn' to give them an intercept of zero."
            )
        meant = probably_meant(levels[np.unique(codes[new])].tolist(), known.values)
        message = f"{problem}. Their intercept is zero, and their intervals are wider.{meant}"
        notify_of(message, "new levels", name)
