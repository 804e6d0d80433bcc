"""Notices that belong on the page, and not once more in the terminal."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tandemfit._errors import TandemfitWarning


@contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Yield a list that holds the block's notices. Other warnings pass through."""
    notices: list[str] = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", TandemfitWarning)
        show = warnings.showwarning

        def divert(message: Warning | str, category: type[Warning], *rest: Any) -> None:
            if issubclass(category, TandemfitWarning):
                notices.append(str(message))
            else:
                show(message, category, *rest)

        warnings.showwarning = divert  # type: ignore[assignment]
        yield notices
