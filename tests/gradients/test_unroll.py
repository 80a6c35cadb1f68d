"""`unroll` on NumPy arrays, which needs no framework."""

from dataclasses import dataclass

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import tbp_verify as tv
from tbp_verify.backends.randomness import seed_global_generators
from tbp_verify.gradients import unrolled

RNG = np.random.default_rng(0)
PARAMS = {"W": RNG.normal(size=(3, 3)) / 2, "b": RNG.normal(size=3)}
XS = RNG.normal(size=(7, 3))


def rnn_step(p, h, x):
    h = anp.tanh(p["W"] @ h + p["b"] + x)
    return h, h @ h


def compute_gradient(
    step_function=rnn_step, params=PARAMS, state=XS[0], data=(XS,), rule="full", **options
):
    return tv.gradient(tv.unroll(step_function, params, state, data, **options), rule)


@dataclass(frozen=True)
class Weights:
    layers: list
    label: str = "mine"


def test_nested_params_and_data_with_final_loss():
    def final_loss_step(p, h, inputs, t):
        h, loss = rnn_step(dict(zip("Wb", p.layers, strict=True)), h, inputs["x"])
        return h, loss if t == 6 else None

    def compute_loss(p):
        h = XS[0]
        for x in XS:
            h, loss = rnn_step(p, h, x)
        return loss

    data = ({"x": XS.T}, range(7))
    actual = compute_gradient(
        final_loss_step, Weights([*PARAMS.values()]), data=data, time_axis=(1, 0)
    )
    assert list(actual) == ["layers.0", "layers.1"]
    np.testing.assert_allclose(
        actual["layers.0"], autograd.grad(compute_loss)(PARAMS)["W"], rtol=1e-12
    )


def test_repeated_numpy_array_is_not_tied():
    def tied_step(p, h, x):
        return rnn_step({"W": PARAMS["W"], "b": p[0] + 2 * p[1]}, h, x)

    actual = compute_gradient(tied_step, [PARAMS["b"]] * 2)
    np.testing.assert_allclose(actual["1"], 2 * actual["0"])


def test_complex_attribution_sums_to_one():
    def complex_step(p, h, x):
        h = p["poles"] * h + p["gain"] * x
        return h, anp.sum(anp.real(h) ** 2)

    case = tv.unroll(
        complex_step, {"poles": 0.8 * np.exp(1j * XS[0]), "gain": XS[1]}, 0j * XS[0], XS
    )
    assert tv.gradient(case)["poles"].imag.all()
    assert sum(tv.attribute(case, "chunk:2").by_edge.values()) == pytest.approx(1, abs=1e-10)


def make_dropout_case(rng):
    return tv.unroll(lambda p, h, x: rnn_step(p, h * rng.random(3), x), PARAMS, XS[0], XS)


def make_masked_case(masks):
    return tv.unroll(lambda p, h, x, mask: rnn_step(p, h * mask, x), PARAMS, XS[0], (XS, masks))


def test_own_generator_gives_recorded_draws_and_cannot_be_replayed():
    case = make_dropout_case(np.random.default_rng(1))
    expected = tv.gradient(make_masked_case(np.random.default_rng(1).random((7, 3))))
    np.testing.assert_allclose(tv.gradient(case)["W"], expected["W"], rtol=1e-12)
    assert tv.compare(case, "window:7").error == 0
    case.release_graph()
    with pytest.raises(tv.InputError, match="differs from what unroll recorded"):
        tv.gradient(case)


def test_own_generator_does_not_conceal_hidden_state():
    rng, hidden = np.random.default_rng(1), [XS[0]]

    def stateful_step(p, _, x):
        h, loss = rnn_step(p, hidden[0] * rng.random(3), x)
        hidden[0] = tv.stop(h)
        return None, loss

    with pytest.raises(tv.InputError, match="keeps state outside"):
        compute_gradient(stateful_step, state=None)


def test_old_graphs_are_released_and_replayed(monkeypatch):
    monkeypatch.setattr(unrolled, "_MAX_RETAINED_BYTES", 0)
    calls = []

    def counting_step(p, h, x):
        calls.append(x)
        return rnn_step(p, h, x)

    earlier, latest = (tv.unroll(counting_step, PARAMS, XS[0], XS) for _ in range(2))
    calls.clear()
    expected = tv.gradient(latest)
    assert not calls
    np.testing.assert_array_equal(tv.gradient(earlier)["W"], expected["W"])
    assert len(calls) == len(XS)


def test_write_to_array_in_recorded_graph_is_rejected():
    scales = np.ones((7, 3))
    case = tv.unroll(
        lambda p, h, x, t: rnn_step(p, h * scales[t], x), PARAMS, XS[0], (XS, range(7))
    )
    scales[5] = 0.999
    with pytest.raises(tv.InputError, match="call 5 differs"):
        tv.gradient(case)


def test_replace_and_rules_use_recorded_arguments():
    params, state, xs = {name: array.copy() for name, array in PARAMS.items()}, XS[0] * 1, XS * 1
    case = tv.unroll(rnn_step, params, state, (xs,))
    for array in (*params.values(), state, xs):
        array *= 2
    np.testing.assert_array_equal(
        tv.gradient(case.replace(time_axis=0))["W"], compute_gradient()["W"]
    )
    tv.assert_aligned(
        case, lambda case, rng: compute_gradient(rnn_step, case.params, case.state, case.data)
    )


def test_state_as_python_floats_is_rejected():
    def list_step(p, h, x):
        h, loss = rnn_step(p, np.array(h), x)
        return autograd.tracer.getval(h).tolist(), loss

    with pytest.raises(tv.InputError, match="converts the state '0' to float"):
        compute_gradient(list_step, state=[0.0] * 3)


