"""The part that each column plays, settled from the user's arguments and the columns' types."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import chain
from numbers import Integral
from typing import Any, Literal

import narwhals.stable.v2 as nw
import numpy as np

from tandemfit._columns.dates import CYCLES
from tandemfit._columns.labels import Labels, with_blank
from tandemfit._columns.roles import Roles, column_keys
from tandemfit._columns.table import Columns, as_columns, checked_array
from tandemfit._columns.vectors import Coded
from tandemfit._errors import TandemfitError, notify
from tandemfit._families import DEFAULT_FAMILY, family_named
from tandemfit._families.family import Family
from tandemfit._io.tables.options import NO_HABIT, Habit
from tandemfit._notices import gathers_notices
from tandemfit._text import counted, find_name, listing, match_name, name_key, quoted

FeatureKind = Literal["number", "category", "date"]

_INDEX_ROLES = ("task", "share_within", "random_intercepts", "cluster", "time", "categorical")


@dataclass(frozen=True)
class Layout:
    """Names of columns, by role."""

    names: tuple[str, ...]
    """Every column of X, in order."""
    named: bool
    task: tuple[str, ...]
    within: tuple[str, ...]
    cluster: tuple[str, ...]
    time: str | None
    fold: str | None
    targets: tuple[str, ...]
    targets_in_x: bool
    flat: bool
    """Whether y had one dimension, as predictions then do."""
    features: dict[str, FeatureKind]
    declared: frozenset[str]
    """Features that are categories because the user said so."""
    log_features: frozenset[str]
    log_targets: tuple[bool, ...]
    left_out: dict[str, str]
    """Columns that are not used, each with the reason."""
    groupings: tuple[str, ...] = ()
    """The columns whose levels get random intercepts."""
    curved: tuple[str, ...] = ()
    """The features that get shared curves."""
    family_name: str = DEFAULT_FAMILY
    exposure: str | None = None
    classes: Labels | None = None
    """A classifier's, once a pass over the rows has found them. Its target is a code in these."""
    class_order: tuple[Any, ...] = ()
    """As a file declares it. A frame's classes are sorted, as scikit-learn's scores need."""
    weights: str | None = None
    """The column that gave a command its weights."""
    weight_unit: float = 1.0
    """Weights are divided by this: their mean, where they are a survey's and count no repeats."""
    habits: dict[str, Habit] = field(default_factory=dict)
    """How columns were written, where that may settle how later rows are read."""
    inferred: frozenset[str] = frozenset()
    """Text that may become a grouping by itself; after the survey, the groupings that did."""
    blanks: frozenset[str] = frozenset()
    """Categories and groupings in which a missing value is a label."""
    flagged: frozenset[str] = frozenset()
    """Numbers and dates with a further feature that says where they are missing."""
    cycles: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For dates, those of ``CYCLES`` that give features; before the survey, that may."""
    codes: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """For features, numbers that are read as missing."""
    target_codes: dict[str, tuple[float, ...]] = field(default_factory=dict)

    @property
    def family(self) -> type[Family]:
        return family_named(self.family_name)

    @property
    def has_terms(self) -> bool:
        """Whether the model is more than a line for each task."""
        return bool(self.groupings or self.curved)

    def cycles_of(self, date: str) -> tuple[str, ...]:
        return self.cycles.get(date, ("season",))

    def of_kind(self, kind: FeatureKind) -> list[str]:
        return [name for name, its_kind in self.features.items() if its_kind == kind]

    @property
    def membership(self) -> tuple[str, ...]:
        """The columns that give a row's task and that task's group."""
        return tuple(dict.fromkeys(self.task + self.within))

    def without(self, reasons: dict[str, str]) -> "Layout":
        features = {name: kind for name, kind in self.features.items() if name not in reasons}
        curved = tuple(name for name in self.curved if name in features)
        return replace(self, features=features, left_out=self.left_out | reasons, curved=curved)

    def factor(self, columns: Columns, name: str) -> Coded:
        """The labels of a category or a grouping."""
        return with_blank(columns.factor(name)) if name in self.blanks else columns.factor(name)

    def with_habits(self, columns: Columns) -> Columns:
        """Have text in later data read as the first was."""
        if not self.habits or columns.place.habits is self.habits:
            return columns
        return replace(columns, place=replace(columns.place, habits=self.habits))

    def align(self, columns: Columns, also: Iterable[str | None] = ()) -> Columns:
        """Give later data the names of the first: by name if both have them, else by position.

        Columns that are not needed, as features or tasks or in ``also``, may be absent.
        """
        return self._renamed(columns, also).with_codes(self.codes)

    def _renamed(self, columns: Columns, also: Iterable[str | None]) -> Columns:
        columns = self.with_habits(columns.with_index(self.names))
        if tuple(columns.vectors) == self.names:
            return columns
        if self.named and columns.named:
            others = filter(None, [self.exposure, columns.place.weights, *also])
            needed = dict.fromkeys([*self.membership, *self.groupings, *self.features, *others])
            found = {
                name: name
                if name in columns.vectors
                else find_name(name, columns.names, columns.place.name)
                for name in needed
            }
            vectors = {name: columns.vectors[theirs] for name, theirs in found.items()}
            return replace(columns, vectors=vectors, matrix=None)
        names = list(self.names)
        if self.targets_in_x and len(columns.names) != len(names):
            names = [name for name in names if name not in self.targets or name in also]
        if len(columns.names) != len(names):
            raise TandemfitError(
                f"X has {len(columns.names)} features, but tandemfit is expecting {len(names)} "
                "features as input: the columns that the model was fitted on, in the same order."
            )
        return replace(columns, vectors=dict(zip(names, columns.vectors.values(), strict=True)))


def read_targets(y: Any, columns: Columns) -> tuple[Columns | list[str], bool]:
    """``y`` as columns of its own or as names in X, and whether it has one dimension."""
    if y is None:
        raise TandemfitError(
            "This estimator requires y to be passed, but the target y is None. Give its values, "
            "or the name of its column in X."
        )
    if isinstance(y, str | Integral):
        return [columns.find(key, "y") for key in column_keys(y, "y")], True
    words = isinstance(y, list | tuple) and y and all(isinstance(v, str) for v in y)
    if words and columns.named and (len(y) != len(columns) or set(y) <= set(columns.names)):
        return list(dict.fromkeys(columns.find(name, "y") for name in y)), False
    if nw.dependencies.is_pandas_series(y):
        targets, flat = as_columns(y.to_frame(y.name if isinstance(y.name, str) else "y")), True
    elif nw.dependencies.is_into_series(y):
        series = nw.from_native(y, series_only=True)
        targets, flat = as_columns(series.rename(series.name or "y").to_frame().to_native()), True
    elif nw.dependencies.is_into_dataframe(y):
        targets, flat = as_columns(y, argument="y"), False
    else:
        array = checked_array(y, "y", table=False)
        targets, flat = as_columns(array.reshape(len(array), -1), argument="y"), array.ndim == 1
    if len(targets) != len(columns):
        raise TandemfitError(
            f"X and y have inconsistent numbers of samples: {counted(len(columns), 'row')} and "
            f"{len(targets):,}."
        )
    if not targets.named:
        names = ["y"] if len(targets.names) == 1 else [f"y{n[1:]}" for n in targets.names]
        targets = replace(targets, vectors=dict(zip(names, targets.vectors.values(), strict=True)))
    return replace(targets, place=columns.place), flat


@gathers_notices
def infer_layout(columns: Columns, y: Any, roles: Roles) -> Layout:
    """Assign the roles. For a stream, ``columns`` is its first batch."""

    def find(argument: str) -> tuple[str, ...]:
        keys = column_keys(getattr(roles, argument), argument)
        return tuple(dict.fromkeys(columns.find(key, argument) for key in keys))

    if columns.index:
        named = [column_keys(getattr(roles, role), role) for role in _INDEX_ROLES]
        columns = columns.with_index([*chain.from_iterable(named), roles.cv])
    targets, flat = read_targets(y, columns)
    in_x = targets if isinstance(targets, list) else []
    target_names = targets if isinstance(targets, list) else targets.names
    task, within, cluster, time = map(find, ("task", "share_within", "cluster", "time"))
    fold = find("cv") if isinstance(roles.cv, str) else ()
    if len(time) > 1:
        raise TandemfitError(f"time must be one column; got {listing(time)}.")
    if within and not task:
        raise TandemfitError("share_within groups tasks, so it needs task too.")
    if within and set(task) <= set(within):
        raise TandemfitError(
            "share_within holds every task column, which leaves each task nothing to share with. "
            "Name only the column that groups the tasks."
        )
    groupings = find("random_intercepts")
    if len(task) == 1 and task[0] in groupings:
        raise TandemfitError(
            f"random_intercepts names the task column {quoted(task[0])}, but each task has its "
            "own intercept already. Name only the further groupings."
        )
    exposure, family = find("exposure"), family_named(roles.family)
    if len(exposure) > 1:
        raise TandemfitError(f"exposure must be one column; got {listing(exposure)}.")
    if family.takes_labels and len(target_names) > 1:
        raise TandemfitError(
            f"A classifier has one target, but y has {listing(target_names)}. Fit one for each."
        )
    if twice := set(in_x) & {*task, *within, *time, *fold, *groupings, *exposure}:
        raise TandemfitError(
            f"{listing(sorted(twice))} cannot be the target and have another role."
        )

    taken = {*task, *within, *groupings, *cluster, *time, *fold, *exposure, *in_x}
    taken.update(filter(None, [columns.place.weights]))
    declared = frozenset(find("categorical")) - taken
    features: dict[str, FeatureKind] = {}
    left_out = {}
    for name in columns.names:
        if name in taken:
            continue
        if columns.kind(name) == "other":
            left_out[name] = "not numbers, dates or labels"
        else:
            features[name] = "category" if name in declared else columns.used_as(name)
    if not in_x and isinstance(targets, Columns) and targets.named:
        _warn_of_leak(columns, targets, features)
    if roles.curves is None or isinstance(roles.curves, bool | np.bool_) or roles.is_automatic:
        curved = tuple(features) if roles.curves else ()
    elif others := [name for name in find("curves") if name not in features]:
        raise TandemfitError(
            f"curves names {listing(others)}, but only features have curves. They are "
            f"{listing(features, 12) or 'none'}."
        )
    else:
        curved = find("curves")
    numbers = [name for name, kind in features.items() if kind == "number"]
    logged = _logged(columns, roles.log, [*numbers, *target_names])
    if not family.squared_loss and (both := logged.intersection(target_names)):
        raise TandemfitError(
            f"log names the target {listing(sorted(both))}, but the {roles.family} family has a "
            "scale of its own. Log only features."
        )
    spelled = [name for name, kind in features.items() if kind != "category"]
    spelled += [*time, *exposure, *(() if family.takes_labels else in_x)]
    habits = {name: columns.habit(name) for name in spelled} | dict(columns.place.habits)
    labelled = frozenset(name for name, kind in features.items() if kind == "category")
    dated = [name for name, kind in features.items() if kind == "date" and roles.is_automatic]
    return Layout(
        names=tuple(columns.names),
        named=columns.named,
        task=task,
        within=within,
        cluster=cluster,
        time=time[0] if time else None,
        fold=fold[0] if fold else None,
        targets=tuple(target_names),
        targets_in_x=bool(in_x),
        flat=flat or family.takes_labels,
        features=features,
        declared=declared,
        log_features=frozenset(logged.intersection(numbers)),
        log_targets=tuple(name in logged for name in target_names),
        left_out=left_out,
        groupings=groupings,
        curved=curved,
        family_name=roles.family,
        exposure=exposure[0] if exposure else None,
        class_order=tuple(columns.order(in_x[0])) if in_x and columns.place.judged else (),
        weights=columns.place.weights,
        habits={name: habit for name, habit in habits.items() if habit != NO_HABIT},
        inferred=labelled - declared if roles.is_automatic else frozenset(),
        blanks=labelled if roles.reads_holes else frozenset(),
        cycles=dict.fromkeys(dated, CYCLES),
    )


def _warn_of_leak(columns: Columns, targets: Columns, features: dict[str, FeatureKind]) -> None:
    for name in targets.names:
        if features.get(name) == targets.kind(name) == "number" and np.array_equal(
            columns.numbers(name), targets.numbers(name), equal_nan=True
        ):
            notify(
                f"The target {quoted(name)} is also a feature, so the fit will look perfect. "
                f"Drop it from X, or call fit(X, {quoted(name)})."
            )


def _logged(columns: Columns, log: Any, eligible: list[str]) -> set[str]:
    logged = set()
    for key in column_keys(log, "log"):
        pattern = columns.find(key, "log") if isinstance(key, int) else key
        exact = match_name(pattern, eligible)
        matches = [name for name in eligible if fnmatchcase(name_key(name), name_key(pattern))]
        if exact is None and not matches:
            raise TandemfitError(
                f"log names {quoted(pattern)}, which matches no numeric feature or target. They "
                f"are {listing(eligible, 12)}."
            )
        logged.update(matches if exact is None else [exact])
    return logged
