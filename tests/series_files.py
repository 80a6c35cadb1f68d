"""Write series files in the working directory, and check what is read from them."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from tbp_verify import InputError
from tbp_verify.io.series.reader import read_series

COUNT = 60
_RNG = np.random.default_rng(0)
LEVEL = (20 + 4 * np.sin(np.arange(COUNT) / 5) + _RNG.normal(0, 0.3, COUNT)).round(2)
HOURS = [datetime(2024, 3, 4) + timedelta(hours=n) for n in range(COUNT)]
DAYS = [datetime(2023, 12, 10) + timedelta(n) for n in range(COUNT)]
MONTHS = [datetime(1997 + n // 12, 1 + n % 12, 1) for n in range(COUNT)]
JITTERED = 1000 + 20 * np.arange(COUNT) + _RNG.integers(4, size=COUNT)
IRREGULAR = _RNG.exponential(5, COUNT).cumsum().round(4)


def format_rows(*columns):
    return [",".join(map(str, row)) for row in zip(*columns, strict=True)]


def read_lines(lines, columns=None):
    Path("series.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return read_series(Path("series.csv"), columns)


def assert_values(series, values=LEVEL, gaps=()):
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(series.values, expected[:, None], atol=1e-9)
    assert series.gaps == gaps


def assert_refused_at(line, lines, columns=None):
    with pytest.raises(InputError, match=f"line {line}:"):
        read_lines(lines, columns)
