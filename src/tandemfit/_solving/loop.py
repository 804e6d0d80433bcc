"""Solve the working rows and improve them in turn, until the posterior stops moving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from tandemfit._errors import notify
from tandemfit._families.family import Family
from tandemfit._solving.lines import MOST_TUNED
from tandemfit._solving.working import Kept, Latent, Streamed

Kind = TypeVar("Kind", bound=Latent)

TOLERANCE, MOST_SWEEPS = 0.02, 60
"""In posterior standard deviations: what is left moves a probability by less than 0.005."""
FOR_PREDICTING = 0.1
"""That adds a hundredth to the part of the error which comes from estimating."""
ROUGH = 0.3
"""For fits that only serve to be scored, or to start others."""
_EXACT, _MOST_EXACT = 1e-9, 500


class Solver(Protocol[Kind]):
    """The block engine's and the joint model's."""

    def __call__(self, working: Any, before: Sequence[Kind] | None) -> list[Kind]:
        """From working rows and the last posterior of each linear predictor, the next."""

    def widened(self, fit: Sequence[Kind]) -> "Solver[Kind]":
        """For classes: one that keeps the tuned prior, made up for what tuning misses."""


@dataclass(frozen=True)
class Settled(Generic[Kind]):
    """The ``latents`` are the posterior under the sites that ``working`` holds."""

    working: Kept | Streamed
    family: Family
    solver: Solver[Kind]
    latents: list[Kind]
    converged: bool

    def without(self, fold: int, most: int = 4) -> "Settled[Kind]":
        """A refit from the sites of all rows. Where a sweep is a pass over files, it gets one."""
        working = self.working.outside(fold)
        most = most if isinstance(working, Kept) else 1
        return iterate(working, self.family, self.solver, ROUGH, most, self.latents)

    def refits(
        self, folds: Sequence[int], each: Callable[..., Any] = map
    ) -> dict[int, "Settled[Kind]"]:
        return dict(zip(folds, each(self.without, folds), strict=True))


def iterate(
    working: Kept | Streamed,
    family: Family,
    solver: Solver[Kind],
    tolerance: float,
    most: int,
    start: Sequence[Kind] | None = None,
) -> Settled[Kind]:
    """At ``most`` so many solves. ``tolerance`` is the move to come, in standard deviations."""
    if family.squared_loss:
        return Settled(working, family, solver, solver(working, start), True)
    last = np.inf
    for sweep in range(1, most + 1):
        unsure = any(own.hurried for own in start or ())
        start = latents = solver(working, start)
        move = working.observe(family, latents)  # type: ignore[arg-type]  # streams have lines
        # Moves shrink geometrically, so two of them show what the rest add up to.
        ratio = float(np.clip(move / last, 0.25, 0.8)) if 0 < last < np.inf else working.bend
        converged = move < np.inf and move * ratio / (1 - ratio) < tolerance
        converged &= not (unsure or any(own.hurried for own in latents))
        if converged or sweep == most:
            break
        family = family if sweep < MOST_TUNED else family.frozen()
        family, last = working.improve(family, latents), move
    return Settled(working, family, solver, latents, converged)


def settle(
    working: Kept | Streamed, family: Family, solver: Solver[Kind], within: float = TOLERANCE
) -> Settled[Kind]:
    """A fit that is to be kept, ``within`` so many standard deviations of its limit."""
    tolerance, most = (within, MOST_SWEEPS) if family.averaged else (_EXACT, _MOST_EXACT)
    run = partial(iterate, working, family, tolerance=tolerance, most=most)
    fit = run(solver)
    widens = family.averaged and family.takes_labels
    if widens and (wider := solver.widened(fit.latents)) is not solver:
        fit = run(wider, start=fit.latents)
    if not fit.converged:
        notify(
            f"The fit was still moving after {most} rounds. It is usable, but its coefficients may "
            "be short of their best values, as when features separate the outcomes perfectly."
        )
    return fit
