"""A batch of encoded rows: what every source hands to the maths."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Rows:
    """Finite rows in raw units, in any order."""

    x: Floats
    """(n, d) float64. It may be a strided view of the user's array, so it is never written."""
    y: Floats
    """(n, q) float64."""
    task: Ints
    """(n,) codes from 0."""
    count: Floats | None = None
    """(n,) positive repeats of each row; ``None`` is one each."""
    fold: Ints | None = None
    """(n,) the fold that holds the row out, or -1 for a row that is never held out."""
    cluster: Ints | None = None
    """(n,) codes of the groups of rows whose noise may be correlated."""
    level: Ints | None = None
    """(n, G) the row's level in each ``random_intercepts`` column; -1 where it has none."""
    offset: Floats | None = None
    """(n,) the logarithm of a count's exposure. Only the families read it."""
    weight: Floats | None = None
    """(n,) robust weights, which leave the number of rows alone. Only the families read them."""

    @property
    def repeats(self) -> Floats:
        """(n,) ``count``, written out."""
        return np.ones(len(self)) if self.count is None else self.count

    @property
    def trust(self) -> Floats:
        """(n,) ``weight``, written out."""
        return np.ones(len(self)) if self.weight is None else self.weight

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        names = [field.name for field in fields(cls) if getattr(parts[0], field.name) is not None]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})

    def __len__(self) -> int:
        return len(self.task)

    def in_fold(self, fold: int) -> Bools:
        assert self.fold is not None
        return np.equal(self.fold, fold)

    def take(self, index: Ints | Bools | slice) -> "Rows":
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: v[index] for name, v in values.items() if v is not None})
