"""Labels that stand only on the first row of their group, as in a pivot table."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import polars as pl

from tandemfit._errors import notify
from tandemfit._io.tables.casting import Text
from tandemfit._io.tables.options import NO_HABIT, Habit
from tandemfit._io.tables.parts import TablePart
from tandemfit._text import listing

_FEWEST_ROWS = 10  # among fewer, labels that happen to be missing look the same


def filled_down(
    parts: list[TablePart],
    used: Collection[str],
    labels: Collection[str],
    stated: bool | None,
    fitted: Mapping[str, Habit] | None,
) -> list[TablePart]:
    """The parts, each told which columns to fill down, and the label that stands above it.

    Those may be the `labels` and the first column. For a model, those that were `fitted` so.
    """
    stored, sparse = parts[0].stored, getattr(parts[0].chunk, "sparse", ())
    first = next(iter(stored))

    def could_be(name: str) -> bool:
        if stated is None and fitted is not None:
            return name in sparse and fitted.get(name, NO_HABIT).fill_down
        if name in labels:
            return name in sparse if stated is None else stated
        return name == first and name in sparse and stated is not False

    chosen = [n for n, dtype in stored.items() if n in used and dtype == pl.String and could_be(n)]
    if not chosen:
        return parts
    own = [pl.DataFrame(map(Text().cast, part.cells(chosen))) for part in parts]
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


def _standing_once(cells: pl.DataFrame, labels: Collection[str]) -> list[str]:
    """The columns in which each label stands once, or once within each label further left."""
    found: list[str] = []
    for column in cells if len(cells) >= _FEWEST_ROWS else ():
        if column.name not in labels and column.str.contains(r"^[-\d.,]+$").any():
            continue
        paths = cells[[*found, column.name]].select(pl.all().forward_fill())
        paths = paths.filter(column.is_not_null())
        # A column that no flag calls labels must show more.
        if 1 < len(paths) == paths.n_unique() <= len(cells) / (2 if column.name in labels else 4):
            found.append(column.name)
    return found
