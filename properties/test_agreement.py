"""`agreement` has no false negatives on injected errors, and no false positives."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify import strategies
from tbp_verify.agreement import TOLERANCE, agreement, estimate_by_complex_step, other_routes

from .support import compute_gradient, for_each_model, make_case, pair_with_rules, typical_cases

extreme_cases = strategies.cases(
    gain=st.sampled_from([8.0, 4.0, 16.0]),
    input_scale=st.sampled_from([20.0, 1.0, 1e-3, 300.0]),
    bias_scale=st.sampled_from([0.0, 0.1, 10.0]),
)


def get_statuses(case, rule):
    gradient = compute_gradient(case, rule)
    others = other_routes(case, rule, gradient)
    return {name: agreement(case, rule, gradient, other).status for name, other in others.items()}


def scale_block(gradient, block, error):
    return gradient | {block: gradient[block] * (1 + error)}


@given(typical_cases(), st.data())
def test_relative_error_of_1e_8_is_detected_in_each_block(case, data):
    correct = tv.gradient(case)
    block = data.draw(st.sampled_from(case.model.blocks))
    wrong = scale_block(correct, block, 1e-8)
    for other in (correct, estimate_by_complex_step(case, "full", wrong, probes=3)):
        result = agreement(case, "full", wrong, other)
        assert (result.status, result.block) == ("disagree", block)


@for_each_model
def test_single_complex_step_detects_relative_error_of_1e_8(model):
    case = make_case(model, steps=4, hidden=24)
    wrong = scale_block(tv.gradient(case), case.model.blocks[0], 1e-8)
    (numerical,) = other_routes(case, "full", wrong, reference=False).values()
    assert agreement(case, "full", wrong, numerical).status == "disagree"


def test_large_readout_gradient_does_not_mask_cell_error():
    case = make_case("lstm")
    case = case.replace(params=case.params | {"readout.h": 1e-20 * case.params["readout.h"]})
    correct = tv.gradient(case)
    wrong = scale_block(correct, "forget.h", 1e-8)
    for other in (correct, estimate_by_complex_step(case, "full", wrong)):
        assert agreement(case, "full", wrong, other).status == "disagree"


@pytest.mark.parametrize("error", [np.nan, np.inf, -1, -2])
def test_non_finite_zero_or_negated_block_disagrees(error):
    case = make_case("lstm")
    correct = tv.gradient(case)
    wrong = scale_block(correct, "cell.x", error)
    assert agreement(case, "full", wrong, correct).status == "disagree"
    assert agreement(case, "full", correct, wrong).status == "disagree"


@given(pair_with_rules(extreme_cases, longest=2))
def test_implementations_never_disagree_on_extreme_cases(case_and_rule):
    assert "disagree" not in get_statuses(*case_and_rule).values()


def test_unverifiable_rate_is_at_most_two_percent():
    counts = Counter()

    @settings(max_examples=4 * settings().max_examples)
    @given(strategies.cases())
    def count_status(case):
        gradient = compute_gradient(case, "full")
        numerical = estimate_by_complex_step(case, "full", gradient)
        counts[agreement(case, "full", gradient, numerical).status] += 1

    count_status()
    assert counts["disagree"] == 0
    assert counts["unverifiable"] <= 0.02 * counts.total()


def test_tolerance_grows_with_chaotic_sequence_length():
    results = []
    for steps in (10, 45, 200):
        case = make_case("rnn", steps=steps, hidden=24, gain=4.0)
        results.append(agreement(case, "full", tv.gradient(case), tv.reference_gradient(case)))
    assert [result.status for result in results] == ["agree", "agree", "unverifiable"]
    assert results[0].tolerance == TOLERANCE < results[1].tolerance


@pytest.mark.parametrize(
    ("weight", "steps"), [(8.0, 100), (8.0, 200), (0.05, 180), (0.05, 200), (0.05, 240)]
)
def test_gradients_of_any_magnitude_are_verified(weight, steps):
    # The state stays zero, so the cotangent is multiplied by `weight` at each step.
    params = {"h.h": [[weight]], "h.x": [[0]]}
    model, ends = tv.stack("rnn", bias=False, readout=False), np.eye(steps)
    case = tv.Case(model, params, ends[:, :1], signals={"h": ends[:, -1:]})
    assert tv.gradient(case)["h.x"].item() == pytest.approx(weight ** (steps - 1), 1e-10, 0)
    assert set(get_statuses(case, "full").values()) == {"agree"}


def test_saturated_softmax_gradient_has_full_precision():
    case = make_case("tbp-lstm", loss="cross-entropy")
    params = case.params | {"readout.h": np.zeros((2, 4)), "readout.bias": [40, 0]}
    case = case.replace(params=params, targets=np.zeros((case.steps, case.batch)))
    expected = case.mask.sum() * np.exp(-40)
    for gradient in (tv.gradient(case), tv.reference_gradient(case), tv.trace_gradient(case)):
        assert gradient["readout.bias"] == pytest.approx([-expected, expected], rel=1e-12, abs=0)
    assert set(get_statuses(case, "full").values()) == {"agree"}
