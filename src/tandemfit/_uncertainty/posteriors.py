"""The Gaussian posteriors of many groups side by side, so that thousands cost as much as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import cast

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Block, squared_norm
from tandemfit._engine.priors import Covariance, Prior
from tandemfit._engine.reduced import Shared
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import sum_by
from tandemfit._engine.whitened import Triangle, inverse_factors, right_multiply
from tandemfit._uncertainty.units import Units, of_groups


def is_partial(shared: Shared) -> bool:
    """Whether some directions lie outside all rows, and so outside ``spread``."""
    return bool(shared.variance) and shared.spread.shape[1] < shared.spread.shape[0]


def is_full(prior: Prior) -> bool:
    return isinstance(prior, Covariance) and prior.matrix.ndim == 2


def typical_variances(prior: Prior, size: int) -> Floats:
    """(size,) the diagonal of a new task's prior."""
    matrix = prior.covariance(size).matrix
    return matrix if matrix.ndim == 1 else matrix.diagonal()


def times(vectors: Floats, matrices: Floats) -> Floats:
    """(B, c, m) times one matrix (1, m, r), or one for each; (·, m) stands for diagonal ones."""
    if matrices.ndim == 2:
        return vectors * matrices[:, None]
    return right_multiply(vectors, matrices[0] if len(matrices) == 1 else matrices)


def products_by(group: Ints, n_groups: int, left: Floats, right: Floats) -> Floats:
    """(G, m, c) Σ leftᵀ right over the tasks (B, K, ·) of each group."""
    if n_groups > 1:
        return sum_by(group, left.mT @ right, n_groups)
    n = left.shape[0] * left.shape[1]
    return (left.reshape(n, left.shape[2]).T @ right.reshape(n, right.shape[2]))[None]


@dataclass(frozen=True)
class SharedErrors:
    """Each group's S⁻¹ = root diag(signs) rootᵀ + diag(outside)."""

    root: Floats
    """(G, 1 + d, r)"""
    signs: Floats
    """(r,)"""
    outside: Floats
    """(1 + d,) the prior variances, where ``root`` spans only the directions that rows have."""

    @classmethod
    def of(cls, shareds: Sequence[Shared]) -> "SharedErrors":
        """One that ``is_partial`` comes alone."""
        first, outside = shareds[0], np.zeros(len(shareds[0].spread))
        if is_partial(first):
            axes = first.spread[:, 1:] * (np.arange(len(outside)) > 0)[:, None]
            axes *= np.sqrt(first.variance / squared_norm(axes.T))
            outside[1:] = first.variance
            signs = np.repeat([1.0, -1.0], [first.spread.shape[1], axes.shape[1]])
            return cls(np.hstack([first.spread, axes])[None], signs, outside)
        root = np.zeros((len(shareds), len(outside), max(s.spread.shape[1] for s in shareds)))
        for padded, shared in zip(root, shareds, strict=True):
            padded[:, : shared.spread.shape[1]] = shared.spread
        return cls(root, np.ones(root.shape[2]), outside)

    def at(self, group: Ints) -> "SharedErrors":
        return SharedErrors(of_groups(self.root, group), self.signs, self.outside)

    def times(self, vectors: Floats) -> Floats:
        """S⁻¹v for vectors (G, c, 1 + d)."""
        result = times(times(vectors, self.root) * self.signs, self.root.mT)
        return result + vectors * self.outside if self.outside.any() else result

    def variance_of(self, vectors: Floats) -> Floats:
        """vᵀS⁻¹v (G, c)."""
        within = np.square(times(vectors, self.root)) @ self.signs
        return np.maximum(within + np.square(vectors) @ self.outside, 0)

    def reported(self, units: Units) -> Floats:
        """(G, 1 + d) the variances of the reported coefficients."""
        within = self.signs @ np.square(units.changes(self.root.mT))
        return np.maximum(within + units.variances(self.outside[None]), 0)


