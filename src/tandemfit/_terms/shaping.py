"""How a fitted sum divides into lines, each feature's curve, and interactions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.scaling import Scaling
from tandemfit._terms.basis import Basis
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Joint
from tandemfit._terms.kernel import Kernel, squared_distances

_STEP_ROWS = 32
_RIDGE = 1e-3
"""Per row. It keeps correlated features from taking large curves that cancel."""


@dataclass(frozen=True)
class Shaper:
    """Works on a sample of a design's rows."""

    basis: Basis
    scaling: Scaling
    values: Floats
    """(n, c) the curved features."""
    lines: Floats
    curves: Floats
    share: Floats
    """(n,) weights that sum to 1."""

    @classmethod
    def of(
        cls, basis: Basis, scaling: Scaling, design: Design, x: Floats, weight: Floats, index: Ints
    ) -> "Shaper":
        share = weight[index] / weight[index].sum()
        return cls(
            basis,
            scaling,
            x[np.ix_(index, basis.features)],
            design.lines[index],
            design.curves[index],
            share,
        )

    @cached_property
    def _centred(self) -> Floats:
        return self.lines[:, 1:] - self.share @ self.lines[:, 1:]

    @cached_property
    def _unique_variance(self) -> Floats:
        """(d,) each scaled feature's variance given the others."""
        gram = self._centred.T * self.share @ self._centred
        size = np.where(np.diagonal(gram) > 0, np.diagonal(gram), 1)
        return 1 / np.diagonal(np.linalg.inv(gram + np.diag(1e-6 * size)))

    def _scaled_knots(self, position: int) -> Floats:
        feature = self.basis.features[position]
        knots = self.basis.knots[self.basis.span(position)]
        return (knots - self.scaling.centre[feature]) * self.scaling.gain[feature]

    def straighten(self, fit: Joint) -> Joint:
        """Move part of each shared slope into its ramps, which changes nothing inside the range.

        The slope keeps only the straight share of what its feature alone does. So a trend goes on
        beyond the range where it was straight within, and not where it bent, or merely offset a
        near copy of its feature.
        """
        shared, size = fit.shared.copy(), self.lines.shape[1]
        for position, span in self.basis.ramps.items():
            feature, knots = self.basis.features[position], self._scaled_knots(position)
            x, curve = self._centred[:, feature], self.curves[:, span] @ shared[size:][span]
            curve -= self.share @ curve + x * (self.share * x @ curve) / (self.share @ x**2 or 1)
            bent, slope = self.share @ curve**2, shared[1 + feature]
            moved = slope * bent / (bent + slope**2 * self._unique_variance[feature] or 1)
            moved *= self.scaling.intercept
            shared[1 + feature] -= moved
            shared[size:][span] += moved * np.diff(knots)
            shared[0] += moved * knots[0]
        return replace(fit, shared=shared)

    @cached_property
    def _steps(self) -> tuple[Floats, list[slice]]:
        """The ramps (n, a) of all the features, a line for one of two values; and their spans."""
        basis, columns = self.basis, []
        for position, feature in enumerate(basis.features):
            knots = self._scaled_knots(position)
            if position in basis.ramps:
                columns.append(self.curves[:, basis.ramps[position]])
            else:
                line = (self.lines[:, 1 + feature] - knots[0]) / (knots[-1] - knots[0] or 1)
                columns.append(line[:, None][:, : len(knots) - 1])
        stops = np.cumsum([own.shape[1] for own in columns])
        spans = [slice(stop - own.shape[1], stop) for stop, own in zip(stops, columns, strict=True)]
        return np.hstack(columns), spans

    def _local_effects(self, kernel: Kernel, mixing: Floats) -> Floats:
        """(a, r) how far each of a kernel's columns rises over each step of each feature.

        That is averaged over some rows in the step, with their other features as they are (Apley's
        accumulated local effects). So no row is judged far from the data, and interactions add
        next to no noise, as they would to a regression on the ramps.
        """
        basis, spans = self.basis, self._steps[1]
        places = basis.places(self.values)
        scaled, rises = kernel.scaled(places), np.zeros((spans[-1].stop, len(mixing)))
        squares, gain = squared_distances(scaled, kernel.centres), kernel.scaled(places[0] * 0 + 1)
        for position, span in enumerate(spans):
            ranks, knots = basis.ranks[basis.span(position)], basis.knots[basis.span(position)]
            if len(ranks) < 2:
                continue
            # Rows at even quantiles of those in each step, or nearest to it.
            order = np.argsort(places[:, position], kind="stable")
            ordered = places[order, position]
            first, last = ordered.searchsorted(ranks[:-1]), ordered.searchsorted(ranks[1:], "right")
            even = (np.arange(_STEP_ROWS) + 0.5) / _STEP_ROWS
            rows = order[
                (first + np.outer(even, last - first)).astype(np.intp).clip(0, len(order) - 1)
            ]
            centres = kernel.centres[:, position]
            others = squares[rows] - np.square(scaled[rows, position, None] - centres)
            along = np.square(gain[position] * ranks[:, None] - centres)
            rise = kernel.at(others + along[1:]) - kernel.at(others + along[:-1])
            rises[span, : len(centres)] = rise.mean(axis=0)
            rises[span, len(centres) + position] = np.diff(knots) / np.ptp(knots)
        return rises @ mixing

    @cached_property
    def _rises(self) -> Floats:
        """(a, m) from the curves' coefficients to the rise over each step."""
        basis, (steps, spans) = self.basis, self._steps
        rises = np.zeros((steps.shape[1], basis.width))
        rises[:, : basis.n_own] = self._local_effects(basis.kernels[0], basis.own_mixing)
        rises[:, basis.smooth] = self._local_effects(basis.kernels[1], basis.mixing)
        for position, columns in basis.ramps.items():
            rises[spans[position], columns] = np.eye(columns.stop - columns.start)
        return rises

    @cached_property
    def _heights(self) -> list[Floats]:
        """For each feature, from its steps' rises to its centred curve at every knot."""
        steps, spans = self._steps
        means = (self.share @ steps[:, span] for span in spans)
        return [np.tri(len(mean) + 1, len(mean), -1) - mean for mean in means]

    @property
    def task_profile(self) -> Floats:
        """(knots, o) the centred curves of the tasks' columns."""
        each = zip(self._heights, self._steps[1], strict=True)
        return np.vstack(
            [heights @ self._rises[span, : self.basis.n_own] for heights, span in each]
        )

    def profiles(self, fit: Joint, trees: Floats) -> tuple[Floats, Floats]:
        """At every knot, the feature's centred curve, and the deviation of that plus its line.

        Of what ``trees`` (n,) add, a curve takes as much as a sum of curves can follow.
        """
        size, (steps, spans) = self.lines.shape[1], self._steps
        mean, rises = self.share @ steps, self._rises @ fit.shared[size:]
        if trees.any():
            weighted = (steps - mean).T * self.share
            rises += np.linalg.solve(
                weighted @ steps + _RIDGE * np.eye(len(mean)), weighted @ trees
            )
        root = self._rises @ fit.spread[size:]
        values, deviations = [], []
        for position, (span, heights) in enumerate(zip(spans, self._heights, strict=True)):
            gaps = np.diff(self._scaled_knots(position))
            line = gaps[:, None] * fit.spread[1 + self.basis.features[position]]
            values.append(heights @ rises[span])
            deviations.append(np.linalg.norm(heights @ (root[span] + line), axis=1))
        return np.concatenate(values), np.concatenate(deviations) * np.sqrt(fit.noise)
