"""Each line around or among the data is used, reported as skipped, or refused by its number."""

import pytest
from series_files import (
    COUNT,
    DAYS,
    HOURS,
    LEVEL,
    assert_refused_at,
    assert_values,
    format_rows,
    read_lines,
)

from tbp_verify import InputError

DATED = ["Date,Temp", *format_rows(HOURS, LEVEL)]
BY_YEAR = ["Year,Temp", *format_rows(range(1950, 1950 + COUNT), LEVEL)]
BY_LABEL = ["Name,Temp", *format_rows([f"week {n}" for n in range(COUNT)], LEVEL)]
TABLES = pytest.mark.parametrize("table", [DATED, BY_YEAR, BY_LABEL], ids=lambda table: table[0])
DESCRIBE = ["count,60", "mean,20.1", "std,2.9", "min,15.6", "25%,17", "50%,20", "max,24.4"]


@TABLES
@pytest.mark.parametrize(
    "footer",
    [["Average,20.1", "StDev,2.9", "Count,60"], ["Moyenne,20.1", "Écart type,2.9"], ["Source: us"]],
)
def test_title_and_footer_are_reported_as_skipped(table, footer):
    series = read_lines(["Cellar", "", *table, *footer])
    assert_values(series)
    assert series.skipped_lines == (1, *range(64, 64 + len(footer)))


@pytest.mark.parametrize("table", [DATED, BY_YEAR], ids=["dates", "years"])
@pytest.mark.parametrize(
    "footer",
    [
        DESCRIBE,
        ["Total 2024,1206", "Source: table 3"],
        ["Average,", ",20.1"],
        ["Spread,8.5", "P95,23.9"],
        [",20.1"],
    ],
)
def test_footer_that_could_be_data_is_refused(table, footer):
    assert_refused_at(62, [*table, *footer])


@pytest.mark.parametrize("footer", [DESCRIBE, ["Total 2024,1206", "Source: table 3"]])
def test_footer_under_labeled_rows_is_refused(footer):
    assert_refused_at(62, [*BY_LABEL, *footer])


@TABLES
@pytest.mark.parametrize("label", ["March Total", "Moyenne", "Max", "合計"])
def test_summary_inside_data_is_refused(table, label):
    assert_refused_at(21, [*table[:20], f"{label},20.1", *table[20:]])


def test_summary_without_time_column_is_refused():
    assert_refused_at(63, ["Temp,", *format_rows(LEVEL, [""] * COUNT), "20.1,Mean", "2.9,Std:"])
    assert_refused_at(62, ["site,Temp", *format_rows(["North"] * COUNT, LEVEL), "Summe,20.1"])


def test_invalid_numbers_at_either_end_are_refused():
    assert_refused_at(2, ["Date,Temp", "2024-03-03 23:00:00,about 20.1", *DATED[1:]])
    lines = ["Wind,Temp", *format_rows([*LEVEL[:50], *["ERR"] * 10], LEVEL)]
    assert_refused_at(52, lines)
    assert_values(read_lines(lines, "Temp"))


@pytest.mark.parametrize("labels", [["Total rainfall"] * COUNT, ["checked", "", "NA"] * 20])
def test_label_column_does_not_drop_rows(labels):
    assert_values(read_lines(["label,Temp", *format_rows(labels, LEVEL)]))


@pytest.mark.parametrize("columns", [None, "Temp"])
@pytest.mark.parametrize(
    ("labels", "line"),
    [(["Winter", "Spring", "Fall"] * 20, 3), (["Oslo"] * 30 + ["Rome"] * 30, 32)],
)
def test_repeated_labels_require_time_column(labels, line, columns):
    rows = format_rows(labels, LEVEL)
    assert_refused_at(line, ["label,Temp", *rows], columns)
    assert_refused_at(line, [",label,Temp", *format_rows(range(COUNT), rows)], columns)
    for name, times in {"on": DAYS, "step": range(COUNT), "Jahr": range(1950, 2010)}.items():
        assert_values(read_lines([f"{name},label,Temp", *format_rows(times, rows)], columns))


@pytest.mark.parametrize("line", [",", "# restarted", "a,Temp"])
def test_interior_line_is_a_gap_unless_times_are_consecutive(line):
    untimed = ["a,Temp", *format_rows(LEVEL[::-1], LEVEL)]
    assert_values(read_lines([*untimed[:21], line, *untimed[21:]], "Temp"), gaps=(20,))
    series = read_lines(["a,Temp", *DATED[1:21], line, *DATED[21:]])
    assert_values(series)
    assert series.skipped_lines == (22,)


def test_line_numbers_count_blank_lines_and_multiline_cells():
    rows = [f"{row}," for row in DATED[1:]]
    assert_refused_at(
        5, ["Date,Temp,note", "", f'{rows[0]}"two\nlines"', rows[1][:-1] + "x,", *rows[2:]]
    )
    assert_refused_at(3, ["Date,Temp,note", rows[0], f'{rows[1]}"unclosed', *rows[2:]])


def test_short_row_between_spaces_is_refused():
    lines = [row.replace(",", "  ") for row in format_rows(LEVEL, LEVEL, LEVEL)]
    assert_refused_at(11, ["a b c", *lines[:9], "20.5     21.5", *lines[9:]], "b")


NUMBERED = format_rows(range(1, COUNT + 1), HOURS, LEVEL)
TOA5 = [
    '"TOA5","Station","CR1000"',
    '"TIMESTAMP","RECORD","Temp"',
    '"TS","RN","Deg C"',
    '"","","Avg"',
    *format_rows(HOURS, range(COUNT), LEVEL),
]
HEADERS = {
    "TOA5": TOA5,
    "two TOA5 files in one": [*TOA5[:30], *TOA5[:4], *TOA5[30:]],
    "HOBO": ['"Plot Title: 7"', '"#","Date Time, GMT-05:00","Temp, °C (LGR S/N: 7)"', *NUMBERED],
    "# under notes": ["Serial,7", "#,Date,Temp (°C)", *NUMBERED],
    "bare units": ["Time,Temp", "UTC,Celsius", *DATED[1:]],
    "a summary on top": [DATED[0], "Average,20.1", *DATED[1:]],
    "notes as wide as the table": ["Station,Berlin", "Date,2024-03-04", "Fecha,Temp", *DATED[1:]],
    "a title and a comment": ["Cellar", "# on,Temp", *DATED[1:]],
    "a comment under the header": ["on,Temp", "# cellar, north", *DATED[1:]],
}


@pytest.mark.parametrize("form", HEADERS)
@pytest.mark.parametrize("columns", [None, "temp"])
def test_header_is_found_above_data(form, columns):
    assert_values(read_lines(HEADERS[form], columns))


def test_row_of_repeated_words_is_not_the_header():
    header = ["Price,Close,Open", "Ticker,AAPL,AAPL", "Date,,"]
    assert_values(read_lines([*header, *format_rows(DAYS, LEVEL, LEVEL[::-1])], "close"))


def test_name_without_unit_must_match_one_column():
    with pytest.raises(InputError, match=r"'Temp'.*'Temp \(in\)'"):
        read_lines(["Temp (in),Temp (out)", *format_rows(LEVEL, LEVEL[::-1])], "Temp")
