"""The deviance of a linear mixed model, with the coefficients and the noise profiled out.

The rows have covariance σ²V, where V = W⁻¹ + ZΣZᵀ. With ν = n for maximum likelihood, and n - p for
REML, which also has the last term,

    deviance = log|V| + ν log(2π rss / ν) + ν + log|XᵀV⁻¹X|,    rss = yᵀPy,
    P = V⁻¹ - V⁻¹X(XᵀV⁻¹X)⁻¹XᵀV⁻¹.

The rows are read once, for [X y]ᵀW[X y], ZᵀW[X y] and ZᵀWZ. Since ΛᵀZᵀV⁻¹ = A⁻¹ΛᵀZᵀW, one factor of
A gives the deviance and its derivative in Σ: the sum over levels of ZᵀPZ - ν ZᵀPy yᵀPZ / rss, with
V⁻¹ for the first P under maximum likelihood.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from tandemfit._engine.arrays import Floats
from tandemfit._engine.statistics import sum_by
from tandemfit._mixed.chart import Root
from tandemfit._mixed.cholesky import Cholesky, SelectedInverse
from tandemfit._mixed.random_design import RandomDesign


@dataclass(frozen=True)
class GaussianDeviance:
    design: RandomDesign
    weight: Floats
    """Of the design's rows, which may be fewer than the data's."""
    gram: Floats
    """(p + 1, p + 1) [X y]ᵀW[X y]"""
    crossed: Floats
    """(q, p + 1) ZᵀW[X y]"""
    n_rows: float
    log_weights: float
    reml: bool
    known_noise: bool = False
    """Whether σ² is 1. Then rss stands for both terms in ν, and for ν in the derivative."""

    @classmethod
    def of(
        cls, design: RandomDesign, table: Floats, weight: Floats, *, reml: bool
    ) -> "GaussianDeviance":
        """``table`` is [X y]."""
        weighted = table if (weight == 1).all() else table * weight[:, None]
        products = weighted.T @ table, design.transpose @ weighted
        return cls(*design.condensed(weight), *products, len(table), np.log(weight).sum(), reml)

    def with_known_noise(self) -> "GaussianDeviance":
        """A constant joins rss, which changes nothing, so that an exact fit has a factor too."""
        gram = self.gram.copy()
        gram[-1, -1] += 1
        return replace(self, gram=gram, known_noise=True)

    @property
    def freedom(self) -> float:
        return self.n_rows - self.reml * (len(self.gram) - 1)

    def rough_std_devs(self) -> Floats:
        """(m,) the relative standard deviations that each effect would have if it were alone.

        They come from the moments of the levels' sums of y, which must be a residual of X.
        """
        design, total = self.design, self.gram[-1, -1]
        squares = (self.weight[:, None] * design.z**2).ravel()
        sizes = sum_by(design.index.ravel(), squares[:, None], len(self.crossed))
        sums = self.crossed[:, -1:]
        explained = design.outer(sums, sums / np.maximum(sizes, 1e-300)).diagonal()
        levels = design.outer(sizes, 1 / np.maximum(sizes, 1e-300)).diagonal()
        noise = np.maximum(total - explained, 1e-6 * total) / np.maximum(self.n_rows - levels, 1)
        shares = np.maximum(explained - levels * noise, levels * noise / 4) / total
        return np.sqrt(shares / max(1 - shares.sum(), noise.min(initial=1) / 4))

    def __call__(self, coef: Floats, root: Root, near: "GaussianFit | None") -> "GaussianFit":
        design, freedom = self.design, self.freedom
        z = design.z @ root.matrix
        factor = design.pattern.factor(design.index, z, self.weight)
        crossed = design.apply(root.matrix.T, self.crossed)
        solved = factor.solve(crossed)
        lower = np.linalg.cholesky(self.gram - crossed.T @ solved)
        diagonal = lower.diagonal()
        deviance = factor.log_det - self.log_weights + 2 * self.reml * np.log(diagonal[:-1]).sum()
        if self.known_noise:
            deviance += (freedom := diagonal[-1] ** 2)
        else:
            deviance += freedom * (1 + np.log(2 * np.pi * diagonal[-1] ** 2 / freedom))

        # The whitener's columns combine [X y] into V-orthonormal ones, the last being the residual.
        whitener = lapack.dtrtri(lower, lower=1)[0].T
        scores = solved @ whitener
        counts = np.append(np.full(len(lower) - 1, float(self.reml)), freedom)
        inverse = factor.inverse()
        spent = (z.T * self.weight) @ inverse.times(design.index, z)
        by_root = spent - design.outer(scores * counts, scores)
        by_covariance = root.inverse.T @ by_root @ root.inverse
        rounding = 2e-15 * (abs(deviance) + freedom * self.gram[-1, -1] / diagonal[-1] ** 2)
        return GaussianFit(
            *(self, root, factor, inverse, whitener, scores, counts),
            *(float(deviance), rounding, by_covariance),
        )


@dataclass(frozen=True)
class GaussianFit:
    problem: GaussianDeviance
    root: Root
    factor: Cholesky
    inverse: SelectedInverse
    whitener: Floats
    scores: Floats
    """(q, p + 1) ΛᵀZᵀV⁻¹[X y], whitened."""
    counts: Floats
    """(p + 1,) how often each of those columns counts in the derivative: ν for the last."""
    deviance: float
    rounding: float
    by_covariance: Floats

    @property
    def by_coef(self) -> Floats:
        return np.zeros(0)

    @property
    def coef(self) -> Floats:
        return -self.whitener[:-1, -1] / self.whitener[-1, -1]

    @property
    def noise_var(self) -> float:
        return float(1 / (self.whitener[-1, -1] ** 2 * self.counts[-1]))

    @property
    def coef_covariance(self) -> Floats:
        own = self.whitener[:-1, :-1]
        return self.noise_var * own @ own.T

    @property
    def modes(self) -> Floats:
        """(q, 1) the levels' effects, in units of Λ."""
        return self.scores[:, -1:] / self.whitener[-1, -1]

    def information(self, changes: Floats) -> Floats:
        """ν FᵀPF / rss, where F holds Z dΣ ZᵀPy for each change, less its part along y."""
        design, root = self.problem.design, self.root
        scores = design.apply(root.inverse.T, self.scores)
        variates = design.variates(changes, scores[:, -1:])
        explained = scores.T[: len(self.counts) - self.problem.known_noise] @ variates
        own = weighted_square(design, root, self.factor, self.problem.weight, variates)
        return self.counts[-1] * (own - explained.T @ explained)


def weighted_square(
    design: RandomDesign, root: Root, factor: Cholesky, weight: Floats, values: Floats
) -> Floats:
    """(k, k) fᵀZᵀV⁻¹Zf for f (q, k), as (Λ⁻¹f)ᵀA⁻¹ΛᵀZᵀWZf, in which nothing cancels."""
    gathered = design.transpose @ (weight[:, None] * (design.matrix @ values))
    solved = factor.solve(design.apply(root.matrix.T, gathered))
    square = design.apply(root.inverse, values).T @ solved
    return (square + square.T) / 2
