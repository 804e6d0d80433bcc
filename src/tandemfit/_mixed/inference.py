"""Tables and tests of a fitted model. Each is a dictionary of columns."""

import re
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError, notify
from tandemfit._levels import checked_level
from tandemfit._limits import MAX_FORMULA_LENGTH, require_at_most
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._text import counted, listing, quoted

Results = dict[str, Any]


def effects(model: FittedMixed, level: float) -> Results:
    names = model.names()
    return {"term": names, **_contrasts(model, np.eye(len(names)), 0, level)}


def _contrasts(model: FittedMixed, rows: Floats, null: Floats | float, level: float) -> Results:
    from scipy import special

    estimate, (variance, df) = rows @ model.fixed.coef, _satterthwaite(model, rows)
    error = np.sqrt(variance)
    statistic = (estimate - null) / error
    half = error * special.stdtrit(df, 0.5 + checked_level(level) / 200)
    return {
        **{"estimate": estimate, "std_error": error, "df": df, "statistic": statistic},
        "p_value": 2 * special.stdtr(df, -np.abs(statistic)),
        **{"lower": estimate - half, "upper": estimate + half},
    }


def _satterthwaite(model: FittedMixed, rows: Floats) -> tuple[Floats, Floats]:
    """Each contrast's variance v, and the degrees of freedom 2v² / var(v).

    The noise variance, measured from its best value given the other variances, is independent of
    them, and adds 2v²/ν.
    """
    variance = ((rows @ model.fixed.covariance) * rows).sum(axis=1)
    shifts = ((rows @ model.fixed.wobble) * rows).sum(axis=2) / variance
    with np.errstate(divide="ignore"):
        return variance, 1 / ((shifts**2).sum(axis=0) / 2 + 1 / model.freedom)


def variance_components(model: FittedMixed) -> Results:
    """For each grouping its variances, then its covariances; last, the noise."""
    rows: list[tuple[Any, ...]] = []
    nan = np.nan
    for grouping in model.groupings:
        covariance, spread = grouping.covariance, np.sqrt(grouping.covariance.diagonal())
        share, start, pairs = grouping.mean_variance / model.total_variance, 0, []
        for names in model.block_names(grouping):
            own = list(enumerate(names, start))
            for i, name in own:
                figures = covariance[i, i], spread[i], nan, nan if i else share
                rows.append((grouping.name, name, None, *figures))
            for (i, one), (j, other) in combinations(own, 2):
                size = spread[i] * spread[j]
                correlation = np.clip(covariance[i, j] / size, -1, 1) if size else nan
                pairs.append((grouping.name, one, other, covariance[i, j], nan, correlation, nan))
            start += len(names)
        rows += pairs
    if model.settings.family == "gaussian":
        rows.append(("Residual", None, None, model.noise_var, model.noise_var**0.5, nan, nan))
    columns = "group", "term", "other", "variance", "std_dev", "correlation", "icc"
    return {name: [row[place] for row in rows] for place, name in enumerate(columns)}


def level_effects(model: FittedMixed) -> Results:
    names = "column", "level", "term", "estimate", "std_error", "rows"
    table: dict[str, list[Any]] = {name: [] for name in names}
    for grouping in model.groupings:
        terms = [name for block in model.block_names(grouping) for name in block]
        for place, term in enumerate(terms):
            own = grouping.labels.values, grouping.effects[:, place], grouping.errors[:, place]
            levels, estimates, errors, rows = (each.tolist() for each in (*own, grouping.rows))
            same = [grouping.name] * len(rows), levels, [term] * len(rows)
            for name, values in zip(names, (*same, estimates, errors, rows), strict=True):
                table[name] += values
    return table


