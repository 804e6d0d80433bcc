"""Step 1 over the central basis, the spectral start, and the tasks' own bases."""

from dataclasses import dataclass

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import squared_norm
from tandemfit._subspace.sine import Minimum, SineProblem
from tandemfit._subspace.tasks import TINY

MAX_ITERATIONS = 100
"""In one chart. Past it the chart and its scaling are renewed."""
MAX_CHARTS = 10
_CLIP_QUANTILE = 0.95


@dataclass(frozen=True)
class BasisFit:
    basis: Floats
    """(p, r) orthonormal."""
    centres: Floats
    """(U, p) the tasks' slopes."""
    value: float
    converged: bool


def spectral_basis(fits: Floats, rank: int) -> Floats:
    """The top directions (p, r) of single-task ``fits`` (U, p), the longest of them clipped."""
    lengths = np.sqrt(squared_norm(fits))
    longest = np.quantile(lengths, _CLIP_QUANTILE, method="lower")
    clipped = fits * np.minimum(1, longest / (lengths + TINY))[:, None]
    return orthonormal(np.linalg.svd(clipped, full_matrices=False).Vh[:rank].T, rank)


def orthonormal(columns: Floats, rank: int) -> Floats:
    """An orthonormal basis (p, rank) whose span holds ``columns``, of which there may be fewer."""
    return np.linalg.qr(np.pad(columns, ((0, 0), (0, rank - columns.shape[1])))).Q


def fit_basis(
    problem: SineProblem, weights: Floats, start: Floats, tolerance: float | None
) -> BasisFit:
    """Minimise over the basis the sum, by ``weights`` (U,), of the tasks' inner minima.

    Alternating between the basis and the slopes stalls at the sine's kink. The inner minimum is
    smooth there, so it goes to a quasi-Newton method. ``tolerance`` is relative to the value;
    without one the basis stays at ``start``.
    """
    tasks, basis = problem.tasks, start
    precision = 0.3 * np.sqrt(tolerance or 1)
    minimum = problem.minimize(basis, None, precision)

    def result(*, converged: bool) -> BasisFit:
        value = float(weights @ minimum.values)
        return BasisFit(basis, problem.slopes(minimum.point), value, converged)

    if tolerance is None or not 0 < basis.shape[1] < basis.shape[0]:
        return result(converged=True)

    size = weights * tasks.count
    pooled = tasks.gram(weights[:, None] * tasks.observed)
    pooled += weights @ problem.ridge * np.eye(len(pooled))
    left = _inverse_root(pooled / (size.sum() + TINY))
    # Noiseless data take the value to 0, where a relative tolerance could never be met.
    least = 1e-12 * float(weights @ squared_norm(tasks.targets)) + TINY
    for _ in range(MAX_CHARTS):
        theta = problem.slopes(minimum.point) @ basis
        right = _inverse_root(theta.T * size @ theta)
        chart = _Chart(problem, weights, basis, left, right, minimum, precision, least)
        basis, minimum, finished = chart.descend(tolerance)
        value = weights @ minimum.values
        # A task may by now have a better minimum near its own fit than the one it has followed.
        fresh = problem.minimize(basis, None, precision)
        gain = weights @ np.maximum(minimum.values - fresh.values, 0)
        minimum = fresh
        if finished and gain <= tolerance * (value + least):
            return result(converged=True)
    return result(converged=False)


def _inverse_root(matrix: Floats) -> Floats:
    eigen, vectors = np.linalg.eigh(matrix)
    # The matrix only scales the search, so its flat directions may be bounded freely.
    return vectors / np.sqrt(np.maximum(eigen, 1e-4 * eigen[-1] + TINY)) @ vectors.T


class _Chart:
    """The bases spanned by A + (I − AAᵀ) L Z S, as a function of a free p × r matrix Z.

    For tasks inside the subspace the Hessian is near H ⊗ Σ n θθᵀ. L and S are the inverse roots
    of those two factors, so in Z it is near the identity and few iterations are needed.
    """

    def __init__(
        self,
        problem: SineProblem,
        weights: Floats,
        origin: Floats,
        left: Floats,
        right: Floats,
        minimum: Minimum,
        precision: float,
        least: float,
    ) -> None:
        self._problem, self._weights, self._precision = problem, weights, precision
        self._origin, self._left = origin, left - origin @ (origin.T @ left)
        self._best = origin, minimum
        self._lowest = float(weights @ minimum.values)
        self._scale = self._lowest + least
        # L-BFGS-B's first step has length 1. This makes it the Newton step.
        self._newton = np.linalg.norm(self._left.T @ problem.gradient(minimum, weights) @ right)
        self._right = right * self._newton

    def descend(self, tolerance: float) -> tuple[Floats, Minimum, bool]:
        """The best basis found, its minimum, and whether the search came to rest."""
        if self._newton**2 <= tolerance * self._scale:
            return *self._best, True
        options = {"ftol": tolerance, "gtol": 0, "maxiter": MAX_ITERATIONS, "maxcor": 20}
        start = np.zeros(self._origin.size)
        result = scipy.optimize.minimize(
            self._evaluate, start, jac=True, method="L-BFGS-B", options=options
        )
        gain = self._scale - self._lowest
        # A failed line search counts as rest only if a fresh chart could gain nothing either.
        return *self._best, result.status == 0 or gain <= (tolerance + 1e-11) * self._scale

    def _evaluate(self, free: Floats) -> tuple[float, Floats]:
        spanning = self._origin + self._left @ free.reshape(self._origin.shape) @ self._right
        eigen, vectors = np.linalg.eigh(spanning.T @ spanning)
        normalizer = vectors / np.sqrt(eigen) @ vectors.T
        basis = spanning @ normalizer
        minimum = self._problem.minimize(basis, self._best[1], self._precision)
        value = float(self._weights @ minimum.values)
        if value < self._lowest:
            self._best, self._lowest = (basis, minimum), value
        gradient = self._problem.gradient(minimum, self._weights)
        gradient = (gradient - basis @ (basis.T @ gradient)) @ normalizer
        return value / self._scale, (self._left.T @ gradient @ self._right).ravel() / self._scale


def angles(basis: Floats, slopes: Floats) -> Floats:
    """The angles (...) in radians between ``slopes`` (..., p) and the span of ``basis``."""
    theta = slopes @ basis
    apart, along = np.sqrt(squared_norm(slopes - theta @ basis.T)), np.sqrt(squared_norm(theta))
    return np.arctan2(apart * (apart > 1e-12 * along), along)


def turned_bases(basis: Floats, slopes: Floats) -> Floats:
    """``basis`` (p, r) turned in one plane until it holds each of ``slopes``: (..., p, r)."""
    if not basis.shape[1]:
        return np.zeros((*slopes.shape, 0))
    theta = slopes @ basis
    size = np.sqrt(squared_norm(theta))[..., None]
    # Slopes at a right angle to the basis may take the place of any of its vectors.
    axis = np.where(size > 0, theta / (size + TINY), np.eye(basis.shape[1])[0])
    length = np.sqrt(squared_norm(slopes))[..., None]
    turn = (slopes / (length + TINY) - axis @ basis.T) * (length > 0)
    return basis + turn[..., None] * axis[..., None, :]
