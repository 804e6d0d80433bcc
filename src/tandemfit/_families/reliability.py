"""What was predicted beside what happened, from the lowest predictions to the highest."""

import numpy as np

from tandemfit._engine.arrays import Floats, Ints

BINS = 2048
N_SHARES = 10
"""What a model keeps of its held-out rows."""


def bins(predicted: Floats, *, bounded: bool) -> Ints:
    """Of positive predictions; probabilities are ``bounded``. They are fine, and fixed."""
    size = np.log(predicted / (1 - predicted + 1e-16 if bounded else 1) + 1e-300)
    return (BINS * (0.5 + 0.5 * size / (np.abs(size) + 4))).astype(np.intp)


def tally(place: Ints, predicted: Floats, actual: Floats, weight: Floats) -> Floats:
    """(K, BINS, 3) the rows in each bin, and the sums of their predictions and outcomes.

    The arguments are (n, K), or (n, 1) for ``weight``. Tallies add.
    """
    each = zip(place.T, predicted.T, actual.T, np.broadcast_to(weight, place.shape).T, strict=True)
    return np.array(
        [
            [np.bincount(own, values, BINS) for values in (rows, rows * mean, rows * found)]
            for own, mean, found, rows in each
        ]
    ).mT


def in_shares(sums: Floats, n_shares: int) -> Floats:
    """(..., n_shares, c) from ``sums`` (..., bins, c), whose first column counts the rows.

    Each share has equally many rows. A bin on a border is split.
    """
    if sums.ndim > 2:
        return np.stack([in_shares(own, n_shares) for own in sums])
    running = np.cumsum(np.vstack([np.zeros(sums.shape[1]), sums]), axis=0).T
    borders = np.linspace(0, running[0, -1], n_shares + 1)
    return np.diff([np.interp(borders, running[0], column) for column in running]).T
