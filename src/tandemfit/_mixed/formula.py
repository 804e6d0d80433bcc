"""A formula in lme4's notation, as terms.

formulaic splits it into tokens and expands the operators. It sees a placeholder for each variable
and each bracket with a bar, so none of the user's text reaches the Python that it could evaluate.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_FORMULA_LENGTH, require_at_most
from tandemfit._mixed.expressions import Variable
from tandemfit._text import quoted

_EXAMPLE = "y ~ x + (1 | group)"
_MAX_PRODUCTS = 50_000
"""Formed while the operators are expanded, repeats included."""

Term = tuple[Variable, ...]
"""A product of variables. The empty one is the intercept."""


def term_name(term: Term) -> str:
    return ":".join(variable.name for variable in term) or "Intercept"


@dataclass(frozen=True)
class RandomTerm:
    """Effects that vary by the levels of ``grouping``, and may be correlated with one another."""

    terms: tuple[Term, ...]
    grouping: Term


@dataclass(frozen=True)
class Formula:
    response: tuple[Variable, ...]
    """One variable, or the hits and misses."""
    fixed: tuple[Term, ...]
    offsets: tuple[Variable, ...]
    random: tuple[RandomTerm, ...]

    @classmethod
    def parse(cls, text: object) -> "Formula":
        if not isinstance(text, str):
            raise TandemfitError(f"formula must be text, such as '{_EXAMPLE}', not {text!r}.")
        require_at_most(len(text), MAX_FORMULA_LENGTH, "characters in a formula")
        formula = _Reader(text).formula()
        formula.uses()
        return formula

    def variables(self, *, random: bool = True) -> list[Variable]:
        """Those that become columns of the designs."""
        terms = [*self.fixed, *(term for own in self.random if random for term in own.terms)]
        return list(dict.fromkeys(variable for term in terms for variable in term))

    def groupings(self) -> list[Variable]:
        return list(dict.fromkeys(variable for own in self.random for variable in own.grouping))

    def predictors(self) -> list[Variable]:
        return [*self.variables(), *self.groupings(), *self.offsets]

    def labels(self) -> list[str]:
        """The columns that it takes as labels, whatever they hold."""
        variables = [*self.groupings(), *(v for v in self.predictors() if v.makes_factor)]
        return [
            name for variable in variables for name, computed in variable.uses() if not computed
        ]

    def uses(self) -> list[tuple[str, bool]]:
        """Every column that is read, and whether it is computed with."""
        return [use for own in [*self.response, *self.predictors()] for use in own.uses()]


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._variables: list[Variable] = []

    def formula(self) -> Formula:
        left, tilde, right = self._masked().partition("~")
        if not (tilde and left.strip() and right.strip()) or "~" in right:
            raise TandemfitError(
                f"A formula has a response, one ~ and its terms, as in '{_EXAMPLE}'. This one is "
                f"{quoted(self._text)}."
            )
        if not (alone := re.fullmatch(r"[ (]*v(\d+)[ )]*", left)):
            raise TandemfitError(
                "A formula takes one response. Write arithmetic inside I(), as in I(a / b), and "
                "successes and failures as cbind(hits, misses)."
            )
        response = self._variables[int(alone[1])]
        brackets: dict[Variable, str] = {}
        while found := _barred(right):
            self._variables.append(Variable.of_column(f"`{len(brackets)}"))
            brackets[self._variables[-1]] = right[found][1:-1]
            right = f"{right[: found.start]} v{len(self._variables) - 1} {right[found.stop :]}"
        if "|" in right:
            raise TandemfitError(f"A random term needs brackets around it, as in '{_EXAMPLE}'.")
        fixed, offsets, random = [], [], list[RandomTerm]()
        for term in self._terms(right):
            if len(term) == 1 and term[0] in brackets:
                random += self._random(brackets[term[0]], set(brackets))
            elif len(term) == 1 and (inside := term[0].inside("offset", 1)):
                offsets += inside
            elif brackets.keys() & term:
                raise TandemfitError("A random term can be added with +, but not multiplied.")
            else:
                fixed.append(term)
        if not fixed:
            raise TandemfitError("A formula with no fixed effect is not supported. Keep the 1.")
        if (response,) in fixed:
            raise TandemfitError(f"{quoted(response.name)} is on both sides of the formula.")
        responses = response.inside("cbind", 2) or [response]
        return Formula(tuple(responses), tuple(fixed), tuple(offsets), tuple(random))

    def _masked(self) -> str:
        """The formula, with v0, v1, ... for its variables."""
        from formulaic.errors import FormulaParsingError
        from formulaic.parser.algos.tokenize import tokenize

        try:
            tokens = list(tokenize(self._text))
        except FormulaParsingError as error:
            raise self._unreadable("a bracket or a quote is left open, or is misplaced") from error
        words = []
        for token in tokens:
            word, kind = token.token, token.kind and token.kind.value
            if word == ".":
                raise TandemfitError("The . for all other columns is not supported. Name them.")
            if kind in ("name", "python"):
                variable = Variable.of_column(word) if kind == "name" else Variable.parse(word)
                if variable not in self._variables:
                    self._variables.append(variable)
                word = f"v{self._variables.index(variable)}"
            elif word != "in" and not re.fullmatch(r"[-+*/:^~|()]+|\d{1,3}", word):
                raise self._unreadable(
                    f"{quoted(word)} is not supported outside I(). A column's name that holds "
                    "spaces or signs goes between backticks"
                )
            words.append("%in%" if word == "in" else word)
        return " ".join(words)

    def _terms(self, text: str, *, intercept: bool = True) -> list[Term]:
        """Main effects first, then interactions by their order."""
        from formulaic.errors import FormulaParsingError

        parser = _parser(intercept)
        try:
            tree = parser.get_ast(text)
            require_at_most(_products(tree), _MAX_PRODUCTS, "products of terms", "Use fewer.")
            terms = parser.get_terms_from_ast(tree, context={}).root
        except TandemfitError:
            raise
        except (FormulaParsingError, ValueError, TypeError, StopIteration, RecursionError) as error:
            raise self._unreadable(
                "an operator or a bracket is missing or misplaced. A column's name that holds "
                "spaces or signs goes between backticks"
            ) from error
        words = [[factor.expr for factor in term.factors if factor.expr != "1"] for term in terms]
        if any(word.isdigit() for term in words for word in term):
            raise self._unreadable("arithmetic goes inside I(), as in I(2 * x)")
        found = (tuple(self._variables[int(word[1:])] for word in term) for term in words)
        return sorted({frozenset(term): term for term in found}.values(), key=len)

    def _random(self, text: str, brackets: set[Variable]) -> Iterator[RandomTerm]:
        left, bar, right = text.partition("||" if "||" in text else "|")
        if "|" in left + right or not left.strip():
            raise self._unreadable("a random term has the form (1 | group) or (x | group)")
        terms, groupings = self._terms(left), self._terms(right, intercept=False)
        named = {variable for term in terms + groupings for variable in term}
        if not terms or not groupings or () in groupings or named & brackets:
            raise self._unreadable("a random term has the form (1 | group) or (x | group)")
        for grouping in groupings:
            for own in [(term,) for term in terms] if bar == "||" else [tuple(terms)]:
                yield RandomTerm(own, grouping)

    def _unreadable(self, reason: str) -> TandemfitError:
        return TandemfitError(f"The formula {quoted(self._text)} cannot be read: {reason}.")


def _barred(text: str) -> slice | None:
    """The first bracket that directly holds a bar."""
    opened: list[list[int]] = []
    for place, char in enumerate(text):
        if char == "(":
            opened.append([place, 0])
        elif char == "|" and opened:
            opened[-1][1] = 1
        elif char == ")" and opened:
            start, barred = opened.pop()
            if barred:
                return slice(start, place + 1)
    return None


@cache
def _parser(intercept: bool) -> Any:
    from formulaic.parser import DefaultFormulaParser

    flags = DefaultFormulaParser.FeatureFlags.NONE
    return DefaultFormulaParser(include_intercept=intercept, feature_flags=flags)


def _products(tree: Any) -> int:
    """At most how many terms an expression expands to."""
    if not hasattr(tree, "operator"):
        return 1
    sizes, symbol = [_products(side) for side in tree.args], tree.operator.symbol
    if symbol in ("^", "**"):
        power = str(getattr(tree.args[1], "token", ""))
        if not power.isdigit() or not int(power):
            raise ValueError("not a power")
        return min(sizes[0] ** int(power), 10**9)
    return sum(sizes) + (sizes[0] * sizes[1] if symbol in ("*", ":") else 0)
