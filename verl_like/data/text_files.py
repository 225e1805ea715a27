"""Lines and JSON from text files, as people save them."""

import codecs
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from verl_like.errors import InputError

MAX_ROW_BYTES = 64 * 2**20
MAX_JSON_BYTES = 2**30  # a JSON array is parsed whole
Records = Iterator[tuple[str, Any]]  # where in the file, and what stands there
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def json_records(path: Path) -> Records:
    """An array of objects or one object per line, whichever the file holds."""
    with opened(path) as file:
        is_array = file.read(4096).lstrip("\ufeff \t\r\n").startswith("[")
    if is_array:
        yield from _array_records(path)
        return
    with opened(path) as file:
        for number, line in enumerate(lines_of(path, file), 1):
            if line.strip():
                yield f"line {number}", _parsed(path, line, number)


def _array_records(path: Path) -> Records:
    with opened(path) as file:
        file.buffer.seek(MAX_JSON_BYTES)  # unlike the file's size, this also tells of a compressed one
        if file.buffer.read(1):
            raise InputError(f"{path} is a JSON array of over 1 GiB. Save it as JSON Lines or parquet.")
        file.seek(0)
        rows = _parsed(path, file.read().removeprefix("\ufeff"), 1)
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row


def _parsed(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "The file must hold one object per line, or one array of objects."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {first_line}: nested too deeply, or a number is too long.") from None


def lines_of(path: Path, file: TextIO) -> Iterator[str]:
    for number in itertools.count(1):
        line = file.readline(MAX_ROW_BYTES + 1)
        if not line:
            return
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{path}, line {number}: a row may have at most {MAX_ROW_BYTES >> 20} MiB.")
        yield line.removeprefix("\ufeff")  # files that were joined have a mark in the middle


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    try:
        with _opened_as_bytes(path) as raw:
            start = raw.read(4)
            raw.seek(0)
            yield io.TextIOWrapper(raw, _encoding(path, start), newline="")
    except UnicodeError:
        number = _first_line_that_is_not_utf8(path)
        raise InputError(f"{path}, line {number}: the text is not UTF-8. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _opened_as_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _encoding(path: Path, start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if 0 in start:
        raise InputError(f"{path} is not UTF-8 text; it may be UTF-16 without a byte-order mark.")
    return "utf-8"


def _first_line_that_is_not_utf8(path: Path) -> int:
    with _opened_as_bytes(path) as raw:
        for number, line in enumerate(raw, 1):
            if line.decode(errors="ignore").encode() != line:
                return number
    return 1
