"""The columns that are known in advance, as numbers. Text becomes a 0/1 column for each label."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tandemfit._columns.labels import as_text
from tandemfit._columns.look_alikes import as_known, report_look_alikes
from tandemfit._columns.table import Columns
from tandemfit._columns.text import sample_of
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables.cells.judge import are_labels
from tandemfit._limits import require_at_most, require_memory
from tandemfit._text import find_name, listing, quoted

MAX_LABELS = 100
"""In one known column. Each label takes a number for every point."""
# An effect is told against the days without it, even where those are the fewer.
_NOTHING = ("", "none", "no", "0", "false", "na", "n/a", "-")


@dataclass(frozen=True)
class KnownCells:
    """The known columns as they were read. Text is held as positions in ``labels``."""

    values: Floats
    """(n, columns)."""
    labels: tuple[tuple[str, ...] | None, ...]
    """None for a column of numbers. An empty cell of text is the label ''."""

    def take(self, index: Any) -> "KnownCells":
        return replace(self, values=self.values[index])

    def tally(self) -> list[Counter[str]]:
        """For each column, the rows that hold each label."""
        tallies = [Counter[str]() for _ in self.labels]
        for tally, labels, codes in zip(tallies, self.labels, self.values.T, strict=True):
            if labels is not None:
                counts = np.bincount(codes.astype(np.intp), minlength=len(labels)).tolist()
                tally.update({label: n for label, n in zip(labels, counts, strict=True) if n})
        return tallies


@dataclass(frozen=True)
class Covariates:
    """How the known columns become the k columns of ``SeriesSet.known``."""

    columns: tuple[str, ...] = ()
    labels: tuple[tuple[str, ...], ...] = ()
    """Each column's labels; none for numbers. The first is the baseline, without a column."""

    @classmethod
    def of(cls, columns: Sequence[str], tallies: Sequence[list[Counter[str]]]) -> "Covariates":
        """From the tally of each part of the data."""
        labels = []
        for name, *parts in zip(columns, *tallies, strict=True):
            counts = sum(parts, Counter[str]())
            what = f"labels in the known column {quoted(name)}"
            require_at_most(len(counts), MAX_LABELS, what, "Group the rare ones.")
            ordered = sorted(counts)
            # In a known column NA is a label, as an empty cell is.
            report_look_alikes(name, np.array(ordered, object), has_blanks=True)
            ranked = sorted(ordered, key=lambda text: (text.lower() not in _NOTHING, -counts[text]))
            labels.append((*ranked[:1], *(text for text in ordered if text != ranked[0])))
        return cls(tuple(columns), tuple(labels))

    def __len__(self) -> int:
        return len(self.names)

    @property
    def names(self) -> list[str]:
        """(k,) such as ``price`` and ``promo=flyer``."""
        return [name if label is None else f"{name}={label}" for name, label in self._encoded]

    @property
    def sources(self) -> list[str]:
        """(k,) the user's column behind each."""
        return [name for name, _ in self._encoded]

    @property
    def text(self) -> list[str]:
        return [name for name, labels in zip(self.columns, self.labels, strict=True) if labels]

    @property
    def _encoded(self) -> list[tuple[str, str | None]]:
        return [
            (name, label)
            for name, labels in zip(self.columns, self.labels, strict=True)
            for label in (labels[1:] if labels else (None,))
        ]

    def encode(self, cells: KnownCells) -> Floats:
        """(n, k), NaN where a cell is missing."""
        if not self.text:
            return cells.values
        require_memory(8.0 * len(cells.values) * len(self), "encoding the known columns")
        blocks = []
        for name, ours, theirs, values in zip(
            self.columns, self.labels, cells.labels, cells.values.T, strict=True
        ):
            if theirs is None:
                blocks.append(values[:, None])
                continue
            codes = values.astype(np.intp)
            alike = as_known(np.array(theirs, object), np.array(ours, object)).tolist()
            theirs = tuple(
                label if label in ours or known < 0 else ours[known]
                for label, known in zip(theirs, alike, strict=True)
            )
            table = (np.array(theirs)[:, None] == np.array(ours[1:], dtype=str)).astype(np.float64)
            if "" not in ours:
                table[np.array(theirs) == ""] = np.nan
            if unseen := [theirs[c] for c in np.unique(codes) if theirs[c] not in ("", *ours)]:
                notify(
                    f"The fit has not seen {listing(unseen)} in {quoted(name)}. Such rows "
                    f"count as {quoted(ours[0]) if ours[0] else 'empty'}."
                )
            blocks.append(table[codes])
        return np.hstack(blocks)


def text_columns(columns: Columns, known: Sequence[str]) -> list[str]:
    """Those of the known columns that hold labels."""

    def is_text(name: str) -> bool:
        worded = columns.kind(name) in ("text", "category")
        return worded and are_labels(sample_of(columns.vectors[name]))

    return [name for name in known if is_text(find_name(name, columns.names, columns.place.name))]


def read_known(
    columns: Columns, known: Sequence[str], text: Collection[str], missing_value: float | None
) -> KnownCells:
    values = np.empty((len(known), len(columns))).T
    labels: list[tuple[str, ...] | None] = []
    for position, name in enumerate(known):
        found = find_name(name, columns.names, columns.place.name)
        if name in text:
            codes, levels = columns.factor(found)
            spelled = [*(as_text(level).strip() for level in levels.tolist()), ""]
            distinct, index = np.unique(spelled, return_inverse=True)
            values[:, position] = index[codes]
            labels.append(tuple(distinct.tolist()))
        else:
            values[:, position] = read_numbers(columns, [found], missing_value)[:, 0]
            labels.append(None)
    return KnownCells(values, tuple(labels))


def read_numbers(columns: Columns, names: Sequence[str], missing_value: float | None) -> Floats:
    """(n, k) finite numbers or NaN, in an array of their own."""
    values = np.empty((len(names), len(columns))).T
    for position, name in enumerate(names):
        values[:, position] = columns.numbers(name)
        if (huge := np.abs(values[:, position]) > 1e100).any():
            row = int(huge.argmax())
            raise TandemfitError(
                f"The column {quoted(name)} holds {values[row, position]} in "
                f"{columns.where(row)}. Values must be finite and below 1e100: correct it, or "
                "leave it empty."
            )
    if missing_value is not None:
        values[values == missing_value] = np.nan
    return values
