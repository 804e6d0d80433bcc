"""Which folds a fit holds out."""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.passes import (
    ENOUGH_HELD_OUT,
    ROWS_FOR_BANDS,
    RowSource,
    add_terms,
    enough_folds,
)
from tandemfit._engine.rows import Rows
from tandemfit._sources.source import Source


@dataclass(frozen=True)
class Folds:
    held: list[int]
    """Those that are held out in turn."""
    sampled: bool
    """Whether the rows are so many that these are only the first."""
    asked: bool
    """Whether they are the user's. Those are all held out, and their errors stand as they are; the
    others' are corrected for training on fewer rows."""

    @classmethod
    def of(cls, source: Source, sizes: Floats, *, terms: bool = False) -> "Folds":
        """``sizes`` are the rows of each fold, and then of any that are in none."""
        schema, n_folds = source.schema, min(source.n_folds, len(sizes))
        asked, layout = schema.roles.asks_for_folds, schema.layout
        # Trees learn from every row's held-out prediction, and a level may lie in any group.
        if not (asked or (terms and (layout.curved or layout.within))):
            # Lines alone make up a short calibration by leaving out single rows.
            n_folds = enough_folds(sizes[:n_folds], ROWS_FOR_BANDS if terms else ENOUGH_HELD_OUT)
        held = np.flatnonzero(sizes[:n_folds] * (np.count_nonzero(sizes) > 1)).tolist()
        return cls(held, n_folds < (source.folding.parts or source.n_folds), asked)

    @classmethod
    def none(cls) -> "Folds":
        return cls([], sampled=False, asked=False)

    @classmethod
    def of_rows(cls, source: Source, rows: RowSource) -> "Folds":
        """By one pass over some or all of the source's ``rows``."""
        return cls.of(source, rows.reduce(_Sizes(source.n_folds), add_terms))


def worth_keeping_apart(source: Source) -> int:
    """The folds that lines alone may hold out, before their sizes are known."""
    if not (source.n_folds and source.has_rows) or source.schema.n_groups > 1:
        return source.n_folds
    even = np.full(source.n_folds, source.n_rows / source.n_folds)
    return max(Folds.of(source, even).held, default=0) + 1


@dataclass(frozen=True)
class _Sizes:
    n_folds: int

    def __call__(self, rows: Rows) -> Floats:
        assert rows.fold is not None
        return np.bincount(rows.fold % (self.n_folds + 1), minlength=self.n_folds + 1) * 1.0
