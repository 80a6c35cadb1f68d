"""Select the columns that make up the series."""

import csv
import re

import numpy as np

from tbp_verify.core.errors import InputError
from tbp_verify.io.arrays import format_names
from tbp_verify.io.series.columns import Column, SeriesFile
from tbp_verify.io.series.time_axis import DATE_PARTS, TIME_PARTS, is_counter, is_monotonic


def select_default_columns(file: SeriesFile) -> list[Column]:
    """Return the numeric columns, except for times, counters and constants."""
    if file.is_npy or len(file.columns) == 1:
        return file.columns
    numeric = [column for column in file.columns if column.error or column.values is not None]
    times = [c for c in file.columns if c.has_dates or is_counter(file, c)]
    times += [column for column in numeric if column.name.lower() in DATE_PARTS | TIME_PARTS]
    selected = [c for c in numeric if c not in times and not (file.lines and _is_constant(c))]
    if not selected:
        raise InputError(f"{file.path} has no varying numbers but times in {_list_names(file)}")
    counters = [column.name for column in selected if _may_be_counter(column, bool(times))]
    if counters and len(selected) > 1:
        raise InputError(
            f"{file.path}: {format_names(counters)} could be data, or a time, a counter or an ID; "
            f"pick among {format_names(column.name for column in selected)} with --columns, and "
            "name the parts of a date year, month, day and hour"
        )
    return selected


def select_named_columns(file: SeriesFile, names: str) -> list[Column]:
    """Return the columns in `names`, a CSV row of names or of numbers from 1."""
    parts, selected = next(csv.reader([names], skipinitialspace=True), []) or [""], []
    while parts:
        # The longest match wins, because a name may contain a comma.
        counts = range(min(len(parts), 4), 1, -1)
        count = next((n for n in counts if _match_columns(file, ",".join(parts[:n]))), 1)
        name, parts = ",".join(parts[:count]).strip(), parts[count:]
        if not (found := _match_columns(file, name)):
            raise InputError(
                f"--columns: {name!r} does not match exactly one column of {file.path}; give names "
                f"or numbers, counted from 1, of {_list_names(file)}"
            )
        selected += found
    return selected


def _match_columns(file: SeriesFile, name: str) -> list[Column]:
    """Match exactly, in any letter case or without a unit; else by an array's name or by number."""
    loose = "(?i)" + " ?, ?".join(re.escape(part.strip()) for part in name.split(","))
    for pattern in (re.escape(name), loose, loose + r" ?[,(\[].*"):
        if found := [column for column in file.columns if re.fullmatch(pattern, column.name)]:
            return found if len(found) == 1 else []
    by_number = file.columns[int(name) - 1 : int(name)] if name.isdecimal() else []
    return [c for c in file.columns if name and c.name.rpartition(".")[0] == name] or by_number


def _may_be_counter(column: Column, has_time: bool) -> bool:
    """Return whether `column` is an ID or is monotonic. Beside a time, it must also be regular."""
    is_id = re.search(r"(^|[\W_])(?i:id)$|[a-z]I[Dd]$", column.name)
    is_exact = is_monotonic(column, tolerance=0.001, min_steps=2)
    return bool(is_id) or is_exact or is_monotonic(column, 0.5 if has_time else np.inf)


def _is_constant(column: Column) -> bool:
    return column.values is not None and np.unique(column.values).size == 1


def _list_names(file: SeriesFile) -> str:
    return format_names(column.name for column in file.columns)
