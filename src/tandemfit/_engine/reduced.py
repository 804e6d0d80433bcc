"""The one ridge problem that is left once the tasks are eliminated, and its solution."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.factors import spectrum, squared_norm
from tandemfit._engine.kernels.search import choose_variances
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.whitened import right_multiply

SMALLEST_PENALTY = 1e-10
"""The floor of a penalty on slopes, in units of ``Factors.mean_square``."""
LARGEST_VARIANCE = 1e8
"""The most that tuning gives a prior variance, in the inverse of those units."""
_NOISE_FLOOR = 1e-14
_SAFE_PENALTY = 1e-7
_SLOPES_PER_UPDATE, _MOST_UPDATES = 100, 5
"""On large matrices, so many Cholesky factors and their inverses cost less than diagonalising."""
_NEAR_ENOUGH = 0.5
_TRIALS = np.geomspace(np.exp(-32), LARGEST_VARIANCE, 51)


@dataclass(frozen=True)
class Shared:
    """The shared coefficients and their posterior."""

    coef: Floats
    """(1 + d, q)"""
    spread: Floats
    """(1 + d, r): the posterior covariance S⁻¹ is spread spreadᵀ, in units of the noise."""
    variance: float
    """The slopes' prior variance 1 / a_0, which still holds outside the span of ``spread``."""
    noise: Floats
    """(q,) the likelihood's noise variance."""

    @property
    def alpha(self) -> float:
        return 1 / self.variance if self.variance else np.inf

    @cached_property
    def covariance(self) -> Floats:
        """S⁻¹ within the span of ``spread``."""
        if len(self.spread) != self.spread.shape[1] or scipy.linalg.bandwidth(self.spread)[0]:
            return self.spread @ self.spread.T
        # A triangle, as from a Cholesky factor, takes a third of the work.
        upper = scipy.linalg.lapack.dlauum(self.spread)[0]
        result = np.add(upper, upper.T, order="C")
        np.fill_diagonal(result, upper.diagonal())
        return result

    def at(self, tasks: Ints) -> "Shared":
        """As these tasks see it. Where groups have their own, each array gains an axis of tasks."""
        return self

    def frozen(self) -> "Shared":
        """The same coefficients taken as known, as they are to tasks that came later."""
        return replace(self, spread=self.spread[:, :0], variance=0.0)

    def variance_of(self, vectors: Floats) -> Floats:
        """vᵀS⁻¹v for vectors (B, c, 1 + d)."""
        result = squared_norm(right_multiply(vectors, self.spread))
        if self.variance and self.spread.shape[-1] < self.spread.shape[-2]:
            axes = self.spread[1:, 1:] / np.sqrt(squared_norm(self.spread[1:, 1:].T))
            slopes = vectors[..., 1:]
            outside = squared_norm(slopes) - squared_norm(right_multiply(slopes, axes))
            result += self.variance * np.maximum(outside, 0)
        return result


