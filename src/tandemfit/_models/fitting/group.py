"""What the pipeline asks of a set of tasks that share, and of the fit of their lines.

There are two kinds. Under squared loss the lines are solved directly, from the folds' statistics.
Otherwise working rows are solved and improved in turn.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import RowSource
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.tuning import Penalties
from tandemfit._families.family import Family, Targets
from tandemfit._families.intervals.residuals import TaskNoise
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.fitting.folds import Folds
from tandemfit._models.fitting.held_out import HeldOut
from tandemfit._models.fitting.method import Method
from tandemfit._robust.outliers import Outliers
from tandemfit._solving.working import Kept
from tandemfit._sources.source import Source
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Variances
from tandemfit._uncertainty.assessment import Assessment

if TYPE_CHECKING:
    from tandemfit._models.fitting.terms.joint import JointFit

_MANY_FEATURES = 60


class Predictions(Protocol):
    """Of rows that a fit did not see: one by one, or as sums over the folds."""

    def held_out(self) -> HeldOut: ...


@dataclass(frozen=True)
class LinesFit:
    family: Family
    predictions: Predictions
    noise: TaskNoise | None
    """Under squared loss."""
    lines: Callable[[TaskNoise | None, Assessment], tuple[Lines, ...]]
    """As they are kept, once held-out rows have settled the noise and the errors."""
    notes: tuple[str, ...] = ()
    terms: Terms = field(default_factory=Terms)
    """What this group knows of them, apart from its curves."""


class JointStart(NamedTuple):
    """Where the joint model begins."""

    working: Kept
    family: Family
    slopes: bool
    """Whether tasks get slopes of their own."""
    variances: Callable[[Design], list[Variances]] = lambda _: []
    """For each predictor, if there is better than a guess."""


@dataclass(frozen=True, kw_only=True)
class Group(ABC):
    """Its T tasks are numbered from 0."""

    source: Source
    method: Method
    codes: list[int]
    """Of the ``share_within`` groups: one, or all those of a stack."""
    tasks: Ints
    """(T,) their codes in the schema."""
    family: Family
    folds: Folds
    rows: RowSource | None
    """With their robust weights, if a later pass needs them."""
    count: Floats
    """(T,)"""
    scaling: Scaling
    task_weight: Floats
    """(T,)"""
    outliers: Outliers
    n_repeats: float | None = None
    """Of the rows as they were given, if any copies may since have been counted once."""

    @property
    def schema(self) -> Schema:
        return self.source.schema

    @property
    def penalties(self) -> Penalties:
        return self.method.penalties(self.schema, self.tasks)

    @abstractmethod
    def start_joint(self, rows: Rows) -> JointStart:
        """On some or all of its rows."""

    @abstractmethod
    def fit_lines(self, joint: "JointFit | None") -> LinesFit: ...

    def parts(self, fit: GroupFit) -> list[GroupFit]:
        """For each of the ``codes``."""
        unit = self.n_repeats / float(fit.count.sum()) if self.n_repeats else 1.0
        return [fit if np.isclose(unit, 1) else replace(fit, weight_unit=unit)]


def targets_of(source: Source) -> Targets:
    schema, fractional = source.schema, source.survey.fractional_targets
    whole = np.array([name not in fractional for name in schema.target_names])
    return Targets(schema.log_targets, whole, len(schema.layout.classes or ()), source.power)


def drops_slopes(source: Source, method: Method) -> bool:
    """Beside terms, with few rows a task and many features, the tasks' own slopes only cost."""
    d, n_tasks = source.schema.n_features, source.schema.n_tasks
    few = d > _MANY_FEATURES and source.n_rows <= n_tasks * (1 + d / 20)
    return few and method.chooses_form and source.schema.layout.has_terms
