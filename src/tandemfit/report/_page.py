"""What a page is made of, and its rendering. The template escapes every string in it."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from tandemfit import __version__
from tandemfit._text import printable
from tandemfit.report._figures import Figure
from tandemfit.report._tables import Grid


@dataclass(frozen=True)
class Sentence:
    """A paragraph of the opening, whose first words are set in bold."""

    claim: str
    detail: str = ""


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str


@dataclass(frozen=True)
class Comparison:
    """The model's error, as the first bar, beside those of its baselines."""

    title: str
    bars: Sequence[Bar]
    note: str

    def width(self, bar: Bar) -> float:
        """In percent of the longest bar."""
        longest = max(other.value for other in self.bars)
        return round(100 * bar.value / longest, 1) if longest > 0 else 0.0


@dataclass(frozen=True)
class Section:
    """Its parts appear in this order. ``name`` is its link in the page's menu."""

    name: str
    title: str
    text: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    notes: Sequence[str] = ()
    grids: Sequence[Grid] = ()


@dataclass(frozen=True)
class Page:
    title: str
    facts: Sequence[str]
    """A few words each, under the title."""
    opening: Sequence[Sentence]
    comparison: Comparison | None
    sections: Sequence[Section]


def render(page: Page, title: str | None) -> str:
    script = _asset("tables.js")
    return (
        _environment()
        .get_template("page.html")
        .render(
            page=page,
            title=page.title if title is None else printable(str(title)),
            version=__version__,
            style=_asset("page.css"),
            script=script,
            # The page's policy lets this one script run, and nothing be fetched.
            script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        )
    )


def _asset(name: str) -> str:
    return (files("tandemfit.report") / "templates" / name).read_text(encoding="utf-8")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("tandemfit.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment
