"""The arguments of `check`: valid forms, validation, and the absence of side effects."""

import random
import subprocess
import sys
import traceback
from collections import OrderedDict, namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from zoo import Network

import tbp_verify as tv

XS = (np.array([0.3, -1.2, 0.8]),)
Pair = namedtuple("Pair", ["w", "v"])
Record = make_dataclass("Record", ["w", "v"])


def compute_sine_loss(params, xs):
    phases = np.outer(xs, params["w"])
    return np.sin(phases).sum(), {"w": xs @ np.cos(phases)}


SINE_ARGUMENTS = {"fn": compute_sine_loss, "params": {"w": np.array([0.5, 2.0])}, "data": XS}


@pytest.mark.parametrize(
    ("pack", "unpack", "name"),
    [
        (lambda w, v: (w, v), tuple, "1"),
        (Pair, tuple, "v"),
        (Record, lambda p: (p.w, p.v), "v"),
        (lambda w, v: OrderedDict(a=w, b=[None, v]), lambda p: (p["a"], p["b"][1]), "b.1"),
    ],
)
def test_blocks_are_named_by_tree_path(pack, unpack, name):
    def fn(params, xs):
        w, v = unpack(params)
        loss, grads = compute_sine_loss({"w": w}, xs)
        return v * loss, pack(v * grads["w"], 3 * loss)

    assert tv.check(fn, pack(np.ones(2), 0.7), XS).wrong == (name,)


def test_check_preserves_params_and_random_state():
    model = {"w": np.array([0.5, 2.0])}

    def fn(params, xs):
        np.random.seed(1)  # noqa: NPY002
        random.random()
        model["w"][:] = params["w"]
        return compute_sine_loss(model, xs)

    def get_random_states():
        return random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002

    before = get_random_states()
    assert tv.check(fn, model, XS)
    assert get_random_states() == before
    assert model["w"].tolist() == [0.5, 2.0]


def test_parameter_mutation_fails_and_preserves_params():
    def fn(params, xs):
        loss, grads = compute_sine_loss(params, xs)
        params["w"] -= 0.1 * grads["w"]
        return loss, grads

    verdict = tv.check(**SINE_ARGUMENTS | {"fn": fn})
    assert (verdict.wrong, verdict.signatures) == (("w",), ("mutation",))
    assert SINE_ARGUMENTS["params"]["w"].tolist() == [0.5, 2.0]


def test_step_may_mutate_state():
    program = Network(rule="window:2").make_program(4)

    def step(params, state, *data):
        new, loss = program.step(params, state, *data)
        for name in state:
            state[name][:] = new[name]
        return state, loss

    assert program.check(step=step)
    assert not program.state["h"].any()


def test_verdict_is_deterministic_given_seed():
    program = Network("rnn", fault="derivative missing").make_program(2)
    assert program.check(seed=5) == program.check(seed=5) != program.check(seed=6)


def identity_step(params, state, x):
    return state, 0.0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"expect": "chunk:2"}, "expect=chunk:2 requires step"),
        ({"state": {"h": 0}}, "state requires step"),
        ({"step": 1}, "step=1"),
        ({"expect": "chunk"}, "malformed rule"),
        ({"expect": "snap1", "step": identity_step, "state": {"h": 0}}, "inside of the cell"),
        ({"expect": "tbp", "step": identity_step, "state": {"h": 0.0}}, "gates.*cut:h"),
        (
            {"expect": "cut:h", "step": identity_step, "state": {"s": 0.0}},
            "'h' does not link.* cut s",
        ),
        ({"step": lambda *_: 1.0, "state": {"h": 0}}, r"step must return \(state, loss\)"),
        ({"fn": None}, "fn must be a function"),
        ({"fn": lambda *_: 1.0}, r"must return \(loss, grads\).* a float"),
        ({"fn": lambda p, xs: (xs, p)}, "one real number.* shape"),
        ({"fn": lambda *_: (1.0, {})}, "missing w"),
        ({"fn": lambda p, _: (1.0, p | {"u": 1.0})}, "extra u"),
        ({"fn": lambda *_: (1.0, {"w": np.ones((2, 1))})}, r"shape \(2, 1\).* shape \(2,\)"),
        ({"fn": lambda *_: (1.0, {"w": "no"})}, "gradient for 'w' is a str"),
        ({"params": {}}, "holds no trained numbers"),
        ({"params": {"w": np.arange(2)}}, "array of floats"),
        ({"params": {"w": np.array([np.nan])}}, "NaN"),
        ({"params": {"a.b": 1.0, "a": {"b": 1.0}}}, "share the name"),
        ({"data": ()}, "time on axis 0"),
        ({"data": (np.ones(0),)}, "T >= 1"),
        ({"data": (np.ones(3), np.ones(4))}, "one length"),
        ({"data": (np.ones(3), object())}, "no time axis"),
        ({"seed": -1}, "seed"),
        ({"resolution": np.nan}, "resolution=nan"),
    ],
)
def test_invalid_argument_raises_input_error(overrides, message):
    with pytest.raises(tv.InputError, match=message):
        tv.check(**SINE_ARGUMENTS | overrides)


def test_user_exception_is_chained_with_traceback():
    def raise_key_error(params, xs):
        return params["typo"]

    with pytest.raises(tv.InputError, match="fn raised KeyError: 'typo'") as raised:
        tv.check(**SINE_ARGUMENTS | {"fn": raise_key_error})
    assert traceback.extract_tb(raised.value.__cause__.__traceback__)[-1].name == "raise_key_error"


def test_rejected_prefixes_are_skipped_and_reported():
    def fn(params, xs):
        assert len(xs) == 3, "three steps"
        return compute_sine_loss(params, xs)

    message = str(tv.assert_gradient(**SINE_ARGUMENTS | {"fn": fn}))
    assert "AssertionError" in message
    assert "multiple_of" in message


def test_control_characters_in_names_are_escaped():
    name = "w\x1b[2J\n"
    verdict = tv.check(lambda p, xs: (p[name] ** 2, {name: 1.0}), {name: 1.0}, XS)
    assert verdict.wrong == (name,)
    assert r"w\x1b[2J\n" in str(verdict)
    assert str(verdict).replace("\n  ", "").isprintable()


def test_assert_gradient_raises_if_inconclusive():
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        tv.assert_gradient(**Network("rnn").make_program(1)._asdict())


def test_hypothesis_shrinks_to_minimal_failure():
    examples = []

    @settings(deadline=None, database=None, derandomize=True, phases=[Phase.generate, Phase.shrink])
    @given(hidden=st.integers(1, 4), steps=st.integers(1, 4))
    def check_example(hidden, steps):
        examples.append((hidden, steps))
        program = Network("rnn", fault="transposed", hidden=hidden).make_program(steps)
        tv.assert_gradient(program.fn, program.params, program.data)

    with pytest.raises(AssertionError, match="FAIL"):
        check_example()
    assert examples[-1] == (2, 2)


def test_check_imports_no_framework():
    code = (
        "import sys, tbp_verify as tv;"
        "assert tv.check(lambda w, xs: (w * w, 2 * w), 1.0, ([0],));"
        "assert not {'torch', 'jax', 'autograd', 'hypothesis'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
