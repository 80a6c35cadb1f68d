"""For every rule and model, the implementations agree and match the rule's definition."""

import math
from itertools import product
from types import SimpleNamespace

import autograd
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify.agreement import TOLERANCE, agreement, estimate_by_complex_step, other_routes
from tbp_verify.core.rules import RULE_SYNTAXES, Detach, parse_rule

from . import stepwise
from .support import (
    RULES,
    assert_agree,
    compute_gradient,
    few_examples,
    for_each_model,
    for_each_rule,
    get_rule_name,
    make_case,
    slice_case,
    small_cases,
    sum_gradients,
    typical_cases,
)

lengths = st.integers(1, 6)


def test_rules_table_covers_every_syntax():
    tested_kinds = {get_rule_name("lstm", rule_kind).partition(":")[0] for rule_kind in RULES}
    assert tested_kinds == {rule_kind.partition(":")[0] for rule_kind in RULE_SYNTAXES}


@for_each_model
@for_each_rule
@few_examples
@given(data=st.data())
def test_engine_equals_reference_equals_complex_step(model, rule_kind, data):
    case, rule = data.draw(small_cases(model=model)), get_rule_name(model, rule_kind)
    gradient = compute_gradient(case, rule)
    assert_agree(case, rule, gradient, tv.reference_gradient(case, rule))
    assert_agree(case, rule, gradient, estimate_by_complex_step(case, rule, gradient))


@for_each_model
@for_each_rule
def test_implementations_agree_within_base_tolerance(model, rule_kind):
    case, rule = make_case(model), get_rule_name(model, rule_kind)
    gradient = tv.gradient(case, rule)
    for other in (
        tv.reference_gradient(case, rule),
        estimate_by_complex_step(case, rule, gradient),
    ):
        assert agreement(case, rule, gradient, other).difference < TOLERANCE


@for_each_model
@for_each_rule
def test_truncation_changes_cell_gradient_but_not_readout(model, rule_kind):
    case = make_case(model)
    comparison = tv.compare(case, get_rule_name(model, rule_kind))
    result = agreement(case, "full", comparison.truncated, comparison.full)
    assert result.status == ("agree" if rule_kind == "full" else "disagree")
    assert comparison.over(*case.model.readout.blocks.values()).error == 0


def make_cut_rule(names):
    return "cut:" + "+".join(names)


EQUIVALENCES = {
    "order:0 is tbp": lambda case, k: ("order:0", "tbp"),
    "order:T-1 is full": lambda case, k: (f"order:{case.steps - 1}", "full"),
    "a higher order is full": lambda case, k: (f"order:{case.steps - 1 + k}", "full"),
    "window:T is full": lambda case, k: (f"window:{case.steps - 1 + k}", "full"),
    "chunk:T is full": lambda case, k: (f"chunk:{case.steps - 1 + k}", "full"),
    "tbptt:1,K is window:K": lambda case, k: (f"tbptt:1,{k}", f"window:{k}"),
    "tbptt:K,K is chunk:K": lambda case, k: (f"tbptt:{k},{k}", f"chunk:{k}"),
    "detach:1 is tbp": lambda case, k: ("detach:1", "tbp"),
    "detach:0 is full": lambda case, k: ("detach:0", "full"),
    "cutting every edge is tbp": lambda case, k: (make_cut_rule(case.model.edges), "tbp"),
    "cutting every state is window:1": lambda case, k: (
        make_cut_rule(case.model.links.states.values()),
        "window:1",
    ),
}


@for_each_model
@few_examples
@given(data=st.data(), k=lengths)
def test_equivalent_rules_give_equal_gradients(model, data, k):
    case = data.draw(small_cases(model=model))
    for pair in EQUIVALENCES.values():
        rule, equivalent = pair(case, k)
        assert_agree(case, rule, compute_gradient(case, rule), compute_gradient(case, equivalent))


@pytest.mark.parametrize("model", ["tbp-lstm", "lstm", "four-gate-lstm", "projected-lstm"])
@few_examples
@given(data=st.data())
def test_tbp_equals_cut_h_for_single_layer_lstm(model, data):
    case = data.draw(small_cases(model=model))
    assert_agree(case, "tbp", compute_gradient(case, "tbp"), compute_gradient(case, "cut:h"))


@given(small_cases(), lengths, st.integers(0, 6))
def test_tbptt_equals_sum_of_full_gradients_over_spans(case, stride, overlap):
    states, runs = stepwise.compute_states(case), []
    for first in range(0, case.steps, stride):
        start = max(0, first - overlap)
        runs.append(
            compute_gradient(slice_case(case, states[start], start, first, first + stride), "full")
        )
    rule = f"tbptt:{stride},{stride + overlap}"
    assert_agree(case, rule, compute_gradient(case, rule), sum_gradients(runs))


def mask_edges(case, mask):
    diagonals = {
        edge: case.model.make_diagonal_mask(edge, case.params[edge].shape)
        for edge in case.model.edges
    }
    edges = {edge: case.params[edge] * mask(diagonal) for edge, diagonal in diagonals.items()}
    return case.replace(params=case.params | edges)


@for_each_model
@few_examples
@given(data=st.data())
def test_snap1_equals_full_on_diagonals_and_tbp_off_diagonals(model, data):
    case = data.draw(small_cases(model=model))
    on, off = mask_edges(case, lambda mask: mask), mask_edges(case, lambda mask: 1 - mask)
    assert_agree(on, "full", compute_gradient(on, "snap1"), compute_gradient(on, "full"))
    assert_agree(off, "tbp", compute_gradient(off, "snap1"), compute_gradient(off, "tbp"))


