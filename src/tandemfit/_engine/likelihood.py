"""Fisher scoring on the marginal likelihood, for any set of priors.

With H_t = WᵀW the whitened Gram matrix of a task and g_t = Wᵀr/σ its pull on the coefficients,
the deviance changes with the prior as

    d deviance = Σ_t tr(dΩ (q (H_t − H_t S⁻¹ H_t) − g_t g_tᵀ))

so at the optimum each variance explains as much (``trace``) as the data shows (``energy``). The
expected curvature is q Σ_t tr(H_t dΩ H_t dΩ). Steps are relative changes of the variances; one is
exact for a balanced design, and real tables take a handful.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.kernels.search import SHRINK_AT_MOST, scoring_moves
from tandemfit._engine.priors import Prior, whitened_under
from tandemfit._engine.reduced import Shared
from tandemfit._engine.solver import Solution, reduce
from tandemfit._errors import notify

Point = TypeVar("Point")
Kind = TypeVar("Kind", bound=Prior)

TOLERANCE = 1e-3
"""Stop when a step would lower the deviance by less than this. A change of 1 is one standard
error, so the result is far closer to the optimum than the optimum is to the truth."""
HIGHEST_START = 3.0
"""Far above this slope variance short tasks are interpolated, and the likelihood is flat."""
MAX_STEPS = 100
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
    share of what it gains, so that suits a fold, which starts near its optimum. Where ``enough`` is
    a standard error or more, the search also ends once its falls promise only a quarter of that,
    and seeks the shared variance from one that is ``near``.
    """
    lax = enough >= 1

    def evaluate(point: Point) -> tuple[float, Solution, Callable[[], Step[Point]]]:
        prior = search.prior(point)
        white = whitened_under(factors, prior)
        problem = reduce(white, prior, share_slopes=alpha_shared != np.inf)
        shared, value = problem.scored(alpha_shared, near if lax else 0.0)
        value += search.penalty(point)
        return value, Solution(prior, shared), partial(search.step, white, point, prior, shared)

    # Found here, these are found once: each whitened copy of the factors carries them.
    _ = factors.mean_square, alpha_shared == np.inf or factors.span
    value, solution, next_step = evaluate(start)
    if not solution.shared.noise.any():
        return solution
    stride, before, near = 1.0, 0.0, solution.shared.variance
    for taken in range(MAX_STEPS):
        step, length = next_step(), stride
        while step.gain * length > tolerance:
            del next_step  # and its whitening, which is as large as the factors
            trial_value, trial_solution, next_step = evaluate(step.to(length))
            fall = value - trial_value
            if suffices(fall, step.gain * length):
                break
            length *= shortening(fall, step.gain * length)
        else:
            return solution
        value, solution = trial_value, trial_solution
        near = solution.shared.variance
        stride = stretched(length, fall, step.gain * length) if taken else 1.0
        if fall < max(tolerance / 2, enough) or 4 * fall * fall < enough * before:
            return solution
        before = fall if lax else 0.0
    warn_of_unfinished()
    return solution


def warn_of_unfinished() -> None:
    notify(
        f"Tuning stopped after {MAX_STEPS} steps with the likelihood still rising. The fit is "
        "usable, but its penalties may not be the best."
    )


def suffices(fall: Any, promised: Any) -> Any:
    """Whether a step is to be taken, given the fall in deviance that its slope ``promised``."""
    return fall > 0.1 * np.minimum(promised, 1.0)


def shortening(fall: Any, promised: Any) -> Any:
    """For a step that is not: to the minimum of the parabola through its two values and slope."""
    return np.maximum(0.5 / (1 - np.minimum(fall, 0) / promised), 0.1)


def stretched(length: Any, fall: Any, promised: Any) -> Any:
    """The next step's length, by the same parabola.

    Along a flat ridge the expected curvature is too high, and every step falls short.
    """
    return np.maximum(length * 0.5 / np.maximum(1 - fall / promised, 0.5 / _STRETCH), 1.0)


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


class Move(NamedTuple):
    """A step on the logarithms of p variances, for each of G problems."""

    logs: Floats
    """(G, p)"""
    change: Floats
    """(G, 3, p) the relative changes, and the least and the most that a logarithm may move."""
    gain: Floats
    """(G,) as ``Step.gain``."""
    noise_change: Floats
    """(G,)"""

    @classmethod
    def of(
        cls,
        scores: Floats,
        fisher: Floats,
        logs: Floats,
        bounds: Floats,
        *,
        n_targets: int,
        n_rows: Floats,
        bend: Floats | None = None,
    ) -> "Move":
        """Fisher scoring inside ``bounds`` (G, 2, p). ``bend`` is a hyperprior's Hessian.

        ``scores`` (G, 3, p) are sums over the tasks, by the logarithm of each variance:
        tr(Ω_j (H − H S⁻¹ H)), gᵀ Ω_j g and tr(Ω_j H). ``fisher`` (G, p, p) is Σ tr(H Ω_j H Ω_k).
        """
        n, p = logs.shape
        moves, gains = np.empty((n, 8, p)), np.empty((n, 2))
        given = scores, fisher, np.zeros((p, p)) if bend is None else bend, logs, bounds
        scoring_moves(*given, n_targets, n_rows, np.empty((p, p)), moves, gains)
        return cls(logs, moves[:, :3], gains[:, 0], gains[:, 1])

    def to(self, length: Any) -> Floats:
        """(G, p) the logarithms at a fraction of the step: a number, or one for each problem."""
        # The variances are ratios to the noise, which falls as they rise.
        length = length / np.maximum(1 + length * self.noise_change, SHRINK_AT_MOST)
        ratio = np.maximum(1 + length[:, None] * self.change[:, 0], SHRINK_AT_MOST)
        return self.logs + np.minimum(
            np.maximum(np.log(ratio), self.change[:, 1]), self.change[:, 2]
        )


def scoring_step(
    sums: tuple[Floats, ...],
    logs: Floats,
    bounds: Floats,
    *,
    n_targets: int,
    n_rows: float,
    bend: Floats | None = None,
) -> Step[Floats]:
    """``Move`` for one problem, whose ``sums`` are the three scores and Fisher's matrix."""
    given = np.array([sums[:3]]), sums[3][None], logs[None], bounds[None]
    move = Move.of(*given, n_targets=n_targets, n_rows=np.array([n_rows]), bend=bend)
    return Step(float(move.gain[0]), lambda length: move.to(length)[0])