@dataclass(frozen=True)
class _TaskPriors:
    """Each task's diagonal (T, 1 + d) plus its group's full prior, as whitening reads one."""

    variances: Floats
    roots: Floats | None
    groups: Ints

    def times(self, vectors: Floats, tasks: Ints) -> Floats:
        result = vectors * self.variances[tasks, None]
        if self.roots is None:
            return result
        root = self.roots[self.groups[tasks]]
        return result + vectors @ root @ root.mT

    def whiten(self, block: Block) -> Triangle:
        variances = self.variances[block.tasks]
        if block.freedom is not None:
            variances = variances + block.freedom[:, (np.arange(variances.shape[1]) == 0) * 1]
        loaded = block.design * np.sqrt(variances)[:, None]
        if self.roots is not None:
            full = block.design @ self.roots[self.groups[block.tasks]]
            loaded = np.concatenate([loaded, full], axis=2)
        return Triangle(block, inverse_factors(loaded))


@dataclass(frozen=True)
class Posteriors:
    """Of G groups, whose T tasks are numbered on from one to the next."""

    solutions: Sequence[Solution]
    """Several only if no shared part ``is_partial``."""
    groups: Ints
    """(T,) ascending."""
    units: Units

    @property
    def n_groups(self) -> int:
        return len(self.solutions)

    @cached_property
    def typical(self) -> Floats:
        """(G, 1 + d) ``typical_variances``."""
        size = 1 + self.units.gain.shape[1]
        return np.array([typical_variances(own.prior, size) for own in self.solutions])

    @cached_property
    def parted(self) -> tuple[Floats, Floats | None]:
        """A new task's priors: the diagonal ones (G, 1 + d), and roots (G, 1 + d, 1 + d) of any
        full ones. A group has zeros in the other."""
        full, size = np.array([is_full(own.prior) for own in self.solutions]), self.coef.shape[1]
        if not full.any():
            return self.typical, None
        roots = np.zeros((self.n_groups, size, size))
        roots[full] = [own.prior.covariance(size).root for own in compress(self.solutions, full)]
        return self.typical * ~full[:, None], roots

    @cached_property
    def prior(self) -> Prior:
        """Every task's."""
        if self.n_groups == 1:
            return self.solutions[0].prior
        variances = self.parted[0][self.groups]
        for solution, start in zip(self.solutions, self.starts.tolist(), strict=True):
            if isinstance(slope := getattr(solution.prior, "slope", 0.0), np.ndarray):
                variances[start : start + np.size(slope), 1:] = np.reshape(slope, (-1, 1))
        return cast(Prior, _TaskPriors(variances, self.parted[1], self.groups))

    @cached_property
    def starts(self) -> Ints:
        """(G,) each group's first task."""
        return np.searchsorted(self.groups, np.arange(self.n_groups))

    @cached_property
    def errors(self) -> SharedErrors:
        return SharedErrors.of([own.shared for own in self.solutions])

    @cached_property
    def coef(self) -> Floats:
        """(G, 1 + d, q) the shared ones."""
        return np.array([own.shared.coef for own in self.solutions])

    @cached_property
    def noise(self) -> Floats:
        """(G, q)"""
        return np.array([own.shared.noise for own in self.solutions])

    def with_solutions(self, solutions: Sequence[Solution]) -> "Posteriors":
        """With other shared errors under the same priors."""
        result = Posteriors(solutions, self.groups, self.units)
        vars(result).update(typical=self.typical, parted=self.parted, prior=self.prior)
        return result

    def prior_variances(self) -> Floats:
        """(G, 1 + d) of a new task's reported coefficients."""
        diagonal, roots = self.parted
        full = 0 if roots is None else squared_norm(self.units.changes(roots.mT).mT)
        return self.units.variances(diagonal) + full

    def sums(self, values: Floats, weight: Floats | None = None) -> Floats:
        """(G, ...) of the tasks' ``values`` (T, ...)."""
        return sum_by(self.groups, values * 1.0, self.n_groups, weight)

    def means(self, values: Floats, weight: Floats) -> Floats:
        """The same over the sums of the weights; 0 where there is none."""
        total = self.sums(weight).reshape(-1, *[1] * (values.ndim - 1))
        return self.sums(values, weight * 1.0) / np.where(total > 0, total, 1)
