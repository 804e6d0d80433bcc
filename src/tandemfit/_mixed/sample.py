"""The rows that a model is fitted to: its variables evaluated, checked, and complete."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.look_alikes import report_look_alikes
from tandemfit._columns.missing_codes import Fringe, report_codes
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import MAX_COVARIANCES, require_at_most
from tandemfit._mixed.design import Coding, Encoder, Values
from tandemfit._mixed.evaluation import Evaluator, Factor
from tandemfit._mixed.expressions import Variable, columns_read
from tandemfit._mixed.fitted import Inputs, Response, Settings
from tandemfit._mixed.formula import Formula, ResidualTerm, Term, term_name
from tandemfit._mixed.responses import Cells, Written, in_order
from tandemfit._text import counted, format_number, listing, quoted

_MANY_LEVELS = 12


@dataclass(frozen=True)
class Repeats:
    """Whose each row is, and when."""

    kind: str
    subject: Ints
    time: Floats
    """Numbers, or places among ``visits``."""
    visits: Coding | None


@dataclass(frozen=True)
class Sample:
    rows: Bools
    """Which of the table's rows these n are."""
    y: Floats
    """(n,) as ``Observed`` has it, like ``weight`` and ``count``."""
    weight: Floats
    count: Floats
    offset: Floats
    response: Response
    values: Values
    groupings: Mapping[Term, tuple[Labels, Ints]]
    repeats: Repeats | None
    encoder: Encoder
    inputs: Inputs
    notes: list[str]

    def __len__(self) -> int:
        return len(self.y)


@dataclass(frozen=True)
class _Codes:
    """Finds missing-value codes. Some are as likely to be real, and only get a notice.

    One digit is often a dose or a day, and a 98 among counts that reach 40 is just a large count.
    """

    as_is: set[str]
    weights: str | None
    found: dict[str, list[float]] = field(default_factory=dict)
    unsure: dict[str, Fringe] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __call__(self, name: str, values: Floats) -> list[float]:
        suspects = {} if name in self.as_is else (fringe := Fringe.of(values)).suspects()
        for code, count in suspects.items():
            short = abs(code) < 10 or 0 < code < min(100, 3 * fringe.high)
            if short or name == self.weights or code not in fringe.certain():
                others = self.unsure[name].codes if name in self.unsure else {}
                self.unsure[name] = replace(fringe, codes={**others, code: count})
                continue
            self.found.setdefault(name, []).append(code)
            self.notes.append(
                f"{code:.11g} occurs {counted(count, 'time')} in {quoted(name)}, far from the "
                f"other values, and is taken as missing. If it is real, write I({name})."
            )
        return self.found.get(name, [])


