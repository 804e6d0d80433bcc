"""What each known column, holiday and event adds, with its uncertainty."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._sources.shards import Shards
from tandemfit._text import Table, format_number
from tandemfit.forecast._effects.adjustment import Adjustment, Prepared
from tandemfit.forecast._effects.effects import Effects
from tandemfit.forecast._windows.panel import observed_mean

_MOST_TIMES = 2**14


@dataclass(frozen=True)
class Terms:
    names: tuple[str, ...]
    kinds: tuple[str, ...]
    values: Floats
    """(terms, 5) the estimate, its standard error, the level without it, rows, and elasticity."""

    def table(self, level: float) -> Table:
        estimate, error, without, rows, elasticity = self.values.T
        reach = ndtri(0.5 + level / 200) * error
        columns = {
            "term": list(self.names),
            "kind": list(self.kinds),
            "estimate": estimate,
            "std_error": error,
            "lower": estimate - reach,
            "upper": estimate + reach,
            "percent": 100 * estimate / np.where(without > 0, without, np.nan),
            "elasticity": elasticity,
            "rows": rows.astype(np.int64),
        }
        note = (
            "What a step gains in the average series: from a flag, a label or a named day, or from "
            f"one unit more of a number.\nlower and upper hold {level:g}%. These are associations, "
            "which a cause that was left out can distort."
        )
        formats = {
            "percent": partial(format_number, digits=3),
            "elasticity": partial(format_number, digits=3),
        }
        return Table(columns, title="Effects", note=note, formats=formats)

    def state(self) -> Section:
        return {"names": list(self.names), "kinds": list(self.kinds)}, {"values": self.values}

    @classmethod
    def from_file(cls, file: ModelFile) -> "Terms":
        names, kinds = (tuple(map(str, file.value(key, list))) for key in ("names", "kinds"))
        if len(names) != len(kinds):
            raise file.damaged("its effects do not match their names")
        return cls(names, kinds, file.array("values", (len(names), 5)))


def measure_terms(
    prepared: Shards[Prepared], adjustment: Adjustment, covariance: Floats, names: tuple[str, ...]
) -> Terms:
    """``names`` are the known columns', and ``covariance`` is that of the shared coefficients."""
    design, effects = adjustment.design, adjustment.effects
    named = design.holidays.names, design.events.names
    terms = [*names, *named[0], *named[1]]
    kinds = ["known"] * len(names) + ["holiday"] * len(named[0]) + ["event"] * len(named[1])
    if effects is None or not terms:
        return Terms((), (), np.zeros((0, 5)))
    rows, level, contrast, coef, unit, exposure, squares, scaled, shocks, closed = prepared.total(
        lambda own: _sums(own, effects)
    )
    count = np.maximum(rows, 1e-300)
    number = np.r_[~effects.known.flag, np.zeros(len(terms) - len(names), dtype=bool)]
    contrast = contrast / np.where(number, np.maximum(squares, 1e-100), count)[:, None]
    level, unit = level / count, unit / count
    estimate = np.vecdot(contrast, coef) / count
    variance = np.vecdot(contrast @ covariance, contrast)
    # The regression takes the series' errors for independent. What they have in common at a time,
    # such as the weather, does not average out of a term that all of them meet at once.
    total, energy, present = shocks
    common = max((total @ total - energy.sum()) / max(present @ (present - 1), 1), 0)
    pairs = np.maximum(np.vecdot(exposure, exposure) - squares, 0)
    variance += common * pairs / np.maximum(squares, 1e-100) ** 2
    error, without = (
        np.sqrt(np.maximum(variance, 0)) * unit,
        np.where(number, level, level - estimate),
    )
    elasticity = np.vecdot(contrast, scaled) / count / np.where(level > 0, level, np.nan)
    values = np.c_[estimate, error, without, rows, elasticity]
    kept = squares > 1e-9
    if "cycle" in design.blocks:
        kept[len(names) :] &= ~_repeat(exposure[len(names) :] > 0, present > 0, design.season)

    usual = float(np.mean(effects.unit))
    for column, on in adjustment.closures.shared_flags():
        values[column], kept[column] = (-usual, 0, usual, closed[column, int(on)], np.nan), True
        terms[column] += "" if on else "=0"
    for shut in np.flatnonzero((rows == 0) & (closed[:, 1] > 0) & ~kept):
        values[shut], kept[shut] = (-usual, 0, usual, closed[shut, 1], np.nan), shut >= len(names)
    chosen = np.flatnonzero(kept)
    return Terms(tuple(terms[i] for i in chosen), tuple(kinds[i] for i in chosen), values[chosen])


