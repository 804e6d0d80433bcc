"""The joint normal equations at fixed variances: eliminate the tasks, then the shared columns.

In units of the noise, a task's pseudo-rows R have the covariance M = I + RΩRᵀ, and weighting by
M⁻¹ eliminates its deviation. The shared coefficients go next, by a Cholesky factor. What is left
is one sparse system in the levels, which conjugate gradients solve unless it is small.
"""

from functools import cached_property
from itertools import pairwise
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import scipy

from tandemfit._engine.arrays import Floats
from tandemfit._engine.factors import squared_norm
from tandemfit._engine.whitened import inverse_factors
from tandemfit._errors import notify
from tandemfit._terms.design import Reduced, Sparse

_MOST_ITERATIONS = 2000
_USUAL_ITERATIONS, _FREE_SIDES = 8, 4
"""Few levels' system is formed and solved outright. So many sides cost no more than one."""
_STRIP = 96


class Response(NamedTuple):
    """What the rest of the model makes of c vectors: the target, or some levels' intercepts."""

    shared: Floats
    """(width, c)"""
    left: Floats
    """(K, c) what the shared part leaves on the pseudo-rows, for the tasks to fit."""


class Solved(NamedTuple):
    value: Floats
    """(L, c)"""
    residual: Floats


class CrossProducts(Protocol):
    """Of the shared columns, the target and the levels, once the tasks are eliminated."""

    @property
    def gram(self) -> Floats:
        """(width + 1, width + 1)"""

    @property
    def level_cross(self) -> Floats:
        """(L, width + 1)"""

    def level_times(self, effects: Floats) -> Floats:
        """The levels' own cross-products times ``effects`` (L, c)."""


Products = TypeVar("Products", bound=CrossProducts)


class Eliminated:
    """The ``CrossProducts`` of reduced rows."""

    def __init__(self, reduced: Reduced, own: Floats) -> None:
        """``own`` (T, p) is the diagonal of each task's Ω."""
        self.reduced, self.gram = reduced, reduced.within.copy()

        def eliminate(i: int) -> tuple[Floats, Floats]:
            table, tasks = reduced.stacks[i].of(reduced.pseudo), reduced.stacks[i].tasks
            whitener = _inverse_root(table[..., : own.shape[1]] * np.sqrt(own[tasks, None]))
            white = _times(whitener, table).reshape(-1, table.shape[2])
            return whitener.mT @ whitener, white.T @ white

        self.inverses: list[Floats] = []
        """(B, k, k) M⁻¹ for each stack."""
        for inverse, gram in reduced.each(eliminate, reduced.pseudo):
            self.inverses.append(inverse)
            self.gram += gram

    @cached_property
    def shares(self) -> list[Floats]:
        """I − M⁻¹"""
        return [np.eye(inverse.shape[1]) - inverse for inverse in self.inverses]

    def absorbed(self, values: Floats) -> Floats:
        """(I − M⁻¹) values: the part of pseudo-rows (K, c) that the tasks' deviations take."""
        result, stacks, shares = np.empty(values.shape), self.reduced.stacks, self.shares

        def fill(i: int) -> None:
            _times(shares[i], stacks[i].of(values), stacks[i].of(result))

        list(self.reduced.each(fill, values))
        return result

    @cached_property
    def absorbed_pseudo(self) -> Floats:
        return self.absorbed(self.reduced.pseudo)

    @cached_property
    def level_cross(self) -> Floats:
        reduced = self.reduced
        if reduced.level_gram.shape[0] * len(reduced.pseudo) < sum(own.size for own in self.shares):
            # The levels are fewer than a typical task's pseudo-rows.
            taken: Floats = self.absorbed(reduced.pseudo_levels.toarray()).T @ reduced.pseudo
        else:
            taken = reduced.by_level(self.absorbed_pseudo)
        return np.subtract(reduced.level_sums, taken, out=taken)

    def level_times(self, effects: Floats) -> Floats:
        levels = self.reduced.pseudo_levels
        taken = self.reduced.levels_pseudo @ self.absorbed(levels @ effects)
        return self.reduced.level_gram @ effects - taken

    @cached_property
    def absorbing(self) -> Sparse:
        """(K, K) ``absorbed`` as a matrix."""
        entries, columns, lengths = [], [], []
        for stack, share in zip(self.reduced.stacks, self.shares, strict=True):
            size, k = share.shape[:2]
            entries.append(share.ravel())
            rows = np.arange(stack.rows.start, stack.rows.stop).reshape(size, k)
            columns.append(np.repeat(rows, k, axis=0).ravel())
            lengths.append(np.full(size * k, k))
        pointers = np.append(0, np.concatenate(lengths).cumsum())
        return scipy.sparse.csr_array((*map(np.concatenate, (entries, columns)), pointers))

    @cached_property
    def absorbed_levels(self) -> Sparse:
        """(K, L)"""
        return self.absorbing @ self.reduced.pseudo_levels

    @cached_property
    def level_information(self) -> Floats:
        """(L,) the diagonal of the levels' own cross-products."""
        taken = self.reduced.pseudo_levels.multiply(self.absorbed_levels).sum(axis=0)
        return np.maximum(self.reduced.level_gram.diagonal() - taken, 0)


