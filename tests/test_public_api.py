"""Whatever is public must keep working, so it is listed in public_api.txt."""

import importlib
import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest

MODULES = [
    "",
    ".datasets",
    ".forecast",
    ".model_selection",
    ".neural",
    ".plot",
    ".report",
    ".theory",
]


def signature(function):
    found = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def members(cls):
    names = (
        {field.name for field in fields(cls)}
        if is_dataclass(cls) and not hasattr(cls, "fit")
        else set()
    )
    for base in cls.__mro__:
        if base.__module__.startswith("tandemfit"):
            names |= {
                name
                for name, member in vars(base).items()
                if inspect.isfunction(member) or hasattr(member, "__get__")
            }
    # scikit-learn adds the set_*_request methods itself.
    return sorted(
        name for name in names if not name.startswith("_") and not name.endswith("_request")
    )


def surface(module):
    for name in sorted(module.__all__):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if not inspect.isclass(value):
            yield path + (signature(value) if callable(value) else "")
            continue
        is_result = issubclass(value, Exception) or (
            is_dataclass(value) and not hasattr(value, "fit")
        )
        yield path + ("" if is_result else signature(value))
        for member in members(value):
            found = getattr(value, member, None)
            yield f"{path}.{member}" + (signature(found) if inspect.isfunction(found) else "")


@pytest.mark.parametrize("suffix", MODULES)
def test_public_names_and_signatures_are_the_pinned_ones(suffix):
    if suffix == ".neural":
        pytest.importorskip("torch", reason="needs the neural extra")
    module = importlib.import_module(f"tandemfit{suffix}")
    sections = Path(__file__).with_name("public_api.txt").read_text().split("\n\n")
    assert list(surface(module)) == sections[MODULES.index(suffix)].splitlines()
