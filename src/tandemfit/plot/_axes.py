"""What every plot needs: somewhere to draw, and users' labels kept as plain text."""

from matplotlib.axes import Axes

_LONGEST_LABEL = 24


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    # Importing pyplot selects a back end, which callers that bring their own axes do not need.
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]


def plain_label(value: object) -> str:
    """A short label that matplotlib will not read as mathematics."""
    text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    text = "".join(character if character.isprintable() else " " for character in text)
    if len(text) > _LONGEST_LABEL:
        text = text[: _LONGEST_LABEL - 1] + "…"
    return text.replace("$", r"\$")
