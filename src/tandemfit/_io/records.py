"""How a record is stored: a table of its fields, from which it is both written and checked.

An axis is named by a size, or a sum of sizes and numbers, such as ``"d+1"``. A size that is not
known yet is taken from the first field that has it, and holds for the rest of that record.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.columnar import Arrays, leaves
from tandemfit._io.model_file import ModelFile
from tandemfit._text import quoted


@dataclass(frozen=True)
class Column:
    """The n values of one field in a file, as ``columnar`` lays them out."""

    file: ModelFile
    path: str
    n: int
    sizes: dict[str, Ints]
    """(n,) each."""

    @classmethod
    def of(cls, file: ModelFile, path: str, n: int = 1, **sizes: int | Ints) -> "Column":
        return cls(file, path, n, {name: np.broadcast_to(v, n) for name, v in sizes.items()})

    def at(self, key: str) -> "Column":
        return replace(self, path=f"{self.path}/{key}")

    def take(self, index: Ints) -> "Column":
        return replace(self, n=len(index), sizes={k: v[index] for k, v in self.sizes.items()})

    def size(self, axis: str) -> Ints:
        terms: Any = (
            int(term) if term.isdecimal() else self.sizes[term] for term in axis.split("+")
        )
        return sum(terms, np.zeros(self.n, np.intp))

    def damaged(self, fault: str) -> TandemfitError:
        return self.file.damaged(f"its array {quoted(self.path)} {fault}")


class Field(Protocol):
    def write(self, path: str, values: list[Any]) -> Arrays:
        """At least one value, as ``columnar`` lays them out."""

    def read(self, column: Column) -> list[Any]: ...


class Numbers:
    """An array of floats with these axes, or one float without any."""

    kinds, dtype = "f", np.dtype(float)

    def __init__(
        self, *axes: str, low: float = -np.inf, finite: bool = True, fewest_axes: int | None = None
    ) -> None:
        """With ``fewest_axes``, a value may lack the later ones."""
        self.axes, self.low, self.finite = axes, low, finite
        self.fewest_axes = len(axes) if fewest_axes is None else fewest_axes

    def write(self, path: str, values: list[Any]) -> Arrays:
        return leaves(path, [np.asarray(value, self.dtype) for value in values])

    def read(self, column: Column) -> list[Any]:
        values = column.file.array(column.path, kinds=self.kinds).astype(self.dtype, copy=False)
        shapes, is_stacked = self._shapes(column, values)
        lengths = np.abs(shapes).prod(axis=1)
        if lengths.sum() != values.size:
            raise column.damaged("has the wrong shape")
        self.check(column, values, lengths)
        if is_stacked:
            return list(values) if values.ndim > 1 else values.tolist()
        pieces = zip(np.split(values, np.cumsum(lengths)[:-1]), shapes.tolist(), strict=True)
        leaves = (piece.reshape([n for n in shape if n >= 0]) for piece, shape in pieces)
        return [leaf if leaf.ndim else leaf.item() for leaf in leaves]

    def _shapes(self, column: Column, values: NDArray[Any]) -> tuple[Ints, bool]:
        if is_stacked := f"{column.path}.shapes" not in column.file.arrays:
            shapes = np.tile(np.array(values.shape[1:], np.intp), (column.n, 1))
        else:
            shapes = column.file.array(f"{column.path}.shapes", [column.n, None], kinds="i")
        fits = self.fewest_axes <= shapes.shape[1] <= len(self.axes) and (shapes >= -1).all()
        for i, (axis, found) in enumerate(zip(self.axes, shapes.T, strict=False)):
            if axis.isidentifier():
                column.sizes.setdefault(axis, found.clip(0))
            fits &= ((found == column.size(axis)) | ((found < 0) & (i >= self.fewest_axes))).all()
        if not fits or (is_stacked and values.shape[:1] != (column.n,)):
            raise column.damaged("has the wrong shape")
        return shapes, is_stacked

    def check(self, column: Column, values: NDArray[Any], lengths: Ints) -> None:
        if self.finite and not np.isfinite(values).all():
            raise column.damaged("holds values that are not finite")
        if (values < self.low).any():
            raise column.damaged(f"holds values below {self.low:g}")


class Flags(Numbers):
    kinds, dtype = "b", np.dtype(bool)


class Codes(Numbers):
    """Whole numbers from ``low`` to below the size ``below``."""

    kinds, dtype = "i", np.dtype(np.intp)

    def __init__(self, *axes: str, below: str | None = None, low: int = 0, bits: int = 64) -> None:
        super().__init__(*axes, low=low)
        self.below, self.bits = below, bits

    def write(self, path: str, values: list[Any]) -> Arrays:
        return leaves(path, [np.asarray(value, f"int{self.bits}") for value in values])

    def check(self, column: Column, values: NDArray[Any], lengths: Ints) -> None:
        limit = np.repeat(column.size(self.below), lengths) if self.below else np.inf
        if ((values.ravel() < self.low) | (values.ravel() >= limit)).any():
            raise column.damaged("holds codes that are out of range")


class Text:
    def write(self, path: str, values: list[Any]) -> Arrays:
        return {path: np.array(values)}

    def read(self, column: Column) -> list[Any]:
        return list(column.file.array(column.path, [column.n], kinds="U").tolist())


@dataclass(frozen=True)
class Maybe:
    """A field, or ``None``."""

    field: Field

    def write(self, path: str, values: list[Any]) -> Arrays:
        if len(some := [value for value in values if value is not None]) == len(values):
            return self.field.write(path, values)
        present = np.array([value is not None for value in values])
        return {f"{path}.present": present, **write_any(self.field, path, some)}

    def read(self, column: Column) -> list[Any]:
        if (key := f"{column.path}.present") not in column.file.arrays:
            return self.field.read(column)
        present = column.file.array(key, [column.n], kinds="b")
        values = _read_some(self.field, column, np.flatnonzero(present))
        return [next(values) if there else None for there in present.tolist()]


@dataclass(frozen=True)
class Added:
    """A field that the first files of this format lack."""

    field: Field
    default: Any = None

    def write(self, path: str, values: list[Any]) -> Arrays:
        return self.field.write(path, values)

    def read(self, column: Column) -> list[Any]:
        there = any(key.startswith(column.path) for key in column.file.arrays)
        return self.field.read(column) if there else [self.default] * column.n


@dataclass(frozen=True)
class Many:
    """A tuple, of the size ``length`` if that is named."""

    field: Field
    length: str | None = None

    def write(self, path: str, values: list[Any]) -> Arrays:
        items = write_any(self.field, f"{path}/item", [*chain(*values)])
        return {f"{path}.lengths": np.array([*map(len, values)], np.int64), **items}

    def read(self, column: Column) -> list[Any]:
        lengths = column.file.array(f"{column.path}.lengths", [column.n], kinds="i")
        most = sum(array.size for array in column.file.arrays.values())
        wanted = column.size(self.length) if self.length else lengths.clip(0, most)
        if (lengths != wanted).any() or lengths.sum() > most:
            raise column.damaged("has the wrong length")
        items = _read_some(self.field, column.at("item"), np.repeat(np.arange(column.n), lengths))
        return [tuple(islice(items, length)) for length in lengths.tolist()]


class _Pair(NamedTuple):
    name: str
    value: Any


class Named:
    """A dictionary from names to a field."""

    def __init__(self, field: Field) -> None:
        self.pairs = Many(Record(_Pair, name=Text(), value=field))

    def write(self, path: str, values: list[Any]) -> Arrays:
        return self.pairs.write(path, [[*map(_Pair._make, value.items())] for value in values])

    def read(self, column: Column) -> list[Any]:
        return [*map(dict, self.pairs.read(column))]


class Record:
    """A class whose arguments are its attributes. ``fault`` says what is wrong with one, if any."""

    def __init__(
        self, cls: type, fault: Callable[[Any], str | None] | None = None, /, **fields: Field
    ) -> None:
        self.cls, self.fault, self.fields = cls, fault, fields

    def write(self, path: str, values: list[Any]) -> Arrays:
        arrays: Arrays = {}
        for name, field in self.fields.items():
            arrays |= field.write(f"{path}/{name}", [*map(attrgetter(name), values)])
        return arrays

    def read(self, column: Column) -> list[Any]:
        column = replace(column, sizes=dict(column.sizes))
        rows = zip(*(field.read(column.at(key)) for key, field in self.fields.items()), strict=True)
        records = [self.cls(**dict(zip(self.fields, row, strict=True))) for row in rows]
        if self.fault and (fault := next(filter(None, map(self.fault, records)), None)):
            raise column.file.damaged(fault)
        return records


class OneOf:
    """One of several records, known by the name of its kind."""

    def __init__(self, **kinds: Record) -> None:
        self.kinds, self.names = kinds, {record.cls: name for name, record in kinds.items()}

    def write(self, path: str, values: list[Any]) -> Arrays:
        names = [self.names[type(value)] for value in values]
        arrays = Text().write(f"{path}/kind", names)
        for kind in dict.fromkeys(names):
            some = [value for value, name in zip(values, names, strict=True) if name == kind]
            arrays |= self.kinds[kind].write(f"{path}/{kind}", some)
        return arrays

    def read(self, column: Column) -> list[Any]:
        names = np.array(Text().read(column.at("kind")))
        if not set(names) <= self.kinds.keys():
            raise column.at("kind").damaged("names a kind that this release does not know")
        values = {
            name: _read_some(record, column.at(name), np.flatnonzero(names == name))
            for name, record in self.kinds.items()
        }
        return [next(values[name]) for name in names.tolist()]


def write_any(field: Field, path: str, values: list[Any]) -> Arrays:
    """No values need no arrays."""
    return field.write(path, values) if values else {}


def _read_some(field: Field, column: Column, index: Ints) -> Iterator[Any]:
    return iter(field.read(column.take(index)) if len(index) else ())
