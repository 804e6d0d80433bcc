"""Type III tests of a formula's terms, which do not depend on how labels are coded.

Give every term a column for each combination of its levels, so that nothing is a reference. One
term *contains* another if it has the other's variables and further labelled ones. The hypothesis of
a term is made of the estimable functions of those columns' coefficients that involve only it and
the terms that contain it, and that are orthogonal to those which involve only the latter. With no
empty cell it says that the term's unweighted marginal means are equal.

The full columns are the same combinations of the model's at any rows, so a few made-up rows find
them, and no data are needed.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._limits import require_memory
from tandemfit._mixed.contrasts import Results, f_test
from tandemfit._mixed.design import Encoder, Parts, Values
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._mixed.formula import Term, term_name

_ROUNDING = 1e-8


def anova(model: FittedMixed) -> Results:
    """A term that the others wholly repeat has 0 degrees of freedom, and no test."""
    found = hypotheses(model, [term for term in model.formula.fixed if term])
    tests = [f_test(model.fixed, own) if len(own) else (np.nan,) * 3 for own in found.values()]
    statistic, df, p_value = np.reshape(tests, (-1, 3)).T
    return {
        **{"term": list(map(term_name, found)), "df": list(map(len, found.values()))},
        **{"df_residual": df, "statistic": statistic, "p_value": p_value},
    }


def at_zero(model: FittedMixed, term: Term) -> str:
    """Where the term is tested, if it interacts with covariates: 'week is 0'."""
    wider = [other for other in model.formula.fixed if set(other) > set(term)]
    found = (v for other in wider for v in other if v not in (*term, *model.encoder.codings))
    return " and ".join(f"{variable.name} is 0" for variable in dict.fromkeys(found))


def hypotheses(model: FittedMixed, tested: Sequence[Term]) -> dict[Term, Floats]:
    """For each term, (df, p) weights for the effects."""
    terms, encoder, fixed = model.formula.fixed, model.encoder, model.fixed
    spanned = np.zeros((len(fixed.aliases), len(fixed.kept)))
    spanned[:, fixed.kept], spanned[:, ~fixed.kept] = np.eye(len(spanned)), fixed.aliases
    combinations, owner = _full_columns(encoder, terms)
    functions = spanned @ combinations
    functions[np.abs(functions) < _ROUNDING * (np.abs(spanned) @ np.abs(combinations))] = 0
    scaled = functions / np.maximum(np.linalg.norm(functions, axis=0), 1e-300)

    found, parts = {}, list(encoder.parts(terms))
    for term in tested:
        place = terms.index(term)
        within = [{*term} <= {*other} <= {*term, *encoder.codings} for other in terms]
        allowed = _split(scaled[:, ~np.array(within)[owner]])[1]
        own, wider = (part @ allowed for part in _split(allowed @ scaled[:, owner == place]))
        own -= np.linalg.lstsq((wider @ functions).T, (own @ functions).T)[0].T @ wider
        # F is the same for any basis, but its degrees of freedom are not quite. This is lmerTest's:
        # differences from each variable's first level.
        differences = own @ functions[:, owner == place][:, _not_first(encoder, parts[place])]
        axes, sizes, turn = np.linalg.svd(differences, full_matrices=False)
        turn = turn if len(turn) == turn.shape[1] else np.eye(len(turn))
        found[term] = rows = fixed.weights(turn.T @ (axes / sizes).T @ own @ spanned)
        if sum(map(bool, terms)) == 1 and model.is_gaussian and len(rows) > 1:
            found[term] = _sequential(rows, fixed.leverage)
    return found


def _sequential(rows: Floats, leverage: Floats) -> Floats:
    """lmerTest's basis for a formula's only term: rows that least squares leaves uncorrelated."""
    lower = np.linalg.cholesky((rows @ leverage @ rows.T)[::-1, ::-1])
    return np.linalg.solve(lower / lower.diagonal(), rows[::-1])[::-1]


def _full_columns(encoder: Encoder, terms: Sequence[Term]) -> tuple[Floats, Ints]:
    """(P, ·) the full columns in terms of the model's, and the place of each one's term."""
    values, n = _made_up_rows(encoder, terms)
    blocks = [encoder.block([(v, True) for v in term], values, n) for term in terms]
    x, full = encoder.matrix(terms, values, n), np.concatenate(blocks).T
    combinations = np.linalg.lstsq(x, full)[0]
    # R's rules leave some levels' slopes out of a formula such as x:z + x:a.
    absent = np.abs(x @ combinations - full).max(axis=0) > _ROUNDING
    combinations[absent | (np.abs(combinations) < _ROUNDING)] = 0
    return combinations, np.repeat(np.arange(len(terms)), list(map(len, blocks)))


def _made_up_rows(encoder: Encoder, terms: Sequence[Term]) -> tuple[Values, int]:
    """Each term's every combination of levels, and of zero and unit vectors for its numbers."""
    choices: dict[Variable, Floats | Ints] = {}
    for variable in dict.fromkeys(variable for term in terms for variable in term):
        coding, width = encoder.codings.get(variable), len(variable.column_names())
        choices[variable] = coding.order if coding else np.eye(width + 1, width, -1)
    count = sum(float(np.prod([len(choices[v]) for v in term], dtype=float)) for term in terms)
    require_memory(8 * count * (len(choices) + 2 * encoder.width(terms)), "the table of terms")
    ranges = ([range(len(own) if v in term else 1) for v, own in choices.items()] for term in terms)
    points = np.array(sorted({point for each in ranges for point in product(*each)}), np.intp)
    return {v: own[points[:, i]] for i, (v, own) in enumerate(choices.items())}, len(points)


def _split(columns: Floats) -> tuple[Floats, Floats]:
    """Orthonormal rows that span the columns, and the rows that are orthogonal to them."""
    axes, sizes, _ = np.linalg.svd(columns, full_matrices=len(columns) > columns.shape[1])
    rank = int((sizes > _ROUNDING).sum())
    return axes.T[:rank], axes.T[rank:]


def _not_first(encoder: Encoder, parts: Parts) -> Bools:
    """Which of a term's full columns it would have if each first level were the reference."""
    masks = [
        np.arange(len(coding.order)) >= (not full)
        if (coding := encoder.codings.get(variable))
        else np.ones(len(variable.column_names()), bool)
        for variable, full in parts
    ]
    return reduce(np.kron, masks[::-1])
