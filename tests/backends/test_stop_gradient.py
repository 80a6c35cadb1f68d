"""Stops, custom derivatives and fixed blocks in a model's stages."""

import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import defvjp, primitive
from autograd.tracer import getval

import tbp_verify as tv
from tbp_verify import Gate, Model, Stage
from tbp_verify.agreement import TOLERANCE, agreement, other_routes
from tbp_verify.models import functions


def compute_surrogate_derivative(v):
    return 1 / (1 + np.abs(v)) ** 2


def make_primitive(function, vjp):
    result = primitive(function)
    defvjp(result, vjp)
    return result


def make_spike_with_stop(stop):
    return lambda v: (stop(v) > 0) + compute_surrogate_derivative(stop(v)) * (v - stop(v))


SPIKES = {
    "stop": make_spike_with_stop(tv.stop),
    "getval": make_spike_with_stop(getval),
    "defvjp": make_primitive(
        lambda v: 1.0 * (v > 0), lambda _, v: lambda g: g * compute_surrogate_derivative(v)
    ),
}


def make_spiking_case(spike):
    def update_neuron(current, v, z):
        v = 0.9 * v + current - z
        return v, spike(v - 0.5)

    stage = Stage([Gate("current", "identity", ["z", "x"])], ["v", "z"], update_neuron, ["v", "z"])
    model = Model("spiking", [stage], Gate("readout", "identity", ["z"]))
    return tv.Recipe(model, steps=12, hidden=4).case()


def compute_expected_gradient(case):
    """Return the gradient of the spiking cell's recurrent weights, by explicit BPTT."""
    w, u, readout = (case.params[name] for name in ("current.z", "current.x", "readout.z"))
    vs, zs = [np.zeros(4)], [np.zeros(4)]
    for x in case.inputs[:, 0]:
        vs.append(0.9 * vs[-1] + w @ zs[-1] + u @ x - zs[-1])
        zs.append(1.0 * (vs[-1] > 0.5))
    gradient, v_cotangent = np.zeros_like(w), np.zeros(4)
    for t in reversed(range(case.steps)):
        z_cotangent = (
            (readout @ zs[t + 1] - case.targets[t, 0]) @ readout + v_cotangent @ w - v_cotangent
        )
        v_cotangent = 0.9 * v_cotangent + z_cotangent * compute_surrogate_derivative(
            vs[t + 1] - 0.5
        )
        gradient += np.outer(v_cotangent, zs[t])
    return gradient


def assert_implementations_agree(case, rule):
    gradient = tv.gradient(case, rule)
    implementations = other_routes(case, rule, gradient)
    assert all(
        agreement(case, rule, gradient, g).difference < TOLERANCE for g in implementations.values()
    )
    return list(implementations)


@pytest.mark.parametrize("method", SPIKES)
def test_surrogate_derivative_is_used_by_all_implementations(method):
    case = make_spiking_case(SPIKES[method])
    assert compute_expected_gradient(case).any()
    np.testing.assert_allclose(
        tv.gradient(case)["current.z"], compute_expected_gradient(case), rtol=1e-12
    )
    assert tv.compare(case, "tbp").error > 0.1
    for rule in ("full", "tbp", "window:3"):
        # The complex step recognizes only tv.stop.
        assert ("complex step" in assert_implementations_agree(case, rule)) == (method == "stop")


def test_custom_derivative_applies_outside_probed_range():
    irregular_identity = make_primitive(
        lambda v: 1.0 * v, lambda _, v: lambda g: g + g * (abs(v - 500) < 1)
    )
    model = Model(
        "far", [Stage([Gate("g", "identity", ["x"])], ["s"], lambda g: (irregular_identity(g),))]
    )
    case = tv.Case(model, {"g.x": [[1]]}, [[500], [3]], signals={"s": [[1], [1]]})
    assert tv.gradient(case)["g.x"] == 2 * 500 + 3


