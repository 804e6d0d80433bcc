"""The variables of a formula: columns, and arithmetic and a fixed list of functions on them.

Python's parser gives the tree, and this file walks it. Nothing is ever passed to ``eval``.
"""

import ast
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tandemfit._columns.labels import as_text
from tandemfit._columns.table import Columns
from tandemfit._columns.vectors import Coded, code_values
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._errors import TandemfitError
from tandemfit._text import listing, quoted

_ELEMENTWISE: dict[str, Callable[[Floats], Floats]] = {
    "I": np.positive,
    **{
        name: getattr(np, name)
        for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")
    },
}
_FACTORS = ("C", "factor", "as.factor", "relevel")
_TREATMENT, _SUM = ("Treatment", "contr.treatment"), ("Sum", "contr.sum")
# Each function's arguments after the first.
_ARGUMENTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys([*_ELEMENTWISE, "center", "scale", "factor", "as.factor"], ()),
    "poly": ("degree", "raw"),
    "C": ("contrasts",),
    "relevel": ("ref",),
}
FUNCTIONS = (*_ARGUMENTS, "offset", "cbind")
_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.Pow: np.power, ast.USub: np.negative, ast.UAdd: np.positive},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.Lt: np.less, ast.LtE: np.less_equal},
    **{ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.And: np.logical_and, ast.Or: np.logical_or},
}
_TRUTHS = {"TRUE": True, "True": True, "T": True, "FALSE": False, "False": False, "F": False}
# R's operators, and Python's of the same precedence.
_SPELLINGS = {"^": "**", "&": " and ", "|": " or "}
_WORD = re.compile(
    r"""(?:"[^"]*"|'[^']*'|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"""
    r"|(?P<name>`[^`]+`|[\w.]+)|[&|^]"
)
_MAX_DEGREE = 20
_MAX_NODES = 200

Memory = dict[str, list[float]]
"""What ``center``, ``scale`` and ``poly`` learned from the fitted rows, by the text of the call."""


@dataclass(frozen=True)
class Factor:
    """A variable of labels, and how to compare them."""

    coded: Coded
    column: str | None = None
    reference: object = None
    summed: bool = False
    """Whether its effects sum to zero, instead of being measured from a reference level."""


@dataclass(frozen=True)
class Variable:
    name: str
    """As it is shown."""
    source: str = field(compare=False)
    tree: ast.expr = field(compare=False, repr=False)

    @classmethod
    def parse(cls, source: str) -> "Variable":
        """Names are hidden from the parser, so that `yield` and `Sepal.Length` are columns too."""
        names: list[str] = []

        def hide(word: re.Match[str]) -> str:
            if word["name"] not in (None, "and", "or"):
                names.append(word["name"])
                return f" n{len(names) - 1} "
            return _SPELLINGS.get(word[0], word[0])

        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(_WORD.sub(hide, source).strip(), mode="eval").body
            nodes = list(ast.walk(tree))
            for node in nodes:
                if isinstance(node, ast.Name):
                    node.id = names[int(node.id[1:])]
                elif isinstance(node, ast.keyword):
                    node.arg = names[int((node.arg or "")[1:])]
        except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
            raise TandemfitError(f"The formula's {quoted(source)} cannot be read.") from None
        if len(nodes) > _MAX_NODES:
            raise TandemfitError(f"{quoted(source)} is too long. Compute it as a column.")
        return cls._of(tree, source)

    @classmethod
    def of_column(cls, name: str) -> "Variable":
        return cls(name, f"`{name}`", ast.Name(f"`{name}`"))

    @classmethod
    def _of(cls, tree: ast.expr, source: str) -> "Variable":
        return cls(_column(tree) if isinstance(tree, ast.Name) else ast.unparse(tree), source, tree)

    def inside(self, function: str, count: int) -> list["Variable"] | None:
        """The arguments, if this is a call of ``function``."""
        if not isinstance(self.tree, ast.Call) or _function(self.tree) != function:
            return None
        if len(self.tree.args) != count or self.tree.keywords:
            raise TandemfitError(
                f"{function}() takes {'one argument' if count == 1 else 'two arguments'}, unlike "
                f"{quoted(self.name)}."
            )
        return [self._of(tree, ast.unparse(tree)) for tree in self.tree.args]

    def uses(self) -> list[tuple[str, bool]]:
        """The columns that it reads, and whether as numbers. It refuses what is not supported."""
        return list(_uses(self.tree, numeric=False))

    def column_names(self) -> list[str]:
        """For a variable of numbers."""
        if not (isinstance(self.tree, ast.Call) and _function(self.tree) == "poly"):
            return [self.name]
        degree = _arguments(self.tree)[1].get("degree", 1)
        return [f"{self.name}[{power}]" for power in range(1, degree + 1)]

    def is_remembered(self, memory: Memory) -> bool:
        """Whether it can be evaluated without learning from the rows at hand."""
        for call in (node for node in ast.walk(self.tree) if isinstance(node, ast.Call)):
            if (name := _function(call)) in ("center", "scale", "poly"):
                options = _arguments(call)[1]
                size = 2 * options.get("degree", 1) + 1 if name == "poly" else 2
                if not options.get("raw") and len(memory.get(ast.unparse(call), ())) != size:
                    return False
        return True

    @property
    def is_column(self) -> bool:
        return isinstance(self.tree, ast.Name)

    @property
    def makes_factor(self) -> bool:
        return isinstance(self.tree, ast.Call) and _function(self.tree) in _FACTORS


