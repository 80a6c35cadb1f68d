"""Periodic `malloc_trim`, which returns freed heap memory to the operating system."""

import ctypes
import platform
from functools import cache
from typing import Any

_TRIM_INTERVAL_BYTES = 200e6


@cache
def _load_glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class HeapTrimmer:
    """Counts the bytes of short-lived arrays, and trims the heap at a fixed interval.

    glibc often cannot reuse a freed aligned allocation for another of the same size. Without
    trimming, one temporary gradient for each step costs as much memory as retaining them all.
    """

    def __init__(self) -> None:
        self._bytes_since_trim = 0

    def record_allocation(self, byte_count: int) -> None:
        self._bytes_since_trim += byte_count
        if self._bytes_since_trim > _TRIM_INTERVAL_BYTES and _load_glibc():
            self._bytes_since_trim = 0
            _load_glibc().malloc_trim(0)
