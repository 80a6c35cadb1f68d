"""The conditions under which `tbp` is exact, and the order of its error near them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify import strategies

from .support import assert_agree, compute_gradient, small_cases, transform_edges, typical_cases


@given(strategies.cases(steps=1))
def test_tbp_is_exact_at_one_step(case):
    assert_agree(case, "full", compute_gradient(case, "tbp"), tv.reference_gradient(case))


@given(small_cases())
def test_tbp_is_exact_when_the_edges_are_zero(case):
    case = transform_edges(case, np.zeros_like)
    assert_agree(case, "full", compute_gradient(case, "tbp"), tv.reference_gradient(case))


@given(small_cases())
def test_tbp_is_exact_for_the_readout(case):
    full, truncated = tv.reference_gradient(case), tv.reference_gradient(case, "tbp")
    readout = {block: truncated[block] for block in case.model.readout.blocks.values()}
    assert_agree(case, "full", full | readout, full)


@given(typical_cases())
def test_tbp_differs_from_full_on_typical_cases(case):
    assert tv.compare(case, "tbp").error > 1e-3


@given(typical_cases())
def test_tbp_error_is_first_order_in_edge_weights(case):
    errors = [tv.compare(transform_edges(case, lambda w, s=s: s * w)).error for s in (1e-6, 1e-7)]
    assert errors[0] / errors[1] == pytest.approx(10, rel=1e-3)


@given(typical_cases(model=st.sampled_from(["tbp-lstm", "gru", "rnn", "lstm-x2"])))
def test_order_1_error_is_second_order_in_edge_weights(case):
    scaled = (transform_edges(case, lambda w, s=s: s * w) for s in (1e-4, 1e-5))
    errors = [tv.compare(scaled_case, "order:1").error for scaled_case in scaled]
    assert errors[0] / errors[1] == pytest.approx(100, rel=1e-2)
