"""Properties written with the public assertions, so that `--tbp-report` includes them."""

import autograd.numpy as anp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tbp_verify as tv
from tbp_verify import strategies

from .support import few_examples, small_cases, typical_cases


def compute_trace_gradient(case, rng):
    return tv.trace_gradient(case)


@given(strategies.cases(model="tbp-lstm"))
def test_trace_gradient_equals_tbp(case):
    tv.assert_aligned(case, compute_trace_gradient, against="tbp")


def average_window_gradients(case, rng):
    windows = [tv.gradient(case, f"window:{length}") for length in range(1, 5)]
    return {name: np.mean([gradient[name] for gradient in windows], axis=0) for name in case.params}


@given(small_cases())
def test_shifted_equals_mean_of_windows(case):
    tv.assert_aligned(case, average_window_gradients, against="shifted:4")


@given(typical_cases(model="rnn", steps=st.integers(8, 40), gain=st.floats(0.05, 0.25)))
def test_short_window_is_accurate_at_low_gain(case):
    tv.assert_aligned(case, "window:6", error=0.05, cosine=0.99)


def run_rnn_step(p, state, x, target):
    h = anp.tanh(p["h.h"] @ state["h"] + p["h.x"] @ x + p["h.bias"])
    return {"h": h}, anp.sum((p["readout.h"] @ h + p["readout.bias"] - target) ** 2) / 2


def rnn_recipes():
    return strategies.recipes(
        model="rnn",
        steps=st.integers(4, 8),
        hidden=st.integers(1, 4),
        gain=st.floats(0.5, 1.5),
        input_scale=1.0,
        bias_scale=0.1,
        sequence="random",
        loss="squared",
    )


def get_step_arguments(recipe):
    """Return the parameters, the initial state and the data of the recipe's first sequence."""
    case = recipe.case()
    return case.params, {"h": np.zeros(recipe.hidden)}, (case.inputs[:, 0], case.targets[:, 0])


for_each_rule = pytest.mark.parametrize("rule", ["full", "window:2", "chunk:3"])


@for_each_rule
@few_examples
@given(rnn_recipes())
def test_engine_equals_autograd_on_unrolled_step(rule, recipe):
    def run_engine(case, rng):
        return tv.gradient(tv.Case("rnn", case.params, *case.data), rule)

    tv.assert_aligned(
        tv.unroll(run_rnn_step, *get_step_arguments(recipe)), run_engine, against=rule
    )


@for_each_rule
@few_examples
@given(rnn_recipes())
def test_engine_passes_assert_gradient(rule, recipe):
    params, start, data = get_step_arguments(recipe)

    def run_engine(p, xs, targets):
        state, loss = start, 0.0
        for pair in zip(xs, targets, strict=True):
            state, step_loss = run_rnn_step(p, state, *pair)
            loss += step_loss
        return loss, tv.gradient(tv.Case("rnn", p, xs, targets), rule)

    tv.assert_gradient(run_engine, params, data, rule, run_rnn_step, start)
