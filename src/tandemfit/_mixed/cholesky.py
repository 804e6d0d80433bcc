"""The sparse Cholesky factor of I + Σᵢ wᵢ zᵢ zᵢᵀ, and the entries of its inverse that rows touch.

Each row zᵢ has m entries, at ascending columns ``index[i]``: a few for each of its groupings.
Columns are eliminated in their order, so the largest grouping should come first. Nested groupings
then cause no fill. Crossed ones fill the last columns in, and that *tail* is left to LAPACK.

A symmetric matrix is one flat array of its lower triangle: the compressed columns of the head,
diagonal first, and then the tail in Fortran order. The rows below a column's diagonal are a clique
of the pattern, as are the columns of any zᵢ, so every step either adds an outer product to a clique
or multiplies a vector by one.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.compiled import CodeMatrix, Codes, Matrix, Out, Vector, kernel, subroutine
from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_CROSSED_EFFECTS, require_memory

_DENSE = 0.3
"""The tail starts at the first column that fills this share of its rows."""


@dataclass(frozen=True)
class Pattern:
    """Where the factor can be other than zero, whatever the values and weights."""

    size: int
    starts: Ints
    """(head + 1,)"""
    rows: Ints

    @classmethod
    def of(cls, index: Ints, size: int, fix: str = "") -> "Pattern":
        """``fix`` ends the error for a pattern that is too large."""
        entries = Segments.of(index.ravel(), size)
        bounds = np.append(entries.starts, index.size)
        starts, limit = np.zeros(size + 1, np.intp), MAX_CROSSED_EFFECTS**2 // 2
        room, head = min(index.size * index.shape[1], 1 << 22) + size, -1
        while head < 0:
            rows = np.empty(room, np.intp)
            work = np.full((3, size), -1)
            head = _trace(index, entries.order, bounds, _DENSE, work, starts, rows)
            if size - head > MAX_CROSSED_EFFECTS if head >= 0 else room >= limit:
                raise TandemfitError(
                    "The groupings cross too widely for an exact likelihood: beside the largest, "
                    f"they tie over {MAX_CROSSED_EFFECTS:,} effects to one another. {fix}".strip()
                )
            room = min(4 * room, limit)
        starts = starts[: head + 1]
        require_memory(48 * (starts[-1] + (size - head) ** 2), "the exact likelihood", fix)
        shift = np.repeat(np.arange(head) * size, np.diff(starts))
        return cls(size, starts, np.sort(rows[: starts[-1]] + shift) - shift)

    @property
    def head(self) -> int:
        return len(self.starts) - 1

    def tail(self, values: Floats) -> Floats:
        """The dense corner of a matrix, as a view."""
        width = self.size - self.head
        return values[len(self.rows) :].reshape(width, width).T

    def factor(self, index: Ints, z: Floats, weight: Floats) -> "Cholesky":
        """For rows z (n, m) and weights (n,). Raises ``LinAlgError`` where rounding defeats it."""
        width = self.size - self.head
        values = np.zeros(len(self.rows) + width**2)
        values[self.starts[:-1]] = values[len(self.rows) :: width + 1] = 1
        log_det = _factor(self.starts, self.rows, self.size, index, z, weight, values)
        if width:
            tail, failed = lapack.dpotrf(self.tail(values), lower=1, clean=0, overwrite_a=1)
            log_det += np.nan if failed else 2 * np.log(tail.diagonal()).sum()
        if not np.isfinite(log_det):
            raise np.linalg.LinAlgError("not positive definite")
        return Cholesky(self, values, float(log_det))


@dataclass(frozen=True)
class Cholesky:
    pattern: Pattern
    values: Floats
    log_det: float

    def solve(self, right: Floats) -> Floats:
        """A⁻¹ times (size, k)."""
        pattern, result = self.pattern, np.array(right, float, order="C")
        _substitute(pattern.starts, pattern.rows, self.values, False, result)
        if result[pattern.head :].size:
            tail = pattern.tail(self.values)
            result[pattern.head :] = lapack.dpotrs(tail, result[pattern.head :], lower=1)[0]
        _substitute(pattern.starts, pattern.rows, self.values, True, result)
        return result

    def inverse(self) -> "SelectedInverse":
        pattern, values = self.pattern, self.values.copy()
        if pattern.head < pattern.size:
            lapack.dpotri(pattern.tail(values), lower=1, overwrite_c=1)
        _invert(pattern.starts, pattern.rows, pattern.size, np.empty(pattern.size), values)
        return SelectedInverse(pattern, values)


@dataclass(frozen=True)
class SelectedInverse:
    """A⁻¹ on the factor's pattern."""

    pattern: Pattern
    values: Floats

    def times(self, index: Ints, z: Floats) -> Floats:
        """(n, m) each A⁻¹zᵢ, at zᵢ's own columns. These must all occur in one of A's rows."""
        pattern, result = self.pattern, np.empty(z.shape)
        _times(pattern.starts, pattern.rows, pattern.size, self.values, index, z, result)
        return result


