"""`snap1` compared with SnAp-1 as Menick et al. define it: RTRL with a sparsity mask."""

from dataclasses import replace

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.core.arrays import flatten_blocks

from . import stepwise
from .support import make_case


def make_small_case(model):
    return make_case(model, steps=4, hidden=2, inputs=1, batch=1)


def compute_masked_rtrl(case):
    """Run RTRL, keeping a weight's influence only on the states that it affects in one step."""
    model, states, gradient = case.model, stepwise.compute_states(case), {}

    def unflatten_state(vector):
        return {name: vector[None, 2 * n : 2 * n + 2] for n, name in enumerate(case.state)}

    def step(vector, params, x):
        after = stepwise.run_step(
            model, params, stepwise.read_links(model, unflatten_state(vector)), x
        )
        return anp.concatenate([after[name][0] for name in case.state])

    vectors = [flatten_blocks(state, case.state) for state in states]
    for name in model.cell_blocks:
        influence = total = 0
        for t, x in enumerate(case.inputs):
            immediate = autograd.jacobian(
                lambda block, t=t, x=x, name=name: step(vectors[t], case.params | {name: block}, x)
            )(case.params[name])
            state_jacobian = autograd.jacobian(step)(vectors[t], case.params, x)
            carried = np.tensordot(state_jacobian, influence, 1) if t else 0
            influence = (immediate != 0) * (immediate + carried)
            cotangent = autograd.grad(stepwise.compute_step_loss, 3)(
                case, t, case.params, states[t + 1]
            )
            total = total + np.tensordot(flatten_blocks(cotangent, case.state), influence, 1)
        gradient[name] = total
    return gradient


def find_equal_blocks(first, second):
    return {name for name in first if np.allclose(first[name], second[name], rtol=1e-10, atol=0)}


@pytest.mark.parametrize("model", ["rnn", "gru"])
def test_snap1_equals_masked_rtrl_for_single_state_layer(model):
    case = make_small_case(model)
    assert find_equal_blocks(compute_masked_rtrl(case), tv.gradient(case, "snap1")) == {
        *case.model.cell_blocks
    }


def test_masked_rtrl_drops_carry_paths_of_lstm_output_gate():
    case = make_small_case("lstm")
    (stage,) = case.model.stages
    stopped = replace(stage, update=lambda *gates: stage.update(*gates[:4], tv.stop(gates[4])))
    no_carry = tv.gradient(case.replace(model=replace(case.model, stages=[stopped])), "snap1")
    published, output = compute_masked_rtrl(case), {"output.h", "output.x", "output.bias"}
    assert find_equal_blocks(published, tv.gradient(case, "snap1")) == published.keys() - output
    assert find_equal_blocks(published, no_carry) == output


def test_masked_rtrl_keeps_all_paths_through_upper_layers():
    case = make_small_case(tv.stack("rnn", 2))
    case = case.replace(params=case.params | {"h0.h0": case.params["h0.h0"] * np.eye(2)})
    published, lower = compute_masked_rtrl(case), {"h0.h0", "h0.x", "h0.bias"}
    assert find_equal_blocks(published, tv.gradient(case, "snap1")) == published.keys() - lower
    assert find_equal_blocks(published, tv.gradient(case, "full")) == lower
