"""The time column determines the row order and the gaps, or the file is refused."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from series_files import (
    COUNT,
    DAYS,
    HOURS,
    IRREGULAR,
    JITTERED,
    LEVEL,
    MONTHS,
    assert_refused_at,
    assert_values,
    format_rows,
    read_lines,
)

from tbp_verify import InputError

ORDERS = pytest.mark.parametrize("order", [1, -1])
WEEKS = [datetime(2024, 1, 1) + timedelta(7 * n) for n in range(COUNT)]
BUSINESS_DAYS = list(pd.bdate_range("2024-01-01", periods=COUNT))
TIME_FORMATS = [
    *(("on", MONTHS, form) for form in ("%b-%y", "%y-%b", "%B %y", "%Y %b", "%YM%m", "%m-%Y")),
    *(("on", MONTHS, form) for form in ("%d/%m/%Y", "%m/%d/%Y", "%Y-%m", "%Y%m")),
    *(("on", DAYS, form) for form in ("%b-%d", "%d-%b", "%d %b %y", "%d%b%Y", "%m/%d/%y", "%d/%m")),
    *(("on", HOURS, form) for form in ("%b %d %H:%M:%S", "%H:%M", "%Y%m%d%H", "%FT%T+01:00")),
    ("on", HOURS, "%a %m/%d/%Y %I:%M %p"),
    ("on", WEEKS, "%G-W%V"),
    ("on", BUSINESS_DAYS, "%F"),
    ("date,time", HOURS, "%d.%m.%Y,%H:%M"),
    ("Uhrzeit,Tag", HOURS, "%H:%M,%F"),
    ("date,hour", HOURS, "%F,%H"),
    ("Year,Month", MONTHS, "%Y,%b"),
    ("day,month,year,hour", HOURS, "%d,%m,%Y,%H"),
]


@ORDERS
@pytest.mark.parametrize(("header", "times", "form"), TIME_FORMATS)
def test_times_give_order_and_gaps(header, times, form, order):
    rows = format_rows([time.strftime(form) for time in times], LEVEL)
    series = read_lines([f"{header},Temp", *rows[::order]])
    assert_values(series)
    assert series.newest_first == (order == -1)
    assert set(series.time_columns) == set(header.split(","))
    series = read_lines([f"{header},Temp", *(rows[:20] + rows[23:])[::order]])
    assert_values(series, np.delete(LEVEL, range(20, 23)), gaps=(20,))


@pytest.mark.parametrize(("header", "times", "form"), TIME_FORMATS)
def test_duplicate_and_swapped_rows_are_refused(header, times, form):
    rows = [f"{header},Temp", *format_rows([time.strftime(form) for time in times], LEVEL)]
    assert_refused_at(22, [*rows[:21], *rows[20:]])
    assert_refused_at(22, [*rows[:20], rows[21], rows[20], *rows[22:]])


@ORDERS
@pytest.mark.parametrize(
    "dates",
    [
        [f"Dec-{year % 100:02}" for year in range(1960, 1960 + COUNT)],
        [f"Q{1 + n % 4} {2000 + n // 4}" for n in range(COUNT)],
        [f"{DAYS[n // 24]:%F} {1 + n % 24:02}:00" for n in range(COUNT)],
    ],
    ids=lambda dates: dates[0],
)
def test_centuries_quarters_and_hour_24(dates, order):
    assert_values(read_lines(["on,Temp", *format_rows(dates, LEVEL)[::order]]))


@ORDERS
@pytest.mark.parametrize(
    ("header", "times", "form"), [("YEAR,MO,DY", DAYS, "%Y,%m,%d"), ("Jahr,Monat", MONTHS, "%Y,%m")]
)
def test_unused_date_parts_under_other_names_give_order_and_gaps(header, times, form, order):
    rows = format_rows([time.strftime(form) for time in times], LEVEL)
    series = read_lines([f"{header},Temp", *(rows[:30] + rows[33:])[::order]], "Temp")
    assert_values(series, np.delete(LEVEL, range(30, 33)), gaps=(30,))
    assert_refused_at(22, [f"{header},Temp", *rows[:19], rows[20], rows[19], *rows[21:]], "Temp")


def test_station_numbers_are_not_inferred_as_date_parts():
    by_year = [f"{1990 + n // 10},{1 + n % 10}" for n in range(COUNT)]
    assert_refused_at(12, ["Jahr,Station,Temp", *format_rows(by_year, LEVEL)], "Temp")
    by_month = [f"{1990 + n // 20},{1 + n // 10 % 2},{1 + n % 10}" for n in range(COUNT)]
    assert_refused_at(r"\d+", ["Jahr,Monat,Station,Temp", *format_rows(by_month, LEVEL)], "Temp")


def test_missing_year_in_monthly_series_is_a_gap():
    rows = format_rows([f"{month.replace(year=month.year + 5):%b-%y}" for month in MONTHS], LEVEL)
    series = read_lines(["on,Temp", *rows[:12], *rows[24:]])
    assert_values(series, np.delete(LEVEL, range(12, 24)), gaps=(12,))


@pytest.mark.parametrize(
    "times", [DAYS[:30], MONTHS[:30], range(1990, 2020), np.arange(30) / 10], ids=str
)
def test_several_stations_are_refused(times):
    assert_refused_at(3, ["on,site,Temp", *format_rows(np.repeat(times, 2), "NS" * 30, LEVEL)])
    stacked = format_rows([*times, *times], "N" * 30 + "S" * 30, LEVEL)
    assert_refused_at(32, ["on,site,Temp", *stacked], "Temp")
    indexed = format_rows(range(COUNT), stacked)
    assert_refused_at(32, [",on,site,Temp", *indexed], "Temp")


def test_short_stacked_series_are_refused():
    assert_refused_at(6, ["year,Temp", *format_rows([2001, 2002, 2003, 2004] * 15, LEVEL)])


@pytest.mark.parametrize(
    ("line", "dates"),
    [
        (2, [f"{day:%d %b %Y}".replace("Dec", "dic") for day in DAYS]),
        (24, [f"{day:%d %b %Y}".replace("Jan", "ene") for day in DAYS]),
        (55, [f"{day:%d-%b-%y}".replace("Feb", "lut") for day in DAYS]),
        (2, [f"{day.year}年{day.month}月{day.day}日" for day in DAYS]),
        (
            4,
            [f"{n % 28 + 1} {month} 2024" for month in ("April", "Dezember") for n in range(2)]
            * 15,
        ),
        (2, ["2023-02-30", *DAYS[1:]]),
        (3, [hour.date() if hour.hour == 0 else "" for hour in HOURS]),
        (2, ["", *DAYS[1:]]),
    ],
)
def test_unparseable_date_is_refused(line, dates):
    assert_refused_at(line, ["on,Temp", *format_rows(dates, LEVEL)])


def test_day_and_month_ambiguity_that_changes_the_order_is_refused():
    dates = [f"{n:02}/{13 - n:02}/2024" for n in range(1, 13)]
    assert_refused_at(2, ["on,Temp", *format_rows(dates, LEVEL[:12])])


@ORDERS
@pytest.mark.parametrize("name", ["Wall time", "timestamp_ms", "t [s]", "global_step", "time"])
def test_named_counter_gives_order(name, order):
    assert_values(read_lines([f"Temp,{name}", *format_rows(LEVEL, JITTERED)[::order]]))
    assert_refused_at(r"\d+", [f"Temp,{name}", *format_rows(LEVEL, IRREGULAR)[::order]])


def test_evenly_spaced_counter_is_preferred():
    rows = format_rows(1.7e9 + IRREGULAR, range(0, 600, 10), LEVEL)
    series = read_lines(["Wall time,Step,Value", *rows])
    assert_values(series)
    assert series.time_columns == ("Step",)


@pytest.mark.parametrize(
    "lines",
    [
        *([f"Temp,{name}", *format_rows(LEVEL, IRREGULAR)] for name in ("Elapsed (s)", "tiempo")),
        *([f"Temp,{name}", *format_rows(LEVEL, JITTERED)] for name in ("millis", "elapsedTime")),
        ["Date,Temp,ticks", *format_rows(HOURS, LEVEL, JITTERED)],
        format_rows(LEVEL, JITTERED),
    ],
)
def test_other_rising_column_requires_columns_option(lines):
    with pytest.raises(InputError, match="--columns"):
        read_lines(lines)
    assert_values(read_lines(lines, "Temp" if "Temp" in lines[0] else "1"))


@pytest.mark.parametrize(
    ("line", "name", "values"),
    [
        (3, "time_to_failure", JITTERED[::-1]),
        (3, "T", JITTERED[::-1]),
        (3, "Elapsed (s)", IRREGULAR[::-1]),
        (3, "uhr", np.arange(COUNT) // 4 + 10**9),
        (22, "millis", JITTERED % 700),
    ],
)
def test_unused_counter_that_falls_or_repeats_is_refused(line, name, values):
    assert_refused_at(line, [f"Temp,{name}", *format_rows(LEVEL, values)], "Temp")


def test_running_total_and_measured_time_beside_dates_are_data():
    lines = ["Date,rainfall,time", *format_rows(HOURS, IRREGULAR, LEVEL)]
    assert read_lines(lines).columns == ("rainfall", "time")


def test_counter_with_unit_is_not_data():
    assert_values(read_lines(["label,Temp", *format_rows([f"{n} min" for n in range(60)], LEVEL)]))


def make_local_times(change, minutes, shift=-1):
    """Return the times of a clock that moves by `shift` hours when it reaches `change`."""
    steady = [change + timedelta(minutes=minutes * n) for n in range(-20, COUNT - 20)]
    return [time + timedelta(hours=shift * (time >= change)) for time in steady]


@ORDERS
@pytest.mark.parametrize("change", [datetime(2024, 10, 27, 3), datetime(2024, 11, 3, 2)])
@pytest.mark.parametrize("minutes", [5, 15, 60])
def test_end_of_daylight_saving_time_keeps_row_order(change, minutes, order):
    rows = format_rows(make_local_times(change, minutes), LEVEL)
    assert_values(read_lines(["time,Temp", *rows[::order]]))


def test_start_of_daylight_saving_time_is_a_gap_unless_times_have_offsets():
    times = make_local_times(datetime(2024, 3, 31, 2), 15, shift=1)
    assert_values(read_lines(["time,Temp", *format_rows(times, LEVEL)]), gaps=(20,))
    aware = [f"{time}+0{1 + (n >= 20)}:00" for n, time in enumerate(times)]
    assert_values(read_lines(["time,Temp", *format_rows(aware, LEVEL)]))


def test_clock_change_on_a_weekday_is_refused():
    times = make_local_times(datetime(2024, 10, 30, 15), 15)
    assert_refused_at(22, ["time,Temp", *format_rows(times, LEVEL)])
