"""The variance of a known task's line at a new row, without the task's cross-products.

The exact one is vᵀP_t v, with P_t = R_t + M_t S⁻¹ M_tᵀ, and P_t would give the task's rows away.
In its place stands

    base_t + own_t Σ_j v_j² h_tj + shared_t uᵀS⁻¹u

where u is v without its intercept, and h_t is what R_t's diagonal would be if the task's rows had
the pooled covariance. The three numbers of a task make the sum exact at its expected row, and on
average over rows that vary about that one as rows do within tasks, unless the task's own leverages
speak against that. With one task it is exact.

A pooled matrix gives rows away too: the covariances of a flag that one row has are that row. So
features that are ``rare`` are made independent of the others, by ``Blur``.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.priors import prior_times, whiten
from tandemfit._engine.reduced import Shared
from tandemfit._engine.statistics import sum_by
from tandemfit._uncertainty.posteriors import (
    Posteriors,
    SharedErrors,
    products_by,
    times,
)
from tandemfit._uncertainty.units import of_groups

FEWEST_ROWS = 10
"""What rests on fewer rows is no summary."""
MOST_CORRELATED = 500
"""Of more features only the variances are kept, since the matrix would be most of the file."""
_MOST_WIDENING = 10
"""A row with a rare feature has a leverage near 1, which says nothing of the task's next row."""
_NULL = 1e-9


@dataclass(frozen=True)
class Moments:
    """The scaled features' covariances in G groups: (G, d, d), or their diagonals (G, d)."""

    within: Floats
    """About a task's own mean."""
    total: Floats

    @classmethod
    def of(cls, factors: Factors, posteriors: Posteriors, task_weight: Floats) -> "Moments":
        """A ``task_weight`` (T,) is taken out again; an infinite one leaves its task out."""
        within, between, weight, free = factors.total(_moments, posteriors, task_weight)
        shape = (-1, *[1] * (within.ndim - 1))
        total = (within + between) / weight.reshape(shape)
        # One more row that varies as all do decides the matter where no task has a second.
        row = weight / posteriors.sums(factors.count * np.isfinite(task_weight))
        return cls((within + row.reshape(shape) * total) / (free + row).reshape(shape), total)

    @cached_property
    def variances(self) -> tuple[Floats, Floats]:
        """(G, d) within tasks and in all."""
        within, total = (
            v if v.ndim == 2 else v.diagonal(0, 1, 2) for v in (self.within, self.total)
        )
        return within, total

    @cached_property
    def axes(self) -> tuple[Floats, Floats, Floats]:
        """The maps to and from whitened axes, and each one's share of variance within tasks."""
        within, total = self.variances
        gain = np.where(total > 0, total, np.inf) ** -0.5
        if self.total.ndim == 2:
            return gain, np.sqrt(total), (within * gain**2).clip(0, 1)
        sizes, axes = np.linalg.eigh(self.total * gain[:, None] * gain[..., None])
        to = gain[..., None] * axes / np.sqrt(np.where(sizes > _NULL, sizes, np.inf))[:, None]
        share, turn = np.linalg.eigh(to.mT @ self.within @ to)
        return to @ turn, (self.total @ to @ turn).mT, share.clip(0, 1)


def _moments(block: Block, posteriors: Posteriors, task_weight: Floats) -> tuple[Floats, ...]:
    group, n_groups = posteriors.groups[block.tasks], posteriors.n_groups
    rows = block.design[..., 1:] / np.sqrt(task_weight[block.tasks, None, None])
    weight = block.weight / task_weight[block.tasks]

    def products(some: Floats) -> Floats:
        if some.shape[2] > MOST_CORRELATED:
            return np.einsum("bkd,bkd->d", some, some)[None]
        return products_by(group, n_groups, some, some)

    free = weight * (1 - 1 / np.maximum(block.count, 1))
    sums = (sum_by(group, values, n_groups) for values in (weight, free))
    return products(rows[:, :-1]), products(rows[:, -1:]), *sums


def frequencies(variance: Floats, low: Floats, high: Floats) -> Floats:
    """The share of the rows that are away from a centred feature's nearer end.

    That is exact for a flag. For other features it is the effective share, which is no larger.
    """
    gap = np.minimum(np.square(low), np.square(high))
    return np.divide(gap, gap + variance, out=np.ones_like(gap), where=variance > 0)


def are_rare(frequency: Floats, n_rows: Floats) -> Bools:
    """(G, d). Every feature of a small group is on few rows, which alone marks none of them."""
    return frequency * n_rows[:, None] < np.minimum(FEWEST_ROWS, n_rows / 4)[:, None] - 1e-6


