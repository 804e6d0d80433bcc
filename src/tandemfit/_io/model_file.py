"""The container of every saved model: an npz archive of plain arrays and one JSON header.

The member `tandemfit` holds UTF-8 JSON as bytes: `format`, `kind`, `written_by` and `model`, the
last being the model's own header. Every other member is an array of numbers, dates or text.
Nothing is pickled, and the archive's checksums cover every byte that is used.
"""

import io
import json
import math
import os
import tokenize
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from tandemfit import __version__, _limits
from tandemfit._errors import TandemfitError
from tandemfit._io.atomic import StrPath, atomic_write
from tandemfit._io.migrations import UPGRADES
from tandemfit._text import format_bytes, quoted

FORMAT_VERSION = 3

_HEADER = "tandemfit"
_ARRAY_KINDS = "biufMmU"
_WORTH_PACKING = range(1 << 12, 1 << 23)
"""Bytes of whole numbers, such as the links of trees, which deflate to a fifth. Floats do not."""
# What zipfile, zlib, json and NumPy's header parser raise on bytes that they cannot use.
_UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError, EOFError),
    *(ValueError, TypeError, OverflowError, RuntimeError, OSError),
)

T = TypeVar("T")
Section = tuple[dict[str, Any], dict[str, NDArray[Any]]]
"""A header, and named arrays."""


@dataclass(frozen=True)
class ModelFile:
    """A model file's contents. The accessors check what they return."""

    kind: str
    header: Mapping[str, Any]
    arrays: Mapping[str, NDArray[Any]]
    name: str = "The model file"

    def value(self, key: str, expected: type[T]) -> T:
        """The header's entry `key`. A whole number passes as a float."""
        value = self.header.get(key)
        if expected is float and type(value) is int:
            value = float(value)
        if not isinstance(value, expected):
            raise self.damaged(f"its entry {quoted(key)} is missing or of the wrong type")
        return value

    def optional(self, key: str, expected: type[T]) -> T | None:
        """As `value`, but None where the entry is absent or null."""
        return None if self.header.get(key) is None else self.value(key, expected)

    def array(
        self,
        key: str,
        shape: Sequence[int | None] | None = None,
        *,
        kinds: str = "f",
        finite: bool = False,
    ) -> NDArray[Any]:
        """The array `key`, of `shape` (None: any length) and one of NumPy's dtype `kinds`."""
        array = self.arrays.get(key)
        if array is None or array.dtype.kind not in kinds:
            raise self.damaged(f"its array {quoted(key)} is missing or of the wrong type")
        if shape is not None and (
            array.ndim != len(shape)
            or any(want not in (None, have) for want, have in zip(shape, array.shape, strict=True))
        ):
            raise self.damaged(f"its array {quoted(key)} has the wrong shape")
        if finite and not np.isfinite(array).all():
            raise self.damaged(f"its array {quoted(key)} holds values that are not finite")
        return array

    def numbers(self, key: str, *shape: int | None, low: float = -np.inf) -> NDArray[np.float64]:
        """A finite array of floats, none of them below `low`."""
        values = self.array(key, shape, finite=True).astype(float, copy=False)
        if (values < low).any():
            raise self.damaged(f"its array {quoted(key)} holds values below {low:g}")
        return values

    def codes(self, key: str, n_levels: int, length: int | None = None) -> NDArray[np.intp]:
        """A vector of whole numbers from 0 to below `n_levels`."""
        codes = self.array(key, [length], kinds="i").astype(np.intp)
        if ((codes < 0) | (codes >= n_levels)).any():
            raise self.damaged(f"its array {quoted(key)} holds codes that are out of range")
        return codes

    def section(self, key: str) -> "ModelFile":
        """A nested part: the header's dictionary `key`, and the arrays named `key/...`."""
        prefix = f"{key}/"
        arrays = {
            name.removeprefix(prefix): array
            for name, array in self.arrays.items()
            if name.startswith(prefix)
        }
        return ModelFile(self.kind, self.optional(key, dict) or {}, arrays, self.name)

    def damaged(self, reason: str) -> TandemfitError:
        """The error to raise when the contents make no sense."""
        return _damaged(self.name, reason)


class Saveable(ABC):
    """A public model class. It is saved and pickled in one form, which holds no private class."""

    _kind: ClassVar[str]

    def __init_subclass__(cls, *, home: str | None = None, **options: Any) -> None:
        """``home`` is the public module that a pickle names, wherever the class's file moves."""
        super().__init_subclass__(**options)
        if home is not None:
            cls._kind, cls.__module__ = cls.__name__, home

    @abstractmethod
    def _has_model(self) -> bool: ...

    @abstractmethod
    def _to_file(self) -> Section: ...

    @classmethod
    @abstractmethod
    def _from_file(cls, file: ModelFile) -> Self: ...

    def save(self, path: StrPath) -> None:
        """Write a file for ``tandemfit.load``."""
        write_model(path, self._kind, *self._to_file())

    def __getstate__(self) -> dict[str, Any]:
        """The arguments as they stand, and any fitted model as the bytes of its file."""
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        if not self._has_model():
            return state
        _write_archive(stream := io.BytesIO(), "the model", self._kind, *self._to_file())
        arguments = {name: value for name, value in state.items() if not name.endswith("_")}
        return {**arguments, "model file": stream.getvalue()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model file" in (state := dict(state)):
            with zipfile.ZipFile(io.BytesIO(state.pop("model file"))) as archive:
                state = vars(self._from_file(_read_archive(archive, "The pickle"))) | state
        vars(self).update(state)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


def nest(sections: Mapping[str, Section], **header: Any) -> Section:
    """One section that holds the others, as ``ModelFile.section`` finds them."""
    arrays = {
        f"{name}/{key}": array for name, (_, own) in sections.items() for key, array in own.items()
    }
    return {**header, **{name: own for name, (own, _) in sections.items()}}, arrays


def write_model(
    path: StrPath, kind: str, header: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]
) -> None:
    """Write exactly to `path`, atomically. The same model always gives the same bytes."""
    with atomic_write(path) as stream:
        _write_archive(stream, os.fspath(path), kind, header, arrays)


