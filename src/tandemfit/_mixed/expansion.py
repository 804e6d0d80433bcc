"""R's operators on terms: from `(a + b)^2 - a:b` to the products of variables that it stands for.

As in R, a 1 or a 0 anywhere, even in brackets, settles the intercept of the whole expression.
"""

from collections.abc import Sequence
from itertools import chain

from tandemfit._limits import require_at_most

Product = tuple[str, ...]

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "%in%": 3, ":": 4, "^": 6, "**": 6}
_SIGN = 5
_MAX_PRODUCTS = 50_000
"""Formed while the operators are expanded, repeats included."""


class MisplacedError(ValueError):
    """Words that make no expression. Its text, if any, says why."""


def expand(words: Sequence[str], *, intercept: bool) -> list[Product]:
    """Main effects first, then interactions by their order. The intercept is the empty product."""
    reader = _Expansion(words, intercept)
    products = reader.expression(1, removed=False)
    if reader.words:
        raise MisplacedError
    return [()] * reader.intercept + sorted(products, key=len)


class _Expansion:
    """By precedence climbing. ``removed`` is whether an odd number of minus signs apply."""

    def __init__(self, words: Sequence[str], intercept: bool) -> None:
        self.words, self.intercept, self._formed = list(words)[::-1], intercept, 0

    def expression(self, least: int, *, removed: bool) -> list[Product]:
        left = self._operand(removed)
        while self.words and _PRECEDENCE.get(self.words[-1], 0) >= least:
            operator = self.words.pop()
            if operator in ("^", "**"):
                left = self._power(left)
                continue
            right = self.expression(_PRECEDENCE[operator] + 1, removed=removed != (operator == "-"))
            left = _distinct(self._combined(left, operator, right))
        return left

    def _next(self) -> str:
        if not self.words:
            raise MisplacedError
        return self.words.pop()

    def _operand(self, removed: bool) -> list[Product]:
        word = self._next()
        if word in ("+", "-"):
            signed = self.expression(_SIGN, removed=removed != (word == "-"))
            return signed if word == "+" else []
        if word == "(":
            inner = self.expression(1, removed=removed)
            if self._next() != ")":
                raise MisplacedError
            return inner
        if word in ("0", "1"):
            self.intercept = (word == "1") != removed
            return []
        if word.isdigit():
            raise MisplacedError("arithmetic goes inside I(), as in I(2 * x)")
        if not word.isidentifier():
            raise MisplacedError
        return [(word,)]

    def _combined(self, left: list[Product], operator: str, right: list[Product]) -> list[Product]:
        if operator == "+":
            return left + right
        if operator == "-":
            gone = set(map(frozenset, right))
            return [product for product in left if frozenset(product) not in gone]
        if not (left and right):
            raise MisplacedError(f"{operator} needs a variable on each side")
        if operator == "%in%":
            return self._products([tuple(chain(*right))], left)
        if operator == "/":
            return left + self._products([tuple(chain(*left))], right)
        return (left + right) * (operator == "*") + self._products(left, right)

    def _power(self, base: list[Product]) -> list[Product]:
        if not (power := self._next()).isdigit() or not int(power):
            raise MisplacedError
        result = base
        for _ in range(min(int(power), len(base)) - 1):
            result = _distinct(self._products(base, result))
        return result

    def _products(self, left: list[Product], right: list[Product]) -> list[Product]:
        self._formed += len(left) * len(right)
        require_at_most(self._formed, _MAX_PRODUCTS, "products of terms", "Use fewer.")
        return [tuple(dict.fromkeys(one + other)) for one in left for other in right]


def _distinct(products: list[Product]) -> list[Product]:
    found: dict[frozenset[str], Product] = {}
    for product in products:
        found.setdefault(frozenset(product), product)
    return list(found.values())
