"""Parses numeric CSV files in the dialects of spreadsheets, pandas and numpy, in chunks to bound the memory use."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice

import numpy as np

from ..errors import Error
from ..ir.arrays import Array
from ..runtime.columns import is_default_header

LABEL_NAMES = ("labels", "label")
CHUNK_CHARACTERS = 2**19
PREVIEW_CELLS = 2**16  # the layout is inferred from this many cells at the start of the file
_BOOLEANS = {recase(str(value)): float(value) for value in (False, True) for recase in (str, str.lower, str.upper)}
_MISSING_VALUE = re.compile(r"#?n/?a|null|none|\?|", re.IGNORECASE)
_COMMENT_LINE = re.compile(r"\s*(#\s|sep=)")  # but not #N/A, which is a spreadsheet's missing value
_DECIMAL_COMMA = re.compile(r"[-+\deE]*,[-+\deE]+")
_AMBIGUOUS_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
type Row = tuple[int, list[str]]  # a line number and its cells


class CsvReader:
    """Infers the delimiter and header of the file ``content``, and reads its rows.

    ``header`` has the name of each of the ``column_count`` columns, or is empty.
    """

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._delimiter = _detect_delimiter(content)
        self._has_decimal_commas = False
        # By separator, the line number and text of the first cell such as 1,234 or 1.234.
        self._ambiguous_cells: dict[str, tuple[int, str]] = {}
        text_rows, rows = self._read_preview()
        self.column_count = min(len(rows[0][1]), max(_count_cells(cells) for _, cells in text_rows[-1:] + rows))
        if not any(len(cells) >= self.column_count and all(cells[1 : self.column_count]) for _, cells in text_rows):
            text_rows += self._find_implicit_header(rows)
        self._first_line, self._first_cells = next(row for row in rows if row not in text_rows[-1:])
        self.header = self._select_header(text_rows)
        # Each line ends in \n, \r\n or \r, and each cell of a row takes at least one byte.
        line_count = content.count(b"\n") + content.count(b"\r") + 1
        self.max_row_count = min(line_count, len(content) // self.column_count)

    def read_chunks(self, columns: Sequence[int]) -> Iterator[Array]:
        """Yield consecutive rows of ``columns`` as float64 arrays. The other columns may hold any text."""
        # Skipped columns convert to their length, and the columns that trailing delimiters add must be empty.
        converters: dict[int, Callable[[str], float]] = dict.fromkeys(set(range(self.column_count)) - set(columns), len)
        converters |= {column: _BOOLEANS.__getitem__ for column in columns if self._first_cells[column] in _BOOLEANS}
        converters |= dict.fromkeys(range(self.column_count, len(self._first_cells)), {"": 0.0}.__getitem__)
        line_number = self._first_line
        with self._open_text() as stream:
            list(islice(stream, line_number - 1))
            while lines := stream.readlines(CHUNK_CHARACTERS):
                if (chunk := self._parse_with_numpy(lines, converters)) is not None:
                    yield chunk[:, columns]
                elif rows := [self._parse_row(row, columns) for row in self._split_rows(lines, line_number)]:
                    yield np.array(rows, np.float64)
                line_number += len(lines)
        if ambiguous := self._ambiguous_cells.get("." if self._has_decimal_commas else ","):
            line_number, cell = ambiguous
            separator = "point" if self._has_decimal_commas else "comma"
            raise Error(
                f"line {line_number}: {cell!r} may have a decimal {separator} or a thousands separator. "
                "Save the file with decimal points and no thousands separators."
            )

    @contextmanager
    def _open_text(self) -> Iterator[io.TextIOWrapper]:
        try:
            yield io.TextIOWrapper(io.BytesIO(self._content), "utf-8-sig")
        except UnicodeDecodeError as error:
            raise Error(f"the file is not UTF-8 text ({error.reason}). Save it as CSV UTF-8.") from None

    def _split_rows(self, lines: Iterable[str], first_line: int = 1) -> Iterator[Row]:
        """Yield the rows of ``lines``, numbered from ``first_line``, without comments and empty rows."""
        stripped = ("" if _COMMENT_LINE.match(line) else line.strip(" \n") for line in lines)
        reader = csv.reader(stripped, delimiter=self._delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield first_line + reader.line_num - 1, [cell.strip() for cell in cells]
        except csv.Error as error:
            raise Error(f"line {first_line + reader.line_num - 1}: {error}.") from None

    def _read_preview(self) -> tuple[list[Row], list[Row]]:
        """Return the rows of text at the start, and the first rows of numbers."""
        text_rows, rows = list[Row](), list[Row]()
        with self._open_text() as stream:
            for row in self._split_rows(stream):
                if not rows and _is_header_row(row[1]):
                    text_rows.append(row)
                else:
                    rows.append(row)
                if len(rows) > 1 and len(rows) * len(row[1]) > PREVIEW_CELLS:
                    break
        if not rows:
            raise Error("the file has no rows of numbers; at least 1 is required.")
        return text_rows, rows

    def _find_implicit_header(self, rows: list[Row]) -> list[Row]:
        """Return the column numbers that pandas writes, or else the comment that numpy's savetxt writes, if any."""
        line_number, first_cells = rows[0][0], rows[0][1][: self.column_count]
        later_cells = [cell for _, cells in rows[1:] for cell in cells if cell]
        has_only_floats = bool(later_cells) and not any(cell.lstrip("+-").isdigit() for cell in later_cells)
        is_wide, is_default = len(first_cells) > 2, is_default_header(first_cells)
        # 0 and 0,1 are plausible samples, unless the file's writer formats integers as 1.0.
        if is_default and has_only_floats and (is_wide or any(cell.endswith(".0") for cell in later_cells)):
            return rows[:1]
        numberings = [{str(start + index) for index in range(len(first_cells))} for start in (0, 1)]
        if (is_default and later_cells) or (is_wide and has_only_floats and set(first_cells) in numberings):
            raise Error(
                f"line {line_number} may be a sample or the columns' numbers. Remove it, or add a header above it."
            )
        with self._open_text() as stream:
            previous_line = ["", *islice(stream, line_number - 1)][-1]
        if previous_line.startswith("# ") and self._delimiter != " " and self._delimiter in previous_line:
            comments = self._split_rows([previous_line[2:]], line_number - 1)
            return [row for row in comments if len(row[1]) == self.column_count and _is_header_row(row[1])]
        return []

    def _select_header(self, text_rows: list[Row]) -> list[str]:
        """Return the column names from the row of ``text_rows`` with the most distinct cells, or an empty list.

        A title above the header fills only one cell, and a row of units below it has fewer distinct cells.
        """
        count = self.column_count
        header_rows = [row for row in text_rows if count == 1 or any(row[1][1:])]
        candidates = [cells[:count] for _, cells in reversed(header_rows) if _count_cells(cells) <= count <= len(cells)]
        if header_rows and not candidates and self._delimiter != " ":
            line_number, cells = header_rows[-1]
            raise Error(f"line {line_number} has {_count_cells(cells)} column names, but the rows have {count} values.")
        return max(candidates, key=lambda cells: len(set(cells) - {""}), default=[])

    def _parse_with_numpy(self, lines: list[str], converters: dict[int, Callable[[str], float]]) -> Array | None:
        """Return all columns of ``lines``, or None for irregular lines, which ``_parse_row`` then parses or rejects."""
        text = "".join(lines)
        if "#" in text or text.isspace() or (self._has_decimal_commas and "." in text):
            return None
        if self._has_decimal_commas and self._delimiter != ",":
            lines = [line.replace(",", ".") for line in lines]
        with suppress(ValueError):
            delimiter = None if self._delimiter == " " else self._delimiter
            chunk = np.loadtxt(lines, delimiter=delimiter, converters=converters, quotechar='"', comments=None, ndmin=2)
            return chunk if chunk.shape[1] == len(self._first_cells) else None
        return None

    def _parse_row(self, row: Row, columns: Sequence[int]) -> list[float]:
        line_number, cells = row
        if len(cells) < self.column_count or any(cells[self.column_count :]):
            raise Error(f"line {line_number} has {len(cells)} values, but the preceding rows have {self.column_count}.")
        values = []
        for column in columns:
            if (value := _parse_number(cell := cells[column])) is None:
                raise Error(f"line {line_number}, column {column + 1}: {cell!r} is not a number.")
            if _AMBIGUOUS_THOUSANDS.fullmatch(cell):
                self._ambiguous_cells.setdefault(cell[-4], (line_number, cell))
            elif "," in cell:
                self._has_decimal_commas = True
            values.append(value)
        return values


