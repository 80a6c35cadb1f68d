"""Parse dates and times of day, under every format that fits."""

import re
from collections.abc import Iterator

import numpy as np
lazy import pandas as pd

from tbp_verify.core.arrays import Array

SECONDS_PER_DAY = 86_400  # seconds


def parse_timestamps(cells: pd.Series[str]) -> Iterator[Array]:
    """Yield the times in seconds, with NaN for unparseable cells, under each candidate format."""
    seconds = _to_seconds(cells, "ISO8601")
    if not np.isnan(seconds).any() and cells.iloc[0][4:5] == "-":
        yield seconds
        return
    cells = cells.str.replace(r"^(\d{8})T?(\d\d)(\d\d)?(\d\d)?$", _expand_digits, regex=True)
    parts = cells.str.extract(r"^(.*?)T?(\d\d?:\d\d?.*)?$").fillna("")
    time_codes, times = pd.factorize(parts[1].replace("", "00:00"))
    times = times.str.replace(r"\s[A-Z]{3,4}$", "", regex=True)  # the name of a time zone
    time_of_day = _to_seconds("1970-01-01 " + times.str.replace(r"^24", "00", regex=True), "mixed")
    time_of_day = time_of_day + SECONDS_PER_DAY * times.str.startswith("24")
    date_codes, dates = pd.factorize(parts[0])
    dates = dates.map(_normalize_date)
    for form, period in _list_formats():
        # strptime needs a weekday after a week number, and a leap year for 29 February.
        suffix, code = (" 1", " %u") if "%V" in form else ("", "")
        suffix, code = (" 2000", " %Y") if 0 < period <= 366 else (suffix, code)
        if np.isnan(_to_seconds(dates[:: len(dates) // 9 + 1] + suffix, form + code)).all():
            continue
        seconds = _to_seconds(dates + suffix, form + code)[date_codes] + time_of_day[time_codes]
        seconds = np.unwrap(seconds, period=period * SECONDS_PER_DAY) if period else seconds
        # In a monthly series, the 05 of "Jan-05" is a year.
        if period != 366 or not np.median(abs(np.diff(seconds))) > 27 * SECONDS_PER_DAY:
            yield seconds


def _list_formats() -> Iterator[tuple[str, int]]:
    """Yield each date format, and the period in days after which its dates repeat, or else 0."""
    for month in ("%m", "%b"):
        for year, period in (("%Y", 0), ("%y", 36_525)):
            for order in ("{y} {m} %d", "%d {m} {y}", "{m} %d {y}", "{y} {m}", "{m} {y}"):
                yield order.format(y=year, m=month), period
        yield from ((f"{month} %d", 366), (f"%d {month}", 366))
    yield from ((form, 0) for form in ("%Y M %m", "%G W %V", "W %V %G", "%Y%m", "%Y%m%d"))
    yield "", 1


def _to_seconds(texts: pd.Series[str] | pd.Index[str], form: str) -> Array:
    times = pd.DatetimeIndex(pd.to_datetime(texts, format=form, errors="coerce", utc=True))
    return np.array((times - pd.Timestamp(0, unit="s", tz="UTC")).total_seconds())


def _expand_digits(match: re.Match[str]) -> str:
    return "{} {}:{}:{}".format(*match.groups("00"))


def _normalize_date(text: str) -> str:
    """Separate the fields by spaces, drop weekdays and ordinals, and make a quarter a month."""
    text = re.sub(r"(?i)\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b", "", text)
    text = re.sub(r"(?i)Q([1-4])(?!\d)", lambda match: f" {3 * int(match[1])}", text)
    return " ".join(
        field if field.isdigit() else field[:3] for field in re.findall(r"\d+|[^\W\d]+", text)
    )
