"""What ``curves="auto"`` adds to a model for rows unlike the training rows.

Far feature values are drawn in, and predictions are held to what the targets support. New tasks
and later periods have weights and interval widths of their own.
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._families.power import Power
from tandemfit._terms.forest import Trees

_CENTRAL = 0.05, 0.95
_CLEARLY = 10.0
"""In χ², by which a feature must explain more with its tail than without."""
_INFLATED, _ROWS_A_FEATURE = 10.0, 10
"""The variance inflation from which a feature nearly follows from the others."""
_NOW = 0.5
"""The first later row is already this uncertain, in steps."""


@dataclass(frozen=True)
class Taming:
    """Between its edges a feature is itself. Beyond, it grows as the logarithm of its distance."""

    edges: Floats
    """(2, d)"""
    scale: Floats
    """(d,) of that logarithm."""

    @classmethod
    def beyond(cls, bounds: Floats) -> "Taming":
        """A trend goes on for as far again as the training values (2, d) reach."""
        reach = bounds[1] - bounds[0]
        return cls(bounds + np.array([-reach, reach]), reach / 2 + 1e-300)

    def with_tails(self, x: Floats, y: Floats, count: Floats, bounds: Floats) -> "Taming":
        """Also draw in the training values that lie further from the bulk than that is wide.

        A tail stays as it is where the targets ``y`` (n, k) follow it in a straight line.
        """
        bulk = np.quantile(x, _CENTRAL, axis=0, weights=count, method="inverted_cdf")
        width, outwards = bulk[1] - bulk[0], np.array([[-1], [1]])
        # Among very many rows even a normal feature reaches that far, but not twice as far.
        reach = np.maximum(
            outwards * ([x.min(axis=0), x.max(axis=0)] - bulk), outwards * (bounds - bulk) / 2
        )
        has_tail = (reach > width) & (width > 0)

        def drawn_in(tails: Bools) -> Taming:
            edges = np.where(tails, bulk + outwards * width / 2, self.edges)
            return Taming(edges, np.where(tails.any(axis=0), width / 2, self.scale))

        def explained(features: Floats) -> Floats:
            a, b = (v - count @ v / count.sum() for v in (features, y))
            squares = np.outer(count @ a**2, count @ b**2) + 1e-300
            return (np.square(a.T * count @ b) / squares).sum(axis=1)

        straighter = explained(x) - explained(drawn_in(has_tail)(x)) > _CLEARLY / count.sum()
        return drawn_in(has_tail & ~straighter)

    def __call__(self, x: Floats) -> Floats:
        if not (far := np.flatnonzero(((x < self.edges[0]) | (x > self.edges[1])).any(0))).size:
            return x
        x, scale = x.copy(), self.scale[far]
        gap = x[:, far] - (inside := x[:, far].clip(*self.edges[:, far]))
        with np.errstate(over="ignore"):  # a feature that never varied has next to no scale
            distance = np.minimum(np.abs(gap) / scale, 1e300)
        x[:, far] = inside + np.sign(gap) * scale * np.log1p(distance)
        return x

    def undo(self, feature: int, values: Floats) -> Floats:
        gap = values - (inside := values.clip(*self.edges[:, feature]))
        return inside + np.sign(gap) * self.scale[feature] * np.expm1(
            np.abs(gap) / self.scale[feature]
        )


@dataclass(frozen=True)
class Kin:
    """c numeric features that nearly follow from each other.

    Their slopes can be large and cancel. So one that leaves its range alone, as a typing error
    does, is held to what the others imply.
    """

    features: Ints
    bounds: Floats
    """(2, c)"""
    mean: Floats
    residuals: Floats
    """(c, c) from the centred features to what the others leave of each."""
    leeway: Floats
    """(c,) for that. It is to its deviation as twice the feature's range is to the feature's."""

    @classmethod
    def of(cls, x: Floats, count: Floats, bounds: Floats, free: Bools) -> "Kin | None":
        """Among the ``free`` (d,) features."""
        bulk = np.quantile(x, _CENTRAL, axis=0, weights=count, method="inverted_cdf")
        kept = np.flatnonzero(free & ((x > bulk[0]) & (x < bulk[1])).any(axis=0))
        if not 1 < len(kept) < len(x) / _ROWS_A_FEATURE:
            return None
        reach, share = np.ptp(bounds[:, kept], axis=0), count / count.sum()
        scaled = (x[:, kept] - share @ x[:, kept]) / reach
        covariance = scaled.T * share @ scaled
        covariance += np.diag(1e-4 * covariance.diagonal())
        close = np.linalg.inv(covariance).diagonal() * covariance.diagonal() > _INFLATED
        if close.sum() < 2:
            return None
        kept, reach, covariance = kept[close], reach[close], covariance[np.ix_(close, close)]
        precision = np.linalg.inv(covariance)
        residuals = precision / precision.diagonal() * reach / reach[:, None]
        leeway = 2 * reach / np.sqrt(precision.diagonal() * covariance.diagonal())
        return cls(kept, bounds[:, kept], share @ x[:, kept], residuals, leeway)

    def __call__(self, x: Floats) -> Floats:
        values, (low, high) = x[:, self.features], self.bounds
        if not (far := np.flatnonzero(((values < low) | (values > high)).any(axis=1))).size:
            return x
        x, values = x.copy(), values[far]
        implied = values - (values - self.mean) @ self.residuals
        most = np.where(values > high, np.maximum(implied + self.leeway, low), np.inf)
        least = np.where(values < low, np.minimum(implied - self.leeway, high), -np.inf)
        x[np.ix_(far, self.features)] = values.clip(least, most)
        return x


@dataclass(frozen=True)
class Holes:
    """In later rows. Arrays are (d,)."""

    gain: Floats
    """On the means that fill them."""
    flag_gain: Floats
    """On their flags, and 1 for other features."""
    overall: Floats
    """The means over all tasks. Beside those a flag stays, for it makes up for their error."""

    def refilled(self, x: Floats, imputed: Bools) -> Floats:
        # A flag follows the features of its column.
        fades = np.roll(imputed & (x != self.overall), 1, axis=1)
        return x * np.where(imputed, self.gain, np.where(fades, self.flag_gain, 1))


@dataclass(frozen=True)
class Later:
    """Rows after the training period, as forecasts from within it show them."""

    clock: int
    """The feature that says when a row happened; -1 if all rows count as one step later."""
    start: float
    end: float
    step: float
    """How far ahead those forecasts were, on average."""
    trend: float
    """The share of the clock's slope that goes on."""
    tree_factor: float
    """On what the trees add."""
    drift: Floats
    """(d,) added to a task's mean features, so that they better fill a later hole."""
    variance: Floats
    """(K,) what each step adds."""
    loss: Floats
    """(K,)"""
    persistence: float = 1.0
    """The share of a task's own effects that is left after a step."""
    last_year: float = 0.0
    """The weight, after a step, of the same date in the last year of the training period."""
    from_forecasts: bool = False
    """If so, ``variance`` is in units of a row's noise, and trees leave the trend alone. The first
    files of format 3 come from one held-out period."""
    holes: Holes | None = None

    def steps(self, x: Floats) -> Floats:
        """(n,) 0 for a row that is not later."""
        if self.clock < 0:
            return np.ones(len(x))
        # A date's rounding must not make the last day a later one.
        ahead = (x[:, self.clock] - self.end) / self.step
        return np.where(ahead > 1e-9, ahead, 0)

    def damped(self, x: Floats, imputed: Bools | None) -> Floats:
        if self.clock < 0 or not (steps := self.steps(x)).any():
            return x
        x, later = x.copy(), steps > 0
        if imputed is not None:
            filled = (
                x[later] if self.holes is None else self.holes.refilled(x[later], imputed[later])
            )
            x[later] = filled + self.drift * imputed[later]
        x[:, self.clock] -= (1 - self.trend) * self.step * steps
        return x

    def a_year_back(self, x: Floats) -> Floats:
        """Later rows, moved by whole years into the training period, or else to its start."""
        x, clock = x.copy(), x[:, self.clock]
        x[:, self.clock] = np.maximum(clock - np.ceil(clock - self.end), self.start)
        return x

    @staticmethod
    def growth(steps: Floats) -> Floats:
        """(n, 1) of the variance."""
        return ((steps > 0) * (_NOW + steps))[:, None]

    def added_loss(self, steps: Floats, usual: Floats) -> Floats:
        """(n, K) beyond the ``usual`` loss."""
        typical = 1 if self.from_forecasts or self.clock < 0 else 0.5
        return self.growth(steps) / (_NOW + typical) * (self.loss - usual).clip(0)