@given(small_cases(), lengths)
def test_shifted_weights_lags_linearly(case, k):
    # Weights of 1 - lag / k are those of the mean of the windows up to k.
    windows = sum_gradients(
        compute_gradient(case, f"window:{length}") for length in range(1, k + 1)
    )
    mean = {name: block / k for name, block in windows.items()}
    assert_agree(case, f"shifted:{k}", compute_gradient(case, f"shifted:{k}"), mean)


def compute_expected_gradient(case, rule, keep_probability):
    """Enumerate all samples; each step after the first is kept with `keep_probability`."""
    rule, terms = parse_rule(rule), []
    for passes in product([False, True], repeat=case.steps - 1):
        probability = math.prod(
            keep_probability if passed else 1 - keep_probability for passed in passes
        )
        # detach keeps a step for a high uniform, and samples step 0 too; artbp for a low one.
        uniforms = (
            np.array([True, *passes]) * 0.999
            if isinstance(rule, Detach)
            else 0.999 * ~np.array(passes, bool)
        )
        sample = rule.draw_sample(
            SimpleNamespace(random=lambda _, uniforms=uniforms: uniforms), case.steps
        )
        terms.append(
            {name: probability * block for name, block in compute_gradient(case, sample).items()}
        )
    return sum_gradients(terms)


@given(typical_cases(steps=st.integers(1, 5)), st.integers(2, 6))
def test_artbp_is_unbiased(case, k):
    assert_agree(
        case,
        "full",
        compute_expected_gradient(case, f"artbp:{k}", 1 - 1 / k),
        compute_gradient(case, "full"),
    )


@given(
    typical_cases(model=st.sampled_from(["lstm", "gru", "lstm-1997"]), steps=st.integers(1, 5)),
    st.sampled_from([0.1, 0.5, 0.9]),
)
def test_detach_mean_weights_paths_by_survival_probability(case, p):
    # order:N keeps the paths that cross at most N edges.
    orders = [compute_gradient(case, f"order:{n}") for n in range(case.steps)]
    weights = [p * (1 - p) ** n for n in range(case.steps - 1)] + [(1 - p) ** (case.steps - 1)]
    mean = sum_gradients(
        {n: w * block for n, block in g.items()} for w, g in zip(weights, orders, strict=True)
    )
    assert_agree(case, "full", compute_expected_gradient(case, f"detach:{p}", 1 - p), mean)
    assert_agree(
        case,
        "full",
        compute_gradient(case, parse_rule(f"detach:{p}").get_mean_rule(case.steps)),
        mean,
    )


@pytest.mark.parametrize(("rule", "keep_probability"), [("detach:0.3", 0.7), ("artbp:4", 0.75)])
def test_random_rule_keeps_steps_independently_with_given_probability(rule, keep_probability):
    passed = np.array(parse_rule(rule).draw_sample(np.random.default_rng(0), 40_000).factors) > 0
    assert passed.mean() == pytest.approx(keep_probability, abs=0.01)
    assert (passed[1:] & passed[:-1]).mean() == pytest.approx(keep_probability**2, abs=0.01)


@pytest.mark.parametrize("rule", ["detach:0.5", "artbp:2"])
def test_seed_gives_same_sample_in_every_implementation(rule):
    case = make_case("gru")
    gradient = tv.gradient(case, rule, seed=3)
    for other in other_routes(case, rule, gradient, seed=3).values():
        assert agreement(case, rule, gradient, other, seed=3).difference < TOLERANCE
    assert agreement(case, rule, gradient, tv.gradient(case, rule, seed=4)).status == "disagree"


@for_each_model
def test_layerwise_equals_tbp_without_upper_layer_carry(model):
    case = make_case(model)
    comparison = tv.compare(case, "layerwise", against="tbp")
    assert case.model.is_stacked == (model in ("stacked-rnn", "lstm-x2", "gru-x2"))
    assert comparison.error > 0.01 if model.endswith("-x2") else comparison.error == 0


@given(typical_cases(model=st.sampled_from(["lstm-x2", "gru-x2"])))
def test_layerwise_equals_per_layer_tbp_with_same_step_signals(case):
    cell, states = case.model.name.removesuffix("-x2"), stepwise.compute_states(case)

    def compute_upper_loss(h0, t):
        """Compute step t's loss from the lower layer's output at that step."""
        links, stage = stepwise.read_links(case.model, states[t]), case.model.stages[1]
        current = stepwise.run_stage(case.model, stage, case.params, links, {"h0": h0})
        return stepwise.compute_step_loss(case, t, case.params, current)

    signal = [autograd.grad(compute_upper_loss)(states[t + 1]["h0"], t) for t in range(case.steps)]
    lower_params = {
        name: case.params[name.replace(".", "0.").replace(".h", ".h0")]
        for name in tv.stack(cell, readout=False).blocks
    }
    state = {name[:-1]: value for name, value in case.state.items() if name.endswith("0")}
    lower_case = tv.Case(
        tv.stack(cell, readout=False), lower_params, case.inputs, signals={"h": signal}, state=state
    )
    lower_gradient = {
        n.replace(".", "0.").replace(".h", ".h0"): g
        for n, g in compute_gradient(lower_case, "tbp").items()
    }
    assert_agree(
        case,
        "layerwise",
        compute_gradient(case, "layerwise"),
        compute_gradient(case, "tbp") | lower_gradient,
    )
