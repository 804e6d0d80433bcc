"""How a model does on rows whose targets are known, beside how it expected to do."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tandemfit._columns.batch import require_usable
from tandemfit._columns.labels import Labels
from tandemfit._columns.outcomes import require_outcomes
from tandemfit._columns.schema import Encoded
from tandemfit._columns.table import Columns, as_columns
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.statistics import sum_by
from tandemfit._errors import TandemfitError, TandemfitWarning, notify
from tandemfit._families.reliability import in_shares, tally
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.coefficients import label_columns
from tandemfit._models.results.outcomes import plural
from tandemfit._models.results.summary import Report
from tandemfit._sources.dask.client import is_dask
from tandemfit._sources.dask.partitions import frame_partitions
from tandemfit._sources.files import Files
from tandemfit._sources.shards import merge_in_turn
from tandemfit._sources.source import Chunk
from tandemfit._text import counted, format_number, format_percent, quoted

_MEANS = ("error", "expected_error", "bias", "coverage", "mse", "mae")
_CLASS_MEANS = ("error", "expected_error", "bias", "accuracy", "brier")
_FLAGS = {
    "unseen_task": "of an unseen task",
    "imputed": "with imputed values",
    "out_of_range": "out of the training range",
}
_ALL_SHOWN, _WORST_SHOWN = 20, 10
_ROWS_FOR_FIFTHS = 250
_CURVES_SHOWN = 5


class Evaluation(Report):
    """A row per task. With many tasks it prints the worst; conversions hold them all."""

    def _shown(self, max_rows: int | None) -> tuple[dict[str, tuple[list[str], bool]], list[str]]:
        if max_rows is None or len(self) <= _ALL_SHOWN:
            return super()._shown(max_rows)
        excess = self["rows"] * (self["error"] - self["expected_error"])
        worst = np.argsort(-excess, kind="stable")[:_WORST_SHOWN]
        shown, footer = self.take(worst)._shown(max_rows)
        which = "those whose rows most exceed the expected error"
        return shown, [f"Shown: {len(worst)} of {len(self):,}: {which}.", *footer]


@dataclass(frozen=True)
class _Scores:
    """Sums that merge across batches."""

    tasks: Labels
    sums: Floats
    """(L + 1, q, 1 + means) the rows with a target, then each mean's; last, rows without a task."""
    by_size: Floats
    """(q, bins, 2) the rows, and those covered, by the size of the prediction."""
    reliability: Floats
    """(K, bins, 3) a ``tally`` of predictions beside outcomes."""
    flagged: Floats
    """The rows without a target, then those with each of ``_FLAGS``."""

    def on(self, tasks: Labels) -> Floats:
        place = np.append(self.tasks.index_in(tasks), len(tasks))
        return sum_by(place, self.sums, len(tasks) + 1)


class _Terms(NamedTuple):
    means: list[Floats | Bools]
    """(n, q) each row's term in each mean."""
    by_size: Floats
    reliability: Floats


