"""Learning the effects of all series together.

The regression is on innovations, so levels that drift together by chance do not pass for an effect,
and the likelihood can set the variances.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._limits import require_memory
from tandemfit._sources.shards import Shards
from tandemfit.forecast._effects.design import Design
from tandemfit.forecast._effects.effects import Effects, kind_codes, known_means, series_unit
from tandemfit.forecast._effects.known import KnownColumns, standardise
from tandemfit.forecast._effects.nested import (
    SERIES,
    Children,
    SeriesSums,
    Variances,
    solve_upper,
    tune,
    unexplained_share,
)
from tandemfit.forecast._effects.pace import Whitening, innovations
from tandemfit.forecast._windows.panel import Panel, observed_mean

Start = Mapping[str, tuple[Floats, Floats]]
"""By block, the (3, 2) variances and the shared coefficients that an earlier fit ended with."""

RARE_ZEROS = 0.03
"""Up to this share, zeros are mishaps of a positive series and not its nature."""
_MODIFIER = 0.01
"""Bends, lags and the like start at this share of the variance of a slope."""
_ELASTICITIES = (0.75, 0.75, 1.25)
"""Standard deviations between series, between kinds, and of the shared one."""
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
    whitening: Whitening,
) -> LearnedEffects:
    """From panels that hold nothing but the points to learn from."""
    unit, mean = history.in_order(lambda p: (p.task, series_unit(p.values), known_means(p)))
    known = standardise(history, design, sources, mean)
    sizes = dict(zip(design.blocks, design.sizes, strict=True))
    sizes |= known.sizes(design) | {"drift": 1}
    # A longer history may have more lags than the one that the start is from.
    start = {name: own for name, own in start.items() if len(own[1]) == sizes.get(name)}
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
        task = panel.task
        products = _products(panel, design, known, unit[task], mean[task], whitening.pace[task])
        return SeriesSums(
            panel.task, kind_codes(panel.kind, kinds), *products, whitening.worth[task]
        )

    stride = -(-len(unit) // max(_TUNING_CELLS // d**2, _TUNING_SERIES))
    sample = history.expand(lambda p: pieces(p.take(p.task % stride == 0))).map(summed)
    variation = np.concatenate(sample.collect(lambda part: part.variation))
    size = float(np.median(variation[variation > 0])) if variation.any() else 1.0
    unexplained = unexplained_share(sample)
    steps = _WARM_STEPS if sizes.keys() <= start.keys() else _STEPS
    held = sample.map(lambda part: Children.of_series(part, unexplained, size))
    variances = tune(held, n_kinds, _first_variances(sizes, size, start, known, mean), steps)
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
                Children.of_series(summed(panel), unexplained, size)
                .eliminated(root)
                .sums(n_kinds + 1)
            )
        )
        upper = solve_upper(sums, variances)
        (coef,) = every.in_order(
            lambda panel: (
                panel.task,
                Children.of_series(summed(panel), unexplained, size)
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


def _first_variances(
    sizes: Mapping[str, int], size: float, start: Start, known: KnownColumns, mean: Floats
) -> Variances:
    """For series that vary by ``size``, and have (T, k) means of the known columns."""
    usual = np.c_[size * np.array(_FIRST_SHARES), _FIRST_STRENGTHS]
    values, shared = zip(
        *(
            start.get(name, (usual * (_MODIFIER if _modifies(name) else 1), np.zeros(count)))
            for name, count in sizes.items()
        ),
        strict=True,
    )
    block = np.repeat(np.arange(len(sizes)), list(sizes.values()))
    # One shared slope cannot show its own variance. Left to do so, it would be surely zero.
    slopes = [name.startswith("known/") and not _modifies(name) for name in sizes]
    limits = _plausible(sizes, known, mean), np.outer([0, 0, size], slopes)
    table = np.stack(values, axis=2).reshape(3, -1)
    return Variances(block, table, np.concatenate(shared), *limits).limited()


def _modifies(block: str) -> bool:
    """Whether a block holds a known column's bends, lags or the like."""
    return block.count("/") > 1


def _plausible(sizes: Mapping[str, int], known: KnownColumns, mean: Floats) -> Floats:
    """(3, blocks) the most variance that coefficients have beforehand, given (T, k) means.

    A price that hardly moved has a tiny standard unit. Its elasticity is no larger for that.
    """
    most = np.full((3, len(sizes)), np.inf)
    for number, name in enumerate(sizes):
        j = int(name.split("/")[1]) if name.startswith("known/") else None
        if j is not None and known.centred[j] and known.scale[j] and (mean[:, j] > 0).all():
            share = known.scale[j] / (1 if known.relative[j] else np.median(mean[:, j]))
            most[:, number] = (
                share * np.array(_ELASTICITIES) * (0.25 if _modifies(name) else 1)
            ) ** 2
    return most


def is_positive(values: Floats) -> Bools:
    """(B,) whether ratios make sense: nothing is negative, and next to nothing zero."""
    zeros = observed_mean(np.where(np.isnan(values), np.nan, values == 0))
    return np.asarray(~(values < 0).any(axis=1) & (zeros <= RARE_ZEROS))


def _products(
    panel: Panel, design: Design, known: KnownColumns, unit: Floats, mean: Floats, paces: Floats
) -> tuple[Floats, Floats]:
    """(B, d + 2, d + 2) cross-products of the columns and both targets, and (B,) rows."""
    width, seen = panel.values.shape[1], ~np.isnan(panel.values)
    shares = panel.values / np.where(unit > 0, unit, np.inf)[:, None]
    logs = np.log(np.where(shares > 0, shares, 0.1))
    targets = np.dstack([shares, np.where(is_positive(panel.values)[:, None], logs, shares)])
    times, places, row = design.times(panel, width)
    table = design.columns(times)
    drift = np.broadcast_to(0.2 * np.arange(width)[:, None], (len(panel), width, 1))
    blocks = known.blocks(panel.known, mean, times, places[row])
    own = np.dstack([*(columns for _, columns in blocks), drift, targets])

    # Series that were seen at the same times have their calendar columns in common.
    c, size = table.shape[1], table.shape[1] + own.shape[2]
    gram, patterns = np.zeros((len(panel), size, size)), dict[tuple[int, float, bytes], list[int]]()
    # Each stretch between restarts has a number of its own, and a gap has 0.
    stretch = seen * (1 if panel.restarts is None else 1 + panel.restarts.cumsum(axis=1))
    for series in np.flatnonzero(seen.sum(axis=1) > 1).tolist():
        patterns.setdefault((row[series], paces[series], stretch[series].tobytes()), []).append(
            series
        )
    for (_, pace, _), alike in patterns.items():
        at = np.flatnonzero(seen[alike[0]])
        restarts = np.diff(stretch[alike[0], at], prepend=0) > 0
        common = innovations(table[places[row[alike[0]], at]][None], pace, restarts)[0]
        each = innovations(own[np.array(alike)[:, None], at], pace, restarts)
        gram[alike, :c, :c] = common.T @ common
        gram[alike, :c, c:] = cross = common.T @ each
        gram[alike, c:, :c], gram[alike, c:, c:] = cross.mT, each.mT @ each
    return gram, np.maximum(seen.sum(axis=1) - 1.0, 0)
