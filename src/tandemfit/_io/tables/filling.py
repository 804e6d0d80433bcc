"""Cells that stand only on their group's first row: a pivot table's labels, a subject's age."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import chain

import polars as pl

from tandemfit._errors import notify
from tandemfit._io.tables.casting import as_labels, sample_of
from tandemfit._io.tables.cells.judge import are_labels
from tandemfit._io.tables.options import Habit
from tandemfit._io.tables.parts import TablePart
from tandemfit._text import listing, quoted

_FEWEST_ROWS = 10  # among fewer, labels that happen to be missing look the same


def filled(
    parts: list[TablePart],
    used: Collection[str],
    labels: Collection[str],
    predictors: Collection[str],
    stated: bool | None,
    fitted: Mapping[str, Habit] | None,
) -> list[TablePart]:
    """The parts, each told how to fill its blanks. For a model, where they were `fitted` so."""
    if stated is False:
        return parts
    sparse = getattr(parts[0].chunk, "sparse", predictors)
    first = next(iter(parts[0].stored))
    before = {name for name, habit in (fitted or {}).items() if habit.fill_down}
    if fitted is not None and not stated:
        downward = by_subject = before
    else:
        downward = {*labels, *({first} & {*sparse})}
        by_subject = before | {name for name in predictors if stated or name in sparse}
    fewest = 0 if stated or fitted is not None else _FEWEST_ROWS
    parts = _filled_by_subject(parts, by_subject, labels, fewest)
    if not stated:
        downward = downward & {*getattr(parts[0].chunk, "sparse", ())}
    elif blank := [name for name in sparse if name in predictors]:
        texts = parts[0].head(blank).select(pl.col(pl.String))
        downward |= {cells.name for cells in texts if are_labels(sample_of(cells))}
    return _filled_down(parts, (downward & {*used}) - {*parts[0].by_subject}, labels, stated)


def _filled_down(
    parts: list[TablePart], names: Collection[str], labels: Collection[str], stated: bool | None
) -> list[TablePart]:
    """The parts, each told which columns to fill down, and the label that stands above it."""
    chosen = [n for n, dtype in parts[0].stored.items() if n in names and dtype == pl.String]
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
    told, above = [], dict.fromkeys(chosen)
    for part, cells in zip(parts, own, strict=True):
        told.append(replace(part, above=above))
        above = {name: cells[name].drop_nulls().last() or above[name] for name in chosen}
    return told


def _filled_by_subject(
    parts: list[TablePart], predictors: Collection[str], labels: Collection[str], fewest: int
) -> list[TablePart]:
    """The parts, each given the predictors that stand only on a subject's first row.

    Subjects are named by one of the `labels`. Nothing passes from one to another.
    """
    names = [name for name in parts[0].stored if name in predictors]
    if not names or not labels or len(head := parts[0].head([*{*labels, *names}])) < fewest:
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
