"""Weights for a blend of candidates, from their errors on held-out folds."""

import numpy as np
from scipy.optimize import nnls

from tandemfit._engine.arrays import Bools, Floats

_PULL = 8.0
"""The weights' prior precision, in units of one row's squared error: a spread of about 0.35."""
_CLEAR = 6.0
"""A saving, in the same units, that a useless candidate makes by chance one time in a hundred."""
_NEGLIGIBLE = 1e-3
_WILD_CELL = 400.0
"""A cell whose error exceeds its size by this many noise variances holds a row 20σ out."""


def fold_losses(products: Floats, count: Floats, task_weight: Floats) -> Floats:
    """(F, C, C) each fold's error cross-products, in units of the evidence in one row.

    ``products`` (F, T, q, C, C) are the candidates' on each fold's rows of each task, of which
    there are ``count`` (F, T).
    """
    products = products * task_weight[:, None, None, None]
    best = np.diagonal(products, 0, 3, 4).min(axis=-1)
    held = count > 0
    unit = np.median(best[held] / count[held][:, None], axis=0)
    unit = np.where(unit > 0, unit, best.sum(axis=(0, 1)) / count.sum())
    unit = np.where(unit > 0, unit, np.inf)
    # An absurd row is missed by every candidate, and would decide between them by chance.
    allowed = (4 * count[..., None] + _WILD_CELL) * unit
    share = np.square(np.divide(allowed, best, out=np.ones_like(best), where=best > allowed)) / unit
    cells = np.einsum("ftq,ftqab->ftab", share, products)
    losses: Floats = cells.sum(axis=1)
    # The median of small cells lies well below the mean.
    mean = np.diagonal(losses.sum(axis=0)).min() / (count.sum() * products.shape[2])
    return losses / (mean * _overdispersion(cells / mean, count)) if mean > 0 else losses


def _overdispersion(cells: Floats, count: Floats) -> float:
    """How much noisier the evidence between candidates is than independent, alike rows would give.

    A few extreme rows can hold most of it, and so can a shock that all tasks share in one fold.
    """
    total = cells.sum(axis=(0, 1))
    weights = blend_weights(total, np.full(len(total), 1 / len(total)))
    towards = np.eye(len(total)) - weights
    slopes = cells @ weights @ towards.T
    slopes -= count[..., None] * slopes.sum(axis=(0, 1)) / count.sum()
    expected = np.einsum("ab,bc,ac->a", towards, total, towards)
    distinct = expected > 1e-6
    if not distinct.any():
        return 1.0
    seen = np.maximum(np.square(slopes).sum(axis=(0, 1)), np.square(slopes.sum(axis=1)).sum(axis=0))
    return max(float(np.median(seen[distinct] / expected[distinct])), 1.0)


def blend_weights(loss: Floats, prior: Floats, *, pull: float = _PULL) -> Floats:
    """Non-negative weights (C,) that sum to 1 and minimise wᵀ loss w + pull ‖w − prior‖²."""
    # On the simplex w − prior = (I − prior 1ᵀ) w, so the objective is one quadratic form. Its
    # minimiser is that of ‖Rw‖² + (Σw − 1)² over w ≥ 0, rescaled.
    gap = np.eye(len(prior)) - prior[:, None]
    form = loss + pull * gap.T @ gap
    size = np.sqrt(np.maximum(np.diagonal(form), 1e-300))
    eigen, vectors = np.linalg.eigh(form / np.outer(size, size))
    system = np.vstack([(vectors * np.sqrt(np.maximum(eigen, 0))).T, size.min() / size])
    weights: Floats = nnls(system, np.append(np.zeros(len(prior)), 1.0))[0] / size
    weights[weights < _NEGLIGIBLE * weights.sum()] = 0
    weights /= weights.sum()
    return weights


def cautious_weights(loss: Floats, prior: Floats, doubted: Bools) -> Floats:
    """As ``blend_weights``, but the ``doubted`` candidates join only if they clearly help."""

    def among(tried: Bools) -> Floats:
        weights = np.zeros_like(prior)
        weights[tried] = blend_weights(loss[np.ix_(tried, tried)], prior[tried])
        return weights

    admitted, best = ~doubted, among(~doubted)
    for candidate in np.flatnonzero(doubted):
        tried = admitted | (np.arange(len(prior)) == candidate)
        trial = among(tried)
        if best @ loss @ best - trial @ loss @ trial > _CLEAR:
            admitted, best = tried, trial
    return best