def _repeat(on: Bools, seen: Bools, season: int) -> Bools:
    """Which terms are ``on`` (terms, times) in the same steps of every season: part of it."""
    both = seen & np.roll(seen, season)
    now, before = on[:, both], np.roll(on, season, axis=1)[:, both]
    return np.asarray((now == before).all(axis=1) & now.any(axis=1))


def _centred(x: Floats, seen: Bools) -> Floats:
    return np.where(seen, x - observed_mean(np.where(seen, x, np.nan))[:, None], 0)


def _sums(prepared: Prepared, effects: Effects) -> tuple[NDArray[Any], ...]:
    """For each term, sums over the rows where it is on; a number is on in every row."""
    panel, design, known = prepared.panel, effects.design, effects.known
    width, values = panel.values.shape[1], prepared.genuine
    seen = ~np.isnan(values) & (np.arange(width) < panel.training[:, None])
    closed = prepared.closed[:, :width] & ~np.isnan(panel.values)
    times, places, row = design.times(panel, width)
    place, table = places[row], design.columns(times)
    time = (times.ticks // design.calendar.step % _MOST_TIMES)[place]
    own_unit, mean, d = effects.unit[panel.task], effects.mean[panel.task], effects.coef.shape[1]
    found = []

    def add(
        x: Floats,
        on: Floats,
        contrast: Floats,
        per_unit: Floats | float = 1.0,
        usual: Floats | float = np.nan,
    ) -> None:
        """``usual`` is each series' mean of a positive number."""
        rows, unit = on.sum(axis=1), own_unit * per_unit
        centred = _centred(x, seen)
        found.append(
            (
                rows.sum(),
                np.nansum(values * on),
                contrast,
                (rows * unit) @ effects.coef[panel.task, :, 0],
                rows @ unit,
                np.bincount(time.ravel(), centred.ravel(), _MOST_TIMES),
                np.square(centred).sum(),
                (rows * unit * usual) @ effects.coef[panel.task, :, 0],
                [(closed & (x == 0)).sum(), (closed & (x > 0)).sum()],
            )
        )

    blocks = list(known.blocks(panel.known, mean, times, place))
    standard, gain = known.standard(panel.known, mean), known.gain(mean)
    positive = ~known.flag & ((panel.known > 0) | ~seen[..., None]).all(axis=(0, 1))
    for j, source in enumerate(known.sources):
        x = standard[..., j]
        # The effect of a number may bend, so what is told is the slope of the line through it.
        weights = x * seen if known.flag[j] else _centred(x, seen)
        own = [np.tensordot(weights, x, 2) * (known.source(name) == source) for name, x in blocks]
        contrast = np.concatenate([np.zeros(table.shape[1]), *own])
        add(
            x,
            weights if known.flag[j] else 1.0 * seen,
            contrast,
            gain[:, j],
            mean[:, j] if positive[j] else np.nan,
        )
    component = np.repeat([design.component(block) for block in design.blocks], design.sizes)
    for kind, named in ("holidays", design.holidays), ("events", design.events):
        for share in design.on(named, times).T if named.names else ():
            # A week that may be dated by either end holds the day that is nearest to its date.
            x = (share > 0.5)[place] * 1.0
            rows = np.bincount(place.ravel(), (x * seen).ravel(), len(table))
            add(x, x * seen, np.pad(rows @ table * (component == kind), (0, d - len(component))))

    assert panel.effects is not None
    left = np.where(seen, values - panel.effects[:, :width, 0], np.nan)
    steps = (
        np.diff(left, prepend=np.nan) / np.where(own_unit > 0, own_unit, np.nan)[:, None] / 2**0.5
    )
    parts = np.nan_to_num(steps), np.nan_to_num(steps) ** 2, ~np.isnan(steps)
    shocks = np.stack([np.bincount(time.ravel(), part.ravel(), _MOST_TIMES) for part in parts])
    *sums, shut = map(np.array, zip(*found, strict=True))
    return (*sums, shocks, shut)
