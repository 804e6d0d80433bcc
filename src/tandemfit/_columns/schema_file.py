"""A schema's part of a model file. Every name here is part of the format."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, cast, get_args

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.dates import CYCLES
from tandemfit._columns.encoding import Encoder
from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import FeatureKind, Layout
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._columns.survey import Tally
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._families import family_named
from tandemfit._io.model_file import ModelFile
from tandemfit._io.tables.options import NO_HABIT, Habit
from tandemfit._text import jsonable

Arrays = dict[str, NDArray[Any]]

# A role's field in the layout -> its key in the file.
_COLUMN_LISTS = {
    "task": "task",
    "within": "share_within",
    "cluster": "cluster",
    "groupings": "random_intercepts",
    "curved": "curves",
}
_SINGLE_COLUMNS = {"time": "time", "fold": "fold", "exposure": "exposure", "weights": "weights"}
_COLUMN_SETS = ("inferred", "blanks", "flagged")
_CODES = ("codes", "target_codes")


def schema_to_file(schema: Schema) -> tuple[dict[str, Any], Arrays]:
    """The header and arrays of one section of a model file."""
    layout, roles = schema.layout, schema.roles
    arrays: Arrays = {"groups": schema.groups.astype(np.int64)}
    if schema.means is not None:
        # Most small tasks have only the overall means, which come last.
        arrays["has_means"] = np.append((schema.means[:-1] != schema.means[-1]).any(axis=1), True)
        arrays["means"] = schema.means[arrays["has_means"]]
    if schema.task_ranges is not None:
        order = [
            list(schema.ranges).index(name) for name in layout.features if name in schema.ranges
        ]
        arrays["task_ranges"] = schema.task_ranges[..., order]
    features = []
    for position, (name, kind) in enumerate(layout.features.items()):
        entry: dict[str, Any] = {"name": name, "kind": kind}
        entry["imputed"] = schema.n_missing.get(name, 0)
        if kind == "category":
            tally = schema.encoder.tallies[name]
            entry["labels"] = write_labels(tally.labels, f"labels{position}", arrays)
            entry["declared"] = name in layout.declared
            arrays[f"labels{position}.weights"] = tally.weights
        else:
            entry["low"], entry["high"] = schema.ranges[name]
            entry["log"] = name in layout.log_features
        features.append(entry)
    header = {
        "columns": list(layout.names),
        "named": layout.named,
        **{key: getattr(layout, field) for field, key in (_COLUMN_LISTS | _SINGLE_COLUMNS).items()},
        "targets": list(layout.targets),
        "log_targets": list(layout.log_targets),
        "targets_in_table": layout.targets_in_x,
        "flat_target": layout.flat,
        "features": features,
        "left_out": layout.left_out,
        "habits": {name: vars(habit) for name, habit in layout.habits.items()},
        "rows_left_out": schema.n_incomplete,
        "weight_unit": layout.weight_unit,
        "mean_exposure": schema.mean_exposure,
        "tasks": write_labels(schema.tasks, "tasks", arrays),
        "group_labels": write_labels(schema.group_labels, "group_labels", arrays),
        "levels": {
            name: write_labels(labels, f"levels{position}", arrays)
            for position, (name, labels) in enumerate(
                zip(layout.groupings, schema.levels, strict=True)
            )
        },
        # A splitter or an array of folds describes rows that are gone.
        "arguments": jsonable(
            vars(roles) | {"cv": roles.cv if isinstance(roles.cv, str | Integral) else None}
        ),
    }
    if roles.is_automatic:
        header["automatic"] = {
            **{key: sorted(getattr(layout, key)) for key in _COLUMN_SETS},
            **{key: getattr(layout, key) for key in ("cycles", *_CODES)},
            "clock": schema.clock,
        }
    if layout.classes is not None:
        header["classes"] = write_labels(layout.classes, "classes", arrays)
    return header, arrays


def schema_from_file(file: ModelFile) -> Schema:
    """Read and check the section that ``schema_to_file`` wrote."""
    names = _names(file, "columns")
    lists: dict[str, Any] = {field: _names(file, key) for field, key in _COLUMN_LISTS.items()}
    singles: dict[str, Any] = {f: file.optional(key, str) for f, key in _SINGLE_COLUMNS.items()}
    kinds: dict[str, FeatureKind] = {}
    tallies, ranges, n_missing, logged, declared = {}, {}, {}, set(), set()
    for position, header in enumerate(file.value("features", list)):
        entry = ModelFile(file.kind, header if isinstance(header, dict) else {}, {}, file.name)
        name, kind = entry.value("name", str), entry.value("kind", str)
        if kind not in get_args(FeatureKind) or name not in names or name in kinds:
            raise file.damaged("one of its features makes no sense")
        kinds[name] = cast(FeatureKind, kind)
        if imputed := entry.value("imputed", int):
            n_missing[name] = imputed
        if kind == "category":
            labels = read_labels(file, entry.value("labels", list), f"labels{position}", 1)
            weights = file.array(f"labels{position}.weights", [len(labels)], finite=True)
            tallies[name] = Tally(labels, weights)
            declared |= {name} if entry.value("declared", bool) else set()
        else:
            ranges[name] = (entry.value("low", float), entry.value("high", float))
            logged |= {name} if entry.value("log", bool) else set()
    try:
        roles = Roles(**file.value("arguments", dict))
    except (TypeError, TandemfitError):
        raise file.damaged("its arguments make no sense") from None
    classes = None
    if family_named(roles.family).takes_labels:
        classes = read_labels(file, file.value("classes", list), "classes", 1, any_order=True)
    layout = Layout(
        names=names,
        named=file.value("named", bool),
        **lists,
        **singles,
        targets=_names(file, "targets"),
        targets_in_x=file.value("targets_in_table", bool),
        flat=file.value("flat_target", bool),
        features=kinds,
        declared=frozenset(declared),
        log_features=frozenset(logged),
        log_targets=tuple(map(bool, file.value("log_targets", list))),
        left_out={name: str(why) for name, why in file.value("left_out", dict).items()},
        family_name=roles.family,
        classes=classes,
        weight_unit=_positive(file, "weight_unit") or 1.0,
        habits={n: read_habit(file, own) for n, own in file.value("habits", dict).items()},
    )
    automatic = ModelFile(file.kind, file.optional("automatic", dict) or {}, {}, file.name)
    if automatic.header:
        layout = _with_automatic(layout, automatic)
    others = {*singles.values(), *layout.left_out}.union(*lists.values()) - {None}
    others.update(layout.targets if layout.targets_in_x else ())
    if not 0 < len(layout.targets) == len(layout.log_targets) or not others <= set(names):
        raise file.damaged("its columns do not agree with each other")
    encoder = Encoder(layout, tallies)
    tasks = read_labels(file, file.value("tasks", list), "tasks", len(layout.task))
    groups = read_labels(file, file.value("group_labels", list), "group_labels", len(layout.within))
    listed = ModelFile(file.kind, file.value("levels", dict), {}, file.name)
    levels = tuple(
        read_labels(file, listed.value(name, list), f"levels{position}", 1)
        for position, name in enumerate(layout.groupings)
    )
    if (clock := automatic.optional("clock", int)) not in (None, *range(encoder.width)):
        raise file.damaged("its clock is not one of its features")
    return Schema(
        roles,
        encoder,
        tasks,
        groups,
        file.codes("groups", len(groups), len(tasks)),
        ranges,
        n_missing,
        file.value("rows_left_out", int),
        _means(file, len(tasks), encoder.width) if roles.missing == "impute" else None,
        levels,
        task_ranges=file.numbers("task_ranges", len(tasks) + 1, 2, len(ranges))
        if "task_ranges" in file.arrays
        else None,
        clock=clock,
        mean_exposure=_positive(file, "mean_exposure"),
    )


def _with_automatic(layout: Layout, file: ModelFile) -> Layout:
    def by_column(key: str, is_valid: Callable[[Any], bool]) -> dict[str, tuple[Any, ...]]:
        found = file.value(key, dict)
        if not all(isinstance(own, list) and all(map(is_valid, own)) for own in found.values()):
            raise file.damaged(f"its entry '{key}' makes no sense")
        return {name: tuple(own) for name, own in found.items()}

    fields: dict[str, Any] = {key: frozenset(_names(file, key)) for key in _COLUMN_SETS}
    fields |= {key: by_column(key, lambda code: isinstance(code, float)) for key in _CODES}
    if fields["flagged"] & set(layout.of_kind("category")):
        raise file.damaged("one of its features makes no sense")
    return replace(layout, cycles=by_column("cycles", CYCLES.__contains__), **fields)


def _means(file: ModelFile, n_tasks: int, width: int) -> Floats:
    kept = np.append(file.array("has_means", [n_tasks + 1], kinds="b")[:-1], True)
    return file.numbers("means", int(kept.sum()), width)[np.where(kept, np.cumsum(kept) - 1, -1)]


def read_habit(file: ModelFile, header: Any) -> Habit:
    entry = ModelFile(file.kind, header if isinstance(header, dict) else {}, {}, file.name)
    usual = {key: value for key, value in vars(NO_HABIT).items() if key != "missing"}
    own = {key: entry.optional(key, type(value)) or value for key, value in usual.items()}
    return Habit(**own, missing=_names(entry, "missing"))


def _positive(file: ModelFile, key: str) -> float | None:
    if (value := file.optional(key, float)) is not None and not 0 < value < np.inf:
        raise file.damaged(f"its entry '{key}' is not a positive number")
    return value


def _names(file: ModelFile, key: str) -> tuple[str, ...]:
    names = file.value(key, list)
    if not all(isinstance(name, str) for name in names):
        raise file.damaged(f"its entry '{key}' is not a list of names")
    return tuple(names)


def _codes(file: ModelFile, key: str, length: int | None, n_levels: int) -> Ints:
    codes = file.array(key, [length], kinds="i").astype(np.intp)
    if not len(codes) or codes.min() < 0 or codes.max() >= n_levels:
        raise file.damaged(f"its array '{key}' holds codes that are out of range")
    return codes


def write_labels(labels: Labels, key: str, arrays: Arrays) -> list[list[Any] | None]:
    """For each part: its levels as a JSON list if they are text, else ``None`` and an array."""
    header: list[list[Any] | None] = []
    for part, (codes, levels) in enumerate(labels.factors):
        arrays[f"{key}.codes{part}"] = codes.astype(np.int64)
        if levels.dtype.kind == "O":
            header.append(jsonable(levels.tolist()))
        else:
            header.append(None)
            arrays[f"{key}.levels{part}"] = levels
    return header


def read_labels(
    file: ModelFile, header: list[Any], key: str, n_parts: int, *, any_order: bool = False
) -> Labels:
    factors: list[Coded] = []
    for part, listed in enumerate(header):
        if listed is None:
            levels = file.array(f"{key}.levels{part}", [None], kinds="biufMm")
        elif isinstance(listed, list) and all(isinstance(v, str | int | float) for v in listed):
            levels = np.array(listed, dtype=object)
        else:
            raise file.damaged(f"its labels '{key}' are neither text nor numbers")
        if len(set(levels.tolist())) < len(levels):
            raise file.damaged(f"its labels '{key}' repeat")
        length = len(factors[0].codes) if factors else None
        factors.append(Coded(_codes(file, f"{key}.codes{part}", length, len(levels)), levels))
    labels, codes = Labels.of(factors, len(factors[0].codes) if factors else 1)
    if any_order and len(factors) == 1 and len(labels) == len(codes):
        return Labels((labels.values[codes],), labels.keys)
    if len(factors) != n_parts or not np.array_equal(codes, np.arange(len(codes))):
        raise file.damaged(f"its labels '{key}' are incomplete or out of order")
    return labels
