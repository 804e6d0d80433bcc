"""Predictions for a table's rows, their intervals, and the rows' residuals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import code_values
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._levels import checked_level
from tandemfit._mixed.contrasts import t_tests
from tandemfit._mixed.design import Encoder, Values
from tandemfit._mixed.evaluation import Evaluator, Factor
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.families import MixedFamily
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._mixed.responses import Observed, Written
from tandemfit._text import counted, format_number, listing, match_name, quoted

RESIDUALS = ("response", "pearson", "quantile")
_FAR = 0.25
"""Of a column's fitted range. A value further out than this gets a notice."""
_NODES = np.linspace(-4, 4, 41)
_BLOCK = 4096


@dataclass(frozen=True)
class Prediction:
    model: FittedMixed
    evaluator: Evaluator
    eta: Floats
    """(n,) NaN where it has no value."""
    x: Floats
    """(n, p) its weights for the effects."""
    levels: Sequence[Ints]
    """For each grouping, the (n,) rows that each row's level was fitted to; 0 for a new level."""
    out_of_range: Bools

    @classmethod
    def of(cls, model: FittedMixed, columns: Columns, *, population: bool) -> "Prediction":
        formula, inputs, encoder, n = model.formula, model.inputs, model.encoder, len(columns)
        columns = columns.with_index(
            [*(name for name, _ in formula.uses()), model.settings.weights]
        )
        columns = replace(columns, place=replace(columns.place, habits=inputs.habits))
        evaluator = Evaluator(
            columns, dict(inputs.memory), lambda name, _: inputs.missing_codes.get(name, [])
        )
        values, missing = coded_values(encoder, evaluator, formula.variables(random=not population))
        design = encoder.matrix(formula.fixed, values, n)
        x, levels = model.fixed.weights(design), []
        eta = x @ model.fixed.coef + sum(map(evaluator.column, formula.offsets))
        for grouping in model.groupings:
            codes = np.full(n, -1)
            if not population:
                labels = [evaluator.factor(variable).coded for variable in grouping.variables]
                codes = grouping.labels.locate(labels, n)
                z = np.hstack([encoder.matrix(terms, values, n) for terms in grouping.blocks])
                eta += np.where(codes < 0, 0, np.einsum("nw,nw->n", z, grouping.effects[codes]))
                if new := int(np.count_nonzero(codes < 0)):
                    notify(
                        f"{quoted(grouping.name)} is missing or new in {counted(new, 'row')}. Its "
                        "effects count as zero there."
                    )
            levels.append(np.where(codes < 0, 0, grouping.rows[codes]))
        if lacking := int(np.count_nonzero(missing := missing | np.isnan(eta))):
            notify(f"No prediction for {counted(lacking, 'row')} with a missing value.")
        if (beyond := ~model.fixed.estimable(design) & ~missing).any():
            notify(
                f"No prediction for {counted(int(beyond.sum()), 'row')} that would need the effect "
                f"of {listing(model.names(kept=False), last='or')}, which could not be estimated."
            )
        read = {name: match_name(name, list(evaluator.read)) for name in inputs.ranges}
        outside = flag_extrapolation(model, {k: evaluator.read[v] for k, v in read.items() if v})
        out_of_range = np.any([np.zeros(n, bool), *outside], axis=0)
        return cls(
            model, evaluator, np.where(missing | beyond, np.nan, eta), x, levels, out_of_range
        )

    @property
    def unseen(self) -> Bools:
        """Which rows have a level that was not fitted."""
        return np.any([np.zeros(len(self.eta), bool), *(rows == 0 for rows in self.levels)], axis=0)

    @cached_property
    def observed(self) -> Observed:
        """With NaN for a row that lacks any part of its response."""
        model = self.model
        written = Written.read(model.formula, model.settings, self.evaluator)
        cells = written.cells.values()
        lacking = [
            own.coded.codes < 0 if isinstance(own, Factor) else np.isnan(own) for own in cells
        ]
        found = written.observed(rows := ~np.any(lacking, axis=0), model.response)
        return replace(found, y=np.where(rows & (found.weight > 0), found.y, np.nan))

    @property
    def actual(self) -> Floats:
        """The responses, as shares if binomial."""
        found = self.observed
        return found.y if self.model.is_gaussian else found.y / np.maximum(found.weight, 1e-300)

    def residuals(self, kind: str) -> Floats:
        from scipy import special

        model, found, eta = self.model, self.observed, self.eta
        residual = model.family.residual(self.actual, eta)
        if kind == "response":
            return residual
        if model.is_gaussian:
            return residual * np.sqrt(found.weight / self._noise_var())
        if kind == "pearson":
            return residual * np.sqrt(found.weight / model.family.variance(eta))
        share = model.family.cdf(found.y, eta, found.weight)
        if model.settings.family != "gamma":
            below = model.family.cdf(found.y - 1, eta, found.weight)
            share = below + np.random.default_rng(0).random(len(eta)) * (share - below)
        return special.ndtri(np.clip(share, 1e-15, 1 - 1e-15))

    def interval(self, level: float) -> tuple[Floats, Floats]:
        """Of a new response; for a binomial row without trials, of its probability."""
        from scipy import special

        model, family, eta = self.model, self.model.family, self.eta
        weight, tail = self._weights(), 0.5 - checked_level(level) / 200
        if model.is_gaussian:
            noise = self._noise_var() / (model.response.mean_weight if weight is None else weight)
            parts = self._errors(np.full(len(eta), model.row_variance))
            parts.append((np.broadcast_to(noise, len(eta)), model.n_rows - len(model.fixed.coef)))
        else:
            information = family.information(np.nan_to_num(eta))
            fitted = information * model.response.mean_weight
            parts = self._errors(self._dispersion(fitted) / np.maximum(fitted, 1e-300))
        variance = sum(part for part, _ in parts)
        with np.errstate(invalid="ignore"):
            df = variance**2 / sum(part**2 / df for part, df in parts)
        half = -special.stdtrit(df, tail) * np.sqrt(variance)
        if model.is_gaussian or (model.settings.family == "binomial" and weight is None):
            return family.inverse_link(eta - half), family.inverse_link(eta + half)
        trials = np.ones(len(eta)) if weight is None else weight
        information = np.maximum(information * trials, 1e-300)
        # Overdispersion is a lognormal factor of mean 1, or its like on the log odds.
        extra = np.log1p(np.maximum(self._dispersion(information) - 1, 0) / information)
        centre = eta - extra / 2 * (weight is None)
        std_dev = np.sqrt((half / special.ndtri(tail)) ** 2 + extra)
        whole = model.settings.family != "gamma"
        lower, upper = (
            _quantile(family, p, centre, std_dev, trials, whole) for p in (tail, 1 - tail)
        )
        return lower / trials, upper / trials

    def _dispersion(self, information: Floats) -> Floats:
        own = self.model.overdispersion
        return own.a + own.b * information if own else np.ones(len(information))

    def _errors(self, noise: Floats) -> list[tuple[Floats, Floats | float]]:
        """The variance of η's error in two parts, each with its degrees of freedom.

        A level's rows are taken to be like the average row, whose ``noise`` is given, so that the
        model need keep nothing of them. Where all the levels are known their effects make up for
        the fixed effects' error, apart from what the noise alone would cause. Otherwise that error
        and the new levels' effects rest on the same variances.
        """
        model, x, n = self.model, self.x, len(self.eta)
        with np.errstate(invalid="ignore"):
            fixed = t_tests(model.fixed, x, 95)
        known, variance = ~self.unseen & bool(model.groupings), fixed["std_error"] ** 2
        alone = np.minimum(noise * ((x @ model.fixed.leverage) * x).sum(axis=1), variance)
        within, between = alone * known, variance * ~known
        values = coded_values(model.encoder, self.evaluator, model.formula.variables())[0]
        for grouping, rows in zip(model.groupings, self.levels, strict=True):
            z = np.hstack([model.encoder.matrix(terms, values, n) for terms in grouping.blocks])
            left = 1 / (1 + grouping.parts * (rows / noise)[:, None])
            part = ((z @ grouping.loading) ** 2 * left).sum(axis=1)
            within, between = within + part * (rows > 0), between + part * (rows == 0)
        return [(within, model.n_rows), (between, np.nan_to_num(fixed["df"], nan=1e9, posinf=1e9))]

    def _noise_var(self) -> Floats | float:
        """At a weight of 1."""
        residual, term = self.model.residual, self.model.formula.residual
        if not (residual and term and residual.visits and term.kind == "us"):
            return self.model.noise_var
        visit = self.evaluator.factor(term.time).coded
        codes = residual.visits.labels.locate([visit], len(self.eta))
        variances = residual.covariance.diagonal()[np.argsort(residual.visits.order)]
        return np.append(variances, np.nan)[codes]

    def _weights(self) -> Floats | None:
        if not (variables := weighing(self.model, self.evaluator.columns.names)):
            return None
        weight = np.sum(list(map(self.evaluator.column, variables)), axis=0)
        return np.where(weight > 0, weight, np.nan)


