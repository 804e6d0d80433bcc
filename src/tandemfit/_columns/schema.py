"""What a fitted model knows about its table, and how it reads later rows."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tandemfit._columns.batch import (
    label_factor,
    missing_value,
    require_usable,
    target_values,
)
from tandemfit._columns.coded_holes import without_new_codes
from tandemfit._columns.encoding import Encoder, label_codes
from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import Layout
from tandemfit._columns.missing_codes import Fringe, as_code, as_missing, report_codes
from tandemfit._columns.outcomes import log_exposure
from tandemfit._columns.roles import Roles
from tandemfit._columns.table import Columns, as_columns
from tandemfit._columns.unseen import report_new_categories, report_new_levels, report_unseen_tasks
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError, notify
from tandemfit._families.family import Family
from tandemfit._notices import gathers_notices
from tandemfit._text import Table, counted, format_number, listing, quoted

# Some fresh rows always fall just outside the training range. They are marked, but a warning
# waits for a value that is out by this share of the range.
_WARNING_MARGIN = 0.25


class Encoded(NamedTuple):
    """Rows to predict, in the order given."""

    x: Floats
    """(n, d) finite. It may be a view of the user's array."""
    task: Ints
    """(n,) -1 for a task that was not seen."""
    group: Ints
    """(n,) the ``share_within`` group, -1 if not seen; all 0 without ``share_within``."""
    imputed: Bools | None
    """(n, d) which values were filled in; ``None`` if none was."""
    out_of_range: Bools
    """(n,) rows with a value outside its training range, before any clipping."""
    level: Ints | None = None
    """(n, G) the level in each ``random_intercepts`` column, -1 if it is missing or unseen."""
    offset: Floats | None = None
    """(n,) the logarithm of a count's exposure."""

    def take(self, index: Ints) -> "Encoded":
        fields: Any = (None if own is None else own[index] for own in self)
        return Encoded(*fields)


class IndexMaps(NamedTuple):
    """Where a schema's tasks, groups and features stand in a schema grown from it."""

    tasks: Ints
    groups: Ints
    features: Ints


