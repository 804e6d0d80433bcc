"""What one pass over the rows learns about the columns. Surveys of batches merge."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.batch import LARGEST_VALUE, Batch, require_usable
from tandemfit._columns.dates import Calendar
from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import Layout
from tandemfit._columns.missing_codes import Fringe
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import Coded
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.folds import count_distinct, sample_distinct
from tandemfit._engine.parallel import parallel_map
from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_CATEGORIES, MAX_INFERRED_LEVELS
from tandemfit._text import name_words, quoted

_FOLDED_ROWS = 32
_CACHED_VALUES = 2**17
_ROWS_PER_JOB = 2**17
# An id is told by its name as well as its values: areas, prices and day numbers are nearly unique
# whole numbers too, and dropping one of those costs far more than keeping an id.
_ID_NAME = re.compile(
    r"(.* )?(id|ids|uid|uuid|guid|pid|key|no|nr|number|serial|code)"
    r"|id .*|(row|obs|record|case)( ?(names?|id|num|index))?|index|idx|unnamed \d+|"
    r"|(order|user|customer|item|product|transaction)id|invoice|ticket|parcel|sku"
)


@dataclass(frozen=True)
class Tally:
    """The labels of a category, and the weight of the rows that hold each."""

    labels: Labels
    weights: Floats
    limit: int = MAX_CATEGORIES
    """How many labels are worth keeping track of."""

    @classmethod
    def merge(cls, tallies: Sequence["Tally"]) -> "Tally":
        labels = Labels.union([tally.labels for tally in tallies])
        weights = np.zeros(len(labels))
        for tally in tallies:
            np.add.at(weights, tally.labels.index_in(labels), tally.weights)
        return cls(labels, weights, tallies[0].limit)


class Holes(NamedTuple):
    """A column's missing values."""

    number: int
    first: Callable[[], str]
    """Says where the first one is. Finding a file's row takes time, so it waits until needed."""


@dataclass(frozen=True)
class Survey:
    """Its size depends on the numbers of columns and labels, and not on the number of rows."""

    n_rows: int
    n_incomplete: int
    members: Labels
    """The distinct values of the layout's ``membership`` columns."""
    ranges: dict[str, tuple[float, float]]
    """For numbers and dates, in the user's units; NaN for a column without values."""
    tallies: dict[str, Tally | None]
    """For categories; ``None`` past the limit on their number."""
    aliases: dict[str, Labels]
    """For categories that have one label for each task and no other: the pairs that occur."""
    holes: dict[str, Holes]
    """For the features that have missing values."""
    serials: dict[str, Floats | None]
    """For features named like ids, a sample of distinct values; ``None`` if any is fractional."""
    target_range: Floats
    """(2, q) smallest and largest."""
    target_powers: Floats
    """(4, q) weighted sums of the powers 0 to 3."""
    times: Floats
    """A sample of the distinct times."""
    folds: Labels
    clusters: Labels
    levels: tuple[Labels, ...] = ()
    """Of each of the layout's ``groupings``."""
    fractional_targets: frozenset[str] = frozenset()
    """Those with a value that is not a whole number."""
    fringes: dict[str, Fringe] = field(default_factory=dict)
    """For number features and numeric targets."""
    calendars: dict[str, Calendar] = field(default_factory=dict)
    """For the dates that may give a weekday or an hour."""
    exposure: float = 0.0
    """The weighted sum of any exposure."""

    @property
    def mean_weight(self) -> float:
        return float(self.target_powers[0, 0]) / max(self.n_rows, 1)

    def reweighted(self, factor: float) -> "Survey":
        """Of the same rows, each with its weight multiplied."""
        tallies = {n: t and replace(t, weights=t.weights * factor) for n, t in self.tallies.items()}
        powers, exposure = self.target_powers * factor, self.exposure * factor
        return replace(self, tallies=tallies, target_powers=powers, exposure=exposure)

    def nearly_unique(self, name: str) -> bool:
        sample = self.serials.get(name)
        return sample is not None and count_distinct(sample) >= 0.9 * self.n_rows


