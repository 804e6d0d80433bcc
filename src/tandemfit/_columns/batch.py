"""Training rows before encoding: the table, its checked targets and its weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._columns import outcomes
from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import Layout, read_targets
from tandemfit._columns.missing_codes import as_code, as_missing, blanked
from tandemfit._columns.table import Columns, as_columns, checked_array
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._text import counted, format_number, listing, quoted

LARGEST_VALUE = 1e100
"""Sums of squares must stay well inside the range of a float."""


@dataclass(frozen=True)
class Batch:
    """Only rows that count: each has a task, its targets and a positive weight."""

    columns: Columns
    y: Floats
    """(n, q) after any logarithm."""
    count: Floats | None
    n_incomplete: int = 0
    """How many rows were left out for lack of a task or a target."""

    def __len__(self) -> int:
        return len(self.y)

    def take(self, index: slice | Bools | Ints) -> "Batch":
        count = None if self.count is None else self.count[index]
        return Batch(self.columns.take(index), self.y[index], count)


def make_batch(layout: Layout, table: Any, y: Any, sample_weight: Any, missing: str) -> Batch:
    """Check the targets, weights and task labels, and drop the rows that do not count."""
    columns = as_columns(table)
    values = target_values(layout, columns, y)
    columns = layout.align(columns, [layout.time, layout.fold, *layout.cluster])
    weights = checked_weights(sample_weight, columns)
    batch = Batch(columns, values, None if weights is None else weights / layout.weight_unit)
    if batch.count is not None and not batch.count.all():
        batch = batch.take(batch.count > 0)

    incomplete = np.zeros(len(batch), dtype=bool)
    holes = [(name, label_factor(batch.columns, name).codes < 0) for name in layout.membership]
    holes += zip(layout.targets, np.isnan(batch.y).T, strict=True)
    for name, hole in holes:
        if hole.any():
            if missing == "error":
                raise missing_value(name, batch.columns.where(int(hole.argmax())), "skip such rows")
            incomplete |= hole
    if incomplete.any():
        batch = batch.take(~incomplete)
    for name in layout.groupings if missing == "error" else ():
        if (hole := batch.columns.factor(name).codes < 0).any():
            raise missing_level(name, batch.columns.where(int(hole.argmax())))

    outcomes.require_outcomes(layout, batch.columns, batch.y)
    values = batch.y.copy() if any(layout.log_targets) else batch.y
    for name, column, logged in zip(layout.targets, values.T, layout.log_targets, strict=True):
        require_usable(batch.columns, name, column, logged)
        if logged:
            np.log(column, out=column)
    return Batch(batch.columns, values, batch.count, int(incomplete.sum()))


def find_classes(layout: Layout, table: Any, y: Any, sample_weight: Any) -> Labels:
    """A classifier's labels, in the rows that count."""
    columns = as_columns(table)
    holder, (name,) = target_columns(layout, columns, y)
    weights, aligned = checked_weights(sample_weight, columns), layout.align(columns)
    counts = np.ones(len(columns), bool) if weights is None else weights > 0
    for member in layout.membership:
        counts &= aligned.factor(member).codes >= 0
    return outcomes.classes_among(holder, name, counts)


def target_values(layout: Layout, columns: Columns, y: Any) -> Floats:
    """(n, q) targets in the user's units, NaN where missing. ``y=None`` finds them in the table."""
    holder, names = target_columns(layout, layout.with_habits(columns), y)
    if layout.classes is not None:
        return outcomes.class_codes(layout.classes, holder, names[0])
    outcomes.refuse_words(holder, names)
    pieces = list(holder.pieces(names))
    values = np.asarray(pieces[0] if len(pieces) == 1 else np.hstack(pieces), dtype=np.float64)
    if not layout.target_codes:
        return values
    codes = [layout.target_codes.get(name, ()) for name in layout.targets]
    return np.column_stack([*map(blanked, values.T, codes)])


