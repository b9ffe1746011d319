"""Utterance shapes from a CSV file."""

import csv
import re
from pathlib import Path

# The names that a header may give each column, in lower case.
_FRAMES = ("frames", "t", "logit_lengths")
_LABELS = ("labels", "u", "target_lengths")
# Matches 12, 12.0 and 12,00, and numpy.savetxt's 1.200e+01. Not 1.000, which may be a thousand.
_NUMBER = re.compile(r"\d{1,9}([.,]0{1,2})?|\d(\.\d+)?e\+?0?\d")

Rows = list[tuple[int, list[str]]]  # Each row's line number and cells.


def _whole(cell: str) -> int | None:
    if not _NUMBER.fullmatch(cell):
        return None
    value = float(cell.replace(",", "."))
    return int(value) if value.is_integer() else None


def _split(lines: list[str], separator: str) -> Rows:
    """The numbered rows that are neither empty nor comments."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip().lower() for cell in row]) for row in reader]
    return [(line, row) for line, row in rows if any(row) and row[0].partition(" ")[0] != "#"]


def _find_columns(lines: list[str]) -> tuple[Rows, int, int] | None:
    """The rows of data, and the columns of frames and labels. None if no separator gives them."""
    tables = [_split(lines, separator) for separator in ",;\t| "]
    for rows in tables:
        for index, (_, row) in enumerate(rows):
            frames = [column for column, cell in enumerate(row) if cell in _FRAMES]
            labels = [column for column, cell in enumerate(row) if cell in _LABELS]
            if len(frames) == len(labels) == 1:
                return rows[index + 1 :], frames[0], labels[0]
    for rows in tables:  # Two columns of numbers need no header.
        if rows and len(rows[0][1]) == 2 and None not in map(_whole, rows[0][1]):
            return rows, 0, 1
    return None


def read_shapes(path: Path) -> list[tuple[int, int]]:
    """The (frames, labels) of each row. Raises ValueError, naming the line, for any other row."""
    try:
        found = _find_columns(path.read_text(encoding="utf-8-sig").splitlines())
    except (UnicodeDecodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a UTF-8 CSV file: {error}") from error
    if found is None:
        raise ValueError(f"{path} needs one column named 'frames' and one named 'labels'")
    rows, *columns = found
    shapes = []
    for line, row in rows:
        cells = [row[column] if column < len(row) else "" for column in columns]
        frames, labels = map(_whole, cells)
        if frames is None or labels is None:
            name, cell = ("frames", cells[0]) if frames is None else ("labels", cells[1])
            raise ValueError(f"{path}, line {line}: {name} is {cell!r}, not a whole number")
        if frames == 0:
            raise ValueError(f"{path}, line {line}: frames is 0")
        shapes.append((frames, labels))
    if not shapes:
        raise ValueError(f"{path} has no rows below its header")
    return shapes
