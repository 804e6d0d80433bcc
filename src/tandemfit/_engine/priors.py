"""Priors on the tasks' deviations, and the whitening that each implies.

A task's coefficients are the shared ones plus a deviation of covariance σ²Ω, so Ω is the inverse
of its penalty matrix. Given the shared part, its pseudo-rows Z have errors of covariance
σ²(I + ZΩZᵀ) = σ²LLᵀ. Multiplying by L⁻¹ eliminates the task: what is left is one ordinary ridge
problem in the shared coefficients. An infinite penalty is a variance of 0, and needs no care.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from sys import getsizeof
from typing import Protocol

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.whitened import (
    Arrow,
    SparseArrow,
    Triangle,
    Whitened,
    inverse_factors,
    right_multiply,
)

SMALLEST_INTERCEPT_PENALTY = 1e-12
_KEPT_ARROWS, _KEPT_TRIANGLES = 2_000_000, 8_000_000
"""Bytes of factors below which their whitening is worth keeping beyond its first use."""
_BEYOND_CACHE = 16_000_000
"""Bytes of factors above which an isotropic whitening is quicker to redo than to fetch."""


class Prior(Protocol):
    """Ω for every task, the intercept first."""

    @property
    def flat(self) -> bool:
        """Whether the tasks' intercepts are unpenalised."""

    def whiten(self, block: Block) -> Whitened: ...

    def times(self, vectors: Floats, tasks: Ints) -> Floats:
        """Ω_t v for vectors (B, c, 1 + d) of the ``tasks`` (B,)."""

    def typical(self) -> "Prior":
        """The prior of a new task."""

    def among(self, place: Ints, n_tasks: int) -> "Prior":
        """With task t moved to ``place[t]``, among new tasks."""

    def isotropic(self) -> "Isotropic":
        """The nearest prior with one variance for all slopes."""

    def covariance(self, size: int) -> "Covariance":
        """A new task's prior, written out for its ``size`` coefficients."""


@dataclass(frozen=True, eq=False)
class Isotropic:
    """One variance for all slopes and one for the intercept; each a number or (T,)."""

    slope: float | Floats
    intercept: float | Floats = 0.0

    @property
    def flat(self) -> bool:
        first = self.intercept.flat[0] if isinstance(self.intercept, np.ndarray) else self.intercept
        return bool(first >= 1 / SMALLEST_INTERCEPT_PENALTY)

    def of_tasks(self, tasks: Ints) -> Floats:
        """(2, B) the slope and the intercept variances."""
        result = np.empty((2, len(tasks)))
        for row, given in enumerate((self.slope, self.intercept)):
            result[row] = given[tasks] if isinstance(given, np.ndarray) and given.ndim else given
        return result

    def typical(self) -> "Isotropic":
        slope, intercept = (np.median(v) if np.ndim(v) else v for v in (self.slope, self.intercept))
        return Isotropic(float(slope), float(intercept))

    def among(self, place: Ints, n_tasks: int) -> "Isotropic":
        if not np.ndim(self.slope):
            return self
        slope = np.full(n_tasks, self.typical().slope)
        slope[place] = self.slope
        return Isotropic(slope, self.intercept)

    def isotropic(self) -> "Isotropic":
        return self

    def covariance(self, size: int) -> "Covariance":
        typical = self.typical()
        return Covariance(np.append(typical.intercept, np.full(size - 1, typical.slope)))

    def times(self, vectors: Floats, tasks: Ints) -> Floats:
        return _scale_parts(vectors, *self.of_tasks(tasks))

    def whiten(self, block: Block) -> Arrow:
        variances = self.of_tasks(block.tasks)
        kind = Arrow if block.support is None else SparseArrow
        return kind(block, variances if block.freedom is None else variances + block.freedom.T)


