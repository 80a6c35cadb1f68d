"""The gradient is additive over batches, losses and untied copies, and permutation-equivariant."""

from itertools import pairwise

import autograd
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from . import stepwise
from .support import assert_agree, compute_gradient, pair_with_rules, small_cases, sum_gradients


@given(pair_with_rules(small_cases(batch=st.integers(2, 4))))
def test_gradient_is_additive_over_batch(case_and_rule):
    case, rule = case_and_rule
    single_cases = (
        case.replace(
            inputs=case.inputs[:, b],
            targets=case.targets[:, b],
            mask=case.mask[:, b],
            state={name: value[b] for name, value in case.state.items()},
        )
        for b in range(case.batch)
    )
    assert_agree(
        case,
        rule,
        compute_gradient(case, rule),
        sum_gradients(compute_gradient(single, rule) for single in single_cases),
    )


@given(pair_with_rules(small_cases()), st.integers(0, 1000))
def test_gradient_is_linear_in_mask(case_and_rule, seed):
    case, rule = case_and_rule
    fractions = np.random.default_rng(seed).random(case.mask.shape)
    parts = (
        compute_gradient(case.replace(mask=case.mask * part), rule)
        for part in (fractions, 1 - fractions)
    )
    assert_agree(case, rule, compute_gradient(case, rule), sum_gradients(parts))


@given(pair_with_rules(small_cases(hidden=st.sampled_from([2, 4, 6]))), st.integers(0, 1000))
def test_permuting_units_permutes_the_gradient(case_and_rule, seed):
    case, rule = case_and_rule
    model, rng = case.model, np.random.default_rng(seed)
    # snap1 pairs unit j of a gate with unit j of its source, so all stages use one permutation,
    # which keeps a narrow stage's units in the leading positions. Units that share a gate stay
    # adjacent.
    widths = sorted({0, *case.units.values()})
    order = np.concatenate([a + rng.permutation(b - a) for a, b in pairwise(widths)])
    orders = {width: order[:width] for width in widths}
    if any(gate.shared_by == 2 for gate in model.gates):
        orders[widths[2]] = (2 * orders[widths[1]][:, None] + [1, 0]).ravel()

    def permute_blocks(blocks):
        permuted = {}
        for gate in model.gates:
            for source, name in gate.blocks.items():
                block = blocks[name]
                block = block if gate is model.readout else block[orders[len(block)]]
                permuted[name] = block[:, orders[block.shape[1]]] if source in case.units else block
        return permuted

    state = {name: value[:, orders[value.shape[1]]] for name, value in case.state.items()}
    permuted_case = case.replace(params=permute_blocks(case.params), state=state)
    assert_agree(
        permuted_case,
        rule,
        compute_gradient(permuted_case, rule),
        permute_blocks(compute_gradient(case, rule)),
    )


@given(small_cases(steps=st.integers(1, 6)))
def test_untied_gradients_sum_to_tied_gradient(case):
    def compute_loss(copies):
        copies = list(copies)
        states = stepwise.compute_states(case, copies)
        return sum(
            stepwise.compute_step_loss(case, t, copies[t], states[t + 1]) for t in range(case.steps)
        )

    with np.errstate(over="ignore"):  # autograd's derivative of a saturated tanh is 1 / inf
        untied = autograd.grad(compute_loss)([case.params] * case.steps)
    assert_agree(case, "full", compute_gradient(case, "full"), sum_gradients(untied))
