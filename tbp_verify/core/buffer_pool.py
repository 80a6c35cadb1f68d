"""Reuses large buffers between calls, which saves the page faults of fresh memory."""

import weakref

import numpy as np
from numpy.typing import NDArray

_MIN_POOLED_FLOATS = 500_000  # 4 MB
_MAX_POOL_FLOATS = 32_000_000  # 256 MB
_pool: dict[int, NDArray[np.float64]] = {}  # by length


def allocate_buffer(float_count: int) -> NDArray[np.float64]:
    """Return an uninitialized array whose memory returns to the pool with its last view."""
    if float_count < _MIN_POOLED_FLOATS:
        return np.empty(float_count)
    granularity = 1 << (float_count.bit_length() - 7)  # similar sizes share one buffer
    length = float_count + -float_count % granularity
    if (buffer := _pool.pop(length, None)) is None:
        clear_pool()  # buffers of other sizes must not raise the peak memory
        buffer = np.empty(length)
    # A view of a view has the owning array as its base, unless a memoryview separates them.
    array = np.frombuffer(buffer.data, count=float_count)
    weakref.finalize(array, _return_to_pool, buffer)
    return array


def clear_pool() -> None:
    """Free every unused buffer."""
    _pool.clear()


def _return_to_pool(buffer: NDArray[np.float64]) -> None:
    if sum(_pool.copy()) + len(buffer) <= _MAX_POOL_FLOATS:
        _pool[len(buffer)] = buffer