@dataclass(frozen=True, eq=False)
class Covariance:
    """Any covariance (1 + d, 1 + d), or its diagonal (1 + d,); the intercept comes first."""

    matrix: Floats

    @classmethod
    def of_root(cls, root: Floats) -> "Covariance":
        result = cls(root @ root.T)
        vars(result)["root"] = root
        return result

    @property
    def flat(self) -> bool:
        return bool(self.matrix.flat[0] >= 1 / SMALLEST_INTERCEPT_PENALTY)

    @cached_property
    def root(self) -> Floats:
        """J (1 + d, 1 + d) with JJᵀ = Ω, or its diagonal."""
        if self.matrix.ndim == 1:
            return np.sqrt(self.matrix)
        # Working on the correlations keeps the digits of variances that differ by many orders.
        spread = np.sqrt(np.diagonal(self.matrix))
        safe = np.where(spread > 0, spread, 1)
        eigen, vectors = np.linalg.eigh(self.matrix / np.outer(safe, safe))
        return spread[:, None] * vectors * np.sqrt(np.maximum(eigen, 0))

    def times(self, vectors: Floats, tasks: Ints) -> Floats:
        return _apply(vectors, self.matrix)

    def typical(self) -> "Covariance":
        return self

    def among(self, place: Ints, n_tasks: int) -> "Covariance":
        return self

    def isotropic(self) -> Isotropic:
        variances = self.matrix if self.matrix.ndim == 1 else np.diagonal(self.matrix)
        return Isotropic(float(variances[1:].sum() / max(len(variances) - 1, 1)), variances[0])

    def covariance(self, size: int) -> "Covariance":
        return self

    def root_times(self, vectors: Floats) -> Floats:
        """Jᵀv for vectors (B, c, 1 + d)."""
        return _apply(vectors, self.root)

    def whiten(self, block: Block) -> Triangle:
        if self.root.ndim == 1:
            inverse = inverse_factors(block.design, self.root)
        else:
            inverse = inverse_factors(self.root_times(block.design))
        if block.freedom is not None:
            odd = block.freedom.any(axis=1)
            freed = _scale_parts(block.design[odd], *np.sqrt(block.freedom[odd]).T)
            loaded = np.concatenate([self.root_times(block.design[odd]), freed], axis=2)
            inverse[odd] = inverse_factors(loaded)
        return Triangle(block, inverse)


class _WhitenedBlock(Block):
    """A block beside its whitening under one prior."""

    prior: Prior
    white: Whitened

    @classmethod
    def of(cls, prior: Prior, block: Block) -> Block:
        white, result = whiten(block, prior), object.__new__(cls)
        vars(result).update(vars(block), prior=prior, white=white)
        return result


def keeps_whitening(factors: Factors, prior: Prior) -> bool:
    return getsizeof(factors) < (_KEPT_ARROWS if isinstance(prior, Isotropic) else _KEPT_TRIANGLES)


def whitened_under(factors: Factors, prior: Prior) -> Factors:
    """The tasks with their whitening attached, for a value and its gradient to share.

    Small factors remember their latest, since a fit is read right after it is tuned.
    """
    if isinstance(prior, Isotropic) and getsizeof(factors) > _BEYOND_CACHE:
        return factors
    latest, white = vars(factors).pop("_latest", (None, None))
    if latest is not prior:
        white = factors.with_blocks(partial(_WhitenedBlock.of, prior))
    if white is not factors and keeps_whitening(factors, prior):
        vars(factors)["_latest"] = prior, white
    return white


def whiten(block: Block, prior: Prior) -> Whitened:
    """The block whitened under ``prior``."""
    attached = vars(block)
    return attached["white"] if attached.get("prior") is prior else prior.whiten(block)


def prior_times(
    block: Block, prior: Prior, vectors: Floats, local: Ints | slice = slice(None)
) -> Floats:
    """Ω_t v for vectors (B, c, 1 + d) of the block's tasks, or of those at ``local``."""
    result = prior.times(vectors, block.tasks[local])
    if block.freedom is not None:
        result += _scale_parts(vectors, *block.freedom[local].T)
    return result


def prior_variance(prior: Prior, vectors: Floats) -> Floats:
    """vᵀΩv (n,) for vectors (n, 1 + d) of a task that the prior does not know."""
    loaded = prior.typical().times(vectors[None], np.zeros(1, np.intp))[0]
    return np.einsum("nm,nm->n", vectors, loaded)


def _scale_parts(vectors: Floats, slope: Floats, intercept: Floats) -> Floats:
    result = vectors * slope[:, None, None]
    result[..., 0] = vectors[..., 0] * intercept[:, None]
    return result


def _apply(vectors: Floats, matrix: Floats) -> Floats:
    return vectors * matrix if matrix.ndim == 1 else right_multiply(vectors, matrix)
