"""Estimated marginal means and their pairwise differences, as emmeans defines them.

A mean is the linear predictor without random effects, averaged with equal weights over a grid: all
the levels of the other factors, and each covariate at its mean. A term depends on few columns, so
each is averaged over a small grid of its own.
"""

import ast
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.table import as_columns
from tandemfit._columns.vectors import code_values
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError, notify
from tandemfit._levels import checked_level
from tandemfit._limits import require_at_most, require_memory
from tandemfit._mixed.contrasts import FIGURES, Results, ratios, t_tests
from tandemfit._mixed.design import Parts
from tandemfit._mixed.evaluation import Evaluator
from tandemfit._mixed.expressions import Variable, columns_read
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._mixed.formula import Term, typed_term
from tandemfit._mixed.prediction import coded_values, flag_extrapolation
from tandemfit._mixed.tukey import tukey_p, tukey_point
from tandemfit._text import counted, format_value, listing, match_name, quoted

Names = str | Sequence[str] | None
At = Mapping[str, Any] | None
_MAX_PAIRS = 50_000
# The functions of a response that are undone, by the logarithm of their base.
_LOGARITHMS = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}


@dataclass(frozen=True)
class Scale:
    """From the linear predictor to the response."""

    back: Callable[[Floats], Floats]
    slope: Callable[[Floats], Floats]
    name: str
    log_base: float = 0.0
    """If a difference, times this, is the logarithm of a ratio."""

    @classmethod
    def of(cls, model: FittedMixed) -> "Scale":
        family, response = model.family, model.formula.response[0]
        if not model.is_gaussian:
            return cls(family.inverse_link, family.slope, response.name, 1.0)
        for function in ("sqrt", *_LOGARITHMS):
            if inside := response.bare().inside(function, 1):
                return cls._undoing(function, inside[0])
        return cls(family.inverse_link, family.slope, response.name)

    @classmethod
    def _undoing(cls, function: str, inner: Variable) -> "Scale":
        added, name = float(function == "log1p"), inner.name
        match inner.tree:
            case ast.BinOp(left, ast.Add(), ast.Constant(int() | float() as constant)):
                added, name = added + constant, ast.unparse(left).strip("`")
        if function == "sqrt":
            return cls(
                lambda x: np.maximum(x, 0) ** 2 - added, lambda x: 2 * np.maximum(x, 0), name
            )
        base = _LOGARITHMS[function]
        return cls(
            lambda x: np.exp(base * x) - added,
            lambda x: base * np.exp(base * x),
            name,
            0 if added else base,
        )


