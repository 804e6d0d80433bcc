"""Eigenvectors of many small symmetric matrices, eight at a time."""

from tandemfit._engine.compiled import Matrix, Out, Stack, kernel
from tandemfit._engine.lanes import WIDTH, fetch, grid, root, spread, total, where

_ROUNDING = 1.1e-16
_NOTHING = 1e-24
"""Beside a trace of 1, far below rounding and far above underflow."""
_MOST_SWEEPS = 60
"""For one eigenvalue. Convergence is cubic, and takes two or three."""
_WAITING = 8
"""Sweeps whose rotations reach the vectors together, while those are in the cache."""


@kernel
def decompose(
    gram: Stack,
    eigen: Out[Matrix],
    vectors: Out[Stack],
) -> None:
    """Descending eigenvalues (B, n) and eigenvectors as rows, of positive semidefinite matrices.

    Householder's reflections make each tridiagonal, and implicit QL sweeps with Wilkinson's shift
    make it diagonal. A lane that has nothing to do in a sweep turns by an angle of zero, so no
    matrix's result depends on its neighbours.
    """
    n = gram.shape[1]
    a, z, lines = grid(n, n), grid(n + n % 2, n), grid(4, n)
    cosines, sines, ends = grid(_WAITING, n), grid(_WAITING, n), grid(_WAITING, 1)
    main, off, work, size = 0, 1, 2, 3
    for first in range(0, len(gram), WIDTH):
        trace = spread(0.0)
        for i in range(n):
            trace += abs(fetch(gram, first, i, i))
        unit = where(trace > 1e-300, 1.0 / trace, 0.0)
        for i in range(n):
            for j in range(i, n):
                a[i, j] = unit * fetch(gram, first, i, j)

        for k in range(n):
            lines[main, k], lines[off, k] = a[k, k], 0.0
            if k == n - 1:
                break
            # Row k becomes v, and I − β v vᵀ takes that row onto its first axis.
            square = spread(0.0)
            for i in range(k + 1, n):
                square += a[k, i] * a[k, i]
            head = a[k, k + 1]
            length = where(head > 0.0, -root(square), root(square))
            beta = where(square > _NOTHING * _NOTHING, 1.0 / (square - head * length), 0.0)
            lines[off, k], a[k, k + 1] = length, head - length
            # Only the upper triangle is kept, and the diagonal's place then serves for β.
            along, a[k, k] = spread(0.0), beta
            for i in range(k + 1, n):
                lines[work, i] = 0.0
            for i in range(k + 1, n):
                v = a[k, i]
                pull = lines[work, i] + a[i, i] * v
                for j in range(i + 1, n):
                    pull += a[i, j] * a[k, j]
                    lines[work, j] += a[i, j] * v
                lines[work, i] = beta * pull
                along += beta * pull * v
            for i in range(n - 1, k, -1):
                v = a[k, i]
                lines[work, i] = w = lines[work, i] - 0.5 * beta * along * v
                for j in range(i, n):
                    a[i, j] = a[i, j] - v * lines[work, j] - w * a[k, j]

        for j in range(0, n, 2):
            for i in range(n):
                z[j, i], z[j + 1, i] = 1.0 * (i == j), 1.0 * (i == j + 1)
            for k in range(n - 1):
                one = two = spread(0.0)
                for i in range(k + 1, n):
                    one += z[j, i] * a[k, i]
                    two += z[j + 1, i] * a[k, i]
                one, two = one * a[k, k], two * a[k, k]
                for i in range(k + 1, n):
                    z[j, i] -= one * a[k, i]
                    z[j + 1, i] -= two * a[k, i]

        waiting = 0
        for low in range(n):
            for _ in range(_MOST_SWEEPS):
                if waiting == _WAITING or low == n - 1:
                    for j in range(0, n, 2):
                        for sweep in range(waiting):
                            end, i = int(ends[sweep, 0, 0]), int(ends[sweep, 0, 1])
                            one, two = z[j, i], z[j + 1, i]
                            while i > end:
                                i -= 1
                                c, s = cosines[sweep, i], sines[sweep, i]
                                v, w = z[j, i], z[j + 1, i]
                                z[j, i + 1], z[j + 1, i + 1] = s * v + c * one, s * w + c * two
                                one, two = c * v - s * one, c * w - s * two
                            z[j, end], z[j + 1, end] = one, two
                    waiting = 0
                # ``work`` marks each lane's rows from ``low`` to its first negligible coupling.
                coupled, last, top = spread(1.0), lines[main, low], low
                while top < n - 1:
                    near = abs(lines[main, top]) + abs(lines[main, top + 1])
                    coupled *= abs(lines[off, top]) > _ROUNDING * near + _NOTHING
                    if total(coupled) == 0:
                        break
                    lines[work, top] = coupled
                    top += 1
                    last = where(coupled, lines[main, top], last)
                if top == low:
                    break
                lines[work, top] = 0.0
                link = where(lines[work, low], lines[off, low], 1.0)
                g = (lines[main, low + 1] - lines[main, low]) / (2.0 * link)
                r = root(g * g + 1.0)
                g = last - lines[main, low] + link / (g + where(g > 0.0, r, -r))
                sine, cosine, moved = spread(1.0), spread(1.0), spread(0.0)
                for i in range(top - 1, low - 1, -1):
                    on = lines[work, i]
                    f, b = sine * lines[off, i], cosine * lines[off, i]
                    r = root(f * f + g * g)
                    turns, inverse = on * (r > 1e-140), 1.0 / r
                    s, c = where(turns, f * inverse, 0.0), where(turns, g * inverse, 1.0)
                    lines[off, i + 1] = where(on, r * lines[work, i + 1], lines[off, i + 1])
                    below = lines[main, i + 1] - moved
                    r = (lines[main, i] - below) * s + 2.0 * c * b
                    moved = s * r
                    lines[main, i + 1] = below + moved
                    g, sine, cosine = where(on, c * r - b, g), where(on, s, 1.0), c
                    cosines[waiting, i], sines[waiting, i] = c, s
                lines[main, low] -= moved
                lines[off, low] = where(lines[work, low], g, lines[off, low])
                ends[waiting, 0, 0], ends[waiting, 0, 1] = 1.0 * low, 1.0 * top
                waiting += 1

        for i in range(n):
            rank = spread(0.0)
            for j in range(i):
                rank += 1.0 - (lines[main, i] > lines[main, j])
            for j in range(i + 1, n):
                rank += lines[main, j] > lines[main, i]
            lines[work, i], lines[size, i] = rank, lines[main, i] * trace
            for lane in range(min(WIDTH, len(gram) - first)):
                place = int(lines[work, i, lane])
                eigen[first + lane, place] = lines[size, i, lane]
                for j in range(n):
                    vectors[first + lane, place, j] = z[j, i, lane]
