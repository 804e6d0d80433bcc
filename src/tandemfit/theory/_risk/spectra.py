"""The tasks' feature covariances, diagonalised once for all penalties and sample sizes.

The risk formulas work on (T, d) arrays in each task's own eigenbasis. The two classes here carry
those arrays to and from the d × d matrices in which tasks meet. With a common covariance these
matrices are all diagonal, and are held as vectors.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.priors import Isotropic
from tandemfit._engine.reduced import SMALLEST_PENALTY
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import solve
from tandemfit._engine.statistics import Statistics
from tandemfit._engine.whitened import right_multiply
from tandemfit._limits import require_memory
from tandemfit.theory._risk.design import Design


@dataclass(frozen=True)
class TaskSpectra:
    """A covariance for each task. A step costs T d³."""

    factors: Factors
    """Tasks whose gram matrices are the covariances."""
    eigen: Floats
    """(T, d)"""
    axes: Floats
    """(T, d, d) the eigenvectors as rows; zero where the eigenvalue is."""

    @classmethod
    def of(cls, covariance: Floats) -> "TaskSpectra":
        n_tasks, d, _ = covariance.shape
        require_memory(8 * covariance.nbytes, "a covariance for each task", "Give a common one.")
        products = np.pad(covariance, ((0, 0), (0, 0), (0, 1)))
        moments = np.ones(n_tasks), np.zeros((n_tasks, d + 1)), products, np.zeros((n_tasks, 1))
        factors = factorize(Statistics.from_moments(*moments), Scaling.identity(d, 1))
        return cls(factors, *factors.collect(_directions))

    @property
    def copies(self) -> Floats:
        return np.ones(len(self.eigen))

    @cached_property
    def smallest_penalty(self) -> float:
        return SMALLEST_PENALTY * (float(self.eigen.mean(axis=1).max()) or 1.0)

    def shared_root(self, effective: Floats, variance: Floats, alpha_shared: Floats) -> Floats:
        """J with JJᵀ = S⁻¹, from the solver with m_t Σ_t as the gram matrices."""
        prior = Isotropic(variance[:, 0])
        solution = solve(self.factors.reweighted(effective), prior, float(alpha_shared))
        return solution.shared.spread[1:]

    def whiten(self, root: Floats, values: Floats) -> tuple[Floats, Floats]:
        """The diagonal of S⁻¹ in each basis, and each Jᵀ U_t diag(values_t) U_tᵀ J, flattened."""
        axes = right_multiply(self.axes, root)
        diagonal = squared_norm(axes)
        axes *= np.sqrt(values)[:, :, None]
        return diagonal, (axes.mT @ axes).reshape(len(axes), -1)

    def to_tasks(self, coef: Floats) -> Floats:
        """(T, d, q) in the tasks' bases, from (d, q) or (T, d, q)."""
        return self.axes @ coef

    def solve_shared(self, root: Floats, vectors: Floats) -> Floats:
        """S⁻¹ Σ_t U_t vectors_t, (d, q)."""
        return root @ (root.T @ np.tensordot(self.axes, vectors, ((0, 1), (0, 1))))

    def combine(self, values: Floats) -> Floats:
        """Σ_t U_t diag(values_t) U_tᵀ."""
        return np.tensordot(self.axes * values[:, :, None], self.axes, ((0, 1), (0, 1)))

    def project(self, matrix: Floats) -> Floats:
        """(T, d) the diagonals of U_tᵀ matrix U_t."""
        return np.vecdot(right_multiply(self.axes, matrix), self.axes)

    def inverse(self, root: Floats) -> Floats:
        return root @ root.T

    def product(self, first: Floats, second: Floats, third: Floats) -> Floats:
        return first @ second @ third

    def trace(self, matrix: Floats) -> float:
        return float(np.trace(matrix))


def _directions(block: Block) -> tuple[Floats, Floats]:
    _, k, d = block.root.shape
    axes = block.root * np.sqrt(block.inverse_eigen)[:, :, None]
    return np.pad(block.eigen, ((0, 0), (0, d - k))), np.pad(axes, ((0, 0), (0, d - k), (0, 0)))


@dataclass(frozen=True)
class CommonSpectra:
    """One covariance for all; the methods are `TaskSpectra`'s. A step costs T d min(T, d)."""

    values: Floats
    """(d,) eigenvalues."""
    copies: Floats
    """(T,) how many identical tasks each one stands for."""
    axes: Floats | None = None
    """(d, d) the eigenvectors as rows; ``None`` is the identity."""

    @property
    def eigen(self) -> Floats:
        return np.broadcast_to(self.values, (len(self.copies), len(self.values)))

    @cached_property
    def smallest_penalty(self) -> float:
        return SMALLEST_PENALTY * (float(self.values.mean()) or 1.0)

    def shared_root(self, effective: Floats, variance: Floats, alpha_shared: Floats) -> Floats:
        gram = effective[:, None] * self.values
        return (alpha_shared + self.combine(gram / (1 + variance * gram))) ** -0.5

    def whiten(self, root: Floats, values: Floats) -> tuple[Floats, Floats]:
        return root**2, values * root**2

    def to_tasks(self, coef: Floats) -> Floats:
        if self.axes is None or coef.ndim == 2:  # the shared part never leaves the eigenbasis
            return coef
        return right_multiply(coef.mT, self.axes.T).mT

    def solve_shared(self, root: Floats, vectors: Floats) -> Floats:
        return root[:, None] ** 2 * np.tensordot(self.copies, vectors, 1)

    def combine(self, values: Floats) -> Floats:
        return self.copies @ values

    def project(self, matrix: Floats) -> Floats:
        return matrix

    def inverse(self, root: Floats) -> Floats:
        return root**2

    def product(self, first: Floats, second: Floats, third: Floats) -> Floats:
        return first * second * third

    def trace(self, matrix: Floats) -> float:
        return float(matrix.sum())


Spectra = TaskSpectra | CommonSpectra


def spectra_of(design: Design) -> Spectra:
    n_tasks, d, _ = design.coef.shape
    if design.covariance is None:
        return CommonSpectra(np.ones(d), np.ones(n_tasks))
    if design.covariance.ndim == 3:
        return TaskSpectra.of(design.covariance)
    one = TaskSpectra.of(design.covariance[None])
    return CommonSpectra(one.eigen[0], np.ones(n_tasks), one.axes[0])
