"""The report of a mixed model."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit import plot
from tandemfit._errors import TandemfitError
from tandemfit._mixed import inference, means, summary
from tandemfit._mixed.expressions import Variable, columns_read
from tandemfit._mixed.fitted import FittedMixed, Grouping
from tandemfit._mixed.formula import Term, term_name
from tandemfit._mixed.model import MixedModel
from tandemfit._text import Table, format_like, format_number, format_value, printable
from tandemfit.plot._axes import plain_label
from tandemfit.report._figures import draw
from tandemfit.report._mixed_residuals import residual_section
from tandemfit.report._notices import collect_notices
from tandemfit.report._page import Bar, Comparison, Page, Section, Sentence
from tandemfit.report._tables import Column, Grid, columns_of, fixed, sortable
from tandemfit.report._wording import aligned, percent

_LEVEL = 95
_Z = NormalDist().inv_cdf(0.975)
_EFFECTS_TOLD = 4
_MOST_FIGURES = 6
_MOST_LEVELS, _NAMED_LEVELS = 200, 20
_MOST_FACTORS, _MOST_COMPARED = 4, 8


def mixed_page(model: MixedModel, data: Any, notes: Sequence[str]) -> Page:
    fitted = model._fitted
    with collect_notices():
        sections = [*_effects(fitted), *_means(model)]
        sections += [_variation(fitted)] if fitted.groupings or fitted.residual else []
        sections += [] if data is None else [residual_section(model._prediction(data, False))]
    if remarks := list(dict.fromkeys([*fitted.notes, *notes])):
        sections.append(Section("Notes", "What to know of the data and the fit", notes=remarks))
    cautions = [Sentence("Take care.", caution) for caution in fitted.cautions]
    return Page(
        printable(" ".join(fitted.settings.formula.split())),
        list(map(printable, summary.description(fitted))),
        [*cautions, *_findings(fitted)],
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
    compared = len(coded) == 1 and ("[T." in row["term"] or row["term"] == term_name(term))
    labels = _contrast(model, coded[0], place) if compared else None
    if len(slopes) > 1 or len(slopes) + bool(labels) != len(term) or not term:
        scale = "" if family == "gaussian" else ", on the log scale"
        claim = f"The effect {format_value(row['term'])} is {size}{scale}."
    else:
        if family == "binomial":
            event = (
                ""
                if model.response.success is None
                else f" = {format_value(model.response.success)}"
            )
            subject = f"the odds of {subject}{event}"
        elif family == "ordinal":
            subject = f"the odds of a higher {subject}"
        change = size if size.startswith("-") else f"+{size}"
        if family != "gaussian":
            size, lower, upper = (format_number(np.exp(min(value, 700)), 3) for value in figures)
            change = f"×{size}"
        each = f" per unit of {slopes[0]}" if slopes else ""
        if labels:
            claim = f"With {labels}: {'a further ' * bool(each)}{change} in {subject}{each}."
        else:
            claim = f"Per unit of {slopes[0]}: {change} in {subject}."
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
    parts["From row to row"] = model.row_variance
    bars = [Bar(name, part, percent(part / model.total_variance)) for name, part in parts.items()]
    scale = "" if model.settings.family == "gaussian" else ", on the scale of the link"
    return Comparison(
        "Where the variation lies", bars, f"Shares of what the fixed effects leave{scale}."
    )


def _grid(table: Table) -> Grid:
    return fixed(columns_of(table), printable(f"{table.title}. {table.note}".strip()))


def _effects(model: FittedMixed) -> Iterator[Section]:
    note = " ".join([*summary.method_sentences(model), summary.fit_sentence(model)])
    grid = fixed(columns_of(summary.effects_table(model, _LEVEL)), printable(note))
    yield Section("Effects", "Fixed effects", grids=[grid])
    if any(model.formula.fixed):
        yield Section("ANOVA", "Analysis of variance", grids=[_grid(summary.anova_table(model))])


def _means(model: MixedModel) -> Iterator[Section]:
    """A section for each of the first factors that have few levels, by what it interacts with."""
    fitted = model._fitted
    for count, (factor, by) in enumerate(list(_compared(fitted).items())[:_MOST_FACTORS]):
        ends = fitted.inputs.ranges.get(by or "")
        try:
            grid = means.Grid.of(fitted, factor, by, {by: ends} if by and ends else None)
        except TandemfitError:  # as for a model whose file lacks the covariates' means
            return

        def drawn(ax: Axes, factor: str = factor, by: str | None = by) -> str:
            plot.means(model, factor, by, level=_LEVEL, ax=ax)
            return f"With {_LEVEL}% intervals. Those may overlap though a difference is clear."

        title = printable(" by ".join(grid.shown))
        tables = summary.means_table(grid, _LEVEL), summary.pairs_table(grid, "tukey", _LEVEL)
        yield Section(
            f"Means {count + 1}" if count else "Means",
            f"Marginal means and comparisons: {title}",
            figures=[draw(title, drawn)],
            grids=list(map(_grid, tables)),
        )


def _compared(model: FittedMixed) -> dict[str, str | None]:
    """Factors, and for each the first column that it interacts with, if any."""
    sizes = {v.labelled_column: len(own.order) for v, own in model.encoder.codings.items()}
    terms = list(map(columns_read, model.formula.fixed))
    found: dict[str, str | None] = {}
    for name in dict.fromkeys(name for term in terms for name in term if name in sizes):
        if sizes[name] <= _MOST_COMPARED and name not in found.values():
            others = (other for term in terms if name in term for other in term if other != name)
            found[name] = next((own for own in others if sizes.get(own, 0) <= _NAMED_LEVELS), None)
    return found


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
    components = fixed(columns_of(summary.components_table(model)))
    if not model.groupings:
        return Section("Covariance", "Residual covariance", grids=[components])
    found = inference.level_effects(model)
    estimate, error = np.array(found["estimate"]), np.array(found["std_error"])
    show, apart = aligned(error, 2), np.abs(estimate) > _Z * error
    columns = [
        Column("Level", list(map(format_value, found["level"])), kind="text"),
        *([Column("Of", found["column"], kind="text")] * (len(model.groupings) > 1)),
        Column("Term", found["term"], kind="text"),
        Column("Random effect", estimate, show, "Added to the fixed effect"),
        Column("Std. error", error, show),
        Column("Rows", found["rows"], format_number),
    ]
    size = np.divide(np.abs(estimate), error, out=np.zeros(len(error)), where=error > 0)
    levels = sortable(columns, "levels", size, keep=apart, note="The clearest effects are first.")
    return Section("Groups", "Random effects", figures=figures, grids=[components, levels])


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
    ax.set(xlabel="random effect", ylabel="" if named else "levels, in order")
    sample = f" {len(shown)} of {len(order):,} levels are drawn." * (len(shown) < len(order))
    return f"Each level's estimate, shrunk towards zero, with its {_LEVEL}% interval.{sample}"