@dataclass(frozen=True)
class Scorer:
    model: FittedModel
    level: float

    def evaluate(self, X: Any, y: Any) -> Evaluation:
        if is_dask(X):
            y = self.model.schema.target_names if y is None else y
            scores = frame_partitions(X, y, None).reduce(self._on_chunk, _merge, "Evaluating")
        elif isinstance(X, Files) and len(X.scan.parts) > 1:
            scores = merge_in_turn(X.map(partial(self._on_part, y)), _merge)
        else:
            scores = self._score(X.read() if isinstance(X, Files) else as_columns(X), y)
        if not scores.sums[..., 0].sum(axis=0).all():
            raise TandemfitError("No row has a value of the target, so there is nothing to score.")
        if self._are_training_rows(scores):
            notify(
                "These are the rows that the model was fitted on, so it looks better than it is. "
                "Evaluate it on rows that it has not seen."
            )
        return _report(self.model, self.level, scores)

    def _are_training_rows(self, scores: _Scores) -> bool:
        model = self.model
        tasks = Labels.union([self.model.schema.tasks, scores.tasks])
        sums = scores.on(tasks)[self.model.schema.tasks.index_in(tasks), 0]
        if not np.allclose(sums[:, 0], model.count, rtol=1e-9):
            return False
        # Down-weighted rows lower a task's training error, so not every task need agree.
        train = model.by_task(lambda part: part.train)
        train = train.sum(axis=1) if model.family.takes_labels else train[:, 0]
        gap = np.abs(sums[:, 1] / sums[:, 0] - train)
        # Predictions that read variances differ a little from the fit's, and new rows far more.
        near = len(gap) > 3 and np.mean(gap * np.sqrt(model.count) <= 0.1 * train) > 0.6
        return bool(np.mean(gap <= 1e-7 * train) > 0.1 or (near and not model.family.squared_loss))

    def _on_chunk(self, chunk: Chunk) -> _Scores:
        return self._on_part(chunk.y, None, chunk.columns)

    def _on_part(self, y: Any, _frame: Any, columns: Columns) -> _Scores:
        # Every batch would repeat the notices, and the report counts those rows anyway.
        with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
            return self._score(columns, y)

    def _score(self, columns: Columns, y: Any) -> _Scores:
        schema, logged = self.model.schema, self.model.schema.log_targets
        actual = schema.targets(columns, y)
        for name, values, is_logged in zip(schema.target_names, actual.T, logged, strict=True):
            require_usable(columns, name, values, is_logged)
        require_outcomes(schema.layout, columns, actual)
        rows, known = schema.encode(columns), ~np.isnan(actual)
        holes = np.zeros(len(actual), bool) if rows.imputed is None else rows.imputed.any(axis=1)
        terms = self._terms(rows, actual, np.asarray(holes))
        values = np.where(known[..., None], np.stack([known, *terms.means], axis=-1), 0)

        aligned = schema.layout.align(columns)
        tasks, code = Labels.of([aligned.factor(name) for name in schema.layout.task], len(actual))
        sums = sum_by(np.where(code < 0, len(tasks), code), values, len(tasks) + 1)
        flags = np.stack([rows.task < 0, holes, rows.out_of_range]) & known.any(axis=1)
        flagged = np.append((~known.any(axis=1)).sum(), flags.sum(axis=1))
        return _Scores(tasks, sums, terms.by_size, terms.reliability, flagged)

    def _terms(self, rows: Encoded, y: Floats, holes: Bools) -> _Terms:
        model, family, known = self.model, self.model.family, 1.0 * ~np.isnan(y)
        belief, logged = model.belief(rows), model.schema.log_targets
        # A missing target counts for nothing, so any that every family takes will do.
        y = np.nan_to_num(y, nan=1.0)
        actual, point = family.actual(np.log(y, out=y.copy(), where=logged)), model.point(belief)
        predicted = family.mean(belief._replace(variance=belief.variance * family.averaged))
        loss, bias = family.loss(actual, predicted), predicted - actual
        # The summary's estimate speaks of complete rows of known tasks.
        usual = model.known_task_error
        expected, unseen = (
            model.by_task(lambda part: part.test)[rows.task],
            (rows.task < 0)[:, None],
        )
        other = np.where(np.isnan(expected), usual, expected)
        if unseen.any():
            new = model.new_task_error
            other = np.where(unseen, np.where(np.isnan(new), usual, new), other)
        unknown = unseen | holes[:, None] | np.isnan(expected)
        expected = np.where(unknown, family.expected_loss(belief.variance, other), expected)
        if model.automatic and (later := model.automatic.later):
            expected = expected + later.added_loss(later.steps(rows.x), usual)
        place = family.size_bins(model.families, predicted)
        found = tally(place, predicted, actual, known)
        if family.takes_labels:
            right = point.argmax(axis=1)[:, None] == y
            loss, expected, brier = (own.sum(axis=1)[:, None] for own in (loss, expected, bias**2))
            bias = point.max(axis=1)[:, None] - right if family.coupled else bias
            return _Terms([loss, expected, bias, right, brier], np.zeros(0), found)
        lower, upper = model.bounds(rows, belief, self.level)
        covered, missed = (lower <= y) & (y <= upper), point - y
        by_size = tally(place, predicted, 1.0 * covered, known)[..., ::2]
        return _Terms([loss, expected, bias, covered, missed**2, np.abs(missed)], by_size, found)


def _merge(parts: list[_Scores]) -> _Scores:
    tasks = Labels.union([part.tasks for part in parts])
    terms = ((part.on(tasks), part.by_size, part.reliability, part.flagged) for part in parts)
    return _Scores(tasks, *(np.sum(term, axis=0) for term in zip(*terms, strict=True)))


def _by_target(model: FittedModel, names: tuple[str, ...], scores: _Scores) -> list[dict[str, Any]]:
    schema, entries = model.schema, []
    for k, total in enumerate(scores.sums.sum(axis=0)):
        entry = {
            "target": schema.target_names[k],
            "log": bool(schema.log_targets[k]),
            "n_rows": int(total[0]),
            **dict(zip(names, total[1:] / total[0], strict=True)),
        }
        if "coverage" in names:
            rows, covered = in_shares(scores.by_size[k], 5).T
            entry["coverage_by_fifth"] = covered / rows
        if model.reliability is not None:
            shares = in_shares(scores.reliability, 5)
            entry["calibration"] = [
                {"of": name, "predicted": own[:, 1] / own[:, 0], "observed": own[:, 2] / own[:, 0]}
                for j, (name, own) in enumerate(zip(schema.predictors, shares, strict=True))
                if j == k or model.family.takes_labels
            ]
        entries.append(entry)
    return entries


