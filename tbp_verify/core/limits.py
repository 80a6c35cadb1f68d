"""Resource limits, which are checked before a computation starts."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from tbp_verify.core import buffer_pool
from tbp_verify.core.errors import InputError

MAX_OPERATIONS = 1e14  # multiply-adds in one call: an hour or two on one core
MAX_UNROLLED_STEPS = 500_000  # steps that the reference records for autograd
MAX_LAYERS = 1_000
MAX_SIZE = 10**15  # of one axis; exceeds any memory, yet cannot overflow an estimate
_MAX_UNCHECKED_BYTES = 64e6  # too small to justify the system calls
_ROOT = Path("/")
# For each cgroup version: the mount point, the file with a group's limit, and the entries of its
# memory.stat that cannot be reclaimed.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", ("anon", "shmem"))
_CGROUP_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))


def get_available_memory() -> float:
    """Return the bytes that this process can allocate within its rlimits and cgroup limits."""
    process = psutil.Process()
    usage = process.memory_info()
    available = [psutil.virtual_memory().available, *_iter_cgroup_available_bytes(usage.rss)]
    if sys.platform == "linux":
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                available.append(limit - used)
    return float(max(min(available), 0))


def _iter_cgroup_available_bytes(process_bytes: int) -> Iterator[int]:
    """Yield the unused bytes under the limit of this process's cgroup and of each ancestor."""
    for line in _read_lines(_ROOT / "proc/self/cgroup") or ["0::/"]:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount_point, limit_file, stat_keys = _CGROUP_V1 if controllers else _CGROUP_V2
        own_group = Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):
            directory = _ROOT / mount_point / group
            if (limit := "".join(_read_lines(directory / limit_file))).isdecimal():  # not "max"
                stats = dict(map(str.split, _read_lines(directory / "memory.stat")))
                used = sum(int(stats.get(key, 0)) for key in stat_keys)
                yield int(limit) - max(process_bytes, used)


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def check_resource_limits(
    task: str, *, float_count: float, operation_count: float = 0, sizes_to_reduce: str
) -> None:
    """Reject a computation that exceeds the available memory or `MAX_OPERATIONS`.

    Args:
        task: The computation's name in the error message.
        float_count: The number of float64 values that it allocates.
        operation_count: The number of multiply-adds that it performs.
        sizes_to_reduce: What the error message tells the user to reduce, such as "the batch".

    Raises:
        InputError: If a limit is exceeded.
    """
    if operation_count > MAX_OPERATIONS:
        raise InputError(
            f"{task} needs about {operation_count:.1e} multiply-adds, and the limit is "
            f"{MAX_OPERATIONS:.0e}; reduce {sizes_to_reduce}"
        )
    required_bytes = 8 * float_count
    if required_bytes <= _MAX_UNCHECKED_BYTES or required_bytes <= get_available_memory():
        return
    buffer_pool.clear_pool()
    if required_bytes > (available_bytes := get_available_memory()):
        raise InputError(
            f"{task} needs about {required_bytes / 1e9:,.2f} GB of memory, and "
            f"{available_bytes / 1e9:,.2f} GB is free; reduce {sizes_to_reduce}"
        )
