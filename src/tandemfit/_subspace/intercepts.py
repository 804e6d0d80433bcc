"""A level for each task, which the paper leaves out.

The slopes are learned from the variation inside tasks. What they leave of a task's mean target
is shrunk towards a common intercept, plus a line in the features that vary only between tasks
(a store's size, a patient's age), about which the inside of a task says nothing.
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._subspace.tasks import TINY, Tasks

_USUAL = 5.0**2
"""A level beyond this many variances is given a variance of its own."""
_PASSES = 12


@dataclass(frozen=True)
class Levels:
    intercept: Floats
    """(q,)"""
    slopes: Floats
    """(q, p) nonzero only in directions that no task varies in."""
    variance: Floats
    """(q,) of the tasks' levels about that line."""

    @classmethod
    def none(cls, n_features: int, n_targets: int) -> "Levels":
        return cls(np.zeros(n_targets), np.zeros((n_targets, n_features)), np.zeros(n_targets))

    def shrink(self, levels: Floats, sampling: Floats) -> Floats:
        """The posterior means of ``levels`` (T, q) that have ``sampling`` variances (T, q)."""
        gap = levels - self.intercept
        return levels - gap * sampling / _total_variance(gap, sampling, self.variance)


def _total_variance(gap: Floats, sampling: Floats, variance: Floats) -> Floats:
    return np.maximum(sampling + variance, np.square(gap) / _USUAL) + TINY


def between_axes(tasks: Tasks) -> Floats:
    """The directions (p, m) in which no task's rows vary."""
    eigen, vectors = np.linalg.eigh(tasks.gram(tasks.observed))
    return vectors[:, eigen <= 1e-10 * eigen.max(initial=0)]


def learn_levels(levels: Floats, sampling: Floats, means: Floats, axes: Floats) -> Levels:
    """Regress ``levels`` (T, q) on the tasks' ``means`` (T, p) along ``axes``, robustly."""
    left, values, right = np.linalg.svd((means - means.mean(axis=0)) @ axes, full_matrices=False)
    varies = values > 1e-8 * np.linalg.norm(means)
    design, axes = left[:, varies] * values[varies], axes @ right[varies].T
    fits = [_regress(design, *target) for target in zip(levels.T, sampling.T, strict=True)]
    intercept, slopes, variance = (np.array(part) for part in zip(*fits, strict=True))
    slopes = slopes @ axes.T
    return Levels(intercept - slopes @ means.mean(axis=0), slopes, variance)


def _regress(design: Floats, levels: Floats, sampling: Floats) -> tuple[Floats, Floats, Floats]:
    """Iterate weighted ridge, MacKay's update of its prior, and a moment fit of the variance."""
    intercept, slopes = np.median(levels), np.zeros(design.shape[1])
    gap = levels - intercept
    variance = np.median(np.square(gap)) / 0.455  # the median of χ² with one degree of freedom
    prior = (variance + np.median(sampling)) * len(levels) / (np.square(design).sum() + TINY)
    for _ in range(_PASSES):
        weight = 1 / _total_variance(gap, sampling, variance)
        share, used = weight / weight.sum(), 1.0
        if len(slopes):
            centred = design - share @ design
            eigen, vectors = np.linalg.eigh(centred.T * weight @ centred)
            gain = prior / (1 + prior * np.maximum(eigen, 0))
            slopes = vectors @ (gain * (weight * (levels - share @ levels) @ centred @ vectors))
            used += gain @ eigen
            prior = slopes @ slopes / (gain @ eigen + TINY)
        intercept = share @ (levels - design @ slopes)
        gap = levels - intercept - design @ slopes
        squares = np.square(gap) * len(levels) / max(len(levels) - used, 1)
        focus = np.square(share)
        before, variance = variance, np.maximum(focus @ (squares - sampling) / focus.sum(), 0)
        if not len(slopes) and abs(variance - before) <= 0.01 * before:
            break
    return np.asarray(intercept), slopes, variance
