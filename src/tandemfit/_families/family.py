"""All that the pipeline, a fitted model and its results know about a kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.posterior import left_out as held_out_weight
from tandemfit._engine.rows import Rows
from tandemfit._families.intervals.residuals import TaskNoise, Unseen
from tandemfit._families.likelihoods import Likelihood
from tandemfit._families.power import Power
from tandemfit._families.reliability import bins
from tandemfit._families.sites import Normal, Sites, cavity, refine
from tandemfit._io.records import Field, Flags


class Targets(NamedTuple):
    """What a survey of the table found."""

    logged: Bools
    """(q,) those that the user asked to model as logarithms."""
    whole: Bools
    """(q,) those that are whole numbers."""
    n_classes: int
    power: Power | None = None
    """The roots that the rows hold in their place."""


@dataclass(frozen=True, kw_only=True)
class Family(ABC):
    """An instance holds the parameters of one ``share_within`` group.

    A row has K linear predictors, so arrays are (n, K). A *belief* is a normal distribution of
    them. Beside ``rows`` it leaves out their offset; on its own, it includes it.
    """

    averaged: bool = True
    """Whether a prediction is a mean over the posterior. If not, it is the link of the mode, and
    the fit minimises the penalised loss."""

    stored: ClassVar[Mapping[str, Field]] = {"averaged": Flags()}
    """The fields that a model file keeps. The others must have defaults."""

    squared_loss: ClassVar[bool] = False
    """Whether the rows are their own working rows. One solve is then exact, their statistics are
    all that it needs, and the noise is learned from its residuals."""
    takes_labels: ClassVar[bool] = False
    """Whether the target holds labels, which have probabilities and no intervals."""
    takes_exposure: ClassVar[bool] = False
    calibration_rows: ClassVar[int] = 0
    """The held-out rows that ``calibrated`` can use."""
    loss_follows_variance: ClassVar[bool] = True
    """Whether the loss is in proportion to the variance of a prediction's error."""

    loss_name: ClassVar[str]
    ratio_name: ClassVar[str | None] = None
    """What a coefficient's exponential multiplies: the "odds" or the "rate"."""

    # The targets.

    @staticmethod
    def impossible(y: Floats) -> Bools:
        """The values that it refuses."""
        return np.zeros(y.shape, bool)

    @classmethod
    @abstractmethod
    def start(cls, targets: Targets, rows: Rows | None, n_rows: float) -> Self:
        """Before a fit to ``n_rows`` rows. Under squared loss, none of them is given."""

    def actual(self, y: Floats) -> Floats:
        """(n, K) the targets as the loss sees them."""
        return y

    def stabilised(self, rows: Rows) -> Floats:
        """(n, k) the targets on a scale where an outlier stands out from a straight line."""
        return rows.y

    # Working rows.

    @property
    def level(self) -> Floats:
        """(K,) the linear predictors of a model without features or tasks."""
        return np.zeros(1)

    @property
    def coupled(self) -> bool:
        """Whether the likelihood of one predictor depends on the others."""
        return False

    def likelihood(self, rows: Rows, left_out: Normal) -> tuple[Likelihood, Floats | float]:
        """That of each predictor given the others, and the variance that they add to its shift."""
        raise NotImplementedError

    def sites(self, rows: Rows, posterior: Normal, sites: Sites, rounds: int = 1) -> Sites:
        """The next working rows. Each stands for as much of its row as is held out."""
        if self.coupled and rounds > 1:
            sites, rounds = self.sites(rows, posterior, sites, rounds - 1), 1
        left_out = cavity(posterior, sites) if self.coupled else posterior
        likelihood, variance = self.likelihood(rows, left_out)
        if rows.count is not None or rows.weight is not None:
            share = (held_out_weight(rows) * rows.trust)[:, None]
            hits, trials = likelihood.hits * share, likelihood.trials * share
            likelihood = replace(likelihood, hits=hits, trials=trials)
        return refine(likelihood, variance, posterior, sites, rounds)

    def first_variance(self, rows: Rows, mean: Floats) -> Floats:
        """(K,) of the predictors about a first guess at their ``mean``."""
        return np.ones(mean.shape[1])

    # Parameters of its own.

    @property
    def learns(self) -> bool:
        return False

    def evidence(self, rows: Rows, left_out: Normal, sites: Sites) -> Floats:
        """Sums over the rows, from which ``stepped`` improves the parameters."""
        return np.zeros(0)

    def stepped(self, evidence: Floats) -> Self:
        return self

    def frozen(self) -> Self:
        """With nothing left to learn."""
        return self

    def for_pooling(self, rows: Rows) -> Self:
        """As one pooled model would usually be fitted."""
        return self

    def dispersion(self) -> dict[str, Floats]:
        """(K,) each, by the names that users see."""
        return {}

    @abstractmethod
    def calibrated(
        self, unseen: Unseen | None, noise: TaskNoise | None
    ) -> tuple[Self, TaskNoise | None]:
        """As a model keeps it, given some held-out rows; and the noise, as they show it."""

    def in_units(self, centre: Floats, unit: Floats, dof: Floats, rows: Floats) -> list[Self]:
        """For each of G groups that were stacked, with their targets as (y − centre) / unit.

        Those are (G, q). ``dof`` (G,) lie behind each unit, and the groups have so many ``rows``.
        """
        raise NotImplementedError

    def for_few_rows(self, seen: Floats, variance: Floats, dof: float) -> Self:
        """For a group whose errors have this ``variance`` (K,) on the scale of the link, known to
        ``dof`` degrees of freedom, where its few held-out rows showed that ``seen``."""
        raise NotImplementedError

    # Predictions and their loss.

    @abstractmethod
    def mean(self, belief: Normal) -> Floats:
        """(n, K) the mean of ``actual``."""

    def predicted(self, rows: Rows, belief: Normal) -> Floats:
        """(n, K) the same as a model predicts it, with the rows' offset."""
        mean, variance = with_offset(belief, rows)
        return self.mean(Normal(mean, variance if self.averaged else 0 * variance))

    @abstractmethod
    def loss(self, actual: Floats, predicted: Floats) -> Floats: ...

    @abstractmethod
    def link(self, values: Floats) -> Floats:
        """What ``point`` gives, on the scale on which the terms add."""

    def needs_variance(self, *, mean: bool) -> bool:
        """Whether ``point`` does. It costs far more than the belief's mean."""
        return self.averaged

    def point(self, belief: Normal, *, mean: bool) -> Floats:
        """Predictions in the targets' units: their ``mean``, or else the family's usual ones."""
        return self.mean(belief)

    def limited(self, belief: Normal, limits: Floats) -> Floats:
        """(n, K) the belief's mean, moved so that ``mean`` lies within ``limits`` (2, n, K)."""
        return belief.mean

    def noise_factor(self, centre: Floats) -> Floats | float:
        """On the variance of a known task's rows that are predicted to lie here."""
        return 1.0

    @classmethod
    @abstractmethod
    def bounds(cls, groups: Sequence[Self], belief: Normal, known: Bools, level: float) -> Floats:
        """(2, n, q) in the targets' units, for rows of any of the ``groups``.

        ``known`` (n,) marks the rows of tasks that the fit has seen.
        """

    def expected_loss(self, variance: Floats, usual: Floats) -> Floats:
        """(n, K) of rows that a task's estimate does not speak of, given the ``usual`` for such."""
        return usual

    @classmethod
    def size_bins(cls, groups: Sequence[Self], predicted: Floats) -> Ints:
        """(n, K) ascending with the predictions, on a grid that is the same for every batch."""
        return bins(predicted, bounded=cls.takes_labels)

    def outcome_variance(self, predicted: Floats) -> Floats:
        """(n, K) at most this, of an outcome that was predicted without seeing it."""
        raise NotImplementedError

    # Trees.

    @abstractmethod
    def deviance(self, actual: Floats, link: Floats) -> Floats:
        """Of one predictor at the values ``link``, which hold its ``shift``."""

    @abstractmethod
    def derivatives(self, actual: Floats, link: Floats) -> tuple[Floats, Floats | float]:
        """The slope of half that ``deviance``, and its expected curvature."""

    def shift(self, rows: Rows, belief: Normal) -> Floats:
        """(n, K) what the likelihood adds to each predictor: an exposure, or its rivals' odds."""
        return offset_of(rows) + np.zeros_like(belief.mean)

    def shortfall(self, actual: Floats, predicted: Floats, weight: Floats) -> Floats:
        """(K,) the step in the predictors that would give the rows the right total."""
        return np.zeros(actual.shape[1])

    # Words.

    def scale_name(self, label: str, column: int) -> str:
        """What a linear predictor measures."""
        return f"log {label}"

    @classmethod
    def sentences(cls, groups: Sequence[Self], targets: Sequence[str]) -> list[str]:
        """For the summary, of the typical one among the ``groups``."""
        return []


def offset_of(rows: Rows) -> Floats:
    """(n, 1) the log exposure; or (n, K), where fixed terms of the model have been added to it."""
    if rows.offset is None:
        return np.zeros((len(rows), 1))
    return rows.offset if rows.offset.ndim == 2 else rows.offset[:, None]


def with_offset(belief: Normal, rows: Rows) -> Normal:
    return belief if rows.offset is None else Normal(belief.mean + offset_of(rows), belief.variance)
