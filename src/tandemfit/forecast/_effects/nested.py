"""The shared ridge on three levels: all series, kinds of series, and single series.

Eliminating the series leaves, for each kind, cross-products like those of one task. So the solver's
own step, applied three times, solves the whole exactly. Rows come divided by their noise.

Each level's prior is JJᵀ. J has a column for every coefficient, and one more for every block,
along the shared coefficients: a series may have the common pattern, only stronger or weaker.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Factors
from tandemfit._engine.priors import Covariance, whiten
from tandemfit._sources.shards import Shards
from tandemfit.forecast._ridge import FactoredSeries
from tandemfit.forecast._windows.moments import WindowMoments

SERIES, KINDS, SHARED = range(3)
_LARGEST_STEP = 100.0
_PRIOR_ROWS = 2
_UNEXPLAINED = 0.25


@dataclass(frozen=True)
class SeriesSums:
    task: Ints
    parent: Ints
    gram: Floats
    """(B, d + 2, d + 2) cross-products of the columns and both targets."""
    count: Floats
    worth: Floats
    """(B,) the share of each series' rows that counts as independent."""

    @property
    def variation(self) -> Floats:
        """(B,) the last target's mean square. The series are of size one, so less is rounding."""
        variation = self.gram[:, -1, -1] / np.maximum(self.count, 1)
        return np.where(variation > 1e-24, variation, 0)

    def pooled(self) -> tuple[Floats, float]:
        """The cross-products and rows of all as one, each series with a variation of 1."""
        weight = 1 / np.where(self.variation > 0, self.variation, np.inf)
        return np.tensordot(weight, self.gram, 1), float(self.count @ (weight > 0))


def unexplained_share(series: Shards[SeriesSums]) -> float:
    """What one fit to all leaves. Short series that agree show so that they have little noise."""
    gram, count = series.total(lambda part: part.pooled())
    _, left, spare = _least_squares(gram[None], np.array([count]))
    return float(min((left[0] + _UNEXPLAINED) / (spare[0] + 1), _UNEXPLAINED))


def _least_squares(gram: Floats, count: Floats) -> tuple[Factors, Floats, Floats]:
    """The factors, with each task's (B,) own squared error and its rows to spare."""
    squares, d = np.einsum("bqq->bq", gram[:, -2:, -2:]), gram.shape[1] - 2
    moments = WindowMoments(np.maximum(count, 1), gram[:, :d], squares)
    factors = FactoredSeries.of(np.arange(len(gram)), moments, np.ones(d)).factors
    left, rank = factors.collect(lambda block: (block.residual[:, -1], (block.eigen > 0).sum(1)))
    return factors, left, np.maximum(count - rank, 0)


@dataclass(frozen=True)
class Children:
    """Some tasks of one level, and the task above each."""

    task: Ints
    parent: Ints
    factors: Factors

    @classmethod
    def of(cls, task: Ints, parent: Ints, products: Floats) -> "Children":
        """From (B, d, d + q) features times [features, targets]."""
        batch, d, width = products.shape
        moments = WindowMoments(np.ones(batch), products, np.zeros((batch, width - d)))
        return cls(task, parent, FactoredSeries.of(task, moments, np.ones(d)).factors)

    @classmethod
    def of_series(cls, sums: SeriesSums, unexplained: float, typical: float) -> "Children":
        """The series with their rows divided by their noise.

        That is what their own least squares leave; with few rows to spare, it is the
        ``unexplained`` share of their variation. A few values may be alike by chance, so their
        variation leans on the ``typical`` one.
        """
        factors, left, spare = _least_squares(sums.gram, sums.count)
        variation = np.maximum(sums.variation, typical * (sums.count <= 2 * _PRIOR_ROWS))
        noise = (left + _PRIOR_ROWS * unexplained * variation) / (spare + _PRIOR_ROWS)
        weight = sums.worth / np.where(sums.variation > 0, noise, np.inf)
        return cls(sums.task, sums.parent, factors.reweighted(weight))

    def eliminated(self, root: Floats) -> "Eliminated":
        prior = Covariance(np.pad(root @ root.T, (1, 0)))
        rows = []
        for block in self.factors.blocks:
            white = whiten(block, prior)
            rows.append((block.tasks, np.dstack([white.design[..., 1:], white.response])))
        return Eliminated(self.task, self.parent, root, rows)