def weighing(model: FittedMixed, names: Sequence[str]) -> Sequence[Variable]:
    """What adds up to a row's precision or trials, if the model has them and a table holds them."""
    variables, weights = list(model.formula.response), model.settings.weights
    if len(variables) == 1:
        variables = [] if weights is None else [Variable.of_column(weights)]
    present = all(match_name(name, names) for own in variables for name, _ in own.uses())
    return variables if present and (model.is_gaussian or model.response.has_trials) else ()


def _quantile(
    family: MixedFamily, p: float, centre: Floats, std_dev: Floats, trials: Floats, whole: bool
) -> Floats:
    """Of the response, where η is normal. It is found by bisection on the logarithm."""
    masses, result = np.exp(-(_NODES**2) / 2), np.full(len(centre), np.nan)
    masses /= masses.sum()
    (known,) = np.isfinite(centre + std_dev + trials).nonzero()
    for rows in np.split(known, range(_BLOCK, len(known), _BLOCK)):
        eta = np.clip(centre[rows, None] + std_dev[rows, None] * _NODES, -300, 300)
        high = np.maximum(eta[:, -1] + np.log(trials[rows]), 0 if whole else -np.inf) + 10
        low = np.full(len(rows), -1.0) if whole else eta[:, 0] - 100
        for _ in range(24):
            middle = (low + high) / 2
            y = np.floor(np.exp(middle)) - 1 if whole else np.exp(middle)
            enough = family.cdf(y[:, None], eta, trials[rows, None]) @ masses >= p
            low, high = np.where(enough, low, middle), np.where(enough, middle, high)
        result[rows] = np.floor(np.exp(high)) - 1 if whole else np.exp(high)
    return result


