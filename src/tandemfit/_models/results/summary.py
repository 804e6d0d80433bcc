"""How large the error will be, what sharing gained, and for which tasks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.explanation import level_variances, term_sentences
from tandemfit._models.results.outcomes import plural
from tandemfit._text import Table, counted, format_number, format_percent, jsonable, listing
from tandemfit._uncertainty.assessment import MODEL, POOLED, SEPARATE

if TYPE_CHECKING:
    import pandas as pd

_ALL_SHOWN = 20
_EACH_SHOWN = 4
_CLEAR = 2.0
"""Standard errors by which a difference must show before it is called a gain or a loss."""
_METHODS = {
    "loo": "leave-one-out",
    "folds": "held-out folds",
    "gcv": "the random-matrix estimate, which needs no held-out rows",
}


@dataclass(frozen=True, eq=False)
class TaskRisk:
    """Mean losses per row, summed over the targets: a value for each task."""

    train: Floats
    test: Floats
    """Estimated for new rows."""
    method: str
    """``"loo"``, ``"folds"`` or ``"gcv"``."""
    new_task: float = np.nan
    """One value, for a task that has no rows yet; NaN where there is only one task."""
    loss: str = "squared error"
    """Or ``"log loss"`` for classes, and ``"Poisson deviance"`` for counts."""
    later: float = np.nan
    """One value, for rows after the training period, where ``curves="auto"`` found a time."""


class Report(Table):
    """A table under a few sentences, with the facts behind them ready for JSON."""

    def __init__(
        self, columns: Mapping[str, Any], rows: str, facts: Mapping[str, Any], **table: Any
    ) -> None:
        super().__init__(columns, **table)
        self._rows, self._facts = rows, facts

    def to_frame(self) -> "pd.DataFrame":
        return self.to_pandas()

    def to_dict(self) -> dict[str, Any]:
        """The facts and the rows, as plain values."""
        return dict(jsonable({**self._facts, self._rows: self.to_records()}))


class Summary(Report):
    """A row per task. With many tasks it prints the few that matter; conversions hold them all."""

    def _shown(self, max_rows: int | None) -> tuple[dict[str, tuple[list[str], bool]], list[str]]:
        if max_rows is None or len(self) <= _ALL_SHOWN:
            return super()._shown(max_rows)
        rows = self._notable()
        shown, footer = self.take(rows)._shown(max_rows)
        kinds = "any outliers, the clearest losses and gains, and the largest errors"
        return shown, [f"Shown: {len(rows)} of {counted(len(self), 'task')}: {kinds}.", *footer]

    def _notable(self) -> list[int]:
        def top(score: Floats, among: Any = True) -> Ints:
            candidates = np.flatnonzero(np.isfinite(score) & among)
            return candidates[np.argsort(-score[candidates], kind="stable")[:_EACH_SHOWN]]

        saved, verdict = self["rows"] * (self["separate"] - self["error"]), self["sharing"]
        picks = [
            top(self["error"], self["outlier"] if "outlier" in self.columns else False),
            top(-saved, verdict == "loses"),
            top(saved, verdict == "gains"),
            top(self["error"], self["rows"] >= np.median(self["rows"])),
        ]
        return list(dict.fromkeys(np.concatenate(picks).tolist()))


def summarize_model(
    name: str,
    model: FittedModel,
    choices: Mapping[str, Any],
    columns: Mapping[str, Any],
    sentences: Iterable[str],
) -> Summary:
    """``columns`` and ``sentences`` are those that only this kind of model has."""
    schema, errors, unit = model.schema, model.errors, np.eye(3)
    count = model.count
    scored = np.where(errors.count > 0, errors.count, np.nan)
    total = float(errors.count.sum()) or np.nan
    saved, saved_variance = errors.contrast(unit[SEPARATE] - unit[MODEL])
    clear = _beyond_chance(saved, saved_variance, errors.count)
    clear &= np.abs(saved) > 0.01 * errors.squares[:, MODEL].sum(axis=1)
    verdict = np.array(["", "gains", "loses"], object)[clear * np.where(saved > 0, 1, 2)]
    mse = errors.squares.sum(axis=-1) / scored[:, None]
    table = {
        "task": schema.tasks.values,
        "rows": count.astype(np.int64) if (count % 1 == 0).all() else count,
        "train": model.by_task(lambda part: part.train).sum(axis=1),
        "error": model.by_task(lambda part: part.test).sum(axis=1),
        "error_se": np.sqrt(errors.contrast(unit[MODEL])[1]) / scored,
        "pooled": mse[:, POOLED],
        "separate": mse[:, SEPARATE],
        "gain": _gain(mse[:, MODEL], mse[:, SEPARATE]),
        "sharing": verdict,
        **columns,
    }

    def overall(weights: Floats) -> tuple[float, float]:
        sums, variances = errors.contrast(weights)
        return float(sums.sum() / total), float(np.sqrt(variances.sum()) / total)

    facts: dict[str, Any] = {
        "model": name,
        "n_rows": table["rows"].sum(),
        "n_tasks": schema.n_tasks,
        "n_features": schema.n_features,
        "targets": schema.target_names,
        "loss": model.family.loss_name,
        "method": model.method,
        "about": model.about,
    }
    facts["error"], facts["error_se"] = overall(unit[MODEL])
    facts["error_by_target"] = errors.squares[:, MODEL].sum(axis=0) / total
    if schema.layout.classes is not None:
        facts["error_by_target"] = facts["error_by_target"].sum(keepdims=True)
        facts["classes"] = schema.layout.classes.values
    facts["new_task_error"] = float(model.new_task_error.sum())
    facts["later_error"] = float(model.later_error.sum())
    for baseline, index in ("pooled", POOLED), ("separate", SEPARATE):
        error, se = overall(unit[index])
        gain_se = overall(unit[index] - unit[MODEL])[1] / error if error > 0 else np.nan
        gain = float(_gain(np.array(facts["error"]), np.array(error)))
        facts[baseline] = {"error": error, "error_se": se, "gain": gain, "gain_se": gain_se}
    if model.terms.intercepts is not None:
        facts["level_var"] = level_variances(model)
    outliers = round(sum(part.outlier_rows.sum() for part in model.parts))
    notes = [
        *term_sentences(model),
        *sentences,
        *[f"Down-weighted as outliers: {counted(outliers, 'row')}."] * bool(outliers),
        *dict.fromkeys(note for part in model.parts for note in part.notes),
    ]
    facts |= {"choices": choices, "notes": notes}
    return Summary(
        table,
        "tasks",
        facts,
        title="\n".join([*_headline(model, facts, verdict), *notes, "", ""]),
        note=f"Errors are mean {plural(model.family.loss_name)}; gain is the share of a separate "
        "model's error saved.",
        formats={"gain": partial(format_percent, signed=True, decimals=0), "outlier": _flag},
    )


def _beyond_chance(saved: Floats, variance: Floats, rows: Floats) -> Bools:
    """(T,) the savings that stand out, so that one in twenty of those named is a false alarm."""
    clear, tested = np.zeros(len(rows), bool), np.flatnonzero(rows > 1)
    if not len(tested):
        return clear
    # A handful of rows says little about its own spread, which a typical task's makes up for.
    n, each = rows[tested], variance[tested] / rows[tested]
    moderated = (4 * np.median(each) + (n - 1) * each) / (n + 3)
    spread = np.sqrt(n * np.maximum(each, moderated) + 1e-300)
    for side in 1, -1:
        chance = scipy.special.stdtr(n + 1, -side * saved[tested] / spread)
        # Benjamini and Hochberg's rule.
        ranked = np.sort(chance)
        passed = ranked[ranked <= 0.05 * np.arange(1, len(tested) + 1) / len(tested)]
        clear[tested] |= chance <= passed.max(initial=-1)
    return clear


def is_clear(gain: float, standard_error: float) -> bool:
    """Whether a relative change in error is beyond chance, and large enough to print."""
    return abs(gain) > _CLEAR * standard_error + 5e-4


def _flag(value: bool) -> str:
    return "yes" if value else ""


def _gain(error: Floats, baseline: Floats) -> Floats:
    return 1 - np.divide(error, baseline, out=np.full_like(error, np.nan), where=baseline > 0)


def _headline(
    model: FittedModel, facts: Mapping[str, Any], verdict: Sequence[str] | Any
) -> list[str]:
    schema = model.schema
    sizes = counted(facts["n_tasks"], "task"), counted(facts["n_features"], "feature")
    lines = [f"{facts['model']}: {format_number(facts['n_rows'])} rows, {sizes[0]}, {sizes[1]}."]
    if np.isnan(facts["error"]):
        return [*lines, "There are too few rows to estimate the error."]
    for target, error, logged in zip(
        schema.target_names, facts["error_by_target"], schema.log_targets, strict=True
    ):
        if not model.family.squared_loss:
            lines.append(
                f"Expected {facts['loss']} in {listing([target])}: {format_number(error)}."
            )
            continue
        size = format_number(np.sqrt(error))
        if logged:
            share = format_percent(np.expm1(np.sqrt(error)), decimals=0)
            size += f" in its logarithm, or about {share}"
        lines.append(f"Expected error in {listing([target])} (root mean square): {size}.")
    lines.append(f"That is for {model.about}, by {_METHODS.get(model.method, model.method)}.")
    if not model.family.squared_loss and not np.isnan(facts["new_task_error"]):
        lines.append(f"For a new task with no rows yet: {format_number(facts['new_task_error'])}.")
    elif not np.isnan(facts["new_task_error"]):
        sizes_new = ", ".join(map(format_number, np.sqrt(model.new_task_error)))
        lines.append(f"For a new task with no rows yet, by holding out tasks: {sizes_new}.")
    if not np.isnan(facts["later_error"]):
        later = np.sqrt(model.later_error) if model.family.squared_loss else [facts["later_error"]]
        lines.append(
            "For a row after the training period, by forecasts from within it: "
            f"{', '.join(map(format_number, later))}."
        )

    def estimate(entry: Mapping[str, Any]) -> str:
        return f"{format_number(entry['error'])} ± {format_number(entry['error_se'], 2)}"

    lines += ["", f"Mean {facts['loss']} ± its standard error: {estimate(facts)}"]
    for label, key in ("one pooled model", "pooled"), ("one model per task", "separate"):
        gain, se = facts[key]["gain"], facts[key]["gain_se"]
        direction = "lower" if gain > 0 else "higher"
        change = f"{format_percent(abs(gain))} ± {format_percent(se)} {direction}"
        outcome = f"this model's is {change}" if is_clear(gain, se) else "no clear difference"
        lines.append(f"  with {label}: {estimate(facts[key])}; {outcome}")
    if schema.n_tasks > 1:
        gains, losses = (int(np.sum(verdict == word)) for word in ("gains", "loses"))
        lines.append(
            f"Tasks that clearly gain by sharing: {gains:,}. That clearly lose: {losses:,}. "
            f"Too close to call: {schema.n_tasks - gains - losses:,}."
        )
    return lines
