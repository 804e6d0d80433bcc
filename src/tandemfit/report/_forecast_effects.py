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
from tandemfit.report._tables import Column, sortable
from tandemfit.report._wording import aligned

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


def opening(effects: Table) -> list[Sentence]:
    if not len(effects):
        return []
    clear = [row for row in _by_evidence(effects) if _is_clear(effects)[row]]
    if not clear:
        return [Sentence("No known column, holiday or event has a clear effect.")]

    def tell(row: int) -> str:
        estimate = effects["estimate"][row]
        low, high = sorted(abs(effects[end][row]) for end in ("lower", "upper"))
        size, low, high = (format_number(value, 3) for value in (abs(estimate), low, high))
        span = f" ({low} to {high})" * (low != high)
        return f"{format_value(effects['term'][row])} {'adds' if estimate > 0 else 'takes away'} {size}{span}"

    first, *others = map(tell, clear[:_MOST_TOLD])
    per_unit = any(effects["kind"][row] == "known" for row in clear[:_MOST_TOLD])
    return [
        Sentence(
            f"In one step of the average series, {first}.",
            "".join(f"{other}; " for other in others)
            + f"{'the' if others else 'The'} ranges are 95% intervals"
            + ", and a number's effect is that of one unit more" * per_unit
            + ".",
        )
    ]


def effects_section(effects: Table, parts: list[Figure]) -> list[Section]:
    if not len(effects):
        return [Section("Effects", "What the forecasts are made of", (), parts)] if parts else []
    order = _by_evidence(effects)
    show = aligned(effects["estimate"])
    columns = [
        Column("Term", effects["term"], kind="label"),
        Column("Effect", effects["estimate"], show),
        Column("From", effects["lower"], show, "The lower end of the 95% interval"),
        Column("To", effects["upper"], show),
        Column("%", effects["percent"], aligned(effects["percent"], 2), "Of the level without it"),
        Column("Rows", effects["rows"], format_number, "The values that it was learned from"),
    ]
    grid = sortable(
        columns,
        "terms",
        -np.argsort(order) * 1.0,
        keep=_is_clear(effects),
        note=effects.note.split("\n")[0]
        + " These are associations, which a cause that was left out can distort.",
    )
    shown = order[:_MOST_DRAWN]
    plot = partial(_draw_effects, effects, shown[np.argsort(effects["estimate"][shown])])
    figure = draw("The clearest effects", plot, height=0.9 + 0.24 * len(shown))
    return [Section("Effects", "What moves the series", (), [figure, *parts], grids=[grid])]


def _draw_effects(effects: Table, rows: Ints, ax: Axes) -> str:
    places = np.arange(len(rows))
    colours = np.where(_is_clear(effects)[rows], "C0", "0.6").tolist()
    ax.axvline(0, color="0.75", linewidth=1)
    ax.hlines(places, effects["lower"][rows], effects["upper"][rows], colors=colours)
    ax.scatter(effects["estimate"][rows], places, c=colours, s=18, zorder=3)
    ax.set_yticks(places, [_short(effects["term"][row]) for row in rows])
    ax.set(xlabel="added to one step", ylim=(-0.6, len(rows) - 0.4))
    ax.locator_params(axis="x", nbins=4)
    return "Lines are 95% intervals. A grey one includes zero."


def _short(name: str) -> str:
    return plain_label(name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…")


def parts_figures(traces: list[Trace]) -> list[Figure]:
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
    names = sorted(parts, key=lambda name: -np.abs(parts[name]).sum())
    kept = {name: parts[name] for name in names[:_MOST_PARTS]}
    if rest := [parts[name] for name in names[_MOST_PARTS:]]:
        kept[f"{len(rest)} more"] = np.sum(rest, axis=0)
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
