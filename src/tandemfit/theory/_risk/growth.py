"""How a fit's error would change with more rows or more tasks.

At well-tuned penalties a task's test risk is σ_t² (1 + δ_t), and δ needs no true coefficients: only
the counts, the penalties and the features' covariance.
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit.theory._risk.equivalent import fixed_point
from tandemfit.theory._risk.spectra import CommonSpectra

_BINS_PER_E = 10
"""Tasks whose size and prior variances agree within a tenth are solved as one."""


@dataclass(frozen=True)
class Population:
    """A fit's tasks as G kinds with a common covariance; the task's level is one more direction."""

    spectrum: Floats
    """(d,)"""
    alpha_shared: Floats
    """(d,)"""
    alpha_task: Floats
    """(G, d)"""
    count: Floats
    """(G,)"""
    kind: Ints
    """(T,)"""

    @classmethod
    def of(
        cls, slopes: Floats, alpha_shared: float, count: Floats, variances: Floats, intercept: bool
    ) -> "Population":
        """From the spectrum of the ``slopes``, and the ``variances`` (T, 2) of slopes and level."""
        traits = np.column_stack([np.maximum(count, 1), variances])
        bins = np.round(_BINS_PER_E * np.log(np.maximum(traits, 1e-300)))
        kind = np.unique(bins, axis=0, return_inverse=True)[1].ravel()
        count, slope, level = (np.bincount(kind, trait) / np.bincount(kind) for trait in traits.T)

        # The level's column of ones is scaled like a feature, so one floor suits all penalties.
        unit = float(slopes.mean()) if len(slopes) else 1.0
        with np.errstate(divide="ignore"):
            alpha_task = np.column_stack([unit / level, np.outer(1 / slope, np.ones(len(slopes)))])
        spectrum = np.r_[unit * intercept, slopes]
        return cls(spectrum, np.r_[0, np.full(len(slopes), alpha_shared)], alpha_task, count, kind)

    def inflation(self, rows: float, tasks: float) -> Floats:
        """(T,) 1 + δ with ``rows`` times the rows in each task and ``tasks`` times the tasks."""
        spectra = CommonSpectra(self.spectrum, tasks * np.bincount(self.kind))
        state = fixed_point(spectra, rows * self.count, self.alpha_shared, self.alpha_task)
        return 1 + state.inflation[self.kind]
