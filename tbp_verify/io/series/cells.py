"""Classify the cells of a text file, and parse its numbers."""

import calendar
import re
from itertools import islice
from unicodedata import normalize

import numpy as np
lazy import pandas as pd

from tbp_verify.core.arrays import Array

SAMPLE_SIZE = 300  # rows or cells that determine a file's layout
MISSING_CELL = re.compile(
    r"(?i)|[-–—.?]+|n[/.]?a\.?|-?nan|<na>|null|none|missing|#n/?[av]|#[\w/]+[!?]"
)
TIME_NAME = re.compile(
    r"(t|(?i:(\w+[ _])?(date|(date)?time(stamp)?|step|epoch|year|month|week|day|hour)(_.?s)?))"
    r"( ?[(\[].*)?"
)
_MONTH_NAMES = "|".join(["sept", *calendar.month_name[1:], *calendar.month_abbr[1:]])
_MONTH = re.compile(rf"(?i)\d\W*({_MONTH_NAMES})(?![a-z])|\b({_MONTH_NAMES})\W*\d")
_DATE = re.compile(r"\d[-/:]\d|\d\. ?\d+\. ?\d|(?<!\d)(1[5-9]|2[01])\d\d(?!\d)")
_UNIT = re.compile(r"(?<=\d)\s*(%|°[CF]?|\s[^\W\d]+(/[^\W\d]+)?)$")
_SYMBOLS = str.maketrans("−–’", "--'", "$€£¥₹")
_GROUPED = r"[1-9]\d{0,2}([,\s']\d{2,3})*[,\s']\d{3}"
_NUMBER = re.compile(rf"(?i)[-+]?((?=\.?\d)(\d*|{_GROUPED})(\.\d*)?(e[-+]?\d+)?|inf(inity)?)")


def parse_number(cell: str, decimal_mark: str, unit: str = "") -> float:
    """Return the number in `cell`, which may end with `unit`, or NaN if it has none."""
    if unit == "%" and not cell.endswith(unit):
        return np.nan
    text = normalize("NFKC", cell.removesuffix(unit)).translate(_SYMBOLS).strip().removeprefix("'")
    text = re.sub(r"^\((.*)\)$|^(.*)-$", r"-\1\2", text)
    if decimal_mark == ",":
        text = text.translate(str.maketrans(",.", ".,"))
    return float(re.sub(r"[,\s']", "", text)) if _NUMBER.fullmatch(text) else np.nan


def _get_unit(cell: str) -> str:
    return match[1].strip() if (match := _UNIT.search(cell)) else ""


def is_number(cell: str) -> bool:
    """Return whether `cell` parses as a number under either decimal mark."""
    return any(not np.isnan(parse_number(cell, mark, _get_unit(cell))) for mark in ".,")


def is_date(cell: str) -> bool:
    """Return whether `cell` has the shape of a date or a time of day. It need not be parseable."""
    return bool(_MONTH.search(cell) or (_DATE.search(cell) and not is_number(cell)))


def find_decimal_marks(cells: pd.Series[str]) -> str:
    """Return the decimal marks under which the most cells parse: ".", "," or both."""
    sample = list(islice(filter(re.compile("[.,]").search, cells.tolist()), SAMPLE_SIZE))
    values = [[parse_number(cell, mark, _get_unit(cell)) for cell in sample] for mark in ".,"]
    point_errors, comma_errors = np.isnan(values).sum(axis=1)
    return "." * int(point_errors <= comma_errors) + "," * int(comma_errors <= point_errors)


def parse_numbers(cells: pd.Series[str], decimal_mark: str) -> Array:
    """Return the cells' values, with NaN for each that is not a number in the first cell's unit."""
    plain = cells.str.fullmatch(rf"-?[0-9]+(?:[{decimal_mark}][0-9]+)?(?:[eE][-+]?[0-9]+)?")
    unit = _get_unit(next((cell for cell in cells if not MISSING_CELL.fullmatch(cell)), ""))
    plain &= unit != "%"
    values = cells.where(plain).str.replace(",", ".").to_numpy(np.float64, na_value=np.nan)
    values[~plain] = [parse_number(cell, decimal_mark, unit) for cell in cells[~plain]]
    return values
