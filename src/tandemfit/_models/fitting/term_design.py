"""From one group's rows to the joint design, and from its fits to the terms that are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.folds import fingerprints
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._models.fitted.terms import Curves, Intercepts
from tandemfit._sources.source import Source
from tandemfit._terms.basis import Basis
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Joint
from tandemfit._terms.shaping import Shaper

SAMPLE_CELLS = 50_000_000
"""The numbers in the joint design. Beyond this, it is fitted to a sample, and then refined."""
_TYPICAL_WIDTH = 400
_STREAMED_WIDTH = 100
"""A stream's rows count as at least this wide, so that its sample stays small."""
_SHAPING_ROWS = 2000
_MANY_FEATURES = 60


def learns_slopes(n_rows: float, n_tasks: int, n_features: int) -> bool:
    """Whether tasks get slopes. With few rows each and many features, those only cost."""
    return n_features <= _MANY_FEATURES or n_rows > n_tasks * (1 + n_features / 20)


def sample_share(source: Source) -> float:
    """The share of the rows that a joint design has room for."""
    width = source.schema.n_features + 8 + _TYPICAL_WIDTH * bool(source.schema.layout.curved)
    return (
        SAMPLE_CELLS
        / (width if source.in_memory else 2 * max(width, _STREAMED_WIDTH))
        / source.n_rows
    )


def counts_of(rows: Rows) -> Floats:
    return np.ones(len(rows)) if rows.count is None else rows.count


@dataclass(frozen=True)
class TermDesign:
    """The rows of one group, whose tasks are numbered from 0."""

    rows: Rows
    scaling: Scaling
    n_tasks: int
    n_levels: tuple[int, ...]
    slopes: bool
    basis: Basis | None
    some: Ints
    """A few thousand of the rows, picked by their features."""

    @classmethod
    def of(
        cls, schema: Schema, rows: Rows, scaling: Scaling, n_tasks: int, *, slopes: bool = True
    ) -> "TermDesign":
        slopes, basis, some = slopes and n_tasks > 1, None, np.arange(len(rows))
        if schema.layout.curved:
            if len(rows) > _SHAPING_ROWS:
                key = fingerprints(rows.x, rows.y[:, :0], schema.bounds, 0) * 1009 % 1
                order = np.lexsort([rows.task, key])
                some = order[np.linspace(0, len(rows) - 1, _SHAPING_ROWS).astype(np.intp)]
            every = np.arange(schema.n_features)
            spans = (every[schema.encoder.spans[name]] for name in schema.layout.curved)
            basis = Basis.of(rows.x, np.sort(np.concatenate([*spans])), rows.count)
            if slopes:
                # Whole tasks are taken, because it is their rows' differences that count.
                taken = rows.task % -(-len(rows) // (4 * _SHAPING_ROWS)) == 0
                if len(taken := np.flatnonzero(taken)[: 8 * _SHAPING_ROWS]):
                    basis = basis.with_own(rows.x[taken], rows.task[taken], counts_of(rows)[taken])
        return cls(rows, scaling, n_tasks, tuple(map(len, schema.levels)), slopes, basis, some)

    @cached_property
    def design(self) -> Design:
        return design_of(
            self.rows, self.scaling, self.n_tasks, self.n_levels, self.basis, self.slopes
        )

    @cached_property
    def shaper(self) -> Shaper:
        assert self.basis is not None
        return Shaper.of(
            self.basis, self.scaling, self.design, self.rows.x, counts_of(self.rows), self.some
        )

    def line(self, fit: Joint) -> Floats:
        """(1 + d,) the shared line on the features' own units."""
        d = len(self.scaling.gain)
        slopes = fit.shared[1 : 1 + d] * self.scaling.gain
        return np.append(fit.shared[0] - self.scaling.centre[:d] @ slopes, slopes)

    def line_doubt(self, fit: Joint) -> Floats:
        """(1 + d,) what not knowing the terms adds to that line's variances."""
        assert fit.line_doubt is not None
        gain, covariance = self.scaling.gain, fit.line_doubt * fit.noise
        origin = np.append(1, -self.scaling.centre[: len(gain)] * gain)
        return np.append(origin @ covariance @ origin, covariance.diagonal()[1:] * gain**2).clip(0)

    def curves(self, fits: Sequence[Joint], rows: Floats, trees: Floats | None = None) -> Curves:
        """From a fit for each target, still without trees. ``rows`` (T,) are the tasks' sizes.

        ``trees`` (n, q), what they add to the fitted rows, counts in the features' profiles.
        """
        assert self.basis is not None
        size, shaper, (n, q) = 1 + len(self.scaling.gain), self.shaper, (len(self.some), len(fits))
        added = np.zeros((n, q)) if trees is None else trees[self.some]
        profiles = [shaper.profiles(fit, own) for fit, own in zip(fits, added.T, strict=True)]
        own_variance = np.stack([fit.variances.own[size:] * fit.noise for fit in fits], axis=-1)
        # With the lines' columns first, the rest of the triangle is what the curves add.
        table = np.hstack([shaper.lines, shaper.curves])[:: 1 + n // 500]
        shared = [
            np.square(table @ fit.spread[:, size:]).sum(axis=1).mean() * fit.noise for fit in fits
        ]
        coef = np.stack([fit.shared[size:] for fit in fits], axis=-1)
        return Curves(
            basis=self.basis,
            coef=coef,
            own=np.stack([fit.own[:, size:] for fit in fits], axis=-1),
            own_variance=own_variance,
            doubt=shared + shaper.share @ shaper.curves[:, : self.basis.n_own] ** 2 @ own_variance,
            profile=np.stack([values for values, _ in profiles], axis=-1),
            mean=shaper.share @ (shaper.curves @ coef + added),
            band=np.stack([band for _, band in profiles], axis=-1),
            line=np.stack([self.line(fit) for fit in fits], axis=-1),
            rows=rows,
            trees=(None,) * q,
            trees_see_prediction=False,
        )


def design_of(
    rows: Rows,
    scaling: Scaling,
    n_tasks: int,
    n_levels: tuple[int, ...],
    basis: Basis | None,
    slopes: bool,
) -> Design:
    lines = scaling.design(rows.x)
    level = rows.level if n_levels and rows.level is not None else np.zeros((len(rows), 0), np.intp)
    n_own = lines.shape[1] + (basis.n_own if basis else 0) if slopes else 1
    curves, blocks = (
        (basis.columns(rows.x), basis.blocks) if basis else (lines[:, :0], np.zeros(0, np.intp))
    )
    n_alike = len(basis.ramps) if basis else 0
    return Design(lines, n_own, rows.task, n_tasks, level, n_levels, curves, blocks, n_alike)


def intercepts_of(fits: Sequence[Joint], design: Design, count: Floats) -> Intercepts:
    """From a fit for each target, to rows that ``count`` (n,) so many times."""
    noise = np.array([fit.noise for fit in fits])
    each = zip(design.level.T, design.n_levels, strict=True)
    return Intercepts(
        sizes=np.array(design.n_levels),
        effects=np.stack([fit.effects for fit in fits], axis=-1),
        deviations=np.sqrt(np.stack([fit.effect_variance for fit in fits], axis=-1) * noise),
        rows=np.concatenate([np.bincount(code + 1, count, n + 1)[1:] for code, n in each]),
        variances=np.stack([fit.variances.levels for fit in fits], axis=-1) * noise,
        noise=noise,
    )