@dataclass(frozen=True)
class Blur:
    """Treats the rows with a rare feature as if they had been drawn at random.

    A category's labels sum to 1, so the others would still tell what a rare one does not. Its rows
    are therefore first shared out among them. Arrays are (G, d).
    """

    rare: Bools
    gain: Floats
    share: Floats
    """Of a common label among the common ones, in a category that has rare ones; else 0."""
    category: Ints
    """(d,) a number that the labels of one category have in common; -1 for any other feature."""

    @classmethod
    def of(cls, rare: Bools, mean: Floats, gain: Floats, category: Ints) -> "Blur":
        share = mean * (~rare & (gain > 0) & (category >= 0))
        for code in np.unique(category[category >= 0]):
            labels = category == code
            share[:, labels] *= rare[:, labels].max(axis=1, keepdims=True)
            share[:, labels] /= share[:, labels].sum(axis=1, keepdims=True) + 1e-300
        return cls(rare, gain, share, category)

    def _by_category(self, values: Floats) -> Floats:
        """(G, c, d) for each label, the sum of the ``values`` of its category's labels."""
        result = np.zeros_like(values)
        for code in np.unique(self.category[(self.category >= 0) & self.rare.any(axis=0)]):
            labels = self.category == code
            result[..., labels] = values[..., labels].sum(axis=-1, keepdims=True)
        return result

    @cached_property
    def _unit(self) -> Floats:
        return np.divide(1, self.gain, out=np.zeros_like(self.gain), where=self.gain > 0)[:, None]

    def _spread_out(self, rows: Floats) -> Floats:
        """(G, c, d) each category's sum, shared out among its common labels."""
        return self._by_category(rows * self._unit) * (self.share * self.gain)[:, None]

    def covariance(self, matrix: Floats) -> Floats:
        """(G, d, d) of the features."""
        if matrix.ndim == 2 or not self.rare.any():
            return matrix
        drawn = np.eye(matrix.shape[1]) * (matrix.diagonal(0, 1, 2) * self.rare)[:, None]
        for _ in range(2):
            matrix = (
                matrix * ~self.rare[:, None] + self._spread_out(matrix * self.rare[:, None])
            ).mT
            drawn = (drawn - self._spread_out(drawn)).mT
        return matrix + drawn

    def shared_errors(self, errors: SharedErrors, information: Floats) -> Floats:
        """A root (G, 1 + d, 1 + d) of S⁻¹, given the features' sums of squares (G, d)."""
        root = errors.root
        if errors.outside.any():
            axes = root[0][:, errors.signs < 0]
            rest = np.diag(errors.outside) - axes @ axes.T
            root = np.hstack([root[0][:, errors.signs > 0], rest / np.sqrt(errors.outside[1])])[
                None
            ]
        columns = root.mT.copy()
        slopes = columns[..., 1:]
        slopes -= self._by_category(slopes * (self.share * self.gain)[:, None]) * self._unit
        # Rare features that occur only together are unknown one by one, but not in their rows.
        most = 2 / np.maximum(information, 1e-300)
        variance = np.minimum(squared_norm(slopes.mT), most) * self.rare
        slopes *= ~self.rare[:, None]
        drawn = np.eye(root.shape[1]) * np.sqrt(np.pad(variance, ((0, 0), (1, 0))))[:, None]
        # Only the product of a root may be kept, and its triangular factor tells no more.
        return np.asarray(np.linalg.qr(np.concatenate([columns, drawn], axis=1), mode="r")).mT


def own_shape(
    prior: Floats,
    variances: tuple[Floats, Floats],
    frequency: Floats,
    count: Floats,
    weight: Floats,
) -> Floats:
    """h (n, d), for tasks (n,) and the slopes' ``prior`` variances. A task learns nothing of a
    label that it has not met."""
    within, total = variances
    unmet, prior = (1 - frequency) ** count[:, None], prior + 1e-12
    kept = unmet + (1 - unmet) / (1 + weight[:, None] * within * prior)
    return prior * kept * np.minimum(within / np.where(total > 0, total, np.inf), 1)


def row_variance(design: Floats, numbers: Floats, shape: Floats, shared: Shared) -> Floats:
    """(n,) for scaled rows (n, 1 + d), with their tasks' three ``numbers`` and ``own_shape``."""
    slopes = design * (np.arange(design.shape[1]) > 0)
    own, common = np.vecdot(np.square(design[:, 1:]), shape), shared.variance_of(slopes[None])[0]
    return numbers[:, 0] + numbers[:, 1] * own + numbers[:, 2] * common


def task_numbers(
    factors: Factors, posteriors: Posteriors, moments: Moments, frequency: Floats
) -> Floats:
    """(T, 3) base, own and shared."""
    errors, within = posteriors.errors, moments.within
    root = errors.root[:, 1:].mT
    of_shared = np.vecdot(times(root, within), root) @ errors.signs
    of_shared += moments.variances[0] @ errors.outside[1:]
    moments.axes  # noqa: B018 (found once, and not by each thread)
    return factors.collect(_task_numbers, posteriors, moments, frequency, of_shared)[0]


