"""Outputs that appear whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tandemfit._errors import TandemfitError

StrPath = str | os.PathLike[str]
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_writable(path: StrPath) -> None:
    """Refuse a place that cannot be written, before any long work is done for it."""
    target = Path(path).expanduser()
    if target.is_dir():
        reason = "it is a folder. Give a file name"
    elif not target.parent.is_dir():
        reason = f"there is no folder {target.parent}"
    elif not os.access(target if target.exists() else target.parent, os.W_OK):
        reason = "permission denied"
    else:
        return
    raise TandemfitError(f"Cannot write {os.fspath(path)}: {reason}.")


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the block ends without an error."""
    require_writable(path)
    target = Path(path).expanduser()
    if target.exists() and not target.is_file():
        # A pipe or device, such as /dev/null, must be written to and never replaced.
        with target.open("wb") as stream:
            yield stream
        return
    target = target.resolve()  # write through a link
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        if error.filename not in (None, str(draft)):
            raise  # about some other file that the block used
        reason = error.strerror or error
        raise TandemfitError(f"Cannot write {os.fspath(path)}: {reason}.") from error
    finally:
        draft.unlink(missing_ok=True)
