"""The PyTorch steps that `unroll` rejects, and similar ones that it accepts."""

import copy

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from frameworks.gradients.torch_loops import (
    assert_gradients_close,
    assert_matches_loop,
    compute_loop_gradient,
    detach_state,
    gru_step,
)
from torch import nn

import tbp_verify as tv
from tbp_verify.core import limits

pytestmark = pytest.mark.usefixtures("torch_float64")


def test_conditional_reset_is_accepted(xs):
    def run_step(cell, h, x, done):
        h = cell(x, None if done else h)
        return h, h.sum()

    assert_matches_loop(run_step, nn.GRUCell(3, 4), None, (xs, torch.arange(10) % 4 == 1))


class StatefulCell(nn.GRUCell):
    h = None

    def forward(self, x, store):
        h = super().forward(x, self.h)
        self.h = store(h)
        return h


@pytest.mark.parametrize(
    ("store", "read_output"),
    [
        (torch.clone, torch.clone),
        (torch.detach, torch.clone),
        pytest.param(torch.clone, lambda h: h - h.detach(), id="in the gradient alone"),
    ],
)
def test_module_state_is_rejected(xs, store, read_output):
    cell = StatefulCell(3, 4)
    with pytest.raises(tv.InputError, match=r"keeps state outside.*StatefulCell\.h"):
        tv.gradient(
            tv.unroll(lambda m, _, x: (None, read_output(m(x, store)).sum()), cell, None, (xs,))
        )
    assert cell.h is None


def make_lstm_case(before=lambda h, t: h, after=lambda h, t: h):
    def run_step(cell, state, x, t):
        h, c = cell(x, (before(state["h"], t), state["c"]))
        return {"h": after(h, t), "c": c}, h.square().sum()

    start = {"h": torch.zeros(2, 4), "c": torch.zeros(2, 4)}
    return tv.unroll(run_step, nn.LSTMCell(3, 4), start, (torch.randn(10, 2, 3), range(10)))


@pytest.mark.parametrize("position", ["before", "after"])
@pytest.mark.parametrize(
    "cut", [lambda h, t: h.detach(), lambda h, t: h.data if t == 6 else h], ids=["always", "once"]
)
def test_detached_state_is_rejected(position, cut):
    with pytest.raises(tv.InputError, match="detaches the state 'h'"):
        tv.gradient(make_lstm_case(**{position: cut}))


def test_stop_is_accepted():
    stopped = make_lstm_case(lambda h, t: tv.stop(h))
    plain = stopped.replace(step=make_lstm_case().step)
    assert_gradients_close(tv.gradient(stopped), tv.gradient(plain, "tbp"))


def test_detached_accumulator_is_accepted(xs):
    def run_step(cell, state, x):
        h, loss = gru_step(cell, state[0], x)
        return (h, state[1] + loss.detach(), x), loss

    assert_matches_loop(run_step, nn.GRUCell(3, 4), (None, torch.zeros(()), xs[0]), (xs,))


def clipping_step(cell, h, x):
    h = cell(x, h)
    h.register_hook(lambda cotangent: cotangent.clamp(-0.01, 0.01))
    return h, h.sum()


def clamping_step(cell, h, x):
    cell.weight_hh.data.clamp_(-0.1, 0.1)
    return gru_step(cell, h, x)


@pytest.mark.parametrize(
    ("run_step", "message"),
    [
        (clipping_step, "not linear"),
        (clamping_step, "changes the weights"),
        (lambda cell, h, x: cell(x, h), r"must return \(state, loss\)"),
        (lambda cell, h, x: (h := cell(x, h), h), "one real number"),
        (lambda cell, h, x: (h := cell(x, h), h.sum().item()), "no loss .* has a gradient"),
        (lambda cell, h, x: gru_step(cell, h, x.T), "at step 0, step raised RuntimeError"),
    ],
)
def test_invalid_step_is_rejected(xs, run_step, message):
    cell = nn.GRUCell(3, 4)
    before = copy.deepcopy(cell.state_dict())
    with pytest.raises(tv.InputError, match=message):
        tv.gradient(tv.unroll(run_step, cell, None, (xs,)))
    torch.testing.assert_close(cell.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["tbp", "snap1", "order:1", "layerwise", "detach:0.5"])
def test_gate_rule_error_suggests_cut(xs, rule):
    with pytest.raises(tv.InputError, match="cut:h"):
        tv.compare(tv.unroll(gru_step, nn.GRUCell(3, 4), None, (xs,)), rule)


class NumpyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h / 2

    @staticmethod
    def backward(ctx, cotangent):
        return torch.from_numpy(cotangent.detach().numpy() / 2)


def test_numpy_backward_supports_gradient_but_not_attribution(xs):
    def run_step(cell, h, x):
        return gru_step(cell, NumpyBackward.apply(h), x)

    cell, start = nn.GRUCell(3, 4), torch.zeros(2, 4)
    case = tv.unroll(run_step, cell, start, (xs,))
    assert_gradients_close(
        tv.gradient(case, "chunk:3"), compute_loop_gradient(run_step, cell, start, (xs,), 3)
    )
    with pytest.raises(tv.InputError, match="must differentiate the backward pass"):
        tv.attribute(case, "chunk:3")


def test_memory_overflow_is_rejected_early(monkeypatch):
    calls = []

    def run_step(scale, h, x):
        calls.append(x)
        h = torch.tanh(scale * h + x)
        return h, h.sum()

    monkeypatch.setattr(limits, "get_available_memory", lambda: 2e9)
    with pytest.raises(tv.InputError, match=r"GB of memory.*every="):
        tv.unroll(run_step, torch.ones(1), torch.zeros(10**6), (torch.ones(5000),))
    assert len(calls) < 100


def test_only_reentrant_checkpoint_is_rejected(xs):
    def run_step(cell, h, x, reentrant=False):
        h = torch.utils.checkpoint.checkpoint(cell, x, h, use_reentrant=reentrant)
        return h, h.square().sum()

    cell, start = nn.GRUCell(3, 4), torch.zeros(2, 4)
    assert_matches_loop(run_step, cell, start, (xs,))
    with pytest.raises(tv.InputError, match="pass use_reentrant=False"):
        tv.gradient(tv.unroll(lambda *arguments: run_step(*arguments, True), cell, start, (xs,)))


def test_invalid_state_and_params_are_rejected(xs):
    class Cache:
        def __init__(self):
            self.h = torch.zeros(2, 4)

    cell = nn.GRUCell(3, 4)
    with pytest.raises(tv.InputError, match="holds a Cache"):
        tv.unroll(gru_step, cell, Cache(), (xs,))
    with pytest.raises(tv.InputError, match="ModuleList"):
        tv.unroll(gru_step, (cell, cell), None, (xs,))
    with (
        pytest.raises(tv.InputError, match="nothing to truncate"),
        pytest.warns(match="never reads"),
    ):
        tv.measure(tv.unroll(lambda cell, h, x: gru_step(cell, None, x), cell, None, (xs,)))


def test_state_through_numpy_is_rejected(xs):
    def run_step(cell, h, x):
        h, loss = gru_step(cell, torch.as_tensor(h), x)
        return h.detach().numpy(), loss

    with pytest.raises(tv.InputError, match="converts the state 'h' to ndarray"):
        tv.unroll(run_step, nn.GRUCell(3, 4), np.zeros((2, 4)), (xs,))


def test_freed_initial_state_graph_is_rejected(xs):
    cell = nn.GRUCell(3, 4)
    first = cell(xs[0])
    case = tv.unroll(gru_step, cell, first, (xs,))
    first.sum().backward()
    with pytest.raises(tv.InputError, match="freed its graph"):
        tv.gradient(case)


def test_rule_with_different_draw_order_is_rejected():
    def forward(gru, h, xs):
        out, h = gru(nn.functional.dropout(xs, 0.2), h)
        return h, nn.functional.dropout(out, 0.2).square().sum()

    def compute_chunked_gradient(case, rng):
        h = None
        for segment in case.data[0].split(4):
            h, loss = forward(case.params, detach_state(h), segment)
            loss.backward()
        return {name: weight.grad for name, weight in case.params.named_parameters()}

    gru, data = nn.GRU(3, 4), (torch.randn(8, 2, 3),)
    by_step = tv.unroll(lambda gru, h, x: forward(gru, h, x[None]), gru, None, data)
    with pytest.raises(tv.InputError, match=r"another order.*every="):
        tv.compare(by_step, compute_chunked_gradient)
    assert (
        tv.compare(
            tv.unroll(forward, gru, None, data, every=4), compute_chunked_gradient, "chunk:4"
        ).error
        < 1e-12
    )