def test_python_float_schedule_in_state_is_accepted():
    def scheduled_step(p, state, x):
        h, loss = rnn_step(p, state[0], x * state[1])
        return (h, state[1] * 0.9), loss

    actual = compute_gradient(scheduled_step, state=(XS[0], 1.0))
    expected = compute_gradient(data=(XS * 0.9 ** np.arange(7)[:, None],))
    np.testing.assert_allclose(actual["W"], expected["W"], rtol=1e-12)


def restarting_step(p, state, xs):
    h, loss = rnn_step(p, state["h"], xs.reshape(-1, 3).sum(axis=0))
    return {"h": h, "memory": 2 * h}, loss


def test_unread_state_is_named():
    state = {"h": XS[0], "memory": XS[0]}
    with pytest.raises(tv.InputError, match="'memory' but never reads"):
        compute_gradient(restarting_step, state=state, every=2)
    with pytest.warns(UserWarning, match="'memory' but never reads") as caught:
        actual = compute_gradient(restarting_step, state=state)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(actual["W"], compute_gradient()["W"], rtol=1e-12)


def test_state_read_by_argmax_or_by_zero_matrix_is_not_unread():
    def greedy_step(p, scores, x):
        return rnn_step(p, np.eye(3)[np.argmax(tv.stop(scores))], x)

    assert compute_gradient(greedy_step)["W"].any()
    assert compute_gradient(params=PARAMS | {"W": np.zeros((3, 3))})["W"].any()


@pytest.mark.parametrize("initial_state", [lambda p: (XS[0], 2 * p["b"]), None])
def test_constant_in_state_requires_cut_constants(initial_state):
    def context_step(p, state, x):
        h, context = state or (XS[0], 2 * p["b"])
        h, loss = rnn_step(p, h, x + context)
        return (h, context), loss

    def compute_chunked_loss(p):
        state, total = (XS[0], 2 * p["b"]), 0
        for index, x in enumerate(XS):
            state, loss = context_step(p, tv.stop(state) if index in (3, 6) else state, x)
            total = total + loss
        return total

    with pytest.raises(tv.InputError, match="carries the state '1' unchanged"):
        compute_gradient(context_step, state=initial_state)
    actual = compute_gradient(context_step, state=initial_state, rule="chunk:3", cut_constants=True)
    np.testing.assert_allclose(actual["b"], autograd.grad(compute_chunked_loss)(PARAMS)["b"])


def test_constant_without_gradient_is_accepted():
    def context_step(p, state, x):
        h, loss = rnn_step(p, state[0], x + state[1])
        return (h, state[1]), loss

    actual = compute_gradient(context_step, state=(XS[0], XS[1]), rule="chunk:3")
    np.testing.assert_allclose(
        actual["W"], compute_gradient(data=(XS + XS[1],), rule="chunk:3")["W"]
    )


def test_stop_is_accepted_and_detach_is_rejected():
    stopped = compute_gradient(lambda p, h, x: rnn_step(p, tv.stop(h), x))
    np.testing.assert_allclose(stopped["W"], compute_gradient(rule="window:1")["W"], rtol=1e-12)
    with pytest.raises(tv.InputError, match="detaches the state 'h'"):
        compute_gradient(lambda p, h, x: rnn_step(p, autograd.tracer.getval(h), x))


def test_closure_state_is_rejected():
    stored = [XS[0]]

    def stateful_step(p, _, x):
        h, loss = rnn_step(p, stored[0], x)
        stored[0] = tv.stop(h)
        return None, loss

    with pytest.raises(tv.InputError, match="keeps state outside"):
        compute_gradient(stateful_step, state=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step_function": None}, "step must be a function"),
        ({"params": {"n": np.arange(3)}}, "no trained numbers"),
        ({"data": (XS, XS[1:])}, "axis 0, with one length"),
        ({"data": ()}, "one length"),
        ({"data": (XS[:0],)}, "one length"),
        ({"time_axis": 2}, "axis 2, with one length"),
        ({"time_axis": (0, 0)}, "one for each item"),
        ({"data": np.broadcast_to(XS[0], (10**12, 3))}, "GB of memory"),
        (
            {"step_function": lambda p, h, x: (h, float(p["b"][0]))},
            "write step with autograd.numpy",
        ),
        ({"every": 0}, "every must be an integer"),
        ({"state": lambda p: p["h0"]}, "state raised KeyError"),
        ({"rule": "cut:c"}, "cut h"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(tv.InputError, match=message):
        compute_gradient(**arguments)


def test_consecutive_cases_get_consecutive_global_draws():
    with seed_global_generators(1):
        cases = [make_dropout_case(np.random) for _ in range(3)]
    masked = map(make_masked_case, np.random.RandomState(1).random((3, 7, 3)))
    expected = tv.measure(*masked, chunk=2).figures.noise
    assert tv.measure(*cases, chunk=2).figures.noise == pytest.approx(expected)


def test_comparison_summary_states_segment_length():
    def segment_step(p, h, xs):
        return rnn_step(p, h, xs.sum(axis=0))

    case = tv.unroll(segment_step, PARAMS, XS[0], XS, every=2)
    assert "of 2 steps" in str(tv.compare(case, "window:4"))


@pytest.mark.parametrize("every", [2, 3, 100])
def test_short_last_segment_is_measured(every):
    case = tv.unroll(
        lambda p, h, xs: rnn_step(p, h, xs.sum(axis=0)), PARAMS, XS[0], XS, every=every
    )
    assert tv.horizon(case).error(7) == tv.horizon(case, 7).error(7) == 0
    actual = tv.measure(case)
    assert actual.figures.curves.window[-1].length == 7
    assert actual.error == pytest.approx(tv.compare(case, f"chunk:{every}").error)
