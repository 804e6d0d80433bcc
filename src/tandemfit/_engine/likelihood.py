"""Fisher scoring on the marginal likelihood, for any set of priors.

With H_t = WᵀW the whitened Gram matrix of a task and g_t = Wᵀr/σ its pull on the coefficients,
the deviance changes with the prior as

    d deviance = Σ_t tr(dΩ (q (H_t − H_t S⁻¹ H_t) − g_t g_tᵀ))

so at the optimum each variance explains as much (``trace``) as the data shows (``energy``). The
expected curvature is q Σ_t tr(H_t dΩ H_t dΩ). Steps are relative changes of the variances; one is
exact for a balanced design, and real tables take a handful.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.kernels.search import descend_in_box
from tandemfit._engine.priors import Prior, whitened_under
from tandemfit._engine.solver import Shared, Solution, reduce
from tandemfit._errors import notify

Point = TypeVar("Point")
Kind = TypeVar("Kind", bound=Prior)

TOLERANCE = 1e-3
"""Stop when a step would lower the deviance by less than this. A change of 1 is one standard
error, so the result is far closer to the optimum than the optimum is to the truth."""
SHRINK_AT_MOST = 0.03
GROW_AT_MOST = 300.0
HIGHEST_START = 3.0
"""Far above this slope variance short tasks are interpolated, and the likelihood is flat."""
_MAX_STEPS = 100
_STRETCH = 2.0


@dataclass(frozen=True)
class Step(Generic[Point]):
    gain: float
    """The fall in deviance that the gradient promises for the whole step."""
    to: Callable[[float], Point]
    """The point at a fraction of the step."""


class PriorSearch(Protocol[Point, Kind]):
    """A set of priors, with a way downhill in it."""

    def prior(self, point: Point) -> Kind: ...

    def penalty(self, point: Point) -> float:
        """What a hyperprior adds to the deviance."""

    def step(self, factors: Factors, point: Point, prior: Kind, shared: Shared) -> Step[Point]: ...


def maximise_likelihood(
    factors: Factors,
    search: PriorSearch[Point, Kind],
    start: Point,
    alpha_shared: float | None,
    tolerance: float = TOLERANCE,
    enough: float = 0.0,
    near: float = 0.0,
) -> Solution:
    """The likeliest prior in ``search``. An ``alpha_shared`` of ``None`` is chosen with it.

    A step that lowers the deviance by less than ``enough`` is the last. Each step leaves a small
    share of what it gains, so that suits a fold, which starts near its optimum. Such a fit may
    also seek the shared variance from one that is ``near``.
    """

    def evaluate(point: Point) -> tuple[float, Solution, Callable[[], Step[Point]]]:
        prior = search.prior(point)
        white = whitened_under(factors, prior)
        problem = reduce(white, prior, share_slopes=alpha_shared != np.inf)
        shared, value = problem.scored(alpha_shared, near if enough else 0.0)
        value += search.penalty(point)
        return value, Solution(prior, shared), partial(search.step, white, point, prior, shared)

    # Found here, these are found once: each whitened copy of the factors carries them.
    _ = factors.mean_square, alpha_shared == np.inf or factors.span
    value, solution, next_step = evaluate(start)
    if not solution.shared.noise.any():
        return solution
    stride, near = 1.0, solution.shared.variance
    for taken in range(_MAX_STEPS):
        step, length = next_step(), stride
        while step.gain * length > tolerance:
            del next_step  # and its whitening, which is as large as the factors
            trial_value, trial_solution, next_step = evaluate(step.to(length))
            fall = value - trial_value
            if fall > 0.1 * min(step.gain * length, 1.0):
                break
            # The minimum of the parabola through the two values and the slope.
            length *= max(0.5 / (1 - fall / (step.gain * length)), 0.1) if fall < 0 else 0.5
        else:
            return solution
        value, solution = trial_value, trial_solution
        near = solution.shared.variance
        # Along a flat ridge the expected curvature is too high, and every step falls short.
        # The parabola through the two values and the slope says by how much, once the first
        # step has come near enough for it to hold.
        kept = fall / (step.gain * length)
        if taken:
            stride = max(length * min(0.5 / max(1 - kept, 1e-9), _STRETCH), 1.0)
        if fall < max(tolerance / 2, enough):
            return solution
    notify(
        f"Tuning stopped after {_MAX_STEPS} steps with the likelihood still rising. The fit is "
        "usable, but its penalties may not be the best."
    )
    return solution


def negligible(factors: Factors) -> float:
    """The fall in deviance that goes with a fall of the error by about a thousandth."""
    return float(factors.count.sum() / 1000)


def noise_scale(shared: Shared) -> Floats:
    """(q,) 1/σ for each target, and 0 for a constant one, which has no say in tuning."""
    noise = shared.noise
    return np.where(noise > 0, noise, np.inf) ** -0.5


def noise_rows(factors: Factors) -> float:
    """The rows from which the noise is estimated. A known noise is as good as infinitely many."""
    return np.inf if factors.scaling.known_noise else float(factors.count.sum())


@dataclass(frozen=True)
class Scores:
    """Sums over the tasks for p variances, each differentiated with respect to its logarithm."""

    trace: Floats
    """(p,) Σ tr(Ω_j (H − H S⁻¹ H))"""
    energy: Floats
    """(p,) Σ gᵀ Ω_j g"""
    full_trace: Floats
    """(p,) Σ tr(Ω_j H)"""
    fisher: Floats
    """(p, p) Σ tr(H Ω_j H Ω_k)"""


def scoring_step(
    scores: Scores,
    logs: Floats,
    bounds: tuple[Floats, Floats],
    *,
    n_targets: int,
    n_rows: float,
    hyperprior: tuple[Floats, Floats] | None = None,
) -> Step[Floats]:
    """One step on log-variances inside ``bounds``; ``hyperprior`` is a gradient and a Hessian."""
    # The shared part absorbs a share of each variance's information; so does the profiled noise.
    trace = scores.trace
    left = np.sqrt(np.minimum(np.maximum(trace, 0) / (scores.full_trace + 1e-300), 1))
    fisher = scores.fisher * (n_targets * left * left[:, None])
    taken = float(trace.sum())
    n_rows = max(n_rows - float(scores.full_trace.sum()) + taken, taken, 1e-9)
    size, gradient = fisher.diagonal(), n_targets * trace - scores.energy
    fisher = fisher - trace * (n_targets / n_rows) * trace[:, None]
    if hyperprior is not None:
        gradient, fisher = gradient + hyperprior[0], fisher + hyperprior[1]
        size = size + hyperprior[1].diagonal()
    low = np.maximum(bounds[0] - logs, math.log(SHRINK_AT_MOST))
    # A variance too small to matter yet may grow by any factor: the likelihood is linear there.
    room = GROW_AT_MOST / np.sqrt(np.minimum(np.maximum(size, 1e-24), 1))
    high, change = np.minimum(bounds[1] - logs, np.log(room)), np.zeros(len(logs))
    descend_in_box(gradient, fisher, size, np.expm1(low), np.expm1(high), change)
    noise_change = min(max(-float(trace @ change) / n_rows, SHRINK_AT_MOST - 1), 0)

    def to(length: float) -> Floats:
        # The variances are ratios to the noise, which falls as they rise.
        ratio = 1 + length / max(1 + length * noise_change, SHRINK_AT_MOST) * change
        return logs + np.minimum(np.maximum(np.log(np.maximum(ratio, SHRINK_AT_MOST)), low), high)

    return Step(float(-gradient @ change), to)
