"""What an estimator asks of a fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics
from tandemfit._engine.tuning import Penalties
from tandemfit._models.fitting.training import Learned, Training
from tandemfit._robust.other_units import without_other_units

_LABEL_GAIN = 2.5
"""That of a label which a fifth of the rows have."""


@dataclass(frozen=True)
class Method:
    learn: Callable[[Training, Schema], Learned]
    """The lines under squared loss."""
    penalties: Callable[[Schema, Ints], Penalties]
    """Of some tasks' ridge, by their codes."""
    intercept: bool
    standardize: bool
    robust: bool
    chooses_form: bool = False
    """Whether the form of the sharing is left to the rows: a blend of several, a variance for each
    slope, or no slopes of the tasks' own."""
    stacks: bool = False
    """Whether many small groups may be fitted as one."""
    recurring_side: Floats | None = None
    """(q,) of the fit, on which outliers recur across groups that each have too few to tell."""
    bounds: Floats | None = None
    """(2, d) of the features, if a rare label is to be scaled no more than a common one. At unit
    variance, its few rows would be free to take any value."""

    def scaling(self, statistics: Statistics) -> Scaling:
        scaling = Scaling.of(statistics, intercept=self.intercept, standardize=self.standardize)
        if self.robust and self.standardize and self.intercept:
            scaling = without_other_units(scaling, statistics)
        if self.bounds is None or not (self.intercept and statistics.n_features):
            return scaling
        (low, high), mean, gain = self.bounds, scaling.centre[: statistics.n_features], scaling.gain
        two_valued = np.isclose(gain**2 * (mean - low) * (high - mean), 1, rtol=1e-3)
        most = np.divide(_LABEL_GAIN, high - low, out=gain.copy(), where=two_valued)
        return replace(scaling, gain=np.minimum(gain, most))
