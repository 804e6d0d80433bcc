"""The rows that a model is fitted to: its variables evaluated, checked, and complete."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._columns.look_alikes import report_look_alikes
from tandemfit._columns.missing_codes import Fringe, report_codes
from tandemfit._columns.outcomes import as_classes
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.options import Habit
from tandemfit._mixed.design import Coding, Encoder, Values
from tandemfit._mixed.expressions import Evaluator, Factor, Memory, Variable
from tandemfit._mixed.fitted import Settings
from tandemfit._mixed.formula import Formula, Term
from tandemfit._text import counted, format_number, listing, quoted

_MANY_LEVELS = 12


@dataclass(frozen=True)
class Sample:
    rows: Bools
    """Which of the table's rows these n are."""
    y: Floats
    """(n,) measurements, successes or counts."""
    weight: Floats
    """(n,) precisions, or trials."""
    offset: Floats
    success: str | None
    """The label that counts as a success, if the response has labels."""
    values: Values
    groupings: Mapping[Term, tuple[Labels, Ints]]
    encoder: Encoder
    memory: Memory
    habits: Mapping[str, Habit]
    notes: list[str]

    def __len__(self) -> int:
        return len(self.y)

    @property
    def digest(self) -> str:
        """Equal for two samples with the same responses, in any order."""
        both = [np.sort(self.y + 0.0), np.sort(self.weight)]
        return hashlib.sha256(np.array(both, "<f8").data).hexdigest()


def read_sample(formula: Formula, settings: Settings, columns: Columns) -> Sample:
    columns = columns.with_index([*(name for name, _ in formula.uses()), settings.weights])
    evaluator = Evaluator(columns, {})
    binomial = settings.family == "binomial"
    if len(formula.response) == 2 and not (binomial and settings.weights is None):
        raise TandemfitError("cbind(hits, misses) needs family='binomial', and takes no weights.")
    first = formula.response[0]
    labelled = binomial and len(formula.response) == 1
    response = evaluator.value(first) if labelled else evaluator.column(first)
    if isinstance(response, Factor):
        response = replace(response, coded=as_classes(response.coded, first.name))
    others = [*formula.response[1:]]
    if settings.weights is not None:
        others.append(Variable.of_column(columns.find(settings.weights, "weights")))
    numbers = {variable: evaluator.column(variable) for variable in [*others, *formula.offsets]}
    values = {variable: evaluator.value(variable) for variable in formula.variables()}
    groups = {variable: evaluator.factor(variable) for variable in formula.groupings()}
    fringes = {name: Fringe.of(cells) for name, cells in evaluator.read.items()}
    report_codes(fringes, "replace it with NaN")
    habits = {name: columns.habit(name) for name in evaluator.read} | dict(columns.place.habits)
    rows, notes = _complete([{first: response}, numbers, values, groups], columns)

    success = None
    if isinstance(response, Factor):
        response, success = _successes(first.name, response, rows, columns)
    y: Floats = response.reshape(len(rows))
    weight: Floats = np.ones(len(rows))
    if others:
        weight = numbers[others[0]]
        _require(~rows | (weight >= 0), weight, others[0], columns, "it cannot be negative")
    if settings.family != "gaussian":
        y, weight = _counts(y, weight, rows, formula, others, binomial, columns)
    if empty := int(np.count_nonzero(rows & (weight == 0))):
        rows = rows & (weight > 0)
        notes.append(
            f"Left out: {counted(empty, 'row')} with no {'trials' if binomial else 'weight'}."
        )
    if rows.sum() < 2:
        raise TandemfitError(" ".join(["There are too few rows to fit.", *notes]))
    _require_varied(first.name, y[rows] / weight[rows] if binomial else y[rows])

    codings, kept = {}, dict[Variable, Floats | Ints]()
    for variable, value in values.items():
        if isinstance(value, Factor):
            order = columns.order(value.column) if value.column else []
            codings[variable] = coding = Coding.learn(variable.name, value, rows, order)
            kept[variable] = coding.labels.locate([value.coded], len(rows))[rows]
            _doubt_labels(variable, value, len(coding.labels), columns)
        else:
            kept[variable] = value[rows]
    groupings = {}
    for own in formula.random:
        if own.grouping not in groupings:
            parts = [groups[variable].coded for variable in own.grouping]
            parts = [part._replace(codes=part.codes[rows]) for part in parts]
            groupings[own.grouping] = Labels.of(parts, len(parts[0].codes))
    texts = [own for own in (*values.values(), *groups.values()) if isinstance(own, Factor)]
    for column, levels in {own.column: own.coded.levels for own in texts if own.column}.items():
        report_look_alikes(column, levels)
    offset = sum((numbers[variable] for variable in formula.offsets), np.zeros(len(rows)))
    for note in notes:
        notify(note)
    return Sample(
        rows=rows,
        y=y[rows],
        weight=weight[rows],
        offset=offset[rows],
        success=success,
        values=kept,
        groupings=groupings,
        encoder=Encoder(codings),
        memory=evaluator.memory,
        habits=habits,
        notes=notes,
    )