def survey(layout: Layout, batch: Batch) -> Survey:
    """Survey one batch."""
    columns, n_rows = batch.columns, len(batch)
    holes: dict[str, Holes] = {}

    def note_holes(name: str, hole: Bools) -> None:
        if hole.any():
            row = int(columns.rows[int(hole.argmax())])
            holes[name] = Holes(int(hole.sum()), partial(columns.place.row, row))

    numbers = layout.of_kind("number")
    ranges = dict(zip(numbers, zip(*extremes(columns, numbers).tolist(), strict=True), strict=True))
    for name in (*numbers, *layout.of_kind("date")):
        low, high = ranges.get(name, (np.nan, np.nan))
        logged = name in layout.log_features
        # Anything amiss shows in the extremes, so clean columns are read only once.
        if not (0 if logged else -LARGEST_VALUE) < low <= high < LARGEST_VALUE:
            values = columns.numbers(name) if name in ranges else columns.years(name)
            values = values.astype(np.float64, copy=False)
            require_usable(columns, name, values, logged)
            note_holes(name, np.isnan(values))
            low, high = (f.reduce(values, initial=np.nan) for f in (np.fmin, np.fmax))
            ranges[name] = (float(low), float(high))

    tallies: dict[str, Tally | None] = {}
    for name in layout.of_kind("category"):
        codes, levels = factor = layout.factor(columns, name)
        note_holes(name, codes < 0)
        tallies[name] = None
        limit = MAX_INFERRED_LEVELS if name in layout.inferred else MAX_CATEGORIES
        if len(levels) <= limit or len(np.unique(codes[codes >= 0])) <= limit:
            labels, codes = Labels.of([factor], n_rows)
            weights = np.bincount(codes + 1, batch.count, len(labels) + 1)[1:]
            tallies[name] = Tally(labels, weights.astype(np.float64), limit)

    def labels_of(names: Sequence[str]) -> Labels:
        return Labels.of([layout.factor(columns, name) for name in names], n_rows)[0]

    members = labels_of(layout.membership)
    aliases = {
        name: labels_of([*layout.membership, name])
        for name, tally in tallies.items()
        if layout.task and tally and len(tally.labels) == len(members)
    }
    for name in (name for name in layout.cluster if name != layout.time):
        _require_complete(columns, name, columns.factor(name).codes < 0, "cluster")
    y = np.ascontiguousarray(batch.y.T)
    target_range = np.stack([y.min(axis=1, initial=np.inf), y.max(axis=1, initial=-np.inf)])
    fringes = {n: Fringe.within(ranges[n], partial(columns.numbers, n)) for n in numbers}
    for j, name in enumerate(layout.targets if layout.classes is None else ()):
        as_given: Callable[[Floats], Floats] = (
            _before_logarithm if layout.log_targets[j] else np.asarray
        )
        fringes[name] = Fringe.within(
            as_given(target_range[:, j]).tolist(), partial(as_given, y[j])
        )
    return Survey(
        n_rows=n_rows,
        n_incomplete=batch.n_incomplete,
        members=members,
        ranges=ranges,
        tallies=tallies,
        aliases=_one_to_one(aliases, members, tallies),
        holes=holes,
        serials={
            name: _serials(columns.numbers(name))
            for name in numbers
            if layout.named and _named_like_id(name) and name not in layout.log_features
        },
        target_range=target_range,
        fringes=fringes,
        target_powers=_power_sums(y, batch.count),
        times=sample_distinct(read_times(columns, layout.time)) if layout.time else np.empty(0),
        folds=fold_labels(columns.factor(layout.fold))[0] if layout.fold else labels_of([]),
        clusters=labels_of(layout.cluster),
        levels=tuple(labels_of([name]) for name in layout.groupings),
        fractional_targets=frozenset(compress(layout.targets, (y != np.rint(y)).any(axis=1))),
        calendars={n: Calendar.of(columns.years(n)) for n in layout.cycles if n in layout.features},
        exposure=_total_exposure(layout, batch),
    )


def merge_surveys(parts: Sequence[Survey]) -> Survey:
    """The survey of all the parts' rows."""
    first = parts[0]
    if len(parts) == 1:
        return first
    bounds = np.array([[part.ranges[name] for name in first.ranges] for part in parts])
    bounds = bounds.reshape(len(parts), -1, 2)
    low, high = np.fmin.reduce(bounds[..., 0]).tolist(), np.fmax.reduce(bounds[..., 1]).tolist()
    tallies: dict[str, Tally | None] = {}
    for name in first.tallies:
        found = [tally for part in parts if (tally := part.tallies[name]) is not None]
        merged = Tally.merge(found) if len(found) == len(parts) else None
        tallies[name] = merged if merged and len(merged.labels) <= merged.limit else None
    holes: dict[str, Holes] = {}
    for part in parts:
        for name, (count, where) in part.holes.items():
            before, where = holes.get(name, (0, where))
            holes[name] = Holes(before + count, where)
    serials: dict[str, Floats | None] = {}
    for name in first.serials:
        samples = [sample for part in parts if (sample := part.serials[name]) is not None]
        whole = len(samples) == len(parts)
        serials[name] = sample_distinct(np.concatenate(samples)) if whole else None
    members = Labels.union([part.members for part in parts])
    aliases = {
        name: Labels.union([part.aliases[name] for part in parts])
        for name in first.aliases
        if all(name in part.aliases for part in parts)
    }
    targets = np.array([part.target_range for part in parts])
    return Survey(
        n_rows=sum(part.n_rows for part in parts),
        n_incomplete=sum(part.n_incomplete for part in parts),
        members=members,
        ranges=dict(zip(first.ranges, zip(low, high, strict=True), strict=True)),
        tallies=tallies,
        aliases=_one_to_one(aliases, members, tallies),
        holes=holes,
        serials=serials,
        target_range=np.stack([targets[:, 0].min(axis=0), targets[:, 1].max(axis=0)]),
        target_powers=np.sum([part.target_powers for part in parts], axis=0),
        times=sample_distinct(np.concatenate([part.times for part in parts])),
        fringes={
            name: Fringe.merge([part.fringes[name] for part in parts if name in part.fringes])
            for name in parts[-1].fringes
        },
        folds=Labels.union([part.folds for part in parts]),
        clusters=Labels.union([part.clusters for part in parts]),
        levels=tuple(map(Labels.union, zip(*(part.levels for part in parts), strict=True))),
        fractional_targets=frozenset().union(*(part.fractional_targets for part in parts)),
        calendars={n: Calendar.merge([p.calendars[n] for p in parts]) for n in first.calendars},
        exposure=sum(part.exposure for part in parts),
    )


