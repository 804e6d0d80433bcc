"""The report's sections on curves and on further groupings."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.explanation import intercepts_to_show, term_sentences
from tandemfit._text import format_number
from tandemfit.plot._curves import curved_features, draw_curve
from tandemfit.report._figures import draw
from tandemfit.report._page import Section
from tandemfit.report._tables import Column, sortable
from tandemfit.report._wording import names

_CURVES_DRAWN = 6


def term_sections(model: FittedModel) -> list[Section]:
    """With several targets or classes, they speak of the first."""
    sections = [_curves(model)] if model.terms.curves else []
    return [*sections, _levels(model)] if model.terms.intercepts else sections


def _curves(model: FittedModel) -> Section:
    def curve(name: str, ax: Axes) -> str:
        draw_curve(model, name, 0, 90, ax)
        return "The effect that all tasks share, with its 90% band. Ticks show where the rows lie."

    features = curved_features(model, 0)
    figures = [
        draw(names([name]), partial(curve, name), height=2.8) for name in features[:_CURVES_DRAWN]
    ]
    notes = term_sentences(model)[-1:]
    if len(features) > _CURVES_DRAWN:
        notes.append(f"Shown: the {_CURVES_DRAWN} of {len(features):,} features that bend most.")
    return Section("Curves", "How each feature acts", figures=figures, notes=notes)


def _levels(model: FittedModel) -> Section:
    schema, intercepts = model.schema, intercepts_to_show(model)
    assert intercepts is not None
    levels = np.fromiter((v for own in schema.levels for v in own.values.tolist()), object)
    groupings = np.repeat(np.array(schema.layout.groupings, object), intercepts.sizes)
    columns = [
        Column("Level", levels, kind="label"),
        Column("Column", groupings, kind="text"),
        Column("Rows", intercepts.rows, format_number),
        Column("Intercept", intercepts.effects[:, 0], format_number),
        Column("Standard error", intercepts.deviations[:, 0], format_number),
    ]
    note = f"{term_sentences(model)[0]} A level with few rows is drawn towards zero."
    size = np.abs(intercepts.effects[:, 0])
    grid = sortable(columns, "levels", size, keep=size > 3 * intercepts.deviations[:, 0], note=note)
    return Section("Groupings", "The further groupings", grids=[grid])
