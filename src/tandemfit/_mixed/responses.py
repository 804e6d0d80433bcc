"""A response and its weights, checked against the family."""

import hashlib
import re
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._columns.outcomes import as_classes
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import code_values
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import MAX_CLASSES, require_at_most
from tandemfit._mixed.design import Coding
from tandemfit._mixed.evaluation import Evaluator, Factor
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.fitted import Response, Settings
from tandemfit._mixed.formula import Formula
from tandemfit._text import format_number, listing, quoted

Cells = dict[Variable, Floats | Factor]
_WHOLE = 1e-3


@dataclass(frozen=True)
class Observed:
    """(n,) each, for all the table's rows."""

    y: Floats
    """Measurements, successes, counts, or the places of categories."""
    weight: Floats
    """A Gaussian row's precision, or a binomial one's trials."""
    count: Floats
    """How many times the row counts in the likelihood."""
    success: str | None = None
    categories: Coding | None = None

    def summary(self, rows: Bools, family: str) -> Response:
        # The digest is equal for two samples with the same responses, in any order.
        weight = (self.weight * self.count)[rows]
        both = np.array([np.sort((self.y * self.count)[rows] + 0.0), np.sort(weight)], "<f8")
        has_trials = family == "binomial" and bool((self.weight[rows] != 1).any())
        digest = hashlib.sha256(both.data).hexdigest()
        return Response(self.success, self.categories, has_trials, float(weight.mean()), digest)


@dataclass(frozen=True)
class Written:
    """The response as the table has it."""

    formula: Formula
    family: str
    columns: Columns
    first: Floats | Factor
    misses: Floats | None
    weights: tuple[Variable, Floats] | None

    @classmethod
    def read(cls, formula: Formula, settings: Settings, evaluator: Evaluator) -> "Written":
        (first, *others), family, columns = formula.response, settings.family, evaluator.columns
        if others and family != "binomial":
            raise TandemfitError("cbind(hits, misses) needs family='binomial'.")
        labelled = family in ("binomial", "ordinal") and not others
        value = evaluator.value(first) if labelled else evaluator.column(first)
        if isinstance(value, Factor):
            value = replace(value, coded=as_classes(value.coded, first.name))
        else:
            value = value.reshape(len(columns))
        weights = None
        if settings.weights is not None:
            variable = Variable.of_column(columns.find(settings.weights, "weights"))
            weights = variable, evaluator.column(variable)
        misses = evaluator.column(others[0]) if others else None
        return cls(formula, family, columns, value, misses, weights)

    @property
    def cells(self) -> Cells:
        """All that a row needs."""
        found: Cells = {self.formula.response[0]: self.first}
        if self.misses is not None:
            found[self.formula.response[1]] = self.misses
        return found | dict([self.weights] if self.weights else [])

    def observed(self, rows: Bools, fitted: Response | None) -> Observed:
        """Only ``rows`` are checked. A ``fitted`` response settles what the labels mean."""
        name, ones = self.formula.response[0], np.ones(len(rows))
        weights = self.weights[1] if self.weights else ones
        if self.weights:
            self._require(~rows | (weights >= 0), *self.weights, "it cannot be negative")
        if self.family == "ordinal":
            return self._ratings(rows & (weights > 0), weights, fitted)
        if isinstance(y := self.first, Factor):
            success = (fitted and fitted.success) or _success(name.name, y, rows)
            hits = [
                str(level).casefold() == success.casefold() for level in y.coded.levels.tolist()
            ]
            return Observed(np.array([*hits, np.nan])[y.coded.codes], ones, weights, success)
        if self.family == "gaussian":
            return Observed(y, weights, ones)
        if self.family == "gamma":
            self._require(~rows | (y > 0), name, y, "a gamma response must be above 0")
            return Observed(y, ones, weights)
        if self.family == "binomial" and self.misses is None:
            return self._shares(y, weights, rows, fitted)
        rule = "a count is a whole number of at least 0"
        if self.misses is None:
            self._require(
                ~rows | _whole(y), name, y, f"{rule}. For a rate, add offset(log(exposure))"
            )
            return Observed(y.round(), ones, weights)
        other = self.formula.response[1]
        self._require(~rows | (self.misses >= 0), other, self.misses, "it cannot be negative")
        for variable, values in (other, self.misses), (name, y):
            self._require(~rows | _whole(values), variable, values, rule)
        return Observed(y.round(), (y + self.misses).round(), weights)

    def _shares(self, y: Floats, weights: Floats, rows: Bools, fitted: Response | None) -> Observed:
        ones, hits = np.ones(len(rows)), y * weights
        if np.isin(y[rows], (0, 1)).all() and not (fitted and fitted.has_trials):
            return Observed(y, ones, weights)
        good = (y >= 0) & (y <= 1)
        if _whole(weights[rows]).all():
            # A share that was written to two decimals may miss its successes by 0.005 a trial.
            written = (d for d in range(1, 9) if np.allclose(y[rows], y[rows].round(d), 1e-7, 0))
            rounding = 0.5 * 10.0 ** -next(written, 9) * weights
            good &= np.abs(hits - hits.round()) < rounding + _WHOLE
            hits, weights = hits.round(), weights.round()
        rule = (
            "a binomial response is 0 or 1, one of two labels, cbind(hits, misses), or a share of "
            "the trials that are given as weights, exact or rounded"
        )
        self._require(~rows | good, self.formula.response[0], y, rule)
        return Observed(hits, weights, ones)

    def _ratings(self, rows: Bools, weights: Floats, fitted: Response | None) -> Observed:
        name = self.formula.response[0].name
        factor = self.first if isinstance(self.first, Factor) else Factor(code_values(self.first))
        if not (coding := fitted and fitted.categories):
            coding = Coding.learn(name, factor, rows)
            fix = "Numbers that are measured suit the Gaussian or the gamma family."
            require_at_most(len(coding.order), MAX_CLASSES, "ordered categories", fix)
            coding = in_order(coding, name, factor)
        codes = coding.labels.locate([factor.coded], len(rows))
        places = np.append(np.argsort(coding.order), np.nan)[codes]
        return Observed(places, np.ones(len(rows)), weights, categories=coding)

    def _require(self, good: Bools, variable: Variable, values: Floats, rule: str) -> None:
        if not good.all():
            row = int(good.argmin())
            raise TandemfitError(
                f"{quoted(variable.name)} is {format_number(values[row], 6)} in "
                f"{self.columns.where(row)}, but {rule}."
            )


