"""A fitted model: a link, and the sum of each task's line and any further terms."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tandemfit._columns.labels import as_text
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Encoded, Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._engine.posterior import linear_prediction
from tandemfit._families.family import Family
from tandemfit._families.sites import Normal
from tandemfit._levels import band_names
from tandemfit._models.fitted.automatic import Automatic, faded
from tandemfit._models.fitted.cluster_errors import ClusterErrors
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.outlines import outlined
from tandemfit._models.fitted.summaries import Findings, RowCounts, Sharing
from tandemfit._models.fitted.terms import Levels, Terms
from tandemfit._uncertainty.assessment import MODEL, Assessment

_CHUNK_CELLS = 1 << 23
_MANY_ROWS = 10_000


@dataclass(frozen=True)
class FittedModel:
    schema: Schema
    parts: tuple[GroupFit, ...]
    """The tasks' lines: a fit for each ``share_within`` group."""
    about: str
    """The kind of new row that the error estimates speak of."""
    clustered: ClusterErrors | None = None
    terms: Terms = field(default_factory=Terms)
    reliability: Floats | None = None
    """(K, shares, 3) from the lowest held-out predictions of the training rows to the highest: the
    rows, and the sums of their predictions and of their outcomes. Squared loss has residuals."""
    predicts_mean: bool = False
    log_smearing: Floats | None = None
    """(q,) what the log of a logged target's mean has beyond that of normal errors."""
    nonnegative: Bools | None = None
    """(T + 1, q) the targets whose intervals stop at zero, for each task and then a new one."""
    automatic: Automatic | None = None
    straight: "FittedModel | None" = None
    """Where ``curves="auto"`` kept curves, the fit to the same rows without them."""
    findings: Findings | None = None
    """What is known of the coefficients, once the statistics are gone."""
    sharing: Sharing | None = None
    """The same for a report's figures."""
    exact: bool = False
    """Whether variances read the statistics themselves, as those of formats 1 and 2 did."""

    @property
    def has_data(self) -> bool:
        """Whether it has its tasks' statistics."""
        return not isinstance(self.parts[0].first.statistics, RowCounts)

    @cached_property
    def outlined(self) -> tuple[GroupFit, ...]:
        """The parts as variances read them."""
        return self.parts if self.exact else outlined(self.schema, self.parts)

    @property
    def as_lines(self) -> "FittedModel":
        """What coefficients and the theory speak of."""
        return self.straight or self

    @property
    def family(self) -> Family:
        """The first group's. The others' differ only in their parameters."""
        return self.parts[0].family

    @cached_property
    def families(self) -> list[Family]:
        return [part.family for part in self.parts]

    @cached_property
    def count(self) -> Floats:
        """(T,) each task's rows."""
        return self.by_task(lambda part: part.count * part.weight_unit)

    @property
    def outlier_share(self) -> float:
        """Of the training rows, those that were down-weighted."""
        cut = sum(part.outlier_rows.sum() * part.weight_unit for part in self.parts)
        return float(cut / self.count.sum())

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

    @property
    def known_task_error(self) -> Floats:
        """(q,) the mean loss on a new row of a known task."""
        return self.errors.squares[:, MODEL].sum(axis=0) / max(self.errors.count.sum(), 1e-300)

    @property
    def later_error(self) -> Floats:
        """(q,) the same after the training period; NaN unless that was tried."""
        later = self.automatic.later if self.automatic else None
        return self.known_task_error * np.nan if later is None else later.loss

    @cached_property
    def new_task_error(self) -> Floats:
        """(q,) the mean loss on a task without rows; NaN if no group has two tasks."""
        parts = self.parts if len(self.parts) == 1 else self.outlined
        errors = np.array([part.side_by_side(lambda v: v.new_task_error) for part in parts])
        rows = np.array([part.count.sum() for part in self.parts])
        known = ~np.isnan(errors[:, 0])
        return rows[known] @ errors[known] / rows[known].sum() if known.any() else errors[0]

    @property
    def method(self) -> str:
        """How the errors were estimated, for the part with the most rows."""
        return max(self.parts, key=lambda part: part.count.sum()).method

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

    def seen(self, rows: Encoded) -> Encoded:
        """With the features as the lines and terms see them."""
        return (
            rows
            if self.automatic is None
            else rows._replace(x=self.automatic.features(rows.x, rows.imputed))
        )

    def centre(self, rows: Encoded) -> Floats:
        """(n, q) the sum of the lines and the terms."""
        return self.belief(rows, variance=False).mean

    def belief(self, rows: Encoded, *, variance: bool = True) -> Normal:
        """(n, q) as the family reads it. Without ``variance``, only the mean is worked out."""
        found, automatic = self._belief(rows, variance=variance), self.automatic
        if automatic is None or (later := automatic.later) is None:
            return found
        steps = later.steps(rows.x)
        if later.persistence < 1 and len(index := np.flatnonzero(steps * (rows.task >= 0))):
            # As a task's own effects fade, its later rows become like those of a new task.
            new = rows.take(index)._replace(task=np.full(len(index), -1))
            for own, theirs in zip(found, self._belief(new, variance=variance), strict=True):
                own[index] = theirs + faded(later.persistence, steps[index]) * (own[index] - theirs)
        if later.last_year and len(index := np.flatnonzero(steps)):
            # One year cannot tell a season, which comes back, from a change that lasts.
            some = rows.take(index)
            back = some._replace(x=later.a_year_back(some.x))
            slope = later.trend * self.as_lines.coef[self.line_of(some), 1 + later.clock]
            gap = self._belief(back, variance=False).mean - found.mean[index]
            gap += slope * (some.x - back.x)[:, [later.clock]]
            share = 1 - faded(1 - later.last_year, steps[index])
            found.mean[index] += share * gap
            found.variance[index] += variance * share * (1 - share) * np.square(gap)
            offset = 0.0 if rows.offset is None else rows.offset[:, None]
            bare = Normal(found.mean - offset, found.variance)
            found.mean[:] = self.family.limited(bare, automatic.limits(rows.x, rows.task)) + offset
        return found

    def _belief(self, rows: Encoded, *, variance: bool) -> Normal:
        automatic, seen = self.automatic, self.seen(rows)
        centre = linear_prediction(seen.x, self.line_of(rows), self.coef)
        if self.terms:
            # Trees would take their share of a trend away, so it is added after them.
            stopped = seen._replace(x=automatic.stopped(seen.x)) if automatic else seen
            lines = (
                centre
                if stopped.x is seen.x
                else linear_prediction(stopped.x, self.line_of(rows), self.coef)
            )
            steps = automatic.steps(rows.x) if automatic else None
            centre = self._with_terms(stopped, lines, steps) + (centre - lines)
        offset = 0.0 if rows.offset is None else rows.offset[:, None]
        if automatic is None:
            centre += offset
            return Normal(
                centre, self.variance(seen, centre) if variance else np.zeros_like(centre)
            )

        def variance_at(centre: Floats) -> Floats:
            found = self.variance(seen, centre + offset)
            if automatic.new_task_scale is not None:
                found[rows.task < 0] *= automatic.new_task_scale
            return found

        if power := automatic.power:
            centre = power.mean(Normal(centre, found := variance_at(centre)))
        of_lines, share = None, np.zeros(1)
        if self.straight and automatic.straight_share is not None:
            share = automatic.straight_share[1 * (rows.task < 0)]
            mixes = variance and automatic.blends_variances and bool(share.any())
            straight = self.straight._belief(rows, variance=mixes)
            centre += share * (straight.mean - offset - centre)
            of_lines = straight.variance if mixes else None
        if not power:
            found = variance_at(centre) if variance else np.zeros_like(centre)
        if of_lines is not None:
            found += share * (of_lines - found)
        centre = self.family.limited(Normal(centre, found), automatic.limits(rows.x, rows.task))
        return Normal(centre + offset, found * automatic.slope(centre) ** 2)

    def _with_terms(self, rows: Encoded, lines: Floats, steps: Floats | None) -> Floats:
        automatic, factor, local = self.automatic, np.ones(len(lines)), self.places[rows.task]
        if automatic is None or steps is None:
            return self.terms.add(rows, local, lines, factor)
        if automatic.later is not None:
            factor[steps > 0] = automatic.later.tree_factor
        if not (automatic.new_task_trees and (new := rows.task < 0).any()):
            return self.terms.add(rows, local, lines, factor)
        total = self.terms.add(rows, local, lines, factor * ~new)
        effects = Levels.of(self.terms.intercepts, rows.level, *total.shape).effects
        for group in np.unique(rows.group[new & (rows.group >= 0)]):
            index = np.flatnonzero(new & (rows.group == group))
            for k, trees in enumerate(automatic.new_task_trees[group]):
                if trees is not None:
                    features = np.column_stack([rows.x[index], *effects[:, index, k]])
                    total[index, k] += trees.predict(features, total[index, k])
        return total

    def variance(self, rows: Encoded, centre: Floats) -> Floats:
        """(n, q) of rows as they are ``seen``."""
        variance, of_terms = np.zeros_like(centre), self.terms.variance(rows)
        for part, index in self._rows_by_part(rows):
            x, task, stranger = rows.x[index], self.places[rows.task[index]], rows.group[index] < 0
            found = np.hstack([lines.variance(x, task) for lines in part.lines]) + of_terms[index]
            if part.least_variance is not None:
                found = np.maximum(found, part.least_variance)
            # The factors were measured on known tasks, where the error is mostly noise.
            found[task >= 0] *= part.family.noise_factor(centre[index[task >= 0]])
            if rows.imputed is not None and (holes := rows.imputed[index].any(axis=1)).any():
                lacking = rows.imputed[index[holes]], task[holes]
                found[holes] += np.hstack([v.imputation_variance(*lacking) for v in part.lines])
            if part.first.is_lone and len(self.parts) > 1 and (new := (task < 0) & ~stranger).any():
                found[new] += self._from_lone_task(part, x[new])
            if stranger.any():
                # A row of an unseen group could belong to any of them.
                gap = part.population - self.coef[-1]
                found[stranger] += np.square(gap[0] + x[stranger] @ gap[1:])
                found[stranger] /= len(self.parts)
            variance[index] += found
        return variance

    def noise(self, rows: Encoded, centre: Floats) -> Floats:
        """(n, q) the noise variance of each row's task, which is 1 for working rows."""
        groups = [part.side_by_side(lambda v: v.typical_noise) for part in self.parts]
        tasks = self.by_task(lambda part: part.side_by_side(lambda lines: lines.noise))
        noise = np.vstack([tasks, groups, np.mean(groups, axis=0)])[self.line_of(rows)]
        return noise * self.automatic.slope(centre) ** 2 if self.automatic else noise

    def _from_lone_task(self, part: GroupFit, x: Floats) -> Floats:
        """(n, q) how far a new task lies from its group's only one, as the other groups show."""
        if (donor := self._largest_group) is not None:
            return 2 * donor.side_by_side(lambda lines: lines.between_tasks(x))
        gaps = self.coef[self.schema.n_tasks : -1] - part.population
        squares = (np.square(gap[0] + x @ gap[1:]) for gap in gaps[:: 1 + len(gaps) // 100])
        return np.mean([*squares], axis=0) * len(gaps) / (len(gaps) - 1)

    @cached_property
    def _largest_group(self) -> GroupFit | None:
        several = (part for part in self.outlined if not part.first.is_lone)
        return max(several, key=lambda part: np.count_nonzero(part.errors.count), default=None)

    def _rows_by_part(self, rows: Encoded) -> Iterator[tuple[GroupFit, Ints]]:
        """Each group with its rows and those of unseen groups, a chunk at a time."""
        strangers, *members = Segments.of(rows.group + 1, len(self.parts) + 1).members()
        step = max(_CHUNK_CELLS // (rows.x.shape[1] + 1), 1)
        for part, mine in zip(self.outlined, members, strict=True):
            index = np.concatenate([mine, strangers])
            yield from ((part, index[i : i + step]) for i in range(0, len(index), step))

    def bounds(self, rows: Encoded, belief: Normal, level: float) -> Floats:
        """(2, n, q) lower and upper, in the user's units."""
        if (automatic := self.automatic) is None:
            return self._floored(rows, self.family_bounds(rows, belief, level))
        variance = belief.variance.copy()
        if automatic.new_task_factor is not None:
            variance[rows.task < 0] *= automatic.new_task_factor
        if (later := automatic.later) is not None:
            unit = self.noise(rows, belief.mean) if later.from_forecasts else 1
            variance += unit * later.variance * later.growth(later.steps(rows.x))
        belief = Normal(belief.mean, variance)
        support = automatic.of_tasks(automatic.support[:, None], rows.task)
        if (power := automatic.power) is None:
            return self.family_bounds(rows, belief, level).clip(*support)
        found = self.family_bounds(rows, power.of_root(belief), level)
        return power.back(found).clip(*support)

    def family_bounds(self, rows: Encoded, belief: Normal, level: float) -> Floats:
        result = np.empty((2, *belief.mean.shape))
        members = Segments.of(rows.group + 1, len(self.parts) + 1).members()
        for group, index in enumerate(members, -1):
            # Without any rows, a family that has no intervals must still say so.
            if len(index) or not group:
                families = self.families if group < 0 else self.families[group : group + 1]
                mean = self.parts[group].bulk(belief.mean[index], self.places[rows.task[index]])
                some = Normal(mean, belief.variance[index])
                result[:, index] = self.family.bounds(families, some, rows.task[index] >= 0, level)
        return result

    def _floored(self, rows: Encoded, result: Floats) -> Floats:
        if self.nonnegative is None or not self.nonnegative.any():
            return result
        # Outside the training range, the target may really turn negative.
        beyond = rows.out_of_range[:, None] & (result[1] < 0)
        return np.where(self.nonnegative[rows.task] & ~beyond, result.clip(0), result)

    def point(self, belief: Normal) -> Floats:
        """Predictions in the user's units."""
        if not self.family.averaged:
            belief = Normal(belief.mean, np.zeros_like(belief.mean))
        if self.predicts_mean and self.log_smearing is not None:
            belief = belief._replace(mean=belief.mean + self.log_smearing)
        return self.family.point(belief, mean=self.predicts_mean)

    def predict(self, rows: Encoded, levels: list[float]) -> tuple[Floats, Floats, Floats]:
        """Predictions (n, q), and lower and upper bounds (levels, n, q), in the user's units."""
        needed = bool(levels) or self.family.needs_variance(mean=self.predicts_mean)
        # On few rows, BLAS's threads would gain nothing, and then spin for longer than it all took.
        with one_blas_thread() if self.terms and len(rows.x) < _MANY_ROWS else nullcontext():
            belief = self.belief(rows, variance=needed)
        bounds = np.empty((2, len(levels), *belief.mean.shape))
        for i, level in enumerate(levels):
            bounds[:, i] = self.bounds(rows, belief, level)
        return self.point(belief), bounds[0], bounds[1]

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
        needed = intervals or self.family.needs_variance(mean=self.predicts_mean)
        needed |= bool(self.automatic and self.automatic.power)
        if needed and self.exact:
            return self
        parts = tuple(
            replace(part, lines=tuple(lines.without_statistics() for lines in part.lines))
            for part in (self.outlined if needed else self.parts)
        )
        straight = self.straight and self.straight.portable(intervals=False)
        return replace(self, parts=parts, straight=straight, findings=None)


def probability_names(schema: Schema) -> list[str]:
    assert schema.layout.classes is not None
    return [f"probability-{as_text(label)}" for label in schema.layout.classes.values.tolist()]
