"""Checksums of stored files. They lie in the folder that they cover, one list for each rank that wrote there."""

import json
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from verl_like.errors import InputError
from verl_like.sharded.disk_progress import Tick

LISTS = "checksums.*.crc32"
PIECE_BYTES = 16 * 2**20
READING_THREADS = 8


class Damaged(InputError):
    """A stored file is missing, or is no longer what was written."""


def write(folder: Path, files: Iterable[Path], rank: int = 0, tick: Tick = lambda: None) -> None:
    """`files` lie directly in `folder`."""
    checksums = {file.name: _checksum(file, tick) for file in sorted(files)}
    if checksums:
        (folder / LISTS.replace("*", str(rank))).write_text(json.dumps(checksums, indent=2) + "\n")


def verify(folder: Path) -> None:
    """Reads every listed file. A folder without lists passes."""
    expected: dict[Path, str] = {}
    for path in sorted(folder.glob(LISTS)):
        expected |= _read_list(path)
    with ThreadPoolExecutor(READING_THREADS) as threads:
        list(threads.map(_verify_file, expected.keys(), expected.values()))


def _read_list(path: Path) -> dict[Path, str]:
    try:
        return {path.with_name(name): checksum for name, checksum in json.loads(path.read_text()).items()}
    except (OSError, ValueError, AttributeError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from None


def _verify_file(file: Path, expected: str) -> None:
    try:
        actual = _checksum(file)
    except OSError as error:
        raise Damaged(f"{file} cannot be read: {error.strerror}.") from None
    if actual != expected:
        raise Damaged(
            f"{file} is damaged: its checksum is {actual}, and was {expected} when it was saved. "
            f"(If you changed the file on purpose, delete the {LISTS} beside it.)"
        )


def _checksum(file: Path, tick: Tick = lambda: None) -> str:
    checksum = 0
    with file.open("rb") as stream:
        while piece := stream.read(PIECE_BYTES):
            checksum = zlib.crc32(piece, checksum)
            tick()
    return f"{checksum:08x}"
