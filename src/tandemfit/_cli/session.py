"""What every command does alike: help, notices, progress, errors and interruptions."""

import errno
import inspect
import io
import os
import re
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn

import click

from tandemfit._errors import TandemfitError, TandemfitWarning
from tandemfit._io.atomic import NO_ROOM
from tandemfit._progress import show_progress
from tandemfit._text import printable

_USER_ERROR = 2
# A shell reports death by a signal as 128 plus its number.
_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143
_NOTICES = "tandemfit.notices"
# The library's messages suggest arguments, which here are flags.
_ARGUMENT = re.compile(r"\b(existing|unseen|out_of_range|gaps|duplicates|origin)='(\w+)'")


class Command(click.Command):
    """A command whose epilog is a list of examples, shown unwrapped."""

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.epilog:
            with formatter.section("Examples"):
                for line in inspect.cleandoc(self.epilog).splitlines():
                    formatter.write(f"  {line}".rstrip() + "\n")


def tell(message: str) -> None:
    """Write to standard error. Messages quote users' text, so control characters are spelled."""
    if sys.stderr is not None:
        with suppress(OSError):  # a notice that cannot be shown is no reason to lose the result
            print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr, flush=True)


def notices_so_far() -> list[str]:
    """What this command has told the user about its guesses."""
    return list(click.get_current_context().meta.get(_NOTICES, ()))


@contextmanager
def session() -> Iterator[None]:
    """Run a command: warnings become notices, and a user's mistake one message and status 2."""
    try:
        with ExitStack() as stack:
            if sys.stdout is None:
                stack.enter_context(
                    redirect_stdout(io.TextIOWrapper(_Closed(), write_through=True))
                )
            if sys.stderr is None:
                stack.enter_context(redirect_stderr(io.StringIO()))
            stack.enter_context(_notices())
            if threading.current_thread() is threading.main_thread():
                # Unwinding, instead of dying on the spot, removes unfinished outputs.
                previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
                stack.callback(signal.signal, signal.SIGTERM, previous)
            if sys.stderr.isatty() and not _is_piped():
                stack.enter_context(show_progress())
            yield
            sys.stdout.flush()
    except TandemfitError as error:
        _stop(f"Error: {_with_flags(error)}", _USER_ERROR)
    except MemoryError:
        _stop("Error: This machine ran out of memory. Use fewer rows or features.", _USER_ERROR)
    except KeyboardInterrupt:
        _stop("Interrupted.", _INTERRUPTED)
    except BrokenPipeError:
        _abandon_output()
        sys.exit(_PIPE_CLOSED)
    except OSError as error:
        _abandon_output()
        place = f"{error.filename}: " if error.filename else ""
        hint = " Make room for the output, or for temporary files in TMPDIR." * (
            error.errno in NO_ROOM
        )
        _stop(f"Error: {place}{error.strerror or error}.{hint}", _USER_ERROR)


class _Closed(io.BytesIO):
    """Standard output, for a process that was started without one."""

    def write(self, _: Any) -> int:
        raise OSError(errno.EBADF, "Standard output is closed, so the result cannot be printed")


@contextmanager
def _notices() -> Iterator[None]:
    """Print each distinct warning once, without Python's file and line."""
    seen: dict[str, None] = click.get_current_context().meta.setdefault(_NOTICES, {})

    def show(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        if (text := _with_flags(message)) not in seen:
            seen[text] = None
            tell(f"{'Note' if issubclass(category, TandemfitWarning) else 'Warning'}: {text}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", TandemfitWarning)
        warnings.showwarning = show
        yield


def _is_piped() -> bool:
    """Whether another program reads the output. It may share the terminal, as a pager does."""
    try:
        return stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode)
    except (OSError, ValueError):
        return False


def _with_flags(message: object) -> str:
    return _ARGUMENT.sub(lambda found: f"--{found[1].replace('_', '-')} {found[2]}", str(message))


def _abandon_output() -> None:
    """Python flushes standard output as it exits, which would fail a second time, noisily."""
    with suppress(OSError, ValueError, AttributeError):
        try:
            sys.stdout.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _stop(message: str, status: int) -> NoReturn:
    tell(message)
    sys.exit(status)
