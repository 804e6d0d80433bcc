"""The functions that a formula may call, and their arguments, read from a call's tree."""

import ast
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._text import quoted

ELEMENTWISE: dict[str, Callable[[Floats], Floats]] = {
    "I": np.positive,
    **{
        name: getattr(np, name)
        for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")
    },
}
FACTORS = ("C", "factor", "as.factor", "ordered", "relevel")
CURVES = ("poly", "ns", "bs")
STRUCTURES = ("ar1", "us")
_OTHER_STRUCTURES = ("ar1h", "ad", "adh", "cs", "csh", "toep", "toeph", "sp_exp", "ou", "diag")
# Each function's arguments after the first, in R's order.
_ARGUMENTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys([*ELEMENTWISE, "center", "as.factor"], ()),
    "scale": ("center", "scale"),
    "poly": ("degree", "raw"),
    "ns": ("df", "knots", "intercept", "Boundary.knots"),
    "bs": ("df", "knots", "degree", "intercept", "Boundary.knots"),
    "factor": ("levels", "labels", "ordered"),
    "ordered": ("levels", "labels"),
    "C": ("contrasts", "base"),
    "relevel": ("ref",),
}
_PLACES = {
    **dict.fromkeys(["offset", *STRUCTURES], "as a term of its own"),
    "cbind": "as the whole response",
}
_TREATMENT, _SUM = ("Treatment", "contr.treatment"), ("Sum", "contr.sum")
_TRUTHS = {"TRUE": True, "True": True, "T": True, "FALSE": False, "False": False, "F": False}
_MAX_DEGREE, _MAX_SPLINE_DF = 20, 100


@dataclass(frozen=True)
class Position:
    """A level, given as R's functions take a number: by its place, counting from 1."""

    number: int


def function_name(node: ast.expr) -> str:
    """Empty if it is no call."""
    if not isinstance(node, ast.Call):
        return ""
    name = node.func.id if isinstance(node.func, ast.Name) else ast.unparse(node.func)
    return re.sub(r"^(np|numpy)\.", "", name)


def arguments(node: ast.Call) -> tuple[ast.expr, dict[str, Any]]:
    """A call's first argument, and its others by name as plain values."""
    name = function_name(node)
    if name in _PLACES:
        raise TandemfitError(f"{name}() can only stand {_PLACES[name]}.")
    if name in _OTHER_STRUCTURES:
        raise TandemfitError(
            f"The residual structure {quoted(name)} is not supported. Use ar1(time | subject) or "
            "us(time | subject), or (1 | subject) for equal correlations."
        )
    if name not in _ARGUMENTS:
        raise TandemfitError(
            f"The function {quoted(name)} is not supported in a formula. Compute it as a column, "
            f"or use one of {', '.join([*_ARGUMENTS, *_PLACES])}."
        )
    given = _by_name(node, node.args[1:], _ARGUMENTS[name])
    if given is None or not node.args:
        form = f"{name}({', '.join(['x', *_ARGUMENTS[name]])})"
        raise TandemfitError(f"{quoted(ast.unparse(node))} is not supported. The form is {form}.")
    if name == "C":
        return node.args[0], _contrasts(node, given)
    options = {key: _option(name, key, value) for key, value in given.items()}
    if name == "relevel":
        options = {"first": _by_position(options["ref"])} if options else {}
    if name in ("ns", "bs"):
        options = _spline(node, options)
    if "labels" in options:
        raise TandemfitError(f"labels= in {name}() is not supported. Rename them in the data.")
    return node.args[0], options


def n_columns(node: ast.Call) -> int:
    """Of a polynomial or a spline."""
    options = arguments(node)[1]
    return options.get("degree", 1) if function_name(node) == "poly" else options["df"]


def n_learned(node: ast.Call) -> int:
    """How many numbers a call learns from the fitted rows."""
    name, options = function_name(node), arguments(node)[1]
    if name == "poly":
        return 0 if options.get("raw") else 2 * n_columns(node) + 1
    return options["n_knots"] + 2 if name in CURVES else 2 * (name in ("center", "scale"))


def _by_name(
    node: ast.Call, unnamed: list[ast.expr], names: tuple[str, ...]
) -> dict[str, ast.expr] | None:
    given = dict(zip(names, unnamed, strict=False))
    given |= {keyword.arg or "": keyword.value for keyword in node.keywords}
    return (
        given
        if len(given) == len(unnamed) + len(node.keywords) and given.keys() <= {*names}
        else None
    )


def _option(function: str, key: str, node: ast.expr) -> Any:
    if key in ("levels", "labels", "knots", "Boundary.knots"):
        listed = node.args if isinstance(node, ast.Call) and function_name(node) == "c" else [node]
        values = tuple(map(_plain, node.elts if isinstance(node, ast.List) else listed))
        if "knots" in key and any(isinstance(value, str) for value in values):
            raise TandemfitError(f"The {key} of {function}() must be numbers.")
        return values
    value = _plain(node)
    if most := {"degree": _MAX_DEGREE, "df": _MAX_SPLINE_DF}.get(key):
        if not isinstance(value, int) or not 1 <= value <= most:
            raise TandemfitError(f"The {key} of {function}() must be a whole number, 1 to {most}.")
    elif key in ("center", "scale", "intercept") and not isinstance(value, bool):
        raise TandemfitError(f"{key}= in {function}() must be TRUE or FALSE.")
    return value


def _spline(node: ast.Call, options: dict[str, Any]) -> dict[str, Any]:
    """With both the number of columns and that of the inner knots."""
    least = options.get("degree", 3) if function_name(node) == "bs" else 1
    least += options.get("intercept", False)
    n_knots = len(options["knots"]) if "knots" in options else options.get("df", least) - least
    if n_knots < 0 or len(options.get("Boundary.knots", "ab")) != 2:
        raise TandemfitError(
            f"{quoted(ast.unparse(node))} needs a df of at least {least}, and two Boundary.knots "
            "or none."
        )
    return options | {"df": least + n_knots, "n_knots": n_knots}


def _contrasts(call: ast.Call, given: dict[str, ast.expr]) -> dict[str, Any]:
    """formulaic's Treatment names a level. R's functions take a count of levels, then a place."""
    if not given:
        return {}
    node = given.pop("contrasts", call)
    name, names = function_name(node) or ast.unparse(node), ("n", "base")
    inner: dict[str, ast.expr] | None = {}
    if isinstance(node, ast.Call):
        inner = _by_name(node, node.args, names)
        if inner is None and len(node.keywords) == 1 and not node.args and name in _TREATMENT:
            name, inner = "Treatment", {"base": node.keywords[0].value}
    if inner is not None and name in (*_TREATMENT, *_SUM):
        options = {key: _plain(value) for key, value in (inner | given).items()}
        if name in _SUM:
            if "base" not in options:
                return options | {"summed": True}
        elif name == "Treatment" or isinstance(options.get("n"), str):
            if len(options) <= 1:
                return dict(zip(["reference"], options.values(), strict=False))
        else:
            return {"n": options.get("n"), "reference": _by_position(options.get("base"))}
    raise TandemfitError(
        f"The contrasts {quoted(ast.unparse(node))} are not supported. Use "
        "Treatment('level') or Sum."
    )


def _by_position(value: Any) -> Any:
    return Position(int(value)) if type(value) in (int, float) and value % 1 == 0 else value


def _plain(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=name) if name in _TRUTHS:
            return _TRUTHS[name]
        case ast.Constant(value=str() | int() | float() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
    raise TandemfitError(f"{quoted(ast.unparse(node))} must be a number, or a label in quotes.")
