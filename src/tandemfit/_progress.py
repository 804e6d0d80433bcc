"""Progress of long work. Library code reports it; it shows only inside `show_progress`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from tandemfit._text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

# Work that ends sooner than this draws nothing, so quick commands do not flicker.
_DELAY_SECONDS = 0.5

_display: ContextVar["Progress | None"] = ContextVar("display", default=None)


class Advance(Protocol):
    def __call__(self, steps: float = 1) -> None: ...


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Advance]:
    """Report work of `total` steps (None if unknown) by calling the function this yields."""
    bars = _display.get()
    if bars is None:
        yield lambda steps=1: None
        return
    bar = bars.add_task(printable(description), total=total)
    reveal = threading.Timer(_DELAY_SECONDS, bars.start)
    reveal.start()
    try:
        yield lambda steps=1: bars.advance(bar, steps)
    finally:
        reveal.cancel()
        reveal.join()
        if len(bars.tasks) == 1 and bars.live.is_started:
            bars.stop()  # while a bar remains; stopping an empty display leaves a blank line
        bars.remove_task(bar)


@contextmanager
def hide_progress() -> Iterator[None]:
    """Draw nothing for the work begun in this block."""
    token = _display.set(None)
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def show_progress() -> Iterator[None]:
    """Draw progress on standard error, and erase it afterwards."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    token = _display.set(bars)
    try:
        yield
    finally:
        _display.reset(token)
        if bars.live.is_started:
            bars.stop()
