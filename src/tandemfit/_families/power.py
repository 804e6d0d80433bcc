"""A root of a positive target, on which effects that multiply come nearer to adding.

With u the target's mean and k the root, z = k u (y / u)^(1/k). At the mean its slope is 1, so z's
effects and errors are of y's size. If z / (k u) has the mean m and the variance v, then

    E y = u (m^k + k (k − 1) / 2 · m^(k−2) v)

for a square root exactly, and for a cube root if the errors are symmetric.
"""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._families.sites import Normal

ROOTS = 1, 2, 3
_NEWTON_STEPS, _LEAST = 12, 1e-9


@dataclass(frozen=True)
class Power:
    root: Floats
    """(q,) 1 for a target that stays as it is."""
    unit: Floats
    """(q,) u"""

    def _where_rooted(self, new: Floats, old: Floats) -> Floats:
        return np.where(self.root > 1, new, old)

    def _relative(self, y: Floats) -> Floats:
        return np.maximum(y / self.unit, 0) ** (1 / self.root)

    def forward(self, y: Floats) -> Floats:
        return self._where_rooted(self.root * self.unit * self._relative(y), y)

    def back(self, z: Floats) -> Floats:
        return self.mean(Normal(z, np.zeros(1)))

    def _smeared(self, m: Floats, v: Floats) -> Floats:
        k = self.root
        return m**k + k * (k - 1) / 2 * m ** np.maximum(k - 2, 0) * v

    def mean(self, belief: Normal) -> Floats:
        """Of y, given a ``belief`` about z."""
        scale = self.root * self.unit
        found = self._smeared(np.maximum(belief.mean / scale, 0), belief.variance / scale**2)
        return self._where_rooted(self.unit * found, belief.mean)

    def slope(self, y: Floats) -> Floats:
        """Of y in z."""
        return np.maximum(self._relative(y), _LEAST) ** (self.root - 1)

    def secant(self, a: Floats, b: Floats) -> Floats:
        """The mean slope between two values of y."""
        a, b = self._relative(a), self._relative(b)
        return np.choose(self.root.astype(int) - 1, [1, (a + b) / 2, (a * a + a * b + b * b) / 3])

    def of_root(self, belief: Normal) -> Normal:
        """The belief about z that has this mean of y, and this variance at its ``slope``."""
        variance, scale = belief.variance / self.slope(belief.mean) ** 2, self.root * self.unit
        k, v, wanted = self.root, variance / scale**2, belief.mean / self.unit
        # The mean is convex in m, so Newton's method falls straight to it.
        m = self._relative(belief.mean)
        for _ in range(_NEWTON_STEPS):
            slope = k * m ** (k - 1) + 3 * v * (k == 3) + _LEAST
            m = np.maximum(m - (self._smeared(m, v) - wanted) / slope, 0)
        return Normal(self._where_rooted(m * scale, belief.mean), variance)