def _write_archive(
    stream: IO[bytes],
    title: str,
    kind: str,
    header: Mapping[str, Any],
    arrays: Mapping[str, NDArray[Any]],
) -> None:
    envelope = {"format": FORMAT_VERSION, "kind": kind, "written_by": __version__, "model": header}
    text = json.dumps(envelope, default=_from_numpy).encode()
    members = {name: np.asarray(array) for name, array in arrays.items()}
    for name, array in members.items():
        if name == _HEADER or array.dtype.kind not in _ARRAY_KINDS:
            raise TypeError(f"A model file cannot hold {name!r}, an array of {array.dtype}.")
    _require_size(title, sum(array.nbytes for array in members.values()), len(text))
    members = {_HEADER: np.frombuffer(text, np.uint8), **members}
    with zipfile.ZipFile(stream, "w") as archive:
        for name, array in members.items():
            info = zipfile.ZipInfo(f"{name}.npy")
            if array.dtype.kind == "i" and array.nbytes in _WORTH_PACKING:
                npy.write_array(plain := io.BytesIO(), array, allow_pickle=False)
                archive.writestr(info, plain.getvalue(), zipfile.ZIP_DEFLATED, compresslevel=1)
                continue
            with archive.open(info, "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def read_model(path: StrPath) -> ModelFile:
    """Read and check a model file. Sizes are checked before anything is unpacked."""
    name = os.fspath(path)
    try:
        stream = Path(path).expanduser().open("rb")
    except OSError as error:
        raise TandemfitError(f"Cannot open the model file {name}: {error.strerror}.") from error
    with stream:
        if stream.read(2) != b"PK":
            raise _foreign(name)
        try:
            with zipfile.ZipFile(stream) as archive:
                return _read_archive(archive, name)
        except TandemfitError:
            raise
        except _UNREADABLE as error:
            raise _damaged(name, "it is cut short or its bytes have changed") from error


def _read_archive(archive: zipfile.ZipFile, name: str) -> ModelFile:
    members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
    first = members.pop(_HEADER, None)
    if first is None:
        raise _foreign(name)
    size = sum(info.file_size for info in members.values())
    _require_size(name, size, first.file_size)
    _limits.require_memory(size, f"the model in {name}")

    envelope = json.loads(_read_array(archive, first).tobytes())
    if not isinstance(envelope, dict):
        raise _foreign(name)
    outer = ModelFile("", envelope, {}, name)
    if (version := outer.value("format", int)) > FORMAT_VERSION:
        raise TandemfitError(
            f"{name} is in model format {version}, from a newer release of tandemfit; this one "
            f"({__version__}) reads formats up to {FORMAT_VERSION}. Upgrade tandemfit."
        )
    arrays = {key: _read_array(archive, info) for key, info in members.items()}
    kind, header = outer.value("kind", str), outer.value("model", dict)
    if version < FORMAT_VERSION and kind in UPGRADES:
        try:
            UPGRADES[kind](header, arrays)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise _damaged(name, "its parts do not fit together") from error
    return ModelFile(kind, header, arrays, name)


def _read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> NDArray[Any]:
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("not a compression that npz archives use")
    with archive.open(info) as member:
        # NumPy allocates whatever shape a member claims, so hold the claim against its size.
        old = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(member)
        claimed = math.prod(shape) * dtype.itemsize
        if dtype.kind not in _ARRAY_KINDS or claimed != info.file_size - member.tell():
            raise ValueError("not a plain array of the stated size")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)


def _require_size(name: str, array_bytes: int, header_bytes: int) -> None:
    for what, size, limit in (
        ("arrays", array_bytes, _limits.MAX_MODEL_BYTES),
        ("header", header_bytes, _limits.MAX_MODEL_HEADER_BYTES),
    ):
        if size > limit:
            raise TandemfitError(
                f"The {what} of {name} would take {format_bytes(size)}, over a model file's limit "
                f"of {format_bytes(limit)}. Fit fewer tasks or features in one model."
            )


def _from_numpy(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A model file's header cannot hold a {type(value).__name__}.")


def _foreign(name: str) -> TandemfitError:
    return TandemfitError(
        f"{name} is not a tandemfit model file. Those are written by `tandemfit fit -o` and by "
        "a model's `save`."
    )


def _damaged(name: str, reason: str) -> TandemfitError:
    return TandemfitError(f"{name} is damaged: {reason}. Copy it again, or fit the model again.")
