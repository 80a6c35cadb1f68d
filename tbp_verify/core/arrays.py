"""Validation of float64 arrays and integers, and norms that do not overflow."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tbp_verify.core import limits
from tbp_verify.core.errors import InputError

Array = NDArray[np.float64]
Blocks = dict[str, Array]

FLOAT64_EPSILON = float(np.finfo(np.float64).eps)
UNDERFLOW_THRESHOLD = 1e-300  # a vector with a smaller norm has lost precision and counts as zero


def to_float_array(value: Any, name: str) -> Array:
    """Return a finite, read-only float64 copy, which cannot change after this validation."""
    try:
        original = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from error
    if original.dtype.kind not in "biuf":
        raise InputError(f"{name} must contain real numbers, not {original.dtype}")
    if original is not value and np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries; fill them")
    limits.check_resource_limits(
        f"a copy of {name}", float_count=original.size, sizes_to_reduce=name
    )
    array = original.astype(np.float64, order="C")
    is_finite = np.isfinite(array)
    if np.count_nonzero(is_finite) < array.size:  # several times faster than all()
        index = tuple(np.argwhere(~is_finite)[0].tolist())
        kind = "NaN" if np.isnan(array[index]) else "an infinity"
        raise InputError(f"{name} has {kind} at index {index}")
    array.flags.writeable = False
    return array


def validate_integer(value: Any, name: str, minimum: int = 1) -> int:
    """Return `value` as an int, or raise `InputError` unless it is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def flatten_blocks(blocks: Mapping[str, Array], names: Iterable[str]) -> Array:
    """Concatenate the named blocks into a real vector, with two entries for a complex number."""
    arrays = [blocks[name] for name in names]
    vector = np.concatenate(arrays, axis=None)
    if vector.dtype.kind != "c":
        return vector
    return np.concatenate([array.ravel().view(np.float64) for array in arrays])


def compute_norm(array: Array) -> float:
    """Return the Euclidean norm, even if the sum of squares overflows or underflows."""
    sum_of_squares = float(np.vdot(array, array).real)
    if 1e-250 < sum_of_squares < math.inf:
        return math.sqrt(sum_of_squares)
    max_magnitude = float(np.abs(array).max(initial=0.0))
    if not 0 < max_magnitude < math.inf:
        return max_magnitude
    return max_magnitude * float(np.linalg.norm(array / max_magnitude))
