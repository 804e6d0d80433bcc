"""Progress of long work. Library code reports it; it shows only inside `show_progress`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rich.progress import Progress

# Work that ends sooner than this draws nothing, so quick commands do not flicker.
_DELAY_SECONDS = 0.5

_display: ContextVar["tuple[Progress, float] | None"] = ContextVar("display", default=None)


class Advance(Protocol):
    def __call__(self, steps: float = 1) -> None: ...


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Advance]:
    """Report work of `total` steps (None if unknown) by calling the function this yields."""
    active = _display.get()
    if active is None:
        yield lambda steps=1: None
        return
    bars, visible_from = active
    bar = bars.add_task(description, total=total)

    def advance(steps: float = 1) -> None:
        bars.advance(bar, steps)
        if time.monotonic() >= visible_from:
            bars.start()

    try:
        advance(0)
        yield advance
    finally:
        bars.remove_task(bar)
        if not bars.tasks:
            bars.stop()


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
    token = _display.set((bars, time.monotonic() + _DELAY_SECONDS))
    try:
        yield
    finally:
        _display.reset(token)
        bars.stop()