def test(model: FittedMixed, hypothesis: Any, level: float) -> Results:
    """A t test of one constraint, or an F test of several, with Fai and Cornelius's freedom."""
    from scipy import special

    rows, null, text = _constraints(model, hypothesis)
    result = {"hypothesis": [text], **_contrasts(model, rows[:1], null[:1], level)}
    if len(rows) == 1:
        return result | {"constraints": [1]}
    covariance = rows @ model.fixed.covariance @ rows.T
    spread = np.sqrt(covariance.diagonal())
    sizes, axes = np.linalg.eigh(covariance / spread / spread[:, None])
    rank, gaps = int((sizes > 1e-10).sum()), (rows @ model.fixed.coef - null) / spread @ axes
    if np.abs(gaps[:-rank]).max(initial=0) > 1e-4 * max(np.abs(gaps).max(), 1):
        raise TandemfitError(f"The constraints {quoted(text)} contradict one another.")
    statistic = (gaps[-rank:] ** 2 / sizes[-rank:]).mean()
    if model.freedom == np.inf:
        df, p_value = np.inf, special.chdtrc(rank, rank * statistic)
    else:
        # The F whose mean is that of the independent contrasts' squared t.
        each = _satterthwaite(model, np.linalg.eigh(covariance)[1][:, -rank:].T @ rows)[1]
        df = 2 + rank / (1 / (each - 2)).sum() if each.min() > 2 else min(each.max(), 2)
        p_value = special.fdtrc(rank, df, statistic)
    joint = {"df": df, "statistic": statistic, "p_value": p_value, "constraints": rank}
    return {name: [joint.get(name, np.nan)] for name in [*result, "constraints"]} | {
        "hypothesis": [text]
    }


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
    if own := [names.index(name) for name in model.columns.get(text.strip(), ()) if name in names]:
        return np.eye(len(names))[own], np.zeros(len(own))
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
        f"There is no effect {quoted(name)}. There are {listing(model.names(), 12)}."
    )


def compare(larger: FittedMixed, smaller: FittedMixed) -> Results:
    """The likelihood-ratio test, by maximum likelihood whatever the models were fitted by."""
    from scipy import special

    if larger.n_parameters < smaller.n_parameters:
        larger, smaller = smaller, larger
    _require_comparable(larger, smaller)
    small, large = smaller.maximum_likelihood(), larger.maximum_likelihood()
    df, statistic = larger.n_parameters - smaller.n_parameters, 2 * (large - small)
    extra = _columns(smaller) - _columns(larger)
    if extra or statistic < -1e-3:
        reason = f"only it uses {listing(sorted(extra))}" if extra else "it fits better"
        notify(
            f"The smaller model may not be a special case of the larger: {reason}. If it is not, "
            "the p-value means nothing; compare their AIC."
        )
    statistic = max(statistic, 0.0)
    return {
        **{"statistic": [statistic], "df": [df], "p_value": [special.chdtrc(df, statistic)]},
        **{"log_likelihood": [large], "log_likelihood_smaller": [small]},
        "aic": [2 * (larger.n_parameters - large)],
        "aic_smaller": [2 * (smaller.n_parameters - small)],
    }


def _require_comparable(larger: FittedMixed, smaller: FittedMixed) -> None:
    one, other = larger.settings, smaller.settings
    if larger.n_rows != smaller.n_rows:
        raise TandemfitError(
            f"The models were fitted to {larger.n_rows:,} and {smaller.n_rows:,} rows. Fit both to "
            "the rows that are complete for both."
        )
    if larger.digest != smaller.digest:
        raise TandemfitError(
            "The models have different responses or weights, so cannot be compared."
        )
    if (one.family, other.family) != (
        "negative_binomial",
        "poisson",
    ) and one.family != other.family:
        raise TandemfitError(f"A {other.family} model is not a special case of a {one.family} one.")
    if larger.groupings and smaller.groupings and one.quadrature != other.quadrature:
        raise TandemfitError("The models differ in their quadrature. Fit both with the same.")
    if larger.n_parameters == smaller.n_parameters:
        raise TandemfitError(
            f"Both models have {larger.n_parameters} parameters, so neither is a special case of "
            "the other. Compare the AIC of fits with reml=False."
        )


def _columns(model: FittedMixed) -> set[str]:
    formula = model.formula
    return {name for v in formula.variables() + formula.groupings() for name, _ in v.uses()}
