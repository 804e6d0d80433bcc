"""The sections of a regression's report."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from tandemfit import plot, theory
from tandemfit._columns.schema import Schema
from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.estimators.ridge import SharedRidge
from tandemfit._models.estimators.subspace import SubspaceRegressor
from tandemfit._models.fitted.summaries import Sharing
from tandemfit._models.results.ridges import Ridges
from tandemfit._models.results.sharing import TARGETS_DRAWN, has_errors, has_slopes, sharing_of
from tandemfit._models.results.summary import Summary
from tandemfit._text import counted, format_number, format_percent, format_value
from tandemfit.plot._residuals import Residuals
from tandemfit.plot._shrinkage import draw_shrinkage
from tandemfit.report._effects import EffectsText
from tandemfit.report._figures import Figure, draw
from tandemfit.report._notices import collect_notices
from tandemfit.report._page import Page, Section
from tandemfit.report._regression_opening import comparison, error_unit, opening
from tandemfit.report._tables import Column, sortable
from tandemfit.report._terms import term_sections
from tandemfit.report._wording import aligned, names, percent, settings_grid
from tandemfit.theory._records import Penalty, RiskCurve
from tandemfit.theory._similarity import as_similarity

_NOISY = 0.25
"""With a typical error above this, the colours of similarities from -1 to 1 are mostly chance."""
_MOST_SCORED = 200_000
_LEVEL = 90


def regression_page(model: TaskRegressor, data: Any, y: Any, notes: Sequence[str]) -> Page:
    schema, summary = model._fitted.schema, model.summary()
    facts = summary.to_dict()
    # What reading the rows again has to say was said by the fit, and is in the schema.
    with collect_notices():
        residuals = [] if data is None else [_residuals(model, data, y)]
    findings = EffectsText(model._fitted, model._tunes_sharing())
    tasks = [tasks_section(schema, summary)] if schema.n_tasks > 1 else []
    return Page(
        *heading(schema, facts),
        [*findings.sentences(), *opening(model._fitted, summary, facts)],
        comparison(schema, facts),
        [
            *(*findings.sections(), *tasks, *term_sections(model._fitted)),
            *(_sharing(model), *residuals),
            *(input_section(schema, notes), model_section(model, facts)),
        ],
    )


def heading(schema: Schema, facts: Mapping[str, Any]) -> tuple[str, list[str]]:
    layout = schema.layout
    title = f"Predicting {names(layout.targets)}"
    return title + f" by {names(layout.task)}" * bool(layout.task and layout.named), [
        facts["model"],
        f"{format_number(facts['n_rows'])} rows",
        counted(schema.n_tasks, "task") + f" in {schema.n_groups:,} groups" * (schema.n_groups > 1),
        counted(schema.n_features, "feature"),
    ]


def tasks_section(schema: Schema, summary: Summary, loss: str = "squared error") -> Section:
    power, unit = (0.5, error_unit(schema)) if loss == "squared error" else (1, f"Mean {loss}")
    errors = {key: summary[key] ** power for key in ("error", "pooled", "separate")}
    show, layout = aligned(errors["error"]), schema.layout
    outlier = summary["outlier"] if "outlier" in summary.columns else np.zeros(len(summary), bool)
    heading = ", ".join(map(format_value, layout.task)) if layout.named else "Task"
    columns = [Column(heading, summary["task"], kind="label")]
    if schema.n_groups > 1 and not set(layout.within) <= set(layout.task):
        columns.append(Column("Group", schema.group_labels.values[schema.groups], kind="text"))
    columns += [
        Column("Rows", summary["rows"], format_number),
        Column("Error", errors["error"], show, "This model's, on new rows"),
        Column("If pooled", errors["pooled"], show, "With one model for the tasks that share"),
        Column("If separate", errors["separate"], show, "With a model for this task alone"),
        Column("Gain", summary["gain"], partial(format_percent, signed=True, decimals=0)),
    ]
    if "angle" in summary.columns:
        columns.append(
            Column("Angle", summary["angle"], "{:.0f}°".format, "From the shared subspace")
        )
    if (summary["sharing"] != "").any():
        columns.append(Column("Sharing", summary["sharing"], kind="tag"))
    if outlier.any():
        columns.append(Column("Outlier", np.where(outlier, "outlier", ""), kind="tag"))
    # The largest tasks come first. If not all fit, those that the opening names must be there.
    grid = sortable(
        columns,
        "tasks",
        summary["rows"],
        keep=outlier | (summary["sharing"] == "loses"),
        note=f"{unit}. Gain is the share of a separate model's {loss} that "
        "sharing saves. A task is marked as gaining or losing only if that is well beyond chance.",
    )
    return Section("Tasks", "The error in each task", grids=[grid])


def _sharing(model: TaskRegressor) -> Section:
    schema, doubts = model._fitted.schema, list[str]()
    learning = draw("What more data would bring", partial(_learning_curve, model, doubts))
    found = sharing_of(Ridges(model._fitted.as_lines, model._is_ridge()))
    targets = schema.target_names[:TARGETS_DRAWN]
    if schema.n_tasks == 1:
        curve = draw("How much to shrink", partial(_risk_curve, model, found, "alpha_shared"))
        return Section("Fit", "The penalty, and more data", figures=[curve, learning], notes=doubts)
    figures = [
        draw(
            "How far coefficients shrink" + f": {names([name])}" * (len(targets) > 1),
            partial(_shrinkage, model, found, column),
            height=4.0,
        )
        for column, name in enumerate(targets)
    ]
    alike = draw("Which tasks are alike", partial(_similarity, model, found), height=4.0)
    figures += [alike] if alike.image else []
    doubts += [] if alike.image else [alike.caption]
    figures += [
        draw("How much to share", partial(_risk_curve, model, found, "alpha_task")),
        learning,
    ]
    if isinstance(model, SubspaceRegressor):
        figures.append(draw("Which tasks fit the shared subspace", partial(_angles, model)))
    return Section("Sharing", "What the tasks share", figures=figures, notes=doubts)


def _require_features(model: TaskRegressor) -> None:
    if not has_slopes(model._fitted.as_lines):
        raise TandemfitError("No feature varies, so there are no slopes to show.")
    if not has_errors(model._fitted.as_lines):
        raise TandemfitError("The model fits its rows exactly, which leaves no error to study.")


def _risk_curve(model: TaskRegressor, found: Sharing, over: Penalty, ax: Axes) -> str:
    _require_features(model)
    if (curve := found.curve) is None:
        raise TandemfitError(
            f"Each of the {model._fitted.schema.n_groups:,} groups has a penalty of its own, so "
            "one curve says little."
        )
    if not np.isfinite(curve.test).all():
        raise TandemfitError("There are too few rows to estimate the error at every penalty.")
    risks = curve.train, curve.test, curve.train[:, None], curve.test[:, None]
    plot.risk_curve(RiskCurve(over, curve.values, *risks, curve.chosen), ax=ax)
    ax.xaxis.set_major_locator(LogLocator(numticks=6))
    ax.xaxis.set_major_formatter(lambda value, _: format_number(value))
    ax.minorticks_off()
    ends = (
        "To the left each task has its own slopes; to the right all have the same."
        if over == "alpha_task"
        else "A larger penalty pulls the slopes towards zero."
    )
    stand_in = " The curves are those of a plain shared ridge on the same rows."
    return (
        f"The estimated error on new rows (test) and on the fitted ones (train). {ends}"
        + stand_in * (not isinstance(model, SharedRidge))
    )


def _similarity(model: TaskRegressor, sharing: Sharing, ax: Axes) -> str:
    _require_features(model)
    if (found := sharing.likeness) is None or np.isnan(found.similarity).all():
        raise TandemfitError("No feature varies within a task, so there are no slopes to compare.")
    count, largest = model._fitted.count, found.tasks
    errors = found.standard_error[np.triu_indices(len(largest), 1)]
    if np.mean(errors <= _NOISY) < 0.5:
        raise TandemfitError("The tasks have too few rows to show which of them are most alike.")
    plot.similarity(as_similarity(model._fitted, found), ax=ax)
    if len(largest) < len(count):
        ax.set_xlabel(f"the {len(largest)} largest of {len(count):,} tasks")
    return (
        "Blue pairs respond to the features in the same way, and red pairs in opposite ways. "
        "The estimate does not depend on how much this model shares. Grey is unknown."
    )


def _shrinkage(model: TaskRegressor, found: Sharing, target: int, ax: Axes) -> str:
    if not found.shrinkage:
        raise TandemfitError("The model was fitted to one task, so nothing was shared.")
    draw_shrinkage(model, found.shrinkage[target], target, ax)
    return (
        "A line joins what a task's own rows say, other coefficients held, to what the model uses. "
        "Where lines converge, the differences were mostly noise. Effects are per standard "
        "deviation within a task, for the features on which tasks differ most."
    )


def _learning_curve(model: TaskRegressor, doubts: list[str], ax: Axes) -> str:
    plan = theory.plan(model)
    if not plan.error() > 0:
        raise TandemfitError("The model makes no error, so more data has nothing to improve.")
    plot.learning_curve(plan, ax=ax)
    doubts += [f"Caution: {doubt}" for doubt in plan.doubts]
    doubled = 1 - plan.error(2 * plan.rows_per_task) / plan.error()
    return (
        f"Twice the rows per task should lower the squared error by {percent(doubled)}, and no "
        f"amount of data by more than {percent(1 - plan.floor / plan.error())}. The rest is what "
        "a linear model of these features cannot explain."
    )


def _angles(model: SubspaceRegressor, ax: Axes) -> str:
    plot.subspace_angles(model, ax=ax)
    return "A task at 0° lies in the directions that all share, and one at 90° outside them."


def _residuals(model: TaskRegressor, data: Any, y: Any) -> Section:
    found, schema = Residuals.of(model, data, y), model._fitted.schema

    def scatter(target: int, ax: Axes) -> str:
        found.against_predictions(target, ax)
        return "A bend suggests a missing feature, and a funnel that a logarithm would suit."

    def histogram(target: int, ax: Axes) -> str:
        found.histogram(target, ax)
        low, high = np.quantile(found.residual[:, target], [0.05, 0.95])
        show = aligned(np.array([low, high]))
        return f"Nine in ten residuals lie between {show(low)} and {show(high)}."

    figures: list[Figure] = []
    for target, name in enumerate(schema.target_names[:TARGETS_DRAWN]):
        suffix = f": {names([name])}" * (len(schema.target_names) > 1)
        figures.append(draw(f"Against the prediction{suffix}", partial(scatter, target)))
        figures.append(draw(f"Their distribution{suffix}", partial(histogram, target)))
    sample = f"an even sample of {len(found.residual):,} of " * (len(found.residual) < found.n_rows)
    text = (
        f"Actual less predicted values, for {sample}{counted(found.n_rows, 'row')}. On rows that "
        "the model was fitted to, they run smaller than the error on new rows."
    )
    held = _coverage(model, data, y, found.n_rows) if found.n_rows <= _MOST_SCORED else []
    return Section("Residuals", "What is left unexplained", [text, *held], figures)


def _coverage(model: TaskRegressor, data: Any, y: Any, n_rows: int) -> list[str]:
    share = model.evaluate(data, y, level=_LEVEL).to_dict()["coverage"]
    if share is None:
        return []
    claim = f"The {_LEVEL}% intervals hold {format_percent(share, decimals=0)} of these rows"
    if n_rows == round(model._fitted.count.sum()):
        return [f"{claim}. Rows that were fitted flatter them, so only new rows can test them."]
    gap, chance = share - _LEVEL / 100, 2 * np.sqrt(_LEVEL * (100 - _LEVEL) / n_rows) / 100
    if abs(gap) > max(chance, 0.02):
        return [f"{claim}, so they are {'too narrow' if gap < 0 else 'wider than needed'} here."]
    return [f"{claim}, {'but so few rows say little' if chance > 0.05 else 'as they should'}."]


def input_section(schema: Schema, notes: Sequence[str]) -> Section:
    table, layout = schema.describe(), schema.layout
    treated = {*schema.n_missing, *layout.log_features, *layout.of_kind("date")}
    # Plain features come last: with many, the first page then shows what happened to the others.
    notable = np.array([name in treated or name not in layout.features for name in table["column"]])
    columns = [
        Column("Column", table["column"], kind="text"),
        Column("Used as", table["role"], kind="text"),
        Column("Details", table["detail"], str, kind="text"),
    ]
    return Section(
        "Input",
        "What was done to the input",
        notes=list(dict.fromkeys([*table.note.splitlines(), *notes])),
        grids=[sortable(columns, "columns", 1.0 * notable, keep=notable)],
    )


def model_section(model: TaskEstimator, facts: Mapping[str, Any]) -> Section:
    text = " ".join(facts["notes"]).strip()
    grid = settings_grid(model, model._all_choices())
    return Section("Model", f"The {facts['model']}", [text] if text else [], grids=[grid])
