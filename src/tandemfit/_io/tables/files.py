"""From what the user typed (paths, a folder, a pattern, `-`) to plain files that can be sought."""

import bz2
import glob
import gzip
import lzma
import os
import re
import shutil
import sys
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import IO, Any, Literal
from urllib.parse import unquote

from tandemfit._errors import TandemfitError
from tandemfit._io.atomic import StrPath
from tandemfit._text import listing

Paths = StrPath | Sequence[StrPath]
InputFormat = Literal["text", "parquet", "workbook"]

_TABLE_NAME = re.compile(r"\.(csv|tsv|txt|parquet|pq|xls[xmb]?|ods)(\.(gz|bz2|xz|zip))?$", re.I)
_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


class Scratch:
    """A temporary file, removed with its last user. Copies in other processes only borrow it."""

    def __init__(self) -> None:
        handle, name = tempfile.mkstemp(prefix="tandemfit-")
        os.close(handle)
        self.path = Path(name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)


@dataclass(frozen=True)
class File:
    """Bytes at `path`, known to the user as `name`."""

    name: str
    path: Path
    keys: tuple[tuple[str, str], ...] = ()  # columns given by folders named like store=7
    scratch: Scratch | None = None

    @contextmanager
    def open(self) -> Iterator[BufferedReader]:
        try:
            with self.path.open("rb") as stream:
                yield stream
        except OSError as error:
            raise TandemfitError(f"Cannot read {self.name}: {error.strerror or error}.") from error

    def read(self, start: int, stop: int) -> bytes:
        with self.open() as stream:
            stream.seek(start)
            return stream.read(stop - start)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def blank_copy(self) -> "File":
        """An empty temporary file under the same name, to hold a converted form of this one."""
        scratch = Scratch()
        return replace(self, path=scratch.path, scratch=scratch)

    def filled_from(self, stream: IO[bytes]) -> "File":
        copy = self.blank_copy()
        with copy.path.open("wb") as target:
            shutil.copyfileobj(stream, target, 1 << 20)
        return copy


def find_files(paths: Paths) -> list[File]:
    """The files meant: in the order given, and in name order within a folder or pattern."""
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not names:
        raise TandemfitError("No file was given.")
    return [file for name in names for file in _expand(os.fspath(name))]


def unpack(file: File) -> tuple[File, InputFormat]:
    """The file without its compression, and its format. Contents decide, never the extension."""
    start = file.read(0, 8)
    try:
        for magic, opener in _UNPACKERS.items():
            if re.match(magic, start):
                with opener(file.path) as stream:
                    file = file.filled_from(stream)
        if start.startswith(b"PK\x03\x04"):
            file = _unzip(file)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise TandemfitError(f"Cannot unpack {file.name}, which may be damaged: {error}") from error
    start = file.read(0, 8)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return file, "workbook"
    return file, "parquet" if start.startswith(b"PAR1") and not _is_text(start) else "text"


def _is_text(start: bytes) -> bool:
    return all(byte >= 32 or byte in b"\t\r\n" for byte in start)


def _unzip(file: File) -> File:
    """The one table in a zip archive. Workbooks are zip archives too, and stay as they are."""
    with zipfile.ZipFile(file.path) as archive:
        names = archive.namelist()
        if "[Content_Types].xml" in names or "content.xml" in names:
            return file
        if "tandemfit.npy" in names:
            raise TandemfitError(f"{file.name} is a model, but a table is needed in its place.")
        tables = [name for name in names if _is_table(Path(name))]
        if len(tables) != 1:
            held = f"several tables, {listing(tables)}" if tables else "no table"
            raise TandemfitError(f"The archive {file.name} holds {held}. Unpack it first.")
        try:
            with archive.open(tables[0]) as stream:
                return file.filled_from(stream)
        except RuntimeError as error:  # a password, or an unknown compression
            raise zipfile.BadZipFile(error) from error


def _expand(name: str) -> list[File]:
    if name == "-":
        return [File("standard input", Path()).filled_from(sys.stdin.buffer)]
    path = Path(name).expanduser()
    if path.is_file():
        return [File(name, path.resolve())]
    if path.is_dir():
        found = [file for file in path.rglob("*") if _is_table(file.relative_to(path))]
        files = [_in_folder(file, path) for file in sorted(found, key=_natural) if file.is_file()]
        if not files:
            raise TandemfitError(f"The folder {name} holds no CSV, Parquet or Excel file.")
        return files
    if path.exists():  # a pipe, which can be read only once
        pipe = File(name, path)
        with pipe.open() as stream:
            return [pipe.filled_from(stream)]
    if "://" in name:
        raise TandemfitError(f"{name} is an address. Download the file, and give its path.")
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
    if files := [File(m, Path(m).resolve()) for m in sorted(matches, key=_natural)]:
        return [file for file in files if file.path.is_file()] or _expand(matches[0])
    raise TandemfitError(
        f"No file matches {name}." if glob.has_magic(name) else f"There is no file {name}."
    )


def _is_table(relative: Path) -> bool:
    """Tables, apart from hidden files, Spark's bookkeeping and Excel's lock files."""
    hidden = any(part.startswith((".", "_", "~$")) for part in relative.parts)
    return not hidden and bool(_TABLE_NAME.search(relative.name))


def _in_folder(path: Path, folder: Path) -> File:
    pairs = [part.partition("=") for part in path.relative_to(folder).parts[:-1] if "=" in part]
    keys = tuple(
        (unquote(key), "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value))
        for key, _, value in pairs
    )
    return File(str(path), path.resolve(), keys)


def _natural(path: StrPath) -> list[str]:
    """Sorts part.2 before part.10."""
    return [piece.zfill(20) for piece in re.split(r"(\d+)", os.fspath(path))]
