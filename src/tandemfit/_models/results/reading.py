"""How to read a model's coefficients, where that is not plain."""

from typing import Any

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats
from tandemfit._models.fitted.contrasts import references
from tandemfit._models.fitted.summaries import Findings
from tandemfit._text import format_number, listing, quoted

INTERCEPT = "(intercept)"
_MOST_TOLD = 3


def notes_on(schema: Schema, findings: Findings) -> Any:
    """(G, 1 + d, K) a few words on each coefficient, or none."""
    reference, names = references(schema), schema.coef_names
    notes = np.full(findings.spread.shape, "", object)

    def add(place: Any, words: str) -> None:
        notes[place] = np.where(notes[place] == "", words, notes[place] + f"; {words}")

    for base in np.unique(reference[reference >= 0]).tolist():
        notes[:, 1:][:, reference == base] = f"compared with {names[base]}"
        notes[:, 1 + base] = "the reference label"
        notes[:, 0] = "at the reference labels"
    add(findings.constant, "constant within tasks, so it only compares tasks")
    add(findings.unidentified, "the data cannot tell it from other terms")
    for place in np.argwhere(~np.isnan(findings.slopes[..., 0])):
        add(tuple(place[:, None]), both_slopes(findings.slopes[tuple(place)]))
    return notes


def both_slopes(slopes: Floats) -> str:
    within, between = (format_number(slope, 3) for slope in slopes)
    return f"its slope is {within} within tasks but {between} between them"


def cautions(schema: Schema, findings: Findings) -> list[str]:
    """What a reader of the coefficients could get wrong, as sentences."""
    names, told = np.array([INTERCEPT, *schema.coef_names], object), []
    if (marked := findings.unidentified.any(axis=0)).any():
        told.append(
            f"Marked as unidentified: {listing(names[marked], 8)}. The data cannot tell the effect "
            "of a feature that is constant, or a combination of others, so read only their sums. "
            "Predictions are not affected."
        )
    if (constant := findings.constant.any(axis=0) & ~marked).any():
        told.append(
            f"Constant within tasks: {listing(names[constant], 8)}. Such a coefficient only "
            "compares one task with another, and is shrunk; for an estimate to quote, use "
            "MixedModel (tandemfit mixed)."
        )
    opposed = {
        names[place]: findings.slopes[group, place, target]
        for group, place, target in np.argwhere(~np.isnan(findings.slopes[..., 0]))
    }
    told += [
        f"The signs disagree for {quoted(name)}: {both_slopes(slopes)}. Something about the tasks "
        "goes with it, so its coefficient may mix the two. To part them, add its mean in each task "
        "as a feature."
        for name, slopes in list(opposed.items())[:_MOST_TOLD]
    ]
    return told