@kernel
def _trace(
    index: CodeMatrix,
    entries: Codes,
    bounds: Codes,
    dense: float,
    work: Out[CodeMatrix],
    starts: Out[Codes],
    rows: Out[Codes],
) -> int:
    """List each column's rows, unsorted: A's own, and its children's in the elimination tree.

    Returns the length of the head, or -1 if ``rows`` is too short.
    """
    size, m = work.shape[1], index.shape[1]
    seen, child, sibling = work[0], work[1], work[2]
    end = 0
    for column in range(size):
        if end + size - column > len(rows):
            return -1
        rows[end], seen[column], parent = column, column, size
        end += 1
        for entry in range(bounds[column], bounds[column + 1]):
            i, place = divmod(entries[entry], m)
            for later in range(place + 1, m):
                row = index[i, later]
                if seen[row] != column:
                    rows[end], seen[row], parent = row, column, min(parent, row)
                    end += 1
        below = child[column]
        while below >= 0:
            for slot in range(starts[below] + 1, starts[below + 1]):
                row = rows[slot]
                if seen[row] != column:
                    rows[end], seen[row], parent = row, column, min(parent, row)
                    end += 1
            below = sibling[below]
        if end - starts[column] > dense * (size - column):
            return column
        starts[column + 1] = end
        if parent < size:
            sibling[column], child[parent] = child[parent], column
    return size


@subroutine
def _find(rows: Ints, low: int, high: int, row: int) -> int:
    """The slot of ``row`` among ``rows[low:high]``."""
    while rows[low] != row:
        middle = (low + high) >> 1
        if rows[middle] > row:
            low, high = low + 1, middle
        else:
            low = middle
    return low


@subroutine
def _add_outer(
    starts: Ints,
    rows: Ints,
    size: int,
    values: Floats,
    index: Ints,
    vector: Floats,
    first: int,
    stop: int,
    scale: float,
) -> None:
    """Add scale · vvᵀ, where v is ``vector[first:stop]`` at the columns ``index[first:stop]``."""
    head = len(starts) - 1
    for a in range(first, stop):
        column, factor = index[a], scale * vector[a]
        if column < head:
            slot = starts[column] - 1
            for b in range(a, stop):
                slot = _find(rows, slot + 1, starts[column + 1], index[b])
                values[slot] += factor * vector[b]
        else:
            base = len(rows) + (column - head) * (size - head) - head
            for b in range(a, stop):
                values[np.uintp(base + index[b])] += factor * vector[np.uintp(b)]


@subroutine
def _multiply(
    starts: Ints,
    rows: Ints,
    size: int,
    values: Floats,
    index: Ints,
    vector: Floats,
    first: int,
    stop: int,
    result: Floats,
    shift: int,
) -> None:
    """Write the matrix times v, as above, to ``result[first + shift : stop + shift]``."""
    head = len(starts) - 1
    for a in range(first, stop):
        result[a + shift] = 0.0
    for a in range(first, stop):
        column, own = index[a], vector[a]
        if column < head:
            slot = starts[column]
            total = values[slot] * own
            for b in range(a + 1, stop):
                slot = _find(rows, slot + 1, starts[column + 1], index[b])
                total += values[slot] * vector[b]
                result[b + shift] += values[slot] * own
        else:
            base = len(rows) + (column - head) * (size - head) - head
            total = values[base + column] * own
            for b in range(a + 1, stop):
                value = values[np.uintp(base + index[b])]
                total += value * vector[np.uintp(b)]
                result[np.uintp(b + shift)] += value * own
        result[a + shift] += total


@kernel
def _factor(
    starts: Codes,
    rows: Codes,
    size: int,
    index: CodeMatrix,
    z: Matrix,
    weight: Vector,
    values: Out[Vector],
) -> float:
    """Add the rows, and eliminate the head as LDLᵀ. Returns the head's log-determinant."""
    m, columns, entries = z.shape[1], index.reshape(index.size), z.reshape(z.size)
    for i in range(len(z)):
        _add_outer(starts, rows, size, values, columns, entries, i * m, (i + 1) * m, weight[i])
    log_det = 0.0
    for column in range(len(starts) - 1):
        first, stop = starts[column] + 1, starts[column + 1]
        pivot = values[first - 1]
        log_det += np.log(pivot)
        for slot in range(first, stop):
            values[slot] /= pivot
        _add_outer(starts, rows, size, values, rows, values, first, stop, -pivot)
    return log_det


@kernel
def _substitute(starts: Codes, rows: Codes, values: Vector, back: bool, right: Out[Matrix]) -> None:
    head, k = len(starts) - 1, right.shape[1]
    if back:
        for column in range(head - 1, -1, -1):
            for j in range(k):
                right[column, j] /= values[starts[column]]
            for slot in range(starts[column] + 1, starts[column + 1]):
                for j in range(k):
                    right[column, j] -= values[slot] * right[rows[slot], j]
    else:
        for column in range(head):
            for slot in range(starts[column] + 1, starts[column + 1]):
                for j in range(k):
                    right[rows[slot], j] -= values[slot] * right[column, j]


@kernel
def _invert(starts: Codes, rows: Codes, size: int, work: Out[Vector], values: Out[Vector]) -> None:
    """Takahashi's recurrence. With l below pivot d, and S inverted so far: -Sl and 1/d + lᵀSl."""
    for column in range(len(starts) - 2, -1, -1):
        first, stop = starts[column] + 1, starts[column + 1]
        _multiply(starts, rows, size, values, rows, values, first, stop, work, -first)
        diagonal = 1 / values[first - 1]
        for slot in range(first, stop):
            diagonal += values[slot] * work[slot - first]
            values[slot] = -work[slot - first]
        values[first - 1] = diagonal


@kernel
def _times(
    starts: Codes,
    rows: Codes,
    size: int,
    values: Vector,
    index: CodeMatrix,
    z: Matrix,
    result: Out[Matrix],
) -> None:
    m, columns, entries = z.shape[1], index.reshape(index.size), z.reshape(z.size)
    flat = result.reshape(result.size)
    for i in range(len(z)):
        _multiply(starts, rows, size, values, columns, entries, i * m, (i + 1) * m, flat, 0)