def _complete(
    found: Sequence[Mapping[Variable, Floats | Factor]], columns: Columns
) -> tuple[Bools, list[str]]:
    rows, lacking = np.ones(len(columns), bool), dict[str, None]()
    for variable, value in (item for each in found for item in each.items()):
        if isinstance(value, Factor):
            missing = value.coded.codes < 0
        else:
            missing = np.isnan(value if value.ndim == 1 else value[:, 0])
        if missing.any():
            rows &= ~missing
            lacking[variable.name] = None
    if not lacking:
        return rows, []
    count = counted(len(rows) - int(np.count_nonzero(rows)), "row")
    return rows, [f"Left out: {count} with a missing value in {listing(lacking, last='or')}."]


def _successes(name: str, factor: Factor, rows: Bools, columns: Columns) -> tuple[Floats, str]:
    """The level that is not the reference counts as a success."""
    if (count := len(np.unique(factor.coded.codes[rows]))) != 2:
        raise TandemfitError(
            f"A binomial response needs two labels, and {quoted(name)} has {count:,}. To set one "
            "against all the others, write I(column == 'label')."
        )
    coding = Coding.learn(name, factor, rows, columns.order(factor.column) if factor.column else [])
    (success,) = coding.levels(full=False)
    hits = coding.labels.locate([factor.coded], len(rows)) == success
    return hits.astype(float), str(coding.labels.values[success])


def _counts(
    y: Floats,
    second: Floats,
    rows: Bools,
    formula: Formula,
    others: Sequence[Variable],
    binomial: bool,
    columns: Columns,
) -> tuple[Floats, Floats]:
    """Whole counts, and their trials. ``second`` holds the misses, the trials, or ones."""

    def whole(values: Floats) -> Bools:
        return ~rows | ((values >= 0) & (np.abs(values - values.round()) < 1e-3))

    response, paired = formula.response[0], len(formula.response) == 2
    if others:
        _require(whole(second), second, others[0], columns, "it must be a whole number")
    if binomial and not paired:
        rule = (
            "a binomial response is 0 or 1, one of two labels, cbind(hits, misses), or a share of "
            "the whole number of trials that are given as weights"
        )
        _require(whole(y * second) & ~(rows & (y > 1)), y, response, columns, rule)
        return (y * second).round(), second.round()
    rule = "a count is a whole number of at least 0. For a rate, add offset(log(exposure))"
    _require(whole(y), y, response, columns, rule.split(".")[0] if binomial else rule)
    return y.round(), (second + y * paired).round()


def _require(good: Bools, values: Floats, variable: Variable, columns: Columns, rule: str) -> None:
    if not good.all():
        row = int(good.argmin())
        raise TandemfitError(
            f"{quoted(variable.name)} is {format_number(values[row], 6)} in {columns.where(row)}, "
            f"but {rule}."
        )


def _require_varied(name: str, y: Floats) -> None:
    if (y == y[0]).all():
        raise TandemfitError(
            f"The response {quoted(name)} is {format_number(y[0])} in every row, so there is "
            "nothing to explain."
        )


def _doubt_labels(variable: Variable, factor: Factor, n_levels: int, columns: Columns) -> None:
    plain = factor.column is not None and not variable.makes_factor
    if plain and n_levels > _MANY_LEVELS and columns.holds(str(factor.column)) == "number":
        notify(
            f"{quoted(variable.name)} holds numbers as text, and was taken as {n_levels:,} labels. "
            f"For one slope, write I({variable.name})."
        )
