"""Load the columns of a text, .npy or .npz file."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import pandas as pd

from tbp_verify.core import limits
from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.io.arrays import convert_to_float64, read_array, read_npz, wrap_read_errors
from tbp_verify.io.series import cells as cell_types
from tbp_verify.io.series.table import read_table

MAX_COLUMNS = 4096
_FLOATS_PER_BYTE = 10  # of text, while it is held as strings

type Cells = pd.Series[str]  # an alias, because a dataclass would import pandas eagerly


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a series file: its text, its numeric values, or both."""

    name: str
    values: Array | None = None  # NaN where missing; None in a column of text
    cells: Cells | None = None
    error: str | None = None  # raised if the column is used
    has_dates: bool = False

    @property
    def row_count(self) -> int:
        """The number of rows, or 0 if the column has no usable data."""
        return max(len(rows) for rows in (self.values, self.cells, ()) if rows is not None)


@dataclass(frozen=True)
class SeriesFile:
    """A file's columns, with the line numbers of its rows."""

    path: Path
    columns: list[Column]
    lines: list[int] = field(default_factory=list)  # of each row of a text file
    skipped_lines: list[int] = field(default_factory=list)
    is_npy: bool = False

    def locate_row(self, row: int) -> str:
        """Return the path and the line number or index of `row`, for an error message."""
        return f"{self.path}, {f'line {self.lines[row]}' if self.lines else f'row index {row}'}"


def read_file(path: Path) -> SeriesFile:
    """Return all the columns in `path`."""
    if path.suffix.lower() == ".npz":
        arrays = read_npz(path).items()
        return SeriesFile(path, [column for item in arrays for column in _split_array(*item, path)])
    with wrap_read_errors(path, "CSV"), path.open("rb") as file:
        if file.read(6) == np.lib.format.MAGIC_PREFIX or path.suffix.lower() == ".npy":
            return SeriesFile(path, _split_array("", read_array(path), path), is_npy=True)
    floats = _FLOATS_PER_BYTE * path.stat().st_size
    limits.check_resource_limits(
        f"reading {path}", float_count=floats, sizes_to_reduce="it, or save it as .npy"
    )
    table = read_table(path)
    names = [name or f"column {n}" for n, name in enumerate(table.names, 1)]
    names = names or [str(n + 1) for n in range(table.cells.shape[1])]
    columns = [table.cells[n].rename(name) for n, name in enumerate(names)]
    marks = [cell_types.find_decimal_marks(cells) for cells in columns]
    certain = "".join({mark for mark in marks if len(mark) == 1})
    default = certain if len(certain) == 1 else "." if table.separator == "," else ".,"
    parsed = [
        _parse_column(cells, mark if len(mark) == 1 else default, path)
        for cells, mark in zip(columns, marks, strict=True)
    ]
    return SeriesFile(path, parsed, table.cells.index.tolist(), table.skipped_lines)


def _split_array(name: str, array: NDArray[Any], path: Path) -> list[Column]:
    if array.dtype.kind == "M" and array.ndim == 1:
        return [Column(name, cells=pd.Series(array.astype(str)), has_dates=True)]
    if name and (array.dtype.kind in "SU" or array.size == 1):
        return [Column(name)]
    source = f"{name!r} in {path}" if name else str(path)
    try:
        if array.ndim not in (1, 2) or array[:1].size > MAX_COLUMNS:
            raise InputError(
                f"{source} has shape {array.shape}; expected (T,) or (T, D), with time first and "
                f"D at most {MAX_COLUMNS:,}"
            )
        columns = convert_to_float64(array, source).reshape(len(array), -1).T
    except InputError as error:
        return [Column(name, error=str(error))]
    if name and len(columns) == 1:
        return [Column(name, columns[0])]
    return [Column(f"{name}.{n}".lstrip("."), values) for n, values in enumerate(columns, 1)]


def _parse_column(cells: Cells, decimal_marks: str, path: Path) -> Column:
    name, present = str(cells.name), ~cells.str.fullmatch(cell_types.MISSING_CELL)
    sample = cells[present].iloc[:: present.sum() // cell_types.SAMPLE_SIZE + 1]
    if 4 * sum(map(cell_types.is_date, sample)) > len(sample):
        return Column(name, cells=cells, has_dates=True)
    if 4 * sum(map(cell_types.is_number, sample)) <= len(sample):
        return Column(name, cells=cells)
    values, *alternatives = (cell_types.parse_numbers(cells, mark) for mark in decimal_marks)
    invalid = present & np.isnan(values)
    problem = "is not a number; correct it, leave it empty, or pick other columns with --columns"
    # If every value depends on the decimal mark, the two results differ only in scale.
    if (
        alternatives
        and not invalid.any()
        and np.nan_to_num(values)[values == alternatives[0]].any()
    ):
        invalid = present & (values != alternatives[0])
        problem = "could have a decimal mark or a thousands separator; save it without separators"
    if invalid.any():
        line = int(cells.index[invalid][0])
        return Column(
            name, None, cells, f"{path}, line {line}: {cells[line]!r} in {name!r} {problem}"
        )
    return Column(name, values, cells, has_dates=_has_date_digits(sample))


def _has_date_digits(cells: Cells) -> bool:
    pattern = r"(1[5-9]|2[01])\d\d(0[1-9]|1[0-2])([0-3]\d([0-2]\d([0-5]\d){0,2})?)?"
    return bool(cells.str.fullmatch(pattern).mean() > 0.9)
