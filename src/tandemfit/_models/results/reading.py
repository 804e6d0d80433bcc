"""How to read a model's coefficients, where that is not plain."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.solver import free_intercepts
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._text import format_number, listing, quoted
from tandemfit._uncertainty.standard_errors import unidentified
from tandemfit._uncertainty.within_between import WithinBetween

INTERCEPT = "(intercept)"
_MOST_TOLD = 3


@dataclass(frozen=True)
class Reading:
    """Of one set of tasks that share. Each array starts with the intercept."""

    unidentified: Bools
    """(1 + d,)"""
    constant: Bools
    """(1 + d,) within every task."""
    slopes: Floats
    """(1 + d, q, 2) within and between tasks, where they clearly differ in sign; otherwise NaN."""
    notes: Any
    """(1 + d, q) a few words each, or none."""

    @classmethod
    def of(cls, schema: Schema, part: GroupFit) -> "Reading":
        spans = {name: schema.encoder.spans[name] for name in schema.layout.of_kind("category")}
        marked = unidentified(part.first.factors, list(spans.values()))
        marked[0] &= part.first.scaling.intercept
        found = [WithinBetween.of(lines.factors) for lines in part.lines]
        constant = np.append(False, found[0].constant)
        if free_intercepts(part.first.factors, part.first.reference.prior) > 1:
            marked |= constant
        slopes = np.full((*part.coef.shape[1:], 2), np.nan)
        # The weights of working rows follow their outcomes, so the tasks' means would mislead.
        found = [
            replace(f, opposed=f.opposed & (not part.first.scaling.known_noise)) for f in found
        ]
        slopes[1:] = np.hstack(
            [
                np.where(f.opposed[..., None], np.dstack([f.within, f.between]), np.nan)
                for f in found
            ]
        )

        words: list[list[str]] = [[] for _ in marked]
        for name, span in spans.items():
            for place in range(span.start + 1, span.stop + 1):
                words[place].append(f"read only differences between the labels of {name}")
        if spans:
            words[0].append("read only with one label of each category added")
        for place in np.flatnonzero(constant).tolist():
            words[place].append("constant within tasks, so it only compares tasks")
        for place in np.flatnonzero(marked).tolist():
            words[place].append("the data cannot tell it from other terms")
        notes = np.array([["; ".join(own)] * slopes.shape[1] for own in words], object)
        for place, target in np.argwhere(~np.isnan(slopes[..., 0])):
            notes[place, target] = "; ".join([*words[place], both_slopes(slopes[place, target])])
        return cls(marked, constant, slopes, notes)


def both_slopes(slopes: Floats) -> str:
    within, between = (format_number(slope, 3) for slope in slopes)
    return f"its slope is {within} within tasks but {between} between them"


def cautions(schema: Schema, readings: Sequence[Reading]) -> list[str]:
    """What a reader of the coefficients could get wrong, as sentences."""
    names, told = np.array([INTERCEPT, *schema.coef_names], object), []
    if (marked := np.any([own.unidentified for own in readings], axis=0)).any():
        told.append(
            f"Marked as unidentified: {listing(names[marked], 8)}. The data cannot tell the effect "
            "of a feature that is constant, or a combination of others, so read only their sums. "
            "Predictions are not affected."
        )
    if (constant := np.any([own.constant for own in readings], axis=0) & ~marked).any():
        told.append(
            f"Constant within tasks: {listing(names[constant], 8)}. Such a coefficient only "
            "compares one task with another, and is shrunk; for an estimate to quote, use "
            "MixedModel (tandemfit mixed)."
        )
    opposed = {
        names[place]: own.slopes[place, target]
        for own in readings
        for place, target in np.argwhere(~np.isnan(own.slopes[..., 0]))
    }
    told += [
        f"The signs disagree for {quoted(name)}: {both_slopes(slopes)}. Something about the tasks "
        "goes with it, so its coefficient may mix the two. To part them, add its mean in each task "
        "as a feature."
        for name, slopes in list(opposed.items())[:_MOST_TOLD]
    ]
    return told
