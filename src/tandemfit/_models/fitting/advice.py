"""Notice when ``share_within`` would help, and when it leaves a group with nothing."""

import numpy as np
from scipy.special import fdtrc

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.statistics import sum_by
from tandemfit._errors import notify
from tandemfit._models.fitted.model import FittedModel
from tandemfit._text import format_percent, listing, quoted

_FEWEST_PEERS = 4
_NEGLIGIBLE = 0.01
"""Deviations that move predictions by less than this share of the noise variance do no harm."""


def suggest_share_within(model: FittedModel) -> None:
    """Name the task column that explains most of the differences between the tasks' slopes."""
    schema, part = model.schema, model.parts[0]
    if len(schema.layout.task) < 2 or schema.layout.within:
        return
    # Each slope times its feature's spread within tasks, in units of the noise.
    statistics, noise = part.statistics, part.typical_noise
    scatter = statistics.scatter().sum(axis=0)[: schema.n_features] / statistics.weight.sum()
    effects = part.coef[:, 1:] * np.sqrt(scatter[:, None] / np.where(noise > 0, noise, np.inf))
    effects = (effects - effects.mean(axis=0)).reshape(schema.n_tasks, -1)
    if np.square(effects).sum() <= _NEGLIGIBLE * schema.n_tasks:
        return
    shares = [_explained(effects, factor.codes) for factor in schema.tasks.factors]
    if max(shares) > 0.5:
        name = quoted(schema.layout.task[int(np.argmax(shares))])
        notify(
            f"{name} explains {format_percent(max(shares), decimals=0)} of the differences between "
            "the tasks' coefficients, yet all are shrunk towards one mean. With "
            f"share_within={name} (--share-within in commands), a task shares only with those of "
            f"its own {name}, and a new task starts from theirs."
        )


def warn_of_lone_rows(model: FittedModel) -> None:
    """A group learns its noise from its own rows alone, and one row shows none."""
    lone = [part.statistics.count.sum() <= 1 for part in model.parts]
    if len(lone) > 1 and any(lone):
        notify(
            "These share_within groups have one row each, so they get no estimate of error, and "
            f"intervals of no width: {listing(model.schema.group_labels.values[lone].tolist())}. "
            "Merge them into other groups."
        )


def _explained(effects: Floats, group: Ints) -> float:
    """The adjusted R² of the group means for centred ``effects`` (T, k); 0 if it may be chance."""
    sizes = np.bincount(group)
    n, n_groups = len(group), int(np.count_nonzero(sizes))
    if not 1 < n_groups <= n / _FEWEST_PEERS:
        return 0.0
    means = sum_by(group, effects, len(sizes)) / np.maximum(sizes, 1)[:, None]
    total, within = np.square(effects).sum(), np.square(effects - means[group]).sum()
    left = max(within, 1e-12 * total) / (n - n_groups)
    # The coefficients may be correlated, so several count as no more evidence than one.
    if fdtrc(n_groups - 1, n - n_groups, (total - within) / (n_groups - 1) / left) > 0.01:
        return 0.0
    return float(1 - left / (total / (n - 1)))
