"""From one group's rows to the joint design, and from its fits to the terms that are kept."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.ordering import Order
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._models.fitted.terms import Curves, Intercepts
from tandemfit._models.fitting.terms.shapes import Learner, Shapes
from tandemfit._solving.joint import ROWS_A_DOF, JointPosterior
from tandemfit._solving.working import Kept
from tandemfit._sources.source import Source
from tandemfit._terms.basis import Basis
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Joint
from tandemfit._terms.on_demand import OnDemand
from tandemfit._terms.shaping import Shaper

SAMPLE_CELLS = 50_000_000
"""The numbers in the joint design. Beyond this, it is fitted to a sample, and then refined."""
_MANY_CELLS = 15_000_000
_TYPICAL_WIDTH = 400
_STREAMED_WIDTH = 100
"""A stream's rows count as at least this wide, so that its sample stays small."""
_SHAPING_ROWS = 2000
_FEWEST_SAMPLED = 1000


def sample_share(source: Source, count: Floats) -> float:
    """The share of a group's rows that a joint design has room for; all of a small group's."""
    width = source.schema.n_features + 8 + _TYPICAL_WIDTH * bool(source.schema.layout.curved)
    width = width if source.in_memory else 2 * max(width, _STREAMED_WIDTH)
    return max(SAMPLE_CELLS / width / source.n_rows, _FEWEST_SAMPLED / float(count.sum()))


