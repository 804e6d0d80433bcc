"""From what the user typed (paths, folders, patterns, `-`) to the files that it means."""

import glob
import os
import re
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from tandemfit._errors import TandemfitError
from tandemfit._io.atomic import StrPath
from tandemfit._io.tables.files import File, is_table
from tandemfit._text import name_key

Paths = StrPath | Sequence[StrPath]

# These formats keep deleted and replaced rows in their Parquet files. Only a log tells which.
_LAKES = {
    "_delta_log": "a Delta Lake",
    "metadata/*.metadata.json": "an Iceberg",
    ".hoodie": "a Hudi",
}


def find_files(paths: Paths, expected: Collection[str] = ()) -> list[File]:
    """The files meant: in the order given, and in name order within a folder or pattern.

    A folder named like store=7 gives a column if it lies within a folder that was given, if it
    differs between the files, or if that column is `expected`.
    """
    names = [paths] if isinstance(paths, str | os.PathLike) else paths
    if not names:
        raise TandemfitError("No file was given.")
    files = [file for name in names for file in _open(os.fspath(name))]
    if len(files) > 1 or not Path(names[0]).is_file():
        _refuse_lakes(files)
    keys = [_folder_keys(Path(file.name)) for file in files]
    wanted = set(map(name_key, expected))
    shared = [
        key
        for key, value in keys[0].items()
        if all(key in own for own in keys)
        and (name_key(key) in wanted or any(own[key] != value for own in keys))
    ]
    return [
        replace(file, keys=tuple(({key: own[key] for key in shared} | dict(file.keys)).items()))
        for file, own in zip(files, keys, strict=True)
    ]


def leads_to(name: str, path: Path) -> bool:
    """Whether reading `name` would read the regular file at `path`, under any of its names."""
    try:
        if name == "-":
            return os.path.samestat(os.fstat(0), path.stat()) and path.is_file()
        return path.is_file() and any(file.path.samefile(path) for file in _expand(name))
    except (OSError, TandemfitError):
        return False


def _open(name: str) -> list[File]:
    """Standard input and pipes can be read only once, so they are copied."""
    path = Path(name).expanduser()
    if name == "-":
        if sys.stdin is None:
            raise TandemfitError("Standard input is closed, so - cannot be read.")
        return [File("standard input", Path()).filled_from(sys.stdin.buffer)]
    if path.exists() and not path.is_file() and not path.is_dir():
        with path.open("rb") as stream:
            return [File(name, path).filled_from(stream)]
    return _expand(name)


def _expand(name: str) -> list[File]:
    path = Path(name).expanduser()
    if path.is_file():
        return [File(name, path.resolve())]
    if path.is_dir():
        if files := _in_folder(path):
            return files
        raise TandemfitError(f"The folder {name} holds no CSV, Parquet or Excel file.")
    if "://" in name:
        raise TandemfitError(f"{name} is an address. Download the file, and give its path.")
    found: dict[str, File] = {}
    matches = glob.glob(str(path), recursive=True)  # noqa: PTH207 (the pattern may be absolute)
    for match in map(Path, sorted(matches, key=_natural)):
        if match.is_file() and not re.match(r"~\$|_(SUCCESS|\w*metadata)$", match.name):
            found.setdefault(str(match), File(str(match), match.resolve()))
    # Folders count only where a pattern matches no file, since `data/*` may meet `data/old`.
    for match in map(Path, () if found else sorted(matches, key=_natural)):
        found |= {file.name: file for file in _in_folder(match)}
    if found:
        return list(found.values())
    raise TandemfitError(
        f"No file matches {name}." if glob.has_magic(name) else f"There is no file {name}."
    )


def _in_folder(folder: Path) -> list[File]:
    paths = [path for path in folder.rglob("*") if is_table(path.relative_to(folder))]
    return [
        File(str(path), path.resolve(), tuple(_folder_keys(path.relative_to(folder)).items()))
        for path in sorted(paths, key=_natural)
        if path.is_file()
    ]


def _folder_keys(path: Path) -> dict[str, str]:
    pairs = [part.partition("=") for part in path.parts[:-1] if "=" in part]
    return {
        unquote(key): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, _, value in pairs
    }


def _refuse_lakes(files: Sequence[File]) -> None:
    folders = {up for file in files if file.path.suffix == ".parquet" for up in file.path.parents}
    for folder in sorted(folders):
        for log, kind in _LAKES.items():
            if any(folder.glob(log)):
                raise TandemfitError(
                    f"{folder} is {kind} table, whose files still hold rows that were deleted or "
                    "replaced. Export its current rows to Parquet or CSV, and give that."
                )


def _natural(path: StrPath) -> list[str]:
    """Sorts part.2 before part.10."""
    return [piece.zfill(20) for piece in re.split(r"(\d+)", os.fspath(path))]
