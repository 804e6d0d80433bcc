"""Any text file as UTF-8 with regular quotes, cut at row ends: what the fast parser needs.

A file that is in that form already is used where it lies. Others are converted once, to a
temporary file, with every row in its place so that row numbers still hold.
"""

import codecs
import csv
import re
import shutil
from collections.abc import Iterable, Iterator

import numpy as np

from tandemfit import _limits
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.files import File
from tandemfit._io.tables.guesses import Guesses
from tandemfit._text import format_bytes, quoted

_BLOCK_BYTES = 1 << 20
_QUOTE = ord('"')
# Left to choose among all encodings, a detector misreads short Western files.
_ENCODINGS = ("utf-8", "utf-16", "utf-32", "cp1252")
_CONTROLS = bytes(range(32))


def as_utf8(file: File, encoding: str | None, guesses: Guesses) -> File:
    """The file in UTF-8, from the stated encoding or the one that chardet finds."""
    found = next((name for name in map(_detect, _beyond_ascii(file)) if name != "utf-8"), "utf-8")
    if found == "cp1252" and not encoding:
        guesses.tell(
            "encoding",
            f"{file.name} is not UTF-8, so it was read as Windows-1252 (override with --encoding).",
        )
    encoding = encoding or found
    old_mac_line_ends = re.search(rb"\r[^\n]", file.read(0, 1 << 16))
    ready = encoding == found == "utf-8" and not old_mac_line_ends
    return file if ready else _transcode(file, encoding)


def text_start(file: File) -> int:
    """Where the text begins, after any byte-order mark."""
    return 3 if file.read(0, 3) == codecs.BOM_UTF8 else 0


def parse_records(
    lines: Iterable[str], separator: str, *, strict: bool = False
) -> Iterator[list[str]]:
    """The slow, forgiving parser: spaces may surround quotes, and a cell may hold a stray one."""
    csv.field_size_limit(max(csv.field_size_limit(), _limits.MAX_ROW_BYTES))
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def require_short_rows(file: File) -> None:
    """Refuse a line past the limit, in leaps from one line end to the last within that reach."""
    limit, start = _limits.MAX_ROW_BYTES, 0
    while (reach := start + limit) < file.size:
        for near in max(reach - 4096, start), start:
            if (end := file.read(near, reach).rfind(b"\n")) >= 0:
                start = near + end + 1
                break
        else:
            raise TandemfitError(
                f"{file.name} has a row longer than the limit of {format_bytes(limit)}. Is it a "
                "table?"
            )


def row_ends(file: File, separator: str) -> list[int] | None:
    """The offsets of row ends about a megabyte apart, or None if the quotes are irregular.

    With regular quotes, a line end closes a row exactly when an even number of quotes precede it.
    """
    beside_quote = np.zeros(256, bool)
    beside_quote[list(f'{separator}"\r\n'.encode())] = True
    ends, offset, quotes_before = [], text_start(file), 0
    with file.open() as stream:
        stream.seek(offset)
        while block := stream.read(_BLOCK_BYTES):
            rest = stream.readline()
            size = len(block) + len(rest)
            if _QUOTE in block or _QUOTE in rest:
                data = np.frombuffer(b"".join((b"\n", block, rest, b"\n")), np.uint8)
                quotes = np.flatnonzero(data == _QUOTE)
                opening, closing = (
                    quotes[quotes_before % 2 :: 2],
                    quotes[1 - quotes_before % 2 :: 2],
                )
                if not (
                    beside_quote[data[opening - 1]].all() and beside_quote[data[closing + 1]].all()
                ):
                    return None
                quotes_before += len(quotes)
            offset += size
            if quotes_before % 2 == 0:
                ends.append(offset)
    return None if quotes_before % 2 else ends


def requote(file: File, separator: str) -> File:
    """Write the file again with regular quotes. Runs of spaces count as one separator."""
    copy = file.blank_copy()
    consumed: list[str] = []

    def remember(lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            consumed.append(line)
            yield line

    with (
        file.path.open(encoding="utf-8-sig", newline="") as source,
        copy.path.open("w", encoding="utf-8", newline="") as target,
    ):
        writer = csv.writer(target, delimiter=separator)
        row = 1
        try:
            for record in parse_records(remember(source), separator):
                if len(consumed) > 1 or (record and record[-1].endswith("\n")):
                    # The forgiving parser lets an unclosed quote swallow the rows that follow.
                    list(parse_records(consumed, separator, strict=True))
                writer.writerow(record)
                consumed.clear()
                row += 1
        except csv.Error as error:
            raise TandemfitError(
                f'{file.name}, row {row}: a quote (") opens a cell and is never closed. Close it '
                "or remove it."
            ) from error
    return copy


def _beyond_ascii(file: File) -> Iterator[bytes]:
    """The blocks that can tell encodings apart, each ending between two characters of UTF-8."""
    with file.open() as stream:
        stream.seek(text_start(file))
        while block := stream.read(_BLOCK_BYTES):
            while len(block) < _BLOCK_BYTES + 3 and b"\x80" <= stream.peek()[:1] < b"\xc0":
                block += stream.read(1)
            if not block.isascii():
                yield block


def _detect(block: bytes) -> str:
    import chardet

    # chardet forgives a last character that is cut short, unless something follows.
    found = chardet.detect(block + bytes(4), max_bytes=_BLOCK_BYTES, include_encodings=_ENCODINGS)
    return codecs.lookup(found["encoding"] or "cp1252").name.removesuffix("-sig")


def _transcode(file: File, encoding: str) -> File:
    copy = file.blank_copy()
    try:
        with (
            file.path.open(encoding=encoding) as source,  # also makes every line end \n
            copy.path.open("w", encoding="utf-8", newline="") as target,
        ):
            shutil.copyfileobj(source, target)
    except LookupError as error:
        raise TandemfitError(
            f"{quoted(encoding)} is not a text encoding. Examples are utf-8, cp1252 and shift_jis."
        ) from error
    except UnicodeError as error:
        raise TandemfitError(
            f"{file.name} is not {encoding} text. If it is a table, pass its encoding with "
            "--encoding, or save it again as UTF-8."
        ) from error
    return copy
