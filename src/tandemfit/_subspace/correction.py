"""Step 2: β = argmin ½‖targets − R b‖² + threshold ‖b − centre‖, with the norm not squared."""

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._subspace.tasks import TINY, Tasks


def correct(tasks: Tasks, centres: Floats, slack: Floats) -> Floats:
    """The ridge fits (U, p) around ``centres`` with penalty 1/``slack``.

    These are all of step 2's solutions: the one with a given slack belongs to the threshold
    ‖β − centre‖/slack, and slack 0 stays at the centre.
    """
    errors = tasks.targets - tasks.fitted(centres)
    gain = tasks.observed * slack[:, None] / (1 + slack[:, None] * tasks.eigen)
    return centres + tasks.back(errors * gain)


def slack_at(tasks: Tasks, centres: Floats, threshold: Floats) -> Floats:
    """The slack (U,) at which the loss's gradient has length ``threshold``, or 0 if it is less.

    With g the gradient at the centre and w the eigenvalues, the gradient at slack t is
    g/(1 + t w). The reciprocal of its length is concave in t, so Newton's method climbs from 0
    to the root without overshooting (the trust-region equation of Moré and Sorensen).
    """
    if np.isinf(threshold).all():
        return np.zeros(len(tasks))
    squares = tasks.eigen * np.square(tasks.targets - tasks.fitted(centres))
    threshold = np.maximum(threshold, 1e-15 * np.sqrt(squares.sum(axis=1)) + TINY)
    slack = np.zeros(len(tasks))
    for _ in range(100):
        damping = 1 / (1 + slack[:, None] * tasks.eigen)
        left = squares * np.square(damping)
        total = left.sum(axis=1)
        excess = np.maximum(np.sqrt(total) / threshold - 1, 0)
        if excess.max() < 1e-13:
            break
        slack += excess * total / (np.vecdot(left, tasks.eigen * damping) + TINY)
    return slack
