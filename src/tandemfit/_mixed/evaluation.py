"""The values of a formula's variables in a table's rows."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tandemfit._columns.labels import Labels, as_text
from tandemfit._columns.missing_codes import blanked
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import Coded, code_values
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._errors import TandemfitError
from tandemfit._mixed import curves
from tandemfit._mixed.expressions import Memory, Variable, column_name, label_test, operation
from tandemfit._mixed.functions import CURVES, ELEMENTWISE, arguments, function_name
from tandemfit._text import listing, quoted


@dataclass(frozen=True)
class Factor:
    """A variable of labels, and how to compare them. A level may be given as a ``Position``."""

    coded: Coded
    column: str | None = None
    declared: Sequence[Any] = ()
    """The order that the column's type gives its labels, if any."""
    levels: tuple[object, ...] = ()
    """Their order, if the formula states it."""
    first: tuple[object, ...] = ()
    """Levels that are moved to the front, in turn."""
    reference: object = None
    summed: bool = False
    """Whether its effects sum to zero, instead of being measured from a reference level."""
    n: object = None
    """How many levels its contrasts were made for."""


@dataclass(frozen=True)
class Evaluator:
    """A missing cell gives NaN, or the code -1."""

    columns: Columns
    memory: Memory
    """Filled in where it lacks a call."""
    missing_codes: Callable[[str, Floats], list[float]] = field(default=lambda *_: [])
    """Given a column's name and its numbers, those that stand for a missing value."""
    read: dict[str, Floats] = field(default_factory=dict)
    """The columns that were taken as numbers."""

    def value(self, variable: Variable) -> Floats | Factor:
        """Labels for text and categories, or else (n, k) numbers."""
        if isinstance(variable.tree, ast.Name):
            column = self._find(variable.tree)
            if self.columns.holds(column) == "text" or self.columns.used_as(column) == "category":
                return self.factor(variable)
        return self.factor(variable) if variable.makes_factor else self.numbers(variable)

    def factor(self, variable: Variable) -> Factor:
        tree = variable.tree
        if isinstance(tree, ast.Name):
            column = self._find(tree)
            return Factor(self.columns.factor(column), column, self.columns.order(column))
        if not (isinstance(tree, ast.Call) and variable.makes_factor):
            return Factor(code_values(self.numbers(variable)[:, 0]))
        inner, options = arguments(tree)
        factor = self.factor(Variable(variable.name, variable.source, inner))
        options.pop("ordered", None)
        if "first" in options:
            options |= {"first": (*factor.first, options["first"]), "reference": None}
        if "levels" in options:
            options |= {"first": (), "coded": _only(factor.coded, options["levels"])}
        return replace(factor, **options)

    def is_truth(self, variable: Variable, values: Floats) -> bool:
        """Whether these, its numbers, stand for true and false."""
        if not isinstance(tree := variable.bare().tree, ast.Name):
            return isinstance(tree, ast.Compare | ast.BoolOp)
        if ((values < 0) | (values > 1) | (values % 1 > 0)).any():
            return False
        levels = self.columns.factor(self._find(tree)).levels.tolist()
        return all(isinstance(level, bool) for level in levels)

    def column(self, variable: Variable) -> Floats:
        """(n,) numbers."""
        variable.uses(numeric=True)
        return self._numbers(variable.tree)

    def numbers(self, variable: Variable) -> Floats:
        """(n, k)"""
        tree = variable.tree
        if not (isinstance(tree, ast.Call) and (name := function_name(tree)) in CURVES):
            return self._numbers(tree)[:, None]
        (inner, options), key = arguments(tree), ast.unparse(tree)
        x, degree = self._numbers(inner), options.get("degree", 1 if name == "poly" else 3)
        if options.get("raw"):
            with np.errstate(over="ignore"):
                powers = x[:, None] ** np.arange(1, degree + 1)
            self._require_finite(tree, powers[:, -1], ~np.isnan(x))
            return powers
        if name == "poly":
            if key not in self.memory:
                self.memory[key] = curves.learn_polynomials(_varied(key, x, degree), degree)
            return curves.polynomials(x, self.memory[key])
        if key not in self.memory:
            self.memory[key] = _knots(key, x, options)
        knots, intercept = self.memory[key], options.get("intercept", False)
        if name == "ns":
            return curves.natural_spline(x, knots, intercept)
        return curves.b_spline(x, knots, degree, intercept)

    def _find(self, node: ast.Name) -> str:
        return self.columns.find(column_name(node), "the formula")

    def _numbers(self, node: ast.expr) -> Floats:
        n = len(self.columns)
        if isinstance(node, ast.Constant):
            return np.full(n, float(str(node.value)))
        if isinstance(node, ast.Name):
            return self._column_numbers(node)
        if test := label_test(node):
            codes, levels = self.columns.factor(self._find(test[0]))
            matches = [(as_text(level) == test[1]) == test[2] for level in levels.tolist()]
            return np.array([*matches, np.nan])[codes]
        if isinstance(node, ast.Call):
            sides = [self._numbers(arguments(node)[0])]
            function = ELEMENTWISE.get(function_name(node)) or self._standardizer(node, sides[0])
        else:
            function, operands = operation(node)
            sides = [self._numbers(operand) for operand in operands]
        present = np.asarray(~np.isnan(sides).any(axis=0))
        with np.errstate(all="ignore"):
            result = np.where(present, function(*sides), np.nan)
        self._require_finite(node, result, present)
        return result

    def _column_numbers(self, node: ast.Name) -> Floats:
        if node.id in ("pi", "np.pi") and node.id not in self.columns.names:
            return np.full(len(self.columns), np.pi)
        if (name := self._find(node)) in self.read:
            return self.read[name]
        if self.columns.holds(name) in ("text", "category", "other"):
            raise TandemfitError(
                f"The formula needs numbers from column {quoted(name)}, which holds labels, "
                f"such as {listing(self.columns.factor(name).levels[:3].tolist())}."
            )
        if self.columns.holds(name) == "date":
            raise TandemfitError(
                f"Column {quoted(name)} holds dates, which have no unit. Use a column of days or "
                f"years since a start, or write C({node.id}) to take each date as a label."
            )
        values = np.asarray(self.columns.numbers(name), float)
        self._require_finite(node, values, ~np.isnan(values))
        if codes := self.missing_codes(column_name(node), values):
            values = blanked(values, codes)
        self.read[name] = values
        return values

    def _require_finite(self, node: ast.expr, values: Floats, present: Bools) -> None:
        if (bad := present & ~np.isfinite(values)).any():
            row = int(bad.argmax())
            fault = "undefined" if np.isnan(values[row]) else "infinite"
            raise TandemfitError(
                f"{quoted(ast.unparse(node))} is {fault} in {self.columns.where(row)}. "
                "Correct the row, or leave it out."
            )

    def _standardizer(self, node: ast.Call, x: Floats) -> Callable[[Floats], Floats]:
        if (key := ast.unparse(node)) not in self.memory:
            seen, options = _varied(key, x, 1), arguments(node)[1]
            mean = seen.mean() * options.get("center", True)
            scaled = options.get("scale", function_name(node) == "scale")
            size = np.linalg.norm(seen - mean) / np.sqrt(len(seen) - 1) if scaled else 1
            self.memory[key] = [float(mean), float(size)]
        mean, size = self.memory[key]
        return lambda values: (values - mean) / size