@dataclass(frozen=True)
class Eliminated:
    """Tasks as rows [W, r] with independent errors about their parent's coefficients."""

    task: Ints
    parent: Ints
    root: Floats
    """(d, f) J"""
    rows: list[tuple[Ints, Floats]]

    def sums(self, n_parents: int) -> Floats:
        """(parents, d, d + q)"""
        d = len(self.root)
        sums = np.zeros((n_parents, d, self.rows[0][1].shape[2]))
        for local, rows in self.rows:
            for parent in np.unique(self.parent[local]):
                own = rows[self.parent[local] == parent].reshape(-1, rows.shape[2])
                sums[parent] += own[:, :d].T @ own
        return sums

    def _pulls(self, above: Floats) -> Iterator[tuple[Ints, Floats, Floats]]:
        d = len(self.root)
        for local, rows in self.rows:
            left = rows[..., d:] - rows[..., :d] @ above[self.parent[local]]
            yield local, rows[..., :d], self.root.T @ (rows[..., :d].mT @ left)

    def coefficients(self, above: Floats) -> Floats:
        """(B, d, q), given the parents'."""
        coef = above[self.parent]
        for local, _, scores in self._pulls(above):
            coef[local] += self.root @ scores
        return coef

    def evidence(self, above: Floats) -> Floats:
        """(2, f) for each column of J, its squared scores and what the prior expects of them."""
        scores = sum(np.square(own[..., -1]).sum(axis=0) for _, _, own in self._pulls(above))
        designs = [rows.reshape(-1, rows.shape[2])[:, : len(self.root)] for _, rows in self.rows]
        precision = sum(design.T @ design for design in designs)
        return np.stack([scores, np.vecdot(self.root.T @ precision, self.root.T)])


@dataclass(frozen=True)
class Variances:
    """The priors of the three levels, for d columns in b blocks."""

    block: Ints
    """(d,)"""
    values: Floats
    """(3, 2b) each block's variance, then that of its strength."""
    shared: Floats
    """(d,) the pattern whose strength varies."""
    most: Floats | float = np.inf
    """(3, b) what each block's variance may be, unless the shared coefficients show more."""
    least: Floats | float = 0.0

    def root(self, level: int) -> Floats:
        own, strength = np.sqrt(self.values[level]).reshape(2, -1)
        along = np.equal.outer(self.block, np.arange(len(own))) * self.shared[:, None] * strength
        return np.hstack([np.diag(own[self.block]), along])

    def stepped(self, evidence: Floats, shared: Floats) -> "Variances":
        """MacKay's step, from (3, 2, f) evidence: a variance moves by found over expected."""
        n_blocks = self.values.shape[1] // 2
        owner = np.r_[self.block, n_blocks + np.arange(n_blocks)]
        found, expected = (evidence @ np.equal.outer(owner, np.arange(2 * n_blocks))).swapaxes(0, 1)
        # A block that the rows say nothing about keeps its variance.
        ratio = (found + 1e-6) / (expected + 1e-6)
        step = np.clip(ratio, 1 / _LARGEST_STEP, _LARGEST_STEP)
        return replace(self, values=self.values * step, shared=shared).limited()

    def limited(self) -> "Variances":
        own, strength = np.split(self.values, 2, axis=1)
        shown = np.bincount(self.block, self.shared**2) / np.bincount(self.block)
        limit = np.maximum(self.most, np.outer([0, 0, 1], shown))
        strength = np.where(np.isinf(limit), strength, np.minimum(strength, 1))
        return replace(self, values=np.c_[np.minimum(np.maximum(own, self.least), limit), strength])


@dataclass(frozen=True)
class Upper:
    """The solution above the series."""

    kinds: Floats
    """(G + 1, d, q) each kind's coefficients, then the shared ones."""
    covariance: Floats
    """(d, d) of the shared coefficients."""
    evidence: Floats
    """(2, 2, f) for the kinds' and the shared variances."""


def solve_upper(sums: Floats, variances: Variances) -> Upper:
    """From (G + 1, d, d + q) sums over each kind's series; the last are those without a kind."""
    n_kinds, d = len(sums) - 1, sums.shape[1]
    total, kinds = sums[-1:], None
    if n_kinds:
        below = Children.of(np.arange(n_kinds), np.zeros(n_kinds, np.intp), sums[:-1])
        kinds = below.eliminated(variances.root(KINDS))
        total = total + kinds.sums(1)
    one, root = np.zeros(1, np.intp), variances.root(SHARED)
    top, nothing = Children.of(one, one, total).eliminated(root), np.zeros_like(total[..., d:])
    shared, prior = top.coefficients(nothing), root @ root.T
    covariance = prior - prior @ top.sums(1)[0, :, :d] @ prior
    evidence = top.evidence(nothing)
    if kinds is None:
        return Upper(shared, covariance, np.stack([0 * evidence, evidence]))
    coef = np.concatenate([kinds.coefficients(shared), shared])
    return Upper(coef, covariance, np.stack([kinds.evidence(shared), evidence]))


def tune(series: Shards[Children], n_kinds: int, variances: Variances, steps: int) -> Variances:
    """Step the variances towards those of greatest likelihood, by the last target."""
    for _ in range(steps):
        root = variances.root(SERIES)
        eliminated = series.map(lambda part, root=root: part.eliminated(root))  # type: ignore[misc]
        upper = solve_upper(eliminated.total(lambda part: part.sums(n_kinds + 1)), variances)
        own = eliminated.total(lambda part, above=upper.kinds: part.evidence(above))  # type: ignore[misc]
        variances = variances.stepped(np.r_[own[None], upper.evidence], upper.kinds[-1, :, -1])
    return variances