@dataclass(frozen=True)
class TermDesign:
    """The rows of one group, whose tasks are numbered from 0."""

    rows: Rows
    scaling: Scaling
    n_tasks: int
    n_levels: tuple[int, ...]
    slopes: bool
    order: Order
    shapes: Shapes | None = None
    task_variance: Floats | None = None
    seldom_read: bool = False
    """Whether one solve fits the rows, and the folds are random."""

    @classmethod
    def of(
        cls,
        schema: Schema,
        rows: Rows,
        working: Kept,
        scaling: Scaling,
        task_weight: Floats,
        slopes: bool,
    ) -> "TermDesign":
        n_tasks = len(task_weight)
        slopes, n_levels = slopes and n_tasks > 1, (*map(len, schema.levels),)
        order = Order.of(rows, schema.bounds, n_levels, labels=schema.family.takes_labels)
        if not schema.layout.curved:
            return cls(rows, scaling, n_tasks, n_levels, slopes, order)
        every = np.arange(schema.n_features)
        spans = [every[schema.encoder.spans[name]] for name in schema.layout.curved]
        curved = order.features[np.isin(order.features, np.concatenate(spans))]
        # A task's weight comes from what its line leaves, which holds its curve as well as noise.
        learner = Learner.of(rows, order, curved, scaling, 1 / task_weight, slopes=slopes)
        shapes = learner.shapes(working, known_noise=not schema.family.squared_loss)
        return cls(rows, scaling, n_tasks, n_levels, slopes, order, shapes, learner.task_variance)

    @property
    def basis(self) -> Basis | None:
        return self.shapes.basis if self.shapes else None

    @property
    def is_large(self) -> bool:
        """Whether memory counts, so that only one fit to its rows should be under way."""
        width = self.rows.x.shape[1] + (self.basis.width if self.basis else 0)
        return len(self.rows) * width > _MANY_CELLS

    @cached_property
    def design(self) -> Design:
        shape = self.scaling, self.n_tasks, self.n_levels, self.basis, self.slopes
        # The folds of so many rows keep the shared curves, and do not read their columns.
        many = self.basis is not None and len(self.rows) > ROWS_A_DOF * self.basis.width
        return replace(
            design_of(*shape, self.rows, on_demand=self.seldom_read and self.is_large and many),
            level_order=self.order.levels,
            task_variance=self.task_variance,
        )

    @cached_property
    def some(self) -> Ints:
        """At most a few thousand of the rows."""
        n = len(self.rows)
        return self.order.rows[np.linspace(0, n - 1, min(n, _SHAPING_ROWS)).round().astype(np.intp)]

    @cached_property
    def shaper(self) -> Shaper:
        assert self.basis is not None
        rows = self.rows
        return Shaper.of(self.basis, self.scaling, self.design, rows.x, rows.repeats, self.some)

    def straightened(self, fit: Joint) -> Joint:
        return fit if self.basis is None else self.shaper.straighten(fit)

    def line(self, fit: Joint) -> Floats:
        """(1 + d,) the shared line on the features' own units."""
        d = len(self.scaling.gain)
        slopes = fit.shared[1 : 1 + d] * self.scaling.gain
        return np.append(fit.shared[0] - self.scaling.centre[:d] @ slopes, slopes)

    def line_variance(self, posterior: JointPosterior) -> Floats:
        """(1 + d,) what not knowing the terms adds to that line's variances."""
        assert posterior.line_variance is not None
        gain, covariance = self.scaling.gain, posterior.line_variance * posterior.fit.noise
        origin = np.append(1, -self.scaling.centre[: len(gain)] * gain)
        return np.append(origin @ covariance @ origin, covariance.diagonal()[1:] * gain**2).clip(0)

    def new_task_variance(self, fit: Joint) -> float:
        """What the curves add to the error on an unseen task."""
        if self.basis is None:
            return 0.0
        size, shaper = 1 + len(self.scaling.gain), self.shaper
        # With the lines' columns first, the rest of the triangle is what the curves add.
        table = np.hstack([shaper.lines, shaper.curves])[:: 1 + len(self.some) // 500]
        shared = np.square(table @ fit.spread[:, size:]).sum(axis=1).mean()
        bends = shaper.share @ shaper.curves[:, : self.basis.n_own] ** 2 @ fit.variances.own[size:]
        return float((shared + bends) * fit.noise)

    def curves(
        self, fits: Sequence[Joint], rows: Floats, variance: Floats, trees: Floats
    ) -> Curves:
        """From a fit for each predictor, still without trees. ``rows`` (T,) are the tasks' sizes.

        ``trees`` (n, K), what they add to the fitted rows, counts in the features' profiles.
        """
        assert self.basis is not None
        size, shaper, added = 1 + len(self.scaling.gain), self.shaper, trees[self.some]
        profiles = [shaper.profiles(fit, own) for fit, own in zip(fits, added.T, strict=True)]
        coef = np.stack([fit.shared[size:] for fit in fits], axis=-1)
        return Curves(
            basis=self.basis,
            coef=coef,
            task_coef=np.stack([fit.own[:, size:] for fit in fits], axis=-1),
            task_variance=np.stack([fit.variances.own[size:] * fit.noise for fit in fits], axis=-1),
            new_task_variance=variance,
            profile=np.stack([values for values, _ in profiles], axis=-1),
            mean=shaper.share @ (shaper.curves @ coef + added),
            band=np.stack([band for _, band in profiles], axis=-1),
            line=np.stack([self.line(fit) for fit in fits], axis=-1),
            rows=rows,
            trees=(None,) * len(fits),
            trees_see_prediction=False,
            task_profile=shaper.task_profile,
        )


def design_of(
    scaling: Scaling,
    n_tasks: int,
    n_levels: tuple[int, ...],
    basis: Basis | None,
    slopes: bool,
    rows: Rows,
    *,
    on_demand: bool = False,
) -> Design:
    lines = scaling.design(rows.x)
    level = rows.level if n_levels and rows.level is not None else np.zeros((len(rows), 0), np.intp)
    n_own = lines.shape[1] + (basis.n_own if basis else 0) if slopes else 1
    given = lines, n_own, rows.task, n_tasks, level, n_levels
    if basis is None:
        return Design(*given, lines[:, :0], np.zeros(0, np.intp))
    curves = OnDemand(basis, rows.x) if on_demand else basis.columns(rows.x)
    return Design(*given, curves, basis.blocks, len(basis.ramps))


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
