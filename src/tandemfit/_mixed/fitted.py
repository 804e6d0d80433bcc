"""A fitted mixed model, in the user's units, and its predictions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._columns.labels import Labels
from tandemfit._columns.table import Columns
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._families.likelihoods import logistic
from tandemfit._io.tables.options import Habit
from tandemfit._mixed.design import Encoder, Values
from tandemfit._mixed.expressions import Evaluator, Memory, Variable
from tandemfit._mixed.formula import Formula, Term, term_name
from tandemfit._text import counted, listing, quoted

FAMILIES = ("gaussian", "binomial", "poisson", "negative_binomial")


@dataclass(frozen=True)
class Settings:
    """``MixedModel``'s arguments, as they were when it was fitted."""

    formula: str
    family: str
    reml: bool
    weights: str | None
    quadrature: int

    @property
    def restricted(self) -> bool:
        return self.reml and self.family == "gaussian"


@dataclass(frozen=True)
class Grouping:
    """The random effects of one grouping: L levels with w effects each."""

    variables: Term
    blocks: Sequence[tuple[Term, ...]]
    """The terms of each set of effects that may be correlated."""
    labels: Labels
    rows: Ints
    """(L,)"""
    covariance: Floats
    """(w, w)"""
    effects: Floats
    """(L, w) conditional modes."""
    errors: Floats
    """(L, w) conditional standard deviations."""
    mean_variance: float
    """The variance that the grouping adds to a row, averaged over the rows."""

    @property
    def name(self) -> str:
        return term_name(self.variables)


@dataclass(frozen=True)
class FixedEffects:
    """Of the P columns of the design, the p that are not redundant."""

    kept: Bools
    """(P,)"""
    aliases: Floats
    """(p, P - p) the redundant columns in terms of the others."""
    coef: Floats
    covariance: Floats
    wobble: Floats
    """(k, p, p) independent changes of ``covariance``, as the variances move by their errors."""


@dataclass(frozen=True)
class FittedMixed:
    settings: Settings
    formula: Formula
    encoder: Encoder
    memory: Memory
    habits: Mapping[str, Habit]
    """How the fitted columns were written, to settle what later rows leave open."""
    fixed: FixedEffects
    groupings: Sequence[Grouping]
    noise_var: float
    """For outcomes other than Gaussian, its counterpart on the scale of the link."""
    alpha: float
    """The negative binomial's variance is μ + αμ²."""
    log_likelihood: float
    maximum_likelihood: Callable[[], float]
    """The log-likelihood without REML, which is another fit."""
    n_rows: int
    digest: str
    success: str | None
    singular: bool
    doubts: Sequence[str]
    """What makes some of the figures unfit to quote."""
    notes: Sequence[str]

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The columns of each fixed term, the redundant among them."""
        return self.encoder.names(self.formula.fixed)

    def names(self, *, kept: bool = True) -> list[str]:
        names = [name for own in self.columns.values() for name in own]
        return [name for name, has in zip(names, self.fixed.kept, strict=True) if has == kept]

    def block_names(self, grouping: Grouping) -> Iterator[list[str]]:
        return map(self.encoder.flat_names, grouping.blocks)

    @property
    def n_parameters(self) -> int:
        widths = [len(names) for own in self.groupings for names in self.block_names(own)]
        scale = self.settings.family in ("gaussian", "negative_binomial")
        return len(self.fixed.coef) + sum(width * (width + 1) // 2 for width in widths) + scale

    @property
    def freedom(self) -> float:
        """Of the estimate of the noise, were the other variances known."""
        if self.settings.family != "gaussian":
            return np.inf
        return self.n_rows - self.settings.reml * len(self.fixed.coef)

    @property
    def total_variance(self) -> float:
        return self.noise_var + sum(own.mean_variance for own in self.groupings)

    @property
    def icc(self) -> float:
        return 1 - self.noise_var / self.total_variance

    @property
    def aic(self) -> float:
        return 2 * (self.n_parameters - self.log_likelihood)

    @property
    def bic(self) -> float:
        return float(self.n_parameters * np.log(self.n_rows) - 2 * self.log_likelihood)

    def mean(self, eta: Floats) -> Floats:
        if self.settings.family == "gaussian":
            return eta
        with np.errstate(over="ignore"):
            return logistic(eta) if self.settings.family == "binomial" else np.exp(eta)

    def linear_predictor(self, columns: Columns, *, population: bool) -> tuple[Floats, Bools]:
        """(n,) η, NaN where it has no value; and which rows have a level that was not fitted."""
        columns = columns.with_index(name for name, _ in self.formula.uses())
        columns = replace(columns, place=replace(columns.place, habits=self.habits))
        evaluator, n = Evaluator(columns, dict(self.memory)), len(columns)
        values, missing = self._values(evaluator, self.formula.variables(random=not population))
        x, fixed = self.encoder.matrix(self.formula.fixed, values, n), self.fixed
        free = x[:, fixed.kept]
        eta = free @ fixed.coef + sum(map(evaluator.column, self.formula.offsets))
        unseen = np.zeros(n, bool)
        for grouping in () if population else self.groupings:
            codes = grouping.labels.locate(
                [evaluator.factor(v).coded for v in grouping.variables], n
            )
            z = np.hstack([self.encoder.matrix(terms, values, n) for terms in grouping.blocks])
            eta += np.where(codes < 0, 0, np.einsum("nw,nw->n", z, grouping.effects[codes]))
            if new := int(np.count_nonzero(codes < 0)):
                unseen |= codes < 0
                notify(
                    f"{quoted(grouping.name)} is missing or new in {counted(new, 'row')}. Its "
                    "effects count as zero there."
                )
        if lacking := int(np.count_nonzero(missing := missing | np.isnan(eta))):
            notify(f"No prediction for {counted(lacking, 'row')} with a missing value.")
        gap = np.abs(free @ fixed.aliases - x[:, ~fixed.kept])
        beyond = (gap > 1e-6 * (1 + np.abs(free) @ np.abs(fixed.aliases))).any(axis=1) & ~missing
        if beyond.any():
            notify(
                f"No prediction for {counted(int(beyond.sum()), 'row')} that would need the effect "
                f"of {listing(self.names(kept=False), last='or')}, which could not be estimated."
            )
        return np.where(missing | beyond, np.nan, eta), unseen

    def _values(self, evaluator: Evaluator, variables: Sequence[Variable]) -> tuple[Values, Bools]:
        """The variables as they were coded, and the rows that lack one of their labels."""
        columns = evaluator.columns
        values, missing = dict[Variable, Floats | Ints](), np.zeros(len(columns), bool)
        for variable in variables:
            if (coding := self.encoder.codings.get(variable)) is None:
                values[variable] = evaluator.numbers(variable)
                continue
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
