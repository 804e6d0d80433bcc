"""Slow, obvious versions of the engine, and small data to run them on."""

import numpy as np

from tandemfit._engine.factoring import factorize
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import summarize

SHAPES = {
    "tall": ([30, 12, 50, 9], 4),
    "mixed": ([1, 2, 3, 40, 7, 150, 1], 6),
    "short": ([3, 5, 2, 9, 1, 6] * 8, 30),
    "wide": ([4, 6, 1, 3], 120),
}


def random_rows(sizes, d, q=2, seed=0, weighted=False):
    rng = np.random.default_rng(seed)
    task = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    x = rng.normal(size=(len(task), d)) + rng.normal(size=(len(sizes), d))[task]
    coef = rng.normal(size=(d, q)) + 0.5 * rng.normal(size=(len(sizes), d, q))
    y = np.einsum("nd,ndq->nq", x, coef[task]) + rng.normal(size=(len(sizes), q))[task]
    count = rng.integers(1, 4, len(task)).astype(float) if weighted else None
    return Rows(x, y + rng.normal(size=y.shape), task, count)


def factors_of(rows, intercept=True, standardize=True):
    statistics = summarize(rows, rows.task.max() + 1)
    scaling = Scaling.of(statistics, intercept=intercept, standardize=standardize)
    return factorize(statistics, scaling)


class JointFit:
    """One ridge regression on all (T + 1)(1 + d) unknowns at once."""

    def __init__(self, rows, scaling, covariances, alpha_shared, count=None):
        n_tasks, m = len(covariances), rows.x.shape[1] + 1
        self.m, self.scaling = m, scaling
        if count is None:
            count = np.ones(len(rows)) if rows.count is None else rows.count
        self.basis = np.zeros((n_tasks, m, (n_tasks + 1) * m))
        for t, covariance in enumerate(covariances):
            eigen, vectors = np.linalg.eigh(covariance)
            self.basis[t, :, :m] = np.diag([1.0] + [alpha_shared**-0.5] * (m - 1))
            self.basis[t, :, (t + 1) * m : (t + 2) * m] = vectors * np.sqrt(eigen.clip(0))
        design, y = self.design(rows.x, rows.task), scaling.targets(rows.y)
        penalty = np.eye(design.shape[1])
        penalty[0, 0] = not scaling.intercept
        precision = design.T @ (design * count[:, None]) + penalty
        cross = design.T @ (y * count[:, None])
        self.posterior = np.linalg.inv(precision)
        self.unknowns = self.posterior @ cross
        self.coef = self.basis @ self.unknowns
        squares = count @ y**2 - (cross * self.unknowns).sum(axis=0)
        dof = count.sum() - scaling.intercept
        self.deviance = (dof * np.log(squares) + np.linalg.slogdet(precision)[1]).sum()

    def design(self, x, task):
        return np.einsum("nm,nmu->nu", self.scaling.design(x), self.basis[task])

    def residual(self, rows):
        return self.scaling.targets(rows.y) - self.design(rows.x, rows.task) @ self.unknowns

    def variance(self, x, task):
        design = self.design(x, task)
        return np.einsum("nu,nu->n", design @ self.posterior, design)
