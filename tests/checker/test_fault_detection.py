"""Injected faults are detected, located and identified."""

import re

import numpy as np
import pytest
from zoo import FAULTS, Network
from zoo.network import LATE_FAULT_ONSET
from zoo.styles import make_character_rnn, make_flat_vector_rnn

import tbp_verify as tv

WITHOUT_STEP = {"step": None, "state": None}


def modify_gradient(arguments, modify_grads):
    """Return `arguments` with the gradient passed through `modify_grads(grads, steps)`."""

    def fn(params, *data):
        loss, grads = arguments["fn"](params, *data)
        return loss, modify_grads(grads, len(data[0]))

    return arguments | {"fn": fn}


@pytest.mark.parametrize(("index", "fault"), [*enumerate(FAULTS)], ids=[f.name for f in FAULTS])
def test_fault_has_expected_verdict(index, fault):
    cell = fault.cells[index % len(fault.cells)]
    fault.assert_detected(fault.make_program(cell).check())


@pytest.mark.parametrize("scale", [1e-200, 1e-9, 1e9])
def test_small_factor_is_detected_at_any_loss_scale(scale):
    verdict = Network(fault="one part in 10,000", scale=scale).make_program().check()
    assert (verdict.wrong, verdict.factor) == (("Wh",), 1.0001)


def test_single_wrong_entry_is_located():
    verdict = Network(fault="one entry", hidden=16).make_program().check(**WITHOUT_STEP)
    assert (verdict.rows, verdict.columns) == ({"Wh": (range(1, 2),)}, {"Wh": (range(2, 3),)})
    assert "Wh[1, 2]" in str(verdict)


def test_single_wrong_entry_is_located_in_flat_vector():
    def modify_grads(grads, _):
        grads[101] *= 1.0001
        return grads

    verdict = tv.check(**modify_gradient(make_flat_vector_rnn(0), modify_grads))
    assert verdict.rows == {"params": (range(101, 102),)}


def test_gate_rows_are_located_in_fused_blocks():
    verdict = (
        Network(fault="output gate's derivative", hidden=5).make_program().check(**WITHOUT_STEP)
    )
    assert verdict.rows == dict.fromkeys(["Wx", "Wh", "b"], (range(15, 20),))
    assert verdict.first_failing == 1


def test_late_fault_reproduces_at_first_failing_length():
    program = Network("rnn", fault="late").make_program(30)
    verdict = program.check(**WITHOUT_STEP, seed=3)
    assert verdict.first_failing == LATE_FAULT_ONSET + 1
    assert re.search(rf"seed=3\b.* {LATE_FAULT_ONSET + 1} steps", verdict.details[-1])
    for steps, status in ((LATE_FAULT_ONSET + 1, "fail"), (LATE_FAULT_ONSET, "pass")):
        prefix = tuple(item[:steps] for item in program.data)
        assert program.check(**WITHOUT_STEP, data=prefix, seed=3).status == status


def test_long_window_is_detected():
    arguments = Network("rnn").make_program(41)._asdict() | WITHOUT_STEP
    fn = arguments["fn"]

    def compute_windowed(params, xs, ys):
        """Compute window:40 on up to 41 steps, where only the last loss is truncated."""
        loss, grads = fn(params, xs, ys)
        if len(xs) == 41:
            last = Network("rnn", losses="last").fn(params, xs, ys)[1]
            truncated = Network("rnn", losses="last", fault="first step skipped").fn(
                params, xs, ys
            )[1]
            grads = {name: grads[name] - last[name] + truncated[name] for name in grads}
        return loss, grads

    assert tv.check(**arguments | {"fn": compute_windowed}).first_failing == 41


@pytest.mark.parametrize(
    ("computed", "expected"),
    [
        ("tbptt:3,5", "chunk:3"),
        ("window:5", "window:4"),
        ("full", "cut:h"),
        ("chunk:3", "window:3"),
    ],
)
def test_unexpected_rule_is_identified(computed, expected):
    verdict = Network("gru", rule=computed).make_program(10, expect=expected).check()
    assert (verdict.status, verdict.computes) == ("fail", computed)


def test_near_match_is_not_identified_as_rule():
    program = Network(rule="chunk:3").make_program(7, expect="full")
    full = Network().fn

    def compute_blend(params, *data):
        (loss, grads), exact = program.fn(params, *data), full(params, *data)[1]
        return loss, {name: 0.999 * grads[name] + 0.001 * exact[name] for name in grads}

    verdict = program.check(fn=compute_blend)
    assert (verdict.status, verdict.computes, verdict.by_block) == ("fail", None, {})


def test_rules_are_identified_per_block():
    program = Network().make_program()

    def compute_mixed(params, *data):
        loss, grads = program.fn(params, *data)
        grads["Wx"] = Network(rule="window:2").fn(params, *data)[1]["Wx"]
        grads["b"] = Network(rule="cut:c").fn(params, *data)[1]["b"]
        return loss, grads

    verdict = program.check(fn=compute_mixed)
    assert (verdict.computes, verdict.by_block) == (None, {"Wx": "window:2", "b": "cut:c"})


@pytest.mark.parametrize(
    ("factor", "value", "keyword"),
    [(lambda t: t, 10, " T,"), (lambda t: 4 / t, 0.4, "4/T"), (lambda _: -1, -1, "sign")],
)
def test_constant_factor_is_reported(factor, value, keyword):
    verdict = tv.check(
        **modify_gradient(make_flat_vector_rnn(0), lambda grads, steps: factor(steps) * grads)
    )
    assert verdict.factor == pytest.approx(value)
    assert keyword in str(verdict)


def test_fault_is_detected_despite_clipping():
    verdict = tv.check(**make_character_rnn(0, transposed=True))
    assert verdict.wrong == ("0", "1", "3")
    assert "transposed" in verdict.signatures
    assert "params[1].T" in str(verdict)


def test_small_fault_is_detected_with_float32_loss():
    program = Network("rnn", fault="one part in 10,000", loss_type=np.float32).make_program(4)
    assert program.check(**WITHOUT_STEP).wrong == ("Wh",)


def test_non_finite_gradient_fails():
    verdict = tv.check(**modify_gradient(make_flat_vector_rnn(0), lambda grads, _: grads * np.nan))
    assert (verdict.status, verdict.signatures) == ("fail", ("not-finite",))


def test_call_count_is_independent_of_parameter_count():
    def count_calls(units):
        calls = []
        arguments = modify_gradient(
            make_flat_vector_rnn(0, 4, units), lambda grads, _: calls.append(1) or grads
        )
        assert tv.check(**arguments)
        return len(calls)

    assert count_calls(300) < 2 * count_calls(10)
