"""Implementations that share no derivative code compute the same gradient."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify import strategies
from tbp_verify.agreement import estimate_by_complex_step, other_routes

from .support import (
    assert_agree,
    compute_gradient,
    make_case,
    measure_warm_peak_bytes,
    pair_with_rules,
    slice_case,
    small_cases,
)


@given(strategies.cases(model="tbp-lstm"))
def test_traces_equal_reference_and_engine(case):
    traces = tv.trace_gradient(case)
    assert_agree(case, "tbp", traces, tv.reference_gradient(case, "tbp"))
    assert_agree(case, "tbp", traces, compute_gradient(case, "tbp"))


@given(strategies.cases())
def test_full_gradient_equals_reference_and_complex_step(case):
    full = compute_gradient(case, "full")
    assert_agree(case, "full", full, tv.reference_gradient(case))
    assert_agree(case, "full", full, estimate_by_complex_step(case, "full", full))


@given(
    pair_with_rules(small_cases() | st.sampled_from(list(tv.MODELS)).flatmap(strategies.tiny_cases))
)
def test_implementations_agree_under_any_rule(case_and_rule):
    case, rule = case_and_rule
    gradient = compute_gradient(case, rule)
    for other in other_routes(case, rule, gradient).values():
        assert_agree(case, rule, gradient, other)


@given(pair_with_rules(small_cases()), st.booleans())
def test_implementations_agree_with_signals(case_and_rule, with_targets):
    case, rule = case_and_rule
    rng = np.random.default_rng(0)
    signals = {name: rng.normal(size=(case.steps, *s.shape)) for name, s in case.state.items()}
    case = case.replace(signals=signals, targets=case.targets if with_targets else None)
    assert_agree(case, rule, compute_gradient(case, rule), tv.reference_gradient(case, rule))


@given(small_cases(model="tbp-lstm"))
def test_traces_equal_prefix_gradient_after_each_step(case):
    traces = tv.Traces(case.params, loss=case.loss, state=case.state)
    for t in range(case.steps):
        traces.step(case.inputs[t], case.targets[t], case.mask[t])
        prefix = slice_case(case, case.state, 0, 0, t + 1)
        assert_agree(prefix, "tbp", traces.gradient, compute_gradient(prefix, "tbp"))


def test_traces_memory_is_constant_in_sequence_length():
    short, long = (make_case("tbp-lstm", steps=steps, hidden=16) for steps in (10, 400))
    peaks = [
        measure_warm_peak_bytes(lambda case=case: tv.trace_gradient(case)) for case in (short, long)
    ]
    # Less than one float for each additional step.
    assert peaks[1] - peaks[0] < 8 * (long.steps - short.steps)
