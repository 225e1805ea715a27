"""Records from JSON Lines, JSON and CSV files, as people save them."""

import ast
import codecs
import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from verl_like.errors import InputError

MAX_ROW_BYTES = 64 * 2**20
MAX_JSON_BYTES = 2**30  # a JSON array is parsed whole
TITLE_LINES = 20
Records = Iterator[tuple[str, Any]]  # where in the file, and what stands there
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def json_records(path: Path) -> Records:
    """An array of objects or one object per line, whichever the file holds."""
    with _opened(path) as file:
        lines = enumerate(_lines(path, file, array_allowed=True), 1)
        filled = ((number, line) for number, line in lines if line.strip())
        for number, line in filled:
            if line.lstrip().startswith("[") and number <= TITLE_LINES:
                document = "\n" * (number - 1) + line + file.read(MAX_JSON_BYTES)
                if file.read(1):
                    raise InputError(f"{path} is a JSON array of over 1 GiB. Save it as JSON Lines or parquet.")
                yield from ((f"row {n}", row) for n, row in enumerate(_parsed(path, document, 1), 1))
                return
            yield f"line {number}", _parsed(path, line, number)
            break
        for number, line in filled:
            yield f"line {number}", _parsed(path, line, number)


def csv_records(path: Path, required: str, structured: Collection[str]) -> Records:
    """The header is the first line that names the `required` column. Cells of `structured` columns may hold JSON."""
    csv.field_size_limit(MAX_ROW_BYTES)
    with _opened(path) as file:
        lines = _lines(path, file)
        skipped, separator, header = _find_header(path, lines, required)
        delimiter = separator[0]
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=separator != delimiter)
        start = skipped + 1
        try:
            for cells in reader:
                place, start = f"line {start}", skipped + reader.line_num + 1
                if not any(cell.strip() for cell in cells):
                    continue
                if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
                    raise InputError(
                        f"{path}, {place}: {len(cells)} cells under a header of {len(header)}. "
                        f"A cell that holds {delimiter!r} or a line break needs quotes."
                    )
                row = {name: cell.replace("\r\n", "\n") for name, cell in zip(header, cells, strict=False) if name}
                yield place, {k: _decoded(cell) if folded(k) in structured else cell for k, cell in row.items()}
        except csv.Error as error:
            raise InputError(f"{path}, line {start}: {error}. Check the quotes in this row.") from None


def folded(column: str) -> str:
    """Equal for `Data Source` and `data_source`."""
    return re.sub(r"[\s-]+", "_", column.strip().casefold())


def _find_header(path: Path, lines: Iterator[str], required: str) -> tuple[int, str, list[str]]:
    """Its line, its delimiter with the space that follows it there, if one does, and its names."""
    for number, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):
        splits = {mark: [name.strip() for name in next(csv.reader([line], delimiter=mark), [])] for mark in ",;\t|"}
        naming = [mark for mark, names in splits.items() if folded(required) in map(folded, names)]
        if naming:
            delimiter = max(naming, key=lambda mark: len(splits[mark]))
            header = splits[delimiter]
            while not header[-1]:
                header.pop()
            if repeated := [name for name in header if name and header.count(name) > 1]:
                raise InputError(f"{path}, line {number}: the header names {repeated[0]!r} twice.")
            return number, delimiter + " " * (f"{delimiter} " in line), header
    raise InputError(f"{path}: none of the first {TITLE_LINES} lines is a header with the column {required!r}.")


def _decoded(cell: str) -> Any:
    """A list of objects or an object, written as JSON or by pandas. Any other text stays text."""
    if cell.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(cell.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
                return value
    return cell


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


def _lines(path: Path, file: TextIO, array_allowed: bool = False) -> Iterator[str]:
    for number in itertools.count(1):
        line = file.readline(MAX_ROW_BYTES + 1)
        if not line:
            return
        if len(line) > MAX_ROW_BYTES and not (array_allowed and line.lstrip().startswith("[")):
            raise InputError(f"{path}, line {number}: a row may have at most {MAX_ROW_BYTES >> 20} MiB.")
        yield line.removeprefix("\ufeff")  # files that were joined have a mark in the middle


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    def binary() -> Any:
        return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")

    try:
        with binary() as raw:
            start = raw.read(4)
            raw.seek(0)
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8")
            if encoding == "utf-8" and 0 in start:
                raise InputError(f"{path} is not UTF-8 text; it may be UTF-16 without a byte-order mark.")
            yield io.TextIOWrapper(raw, encoding, newline="")
    except UnicodeError:
        with binary() as raw:
            bad = (n for n, line in enumerate(raw, 1) if line.decode(errors="ignore").encode() != line)
            raise InputError(f"{path}, line {next(bad, 1)}: the text is not UTF-8. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None
