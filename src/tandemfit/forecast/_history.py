"""The history that a model is given: joined to the saved one, and without what is not demand."""

from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import notify
from tandemfit._text import format_percent, listing
from tandemfit.forecast._data import Data, Stretch
from tandemfit.forecast._effects.zeros import launches
from tandemfit.forecast._series.series_set import SeriesSet

_POINTS, _FEWEST_POINTS, _FEWEST_SERIES = 160, 12, 5
# A last value is unfinished if it falls by so many standard deviations, alone or in the median of
# all series; further than any before it by this factor; and by at least this share.
_ALONE, _TOGETHER, _OVER_EARLIER, _LEAST_FALL = 5.0, 2.0, 1.25, 0.1


def joined(data: Data, saved: Data) -> Data:
    """Newer rows, after as much of the saved history as lies before them."""
    if not saved.parts.local:
        if (data.census.lengths < saved.census.lengths.min()).any():
            notify("The fitted history stays on the cluster, and is not joined to these rows.")
        return data
    (old,) = saved.parts.collect(lambda part: part)
    census, fill = data.census, 0.0 if data.gaps == "zero" else np.nan
    task = census.labels.index_in(old.labels)
    gap = (census.first - old.last[task]) // data.calendar.step - 1
    if (late := (task >= 0) & (gap > old.lengths[task])).any():
        notify(
            f"The rows of {listing(census.labels.values[late].tolist())} begin too long after the "
            "saved history to continue it, so they are forecast from alone."
        )
    elif (apart := (task >= 0) & (gap > 0)).any():
        notify(
            f"Between the saved history and these rows, "
            f"{listing(census.labels.values[apart].tolist())} had no values. They count as "
            f"{'zeros' if fill == 0 else 'gaps'}; give every row since the fit."
        )
    return replace(data, parts=data.parts.map(lambda part: part.after(old, fill)))


def from_launch(data: Data, saved: Data | None = None) -> Data:
    """Each series from its launch, unless a ``saved`` history shows that it came earlier."""
    labels, first = data.census.labels, data.census.first
    selling = np.zeros(len(labels), dtype=bool)
    if saved is not None:
        old = saved.census.labels
        (sold,) = saved.parts.in_order(
            lambda own: (
                own.labels.index_in(old),
                np.logical_or.reduceat(own.values > 0, own.offsets),
            )
        )
        task = labels.index_in(old)
        selling = (task >= 0) & sold[task] & (first >= saved.census.first[task])

    def before(part: SeriesSet) -> Ints:
        zeros = np.zeros(len(part), np.intp)
        if (part.values[part.offsets] == 0).any():
            for panel in part.panels(zeros, part.lengths):
                zeros[panel.row] = launches(panel.values)
        return zeros * ~selling[part.labels.index_in(labels)]

    launched = replace(data, parts=data.parts.map(lambda part: part.since(before(part))))
    late = np.flatnonzero(launched.census.first > first)
    found = zip(labels.values[late], first[late], launched.census.first[late], strict=True)
    step = data.calendar.step
    stretches = (Stretch(label, begin, end - step, "before launch") for label, begin, end in found)
    return replace(launched, left_out=(*data.left_out, *stretches)) if len(late) else data


def without_unfinished(data: Data) -> Data:
    """Without last values that fall as none did before, as those of an unfinished period do."""
    calendar, census = data.calendar, data.census
    if not calendar.dated or calendar.step_days < 1:
        return data
    end, season = int(census.last.max()), next(iter(calendar.seasons), 1)
    labels = census.labels
    (falls,) = data.parts.in_order(
        lambda part: (part.labels.index_in(labels), _falls(part, season))
    )
    seen = (census.last == end) & ((~np.isnan(falls)).sum(axis=1) >= _FEWEST_POINTS)
    seen &= ~np.isnan(falls[:, -1])
    falls = falls[seen]
    if not len(falls):
        return data
    falls -= np.nanmedian(falls, axis=1, keepdims=True)
    scores = falls / np.maximum(1.48 * np.nanmedian(np.abs(falls), axis=1, keepdims=True), 1e-9)
    short = _is_unfinished(scores, _ALONE) & (falls[:, -1] < -_LEAST_FALL)
    if len(falls) >= _FEWEST_SERIES and np.median(falls[:, -1]) < -_LEAST_FALL:
        short |= _is_unfinished(np.median(np.nan_to_num(scores), axis=0)[None], _TOGETHER)
    if not short.any():
        return data
    marked = np.zeros(len(labels), dtype=bool)
    marked[seen] = short
    notify(
        f"The last value of {listing(labels.values[marked].tolist())}, at "
        f"{calendar.show(calendar.stamps(np.array([end]))[0])}, is "
        f"{format_percent(float(-np.expm1(np.median(falls[short, -1]))))} lower than expected, as "
        "if its period were unfinished. It is left out. If the fall is real, the next value will "
        "show it."
    )

    def blanked(part: SeriesSet) -> SeriesSet:
        values = part.values.copy()
        values[(part.offsets + part.lengths - 1)[marked[part.labels.index_in(labels)]]] = np.nan
        return replace(part, values=values)

    stretches = (Stretch(label, end, end, "unfinished") for label in labels.values[marked])
    return replace(data, parts=data.parts.map(blanked), left_out=(*data.left_out, *stretches))


def _falls(part: SeriesSet, season: int) -> Floats:
    """(T, n) the logarithms of the last values over those just before, less any seasonal fall."""
    position = part.lengths[:, None] + np.arange(-_POINTS - 3, 0)
    values = part.values[part.offsets[:, None] + np.maximum(position, 0)]
    logs = np.log(np.where((position >= 0) & (values > 0), values, np.nan))
    before = np.stack([logs[:, lag : lag - 3] for lag in range(3)])
    falls = logs[:, 3:] - (before.sum(axis=0) - before.min(axis=0) - before.max(axis=0))
    if 1 < season < _POINTS:
        earlier = np.pad(falls, ((0, 0), (season, 0)))[:, :-season]
        falls -= np.fmin(earlier, 0)
    return falls


def _is_unfinished(scores: Floats, least: float) -> Bools:
    earlier = np.nanmin(scores[:, :-1], axis=1)
    return np.asarray(scores[:, -1] < np.minimum(_OVER_EARLIER * earlier, -least))