def read_sample(formula: Formula, settings: Settings, columns: Columns) -> Sample:
    columns = columns.with_index([*(name for name, _ in formula.uses()), settings.weights])
    as_is = {name for own in (*formula.response, *formula.predictors()) for name in own.as_is()}
    codes = _Codes(as_is, settings.weights and columns.find(settings.weights, "weights"))
    evaluator = Evaluator(columns, {}, codes)
    written = Written.read(formula, settings, evaluator)
    offsets = {variable: evaluator.column(variable) for variable in formula.offsets}
    values = {variable: evaluator.value(variable) for variable in formula.variables()}
    groups = {variable: evaluator.factor(variable) for variable in formula.groupings()}
    times: Cells = {}
    if term := formula.residual:
        groups[term.subject] = evaluator.factor(term.subject)
        times[term.time] = _times(term, evaluator)
    report_codes(codes.unsure, "replace it with NaN")
    rows, notes = _complete([written.cells, offsets, values, groups, times], columns)
    notes = codes.notes + notes

    if rows.sum() > 1:
        observed = written.observed(rows, None)
        if empty := int(np.count_nonzero(rows & (observed.weight * observed.count == 0))):
            rows = rows & (observed.weight * observed.count > 0)
            lacking = "trials" if settings.family == "binomial" else "weight"
            notes.append(f"Left out: {counted(empty, 'row')} with no {lacking}.")
    if rows.sum() < 2:
        raise TandemfitError(" ".join(["There are too few rows to fit.", *notes]))
    y, weight = observed.y[rows], observed.weight[rows]
    _require_varied(formula.response[0].name, y / weight if settings.family == "binomial" else y)

    codings, kept = {}, dict[Variable, Floats | Ints]()
    for variable, value in values.items():
        if isinstance(value, Factor):
            codings[variable] = coding = Coding.learn(variable.name, value, rows)
            kept[variable] = coding.labels.locate([value.coded], len(rows))[rows]
            _question_labels(variable, value, len(coding.labels), columns)
        elif evaluator.is_truth(variable, value):
            codings[variable], kept[variable] = Coding.of_truth(), value[rows, 0].astype(np.intp)
        else:
            kept[variable] = value[rows]

    def levels(variables: Term) -> tuple[Labels, Ints]:
        parts = [groups[variable].coded for variable in variables]
        return Labels.of([own._replace(codes=own.codes[rows]) for own in parts], len(y))

    groupings = {own: levels(own) for own in dict.fromkeys(own.grouping for own in formula.random)}
    repeats = None
    if term:
        time = times[term.time]
        repeats = _repeats(term, levels((term.subject,)), time, rows)
        _require_nested(term, repeats, groupings)
    texts = [own for own in (*values.values(), *groups.values()) if isinstance(own, Factor)]
    for column, labels in {own.column: own.coded.levels for own in texts if own.column}.items():
        report_look_alikes(column, labels)
    for note in notes:
        notify(note)
    return Sample(
        rows=rows,
        y=y,
        weight=weight,
        count=observed.count[rows],
        offset=sum(offsets.values(), np.zeros(len(rows)))[rows],
        response=observed.summary(rows, settings.family),
        values=kept,
        groupings=groupings,
        repeats=repeats,
        encoder=Encoder(codings),
        inputs=_inputs(formula, evaluator, rows, codings, codes.found),
        notes=notes,
    )


def _complete(
    found: Sequence[Mapping[Variable, Floats | Factor]], columns: Columns
) -> tuple[Bools, list[str]]:
    rows, lacking = np.ones(len(columns), bool), dict[str, None]()
    for variable, value in (item for each in found for item in each.items()):
        if isinstance(value, Factor):
            missing = value.coded.codes < 0
            if value.levels and value.column:
                _require_listed(variable, value, columns)
        else:
            missing = np.isnan(value if value.ndim == 1 else value[:, 0])
        if missing.any():
            rows &= ~missing
            lacking[variable.name] = None
    if not lacking:
        return rows, []
    count = counted(len(rows) - int(np.count_nonzero(rows)), "row")
    return rows, [f"Left out: {count} with a missing value in {listing(lacking, last='or')}."]


def _require_listed(variable: Variable, factor: Factor, columns: Columns) -> None:
    """A level that no row has, beside rows that no level has, is a slip of the keys."""
    labels, _ = Labels.of([columns.factor(str(factor.column))], len(columns))
    places = labels.codes(factor.levels)
    if (places < 0).any() and len(set(places.tolist()) - {-1}) < len(labels):
        raise TandemfitError(
            f"The level {quoted(factor.levels[places.argmin()])} of {quoted(variable.name)} is not "
            f"in the data. The labels are {listing(labels.values.tolist(), 12)}."
        )


