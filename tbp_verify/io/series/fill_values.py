"""Detect values that stand for a missing measurement."""

import re
from collections.abc import Callable

import numpy as np

from tbp_verify.core.arrays import Array

# Runs of nines, PyTorch's ignore_index, integer limits, and the defaults of netCDF and CMIP.
_FILL_VALUE = re.compile(
    r"-99(\.9+)?|-?9{3,}(\.9+)?|-100|-3276[78]|32767|65535|-?2\.14748e\+09|-?1e\+[23]\d"
    r"|-?9\.9[0-9]*e\+3\d|-?3\.40282e\+38|-?1\.79769e\+308"
)
# The limits of a byte and of an ADC, and the error codes of DS18B20, HOBO and Campbell.
_SENSOR_CODE = re.compile(r"-128|-?127|255|1023|4095|85|-888\.88|-?[67]999")
_FAR, _NEAR = 3, 0.25  # distances from the other values, in multiples of their range
_MAX_OUTLIERS = 5  # more distinct outliers are the tail of the distribution


@np.errstate(over="ignore")
def find_fill_values(values: Array) -> list[float]:
    """Return the known fill values, such as -9999, that are far out or the only negative values."""
    candidates, others = _split_extremes(values, lambda value: _FILL_VALUE.fullmatch(f"{value:g}"))
    if not others.size:
        return []
    margin = _FAR * np.ptp(others)
    lowest = max(others[0] - margin, 0) if others[0] >= 0 else others[0] - margin
    return [value for value in candidates if not lowest <= value <= others[-1] + margin]


def find_missing_value_codes(values: Array, from_sensor: bool) -> list[float]:
    """Return the isolated fill values and, if `from_sensor`, error codes and rare values <= 0."""
    codes = _find_isolated(values, lambda value: _FILL_VALUE.fullmatch(f"{value:g}"), _NEAR)
    if from_sensor:
        codes += _find_isolated(values, lambda v: _SENSOR_CODE.fullmatch(f"{v:g}"), _NEAR)
        rare = _find_isolated(values, lambda v: v <= 0 and np.mean(values == v) < 0.1, _FAR)
        codes += rare if np.isin(values[values < 0], rare).all() else []
    return codes


def _split_extremes(values: Array, matches: Callable[[float], object]) -> tuple[list[float], Array]:
    distinct = np.unique(values[np.isfinite(values)])
    extremes = {*distinct[:_MAX_OUTLIERS].tolist(), *distinct[-_MAX_OUTLIERS:].tolist()}
    candidates = sorted(filter(matches, extremes))
    return candidates, distinct[~np.isin(distinct, candidates)]


@np.errstate(over="ignore")
def _find_isolated(values: Array, matches: Callable[[float], object], ratio: float) -> list[float]:
    candidates, others = _split_extremes(values, matches)
    if len(others) < 2:
        return []
    margin = max(ratio * np.ptp(others), 2 * np.diff(others).max())
    return [value for value in candidates if not others[0] - margin <= value <= others[-1] + margin]


@np.errstate(over="ignore")
def find_outliers(values: Array, ratio: float) -> list[float]:
    """Return the few values that are over `ratio` times as far from the median as all others."""
    finite = values[np.isfinite(values)]
    if len(distinct := np.unique(finite)) < 3:
        return []
    distance = np.abs(distinct - np.quantile(finite, 0.5, method="lower"))
    tail = np.sort(distance)[-1 - min(_MAX_OUTLIERS, len(distinct) // 3) :]
    cutoff = tail[1:][tail[1:] > ratio * tail[:-1]].min(initial=np.inf)
    return [float(value) for value in distinct[distance >= cutoff]]
