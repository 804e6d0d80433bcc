"""Learning the effects of all series together.

The errors of the regression are a level that wanders, plus noise. Taking from every column what
exponential smoothing predicts of it makes such errors independent. Then levels that drift together
by chance do not pass for an effect, and the likelihood can set the variances.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.compiled import Out, Stack, kernel
from tandemfit._limits import require_memory
from tandemfit._sources.shards import Shards
from tandemfit.forecast._effects.design import Design, KnownColumns
from tandemfit.forecast._effects.effects import Effects, kind_codes, known_means, series_unit
from tandemfit.forecast._effects.nested import (
    SERIES,
    Children,
    SeriesSums,
    Variances,
    solve_upper,
    tune,
    unexplained_share,
)
from tandemfit.forecast._windows.panel import Panel, observed_mean

Start = Mapping[str, tuple[Floats, Floats]]
"""By block, the (3, 2) variances and the shared coefficients that an earlier fit ended with."""

RARE_ZEROS = 0.03
"""Up to this share, zeros are mishaps of a positive series and not its nature."""
_SMOOTHING = {1.5: 0.05, 20: 0.15, np.inf: 0.3}
"""The weight of the latest point in the level, by the most days in a step."""
_STEPS, _WARM_STEPS = 2, 1
_TUNING_CELLS = 2**20
_TUNING_SERIES = 32
_PIECE_CELLS = 2**22
_FIRST_SHARES = (0.05, 0.05, 1.0)
_FIRST_STRENGTHS = (0.05, 0.05, 0.0)


@dataclass(frozen=True)
class LearnedEffects:
    effects: Effects
    covariance: Floats
    """(d, d) of the shared coefficients."""
    start: Start


def learn_effects(
    history: Shards[Panel],
    design: Design,
    sources: tuple[str, ...],
    kinds: tuple[str, ...],
    start: Start,
) -> LearnedEffects:
    """From panels that hold nothing but the points to learn from."""
    unit, mean = history.in_order(lambda p: (p.task, series_unit(p.values), known_means(p)))
    known = _standardise(history, sources, mean)
    sizes = dict(zip(design.blocks, design.sizes, strict=True))
    sizes |= known.sizes(by_weekday=design.by_weekday) | {"drift": 1}
    d, n_kinds = sum(sizes.values()), len(kinds)
    require_memory(
        8.0 * d * d * (4 * n_kinds + 100),
        f"learning {d:,} effects for {n_kinds:,} kinds of series",
        "Give fewer known columns or events, or a coarser share_within.",
    )

    def pieces(panel: Panel) -> list[Panel]:
        size = max(_PIECE_CELLS // max(d * d, panel.values.shape[1] * (d - sum(design.sizes))), 1)
        return [panel.take(slice(at, at + size)) for at in range(0, len(panel), size)]

    def summed(panel: Panel) -> SeriesSums:
        products = _products(panel, design, known, unit[panel.task], mean[panel.task])
        return SeriesSums(panel.task, kind_codes(panel.kind, kinds), *products)

    stride = -(-len(unit) // max(_TUNING_CELLS // d**2, _TUNING_SERIES))
    sample = history.expand(lambda p: pieces(p.take(p.task % stride == 0))).map(summed)
    variation = np.concatenate(sample.collect(lambda part: part.variation))
    size = float(np.median(variation[variation > 0])) if variation.any() else 1.0
    unexplained = unexplained_share(sample)
    steps = _WARM_STEPS if sizes.keys() <= start.keys() else _STEPS
    held = sample.map(lambda part: Children.of_series(part, unexplained))
    variances = tune(held, n_kinds, _first_variances(sizes, size, start), steps)
    root = variances.root(SERIES)
    if stride == 1:
        solved = held.map(lambda part: part.eliminated(root))
        upper = solve_upper(solved.total(lambda part: part.sums(n_kinds + 1)), variances)
        (coef,) = solved.in_order(lambda part: (part.task, part.coefficients(upper.kinds)))
    else:
        # A d × d matrix for each of very many series is better made twice than kept.
        every = history.expand(pieces)
        sums = every.total(
            lambda panel: (
                Children.of_series(summed(panel), unexplained).eliminated(root).sums(n_kinds + 1)
            )
        )
        upper = solve_upper(sums, variances)
        (coef,) = every.in_order(
            lambda panel: (
                panel.task,
                Children.of_series(summed(panel), unexplained)
                .eliminated(root)
                .coefficients(upper.kinds),
            )
        )
    values = variances.values.reshape(3, 2, -1)
    ended = {
        name: (values[..., number], upper.kinds[-1, variances.block == number, -1])
        for number, name in enumerate(sizes)
    }
    effects = Effects(design, known, kinds, unit, mean, np.r_[coef, upper.kinds][:, :-1])
    return LearnedEffects(effects, upper.covariance[:-1, :-1], ended)


def _first_variances(sizes: Mapping[str, int], size: float, start: Start) -> Variances:
    usual = np.c_[size * np.array(_FIRST_SHARES), _FIRST_STRENGTHS]
    values, shared = zip(
        *(start.get(n, (usual, np.zeros(d))) for n, d in sizes.items()), strict=True
    )
    block = np.repeat(np.arange(len(sizes)), list(sizes.values()))
    return Variances(block, np.stack(values, axis=2).reshape(3, -1), np.concatenate(shared))


def _standardise(history: Shards[Panel], sources: tuple[str, ...], mean: Floats) -> KnownColumns:
    """Choose each known column's units, given the series' (T, k) means."""

    def measure(panel: Panel) -> tuple[Ints, Floats, Floats, Floats, Bools]:
        seen = ~np.isnan(panel.values)[..., None]
        known = panel.known
        spread = np.sqrt(
            observed_mean(np.where(seen, (known - mean[panel.task, None]) ** 2, np.nan))
        )
        low, high = (
            known.min(1, where=seen, initial=np.inf),
            known.max(1, where=seen, initial=-np.inf),
        )
        return panel.task, spread, low, high, ((known == 0) | (known == 1)).all(axis=1)

    spread, low, high, binary = history.in_order(measure)
    flag, varies = binary.all(axis=0), spread > 1e-9 * np.abs(mean)
    flag &= np.array([flag[np.equal(sources, source)].all() for source in sources], dtype=bool)
    centred = ~flag & (low.min(axis=0) != 0)

    def unevenness(sizes: Floats) -> Floats:
        logs = np.log(np.where(varies, sizes, np.nan))
        return observed_mean((logs - observed_mean(logs, 0)) ** 2, 0)

    shares = spread / np.where(mean > 0, mean, 1)
    relative = centred & (low.min(axis=0) > 0) & (unevenness(shares) < 0.8 * unevenness(spread))
    scale = np.sqrt(
        observed_mean(np.where(varies, np.where(relative, shares, spread) ** 2, np.nan), 0)
    )
    scale = np.where(flag, varies.any(axis=0), scale)
    known = KnownColumns(sources, flag, centred, relative, scale, np.zeros(0), np.zeros(0))
    ends = np.stack([np.minimum(low, mean), mean, np.maximum(high, mean)], axis=1)
    lowest, middle, highest = np.moveaxis(known.standard(ends, mean), 1, 0)
    lowest, highest = lowest.min(axis=0), highest.max(axis=0)
    knots = middle.mean(axis=0)[:, None] + [-1, 0, 1]
    reach = np.where(flag, 1, highest - lowest)
    return replace(known, knots=knots, limits=np.c_[lowest - reach, highest + reach])


def is_positive(values: Floats) -> Bools:
    """(B,) whether ratios make sense: nothing is negative, and next to nothing zero."""
    zeros = observed_mean(np.where(np.isnan(values), np.nan, values == 0))
    return np.asarray(~(values < 0).any(axis=1) & (zeros <= RARE_ZEROS))


@kernel
def _smooth_away(rows: Stack, weight: float, left: Out[Stack]) -> None:
    """How each of (B, n, c) rows but the first departs from the smoothed rows before it."""
    level = np.empty(rows.shape[2])
    for b in range(rows.shape[0]):
        memory = 0.0
        for j in range(len(level)):
            level[j] = 0.0
        for i in range(rows.shape[1] - 1):
            memory = memory * (1 - weight) + 1
            # The level of the first few rows is less certain, so they count less.
            gain, trust = 1 / memory, (1 + 1 / memory) ** -0.5
            for j in range(len(level)):
                level[j] += gain * (rows[b, i, j] - level[j])
                left[b, i, j] = trust * (rows[b, i + 1, j] - level[j])


def innovations(rows: Floats, design: Design) -> Floats:
    """(B, n − 1, c) from (B, n, c): rows whose errors are independent."""
    step = design.calendar.step_days if design.calendar.dated else np.inf
    left = np.empty((len(rows), rows.shape[1] - 1, rows.shape[2]))
    _smooth_away(rows, next(weight for most, weight in _SMOOTHING.items() if step <= most), left)
    return left


def _products(
    panel: Panel, design: Design, known: KnownColumns, unit: Floats, mean: Floats
) -> tuple[Floats, Floats]:
    """(B, d + 2, d + 2) cross-products of the columns and both targets, and (B,) rows."""
    width, seen = panel.values.shape[1], ~np.isnan(panel.values)
    shares = panel.values / np.where(unit > 0, unit, np.inf)[:, None]
    logs = np.log(np.where(shares > 0, shares, 0.1))
    targets = np.dstack([shares, np.where(is_positive(panel.values)[:, None], logs, shares)])
    times, places, row = design.times(panel, width)
    table, weekday = (
        design.columns(times),
        times.weekday[places][row] if design.by_weekday else None,
    )
    drift = np.broadcast_to(0.2 * np.arange(width)[:, None], (len(panel), width, 1))
    own = np.dstack([*(x for _, x in known.blocks(panel.known, mean, weekday)), drift, targets])

    # Series that were seen at the same times have their calendar columns in common.
    c, size = table.shape[1], table.shape[1] + own.shape[2]
    gram, patterns = np.zeros((len(panel), size, size)), dict[tuple[int, bytes], list[int]]()
    for series in np.flatnonzero(seen.sum(axis=1) > 1).tolist():
        patterns.setdefault((row[series], seen[series].tobytes()), []).append(series)
    for alike in patterns.values():
        at = np.flatnonzero(seen[alike[0]])
        common = innovations(table[places[row[alike[0]], at]][None], design)[0]
        each = innovations(own[np.array(alike)[:, None], at], design)
        gram[alike, :c, :c] = common.T @ common
        gram[alike, :c, c:] = cross = common.T @ each
        gram[alike, c:, :c], gram[alike, c:, c:] = cross.mT, each.mT @ each
    return gram, np.maximum(seen.sum(axis=1) - 1.0, 0)
