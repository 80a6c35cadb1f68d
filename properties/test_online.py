"""Online learning: each step updates the weights, and the traces are not reset."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify.comparison.divergence import compute_divergence

from .support import assert_agree, flatten_cell_blocks, make_case, slice_case, typical_cases

cases = typical_cases(model="tbp-lstm")
rates = st.floats(0.01, 0.5)


def train_online(case, rate):
    traces = tv.Traces(case.params, loss=case.loss, state=case.state, rate=rate)
    for x, target, weight in zip(case.inputs, case.targets, case.mask, strict=True):
        traces.step(x, target, weight)
    return traces


@given(cases)
def test_drift_from_fixed_weight_gradient_is_first_order_in_rate(case):
    fixed = flatten_cell_blocks(case, tv.gradient(case, "tbp"))
    drifts = [
        compute_divergence(
            flatten_cell_blocks(case, train_online(case, rate).gradient), fixed
        ).error
        for rate in (1e-6, 1e-7)
    ]
    assert drifts[0] / drifts[1] == pytest.approx(10, rel=1e-3)


@given(cases, rates)
def test_single_final_loss_gives_one_sgd_update(case, rate):
    case = case.replace(mask="last")
    params = train_online(case, rate).params
    for name, block in tv.gradient(case, "tbp").items():
        np.testing.assert_allclose(params[name], case.params[name] - rate * block, atol=1e-12)


@given(cases)
def test_zero_rate_preserves_weights(case):
    traces = train_online(case, 0)
    np.testing.assert_equal(traces.params, case.params)
    assert_agree(case, "tbp", traces.gradient, tv.gradient(case, "tbp"))


def test_step_uses_updated_weights_and_earlier_traces():
    """The reference computes the second step's gradient with untied weights."""
    case, rate = make_case("tbp-lstm", steps=2, batch=1), 0.5
    first = slice_case(case, case.state, 0, 0, 1)
    updated = {n: case.params[n] - rate * g for n, g in tv.reference_gradient(first).items()}

    def run_cell(params, state, x):
        z = {
            gate: state["h"] @ params[f"{gate}.h"].T + x @ params[f"{gate}.x"].T
            for gate in ("input", "forget", "cell", "output")
        }
        z = {gate: value + params[f"{gate}.bias"] for gate, value in z.items()}
        i, f, o = (1 / (1 + np.exp(-z[gate])) for gate in ("input", "forget", "output"))
        c = f * state["c"] + i * np.tanh(z["cell"])
        return {"c": c, "h": o * c}, f, o

    state, _, _ = run_cell(case.params, case.state, case.inputs[0])
    last, f, o = run_cell(updated, state, case.inputs[1])
    y = 1 / (1 + np.exp(-last["h"] @ updated["readout.h"].T - updated["readout.bias"]))
    c_cotangent = f * o * ((y - case.targets[1]) * y * (1 - y) @ updated["readout.h"])
    direct = tv.reference_gradient(slice_case(case.replace(params=updated), state, 1, 1, 2))
    carried = tv.reference_gradient(first.replace(targets=None, signals={"c": c_cotangent[None]}))

    for name, block in train_online(case, rate).params.items():
        expected = updated[name] - rate * (direct[name] + carried[name])
        np.testing.assert_allclose(block, expected, rtol=0, atol=1e-14)


def test_output_is_prediction_before_update():
    case = tv.Recipe(steps=3).case()
    traces = tv.Traces(case.params, rate=0.5)
    for x, target in zip(case.inputs[:, 0], case.targets[:, 0], strict=True):
        before = traces.params["readout.bias"]
        traces.step(x, target)
        y = traces.output
        update = before - traces.params["readout.bias"]
        np.testing.assert_allclose(update, 0.5 * (y - target) * y * (1 - y), rtol=1e-9)


def test_rate_can_change_between_steps():
    case = make_case("tbp-lstm", steps=4)
    traces, before = tv.Traces(case.params), dict.fromkeys(case.params, 0)
    for x, target, rate in zip(case.inputs, case.targets, (0, 0.5, 0, 0.1), strict=True):
        traces.rate, weights = rate, traces.params
        traces.step(x, target)
        for name, total in traces.gradient.items():
            expected = weights[name] - rate * (total - before[name])
            np.testing.assert_allclose(traces.params[name], expected, rtol=0, atol=1e-14)
        before = traces.gradient
    with pytest.raises(tv.InputError, match="rate"):
        traces.rate = -1
    assert traces.rate == 0.1
