"""The report on a model of classes or counts."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit._engine.arrays import Floats
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.fitted.model import FittedModel
from tandemfit._text import counted, format_number, format_percent, format_value
from tandemfit.plot._calibration import (
    MOST_CURVES,
    draw_calibration,
    evaluated_means,
    held_out_means,
)
from tandemfit.report._effects import EffectsText
from tandemfit.report._figures import draw
from tandemfit.report._notices import collect_notices
from tandemfit.report._page import Bar, Comparison, Page, Section, Sentence
from tandemfit.report._regression import heading, input_section, model_section, tasks_section
from tandemfit.report._regression_opening import BASELINES, METHODS, sharing_verdict, task_verdicts
from tandemfit.report._tables import Column, fixed
from tandemfit.report._terms import term_sections
from tandemfit.report._wording import aligned, percent

_CHANCE = 4.0
"""Standard errors that none of some tens of gaps exceeds by chance."""
_WORTH_TELLING = 0.02, 0.05
"""A gap in a probability, and as a share of a count's mean."""


def outcome_page(estimator: TaskEstimator, data: Any, y: Any, notes: Sequence[str]) -> Page:
    model, summary = estimator._fitted, estimator.summary()
    schema, family, facts = model.schema, model.family, summary.to_dict()
    with collect_notices():
        scored = None if data is None else estimator.evaluate(data, y).to_dict()
    findings, several = EffectsText(model, estimator._tunes_sharing()), schema.n_tasks > 1
    opening = [*findings.sentences(), _expected_loss(facts), _calibrated(model)]
    return Page(
        *heading(schema, facts),
        opening + ([sharing_verdict(facts), task_verdicts(summary)] if several else []),
        _comparison(facts) if several else None,
        [
            *(*findings.sections(), _calibration(model, scored)),
            *([tasks_section(schema, summary, family.loss_name)] if several else []),
            *term_sections(model),
            *(input_section(schema, notes), model_section(estimator, facts)),
        ],
    )


def _expected_loss(facts: Mapping[str, Any]) -> Sentence:
    return Sentence(
        f"Expect a {facts['loss']} of about {format_number(facts['error'], 3)}.",
        f"That is the mean for {facts['about']}; {METHODS[facts['method']]}.",
    )


def _comparison(facts: Mapping[str, Any]) -> Comparison:
    entries = {"This model": facts} | {name.capitalize(): facts[k] for k, name in BASELINES.items()}
    show = aligned(np.array([facts["error"]]))
    bars = [Bar(label, own["error"], show(own["error"])) for label, own in entries.items()]
    return Comparison("Loss on new rows", bars, f"Mean {facts['loss']}; lower is better.")


def _calibrated(model: FittedModel) -> Sentence:
    """Names the worst tenth, if it is off by more than chance and by enough to matter."""
    predicted, observed = np.moveaxis(held_out_means(model), -1, 0)
    variance = np.max([family.outcome_variance(predicted.T).T for family in model.families], axis=0)
    if model.family.takes_labels:
        least, what, show = 0 * predicted + _WORTH_TELLING[0], "probabilities", partial(percent)
    else:
        least, what, show = _WORTH_TELLING[1] * predicted, "means", partial(format_number, digits=3)
    assert model.reliability is not None
    chance = _CHANCE * np.sqrt(variance / np.maximum(model.reliability[..., 0], 1e-300))
    off = np.abs(observed - predicted) / np.maximum(np.maximum(chance, least), 1e-300)
    if off.max() <= 1:
        detail = (
            "In each tenth of the held-out predictions, the outcomes are close, or within chance."
        )
        return Sentence(f"The predicted {what} show no bias.", detail)
    worst = np.unravel_index(off.argmax(), off.shape)
    name = format_value(model.schema.predictors[worst[0]])
    hint = "" if model.terms.curves else " Curves (--curves) may mend that."
    return Sentence(
        f"The predicted {what} are off in places.",
        f"Where it predicts {show(predicted[worst])} for {name}, the held-out rows show "
        f"{show(observed[worst])}.{hint}",
    )


def _calibration(model: FittedModel, scored: dict[str, Any] | None) -> Section:
    def curve(means: Floats, caption: str, ax: Axes) -> str:
        draw_calibration(model, means, ax)
        return caption

    means, counts = held_out_means(model), not model.family.takes_labels
    caption = "Tenths of the training rows, each row predicted by a fit that left it out."
    figures = [draw("On held-out rows", partial(curve, means, caption))]
    text = [
        "Where a point lies on the dotted line, what was predicted is what happened on average."
    ]
    if scored is not None:
        caption = "Fifths of the rows given. If the model was fitted to them, they flatter it."
        figures.append(draw("On the rows given", partial(curve, evaluated_means(scored), caption)))
        share = format_percent(scored["coverage" if counts else "accuracy"], decimals=0)
        found = f"the {scored['level']:g}% intervals hold" if counts else "the likeliest class fits"
        text.append(
            f"Of the {counted(scored['n_rows'], 'row')} given, {found} {share}, and the mean "
            f"{model.family.loss_name} is {format_number(scored['error'], 3)}."
        )
    show = partial(format_number, digits=3) if counts else format_percent
    columns = [Column("Tenth", np.arange(1, 1 + means.shape[1]))]
    for label, own in list(zip(model.schema.predictors, means, strict=True))[:MOST_CURVES]:
        of = f": {format_value(label)}" * (len(means) > 1)
        columns += [Column(f"Predicted{of}", own[:, 0], show), Column("Observed", own[:, 1], show)]
    return Section(
        "Calibration", "Predicted beside observed", text, figures, grids=[fixed(columns)]
    )
