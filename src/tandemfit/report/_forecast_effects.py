"""What a forecaster learned of covariates, holidays and events, and the parts of its forecasts."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._text import Table, format_number, format_value
from tandemfit.forecast._base import BaseForecaster
from tandemfit.forecast._forecaster import Forecaster
from tandemfit.plot._axes import plain_label
from tandemfit.plot._forecast import Trace, label_times
from tandemfit.report._figures import Figure, draw
from tandemfit.report._page import Section, Sentence
from tandemfit.report._tables import Column, Grid, sortable
from tandemfit.report._wording import aligned, names

_MOST_TOLD, _MOST_DRAWN, _MOST_PARTS = 3, 12, 5
_LONGEST_LABEL = 24
_COLOURS = ("C0", "C1", "C2", "C3", "#b8455f", "0.6")


def learned_effects(model: BaseForecaster) -> Table:
    """Empty for a network, for a model without such terms, and for one saved without them."""
    if not isinstance(model, Forecaster) or not model.__sklearn_is_fitted__():
        return Table({})
    return model.effects() if getattr(model._fitted.engine, "terms", None) else Table({})


def _by_evidence(effects: Table) -> Ints:
    """Effects of a day and of one unit of a price differ in scale; their evidence does not."""
    evidence = np.abs(effects["estimate"]) / np.maximum(effects["std_error"], 1e-300)
    return np.argsort(-np.nan_to_num(evidence), kind="stable")


def _is_clear(effects: Table) -> Any:
    return (effects["lower"] > 0) | (effects["upper"] < 0)


def _without_closures(effects: Table) -> tuple[Table, list[str]]:
    """Terms under which a series has always been zero are rules, and would dwarf the estimates."""
    closed = (effects["std_error"] == 0) & np.isclose(effects["percent"], -100)
    rest = Table({name: np.asarray(effects[name])[~closed] for name in effects.columns})
    return rest, np.asarray(effects["term"])[closed].tolist()


def opening(effects: Table) -> list[Sentence]:
    if not len(effects):
        return []
    effects, closures = _without_closures(effects)
    clear = [row for row in _by_evidence(effects) if _is_clear(effects)[row]][:_MOST_TOLD]
    zero = f"Values that have always been zero stay so: {names(closures, 3)}." * bool(closures)
    if not clear:
        return [Sentence(zero or "No known column, holiday or event has a clear effect.")]

    def tell(row: int) -> str:
        estimate = effects["estimate"][row]
        ends = sorted(abs(effects[end][row]) for end in ("lower", "upper"))
        size, low, high = (format_number(value, 3) for value in (abs(estimate), *ends))
        verb = "adds" if estimate > 0 else "takes away"
        return f"{format_value(effects['term'][row])} {verb} {size} ({low} to {high})"

    first, *others = map(tell, clear)
    per_unit = ", and a number's effect is per unit" * ("known" in effects["kind"][clear])
    rest = f"Likewise {', and '.join(others)}. " * bool(others)
    return [
        Sentence(
            f"In one step of the average series, {first}.",
            f"{rest}Ranges are 95% intervals{per_unit}. {zero}".strip(),
        )
    ]


def effects_section(effects: Table, explained: list[Trace]) -> list[Section]:
    """The effects, and the components of the forecasts in ``explained``."""
    if not len(effects):
        return []
    effects, closures = _without_closures(effects)
    text = [f"A series is forecast as zero where it always was: {names(closures, 30)}."]
    figures, grids = _parts_figures(explained), []
    if len(effects):
        shown = _by_evidence(effects)[:_MOST_DRAWN]
        plot = partial(_draw_effects, effects, shown[np.argsort(effects["estimate"][shown])])
        figures = [draw("The clearest effects", plot, height=0.9 + 0.24 * len(shown)), *figures]
        grids = [_grid(effects)]
    return [
        Section("Effects", "What moves the series", text * bool(closures), figures, grids=grids)
    ]


def _grid(effects: Table) -> Grid:
    show, percent = aligned(effects["estimate"]), effects["percent"]
    columns = [
        Column("Term", effects["term"], kind="label"),
        Column("Effect", effects["estimate"], show),
        Column("From", effects["lower"], show, "The lower end of the 95% interval"),
        Column("To", effects["upper"], show),
        Column("%", percent, aligned(percent, 2), "Of the level without it", minor=True),
        Column("Rows", effects["rows"], format_number, "That it was learned from", minor=True),
    ]
    note = (
        "What one step of the average series gains from a flag, a label or a named day, or from "
        "one unit more of a number. These are associations, which a cause left out can distort."
    )
    rank = np.argsort(_by_evidence(effects)).astype(np.float64)
    return sortable(columns, "terms", -rank, keep=_is_clear(effects), note=note)


def _draw_effects(effects: Table, rows: Ints, ax: Axes) -> str:
    places = np.arange(len(rows))
    colours = np.where(_is_clear(effects)[rows], "C0", "0.6").tolist()
    ax.axvline(0, color="0.75", linewidth=1)
    ax.hlines(places, effects["lower"][rows], effects["upper"][rows], colors=colours)
    ax.scatter(effects["estimate"][rows], places, c=colours, s=18, zorder=3)
    ax.set_yticks(places, [_short(str(effects["term"][row])) for row in rows])
    ax.set(xlabel="added to one step", ylim=(-0.6, len(rows) - 0.4))
    ax.locator_params(axis="x", nbins=4)
    return "Lines are 95% intervals. A grey one includes zero."


def _short(name: str) -> str:
    return plain_label(name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…")


def _parts_figures(traces: list[Trace]) -> list[Figure]:
    """For each trace with components, what they add to its baseline."""
    return [
        draw(f"The parts of {format_value(trace.label)}", partial(_draw_parts, trace, parts))
        for trace in traces
        if (parts := _parts(trace.columns))
    ]


def _parts(columns: Mapping[str, Floats]) -> dict[str, Floats]:
    """The largest components that would show in a picture, and the rest as one."""
    parts = {
        name.removeprefix("component-"): part
        for name, part in columns.items()
        if name.startswith("component-")
        and name != "component-baseline"
        and np.abs(part).max() > 1e-3 * np.abs(columns["forecast"]).max()
    }
    ranked = sorted(parts, key=lambda name: -np.abs(parts[name]).sum())
    kept = {name: parts[name] for name in ranked[:_MOST_PARTS]}
    if rest := [parts[name] for name in ranked[_MOST_PARTS:]]:
        kept["others"] = np.sum(rest, axis=0)
    return kept


def _draw_parts(trace: Trace, parts: Mapping[str, Floats], ax: Axes) -> str:
    baseline, times = trace.columns["component-baseline"], trace.coming
    width = np.diff(np.r_[trace.past[-1:], times]).min() * 0.8
    above, below, handles = baseline.copy(), baseline.copy(), []
    for colour, part in zip(_COLOURS, parts.values(), strict=False):
        start = np.where(part > 0, above, below)
        handles.append(ax.bar(times, part, width, start, color=colour, alpha=0.75, linewidth=0))
        above, below = above + np.maximum(part, 0), below + np.minimum(part, 0)
    lines = ax.plot(times, baseline, color="0.25", linewidth=1)
    lines += ax.plot(times, trace.columns["forecast"], ".", color="0.1", markersize=4)
    ax.use_sticky_edges = False
    label_times(trace, ax)
    ax.legend(
        [*lines, *handles],
        ["baseline", "forecast", *map(_short, parts)],
        frameon=False,
        ncols=3,
        loc="lower center",
        bbox_to_anchor=(0.5, 0.99),
        fontsize="small",
        columnspacing=1,
        handlelength=1.2,
    )
    return "Each bar adds to the baseline or takes from it. Together they give the forecast."
