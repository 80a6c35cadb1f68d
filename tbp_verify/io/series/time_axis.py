"""Find the columns that give each row's time, and from them the row order and the gaps."""

from dataclasses import dataclass
from itertools import product

import numpy as np
lazy import pandas as pd

from tbp_verify.core.arrays import Array
from tbp_verify.core.errors import InputError
from tbp_verify.io.series.cells import MISSING_CELL, TIME_NAME
from tbp_verify.io.series.columns import Column, SeriesFile
from tbp_verify.io.series.timestamps import SECONDS_PER_DAY, parse_timestamps

# The column names that make up a timestamp, and the prefix of each one's field.
DATE_PARTS = {"year": "", "quarter": "-Q", "month": "-", "week": "-W", "day": "-"}
TIME_PARTS = {"hour": " ", "minute": ":", "second": ":"}
_PART_RANGES = range(1500, 2200), range(1, 13), range(1, 32)  # year, month and day
_HOUR = 3600
_REMEDY = "or delete the column to use the rows in file order"
_PROBLEMS = (
    "cannot be parsed as a time; write dates as YYYY-MM-DD, delete the row if it is a summary",
    "repeats or reverses the time; keep one sorted series in a file, save local times in UTC, "
    "name the parts of a date year, month, day and hour",
    "is unevenly spaced, as are over a third of the rows; resample the series",
    "fits several date formats; write dates as YYYY-MM-DD",
)


@dataclass(frozen=True)
class TimeAxis:
    """The columns that give each row's time, and the row order and gaps that they imply."""

    columns: tuple[str, ...] = ()
    newest_first: bool = False
    gaps: tuple[int, ...] = ()  # the index of each row that is not one step from the row above


def is_monotonic(column: Column, tolerance: float = np.inf, min_steps: int = 6) -> bool:
    """Return whether 90% of the steps have one sign, and 70% are the median within `tolerance`."""
    steps = _get_steps(column)
    if len(steps := steps[steps != 0]) < min_steps:
        return False
    ratios = steps / np.quantile(steps, 0.5, method="lower")
    return bool(np.mean(ratios > 0) >= 0.9 and np.mean(abs(ratios - 1) < tolerance) > 0.7)


def _get_steps(column: Column) -> Array:
    return np.diff([] if column.values is None else column.values[np.isfinite(column.values)])


def is_counter(file: SeriesFile, column: Column) -> bool:
    """Return whether `column` is a numeric time or a row number, and so not data by default."""
    steps = _get_steps(column)
    if TIME_NAME.fullmatch(column.name) and steps.any():
        is_only_time = column.name.isalpha() and not any(other.has_dates for other in file.columns)
        return is_only_time or is_monotonic(column, min_steps=1)
    is_row_number = len(steps) > 1 and bool((abs(steps) == 1).all()) and is_monotonic(column)
    return is_row_number or (column is file.columns[0] and is_monotonic(column, 0.11, min_steps=1))


def find_time_axis(file: SeriesFile, unused: list[Column]) -> TimeAxis:
    """Return the order and the gaps that the file's dates, or else an `unused` counter, imply."""
    if timestamps := _join_timestamps(file, unused):
        names, cells = timestamps
        candidates = list(parse_timestamps(cells)) or [np.full(len(cells), np.nan)]
        return _choose_axis(file, names, candidates, cells)
    counters = [c for c in unused if is_counter(file, c) or is_monotonic(c, tolerance=0.5)]
    for column in unused:
        if column.error and TIME_NAME.fullmatch(column.name):
            raise InputError(column.error)
        may_be_time = column in counters or (not counters and is_monotonic(column))
        if may_be_time and not is_counter(file, column) and np.median(_get_steps(column)) < 0:
            raise InputError(
                f"{file.locate_row(1)}: {column.name!r} decreases; if it is the time, name it "
                f"'time', {_REMEDY}"
            )
    if not counters:
        _validate_single_series(file, unused)
        return TimeAxis()
    best = max(counters, key=_rank_counter)
    times = np.asarray(best.values)
    axis = _choose_axis(file, (best.name,), [times], None)
    if not _rank_counter(best)[0] and times[0] in (0, 1):  # a row number continues across series
        _validate_single_series(file, unused)
    return axis


def _validate_single_series(file: SeriesFile, unused: list[Column]) -> None:
    """Reject a text column with several repeated values, which could each name a series."""
    for column in unused:
        if column.cells is None or column.values is not None or column.error:
            continue
        cells = column.cells
        labels = cells[cells.duplicated(keep=False) & ~cells.str.fullmatch(MISSING_CELL)]
        if labels.nunique() > 1:
            first, second = labels.unique()[:2]
            raise InputError(
                f"{file.path}, line {labels.eq(second).idxmax()}: {first!r} and {second!r} in "
                f"{column.name!r} could label different series; keep one in the file, {_REMEDY}"
            )


def _rank_counter(column: Column) -> tuple[bool, bool, int]:
    """Prefer a time to a mere row number, then even spacing, then fine resolution."""
    steps = _get_steps(column)
    is_time = bool(TIME_NAME.fullmatch(column.name) or (steps != 1).any())
    return is_time, is_monotonic(column, tolerance=0.5), int(np.count_nonzero(steps))