@dataclass(frozen=True, eq=False)
class Schema:
    """Labels, encodings and ranges, learned from the training rows."""

    roles: Roles
    encoder: Encoder
    tasks: Labels
    """``tasks.values`` are the sorted labels; without a task column, the one label 0."""
    group_labels: Labels
    groups: Ints
    """(T,) each task's ``share_within`` group; all 0 without it."""
    ranges: dict[str, tuple[float, float]]
    """Of number and date columns, before any logarithm."""
    n_missing: dict[str, int]
    """Training values that were imputed, by column."""
    n_incomplete: int
    """Training rows left out for lack of a task or a target."""
    means: Floats | None = None
    """(T + 1, d) each task's mean features, then the overall mean. Kept only for imputing."""
    levels: tuple[Labels, ...] = ()
    """Of each of the layout's ``groupings``."""
    task_ranges: Floats | None = None
    """(T + 1, 2, len(ranges)) each task's, then an unseen task's, once adapting parts them."""
    clock: int | None = None
    """Under ``curves="auto"``, the encoded feature that best says when a row happened, in years."""
    mean_exposure: float | None = None
    """For rows to predict that lack theirs. Kept only for imputing."""

    @property
    def layout(self) -> Layout:
        return self.encoder.layout

    @property
    def family(self) -> type[Family]:
        return self.layout.family

    @property
    def predictors(self) -> list[Any]:
        """What each linear predictor speaks of: a target, a class, or the second of two classes."""
        if (classes := self.layout.classes) is None:
            return self.target_names
        return list(classes.values.tolist()[len(classes) == 2 :])

    @property
    def n_tasks(self) -> int:
        return len(self.tasks)

    @property
    def n_groups(self) -> int:
        return len(self.group_labels)

    @property
    def n_features(self) -> int:
        """The number of features after encoding, d."""
        return self.encoder.width

    @property
    def coef_names(self) -> list[str]:
        return self.encoder.names

    @property
    def target_names(self) -> list[str]:
        return list(self.layout.targets)

    @property
    def log_targets(self) -> Bools:
        """(q,) which targets are modelled as logarithms."""
        return np.array(self.layout.log_targets, dtype=bool)

    @property
    def members(self) -> Labels:
        """The tasks again, each with the labels of its group: what a survey finds."""
        layout = self.layout
        groups = dict(zip(layout.within, self.group_labels.factors, strict=True))
        others = [groups[name] for name in layout.membership[len(layout.task) :]]
        by_task = [Coded(codes[self.groups], levels) for codes, levels in others]
        return Labels.of([*self.tasks.factors, *by_task], self.n_tasks)[0]

    @cached_property
    def bounds(self) -> Floats:
        """(2, d) the smallest and largest training value of each encoded feature."""
        return self._encoded_bounds(np.array([*self.ranges.values()]).reshape(-1, 2).T)

    def _encoded_bounds(self, ranges: Floats) -> Floats:
        """(..., 2, d) from (..., 2, len(ranges))."""
        bounds = np.tile([[0.0], [1.0]], (*ranges.shape[:-2], 1, self.n_features))
        for position, name in enumerate(self.ranges):
            span, limits = self.encoder.unflagged(name), ranges[..., position]
            bounds[..., 0, span] = -1  # a date's waves
            bounds[..., span.start] = np.log(limits) if name in self.layout.log_features else limits
        return bounds

    @cached_property
    def _allowed(self) -> Floats:
        """(4, 1 or T + 1, d) the lowest and highest value in range; then again, with some slack."""
        own = (
            self.bounds[None]
            if self.task_ranges is None
            else self._encoded_bounds(self.task_ranges)
        )
        low, high = own.transpose(1, 0, 2).copy()
        # Rounding in a mean or a logarithm must not put a training value out of range.
        slack = 1e-12 * np.maximum(abs(low), abs(high))
        for name in self.layout.of_kind("date"):
            # Later dates are what a model is for, so allow as long again, and at least a year.
            trend = self.encoder.spans[name].start
            reach = np.maximum(high[:, trend] - low[:, trend], 1.0)
            low[:, trend], high[:, trend] = low[:, trend] - reach, high[:, trend] + reach
        return np.stack([low, high, low - slack, high + slack])

    def without_curves(self) -> "Schema":
        layout = replace(self.layout, curved=())
        return replace(self, encoder=replace(self.encoder, layout=layout))

    def with_policies(self, roles: Roles) -> "Schema":
        """Follow the ``unseen`` and ``out_of_range`` of other roles, which need no new fit."""
        if (roles.unseen, roles.out_of_range) == (self.roles.unseen, self.roles.out_of_range):
            return self
        changed = replace(self.roles, unseen=roles.unseen, out_of_range=roles.out_of_range)
        return replace(self, roles=changed)

    def task_codes(self, columns: Columns) -> Ints:
        factors = [label_factor(columns, name) for name in self.layout.task]
        return self.tasks.locate(factors, len(columns))

    def level_codes(self, columns: Columns) -> Ints | None:
        """(n, G) codes in ``levels``; ``None`` if there are no groupings."""
        codes = []
        for name, labels in zip(self.layout.groupings, self.levels, strict=True):
            factor = self.layout.factor(columns, name)
            if name in self.layout.inferred:
                codes.append(label_codes(labels, factor.levels)[factor.codes])
            else:
                codes.append(labels.locate([factor], len(columns)))
        return np.stack(codes).T if codes else None

    def impute(self, x: Floats, task: Ints) -> tuple[Floats, Bools | None]:
        """Replace NaN by the task's mean; code -1 picks the overall mean, which is stored last."""
        holes = np.isnan(x)
        if self.means is None or not holes.any():
            return x, None
        x = x if x.flags.owndata else x.copy()
        rows, features = np.nonzero(holes)
        x[rows, features] = self.means[task[rows], features]
        return x, holes

    @gathers_notices
    def encode(self, table: Any) -> Encoded:
        """Read rows to predict, under the policies for missing, unseen and extreme values."""
        columns = self.layout.align(as_columns(table))
        if self.roles.reads_holes:
            columns = without_new_codes(self.layout, self.ranges, columns)
        task = self.task_codes(columns)
        group = self.groups[task]
        if np.count_nonzero(task < 0):
            within = [columns.factor(name) for name in self.layout.within]
            group = np.where(task < 0, self.group_labels.locate(within, len(task)), group)
            report_unseen_tasks(self.layout, self.roles, self.tasks, columns, task < 0)
        report_new_categories(self.encoder, self.roles, columns)
        if (level := self.level_codes(columns)) is not None:
            report_new_levels(self.layout, self.roles, self.levels, columns, level)
        x = self.encoder.features(columns)
        imputed, outside = None, np.zeros(len(x), bool)
        least, most = self._allowed[2:, slice(None) if self.task_ranges is None else task]
        if not ((least <= x) & (x <= most)).all():  # which a value that is missing is not
            x, imputed = self._without_holes(columns, x, task)
            x, outside = self._apply_ranges(columns, x, task)
        offset = log_exposure(self.layout, columns, self.mean_exposure)
        return Encoded(x, task, group, imputed, outside, level, offset)

    def targets(self, table: Any, y: Any = None) -> Floats:
        """(n, q) targets in the user's units, NaN if missing. By default they are found by name."""
        values = target_values(self.layout, as_columns(table), y)
        if self.layout.classes is None:
            report_codes(dict(zip(self.layout.targets, map(Fringe.of, values.T), strict=True)))
        return values

    def index_in(self, grown: "Schema") -> IndexMaps:
        return IndexMaps(
            self.tasks.index_in(grown.tasks),
            self.group_labels.index_in(grown.group_labels),
            self.encoder.index_in(grown.encoder),
        )

    def describe(self) -> Table:
        """A row for each column: its role, and what was done with it."""
        layout = self.layout
        roles: dict[str, Collection[str | None]] = {
            "task": layout.task,
            "share within": layout.within,
            "random intercepts": layout.groupings,
            "exposure": [layout.exposure],
            "weights": [layout.weights],
            "time": [layout.time],
            "fold": [layout.fold],
            "cluster": () if self.roles.cluster is None else layout.cluster,
            "target": layout.targets if layout.targets_in_x else (),
            "left out": layout.left_out,
            **{kind: set(layout.of_kind(kind)) for kind in set(layout.features.values())},
        }
        rows = [
            (name, ", ".join(role for role in roles if name in roles[role]), self._detail(name))
            for name in layout.names
        ]
        if not layout.targets_in_x:
            logs = zip(layout.targets, layout.log_targets, strict=True)
            rows += [(name, "target", "logarithm" if logged else "") for name, logged in logs]
        left_out = f"{counted(self.n_incomplete, 'row')} without a task or a target were left out."
        return Table(
            {key: [row[i] for row in rows] for i, key in enumerate(("column", "role", "detail"))},
            note=left_out if self.n_incomplete else "",
            formats={"detail": str},
        )

    def _detail(self, name: str) -> str:
        layout, details = self.layout, []
        if name in layout.left_out:
            return layout.left_out[name]
        if name in layout.task:
            return counted(len(self.tasks.levels[layout.task.index(name)]), "label")
        if name in layout.within:
            return counted(self.n_groups, "group")
        if name in layout.groupings:
            return counted(len(self.levels[layout.groupings.index(name)]), "level")
        if name in self.ranges:
            details.append(self._range_text(name))
        if name in self.encoder.tallies:
            labels = self.encoder.tallies[name].labels.values.tolist()
            details.append(f"{counted(len(labels), 'label')}: {listing(labels, 3)}")
        if layout.features.get(name) == "date":
            *others, last = "trend", *layout.cycles_of(name)
            details.append(f"{', '.join(others)} and {last}" if others else last)
        if name in layout.codes:
            details.append(f"{', '.join(f'{c:.11g}' for c in layout.codes[name])} read as missing")
        is_target = layout.targets_in_x and name in layout.targets
        if name in layout.log_features or (
            is_target and layout.log_targets[layout.targets.index(name)]
        ):
            details.append("logarithm")
        if name in layout.curved:
            details.append("curved")
        if name in self.n_missing:
            details.append(
                f"{self.n_missing[name]:,} imputed" + ", flagged" * (name in layout.flagged)
            )
        return "; ".join(details)

    def _range_text(self, name: str, task: int | None = None) -> str:
        ends = self.ranges[name]
        if task is not None and self.task_ranges is not None:
            ends = self.task_ranges[task, :, list(self.ranges).index(name)].tolist()
        return " to ".join(self._value_text(name, value) for value in ends)

    def _value_text(self, name: str, value: float) -> str:
        if self.layout.features[name] == "date":
            return str(np.datetime64(int(value * 365.2425 + 1e-6), "D"))
        return format_number(int(value) if value.is_integer() and abs(value) < 1e12 else value)

    def _without_holes(
        self, columns: Columns, x: Floats, task: Ints
    ) -> tuple[Floats, Bools | None]:
        if np.isfinite(x).all():
            return x, None
        for name, span in self.encoder.spans.items():
            values = x[:, span.start]
            require_usable(columns, name, values, logged=False)
            if self.means is None and (hole := np.isnan(values)).any():
                raise missing_value(name, columns.where(int(hole.argmax())))
        x, imputed = self.impute(x, task)
        if imputed is not None:
            rows = counted(int(imputed.any(axis=1).sum()), "row")
            notify(f"Missing values in {rows} were filled with their task's mean.")
        return x, imputed

    def _apply_ranges(self, columns: Columns, x: Floats, task: Ints) -> tuple[Floats, Bools]:
        whose = slice(None) if self.task_ranges is None else task
        least, most = self._allowed[2:, whose]
        outside: Bools = ((x < least) | (x > most)).any(axis=1)
        policy = self.roles.out_of_range
        if policy == "ignore" or not outside.any():
            return x, outside
        if policy == "clip":
            return np.clip(x, *self._allowed[:2, whose]), outside
        suspects = np.flatnonzero(outside)
        least, most = self._allowed[2:, whose if self.task_ranges is None else task[suspects]]
        margin = _WARNING_MARGIN * (most - least) if policy == "warn" else 0
        far = (x[suspects] < least - margin) | (x[suspects] > most + margin)
        if far.any():
            first, feature = np.unravel_index(far.argmax(), far.shape)
            row = int(suspects[first])
            name = next(name for name, span in self.encoder.spans.items() if feature < span.stop)
            value = x[row, feature]
            value = np.exp(value) if name in self.layout.log_features else value
            problem = (
                f"Column {quoted(name)} is {self._value_text(name, float(value))} in "
                f"{columns.where(row)}, outside its training range of "
                f"{self._range_text(name, int(task[row]))}"
            )
            if (others := int(far.any(axis=1).sum()) - 1) > 0:
                problem += f", with such a value in {counted(others, 'more row')}"
            code = f" {as_missing(value)}" if abs(as_code(value) or 0) > 9 else ""
            if policy == "error":
                raise TandemfitError(f"{problem}. Correct it, or set out_of_range='clip'.{code}")
            notify(
                f"{problem}. The model extrapolates there; out_of_range='clip' prevents that.{code}"
            )
        return x, outside
