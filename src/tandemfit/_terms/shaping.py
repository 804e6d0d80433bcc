"""How a fitted sum divides into lines, each feature's curve, and interactions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.scaling import Scaling
from tandemfit._terms.basis import Basis
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Joint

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

    def _local_effects(self, position: int, kernel: Floats, places: Floats) -> Floats:
        """(steps, k + c) how far each ``raw`` column rises over each of a feature's steps.

        That is averaged over the rows in the step, with their other features as they are (Apley's
        accumulated local effects). So no row is judged far from the data, and interactions add
        next to no noise, as they would to a regression on the ramps.
        """
        basis, place = self.basis, places[:, position]
        span, centres = basis.span(position), basis.centres[:, position]
        ranks, knots = basis.ranks[span], basis.knots[span]
        inside = (place >= ranks[:-1, None]) & (place <= ranks[1:, None])
        weight = (inside + 1e-9) * self.share
        others = weight @ (kernel * np.exp(np.square(place[:, None] - centres)))
        rises = np.zeros((len(weight), len(basis.features)))
        rises[:, position] = np.diff(knots) / (np.ptp(knots) or 1)
        own = np.diff(np.exp(-np.square(ranks[:, None] - centres)), axis=0)
        return np.hstack([others * own / weight.sum(axis=1, keepdims=True), rises])

    @cached_property
    def _rises(self) -> Floats:
        """(a, m) from the curves' coefficients to the rise over each step."""
        basis, (steps, spans) = self.basis, self._steps
        rises, places = np.zeros((steps.shape[1], basis.width)), basis.places(self.values)
        kernel = basis.raw(self.values)[:, : len(basis.centres)]
        for position, span in enumerate(spans):
            effects = self._local_effects(position, kernel, places)
            rises[span, : basis.n_own] = effects @ basis.own_mixing
            rises[span, basis.smooth] = effects @ basis.mixing
            if position in basis.ramps:
                rises[span, basis.ramps[position]] = np.eye(len(effects))
        return rises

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
        for position, span in enumerate(spans):
            gaps = np.diff(self._scaled_knots(position))
            heights = np.tri(len(gaps) + 1, len(gaps), -1) - mean[span]
            line = gaps[:, None] * fit.spread[1 + self.basis.features[position]]
            values.append(heights @ rises[span])
            deviations.append(np.linalg.norm(heights @ (root[span] + line), axis=1))
        return np.concatenate(values), np.concatenate(deviations) * np.sqrt(fit.noise)