def _join_timestamps(
    file: SeriesFile, unused: list[Column]
) -> tuple[tuple[str, ...], pd.Series[str]] | None:
    """Join a date, or its parts, with a time of day if the date alone repeats."""
    text = {column.name: column.cells for column in file.columns if column.cells is not None}
    dated = [c.name for c in unused if c.has_dates and text[c.name].nunique() > 1]
    times = {name: " " for name in dated if text[name].head(9).str.match(r"\d\d?:").any()}
    lowered = {name.lower(): name for name in text}
    date_parts, time_parts = (
        {lowered[name]: prefix for name, prefix in parts.items() if name in lowered}
        for parts in (DATE_PARTS, TIME_PARTS)
    )
    dates = [name for name in dated if name not in times]
    date_parts = date_parts if len(date_parts) > 1 else _infer_date_parts(unused)
    fields = {dates[0]: ""} if dates else date_parts
    if not fields or pd.DataFrame({name: text[name] for name in fields}).duplicated().any():
        fields |= dict([*times.items()][:1]) or (time_parts if fields else {})
    if not fields:
        return None
    cells = [prefix + text[name].str.removesuffix(".0") for name, prefix in fields.items()]
    joined = sum(cells[1:], start=cells[0])
    return tuple(fields), joined.str.lstrip("- ") + ":00" * ([*fields][-1].lower() == "hour")


def _infer_date_parts(unused: list[Column]) -> dict[str, str]:
    """Return adjacent columns, under any names, whose values are a distinct date in each row."""
    numeric = {c.name: c.values for c in unused if c.values is not None and c.cells is not None}
    for start, (part_count, min_last_part) in product(range(len(numeric)), ((2, 12), (3, 28))):
        parts = pd.DataFrame(dict(list(numeric.items())[start : start + part_count]))
        if (
            parts.shape[1] == part_count
            and parts.isin(dict(zip(parts, _PART_RANGES, strict=False))).to_numpy().all()
            # A quarter or a station number is in range too, but does not reach these values.
            and parts.iloc[:, -1].max() >= min_last_part
            and not parts.duplicated().any()
        ):
            return dict.fromkeys(parts.columns, "-")
    return {}


def _choose_axis(
    file: SeriesFile, names: tuple[str, ...], candidates: list[Array], cells: pd.Series[str] | None
) -> TimeAxis:
    """Return the valid interpretation of the times, to which any other only adds gaps."""
    axes, failures = set(), []
    for times in candidates:
        steps = np.diff(times)
        newest_first = bool(np.sum(steps < 0) > np.sum(steps > 0))
        steps = _count_steps(
            times[::-1] if newest_first else times, cells is not None, newest_first
        )
        gaps = np.flatnonzero(abs(steps - 1) >= 0.5) + 1
        errors = (
            np.flatnonzero(np.isnan(times)),
            np.flatnonzero(steps <= 0) + 1,
            gaps if len(gaps) > max(1, len(steps) / 3) else gaps[:0],
        )
        if found := [(kind, -rows.size, rows[0]) for kind, rows in enumerate(errors) if rows.size]:
            failures.append(found[0])
        else:
            axes.add(TimeAxis(names, newest_first, tuple(gaps.tolist())))
    for axis in axes:
        if all(a.newest_first == axis.newest_first and {*a.gaps} >= {*axis.gaps} for a in axes):
            return axis
    kind, _, row = (-1, 0, 0) if axes else max(failures)  # under the format that fits best
    value = f"{candidates[0][row]:.12g}" if cells is None else cells.iloc[row]
    raise InputError(
        f"{file.locate_row(row)}: {value!r} in {names[0]!r} {_PROBLEMS[kind]}, {_REMEDY}"
    )


def _count_steps(times: Array, is_calendar: bool, reverse: bool) -> Array:
    """Return the intervals between ascending `times`, in multiples of the median interval."""
    steps = np.diff(times)
    if not (positive := steps[steps > 0]).size or np.isnan(times).any():
        return np.zeros_like(steps)
    median = np.quantile(positive, 0.5, method="lower")
    if is_calendar:
        days = (times // SECONDS_PER_DAY).astype("M8[D]")
        weekdays = (times // SECONDS_PER_DAY + 3) % 7  # 1970-01-01 was a Thursday
        if median == SECONDS_PER_DAY and len(times) > 14:  # a weekday that never occurs is no gap
            weekmask = np.isin(range(7), weekdays).tolist()
            business_days = np.busday_count(days[:-1], days[1:], weekmask)
            steps = np.where(steps > SECONDS_PER_DAY, SECONDS_PER_DAY * business_days, steps)
        # Daylight saving time ends on a Sunday, and repeats an hour between 01:00 and 04:00.
        may_repeat = (weekdays == 6) & np.isin(times % SECONDS_PER_DAY // _HOUR, (1, 2, 3))
        steps[may_repeat[1:] & (steps <= 0) & (abs(steps + _HOUR - median) < median / 2)] = median
    return np.asarray(steps[::-1] if reverse else steps) / float(median)
