"""Each group's own penalties, by the steps of ``maximise_likelihood`` taken in all at once."""

from typing import NamedTuple

import numpy as np

from tandemfit._engine import likelihood, tuning
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import Block
from tandemfit._engine.groups import GroupedFactors, GroupedIsotropic, GroupProblems
from tandemfit._engine.likelihood import Move
from tandemfit._engine.priors import SMALLEST_INTERCEPT_PENALTY, Isotropic, whitened_under
from tandemfit._engine.reduced import SMALLEST_PENALTY, Shared
from tandemfit._engine.solver import Solution, solve


class _Searches(NamedTuple):
    """Where each of G groups stands."""

    fixed: Floats
    """(G, 2) the slopes' and the intercept's variance; NaN for one that is tuned."""
    bounds: Floats
    """(G, 2, 2) on their logarithms."""
    logs: Floats
    """(G, 2)"""
    deviance: Floats
    change: Floats
    """This and the next two are the ``Move`` from here."""
    gain: Floats
    noise_change: Floats
    length: Floats
    """The fraction of it to try next."""
    taken: Floats

    def variances(self, logs: Floats) -> Floats:
        return np.where(np.isnan(self.fixed), np.exp(logs), self.fixed)


@tuning.tune_by_likelihood.register
def tune_each_group(
    factors: GroupedFactors,
    penalties: tuning.Penalties,
    *,
    start: Solution | None = None,
    tolerance: float = likelihood.TOLERANCE,
    enough: float = 0.0,
    rough: bool = False,
) -> Solution:
    _, n_tasks, unit = factors.sizes
    fixed, given, n = np.full((factors.n_groups, 2), np.nan), None, factors.n_groups
    # A lone task has nobody to differ from: its shared part is its own.
    fixed[n_tasks < 2] = np.nan if penalties.shared == np.inf else 0, 0
    if isinstance(penalties.task, np.ndarray):
        given = 1 / np.maximum(penalties.task, SMALLEST_PENALTY * unit[factors.groups])
        fixed[:, 0] = 0
    elif penalties.task is not None:
        fixed[:, 0] = 1 / np.maximum(penalties.task, SMALLEST_PENALTY * unit)
    if penalties.intercept is not None:
        fixed[:, 1] = 1 / max(penalties.intercept, SMALLEST_INTERCEPT_PENALTY)
    units = np.column_stack([unit, np.ones(n)])
    bounds, first = np.log(tuning.VARIANCES / units[:, None]), tuning.FIRST_GUESS / units
    first[:, 0] /= factors.n_features
    if start and isinstance(start.prior, GroupedIsotropic):
        first[:] = start.prior.variances
    first[:, 0] = np.minimum(first[:, 0], likelihood.HIGHEST_START / unit)
    logs = np.clip(np.log(np.maximum(first, 1e-300)), bounds[:, 0], bounds[:, 1])
    bounds = np.where(np.isnan(fixed)[:, None], bounds, logs[:, None])
    searches = _Searches(fixed, bounds, logs, *np.zeros((6, n)))
    if np.isnan(fixed).any():
        climb = _Climb(penalties.shared, given, tolerance, max(tolerance / 2, enough))
        logs = climb.from_(factors, climb.arrive(factors, searches, logs), likelihood.MAX_STEPS)
    prior = GroupedIsotropic.of(searches.variances(logs), factors.groups, given)
    return solve(whitened_under(factors, prior), prior, penalties.shared)


class _Climb(NamedTuple):
    alpha_shared: float | None
    given: Floats | None
    tolerance: float
    enough: float

    def arrive(self, factors: GroupedFactors, old: _Searches, logs: Floats) -> _Searches:
        """The searches, were they all to move to ``logs``."""
        prior = GroupedIsotropic.of(old.variances(logs), factors.groups, self.given)
        _ = factors.sizes  # found here, they are found once
        white = whitened_under(factors, prior)
        assert isinstance(white, GroupedFactors)
        problems = GroupProblems.of(white, prior, self.alpha_shared != np.inf)
        shared, deviance = problems.solved(self.alpha_shared)
        (sums,) = white.total(_scores, prior, shared, factors.groups, factors.n_groups)
        n_rows, n_tasks, _ = factors.sizes
        if prior.flat:
            n_rows = n_rows - n_tasks * (n_tasks > 1)
            sums[n_tasks > 1, 0:3:2, 1] = 0
        given = sums[:, :3], sums[:, 3:], logs, old.bounds
        move = Move.of(*given, n_targets=factors.n_targets, n_rows=n_rows)
        return _Searches(*old[:2], logs, deviance, *move[1:], np.ones(len(logs)), old.taken)

    def from_(self, factors: GroupedFactors, now: _Searches, steps: int) -> Floats:
        """(G, 2) the logarithms at which the searches end. Those that have ended are dropped."""
        going = now.gain * now.length > self.tolerance
        while steps and 2 * going.sum() > len(going):
            steps, promised = steps - 1, np.where(going, now.gain * now.length, 1)
            move = Move(now.logs, now.change, now.gain, now.noise_change)
            new = self.arrive(factors, now, move.to(now.length))
            fall = now.deviance - new.deviance
            moves = going & likelihood.suffices(fall, promised)
            stride = np.where(now.taken, likelihood.stretched(now.length, fall, promised), 1)
            now = _either(
                moves,
                new._replace(length=stride, taken=now.taken + 1),
                now._replace(length=now.length * likelihood.shortening(fall, promised)),
            )
            going &= ~(moves & (fall < self.enough)) & (now.gain * now.length > self.tolerance)
        logs = now.logs.copy()
        if steps and going.any():
            rest = _Searches(*(own[going] for own in now))
            logs[going] = self.from_(factors.only(going), rest, steps)
        elif going.any():
            likelihood.warn_of_unfinished()
        return logs


def _either(chosen: Bools, first: _Searches, second: _Searches) -> _Searches:
    return _Searches(*(np.where(chosen, a.T, b.T).T for a, b in zip(first, second, strict=True)))


def _scores(
    block: Block, prior: Isotropic, shared: Shared, groups: Ints, n_groups: int
) -> tuple[Floats]:
    return tuning.scores_by(block, prior, shared, groups[block.tasks], n_groups)
