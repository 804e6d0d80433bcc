"""Exponential smoothing at many paces, averaged by how well each has lately forecast.

Each pace is a level and a damped trend in error-correction form:

    e = x − (level + φ·trend);   level ← level + φ·trend + α·e;   trend ← φ·trend + β·e.

With S the discounted sum of a pace's squared errors over n effective points, its weight is its
prior times S^(−n/2): the Gaussian likelihood with the variance profiled out.
"""

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.compiled import Matrix, Out, Stack, kernel

PACES = np.array(
    [
        *[(alpha, 0, 0) for alpha in (0, 0.01, 0.03, 0.07, 0.15, 0.3, 0.5, 0.75, 1)],
        *[(0.1, 0.005, 0.99), (0.2, 0.02, 0.98), (0.35, 0.05, 0.96)],
        *[(0.55, 0.12, 0.9), (0.8, 0.3, 0.85), (1, 0.6, 0.8)],
    ]
)
"""α, β and φ."""
_PRIOR = np.where(PACES[:, 1] > 0, 0.3, 1.0)
_HALF_LIVES = 5  # in a window


@kernel
def _run(windows: Matrix, paces: Matrix, discount: float, states: Out[Stack]) -> None:
    """For (m, L) windows, the (m, 4, P) last levels and trends, then S and n. NaN is skipped."""
    alpha, beta, phi = paces[:, 0].copy(), paces[:, 1].copy(), paces[:, 2].copy()
    for row in range(len(windows)):
        level, trend, squares = states[row, 0], states[row, 1], states[row, 2]
        seen, effective = 0, 0.0
        for x in windows[row]:
            if np.isnan(x):
                for p in range(len(paces)):
                    trend[p] *= phi[p]
                    level[p] += trend[p]
                continue
            seen += 1
            # Until a pace has seen as many points as it remembers, its level is their mean.
            least, counts = 1 / seen, 1.0 * (seen > 1)
            effective = discount * effective + counts
            for p in range(len(paces)):
                error = x - level[p] - phi[p] * trend[p]
                level[p] += phi[p] * trend[p] + max(alpha[p], least) * error
                trend[p] = phi[p] * trend[p] + counts * beta[p] * error
                squares[p] = discount * squares[p] + counts * error * error
        for p in range(len(paces)):
            states[row, 3, p] = effective


def smoothed_forecast(windows: Floats, horizon: int) -> Floats:
    """(..., horizon) from (..., L) windows, in which NaN is a value to pass over."""
    lookback = windows.shape[-1]
    rows = windows.reshape(-1, lookback)
    states = np.zeros((len(rows), 4, len(PACES)))
    _run(rows, PACES, 0.5 ** (_HALF_LIVES / lookback), states)
    level, trend, squares, count = states.swapaxes(0, 1)
    # Errors at the size of rounding tell nothing.
    squares = squares + 1e-24 * level.max(axis=1, keepdims=True) ** 2 + 1e-300
    weights = _PRIOR * (squares.min(axis=1, keepdims=True) / squares) ** (count / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    reach = (PACES[:, 2:] ** np.arange(1, horizon + 1)).cumsum(axis=1)
    forecast: Floats = np.vecdot(weights, level)[:, None] + (weights * trend) @ reach
    return forecast.reshape(*windows.shape[:-1], horizon)
