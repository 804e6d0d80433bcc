"""The units in which the solver works, and the way back to the user's."""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.statistics import Statistics, sum_by
from tandemfit._errors import notify

_UNEVEN = 100_000
_ROUNDING = 4 * np.finfo(float).eps


def group_moments(statistics: Statistics, groups: Ints) -> tuple[Floats, Floats]:
    """(G, d + q) each group's means and standard deviations, as ``Scaling.of`` finds them.

    ``groups`` (T,) ascend, and every task has rows.
    """
    n_groups, weight = int(groups[-1]) + 1, statistics.weight
    total = np.bincount(groups, weight)[:, None]
    anchor = statistics.mean[np.searchsorted(groups, np.arange(n_groups))]
    mean = anchor + sum_by(groups, statistics.mean - anchor[groups], n_groups, weight) / total
    squares = statistics.scatter() + weight[:, None] * np.square(statistics.mean - mean[groups])
    spread = np.sqrt(sum_by(groups, squares, n_groups) / total)
    return mean, spread * (spread > _ROUNDING * np.abs(mean))


@dataclass(frozen=True)
class Scaling:
    """Scaled features are ``(x - centre) * gain``; targets are only centred."""

    centre: Floats
    """(d + q,) the means, without any tasks in other units; or zeros without an intercept."""
    gain: Floats
    """(d,) 0 for a feature that never varies and so tells nothing."""
    intercept: bool
    known_noise: bool = False
    """Whether the rows' weights are their exact precisions, so that the noise variance is 1."""

    @classmethod
    def of(cls, statistics: Statistics, *, intercept: bool, standardize: bool) -> "Scaling":
        d = statistics.n_features
        share = statistics.weight / statistics.weight.sum()
        anchor = statistics.mean[share.argmax()]
        gaps = statistics.mean - anchor
        mean = anchor + (shift := share @ gaps)
        gaps -= shift
        within = statistics.scatter().sum(axis=0) / statistics.weight.sum()
        spread = np.sqrt(within + share @ np.square(gaps, out=gaps))[:d]
        size = np.abs(mean[:d])
        spread = np.where(spread > _ROUNDING * size, spread, 0 if intercept else size)
        if not standardize and spread.max(initial=0) > _UNEVEN * spread.min(
            initial=np.inf, where=spread > 0
        ):
            notify(
                f"The features' scales differ by more than {_UNEVEN:,} times, so the smallest may "
                "be lost to rounding. Use standardize=True, or rescale them."
            )
        gain = np.divide(1 if standardize else spread, spread, out=np.zeros(d), where=spread > 0)
        return cls(mean if intercept else np.zeros_like(mean), gain, intercept)

    @classmethod
    def identity(cls, n_features: int, n_targets: int) -> "Scaling":
        """No intercept and no change of units."""
        return cls(np.zeros(n_features + n_targets), np.ones(n_features), False)

    def features(self, x: Floats) -> Floats:
        scaled = x - self.centre[: len(self.gain)]
        scaled *= self.gain
        return scaled

    def targets(self, y: Floats) -> Floats:
        return y - self.centre[len(self.gain) :]

    def design(self, x: Floats) -> Floats:
        """Scaled features (..., 1 + d) behind the intercept's column."""
        ones = np.full((*x.shape[:-1], 1), float(self.intercept))
        return np.concatenate([ones, self.features(x)], axis=-1)

    def to_user(self, coef: Floats) -> Floats:
        """Coefficients (..., 1 + d, q) on scaled units, as intercept and slopes on raw ones."""
        d = len(self.gain)
        slopes = coef[..., 1:, :] * self.gain[:, None]
        intercept = coef[..., 0, :] + self.centre[d:] - self.centre[:d] @ slopes
        return np.concatenate([intercept[..., None, :], slopes], axis=-2)