@pytest.mark.parametrize(
    ("message", "spike"),
    [
        ("cannot clip", make_primitive(lambda v: v, lambda _, v: lambda g: np.clip(g, -1, 1))),
        ("cannot clip", make_primitive(lambda v: v, lambda _, v: np.tanh)),
        ("cannot clip", make_primitive(lambda v: v, lambda _, v: lambda g: g * g)),
        ("give it one with defvjp", primitive(lambda v: 2 * v)),
        ("no random numbers", lambda v: v + np.random.default_rng().normal()),
    ],
)
def test_unsupported_stage_is_rejected_at_construction(message, spike):
    with pytest.raises(tv.InputError, match=message):
        make_spiking_case(spike)


def test_wrong_builtin_derivative_is_detected(monkeypatch):
    monkeypatch.setitem(
        functions.PARTIAL_DERIVATIVES, "sin", (lambda y, a: np.cos(a) * (1 + 1e-6),)
    )
    with pytest.raises(tv.InputError, match="other derivatives"):
        make_spiking_case(anp.sin)


def make_random_feedback_case():
    """The output is W h, but its cotangent returns to h through the fixed block `back.h`."""
    hidden = Stage([Gate("h", "tanh", ["h", "x"])], ["h", "seen"], lambda h: (h, tv.stop(h)))
    gates = [Gate("out", "identity", ["seen"]), Gate("back", "identity", ["h"])]
    output = Stage(gates, ["y"], lambda out, back: (out + (back - tv.stop(back)),))
    model = Model("feedback", [hidden, output], fixed=["back.h"])
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=shape) / 2 for name, shape in model.shapes(2, 3).items()}
    return tv.Case(model, params, rng.normal(size=(6, 2)), signals={"y": rng.normal(size=(6, 3))})


def test_random_feedback_uses_fixed_matrix():
    case = make_random_feedback_case()
    assert assert_implementations_agree(case, "full") == ["reference", "complex step"]
    params = {name: case.params[name] for name in ("h.h", "h.x")}
    signals = {"h": case.signals["y"] @ case.params["back.h"]}
    plain = tv.Case(
        tv.stack("rnn", bias=False, readout=False), params, case.inputs, signals=signals
    )
    for name, block in tv.gradient(plain).items():
        np.testing.assert_allclose(tv.gradient(case)[name], block, rtol=1e-12)


def test_fixed_blocks_are_excluded_from_metrics():
    lstm = tv.MODELS["lstm"]
    fixed = ["forget.h", "cell.x", "readout.bias"]
    unfrozen = tv.Recipe(lstm, steps=8, hidden=3).case()
    case = unfrozen.replace(model=Model("partly", lstm.stages, lstm.readout, fixed))
    trained = [block for block in lstm.cell_blocks if block not in fixed]

    comparison = tv.compare(case, "window:3")
    assert comparison.blocks.keys() == set(lstm.blocks) - set(fixed)
    assert comparison.error == tv.compare(unfrozen, "window:3").over(*trained).error
    assert comparison.error != tv.compare(unfrozen, "window:3").error
    assert tv.horizon(case).error(3) == pytest.approx(comparison.error, rel=1e-10)
    lag_zero_gradient = np.concatenate(
        [tv.gradient(unfrozen, "window:1")[name] for name in trained], axis=None
    )
    assert tv.split_by_lag(case).full[0] == pytest.approx(
        np.linalg.norm(lag_zero_gradient), rel=1e-10
    )
    for rule in ("tbp", "layerwise"):
        attribution = tv.attribute(case, rule)
        assert sum(attribution.by_edge.values()) == pytest.approx(1, abs=1e-10)
        assert attribution.by_edge != pytest.approx(tv.attribute(unfrozen, rule).by_edge, abs=1e-6)


@pytest.mark.parametrize(
    ("message", "fixed"),
    [
        ("must list blocks", ["h.y"]),
        ("must list blocks", "h.h"),
        ("is fixed", ["h.h", "h.x", "h.bias"]),
    ],
)
def test_invalid_fixed_blocks_are_rejected(message, fixed):
    with pytest.raises(tv.InputError, match=message):
        Model("mine", tv.MODELS["rnn"].stages, fixed=fixed)
