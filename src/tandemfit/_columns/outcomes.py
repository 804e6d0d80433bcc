"""Targets that are classes or counts, and the exposure behind a count."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.layout import Layout
from tandemfit._columns.look_alikes import as_known, label_key
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._errors import TandemfitError, notify
from tandemfit._families import FAMILIES
from tandemfit._io.tables.cells.judge import are_codes
from tandemfit._io.tables.cells.numbers import is_missing
from tandemfit._limits import MAX_CLASSES, require_at_most
from tandemfit._text import counted, format_number, listing, quoted

_UNKNOWN = -1.0
_ANSWERS = frozenset(("yes", "no", "y", "n", "true", "false", "t", "f", "0", "1", "pos", "neg"))
_GRADES = ("none", "nil", "-", "--")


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


def as_classes(factor: Coded, name: str) -> Coded:
    """A target's labels as classes: NA is missing, and Yes is yes. Each change gets a notice."""
    codes, levels = factor
    used = levels[np.unique(codes[codes >= 0])]
    if levels.dtype.kind != "O" or len(used) > MAX_CLASSES:
        return factor
    marks = _missing_marks(used.tolist())
    spellings = defaultdict(list)
    for label in (label for label in used.tolist() if label not in marks):
        spellings[label_key(label) or label].append(label)
    # Classes are sorted, so "Yes" beside "no" would turn the order round.
    styles = (str.lower, str.capitalize, str.upper)
    shared = (s for s in styles if all(s(str(k)) in own for k, own in spellings.items()))
    style = next(shared, None)
    chosen = {k: style(k) if style else max(own, key=str) for k, own in spellings.items()}
    if marks:
        notify(
            f"Took {listing(marks)} in the target {quoted(name)} as missing, and not as a class."
        )
    for key, own in spellings.items():
        if len(own) > 1:
            notify(f"Took {listing(own)} in {quoted(name)} as one class, {quoted(chosen[key])}.")
    position = {label: i for i, own in enumerate(spellings.values()) for label in own}
    recoded = np.array([*(position.get(label, -1) for label in levels.tolist()), -1])
    return Coded(recoded[codes], np.array([*chosen.values()], object))


def _missing_marks(labels: Sequence[Any]) -> list[str]:
    """Those that stand for no answer. None may be a grade, and NA a region beside EU and APAC."""
    marks = [label for label in labels if isinstance(label, str) and is_missing(label)]
    others = [as_text(label) for label in labels if label not in marks]
    if len(set(map(label_key, others))) < 2:
        return []
    if _ANSWERS.issuperset(map(label_key, others)):
        return marks
    return [m for m in marks if m.lower() not in _GRADES and not (m == "NA" and are_codes(others))]


def merge_classes(parts: Sequence[Labels]) -> Labels:
    classes = Labels.union(parts)
    fix = "If the target is a count or a measurement, use TandemRegressor."
    require_at_most(len(classes), MAX_CLASSES, "classes", fix)
    return classes


def with_classes(layout: Layout, labels: Labels) -> Layout:
    """With the classes among all the rows' labels. None means no rows, which the survey reports."""
    name = layout.targets[0]
    classes = Labels.of([as_classes(labels.factors[0], name)], len(labels))[0]
    if len(classes) == 1:
        raise TandemfitError(
            f"The target {quoted(name)} has only one class, {listing(classes.values.tolist())}, so "
            "there is nothing to tell apart. Include rows of another class."
        )
    if layout.class_order:
        declared = sorted(classes.values.tolist(), key=layout.class_order.index)
        classes = Labels((np.array(declared, object),), classes.keys)
    return replace(layout, classes=classes)


def class_codes(classes: Labels, holder: Columns, name: str) -> Floats:
    """(n, 1) each row's place in ``classes``: NaN if it has no label, and -1 for another one."""
    codes, levels = holder.factor(name)
    places = classes.locate([Coded(np.arange(len(levels)), levels)], len(levels)).astype(float)
    if levels.dtype.kind == "O" and (new := places < 0).any():
        places[new] = as_known(levels[new], classes.values)
        places[(places < 0) & np.array([is_missing(str(level)) for level in levels], bool)] = np.nan
    return np.append(places, np.nan)[codes, None]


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
    if (wrong := layout.family.impossible(y)).any():
        row, target = np.unravel_index(wrong.argmax(), wrong.shape)
        raise TandemfitError(
            f"The target {quoted(layout.targets[target])} holds "
            f"{format_number(float(y[row, target]))} in {columns.where(int(row))}, but "
            f"family={layout.family_name!r} is for {FAMILIES[layout.family_name]}. Correct it, "
            "or choose another family."
        )


def log_exposure(layout: Layout, columns: Columns, usual: float | None = None) -> Floats | None:
    """(n,) the offset that makes a count proportional to its exposure. ``usual`` fills holes."""
    if layout.exposure is None:
        return None
    values = columns.numbers(layout.exposure).astype(np.float64)
    if usual is not None and (hole := np.isnan(values)).any():
        values[hole] = usual
        notify(
            f"The exposure {quoted(layout.exposure)} has no value in "
            f"{counted(int(hole.sum()), 'row')}. They are predicted for the training rows' mean "
            f"exposure, {format_number(usual)}."
        )
    if (wrong := ~((values > 0) & np.isfinite(values))).any():
        row = int(wrong.argmax())
        found = "has no value" if np.isnan(values[row]) else f"is {format_number(values[row])}"
        raise TandemfitError(
            f"The exposure {quoted(layout.exposure)} {found} in {columns.where(row)}. It must be a "
            "positive number: correct it, or remove the row."
        )
    return np.log(values)