def _inputs(
    formula: Formula,
    evaluator: Evaluator,
    rows: Bools,
    codings: Mapping[Variable, Coding],
    missing_codes: Mapping[str, list[float]],
) -> Inputs:
    columns, ranges = evaluator.columns, dict[str, list[float]]()
    typical: dict[str, list[float] | list[str]] = {}
    labelled = {variable.labelled_column for variable in codings}
    covariates = columns_read(formula.variables())
    for name in dict.fromkeys([*covariates, *columns_read(formula.offsets)]):
        if name in labelled:
            continue
        if (column := columns.find(name, "the formula")) in evaluator.read:
            cells = evaluator.read[column][rows]
            ends = [float(cells.min()), float(cells.max())]
            ranges |= {name: ends} if name in covariates else {}
            typical[name] = sorted({*ends}) if np.isin(cells, ends).all() else [float(cells.mean())]
        else:
            codes, levels = columns.factor(column)
            typical[name] = sorted(map(as_text, levels[np.unique(codes[rows])].tolist()))
    habits = {name: columns.habit(name) for name in evaluator.read} | dict(columns.place.habits)
    offsets = {own.name: float(evaluator.column(own)[rows].mean()) for own in formula.offsets}
    return Inputs(evaluator.memory, habits, missing_codes, ranges, typical, offsets)


def _times(term: ResidualTerm, evaluator: Evaluator) -> Floats | Factor:
    """Labels for us, and whatever the column holds for ar1."""
    return evaluator.factor(term.time) if term.kind == "us" else evaluator.value(term.time)


def _repeats(
    term: ResidualTerm,
    subjects: tuple[Labels, Ints],
    time: Floats | Factor,
    rows: Bools,
) -> Repeats:
    (labels, subject), visits, name = subjects, None, term.time.name
    if isinstance(time, Factor):
        visits = Coding.learn(name, time, rows)
        if term.kind == "ar1":
            visits = in_order(visits, name, time)
        else:
            count, fix = len(visits.order), "So many visits suit ar1() or random slopes."
            require_at_most(math.comb(count + 1, 2), MAX_COVARIANCES, "covariances", fix)
        codes = visits.labels.locate([time.coded], len(rows))[rows]
        when = np.argsort(visits.order)[codes].astype(float)
    else:
        when = time[rows, 0]
    order = np.lexsort((when, subject))
    same = np.diff(subject[order]) == 0
    if (twice := same & (np.diff(when[order]) == 0)).any():
        row = order[twice.argmax()]
        label = visits.ordered[int(when[row])] if visits else float(when[row])
        raise TandemfitError(
            f"{quoted(term.subject.name)} {quoted(labels.values.tolist()[subject[row]])} has two "
            f"rows at {quoted(name)} {as_text(label)}, and {term.kind}() needs at most one. Give "
            "each series of measurements a label of its own."
        )
    if not same.any():
        raise TandemfitError(
            f"No level of {quoted(term.subject.name)} has two rows, so {term.kind}() has nothing "
            "to correlate. Leave it out of the formula."
        )
    return Repeats(term.kind, subject, when, visits)


def _require_nested(
    term: ResidualTerm, repeats: Repeats, groupings: Mapping[Term, tuple[Labels, Ints]]
) -> None:
    some_row = np.empty(repeats.subject.max() + 1, np.intp)
    some_row[repeats.subject] = np.arange(len(repeats.subject))
    for variables, (labels, codes) in groupings.items():
        group, subject = quoted(term_name(variables)), quoted(term.subject.name)
        if (codes != codes[some_row][repeats.subject]).any():
            raise TandemfitError(
                f"{group} changes within a level of {subject}. Beside {term.kind}(), random "
                "effects are supported only for the subjects, or for groups of whole subjects."
            )
        if term.kind == "us" and len(labels) == len(some_row):
            raise TandemfitError(
                f"us() already gives each {subject} every variance and correlation. Leave out the "
                f"random effects by {group}."
            )


def _require_varied(name: str, y: Floats) -> None:
    if (y == y[0]).all():
        raise TandemfitError(
            f"The response {quoted(name)} is {format_number(y[0])} in every row, so there is "
            "nothing to explain."
        )


def _question_labels(variable: Variable, factor: Factor, n_levels: int, columns: Columns) -> None:
    plain = factor.column is not None and not variable.makes_factor
    if plain and n_levels > _MANY_LEVELS and columns.holds(str(factor.column)) == "number":
        notify(
            f"{quoted(variable.name)} holds numbers as text, and was taken as {n_levels:,} labels. "
            f"For one slope, write I({variable.name})."
        )
