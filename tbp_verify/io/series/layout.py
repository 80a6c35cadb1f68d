"""Locate the header and the data among a file's rows, by the types of their cells."""

import re
from pathlib import Path
from statistics import mode

import numpy as np
lazy import pandas as pd

from tbp_verify.core.errors import InputError
from tbp_verify.io.series.cells import MISSING_CELL, SAMPLE_SIZE, TIME_NAME, is_date, is_number

COMMENT_PREFIXES = ("#", "%", "//")

type Rows = dict[int, list[str]]  # cells by line number


def find_data_range(rows: Rows, path: Path) -> tuple[int, int, int, int | None]:
    """Return the first and last line that may be data, the column count and the key column."""
    spread = list(rows.values())[:: len(rows) // SAMPLE_SIZE + 1]
    if not (numeric_rows := [row for row in spread if any(map(is_number, row))]):
        raise InputError(f"{path} has no column of numbers")
    length = mode(map(len, reversed(numeric_rows)))
    sample = pd.DataFrame([row for row in numeric_rows if len(row) == length])
    width = int(np.flatnonzero(sample.ne("").any())[-1]) + 1
    key = _find_key_column(sample) if width > 1 else None

    def may_be_data(line: int) -> bool:
        row = rows[line]
        has_numbers = len(row) >= width and any(map(is_number, row))
        if key is not None and key < len(row) and row[key]:
            # A word in place of the key marks a title, a header or a summary.
            is_known = len(row) > 1 and _get_shape(row[key]) in set(sample[key].map(_get_shape))
            return bool(re.search(r"\d", row[key])) and (is_known or has_numbers)
        is_gap = all(map(MISSING_CELL.fullmatch, row)) and "-" not in "".join(row)
        is_mistyped = width == 1 and re.search(r"(^|\s)\W?\d+[.,]\d", row[0])
        return bool(has_numbers or is_gap or is_mistyped)

    lines = filter(may_be_data, rows)
    first, last = next(lines), next(filter(may_be_data, reversed(rows)))
    if rows[first] == ["", *map(str, range(width - 1))]:  # pandas' default names, with its index
        first = next(lines, first)
    elif rows[first] == [*map(str, range(width))] and not sample[0].str.isdigit().all():
        raise InputError(f"{path}, line {first}: could be data or column names; add a text header")
    for index, cell in enumerate(rows[last][:length] if key is None else []):
        others = sample[index][sample[index] != cell]
        is_label = not (
            is_number(cell) or MISSING_CELL.fullmatch(cell) or others.map(is_number).any()
        )
        if is_label and len(others) >= len(sample) - 1 and 2 * others.nunique() < len(others):
            raise InputError(f"{path}, line {last}: {cell!r} could label a summary; delete it")
    return first, last, width, key


def _get_shape(cell: str) -> str:
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", cell))


def _find_key_column(sample: pd.DataFrame) -> int | None:
    """Return the index of a column of dates, or else 0 if the first column numbers the rows."""
    if (dated := np.flatnonzero(sample.map(is_date).mean() > 0.5)).size:
        return int(dated[0])
    steps = sample[0].str.extract(r"(\d+\.?\d*)")[0].dropna().astype(float).diff().dropna()
    return 0 if abs(np.sign(steps).sum()) > 0.8 * steps.ne(0).sum() else None


def find_header(rows: Rows, width: int) -> tuple[int, list[str]]:
    """Return the line number and the names of the row with the most distinct names, if any."""
    candidates = []
    for line, row in rows.items():
        is_comment = bool(row) and row[0].startswith(COMMENT_PREFIXES)
        names = [row[0].lstrip("#%/ "), *row[1:]] if is_comment else row
        names = names[1:] if is_comment and not names[0] and len(names) > width else names
        words = {name for name in names if not (MISSING_CELL.fullmatch(name) or is_date(name))}
        if words and (len(names) == width or not is_comment) and any(names[min(width - 1, 1) :]):
            # A comment is the header only if no other row can be, or if "#" names a column.
            rank = not is_comment or not names[0], -abs(len(words) - width)
            candidates.append((rank, any(map(TIME_NAME.fullmatch, names)), line, names))
    return max(candidates)[2:] if candidates else (0, [])
