"""The errata of both notes, checked against literal transcriptions of the printed formulas."""

from collections import defaultdict

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.audit import first_note_errata as first_note
from tbp_verify.audit.second_note_errata import PRINTED_MODELS, sum_total_derivatives
from tbp_verify.comparison.divergence import compute_divergence
from tbp_verify.gradients.engine.tape import Tape
from tbp_verify.gradients.traces import join_blocks_by_gate
from tbp_verify.models.activations import sigmoid

CASE = tv.Recipe(steps=6, hidden=3, forget_bias=1, seed=1).case()
CELL_GATES = ("input", "forget", "cell", "output")
FINAL_RULE_ERRATA = ["readout-sign", "output-sign", "readout-input", "forget-unnamed"]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-15)


def compute_gate(case, name, h, x):
    params = case.params
    preactivation = params[f"{name}.h"] @ h + params[f"{name}.x"] @ x + params[f"{name}.bias"]
    return anp.tanh(preactivation) if name == "cell" else sigmoid(preactivation)


def apply_first_note(case, errata=()):
    """Return -Δw / α by gate, from the first note's formulas with `errata` uncorrected."""
    readout = join_blocks_by_gate(case.params)["readout"]
    h = c = np.zeros(case.units["h"])
    traces, gradient = defaultdict(float), defaultdict(float)
    for x, target in zip(case.inputs[:, 0], case.targets[:, 0], strict=True):
        u = np.hstack([h, x, 1])
        i, f, g, o = (compute_gate(case, name, h, x) for name in CELL_GATES)
        previous_h, previous_c, c = h, c, f * c + i * g
        h = o * (np.tanh(c) if "unsquashed" in errata else c)
        y = sigmoid(readout @ np.append(previous_h if "readout-delay" in errata else h, 1))
        readout_cotangent = (y - target) * y * (1 - y)
        h_cotangent = readout_cotangent @ readout[:, :-1]

        readout_input = np.append(previous_h if "readout-input" in errata else h, 1)
        readout_sign = -1 if "readout-sign" in errata else 1
        gradient["readout"] += readout_sign * np.outer(readout_cotangent, readout_input)
        output_sign = -1 if "output-sign" in errata else 1
        gradient["output"] += output_sign * np.outer(h_cotangent * c * o * (1 - o), u)
        partial_derivatives = g * i * (1 - i), previous_c * f * (1 - f), i * (1 - g * g)
        decay = 0 if "no-trace" in errata else f[:, None]
        for name, derivative in zip(CELL_GATES[:3], partial_derivatives, strict=True):
            traces[name] = decay * traces[name] + np.outer(derivative, u)
            gradient[name] += (o * h_cotangent)[:, None] * traces[name]
    if "forget-unnamed" in errata:
        gradient["forget"] *= 0
    if "input-for-output" in errata:
        gradient["output"] = gradient["input"]
    return gradient


@pytest.mark.parametrize(("errata", "rule"), [([], "tbp"), (["no-trace"], "window:1")])
def test_first_note_formulas_match_reference_gradient(errata, rule):
    actual = apply_first_note(CASE, errata)
    for gate, expected in join_blocks_by_gate(tv.reference_gradient(CASE, rule)).items():
        assert_close(actual[gate], expected)


@pytest.mark.parametrize(
    ("errata", "changed_gates"),
    [
        ([], set()),
        (["readout-sign"], {"readout"}),
        (["output-sign"], {"output"}),
        (["readout-input"], {"readout"}),
        (["forget-unnamed"], {"forget"}),
        (["input-for-output"], {"output"}),
        (FINAL_RULE_ERRATA, {"readout", "output", "forget"}),
    ],
)
def test_printed_gradient_matches_transcription(errata, changed_gates):
    actual = join_blocks_by_gate(first_note.compute_printed_gradient(CASE, errata))
    for gate, expected in apply_first_note(CASE, errata).items():
        assert_close(actual[gate], expected)
    intended = apply_first_note(CASE)
    assert {
        gate for gate in actual if not np.allclose(actual[gate], intended[gate])
    } == changed_gates


