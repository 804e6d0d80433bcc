"""A formula in lme4's notation, as terms.

formulaic splits it into tokens. Each variable, and each bracket with a bar, then becomes one word
for the operators to work on.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_FORMULA_LENGTH, require_at_most
from tandemfit._mixed.expansion import MisplacedError, expand
from tandemfit._mixed.expressions import Variable
from tandemfit._mixed.functions import STRUCTURES, function_name
from tandemfit._text import quoted

_EXAMPLE = "y ~ x + (1 | group)"
_RESPONSE = re.compile(r"""((?:`[^`]*`|"[^"]*"|'[^']*'|[^~`"'])*)~(.*)""", re.DOTALL)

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
class ResidualTerm:
    """Residuals that are correlated within a subject, as in ar1(week | subject)."""

    kind: str
    time: Variable
    subject: Variable


@dataclass(frozen=True)
class Formula:
    response: tuple[Variable, ...]
    """One variable, or the hits and misses."""
    fixed: tuple[Term, ...]
    offsets: tuple[Variable, ...]
    random: tuple[RandomTerm, ...]
    residual: ResidualTerm | None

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
        repeated = [self.residual.time, self.residual.subject] if self.residual else []
        return [*self.variables(), *self.groupings(), *self.offsets, *repeated]

    def labels(self) -> list[str]:
        """The columns that it takes as labels, whatever they hold."""
        variables = [*self.groupings(), *(v for v in self.predictors() if v.makes_factor)]
        variables += [self.residual.subject] if self.residual else []
        return [
            name for variable in variables for name, computed in variable.uses() if not computed
        ]

    def uses(self) -> list[tuple[str, bool]]:
        """Every column that is read, and whether it is computed with."""
        return [use for own in [*self.response, *self.predictors()] for use in own.uses()]


def typed_term(text: str) -> Term | None:
    """The variables of text such as `a:poly(x,2)`; None if it is anything but one product."""
    reader = _Reader(text)
    try:
        masked = reader.masked(text)
        return reader.terms(masked)[1] if re.fullmatch(r"v\d+( : v\d+)*", masked) else None
    except TandemfitError:
        return None


class _Reader:
    def __init__(self, text: str) -> None:
        self._text = text
        self._variables: list[Variable] = []

    def formula(self) -> Formula:
        sides = _RESPONSE.fullmatch(self._text)
        right = self.masked(sides[2]) if sides else ""
        if not (sides and sides[1].strip() and right) or "~" in right:
            raise TandemfitError(
                f"A formula has a response, one ~ and its terms, as in '{_EXAMPLE}'. This one is "
                f"{quoted(self._text)}."
            )
        left = " ".join(sides[1].splitlines()).strip()
        response = (Variable.of_column if re.fullmatch(r"[\w.]+", left) else Variable.parse)(left)
        brackets: dict[Variable, str] = {}
        while found := _barred(right):
            self._variables.append(Variable.of_column(f"`{len(brackets)}"))
            brackets[self._variables[-1]] = right[found][1:-1]
            right = f"{right[: found.start]} v{len(self._variables) - 1} {right[found.stop :]}"
        if "|" in right:
            raise TandemfitError(f"A random term needs brackets around it, as in '{_EXAMPLE}'.")
        fixed, offsets, random, residual = [], [], list[RandomTerm](), list[ResidualTerm]()
        for term in self.terms(right):
            if len(term) == 1 and term[0] in brackets:
                random += self._random(brackets[term[0]], set(brackets))
            elif len(term) == 1 and (inside := term[0].inside("offset", 1)):
                offsets += inside
            elif len(term) == 1 and function_name(term[0].tree) in STRUCTURES:
                residual.append(_residual_term(term[0]))
            elif brackets.keys() & term:
                raise TandemfitError("A random term can be added with +, but not multiplied.")
            else:
                fixed.append(term)
        if not fixed:
            raise TandemfitError("A formula with no fixed effect is not supported. Keep the 1.")
        if (response,) in fixed:
            raise TandemfitError(f"{quoted(response.name)} is on both sides of the formula.")
        if len(residual) > 1:
            raise TandemfitError("A formula takes one residual structure, ar1() or us().")
        responses = tuple(response.inside("cbind", 2) or [response])
        structure = residual[0] if residual else None
        return Formula(responses, tuple(fixed), tuple(offsets), tuple(random), structure)

    def masked(self, text: str) -> str:
        """Terms, with v0, v1, ... for its variables."""
        from formulaic.errors import FormulaParsingError
        from formulaic.parser.algos.tokenize import tokenize

        try:
            tokens = list(tokenize(text))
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

    def terms(self, masked: str, *, intercept: bool = True) -> list[Term]:
        try:
            products = expand(re.findall(r"%in%|\*\*|\w+|\S", masked), intercept=intercept)
        except (MisplacedError, RecursionError) as error:
            reason = str(error) if isinstance(error, MisplacedError) else ""
            raise self._unreadable(
                reason
                or "an operator or a bracket is missing or misplaced. A column's name that holds "
                "spaces or signs goes between backticks"
            ) from None
        return [tuple(self._variables[int(word[1:])] for word in own) for own in products]

    def _random(self, text: str, brackets: set[Variable]) -> Iterator[RandomTerm]:
        left, bar, right = text.partition("||" if "||" in text else "|")
        if "|" in left + right or not (left.strip() and right.strip()):
            raise self._unreadable("a random term has the form (1 | group) or (x | group)")
        terms, groupings = self.terms(left), self.terms(right, intercept=False)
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


def _residual_term(call: Variable) -> ResidualTerm:
    kind = function_name(call.tree)
    sides = [side for inside in call.inside(kind, 1) or () for side in inside.sides()]
    if not sides or not all(side.is_column or side.makes_factor for side in sides):
        raise TandemfitError(
            f"A residual structure has the form {kind}(time | subject), with a column on each "
            "side. Structures that differ by group, and glmmTMB's time + 0, are not supported."
        )
    return ResidualTerm(kind, *sides)