class Reduced(NamedTuple):
    """What is left once the tasks and the shared intercept are eliminated: one ridge problem.

    Every array and number may have a further first axis, with a problem for each group of tasks.
    """

    basis: Floats | None
    """(d, r) the span in which it is posed, unless that is all d slopes."""
    precision: Floats
    """(r, r)"""
    cross: Floats
    """(r, q)"""
    size: Any
    """The trace before the intercept went, which sets the rounding."""
    anchor: Floats
    """(d + q,) the features' and targets' means under the whitening."""
    anchor_variance: Floats
    """(1,)"""
    energy: Floats
    """(q,) the penalised sum of squares with zero shared slopes."""
    floor: Floats
    """(q,) keeps that sum positive on noiseless data; 0 for a constant target."""
    logdet: Any
    dof: Any
    unit: Any
    known_noise: bool

    @classmethod
    def of(
        cls, scaling: Scaling, basis: Floats | None, sums: tuple[Any, ...], dof: Any, unit: Any
    ) -> "Reduced":
        gram, cross, energy, total, logdet = sums
        r, corner = gram.shape[-1] - 1, gram[..., 0, :1]
        edge = np.concatenate([gram[..., 0, 1:], cross[..., 0, :]], axis=-1)
        anchor_variance = 1 / corner if scaling.intercept else 0 * corner
        anchor = edge * anchor_variance
        absorbed = edge[..., :r, None] * anchor[..., None, :r]
        return cls(
            basis=basis,
            precision=np.subtract(gram[..., 1:, 1:], absorbed, out=absorbed),
            cross=cross[..., 1:, :] - edge[..., :r, None] * anchor[..., None, r:],
            size=gram[..., 1:, 1:].trace(0, -2, -1),
            anchor=anchor if basis is None else _unfolded(basis, anchor),
            anchor_variance=anchor_variance,
            energy=energy - edge[..., r:] * anchor[..., r:],
            floor=_NOISE_FLOOR * (total + scaling.known_noise),
            logdet=logdet + np.log(corner[..., 0]) if scaling.intercept else logdet,
            dof=dof,
            unit=unit,
            known_noise=scaling.known_noise,
        )

    def diagonalised(self) -> "Pooled":
        if self.precision.ndim == 3:
            eigen, rows, _ = spectrum(self.precision)
            axes = rows.mT
        else:
            eigen, axes = np.linalg.eigh(self.precision)
        real = eigen > 1e-14 * self.size[..., None]
        cross = axes.mT @ self.cross * real[..., None]
        return Pooled(self, axes if self.basis is None else self.basis @ axes, eigen * real, cross)

    def shared(self, alpha_shared: float | None, near: float = 0.0) -> Shared:
        """The shared part under one penalty; ``None`` chooses it by the likelihood."""
        if alpha_shared is None and near:
            return self.scored(None, near)[0]
        if (upper := self._factor(alpha_shared)) is None or not alpha_shared:
            return self.diagonalised().shared(alpha_shared)
        root = scipy.linalg.lapack.dtrtri(upper, overwrite_c=True)[0]
        return self.with_root(root, root.T @ self.cross, 1 / alpha_shared)

    def scored(self, alpha_shared: float | None, near: float = 0.0) -> tuple[Shared, float]:
        """``shared``, and its deviance. A variance ``near`` the likeliest spares a wide search."""
        if alpha_shared is None and not self.known_noise and (found := self._climb(near)):
            return found
        pooled = self.diagonalised()
        variance, deviance = pooled.choose(alpha_shared)[0].tolist()
        return pooled.with_variance(variance), deviance

    def _climb(self, variance: float) -> tuple[Shared, float] | None:
        """MacKay's updates of the variance, if a few bring it well within a standard error."""
        r, live = len(self.precision), self.floor > 0
        for _ in range(min(r // _SLOPES_PER_UPDATE, _MOST_UPDATES)):
            if not variance or (upper := self._factor(1 / variance)) is None:
                break
            volume = self.logdet + np.log(variance * np.square(upper.diagonal())).sum()
            root = scipy.linalg.lapack.dtrtri(upper, overwrite_c=True)[0]
            pull = root.T @ self.cross
            squares = self._squares(pull)[live]
            # At the optimum, the slopes' squares match the number of them that the rows determine.
            seen = live.sum() * (r - np.vdot(root.T, root.T) / variance)
            size = (squared_norm((root @ pull).T)[live] / squares).sum() * self.dof / variance
            if seen <= 0:
                break
            if (size / seen - 1) ** 2 * r * live.sum() < _NEAR_ENOUGH:
                deviance = float((volume + self.dof * np.log(squares)).sum())
                return self.with_root(root, pull, variance), deviance
            variance *= size / seen
        return None

    def coefficients(self, alpha_shared: float) -> Floats:
        """(1 + d, q) the shared ones, without their posterior."""
        if (upper := self._factor(alpha_shared)) is None:
            return self.diagonalised().shared(alpha_shared).coef
        return self._with_intercept(scipy.linalg.lapack.dpotrs(upper, self.cross)[0])

    def _factor(self, alpha: float | None) -> Floats | None:
        """A Cholesky factor is a tenth of the work of diagonalising. It will do if the penalty
        outweighs the rounding in directions that the rows do not see."""
        least = max(_SAFE_PENALTY * self.size, SMALLEST_PENALTY * self.unit)
        if self.basis is not None or not self.size or not alpha or not least < alpha < np.inf:
            return None
        matrix = self.precision.copy()
        matrix.flat[:: len(matrix) + 1] += alpha
        upper, failed = scipy.linalg.lapack.dpotrf(matrix.T, overwrite_a=True)
        return None if failed else upper

    def _with_intercept(self, slopes: Floats) -> Floats:
        d, anchor = slopes.shape[-2], self.anchor[..., None, :]
        return np.concatenate([anchor[..., d:] - anchor[..., :d] @ slopes, slopes], axis=-2)

    def with_root(self, root: Floats, pull: Floats, variance: float) -> Shared:
        """From a ``root`` (d, r) of the slopes' posterior covariance, and rootᵀ cross."""
        coef, spread, noise = self.posterior(root, pull)
        return Shared(coef, spread if variance else spread[:, :1], variance, noise)

    def posterior(self, root: Floats, pull: Floats) -> tuple[Floats, Floats, Floats]:
        """The coefficients, their spread and the noise."""
        *groups, d, r = root.shape
        spread = np.zeros((*groups, 1 + d, 1 + r))
        spread[..., 1:, 1:] = root
        spread[..., :1, 1:] = -self.anchor[..., None, :d] @ root
        spread[..., 0, :1] = np.sqrt(self.anchor_variance)
        coef = self._with_intercept(root @ pull)
        if self.known_noise:
            return coef, spread, np.ones_like(self.floor)
        dof = np.maximum(self.dof, 1e-9)[..., None]
        return coef, spread, self._squares(pull) * (self.floor > 0) / dof

    def _squares(self, pull: Floats) -> Floats:
        """(q,) the penalised sum of squares that the shared slopes leave."""
        return np.maximum(self.energy - (pull * pull).sum(axis=-2), 0) + self.floor


def _unfolded(basis: Floats, anchor: Floats) -> Floats:
    r = basis.shape[1]
    return np.concatenate([anchor[..., :r] @ basis.T, anchor[..., r:]], axis=-1)


@dataclass(frozen=True)
class Pooled:
    """The reduced problem, diagonalised. Any shared penalty is then a matter of d divisions."""

    reduced: Reduced
    axes: Floats
    """(d, r) eigenvectors of the slopes' precision."""
    eigen: Floats
    """(r,)"""
    cross: Floats
    """(r, q) along the axes."""

    def choose(self, alpha_shared: float | None) -> Floats:
        """(G, 2) the slopes' prior variance 1 / a_0, the likeliest for ``None``; and the deviance.

        That is −2 log restricted likelihood, any unknown noise profiled out, up to a constant.
        """
        own, (r, q) = self.reduced, self.cross.shape[-2:]
        sums = np.empty((own.size.size, 2 * q + 3))
        sums[:, :q], sums[:, q : 2 * q], sums[:, -3] = own.energy, own.floor, own.logdet
        sums[:, -2], sums[:, -1] = -1 if own.known_noise else own.dof, own.unit
        given, found = -1.0, np.empty((len(sums), 2))
        if alpha_shared is not None:
            given = 1 / max(alpha_shared, SMALLEST_PENALTY * sums[0, -1])
        eigen, cross = self.eigen.reshape(len(sums), r), self.cross.mT.reshape(len(sums), q, r)
        choose_variances(eigen, cross, sums, _TRIALS, given, found)
        return found

    def roots(self, variance: float | Floats) -> tuple[Floats, Floats]:
        """What ``Reduced.posterior`` takes, for a ``variance`` that is a number or (G, 1)."""
        root = np.sqrt(variance / (1 + variance * self.eigen))
        return self.axes * root[..., None, :], root[..., None] * self.cross

    def with_variance(self, variance: float) -> Shared:
        return self.reduced.with_root(*self.roots(variance), variance)

    def shared(self, alpha_shared: float | None) -> Shared:
        """The shared part under a penalty; ``None`` chooses it by the likelihood."""
        return self.with_variance(float(self.choose(alpha_shared)[0, 0]))
