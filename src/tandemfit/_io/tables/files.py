"""A file that can be sought, without its compression, and its format."""

import bz2
import gzip
import lzma
import math
import os
import re
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import IO, Any, Literal

from tandemfit import _limits
from tandemfit._errors import TandemfitError
from tandemfit._io.atomic import NO_ROOM
from tandemfit._text import format_bytes, listing

InputFormat = Literal[
    "text", "parquet", "workbook", "Feather", "Stata", "SPSS", "SAS", "SAS transport"
]

_TABLE_NAME = re.compile(
    r"\.(csv|tsv|txt|parquet|pq|xls[xmb]?|ods|feather|arrow|dta|z?sav|sas7bdat|xpt)"
    r"(\.(gz|bz2|xz|zip))?$",
    re.I,
)
_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_FORMATS: dict[bytes, InputFormat] = {
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "workbook",
    rb"PAR1.{0,3}[^ -\xff\t\r\n]": "parquet",
    rb"ARROW1\0\0|\xff\xff\xff\xff": "Feather",
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01": "Stata",
    rb"\$FL[23]@\(#\)": "SPSS",
    rb"\0{12}\xc2\xea\x81\x60": "SAS",
    rb"HEADER RECORD\*{7}LIB": "SAS transport",
}
_UNREAD = {
    rb"RD[XAB][23]\n|X\n\0\0\0[\x02\x03]": "an R data file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"\x89HDF\r\n|CDF[\x01\x02\x05]": "an HDF5 or NetCDF file",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"FEA1\0": "in the first version of Feather",
    rb"\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "packed with zstd, 7z or rar",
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
    is_excerpt: bool = False  # whether the user's file holds more than the table, such as notes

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

    def filled_from(self, stream: IO[bytes], most: float = math.inf) -> "File":
        copy = self.blank_copy()
        with copy.path.open("wb") as target:
            while block := stream.read(1 << 20):
                target.write(block)
                if target.tell() > most:
                    raise self.swollen(most)
        return copy

    def swollen(self, most: float) -> TandemfitError:
        return TandemfitError(
            f"{self.name} unpacks to more than {format_bytes(most)}, the limit for a file of its "
            "size. If it is a table, give it unpacked, as CSV."
        )


def unpack(file: File) -> tuple[File, InputFormat]:
    """The file without its compression, and its format. Contents decide, never the extension."""
    start = file.read(0, 8)
    most = max(_limits.MAX_UNPACKED_BYTES, _limits.MAX_UNPACKED_RATIO * file.size)
    try:
        for magic, opener in _UNPACKERS.items():
            if re.match(magic, start):
                with opener(file.path) as stream:
                    file = file.filled_from(stream, most)
        # Twice, since an archive's one table may be a workbook, which is an archive too.
        for _ in range(2):
            if file.read(0, 4) == b"PK\x03\x04":
                file = _unzip(file, most)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None) in NO_ROOM:
            raise
        raise TandemfitError(f"Cannot unpack {file.name}, which may be damaged: {error}") from error
    start = file.read(0, 32)
    for magic, what in _UNREAD.items():
        if re.match(magic, start):
            raise TandemfitError(f"{file.name} is {what}. Save the table as CSV or Parquet.")
    forms = (form for magic, form in _FORMATS.items() if re.match(magic, start, re.DOTALL))
    return file, next(forms, "text")


def is_table(relative: Path) -> bool:
    """Tables, apart from hidden files, Spark's bookkeeping and Excel's lock files."""
    hidden = any(part.startswith((".", "_", "~$")) for part in relative.parts)
    return not hidden and bool(_TABLE_NAME.search(relative.name))


def _unzip(file: File, most: float) -> File:
    """The one table in a zip archive. Workbooks are zip archives too, and stay as they are."""
    with zipfile.ZipFile(file.path) as archive:
        names = archive.namelist()
        if "[Content_Types].xml" in names or "content.xml" in names:
            if sum(member.file_size for member in archive.infolist()) > most:
                raise file.swollen(most)
            return file
        if "tandemfit.npy" in names:
            raise TandemfitError(f"{file.name} is a model, but a table is needed in its place.")
        tables = [name for name in names if is_table(Path(name))]
        if len(tables) != 1:
            held = f"several tables, {listing(tables)}" if tables else "no table"
            raise TandemfitError(f"The archive {file.name} holds {held}. Unpack it first.")
        try:
            with archive.open(tables[0]) as stream:
                return replace(file.filled_from(stream, most), is_excerpt=True)
        except RuntimeError as error:  # a password, or an unknown compression
            raise zipfile.BadZipFile(error) from error
