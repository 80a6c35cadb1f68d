"""The overhead of the calls that take a user-defined rule, relative to their gradients alone."""

from timing import print_header, format_milliseconds, print_row  # isort: skip

import numpy as np

import tbp_verify as tv
from tbp_verify.core import listeners
from tbp_verify.core.resource_usage import measure_peak_bytes, measure_seconds

DRAWS = 400
SIZES = {
    "small (T 40, H 8, B 1)": (40, 8, 1),
    "usual (T 100, H 48, B 6)": (100, 48, 6),
    "large (T 100, H 256, B 6)": (100, 256, 6),
}


def compute_artbp(case, rng):
    return tv.gradient(case, "artbp:8", seed=rng.integers(2**32))


def compute_tbp(case, rng):
    return tv.gradient(case, "tbp")


def sample_gradients(case):
    rng = np.random.default_rng(0)
    for _ in range(DRAWS):
        compute_artbp(case, rng)


def assert_tbp_aligned(case):
    tv.assert_aligned(case, compute_tbp, against="tbp")


def assert_tbp_aligned_with_listener(case):
    listeners.listeners.append([].append)
    assert_tbp_aligned(case)
    listeners.listeners.pop()


def compute_both_gradients(case):
    return compute_tbp(case, None), tv.gradient(case, "tbp")


# Each call, with a baseline that computes only the gradients that the call needs.
CALLS = {
    "`bias`, a function": (
        lambda case: tv.bias(case, compute_artbp, draws=DRAWS),
        sample_gradients,
    ),
    "`bias`, `artbp:8`": (lambda case: tv.bias(case, "artbp:8", draws=DRAWS), sample_gradients),
    "`compare`, a function": (
        lambda case: tv.compare(case, compute_tbp, against="tbp"),
        compute_both_gradients,
    ),
    "`assert_aligned`": (assert_tbp_aligned, compute_both_gradients),
    "the same under `--tbp-report`": (assert_tbp_aligned_with_listener, compute_both_gradients),
}


def measure_overhead(call, baseline, case):
    """Format the best time and its ratio to the baseline. Runs are interleaved against noise."""
    times = [
        [measure_seconds(lambda f=function: f(case), repeats=1) for function in (call, baseline)]
        for _ in range(3)
    ]
    call_seconds, baseline_seconds = np.min(times, axis=0)
    return f"{format_milliseconds(call_seconds)} ({call_seconds / baseline_seconds:.2f}×)"


if __name__ == "__main__":
    cases = [tv.Recipe("lstm", steps=t, hidden=h, batch=b).case() for t, h, b in SIZES.values()]
    print_header("On `lstm`", *SIZES)
    for name, (call, baseline) in CALLS.items():
        print_row(name, *(measure_overhead(call, baseline, case) for case in cases))
    peaks = [
        measure_peak_bytes(lambda c=case: tv.bias(c, compute_artbp, draws=DRAWS)) for case in cases
    ]
    print_row("Peak memory of `bias`", *(f"{peak / 1e6:,.1f} MB" for peak in peaks))
