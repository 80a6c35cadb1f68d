"""Time and memory of a call. They vary between runs, so they are never stored in `results`."""

import timeit
import tracemalloc
from collections.abc import Callable

from tbp_verify.core import buffer_pool


def measure_seconds(call: Callable[[], object], repeats: int = 3) -> float:
    """Return the minimum duration of `repeats` calls."""
    return min(timeit.repeat(call, number=1, repeat=repeats))


def measure_peak_bytes(call: Callable[[], object]) -> int:
    """Return the peak memory that `call` allocates."""
    buffer_pool.clear_pool()  # otherwise the call could reuse untraced memory
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
