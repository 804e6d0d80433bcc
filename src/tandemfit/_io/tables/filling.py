"""Cells that stand only on their group's first row: a pivot table's labels, a subject's age."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain

import polars as pl

from tandemfit._errors import notify
from tandemfit._io.tables.casting import as_labels, sample_of
from tandemfit._io.tables.cells.judge import kind_of
from tandemfit._io.tables.options import NO_HABIT, Habit
from tandemfit._io.tables.parts import TablePart
from tandemfit._text import listing, quoted

_FEWEST_ROWS = 10  # among fewer, labels that happen to be missing look the same


def filled_down(
    parts: list[TablePart],
    used: Collection[str],
    labels: Collection[str],
    stated: bool | None,
    fitted: Mapping[str, Habit] | None,
) -> list[TablePart]:
    """The parts, each told which columns to fill down, and the label that stands above it.

    Those may be the `labels` and the first column, or if it is `stated`, any that holds labels.
    For a model, those that were `fitted` so.
    """
    stored, sparse = parts[0].stored, getattr(parts[0].chunk, "sparse", ())
    first = next(iter(stored))
    head = parts[0].cells(list(used)) if stated else ()
    worded = {c.name for c in head if c.dtype == pl.String and kind_of(sample_of(c)) == "text"}

    def could_be(name: str) -> bool:
        if stated is None and fitted is not None:
            return name in sparse and fitted.get(name, NO_HABIT).fill_down
        if stated is None:
            return name in sparse and (name in labels or name == first)
        return stated and (name in labels or name in worded or (name == first and name in sparse))

    texts = (n for n, dtype in stored.items() if dtype == pl.String and n in used)
    chosen = [name for name in texts if name not in parts[0].by_subject and could_be(name)]
    if not chosen:
        return parts
    own = [pl.DataFrame(map(as_labels, part.cells(chosen))) for part in parts]
    if stated is None:
        if not (chosen := _standing_once(pl.concat(own), labels)):
            return parts
        notify(
            f"A blank in {listing(chosen)} was taken to repeat the label above it, since each "
            "label stands just once (override with --no-fill-down)."
        )
    filled, above = [], dict.fromkeys(chosen)
    for part, cells in zip(parts, own, strict=True):
        filled.append(replace(part, above=above))
        above = {name: cells[name].drop_nulls().last() or above[name] for name in chosen}
    return filled


def filled_by_subject(
    parts: list[TablePart],
    predictors: Collection[str],
    labels: Collection[str],
    stated: bool | None,
    fitted: bool,
) -> list[TablePart]:
    """The parts, each given the predictors that stand only on a subject's first row.

    Subjects are named by one of the `labels`. Nothing passes from one to another.
    """
    sparse = getattr(parts[0].chunk, "sparse", predictors)
    names = [n for n in parts[0].stored if n in predictors and (stated or fitted or n in sparse)]
    if stated is False or not names or not labels:
        return parts
    head = parts[0].head([*dict.fromkeys([*labels, *names])])
    if not (stated or fitted) and len(head) < _FEWEST_ROWS:
        return parts
    keys = [as_labels(head[label]) for label in parts[0].stored if label in labels]
    pairs = [(key.name, name) for name in names for key in keys if _on_first_rows(key, head[name])]
    if not pairs:
        return parts
    needed = list(dict.fromkeys(chain.from_iterable(pairs)))
    whole = pl.concat([part.cells(needed) for part in parts], how="vertical_relaxed")
    found = {}
    for key, name in pairs:
        subjects, given = as_labels(whole[key]), _given(whole[name])
        if name not in found and _on_first_rows(subjects, whole[name]):
            found[name] = subjects.filter(given), whole[name].filter(given)
    for key in dict.fromkeys(subjects.name for subjects, _ in found.values()):
        own = listing(name for name, (subjects, _) in found.items() if subjects.name == key)
        notify(
            f"What stands in {own} only on the first row of each {quoted(key)} was taken to hold "
            "for its other rows (override with --no-fill-down)."
        )
    return [replace(part, by_subject=found) for part in parts]


def _given(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        return cells.is_not_null()
    return as_labels(cells, ("NA", ".")).is_not_null()


def _on_first_rows(subjects: pl.Series, cells: pl.Series) -> bool:
    """Whether most subjects have the cell on their first row, and none has it on a later one."""
    if subjects.has_nulls() or not (cells.has_nulls() or cells.dtype == pl.String):
        return False
    given, first = _given(cells), subjects.is_first_distinct()
    return not (given & ~first).any() and first.sum() / 2 < given.sum() <= 0.75 * len(cells)


def _standing_once(cells: pl.DataFrame, labels: Collection[str]) -> list[str]:
    """The columns in which each label stands once, or once within each label further left."""
    found: list[str] = []
    for column in cells if len(cells) >= _FEWEST_ROWS else ():
        is_number = column.name not in labels and column.str.contains(r"^[-\d.,]+$").any()
        if is_number or column[0] is None:
            continue
        paths = cells[[*found, column.name]].select(pl.all().forward_fill())
        paths = paths.filter(column.is_not_null())
        # A column that no flag calls labels must show more.
        if 1 < len(paths) == paths.n_unique() <= len(cells) / (2 if column.name in labels else 4):
            found.append(column.name)
    return found
