"""The kernels' length scales, by the exact likelihood of a few small blocks of whole tasks.

Within a block, with X the lines' columns, R the ramps and M(s) Matérn's kernel on the features'
places times s, the targets have the covariance

    V = 11ᵀ + a XXᵀ + b RRᵀ + c M(s)
        + [same task] (X diag(ω) Xᵀ + e M(t)) + Σ_g u_g [same level] + σ²D

The logarithms θ of the variances, of s² and of t² have a weak normal prior. With α = V⁻¹y, the
log-likelihood has the gradient ½ (αᵀV_i α − tr V⁻¹V_i), and Newton's method takes the average
information ½ (V_i α)ᵀ V⁻¹ (V_j α) for its curvature. Blocks count as independent, so the cost does
not grow with the table.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.parallel import parallel_map
from tandemfit._terms.kernel import matern, squared_distances

_SCALE_SD, _VARIANCE_SD = 2.0, 3.0
_BY_CHANCE, _SHORT = 2.0, 25.0
"""A normal score that shows nothing yet; and the squared scale for one twice as large."""
_NUDGE = 1e-10
_MOST_STEPS, _LONGEST, _ENOUGH = 8, 2.0, 2.0


class Parameters(NamedTuple):
    """Those of the covariance, or anything that has an entry for each of them."""

    lines: Floats
    """(1,) as are the next four."""
    ramps: Floats
    shared: Floats
    own: Floats
    noise: Floats
    own_lines: Floats
    """(p,)"""
    levels: Floats
    """(G,)"""
    shared_scales: Floats
    """(c,) squared, as are the next."""
    own_scales: Floats

    @property
    def flat(self) -> Floats:
        return np.concatenate(self, axis=-1)

    def like(self, flat: Floats) -> "Parameters":
        return Parameters(*np.split(flat, np.cumsum([len(part) for part in self[:-1]])))


class Score(NamedTuple):
    log_likelihood: float
    gradient: Floats
    information: Floats


class _Evaluated(NamedTuple):
    places: Floats
    """(n, c) times the scales."""
    value: Floats
    slope: Floats


@dataclass(frozen=True)
class Block:
    """n rows, in the order of their tasks."""

    y: Floats
    noise: Floats
    """(n,) D"""
    lines: Floats
    """(n, d) without the intercept's column."""
    ramps: Floats
    own_lines: Floats
    """(n, p)"""
    places: Floats
    """(n, c)"""
    task: Ints
    task_variance: Floats
    """(n,) a factor on e."""
    level: Ints
    """(n, G)"""

    @cached_property
    def _grams(self) -> Floats:
        """(2 + G, n, n) what a, b and u multiply."""
        same = [(code[:, None] == code) & (code >= 0) for code in self.level.T]
        return np.array([self.lines @ self.lines.T, self.ramps @ self.ramps.T, *same])

    @cached_property
    def _same_task(self) -> Floats:
        return 1.0 * (self.task[:, None] == self.task)

    def _kernels(self, theta: Parameters) -> list[_Evaluated]:
        """The shared one and the tasks'."""
        scaled = [self.places * np.sqrt(s) for s in (theta.shared_scales, theta.own_scales)]
        shared, own = (_Evaluated(u, *matern(squared_distances(u, u))) for u in scaled)
        for matrix in own[1:]:
            matrix *= self._same_task * self.task_variance
        return [shared, own]

    def _inverse(self, theta: Parameters, shared: Floats, own: Floats) -> tuple[Floats, float]:
        """V⁻¹ and log |V|."""
        covariance = (self.own_lines * theta.own_lines) @ self.own_lines.T
        covariance *= self._same_task
        weights = np.concatenate([theta.lines, theta.ramps, theta.levels])
        covariance += np.tensordot(weights, self._grams, 1)
        covariance += theta.shared * shared + theta.own * own + 1
        diagonal = np.einsum("ii->i", covariance)
        diagonal += theta.noise * self.noise + _NUDGE * diagonal
        root = scipy.linalg.cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
        log_det = 2 * np.log(root.diagonal()).sum()
        upper = scipy.linalg.lapack.dpotri(root, lower=1, overwrite_c=1)[0].T
        return upper + np.triu(upper, 1).T, log_det

    def inverse(self, theta: Parameters) -> Floats:
        return self._inverse(theta, *(kernel.value for kernel in self._kernels(theta)))[0]

    def score(self, theta: Parameters) -> Score:
        same, (shared, own) = self._same_task, self._kernels(theta)
        inverse, log_det = self._inverse(theta, shared.value, own.value)
        alpha = inverse @ self.y

        def of_matrix(matrix: Floats) -> Floats:
            return np.append(matrix @ alpha, np.vdot(matrix, inverse))[:, None]

        def of_scales(u: Floats, _: Floats, slope: Floats) -> Floats:
            # V_j = −½ slope ∘ (u_j − u_jᵀ)², and the square expands into products.
            a, both = alpha[:, None], slope * inverse
            first, second = np.split(slope @ np.hstack([u * a, u * u * a]), 2, axis=1)
            moved = u * first - (u * u * (slope @ a) + second) / 2
            return np.vstack([moved, (u * (both @ u)).sum(axis=0) - both.sum(axis=0) @ (u * u)])

        z, noise = self.own_lines, theta.noise * self.noise
        fixed = [*map(of_matrix, self._grams)]
        # Each column is V_i α, and then the trace.
        table = Parameters(
            lines=theta.lines * fixed[0],
            ramps=theta.ramps * fixed[1],
            shared=theta.shared * of_matrix(shared.value),
            own=theta.own * of_matrix(own.value),
            noise=np.append(noise * alpha, noise @ inverse.diagonal())[:, None],
            own_lines=theta.own_lines
            * np.vstack([z * (same @ (z * alpha[:, None])), (z * (same * inverse @ z)).sum(0)]),
            levels=theta.levels * np.hstack([fixed[0][:, :0], *fixed[2:]]),
            shared_scales=theta.shared * of_scales(*shared),
            own_scales=theta.own * of_scales(*own),
        ).flat
        moved, trace = table[:-1], table[-1]
        return Score(
            -float(self.y @ alpha + log_det) / 2,
            (alpha @ moved - trace) / 2,
            moved.T @ (inverse @ moved) / 2,
        )


