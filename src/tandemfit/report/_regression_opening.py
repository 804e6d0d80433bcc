"""The first screen of a regression's report: its summary's findings in plain sentences."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.summary import Summary, is_clear
from tandemfit._text import counted, format_number
from tandemfit.report._page import Bar, Comparison, Sentence
from tandemfit.report._wording import aligned, names, percent

METHODS = {
    "loo": "each row was predicted from all the others",
    "folds": "it was measured on rows that were held out from the fit",
    "gcv": "it is estimated from the fit, without holding rows out",
}
BASELINES = {"pooled": "one pooled model", "separate": "a separate model per task"}
_MOST_TARGETS = 4


def opening(model: FittedModel, summary: Summary, facts: Mapping[str, Any]) -> list[Sentence]:
    """``facts`` is ``summary.to_dict()``."""
    schema = model.schema
    if facts["error"] is None:
        return [Sentence("There are too few rows to estimate the error.")]
    if schema.n_tasks == 1:
        alone = Sentence("There is one task,", "so there is nothing to share.")
        return [_expected_error(model, facts), alone]
    if facts["error"] == 0:
        return [_expected_error(model, facts)]
    return [
        _expected_error(model, facts),
        sharing_verdict(facts),
        task_verdicts(summary),
        *_outliers(summary),
    ]


def comparison(schema: Schema, facts: Mapping[str, Any]) -> Comparison | None:
    if schema.n_tasks == 1 or not facts["error"]:
        return None
    entries = {"This model": facts} | {
        label.capitalize(): facts[key] for key, label in BASELINES.items()
    }
    roots = {k: math.sqrt(e["error"]) for k, e in entries.items() if e["error"] is not None}
    if facts["new_task_error"]:
        roots["This model, in a new task"] = math.sqrt(facts["new_task_error"])
    show = aligned(np.array([roots["This model"]]))
    bars = [Bar(label, root, show(root)) for label, root in roots.items()]
    return Comparison("Error on new rows", bars, f"{error_unit(schema)}.")


def error_unit(schema: Schema) -> str:
    if len(schema.target_names) > 1:
        return "Root of the targets' summed mean squared errors"
    logarithm = "the logarithm of " * bool(schema.log_targets[0])
    return f"Root mean square, in {logarithm}{names(schema.target_names)}"


def _expected_error(model: FittedModel, facts: Mapping[str, Any]) -> Sentence:
    def size(error: float | None, logged: bool) -> str:
        root = math.sqrt(math.nan if error is None else error)
        # Beyond a factor of two, "100% too low" would be nonsense.
        if logged and root > math.log(2):
            return f"a factor of {format_number(math.exp(min(root, 700)), 2)}"
        return percent(math.expm1(root)) if logged else format_number(root, 3)

    def sizes(errors: Iterable[float | None]) -> str:
        targets = zip(model.schema.target_names, errors, model.schema.log_targets, strict=True)
        each = [f"{size(error, logged)} in {names([name])}" for name, error, logged in targets]
        listed = ", ".join(each[:-1][:_MOST_TARGETS])
        if len(each) > _MOST_TARGETS + 1:
            each[-1] = f"{len(each) - _MOST_TARGETS:,} more (see summary())"
        return f"{listed}{' and ' * bool(listed)}{each[-1]}"

    method = METHODS.get(facts["method"], facts["method"])
    detail = f"That is the root mean square for {facts['about']}; {method}."
    if facts["new_task_error"]:
        detail += f" In a new task with no rows yet, expect {sizes(model.new_task_error)}."
    return Sentence(f"Expect an error of about {sizes(facts['error_by_target'])}.", detail)


def sharing_verdict(facts: Mapping[str, Any]) -> Sentence:
    clauses, signs = [], []
    for key, label in BASELINES.items():
        gain, se = facts[key]["gain"], facts[key]["gain_se"]
        clear = gain is not None and se is not None and is_clear(gain, se)
        signs.append(int(np.sign(gain)) if clear else 0)
        clauses.append(
            f"{percent(abs(gain))} {'lower' if gain > 0 else 'higher'} than with {label}"
            if clear
            else f"not clearly different from that of {label}"
        )
    if not any(signs):
        baselines = " or ".join(BASELINES.values())
        return Sentence("Sharing makes no clear difference,", f"against {baselines}.")
    if min(signs) < 0:
        claim = f"{list(BASELINES.values())[signs.index(-1)].capitalize()} does better."
    else:
        claim = {
            (1, 1): "Sharing pays.",
            (0, 1): "Sharing pays, and pooling does about as well.",
            (1, 0): "The tasks differ, and separate models do about as well.",
        }[signs[0], signs[1]]
    return Sentence(claim, f"The {facts['loss']} is {clauses[0]}, and {clauses[1]}.")


def task_verdicts(summary: Summary) -> Sentence:
    verdict, total = summary["sharing"], len(summary)
    gains, losers = int(np.sum(verdict == "gains")), np.flatnonzero(verdict == "loses")
    if not gains and not len(losers):
        return Sentence("No single task clearly gains or loses", "against a model of its own.")

    def how_many(count: int, verb: str) -> str:
        return f"{count:,} clearly {verb}{'s' * (count == 1)}" if count else f"none clearly {verb}s"

    details = ["against a model of their own."]
    if len(losers):
        worst_first = losers[np.argsort(summary["gain"][losers], kind="stable")]
        which = "The one that loses is" if len(losers) == 1 else "Those that lose are"
        details.append(f"{which} {names(summary['task'][worst_first].tolist())}.")
    if rest := total - gains - len(losers):
        details.append(f"For {counted(rest, 'task')} it is too close to call.")
    return Sentence(
        f"Of {total:,} tasks, {how_many(gains, 'gain')} and {how_many(len(losers), 'lose')}",
        " ".join(details),
    )


def _outliers(summary: Summary) -> list[Sentence]:
    if "outlier" not in summary.columns or not summary["outlier"].any():
        return []
    labels = summary["task"][summary["outlier"]].tolist()
    one = len(labels) == 1
    return [
        Sentence(
            f"{counted(len(labels), 'task is an outlier', 'tasks are outliers')}:",
            f"{names(labels)}. {'It is' if one else 'They are'} unlike the rest, so "
            f"{'it is' if one else 'they are'} hardly pooled with them.",
        )
    ]
