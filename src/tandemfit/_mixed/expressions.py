"""The variables of a formula: columns, and arithmetic and a fixed list of functions on them.

Python's parser gives the tree, and only this package walks it. Nothing is ever passed to ``eval``.
"""

import ast
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tandemfit._errors import TandemfitError
from tandemfit._mixed.functions import (
    CURVES,
    FACTORS,
    arguments,
    function_name,
    n_columns,
    n_learned,
)
from tandemfit._text import quoted

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.Pow: np.power, ast.USub: np.negative, ast.UAdd: np.positive},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal, ast.Lt: np.less, ast.LtE: np.less_equal},
    **{ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.And: np.logical_and, ast.Or: np.logical_or},
}
# R's operators, and Python's of the same precedence.
_SPELLINGS = {"^": "**", "&": " and ", "|": " or "}
_WORD = re.compile(
    r"""(?:"[^"]*"|'[^']*'|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"""
    r"|(?P<name>`[^`]+`|[\w.]+)|[&|^]"
)
_MAX_NODES = 200

Memory = dict[str, list[float]]
"""What functions such as ``scale`` and ``ns`` learned from the fitted rows, by the call's text."""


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
        return cls(
            column_name(tree) if isinstance(tree, ast.Name) else ast.unparse(tree), source, tree
        )

    def inside(self, function: str, count: int) -> list["Variable"] | None:
        """The arguments, if this is a call of ``function``."""
        if not isinstance(self.tree, ast.Call) or function_name(self.tree) != function:
            return None
        if len(self.tree.args) != count or self.tree.keywords:
            raise TandemfitError(
                f"{function}() takes {'one argument' if count == 1 else 'two arguments'}, unlike "
                f"{quoted(self.name)}."
            )
        return [self._of(tree, ast.unparse(tree)) for tree in self.tree.args]

    def uses(self, *, numeric: bool = False) -> list[tuple[str, bool]]:
        """The columns that it reads, and whether as numbers. It refuses what is not supported."""
        return list(_uses(self.tree, numeric=numeric))

    def column_names(self) -> list[str]:
        """For a variable of numbers."""
        if not (isinstance(self.tree, ast.Call) and function_name(self.tree) in CURVES):
            return [self.name]
        return [f"{self.name}[{place + 1}]" for place in range(n_columns(self.tree))]

    def is_remembered(self, memory: Memory) -> bool:
        """Whether it can be evaluated without learning from the rows at hand."""
        return all(len(memory.get(ast.unparse(c), ())) == n_learned(c) for c in _calls(self.tree))

    def as_is(self) -> list[str]:
        """The columns that stand alone in an I()."""
        inner = [call.args[0] for call in _calls(self.tree) if function_name(call) == "I"]
        return [column_name(node) for node in inner if isinstance(node, ast.Name)]

    def bare(self) -> "Variable":
        """Without an I() around it."""
        return inside[0].bare() if (inside := self.inside("I", 1)) else self

    def sides(self) -> list["Variable"]:
        """The two sides of `a | b`, if that is what it is."""
        match self.tree:
            case ast.BoolOp(op=ast.Or(), values=[_, _] as sides):
                return [self._of(side, ast.unparse(side)) for side in sides]
        return []

    @property
    def is_column(self) -> bool:
        return isinstance(self.tree, ast.Name)

    @property
    def makes_factor(self) -> bool:
        return function_name(self.tree) in FACTORS

    @property
    def labelled_column(self) -> str | None:
        """The column whose cells are its labels, if it has labels: feed, for C(feed, Sum)."""
        node = self.tree
        while isinstance(node, ast.Call) and function_name(node) in FACTORS:
            node = node.args[0]
        return column_name(node) if isinstance(node, ast.Name) else None


def columns_read(variables: Iterable[Variable]) -> list[str]:
    return list(dict.fromkeys(name for variable in variables for name, _ in variable.uses()))


def column_name(node: ast.Name) -> str:
    return node.id.strip("`")


def _calls(node: ast.expr) -> Iterator[ast.Call]:
    """Those that compute, which leaves out any among a function's options."""
    if isinstance(node, ast.Call):
        yield node
        yield from _calls(node.args[0])
    elif not isinstance(node, ast.Name | ast.Constant):
        for side in operation(node)[1]:
            yield from _calls(side)


def operation(node: ast.expr) -> tuple[Callable[..., Any], list[ast.expr]]:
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


def label_test(node: ast.expr) -> tuple[ast.Name, str, bool] | None:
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
            yield column_name(node), numeric
    elif isinstance(node, ast.Call):
        name = function_name(node)
        if numeric and name in (*CURVES, *FACTORS):
            raise TandemfitError(f"{name}() makes several columns, so it cannot be computed with.")
        yield from _uses(arguments(node)[0], numeric=name not in FACTORS)
    elif test := label_test(node):
        yield column_name(test[0]), False
    elif not (isinstance(node, ast.Constant) and isinstance(node.value, int | float)):
        for side in operation(node)[1]:
            yield from _uses(side, numeric=True)
