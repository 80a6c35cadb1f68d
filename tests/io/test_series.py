"""Each format of a series gives the same values, or an error that names the cause."""

import hashlib
import io
import pickle
import subprocess
import sys
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest

from tbp_verify import InputError
from tbp_verify.io.series.reader import read_series

RNG = np.random.default_rng(0)
VALUES = np.stack([RNG.normal(0, 9, 40).round(2), RNG.uniform(500, 30_000, 40).round(1)], axis=1)
DAYS = [date(2024, 1, 1) + timedelta(n) for n in range(40)]
ROWS = [[day.isoformat(), *map(str, row)] for day, row in zip(DAYS, VALUES, strict=True)]
HEADER = ["date", "temp °C", "sales"]


def standardize_values(values):
    return (values - np.nanmean(values, axis=0)) / np.nanstd(values, axis=0)


def join_rows(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def read_content(content, columns=None, name="series.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_series(Path(name), columns)


def serialize_arrays(array=None, **arrays):
    file = io.BytesIO()
    np.savez(file, **arrays) if arrays else np.save(file, array)
    return file.getvalue()


def format_dates(form):
    return [[form(day), *row[1:]] for day, row in zip(DAYS, ROWS, strict=True)]


def format_numbers(form):
    return [[row[0], *map(form, values)] for row, values in zip(ROWS, VALUES, strict=True)]


def replace_cell(row, column, cell):
    rows = [list(cells) for cells in ROWS]
    rows[row][column] = cell
    return join_rows([HEADER, *rows])


CLEAN = join_rows([HEADER, *ROWS])
GERMAN = format_numbers(lambda value: f"{value:,}".translate(str.maketrans(",.", ".,")))
WITH_NAMES = {
    "clean": CLEAN,
    "tabs": join_rows([HEADER, *ROWS], "\t"),
    "bars and spaces": join_rows([HEADER, *ROWS], " | "),
    "semicolons": join_rows([HEADER, *GERMAN], ";"),
    "quoted decimal commas": join_rows(
        [[f'"{cell}"' for cell in row] for row in [HEADER, *GERMAN]]
    ),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": join_rows([HEADER, *ROWS], "\t").encode("utf-16"),
    "title": "Sales, by day; 2024\n\n" + CLEAN,
    "padded title": "Sales 2024,,\nLatitude,52.5,\n,,\n" + CLEAN,
    "units": join_rows([HEADER, ["", "(°C)", "[$]"], *ROWS]),
    "dashes as units": join_rows([HEADER, ["", "-", "-"], *ROWS]),
    "comments": "# made on 2024-03-01, by me\n# " + CLEAN + "# end\n",
    "empty rows": join_rows([HEADER, *ROWS[:9], ["", "", ""], [], *ROWS[9:], ["", "", ""]]),
    "repeated header": join_rows([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "footer": CLEAN + "Total,12.5,99999.5\nSource: the till\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "thousands": join_rows([HEADER, *format_numbers(lambda value: f'"${value:,}"')]),
    "accounting": join_rows([HEADER, *format_numbers(lambda v: f"({-v})" if v < 0 else f"{v}")]),
    "units in cells": join_rows(
        [HEADER, *format_numbers(lambda value: f"{value} %".replace("-", "−"))]
    ),
    "day first": join_rows([HEADER, *format_dates(lambda day: f"{day:%d/%m/%Y}")]),
    "month names": join_rows([HEADER, *format_dates(lambda day: f'"{day:%b %d, %Y}"')]),
    "dates as numbers": join_rows([HEADER, *format_dates(lambda day: f"{day:%Y%m%d}")]),
    "newest first": join_rows([HEADER, *reversed(format_dates(lambda day: f"{day:%d.%m.%y}"))]),
    "an index": join_rows([["", *HEADER], *([str(n), *row] for n, row in enumerate(ROWS))]),
    "a label": join_rows([[*HEADER, "shop"], *([*row, "North 2"] for row in ROWS)]),
}
WITHOUT_NAMES = {
    "dates": join_rows(ROWS),
    "numbers alone": join_rows(row[1:] for row in ROWS),
    "years": join_rows(format_dates(lambda day: str(day.toordinal() - 737_000))),
    "decimal commas": join_rows((row[1:] for row in GERMAN), ";"),
    "aligned": join_rows(([cell.rjust(12) for cell in row] for row in ROWS), ""),
    "pandas' names": join_rows(
        [["", "0", "1"], *([str(n), *row[1:]] for n, row in enumerate(ROWS))]
    ),
    "an array under another suffix": serialize_arrays(VALUES),
}


@pytest.mark.parametrize("form", [*WITH_NAMES, *WITHOUT_NAMES])
def test_formats_give_the_same_values(form):
    series = read_content((WITH_NAMES | WITHOUT_NAMES)[form])
    np.testing.assert_allclose(series.values, standardize_values(VALUES), atol=1e-12)
    assert series.newest_first == (form == "newest first")
    if form in WITH_NAMES:
        assert series.columns == ("temp °C", "sales")
        assert "date" in series.unused


@pytest.mark.parametrize("above", ["", "level\n", "Levels, 2024\n\nlevel\n-\n"])
@pytest.mark.parametrize("mark", ".,")
def test_single_column_formats(above, mark):
    values = [1.5, 2, 0.25, 7.75]
    series = read_content(above + "".join(f"{value}\n".replace(".", mark) for value in values))
    np.testing.assert_allclose(series.values[:, 0], standardize_values(np.array(values)))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [("sales", [1]), ("SALES, Temp °C", [1, 0]), ("3,2", [1, 0]), ('"temp °C"', [0])],
)
def test_columns_are_picked_by_name_or_number(columns, expected):
    series = read_content(CLEAN, columns)
    np.testing.assert_allclose(series.values, standardize_values(VALUES[:, expected]))
    assert series.columns == tuple(HEADER[1 + n] for n in expected)


@pytest.mark.parametrize(
    "content",
    [
        "year,x\n1990,1250\n1991,875\n1992,3000\n",
        "level\n1 250\n875\n3 000\n",
        "on,x\n01/06/49,1250\n01/06/69,875\n01/06/89,3000\n",
    ],
)
def test_other_rows_resolve_ambiguous_cells(content):
    np.testing.assert_allclose(
        read_content(content).values[:, 0], standardize_values(np.array([1250, 875, 3000]))
    )


def test_columns_option_overrides_default_selection():
    assert read_content("year,x\n1,5\n2,3\n3,4\n", "year,x").columns == ("year", "x")
    assert read_content(replace_cell(4, 1, "warm"), "sales").unused == ("date", "temp °C")


@pytest.mark.parametrize(
    ("arrays", "columns", "names"),
    [
        ({"x": VALUES}, None, ("x.1", "x.2")),
        ({"t": np.arange(40), "a": VALUES[:, 0], "b": VALUES[:, 1], "rate": 8}, None, ("a", "b")),
        ({"x": VALUES[::-1], "on": np.array(DAYS[::-1], "M8[D]")}, None, ("x.1", "x.2")),
        ({"train": VALUES, "test": VALUES[:9], "cube": np.ones((2, 2, 2))}, "train", None),
    ],
)
def test_npz_arrays_become_columns(arrays, columns, names):
    series = read_content(serialize_arrays(**arrays), columns, "series.npz")
    np.testing.assert_allclose(series.values, standardize_values(VALUES), atol=1e-12)
    assert series.columns == (names or ("train.1", "train.2"))


@pytest.mark.parametrize(
    "cell", ["", "NA", "nan", "#N/A", "#DIV/0!", "-", "-9999", "-999.9", "1e20", "9.96921e36"]
)
@pytest.mark.parametrize("row", [0, 7, 39])
def test_missing_value_masks_its_row(cell, row):
    series = read_content(replace_cell(row, 1, cell))
    assert np.flatnonzero(series.missing_mask).tolist() == [row]
    np.testing.assert_allclose(
        series.values[~series.missing_mask], standardize_values(np.delete(VALUES, row, 0))
    )
    assert series.fill_values == ((float(cell),) if cell[-1:].isdigit() else ())


@pytest.mark.parametrize("cell", ["-9999", "-99"])
def test_only_negative_fill_value_is_gap(cell):
    assert np.flatnonzero(read_content(replace_cell(7, 2, cell)).missing_mask).tolist() == [7]


@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M%S"])
def test_numeric_dates_and_constants_are_not_data(form):
    rows = [["433", *row] for row in reversed(format_dates(lambda day: day.strftime(form)))]
    series = read_content(join_rows([["STATIONS_ID", "MESS_DATUM", *HEADER[1:]], *rows], ";"))
    np.testing.assert_allclose(series.values, standardize_values(VALUES), atol=1e-12)
    assert series.unused == ("STATIONS_ID", "MESS_DATUM")


@pytest.mark.parametrize("names", ["Jahr,Monat,Tag", "anno,mese,giorno"])
def test_date_parts_under_other_names_require_columns_option(names):
    rows = format_dates(lambda day: f"{day.year},{day.month},{day.day}")
    assert read_content(join_rows([["year,month,day,a,b"], *rows])).columns == ("a", "b")
    content = join_rows([[f"{names},a,b"], *rows])
    with pytest.raises(InputError, match="--columns"):
        read_content(content)
    assert read_content(content, "a,b").time_columns == tuple(names.split(","))


def test_pandas_is_imported_only_for_text_files():
    script = "import sys; from tbp_verify.io.series.reader import read_series as read; "
    script += "read(None); sys.exit('pandas' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_columns_option_matches_name_with_comma():
    content = join_rows([["date", "Sinus", "Regen, mm"], *ROWS], ";")
    assert read_content(content, "sinus,regen, MM").columns == ("Sinus", "Regen, mm")
    assert read_content(content, "regen,mm, 2").columns == ("Regen, mm", "Sinus")


def test_fill_values_in_float32_array():
    values = VALUES.astype(np.float32)
    values[[3, 20, 21], 0] = 9.96921e36, -9999, np.nan
    assert np.flatnonzero(read_content(serialize_arrays(values)).missing_mask).tolist() == [
        3,
        20,
        21,
    ]


@pytest.mark.parametrize(
    "values",
    [
        np.arange(1000.0),
        np.array([-1, 0, 0.001, 0.7, 1.2]),
        RNG.lognormal(0, 2, 5000),
        RNG.random(500) < 0.02,
        np.where(RNG.random(500) < 0.9, 0, RNG.exponential(5, 500).round(1)),
    ],
)
def test_heavy_tails_and_spikes_are_data(values):
    assert not read_content(serialize_arrays(values)).missing_mask.any()


@pytest.mark.parametrize("scale", [1e-300, 1, 1e290])
def test_standardization_is_scale_invariant(scale):
    np.testing.assert_allclose(
        read_content(serialize_arrays(VALUES * scale)).values,
        standardize_values(VALUES),
        atol=1e-12,
    )


@pytest.mark.parametrize("order", "CF")
def test_fingerprint_matches_released_versions(order):
    squares = np.array(np.arange(600).reshape(200, 3) ** 2 % 101 / 7, order=order)
    assert (
        hashlib.sha256(read_content(serialize_arrays(squares)).values.tobytes()).hexdigest()[:16]
        == "6fb76894810a266b"
    )


@pytest.mark.parametrize(
    ("content", "columns", "pattern"),
    [
        (replace_cell(4, 1, "l2.5"), None, "line 6: 'l2.5' in 'temp °C'"),
        (replace_cell(0, 1, "about 3"), None, "line 2: 'about 3'"),
        ("level\nabout 1.5\n2.5\n3.5\n4.5\n", None, "line 2: 'about 1.5'"),
        ("share\n5%\n0.07\n6%\n", None, "line 3: '0.07'"),
        (replace_cell(4, 1, "5e7"), None, r"line 6: 5e\+07 in 'temp °C'"),
        (replace_cell(4, 2, "65535"), None, "line 6: 65535 in 'sales'"),
        (replace_cell(4, 1, "-99"), None, "line 6: -99 in 'temp °C'"),
        ("x,shopId\n1.5,7\n0.5,7\n2.5,3\n", None, "'shopId' could be data"),
        ("x,ts\n1.5,600\n0.5,660\n2.5,720\n", None, "'ts' could be data"),
        (replace_cell(4, 1, "inf"), None, "line 6: inf in"),
        (replace_cell(4, 1, "1,5"), None, "line 6: 4 cells"),
        (replace_cell(4, 0, "2023-01-01"), None, "line 6: '2023-01-01' in 'date'"),
        (
            join_rows([HEADER, *format_numbers(lambda v: str(v).replace(".", ","))]),
            None,
            "5 cells for 3",
        ),
        ("1,5\n2,25\n3,5\n", None, "line 1: '1,5'"),
        ("a;b\n1.250;4\n987;5\n2.500;3\n", None, "line 2: '1.250' in 'a'"),
        ("0\n0.5\n0.7\n0.1\n", None, "line 1:"),
        ("a,b\n1,\n3,2\n2,\n7,5\n", None, "'b' is missing in 2"),
        ("year,note\n1,a\n2,b\n3,c\n", None, "'year' and 'note'"),
        ("12 345.5\n7 100.5\n9 850.5\n", None, "line 1:"),
        ("1990,1250\n1991,875\n1992,3000\n", None, "line 1:"),
        ("on,x\n,1250.0\n2020-01-01,875\n2020-01-02,3000\n", None, "line 2:"),
        ("1990;1;5.5\n1990;2;1.5\n1991;1;2.5\n", None, "line 2: '1990'"),
        ("a,b\n", None, "no column of numbers"),
        ("", None, "no column of numbers"),
        (b"PK\x03\x04\x00\x00\x81\x8d", None, "not text"),
        (CLEAN, "cost", "--columns: 'cost'.*'date', 'temp °C' and 'sales'"),
        (CLEAN, "0", "--columns: '0'"),
        (CLEAN, "", "--columns: ''"),
        (CLEAN, "date", "'date' .* has no numbers"),
        ("a,a\n1.5,2\n4,3\n2,9\n", "a", "--columns: 'a'"),
    ],
)
def test_invalid_text_raises(content, columns, pattern):
    with pytest.raises(InputError, match=pattern):
        read_content(content, columns)


def make_npy_header(shape):
    fields = {"descr": "|i1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


ARRAYS = {
    "no bytes": (b"", "not a valid numeric .npy"),
    "cut off": (serialize_arrays(np.arange(100.0))[:-8], "not a valid numeric .npy"),
    "pickle": (pickle.dumps([1, 2, 3]), "not a valid numeric .npy"),
    "objects": (serialize_arrays(np.array([1, None, 3])), "not a valid numeric .npy"),
    "huge header": (make_npy_header((10**9, 10**9)), "not a valid numeric .npy"),
    "no rows": (serialize_arrays(np.zeros((0, 3))), "empty"),
    "strings": (serialize_arrays(np.array(list("abcd"))), "real numbers"),
    "complex": (serialize_arrays(np.arange(5) * 1j), "real numbers"),
    "absurd": (serialize_arrays(np.array([1, 2, 3e9, 4])), r"row index 2"),
    "constant": (serialize_arrays(np.full(9, 0.1)), "constant"),
    "scalar": (serialize_arrays(np.array(1.0)), r"shape \(\)"),
    "short": (serialize_arrays(np.arange(2)), "at least 3"),
    "three axes": (serialize_arrays(np.arange(27).reshape(3, 3, 3)), r"\(T, D\)"),
    "time last": (serialize_arrays(np.arange(15_000).reshape(3, -1)), "time first"),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_invalid_array_raises(kind):
    content, pattern = ARRAYS[kind]
    with pytest.raises(InputError, match=pattern):
        read_content(content, name="series.npy")


def test_arrays_of_different_lengths_are_refused():
    with pytest.raises(InputError, match="equal length; pick among 'a' and 'b'"):
        read_content(serialize_arrays(a=VALUES[:, 0], b=VALUES[:9, 0]), name="series.npz")
