"""A source whose rows are changed on their way."""

from collections.abc import Callable
from copy import copy

from tandemfit._engine.passes import Mapped
from tandemfit._engine.rows import Rows
from tandemfit._sources.shards import Merge, R
from tandemfit._sources.source import Source


class ChangedSource(Source):
    def __init__(self, source: Source, change: Callable[[Rows], Rows]) -> None:
        """``change`` must be picklable."""
        self._source, self._change = source, change
        self.schema, self.survey, self.folding = source.schema, source.survey, source.folding
        self.n_rows, self.in_memory = source.n_rows, source.in_memory

    def reduce(self, function: Callable[[Rows], R], merge: Merge[R]) -> R:
        return Mapped(self._source, self._change).reduce(function, merge)

    def thinned(self, max_rows: int) -> Source:
        if (source := self._source.thinned(max_rows)) is self._source:
            return self
        thin = copy(self)
        thin._source, thin.n_rows, thin._whole = source, source.n_rows, None
        return thin