def flag_extrapolation(model: FittedMixed, values: Mapping[str, Floats]) -> list[Bools]:
    """For each column that has a fitted range, which of its values lie outside it."""
    found = []
    for name in (name for name in values if name in model.inputs.ranges):
        own, (low, high) = values[name], model.inputs.ranges[name]
        found.append((beyond := np.maximum(low - own, own - high)) > 0)
        if (far := beyond > _FAR * (high - low)).any():
            notify(
                f"{quoted(name)} is {format_number(own[far][0])}, far outside the fitted range of "
                f"{format_number(low)} to {format_number(high)}"
                f"{f', and so in {far.sum():,} rows' * int(far.sum() > 1)}. The model extrapolates "
                "there, and nothing in the data supports it."
            )
    return found


def coded_values(
    encoder: Encoder, evaluator: Evaluator, variables: Sequence[Variable]
) -> tuple[Values, Bools]:
    """The variables as they were coded, and the rows that lack one of their labels."""
    columns = evaluator.columns
    values, missing = dict[Variable, Floats | Ints](), np.zeros(len(columns), bool)
    for variable in variables:
        if (coding := encoder.codings.get(variable)) is None:
            values[variable] = evaluator.numbers(variable)
            continue
        if coding.truth:
            coded = code_values(evaluator.column(variable))
        else:
            coded = evaluator.factor(variable).coded
        values[variable] = codes = coding.labels.locate([coded], len(columns))
        missing |= codes < 0
        blank = np.array([*(level == "NA" for level in coded.levels.tolist()), True])
        if (new := (codes < 0) & ~blank[coded.codes]).any():
            row = int(new.argmax())
            label = listing(coded.levels[coded.codes[[row]]].tolist())
            raise TandemfitError(
                f"{quoted(variable.name)} is {label} in {columns.where(row)}, a level whose "
                "effect was not estimated. The model knows "
                f"{listing(coding.labels.values.tolist(), 12)}."
            )
    return values, missing