def _column(node: ast.Name) -> str:
    return node.id.strip("`")


def _function(node: ast.Call) -> str:
    return re.sub(r"^(np|numpy)\.", "", ast.unparse(node.func))


def _arguments(node: ast.Call) -> tuple[ast.expr, dict[str, Any]]:
    """A call's first argument, and its others by name as plain values."""
    name = _function(node)
    if name in ("offset", "cbind"):
        place = "as a term of its own" if name == "offset" else "as the whole response"
        raise TandemfitError(f"{name}() can only stand {place}.")
    if name not in _ARGUMENTS:
        raise TandemfitError(
            f"The function {quoted(name)} is not supported in a formula. Compute it as a column, "
            f"or use one of {', '.join(FUNCTIONS)}."
        )
    given = dict(zip(_ARGUMENTS[name], node.args[1:], strict=False))
    given |= {keyword.arg or "": keyword.value for keyword in node.keywords}
    if len(given) != len(node.args) - 1 + len(node.keywords) or set(given) - {*_ARGUMENTS[name]}:
        form = f"{name}({', '.join(['x', *_ARGUMENTS[name]])})"
        raise TandemfitError(f"{quoted(ast.unparse(node))} is not supported. The form is {form}.")
    if "contrasts" in given:
        return node.args[0], _contrasts(given["contrasts"])
    options = {key: _plain(value) for key, value in given.items()}
    degree = options.get("degree", 1)
    if not isinstance(degree, int) or not 1 <= degree <= _MAX_DEGREE:
        raise TandemfitError(f"The degree of poly() must be a whole number, 1 to {_MAX_DEGREE}.")
    return node.args[0], options


def _contrasts(node: ast.expr) -> dict[str, Any]:
    name, values = ast.unparse(node), []
    if isinstance(node, ast.Call):
        name, values = _function(node), [*node.args, *(each.value for each in node.keywords)]
    if name in _SUM and not values:
        return {"summed": True}
    if name in _TREATMENT and len(values) <= 1:
        return {"ref": _plain(values[0])} if values else {}
    raise TandemfitError(
        f"The contrasts {quoted(ast.unparse(node))} are not supported. Use "
        "Treatment('level') or Sum."
    )


def _plain(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=name) if name in _TRUTHS:
            return _TRUTHS[name]
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
    raise TandemfitError(f"{quoted(ast.unparse(node))} must be a number, or a label in quotes.")


def _operation(node: ast.expr) -> tuple[Callable[..., Any], list[ast.expr]]:
    match node:
        case (
            ast.BinOp(op=op, left=left, right=right)
            | ast.Compare(ops=[op], left=left, comparators=[right])
        ) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [left, right]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [operand]
        case ast.BoolOp(op=op, values=values):
            return lambda *sides: _OPERATORS[type(op)].reduce(sides), values  # type: ignore[attr-defined]
    raise TandemfitError(
        f"{quoted(ast.unparse(node))} is not supported in a formula. Compute it as a column."
    )


def _label_test(node: ast.expr) -> tuple[ast.Name, str, bool] | None:
    """The column, label and sense of `column == 'label'` or `column != 'label'`."""
    match node:
        case ast.Compare(
            left=ast.Name() as column,
            ops=[ast.Eq() | ast.NotEq() as op],
            comparators=[ast.Constant(value=str() as label)],
        ):
            return column, label, isinstance(op, ast.Eq)
    return None