def in_order(coding: Coding, name: str, factor: Factor) -> Coding:
    """For labels whose order matters. The alphabet's is no order, but that of their numbers is."""
    labels = coding.labels.values.tolist()
    if factor.levels or (factor.declared and coding.ordered != labels):
        return coding
    if not any(isinstance(v, str) for v in labels):
        return coding
    numbers = [re.findall(r"(?:(?<!\w)-)?\d+(?:\.\d+)?", str(label)) for label in labels]
    if all(numbers) and len({float(own[0]) for own in numbers}) == len(labels):
        stems = {str(a).partition(own[0])[0] for a, own in zip(labels, numbers, strict=True)}
        if len(stems) == 1:
            return replace(coding, order=np.argsort([float(own[0]) for own in numbers]))
    if factor.declared:
        notify(
            f"The categories of {quoted(name)} are in the order of the alphabet, and are taken to "
            f"ascend so: {listing(labels, 12)}. If they do not, reorder them."
        )
        return coding
    raise TandemfitError(
        f"The order of the labels of {quoted(name)} matters, and nothing states it. Write "
        f"factor({factor.column}, levels=c(...)) with {listing(labels, 12)} in their order, or "
        "make the column an ordered category."
    )


def _success(name: str, factor: Factor, rows: Bools) -> str:
    """The level that is not the reference."""
    if (count := len(np.unique(factor.coded.codes[rows]))) != 2:
        raise TandemfitError(
            f"A binomial response needs two labels, and {quoted(name)} has {count:,}. To set one "
            "against all the others, write I(column == 'label'). Ordered labels suit "
            "family='ordinal'."
        )
    coding = Coding.learn(name, factor, rows)
    return str(coding.labels.values.tolist()[coding.levels(full=False)[0]])


def _whole(values: Floats) -> Bools:
    return (values >= 0) & (np.abs(values - values.round()) < _WHOLE)
