"""The stated limits. Past one, work is refused at once rather than failing slowly."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from tandemfit._errors import TandemfitError
from tandemfit._text import format_bytes

MAX_FEATURES = 10_000  # after encoding; every solve holds a few features × features matrices
MAX_CATEGORIES = 1_000  # in one column
MAX_INFERRED_LEVELS = 100_000  # in a text column that becomes a random intercept by itself
MAX_CLASSES = 100  # each is a model of its own
MAX_FORMULA_LENGTH = 5_000  # characters
MAX_FIXED_EFFECTS = 2_000  # columns of a formula
MAX_COVARIANCES = 300  # variances and correlations of a formula's random effects
MAX_CROSSED_EFFECTS = 12_000  # random effects that end up in one dense matrix
MAX_QUADRATURE_NODES = 100
MAX_HORIZON = 10_000
MAX_COLUMNS = 50_000  # in a file
MAX_ROW_BYTES = 16_000_000  # in a text file
MAX_BLANK_VALUES = 1_000_000  # in a file of one column; a longer run of blank rows is padding
# A packed file may unpack to this size, or to this multiple of its own, whichever is more.
MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO = 250_000_000, 200
# Likewise for the rectangle of a workbook's sheet, against the cells that hold something.
MAX_SHEET_CELLS, MAX_SHEET_RATIO = 5_000_000, 50
MAX_MODEL_BYTES = 16_000_000_000  # unpacked
MAX_MODEL_HEADER_BYTES = 256_000_000

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controllers that a line of the first names: none in version 2.
_MEMORY_LIMITS = {"": "memory.max", "memory": "memory.limit_in_bytes"}


def require_at_most(count: int, limit: int, what: str, fix: str = "") -> None:
    """Refuse `count` of `what` (a plural noun) when that is over `limit`."""
    if count > limit:
        raise TandemfitError(f"{count:,} {what} are over the limit of {limit:,}. {fix}".strip())


def require_memory(size: float, what: str, fix: str = "") -> None:
    """Refuse work whose `size` in bytes exceeds all the memory there is. `what` is a subject."""
    total = total_memory()
    if size > total:
        raise TandemfitError(
            f"{what[:1].upper()}{what[1:]} needs about {format_bytes(size)} of memory, and this "
            f"machine has {format_bytes(total)}. {fix}".strip()
        )


@cache
def total_memory() -> int:
    """Bytes of physical memory, or the container's share of it."""
    import psutil

    sizes = [psutil.virtual_memory().total]
    for limit in _limit_files():
        with suppress(ValueError, OSError):
            sizes.append(int(limit.read_text()))
    return min(sizes)


def _limit_files() -> Iterator[Path]:
    """Of this process's cgroup and each one above it: a Slurm job's limit is on a parent."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if name := _MEMORY_LIMITS.get(controllers):
                own = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / up / name for up in (own, *own.parents))
