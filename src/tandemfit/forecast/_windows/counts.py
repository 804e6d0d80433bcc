"""Quantiles of series that are often zero, or count few things: negative binomial ones.

Values are counted in grains, the least that a series sells. With mean μ, the variance is
a·φ·μ + b·μ², where φ is the series' own lumpiness, and a and b are chosen for each step.
"""

import numpy as np
from scipy import special

from tandemfit._engine.arrays import Bools, Floats

SHAPES = np.array([(a, b) for a in (0.7, 1, 1.4, 2, 3) for b in (0, 0.03, 0.1, 0.3, 1, 3)])
"""The pairs (a, b) to choose among."""
_PRIOR = (
    -0.5 * (np.log(SHAPES[:, 0] / 1.2) / 0.5) ** 2 - 0.5 * np.log(SHAPES[:, 1] / 0.1 + 0.1) ** 2 / 4
)


def _parameters(mean: Floats, lumpiness: Floats, a: Floats, b: Floats) -> tuple[Floats, Floats]:
    ratio = np.maximum(a * lumpiness + b * mean, 1.001)
    return mean / (ratio - 1), 1 / ratio


def likelihoods(truth: Floats, mean: Floats, lumpiness: Floats, scored: Bools) -> Floats:
    """(shapes + 1, H) sums of log likelihoods over the ``scored`` (B, m, H), then their count."""
    step, horizon = np.nonzero(scored)[2], scored.shape[2]
    count, mean, lumpiness = (
        np.broadcast_to(a, scored.shape)[scored] for a in (truth, mean, lumpiness)
    )
    sold, sums = count > 0, []
    for a, b in SHAPES:
        size, chance = _parameters(mean, lumpiness, a, b)
        log = size * np.log(chance)
        n, r = count[sold], size[sold]
        log[sold] += special.gammaln(n + r) - special.gammaln(r) + n * np.log1p(-chance[sold])
        sums.append(np.bincount(step, log, horizon))
    return np.array([*sums, np.bincount(step, minlength=horizon)], dtype=np.float64)


def likeliest(sums: Floats, independent: float) -> Floats:
    """(H, 2) the pair for each step, from its neighbours' `likelihoods` too.

    ``independent`` is how many independent errors all the steps hold together.
    """
    horizon = sums.shape[1]
    knots = np.unique(np.geomspace(1, horizon, 6).round())
    nearness = np.exp(-2 * np.log(np.arange(1, horizon + 1)[:, None] / knots) ** 2)
    smooth = sums @ nearness
    evidence = smooth[:-1] * np.minimum(independent / np.maximum(smooth[-1], 1e-9), 1)
    posterior = special.softmax(evidence + _PRIOR[:, None], axis=0)
    steps = np.arange(1, horizon + 1)
    return np.stack([np.interp(steps, knots, own) for own in SHAPES.T @ posterior], axis=1)


def quantiles(mean: Floats, lumpiness: Floats, shape: Floats, shares: Floats) -> Floats:
    """(shares, n) in grains. A count k above zero is spread from k − ½ to k + ½."""
    size, chance = _parameters(mean, lumpiness, *shape.T)
    found = np.zeros((len(shares), len(mean)))
    for row, share in zip(found, shares, strict=True):
        sold = chance**size < share
        row[sold] = special.nbdtrik(share, size[sold], chance[sold]) + 0.5
    return found
