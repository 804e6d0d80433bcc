"""A fitted model: a link, and the sum of each task's line and any further terms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from tandemfit._columns.labels import as_text
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Encoded, Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.posterior import linear_prediction
from tandemfit._levels import band_names
from tandemfit._models.fitted.cluster_errors import ClusterErrors
from tandemfit._models.fitted.families import Family
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.terms import Terms
from tandemfit._uncertainty.assessment import Assessment

_CHUNK_CELLS = 1 << 23


@dataclass(frozen=True)
class FittedModel:
    schema: Schema
    family: Family
    parts: tuple[GroupFit, ...]
    """The tasks' lines: a fit for each ``share_within`` group."""
    about: str
    """The kind of new row that the error estimates speak of."""
    clustered: ClusterErrors | None = None
    terms: Terms = field(default_factory=Terms)
    predicts_mean: bool = False
    nonnegative: Bools | None = None
    """(T + 1, q) the targets whose intervals stop at zero, for each task and then a new one."""

    @cached_property
    def members(self) -> list[Ints]:
        """Each part's tasks, as codes in the schema."""
        return Segments.of(self.schema.groups, 0).members()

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

    @cached_property
    def new_task_error(self) -> Floats:
        """(q,) the mean squared error on a task without rows; NaN if no group has two tasks."""
        errors = np.array([part.new_task_error for part in self.parts])
        rows = np.array([part.statistics.count.sum() for part in self.parts])
        known = ~np.isnan(errors[:, 0])
        return rows[known] @ errors[known] / rows[known].sum() if known.any() else errors[0]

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

    @cached_property
    def places(self) -> Ints:
        """(T + 1,) each task's number within its group, and then -1 for an unseen one."""
        return np.append(Segments.of(self.schema.groups, 0).positions(), -1)

    def line_of(self, rows: Encoded) -> Ints:
        """(n,) each row's line in ``coef``."""
        fallback = np.where(rows.group < 0, -1, self.schema.n_tasks + rows.group)
        return np.where(rows.task < 0, fallback, rows.task)

    def centre(self, rows: Encoded) -> Floats:
        """(n, q) the sum of the lines and the terms."""
        total = linear_prediction(rows.x, self.line_of(rows), self.coef)
        if self.terms:
            total = self.terms.add(rows, self.places[rows.task], total)
        return total if rows.offset is None else total + rows.offset[:, None]

    def spread(self, rows: Encoded, centre: Floats, levels: list[float]) -> tuple[Floats, Floats]:
        """The variance (n, q) of each row's error, and the intervals' reach below and above.

        That is (2, levels, n, q), from the ``centre``.
        """
        q = self.coef.shape[2]
        variance: Floats = np.zeros((len(rows.x), q))
        scale = np.zeros((2, len(levels), len(rows.x), q))
        doubt = self.terms.variance(rows)
        strangers = np.flatnonzero(rows.group < 0)
        for part, index in self._rows_by_part(rows, strangers):
            task = self.places[rows.task[index]]
            own = part.variance(rows.x[index], task) + doubt[index]
            # The factors were measured on known tasks, where the error is mostly noise.
            own[task >= 0] *= np.square(part.widths.at(centre[index[task >= 0]]))
            if rows.imputed is not None and (holes := rows.imputed[index].any(axis=1)).any():
                own[holes] += part.imputation_variance(rows.imputed[index[holes]], task[holes])
            if part.is_lone and len(self.parts) > 1 and (new := rows.task[index] < 0).any():
                new &= rows.group[index] >= 0
                own[new] += self._from_lone_task(part, rows.x[index[new]])
            # A row of an unseen group could belong to any of them.
            share = np.where(rows.group[index] < 0, 1 / len(self.parts), 1)[:, None]
            if len(strangers):
                gap, x = part.population - self.coef[-1], rows.x[index]
                own += np.square(gap[0] + x @ gap[1:]) * (share < 1)
            variance[index] += share * own
            for i, level in enumerate(levels):
                scale[:, i, index] += share * part.multipliers(centre[index], task, level)
        return variance, self._floored(rows, centre, scale * np.sqrt(variance))

    def _from_lone_task(self, part: GroupFit, x: Floats) -> Floats:
        """(n, q) how far a new task lies from its group's only one, as the other groups show."""
        if (donor := self._largest_group) is not None:
            return 2 * donor.between_tasks(x)
        gaps = self.coef[self.schema.n_tasks : -1] - part.population
        squares = (np.square(gap[0] + x @ gap[1:]) for gap in gaps[:: 1 + len(gaps) // 100])
        return np.mean([*squares], axis=0) * len(gaps) / (len(gaps) - 1)

    @cached_property
    def _largest_group(self) -> GroupFit | None:
        several = (part for part in self.parts if not part.is_lone)
        return max(several, key=lambda part: np.count_nonzero(part.errors.count), default=None)

    def _floored(self, rows: Encoded, centre: Floats, reach: Floats) -> Floats:
        if self.nonnegative is None or not self.nonnegative.any():
            return reach
        # Outside the training range, the target may really turn negative.
        beyond = rows.out_of_range[:, None] & (centre + reach[1] < 0)
        floored = np.stack([np.minimum(reach[0], centre), np.maximum(reach[1], -centre)])
        return np.where(self.nonnegative[rows.task] & ~beyond, floored, reach)

    def _rows_by_part(self, rows: Encoded, strangers: Ints) -> Iterator[tuple[GroupFit, Ints]]:
        found = Segments.of(rows.group + 1, len(self.parts) + 1)
        step = max(_CHUNK_CELLS // (rows.x.shape[1] + 1), 1)
        for part, start, size in zip(self.parts, found.starts[1:], found.sizes[1:], strict=True):
            index = np.concatenate([found.order[start : start + size], strangers])
            yield from ((part, index[i : i + step]) for i in range(0, len(index), step))

    def predict(self, rows: Encoded, levels: list[float]) -> tuple[Floats, Floats, Floats]:
        """Predictions (n, q), and lower and upper bounds (levels, n, q), in the user's units."""
        centre = self.centre(rows)
        spread = cache(partial(self.spread, rows, centre, levels))
        none = (centre[None][:0],) * 2
        bounds = self.family.bounds(centre, spread, rows.group, levels) if levels else none
        return self.family.point(centre, spread, mean=self.predicts_mean), *bounds

    def predict_columns(self, table: Any, levels: list[float]) -> dict[str, Any]:
        """Predictions, any intervals, and whether a row is unseen, imputed or out of range."""
        rows = self.schema.encode(table)
        centre, lower, upper = self.predict(rows, levels)
        targets, columns = self.schema.target_names, dict[str, Any]()
        if (classes := self.schema.layout.classes) is not None:
            columns["prediction"], targets = classes.values[centre.argmax(axis=1)], []
            columns.update(zip(probability_names(self.schema), centre.T, strict=True))
        for j, target in enumerate(targets):
            name = "prediction" if len(targets) == 1 else f"prediction-{target}"
            columns[name] = centre[:, j]
            for value, *bounds in zip(levels, lower[..., j], upper[..., j], strict=True):
                columns.update(zip(band_names(name, value), bounds, strict=True))
        columns["unseen_task"] = rows.task < 0
        holes = rows.imputed
        columns["imputed"] = np.zeros(len(centre), bool) if holes is None else holes.any(axis=1)
        columns["out_of_range"] = rows.out_of_range
        return columns

    def with_policies(self, roles: Roles, *, predicts_mean: bool) -> "FittedModel":
        """Follow the arguments that need no new fit."""
        schema = self.schema.with_policies(roles)
        same = schema is self.schema and predicts_mean == self.predicts_mean
        return self if same else replace(self, schema=schema, predicts_mean=predicts_mean)

    def portable(self, *, intervals: bool) -> "FittedModel":
        """A copy to send to workers. The statistics, which are most of it, go only if needed."""
        if intervals or self.family.needs_spread(mean=self.predicts_mean):
            return self
        absent: Any = None
        return replace(self, parts=tuple(replace(part, statistics=absent) for part in self.parts))


def probability_names(schema: Schema) -> list[str]:
    assert schema.layout.classes is not None
    return [f"probability-{as_text(label)}" for label in schema.layout.classes.values.tolist()]