def _only(coded: Coded, levels: tuple[object, ...]) -> Coded:
    """With any other label missing, as in R."""
    labels, codes = Labels.of([coded], len(coded.codes))
    listed = np.isin(codes, labels.codes(levels))
    return coded._replace(codes=np.where(listed, coded.codes, -1))


def _knots(call: str, x: Floats, options: dict[str, Any]) -> list[float]:
    """The boundaries, and between them the knots that were given, or else quantiles of x."""
    seen = _varied(call, x, 1)
    low, high = sorted(options.get("Boundary.knots", (seen.min(), seen.max())))
    shares = np.linspace(0, 1, options["n_knots"] + 2)[1:-1]
    within = seen[(low <= seen) & (seen <= high)]
    inner = sorted(options.get("knots") or np.quantile(within if len(within) else low, shares))
    if not low < high or any(not low < knot < high for knot in inner):
        raise TandemfitError(
            f"{quoted(call)} needs its knots to lie between {low:g} and {high:g}, and not at "
            "either. Give a smaller df, or knots=c(...)."
        )
    return [float(knot) for knot in (low, *inner, high)]


def _varied(call: str, x: Floats, degree: int) -> Floats:
    seen = x[~np.isnan(x)]
    if len(np.unique(seen)) <= degree:
        raise TandemfitError(f"{quoted(call)} needs at least {degree + 1} different values.")
    return seen
