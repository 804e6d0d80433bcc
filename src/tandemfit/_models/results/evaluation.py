"""How a model does on rows whose targets are known, beside how it expected to do."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tandemfit._columns.batch import require_usable
from tandemfit._columns.labels import Labels
from tandemfit._columns.schema import Schema
from tandemfit._columns.table import Columns, as_columns
from tandemfit._engine.arrays import Floats
from tandemfit._engine.statistics import sum_by
from tandemfit._errors import TandemfitError, TandemfitWarning, notify
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.coefficients import label_columns
from tandemfit._models.results.summary import Report
from tandemfit._sources.dask.client import is_dask
from tandemfit._sources.dask.partitions import frame_partitions
from tandemfit._sources.files import Files
from tandemfit._sources.shards import merge_in_turn
from tandemfit._sources.source import Chunk
from tandemfit._text import counted, format_number, format_percent, quoted

_MEANS = ("error", "expected_error", "bias", "coverage", "mse", "mae")
_FLAGS = {
    "unseen_task": "of an unseen task",
    "imputed": "with imputed values",
    "out_of_range": "out of the training range",
}
_BINS = 4096
_ALL_SHOWN, _WORST_SHOWN = 20, 10
_ROWS_FOR_FIFTHS = 250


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
    """(L + 1, q, 7) the rows with a target, then each of ``_MEANS``; last, rows without a task."""
    by_size: Floats
    """(q, bins, 2) the rows, and those covered, by the size of the prediction."""
    flagged: Floats
    """The rows without a target, then those with each of ``_FLAGS``."""

    def on(self, tasks: Labels) -> Floats:
        place = np.append(self.tasks.index_in(tasks), len(tasks))
        return sum_by(place, self.sums, len(tasks) + 1)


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
        return _report(self.model.schema, self.level, scores)

    def _are_training_rows(self, scores: _Scores) -> bool:
        model = self.model
        tasks = Labels.union([self.model.schema.tasks, scores.tasks])
        sums = scores.on(tasks)[self.model.schema.tasks.index_in(tasks), 0]
        if not np.array_equal(sums[:, 0], model.by_task(lambda part: part.statistics.count)):
            return False
        # Down-weighted rows lower a task's training error, so not every task need agree.
        train = model.by_task(lambda part: part.train)[:, 0]
        return bool(np.isclose(sums[:, 1] / sums[:, 0], train, rtol=1e-7, atol=0).mean() > 0.1)

    def _on_chunk(self, chunk: Chunk) -> _Scores:
        return self._on_part(chunk.y, None, chunk.columns)

    def _on_part(self, y: Any, _frame: Any, columns: Columns) -> _Scores:
        # Every batch would repeat the notices, and the report counts those rows anyway.
        with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
            return self._score(columns, y)

    def _score(self, columns: Columns, y: Any) -> _Scores:
        model, schema, logged = self.model, self.model.schema, self.model.schema.log_targets
        actual = schema.targets(columns, y)
        for name, values, is_logged in zip(schema.target_names, actual.T, logged, strict=True):
            require_usable(columns, name, values, is_logged)
        rows, known = schema.encode(columns), ~np.isnan(actual)
        centre = model.centre(rows)
        spread = variance, reach = model.spread(rows, centre, [self.level])
        error = centre - model.family.link(actual)
        missed = model.family.point(centre, lambda: spread, mean=model.predicts_mean) - actual
        # The summary's estimate speaks of complete rows of known tasks; for others, the intervals'.
        holes = np.zeros(len(centre), bool) if rows.imputed is None else rows.imputed.any(axis=1)
        expected = model.by_task(lambda part: part.test)[rows.task]
        expected = np.where(
            ((rows.task < 0) | holes)[:, None] | np.isnan(expected), variance, expected
        )
        covered = (error <= reach[0, 0]) & (-error <= reach[1, 0])
        loss = model.family.loss(actual, centre)
        terms = known, loss, expected, error, covered, missed**2, np.abs(missed)
        values = np.where(known[..., None], np.stack(terms, axis=-1), 0)

        aligned = schema.layout.align(columns)
        tasks, code = Labels.of([aligned.factor(name) for name in schema.layout.task], len(centre))
        sums = sum_by(np.where(code < 0, len(tasks), code), values, len(tasks) + 1)
        by_size = [
            sum_by(own, values[:, target, [0, 4]], _BINS)
            for target, own in enumerate(self._bins(centre).T)
        ]
        flags = np.stack([rows.task < 0, holes, rows.out_of_range]) & known.any(axis=1)
        flagged = np.append((~known.any(axis=1)).sum(), flags.sum(axis=1))
        return _Scores(tasks, sums, np.stack(by_size), flagged)

    def _bins(self, centre: Floats) -> Any:
        """A grid that is the same for every batch, and fine where the training targets lie."""
        bands = np.hstack([part.widths.centres for part in self.model.parts])
        angle = np.arctan2(centre - bands.mean(axis=1), np.ptp(bands, axis=1))
        return np.clip((angle / np.pi + 0.5) * _BINS, 0, _BINS - 1).astype(np.intp)


def _merge(parts: list[_Scores]) -> _Scores:
    tasks = Labels.union([part.tasks for part in parts])
    terms = ((part.on(tasks), part.by_size, part.flagged) for part in parts)
    return _Scores(tasks, *(np.sum(term, axis=0) for term in zip(*terms, strict=True)))


def _fifths(by_size: Floats) -> Floats:
    """(5,) the coverage in each fifth of the predictions. A bin on a border is split."""
    rows, covered = np.vstack([np.zeros(2), np.cumsum(by_size, axis=0)]).T
    borders = np.linspace(0, rows[-1], 6)
    return np.diff(np.interp(borders, rows, covered)) / np.diff(borders)


def _report(schema: Schema, level: float, scores: _Scores) -> Evaluation:
    totals = scores.sums.sum(axis=0)
    by_target = [
        {
            "target": name,
            "log": bool(logged),
            "n_rows": int(total[0]),
            **dict(zip(_MEANS, total[1:] / total[0], strict=True)),
            "coverage_by_fifth": _fifths(by_size),
        }
        for name, logged, total, by_size in zip(
            schema.target_names, schema.log_targets, totals, scores.by_size, strict=True
        )
    ]
    # Spelled as the model spells them, whatever type this table gave the labels.
    tasks = Labels.union([schema.tasks, scores.tasks])
    sums = scores.on(tasks)[:-1]
    task, target = np.nonzero(sums[..., 0])
    sums = sums[task, target]
    table: dict[str, Any] = {"target": np.array(schema.target_names, object)[target]}
    table = table if len(by_target) > 1 else {}
    table["rows"] = sums[:, 0].astype(np.int64)
    table |= dict(zip(_MEANS[:4], sums[:, 1:5].T / sums[:, 0], strict=True))
    table["unseen_task"] = tasks.index_in(schema.tasks)[task] < 0
    labels = label_columns(schema, tasks, taken=list(table))

    # As in the summary, errors add over the targets.
    overall = dict(zip(_MEANS, (totals[:, 1:] / totals[:, :1]).sum(axis=0), strict=True))
    overall["coverage"] /= len(by_target)
    facts: dict[str, Any] = {
        "n_rows": int(totals[:, 0].max()),
        "n_tasks": len(np.unique(task)),
        "level": level,
        **overall,
        "by_target": by_target,
        "flagged": dict(zip(("no_target", *_FLAGS), scores.flagged.astype(int), strict=True)),
    }
    return Evaluation(
        {name: values[task] for name, values in labels.items()} | table,
        "tasks",
        facts,
        title="\n".join([*_headline(facts), "", ""]),
        note="Errors are mean squared errors, and bias is prediction less outcome"
        + (", both in logarithms for a logged target." if schema.log_targets.any() else "."),
        formats={
            "coverage": partial(format_percent, decimals=0),
            "unseen_task": lambda unseen: "yes" if unseen else "",
        },
    )


def _headline(facts: Mapping[str, Any]) -> list[str]:
    flagged = facts["flagged"]
    lines = [f"Scored {counted(facts['n_rows'], 'row')} of {counted(facts['n_tasks'], 'task')}."]
    if flagged["no_target"]:
        lines[0] += f" Left out {counted(flagged['no_target'], 'row')} without a target."
    if among := [f"{flagged[flag]:,} {words}" for flag, words in _FLAGS.items() if flagged[flag]]:
        lines.append(f"Among them: {', '.join(among)}.")
    for own in facts["by_target"]:
        size, bias = format_number(np.sqrt(own["error"])), format_number(own["bias"], 3)
        if own["log"]:
            size += f", or about {format_percent(np.expm1(np.sqrt(own['error'])), decimals=0)}"
            bias += f", or {format_percent(np.expm1(own['bias']), signed=True)}"
        lines += [
            "",
            f"{'The logarithm of ' if own['log'] else ''}{quoted(own['target'])}:",
            f"  mean squared error {format_number(own['error'])}, where the model expected "
            f"{format_number(own['expected_error'])}",
            f"  root mean square {size}; bias {bias}",
            f"  mean absolute error {format_number(own['mae'])}"
            + (f" in the units of {quoted(own['target'])}" if own["log"] else ""),
            f"  {facts['level']:g}% intervals hold {format_percent(own['coverage'])} of the rows",
        ]
        if own["n_rows"] >= _ROWS_FOR_FIFTHS:
            shares = ", ".join(format_percent(s, decimals=0) for s in own["coverage_by_fifth"])
            lines.append(f"  from the lowest fifth of the predictions to the highest: {shares}")
    return lines
