"""Correct code passes, or is inconclusive if the evidence is insufficient."""

import numpy as np
import pytest
from zoo import Network, sample_correct_program
from zoo.styles import make_character_rnn, make_flat_vector_rnn, make_two_layer_rnn

import tbp_verify as tv

WITHOUT_STEP = {"step": None, "state": None}


@pytest.mark.parametrize("seed", range(16))
def test_random_correct_programs_pass(seed):
    program = sample_correct_program(seed)
    assert tv.assert_gradient(**program._asdict(), seed=seed).computes == program.expect


@pytest.mark.parametrize(
    "arguments",
    [
        make_flat_vector_rnn(0, 60, activation="relu"),
        make_flat_vector_rnn(0, 60, activation="linear"),
        make_flat_vector_rnn(0, dtype=np.float32),
        make_two_layer_rnn(0, 4, stopped=lambda t, name: name == "h1") | {"expect": "cut:h1"},
        make_two_layer_rnn(0, 4, stopped=lambda t, name: t == 2) | {"expect": "chunk:2"},
        Network("relu").make_program(std=0)._asdict(),
        Network("rnn", hidden=16).make_program(30, std=1)._asdict(),
        Network("rnn", scale=1e-200).make_program()._asdict(),
    ],
    ids=["relu", "linear", "float32", "cut", "learned state", "on a kink", "chaotic", "tiny"],
)
def test_coding_styles_pass(arguments):
    assert tv.assert_gradient(**arguments).resolution <= 1e-4


def test_clipping_at_fresh_weights_passes_and_is_reported():
    verdict = tv.assert_gradient(**make_character_rnn(0))
    assert verdict.signatures == ("clipping",)
    assert "±5" in str(verdict)


def test_forward_traces_compute_tbp():
    case = tv.Recipe("tbp-lstm", steps=6, hidden=3).case()

    def step(p, state, x, target):
        def compute_preactivation(name):
            return state["h"] @ p[f"{name}.h"].T + x @ p[f"{name}.x"].T + p[f"{name}.bias"]

        i, f, o = (
            1 / (1 + np.exp(-compute_preactivation(name))) for name in ("input", "forget", "output")
        )
        c = f * state["c"] + i * np.tanh(compute_preactivation("cell"))
        y = 1 / (1 + np.exp(-(o * c) @ p["readout.h"].T - p["readout.bias"]))
        return {"h": o * c, "c": c}, 0.5 * np.sum((target - y) ** 2)

    def fn(params, inputs, targets):
        state, loss, traces = case.state, 0.0, tv.Traces(params)
        for x, target in zip(inputs, targets, strict=True):
            traces.step(x, target)
            state, step_loss = step(params, state, x, target)
            loss += step_loss
        return loss, traces.gradient

    arguments = fn, dict(case.params), (case.inputs, case.targets)
    tv.assert_gradient(*arguments, "tbp", step, dict(case.state))
    assert tv.check(*arguments, "full", step, dict(case.state)).computes == "cut:h"


def assert_inconclusive(verdict, keyword, signature=None):
    assert (verdict.status, bool(verdict), verdict.computes) == ("inconclusive", False, None)
    assert verdict.signatures == ((signature,) if signature else ())
    assert keyword in verdict.reason
    assert "Remedy: " in str(verdict)


@pytest.mark.parametrize(("rule", "steps"), [("window:4", 4), ("chunk:8", 5), ("cut:h", 1)])
def test_sequence_shorter_than_truncation_is_inconclusive(rule, steps):
    assert_inconclusive(
        Network("rnn", rule=rule).make_program(steps).check(), f"T={steps}", "too-small"
    )


def test_unmeasurable_truncation_is_inconclusive():
    program = Network("rnn", rule="window:5").make_program(6, std=1e-3)
    assert_inconclusive(program.check(fresh=False), "window:5")


def test_zero_gradient_block_is_inconclusive():
    assert_inconclusive(Network("rnn").make_program(1).check(), "Wh", "too-small")


def test_loss_independent_of_params_is_inconclusive():
    program = Network("rnn").make_program(3)
    verdict = program.check(fn=lambda _, *data: program.fn(program.params, *data), **WITHOUT_STEP)
    assert_inconclusive(verdict, "does not move")


@pytest.mark.parametrize("sample_uniform", [np.random.default_rng(0).random, np.random.rand])
def test_unseeded_dropout_is_inconclusive(sample_uniform):
    program = Network("rnn").make_program()

    def fn(params, xs, ys):
        return program.fn(params, xs * [[[sample_uniform() > 0.3]] for _ in xs], ys)

    assert_inconclusive(program.check(fn=fn), "dropout", "random")


def test_large_loss_offset_requires_coarser_resolution():
    arguments = make_flat_vector_rnn(0, 3, units=4)

    def fn(*args):
        loss, grads = arguments["fn"](*args)
        return loss + 1e12, grads

    assert_inconclusive(tv.check(**arguments | {"fn": fn}), "noise", "noise")
    assert tv.check(**arguments | {"fn": fn}, resolution=0.05)


def test_internal_half_precision_is_inconclusive():
    arguments = make_flat_vector_rnn(0, 3, units=4)

    def fn(theta, xs):
        loss, grads = arguments["fn"](theta.astype(np.float16).astype(float), xs)
        return loss + theta @ theta, grads + 2 * theta

    assert_inconclusive(tv.check(**arguments | {"fn": fn}), "noise", "noise")


def test_internal_clip_requires_fresh_false():
    arguments = make_character_rnn(0, 8, inner_clip=1.0)
    assert_inconclusive(tv.check(**arguments), "abruptly")
    assert tv.check(**arguments, fresh=False)


def test_epsilon_guard_is_inconclusive():
    assert_inconclusive(tv.check(**make_character_rnn(0, 8, guard=1e-8)), "guard")


def test_constrained_parameters_require_fresh_false():
    def fn(variances, xs):
        sum_of_squares = np.sum(xs**2)
        return np.sum(np.log(variances) + sum_of_squares / variances), (
            1 - sum_of_squares / variances
        ) / variances

    arguments = fn, np.full(40, 0.5), (np.arange(1.0, 4.0),)
    assert_inconclusive(tv.check(*arguments), "unusable")
    assert tv.check(*arguments, fresh=False)


def test_mismatched_step_is_inconclusive():
    program = Network(rule="tbp").make_program()

    def step_without_bias(params, *rest):
        return program.step(params | {"b": 0}, *rest)

    assert_inconclusive(program.check(step=step_without_bias), "does not reproduce")
