"""Solve the working rows and improve them in turn, until the posterior stops moving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from tandemfit._families.lines import MOST_TUNED
from tandemfit._families.outcome import Outcome
from tandemfit._families.working import Kept, Latent, Streamed

Kind = TypeVar("Kind", bound=Latent)
Solver = Callable[[Any, Sequence[Kind] | None], list[Kind]]
"""From working rows and the last posterior of each linear predictor, the next."""


@dataclass(frozen=True)
class Propagated(Generic[Kind]):
    """The ``latents`` are the posterior under the sites that ``working`` holds."""

    working: Kept | Streamed
    outcome: Outcome
    latents: list[Kind]
    settled: bool


def propagate(
    working: Kept | Streamed,
    outcome: Outcome,
    solver: Solver[Kind],
    *,
    tolerance: float,
    most: int,
    start: Sequence[Kind] | None = None,
) -> Propagated[Kind]:
    """At ``most`` so many solves. ``tolerance`` is the move to come, in standard deviations."""
    last = np.inf
    for sweep in range(1, most + 1):
        unsure = any(own.hurried for own in start or ())
        start = latents = solver(working, start)
        move = working.observe(outcome, latents)  # type: ignore[arg-type]  # streams have lines
        # Moves shrink geometrically, so two of them show what the rest add up to.
        ratio = float(np.clip(move / last, 0.25, 0.8)) if 0 < last < np.inf else working.bend
        settled = move < np.inf and move * ratio / (1 - ratio) < tolerance
        settled &= not (unsure or any(own.hurried for own in latents))
        if settled or sweep == most:
            break
        outcome = outcome if sweep < MOST_TUNED else outcome.frozen()
        outcome, last = working.improve(outcome, latents), move
    return Propagated(working, outcome, latents, settled)
