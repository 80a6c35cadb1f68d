"""Split a text file into a table of strings."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

lazy import pandas as pd
lazy from bs4.dammit import UnicodeDammit

from tbp_verify.core.errors import InputError
from tbp_verify.io.series.cells import MISSING_CELL, SAMPLE_SIZE, is_date, is_number
from tbp_verify.io.series.layout import COMMENT_PREFIXES, Rows, find_data_range, find_header

type CellFrame = pd.DataFrame  # an alias, because a dataclass would import pandas eagerly


@dataclass(frozen=True)
class Table:
    """The header and the data cells of a text file."""

    names: list[str]
    cells: CellFrame  # indexed by line number
    separator: str
    skipped_lines: list[int]  # neither blank, nor data, nor the header


def read_table(path: Path) -> Table:
    """Return the table in the text file `path`."""
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text; save the series as UTF-8 CSV, .npy or .npz")
    lines = io.StringIO(text.rstrip("\x1a"), newline=None).readlines()
    separator = _find_separator(lines, path)
    rows = _split_lines(lines, separator, path)
    content = {line: row for line, row in rows.items() if _has_content(row, lines[line - 1])}
    first, last, width, key = find_data_range(content, path)
    header, names = find_header({line: row for line, row in rows.items() if line < first}, width)
    preamble = {tuple(row) for line, row in content.items() if line < first}
    data = {n: row for n, row in content.items() if n <= last and tuple(row) not in preamble}
    width = len(names) if names and separator == "," else max(width, len(names))
    for line, row in data.items():
        if any(row[width:]) or (separator == " " and len(row) < width):
            raise InputError(
                f"{path}, line {line}: {len(row)} cells for {width} columns; quote each cell that "
                "contains the separator, such as a decimal comma, or use semicolons"
            )
        row[:] = (row + [""] * width)[:width]
    cells = pd.DataFrame(data.values(), list(data), dtype=str)
    labels = [] if key is None else cells[key][~cells[key].str.contains(r"\d")].items()
    for number, label in labels:
        if not MISSING_CELL.fullmatch(label):
            raise InputError(f"{path}, line {number}: {label!r} could label a summary; delete it")
    skipped = [n for n, text in enumerate(lines, 1) if n not in data and text.strip()]
    names = [""] * (width - len(names)) + names if names else []  # R omits the first name
    return Table(names, cells, separator, [n for n in skipped if n != header])


def _find_separator(lines: list[str], path: Path) -> str:
    """Return the first separator that most lines have. A comma or a space may be in a number."""
    texts = [re.sub(r'"[^"]*"', "x0", text).strip(" \n") for text in lines[:SAMPLE_SIZE]]
    sample = [text for text in texts if re.match(r"(?!#).*\d", text)]
    separator = next((s for s in "\t;|, " if 2 * sum(s in t for t in sample) > len(sample)), ";")
    numbers = [text for text in sample if is_number(text) and not is_date(text)]
    if separator not in ", " or 2 * len(numbers) <= len(sample):
        return separator
    index = texts.index(numbers[0])
    header = [text for text in texts[:index] if text][-1:]
    if any(separator not in text for text in (*header, *numbers)):
        return ";"
    if header or len(numbers) < len(sample):
        return separator
    raise InputError(
        f"{path}, line {index + 1}: {numbers[0]!r} could be two columns or one number; add a header"
    )


def _split_lines(lines: list[str], separator: str, path: Path) -> Rows:
    """Tokenize with `csv`: unlike `pandas.read_csv`, it gives line numbers and row lengths."""
    texts = (text.rstrip(" \n") + "\n" for text in lines)
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)
    rows, line = {}, 1
    try:
        for row in reader:
            rows[line], line = [cell.strip() for cell in row], reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}; correct the quotes") from error
    return rows


def _has_content(row: list[str], text: str) -> bool:
    """Return False for a comment or an empty row. pandas writes a lone missing value as `""`."""
    is_comment = text.startswith(COMMENT_PREFIXES) and not MISSING_CELL.fullmatch(row[0])
    return (any(row) or text.strip() == '""') and not is_comment