def _task_numbers(
    block: Block, posteriors: Posteriors, moments: Moments, frequency: Floats, of_shared: Floats
) -> tuple[Floats]:
    group, prior = posteriors.groups[block.tasks], posteriors.prior

    def here(*arrays: Floats) -> Any:
        return tuple(of_groups(values, group) for values in arrays)

    whitened, errors = whiten(block, prior), posteriors.errors.at(group)
    white, (to, back, share), variances = (
        whitened.design,
        here(*moments.axes),
        here(*moments.variances),
    )
    within, frequency, typical, of_shared = here(
        moments.within, frequency, posteriors.typical, of_shared
    )

    # The expected row is the mean of the task's rows, shrunk as far as chance has moved it.
    chance = share / np.maximum(block.count, 1)[:, None]
    trust = (1 - share) / (1 - share + chance)
    expected = np.zeros_like(white[:, :1])
    expected[..., 1:] = times(times(block.mean_x[:, None], to) * trust[:, None], back)
    widening = 1 + (trust * chance).sum(axis=1) / (share.sum(axis=1) + 1e-300)
    offset = errors.variance_of(expected)[:, 0]
    expected[..., 0] = posteriors.units.intercept

    pull = prior_times(block, prior, white)
    moved = expected @ pull.mT
    kept = expected - moved @ white
    inverse = whitened.inverse()
    base = squared_norm(moved @ inverse) + errors.variance_of(kept)
    base += np.vecdot(kept, prior_times(block, prior, kept))

    # tr(R Σ) and tr(M S⁻¹ Mᵀ Σ), with R = Ω − pullᵀ pull and M = I − pullᵀ W.
    loaded, passed = times(pull[..., 1:], within), errors.times(white)
    own = np.vecdot(prior_times(block, prior, np.ones_like(kept))[:, 0, 1:], variances[0])
    if (roots := posteriors.parted[1]) is not None:
        # A full prior times ones is not its diagonal, so its part is taken out and added anew.
        (root,) = here(roots.mT)
        own -= np.vecdot((root.sum(axis=2)[:, None] @ root)[:, 0, 1:], variances[0])
        own += np.vecdot(times(root[..., 1:], within), root[..., 1:]).sum(axis=1)
    own -= np.einsum("bkd,bkd->b", loaded, pull[..., 1:])
    shared = of_shared - 2 * np.einsum("bkd,bkd->b", loaded, passed[..., 1:])
    through = passed @ white.mT
    shared += np.einsum("bkl,bkl->b", through, loaded @ pull[..., 1:].mT)

    shape = own_shape(typical[:, 1:], variances, frequency, block.count, block.weight)
    scales = np.vecdot(variances[0] + np.square(expected[:, 0, 1:]), shape), of_shared + offset
    traces = widening * np.maximum([own, shared], 0)
    factors = traces / np.where(np.array(scales) > 0, scales, np.inf)
    slack = np.einsum("bkl,bkl->bl", inverse, inverse - through @ inverse)
    least, factor = _by_leverage(block, (1 - slack).clip(0, 1), base[:, 0] + traces.sum(axis=0))
    # Where tasks do not deviate, the shared part's errors are all there is, and they are known.
    factor = np.where(pull.any(axis=(1, 2)), factor, 1)
    # The expected row may be known better than the mean one. Widening that gap would go below 0.
    base = np.maximum(least + factor * (base[:, 0] - least), np.minimum(base[:, 0], least))
    return (np.column_stack([base, *(factor * factors)]),)


def _by_leverage(block: Block, leverage: Floats, pooled: Floats) -> tuple[Floats, Floats]:
    """The variance at a task's mean row, and a factor on what the ``pooled`` (B,) adds to that.

    A small firm's figures vary far less than the average firm's. The ``leverage`` (B, k + 1) of its
    pseudo-rows shows that: with a sum of ℓ about the mean, a new row adds ℓ / (n − 1 − ℓ). That is
    noisy, so the pooled value only has to lie within a standard error of it.
    """
    weight, free = np.where(block.weight > 0, block.weight, np.inf), block.count - 1
    least, total = np.minimum(leverage[:, -1] / weight, pooled), leverage[:, :-1].sum(axis=1)
    own = (free + 2) / weight * total / np.maximum(free - total, _NULL)
    judged = (free >= 1) & (pooled > (1 + _NULL) * least)
    ratio = np.divide(own, pooled - least, out=np.ones_like(own), where=judged)
    error = np.exp(np.sqrt(2 / np.maximum(free, 1)))
    return least, np.minimum(np.clip(1, ratio / error, ratio * error), _MOST_WIDENING)
