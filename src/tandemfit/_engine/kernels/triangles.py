"""A task under a prior of any covariance, eight tasks at a time. K is a task's pseudo-rows."""

from tandemfit._engine.compiled import Matrix, Out, Stack, Vector, kernel, subroutine
from tandemfit._engine.lanes import (
    WIDTH,
    Grid,
    fetch,
    grid,
    load,
    put,
    root,
    spread,
    store,
    total,
    where,
)


@subroutine
def _read(stack: Stack, first: int, into: Grid) -> None:
    for i in range(into.rows):
        for j in range(into.columns):
            into[i, j] = fetch(stack, first, i, j)


@subroutine
def _multiply(a: Grid, b: Grid, out: Grid, keep: float, half: float) -> None:
    """out ← keep · out + a bᵀ, in tiles of 2 × 2. ``half``: little more than its lower triangle."""
    for i in range(0, out.rows, 2):
        below = min(i + 1, out.rows - 1)
        for j in range(0, below + 1 if half else out.columns, 2):
            right = min(j + 1, out.columns - 1)
            s, t = keep * out[i, j], keep * out[i, right]
            u, v = keep * out[below, j], keep * out[below, right]
            for k in range(a.columns):
                s += a[i, k] * b[j, k]
                t += a[i, k] * b[right, k]
                u += a[below, k] * b[j, k]
                v += a[below, k] * b[right, k]
            out[i, j], out[i, right], out[below, j], out[below, right] = s, t, u, v


@subroutine
def _square(a: Grid, shift: float, out: Grid) -> None:
    """out ← aaᵀ + shift · I"""
    _multiply(a, a, out, 0.0, 1.0)
    for i in range(out.rows):
        out[i, i] += shift
        for j in range(i):
            out[j, i] = out[i, j]


@subroutine
def _add_squared_products(a: Grid, out: Grid) -> None:
    """Add the squared entries of aaᵀ to ``out``: little more than their lower triangle."""
    for i in range(0, out.rows, 2):
        below = min(i + 1, out.rows - 1)
        for j in range(0, below + 1, 2):
            right = min(j + 1, out.rows - 1)
            s = t = u = v = spread(0.0)
            for k in range(a.columns):
                s += a[i, k] * a[j, k]
                t += a[i, k] * a[right, k]
                u += a[below, k] * a[j, k]
                v += a[below, k] * a[right, k]
            s, t = out[i, j] + s * s, out[i, right] + t * t
            u, v = out[below, j] + u * u, out[below, right] + v * v
            out[i, j], out[i, right], out[below, j], out[below, right] = s, t, u, v


@kernel
def invert_factors(loaded: Stack, scale: Vector, inverse: Out[Stack]) -> None:
    """L⁻¹ (B, K, K), where LLᵀ = I + AAᵀ for A in ``loaded``, its columns times ``scale``."""
    n = loaded.shape[1]
    a, lower = grid(n, loaded.shape[2]), grid(n, n)
    for first in range(0, len(loaded), WIDTH):
        for i in range(n):
            for j in range(a.columns):
                a[i, j] = scale[j] * fetch(loaded, first, i, j)
        _multiply(a, a, lower, 0.0, 1.0)
        # Row by row: L's row, with reciprocals on the diagonal; then L⁻¹'s, above the diagonal.
        for i in range(n):
            # The relative nudge keeps the matrix positive when AAᵀ is so large that I is lost.
            left = 1.0 + lower[i, i] * (1 + 1e-14)
            for j in range(i):
                entry = lower[i, j]
                for k in range(j):
                    entry -= lower[i, k] * lower[j, k]
                lower[i, j] = entry = entry * lower[j, j]
                left -= entry * entry
            lower[i, i] = pivot = 1.0 / root(where(left > 1.0, left, 1.0))
            for j in range(n):
                entry = spread(0.0)
                for k in range(j, i):
                    entry -= lower[i, k] * lower[j, k]
                if j < i:
                    lower[j, i] = entry * pivot
                put(inverse, first, i, j, pivot if j == i else entry * pivot)


@kernel
def multiply_lower(
    lower: Stack, design: Stack, response: Stack, white: Out[Stack], white_response: Out[Stack]
) -> None:
    """Each task's ``design`` and ``response`` times its lower triangle, two tiles at a time."""
    tiles = (design.shape[2] - 1) // WIDTH + 1
    rows = grid(lower.shape[1], tiles + tiles % 2)
    for b in range(len(lower)):
        for i in range(rows.rows):
            for j in range(tiles):
                rows[i, j] = load(design, b, i, j)
            for j in range(0, tiles, 2):
                s = t = spread(0.0)
                for k in range(i + 1):
                    s += lower[b, i, k] * rows[k, j]
                    t += lower[b, i, k] * rows[k, j + 1]
                store(white, b, i, j, s)
                if j + 1 < tiles:
                    store(white, b, i, j + 1, t)
            for j in range(response.shape[2]):
                entry = 0.0
                for k in range(i + 1):
                    entry += lower[b, i, k] * response[b, k, j]
                white_response[b, i, j] = entry


@kernel
def score_sums(
    loaded: Stack, through: Stack, full: bool, trace: Out[Matrix], second: Out[Matrix]
) -> None:
    """With A in ``loaded``, Y in ``through``, H = AᵀA and E = Aᵀ(I − YYᵀ)A: the sums of E and HE.

    Unless ``full``, they are those of the diagonals of E and of H, and of H's squared entries.
    """
    n, m = loaded.shape[1], loaded.shape[2]
    a, y, square, net = grid(m, n), grid(n, through.shape[2]), grid(n, n), grid(m, n)
    twice, firsts, seconds = grid(m, n), grid(m, m if full else 2), grid(m, m)
    for first in range(0, len(loaded), WIDTH):
        _read(loaded, first, a.T)
        _read(through, first, y)
        _square(y, -1.0, square)
        _multiply(a, square, net, 0.0, 0.0)
        if full:
            _multiply(a, net, firsts, 1.0, 1.0)
            _square(a.T, 0.0, square)
            _multiply(a, square, twice, 0.0, 0.0)
            _multiply(twice, net, seconds, 1.0, 0.0)
        else:
            _add_squared_products(a, seconds)
            for i in range(m):
                for j in range(n):
                    firsts[i, 0] += a[i, j] * net[i, j]
                    firsts[i, 1] -= a[i, j] * a[i, j]
    for i in range(m):
        for j in range(firsts.columns):
            trace[i, j] = -total(firsts[j, i] if full and j > i else firsts[i, j])
        for j in range(m):
            second[i, j] = -total(seconds[i, j]) if full else total(seconds[max(i, j), min(i, j)])
