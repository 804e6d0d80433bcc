"""The report of a mixed model."""

from collections.abc import Sequence
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit._engine.arrays import Floats
from tandemfit._mixed import inference, summary
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.fitted import FittedMixed, Grouping
from tandemfit._mixed.formula import Term, term_name
from tandemfit._mixed.model import MixedModel
from tandemfit._text import Table, format_like, format_number, format_value, printable
from tandemfit.plot._axes import plain_label
from tandemfit.plot._residuals import Residuals
from tandemfit.report._figures import Figure, draw
from tandemfit.report._notices import collect_notices
from tandemfit.report._page import Bar, Comparison, Page, Section, Sentence
from tandemfit.report._tables import Column, columns_of, fixed, sortable
from tandemfit.report._wording import aligned, percent

_LEVEL = 95
_Z = NormalDist().inv_cdf(0.975)
_EFFECTS_TOLD = 4
_MOST_FIGURES = 6
_MOST_LEVELS, _NAMED_LEVELS = 200, 20
_MOST_POINTS = 1_000
_ROWS_PER_BIN = 25


def mixed_page(model: MixedModel, data: Any, notes: Sequence[str]) -> Page:
    fitted = model._fitted
    sections = [_effects(fitted), *([_variation(fitted)] if fitted.groupings else [])]
    if data is not None:
        with collect_notices():
            sections.append(_residuals(fitted, *model._observed(data)))
    if remarks := list(dict.fromkeys([*fitted.notes, *notes])):
        sections.append(Section("Notes", "What to know of the data and the fit", notes=remarks))
    doubts = [Sentence("Take care.", doubt) for doubt in fitted.doubts]
    return Page(
        printable(" ".join(fitted.settings.formula.split())),
        list(map(printable, summary.description(fitted))),
        [*doubts, *_findings(fitted)],
        _shares(fitted),
        sections,
    )


def _response(model: FittedMixed) -> str:
    return format_value(model.formula.response[0].name)


def _findings(model: FittedMixed) -> list[Sentence]:
    """The effects that are best established, in the formula's order."""
    rows = {row["term"]: row for row in Table(inference.effects(model, _LEVEL)).to_records()}
    effects = [
        (term, place, rows[name])
        for term in model.formula.fixed
        for place, name in enumerate(model.columns[term_name(term)])
        if name in rows and (term or len(rows) == 1)
    ]
    strongest = np.argsort([row["p_value"] for *_, row in effects], kind="stable")[:_EFFECTS_TOLD]
    clear = [place for place in strongest if effects[place][2]["p_value"] < 1 - _LEVEL / 100]
    return [_finding(model, *effects[place]) for place in sorted(clear or strongest[:1])]


def _finding(model: FittedMixed, term: Term, place: int, row: dict[str, Any]) -> Sentence:
    family, subject = model.settings.family, _response(model)
    figures = [row[key] for key in ("estimate", "lower", "upper")]
    unsure = ", so its direction is not clear" if figures[1] < 0 < figures[2] else ""
    size, lower, upper = (format_like(value, row["std_error"]) for value in figures)
    slopes = [format_value(v.name) for v in term if _is_slope(model, v)]
    coded = [v for v in term if v in model.encoder.codings]
    labels = _contrast(model, coded[0], place) if len(coded) == 1 and "[T." in row["term"] else None
    if len(slopes) > 1 or len(slopes) + bool(labels) != len(term) or not term:
        scale = "" if family == "gaussian" else ", on the log scale"
        claim = f"The effect {format_value(row['term'])} is {size}{scale}."
    else:
        if family == "binomial":
            event = "" if model.success is None else f" = {format_value(model.success)}"
            subject = f"the odds of {subject}{event}"
        change = size if size.startswith("-") else f"+{size}"
        if family != "gaussian":
            size, lower, upper = (format_number(np.exp(min(value, 700)), 3) for value in figures)
            change = f"×{size}"
        each = f" for each unit of {slopes[0]}" if slopes else ""
        if labels:
            claim = f"With {labels}: {'a further ' * bool(each)}{change} in {subject}{each}."
        else:
            claim = f"With 1 more {slopes[0]}: {change} in {subject}."
    others = [v for own in model.formula.fixed if term and set(own) > set(term) for v in own]
    fixed_at = [
        _base(model, variable) for variable in dict.fromkeys(others) if variable not in term
    ]
    where = f" This holds where {' and '.join(fixed_at)}." if fixed_at else ""
    return Sentence(claim, f"The {_LEVEL}% interval is {lower} to {upper}{unsure}.{where}")


def _is_slope(model: FittedMixed, variable: Variable) -> bool:
    return variable not in model.encoder.codings and variable.column_names() == [variable.name]


def _plain_name(variable: Variable) -> str:
    """feed, for C(feed, ...)."""
    uses = variable.uses()
    return format_value(uses[0][0] if len(uses) == 1 and not uses[0][1] else variable.name)


def _contrast(model: FittedMixed, variable: Variable, place: int) -> str:
    coding = model.encoder.codings[variable]
    labels = list(map(format_value, coding.labels.values.tolist()))
    own, base = labels[coding.levels(full=False)[place % (len(labels) - 1)]], coding.reference
    return f"{_plain_name(variable)} {own} rather than {labels[base]}"


def _base(model: FittedMixed, variable: Variable) -> str:
    if (coding := model.encoder.codings.get(variable)) is None:
        return f"{format_value(variable.name)} is 0"
    reference = format_value(coding.labels.values.tolist()[coding.reference])
    return f"{_plain_name(variable)} is {'averaged over' if coding.summed else reference}"


