"""Labels that were probably meant to be one: North and NORTH, or 007 and 7."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.labels import as_text
from tandemfit._engine.arrays import Ints
from tandemfit._notices import notify_of
from tandemfit._text import counted, listing, name_key, quoted

_LABELS_COMPARED = 20_000


def label_key(label: Any) -> str:
    """What is left of a label without case, spacing, Unicode spelling and a final full stop."""
    return name_key(as_text(label)).rstrip(".")


def report_look_alikes(name: str, levels: NDArray[Any], *, has_blanks: bool = False) -> None:
    """Give a notice if some of a column's distinct labels differ only in spelling, or one is NA.

    In a column that ``has_blanks`` as labels, NA would be a label either way.
    """
    if levels.dtype.kind != "O" or len(levels) > _LABELS_COMPARED:
        return
    spellings = defaultdict(list)
    for label in levels.tolist():
        spellings[label_key(label)].append(label)
    if "NA" in spellings.get("na", ()) and not has_blanks:
        notify_of(
            f"In column {quoted(name)}, 'NA' is taken as a label. If it marks missing data, "
            f"replace it with NaN (in commands: --missing-value {quoted(f'{name}=NA')}).",
            "NA",
            name,
        )
    if alike := [labels for labels in spellings.values() if len(labels) > 1]:
        others = f", as do {counted(len(alike) - 1, 'more set')}" if len(alike) > 1 else ""
        notify_of(
            f"In column {quoted(name)}, the labels {listing(alike[0])} differ only in case, "
            f"spacing or a full stop{others}. They are kept apart; correct any that are one.",
            "look-alikes",
            name,
        )


def as_known(new: NDArray[Any], known: NDArray[Any]) -> Ints:
    """For each new label, the position of the only known one that is like it; else -1."""
    positions: dict[str, int] = {}
    for position, key in enumerate(map(label_key, known.tolist())):
        positions[key] = -1 if key in positions else position
    return np.array([positions.get(label_key(label), -1) for label in new.tolist()], np.intp)


def probably_meant(new: Sequence[Any], known: NDArray[Any]) -> str:
    """A sentence, after a space, on the first new label that is a known one spelled otherwise."""

    def key(label: Any) -> str:
        return label_key(label).lstrip("0")

    has_text = known.dtype.kind == "O" or any(isinstance(label, str) for label in new[:1])
    if not has_text or len(known) > _LABELS_COMPARED:
        return ""
    by_key = {key(label): label for label in known.tolist()}
    own = set(map(as_text, known.tolist()))
    for label in new[:_LABELS_COMPARED]:
        if (meant := by_key.get(key(label))) is not None and as_text(label) not in own:
            how = (
                "case, spacing or a full stop"
                if label_key(label) == label_key(meant)
                else "leading zeros, which spreadsheets drop"
            )
            return (
                f" {quoted(label)} may be the model's {quoted(meant)}: they differ only in {how}."
            )
    return ""
