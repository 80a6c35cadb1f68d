"""The first `compare` of a process, on a new model, with a cold and a warm numba cache."""

from timing import print_header, print_row  # isort: skip

import os
import subprocess
import sys
import tempfile

PROGRAM = """
import time

import numpy as np

import tbp_verify as tv

start = time.perf_counter()
gates = [tv.Gate("keep", "sigmoid", ["h", "x"]), tv.Gate("new", "tanh", ["h", "x"])]
stage = tv.Stage(gates, ["h"], lambda keep, new, h: (keep * h + np.sin(new),), ["h"])
case = tv.Recipe(tv.Model("new", [stage], tv.Gate("readout", "identity", ["h"]))).case()
created = time.perf_counter()
tv.compare(case)
print(created - start, time.perf_counter() - created)
"""


def time_first_call(cache_directory):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
    return tuple(map(float, output.split()))


def time_cold_and_warm_cache():
    with tempfile.TemporaryDirectory() as cache_directory:
        return time_first_call(cache_directory), time_first_call(cache_directory)


if __name__ == "__main__":
    cold, warm = zip(*(time_cold_and_warm_cache() for _ in range(5)), strict=True)
    print_header("Cache", "Making the model and a case", "The first `compare`", "Target")
    for name, runs, target in (("none", cold, "3 s"), ("warm", warm, "0.5 s")):
        print_row(name, *(f"{min(times):.2f} s" for times in zip(*runs, strict=True)), target)
