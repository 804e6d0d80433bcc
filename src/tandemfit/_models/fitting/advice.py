"""Notices that a fit gives: what would serve better, and what makes its figures doubtful."""

from typing import Any

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.statistics import sum_by
from tandemfit._errors import notify
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.curvature import suggest_curves
from tandemfit._models.fitting.method import Method
from tandemfit._robust.outliers import Outliers
from tandemfit._sources.source import Source
from tandemfit._text import counted, format_percent, listing, quoted

_FEWEST_PEERS = 4
_NOTICED = 0.02
"""A total that moves by this share gets a notice."""
_NEGLIGIBLE = 0.01
"""Deviations that move predictions by less than this share of the noise variance do no harm."""


def advise(model: FittedModel, source: Source, method: Method, outliers: list[Outliers]) -> None:
    _warn_of_outliers(model, outliers)
    if model.family.squared_loss:
        _suggest_share_within(model)
        _warn_of_lone_rows(model)
    if method.chooses_form and not source.schema.roles.is_automatic:
        suggest_curves(model, source)


def _suggest_share_within(model: FittedModel) -> None:
    """Name the task column that explains most of the differences between the tasks' slopes."""
    schema, part = model.schema, model.parts[0].first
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


def _warn_of_outliers(model: FittedModel, outliers: list[Outliers]) -> None:
    """One notice, of what was taken out where the user would see it in a slope or a total."""
    schema, by_feature = model.schema, np.sum([own.by_feature for own in outliers], axis=0)
    real = round(sum(own.recurring for own in outliers))
    errors = round(sum(own.rows.sum() for own in outliers) - by_feature.sum()) - real
    told = []
    if len(far := np.flatnonzero(by_feature >= 0.5)):
        told.append(
            f"Left out of the fit: {counted(round(by_feature.sum()), 'row')} whose "
            f"{listing([schema.coef_names[j] for j in far])} lies far beyond its other values, "
            "with a target that does not follow."
        )
    if errors > 0 and (not model.family.squared_loss or _moves_the_mean(model, outliers)):
        told.append(
            f"Down-weighted as outliers: {counted(errors, 'row')} whose target lies far beyond "
            "the tail of the others. Predicted totals leave them out."
        )
    if told:
        told.append("They may be typing errors or codes for a missing value.")
    if real:
        told.append(
            f"Outliers recur in {counted(real, 'row')}, so they are taken to be real: their mean "
            "is in the intercepts, and they have no say in the slopes."
        )
    if told:
        notify(
            " ".join(told) + " To fit all rows alike, use robust=False (--no-robust in commands)."
        )


def _moves_the_mean(model: FittedModel, outliers: list[Outliers]) -> bool:
    statistics = [part.first.statistics for part in model.parts]
    n, d = model.count.sum(), model.schema.n_features
    mean = sum(own.count @ own.mean[:, d:] for own in statistics) / n
    noise = sum(part.count @ part.first.noise for part in model.parts) / n
    lost = sum(own.powers[0].sum(axis=0) for own in outliers)
    kept = sum(part.count.sum() * part.shift for part in model.parts if part.shift is not None)
    size = np.where(model.schema.log_targets, 1, np.maximum(np.abs(mean), np.sqrt(noise)))
    return bool((np.abs(lost - kept) / n > _NOTICED * size).any())


def _warn_of_lone_rows(model: FittedModel) -> None:
    """A group of one row borrows its error from the others, if any of them shows one."""
    if len(model.parts) > 1 and all(part.count.sum() <= 1 for part in model.parts):
        notify(
            "The share_within groups have one row each, so noise cannot be told from the "
            "differences between them. Those set the intervals. Merge the groups."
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
    if (
        scipy.special.fdtrc(n_groups - 1, n - n_groups, (total - within) / (n_groups - 1) / left)
        > 0.01
    ):
        return 0.0
    return float(1 - left / (total / (n - 1)))


def warn_of_repeats(factors: Factors) -> None:
    repeats, residual, total, highest = factors.total(_exactness)
    if repeats > 0.5 and not highest and (residual < 1e-12 * total).any():
        notify(
            "Rows are repeated, or weighted above 1, in tasks that have fewer distinct rows than "
            "features. The repeats agree exactly, so the noise is taken to be zero and the "
            "estimated errors are too low. Drop the repeats, or scale the weights to at most 1."
        )


def _exactness(block: Block) -> tuple[Any, ...]:
    """Rows beyond the rank; squares left by least squares, and in all; tasks of full rank."""
    residual = block.residual.sum(axis=0)
    total = residual + np.square(block.targets).sum(axis=(0, 1))
    full = np.count_nonzero(block.rank == block.design.shape[2])
    return np.maximum(block.count - block.rank, 0).sum(), residual, total, full
