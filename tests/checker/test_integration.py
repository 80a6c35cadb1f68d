"""Supported forms of loss, state, data and weights, and use with Hypothesis and autograd."""

import autograd.numpy as anp
import numpy as np
import pytest
from autograd.extend import defvjp, primitive
from hypothesis import example, given, settings
from hypothesis import strategies as st
from zoo import Network
from zoo.kernels import Scan

import tbp_verify as tv
from tbp_verify.core import listeners


def test_tbp_rule_requires_h_and_c_state():
    with pytest.raises(tv.InputError, match="cut:h"):
        Network("gru", rule="window:1").make_program(expect="tbp").check()


def test_hypothesis_rejects_only_too_small_examples():
    rng, passed = np.random.default_rng(0), set()

    def check_lengths(random_from):
        @settings(deadline=None, database=None, derandomize=True)
        @given(st.integers(1, 3))
        @example(3)
        def check_example(steps):
            program = Network("rnn").make_program(steps)

            def fn(params, xs, ys):
                return program.fn(params, xs + rng.random() * (steps >= random_from), ys)

            tv.assert_gradient(fn, program.params, program.data)
            passed.add(steps)

        check_example()

    check_lengths(random_from=4)
    assert passed == {2, 3}
    with pytest.raises(AssertionError, match=r"INCONCLUSIVE.* random"):
        check_lengths(random_from=3)


def test_assert_gradient_notifies_listeners(monkeypatch):
    observations = []
    monkeypatch.setattr(listeners, "listeners", [observations.append])
    with pytest.raises(AssertionError):
        tv.assert_gradient(**Scan("mean over the batch").make_program(4)._asdict())
    (observation,) = observations
    assert (observation.subject, observation.status, observation.sizes) == (
        "fn vs full",
        "fail",
        {"steps": 4, "weights": 35},
    )
    assert observation.errors["B"] == pytest.approx(0.5, 1e-3)
    assert observation.errors["A"] < 1e-4


@pytest.mark.parametrize(
    "get_loss_weights",
    [
        lambda mask: 1 / np.minimum(3, len(mask) - np.arange(len(mask)) // 3 * 3),
        lambda mask: mask / mask.sum(),
        lambda mask: 0.5 * (np.arange(len(mask)) >= min(2, len(mask) - 1)),
    ],
    ids=["mean of each chunk", "mean of unmasked steps", "burn-in"],
)
def test_loss_may_be_weighted_sum_of_step_losses(get_loss_weights):
    program = Scan("state dropped between chunks").make_program(8, expect="chunk:4")
    mask = np.array([[1, 1, 0, 1, 1, 0, 1, 1.0]])

    def fn(params, xs, upstream, mask):
        return program.fn(params, xs, upstream * get_loss_weights(mask[0])[:, None])

    def step(params, state, x, upstream, _):
        return program.step(params, state, x, upstream)

    program = program._replace(data=(*program.data, mask))
    assert program.check(fn=fn, step=step)
    assert program.check(fn=fn, step=step, expect="window:4").computes == "chunk:4"


def test_state_may_be_tree_and_data_may_be_dict():
    program = Scan("state dropped between chunks").make_program(6, expect="chunk:4")

    def step(params, state, batch):
        count, history = state or (0, [0.0])
        h, loss = program.step(params, history[-1], batch["xs"], batch["upstream"])
        return (count + 1, [*history, h]), loss

    def fn(params, batch):
        return program.fn(params, batch["xs"], batch["upstream"])

    data = (dict(zip(("xs", "upstream"), program.data, strict=True)),)
    assert program.check(fn=fn, data=data, step=step, state=None)


@pytest.mark.parametrize(("convert", "convention"), [(np.asarray, "PyTorch"), (np.conj, "JAX")])
def test_complex_convention_is_detected_and_must_be_consistent(convert, convention):
    def fn(p, xs, convert_b=convert):
        lags = np.arange(len(xs))[::-1, None]
        h = (p["a"] ** lags * xs).sum(0)
        cotangent, derivative = 2 * p["b"] * h, (lags * p["a"] ** (lags - 1.0) * xs).sum(0)
        grads = {
            "a": convert(cotangent * np.conj(p["b"] * derivative)),
            "b": convert_b(cotangent * np.conj(h)),
        }
        return np.sum(np.abs(p["b"] * h) ** 2), grads

    params = {"a": np.array([0.5 + 0.3j, -0.2j]), "b": np.array([1 - 1j, 0.5j])}
    data = (np.random.default_rng(0).normal(size=(5, 2)),)
    assert convention in str(tv.assert_gradient(fn, params, data))
    mixed = tv.check(lambda p, xs: fn(p, xs, lambda g: np.conj(convert(g))), params, data)
    assert mixed.signatures == ("conjugated",)


@pytest.mark.parametrize(("padding", "status"), [(0.0, "pass"), (0.1, "fail")])
def test_only_zero_row_counts_as_padding(padding, status):
    def fn(table, tokens):
        total = table[tokens].sum(0)
        counts = np.bincount(tokens, minlength=4) * [0, 1, 1, 1]
        return np.sin(total).sum(), np.outer(counts, np.cos(total))

    table = np.random.default_rng(0).normal(size=(4, 3))
    table[0] = padding
    assert tv.check(fn, table, (np.array([1, 0, 3, 2, 0]),)).status == status


def test_gradcheck_supports_autograd():
    z = np.array([0.3 + 0.2j, -1j])
    assert tv.gradcheck(lambda x, z: (anp.tanh(x), anp.exp(z) * x[0]), (np.ones(3), z), order=2)
    halved = primitive(np.sin)
    defvjp(halved, lambda _, x: lambda upstream: upstream * np.cos(x) / 2)
    assert tv.gradcheck(halved, np.ones(3)).factor == 0.5
