"""Counts and other amounts that are never negative: a log link, and a learned variance.

Given its mean μ, a target has the variance scale · μ + excess · μ². The Poisson has 1 and 0. The
first term suits events that come in clumps, and the second a rate that varies from row to row.
Only these two moments are assumed, so the target need not be whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.posterior import left_out as held_out_weight
from tandemfit._engine.rows import Rows
from tandemfit._families.family import Family, Targets, offset_of, with_offset
from tandemfit._families.intervals.counts import (
    LOG_RANGE,
    RANKS,
    WIDEST,
    CountDistribution,
    calibration_of,
    mean_count,
)
from tandemfit._families.intervals.residuals import TaskNoise, Unseen
from tandemfit._families.likelihoods import POISSON_SIZE, Likelihood
from tandemfit._families.sites import Normal, Sites
from tandemfit._io.records import Added, Field, Flags, Maybe, Numbers
from tandemfit._text import format_number, quoted

_FIRST_EXCESS, _MOST_EXCESS = 0.3, 100.0
FASTEST_FALL, FASTEST_RISE = 30.0, 4.0
"""Factors on the scale in one step."""
_BEYOND = 0.02
"""With this share of the rows beyond what the variance explains, intervals need their sizes."""
_MOST_TOLD, _PASSED_ROWS = 4, 2


@dataclass(frozen=True, kw_only=True)
class Poisson(Family):
    whole: Bools
    """(q,) whole numbers are taken to be no steadier than the Poisson."""
    scale: Floats
    """(q,)"""
    excess: Floats
    calibration: Floats
    """(q, RANKS) of the intervals."""
    ratios: Floats | None = None
    """(q, RANKS) quantiles of held-out targets over their means."""
    dof: float | None = None
    """Behind the dispersion, where the rows are few."""
    log_rate: Floats | float = 0.0
    """(q,) of all the rows. This and the rest serve only the fit."""
    least_scale: Floats | float = 0.0
    floor: Floats | float = 0.0
    """(q,) positive for a target that is always zero, so that its log is finite."""
    most_excess: float = _MOST_EXCESS
    learning: bool = False

    stored: ClassVar[Mapping[str, Field]] = {
        **Family.stored,
        "whole": Flags("K"),
        "scale": Numbers("K", low=0),
        "excess": Numbers("K", low=0),
        "calibration": Numbers("K", str(len(RANKS)), low=0),
        "ratios": Added(Maybe(Numbers("K", str(len(RANKS)), low=0))),
        "dof": Added(Maybe(Numbers())),
    }
    takes_exposure = True
    calibration_rows = 4000  # they place a 90% interval's coverage to half a point
    loss_name = "Poisson deviance"
    ratio_name = "rate"
    usual_variance: ClassVar[str] = "; a Poisson count's is μ"

    @staticmethod
    def impossible(y: Floats) -> Bools:
        return y < 0

    @classmethod
    def start(cls, targets: Targets, rows: Rows | None, n_rows: float) -> Self:
        assert rows is not None
        weight, whole = rows.repeats * rows.trust, targets.whole
        mean = np.average(rows.y, axis=0, weights=weight)
        floor = np.where(mean > 0, 0, 0.5 / (n_rows + 1))
        mean = mean + floor
        return cls(
            whole=whole,
            scale=np.where(whole, 1, mean / 10),
            excess=_FIRST_EXCESS * (floor == 0),
            calibration=np.tile(RANKS, (len(whole), 1)),
            log_rate=np.log(mean / np.average(np.exp(offset_of(rows)[:, 0]), weights=weight)),
            least_scale=np.where(
                whole, 1, mean * (1e-9 + least_dispersion(rows.y / mean, rows, n_rows))
            ),
            floor=floor,
            learning=True,
        )

    def stabilised(self, rows: Rows) -> Floats:
        return np.log(rows.y + self.scale) - offset_of(rows)

    @property
    def level(self) -> Floats:
        return self.log_rate + np.zeros_like(self.scale)

    def likelihood(self, rows: Rows, left_out: Normal) -> tuple[Likelihood, float]:
        y, size = np.maximum(rows.y, self.floor), 1 / np.maximum(self.excess, 1 / POISSON_SIZE)
        # Given penalties ask for the Poisson's own fit.
        found = Likelihood.counts(y, *([size[None], self.scale[None]] * self.averaged))
        shift = found.shift if rows.offset is None else found.shift + offset_of(rows)
        return replace(found, shift=shift), 0.0

    def first_variance(self, rows: Rows, mean: Floats) -> Floats:
        """Counts show roughly where their logs lie, and a guess must reach that far."""
        half = np.maximum(self.scale, self.floor) / 2
        guess = mean_count(with_offset(Normal(mean, 0 * mean), rows))
        gaps = np.square(np.log((rows.y + half) / (guess + half)))
        return np.maximum(np.average(gaps, axis=0, weights=rows.repeats * rows.trust), 1.0)

    @property
    def learns(self) -> bool:
        return self.learning and self.averaged

    def evidence(self, rows: Rows, left_out: Normal, sites: Sites) -> Floats:
        """(5, q) the two scores, and the three entries of their information.

        A working row has the noise variance scale / μ + excess. Where that is right, the square of
        its left-out residual's pull equals its curvature on average. A row's weight says how much
        it counts, and does not make it more precise.
        """
        precision = sites.precision / held_out_weight(rows)[:, None]
        curvature = precision / (1 + precision * left_out.variance)
        surprise = np.square(curvature * (sites.response - left_out.mean)) - curvature
        rarity = np.exp(-np.clip(left_out.mean + offset_of(rows), -LOG_RANGE, LOG_RANGE))
        rarity *= self.scale
        # The square of a small count is heavy-tailed, so it weighs less than a normal one's would.
        weight = (rows.repeats * rows.trust)[:, None] / (1 + rarity / 2)
        expected = 1 / (left_out.variance + rarity + self.excess)
        first, second = rarity * expected, expected
        terms = rarity * surprise, surprise, first * first, first * second, second * second
        return np.stack([(weight * term).sum(axis=0) for term in terms])

    def stepped(self, evidence: Floats) -> Self:
        """One step of Fisher scoring, in the scale's ratio to its present value and the excess."""
        scale, excess = self.scale.copy(), self.excess.copy()
        lowest = np.maximum(self.least_scale / scale, 1 / FASTEST_FALL) - 1
        for target in np.flatnonzero(np.equal(self.floor, 0)):
            low = lowest[target]
            bounds = np.array(
                [[low, -excess[target]], [FASTEST_RISE - 1, self.most_excess - excess[target]]]
            )
            step = _newton_in_box(evidence[:2, target], evidence[[[2, 3], [3, 4]], target], bounds)
            scale[target] *= 1 + step[0]
            excess[target] += step[1]
        return replace(self, scale=np.maximum(scale, self.least_scale), excess=excess.clip(0))

    def frozen(self) -> Self:
        return replace(self, learning=False)

    def for_pooling(self, rows: Rows) -> Self:
        mean, weight = np.exp(self.level + offset_of(rows)), rows.repeats * rows.trust
        scale = np.maximum(weight @ np.square(rows.y - mean) / (weight @ mean), self.least_scale)
        return replace(self, scale=scale, excess=0 * self.excess, most_excess=0.0)

    def dispersion(self) -> dict[str, Floats]:
        return {"scale": self.scale, "excess": self.excess}

    def calibrated(self, unseen: Unseen | None, noise: TaskNoise | None) -> tuple[Self, None]:
        kept = {name: getattr(self, name) for name in self.stored}
        if unseen is not None:
            belief = Normal(unseen.mean, unseen.variance)
            ranks = (
                self.distribution(belief, k).ranks(y, unseen.repeats)
                for k, y in enumerate(unseen.actual.T)
            )
            kept["calibration"] = np.array([*map(calibration_of, ranks)])
            ratios, weights = unseen.actual / mean_count(belief), unseen.repeats
            # Only where rows lie beyond the distribution's reach are these ever needed.
            if (np.array(kept["calibration"])[:, -2] < 1 - _BEYOND).any():
                kept["ratios"] = np.quantile(
                    ratios, RANKS.clip(0.01, 0.99), axis=0, weights=weights, method="inverted_cdf"
                ).T
        return type(self)(**kept), None

    def for_few_rows(self, seen: Floats, variance: Floats, dof: float) -> Self:
        return replace(self, excess=self.excess + np.maximum(variance - seen, 0), dof=dof)

    def _nominal(self, coverage: float) -> float:
        """What to ask of a distribution whose dispersion is an estimate: Student's normal score."""
        if self.dof is None:
            return coverage
        score = scipy.special.stdtrit(max(self.dof, 2), (1 + coverage) / 2)
        return float(2 * scipy.special.ndtr(score) - 1)

    def distribution(self, belief: Normal, k: int) -> CountDistribution:
        """Of new values of the k-th target."""
        column = Normal(belief.mean[:, k], belief.variance[:, k])
        return CountDistribution.of(column, self.scale[k], self.excess[k], self.whole[k])

    def mean(self, belief: Normal) -> Floats:
        return mean_count(belief)

    def loss(self, actual: Floats, predicted: Floats) -> Floats:
        gap = (actual - predicted) / predicted
        # log1p keeps the digits of a near miss, and log those of a wide one.
        log = np.log(actual / predicted, out=np.zeros_like(gap), where=actual > 0)
        np.log1p(gap, out=log, where=np.abs(gap) < 0.5)
        return np.maximum(2 * (actual * log - (actual - predicted)), 0)

    def limited(self, belief: Normal, limits: Floats) -> Floats:
        most = np.log(limits[1], out=np.full_like(limits[1], np.inf), where=limits[1] > 0)
        return np.minimum(belief.mean, most - np.minimum(belief.variance, WIDEST) / 2)

    def link(self, values: Floats) -> Floats:
        return np.log(values)

    @classmethod
    def bounds(cls, groups: Sequence[Self], belief: Normal, known: Bools, level: float) -> Floats:
        scale, excess, calibration = (
            np.mean([getattr(group, name) for group in groups], axis=0)
            for name in ("scale", "excess", "calibration")
        )
        typical = replace(groups[0], scale=scale, excess=excess)
        ratios = groups[0].ratios if len(groups) == 1 else None
        coverage = float(np.mean([group._nominal(level / 100) for group in groups]))
        each = (
            typical.distribution(belief, k).interval(
                coverage, ranks, None if ratios is None else ratios[k]
            )
            for k, ranks in enumerate(calibration)
        )
        return np.stack([*each], axis=-1)

    def outcome_variance(self, predicted: Floats) -> Floats:
        return predicted * (self.scale + 2 * self.excess * predicted)

    def deviance(self, actual: Floats, link: Floats) -> Floats:
        return 2 * (np.exp(link) - actual - actual * (link - np.log(np.maximum(actual, 1e-300))))

    def derivatives(self, actual: Floats, link: Floats) -> tuple[Floats, Floats | float]:
        return (mean := np.exp(link)) - actual, mean

    def shift(self, rows: Rows, belief: Normal) -> Floats:
        return offset_of(rows) + np.minimum(belief.variance, WIDEST) / 2

    def shortfall(self, actual: Floats, predicted: Floats, weight: Floats) -> Floats:
        return np.clip(weight @ (actual - predicted) / (weight @ predicted + self.scale), -1, 1)

    @classmethod
    def sentences(cls, groups: Sequence[Self], targets: Sequence[str]) -> list[str]:
        sizes = np.median([(group.scale, group.excess) for group in groups], axis=0).T
        typical, sentences = ", in the median group" * (len(groups) > 1), []
        for name, pair in zip(targets[:_MOST_TOLD], sizes, strict=False):
            variance = " + ".join(
                power if size == 1 else f"{format_number(size, 3)} {power}"
                for size, power in zip(pair, ["μ", "μ²"], strict=True)
                if size > 0
            )
            sentences.append(
                f"About its mean μ, {quoted(name)} has a variance of {variance}{typical}"
                f"{cls.usual_variance}."
            )
        return sentences


