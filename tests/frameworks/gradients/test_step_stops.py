"""A step that detaches its whole state is measured as it stands, and other stops are listed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import snntorch
import torch
from torch import nn

import tbp_verify as tv

INPUTS = np.random.default_rng(0).normal(size=(12, 2, 3))


def keep_state(state, index=None):
    return state


def detach_state(state, index=None):
    return tuple(tensor.detach() for tensor in state)


def copy_without_grad(state, index=None):
    with torch.no_grad():
        state = tuple(tensor.clone() for tensor in state)
    return detach_state(state)


def detach_every_fourth(state, index):
    return detach_state(state) if index % 4 == 0 else state


def make_torch_case(before=keep_state, after=keep_state, stop_target=keep_state):
    def step(cell, state, x, index):
        state = cell(x, before(state, index))
        (target,) = stop_target(state[1:])
        return after(state, index), (state[0] - 2 * target).square().sum()

    torch.manual_seed(0)
    state = torch.zeros(2, 2, 4).double().unbind()
    return tv.unroll(step, nn.LSTMCell(3, 4).double(), state, (torch.tensor(INPUTS), range(12)))


def assert_same_gradients(actual_case, expected_case):
    for rule in ("full", "chunk:4", "window:5"):
        actual, expected = tv.gradient(actual_case, rule), tv.gradient(expected_case, rule)
        for name, block in expected.items():
            np.testing.assert_allclose(actual[name], block, rtol=1e-10, atol=1e-14)
    actual, expected = (
        tv.attribute(case, "chunk:4").by_step for case in (actual_case, expected_case)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def compute_full_error(case, opened_case):
    actual, expected = (
        np.concatenate(list(tv.gradient(each).values()), None) for each in (case, opened_case)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize("stop", [detach_state, copy_without_grad, detach_every_fourth])
def test_torch_whole_state_stop_is_opened(position, stop):
    assert_same_gradients(make_torch_case(**{position: stop}), make_torch_case())


def test_torch_target_stays_closed_though_it_shares_helper():
    case = make_torch_case(after=detach_state, stop_target=detach_state)
    assert_same_gradients(case, make_torch_case(stop_target=detach_state))
    truncation, target = tv.measure(case, chunk=4).figures.stops
    assert (truncation.is_truncation, target.is_truncation) == (True, False)
    assert target.error == pytest.approx(compute_full_error(case, make_torch_case()))
    assert "tensor.detach()" in target.locations[0].source


def test_torch_stops_in_series_are_listed_together():
    case = make_torch_case(stop_target=copy_without_grad)
    (stop,) = tv.measure(case, chunk=4).figures.stops
    assert {location.operation for location in stop.locations} == {"no_grad", "detach"}
    assert stop.error == pytest.approx(compute_full_error(case, make_torch_case()))


def test_state_detached_at_two_independent_lines_is_rejected():
    def step(layer, h, x):
        gate = h.detach().sigmoid()
        h = layer(x) + gate * h.detach()
        return h, h.sum()

    with pytest.raises(tv.InputError, match="unambiguously"):
        tv.unroll(step, nn.Linear(3, 4), torch.zeros(2, 4), torch.randn(6, 2, 3))


def test_snntorch_reset_is_located_in_library():
    def step(model, voltage, x):
        spikes, voltage = model[1](model[0](x), voltage)
        return voltage, (spikes - 1).square().sum()

    model = nn.Sequential(nn.Linear(3, 8), snntorch.Leaky(beta=0.9))
    result = tv.measure(tv.unroll(step, model, torch.zeros(2, 8), torch.rand(12, 2, 3)), chunk=4)
    (stop,) = result.figures.stops
    assert ("snntorch" in stop.locations[0].path, stop.error > 0.1) == (True, True)
    assert str(stop.locations[0]) in str(result)


def stop_tree(tree):
    return jax.tree.map(jax.lax.stop_gradient, tree)


def make_jax_case(stop_state=keep_state, stop_target=keep_state):
    @jax.jit
    def step(weight, h, xs):
        def run_cell(h, x):
            h = jnp.tanh(h @ weight + x)
            return h, jnp.sum((jax.nn.softmax(h) - stop_target(h)) ** 2)

        h, losses = jax.lax.scan(run_cell, stop_state(h), xs)
        return h, losses.sum()

    return tv.unroll(step, 0.8 * jnp.eye(3), jnp.zeros((2, 3)), (INPUTS,), every=1)


def test_jax_state_stop_is_opened_and_target_is_listed():
    with jax.enable_x64(True):
        case = make_jax_case(stop_tree, stop_tree)
        assert_same_gradients(case, make_jax_case(stop_target=stop_tree))
        truncation, target = tv.measure(case, chunk=4).figures.stops
        assert target.error == pytest.approx(compute_full_error(case, make_jax_case()))
        assert tv.measure(make_jax_case(), chunk=4).figures.stops == []
    assert (truncation.is_truncation, target.is_truncation) == (True, False)
    assert "jax.lax.stop_gradient" in target.locations[0].source


@pytest.mark.parametrize(("xp", "stop"), [(torch, torch.detach), (jnp, jax.lax.stop_gradient)])
def test_target_on_same_line_as_state_stays_closed(xp, stop):
    def step(weight, h, x):
        h = xp.tanh(h @ weight + x)
        return stop(h), ((h - 2 * stop(h * h)) ** 2).sum()

    def attached_step(weight, h, x):
        h = xp.tanh(h @ weight + x)
        return h, ((h - 2 * stop(h * h)) ** 2).sum()

    with jax.enable_x64(True):
        arguments = [xp.asarray(each) for each in (0.8 * np.eye(3), INPUTS[0], INPUTS)]
        assert_same_gradients(tv.unroll(step, *arguments), tv.unroll(attached_step, *arguments))
