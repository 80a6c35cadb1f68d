"""A container's memory limit is found under cgroup v1 and v2."""

import pytest

from tbp_verify import InputError
from tbp_verify.core import limits

USED_BYTES = 10**15  # the limits are slightly higher
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
LIMIT, USED_V1, USED_V2 = (
    USED_BYTES + 10**8,
    f"total_rss {USED_BYTES}",
    f"file {USED_BYTES}\nanon {USED_BYTES}",
)
SYSTEMS = {
    "v2, in a container": ("0::/", {f"{V2}/memory.max": LIMIT, f"{V2}/memory.stat": USED_V2}),
    "v2, on a parent group": (
        "0::/jobs/7/step",
        {
            f"{V2}/jobs/7/step/memory.max": "max",
            f"{V2}/jobs/7/memory.max": LIMIT,
            f"{V2}/jobs/7/memory.stat": USED_V2,
            f"{V2}/jobs/memory.max": 2 * LIMIT,
        },
    ),
    "v1, nested": (
        "5:cpu,cpuacct:/\n4:memory:/slurm/job\n0::/",
        {f"{V1}/slurm/job/memory.limit_in_bytes": LIMIT, f"{V1}/slurm/job/memory.stat": USED_V1},
    ),
    "v1, mounted without its path": (
        "4:memory:/docker/abc",
        {f"{V1}/memory.limit_in_bytes": LIMIT, f"{V1}/memory.stat": USED_V1},
    ),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_available_memory_respects_lowest_cgroup_limit(tmp_path, monkeypatch, system):
    groups, files = SYSTEMS[system]
    for name, content in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    assert limits.get_available_memory() == 10**8
    with pytest.raises(InputError, match=r"0\.10 GB is free"):
        limits.check_resource_limits("the task", float_count=2e7, sizes_to_reduce="it")
