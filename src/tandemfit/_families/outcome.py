"""What the fitting needs to know about a kind of target."""

from typing import Protocol, Self

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.rows import Rows
from tandemfit._families.likelihoods import Likelihood
from tandemfit._families.sites import Normal, Sites


class Outcome(Protocol):
    """A row has K linear predictors, so arrays are (n, K). They leave out the rows' offset."""

    @property
    def level(self) -> Floats:
        """(K,) the linear predictors of a model without features or tasks."""

    @property
    def coupled(self) -> bool:
        """Whether the likelihood of one predictor depends on the others."""

    def likelihood(self, rows: Rows, left_out: Normal) -> tuple[Likelihood, Floats | float]:
        """That of each predictor given the others, and the variance that they add to its shift."""

    def first_doubt(self, rows: Rows, mean: Floats) -> Floats:
        """(K,) a variance of the predictors about a first guess at their ``mean``."""

    def predicted(self, rows: Rows, belief: Normal) -> Floats:
        """(n, K) the means of ``actual`` that follow from a belief about the predictors."""

    def actual(self, y: Floats) -> Floats:
        """(n, K) the counts, or indicators of classes."""

    def loss(self, actual: Floats, predicted: Floats) -> Floats:
        """(n, K)"""

    @property
    def learns(self) -> bool:
        """Whether it has parameters of its own to learn."""

    def evidence(self, rows: Rows, left_out: Normal, sites: Sites) -> Floats:
        """Sums over the rows, from which ``stepped`` improves those."""

    def stepped(self, evidence: Floats) -> Self: ...

    def frozen(self) -> Self:
        """With nothing left to learn."""

    def for_pooling(self, rows: Rows) -> Self:
        """As one pooled model would usually be fitted."""


def offset_of(rows: Rows) -> Floats:
    """(n, 1) the log exposure; or (n, K), where fixed terms of the model have been added to it."""
    if rows.offset is None:
        return np.zeros((len(rows), 1))
    return rows.offset if rows.offset.ndim == 2 else rows.offset[:, None]


def with_offset(belief: Normal, rows: Rows) -> Normal:
    return belief if rows.offset is None else Normal(belief.mean + offset_of(rows), belief.variance)
