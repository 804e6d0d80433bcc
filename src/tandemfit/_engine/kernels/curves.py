"""The inner loops of the curves' columns."""

import numpy as np

from tandemfit._engine.compiled import Codes, Matrix, Out, Strided, Vector, kernel


@kernel
def interpolate(
    x: Strided,
    features: Codes,
    starts: Codes,
    knots: Vector,
    places: Vector,
    heights: Matrix,
    placed: Out[Matrix],
    total: Out[Matrix],
) -> None:
    """Linearly between the ``knots``, which for ``features[j]`` begin at ``starts[j]``.

    ``placed`` (n, c) gets each feature's value among the ``places``, and ``total`` (n, q) the sum
    of all the features' among the ``heights`` (knots, q). Beyond its knots a feature is flat.
    """
    for row in range(len(x)):
        for q in range(total.shape[1]):
            total[row, q] = 0.0
        for j in range(len(features)):
            value, low, high = x[row, features[j]], np.uintp(starts[j]), np.uintp(starts[j + 1] - 1)
            passed = 0
            for i in range(low + np.uintp(1), high):
                passed += value >= knots[i]
            low += np.uintp(passed)
            high = min(high, low + np.uintp(1))
            share = (value - knots[low]) / (knots[high] - knots[low]) if high > low else 0.0
            share = min(max(share, 0.0), 1.0)
            placed[row, j] = places[low] + share * (places[high] - places[low])
            for q in range(total.shape[1]):
                total[row, q] += heights[low, q] + share * (heights[high, q] - heights[low, q])


@kernel
def matern_in_place(squares: Out[Vector], slope: Out[Vector]) -> None:
    """Squared distances r² become (1 + r) e^−r. ``slope`` gets e^−r, unless it is empty.

    The library's exponential does not vectorise. This is the series of e^(−r / 256), squared eight
    times, which is within 1e-13 of it.
    """
    wanted = len(slope) > 0
    for i in range(len(squares)):
        distance = np.sqrt(abs(squares[i]))
        distance = distance if distance < 40.0 else 40.0
        t = distance * (-1 / 256)
        power = 1 + t * (
            1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * (1 / 720)))))
        )
        for _ in range(8):
            power *= power
        squares[i] = (1 + distance) * power
        if wanted:
            slope[i] = power
