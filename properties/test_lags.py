"""The gradient is a sum over lags, and one backward pass gives every window."""

from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify.core.arrays import compute_norm
from tbp_verify.core.rules import parse_rule
from tbp_verify.gradients import linearize_case, sample_rule

from . import stepwise
from .support import (
    assert_agree,
    compute_gradient,
    few_examples,
    flatten_cell_blocks,
    for_each_model,
    for_each_rule,
    get_rule_name,
    make_case,
    measure_warm_peak_bytes,
    pair_with_rules,
    slice_case,
    small_cases,
    typical_cases,
)


def assert_lags_sum_to_gradient(case, rule):
    gradient = compute_gradient(case, rule)
    linearization = linearize_case(case)
    total = sum(linearization.split_by_lag(sample_rule(rule, linearization, seed=0), case.steps))
    names = case.model.cell_blocks
    parts = np.split(total, np.cumsum([gradient[name].size for name in names])[:-1])
    summed = {n: part.reshape(gradient[n].shape) for n, part in zip(names, parts, strict=True)}
    assert_agree(case, rule, gradient | summed, gradient)


@given(pair_with_rules(small_cases()))
def test_lags_sum_to_gradient(case_and_rule):
    with np.errstate(over="ignore"):  # the derivative of a saturated tanh is 1 / inf
        assert_lags_sum_to_gradient(*case_and_rule)


@for_each_model
@for_each_rule
def test_lags_sum_to_gradient_for_each_model_and_rule(model, rule_kind):
    assert_lags_sum_to_gradient(make_case(model), parse_rule(get_rule_name(model, rule_kind)))


def assert_horizon_equals_compare(case):
    horizon = tv.horizon(case, case.steps)
    for k in range(1, case.steps + 2):
        for actual, rule in ((horizon.at_window(k), "window"), (horizon.at_chunk(k), "chunk")):
            expected = tv.compare(case, f"{rule}:{k}")
            assert actual.status == expected.status
            assert astuple(actual)[1:] == pytest.approx(astuple(expected)[1:], abs=1e-10)
        assert horizon.error(k) == horizon.at_window(k).error
        assert horizon.chunk_error(k) == horizon.at_chunk(k).error


@for_each_model
@few_examples
@given(data=st.data())
def test_horizon_equals_compare_for_each_window_and_chunk(model, data):
    assert_horizon_equals_compare(data.draw(typical_cases(model=model)))


@given(typical_cases(mask="last"), st.sampled_from(["full", "tbp", "snap1", "order:1"]))
def test_lag_terms_equal_differences_of_suffix_gradients(case, rule):
    states = stepwise.compute_states(case)

    def compute_lag_gradients(rule):
        starts = reversed(range(case.steps))
        runs = (slice_case(case, states[start], start, 0, case.steps) for start in starts)
        return np.diff(
            [flatten_cell_blocks(case, compute_gradient(run, rule)) for run in runs],
            axis=0,
            prepend=0,
        )

    full = compute_lag_gradients("full")
    kept = compute_lag_gradients(rule)
    split = tv.split_by_lag(case, rule)
    for actual, parts in (
        (split.full, full),
        (split.kept, kept),
        (split.dropped, full - kept),
        (tv.horizon(case).by_lag, full),
    ):
        assert actual == pytest.approx(
            [compute_norm(part) for part in parts], abs=1e-10 * compute_norm(full)
        )


def assert_minimum_length(actual, get_error, lengths, tolerance):
    valid_lengths = [
        k for k in lengths if all(get_error(n) <= tolerance for n in lengths if n >= k)
    ]
    assert actual == min(valid_lengths, default=None)


@given(typical_cases(steps=16, gain=2.0), st.integers(1, 20), st.integers(1, 20))
def test_horizon_returns_minimum_length_for_tolerance(case, longest, k):
    horizon, lengths = tv.horizon(case, longest), range(1, longest + 1)
    # Using a measured error as the tolerance tests the boundary.
    for tolerance in (
        0,
        horizon.error(min(k, longest)),
        horizon.chunk_error(min(k, longest)),
        np.inf,
    ):
        assert_minimum_length(horizon.window(tolerance), horizon.error, lengths, tolerance)
        assert_minimum_length(horizon.chunk(tolerance), horizon.chunk_error, lengths, tolerance)
        subset = lengths[::-3]
        assert_minimum_length(
            horizon.chunk(tolerance, subset), horizon.chunk_error, subset, tolerance
        )


def test_window_requires_all_longer_windows_within_tolerance():
    # With s = -s + w·x and one loss at the end, the lags of w's gradient are 1, -1, 1, …
    model = tv.Model(
        "flip", [tv.Stage([tv.Gate("g", "identity", ["x"])], ["s"], negate_and_add, ["s"])]
    )
    case = tv.Case(model, {"g.x": [[1]]}, np.ones((5, 1)), signals={"s": np.eye(5)[:, -1:]})
    horizon = tv.horizon(case)
    assert [horizon.error(k) for k in range(1, 6)] == [0, 1, 0, 1, 0]
    assert horizon.window(0.5) == 5
    assert tv.horizon(case, 4).window(0.5) is None


def negate_and_add(gate, s):
    return (gate - s,)


def test_horizon_memory_is_constant_in_window_count():
    case = make_case("lstm", steps=64, hidden=48, batch=1)
    short_peak, long_peak = (
        measure_warm_peak_bytes(lambda k=k: tv.horizon(case, k)) for k in (4, 64)
    )
    assert long_peak - short_peak < flatten_cell_blocks(case, case.params).nbytes
