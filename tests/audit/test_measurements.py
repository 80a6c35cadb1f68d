"""The audit's measurements, each checked against an independent computation."""

import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.audit.closed_gates import sweep_gate_biases
from tbp_verify.audit.cotangent_decay import LAGS, measure_cotangent_decay
from tbp_verify.audit.instrumentation import (
    compute_activations,
    compute_outputs,
    compute_state_cotangents,
)
from tbp_verify.audit.online_learning import measure_online_learning
from tbp_verify.audit.resource_usage import compute_numpy_bptt
from tbp_verify.audit.upper_layer import sweep_gains
from tbp_verify.core.arrays import flatten_blocks
from tbp_verify.core.rules import FULL
from tbp_verify.gradients.reference import compute_unrolled_loss


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-15)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("model", ["tbp-lstm", "stacked-rnn"])
def test_outputs_reproduce_reference_loss(model):
    case = tv.Recipe(model, steps=5, batch=3).case()
    loss = np.sum((case.targets - compute_outputs(case)) ** 2) / 2
    assert_close(loss, compute_unrolled_loss(case, FULL, case.params, np.real))


def test_tbp_cell_cotangent_equals_forget_gate_product():
    # At this size, the engine splits the backward pass into several segments.
    case = tv.Recipe(steps=12, hidden=32, batch=256, forget_bias=2).case()
    signal = np.zeros((12, 256, 32))
    signal[-1] = 1
    case = case.replace(targets=None, signals={"c": signal})
    products = np.cumprod(compute_activations(case)["forget"][:0:-1], axis=0)[::-1]
    assert_close(compute_state_cotangents(case, "tbp", "c")[:-1], products)
    assert not np.allclose(compute_state_cotangents(case, "full", "c")[:-1], products)


def test_cotangent_norms_are_indexed_by_lag():
    lstm = measure_cotangent_decay([7]).lstm[2]
    case = tv.Recipe(steps=LAGS[-1] + 1, forget_bias=lstm.forget_bias, seed=7).case()
    forget_gates = compute_activations(case)["forget"][::-1, 0]
    expected = [np.sqrt(np.mean(forget_gates[:lag].prod(axis=0) ** 2)) for lag in LAGS]
    assert_close([norm.median for norm in lstm.tbp.by_lag], expected)
    assert lstm.lasting_units == np.mean(forget_gates[:-1].prod(axis=0) >= 0.1)


def test_numpy_bptt_matches_reference_gradient():
    case = tv.Recipe(steps=6, hidden=3, batch=2, mask="random", initial_state=True).case()
    actual = compute_numpy_bptt(case)
    for block, expected in tv.reference_gradient(case).items():
        assert_close(actual[block], expected)


def test_drift_matches_online_weight_change():
    case, result = tv.Recipe(steps=6, seed=2).case(), measure_online_learning(6, [2])
    assert result.truncation.error.median == tv.compare(case, "tbp").error
    blocks = case.model.cell_blocks
    offline_gradient = flatten_blocks(tv.reference_gradient(case, "tbp"), blocks)
    for drift in result.drifts[2:]:
        traces = tv.Traces(case.params, rate=drift.rate)
        for x, target in zip(case.inputs, case.targets, strict=True):
            traces.step(x, target)
        weight_change = flatten_blocks(case.params, blocks) - flatten_blocks(traces.params, blocks)
        expected = compute_relative_error(weight_change, drift.rate * offline_gradient)
        assert drift.error.median == pytest.approx(expected, rel=1e-7)


def test_gate_sweep_runs_from_closed_to_open():
    case = tv.Recipe(seed=4).case()
    for gate, (closed, *_, opened) in sweep_gate_biases([4]).items():
        bias = f"{gate}.bias"
        shifted_case = case.replace(params=case.params | {bias: case.params[bias] - 6})
        assert closed.error.median == pytest.approx(tv.compare(shifted_case, "tbp").error)
        assert closed.openness.median < closed.widest.median < 0.1 < 0.9 < opened.openness.median


def test_gain_sweep_matches_reference_for_both_cuts():
    point = sweep_gains([4])[3]
    case = tv.Recipe("stacked-rnn", gain=point.gain, mask="last", seed=4).case()
    full = tv.reference_gradient(case)["s.x"]
    for summary, rule in ((point.upper, "cut:z.z"), (point.lower, "cut:s.s")):
        expected = compute_relative_error(tv.reference_gradient(case, rule)["s.x"], full)
        assert summary.error.median == pytest.approx(expected)
