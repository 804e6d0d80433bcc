"""Simulated tasks whose coefficients lie near one subspace, with outlier tasks."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory
from tandemfit.datasets._related import Seed, _draw
from tandemfit.theory._risk.design import as_floats, as_number, as_whole

_POSTER_THETA = 2 * np.array(
    [[1, 0.5, 0], [1, -1, 1], [1.5, 1.5, 0], [1, 1, 0], [1, 0, 1], [-1, -1, -1]]
)


@dataclass(frozen=True, eq=False)
class SubspaceTasks:
    """Simulated rows with the truth behind them."""

    X: Floats = field(repr=False)
    """(rows, 1 + p): the task's number, then the features. Fit it with ``task=0``."""
    y: Floats = field(repr=False)
    """(rows,)"""
    coef: Floats = field(repr=False)
    """(T, p), like a model's ``coef_``."""
    components: Floats = field(repr=False)
    """(r, p) orthonormal rows that span the central subspace."""
    outlier_tasks: Ints
    """The numbers of the unrelated tasks, which come last."""


def make_subspace_tasks(
    *,
    n_tasks: int = 6,
    n_samples: ArrayLike = 100,
    n_features: int = 20,
    rank: int = 3,
    distance: float = 0.0,
    n_outliers: int = 0,
    outlier_size: float = 1.0,
    theta: ArrayLike | None = None,
    noise_var: ArrayLike = 1.0,
    random_state: Seed = 0,
) -> SubspaceTasks:
    """Simulate β_t = (Ā + a_t [I; 0]) θ_t, the design of Tian, Gu and Feng.

    Ā is a random orthonormal p × r basis, and the features and the noise are Gaussian. The
    defaults are the design of the authors' poster.

    Parameters
    ----------
    n_tasks
        The related tasks. The outliers come on top.
    n_samples, noise_var
        A number, or one for each task, outliers included.
    distance
        The paper's h: each a_t is uniform between −h and h. At 0 all tasks share Ā exactly.
    n_outliers, outlier_size
        Unrelated tasks, whose coefficients are uniform between ±``outlier_size``.
    theta
        (n_tasks, rank). ``None`` is the poster's for 6 tasks of rank 3, and otherwise uniform
        between ±2.
    """
    n_tasks, p = as_whole(n_tasks, "n_tasks"), as_whole(n_features, "n_features")
    rank = as_whole(rank, "rank")
    if rank > p:
        raise TandemfitError(f"rank is {rank}, over the {p} features. Give at most {p}.")
    if not isinstance(n_outliers, int | np.integer) or n_outliers < 0:
        raise TandemfitError(f"n_outliers is {n_outliers!r}. Give a whole number, 0 or more.")
    distance = as_number(distance, "distance", low=0)
    size = as_number(outlier_size, "outlier_size", low=0)
    require_memory(24 * (n_tasks + n_outliers + rank) * p, "the simulated coefficients")

    rng = np.random.default_rng(random_state)
    basis = np.linalg.qr(rng.standard_normal((p, rank))).Q
    if theta is not None:
        weights = as_floats(theta, "theta")
    elif (n_tasks, rank) == _POSTER_THETA.shape:
        weights = _POSTER_THETA
    else:
        weights = rng.uniform(-2, 2, (n_tasks, rank))
    if weights.shape != (n_tasks, rank):
        raise TandemfitError(
            f"theta has shape {weights.shape}. Give a row per task: {(n_tasks, rank)}."
        )
    related = weights @ basis.T
    related[:, :rank] += distance * rng.uniform(-1, 1, (n_tasks, 1)) * weights
    coef = np.vstack([related, size * rng.uniform(-1, 1, (n_outliers, p))])
    rows = _draw(coef, n_samples, noise_var, None, "gaussian", rng)
    return SubspaceTasks(rows.X, rows.y, coef, basis.T, np.arange(n_tasks, len(coef)))
