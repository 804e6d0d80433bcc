"""A fitted model: a schema, and a part for each ``share_within`` group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandemfit._columns.schema import Encoded, Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.posterior import linear_prediction
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitting.cluster_errors import ClusterErrors
from tandemfit._models.fitting.share_within import local_codes, members
from tandemfit._uncertainty.assessment import Assessment

_CHUNK_CELLS = 1 << 23


@dataclass(frozen=True)
class FittedModel:
    schema: Schema
    parts: tuple[GroupFit, ...]
    about: str
    """The kind of new row that the error estimates speak of."""
    clustered: ClusterErrors | None = None

    @cached_property
    def members(self) -> list[Ints]:
        """Each part's tasks, as codes in the schema."""
        return members(self.schema.groups)

    def by_task(self, value: Callable[[GroupFit], Floats]) -> Floats:
        """The parts' per-task arrays, put together in the schema's order."""
        if len(self.parts) == 1:
            return value(self.parts[0])
        values = np.concatenate([value(part) for part in self.parts])
        return values[np.argsort(np.concatenate(self.members))]

    @cached_property
    def errors(self) -> Assessment:
        return Assessment(
            self.by_task(lambda part: part.errors.count),
            self.by_task(lambda part: part.errors.squares),
            self.by_task(lambda part: part.errors.covariance),
        )

    @property
    def method(self) -> str:
        """How the errors were estimated, for the part with the most rows."""
        return max(self.parts, key=lambda part: part.statistics.count.sum()).method

    @cached_property
    def coef(self) -> Floats:
        """(T + G + 1, 1 + d, q): the tasks', each group's population, then the groups' mean."""
        populations = np.stack([part.population for part in self.parts])
        tasks = self.by_task(lambda part: part.coef)
        return np.concatenate([tasks, populations, populations.mean(axis=0, keepdims=True)])

    def centre(self, rows: Encoded) -> Floats:
        """(n, q) predictions, before any logarithm is undone."""
        fallback = np.where(rows.group < 0, -1, self.schema.n_tasks + rows.group)
        return linear_prediction(rows.x, np.where(rows.task < 0, fallback, rows.task), self.coef)

    def spread(self, rows: Encoded, centre: Floats, levels: list[float]) -> tuple[Floats, Floats]:
        """The variance (n, q) of each row's error, and half-widths (levels, n, q)."""
        q = self.coef.shape[2]
        variance, scale = np.zeros((len(rows.x), q)), np.zeros((len(levels), len(rows.x), q))
        local = np.append(local_codes(self.schema.groups), -1)
        strangers = np.flatnonzero(rows.group < 0)
        for part, index in self._rows_by_part(rows, strangers):
            task = local[rows.task[index]]
            own = part.variance(rows.x[index], task)
            # The factors were measured on known tasks, where the error is mostly noise.
            own[task >= 0] *= np.square(part.widths.at(centre[index[task >= 0]]))
            if rows.imputed is not None and (holes := rows.imputed[index].any(axis=1)).any():
                own[holes] += part.imputation_variance(rows.imputed[index[holes]], task[holes])
            # A row of an unseen group could belong to any of them.
            share = np.where(rows.group[index] < 0, 1 / len(self.parts), 1)[:, None]
            if len(strangers):
                gap, x = part.population - self.coef[-1], rows.x[index]
                own += np.square(gap[0] + x @ gap[1:]) * (share < 1)
            variance[index] += share * own
            for level, result in zip(levels, scale, strict=True):
                result[index] += share * part.multiplier(level)
        return variance, scale * np.sqrt(variance)

    def _rows_by_part(self, rows: Encoded, strangers: Ints) -> Iterator[tuple[GroupFit, Ints]]:
        found = Segments.of(rows.group + 1, len(self.parts) + 1)
        step = max(_CHUNK_CELLS // (rows.x.shape[1] + 1), 1)
        for part, start, size in zip(self.parts, found.starts[1:], found.sizes[1:], strict=True):
            index = np.concatenate([found.order[start : start + size], strangers])
            yield from ((part, index[i : i + step]) for i in range(0, len(index), step))

    def undo_log(self, values: Floats) -> Floats:
        """Values (..., q) in the targets' own units."""
        logged = self.schema.log_targets
        if not logged.any():
            return values
        with np.errstate(over="ignore"):
            return np.where(logged, np.exp(values), values)
