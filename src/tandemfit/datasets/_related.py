"""Simulated tasks whose coefficients have a chosen similarity."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory
from tandemfit.theory._risk.design import as_design, as_number, as_whole

Features = Literal["gaussian", "sign", "sphere", "tanh"]
Seed = int | np.random.Generator | None


@dataclass(frozen=True, eq=False)
class RelatedTasks:
    """Simulated rows with the truth behind them, named as `theory.expected_risk` takes it."""

    X: Floats = field(repr=False)
    """(rows, 1 + d): the task's number, then the features. Fit it with ``task=0``."""
    y: Floats = field(repr=False)
    """(rows,) or (rows, q)."""
    coef: Floats = field(repr=False)
    """(T, d) or (T, q, d), like a model's ``coef_``."""
    n_samples: Ints
    """(T,) rows of each task."""
    noise_var: Floats
    """(T,) noise variance of each task, summed over targets."""
    covariance: Floats | None = field(repr=False)
    """(d, d) or (T, d, d); ``None`` is the identity."""
    features: Features

    def sample(self, n_samples: ArrayLike, *, random_state: Seed) -> "RelatedTasks":
        """Draw new rows from the same tasks, for instance as a test set."""
        return _draw(
            self.coef, n_samples, self.noise_var, self.covariance, self.features, random_state
        )


def make_related_tasks(
    *,
    n_tasks: int = 2,
    n_samples: ArrayLike = 100,
    n_features: int = 20,
    n_targets: int = 1,
    similarity: float = 0.9,
    signal_var: float = 1.0,
    noise_var: ArrayLike = 0.25,
    covariance: ArrayLike | None = None,
    features: Features = "gaussian",
    random_state: Seed = 0,
) -> RelatedTasks:
    """Simulate Y_t = X_t B_t + noise, the design of Ilbert et al. (2024), for any number of tasks.

    Parameters
    ----------
    n_samples, noise_var
        A number, or one for each task. The noise is Gaussian, its variance summed over targets.
    similarity
        The cosine between any two tasks' coefficients, the paper's α. It is exact with fewer
        tasks than coefficients per task, and holds on average otherwise. Only two tasks can have
        a negative one.
    signal_var
        ‖B_t‖², the variance that the features explain when their covariance is the identity.
    covariance
        Of the features: (d, d) or (T, d, d). ``None`` is the identity.
    features
        The law of a row before it is given that covariance: Gaussian, ±1, uniform on a sphere,
        or tanh of a Gaussian (a Lipschitz transform). Each has mean 0 and variance 1.
    """
    shape = (
        as_whole(n_tasks, "n_tasks"),
        as_whole(n_targets, "n_targets"),
        as_whole(n_features, "n_features"),
    )
    similarity = as_number(similarity, "similarity", low=-1 if n_tasks == 2 else 0, high=1)
    length = np.sqrt(as_number(signal_var, "signal_var", low=0))
    if features not in _LAWS:
        raise TandemfitError(f"features={features!r} is not known. Use one of {', '.join(_LAWS)}.")
    require_memory(8 * n_tasks * n_targets * n_features, "the simulated coefficients")
    rng = np.random.default_rng(random_state)
    coef = length * _unit_vectors(rng, n_tasks, n_targets * n_features, similarity).reshape(shape)
    coef = coef[:, 0] if n_targets == 1 else coef
    return _draw(coef, n_samples, noise_var, covariance, features, rng)


def _unit_vectors(rng: np.random.Generator, count: int, size: int, cosine: float) -> Floats:
    """(count, size) unit rows √c u + √(1 − c) v_t, with every v_t orthogonal to u."""
    if cosine < 0:
        first, second = _unit_vectors(rng, 2, size, -cosine)
        return np.stack([first, -second])
    draws = rng.standard_normal((1 + count, size))
    if count < size:
        draws = np.linalg.qr(draws.T).Q.T
    elif size > 1:
        draws[1:] -= np.outer(draws[1:] @ draws[0], draws[0]) / (draws[0] @ draws[0])
    draws /= np.linalg.norm(draws, axis=1, keepdims=True)
    return np.sqrt(cosine) * draws[0] + np.sqrt(1 - cosine) * draws[1:]


def _draw(
    coef: Floats,
    n_samples: ArrayLike,
    noise_var: ArrayLike,
    covariance: ArrayLike | None,
    features: Features,
    random_state: Seed,
) -> RelatedTasks:
    design = as_design(coef, n_samples, noise_var, covariance)
    if np.any(design.count % 1):
        raise TandemfitError("n_samples has a fraction. Give whole numbers of rows to simulate.")
    _, d, q = design.coef.shape
    require_memory(24 * int(design.count.sum()) * (d + q), "the simulated rows")
    counts = design.count.astype(np.intp)
    rng = np.random.default_rng(random_state)
    task = np.repeat(np.arange(len(counts)), counts)
    x = _LAWS[features](rng.standard_normal((len(task), d)))
    if design.covariance is not None:
        variances, axes = np.linalg.eigh(design.covariance)
        # The symmetric root does not depend on the signs that LAPACK gives the eigenvectors.
        root = axes * np.sqrt(variances.clip(0))[..., None, :] @ axes.mT
        if root.ndim == 2:
            x = x @ root
        else:
            blocks = np.split(x, np.cumsum(counts)[:-1])
            x = np.concatenate([block @ r for block, r in zip(blocks, root, strict=True)])
    y = np.sqrt(design.noise[task, None] / q) * rng.standard_normal((len(task), q))
    for target in range(q):
        y[:, target] += np.vecdot(x, design.coef[task, :, target])
    return RelatedTasks(
        X=np.column_stack([task, x]),
        y=y[:, 0] if coef.ndim == 2 else y,
        coef=coef,
        n_samples=counts,
        noise_var=design.noise,
        covariance=design.covariance,
        features=features,
    )


def _on_sphere(z: Floats) -> Floats:
    return z / np.sqrt(np.mean(z**2, axis=1, keepdims=True))


def _unit_tanh(z: Floats) -> Floats:
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    return np.tanh(z) / np.sqrt(np.average(np.tanh(nodes) ** 2, weights=weights))


_LAWS: dict[str, Callable[[Floats], Floats]] = {
    "gaussian": np.asarray,
    "sign": np.sign,
    "sphere": _on_sphere,
    "tanh": _unit_tanh,
}
