"""One Gaussian model of tasks' lines, levels' intercepts and shared curves, with its variances.

    y = lines (b + v_task) + curves c + Σ_g u_g[level] + noise

Every coefficient but the shared intercept has a normal prior of mean zero.
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._terms.design import Design


@dataclass(frozen=True)
class Variances:
    """Prior variances, in units of the noise."""

    own: Floats
    """(p,) of a task's deviations."""
    shared: Floats
    """(1 + blocks,) of the shared slopes, then of each block of curves."""
    levels: Floats
    """(G,)"""

    @classmethod
    def guess(cls, design: Design) -> "Variances":
        sizes = np.bincount(design.blocks)
        curves = 2 / (sizes * len(sizes))
        own = np.append(0.3, np.full(design.n_own, 0.1 / design.n_own))[: design.n_own]
        shared = np.append(1 / design.lines.shape[1], curves)
        return cls(own, shared, np.full(len(design.n_levels), 0.3))

    def penalties(self, design: Design) -> tuple[Floats, Floats]:
        """On the shared coefficients (width,), and on the levels (L,)."""
        shared = np.append(0, 1 / self.shared[design.shared_block])
        return shared, np.repeat(1 / self.levels, design.n_levels)

    @property
    def flat(self) -> Floats:
        return np.concatenate([self.own, self.shared, self.levels])

    def like(self, flat: Floats) -> "Variances":
        return Variances(*np.split(flat, np.cumsum([len(self.own), len(self.shared)])))


@dataclass(frozen=True)
class Joint:
    """A fit to one target. Posterior variances are in units of the noise."""

    variances: Variances
    noise: float
    shared: Floats
    """(width,) of the lines' columns, then of the curves'."""
    own: Floats
    """(T, p) the tasks' deviations."""
    effects: Floats
    """(L,) the levels' intercepts, one grouping after another."""
    spread: Floats
    """(width, width) upper triangular: given the levels, ``shared`` has the covariance S Sᵀ."""
    effect_variance: Floats
    """(L,) exact in a grouping of few levels. In the others, its sum is."""
    dof: float
    """The degrees of freedom in use; NaN if the variances were not tuned."""
    information: Floats | None
    """(L,) the precision that each level's rows give it beside their tasks."""
    inflation: float = 1.0
    """The penalised squares over the residuals' own: about a new row's error over the noise."""
    n_tuned: float = 0.0
    """The variances that were tuned, each counted by how much it has to say."""
    borrowed_dof: float = 0.0
    """Those of the coefficients that it took from a fit to more rows."""

    def curves_dof(self, design: Design) -> float:
        """The degrees of freedom of the curves that ``design.of_tasks`` lacks."""
        first = design.of_tasks.width
        penalty = self.variances.penalties(design)[0][first:]
        return float(np.sum(1 - penalty * np.square(self.spread[first:]).sum(axis=1)))

    def coef(self, design: Design) -> Floats:
        """(T, 1 + d) each task's line."""
        size = design.lines.shape[1]
        coef = np.tile(self.shared[:size], (len(self.own), 1))
        coef[:, : self.own.shape[1]] += self.own[:, :size]
        return coef

    def lines(self, design: Design) -> Floats:
        """(n,)"""
        size = design.lines.shape[1]
        own = self.own[:, :size].take(design.task, axis=0)
        return (
            np.einsum("np,np->n", design.lines[:, : design.n_own], own)
            + design.lines @ self.shared[:size]
        )

    def curves(self, design: Design) -> Floats:
        """(n,) the shared ones, and the tasks' bends of them."""
        return design.curves @ self.shared[design.lines.shape[1] :] + self.bends(design)

    def bends(self, design: Design) -> Floats:
        """(n,) the tasks' deviations from the shared curves."""
        own = self.own[:, design.lines.shape[1] :].take(design.task, axis=0)
        return np.einsum("np,np->n", design.own_curves, own)

    def terms(self, design: Design) -> Floats:
        """(n,) the curves and the levels' intercepts."""
        return self.curves(design) + design.of_levels(self.effects).sum(axis=0)

    def predict(self, design: Design) -> Floats:
        return self.lines(design) + self.terms(design)
