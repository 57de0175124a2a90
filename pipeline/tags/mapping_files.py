"""The two-column CSV files of the Scene mapping and the tag mapping, as editors and spreadsheets save them."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from scenetag.pipeline.errors import ScenetagError
from scenetag.pipeline.spreadsheets import escape_formula, unescape_formula
from scenetag.pipeline.text_files import read_text

MAX_TAG_LENGTH = 100
DELIMITERS = ",;\t"


class MappingRow(NamedTuple):
    """The cells are in lower case, with single spaces."""

    line_number: int
    key: str
    # None if the line has no such cell.
    value: str | None
    has_extra_cells: bool
    delimiter: str


@dataclass(frozen=True)
class MappingFormat:
    key_column: str
    value_column: str
    # The command that prints a file in this format.
    command: str

    def write_rows(self, mapping: Mapping[str, str | None], file: TextIO) -> None:
        rows = [(escape_formula(key), escape_formula(value or "")) for key, value in mapping.items()]
        csv.writer(file, lineterminator="\n").writerows([(self.key_column, self.value_column), *rows])

    def read_rows(self, path: Path) -> Iterator[MappingRow]:
        """Skips empty lines, comments and repeated headers."""
        lines = read_text(path).splitlines()
        header_index, delimiter, columns = self._find_header(path, lines)
        for line_number, line in enumerate(lines[header_index + 1 :], start=header_index + 2):
            cells = _parse_cells(line, delimiter)
            if any(cells) and _get_column_names(cells) != columns and not cells[0].startswith("#"):
                row = dict(zip(columns, map(unescape_formula, cells), strict=False))
                key, value = row.get(self.key_column, ""), row.get(self.value_column)
                yield MappingRow(line_number, key, value, any(cells[len(columns) :]), delimiter)

    def _find_header(self, path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
        """Returns the header's index, delimiter and columns. Titles may precede it, and delimiters vary by locale."""
        for index, line in enumerate(lines):
            for delimiter in DELIMITERS:
                columns = _get_column_names(_parse_cells(line, delimiter))
                if self.key_column in columns and self.value_column in columns:
                    return index, delimiter, columns
        raise ScenetagError(
            f"{path} has no header line `{self.key_column},{self.value_column}`. "
            f"`scenetag {self.command}` prints a file to start from."
        )


def _get_column_names(cells: list[str]) -> list[str]:
    return [cell.replace(" ", "_") for cell in cells]


def _parse_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
    return [" ".join(cell.split()).lower() for cell in cells]
