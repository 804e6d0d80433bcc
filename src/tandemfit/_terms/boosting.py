"""Boosted trees, blended with a closed-form model as far as held-out rows say that they help.

The trees learn the target itself. Learning the held-out residuals fails on small tables: a fold's
residuals are negatively correlated with the other folds', which hides any gain. A blend also
averages two quite different models, and hedges against a line that runs away on a mistyped value.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.parallel import parallel_each
from tandemfit._terms.booster import Binned, Booster, Style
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


class Inputs(NamedTuple):
    """Rows as one closed-form fit sees them."""

    features: Floats
    """(n, f)"""
    closed: Floats
    """(n,) its prediction on the link's scale, without any offset."""


@dataclass(frozen=True)
class Grown:
    trees: Trees
    held_out: Floats
    """(n,) the addition for rows that neither the trees, their number nor their share have seen."""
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
    derivatives: Callable[[Floats, Floats], tuple[Floats, Floats | float]]
    """The first two of half that."""
    longest: float
    """The largest Newton step that can be trusted."""

    def weighted(self, link: Floats) -> tuple[Floats, Floats]:
        gradient, curvature = self.derivatives(self.y, link)
        return gradient * self.weight, curvature * self.weight


def grow(
    held: Inputs, final: Inputs, goal: Goal, fold: Ints, *, blend: bool = True
) -> Grown | None:
    """Trees for rows that ``held`` predicts without their ``fold`` (n,); ``None`` if none help.

    Without ``blend`` the trees start from the closed form: for features that cannot replace it.
    The result depends on the order of the rows and of the features.
    """
    y, weight, known = goal.y, goal.weight, goal.offset
    n, folds = len(y), np.unique(fold[fold >= 0])
    folds = folds[-1:] if n >= MANY_ROWS else folds[:5]
    holds, trains = ([np.flatnonzero((fold == k) == side) for k in folds] for side in (True, False))
    can_learn = [len(rows) >= FEWEST_ROWS / 2 and np.ptp(y[rows]) > 0 for rows in trains]
    if n < FEWEST_ROWS or not (trains and all(can_learn)):
        return None
    mean = float(weight @ held.closed / weight.sum())
    start = known + (mean if blend else held.closed)
    binned, styles = Binned.of(held.features), _styles(goal, start)
    # A lone fold's rows would teach the trees nothing, so a further booster has all the rows.
    trains += [np.arange(n)] * (len(folds) == 1)
    boosters = [Booster(binned, rows, start, styles, seed) for seed, rows in enumerate(trains)]

    # Each half of a fold is scored under the choices that suit the other rows.
    index = np.concatenate(holds)
    part = np.concatenate([2 * i + np.arange(len(own)) % 2 for i, own in enumerate(holds)])
    mass = (part == np.arange(2 * len(holds))[:, None]) * weight[index]
    closed, gaps, losses = (known + held.closed)[index], list[Floats](), list[Floats]()
    while len(losses) * _ROUNDS < _MOST_ROUNDS:
        parallel_each(partial(Booster.advance, derivatives=goal.weighted, rounds=_ROUNDS), boosters)
        links = [own.link[rows] for own, rows in zip(boosters, holds, strict=False)]
        gaps.append(np.concatenate(links) - closed)
        losses.append(
            mass @ goal.deviance(y[index, None], closed[:, None] + np.outer(gaps[-1], _SHARES))
        )
        total = np.sum(losses, axis=1)
        best, alone = total.min(axis=1), total[:, -1]
        improves = len(best) < 2 or best[-1] < (1 - _WORTH_MORE) * best[:-1].min()
        if not (improves or alone[-1] < (1 - _CATCHING_UP) * alone[:-1].min()):
            break
    table = np.array(losses)
    chance = _CHANCE * table[0, :, 0].sum() / mass.sum() * (_SHARES > 0)

    def choose(total: Floats) -> tuple[int, float]:
        stage, share = np.unravel_index((total + chance).argmin(), total.shape)
        return int(stage), float(_SHARES[share])

    stage, share = choose(table.sum(axis=1))
    if not share:
        return None
    held_out = np.zeros(n)
    for i in range(len(mass)):
        own_stage, own_share = choose(table.sum(axis=1) - table[:, i])
        held_out[index[part == i]] = own_share * gaps[own_stage][part == i]
    rounds, scale = (stage + 1) * _ROUNDS, share / len(boosters)
    forest = Forest.join([booster.forest(rounds, scale) for booster in boosters])
    both = np.append(held.closed, final.closed)
    trees = Trees(forest.plus(share * mean * blend), share * blend, both.min(), both.max())
    return Grown(trees, held_out, np.isin(fold, folds), trees.predict(*final))


def _styles(goal: Goal, start: Floats) -> list[Style]:
    n = len(start)
    leaves, curvature = int(np.clip(n**0.5 / 3, 6, 48)), float(goal.weighted(start)[1].mean())
    exact = Style(
        rate=0.15 if n >= MANY_ROWS else 0.1,
        penalty=curvature,
        longest=goal.longest,
        feature_share=0.7,
        fewest_rows=int(np.clip(n**0.5 / 8, 5, 20)),
        exact=True,
        leaves=leaves if n >= MANY_ROWS else max(leaves // 2, 4),
    )
    # Thresholds drawn at random give smoother shapes, and the two kinds err in different ways.
    return [exact] if n >= MANY_ROWS else [exact, exact._replace(exact=False, leaves=2 * leaves)]
