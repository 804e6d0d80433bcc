"""Longer steps for variances that creep towards their optimum.

MacKay's update converges only linearly, and working rows, which are made for the present variances,
hold those back: with two rows a task, a step of tuning covers a quarter of the way. Two steps in a
row show that share, and the rest is added.
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats

_WORTH = 1.25
"""A smaller factor is not worth another solve."""


@dataclass(frozen=True)
class Pace:
    step: Floats
    """The last that tuning asked for, in the logarithms."""
    factor: Floats
    """By which it was lengthened."""

    @classmethod
    def none(cls, variances: Floats) -> "Pace":
        return cls(np.zeros_like(variances), np.ones_like(variances))

    def move(
        self, last: Floats, wanted: Floats, fastest: Floats | float = 4.0, longest: float = 0.5
    ) -> tuple[Floats, "Pace"]:
        """Where to go when tuning asks to go from ``last`` to ``wanted``.

        A step grows at most ``fastest`` times, and by at most ``longest`` in the logarithm.
        """
        step = np.log(np.maximum(wanted, 1e-300) / np.maximum(last, 1e-300))
        ratio = np.divide(step, self.step, out=np.zeros_like(step), where=self.step != 0)
        factor = np.minimum(self.factor / np.maximum(1 - ratio, 1 / 4), fastest)
        factor = np.where((factor > _WORTH) & (np.abs(step) < 1), factor, 1)
        added = np.clip((factor - 1) * step, -longest, longest)
        taken = 1 + np.divide(added, step, out=np.zeros_like(step), where=step != 0)
        return wanted * np.exp(added), Pace(step, taken)
