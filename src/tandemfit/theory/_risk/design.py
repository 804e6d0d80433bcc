"""A population of tasks whose truth is known, and the checks on the numbers that describe it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError


@dataclass(frozen=True)
class Design:
    """Y_t = X_t B_t + noise, with independent rows of mean zero."""

    coef: Floats
    """(T, d, q)."""
    count: Floats
    """(T,) rows."""
    noise: Floats
    """(T,) variance, summed over targets."""
    covariance: Floats | None
    """(d, d) or (T, d, d), positive semi-definite; ``None`` is the identity."""


def as_design(
    coef: ArrayLike, n_samples: ArrayLike, noise_var: ArrayLike, covariance: ArrayLike | None
) -> Design:
    """Check the public arguments; ``coef`` is (T, d) or (T, q, d)."""
    slopes = as_floats(coef, "coef")
    if slopes.ndim not in (2, 3) or not slopes.size:
        raise TandemfitError(
            f"coef has shape {slopes.shape}. Give (tasks, features) or (tasks, targets, features),"
            " like a model's coef_."
        )
    slopes = slopes[:, :, None] if slopes.ndim == 2 else slopes.mT
    n_tasks, d, q = slopes.shape
    count = per_task(n_samples, "n_samples", n_tasks)
    if count.min() < 1:
        raise TandemfitError(f"n_samples holds {count.min():g}. Every task needs at least one row.")
    noise = as_floats(noise_var, "noise_var", low=0)
    if noise.shape == (n_tasks, q):
        noise = noise.sum(axis=1)
    noise = per_task(noise, "noise_var", n_tasks)
    matrices = None if covariance is None else _as_covariance(covariance, n_tasks, d)
    return Design(slopes, count, noise, matrices)


def as_floats(
    value: ArrayLike, name: str, *, low: float = -np.inf, infinite: bool = False
) -> Floats:
    try:
        if value is None or np.iscomplexobj(value):
            raise TypeError
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise TandemfitError(
            f"{name} is not numeric. Give a number or a rectangular array of numbers."
        ) from None
    if np.isnan(array).any() or not (infinite or np.isfinite(array).all()):
        allowed = "numbers or inf" if infinite else "finite numbers"
        raise TandemfitError(f"{name} holds NaN{'' if infinite else ' or inf'}. Give {allowed}.")
    if np.any(array < low):
        raise TandemfitError(f"{name} holds {array.min():g}. Give {low:g} or more.")
    return array


def as_number(
    value: ArrayLike, name: str, *, low: float, high: float = np.inf, infinite: bool = False
) -> float:
    array = as_floats(value, name, low=low, infinite=infinite)
    if array.ndim:
        raise TandemfitError(f"{name} has shape {array.shape}. Give a single number.")
    if array > high:
        raise TandemfitError(f"{name} is {array:g}. Give a number from {low:g} to {high:g}.")
    return float(array)


def as_whole(value: int, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise TandemfitError(f"{name} is {value!r}. Give a whole number, 1 or more.")
    return int(value)


def per_task(value: ArrayLike, name: str, n_tasks: int, *, infinite: bool = False) -> Floats:
    """(T,) from one non-negative number, or one for each task."""
    array = as_floats(value, name, low=0, infinite=infinite)
    if array.shape not in ((), (n_tasks,)):
        raise TandemfitError(
            f"{name} has shape {array.shape}, but there are {n_tasks} tasks."
            " Give one number, or one for each task."
        )
    return np.full(n_tasks, array)


def _as_covariance(value: ArrayLike, n_tasks: int, d: int) -> Floats:
    matrices = as_floats(value, "covariance")
    if matrices.shape not in ((d, d), (n_tasks, d, d)):
        raise TandemfitError(
            f"covariance has shape {matrices.shape}, but coef has {n_tasks} tasks and {d} features."
            f" Give ({d}, {d}) or ({n_tasks}, {d}, {d})."
        )
    # Loose enough for matrices that were computed in single precision.
    slack = 1e-6 * np.abs(matrices).max(axis=(-2, -1), keepdims=True) + np.finfo(float).tiny
    if np.any(np.abs(matrices - matrices.mT) > slack):
        raise TandemfitError("covariance is not symmetric. Give the matrix itself, not a factor.")
    try:
        np.linalg.cholesky(matrices + slack * np.eye(d))
    except np.linalg.LinAlgError:
        raise TandemfitError(
            "covariance has a negative eigenvalue. Give a positive semi-definite matrix."
        ) from None
    if matrices.ndim == 3 and np.all(matrices == matrices[0]):
        return np.array(matrices[0])
    return matrices
