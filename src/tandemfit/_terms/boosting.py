"""Boosted trees, blended with a closed-form model as far as held-out rows say that they help.

The trees learn the target itself. Learning the held-out residuals fails on small tables: a fold's
residuals are negatively correlated with the other folds', which hides any gain. A blend also
averages two quite different models, and hedges against a line that runs away on a mistyped value.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.parallel import parallel_map
from tandemfit._errors import notify
from tandemfit._terms.forest import Forest, Trees

FEWEST_ROWS = 80
MANY_ROWS = 8000
"""From here on, trees can follow the closed-form prediction closely enough to improve on it, so it
is a feature. With fewer they do best as a second opinion."""
_ROUNDS, _MOST_ROUNDS = 20, 600
_SHARES = np.linspace(0, 1, 21)
_CHANCE = 3.0
"""The deviance that trees must save to be let in."""
_WORTH_MORE, _CATCHING_UP = 1e-3, 0.02
"""Further rounds must save this share of the blend's loss, or of that of the trees alone."""


class Seen(NamedTuple):
    """Rows as one closed-form fit sees them."""

    features: Floats
    """(n, f)"""
    closed: Floats
    """(n,) its prediction on the link's scale, without any offset."""


@dataclass(frozen=True)
class Grown:
    trees: Trees | None
    """``None`` after a trial."""
    held_out: Floats
    """(n,) the addition for rows that neither the trees, their number nor their share have seen."""
    gap: Floats
    """(n,) the same, were the trees to have all the weight."""
    scored: Bools
    """(n,) the rows that have one."""
    fitted: Floats
    """(n,) the addition of ``trees`` to the final fit."""


class Goal(NamedTuple):
    """What the trees are to learn."""

    y: Floats
    """(n,)"""
    weight: Floats
    offset: Floats
    """(n,) what the likelihood adds to a prediction."""
    deviance: Callable[[Floats, Floats], Floats]
    """Of targets, at predictions with their offset."""
    settings: Mapping[str, Any]
    """LightGBM's, with at least its ``objective``."""


def grow(
    held: Seen,
    final: Seen | None,
    goal: Goal,
    fold: Ints,
    *,
    blend: bool = True,
    least: float = 0.0,
) -> Grown | None:
    """Trees for rows that ``held`` predicts without their ``fold`` (n,); ``None`` if none help.

    Without ``blend`` the trees start from the closed form: for features that cannot replace it.
    They get at ``least`` that share. Without a ``final`` fit it is a trial, which keeps no trees.
    The result depends on the order of the rows and of the features.
    """
    y, weight, known = goal.y, goal.weight, goal.offset
    n, folds, squared = len(y), np.unique(fold[fold >= 0]), goal.settings["objective"] == "l2"
    mean = float(weight @ held.closed / weight.sum())
    # The booster holds targets in single precision.
    unit = float(np.sqrt(weight @ np.square(y - mean) / weight.sum())) if squared else 1.0
    if n < FEWEST_ROWS or not len(folds) or not unit:
        return None
    start = np.full(n, mean) if blend else held.closed
    folds = folds[-1:] if n >= MANY_ROWS else folds[:5]
    holds = [np.flatnonzero(fold == k) for k in folds]
    trains = [np.flatnonzero(fold != k) for k in folds] + [np.arange(n)] * (
        len(folds) < 3 and final is not None
    )
    if (
        any(len(rows) < FEWEST_ROWS / 2 or not y[rows].any() for rows in trains)
        or not lightgbm_loads()
    ):
        return None
    # The booster's limits on a leaf are in the units of a count, which an amount does not have.
    amounts = goal.settings["objective"] == "poisson" and bool((y % 1).any())
    size = float(weight @ y / weight.sum()) if amounts else 1.0
    label, first = (
        ((y - start) / unit, None) if squared else (y / size, start + known - np.log(size))
    )
    # LightGBM always splits at zero, so each feature is moved to lie between 1 and 2.
    span = np.ptp(held.features, axis=0) + 1e-300
    origin = held.features.min(axis=0) - span
    held = held._replace(features=(held.features - origin) / span)
    boosters = _boosters(held.features, label, weight, first, trains, goal.settings)
    n_styles = len(boosters) // len(trains)

    # Each half of a fold is scored under the choices that suit the other rows.
    index = np.concatenate(holds)
    part = np.concatenate([2 * i + np.arange(len(own)) % 2 for i, own in enumerate(holds)])
    mass = (part == np.arange(2 * len(holds))[:, None]) * weight[index]
    closed, gaps = held.closed[index], [start[index] - held.closed[index]]
    losses: list[Floats] = []

    quiet = {threading.get_ident()}

    def advance(i: int) -> Floats:
        if threading.get_ident() not in quiet:
            silence_thread()
            quiet.add(threading.get_ident())
        booster, done, i = boosters[i], boosters[i].current_iteration(), i % len(trains)
        for _ in range(_ROUNDS):
            booster.update()
        if i >= len(holds) or booster.current_iteration() == done:
            return np.zeros(len(holds[i]) if i < len(holds) else 0)
        return _raw(booster, held.features[holds[i]], start_iteration=done)

    while len(losses) * _ROUNDS < _MOST_ROUNDS:
        steps = np.concatenate([*parallel_map(advance, range(len(boosters)))])
        gaps.append(gaps[-1] + unit * steps.reshape(n_styles, -1).mean(axis=0))
        links = (closed + known[index])[:, None] + gaps[-1][:, None] * _SHARES
        losses.append(mass @ goal.deviance(y[index, None], links))
        total = np.sum(losses, axis=1)
        best, alone = total.min(axis=1), total[:, -1]
        improves = len(best) < 2 or best[-1] < (1 - _WORTH_MORE) * best[:-1].min()
        if not (improves or alone[-1] < (1 - _CATCHING_UP) * alone[:-1].min()):
            break
    table = np.array(losses)
    chance = _CHANCE * table[0, :, 0].sum() / mass.sum() * (_SHARES > 0)

    def choose(total: Floats) -> tuple[int, float]:
        stage, share = np.unravel_index((total + chance).argmin(), total.shape)
        if not share:  # the trees' own best, for any other use of them
            stage = total[:, -1].argmin()
        return int(stage) + 1, max(float(_SHARES[share]), least)

    stage, share = choose(table.sum(axis=1))
    if not share and final is not None:
        return None
    held_out, scored = np.zeros(n), np.isin(fold, folds)
    for i in range(len(mass)):
        own_stage, own_share = choose(table.sum(axis=1) - table[:, i])
        held_out[index[part == i]] = own_share * gaps[own_stage][part == i]
    gap = np.zeros(n)
    gap[index] = gaps[stage]
    if final is None:
        return Grown(None, held_out, gap, scored, 0 * gap)
    rounds, scale = stage * _ROUNDS, share * unit / len(boosters)
    forest = Forest.join([forest_of(booster, rounds, scale) for booster in boosters])
    threshold = origin[forest.feature] + span[forest.feature] * forest.value
    forest = replace(forest, value=np.where(forest.left < 0, forest.value, threshold))
    ends = (
        float(min(held.closed.min(), final.closed.min())),
        float(max(held.closed.max(), final.closed.max())),
    )
    trees = Trees(forest.plus(share * mean * blend), share * blend, *ends)
    raw = sum(
        parallel_map(
            lambda own: _raw(own, (final.features - origin) / span, num_iteration=rounds), boosters
        )
    )
    return Grown(trees, held_out, gap, scored, scale * raw + trees.share * (mean - final.closed))