@pytest.mark.parametrize("erratum", ["readout-delay", "unsquashed"])
def test_modified_case_gradient_matches_transcription(erratum):
    if erratum == "readout-delay":
        blocks = first_note.compute_delayed_readout_gradient(CASE)
    else:
        blocks = tv.gradient(CASE.replace(model=first_note.UNSQUASHED_GRADIENT_LSTM), "tbp")
    actual, expected = join_blocks_by_gate(blocks), apply_first_note(CASE, [erratum])
    intended = apply_first_note(CASE)
    for gate in CELL_GATES:
        assert_close(actual[gate], expected[gate])
        assert not np.allclose(actual[gate], intended[gate])


@pytest.mark.parametrize(
    ("name", "errata", "gates"),
    [
        ("no-trace", ["no-trace"], CELL_GATES[:3]),
        ("as-printed", FINAL_RULE_ERRATA, [*CELL_GATES, "readout"]),
    ],
)
def test_measured_effect_matches_transcription(name, errata, gates):
    case = tv.Recipe(seed=0).case()
    printed, intended = (
        np.concatenate([gradient[gate] for gate in gates], axis=None)
        for gradient in (apply_first_note(case, errata), apply_first_note(case))
    )
    expected = compute_divergence(printed, intended)
    assert first_note.measure_errata(0)[name].error == pytest.approx(expected.error)


def test_measured_effects_match_closed_forms():
    effects = first_note.measure_errata(0)
    assert effects["control"].error < 1e-14
    assert effects["half-loss"].error == pytest.approx(0.5)
    assert effects["readout-sign"].cosine == pytest.approx(-1) == effects["output-sign"].cosine


def test_step_jacobians_match_autograd():
    states, x = Tape(CASE).states, CASE.inputs[-1, 0]

    def compute_c(h):
        i, f, g = (compute_gate(CASE, name, h, x) for name in ("input", "forget", "cell"))
        return f * states["c"][-2, 0] + i * g

    def compute_h(h):
        return compute_gate(CASE, "output", h, x) * compute_c(h)

    def sum_gates(h):
        return sum(compute_gate(CASE, name, h, x) for name in ("input", "forget", "output"))

    previous_h, jacobians = states["h"][-2, 0], first_note.compute_step_jacobians(CASE)
    assert_close(jacobians["trace-equality"][1], autograd.jacobian(compute_c)(previous_h))
    printed, intended = jacobians["chain-rule"]
    assert_close(printed, autograd.jacobian(sum_gates)(previous_h))
    assert_close(intended, autograd.jacobian(compute_h)(previous_h))


def test_total_derivative_sum_overcounts_each_lag():
    """Without the upper recurrence, the contribution at lag k is counted k + 1 times."""
    case = tv.Recipe("stacked-rnn", steps=4, gain=3, mask="last").case()
    case = case.replace(params=case.params | {"z.z": 0 * case.params["z.z"]})
    windows = [tv.reference_gradient(case, f"window:{length}")["s.x"] for length in (1, 2, 3, 4)]
    by_lag = np.diff(windows, axis=0, prepend=0)
    assert_close(sum_total_derivatives(case)["s.x"], np.tensordot([1, 2, 3, 4], by_lag, 1))


@pytest.mark.parametrize("erratum", PRINTED_MODELS)
def test_printed_models_match_transcription(erratum):
    case = tv.Recipe(PRINTED_MODELS[erratum], steps=4, hidden=3).case()
    h = c = np.zeros(3)
    for x in case.inputs[:, 0]:
        i, f, g, o = (compute_gate(case, name, h, x) for name in CELL_GATES)
        previous_c, c = c, f * (h if erratum == "forget-short-term" else c) + i * g
        use_input = previous_c if erratum == "stale-use" else c
        h = o * np.tanh(case.params["use.c"] @ use_input + case.params["use.bias"])
    assert_close(Tape(case).states["h"][-1, 0], h)
