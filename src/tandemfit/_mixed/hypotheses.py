"""A hypothesis as a user states it, and its test."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_FORMULA_LENGTH, require_at_most
from tandemfit._mixed import anova
from tandemfit._mixed.contrasts import Results, f_test, t_tests
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._mixed.formula import Term, term_name, typed_term
from tandemfit._text import counted, listing, quoted


def test(model: FittedMixed, hypothesis: Any, level: float) -> Results:
    """A t test of one constraint, or an F test of several."""
    fixed, (rows, null, text) = model.fixed, _constraints(model, hypothesis)
    result = {"hypothesis": [text], **t_tests(fixed, rows[:1], level, null[:1]), "constraints": [1]}
    if len(rows) == 1:
        return result
    covariance = rows @ fixed.covariance @ rows.T
    error = np.sqrt(covariance.diagonal())
    sizes, axes = np.linalg.eigh(covariance / error / error[:, None])
    rank, gaps = int((sizes > 1e-10).sum()), (rows @ fixed.coef - null) / error @ axes
    if np.abs(gaps[:-rank]).max(initial=0) > 1e-4 * max(np.abs(gaps).max(), 1):
        raise TandemfitError(f"The constraints {quoted(text)} contradict one another.")
    if rank < len(rows):
        independent = np.linalg.eigh(covariance)[1][:, -rank:].T
        rows, null = independent @ rows, independent @ null
    joint = dict(zip(("statistic", "df", "p_value"), f_test(fixed, rows, null), strict=True))
    known = joint | {"hypothesis": text, "constraints": rank}
    return {name: [known.get(name, np.nan)] for name in result}


def named_term(model: FittedMixed, text: str) -> Term | None:
    """The fixed term that text names, in any order, and with feed standing for C(feed, Sum)."""

    def plain(variable: Variable) -> str:
        return variable.labelled_column or variable.name

    terms, typed = [term for term in model.formula.fixed if term], typed_term(text) or ()
    exact = [term for term in terms if term_name(term) == text.strip() or {*term} == {*typed}]
    alike = [term for term in terms if sorted(map(plain, term)) == sorted(v.name for v in typed)]
    return next(iter(exact or alike), None)


def _term_rows(model: FittedMixed, term: Term) -> Floats:
    """A single row is scaled to estimate the term's effect, averaged over what contains it."""
    rows, names = anova.hypotheses(model, [term])[term], model.names()
    if not len(rows):
        raise TandemfitError(
            f"{quoted(term_name(term))} is redundant, or other terms repeat it, so it has no test "
            "of its own. Compare the models with and without them."
        )
    own = [names.index(name) for name in model.columns[term_name(term)] if name in names]
    return rows / max(rows[0, own], key=abs, default=1) if len(rows) == 1 else rows


def _constraints(model: FittedMixed, hypothesis: Any) -> tuple[Floats, Floats, str]:
    """L and c of Lβ = c, and the hypothesis in words."""
    names = model.names()
    if isinstance(hypothesis, str):
        hypothesis = [hypothesis]
    if (
        isinstance(hypothesis, Sequence)
        and hypothesis
        and all(isinstance(h, str) for h in hypothesis)
    ):
        parts = [_written(model, text) for text in hypothesis]
        rows, null = (np.concatenate(each) for each in zip(*parts, strict=True))
        text = ", ".join(hypothesis)
    else:
        if isinstance(hypothesis, Mapping):
            if unknown := [name for name in hypothesis if name not in names]:
                raise _unknown(model, str(unknown[0]))
            hypothesis = [hypothesis.get(name, 0) for name in names]
        try:
            rows = np.array(hypothesis, float, ndmin=2)
        except (TypeError, ValueError):
            rows = np.zeros((0, 0))
        if rows.shape[1:] != (len(names),) or not len(rows):
            raise TandemfitError(
                f"A hypothesis is a term, an equation such as '{names[-1]} = 0', a list of these, "
                f"or weights for the {counted(len(names), 'effect')}, by name or in order."
            )
        null = np.zeros(len(rows))
        sums = (" ".join(f"{w:+g} {n}" for w, n in zip(r, names, strict=True) if w) for r in rows)
        text = ", ".join(f"{own.removeprefix('+')} = 0" for own in sums)
    if not (np.isfinite(rows).all() and np.isfinite(null).all() and rows.any(axis=1).all()):
        raise TandemfitError(f"Each constraint of {quoted(text)} needs finite weights, not all 0.")
    return rows, null, text


def _written(model: FittedMixed, text: str) -> tuple[Floats, Floats]:
    """A term's name, or linear equations in the effects. formulaic sees only placeholders."""
    from formulaic.errors import FormulaicError
    from formulaic.utils.constraints import LinearConstraints

    require_at_most(len(text), MAX_FORMULA_LENGTH, "characters in a hypothesis")
    names, redundant = model.names(), model.names(kept=False)
    if term := named_term(model, text):
        return (rows := _term_rows(model, term)), np.zeros(len(rows))
    known = "|".join(map(re.escape, sorted([*names, *redundant], key=len, reverse=True)))
    number = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"

    def hide(found: re.Match[str]) -> str:
        if found["name"] in names:
            return f" b{names.index(found['name'])} "
        if found["number"]:
            return f" {np.format_float_positional(float(found[0]))} "
        raise _unknown(model, found[0])

    words = rf"`?(?P<name>{known})`?(?![\w.:\[])|(?P<number>{number})|[^-+*/=,()\s]+"
    masked = re.sub(words, hide, text).replace("==", "=")
    try:
        # A constraint that starts with a sign must not merge with the operator before it.
        masked = re.sub(r"([=,])\s*([-+])", r"\1 0 \2", masked)
        found = LinearConstraints.from_spec(masked, [f"b{i}" for i in range(len(names))])
        if not len(found.constraint_values):
            raise ValueError("empty")
    except (FormulaicError, ArithmeticError, RuntimeError, ValueError, KeyError, TypeError):
        raise TandemfitError(
            f"The hypothesis {quoted(text)} is not a linear equation in the effects, such as "
            f"'2 * {names[-1]} = 1'."
        ) from None
    return np.asarray(found.constraint_matrix, float), np.asarray(found.constraint_values, float)


def _unknown(model: FittedMixed, name: str) -> TandemfitError:
    if name in model.names(kept=False):
        return TandemfitError(f"{quoted(name)} is redundant, so it has no effect to test.")
    return TandemfitError(
        f"There is no effect {quoted(name)}. The effects are {listing(model.names(), 12)}, and "
        f"the terms {listing(model.columns, 12)}."
    )
