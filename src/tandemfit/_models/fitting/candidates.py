"""The models that the default blends: when each applies, and how it is fitted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.covariance import learn_diagonal, learn_full
from tandemfit._engine.solver import Solution, solve
from tandemfit._engine.tuning import Penalties
from tandemfit._models.fitting.training import Fit, Learned, Split, Training
from tandemfit._subspace.fitting import Settings, learn, learn_if_low_rank

_FEWEST_FOR_SUBSPACE = 5
_SUBSPACE_WORK = 1e8
"""Tasks times features cubed."""

Earlier = Mapping[str, Learned]
"""The candidates above this one in the table, to start from."""


@dataclass(frozen=True)
class BlendCandidate:
    fit: Callable[[Training, Earlier], Learned | None]
    """``None`` where it does not apply. Its rule is stored by type, in ``storage.rules``."""
    prior_weight: float = 0.0
    """Where the folds cannot tell, the blend leans to these weights."""
    most_features: float = np.inf
    """Beyond this, its cost grows much faster than what it can add."""
    doubted: bool = False
    """On small tasks it is so noisy that it joins only if it clearly helps."""
    shares: bool = True
    """Whether it knows anything of a new task."""
    describes: bool = False
    """Whether its posterior can stand for the blend's, in intervals and standard errors."""


def diagonal_fits(training: Training, start: Solution) -> Learned:
    def learn(_: int, split: Split, first: Fit | None) -> Fit:
        origin = first.solution if first else start
        return Fit.of(split.train, learn_diagonal(split.train, origin, warm=bool(first)))

    return Learned.gaussian(training.refit(learn))


def full_fits(training: Training, diagonal: Learned) -> Learned:
    def learn(i: int, split: Split, first: Fit | None) -> Fit:
        like = (diagonal.references[0].solution, first.solution) if first else None
        return Fit.of(split.train, learn_full(split.train, diagonal.references[i].solution, like))

    return Learned.gaussian(training.refit(learn))


def _subspace(training: Training, _: Earlier) -> Learned | None:
    """The spectral subspace fit, where it is cheap and the tasks differ in few directions."""
    whole = training.splits[0].plain
    d, n_tasks = whole.n_features, whole.n_tasks
    if d < 2 or n_tasks < _FEWEST_FOR_SUBSPACE or n_tasks * d**3 > _SUBSPACE_WORK:
        return None
    if (rule := learn_if_low_rank(whole)) is None:
        return None

    def coefficients(i: int, split: Split, _: Floats | None) -> Floats:
        own = learn(split.plain, Settings(spectral=True), rule) if i else rule
        return own.coefficients(split.plain)

    return Learned(rule, training.refit(coefficients), ())


def _joint(training: Training, _: Earlier) -> Learned | None:
    """The lines of the joint model. Only its variances allow for the doubt about the terms."""

    def learn(i: int, split: Split, _: Fit | None) -> Fit:
        return Fit.of(split.train, solve(split.train, training.priors[i], None))

    return Learned.gaussian(training.refit(learn)) if training.priors else None


CANDIDATES = {
    "pooled": BlendCandidate(lambda training, _: Learned.gaussian(training.pooled)),
    "separate": BlendCandidate(
        lambda training, _: Learned.gaussian(training.separate), doubted=True, shares=False
    ),
    "intercepts": BlendCandidate(
        lambda training, _: Learned.gaussian(training.ridges(Penalties(task=np.inf))), 0.2
    ),
    "ridge": BlendCandidate(
        lambda training, _: Learned.gaussian(training.ridges(Penalties())), 0.4, describes=True
    ),
    "diagonal": BlendCandidate(
        lambda training, fits: diagonal_fits(training, fits["ridge"].references[0].solution),
        prior_weight=0.2,
        most_features=300,
        describes=True,
    ),
    "full": BlendCandidate(
        lambda training, fits: full_fits(training, fits["diagonal"]),
        0.2,
        most_features=60,
        describes=True,
    ),
    "joint": BlendCandidate(_joint, 1.0, describes=True),
    "subspace": BlendCandidate(_subspace, doubted=True),
}
