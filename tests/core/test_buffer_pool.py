"""Large buffers are reused, but never while a view of them exists."""

import gc

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.core import buffer_pool
from tbp_verify.core.resource_usage import measure_peak_bytes

FLOAT_COUNT = 600_000


@pytest.fixture(autouse=True)
def _clear_pool_before_test():
    gc.collect()
    buffer_pool.clear_pool()


def test_buffer_reuse_requires_last_view_deleted():
    first = buffer_pool.allocate_buffer(FLOAT_COUNT)
    address, view = first.ctypes.data, first[10:].reshape(-1, 10)[3]
    del first
    second = buffer_pool.allocate_buffer(FLOAT_COUNT)
    assert not np.shares_memory(second, view)
    del view
    assert buffer_pool.allocate_buffer(FLOAT_COUNT - 1).ctypes.data == address


def test_pool_size_limit_and_eviction():
    buffers = [
        buffer_pool.allocate_buffer(length) for length in (15_000_000, 16_000_000, 17_000_000)
    ]
    del buffers
    assert 0 < sum(buffer_pool._pool) <= 32_000_000
    buffer_pool.allocate_buffer(FLOAT_COUNT)
    assert sum(buffer_pool._pool) < 2 * FLOAT_COUNT


def test_reused_buffer_preserves_gradient_and_counts_toward_peak():
    case, other = (tv.Recipe("lstm", steps=200, hidden=32, batch=16, seed=n).case() for n in (0, 1))
    first = tv.gradient(case)
    expected = {name: block.copy() for name, block in first.items()}
    tv.gradient(other)
    np.testing.assert_equal([first, tv.gradient(case)], [expected, expected])
    assert measure_peak_bytes(lambda: tv.gradient(case)) > 8 * 200 * 32 * 16 * 10
