"""The working rows of a fit: kept beside the real ones, or found again on every pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Block
from tandemfit._engine.passes import InMemory, Result, RowSource
from tandemfit._engine.posterior import in_sample, left_out
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, summarize
from tandemfit._families.family import Family
from tandemfit._families.sites import Normal, Sites, cavity
from tandemfit._solving.lines import LinePosterior

_ROUNDS = 3
_LONGEST_MOVE = 1.5
"""Without its old sites a pass is a Newton step, which overshoots on longer moves of a log."""
_SLOWEST, _RECOVERY = 0.1, 1.1
_ABSENT = 1e-7


class Latent(Protocol):
    """The posterior of one linear predictor."""

    @property
    def hurried(self) -> bool:
        """Whether its next move says little about those to come."""

    def mean(self, rows: Rows) -> Floats: ...

    def at(self, rows: Rows, precision: Floats | None = None) -> Normal:
        """``precision`` (n,) says that these are the fit's own rows, with those sites."""


Beliefs = Callable[[Rows], tuple[Normal, Normal]]
"""Gives the posterior of a fit's own rows, and each row's without it. It can be pickled."""
Predictor = Callable[[Rows, Bools], Normal]
"""Gives the posterior of those of some rows that a fit left out. It can be pickled too."""


def belief_at(latents: Sequence[Latent], rows: Rows, sites: Sites | None = None) -> Normal:
    """(n, K)"""
    each = [own.at(rows, sites and sites.precision[:, k]) for k, own in enumerate(latents)]
    return Normal(*map(_side_by_side, zip(*each, strict=True)))


def mean_at(latents: Sequence[Latent], rows: Rows) -> Floats:
    """(n, K)"""
    return _side_by_side([own.mean(rows) for own in latents])


def _side_by_side(columns: Sequence[Floats]) -> Floats:
    return columns[0][:, None] if len(columns) == 1 else np.column_stack(columns)


def held_in(rows: Rows, fold: int) -> Bools:
    """(n,) the fold's rows; none, if that would leave nothing to learn from."""
    held = rows.in_fold(fold)
    return held & ~held.all()


def row_weight(rows: Rows, sites: Sites, column: int) -> Floats:
    """(n,) the precision of each of a row's ``count`` repeats."""
    precision = np.ascontiguousarray(sites.precision[:, column])
    return precision if rows.count is None else precision / left_out(rows)


def _summarize(rows: Rows, sites: Sites, n_tasks: int) -> list[Statistics]:
    task = rows.task if n_tasks > 1 else np.zeros_like(rows.task)
    return [
        summarize(Rows(rows.x, y[:, None], task, rows.count), n_tasks, row_weight(rows, sites, k))
        for k, y in enumerate(sites.response.T)
    ]


def _seen(family: Family, values: Floats) -> Floats:
    """(..., K) without what competing classes have in common, which no row can see."""
    return values - values.mean(axis=-1, keepdims=True) if family.coupled else values


def first_stride(family: Family) -> float:
    """Two classes that compete for a row would each make the whole move: twice too much."""
    return 2 / 3 if family.coupled else 1.0


def _paced(stride: float, most: float, along: float, before: float) -> float:
    """Aitken's rule: a move that undoes much of the one ``before`` asks for shorter strides.

    They grow again only slowly, since the many alike rows of a separated task overshoot together.
    """
    ratio = along / before if before > 0 else 0.0
    if -0.5 < ratio < 0:  # that dies away by itself
        return stride
    return float(np.clip(stride / max(1 - ratio, 1 / _RECOVERY), _SLOWEST, most))


