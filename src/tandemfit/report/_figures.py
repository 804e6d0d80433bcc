"""Plots as SVG images inside the page, in its style whatever the user's matplotlib settings."""

import io
import warnings
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matplotlib import figure, style
from matplotlib.axes import Axes
from matplotlib.layout_engine import TightLayoutEngine

from tandemfit._errors import TandemfitError

_WIDTH = 4.6
"""Inches. A column is about this wide on a desktop, and text stays legible at a phone's width."""
_INK, _MUTED, _RULE = "#1c2430", "#566171", "#c9ced6"
_STYLE: dict[str, Any] = {
    "axes.prop_cycle": "cycler(color=['1f63b5', 'd9730d', '2a8a72', '8a5fb8'])",
    "axes.edgecolor": _RULE,
    "axes.labelcolor": _MUTED,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.formatter.useoffset": False,
    "font.sans-serif": ["Inter", "Helvetica Neue", "Segoe UI", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "legend.fontsize": 9.5,
    "lines.linewidth": 1.7,
    "text.color": _INK,
    "xtick.color": _RULE,
    "xtick.labelcolor": _MUTED,
    "ytick.color": _RULE,
    "ytick.labelcolor": _MUTED,
    # Text stays text, which is small and lets the browser find a font for any script.
    "svg.fonttype": "none",
    "svg.hashsalt": "tandemfit",
}


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    """How to read the image, or why there is none."""
    image: str = ""
    """A data URL."""
    aspect: float = 1.0


def draw(title: str, plot: Callable[[Axes], str], *, height: float = 3.3) -> Figure:
    """``plot`` draws and returns the caption. If it does not apply, its reason takes its place."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        canvas = figure.Figure(figsize=(_WIDTH, height))
        try:
            caption = plot(canvas.add_subplot())
        except TandemfitError as error:
            return Figure(title, str(error))
        image = f"data:image/svg+xml;base64,{b64encode(_as_svg(canvas)).decode()}"
    return Figure(title, caption, image, height / _WIDTH)


def _as_svg(canvas: figure.Figure) -> bytes:
    # One pass of layout, where the constrained engine would measure every label three times.
    TightLayoutEngine(pad=0.3).execute(canvas)
    buffer, blank = io.BytesIO(), dict.fromkeys(["Date", "Creator", "Format", "Type"])
    canvas.savefig(buffer, format="svg", dpi=180, metadata=blank)
    return buffer.getvalue()