def lightgbm_loads() -> bool:
    """LightGBM's wheels need the system's OpenMP library."""
    try:
        import lightgbm  # noqa: F401
    except OSError:
        notify(
            "The model has no boosted trees, because LightGBM could not load the OpenMP library. "
            "Install it with `brew install libomp` on a Mac, or `apt-get install libgomp1`."
        )
        return False
    return True


def _boosters(
    features: Floats,
    label: Floats,
    weight: Floats,
    first: Floats | None,
    trains: Sequence[Ints],
    chosen: Mapping[str, Any],
) -> list[Any]:
    import lightgbm

    n = len(label)
    settings = {
        "learning_rate": 0.15 if n >= MANY_ROWS else 0.1,
        "min_data_in_leaf": int(np.clip(n**0.5 / 8, 5, 20)),
        "lambda_l2": 1.0,
        "max_bin": 255,
        "min_data_in_bin": 3,  # no threshold or leaf may speak of a row or two
        "boost_from_average": False,
        "force_col_wise": True,
        "deterministic": True,
        "feature_pre_filter": False,
        "metric": "none",
        "num_threads": 1,
        "verbosity": -1,
        **chosen,
    }
    data = lightgbm.Dataset(features, label, weight=weight, init_score=first, params=settings)
    data.construct()
    leaves = int(np.clip(n**0.5 / 3, 6, 48))
    exact = {
        "num_leaves": leaves if n >= MANY_ROWS else max(leaves // 2, 4),
        "feature_fraction": 0.5,
    }
    # Thresholds drawn at random give smoother shapes, and the two kinds err in different ways.
    random = {"num_leaves": 2 * leaves, "feature_fraction": 0.6, "extra_trees": True}
    sets = [data if len(rows) == n else data.subset(rows.tolist()) for rows in trains]
    each = product([exact, random][: 1 + (n < MANY_ROWS)], sets)
    return [
        lightgbm.Booster(style | settings | {"seed": seed}, rows)
        for seed, (style, rows) in enumerate(each)
    ]


def silence_thread() -> None:
    """LightGBM keeps its verbosity by thread, and sets it only where it reads parameters."""
    import lightgbm

    lightgbm.Dataset(np.zeros((1, 1)), params={"verbosity": -1, "num_threads": 1}).construct()


def _raw(booster: Any, features: Floats, **rounds: int) -> Floats:
    return booster.predict(features, raw_score=True, num_threads=1, **rounds)


def forest_of(booster: Any, rounds: int, scale: float) -> Forest:
    """Read LightGBM's text. A child c ≥ 0 is its c-th split, and one below 0 is the leaf ~c."""
    trees = []
    for text in booster.model_to_string(num_iteration=rounds).split("\nTree=")[1:]:
        fields = dict(line.split("=") for line in text.partition("\n\n")[0].splitlines()[1:])
        feature, left, right = (
            np.array(fields[key].split(), np.intp)
            for key in ("split_feature", "left_child", "right_child")
        )
        threshold, leaves = (
            np.array(fields[k].split(), float) for k in ("threshold", "leaf_value")
        )
        # Split s puts its children at 2s + 1 and 2s + 2. Splits are numbered after their parents.
        code = np.append(0 if len(left) else -1, np.column_stack([left, right]))
        value = np.append(threshold, scale * leaves[::-1])[code]
        used = np.append(feature, 0)[np.where(code < 0, -1, code)]
        trees.append(
            Forest(np.zeros(1, np.intp), np.where(code < 0, -1, 2 * code + 1), used, value)
        )
    return Forest.join([*trees, Forest.leaf(0.0)])