class System(Generic[Products]):
    def __init__(self, eliminated: Products, penalty: Floats, level_penalty: Floats) -> None:
        """The penalties are those of the shared coefficients (width,) and of the levels (L,)."""
        self.eliminated, self.penalty, self.level_penalty = eliminated, penalty, level_penalty
        precision = eliminated.gram[:-1, :-1].copy()
        diagonal = np.einsum("ii->i", precision)
        # A column of zeros gets a coefficient of zero, and the nudge outweighs rounding.
        diagonal += penalty + 1e-11 * np.abs(diagonal) + (diagonal + penalty <= 0)
        lower = scipy.linalg.cholesky(precision.T, lower=True, overwrite_a=True, check_finite=False)
        self.spread: Floats = scipy.linalg.lapack.dtrtri(lower, lower=1, overwrite_c=1)[0].T
        """Upper triangular. Given the levels, the shared covariance is spread spreadᵀ."""
        self._matrices: dict[int, Floats] = {}

    def _shared(self, cross: Floats) -> Floats:
        """The first shared coefficients, as many as ``cross`` has rows, were the rest known."""
        spread = self.spread[: len(cross), : len(cross)]
        return spread @ (spread.T @ cross)

    def variance_of(self, rows: Floats) -> Floats:
        """(n,) of the shared part on ``rows`` (n, width). Strips halve a triangle's work."""
        edges = np.linspace(0, len(self.spread), 2 + len(self.spread) // _STRIP).astype(int)
        return sum(
            (squared_norm(rows[:, :b] @ self.spread[:b, a:b]) for a, b in pairwise(edges)),
            np.zeros(len(rows)),
        )

    def level_target(self) -> Floats:
        """(L,) the right side of the levels' system."""
        shared = self._shared(self.eliminated.gram[:-1, -1])
        return self.eliminated.level_cross @ np.append(-shared, 1)

    def solve_levels(
        self, sides: Floats, start: Floats, information: Floats, tolerance: float, width: int
    ) -> Solved:
        """Solve for right ``sides`` (L, c), each until its residual is ``tolerance`` of it.

        Shared coefficients past the first ``width`` are taken as known.
        """
        cross = self.eliminated.level_cross[:, :width]

        def times(effects: Floats) -> Floats:
            image = self.eliminated.level_times(effects)
            image += self.level_penalty[:, None] * effects
            image -= cross @ self._shared(cross.T @ effects)
            return image

        if len(sides) <= _USUAL_ITERATIONS * (sides.shape[1] + _FREE_SIDES):
            if width not in self._matrices:
                self._matrices[width] = times(np.eye(len(sides)))
            return Solved(np.linalg.solve(self._matrices[width], sides), np.zeros_like(sides))
        scale = 1 / (information + self.level_penalty)[:, None]
        enough = tolerance**2 * _dots(sides, scale * sides)
        result = Solved(start.copy(), sides - times(start) if start.any() else sides.copy())
        residual, direction = result.residual, scale * result.residual
        size, active = _dots(residual, direction), np.arange(sides.shape[1])
        for _ in range(_MOST_ITERATIONS):
            if not (going := size > enough[active]).all():
                result.residual[:, active] = residual
                active, size = active[going], size[going]
                residual, direction = residual.compress(going, 1), direction.compress(going, 1)
            if not len(active):
                return result
            image = times(direction)
            step = size / np.maximum(_dots(direction, image), 1e-300)
            result.value[:, active] += step * direction
            residual -= step * image
            scaled = scale * residual
            before, size = size, _dots(residual, scaled)
            direction = scaled + size / before * direction
        notify(
            f"The random intercepts had not settled after {_MOST_ITERATIONS:,} iterations, so they "
            "are approximate. Groupings that nearly repeat each other cause this: drop one."
        )
        return result

    def shared_given(self, effects: Floats) -> Floats:
        """(width,) the fit to what the levels' ``effects`` (L,) leave of the target."""
        cross = self.eliminated.gram[:-1, -1]
        if len(effects):
            cross = cross - effects @ self.eliminated.level_cross[:, :-1]
        return self._shared(cross)

    def fit_target(self: "System[Eliminated]", effects: Floats) -> Response:
        reduced, shared = self.eliminated.reduced, self.shared_given(effects)
        left = reduced.pseudo[:, -1] - (reduced.pseudo_levels @ effects if len(effects) else 0)
        return Response(shared[:, None], (left - reduced.pseudo[:, :-1] @ shared)[:, None])

    def fit_levels(self: "System[Eliminated]", effects: Floats, width: int) -> Response:
        """The fit of the first ``width`` shared columns to the levels' ``effects`` (L, c)."""
        reduced = self.eliminated.reduced
        shared = self._shared(self.eliminated.level_cross[:, :width].T @ effects)
        left = reduced.pseudo_levels @ effects - reduced.pseudo[:, :width] @ shared
        return Response(np.pad(shared, [(0, len(self.spread) - width), (0, 0)]), left)


def _dots(a: Floats, b: Floats) -> Floats:
    return np.einsum("lc,lc->c", a, b)


def _times(matrices: Floats, values: Floats, out: Floats | None = None) -> Floats:
    times = np.multiply if matrices.shape[2] == 1 else np.matmul
    return np.asarray(times(matrices, values, out=out))


def _inverse_root(loaded: Floats) -> Floats:
    """L⁻¹ for LLᵀ = I + AAᵀ, with A (B, k, p) in ``loaded``."""
    if loaded.shape[1] == 1:
        return (1 + squared_norm(loaded)[..., None]) ** -0.5
    return inverse_factors(loaded)