def _shares(model: FittedMixed) -> Comparison | None:
    if not model.groupings:
        return None
    parts = {f"Between levels of {format_value(g.name)}": g.mean_variance for g in model.groupings}
    parts["From row to row"] = model.noise_var
    bars = [Bar(name, part, percent(part / model.total_variance)) for name, part in parts.items()]
    scale = "" if model.settings.family == "gaussian" else ", on the scale of the link"
    return Comparison(
        "Where the variation lies", bars, f"Shares of what the fixed effects leave{scale}."
    )


def _effects(model: FittedMixed) -> Section:
    note = f"{summary.scale_sentence(model)} {summary.fit_sentence(model)}"
    grid = fixed(columns_of(summary.effects_table(model, _LEVEL)), note)
    return Section("Effects", "Fixed effects", grids=[grid])


def _variation(model: FittedMixed) -> Section:
    drawn = [
        (grouping, place, name)
        for grouping in model.groupings
        for place, name in enumerate(n for block in model.block_names(grouping) for n in block)
        if grouping.covariance[place, place] > 0
    ]
    figures = [
        draw(
            f"{format_value(name)}, by {format_value(grouping.name)}",
            partial(_caterpillar, grouping, place),
            height=3.8,
        )
        for grouping, place, name in drawn[:_MOST_FIGURES]
    ]
    found = inference.level_effects(model)
    estimate, error = np.array(found["estimate"]), np.array(found["std_error"])
    show, apart = aligned(error, 2), np.abs(estimate) > _Z * error
    columns = [
        Column("Level", list(map(format_value, found["level"])), kind="text"),
        *([Column("Of", found["column"], kind="text")] * (len(model.groupings) > 1)),
        Column("Effect", found["term"], kind="text"),
        Column("Departure", estimate, show, "From the fixed effect"),
        Column("Std. error", error, show),
        Column("Rows", found["rows"], format_number),
    ]
    size = np.divide(np.abs(estimate), error, out=np.zeros(len(error)), where=error > 0)
    levels = sortable(
        columns, "levels", size, keep=apart, note="The clearest departures are first."
    )
    spreads = fixed(columns_of(summary.components_table(model)))
    return Section("Groups", "How the groups differ", figures=figures, grids=[spreads, levels])


def _caterpillar(grouping: Grouping, place: int, ax: Axes) -> str:
    order = np.argsort(grouping.effects[:, place], kind="stable")
    shown = order[np.unique(np.linspace(0, len(order) - 1, _MOST_LEVELS).round().astype(int))]
    estimate, half = grouping.effects[shown, place], _Z * grouping.errors[shown, place]
    rows, named = np.arange(len(shown)), len(shown) <= _NAMED_LEVELS
    ax.hlines(rows, estimate - half, estimate + half, color="0.7", linewidth=1.2 if named else 0.7)
    ax.plot(estimate, rows, "o", markersize=4.5 if named else 2.5)
    ax.axvline(0, color="0.4", linestyle=":")
    labels = grouping.labels.values[shown].tolist() if named else []
    ax.set_yticks(rows[: len(labels)], list(map(plain_label, labels)))
    ax.set(xlabel="departure from the fixed effect", ylabel="" if named else "levels, in order")
    sample = f" {len(shown)} of {len(order):,} levels are drawn." * (len(shown) < len(order))
    return f"Each level's estimate, shrunk towards zero, with its {_LEVEL}% interval.{sample}"


def _residuals(model: FittedMixed, actual: Floats, predicted: Floats, weight: Floats) -> Section:
    name = plain_label(_response(model))
    figures: list[Figure]
    if model.settings.family == "gaussian":
        residual = (actual - predicted) * np.sqrt(weight / weight.mean())
        found = Residuals(predicted[:, None], residual[:, None], len(actual), [name])

        def scatter(ax: Axes) -> str:
            found.against_predictions(0, ax)
            return "A bend suggests a missing term, and a funnel that a logarithm would suit."

        figures = [draw("Against the prediction", scatter)]
        figures.append(draw("Against a normal distribution", partial(_quantiles, residual)))
    else:
        figures = [draw("Actual against predicted", partial(_binned, actual, predicted, weight))]
    text = f"For {len(actual):,} rows, with each level's own effects in the prediction."
    return Section("Residuals", "What is left unexplained", [text], figures)


def _quantiles(residual: Floats, ax: Axes) -> str:
    count = min(len(residual), _MOST_POINTS)
    shares = (np.arange(count) + 0.5) / count
    normal = residual.std() * np.array(list(map(NormalDist().inv_cdf, shares)))
    ax.plot(normal, normal, ":", color="0.4")
    ax.plot(normal, np.quantile(residual, shares, method="hazen"), "o", markersize=3, alpha=0.7)
    ax.set(xlabel="if the noise were normal", ylabel="actual − predicted")
    return "Ends that leave the line show rows that are wilder than the model allows for."


def _binned(actual: Floats, predicted: Floats, weight: Floats, ax: Axes) -> str:
    order = np.argsort(predicted, kind="stable")
    bins = np.array_split(order, int(np.clip(len(order) // _ROWS_PER_BIN, 2, 12)))
    x, y = ([np.average(v[own], weights=weight[own]) for own in bins] for v in (predicted, actual))
    ax.plot([min(x), max(x)], [min(x), max(x)], ":", color="0.4")
    ax.plot(x, y, "o")
    ax.set(xlabel="predicted", ylabel="actual")
    return "The means of rows with like predictions. A bend suggests a missing term."
