"""What each feature does in the average task, how well that is known, and how much it matters."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._columns.labels import as_text
from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._models.fitted.contrasts import references
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.findings import findings_of
from tandemfit._models.results.explanation import feature_curves


@dataclass(frozen=True)
class Effects:
    """E effects on q linear predictors. Features that have only a curve are left out.

    A number has one. A category has one for each label but its reference. A date has its trend, and
    two between opposite seasons. A flag for missing values has one.
    """

    column: list[str]
    label: list[tuple[str, str] | None]
    """A label, and the one that it is compared with."""
    scale: Floats
    """(E,) the feature's standard deviation."""
    estimate: Floats
    """(E, q)"""
    half: Floats
    """(E, q) half the width of the interval; NaN where the data say nothing."""
    spread: Floats
    """(E, q) the standard deviation of the tasks' true slopes; NaN for a category's labels."""
    opposed: Floats
    """(E, q, 2) as ``Findings.slopes``."""
    collinear: Bools
    """(E, q)"""
    contribution: dict[str, Floats]
    """(q,) for every column, the standard deviation of what it adds to the predictions."""


def main_effects(model: FittedModel, level: float, *, tuned: bool = True) -> Effects:
    lines = model.as_lines
    found, listed = findings_of(lines, tuned=tuned), list(_listed(lines.schema))
    place, step = (np.array([own[i] for own in listed], np.intp) for i in (2, 3))
    average, opposed = found.average, found.slopes[:, place]
    half = average.error * scipy.special.stdtrit(average.dof, 0.5 + level / 200)
    varies = (references(lines.schema)[place - 1] < 0) & (lines.schema.n_tasks > 1)
    first = np.isnan(opposed[..., :1]).argmin(axis=0)
    return Effects(
        *([own[0] for own in listed], [own[1] for own in listed]),
        scale=found.scale[place - 1] / step,
        estimate=step[:, None] * average.estimate[place],
        half=step[:, None] * half[place],
        spread=np.where(varies[:, None], step[:, None] * average.spread[place], np.nan),
        opposed=np.take_along_axis(opposed, first[None], axis=0)[0],
        collinear=average.collinear[place],
        contribution=_of_lines(lines, found.scale) | _of_curves(model),
    )


def _listed(schema: Schema) -> Iterator[tuple[str, tuple[str, str] | None, int, int]]:
    """Column, labels, place among the 1 + d coefficients, and how far the feature moves."""
    reference = references(schema)
    for name, kind in schema.layout.features.items():
        span = schema.encoder.spans[name]
        if name in schema.layout.curved:
            continue
        if kind == "category":
            labels = [*map(as_text, schema.encoder.tallies[name].labels.values.tolist())]
            base = int(reference[span.start]) - span.start
            for code in sorted(set(range(len(labels))) - {base}):
                yield name, (labels[code], labels[base]), 1 + span.start + code, 1
            continue
        if kind == "date" and "season" in schema.layout.cycles_of(name):
            # A sine or a cosine moves by 2 between opposite seasons.
            yield name, ("in April", "October"), span.start + 2, 2
            yield name, ("in January", "July"), span.start + 3, 2
        yield name, None, span.start + 1, 1
        if name in schema.layout.flagged:
            yield name, ("missing", "present"), span.stop, 1


def _of_lines(model: FittedModel, scale: Floats) -> dict[str, Floats]:
    """Each task's own slopes count, so a feature matters even if they cancel on average."""
    schema, share, result = model.schema, model.count / model.count.sum(), {}
    for name, span in schema.encoder.spans.items():
        slopes, variance = model.coef[: schema.n_tasks, 1:][:, span], np.square(scale[span])
        if (tally := schema.encoder.tallies.get(name)) is not None:
            variance = tally.weights / tally.weights.sum()
            slopes = slopes - (variance @ slopes)[:, None]
        result[name] = np.sqrt(share @ (variance @ np.square(slopes)))
    return result


def _of_curves(model: FittedModel) -> dict[str, Floats]:
    """A number's line and curve together, where the tasks have one curve."""
    if len(model.terms.curves) != 1:
        return {}
    basis, spans, result = model.terms.curves[0].basis, model.schema.encoder.spans, {}
    each = (feature_curves(model, 0, target) for target in range(model.coef.shape[2]))
    for curves in zip(*each, strict=True):
        if model.schema.layout.features[name := curves[0].name] == "number":
            ranks = basis.quantiles(basis.features.tolist().index(spans[name].start))
            # The steps between knots at the ends hold few rows, and those lie near the inner knot.
            even = np.linspace(ranks[0], ranks[-1], 102)[1:-1].clip(*ranks[[1, -2]])
            even = even if len(ranks) > 4 else np.linspace(ranks[0], ranks[-1], 100)
            result[name] = np.array([np.interp(even, ranks, own.values).std() for own in curves])
    return result
