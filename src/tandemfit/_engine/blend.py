"""Weights for a blend of candidates, from the cross-products of their errors."""

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats

_PULL = 8.0
"""The weights' prior precision, in units of one row's squared error: a spread of about 0.35."""
_NEGLIGIBLE = 1e-3


def blend_weights(loss: Floats, prior: Floats, *, pull: float = _PULL) -> Floats:
    """Non-negative weights (C,) that sum to 1 and minimise wᵀ loss w + pull ‖w − prior‖²."""
    # On the simplex w − prior = (I − prior 1ᵀ) w, so the objective is one quadratic form. Its
    # minimiser is that of ‖Rw‖² + (Σw − 1)² over w ≥ 0, rescaled.
    gap = np.eye(len(prior)) - prior[:, None]
    form = loss + pull * gap.T @ gap
    size = np.sqrt(np.maximum(np.diagonal(form), 1e-300))
    eigen, vectors = np.linalg.eigh(form / np.outer(size, size))
    system = np.vstack([(vectors * np.sqrt(np.maximum(eigen, 0))).T, size.min() / size])
    weights: Floats = scipy.optimize.nnls(system, np.append(np.zeros(len(prior)), 1.0))[0] / size
    weights[weights < _NEGLIGIBLE * weights.sum()] = 0
    weights /= weights.sum()
    return weights
