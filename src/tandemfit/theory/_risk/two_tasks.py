"""Closed forms for two tasks with identity covariance, n rows each and one alpha_task.

The sum and the difference of the two tasks' coefficients decouple. Their prior variances are
k₊ = 1/alpha_task + 2/alpha_shared and k₋ = 1/alpha_task, and their posterior ones
p± = 1/(1/k± + m).
"""

import numpy as np
from scipy import optimize

from tandemfit._engine.arrays import Floats
from tandemfit._engine.reduced import SMALLEST_PENALTY


def two_task_weights(
    n: float, d: int, alpha_shared: float, alpha_task: float
) -> tuple[float, float, float]:
    """D_IL, C_MTL and N_NT: the weights of ‖B_1‖² + ‖B_2‖², ⟨B_1, B_2⟩ and σ² in the test risk."""
    own, shared = 1 / max(alpha_task, SMALLEST_PENALTY), 1 / max(alpha_shared, SMALLEST_PENALTY)
    prior = np.array([own + 2 * shared, own])

    def excess(log_m: float) -> float:
        """m (1 + δ) − n with δ = d (p₊ + p₋)/2, which rises with m."""
        m = np.exp(log_m)
        return float(m + d * np.mean(m * prior / (1 + m * prior)) - n)

    lowest = np.log(n / (1 + d * prior[0]))
    m = np.exp(optimize.brentq(excess, lowest - 1, np.log(n) + 1, xtol=1e-14))
    plus, minus = kept = 1 / (1 + m * prior)
    negative_transfer = 1 / (1 - d * m**2 / n * np.mean((prior * kept) ** 2))
    return (
        float((plus**2 + minus**2) / 4 * negative_transfer),
        float((plus**2 - minus**2) / 2 * negative_transfer),
        float(negative_transfer),
    )


def two_task_penalties(coef: Floats, noise: float) -> tuple[float, float]:
    """The best (alpha_shared, alpha_task) for (2, d, q) coefficients. It does not depend on n.

    The best prior variances are the truth's own: ⟨B_1, B_2⟩/d for the shared part and
    ‖B_1 − B_2‖²/2d for the rest. Tasks that point apart share nothing.
    """
    first, second = coef
    shared = max(float(np.sum(first * second)), 0.0)
    own = float(np.sum((first - second) ** 2) if shared else np.sum(coef**2)) / 2
    scale = len(first) * noise
    return scale / shared if shared else np.inf, scale / own if own else np.inf
