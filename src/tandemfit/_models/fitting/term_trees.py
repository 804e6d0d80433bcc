"""Add a group's curves to its predictions, and grow trees on the held-out ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._models.fitted.terms import Curves, Intercepts, tree_features
from tandemfit._models.fitting.term_design import (
    counts_of,
)
from tandemfit._models.fitting.term_group import TermGroup
from tandemfit._terms.boosting import MANY_ROWS, Seen, grow
from tandemfit._terms.joint import Joint


def add_curves(
    group: TermGroup, held: Floats, final: Floats, intercepts: Intercepts | None
) -> Curves:
    """Add curves and trees to the ``held``-out and ``final`` predictions (n, q), in place."""
    rows, basis, count = group.rows, group.terms.basis, counts_of(group.rows)
    assert basis is not None and rows.fold is not None
    sizes = [group.count[rows.task]]
    sizes += intercepts.of_rows(intercepts.rows, rows.level) if intercepts else []
    # A held-out row stands for a new one, which is not among its task's rows.
    others, split = [own - count for own in sizes], np.zeros(len(rows), np.intp)
    for i, own in enumerate(group.holds, 1):
        split[own] = i
    fold, blend = np.where(split > 0, rows.fold, -1), len(basis.features) == rows.x.shape[1]
    corrupt = np.where(group.weights.weight < 1e-3, group.weights.weight, 1)
    weight = count * group.row_weight * corrupt[rows.task]
    trees, added = [], np.zeros_like(held)
    for j, fits in enumerate(group.fits):
        without = _seen(group, fits, held[:, j], split, others)
        last = _seen(group, fits[:1], final[:, j], 0 * split, sizes)
        held[:, j], final[:, j] = without.closed, last.closed
        grown = grow(without, last, rows.y[:, j], weight, fold, blend=blend)
        trees.append(grown.trees if grown else None)
        if grown is not None:
            error, mass = rows.y[:, j] - without.closed, weight * grown.scored
            kept = np.sqrt(mass @ np.square(error - grown.held_out) / (mass @ np.square(error)))
            # Rows that the trees were not tried on are taken to gain as the others did.
            held[:, j] += np.where(grown.scored, grown.held_out, error * (1 - kept))
            added[:, j] = grown.fitted
    final += added
    curves = group.terms.curves(group.of_split(0), group.count, added)
    return replace(curves, trees=tuple(trees), trees_see_prediction=len(rows) >= MANY_ROWS)


def _seen(
    group: TermGroup, fits: list[Joint], before: Floats, split: Ints, sizes: Sequence[Floats]
) -> Seen:
    """Each row under the fit of its ``split`` (n,), whose lines and levels sum to ``before``."""
    rows, design, basis = group.rows, group.terms.design, group.terms.basis
    assert basis is not None
    size, every = design.lines.shape[1], np.arange(len(rows))
    shared = np.stack([fit.shared for fit in fits], axis=1)
    line, curve = design.lines @ shared[:size], design.curves @ shared[size:]
    own = np.stack([fit.own[:, size:] for fit in fits])[split, rows.task]
    closed = (
        before + curve[every, split] + np.einsum("no,no->n", design.curves[:, : basis.n_own], own)
    )
    common, full = (line + curve)[every, split], len(rows) >= MANY_ROWS
    return Seen(tree_features(rows.x, basis, closed, common, sizes, full), closed)
