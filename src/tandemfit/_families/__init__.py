"""The kinds of target. Nothing outside this package asks which one it has.

The table names no class, so that the commands' help can read it without loading NumPy.
"""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tandemfit._families.family import Family

FAMILIES = {
    "gaussian": "numbers",
    "binomial": "two classes or more",
    "poisson": "amounts that are never negative, such as counts",
    "gamma": "amounts that are always positive",
}
"""What each is for. Its class has its name, in a module of that name."""
DEFAULT_FAMILY = "gaussian"


def family_named(name: str) -> "type[Family]":
    family: type[Family] = getattr(import_module(f"{__name__}.{name}"), name.capitalize())
    return family


def names(having: "Callable[[type[Family]], bool]") -> list[str]:
    return [name for name in FAMILIES if having(family_named(name))]