def _total_exposure(layout: Layout, batch: Batch) -> float:
    if layout.exposure is None:
        return 0.0
    values = batch.columns.numbers(layout.exposure).astype(np.float64)
    return float(values.sum() if batch.count is None else batch.count @ values)


def _before_logarithm(logs: Floats) -> Floats:
    """Rounded, since the way there and back leaves 999 a little off."""
    return np.exp(logs).astype(np.float32).astype(np.float64)


def _one_to_one(
    pairs: dict[str, Labels], members: Labels, tallies: dict[str, Tally | None]
) -> dict[str, Labels]:
    return {
        name: own
        for name, own in pairs.items()
        if (tally := tallies[name]) and len(own) == len(members) == len(tally.labels)
    }


def fold_labels(factor: Coded) -> tuple[Labels, Ints]:
    """As in scikit-learn's ``PredefinedSplit``, rows labelled -1 are never held out."""
    codes, levels = factor
    never = np.array([level in (-1, "-1") for level in levels.tolist()] + [True])
    return Labels.of([Coded(np.where(never[codes], -1, codes), levels)], len(codes))


def read_times(columns: Columns, name: str) -> Floats:
    """The time column as (n,) numbers."""
    is_date = columns.holds(name) == "date"
    times = columns.years(name) if is_date else columns.numbers(name).astype(np.float64)
    _require_complete(columns, name, ~np.isfinite(times), "time")
    return times


def extremes(columns: Columns, names: Sequence[str]) -> Floats:
    """(2, k) smallest and largest value of number columns; NaN if one is missing."""
    if not len(columns) or not names:
        return np.full((2, len(names)), np.nan)
    jobs = [columns.take(rows) for rows in columns.blocks(_ROWS_PER_JOB)]
    found = np.array([*parallel_map(partial(_extremes_of_job, names=names), jobs)])
    return np.stack([found[:, 0].min(axis=0), found[:, 1].max(axis=0)])


def _extremes_of_job(columns: Columns, names: Sequence[str]) -> Floats:
    if columns.matrix is None:
        return np.array([(v.min(), v.max()) for v in map(columns.numbers, names)], np.float64).T
    if (
        columns.matrix.dtype.kind == "f"
        and len(columns.names) > len(names) > len(columns.names) / 2
    ):
        # Whole rows lie end to end in memory, so they are quicker to read than a part of each.
        position = {name: i for i, name in enumerate(columns.names)}
        return _extremes_of_job(columns, columns.names)[:, [position[name] for name in names]]
    pieces = list(columns.pieces(names))
    # Blocks stay in the cache between the two reductions, so that memory is read once.
    step = max(_CACHED_VALUES // len(names) // _FOLDED_ROWS, 2) * _FOLDED_ROWS
    found = np.array(
        [
            np.hstack([_bounds(piece[start : start + step]) for piece in pieces])
            for start in range(0, len(columns), step)
        ],
        dtype=np.float64,
    )
    return np.stack([found[:, 0].min(axis=0), found[:, 1].max(axis=0)])


def _bounds(piece: NDArray[Any]) -> NDArray[Any]:
    # NumPy's inner loop runs along memory, and is slow when that is only a few values long.
    # Folding the rows into a few long ones lengthens it.
    n, width = piece.shape
    if n % _FOLDED_ROWS or piece.strides[0] < piece.strides[1]:
        return np.stack([piece.min(axis=0), piece.max(axis=0)])
    folded = piece.reshape(_FOLDED_ROWS, -1)
    low, high = folded.min(axis=0).reshape(-1, width), folded.max(axis=0).reshape(-1, width)
    return np.stack([np.asfortranarray(low).min(axis=0), np.asfortranarray(high).max(axis=0)])


def _power_sums(y: Floats, count: Floats | None) -> Floats:
    term = np.broadcast_to(1.0 if count is None else count, y.shape)
    sums = [term.sum(axis=1)]
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(3):
            term = term * y
            sums.append(term.sum(axis=1))
    return np.array(sums)


def _named_like_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name_words(name)))


def _serials(values: NDArray[Any]) -> Floats | None:
    values = values.astype(np.float64)
    values = values[~np.isnan(values)]
    return sample_distinct(values) if (values == np.round(values)).all() else None


def _require_complete(columns: Columns, name: str, hole: Bools, role: str) -> None:
    if hole.any():
        raise TandemfitError(
            f"The {role} column {quoted(name)} has no value in "
            f"{columns.where(int(hole.argmax()))}. Fill it in, or remove the row."
        )
