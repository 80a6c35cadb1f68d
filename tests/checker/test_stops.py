"""`tv.stop` in a plain NumPy step, and a rule for each block."""

import numpy as np
import pytest
from zoo import Network
from zoo.spiking import make_feedback_network, make_spiking_network

import tbp_verify as tv


@pytest.mark.parametrize("make_arguments", [make_spiking_network, make_feedback_network])
def test_gradient_is_checked_against_step_with_stops(make_arguments):
    verdict = tv.assert_gradient(**make_arguments(0))
    assert verdict.resolution < 1e-5
    assert "stops" in verdict.reason
    flipped = tv.check(**make_arguments(0, sign=-1))
    assert (flipped.wrong, flipped.factor) == (("U", "W"), -1)


def test_surrogate_without_step_is_inconclusive():
    verdict = tv.check(**make_spiking_network(0) | {"step": None, "state": None})
    assert (verdict.status, verdict.signatures) == ("inconclusive", ("surrogate",))
    assert "tv.stop" in str(verdict)


def test_stops_combine_with_truncation():
    assert tv.check(**make_spiking_network(0, chunk_length=4), expect="chunk:4")
    assert tv.check(**make_spiking_network(0, chunk_length=4)).computes == "chunk:4"


def test_ignored_stops_are_identified():
    program = Network("rnn").make_program()

    def step(params, state, *data):
        return program.step(params, tv.stop(state), *data)

    assert program.check(step=step).signatures == ("stops-ignored",)
    assert program.check(step=step, fn=Network("rnn", rule="window:1").fn)


def make_mixed_fn(**rules):
    def fn(params, *data):
        loss, grads = Network().fn(params, *data)
        return loss, grads | {k: Network(rule=r).fn(params, *data)[1][k] for k, r in rules.items()}

    return fn


@pytest.mark.parametrize(
    "expect",
    [
        {"Wx": "window:2", "Wh": "window:2", "b": "cut:c"},
        {("Wx", "Wh"): "window:2", "b": "cut:c", "Wy": "tbp"},
        {"*": "cut:c", "W[xh]": "window:2"},
    ],
)
def test_each_block_is_checked_against_its_rule(expect):
    program = Network().make_program(expect=expect)
    verdict = program.check(fn=make_mixed_fn(Wx="window:2", Wh="window:2", b="cut:c"))
    assert (verdict.status, verdict.computes) == ("pass", None)
    assert [verdict.by_block[name] for name in ("Wh", "b")] == ["window:2", "cut:c"]
    verdict = program.check(fn=make_mixed_fn(Wx="window:2", Wh="window:3", b="cut:c"))
    assert (verdict.wrong, verdict.by_block) == (("Wh",), {"Wh": "window:3"})


def test_shifted_rule_matches_mean_of_windows():
    def make_shifted_fn(length):
        def fn(params, *data):
            windows = [Network(rule=f"window:{k + 1}").fn(params, *data) for k in range(length)]
            return windows[0][0], {k: np.mean([g[k] for _, g in windows], 0) for k in params}

        return fn

    program = Network().make_program(7, expect="shifted:3")
    assert program.check(fn=make_shifted_fn(3))
    assert program.check(fn=make_shifted_fn(4)).computes == "shifted:4"


@pytest.mark.parametrize(
    ("expect", "pattern"),
    [
        ("layerwise", "cut:A"),
        ("order:1", "cut:A"),
        ("detach:0.5", "tv.bias"),
        ("artbp:4", "tv.bias"),
        (lambda case, rng: None, "tv.assert_aligned"),
        ({"Whh": "tbp"}, "Whh.*Wx"),
    ],
)
def test_unsupported_rule_raises_input_error(expect, pattern):
    with pytest.raises(tv.InputError, match=pattern):
        Network().make_program(expect=expect).check()
