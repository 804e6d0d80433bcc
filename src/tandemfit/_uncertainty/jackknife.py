"""Coefficient errors that allow for any correlation between the rows of a cluster.

The noise's part is the jackknife: the sum, over clusters, of the squared change when one is left
out. A shock that hits all tasks moves the shared part, and every task with it, so that change has
two terms. With z = Mᵀx, h = w xᵀRx, residual e and u = w / (1 − h) for each row of the cluster,

    Δ_0 = (S − Σ u z zᵀ)⁻¹ Σ u z e          Δ_t = M_t Δ_0 + Σ u R_t x (e + zᵀΔ_0)

This is exact when a task has one row in the cluster. A task that lies wholly in one cluster leaves
it as a whole, so its whitened pseudo-rows stand in for the z and e of its rows, and Δ_0 is exact
again. No other cluster can check that task's own noise, which is taken as the model has it.
Shrinkage's part comes on top.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import Segments, batches
from tandemfit._engine.covariance import learn_diagonal
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Factors
from tandemfit._engine.passes import RowSource, add_terms
from tandemfit._engine.posterior import residuals, row_batches
from tandemfit._engine.priors import prior_times, whiten
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import Solution, free_intercepts, white_residual
from tandemfit._engine.statistics import Statistics, merge, sum_by, summarize
from tandemfit._engine.tuning import Penalties, tune_by_likelihood
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._robust.outliers import tame
from tandemfit._uncertainty.posteriors import Posteriors
from tandemfit._uncertainty.standard_errors import (
    inherited_variance,
    posterior,
    shrinkage_variance,
)
from tandemfit._uncertainty.units import Units

_MOST_CLUSTERS, _FEWEST_MERGED = 1000, 30
"""Neighbours are merged to bound the memory. Independent clusters stay so when merged."""
_MATRIX_CELLS, _MOVE_CELLS = 1 << 23, 1 << 26
_LEAST_SLACK = 0.01
"""A row or a cluster that alone decides a coefficient leaves nothing to compare it with."""
_MOST_DIAGONAL = 300
"""With more features, one variance for all slopes has to do."""
_STEP_CELLS = 1 << 21


@dataclass(frozen=True)
class Jackknife:
    """A fit, as the passes over its rows need it."""

    factors: Factors
    """With the tasks' weights."""
    weights: TaskWeights
    solution: Solution
    coef: Floats
    """(T, 1 + d, q) the solution's, in the user's units."""
    outlier_noise: Floats
    """(T, q) the noise variance by which a row is wild; infinite where none was."""
    n_labels: int
    home: Ints | None = None
    """(T,) the cluster that holds all of a task's several rows, or -1."""
    reference: Ints | None = None
    """As in ``Units``."""

    @property
    def units(self) -> Units:
        return Units.of([self.factors.scaling], self.reference)

    @property
    def n_clusters(self) -> int:
        affordable = min(_MATRIX_CELLS // self.coef.shape[1] ** 2, _MOVE_CELLS // self.coef.size)
        return int(min(self.n_labels, _MOST_CLUSTERS, max(affordable, _FEWEST_MERGED)))

    def clusters(self, rows: Rows) -> Ints:
        assert rows.cluster is not None
        return rows.cluster.astype(np.int64) * self.n_clusters // self.n_labels

    def terms(self, rows: Rows) -> "_Parts":
        prior, scaling = self.solution.prior, self.factors.scaling
        error = residuals(rows, self.coef)
        # The fit's own row weights are not kept, but its residuals give nearly the same.
        robust = tame(np.square(error) / self.outlier_noise[rows.task])
        count = np.ones(len(rows)) if rows.count is None else rows.count
        weight = robust * self.weights.weight[rows.task]
        design, groups = scaling.design(rows.x), Segments.of(rows.task, self.factors.n_tasks)
        passed, own = np.empty((2, *design.shape))
        for block in self.factors.blocks:
            whitened = whiten(block, prior).design
            for local, index, real in row_batches(block, groups):
                white, x = whitened[local], design[index]
                z = x - prior_times(block, prior, x, local) @ white.mT @ white
                passed[index[real]] = z[real]
                own[index[real]] = prior_times(block, prior, z, local)[real]
        leverage = weight * np.minimum(count, 1) * np.einsum("nm,nm->n", design, own)
        boosted = weight * count / np.maximum(1 - leverage, _LEAST_SLACK)
        if self.home is not None:
            boosted *= self.home[rows.task] < 0
        return _Parts(error, robust, weight * count, boosted, passed, own)


@dataclass(frozen=True)
class _Parts:
    error: Floats
    robust: Floats
    weight: Floats
    """w (n,): ``robust`` times the task's weight and the row's repeats."""
    boosted: Floats
    """u (n,)"""
    passed: Floats
    """z (n, 1 + d)"""
    own: Floats
    """Rx (n, 1 + d)"""


@dataclass(frozen=True)
class _Moves:
    """The tasks' own part of the change, for each (task, cluster) that has rows."""

    keys: Ints
    """(K,) task · C + cluster, ascending."""
    change: Floats
    """(K, q, 1 + d) in scaled units."""
    calm: Statistics
    """The rows without their cluster's mean residual."""


def cluster_variance(rows: RowSource, fit: Jackknife) -> tuple[Floats, int]:
    """The coefficients' squared errors (T, 1 + d, q), and the number of clusters behind them."""
    solution, factors = fit.solution, fit.factors
    noise, present, calm = jackknife_variance(rows, fit)
    # The likelihood takes a common shock for noise in each task's own rows, so it finds the tasks
    # more alike than they are. Without the shocks, it sees how much they differ. A model with free
    # intercepts was stated, not tuned, and its errors are those of that model.
    truths = [solution]
    if free_intercepts(factors, solution.prior) < 2:
        truths.append(_retuned(fit.weights.apply(factorize(calm, factors.scaling))))
    shrinkage = [
        shrinkage_variance(factors, solution, truth.prior, fit.units)[..., None]
        * truth.shared.noise
        for truth in truths
    ]
    return noise + np.max(shrinkage, axis=0), present


def jackknife_variance(rows: RowSource, fit: Jackknife) -> tuple[Floats, int, Statistics]:
    """The noise's part (T, 1 + d, q), the number of clusters, and the rows less their shocks."""
    solution, factors = fit.solution, fit.factors
    count, first, last = rows.reduce(partial(_extent, fit), _merge_extents)
    home = np.where((first == last) & (count > 1), first, -1)
    fit = replace(fit, home=home)
    size, total, products = rows.reduce(partial(_cluster_sums, fit), add_terms)
    _add_whole_tasks(fit, home, products)
    scores, lost = np.split(products, [total.shape[1]], axis=2)
    eigen, axes = np.linalg.eigh(np.eye(lost.shape[1]) - lost)
    change = axes @ (axes.mT @ scores / np.maximum(eigen, _LEAST_SLACK)[..., None])
    change = (solution.shared.spread @ change).mT
    shock = total / np.maximum(size, 1e-300)[:, None]
    moves = rows.reduce(partial(_own_moves, fit, change, shock), _merge_moves)

    # Σ_c (own + MΔ_0)², where own is zero for the clusters in which the task has no row.
    roots = [np.linalg.qr(one).R.T for one in change.transpose(1, 0, 2)]
    noise = np.stack(
        [inherited_variance(factors, solution.prior, root, fit.units) for root in roots], axis=-1
    )
    noise += _own_squares(fit, moves, change)
    present = int(np.count_nonzero(size))
    noise = np.maximum(noise, 0) * (1 - 1 / max(present, 1))
    if (whole := home >= 0).any():
        known = posterior(factors, Posteriors([solution], np.zeros_like(home), fit.units))
        noise[whole] += known.own_noise[whole, :, None] * solution.shared.noise
    return noise, present, moves.calm


def _extent(fit: Jackknife, rows: Rows) -> tuple[Ints, Ints, Ints]:
    """Each task's number of rows, and the first and the last of its clusters."""
    n_tasks, cluster = fit.factors.n_tasks, fit.clusters(rows)
    first, last = np.full(n_tasks, fit.n_clusters), np.full(n_tasks, -1)
    np.minimum.at(first, rows.task, cluster)
    np.maximum.at(last, rows.task, cluster)
    return np.bincount(rows.task, minlength=n_tasks), first, last


def _merge_extents(parts: list[tuple[Ints, Ints, Ints]]) -> tuple[Ints, Ints, Ints]:
    count, first, last = np.stack(parts, axis=1)
    return count.sum(axis=0), first.min(axis=0), last.max(axis=0)


def _add_whole_tasks(fit: Jackknife, home: Ints, products: Floats) -> None:
    shared = fit.solution.shared
    for block in fit.factors.blocks:
        if (whole := home[block.tasks] >= 0).any():
            white = whiten(block, fit.solution.prior)
            sides = white_residual(white, shared.coef), white.times(shared.spread)
            values = np.concatenate(sides, axis=2)[whole]
            cluster = np.repeat(home[block.tasks[whole]], values.shape[1])
            _add_products(values.reshape(len(cluster), -1), cluster, products)


def _add_products(values: Floats, cluster: Ints, products: Floats) -> None:
    """Add zᵀ[e z] of rows [e z] to their clusters' ``products`` (C, r, q + r)."""
    n, r, width = products.shape
    groups = Segments.of(cluster, n)
    for some in batches(groups.sizes, width):
        index, real = groups.padded(some)
        padded = values[index] * real[..., None]
        products[some] += padded[..., width - r :].mT @ padded


def _retuned(factors: Factors) -> Solution:
    start = tune_by_likelihood(factors, Penalties(), tolerance=1.0)
    return learn_diagonal(factors, start) if factors.n_features <= _MOST_DIAGONAL else start


def _steps(rows: Rows, width: int) -> Iterator[Rows]:
    step = max(_STEP_CELLS // width, 1)
    return (rows.take(slice(start, start + step)) for start in range(0, max(len(rows), 1), step))


def _cluster_sums(fit: Jackknife, batch: Rows) -> tuple[Floats, ...]:
    """For each cluster: its weight, its residuals, and Σ u z e and Σ u z zᵀ where S is I."""
    spread, n, q = fit.solution.shared.spread, fit.n_clusters, batch.y.shape[1]
    r = spread.shape[1]
    size, total, products = np.zeros(n), np.zeros((n, q)), np.zeros((n, r, q + r))
    for rows in _steps(batch, len(spread)):
        terms, cluster = fit.terms(rows), fit.clusters(rows)
        size += np.bincount(cluster, terms.weight, n)
        total += sum_by(cluster, terms.error, n, terms.weight)
        values = np.hstack([terms.error, terms.passed @ spread]) * np.sqrt(terms.boosted)[:, None]
        _add_products(values, cluster, products)
    return size, total, products


def _own_moves(fit: Jackknife, change: Floats, shock: Floats, batch: Rows) -> _Moves:
    parts = []
    for rows in _steps(batch, change[0].size):
        terms, cluster = fit.terms(rows), fit.clusters(rows)
        left_out = terms.error + np.einsum("nm,nqm->nq", terms.passed, change[cluster])
        keys, cell = np.unique(rows.task * fit.n_clusters + cluster, return_inverse=True)
        own = sum_by(cell, left_out[..., None] * terms.own[:, None], len(keys), terms.boosted)
        calm = replace(rows, y=rows.y - shock[cluster])
        parts.append(_Moves(keys, own, summarize(calm, fit.factors.n_tasks, terms.robust)))
    return _merge_moves(parts)


def _merge_moves(parts: list[_Moves]) -> _Moves:
    if len(parts) == 1:
        return parts[0]
    keys, cell = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)
    change = sum_by(cell, np.concatenate([part.change for part in parts]), len(keys))
    return _Moves(keys, change, merge([part.calm for part in parts]))


def _own_squares(fit: Jackknife, moves: _Moves, change: Floats) -> Floats:
    """(T, 1 + d, q) Σ_c own (own + 2 MΔ_0), in the reported units."""
    factors, prior, units = fit.factors, fit.solution.prior, fit.units
    task, cluster = np.divmod(moves.keys, fit.n_clusters)
    groups, result = Segments.of(task, factors.n_tasks), np.zeros_like(fit.coef)
    for block in factors.blocks:
        whitened = whiten(block, prior).design
        for local, index, real in row_batches(block, groups):
            white = whitened[local]
            for target in range(result.shape[2]):
                shared = change[cluster[index], target]
                kept = shared - prior_times(block, prior, shared @ white.mT @ white, local)
                own = units.changes(moves.change[index, target]) * real[..., None]
                both = own + 2 * units.changes(kept)
                result[block.tasks[local], :, target] += np.einsum("bnm,bnm->bm", own, both)
    return result
