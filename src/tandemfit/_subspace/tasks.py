"""The regressions to fit, as orthogonal pseudo-rows, and their fit inside a basis."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Factors, squared_norm

TINY = 1e-150
"""Keeps 0/0 out of quotients, and still has a square."""


@dataclass(frozen=True)
class Tasks:
    """U = T q regressions on p features; number t q + j is target j of task t.

    Slopes b leave the squared error ‖targets − R b‖² + residual, where R has K orthogonal rows,
    padded with zeros. With an intercept this is the error after the best one.
    """

    owners: tuple[Ints, ...]
    roots: tuple[Floats, ...]
    """R for each block of tasks, (B, k, p). Only the blocks' own k ≤ K rows are stored."""
    eigen: Floats
    """(U, K) the squared lengths of R's rows."""
    targets: Floats
    """(U, K)"""
    residual: Floats
    """(U,)"""
    count: Floats
    """(U,) rows."""
    spare: Floats
    """(U,) the degrees of freedom behind ``residual``."""
    n_targets: int
    damping: Floats | None = None
    """(U, K) factors on the rows of ``roots``, which the other fields already hold."""

    @classmethod
    def of(cls, factors: Factors) -> "Tasks":
        intercept, q = factors.scaling.intercept, factors.n_targets
        parts = [
            (block.root, block.eigen, block.targets, block.residual)
            if intercept
            else block.through_origin
            for block in factors.blocks
        ]
        width = max(1, *(root.shape[1] for root, *_ in parts))
        eigen = np.zeros((factors.n_tasks, width))
        targets = np.zeros((factors.n_tasks, q, width))
        residual = np.zeros((factors.n_tasks, q))
        for block, (root, lengths, values, rest) in zip(factors.blocks, parts, strict=True):
            eigen[block.tasks, : root.shape[1]] = lengths
            targets[block.tasks, :, : root.shape[1]] = values.mT
            residual[block.tasks] = rest
        spare = np.maximum(factors.count - intercept - np.count_nonzero(eigen, axis=1), 0)
        return cls(
            owners=tuple(block.tasks for block in factors.blocks),
            roots=tuple(np.ascontiguousarray(root) for root, *_ in parts),
            eigen=np.repeat(eigen, q, axis=0),
            targets=targets.reshape(-1, width),
            residual=residual.ravel(),
            count=np.repeat(factors.count, q),
            spare=np.repeat(spare, q),
            n_targets=q,
        )

    def __len__(self) -> int:
        return len(self.count)

    @property
    def n_tasks(self) -> int:
        return len(self) // self.n_targets

    @property
    def n_features(self) -> int:
        return int(self.roots[0].shape[2])

    @cached_property
    def observed(self) -> Floats:
        """(U, K) 1 for a real pseudo-row and 0 for padding."""
        return (self.eigen > 0).astype(float)

    @cached_property
    def inverse_eigen(self) -> Floats:
        return np.reciprocal(self.eigen, out=np.zeros_like(self.eigen), where=self.eigen > 0)

    @cached_property
    def mean_eigen(self) -> Floats:
        """(U,) the information in a typical observed direction."""
        return self.eigen.sum(axis=1) / np.maximum(self.observed.sum(axis=1), 1)

    @cached_property
    def information(self) -> Floats:
        """(U,) the same, averaged over all directions: n_t for features of unit variance."""
        return self.eigen.sum(axis=1) / max(self.n_features, 1)

    @cached_property
    def least_ridge(self) -> Floats:
        """(U,) a ridge that only makes singular fits unique."""
        return 1e-12 * np.where(self.mean_eigen > 0, self.mean_eigen, 1)

    @cached_property
    def typical_variance(self) -> Floats:
        """(q,) the variance of the target in a typical task, or 1 if it never varies."""
        total = self.per_task(squared_norm(self.targets) + self.residual)
        variance = typical(total, self.per_task(self.spare + self.observed.sum(axis=1)))
        return np.where(variance > 0, variance, 1)

    def per_task(self, values: Floats) -> Floats:
        """Regroup (U, ...) as (T, q, ...)."""
        return values.reshape(self.n_tasks, self.n_targets, *values.shape[1:])

    @cached_property
    def _target(self) -> Ints:
        return np.arange(len(self)) % self.n_targets

    def each(self, per_target: Floats) -> Floats:
        """Repeat (q, ...) for every task, as (U, ...)."""
        return per_target.take(self._target, axis=0)

    def in_units(self, unit: Floats) -> "Tasks":
        """Divide target j by ``unit[j]``."""
        own = self.each(unit)
        return replace(self, targets=self.targets / own[:, None], residual=self.residual / own**2)

    def damped(self, slack: Floats) -> "Tasks":
        """Weight the rows for slopes that depart from the model with variance ``slack`` (U,).

        A departure adds slack · eigen to a pseudo-row's variance, in units of the noise. Without
        these weights one long row would set the fit, though it measures mostly the departure.
        """
        damping = 1 / np.sqrt(1 + slack[:, None] * self.eigen)
        eigen, targets = self.eigen * np.square(damping), self.targets * damping
        return replace(self, eigen=eigen, targets=targets, damping=damping)

    def _damp(self, values: Floats, power: int = 1) -> Floats:
        if self.damping is None:
            return values
        factor = self.damping if power == 1 else self.damping**power
        return values * (factor if values.ndim == 2 else factor[:, None])

    def project(self, basis: Floats) -> Floats:
        """R A, (U, K, r), for one matrix A (p, r)."""
        result = np.zeros((self.n_tasks, self.eigen.shape[1], basis.shape[1]))
        for owner, root in zip(self.owners, self.roots, strict=True):
            b, k, p = root.shape
            result[owner, :k] = (root.reshape(b * k, p) @ basis).reshape(b, k, basis.shape[1])
        result = result if self.n_targets == 1 else np.repeat(result, self.n_targets, axis=0)
        return self._damp(result.mT).mT

    def fitted(self, slopes: Floats) -> Floats:
        """R b, (U, K), for slopes (U, p)."""
        grouped, result = self.per_task(slopes), self.per_task(np.zeros_like(self.eigen))
        for owner, root in zip(self.owners, self.roots, strict=True):
            result[owner, :, : root.shape[1]] = grouped[owner] @ root.mT
        return self._damp(result.reshape(self.eigen.shape))

    def back(self, values: Floats) -> Floats:
        """Rᵀ v, (U, p) or (U, c, p), for values (U, K) or (U, c, K)."""
        grouped = self._damp(values).reshape(self.n_tasks, -1, values.shape[-1])
        result = np.empty((*grouped.shape[:2], self.n_features))
        for owner, root in zip(self.owners, self.roots, strict=True):
            result[owner] = grouped[owner, :, : root.shape[1]] @ root
        return result.reshape(*values.shape[:-1], self.n_features)

    def gram(self, weights: Floats) -> Floats:
        """Σ Rᵀ diag(weights) R, (p, p), for weights (U, K)."""
        lengths = np.sqrt(self.per_task(self._damp(weights, 2)).sum(axis=1))
        total = np.zeros((self.n_features, self.n_features))
        for owner, root in zip(self.owners, self.roots, strict=True):
            b, k, p = root.shape
            rows = (root * lengths[owner, :k, None]).reshape(b * k, p)
            total += rows.T @ rows
        return total

    def row_lengths(self, transform: Floats) -> Floats:
        """The squared lengths (U, K) of the rows of R W, one block at a time."""
        result = np.zeros((self.n_tasks, self.eigen.shape[1]))
        for owner, root in zip(self.owners, self.roots, strict=True):
            b, k, p = root.shape
            result[owner, :k] = squared_norm(root.reshape(b * k, p) @ transform).reshape(b, k)
        return self._damp(np.repeat(result, self.n_targets, axis=0), 2)

    def own_fits(self) -> Floats:
        """Each regression's least-squares slopes of least norm, (U, p)."""
        return self.back(self.targets * self.inverse_eigen)