def faded(persistence: float, steps: Floats) -> Floats:
    """(n, 1) the share of a task's own effects that is left."""
    return 1 - (1 - persistence) * np.minimum(steps, 1)[:, None]


@dataclass(frozen=True)
class Automatic:
    taming: Taming
    targets: Floats
    """(2, K) the smallest and largest, per unit of any exposure."""
    support: Floats
    """(2, K) what no target passes: 0 where none is negative, and 1 for shares."""
    later: Later | None = None
    new_task_trees: tuple[tuple[Trees | None, ...], ...] = ()
    """For each group and predictor, in place of the trees that know the tasks; or none."""
    new_task_factor: Floats | None = None
    """(K,) on the variance behind a new task's intervals."""
    straight_share: Floats | None = None
    """(2, K) the straight fit's weight, for known tasks and for new ones."""
    new_task_scale: Floats | None = None
    """(K,) in place of ``new_task_factor`` where the variance is a row's whole squared error."""
    power: Power | None = None
    """The lines and terms are then those of a root of the target."""
    kin: Kin | None = None
    blends_variances: bool = False
    """Whether the straight fit has its weight in the variance too, which means average over."""
    task_limits: Floats | None = None
    """(2, T + 1, K) for tasks whose rows, given to ``adapt``, pass the usual limits; else NaN."""

    def features(self, x: Floats, imputed: Bools | None = None) -> Floats:
        """(n, d) as the lines and terms see them."""
        x = x if self.later is None else self.later.damped(x, imputed)
        return self.taming(x if self.kin is None else self.kin(x))

    def slope(self, y: Floats) -> Floats | float:
        """Of a prediction in the sum of the lines and terms."""
        return 1.0 if self.power is None else self.power.slope(y)

    def steps(self, x: Floats) -> Floats:
        return np.zeros(len(x)) if self.later is None else self.later.steps(x)

    def stopped(self, x: Floats) -> Floats:
        """With the clock going no further than in the training rows."""
        if (later := self.later) is None or not (
            later.from_forecasts and later.clock >= 0 and later.steps(x).any()
        ):
            return x
        return np.where(np.arange(x.shape[1]) == later.clock, np.minimum(x, later.end), x)

    def limits(self, x: Floats, task: Ints) -> Floats:
        """(2, n, K) the targets' range, widened by itself, and again for each period gone by."""
        reach = np.ones(len(x))
        if (later := self.later) is not None and later.clock >= 0:
            reach += later.steps(x) * later.step / (later.end - later.start)
        margin = reach[:, None] * (self.targets[1] - self.targets[0])
        limits = np.stack([self.targets[0] - margin, self.targets[1] + margin])
        return self.of_tasks(limits.clip(*self.support), task)

    def of_tasks(self, limits: Floats, task: Ints) -> Floats:
        """The usual ``limits`` (2, n or 1, K), with those of each row's task in their place."""
        if self.task_limits is None:
            return limits
        return np.where(np.isnan(own := self.task_limits[:, task]), limits, own)