def target_columns(layout: Layout, columns: Columns, y: Any) -> tuple[Columns, list[str]]:
    """The table that holds the targets, and their names there."""
    if y is None and columns.named:
        y = list(layout.targets)
    targets, _ = read_targets(y, columns)
    names, holder = (targets, columns) if isinstance(targets, list) else (targets.names, targets)
    if len(names) != len(layout.targets):
        raise TandemfitError(
            f"y has {counted(len(names), 'column')}, but the model's targets are "
            f"{listing(layout.targets)}."
        )
    return holder, list(layout.targets) if set(names) == set(layout.targets) else names


def label_factor(columns: Columns, name: str) -> Coded:
    """A task column. Fractions there are the mark of a scaler that ran over the labels."""
    factor = columns.factor(name)
    levels = factor.levels
    if levels.dtype.kind == "f" and not all(map(float.is_integer, levels.tolist())):
        fractional = ~np.isfinite(levels) | (levels != np.round(levels))
        if (rows := np.append(fractional, False)[factor.codes]).any():
            row = int(rows.argmax())
            raise TandemfitError(
                f"The task column {quoted(name)} holds the fractional label "
                f"{format_number(levels[factor.codes[row]])} in {columns.where(row)}. Labels are "
                "text or whole numbers. If a scaler in a pipeline changed them, let them pass: "
                "ColumnTransformer([('task', 'passthrough', [task])], remainder=StandardScaler()) "
                "puts the labels first, so use task=0."
            )
    return factor


def missing_value(
    name: str, where: str, action: str = "fill it with its task's mean"
) -> TandemfitError:
    return TandemfitError(
        f"Column {quoted(name)} has a missing value (NaN) in {where}. Fit with missing='impute' to "
        f"{action}."
    )


def missing_level(name: str, where: str) -> TandemfitError:
    return missing_value(name, where, "give such rows no intercept for it")


def require_usable(columns: Columns, name: str, values: Floats, logged: bool) -> None:
    """Refuse values that are too large, or that have no logarithm. Missing values pass."""
    wrong = (np.abs(values) >= LARGEST_VALUE) | (logged & (values <= 0))
    if wrong.any():
        row = int(wrong.argmax())
        if as_code(values[row]) and values[row] != -1:
            problem = f"It has no logarithm. {as_missing(values[row])}"
        elif np.isinf(values[row]):
            problem = "Replace infinity with a number, or mark it as missing."
        elif abs(values[row]) >= LARGEST_VALUE:
            problem = f"The limit is {LARGEST_VALUE:g}: rescale the column, or correct the value."
        else:
            problem = "Only positive values have a logarithm: correct it, or do not log the column."
        raise TandemfitError(
            f"Column {quoted(name)} holds {format_number(float(values[row]))} in "
            f"{columns.where(row)}. {problem}"
        )


def checked_weights(sample_weight: Any, columns: Columns) -> Floats | None:
    name = "sample_weight"
    if sample_weight is None:
        if columns.place.weights is None:
            return None
        name = f"The weight {quoted(columns.place.weights)}"
        sample_weight = columns.numbers(columns.place.weights)
    if isinstance(sample_weight, str):
        raise TandemfitError(
            f"sample_weight is {quoted(sample_weight)}, but it takes the weights and not a "
            "column's name. Pass the column itself, and drop it from X unless it is a feature too."
        )
    if isinstance(sample_weight, int | float | np.number):
        sample_weight = np.full(len(columns), sample_weight)
    if not len(columns):
        return None
    array = checked_array(sample_weight, "sample_weight", table=False)
    try:
        weights = np.asarray(array, dtype=np.float64)
    except (TypeError, ValueError):
        raise TandemfitError("sample_weight must hold a number for each row.") from None
    if weights.shape != (len(columns),):
        raise TandemfitError(
            f"sample_weight has shape {weights.shape}; it needs one weight for each of the "
            f"{counted(len(columns), 'row')}."
        )
    wrong = ~(np.isfinite(weights) & (weights >= 0))
    if wrong.any():
        row = int(wrong.argmax())
        raise TandemfitError(
            f"{name} is {weights[row]} in {columns.where(row)}. A weight counts repeats of its "
            "row, so it must be finite and not negative."
        )
    return weights
