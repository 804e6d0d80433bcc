"""Eight numbers as one value, for kernels that work on eight small matrices at once.

A loop over one 14 × 14 matrix is too short to vectorise, and LAPACK spends longer on arriving than
on arithmetic. With one task in each lane of a vector register, the textbook scalar algorithm runs
on eight tasks at full speed. LLVM splits the vectors for processors whose registers are narrower.

``Lanes`` have + − × ÷, ``abs`` and ``>``, which gives 1 or 0; a float stands for eight of itself.
The functions here exist only inside kernels, where ``lanes_llvm`` gives them their meaning.
"""

from typing import Any, TypeAlias

from tandemfit._engine.arrays import Floats

WIDTH = 8

Lanes: TypeAlias = Any
Grid: TypeAlias = Any
"""A matrix of ``Lanes``, with ``g[i, j]``, ``g[i, j, lane]``, ``rows``, ``columns`` and ``T``.

A row's lanes are consecutive in memory, so ``g[i, 0, n]`` is the n-th number of row i.
"""


def grid(rows: int, columns: int) -> Grid:
    """A new grid of zeros."""


def fetch(stack: Floats, first: int, i: int, j: int) -> Lanes:
    """Entry (i, j) of the eight matrices from ``first`` on; 0 for those past the stack's end."""


def put(stack: Floats, first: int, i: int, j: int, value: Lanes) -> None:
    """The reverse of ``fetch``."""


def load(stack: Floats, b: int, i: int, j: int) -> Lanes:
    """The j-th eight numbers of row i of matrix b; 0 past the row's end."""


def store(stack: Floats, b: int, i: int, j: int, value: Lanes) -> None:
    """The reverse of ``load``, for a stack that is written from start to end.

    Numbers past the row's end spill into the next row, since masking them is slow on AMD's cores.
    """


def spread(value: float) -> Lanes:
    """The value in every lane."""


def where(condition: Lanes, yes: Lanes, no: Lanes) -> Lanes:
    """``yes`` in the lanes where the condition is not 0."""


def root(value: Lanes) -> Lanes:
    """Square roots."""


def total(value: Lanes) -> Any:
    """The sum of the lanes."""


def prefetch(matrix: Floats, row: int, column: int) -> None:
    """Start to bring an entry into the cache."""


def prefetch_entry(vector: Any, place: int) -> None:
    """The same for a vector. A ``place`` past its end does no harm."""


def add_pair(values: Floats, place: Any, first: float, second: float) -> None:
    """Add to a vector's entry at an unsigned 32-bit ``place`` and to the next, in one step."""
