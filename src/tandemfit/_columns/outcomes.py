"""Targets that are classes or counts, and the exposure behind a count."""

from collections.abc import Sequence

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import Layout
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_CLASSES, require_at_most
from tandemfit._text import format_number, listing, quoted

_UNKNOWN = -1.0


def classes_among(holder: Columns, name: str, counted: Bools) -> Labels:
    """The labels that the ``counted`` rows hold."""
    codes, levels = holder.factor(name)
    codes = np.where(counted, codes, -1)
    if levels.dtype.kind == "f":
        fractional = ~np.isfinite(levels) | (levels != np.round(levels))
        if (rows := np.append(fractional, False)[codes]).any():
            row = int(rows.argmax())
            raise TandemfitError(
                f"Unknown label type: the target {quoted(name)} is continuous, with "
                f"{format_number(levels[codes[row]])} in {holder.where(row)}. Classes are text, "
                "truth values or whole numbers. For a share of trials, give a row for the hits and "
                "one for the misses, with their numbers as weights."
            )
    return merge_classes([Labels.of([Coded(codes, levels)], len(codes))[0]])


def merge_classes(parts: Sequence[Labels]) -> Labels:
    classes = Labels.union(parts)
    fix = "If the target is a count or a measurement, use TandemRegressor."
    require_at_most(len(classes), MAX_CLASSES, "classes", fix)
    return classes


def require_several(classes: Labels, name: str) -> Labels:
    """Refuse one class. None at all means no rows, which the survey reports."""
    if len(classes) == 1:
        raise TandemfitError(
            f"The target {quoted(name)} has only one class, {listing(classes.values.tolist())}, so "
            "there is nothing to tell apart. Include rows of another class."
        )
    return classes


def class_codes(classes: Labels, holder: Columns, name: str) -> Floats:
    """(n, 1) each row's place in ``classes``: NaN if it has no label, and -1 for another one."""
    factor = holder.factor(name)
    return np.where(factor.codes < 0, np.nan, classes.locate([factor], len(holder)))[:, None]


def refuse_words(holder: Columns, names: Sequence[str]) -> None:
    """A target that is to be a number, but holds a few labels without a digit among them."""
    for name in (name for name in names if holder.kind(name) in ("text", "category")):
        labels = holder.factor(name).levels
        words = [str(label) for label in labels[: MAX_CLASSES + 1].tolist()]
        wordy = 1 < len(words) <= MAX_CLASSES and not any(map(str.isdigit, "".join(words)))
        if wordy and holder.holds(name) != "number":
            raise TandemfitError(
                f"The target {quoted(name)} holds labels ({listing(words)}), and not numbers. "
                "To predict classes, use TandemClassifier (--family binomial in commands)."
            )


def require_outcomes(layout: Layout, columns: Columns, y: Floats) -> None:
    """Refuse targets (n, q) that the family cannot have. Missing ones pass."""
    if layout.classes is not None and (wrong := y[:, 0] == _UNKNOWN).any():
        raise TandemfitError(
            f"The target {quoted(layout.targets[0])} has a class in "
            f"{columns.where(int(wrong.argmax()))} that the model has not seen. It knows "
            f"{listing(layout.classes.values.tolist())}. Correct the row, or fit a model that "
            "includes it."
        )
    if layout.family == "poisson" and (wrong := y < 0).any():
        row, target = np.unravel_index(wrong.argmax(), wrong.shape)
        raise TandemfitError(
            f"The target {quoted(layout.targets[target])} holds "
            f"{format_number(float(y[row, target]))} in {columns.where(int(row))}, but "
            "family='poisson' is for amounts that are never negative. Correct it, or leave the "
            "family out."
        )


def log_exposure(layout: Layout, columns: Columns) -> Floats | None:
    """(n,) the offset that makes a count proportional to its exposure."""
    if layout.exposure is None:
        return None
    values = columns.numbers(layout.exposure).astype(np.float64)
    if (wrong := ~((values > 0) & np.isfinite(values))).any():
        row = int(wrong.argmax())
        found = "has no value" if np.isnan(values[row]) else f"is {format_number(values[row])}"
        raise TandemfitError(
            f"The exposure {quoted(layout.exposure)} {found} in {columns.where(row)}. It must be a "
            "positive number: correct it, or remove the row."
        )
    return np.log(values)