def least_dispersion(relative: Floats, rows: Rows, n_rows: float) -> Floats:
    """(q,) A fit can pass through a few rows, and would then take their noise for signal."""
    weight = rows.repeats * rows.trust
    gaps = relative - np.average(relative, axis=0, weights=weight)
    variance = np.average(np.square(gaps), axis=0, weights=weight)
    return np.asarray(np.minimum((variance + n_rows**-2) * (_PASSED_ROWS / n_rows) ** 2, 1))


def _newton_in_box(score: Floats, information: Floats, bounds: Floats) -> Floats:
    """The s (2,) within ``bounds`` (2, 2) that maximises scoreᵀs − sᵀ information s / 2.

    Where all means are alike the two terms cannot be told apart, and a ridge keeps the step short.
    """
    (a, b), (_, c) = information * (1 + 0.02 * np.eye(2)) + 1e-150 * np.eye(2)
    inside = np.array([c * score[0] - b * score[1], a * score[1] - b * score[0]]) / (a * c - b * b)
    steps = [inside, *([(score[0] - b * second) / a, second] for second in bounds[:, 1])]
    steps += [[first, (score[1] - b * first) / c] for first in bounds[:, 0]]
    tried = np.clip(steps, *bounds)
    gain = tried @ score - np.einsum("si,ij,sj->s", tried, [[a, b], [b, c]], tried) / 2
    return tried[gain.argmax()]