@dataclass(frozen=True)
class Grid:
    """The cells that have a mean: every combination of some columns' values, the first fastest."""

    model: FittedMixed
    values: Mapping[str, NDArray[Any]]
    """Of every column that the fixed terms and ``offsets`` read."""
    factors: list[str]
    by: list[str]
    offsets: list[Variable]
    """Those that are computed from ``values``. Any other is at its own mean, as in emmeans."""

    @classmethod
    def of(cls, model: FittedMixed, factors: Names, by: Names, at: At) -> "Grid":
        if not isinstance(at, Mapping | None):
            raise TandemfitError("at must be a dictionary, such as {'week': [0, 6]}.")
        variables, inputs = model.formula.variables(random=False), model.inputs
        read = columns_read([*variables, *model.formula.offsets])
        known = {name: np.array(inputs.typical.get(name, [])) for name in read}
        labelled = set[str]()
        for variable, coding in model.encoder.codings.items():
            if (name := variable.labelled_column or "") in known and name not in labelled:
                known[name] = coding.labels.values[coding.order]
                labelled.add(name)
            elif not name and variable.makes_factor and variable in variables:
                raise TandemfitError(
                    f"Means cannot average over the levels of {quoted(variable.name)}, which are "
                    "computed. Make it a column of the data."
                )
        factors, by = (_columns(own, known) for own in (factors, by))
        if not factors or len({*factors, *by}) < len(factors) + len(by):
            raise TandemfitError("Means need at least one factor, and none may be named twice.")
        chosen = {_column(key, known): given for key, given in (at or {}).items()}
        for name, given in chosen.items():
            are_labels = name in labelled or known[name].dtype.kind == "U"
            known[name] = _chosen(name, given, known[name] if are_labels else None)
        offsets = [
            variable
            for variable in model.formula.offsets
            if variable.name not in inputs.offsets
            or {*factors, *by, *chosen} & {*columns_read([variable])}
        ]
        known = {name: known[name] for name in columns_read([*variables, *offsets])}
        if lacking := [name for name, own in known.items() if not len(own)]:
            raise TandemfitError(
                f"This model's file is from an earlier release, and lacks the mean of "
                f"{listing(lacking)}. Give values with at= (--at in commands), or fit it again."
            )
        return cls(model, known, factors, by, offsets)

    @property
    def shown(self) -> list[str]:
        return [*self.factors, *self.by]

    def size(self, names: Iterable[str]) -> int:
        return math.prod(len(self.values[name]) for name in names)

    def cells(self, names: Sequence[str]) -> dict[str, NDArray[Any]]:
        sizes = [len(self.values[name]) for name in names]
        places = np.indices(sizes[::-1]).reshape(len(names), self.size(names))[::-1]
        return {name: self.values[name][own] for name, own in zip(names, places, strict=True)}

    def rows(self) -> tuple[Floats, Floats]:
        """Each cell's mean row of the design, and its mean offset."""
        model, n = self.model, self.size(self.shown)
        terms, encoder = model.formula.fixed, model.encoder
        require_memory(40 * n * encoder.width(terms), f"a table of {n:,} means")
        flag_extrapolation(model, {k: v for k, v in self.values.items() if v.dtype.kind == "f"})

        def averaged(term: Term, columns: Callable[[Evaluator], Floats]) -> Floats:
            names = list(dict.fromkeys([*self.shown, *columns_read(term)]))
            found = columns(Evaluator(as_columns(self.cells(names)), dict(model.inputs.memory)))
            return found.reshape(-1, self.size(names) // n, n).mean(axis=1)

        def block(parts: Parts, evaluator: Evaluator) -> Floats:
            values = coded_values(encoder, evaluator, [variable for variable, _ in parts])[0]
            return encoder.block(parts, values, len(evaluator.columns))

        each = zip(terms, encoder.parts(terms), strict=True)
        blocks = [averaged(term, partial(block, parts)) for term, parts in each]
        offset: Floats = np.zeros(n)
        for variable in model.formula.offsets:
            if variable in self.offsets:
                offset += averaged((variable,), partial(Evaluator.column, variable=variable))[0]
            else:
                offset += model.inputs.offsets[variable.name]
        return np.concatenate(blocks).T, offset

    def note(self) -> str:
        """What the means are averaged over, and where they are taken."""
        others = {name: own for name, own in self.values.items() if name not in self.shown}
        over = [name for name, own in others.items() if len(own) > 1]
        at = [
            f"{name} = {format_value(own.tolist()[0])}"
            for name, own in others.items()
            if len(own) == 1
        ]
        offsets = (v.name for v in self.model.formula.offsets if v not in self.offsets)
        at += [f"the mean of the offset {name}" for name in offsets]
        parts = [f"Averaged over {', '.join(over)}."] * bool(over)
        return " ".join([*parts, *[f"At {', '.join(at)}."] * bool(at)])


def means(grid: Grid, level: float) -> Results:
    """The interval is the linear predictor's, transformed. The error is by the delta method."""
    found, scale = _tests(grid.model, *grid.rows(), level, "mean"), Scale.of(grid.model)
    return _beside(
        grid.cells(grid.shown),
        {
            "estimate": scale.back(found["estimate"]),
            "std_error": scale.slope(found["estimate"]) * found["std_error"],
            "df": found["df"],
            **{name: scale.back(found[name]) for name in ("lower", "upper")},
        },
    )


def pairs(grid: Grid, adjust: str | None, level: float) -> Results:
    """On the scale of the link. Each cell of ``by`` is a family of comparisons of its own."""
    if adjust not in ("tukey", "holm", None):
        raise TandemfitError(f"adjust must be 'tukey', 'holm' or None, not {adjust!r}.")
    if (k := grid.size(grid.factors)) < 2:
        raise TandemfitError(
            f"{listing(grid.factors)} has one value here, so there is nothing to compare. Give a "
            f"covariate's values with at= (in commands, --at {grid.factors[0]}=1,2)."
        )
    families = grid.size(grid.by)
    require_at_most(families * math.comb(k, 2), _MAX_PAIRS, "pairs", "Choose levels with at=.")
    first, second = np.array(list(combinations(range(k), 2))).T
    stacks = [own.reshape(families, k, -1) for own in grid.rows()]
    x, offset = ((own[:, first] - own[:, second]).reshape(-1, own.shape[2]) for own in stacks)
    found = _tests(grid.model, x, offset[:, 0], level, "comparison")
    if adjust and k > 2:
        found |= _adjusted(found, adjust, k, level)
    cells = [map(as_text, own.tolist()) for own in grid.cells(grid.factors).values()]
    labels = [" ".join(cell) for cell in zip(*cells, strict=True)]
    names = [f"{labels[a]} - {labels[b]}" for a, b in zip(first, second, strict=True)]
    leading = ["estimate", "std_error", "df", "p_value"]
    table = {"contrast": names * families} | dict.fromkeys(leading) | found
    by = {name: np.repeat(own, len(names)) for name, own in grid.cells(grid.by).items()}
    return _beside(by, table | ratios(found, Scale.of(grid.model).log_base))


def _adjusted(found: Results, adjust: str, k: int, level: float) -> Results:
    """For families of k means. Holm's method has no intervals of its own, and gets Bonferroni's."""
    from scipy import special

    p, df, miss = found["p_value"], found["df"], 1 - checked_level(level) / 100
    if adjust == "tukey":
        point = tukey_point(miss, k, np.nan_to_num(df, nan=np.fmax.reduce(df, initial=1)))
        p = tukey_p(found["statistic"], k, df)
    else:
        p = p.reshape(-1, math.comb(k, 2)).copy()
        order, count = np.argsort(p), np.isfinite(p).sum(axis=1, keepdims=True)
        steps = np.take_along_axis(p, order, 1) * (count - np.arange(p.shape[1]))
        np.put_along_axis(p, order, np.minimum(np.maximum.accumulate(steps, axis=1), 1), 1)
        point = -special.stdtrit(df, miss / (2 * np.maximum(count, 1).repeat(p.shape[1])))
    estimate, half = found["estimate"], point * found["std_error"]
    return {"p_value": p.ravel(), "lower": estimate - half, "upper": estimate + half}


def _tests(model: FittedMixed, x: Floats, offset: Floats, level: float, noun: str) -> Results:
    with np.errstate(invalid="ignore", divide="ignore"):
        found = t_tests(model.fixed, model.fixed.weights(x), level, -offset)
    known = model.fixed.estimable(x)
    if not known.all():
        notify(
            f"No estimate for {counted(int((~known).sum()), noun)} that would need the effect of "
            f"{listing(model.names(kept=False), last='or')}, as when a cell has no rows."
        )
    found |= {name: found[name] + offset for name in ("estimate", "lower", "upper")}
    return {name: np.where(known, column, np.nan) for name, column in found.items()}


def _beside(cells: Results, figures: Results) -> Results:
    """A factor that has a figure's name gives way."""
    taken = {*FIGURES, "contrast"}
    return {f"{name}_" if name in taken else name: own for name, own in cells.items()} | figures


def _columns(names: Names, known: Mapping[str, Any]) -> list[str]:
    """Text may be a term of the formula, such as arm:C(visit)."""
    found = []
    for name in _listed(() if names is None else names):
        term = () if name in known else typed_term(str(name)) or ()
        plain = [variable.labelled_column or variable.name for variable in term] or [name]
        found += [_column(own, known) for own in plain]
    return found


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def _column(name: object, known: Mapping[str, Any]) -> str:
    if (found := match_name(str(name), list(known))) is None:
        there = f"They are {listing(known, 12)}." if known else "It has none."
        raise TandemfitError(f"{quoted(name)} is not a column of the model's fixed terms. {there}")
    return found


def _chosen(name: str, given: Any, levels: NDArray[Any] | None) -> NDArray[Any]:
    chosen = _listed(given)
    if levels is not None:
        labels, codes = Labels.of([code_values(levels)], len(levels))
        if chosen and (places := labels.codes(chosen)).min() >= 0:
            return levels[np.argsort(codes)[places]]
        rule = f"among its levels, {listing(levels.tolist(), 12)}"
    else:
        with suppress(TypeError, ValueError):
            numbers = np.array(chosen, float)
            if chosen and numbers.ndim == 1 and np.isfinite(numbers).all():
                return numbers
        rule = "numbers"
    raise TandemfitError(f"The values of {quoted(name)} must be {rule}, not {given!r:.60}.")
