"""Read a file as a standardized series."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.io.arrays import format_names, load_sunspots
from tbp_verify.io.padding import Mask
from tbp_verify.io.series.columns import MAX_COLUMNS, Column, SeriesFile, read_file
from tbp_verify.io.series.fill_values import (
    find_fill_values,
    find_missing_value_codes,
    find_outliers,
)
from tbp_verify.io.series.selection import select_default_columns, select_named_columns
from tbp_verify.io.series.time_axis import TimeAxis, find_time_axis

_OUTLIER_RATIO = 100  # beside such an outlier, the other standardized values are nearly constant


@dataclass(frozen=True)
class Series:
    """A standardized series, with a record of how its file was interpreted."""

    values: Array  # (T, D), standardized and oldest first; a row with a missing value is all NaN
    columns: tuple[str, ...]
    unused: tuple[str, ...] = ()
    fill_values: tuple[float, ...] = ()
    newest_first: bool = False  # whether the file's rows were reversed
    time_columns: tuple[str, ...] = ()
    gaps: tuple[int, ...] = ()  # the index of each row that does not follow the previous row
    skipped_lines: tuple[int, ...] = ()

    @property
    def missing_mask(self) -> Mask:
        """The mask of the rows that have a missing value."""
        return np.isnan(self.values[:, 0])


def read_series(path: Path | None, columns: str | None = None) -> Series:
    """Read a time series.

    Args:
        path: A text, .npy or .npz file, or None for the sunspot series.
        columns: The value of `--columns`, or None for all data columns.

    Returns:
        The standardized series, oldest row first.

    Raises:
        InputError: If the file is invalid or ambiguous.
    """
    if path is None:
        return Series(standardize_columns(load_sunspots(), "the sunspots"), ("sunspots",))
    file = read_file(path)
    used = select_default_columns(file) if columns is None else select_named_columns(file, columns)
    values = stack_columns(file, used)
    unused = [column for column in file.columns if column not in used]
    aligned = [column for column in unused if column.row_count == len(values)]
    axis = TimeAxis() if file.is_npy else find_time_axis(file, aligned)
    # Without timestamps, nothing shows that the rows around a skipped line are consecutive.
    interruptions = np.searchsorted(file.lines, file.skipped_lines).tolist()
    rows = axis.gaps if axis.columns else {row for row in interruptions if 0 < row < len(values)}
    gaps = sorted(len(values) - row if axis.newest_first else row for row in rows)
    fill_values = mask_fill_values(values)
    for column, column_values in zip(used, values.T, strict=True):
        _validate_range(file, column.name, column_values)
    complete = ~np.isnan(values).any(axis=1)
    linked = complete[:-1] & complete[1:] & ~np.isin(np.arange(1, len(values)), list(rows))
    if not (linked[:-1] & linked[1:]).any():
        counts = np.isnan(values).sum(axis=0)
        raise InputError(
            f"{path} needs at least 3 consecutive rows without a gap; it has {len(values):,} rows, "
            f"and {used[counts.argmax()].name!r} is missing in {counts.max():,}"
        )
    return Series(
        standardize_columns(values, str(path))[:: -1 if axis.newest_first else 1].copy(),
        tuple(column.name for column in used),
        tuple(column.name for column in unused),
        fill_values,
        axis.newest_first,
        axis.columns,
        tuple(gaps),
        tuple(file.skipped_lines),
    )


def stack_columns(file: SeriesFile, columns: list[Column]) -> Array:
    """Return the values of `columns` as a new (T, D) array."""
    arrays = []
    for column in columns:
        if column.values is None:
            raise InputError(column.error or f"{column.name!r} in {file.path} has no numbers")
        arrays.append(column.values)
    if len({len(array) for array in arrays}) > 1 or len(arrays) > MAX_COLUMNS:
        raise InputError(
            f"{file.path}: expected at most {MAX_COLUMNS:,} columns of equal length; pick among "
            f"{format_names(column.name for column in columns)} with --columns"
        )
    return np.ascontiguousarray(np.stack(arrays, axis=1))


def mask_fill_values(values: Array) -> tuple[float, ...]:
    """Replace each column's fill values by NaN, in place, and return them."""
    found = set()
    for column in values.T:
        found.update(fill_values := find_fill_values(column))
        column[np.isin(column, fill_values)] = np.nan
    return tuple(sorted(found))


def _validate_range(file: SeriesFile, name: str, values: Array) -> None:
    outliers = [np.inf, -np.inf, *find_outliers(values, _OUTLIER_RATIO)]
    for rejected_values, remedy in (
        (outliers, "clip the column or take its logarithm"),
        (find_missing_value_codes(values, not file.is_npy), "add a large constant to the column"),
    ):
        if (rows := np.flatnonzero(np.isin(values, rejected_values))).size:
            raise InputError(
                f"{file.locate_row(rows[0])}: {values[rows[0]]:g} in {name!r} is far from the "
                f"other values; if it is missing, make it NaN or empty; if it is real, {remedy}"
            )


def standardize_columns(values: Array, source: str) -> Array:
    """Scale each column to mean 0 and variance 1 over the complete rows. Other rows become NaN."""
    complete = ~np.isnan(values).any(axis=1)
    rows = values[complete]
    if not (varies := rows.max(axis=0) > rows.min(axis=0)).any():
        raise InputError(f"{source} is constant, so there is nothing to predict")
    # Scaling by a power of two is exact, and prevents overflow in the variance.
    rows = np.ldexp(rows, -np.frexp(np.abs(rows).max(axis=0))[1])
    rows -= rows.mean(axis=0)
    rows[:, varies] /= rows[:, varies].std(axis=0)
    rows[:, ~varies] = 0
    result = np.full(values.shape, np.nan)
    result[complete] = rows
    return result
