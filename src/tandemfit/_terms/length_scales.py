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
from functools import cached_property, partial
from itertools import pairwise, starmap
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
_SPAN_ROWS = 64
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
    gradient: Floats
    information: Floats


class _Matern(NamedTuple):
    """A kernel among some rows."""

    places: Floats
    """(n, c) times the scales."""
    value: Floats
    slope: Floats

    @classmethod
    def of(cls, places: Floats, scales: Floats, factor: Floats | None = None) -> "_Matern":
        scaled = places * np.sqrt(scales)
        found = matern(squared_distances(scaled, scaled))
        return cls(scaled, *(found if factor is None else (own * factor for own in found)))

    def of_scales(self, alpha: Floats, inverse: Floats) -> Floats:
        """(n + 1, c) as ``_of_matrix``, for each squared scale."""
        # V_j = −½ slope ∘ (u_j − u_jᵀ)², and the square expands into products.
        u, squares = self.places, np.square(self.places)
        pulled, both = self.slope * alpha, self.slope * inverse
        moved = u * (pulled @ u) - (squares * pulled.sum(axis=1)[:, None] + pulled @ squares) / 2
        return np.vstack([moved, np.einsum("nc,nc->c", u, both @ u) - both.sum(axis=0) @ squares])


def _of_matrix(matrix: Floats, alpha: Floats, inverse: Floats) -> Floats:
    """(n + 1, 1) V_i α, and then the trace of V⁻¹V_i."""
    return np.append(matrix @ alpha, np.vdot(matrix, inverse))[:, None]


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
    def grams(self) -> Floats:
        """(2 + G, n, n) what a, b and u multiply."""
        same = [(code[:, None] == code) & (code >= 0) for code in self.level.T]
        return np.array([self.lines @ self.lines.T, self.ramps @ self.ramps.T, *same])

    @cached_property
    def spans(self) -> list[tuple[slice, Floats]]:
        """Runs of whole tasks, and which pairs of their rows have the same task."""
        firsts = np.flatnonzero(np.diff(self.task, prepend=-1))
        edges = firsts[np.diff(firsts // _SPAN_ROWS, prepend=-1) > 0]
        spans = starmap(slice, pairwise([*edges, len(self.task)]))
        return [(span, 1.0 * (self.task[span, None] == self.task[span])) for span in spans]


class Likelihood:
    """Of one block, at the parameters ``theta``."""

    def __init__(self, block: Block, theta: Parameters) -> None:
        self.block, self.theta = block, theta
        self._shared, self._own = _Matern.of(block.places, theta.shared_scales), list[_Matern]()
        covariance = theta.shared * self._shared.value + 1
        weights = np.concatenate([theta.lines, theta.ramps, theta.levels])
        covariance += np.tensordot(weights, block.grams, 1)
        for span, same in block.spans:
            own = _Matern.of(block.places[span], theta.own_scales, same * block.task_variance[span])
            z = block.own_lines[span]
            covariance[span, span] += same * (z * theta.own_lines @ z.T) + theta.own * own.value
            self._own.append(own)
        diagonal = np.einsum("ii->i", covariance)
        diagonal += theta.noise * block.noise + _NUDGE * diagonal
        self._root = scipy.linalg.cholesky(
            covariance.T, lower=True, overwrite_a=True, check_finite=False
        )
        white = scipy.linalg.solve_triangular(self._root, block.y, lower=True, check_finite=False)
        self.value = -float(white @ white / 2 + np.log(self._root.diagonal()).sum())

    @cached_property
    def whitener(self) -> Floats:
        """L⁻¹, for V = LLᵀ."""
        return np.asarray(scipy.linalg.lapack.dtrtri(self._root, lower=1)[0])

    @cached_property
    def inverse(self) -> Floats:
        """V⁻¹"""
        return self.whitener.T @ self.whitener

    def score(self) -> Score:
        block, theta, inverse = self.block, self.theta, self.inverse
        alpha, noise = inverse @ block.y, theta.noise * block.noise
        of_tasks = []
        for (span, same), own in zip(block.spans, self._own, strict=True):
            given, z = (alpha[span], inverse[span, span]), block.own_lines[span]
            lines = z * (same * given[0] @ z), np.einsum("np,np->p", z, same * given[1] @ z)
            each = _of_matrix(own.value, *given), np.vstack(lines), own.of_scales(*given)
            of_tasks.append(np.hstack(each))
        joined = np.vstack([*(own[:-1] for own in of_tasks), sum(own[-1] for own in of_tasks)])
        kernel, own_lines, own_scales = np.split(joined, [1, 1 + len(theta.own_lines)], axis=1)
        fixed = np.hstack([_of_matrix(gram, alpha, inverse) for gram in block.grams])
        table = Parameters(
            lines=theta.lines * fixed[:, :1],
            ramps=theta.ramps * fixed[:, 1:2],
            shared=theta.shared * _of_matrix(self._shared.value, alpha, inverse),
            own=theta.own * kernel,
            noise=np.append(noise * alpha, noise @ inverse.diagonal())[:, None],
            own_lines=theta.own_lines * own_lines,
            levels=theta.levels * fixed[:, 2:],
            shared_scales=theta.shared * self._shared.of_scales(alpha, inverse),
            own_scales=theta.own * own_scales,
        ).flat
        moved, trace = table[:-1], table[-1]
        white = self.whitener @ moved
        return Score((alpha @ moved - trace) / 2, white.T @ white / 2)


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
        inverse = Likelihood(block, guess).inverse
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


def shows_task_curves(blocks: Sequence[Block], theta: Parameters) -> bool:
    """Whether the blocks are likelier with the tasks' kernel, which its prior alone keeps alive."""

    def gain(block: Block) -> float:
        without = theta._replace(own=0 * theta.own)
        return Likelihood(block, theta).value - Likelihood(block, without).value

    return sum(parallel_map(gain, blocks)) > 0


def learn(
    blocks: Sequence[Block], *, known_noise: bool, most_steps: int = _MOST_STEPS
) -> Parameters:
    guess = _with_courses(first_guess(blocks[0], known_noise=known_noise), blocks)
    centre = np.log(guess.flat)
    sd = guess.like(np.full(len(centre), _VARIANCE_SD))
    sd.shared_scales[:] = sd.own_scales[:] = sd.own_lines[1:] = _SCALE_SD
    sd.noise[:] = 1e-4 if known_noise else _VARIANCE_SD
    precision = sd.flat**-2

    def at(theta: Floats) -> tuple[float, list[Likelihood]]:
        each = [*parallel_map(partial(Likelihood, theta=guess.like(np.exp(theta))), blocks)]
        return float(sum(v.value for v in each) - precision @ (theta - centre) ** 2 / 2), each

    theta, (best, each), damping = centre, at(centre), 0.5
    for _ in range(most_steps):
        if each:  # the last step was taken
            gradient, information = map(
                sum, zip(*parallel_map(Likelihood.score, each), strict=True)
            )
            gradient -= precision * (theta - centre)
        curvature = scipy.linalg.cho_factor(information + np.diag(precision + damping))
        step = scipy.linalg.cho_solve(curvature, gradient).clip(-_LONGEST, _LONGEST)
        promised = step @ gradient / 2
        if promised < _ENOUGH:
            break
        value, each = at(theta + step)
        gain = value - best
        damping *= 0.3 if gain > 0.7 * promised else 1 if gain > 0.2 * promised else 4
        theta, best, each = (theta + step, value, each) if gain > 0 else (theta, best, [])
    return guess.like(np.exp(theta))
