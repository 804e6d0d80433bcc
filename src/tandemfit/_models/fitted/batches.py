"""Many groups' lines as one problem, so that summing them up takes no loop over the groups."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Factors
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics, side_by_side
from tandemfit._models.fitted.lines import Lines
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._uncertainty.posteriors import Posteriors, is_partial
from tandemfit._uncertainty.units import Units

_MOST_CELLS, _BATCH_CELLS = 1 << 16, 1 << 23
"""Of a group's tasks' (1 + d)² matrices. Beyond the first, it is enough work to go alone."""


@dataclass(frozen=True)
class Batch:
    """G groups, whose T tasks are numbered on from one to the next."""

    lines: Sequence[Lines]
    reference: Ints | None = None
    """As in ``Units``."""

    @cached_property
    def posteriors(self) -> Posteriors:
        groups = np.repeat(np.arange(len(self.lines)), [len(own.coef) for own in self.lines])
        units = Units.of([own.scaling for own in self.lines], self.reference)
        return Posteriors([own.reference for own in self.lines], groups, units)

    @cached_property
    def statistics(self) -> Statistics:
        return side_by_side([own.statistics for own in self.lines])

    @cached_property
    def weights(self) -> TaskWeights:
        weight = np.concatenate([own.weights.weight for own in self.lines])
        return TaskWeights(weight, np.concatenate([own.weights.freedom for own in self.lines]))

    @cached_property
    def factors(self) -> Factors:
        """Each group in its own scaled units, weights included."""
        first, units, groups = self.lines[0], self.posteriors.units, self.posteriors.groups
        if len(self.lines) == 1:
            return first.factors
        d, q = units.gain.shape[1], first.coef.shape[2]
        gain = np.pad(units.gain, ((0, 0), (0, q)), constant_values=1)
        scaled = self.statistics.rescaled(units.centre[groups], gain[groups])
        scaling = replace(first.scaling, centre=Scaling.identity(d, q).centre, gain=np.ones(d))
        return self.weights.apply(factorize(scaled, scaling))

    @cached_property
    def scored(self) -> Bools:
        return np.concatenate([own.scored for own in self.lines])

    @cached_property
    def original(self) -> Bools:
        """(T,) as in ``Lines``."""
        return self.or_all(self.scored)

    @cached_property
    def noise(self) -> Floats:
        """(T, q)"""
        return np.concatenate([own.noise for own in self.lines])

    def or_all(self, chosen: Bools) -> Bools:
        """(T,) the ``chosen`` tasks, and all of a group that has none."""
        return chosen | (self.posteriors.sums(chosen * 1.0) == 0)[self.posteriors.groups]

    def split(self, values: Floats) -> list[Floats]:
        """Each group's part of (T, ...)."""
        edges = [*self.posteriors.starts.tolist(), len(values)]
        return [values[start:stop] for start, stop in pairwise(edges)]


def in_batches(lines: Sequence[Lines], reference: Ints | None = None) -> Iterator[Batch]:
    """In their order."""
    run, total = list[Lines](), 0
    for own in lines:
        cells, solution = len(own.coef) * len(own.population) ** 2, own.reference
        alone = cells > _MOST_CELLS or is_partial(solution.shared)
        # Statistics that are kept elsewhere, as Dask's are, stay there.
        cells = _BATCH_CELLS if alone or type(own.statistics) is not Statistics else cells
        if run and total + cells > _BATCH_CELLS:
            yield Batch(run, reference)
            run, total = [], 0
        run.append(own)
        total += cells
    if run:
        yield Batch(run, reference)
