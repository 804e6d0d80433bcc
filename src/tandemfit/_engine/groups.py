"""Many ``share_within`` groups as one problem, in which each has its own shared part.

Sums over the tasks are kept apart by group, and the solver runs on the stack of them. Whatever
reads a solution through ``Shared.at`` then works on all the groups at once.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.priors import Isotropic, Prior, whiten
from tandemfit._engine.reduced import Reduced, Shared
from tandemfit._engine.solver import Solution, reduce
from tandemfit._engine.statistics import sum_by


@dataclass(frozen=True)
class GroupedFactors(Factors):
    """Tasks in G groups. Their features are standardised within each, and have intercepts."""

    groups: Ints
    """(T,) each task's group; -1 for a task that is in no block."""

    @classmethod
    def of(cls, factors: Factors, groups: Ints) -> "GroupedFactors":
        return cls(factors.blocks, factors.scaling, factors.count, groups)

    @cached_property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def span(self) -> None:
        return None

    @property
    def _sampled(self) -> None:
        return None

    @cached_property
    def sizes(self) -> Floats:
        """(3, G) each group's rows, its tasks that have any, and its mean squared feature."""
        rows, tasks, weight, energy = self.total(_sizes, self.groups, self.n_groups)[0].T
        return np.array([rows, tasks, np.where(energy, energy / weight / self.n_features, 1)])

    def dof(self, prior: Prior) -> Floats:
        """(G,) the rows less the unpenalised intercepts."""
        return np.maximum(self.sizes[0] - (self.sizes[1] if prior.flat else 1), 0)

    def only(self, kept: Bools) -> "GroupedFactors":
        """Those groups, renumbered. The tasks keep their numbers."""
        groups = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[self.groups]
        blocks = (block.take(np.flatnonzero(groups[block.tasks] >= 0)) for block in self.blocks)
        held = tuple(block for block in blocks if len(block.tasks))
        return replace(self, blocks=held, groups=groups)


def _sizes(block: Block, groups: Ints, n_groups: int) -> tuple[Floats]:
    energy = squared_norm(block.design[..., 1:]).sum(axis=1)
    terms = np.column_stack([block.count, block.count > 0, block.weight, energy])
    return (sum_by(groups[block.tasks], terms, n_groups),)


@dataclass(frozen=True)
class GroupedShared(Shared):
    """``coef`` and ``spread`` have a first axis of groups; ``noise`` is the groups' mean."""

    groups: Ints
    variances: Floats
    """(G,)"""
    noises: Floats
    """(G, q)"""
    given: float | None
    """The penalty, unless each group chose its own."""

    @property
    def alpha(self) -> Any:
        """A fold must choose again what a group's few rows have chosen."""
        return self.given

    def at(self, tasks: Ints) -> Shared:
        own = self.groups[tasks]
        return Shared(self.coef[own], self.spread[own], 0.0, self.noises[own, None])

    def each(self, unit: Floats) -> list[Shared]:
        """Every group's own, for targets that are ``unit`` (G, q) times as large."""
        own = self.coef * unit[:, None], self.spread, self.variances.tolist(), self.noises * unit**2
        return [
            Shared(coef, spread if variance else spread[:, :1], variance, noise)
            for coef, spread, variance, noise in zip(*own, strict=True)
        ]


class GroupProblems(NamedTuple):
    stack: Reduced
    groups: Ints

    @classmethod
    def of(cls, factors: GroupedFactors, prior: Prior, share_slopes: bool) -> "GroupProblems":
        d = factors.n_features
        sums = factors.total(_sums, prior, 1 + d * share_slopes, factors.groups, factors.n_groups)
        basis, sizes = None if share_slopes else np.zeros((d, 0)), factors.sizes
        stack = Reduced.of(factors.scaling, basis, sums, factors.dof(prior), sizes[2])
        return cls(stack, factors.groups)

    def solved(self, alpha_shared: float | None) -> tuple[GroupedShared, Floats]:
        """The shared parts, and each group's deviance (G,)."""
        pooled = self.stack.diagonalised()
        variances, deviances = pooled.choose(alpha_shared).T
        coef, spread, noises = self.stack.posterior(*pooled.roots(variances[:, None]))
        own = self.groups, variances, noises, alpha_shared
        return GroupedShared(coef, spread, 0.0, noises.mean(axis=0), *own), deviances

    def scored(self, alpha_shared: float | None, near: float = 0.0) -> tuple[Shared, float]:
        shared, deviances = self.solved(alpha_shared)
        return shared, float(deviances.sum())

    def shared(self, alpha_shared: float | None, near: float = 0.0) -> Shared:
        return self.solved(alpha_shared)[0]


reduce.register(GroupedFactors, GroupProblems.of)


def _sums(block: Block, prior: Prior, m: int, groups: Ints, n_groups: int) -> tuple[Floats, ...]:
    """What ``Reduced.of`` takes, for the first ``m`` columns."""
    white, own = whiten(block, prior), groups[block.tasks]
    rows = np.concatenate([white.design[..., :m], white.response], axis=2)
    products = sum_by(own, np.ascontiguousarray(rows.mT) @ rows, n_groups)
    unexplained = sum_by(own, block.residual, n_groups)
    total = unexplained + sum_by(own, squared_norm(block.response.mT), n_groups)
    logdet = sum_by(own, -2 * np.log(white.pivots).sum(axis=1), n_groups)
    energy = unexplained + products.diagonal(0, 1, 2)[:, m:]
    return products[:, :m, :m], products[:, :m, m:], energy, total, logdet


def each_solution(solution: Solution, members: list[slice], unit: Floats) -> list[Solution]:
    """Every group's own, from the run of tasks that are its ``members``."""
    prior, shared = solution.prior, solution.shared
    assert isinstance(shared, GroupedShared)
    priors = [prior] * len(members)
    if isinstance(prior, GroupedIsotropic):
        slopes, intercepts = prior.variances.T.tolist()
        given = [prior.given[own] for own in members] if prior.given is not None else slopes
        priors = [*map(Isotropic, given, intercepts)]
    return [*map(Solution, priors, shared.each(unit))]


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedIsotropic(Isotropic):
    """Each task has its group's two variances."""

    variances: Floats
    """(G, 2)"""
    given: Floats | None
    """(T,) the slopes' variances, where the user gave each task its own."""

    @classmethod
    def of(cls, variances: Floats, groups: Ints, given: Floats | None) -> "GroupedIsotropic":
        slope, intercept = variances[groups].T
        return cls(slope if given is None else given, intercept, variances=variances, given=given)