@dataclass
class Kept:
    """Rows in memory, each with its sites."""

    rows: Rows
    sites: Sites
    stride: float
    absent: Bools | None = None
    """(n,) the rows that a fold leaves out."""
    posterior: Normal | None = None
    _summarized: list[Statistics] | None = None
    _change: Floats | None = None

    def statistics(self, n_tasks: int) -> list[Statistics]:
        if self._summarized is None or self._summarized[0].n_tasks != n_tasks:
            self._summarized = _summarize(self.rows, self.sites, n_tasks)
        return self._summarized

    @property
    def bend(self) -> float:
        """About the most by which a move carries over into the next, to judge by the first.

        Newton's method errs by half the square of a step in a log, and a move is so many standard
        deviations.
        """
        assert self.posterior is not None
        return min(float(np.sqrt(self.posterior.variance.max())) / 2, 0.5)

    def observe(self, family: Family, latents: Sequence[Latent]) -> float:
        """Take a new posterior, and say by how many of its standard deviations it moved."""
        before, self.posterior = self.posterior, belief_at(latents, self.rows, self.sites)
        if before is None:
            return np.inf
        weight, taken = self.sites.precision, self.stride
        if self.rows.count is not None:
            weight = weight * (self.rows.count / left_out(self.rows))[:, None]
        change = _seen(family, self.posterior.mean - before.mean)
        if self._change is not None:
            earlier = weight * self._change
            along, length = float(np.vdot(earlier, change)), float(np.vdot(earlier, self._change))
            self.stride = _paced(taken, first_stride(family), along / taken, length)
        self._change = change / taken
        squares = change**2 + np.square(np.sqrt(self.posterior.variance) - np.sqrt(before.variance))
        dof = np.vdot(weight, self.posterior.variance) + 1e-300
        return float(np.sqrt(np.vdot(weight, squares) / dof)) / taken

    def improve(self, family: Family, latents: Sequence[Latent]) -> Family:
        """Make the sites follow the observed posterior, and step the family's own parameters."""
        assert self.posterior is not None
        posterior = self.posterior if family.averaged else _at_mode(family, self.posterior)
        sites = family.sites(self.rows, posterior, self.sites)
        if family.learns:
            without = cavity(self.posterior, self.sites)
            family = family.stepped(family.evidence(self.rows, without, sites))
            sites = family.sites(self.rows, posterior, self.sites)
        self.sites = sites if self.stride == 1 else self.sites.towards(sites, self.stride)
        self._summarized = None
        return family

    def beliefs(self, latents: Sequence[Latent]) -> Beliefs:
        assert self.posterior is not None
        found = self.posterior, cavity(self.posterior, self.sites)
        return lambda _: found

    def outside(self, fold: int | None) -> "Kept":
        """A start for another fit: to the same rows, or to those outside a fold."""
        if fold is None:
            return replace(self, _change=None)
        # A row that counts for next to nothing moves no fit, but still gets its posterior.
        count, absent = self.rows.repeats, held_in(self.rows, fold)
        left = np.where(absent, _ABSENT, count)
        share = np.where(absent, _ABSENT / left_out(self.rows), 1)
        sites = Sites(self.sites.response, self.sites.precision * share[:, None])
        return Kept(replace(self.rows, count=left), sites, self.stride, absent)

    def predictor(self, latents: Sequence[Latent]) -> Predictor:
        posterior = self.posterior
        assert posterior is not None
        return lambda _, held: Normal(posterior.mean[held], posterior.variance[held])

    def reduce(
        self, function: Callable[[Rows], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        return function(self.rows)


@dataclass(frozen=True)
class Linearised:
    """Gives any rows their sites, from a posterior alone."""

    family: Family
    latents: Sequence[Latent]
    seen: bool = True
    """Whether the posterior is that of these rows, so that their sites are in it."""
    first_variance: Floats | None = None
    """(K,) variances to use in place of the posterior's, for a first guess."""

    def __call__(self, rows: Rows) -> tuple[Normal, Sites]:
        if self.first_variance is None:
            posterior = belief_at(self.latents, rows)
        else:
            mean = mean_at(self.latents, rows)
            posterior = Normal(mean, np.broadcast_to(self.first_variance, mean.shape))
        if not self.seen:
            return posterior, self.family.sites(rows, posterior, Sites.none())
        used = posterior if self.family.averaged else _at_mode(self.family, posterior)
        return posterior, self.family.sites(rows, used, Sites.none(), _ROUNDS)


@dataclass
class Streamed:
    """Rows that are read again for each set of sites. Only the statistics are kept."""

    source: RowSource
    linearised: Linearised
    stride: float
    held: int | None = None
    """A fold to leave out."""
    _sums: tuple[list[Statistics], Floats] | None = None
    _next: list[LinePosterior] | None = None
    _change: Floats | None = None

    bend = 0.5

    def statistics(self, n_tasks: int) -> list[Statistics]:
        if self._sums is None or self._sums[0][0].n_tasks != n_tasks:
            function = partial(_sweep, self.linearised, self.held, n_tasks)
            self._sums = self.source.reduce(function, _merge_sweeps)
        return self._sums[0]

    def observe(self, family: Family, latents: Sequence[LinePosterior]) -> float:
        """As ``Kept.observe``, from the statistics. It settles where the next pass linearises."""
        before, self._next = self._next, list(latents)
        if before is None:
            return np.inf
        change = np.concatenate([a.coef - b.coef for a, b in zip(latents, before, strict=True)], 2)
        seen = _seen(family, change)
        pair = np.stack([seen, seen if self._change is None else self._change], axis=2)
        products = np.stack(
            [own.factors.collect(_products, pair[..., k])[0] for k, own in enumerate(latents)]
        )
        (squares, along), (_, length) = products.sum(axis=(0, 1))
        if self._change is not None:
            self.stride = _paced(self.stride, first_stride(family), along, length)
        self._change, dof = seen, 1e-300
        for k, (own, old) in enumerate(zip(latents, before, strict=True)):
            size = np.sqrt(products[k, :, 0, 0] / np.maximum(own.statistics.weight, 1e-300))
            share = self.stride * _LONGEST_MOVE / np.maximum(size, _LONGEST_MOVE)
            coef = old.coef + share[:, None, None] * change[..., k, None]
            self._next[k] = replace(own, coef=coef)
            fit = in_sample(own.factors, own.solution)
            dof += float((fit.count - fit.slack).sum())
        return float(np.sqrt(squares / dof))

    def improve(self, family: Family, latents: Sequence[Latent]) -> Family:
        assert self._sums is not None and self._next is not None
        if family.learns and self.linearised.seen:
            family = family.stepped(self._sums[1])
        self.linearised, self._sums = Linearised(family, self._next), None
        return family

    def beliefs(self, latents: Sequence[Latent]) -> Beliefs:
        return partial(_beliefs, self.linearised, latents)

    def outside(self, fold: int | None) -> "Streamed":
        if fold is None:
            return replace(self, _change=None)
        return Streamed(self.source, self.linearised, self.stride, fold)

    def predictor(self, latents: Sequence[Latent]) -> Predictor:
        return partial(_at_held, latents)

    def reduce(
        self, function: Callable[[Rows], Result], merge: Callable[[list[Result]], Result]
    ) -> Result:
        return self.source.reduce(function, merge)


def start(source: RowSource, linearised: Linearised) -> Kept | Streamed:
    stride = first_stride(linearised.family)
    if isinstance(source, InMemory):
        return Kept(source.rows, linearised(source.rows)[1], stride)
    return Streamed(source, linearised, stride)


def guessed(rows: Rows, family: Family, level: Floats) -> Kept:
    """A start from linear predictors (K,) that are the same for all rows."""
    mean = np.tile(level, (len(rows), 1))
    guess = Normal(mean, 0 * mean + family.first_variance(rows, mean))
    return Kept(rows, family.sites(rows, guess, Sites.none()), first_stride(family))


def working_rows(linearised: Linearised, k: int, unit: Floats, rows: Rows) -> Rows:
    """Predictor k's working rows, for what takes Gaussian rows. Their counts are precisions.

    ``unit`` (T,) is the precision that counts as one row.
    """
    sites = linearised(rows)[1]
    count = row_weight(rows, sites, k) * rows.repeats
    return replace(rows, y=sites.response[:, k, None], count=count / unit[rows.task])


def _at_mode(family: Family, posterior: Normal) -> Normal:
    # The penalty alone would remove the classes' common part, but very slowly.
    return Normal(_seen(family, posterior.mean), np.zeros_like(posterior.mean))


def _sweep(
    linearised: Linearised, held: int | None, n_tasks: int, rows: Rows
) -> tuple[list[Statistics], Floats]:
    rows = rows if held is None else rows.take(~rows.in_fold(held))
    posterior, sites = linearised(rows)
    evidence = linearised.family.evidence(rows, cavity(posterior, sites), sites)
    return _summarize(rows, sites, n_tasks), evidence


def _merge_sweeps(parts: list[tuple[list[Statistics], Floats]]) -> tuple[list[Statistics], Floats]:
    statistics, evidence = zip(*parts, strict=True)
    return [merge(column) for column in zip(*statistics, strict=True)], np.sum(evidence, axis=0)


def _beliefs(
    linearised: Linearised, latents: Sequence[Latent], rows: Rows
) -> tuple[Normal, Normal]:
    # These are the very sites behind the latents, so even a row of high leverage comes out whole.
    posterior = belief_at(latents, rows)
    return posterior, cavity(posterior, linearised(rows)[1])


def _at_held(latents: Sequence[Latent], rows: Rows, held: Bools) -> Normal:
    return belief_at(latents, rows.take(held))


def _products(block: Block, changes: Floats) -> tuple[Floats]:
    moved = block.design @ changes[block.tasks]
    return (moved.mT @ moved,)
