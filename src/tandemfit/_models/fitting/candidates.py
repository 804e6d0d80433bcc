"""The models that the default blends: when each applies, and how it is fitted."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.covariance import learn_diagonal, learn_full
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.likelihood import negligible
from tandemfit._engine.priors import Covariance
from tandemfit._engine.solver import Solution
from tandemfit._engine.tuning import Penalties
from tandemfit._models.fitting.training import Fit, Learned, Split, Training
from tandemfit._subspace.fitting import learn_if_low_rank

_SAME = 0.001
"""Fits whose predictions differ by this share of the noise variance cannot differ more in error."""
_SMALL_TABLE = 5000
_FEWEST_FOR_SUBSPACE = 5
_TRIAL_PASSES = 3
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
    trial: Callable[[Factors, bool], Floats | None] | None = None
    """For a costly candidate that seldom helps: its coefficients on one fold, roughly until it
    shows promise. Only if the folds show that it helps is ``fit`` called, for all the rows."""
    with_terms: bool = False
    """Whether it is worth its time beside the joint model, which has a diagonal covariance."""


def diagonal_fits(training: Training, start: Solution, simpler: Learned | None = None) -> Learned:
    first = Fit.of(
        training.whole, learn_diagonal(training.whole, start, _enough(training, simpler))
    )

    def retune(_: int, split: Split) -> Solution:
        return learn_diagonal(split.train, first.solution, warm=True)

    return _with_folds(training, first, training.whole.n_features + 1, retune, simpler)


def full_fits(training: Training, diagonal: Learned, simpler: Learned | None = None) -> Learned:
    centre, m = diagonal.references[0].solution, training.whole.n_features + 1
    first = Fit.of(training.whole, learn_full(training.whole, centre, _enough(training, simpler)))

    def retune(i: int, split: Split) -> Solution:
        # Correlations converge slowly. From those of all rows, a fold that stopped early would
        # flatter its error by a tenth; from none, stopping early costs a thousandth.
        own = diagonal.references[i].solution
        own = own if isinstance(own.prior, Covariance) else centre
        return learn_full(split.train, own, negligible(training.whole))

    return _with_folds(training, first, m * (m + 1) // 2, retune, simpler)


def _enough(training: Training, simpler: Learned | None) -> float:
    """A candidate beside a ``simpler`` one only predicts. Its folds start from it, so it goes on
    for longer than they do."""
    return 0.0 if simpler is None else negligible(training.whole) / 10


def _with_folds(
    training: Training,
    first: Fit,
    n_variances: int,
    retune: Callable[[int, Split], Solution],
    simpler: Learned | None,
) -> Learned:
    """The fit to all rows, then the folds'. Those of a ``simpler`` fit serve if it is the same."""
    if simpler is not None:
        (apart,) = training.whole.total(_squared_change, first.coef, simpler.coefs[0])
        if (apart <= _SAME * training.whole.count.sum() * first.solution.shared.noise).all():
            return Learned.gaussian([first, *simpler.references[1:]])
    if training.settles(n_variances):
        folds = training.on_folds(lambda _, split: Fit.under(split.train, first.solution))
    else:
        folds = training.on_folds(lambda i, split: Fit.of(split.train, retune(i, split)))
    return Learned.gaussian([first, *folds])


def _squared_change(block: Block, new: Floats, old: Floats) -> tuple[Floats]:
    return (np.square(block.design @ (new[block.tasks] - old[block.tasks])).sum(axis=(0, 1)),)


def _try_subspace(factors: Factors, promising: bool) -> Floats | None:
    """The spectral subspace fit, where it is cheap and the tasks differ in few directions."""
    d, n_tasks = factors.n_features, factors.n_tasks * (factors.n_groups == 1)
    if d < 2 or n_tasks < _FEWEST_FOR_SUBSPACE or n_tasks * d**3 > _SUBSPACE_WORK:
        return None
    rule = learn_if_low_rank(factors, None if promising else _TRIAL_PASSES)
    return None if rule is None else rule.coefficients(factors)


def _intercepts(training: Training, _: Earlier) -> Learned | None:
    """Common slopes, for tables too small to show how far the slopes differ.

    On a larger one the ridge finds them itself, and this would only drag the coefficients.
    """
    if training.whole.count.sum() > _SMALL_TABLE * training.whole.n_groups and not training.priors:
        return None
    return Learned.gaussian(training.ridges(Penalties(task=np.inf)))


def _subspace(training: Training, _: Earlier) -> Learned | None:
    whole = training.splits[0].plain
    rule = learn_if_low_rank(whole)
    return None if rule is None else Learned(rule, [rule.coefficients(whole)], ())


def _joint(training: Training, _: Earlier) -> Learned | None:
    """The lines of the joint model. Only its variances allow for the doubt about the terms."""

    def learn(i: int, split: Split, _: Fit | None) -> Fit:
        return Fit.solved(split.train, training.priors[i], None)

    return Learned.gaussian(training.refit(learn)) if training.priors else None


def _full(training: Training, fits: Earlier) -> Learned | None:
    diagonal = fits["joint" if training.priors else "diagonal"]
    if training.priors and not isinstance(training.priors[0], Covariance):
        return None
    return full_fits(training, diagonal, diagonal)


CANDIDATES = {
    "pooled": BlendCandidate(
        lambda training, _: Learned.gaussian(training.pooled), with_terms=True
    ),
    "separate": BlendCandidate(
        lambda training, _: Learned.gaussian(training.separate), doubted=True, shares=False
    ),
    "intercepts": BlendCandidate(_intercepts, 0.2, with_terms=True),
    "ridge": BlendCandidate(
        lambda training, _: Learned.gaussian(training.ridges(Penalties())),
        0.4,
        describes=True,
        with_terms=True,
    ),
    "diagonal": BlendCandidate(
        lambda training, fits: diagonal_fits(
            training, fits["ridge"].references[0].solution, fits["ridge"]
        ),
        prior_weight=0.2,
        most_features=300,
        describes=True,
    ),
    "joint": BlendCandidate(_joint, 1.0, describes=True, with_terms=True),
    "full": BlendCandidate(_full, 0.2, most_features=60, describes=True, with_terms=True),
    "subspace": BlendCandidate(_subspace, doubted=True, trial=_try_subspace),
}
