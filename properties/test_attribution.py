"""The difference between the full gradient and a rule's decomposes by edge, step and unit."""

import autograd
import numpy as np
import pytest
from autograd.builtins import dict as traced_dict
from hypothesis import given

import tbp_verify as tv
from tbp_verify import strategies
from tbp_verify.core.arrays import compute_norm
from tbp_verify.core.rules import (
    Chunk,
    Cut,
    Layerwise,
    Order,
    Scaled,
    Shifted,
    Snap1,
    Tbp,
    Tbptt,
    parse_rule,
)
from tbp_verify.gradients import linearize_case, sample_rule

from . import stepwise
from .support import (
    RULES,
    assert_agree,
    compute_gradient,
    few_examples,
    flatten_cell_blocks,
    for_each_model,
    get_rule_name,
    make_case,
    pair_with_rules,
    transform_edges,
    typical_cases,
)

UNATTRIBUTABLE_RULES = ("full", "window:3", "tbptt:2,5", "shifted:3")
ATTRIBUTABLE_RULES = [kind for kind in RULES if kind not in UNATTRIBUTABLE_RULES]


def make_attributable(rule):
    """Replace a rule that truncates by path length, which has no attribution, by `chunk`."""
    if isinstance(rule, Tbptt | Shifted):
        return parse_rule(f"chunk:{rule.reach if isinstance(rule, Tbptt) else rule.length}")
    return rule


def compute_dropped_cotangents(case, rule):
    """Backpropagate with autograd, and record the cotangent that `rule` drops at each link."""
    model, states = case.model, stepwise.compute_states(case)
    max_crossings = rule.max_crossings if isinstance(rule, Order) else 0
    dropped = {
        link: np.zeros((case.steps, *states[0][s].shape)) for link, s in model.links.states.items()
    }

    def create_zero_cotangents():
        """Return zero state cotangents for each number of crossed edges."""
        return [
            {n: np.zeros(s.shape) for n, s in states[0].items()} for _ in range(max_crossings + 1)
        ]

    def run_step(links, x):
        return traced_dict(stepwise.run_step(model, case.params, links, x))

    cotangents = create_zero_cotangents()
    loss_gradient = autograd.grad(stepwise.compute_step_loss, 3)
    for t in reversed(range(case.steps)):
        from_loss = loss_gradient(case, t, case.params, states[t + 1])
        cotangents[0] = {name: value + from_loss[name] for name, value in cotangents[0].items()}
        vjp, _ = autograd.make_vjp(run_step)(stepwise.read_links(model, states[t]), case.inputs[t])
        incoming, cotangents = cotangents, create_zero_cotangents()
        is_chunk_start = isinstance(rule, Chunk) and t % rule.length == 0
        for crossing_count, cotangent in enumerate(incoming):
            for (link, part), link_cotangent in vjp(cotangent).items():
                state = model.links.states[link]
                is_edge = part == "rest" or (part == "diagonal" and not isinstance(rule, Snap1))
                count = crossing_count + (is_edge and isinstance(rule, Tbp | Snap1 | Order))
                is_cut_by_name = isinstance(rule, Cut) and {link, state} & rule.names
                if is_cut_by_name or is_chunk_start or count > max_crossings:
                    dropped[link][t] += link_cotangent
                elif isinstance(rule, Scaled) and (is_edge or not rule.edges_only):
                    dropped[link][t] += (1 - rule.factors[t]) * link_cotangent
                    cotangents[count][state] += rule.factors[t] * link_cotangent
                else:
                    cotangents[count][state] += link_cotangent
    return dropped


def assert_shares_match_definition(case, rule):
    """A share is (dropped cotangent) · (state tangent along d) / |d|², for d = full - truncated."""
    full, truncated = tv.gradient(case), tv.gradient(case, rule)
    difference = {name: full[name] - truncated[name] for name in full}
    difference_norm = compute_norm(flatten_cell_blocks(case, difference))
    if not difference_norm:  # this sample drops nothing
        assert tv.attribute(case, rule).status == "zero"
        return
    sampled_rule, expected = sample_rule(parse_rule(rule), linearize_case(case), seed=0), {}
    # `layerwise` applies a different cut to the blocks of each layer.
    layers = [(blocks, Cut(rule, links)) for blocks, links in case.model.get_layer_cuts()]
    terms = layers if isinstance(sampled_rule, Layerwise) else [(difference, sampled_rule)]
    for blocks, term_rule in terms:
        perturbed = case.params | {
            n: case.params[n] + 1e-30j * difference[n] / difference_norm for n in blocks
        }
        before = stepwise.compute_states(case, [perturbed] * case.steps)[:-1]
        for link, cotangent in compute_dropped_cotangents(case, term_rule).items():
            tangents = [1e30 * s[case.model.links.states[link]].imag for s in before]
            share = (cotangent * tangents).sum(axis=1) / difference_norm
            expected[link] = expected.get(link, 0) + share

    def assert_close(actual, expected):
        # `difference` comes from a subtraction, so cancellation limits its precision.
        rounding = 1e-14 * compute_norm(flatten_cell_blocks(case, full)) / difference_norm
        np.testing.assert_allclose(actual, expected, rtol=0, atol=max(1e-10, rounding))

    attribution = tv.attribute(case, rule)
    assert_close(attribution.by_step, sum(share.sum(axis=1) for share in expected.values()))
    for link, share in expected.items():
        assert_close(attribution.shares.get(link, 0), share)
        assert_close(attribution.by_edge.get(link, 0), share.sum())
    for state in case.model.links.states.values():
        state_shares = [
            share for link, share in expected.items() if case.model.links.states[link] == state
        ]
        assert_close(attribution.by_unit.get(state, 0), np.sum(state_shares, axis=(0, 1)))


@given(pair_with_rules(strategies.cases()))
def test_shares_sum_to_one_unless_rule_is_exact(case_and_rule):
    case, rule = case_and_rule[0], make_attributable(case_and_rule[1])
    attribution = tv.attribute(case, rule)
    if attribution.status == "zero":
        assert_agree(case, rule, compute_gradient(case, rule), compute_gradient(case, "full"))
        return
    assert sum(attribution.by_edge.values()) == pytest.approx(1, abs=1e-10)
    assert attribution.by_step.sum() == pytest.approx(1, abs=1e-10)
    assert sum(units.sum() for units in attribution.by_unit.values()) == pytest.approx(1, abs=1e-10)


@for_each_model
@pytest.mark.parametrize("rule_kind", ATTRIBUTABLE_RULES)
def test_shares_match_definition_for_each_model(model, rule_kind):
    assert_shares_match_definition(make_case(model, steps=5), get_rule_name(model, rule_kind))


@pytest.mark.parametrize("rule_kind", ATTRIBUTABLE_RULES)
@few_examples
@given(case=typical_cases())
def test_shares_match_definition_on_typical_cases(rule_kind, case):
    assert_shares_match_definition(case, get_rule_name(case.model.name, rule_kind))


@given(typical_cases())
def test_shares_stay_accurate_when_difference_is_below_rounding(case):
    small, smaller = (
        tv.attribute(transform_edges(case, lambda w, s=s: s * w)) for s in (1e-15, 1e-30)
    )
    assert smaller.status == "ok"
    assert smaller.by_edge == pytest.approx(small.by_edge, abs=1e-10)
