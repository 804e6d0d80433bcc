"""The shared ridge solver on series that lie in shards, and the search for its penalties."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Factors
from tandemfit._engine.priors import Isotropic
from tandemfit._engine.reduced import Pooled
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import pool, task_coefficients
from tandemfit._engine.statistics import Statistics
from tandemfit._sources.shards import Shards
from tandemfit.forecast._windows.moments import WindowMoments


@dataclass(frozen=True)
class FactoredSeries:
    """The series of one panel, factored."""

    task: Ints
    factors: Factors
    held_out: Any = None
    """Whatever scores coefficients on these series' validation parts."""

    @classmethod
    def of(
        cls, task: Ints, moments: WindowMoments, gain: Floats, held_out: Any = None
    ) -> "FactoredSeries":
        """Feature j is multiplied by ``gain[j]``, which divides its penalties by the square."""
        zeros = np.zeros((len(task), moments.products.shape[2]))
        statistics = Statistics.from_moments(
            moments.count, zeros, moments.products, moments.squares
        )
        return cls(task, factorize(statistics, Scaling(zeros[0], gain, False)), held_out)

    def coefficients(self, alpha_task: float, shared: Floats) -> Floats:
        """(B, d, q) on the features as they were, given the solver's shared coefficients."""
        coef = task_coefficients(self.factors, Isotropic(1 / alpha_task), shared)
        return coef[:, 1:] * self.factors.scaling.gain[:, None]


class SeriesRidge:
    """All the parts, as the solver reads them: through sums over their blocks."""

    span = None

    def __init__(self, parts: Shards[FactoredSeries], gain: Floats) -> None:
        self.parts, self.n_features = parts, len(gain)
        self.scaling = Scaling(np.zeros(len(gain)), gain, False)

        def size(part: FactoredSeries) -> tuple[float, float]:
            count = float(part.factors.count.sum())
            return count, count * part.factors.mean_square if count else 0.0

        count, energy = parts.total(size)
        self.count, self.mean_square = np.array([count]), energy / count if energy else 1.0

    def total(self, function: Callable[..., tuple[Any, ...]], *args: Any) -> tuple[Any, ...]:
        return self.parts.total(lambda part: part.factors.total(function, *args))

    def pool(self, alpha_task: float) -> Pooled:
        return pool(self, Isotropic(1 / alpha_task))

    def solve(self, alpha_task: float, alpha_shared: float | None, n_series: int) -> Floats:
        """(T + 1, d, q) coefficients, the shared ones last; only those if all is shared."""
        shared = self.pool(alpha_task).shared(alpha_shared).coef
        population = shared[1:] * self.scaling.gain[:, None]
        if alpha_task == np.inf:
            return population[None]
        coef = np.tile(population, (n_series + 1, 1, 1))
        for task, own in self.parts.collect(lambda p: (p.task, p.coefficients(alpha_task, shared))):
            coef[task] = own
        return coef


def descend(loss: Callable[[int], float], start: int, rungs: int, tolerance: float) -> int:
    """Walk from ``start`` along ``range(rungs)`` while the loss falls by over that share."""
    best, lowest = start, loss(start)
    for direction in (1, -1):
        while 0 <= best + direction < rungs:
            trial = loss(best + direction)
            if not trial < lowest - tolerance * abs(lowest):
                break
            best, lowest = best + direction, trial
        if best != start:
            break
    return best
