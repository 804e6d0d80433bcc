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
    index: Ints
    lines: Floats
    curves: Floats
    share: Floats
    """(n,) weights that sum to 1."""

    @classmethod
    def of(
        cls, basis: Basis, scaling: Scaling, design: Design, weight: Floats, index: Ints
    ) -> "Shaper":
        share = weight[index] / weight[index].sum()
        return cls(basis, scaling, index, design.lines[index], design.curves[index], share)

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

    def _bending(self, rises: Floats, spans: list[slice]) -> Floats:
        """(a, a) a prior precision under which the curves bend about as their middles do."""
        precision = np.zeros((len(rises), len(rises)))
        for position in self.basis.ramps:
            span, ranks = spans[position], self.basis.ranks[self.basis.span(position)]
            bends = np.diff(np.diag(1 / np.maximum(np.diff(ranks) / np.ptp(ranks), 1e-3)), axis=0)
            if typical := np.median(np.square(bends @ rises[span])):
                precision[span, span] = bends.T @ bends / typical
        return precision

    def profiles(self, fit: Joint, trees: Floats) -> tuple[Floats, Floats]:
        """At every knot, the feature's centred curve, and the deviation of that plus its line.

        A curve is its ramps, and what a sum of curves can follow of the kernel and of ``trees`` (n,).
        """
        basis, size, (steps, spans) = self.basis, self.lines.shape[1], self._steps
        mean = self.share @ steps
        weighted = (steps - mean).T * self.share
        gram = weighted @ steps + _RIDGE * np.eye(len(mean))
        mixed = np.r_[: basis.n_own, basis.smooth]
        columns = np.column_stack([self.curves[:, mixed], trees])
        cross, amounts = weighted @ columns, np.append(fit.shared[size + mixed], 1)
        for _ in range(2):
            # Interactions act as noise here, so a curve may bend only as much as it clearly does.
            rough = np.linalg.solve(gram, cross @ amounts)
            left = columns @ amounts - steps @ rough
            noise = self.share @ np.square(left - self.share @ left) / len(left)
            gram = gram + noise * self._bending(rough, spans) / 2
        taken = np.linalg.solve(gram, cross)
        # From the shared coefficients to the rise of each step.
        rises = np.zeros((len(mean), len(fit.shared)))
        rises[:, size + mixed] = taken[:, :-1]
        values, deviations = [], []
        for position, span in enumerate(spans):
            n_steps = span.stop - span.start
            if position in basis.ramps:
                rises[span, size:][:, basis.ramps[position]] = np.eye(n_steps)
            heights = np.tri(n_steps + 1, n_steps, -1) - mean[span]
            values.append(heights @ (rises[span] @ fit.shared + taken[span, -1]))
            rises[span, 1 + basis.features[position]] = np.diff(self._scaled_knots(position))
            deviations.append(np.linalg.norm(heights @ rises[span] @ fit.spread, axis=1))
        return np.concatenate(values), np.concatenate(deviations) * np.sqrt(fit.noise)
