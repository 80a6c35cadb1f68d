"""A sensor's error code is refused, and a real spike is data."""

from pathlib import Path

import numpy as np
import pytest
from series_files import (
    COUNT,
    HOURS,
    IRREGULAR,
    JITTERED,
    LEVEL,
    assert_refused_at,
    assert_values,
    format_rows,
    read_lines,
)

from tbp_verify.io.series.reader import read_series

RNG = np.random.default_rng(0)


def replace_value(values, value):
    return np.where(np.arange(len(values)) == 30, value, values)


@pytest.mark.parametrize(
    ("values", "code"),
    [
        *((LEVEL, code) for code in (-127, 85, 255, -200, -40.5)),
        (LEVEL + 100, 0),
        (5 * (LEVEL - 18), -127),
    ],
)
def test_sensor_error_code_is_refused(values, code):
    values = replace_value(values, code)
    assert_refused_at(32, ["Date,x", *format_rows(HOURS, values)])
    assert_values(read_lines(["Date,x", *format_rows(HOURS, values + 10_000)]), values)


SPIKES = {
    "rain": replace_value(np.where(RNG.random(COUNT) < 0.8, 0, IRREGULAR % 9).round(1), 120),
    "returns": replace_value(RNG.normal(0, 0.01, COUNT), -0.2),
    "traffic": replace_value(RNG.poisson(400, COUNT), 5000),
    "a neuron": replace_value(LEVEL - 85, 30),
    "a machine that is often off": np.where(RNG.random(COUNT) < 0.3, 0, LEVEL + 100),
    "one frost": replace_value(LEVEL - 15, -6),
}


@pytest.mark.parametrize("kind", SPIKES)
def test_real_spike_is_data(kind):
    assert_values(read_lines(["Date,x", *format_rows(HOURS, SPIKES[kind])]), SPIKES[kind])


def test_npy_keeps_counters_and_sensor_codes():
    values = np.stack([JITTERED, replace_value(LEVEL, -127)], axis=1)
    np.save("series.npy", values)
    expected = (values - values.mean(axis=0)) / values.std(axis=0)
    np.testing.assert_allclose(read_series(Path("series.npy")).values, expected)
