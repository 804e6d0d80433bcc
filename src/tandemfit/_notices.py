"""Notices on one topic, gathered into one: a table of 80 columns must not give dozens."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

from tandemfit._errors import notify
from tandemfit._text import listing

P = ParamSpec("P")
R = TypeVar("R")

_GATHERED: ContextVar[dict[str, dict[str, str]] | None] = ContextVar("gathered", default=None)


def notify_of(message: str, topic: str = "", column: str = "") -> None:
    """As ``notify``. Within a function that ``gathers_notices``, one on a topic waits for more."""
    if topic and (gathered := _GATHERED.get()) is not None:
        gathered.setdefault(topic, {}).setdefault(column, message)
    else:
        notify(message)


def gathers_notices(function: Callable[P, R]) -> Callable[P, R]:
    """On each topic, give the first column's notice, and only the names of the other columns."""

    @wraps(function)
    def gathering(*arguments: P.args, **keywords: P.kwargs) -> R:
        if _GATHERED.get() is not None:
            return function(*arguments, **keywords)
        topics: dict[str, dict[str, str]] = {}
        token = _GATHERED.set(topics)
        try:
            return function(*arguments, **keywords)
        finally:
            _GATHERED.reset(token)
            for messages in topics.values():
                first, *others = messages
                notify(messages[first] + f" Likewise in {listing(others)}." * bool(others))

    return gathering
