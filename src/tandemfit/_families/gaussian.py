"""Numbers under squared loss, each as it is or as its logarithm.

The rows hold the logarithms already. A belief's variance is that of a new row's whole error.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.passes import SAMPLE_ROWS
from tandemfit._engine.posterior import left_out as held_out_weight
from tandemfit._engine.rows import Rows
from tandemfit._families.family import Family, Targets, offset_of
from tandemfit._families.intervals.calibration import N_BINS
from tandemfit._families.intervals.residuals import TaskNoise, Unseen, calibrate
from tandemfit._families.intervals.widths import N_BANDS, Widths
from tandemfit._families.power import Power
from tandemfit._families.reliability import BINS
from tandemfit._families.sites import Normal, Sites
from tandemfit._io.records import Field, Flags, Numbers, Record


def _odd_counts(widths: Widths) -> str | None:
    _, bands, sides, _ = widths.counts.shape
    known = bands in (1, N_BANDS) and sides in (1, 2)
    return None if known else "its residuals are in an unknown number of bands"


@dataclass(frozen=True, kw_only=True)
class Gaussian(Family):
    logged: Bools
    """(q,)"""
    widths: Widths
    dof: float
    """Of the intervals' tails, beyond the residuals that were seen."""
    power: Power | None = None
    """While it is fitted to roots of the targets, whose loss is still that of the targets."""

    stored: ClassVar[Mapping[str, Field]] = {
        "logged": Flags("K"),
        "dof": Numbers(),
        "widths": Record(
            Widths,
            _odd_counts,
            centres=Numbers("K", str(N_BANDS)),
            factors=Numbers("K", str(N_BANDS), low=0),
            counts=Numbers("K", "bands", "sides", str(N_BINS)),
        ),
    }
    squared_loss = True
    calibration_rows = SAMPLE_ROWS
    loss_name = "squared error"

    @classmethod
    def start(cls, targets: Targets, rows: Rows | None, n_rows: float) -> Self:
        widths = Widths.normal(np.zeros(len(targets.logged)), np.ones(len(targets.logged)))
        return cls(logged=targets.logged, widths=widths, dof=n_rows - 2, power=targets.power)

    @property
    def level(self) -> Floats:
        return np.zeros(len(self.logged))

    def sites(self, rows: Rows, posterior: Normal, sites: Sites, rounds: int = 1) -> Sites:
        precision = (held_out_weight(rows) * rows.trust)[:, None]
        return Sites(rows.y - offset_of(rows), np.broadcast_to(precision, rows.y.shape))

    def calibrated(self, unseen: Unseen | None, noise: TaskNoise | None) -> tuple[Self, TaskNoise]:
        assert noise is not None
        if unseen is None:
            return replace(self, widths=Widths.normal(*noise.targets())), noise
        noise, widths = calibrate(unseen, noise)
        return replace(self, widths=widths), noise

    def in_units(self, centre: Floats, unit: Floats, dof: Floats, rows: Floats) -> list[Self]:
        # The errors were measured in units of a noise that they had helped to estimate.
        widen = scipy.special.stdtrit(dof, 0.95) / scipy.special.ndtri(0.95)
        centres = self.widths.centres * unit[..., None] + centre[..., None]
        each = zip(centres, self.widths.factors * widen[:, None, None], rows.tolist(), strict=True)
        counts = self.widths.counts
        return [replace(self, widths=Widths(c, f, counts), dof=n - 2) for c, f, n in each]

    def for_few_rows(self, seen: Floats, variance: Floats, dof: float) -> Self:
        return replace(self, widths=self.widths.without_shape(), dof=dof)

    def mean(self, belief: Normal) -> Floats:
        return belief.mean

    def loss(self, actual: Floats, predicted: Floats) -> Floats:
        if self.power is not None:
            actual, predicted = self.power.back(actual), self.power.back(predicted)
        return np.square(actual - predicted)

    def deviance(self, actual: Floats, link: Floats) -> Floats:
        return np.square(actual - link)

    def derivatives(self, actual: Floats, link: Floats) -> tuple[Floats, float]:
        return link - actual, 1.0

    def link(self, values: Floats) -> Floats:
        return np.log(values, out=values.copy(), where=self.logged)

    def needs_variance(self, *, mean: bool) -> bool:
        return mean and bool(self.logged.any())

    def point(self, belief: Normal, *, mean: bool) -> Floats:
        if self.needs_variance(mean=mean):
            return self._undo_log(belief.mean + self.logged * belief.variance / 2)
        return self._undo_log(belief.mean)

    def _undo_log(self, values: Floats) -> Floats:
        if not self.logged.any():
            return values
        with np.errstate(over="ignore"):
            return np.where(self.logged, np.exp(values), values)

    def limited(self, belief: Normal, limits: Floats) -> Floats:
        return belief.mean.clip(*limits)

    def noise_factor(self, centre: Floats) -> Floats:
        return np.square(self.widths.at(centre))

    @classmethod
    def bounds(cls, groups: Sequence[Self], belief: Normal, known: Bools, level: float) -> Floats:
        each = (g.widths.multipliers(belief.mean, known, level / 100, g.dof) for g in groups)
        below, above = sum(each, np.zeros(1)) / len(groups) * np.sqrt(belief.variance)
        return groups[0]._undo_log(np.stack([belief.mean - below, belief.mean + above]))

    def expected_loss(self, variance: Floats, usual: Floats) -> Floats:
        return variance

    @classmethod
    def size_bins(cls, groups: Sequence[Self], predicted: Floats) -> Ints:
        bands = np.hstack([group.widths.centres for group in groups])
        angle = np.arctan2(predicted - bands.mean(axis=1), np.ptp(bands, axis=1))
        return np.clip((angle / np.pi + 0.5) * BINS, 0, BINS - 1).astype(np.intp)

    def scale_name(self, label: str, column: int) -> str:
        return f"log {label}" if self.logged[column] else label
