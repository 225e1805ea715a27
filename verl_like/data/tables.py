"""Records from CSV and TSV files, as people save them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from verl_like.data import text_files
from verl_like.data.text_files import Records, lines_of, opened
from verl_like.errors import InputError

log = logging.getLogger(__name__)

TITLE_LINES = 20
DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    spaced: bool  # a space follows each delimiter


@dataclass(frozen=True)
class TableRow:
    line: int  # its first
    cells: list[str]
    lines: list[str]  # as they stand in the file


def folded(column: str) -> str:
    """Equal for `Data Source` and `data_source`."""
    return re.sub(r"[\s-]+", "_", column.strip().casefold())


def csv_records(path: Path, required: Sequence[str]) -> Records:
    """The header is the first line that names one of the `required` columns."""
    csv.field_size_limit(text_files.MAX_ROW_BYTES)
    wanted = set(map(folded, required))
    warned = False
    with opened(path) as file:
        lines = lines_of(path, file)
        header = _find_header(path, lines, required)
        for row in _rows(path, lines, header):
            if not any(cell.strip() for cell in row.cells):
                continue
            if _is_header(row.cells, header, wanted):  # files were joined, and their columns may differ
                header = replace(header, names=_names(path, row.line, row.cells))
                continue
            _check_width(path, row, header)
            if _may_be_several_rows(row, header) and not warned:
                _report_stray_quote(path, row, header)
                warned = True
            cells = zip(header.names, row.cells, strict=False)
            yield f"line {row.line}", {name: cell.replace("\r\n", "\n") for name, cell in cells if name}


def _rows(path: Path, lines: Iterator[str], header: Header) -> Iterator[TableRow]:
    parsed_lines, kept_lines = itertools.tee(lines)
    reader = csv.reader(parsed_lines, delimiter=header.delimiter, strict=True, skipinitialspace=header.spaced)
    lines_read = 0
    try:
        for cells in reader:
            row_lines = list(itertools.islice(kept_lines, reader.line_num - lines_read))
            yield TableRow(header.line + lines_read + 1, cells, row_lines)
            lines_read = reader.line_num
    except csv.Error as error:
        number = header.line + lines_read + 1
        raise InputError(f"{path}, line {number}: {error}. Check the quotes in this row.") from None


def _find_header(path: Path, lines: Iterator[str], required: Sequence[str]) -> Header:
    wanted = set(map(folded, required))
    for number, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):
        splits = {delimiter: next(csv.reader([line], delimiter=delimiter), []) for delimiter in DELIMITERS}
        fitting = [delimiter for delimiter, cells in splits.items() if wanted.intersection(map(folded, cells))]
        if fitting:
            delimiter = max(fitting, key=lambda delimiter: len(splits[delimiter]))
            return Header(number, _names(path, number, splits[delimiter]), delimiter, f"{delimiter} " in line)
    columns = " or ".join(map(repr, required))
    raise InputError(f"{path}: none of the first {TITLE_LINES} lines is a header with the column {columns}.")


def _names(path: Path, line: int, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{path}, line {line}: the header names {name!r} twice.")
    return names


def _is_header(cells: list[str], header: Header, wanted: set[str]) -> bool:
    """It has the header's names in any order, or a required column's own name under that column."""
    names = [folded(cell) if len(cell) < 100 else cell for cell in cells]
    if not wanted.intersection(names):
        return False
    header_names = [folded(name) for name in header.names]
    if set(header_names) - {""} <= set(names):
        return True
    leading = next(name for name in header_names if name in wanted)
    position = header_names.index(leading)
    return names[position : position + 1] == [leading]


def _check_width(path: Path, row: TableRow, header: Header) -> None:
    width = len(header.names)
    if len(row.cells) < width or any(cell.strip() for cell in row.cells[width:]):
        raise InputError(
            f"{path}, line {row.line}: {len(row.cells)} cells under a header of {width}. "
            f"A cell that holds {header.delimiter!r} or a line break needs quotes."
        )


def _may_be_several_rows(row: TableRow, header: Header) -> bool:
    """Whether each line of a row would be a whole row by itself, if its quotes were ordinary characters."""
    if len(row.lines) == 1 or len(row.cells) == 1:
        return False
    delimiter = header.delimiter
    lines = [line for line in row.lines if line.strip()]
    if delimiter != "\t" and not header.spaced:  # punctuation has a space after it, and a delimiter has none
        lines = [line.replace(f"{delimiter} ", "") for line in lines]
    return all(line.count(delimiter) == len(row.cells) - 1 for line in lines)


def _report_stray_quote(path: Path, row: TableRow, header: Header) -> None:
    """Text seldom has tabs in just these places, but it may well have commas there."""
    problem = (
        f"{path}, line {row.line}: a quote joins the lines up to {row.line + len(row.lines) - 1} into one row, though "
        "each looks like a row of its own. If the quote is part of the text, double it and put its cell in quotes."
    )
    if header.delimiter == "\t":
        raise InputError(f"{problem} If it is one row, save the file as JSON Lines.")
    log.warning("%s", problem)
