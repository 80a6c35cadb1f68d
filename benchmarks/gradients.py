"""`compare` and `horizon` against PyTorch, JAX and autograd, as speedups within one run."""

from timing import print_header, format_milliseconds, print_row  # isort: skip

from functools import partial

import numpy as np
from peers import TorchLstm, compare_with_autograd, make_jax_compare

import tbp_verify as tv
from tbp_verify.core.resource_usage import measure_seconds


def make_lstm_case(hidden, inputs, steps, batch=1):
    return tv.Recipe("lstm", steps=steps, hidden=hidden, inputs=inputs, batch=batch).case()


def make_cases_of_distinct_shapes(count):
    indices = np.random.default_rng(0).choice(16 * 8 * 64, count, replace=False)
    return [
        make_lstm_case(*(int(n) + 1 for n in np.unravel_index(index, (16, 8, 64))))
        for index in indices
    ]


def time_calls(calls, expected):
    """Return the total time of `calls`, and assert that their results equal `expected`."""
    results = []
    seconds = measure_seconds(lambda: results.extend(call() for call in calls), repeats=1)
    np.testing.assert_allclose(np.ravel(results), expected, rtol=1e-8, atol=1e-12)
    return seconds


def measure_best_times(implementations, expected, rounds):
    """Return each implementation's best time. Runs are interleaved to spread timing noise."""
    return np.min(
        [[time_calls(calls, expected) for calls in implementations] for _ in range(rounds)], axis=0
    )


def compute_our_error(case):
    return tv.compare(case, "tbp").error


def format_speedup(peer, ours):
    return f"{peer / ours:,.1f}×"


def print_compare_row(name, cases, target=""):
    expected, modules = list(map(compute_our_error, cases)), list(map(TorchLstm, cases))
    our_calls, jax_calls, autograd_calls = (
        [partial(function, case) for case in cases]
        for function in (compute_our_error, make_jax_compare(), compare_with_autograd)
    )
    torch_calls = [
        [partial(module.compute_tbp_error, tbp) for module in modules]
        for tbp in (TorchLstm.compute_tbp_by_cell, TorchLstm.compute_tbp_with_hoisted_inputs)
    ]
    jax_cold = time_calls(jax_calls, expected)
    ours, jax, *torch = measure_best_times([our_calls, jax_calls, *torch_calls], expected, rounds=7)
    peers = [min(jax, *torch), min(torch), jax, jax_cold, time_calls(autograd_calls, expected)]
    print_row(
        name, format_milliseconds(ours), target, *(format_speedup(peer, ours) for peer in peers)
    )


def print_horizon_row(case, longest, target):
    def compute_window_errors():
        return list(map(tv.horizon(case, longest).error, range(1, longest + 1)))

    expected = compute_window_errors()
    (ours,) = measure_best_times([[compute_window_errors]], expected, 5)
    (torch,) = measure_best_times(
        [[partial(TorchLstm(case).compute_window_errors, longest)]], expected, 2
    )
    print_row(
        f"`horizon`, {longest} windows",
        format_milliseconds(ours),
        target,
        *[format_speedup(torch, ours)] * 2,
        "",
        "",
        "",
    )


# Sizes (H, D, T, B) on which the engine's speed was never tuned.
HELD_OUT_SIZES = [
    (5, 3, 300, 7),
    (50, 20, 400, 1),
    (24, 10, 100, 32),
    (100, 30, 150, 5),
    (300, 100, 60, 64),
]

if __name__ == "__main__":
    peers = ["The faster", "PyTorch", "JAX, warm", "JAX, first call", "autograd"]
    print_header("Workload", "Ours", "Target", *peers)
    print_compare_row("`compare`, sweep", make_cases_of_distinct_shapes(100), "2×")
    print_compare_row("`compare`, long", [make_lstm_case(32, 8, 1000)], "4×")
    print_compare_row("`compare`, mid", [make_lstm_case(128, 64, 256, 16)], "2×")
    print_compare_row("`compare`, large", [make_lstm_case(512, 128, 128, 16)], "2×")
    print_horizon_row(make_lstm_case(64, 16, 200, 8), 32, "60×")
    for sizes in HELD_OUT_SIZES:
        print_compare_row(
            "`compare`, H {}, D {}, T {}, B {}".format(*sizes), [make_lstm_case(*sizes)]
        )