def _detect_delimiter(content: bytes) -> str:
    """Return the delimiter of the last row of ``content``, since a title or a header may contain any character."""
    lines = content[-CHUNK_CHARACTERS:].decode("utf-8-sig", "replace").splitlines()
    last_line = next((line for line in reversed(lines) if line.strip() and not _COMMENT_LINE.match(line)), "")
    fallback = " " if len(last_line.split()) > 1 else ","
    return next((delimiter for delimiter in "\t;,|" if delimiter in last_line), fallback)


def _count_cells(cells: list[str]) -> int:
    """Return the number of cells without the empty ones that trailing delimiters add."""
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _parse_number(cell: str) -> float | None:
    try:
        return None if "_" in cell else float(cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell)
    except ValueError:
        return _BOOLEANS.get(cell)


def _is_header_row(cells: list[str]) -> bool:
    """Return whether ``cells`` are names or pandas' column numbers, not a sample with mistyped or missing values."""
    if any(cell.casefold() in LABEL_NAMES for cell in cells) or (not cells[0] and is_default_header(cells[1:])):
        return True
    has_name = any(not _MISSING_VALUE.fullmatch(cell) and not re.match(r"[-+.\d]", cell) for cell in cells)
    return has_name and all(_parse_number(cell) is None for cell in cells)