def _uses(node: ast.expr, *, numeric: bool) -> Iterator[tuple[str, bool]]:
    if isinstance(node, ast.Name):
        if not (numeric and node.id in ("pi", "np.pi")):
            yield _column(node), numeric
    elif isinstance(node, ast.Call):
        name = _function(node)
        if numeric and name in ("poly", *_FACTORS):
            raise TandemfitError(f"{name}() makes several columns, so it cannot be computed with.")
        yield from _uses(_arguments(node)[0], numeric=name not in _FACTORS)
    elif test := _label_test(node):
        yield _column(test[0]), False
    elif not (isinstance(node, ast.Constant) and isinstance(node.value, int | float)):
        for side in _operation(node)[1]:
            yield from _uses(side, numeric=True)


@dataclass(frozen=True)
class Evaluator:
    """Variables' values in a table's rows. A missing cell gives NaN, or the code -1."""

    columns: Columns
    memory: Memory
    """Filled in where it lacks a call."""
    read: dict[str, Floats] = field(default_factory=dict)
    """The columns that were taken as numbers."""

    def value(self, variable: Variable) -> Floats | Factor:
        """Labels for text and categories, or else (n, k) numbers."""
        tree = variable.tree
        named = isinstance(tree, ast.Name) and self.columns.kind(self._find(tree))
        if variable.makes_factor or named in ("text", "category"):
            return self.factor(variable)
        return self.numbers(variable)

    def factor(self, variable: Variable) -> Factor:
        tree = variable.tree
        if isinstance(tree, ast.Name):
            return Factor(self.columns.factor(column := self._find(tree)), column)
        if not (isinstance(tree, ast.Call) and variable.makes_factor):
            return Factor(code_values(self.numbers(variable)[:, 0]))
        inner, options = _arguments(tree)
        factor = self.factor(Variable(variable.name, variable.source, inner))
        reference = options.get("ref", factor.reference)
        return replace(factor, reference=reference, summed=options.get("summed", factor.summed))

    def column(self, variable: Variable) -> Floats:
        """(n,) numbers."""
        list(_uses(variable.tree, numeric=True))
        return self._numbers(variable.tree)

    def numbers(self, variable: Variable) -> Floats:
        """(n, k)"""
        tree = variable.tree
        if not (isinstance(tree, ast.Call) and _function(tree) == "poly"):
            return self._numbers(tree)[:, None]
        inner, options = _arguments(tree)
        x, degree = self._numbers(inner), options.get("degree", 1)
        if options.get("raw"):
            with np.errstate(over="ignore"):
                powers = x[:, None] ** np.arange(1, degree + 1)
            self._require_finite(tree, powers[:, -1], ~np.isnan(x))
            return powers
        return self._orthogonal(ast.unparse(tree), x, degree)

    def _find(self, node: ast.Name) -> str:
        return self.columns.find(_column(node), "the formula")

    def _numbers(self, node: ast.expr) -> Floats:
        n = len(self.columns)
        if isinstance(node, ast.Constant):
            return np.full(n, float(str(node.value)))
        if isinstance(node, ast.Name):
            return self._column_numbers(node)
        if test := _label_test(node):
            codes, levels = self.columns.factor(self._find(test[0]))
            matches = [(as_text(level) == test[1]) == test[2] for level in levels.tolist()]
            return np.array([*matches, np.nan])[codes]
        if isinstance(node, ast.Call):
            sides = [self._numbers(_arguments(node)[0])]
            function = _ELEMENTWISE.get(_function(node)) or self._standardizer(node, sides[0])
        else:
            function, operands = _operation(node)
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
            seen = _varied(key, x, 1)
            self.memory[key] = [seen.mean(), seen.std(ddof=1) if _function(node) == "scale" else 1]
        mean, spread = self.memory[key]
        return lambda values: (values - mean) / spread

    def _orthogonal(self, key: str, x: Floats, degree: int) -> Floats:
        """Polynomials that are orthonormal over the fitted rows, by their three-term recurrence."""
        if learning := key not in self.memory:
            self.memory[key] = [len(_varied(key, x, degree)) ** -0.5]
        known = self.memory[key]
        columns, norm = [np.zeros(len(x)), np.where(np.isnan(x), np.nan, known[0])], 0.0
        for order in range(degree):
            if learning:
                known.append(float(np.nansum(x * columns[-1] ** 2)))
            raised = (x - known[2 * order + 1]) * columns[-1] - norm * columns[-2]
            if learning:
                known.append(float(np.sqrt(np.nansum(raised**2))))
            norm = known[2 * order + 2]
            columns.append(raised / norm)
        return np.column_stack(columns[2:])


def _varied(call: str, x: Floats, degree: int) -> Floats:
    seen = x[~np.isnan(x)]
    if len(np.unique(seen)) <= degree:
        raise TandemfitError(f"{quoted(call)} needs at least {degree + 1} different values.")
    return seen
