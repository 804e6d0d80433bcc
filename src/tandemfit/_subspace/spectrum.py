"""The rank, the outlier tasks and a first basis, from the spectrum of the single-task fits.

The paper thresholds singular values at a level that depends on the units of y. Here each fit is
first divided by its own uncertainty and the features are whitened, which makes the noise a
standard Gaussian matrix with a known spectral edge. The count is then repeated around the fits
inside the basis found so far: for a task with fewer rows than features, what its rows miss of
its slopes acts as noise, and that shrinks as the basis improves.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import squared_norm
from tandemfit._subspace.basis import orthonormal
from tandemfit._subspace.departures import (
    DeparturePrior,
    Departures,
    Evidence,
    far_tasks,
    wild_tasks,
)
from tandemfit._subspace.tasks import TINY, InsideFit, Tasks, fit_inside, principal_axes

_EDGE = 1.1
_LONE_LEVERAGE = 0.95
_MAX_PASSES = 12
_SETTLED = 0.02
"""A pass that moves the basis by this share of its sampling variance is the last."""


@dataclass(frozen=True)
class CommonSubspace:
    """What the tasks have in common."""

    basis: Floats
    """(p, r) orthonormal."""
    mean: Floats
    """(q, p) the average slopes."""
    spread: Floats
    """(q,) the variance of each coordinate of θ about that mean."""
    uncertainty: Floats
    """(r, r) S, where the basis errs by a variance of θᵀSθ in each coordinate of Aθ."""
    prior: DeparturePrior

    def ridge(self, tasks: Tasks) -> Floats:
        """(U,) the penalty on ‖b − mean‖².

        Without it, b could grow along a direction that a task's rows do not see, and take its
        sine to 0 for free.
        """
        return np.maximum(self.prior.own_noise(tasks) / tasks.each(self.spread), tasks.least_ridge)

    def basis_variance(self, theta: Floats) -> Floats:
        return np.vecdot(theta @ self.uncertainty, theta)


@dataclass(frozen=True)
class Spectrum:
    family: CommonSubspace
    fit: InsideFit
    departures: Departures
    outliers: Bools
    """(T,)"""


def survey(evidence: Evidence, rank: int | None) -> Spectrum:
    """The settled result of `passes`."""
    (found,) = deque(passes(evidence, rank), maxlen=1)
    assert found is not None
    return found


def passes(
    evidence: Evidence, rank: int | None, wanted: range | None = None
) -> Iterator[Spectrum | None]:
    """Alternate between the spectrum and the tasks' uncertainties. ``None`` counts the rank.

    A rank that is not ``wanted`` ends the passes, with ``None``.
    """
    tasks = evidence.tasks
    found = _without_basis(evidence)
    for done in range(1, _MAX_PASSES + 1):
        columns, colour, floor = _standardized_fits(tasks, found)
        # Two outliers that happen to point the same way would vouch for each other's direction.
        usable = ~found.outliers & (tasks.per_task(floor)[:, 0] > 0)
        directions, count, members = _robust_spectrum(tasks.per_task(columns), floor, usable)
        count = count if rank is None else rank
        if wanted is not None and count not in wanted:
            yield None
            return
        basis = orthonormal(colour @ directions[:, :count], count)
        before, found = found, settle(evidence, basis, found, members)
        yield found
        if count == before.family.basis.shape[1] and (
            not count or (done > 1 and _has_settled(tasks, before, found))
        ):
            return


def settle(evidence: Evidence, basis: Floats, before: Spectrum, members: Bools) -> Spectrum:
    """Learn the rest of the family for ``basis``, which ``members`` (T,) have shaped."""
    tasks, prior = evidence.tasks, before.family.prior
    shaping = np.repeat(members, tasks.n_targets)
    mean: Floats = before.family.mean @ basis @ basis.T
    spread = before.family.spread
    # A count that has just changed makes the earlier flags meaningless.
    fresh = basis.shape[1] != before.family.basis.shape[1]
    trusted = _or_all(np.repeat(members & (fresh | ~before.outliers), tasks.n_targets))
    for _ in range(1 + fresh):
        family = CommonSubspace(basis, mean, spread, np.zeros((0, 0)), prior)
        fit = fit_inside(tasks, basis, family.ridge(tasks), mean)
        if basis.shape[1]:
            mean, spread = _mean_and_spread(tasks, fit, family, trusted)
    family = CommonSubspace(basis, mean, spread, np.zeros((0, 0)), prior)
    fit = fit_inside(tasks, basis, family.ridge(tasks), mean)

    information = before.departures.information(tasks) * shaping
    leverage = information * np.vecdot(fit.theta @ _uncertainty(fit, information), fit.theta)
    sums = evidence.sums(fit, leverage)
    prior = sums.learn(_or_all(shaping))
    departures = sums.posterior(prior)
    uncertainty = _uncertainty(fit, departures.information(tasks) * shaping)
    outliers = wild_tasks(tasks, prior) | (far_tasks(tasks, departures) & bool(basis.shape[1]))
    return Spectrum(
        CommonSubspace(basis, mean, spread, uncertainty, prior), fit, departures, outliers
    )


def _or_all(chosen: Bools) -> Bools:
    return chosen if chosen.any() else ~chosen


def _without_basis(evidence: Evidence) -> Spectrum:
    tasks = evidence.tasks
    basis, mean = np.zeros((tasks.n_features, 0)), np.zeros((tasks.n_targets, tasks.n_features))
    fit = fit_inside(tasks, basis, tasks.least_ridge, mean)
    sums = evidence.sums(fit, np.zeros(len(tasks)))
    prior = sums.learn(np.ones(len(tasks), bool))
    # To begin with, any one direction may explain all of the target's variance.
    spread = tasks.typical_variance * (tasks.count.sum() / (tasks.mean_eigen.sum() or 1))
    family = CommonSubspace(basis, mean, spread, np.zeros((0, 0)), prior)
    return Spectrum(family, fit, sums.posterior(prior), wild_tasks(tasks, prior))


def _uncertainty(fit: InsideFit, information: Floats) -> Floats:
    lengths, axes = principal_axes(fit.theta.T * information @ fit.theta)
    return axes / np.square(lengths) @ axes.T


def _mean_and_spread(
    tasks: Tasks, fit: InsideFit, family: CommonSubspace, members: Bools
) -> tuple[Floats, Floats]:
    """One step towards the maximum likelihood of θ ~ N(mean, spread I), by MacKay's update."""
    basis, chosen = family.basis, members.astype(float)
    rank, centre = basis.shape[1], family.mean @ basis
    hat = tasks.per_task(fit.hat * chosen[:, None, None])
    gaps = tasks.per_task((fit.theta - tasks.each(centre)) * chosen[:, None])
    # One imaginary task at the origin keeps the mean defined where no task has varied.
    total = hat.sum(axis=0)
    step = np.linalg.solve(total + 1e-6 * np.eye(rank), gaps.sum(axis=0)[..., None])
    gaps = gaps - (hat @ step)[..., 0]
    centre = centre + step[..., 0]
    # The mean uses up one task. It is put back with the sampling variance of the mean, so that
    # identical tasks, or a lone one, leave a spread that is small but not 0.
    noise = family.prior.own_noise(tasks)
    least = 1 / (tasks.per_task(chosen * tasks.mean_eigen / noise).sum(axis=0) + TINY)
    seen = np.trace(total, axis1=1, axis2=2) * (1 - 1 / max(members.sum() / tasks.n_targets, 2))
    spread = squared_norm(gaps).sum(axis=0) / (seen + TINY)
    return centre @ basis.T, np.clip(least, spread, family.spread + spread)