def _report(model: FittedModel, level: float, scores: _Scores) -> Evaluation:
    schema, totals = model.schema, scores.sums.sum(axis=0)
    names = _CLASS_MEANS if model.family.takes_labels else _MEANS
    by_target = _by_target(model, names, scores)
    # Spelled as the model spells them, whatever type this table gave the labels.
    tasks = Labels.union([schema.tasks, scores.tasks])
    sums = scores.on(tasks)[:-1]
    task, target = np.nonzero(sums[..., 0])
    sums = sums[task, target]
    table: dict[str, Any] = {"target": np.array(schema.target_names, object)[target]}
    table = table if len(by_target) > 1 else {}
    table["rows"] = sums[:, 0].astype(np.int64)
    table |= dict(zip(names[:4], sums[:, 1:5].T / sums[:, 0], strict=True))
    table["unseen_task"] = tasks.index_in(schema.tasks)[task] < 0
    labels = label_columns(schema, tasks, taken=list(table))

    # As in the summary, errors add over the targets.
    overall = dict(zip(names, (totals[:, 1:] / totals[:, :1]).sum(axis=0), strict=True))
    overall[names[3]] /= len(by_target)
    facts: dict[str, Any] = {
        "n_rows": int(totals[:, 0].max()),
        "n_tasks": len(np.unique(task)),
        "level": level,
        "loss": model.family.loss_name,
        **overall,
        "by_target": by_target,
        "flagged": dict(zip(("no_target", *_FLAGS), scores.flagged.astype(int), strict=True)),
    }
    return Evaluation(
        {name: values[task] for name, values in labels.items()} | table,
        "tasks",
        facts,
        title="\n".join([*_headline(facts), "", ""]),
        note=_note(model),
        formats={
            "coverage": partial(format_percent, decimals=0),
            "accuracy": partial(format_percent, decimals=0),
            "unseen_task": lambda unseen: "yes" if unseen else "",
        },
    )


def _note(model: FittedModel) -> str:
    classes, bias = model.schema.layout.classes, "prediction less outcome"
    if classes is not None and len(classes) == 2:
        bias = f"the probability of {quoted(classes.values[1])} less its share"
    elif classes is not None:
        bias = "the probability of the predicted class less the accuracy"
    elif model.schema.log_targets.any():
        bias += ", both in logarithms for a logged target"
    return f"Errors are mean {plural(model.family.loss_name)}, and bias is {bias}."


def _headline(facts: Mapping[str, Any]) -> list[str]:
    flagged = facts["flagged"]
    lines = [f"Scored {counted(facts['n_rows'], 'row')} of {counted(facts['n_tasks'], 'task')}."]
    if flagged["no_target"]:
        lines[0] += f" Left out {counted(flagged['no_target'], 'row')} without a target."
    if among := [f"{flagged[flag]:,} {words}" for flag, words in _FLAGS.items() if flagged[flag]]:
        lines.append(f"Among them: {', '.join(among)}.")
    for own in facts["by_target"]:
        lines += [
            "",
            f"{'The logarithm of ' if own['log'] else ''}{quoted(own['target'])}:",
            f"  mean {facts['loss']} {format_number(own['error'])}, where the model expected "
            f"{format_number(own['expected_error'])}",
            *(_class_lines(own) if "accuracy" in own else _number_lines(own, facts["level"])),
        ]
        for curve in own.get("calibration", [])[
            : _CURVES_SHOWN * (own["n_rows"] >= _ROWS_FOR_FIFTHS)
        ]:
            show = format_percent if "accuracy" in own else partial(format_number, digits=3)
            lines.append(f"  {quoted(curve['of'])} by fifth of its predictions, from the lowest:")
            for key in "predicted", "observed":
                lines.append(f"    {key:<9}" + "".join(f"  {show(v):>7}" for v in curve[key]))
    return lines


def _class_lines(own: Mapping[str, Any]) -> list[str]:
    return [
        f"  the likeliest class is right for {format_percent(own['accuracy'])} of the rows",
        f"  Brier score {format_number(own['brier'])}; "
        f"bias {format_percent(own['bias'], signed=True)}",
    ]


def _number_lines(own: Mapping[str, Any], level: float) -> list[str]:
    root = np.sqrt(own["mse" if "calibration" in own else "error"])
    size, bias = format_number(root), format_number(own["bias"], 3)
    if own["log"]:
        size += f", or about {format_percent(np.expm1(root), decimals=0)}"
        bias += f", or {format_percent(np.expm1(own['bias']), signed=True)}"
    lines = [
        f"  root mean square {size}; bias {bias}",
        f"  mean absolute error {format_number(own['mae'])}"
        + (f" in the units of {quoted(own['target'])}" if own["log"] else ""),
        f"  {level:g}% intervals hold {format_percent(own['coverage'])} of the rows",
    ]
    if own["n_rows"] >= _ROWS_FOR_FIFTHS:
        shares = ", ".join(format_percent(s, decimals=0) for s in own["coverage_by_fifth"])
        lines.append(f"  from the lowest fifth of the predictions to the highest: {shares}")
    return lines
