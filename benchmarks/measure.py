"""End-to-end time and memory of `measure` on 2 layers of 256 units, with T = 200 and B = 16."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SETUP = """
import numpy as np, torch
torch.manual_seed(0)
lstm, x = torch.nn.LSTM(256, 256, num_layers=2), torch.randn(200, 16, 256)
"""
SAVE = """
np.savez("weights.npz", **lstm.state_dict())
np.save("x.npy", x)
"""
WATCH = """
from tbp_verify.torch import measure, watch
with watch(lstm) as seen:
    lstm(x)[0].sin().mean().backward()
measure(seen).write("watched")
"""
COMMAND = Path(sys.executable).with_name("tbp-verify")
RUNS = {
    "`watch`, `measure` and `write`": [sys.executable, "-c", SETUP + WATCH],
    "`tbp-verify measure`": [COMMAND, "measure", "weights.npz", "--data=x.npy", "--time-first"],
}

if __name__ == "__main__":
    print("| Route | Time | CPU time | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([sys.executable, "-c", SETUP + SAVE], cwd=directory, check=True)
        for name, command in RUNS.items():
            start = time.perf_counter()
            process = subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0, name
            seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
            peak_gigabytes = usage.ru_maxrss * 1024 / 1e9  # Linux counts it in KiB
            print(
                f"| {name} | {seconds:.0f} s | {cpu_seconds:.0f} s | {peak_gigabytes:.2f} GB |",
                flush=True,
            )
