"""A fitted mixed model, in the user's units."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.labels import Labels, as_text
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._io.tables.options import Habit
from tandemfit._mixed.design import Coding, Encoder
from tandemfit._mixed.expressions import Memory
from tandemfit._mixed.families import MixedFamily
from tandemfit._mixed.formula import Formula, Term, term_name


@dataclass(frozen=True)
class Settings:
    """``MixedModel``'s arguments, as they were when it was fitted."""

    formula: str
    family: str
    reml: bool
    weights: str | None
    quadrature: int
    correction: str | None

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
    loading: Floats
    """(w, w) from independent effects of variance 1 to a level's effects."""
    parts: Floats
    """(w,) the variance that each of those adds to a row, averaged over the rows."""
    effects: Floats
    """(L, w) conditional modes."""
    errors: Floats
    """(L, w) conditional standard deviations."""

    @property
    def covariance(self) -> Floats:
        return self.loading @ self.loading.T

    @property
    def mean_variance(self) -> float:
        return float(self.parts.sum())

    @property
    def name(self) -> str:
        return term_name(self.variables)


@dataclass(frozen=True)
class ResidualCovariance:
    covariance: Floats
    """Between the visits, for us; for ar1, between two rows that are one step apart."""
    visits: Coding | None
    """None where ar1's times are numbers."""
    step: float
    """In those numbers, or in visits. It is zero for us."""
    n_subjects: int

    @property
    def n_parameters(self) -> int:
        """Beside one variance."""
        size = len(self.covariance)
        return 1 if self.step else size * (size + 1) // 2 - 1


@dataclass(frozen=True)
class Overdispersion:
    """A row whose information is w has a + bw times the variance that its family gives it."""

    pearson: float
    """Pearson's statistic over its degrees of freedom."""
    a: float
    b: float


@dataclass(frozen=True)
class Reference:
    """What the degrees of freedom come from: a linear mixed model, of the rows or working rows."""

    covariance: Floats
    """(p, p)"""
    shifts: Floats
    """(k, p, p) independent changes of it, as the variances move by their errors."""
    noise_df: float
    """Of the estimate of the noise, were the other variances known."""
    shrunk: Floats
    """(p, p) ``covariance`` as the reported errors see it: without REML, if they are."""


@dataclass(frozen=True)
class FixedEffects:
    """Of the P columns of the design, those that are not redundant.

    The p effects are their coefficients, but an ordinal model has thresholds for its intercept.
    """

    kept: Bools
    """(P,)"""
    aliases: Floats
    """The redundant columns in terms of the others."""
    coef: Floats
    covariance: Floats
    uncorrected: Floats
    """The covariance before any allowance for overdispersion."""
    leverage: Floats
    """(p, p) (XᵀX)⁻¹"""
    reference: Reference | None
    """None for Wald's z."""
    n_thresholds: int

    def weights(self, x: Floats) -> Floats:
        """(n, p) such that η is their product with ``coef``, from (n, P) rows of the design."""
        free = x[:, self.kept]
        if count := self.n_thresholds:
            return np.hstack([np.repeat(-free[:, :1] / count, count, axis=1), free[:, 1:]])
        return free

    def estimable(self, x: Floats) -> Bools:
        """Which rows need no redundant column's effect."""
        free = x[:, self.kept]
        gap = np.abs(free @ self.aliases - x[:, ~self.kept])
        return np.asarray(~(gap > 1e-6 * (1 + np.abs(free) @ np.abs(self.aliases))).any(axis=1))


@dataclass(frozen=True)
class Inputs:
    """What is remembered of the fitted table, by the names that the formula gives its columns."""

    memory: Memory
    habits: Mapping[str, Habit]
    """How the columns were written, to settle what later rows leave open."""
    missing_codes: Mapping[str, list[float]]
    ranges: Mapping[str, list[float]]
    typical: Mapping[str, list[float] | list[str]]
    """What marginal means average over: a covariate's mean, or its only two values, or labels."""
    offsets: Mapping[str, float]
    """Each offset's mean."""


@dataclass(frozen=True)
class Response:
    success: str | None
    """The label that counts as a success, if a binomial response has labels."""
    categories: Coding | None
    """An ordinal response's."""
    has_trials: bool
    """Whether a row is a share of several trials."""
    mean_weight: float
    """The precision or the trials of the average row."""
    digest: str

    def labelled(self, y: Floats) -> NDArray[Any]:
        """With an ordinal response's categories for their places."""
        if self.categories is None:
            return y
        labels = self.categories.labels.values[self.categories.order]
        if np.isnan(y).any():
            labels = np.append(labels, np.array([np.nan if labels.dtype.kind in "iuf" else None]))
        return labels[np.nan_to_num(y, nan=-1).astype(np.intp)]


@dataclass(frozen=True)
class FittedMixed:
    settings: Settings
    formula: Formula
    family: MixedFamily
    encoder: Encoder
    inputs: Inputs
    response: Response
    fixed: FixedEffects
    groupings: Sequence[Grouping]
    residual: ResidualCovariance | None
    overdispersion: Overdispersion | None
    noise_var: float
    """At a weight of 1. For outcomes other than Gaussian, its counterpart on the link's scale."""
    log_likelihood: float
    maximum_likelihood: Callable[[], float | None]
    """The log-likelihood without REML, which is another fit. None if it has no maximum."""
    n_rows: int
    singular: bool
    cautions: Sequence[str]
    """What makes some of the figures unfit to quote."""
    notes: Sequence[str]

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """The columns of each fixed term, the redundant among them."""
        return self.encoder.names(self.formula.fixed)

    @cached_property
    def thresholds(self) -> list[str]:
        labels = self.response.categories.ordered if self.response.categories else []
        return [f"{below}|{above}" for below, above in pairwise(map(as_text, labels))]

    def names(self, *, kept: bool = True) -> list[str]:
        """Of the effects, or else of the redundant columns."""
        names = [name for own in self.columns.values() for name in own]
        names = [name for name, has in zip(names, self.fixed.kept, strict=True) if has == kept]
        return [*self.thresholds, *names[1:]] if kept and self.thresholds else names

    def block_names(self, grouping: Grouping) -> Iterator[list[str]]:
        return map(self.encoder.flat_names, grouping.blocks)

    @property
    def is_gaussian(self) -> bool:
        return self.settings.family == "gaussian"

    @property
    def n_parameters(self) -> int:
        widths = [len(names) for own in self.groupings for names in self.block_names(own)]
        count = len(self.fixed.coef) + sum(width * (width + 1) // 2 for width in widths)
        return (
            count + self.family.n_parameters + (self.residual.n_parameters if self.residual else 0)
        )

    @property
    def row_variance(self) -> float:
        """The noise in a row of the mean weight."""
        return self.noise_var / (self.response.mean_weight if self.is_gaussian else 1)

    @property
    def total_variance(self) -> float:
        return self.row_variance + sum(own.mean_variance for own in self.groupings)

    @property
    def icc(self) -> float:
        return 1 - self.row_variance / self.total_variance

    @property
    def aic(self) -> float:
        return 2 * (self.n_parameters - self.log_likelihood)

    @property
    def bic(self) -> float:
        return float(self.n_parameters * np.log(self.n_rows) - 2 * self.log_likelihood)