def _standardized_fits(tasks: Tasks, found: Spectrum) -> tuple[Floats, Floats, Floats]:
    """The single-task fits (U, m) with unit errors, the way back (p, m), and the noise's share.

    A fit is one scoring step from the task's fit inside the basis. Its score Rᵀ D e has
    covariance M_t = Rᵀ D R, taken to be a multiple c_t of the pooled M. The share (U,) is the
    part of the unit variance that comes from sampling, and not from departures.
    """
    precision = found.departures.precision(tasks)
    lengths, axes = principal_axes(tasks.gram(precision))
    whiten = axes / lengths
    reach = tasks.row_lengths(whiten) * precision
    size = np.sqrt(reach.sum(axis=1) / max(len(lengths), 1))[:, None] + TINY
    inside = found.fit.theta @ (found.family.basis.T @ axes * lengths)
    columns = size * inside + tasks.back(precision * found.fit.errors) @ whiten / size
    sampling = np.vecdot(reach, precision) * found.departures.noise / (reach.sum(axis=1) + TINY)
    return columns, whiten, sampling


def _robust_spectrum(fits: Floats, floor: Floats, usable: Bools) -> tuple[Floats, int, Bools]:
    """The directions (m, ·) of ``fits`` (T, q, m), how many are real, and the tasks behind them.

    An outlier adds a direction that rests on it alone. Such tasks are set aside and the count is
    repeated, for as long as they stay a minority.
    """
    n_tasks, q, width = fits.shape
    members, allowed = usable.copy(), (np.count_nonzero(usable) - 1) // 3
    if not members.any():
        return np.zeros((width, 0)), 0, members
    while True:
        index = np.flatnonzero(members)
        left, values, right = np.linalg.svd(fits[index].reshape(-1, width), full_matrices=False)
        noise = floor.reshape(n_tasks, q)[index].mean()
        count = _count(values, len(left), width, noise)
        if not 0 < count < len(left) or not allowed:
            return right.T, count, members
        rows = left[:, :count].reshape(len(index), q, count)
        leverage = np.linalg.eigvalsh(rows @ rows.mT)[:, -1] if q > 1 else squared_norm(rows[:, 0])
        # Among like tasks a leverage follows a beta law; with many tasks 0.95 is far too lax.
        chance = scipy.special.betainccinv(
            (count + q - 1) / 2, (len(left) - count) / 2, 1e-3 / len(index)
        )
        lone = np.flatnonzero(leverage > np.clip(chance, 0.5, _LONE_LEVERAGE))
        if not len(lone):
            return right.T, count, members
        lone = lone[np.argsort(-leverage[lone])[: allowed if chance < _LONE_LEVERAGE else 1]]
        members[index[lone]] = False
        allowed -= len(lone)


def _count(values: Floats, height: int, width: int, noise: float) -> int:
    """The last singular value above the edge of the noise, and of what the later ones leave.

    The second edge keeps departures that are spread over all directions from counting as rank.
    """
    k = np.arange(1, len(values))
    rest = np.cumsum(np.square(values[:0:-1]))[::-1] / ((height - k) * (width - k))
    bulk = np.sqrt(rest) * (np.sqrt(height - k + 1) + np.sqrt(width - k + 1))
    # One feature has no later value, and nothing to tell a departure from a direction.
    bulk = np.append(bulk, 0 if width == 1 < height else np.inf)
    edge = np.maximum(bulk, np.sqrt(noise) * (np.sqrt(height) + np.sqrt(width)))
    return int(np.max(np.flatnonzero(values > _EDGE * edge), initial=-1)) + 1


def _has_settled(tasks: Tasks, before: Spectrum, after: Spectrum) -> bool:
    old, new = before.family.basis, after.family.basis
    moved = after.fit.theta @ (new - old @ (old.T @ new)).T
    distance = np.vecdot(after.departures.precision(tasks), np.square(tasks.fitted(moved))).sum()
    return bool(distance < _SETTLED * new.size and np.array_equal(before.outliers, after.outliers))