def typical(squares: Floats, rows: Floats) -> Floats:
    """(q,) the median over tasks of ``squares / rows``, both (T, q), where that is not 0."""
    ratios = np.sort(squares / np.where(rows > 0, rows, np.inf), axis=0)
    zeros = np.count_nonzero(ratios <= 0, axis=0)
    return ratios[(len(ratios) - 1 + zeros) // 2, np.arange(ratios.shape[1])]


def apply(matrices: Floats, vectors: Floats) -> Floats:
    """Batched matrix times vector: (U, a, b) and (U, b) give (U, a)."""
    return (matrices @ vectors[..., None])[..., 0]


@dataclass(frozen=True)
class InsideFit:
    """Each regression's ridge fit among the slopes A θ."""

    theta: Floats
    """(U, r)"""
    errors: Floats
    """(U, K) targets − R A θ."""
    freedom: Floats
    """(U, K) one minus each pseudo-row's leverage: the share of its noise left in ``errors``."""
    hat: Floats
    """(U, r, r) the derivative of the fitted θ by the true one."""


def fit_inside(tasks: Tasks, basis: Floats, ridge: Floats, mean: Floats) -> InsideFit:
    """Minimise ‖targets − R A θ‖² + ridge ‖A θ − mean‖², for A (p, r), ridge (U,), mean (q, p)."""
    design = tasks.project(basis)
    prior = tasks.each(mean @ basis)
    shift = ridge[:, None, None] * np.eye(basis.shape[1])
    smoother = np.linalg.inv(design.mT @ design + shift) @ design.mT
    theta = prior + apply(smoother, tasks.targets - apply(design, prior))
    freedom = np.maximum(tasks.observed - np.einsum("ukr,urk->uk", design, smoother), 0)
    return InsideFit(theta, tasks.targets - apply(design, theta), freedom, smoother @ design)


def principal_axes(matrix: Floats, floor: float = 1e-10) -> tuple[Floats, Floats]:
    """The roots of a symmetric matrix's eigenvalues above ``floor`` of the top, and their axes."""
    eigen, vectors = np.linalg.eigh(matrix)
    kept = eigen > floor * max(eigen.max(initial=0), TINY)
    return np.sqrt(eigen[kept]), vectors[:, kept]
