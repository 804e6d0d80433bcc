"""Codes such as -9999 that the automatic default reads as missing values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tandemfit._columns.batch import checked_weights, target_values
from tandemfit._columns.layout import Layout
from tandemfit._columns.missing_codes import Fringe, far_codes
from tandemfit._columns.survey import extremes
from tandemfit._columns.table import Columns, as_columns
from tandemfit._errors import notify
from tandemfit._text import listing

_ROWS_TO_JUDGE = 30
"""Among fewer rows, any value may lie apart."""

Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Fringes:
    """Of some rows' numbers, before they are checked: a code need be no valid count. They merge."""

    n_rows: int
    features: dict[str, Fringe]
    targets: tuple[Fringe, ...]

    @classmethod
    def of(cls, layout: Layout, table: Any, y: Any, sample_weight: Any) -> "Fringes":
        columns = as_columns(table)
        targets = target_values(layout, columns, y)
        columns = layout.align(columns)
        if (weights := checked_weights(sample_weight, columns)) is not None and not weights.all():
            columns, targets = columns.take(weights > 0), targets[weights > 0]
        names = layout.of_kind("number")
        features = {
            name: Fringe.within(ends, partial(columns.numbers, name))
            for name, ends in zip(names, extremes(columns, names).T.tolist(), strict=True)
        }
        own = () if layout.family.takes_labels else tuple(map(Fringe.of, targets.T))
        return cls(len(columns), features, own)

    @classmethod
    def merge(cls, parts: Sequence["Fringes"]) -> "Fringes":
        return cls(
            sum(part.n_rows for part in parts),
            {name: Fringe.merge([p.features[name] for p in parts]) for name in parts[0].features},
            tuple(map(Fringe.merge, zip(*(part.targets for part in parts), strict=True))),
        )

    def after(self, ranges: Ranges) -> "Fringes":
        """Beside the ranges of a fitted model's features."""
        features = {
            name: Fringe.merge([own, Fringe(*ranges[name])]) for name, own in self.features.items()
        }
        return replace(self, features=features)


def with_codes(layout: Layout, found: Fringes, used: Fringes | None = None) -> Layout:
    """The layout with further codes, and a notice. Any in rows already ``used`` stay numbers."""
    if found.n_rows < _ROWS_TO_JUDGE:
        return layout
    codes, target_codes, new = dict(layout.codes), dict(layout.target_codes), {}
    fringes = [*found.features.items(), *zip(layout.targets, found.targets, strict=False)]
    before = [*used.features.values(), *used.targets] if used else None
    for position, (name, fringe) in enumerate(fringes):
        known = codes if position < len(found.features) else target_codes
        taken = before[position].codes if before else ()
        if own := [c for c in fringe.certain() if c not in (*taken, *known.get(name, ()))]:
            known[name], new[name] = (*known.get(name, ()), *own), own
    _report(new)
    return replace(layout, codes=codes, target_codes=target_codes) if new else layout


def without_new_codes(layout: Layout, ranges: Ranges, columns: Columns) -> Columns:
    """Rows to predict, with holes for codes that the training rows did not have.

    Each is judged by the training range alone, so that no row's prediction depends on the others.
    """
    names, new = layout.of_kind("number"), {}
    for name, (least, most) in zip(names, extremes(columns, names).T.tolist(), strict=True):
        low, high = ranges[name]
        if not low <= least <= most <= high and (
            own := far_codes(columns.numbers(name), low, high)
        ):
            new[name] = own
    _report(new)
    codes = {name: (*layout.codes.get(name, ()), *own) for name, own in new.items()}
    return columns.with_codes(layout.codes | codes)


def _report(codes: Mapping[str, Sequence[float]]) -> None:
    if not codes:
        return
    columns: dict[float, list[str]] = {}
    for name, own in codes.items():
        for code in own:
            columns.setdefault(code, []).append(name)
    found = [f"{code:.11g} in {listing(names, 3)}" for code, names in columns.items()]
    shown = "; ".join(found[:3]) + f"; and {len(found) - 3} more" * (len(found) > 3)
    notify(
        f"Read {shown} as missing: such codes lie far from all other values. To keep them as "
        "numbers, change the column's unit, or fit with missing='error' or curves=False "
        "(--no-curves in commands)."
    )