def first_guess(block: Block, *, known_noise: bool) -> Parameters:
    """For targets of unit variance, or on the scale of a link."""
    (d, p), c = (v.shape[1] for v in (block.lines, block.own_lines)), block.places.shape[1]
    size = 1 / (block.places.var(axis=0).sum() + 1e-300)
    return Parameters(
        lines=np.array([0.2 / d]),
        ramps=np.array([0.05 / (block.ramps.var(axis=0).sum() + 1e-3)]),
        shared=np.array([0.2]),
        own=np.array([0.05]),
        noise=np.array([1 if known_noise else 0.2]),
        own_lines=np.append(0.2, np.full(p - 1, 0.02 / d)),
        levels=np.full(block.level.shape[1], 0.1),
        shared_scales=np.full(c, size),
        own_scales=np.full(c, size),
    )


def _with_courses(guess: Parameters, blocks: Sequence[Block]) -> Parameters:
    """With a short length scale wherever a task's neighbouring rows have alike residuals.

    From a smooth start the likelihood cannot see a task's wiggles, and shrinks its kernel away.
    """

    def sums(block: Block) -> Floats:
        inverse = block.inverse(guess)
        residual = inverse @ block.y / np.sqrt(inverse.diagonal())
        order = np.argsort(2 * block.task[:, None] + block.places.round(9), axis=0, kind="stable")
        pairs = (
            residual[order[1:]] * residual[order[:-1]] * (np.diff(block.task[order], axis=0) == 0)
        )
        return np.array([pairs.sum(axis=0), np.square(pairs).sum(axis=0)])

    total, squares = np.sum([*parallel_map(sums, blocks)], axis=0)
    shown = np.clip((total / np.sqrt(squares + 1e-300) - _BY_CHANCE) / _BY_CHANCE, 0, 1)
    scales = guess.own_scales + _SHORT * shown / max(shown.sum(), 1)
    return guess._replace(own=guess.own * (1 + 3 * shown.max()), own_scales=scales)


def learn(
    blocks: Sequence[Block], *, known_noise: bool, most_steps: int = _MOST_STEPS
) -> Parameters:
    guess = _with_courses(first_guess(blocks[0], known_noise=known_noise), blocks)
    centre = np.log(guess.flat)
    sd = guess.like(np.full(len(centre), _VARIANCE_SD))
    sd.shared_scales[:] = sd.own_scales[:] = sd.own_lines[1:] = _SCALE_SD
    sd.noise[:] = 1e-4 if known_noise else _VARIANCE_SD
    precision = sd.flat**-2

    def scored(theta: Floats) -> Score:
        parameters = guess.like(np.exp(theta))
        each = parallel_map(lambda block: block.score(parameters), blocks)
        value, gradient, information = (np.sum(parts, axis=0) for parts in zip(*each, strict=True))
        pull = precision * (theta - centre)
        return Score(float(value - pull @ (theta - centre) / 2), gradient - pull, information)

    theta, best, damping = centre, scored(centre), 0.5
    for _ in range(most_steps):
        curvature = best.information + np.diag(precision + damping)
        step = scipy.linalg.solve(curvature, best.gradient, assume_a="pos").clip(
            -_LONGEST, _LONGEST
        )
        promised = step @ best.gradient / 2
        if promised < _ENOUGH:
            break
        trial = scored(theta + step)
        gain = trial.log_likelihood - best.log_likelihood
        damping *= 0.3 if gain > 0.7 * promised else 1 if gain > 0.2 * promised else 4
        if gain > 0:
            theta, best = theta + step, trial
    return guess.like(np.exp(theta))
