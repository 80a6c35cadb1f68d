"""The wall time of each CLI command, and its peak memory summed over all of its processes."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND = Path(sys.executable).with_name("tbp-verify")
ARGUMENT_LINES = [
    "--help",
    "report",
    "replay tbp-report/report.json uphill",
    "report --jobs 1",
    "report --model gru-x2 --rule window:8",
    "report --rule window:64",
    "report --examples 10000 --jobs 2",
]


def measure_command(arguments, directory):
    start, peak_bytes = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([COMMAND, *arguments.split()], cwd=directory, **quiet)
    while True:
        with suppress(psutil.TimeoutExpired):
            assert process.wait(0.05) == 0, arguments
            return time.perf_counter() - start, peak_bytes
        with suppress(psutil.NoSuchProcess):
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))


if __name__ == "__main__":
    print("| Command | Time | Memory |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for arguments in ARGUMENT_LINES:
            seconds, peak_bytes = measure_command(arguments, directory)
            print(f"| `{arguments}` | {seconds:.3g} s | {peak_bytes / 1e6:.0f} MB |", flush=True)
