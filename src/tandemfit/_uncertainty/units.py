"""From scaled coefficients to the reported ones: in the user's units, labels as contrasts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.scaling import Scaling


def contrasted(coef: Floats, reference: Ints) -> Floats:
    """(..., 1 + d) with each label less its ``reference`` (d,), and the intercept at those."""
    if not len(labels := np.flatnonzero(reference >= 0)):
        return coef
    result = coef.copy()
    result[..., 1 + labels] -= coef[..., 1 + reference[labels]]
    result[..., 0] += coef[..., 1 + np.unique(reference[labels])].sum(axis=-1)
    return result


def of_groups(values: Floats, group: Ints) -> Floats:
    """``values`` (G, ...) for each entry of ``group``. A single group's are left to broadcast."""
    return values if len(values) == 1 else values[group]


@dataclass(frozen=True)
class Units:
    """Of G groups, each with its own scaling."""

    centre: Floats
    """(G, d + q)"""
    gain: Floats
    """(G, d)"""
    intercept: bool
    reference: Ints
    """(d,) the feature that a label is compared with; -1 for a number."""

    @classmethod
    def of(cls, scalings: Sequence[Scaling], reference: Ints | None = None) -> "Units":
        centre, gain = np.array([s.centre for s in scalings]), np.array([s.gain for s in scalings])
        reference = np.full(gain.shape[1], -1) if reference is None else reference
        return cls(centre, gain, scalings[0].intercept, reference)

    def at(self, group: Ints) -> "Units":
        centre, gain = of_groups(self.centre, group), of_groups(self.gain, group)
        return Units(centre, gain, self.intercept, self.reference)

    @property
    def of_intercept(self) -> Floats:
        """(G, 1 + d) the reported intercept, as a combination of the scaled coefficients."""
        d = self.gain.shape[1]
        slopes = ((self.reference == np.arange(d)) - self.centre[:, :d]) * self.gain
        return np.column_stack([np.full(len(slopes), float(self.intercept)), slopes])

    def changes(self, vectors: Floats) -> Floats:
        """Changes (G, c, 1 + d) in the scaled coefficients, as changes in the reported ones."""
        result = vectors * np.pad(self.gain, ((0, 0), (1, 0)))[:, None]
        labels = np.flatnonzero(self.reference >= 0)
        result[..., 1 + labels] -= result[..., 1 + self.reference[labels]]
        result[..., 0] = np.vecdot(vectors, self.of_intercept[:, None])
        return result

    def coefficients(self, scaled: Floats) -> Floats:
        """(G, 1 + d, q) from the same."""
        result = self.changes(scaled.mT).mT
        result[:, 0] += self.centre[:, self.gain.shape[1] :]
        return result

    def scaled(self, coef: Floats) -> Floats:
        """Coefficients (G, 1 + d, q) in the user's units, not contrasts, as scaled ones."""
        d, gain = self.gain.shape[1], self.gain[..., None]
        level = coef[:, :1] - self.centre[:, None, d:] + self.centre[:, None, :d] @ coef[:, 1:]
        return np.concatenate([level, coef[:, 1:] / np.where(gain > 0, gain, np.inf)], axis=1)

    def variances(self, diagonal: Floats) -> Floats:
        """(G, 1 + d) those of the reported coefficients, if the scaled ones are independent."""
        result = diagonal * np.pad(np.square(self.gain), ((0, 0), (1, 0)))
        labels = np.flatnonzero(self.reference >= 0)
        result[:, 1 + labels] += result[:, 1 + self.reference[labels]]
        result[:, 1 + self.reference[labels]] = 0
        result[:, 0] = np.vecdot(diagonal, np.square(self.of_intercept))
        return result


def contrast_bounds(variance: Floats, reference: Ints) -> Floats:
    """The most that ``contrasted`` coefficients can vary, given only each one's own (..., 1 + d).

    That is exact for two labels, whose coefficients are opposite.
    """
    deviation, is_reference = np.sqrt(variance), reference == np.arange(len(reference))
    deviation[..., 1:][..., (reference >= 0) & ~is_reference] *= -1
    return np.square(contrasted(deviation, reference))
