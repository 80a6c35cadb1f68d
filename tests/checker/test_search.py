"""The search: the reach and the resolution of a pass, dtypes, the time axis and lengths."""

import re

import ml_dtypes
import numpy as np
import pytest
from zoo import Network
from zoo.cells import compute_sigmoid
from zoo.kernels import Attention, Scan

import tbp_verify as tv

WITHOUT_STEP = {"step": None, "state": None}


def make_leaky_integrator(get_decay, get_decay_derivative, window=np.inf):
    """Return h[t] = a h[t-1] + w x[t] with a final loss, truncated after `window` steps."""

    def fn(p, xs):
        lags = np.arange(len(xs))[::-1, None]
        decay = get_decay(p["a"])
        h = (decay**lags * xs).sum(0)
        terms = np.where(lags < window, decay**lags * xs, 0)
        cotangent = np.cos(p["w"] * h)
        d_decay = (terms * lags / decay).sum(0) * p["w"] * get_decay_derivative(p["a"])
        return np.sin(p["w"] * h).sum(), {"a": cotangent * d_decay, "w": cotangent * terms.sum(0)}

    xs = np.random.default_rng(0).normal(size=(200, 3))
    return fn, {"a": np.full(3, 0.3), "w": np.ones(3)}, (xs,)


@pytest.mark.parametrize(
    "decay",
    [
        (lambda a: a, np.ones_like),
        (compute_sigmoid, lambda a: compute_sigmoid(a) * compute_sigmoid(-a)),
        (lambda a: np.exp(-np.exp(a)), lambda a: -np.exp(a - np.exp(a))),
    ],
    ids=["direct", "gate", "log rate"],
)
def test_search_finds_weights_with_full_length_memory(decay):
    verdict = tv.check(*make_leaky_integrator(*decay))
    assert (verdict.status, verdict.computes, verdict.reach) == ("pass", "full", 199)
    assert tv.check(*make_leaky_integrator(*decay, window=190)).status == "fail"


def test_reach_is_shorter_than_passing_window():
    short_memory = (
        lambda a: compute_sigmoid(a) / 2,
        lambda a: compute_sigmoid(a) * compute_sigmoid(-a) / 2,
    )
    verdict = tv.check(*make_leaky_integrator(*short_memory, window=60))
    assert (verdict.status, verdict.computes) == ("pass", "full")
    assert f"{verdict.reach} steps" in verdict.reason
    assert 2 < verdict.reach < 60
    assert tv.check(*make_leaky_integrator(*short_memory, window=verdict.reach)).status == "fail"


def test_long_lstm_chunks_are_identified():
    program = Network(rule="chunk:64", tokens=True).make_program(70, expect="full")
    assert program.check().computes == "chunk:64"


def test_memoryless_code_has_zero_reach():
    xs = np.random.default_rng(0).normal(size=(5, 3))
    verdict = tv.check(lambda w, xs: (np.sin(xs @ w).sum(), np.cos(xs @ w) @ xs), np.ones(3), (xs,))
    assert (verdict.status, verdict.reach) == ("pass", 0)


def make_sum_of_squares(dtype, accumulator=None):
    """Return the sum of squares of w x[t], whose gradient is summed in dtype `accumulator`."""

    def fn(w, xs):
        products = w.astype(float) * xs.astype(float)
        total = np.zeros(w.shape, accumulator or w.dtype)
        for term in products * xs.astype(float):
            total += term.astype(total.dtype)
        return np.sum(products**2) / 2, total.astype(w.dtype)

    return fn, np.ones(2, dtype), (np.random.default_rng(0).uniform(1, 2, (700, 2)).astype(dtype),)


def test_bfloat16_accumulator_fails_with_precision_signature():
    verdict = tv.check(*make_sum_of_squares(ml_dtypes.bfloat16), fresh=False, multiple_of=350)
    assert (verdict.status, verdict.signatures) == ("fail", ("precision",))
    assert tv.check(
        *make_sum_of_squares(ml_dtypes.bfloat16, np.float32), fresh=False, multiple_of=350
    )


def test_float64_is_reported_only_if_code_ran_in_float64():
    program = Network("rnn").make_program(3)
    params = {name: block.astype(np.float32) for name, block in program.params.items()}

    def round_to_float32(params, *data):
        rounded = {name: block.astype(np.float32) for name, block in params.items()}
        return program.fn(rounded, *data)

    assert "float64" in str(program.check(params=params, **WITHOUT_STEP))
    verdict = program.check(fn=round_to_float32, params=params, resolution=1e-2, **WITHOUT_STEP)
    assert (verdict.status, "float64" in str(verdict)) == ("pass", False)


@pytest.mark.parametrize("kernel", [Scan, Attention])
def test_correct_kernels_pass(kernel):
    assert kernel().make_program(8).check(multiple_of=4).reach == 7


def test_batch_first_time_axis_is_detected():
    verdict = Scan("state dropped between chunks").make_program().check(time_axis=0)
    assert (verdict.computes, verdict.first_failing, verdict.steps) == ("chunk:4", 5, 12)
    assert "time_axis=1" in str(verdict)


def test_tested_lengths_are_multiples_of_multiple_of():
    program, lengths = Scan("state dropped between chunks").make_program(16), set()

    def fn(params, xs, upstream):
        lengths.add(xs.shape[1])
        return program.fn(params, xs, upstream)

    verdict = program.check(fn=fn, multiple_of=4)
    assert (verdict.computes, verdict.first_failing, lengths) == ("chunk:4", 8, {4, 8, 12, 16})


def test_pass_rounds_bound_up_and_lists_zero_blocks():
    verdict = Network("rnn").make_program(3, std=0).check(**WITHOUT_STEP)
    assert float(re.search(r"An error of (\S+)", str(verdict))[1]) >= verdict.resolution
    assert "Wx, Wh, Wy and b" in str(verdict)
