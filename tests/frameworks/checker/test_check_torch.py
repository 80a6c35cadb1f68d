"""`check` on PyTorch code."""

import re

import pytest
import torch
from torch.func import functional_call

import tbp_verify as tv


def make_lstm_arguments(dtype=torch.float32, detached=lambda t, name: False, activation=torch.tanh):
    torch.manual_seed(0)
    cell = torch.nn.LSTMCell(2, 3, dtype=dtype)
    state = {name: torch.zeros(2, 3, dtype=dtype) for name in "hc"}

    def step(params, state, x, y):
        h, c = functional_call(cell, params, (x, (state["h"], state["c"])))
        return {"h": h, "c": c}, (activation(h) - y).square().mean()

    def fn(params, xs, ys):
        current, loss = {name: torch.zeros(2, 3, dtype=xs.dtype) for name in "hc"}, 0
        for t, (x, y) in enumerate(zip(xs, ys, strict=True)):
            current = {k: v.detach() if detached(t, k) else v for k, v in current.items()}
            current, step_loss = step(params, current, x, y)
            loss = loss + step_loss
        loss.backward()
        return loss, {name: tensor.grad for name, tensor in params.items()}

    data = torch.randn(7, 2, 2, dtype=dtype), torch.randn(7, 2, 3, dtype=dtype)
    params = dict(cell.named_parameters())
    return {"fn": fn, "params": params, "data": data, "step": step, "state": state}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_correct_code_passes_without_side_effects(dtype):
    arguments = make_lstm_arguments(dtype)
    before = {name: tensor.clone() for name, tensor in arguments["params"].items()}
    generator = torch.get_rng_state()
    assert tv.assert_gradient(**arguments).resolution < 1e-5
    for name, tensor in arguments["params"].items():
        assert torch.equal(tensor, before[name])
        assert tensor.grad is None
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("detached", "rule"),
    [(lambda t, name: t % 3 == 0, "chunk:3"), (lambda t, name: name == "h", "cut:h")],
)
def test_detach_passes_as_its_rule_and_is_identified(detached, rule):
    arguments = make_lstm_arguments(detached=detached)
    tv.assert_gradient(**arguments, expect=rule)
    assert tv.check(**arguments, expect="window:3").computes == rule


class WrongTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * (1 - ctx.saved_tensors[0] ** 2)


def test_wrong_custom_backward_fails():
    verdict = tv.check(**make_lstm_arguments(activation=WrongTanh.apply))
    assert (verdict.status, verdict.first_failing) == ("fail", 1)


def test_dropout_is_inconclusive_and_preserves_random_state():
    arguments = make_lstm_arguments(activation=torch.nn.Dropout())
    generator = torch.get_rng_state()
    assert tv.check(**arguments).signatures == ("random",)
    assert torch.equal(torch.get_rng_state(), generator)


def make_float32_gru_arguments(postprocess):
    torch.manual_seed(0)
    model = torch.nn.GRU(2, 3)

    def fn(params, xs):
        model.load_state_dict(params)
        model.zero_grad()
        loss = model(xs)[0].sin().sum()
        loss.backward()
        postprocess(model)
        return loss.item(), {name: tensor.grad for name, tensor in model.named_parameters()}

    return fn, model.state_dict(), (torch.randn(5, 2, 2),)


def test_float32_module_passes_and_keeps_weights():
    fn, params, data = make_float32_gru_arguments(lambda model: None)
    before = params["weight_hh_l0"].clone()
    assert "float64" not in str(tv.assert_gradient(fn, params, data))
    assert torch.equal(params["weight_hh_l0"], before)


def test_clip_grad_norm_is_identified():
    def clip_gradients(model):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)

    verdict = tv.check(*make_float32_gru_arguments(clip_gradients))
    assert verdict.signatures == ("clipping",)
    assert "norm 0.25" in str(verdict)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(5, 3, padding_idx=0)
        self.lstm, self.head = torch.nn.LSTM(3, 3), torch.nn.Linear(3, 5)
        self.unused = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.normal_(self.embedding.weight)
        self.lstm.bias_hh_l0.requires_grad_(False)


def tagger_step(model, hidden, token, target):
    out, hidden = model.lstm(model.embedding(token[None]), hidden)
    return hidden, torch.nn.functional.cross_entropy(model.head(out[0]), target)


def make_tagger_arguments(detached):
    def fn(model, tokens, targets):
        hidden, loss = None, 0
        for t, data in enumerate(zip(tokens.T, targets.T, strict=True)):
            hidden = detached(*hidden) if t and t % 3 == 0 else hidden
            hidden, step_loss = tagger_step(model, hidden, *data)
            loss = loss + step_loss
        loss.backward()
        return loss, {name: tensor.grad for name, tensor in model.named_parameters()}

    torch.manual_seed(0)
    data = tuple(torch.randint(5, (2, 2, 8)))
    return {"fn": fn, "params": Tagger(), "data": data, "step": tagger_step, "time_axis": 1}


def test_module_and_none_state_match_unroll():
    arguments = make_tagger_arguments(lambda h, c: (h.detach(), c.detach()))
    model = arguments["params"]
    before = {name: (p.data_ptr(), p.clone()) for name, p in model.named_parameters()}
    verdict = tv.assert_gradient(**arguments, expect="chunk:3")
    assert "frozen: lstm.bias_hh_l0" in str(verdict)
    assert "padding row: embedding.weight[0]" in str(verdict)
    assert "unused.weight" in str(verdict)
    assert "unused.weight" not in verdict.right
    for name, tensor in model.named_parameters():
        assert (tensor.data_ptr(), tensor.grad) == (before[name][0], None)
        assert torch.equal(tensor, before[name][1])
    case = tv.unroll(tagger_step, model, None, arguments["data"], time_axis=1)
    assert list(tv.gradient(case, "chunk:3")) == list(verdict.by_block)


def test_partial_detach_is_identified():
    verdict = tv.check(**make_tagger_arguments(lambda h, c: (h.detach(), c)), expect="chunk:3")
    assert verdict.signatures == ("partial-detach",)
    assert re.search(r"detaches state\[0\] .* 3 .* state\[1\]", str(verdict))


def make_decay_scan(dtype, accumulator, decay=0.9, steps=64, backward_decay=None):
    """Return h[t] = a h[t-1] + w x[t], whose backward pass uses dtype `accumulator`."""

    def fn(p, xs):
        compute_dtype = torch.promote_types(xs.dtype, torch.float32)
        a, w = (p[name].to(compute_dtype) for name in "aw")
        hs = [torch.zeros_like(a)]
        for x in xs:
            hs.append(a * hs[-1] + w * x)
        backward_dtype = accumulator or xs.dtype
        dh, da, dw = torch.zeros(3, len(a), dtype=backward_dtype)
        for t in reversed(range(len(xs))):
            dh = ((a if backward_decay is None else backward_decay) * dh + 2 * hs[t + 1]).to(
                backward_dtype
            )
            da, dw = (da + dh * hs[t]).to(backward_dtype), (dw + dh * xs[t]).to(backward_dtype)
        return torch.stack(hs).square().sum(), {"a": da.to(xs.dtype), "w": dw.to(xs.dtype)}

    torch.manual_seed(0)
    params = {"a": torch.full((4,), decay, dtype=dtype), "w": torch.ones(4, dtype=dtype)}
    return fn, params, (torch.rand(steps, 4).to(dtype),)


def test_bfloat16_accumulator_fails():
    verdict = tv.check(
        *make_decay_scan(torch.bfloat16, None, steps=1024), fresh=False, multiple_of=512
    )
    assert (verdict.status, verdict.signatures) == ("fail", ("precision",))
    assert min(verdict.errors.values()) > 0.2
    assert tv.check(
        *make_decay_scan(torch.bfloat16, torch.float32, steps=1024), fresh=False, multiple_of=512
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [
        (torch.float64, torch.float32),
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_cast_in_backward_pass_passes(dtype, accumulator, seed):
    tv.assert_gradient(*make_decay_scan(dtype, accumulator, steps=8), seed=seed)


@pytest.mark.parametrize("resolution", [None, 0.1])
def test_missing_bfloat16_decay_is_not_clipping(resolution):
    fn, *arguments = make_decay_scan(
        torch.bfloat16, torch.float32, decay=0.5, steps=16, backward_decay=1.0
    )

    def require_bfloat16(params, xs):
        assert xs.dtype == torch.bfloat16
        return fn(params, xs)

    for function in (fn, require_bfloat16):
        verdict = tv.check(function, *arguments, resolution=resolution)
        assert verdict.status == "fail"
        assert "clipping" not in verdict.signatures


def test_autocast_passes():
    def fn(model, xs):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(xs).float().cumsum(0).sin().sum()
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    torch.manual_seed(0)
    verdict = tv.assert_gradient(fn, torch.nn.Linear(3, 4), (torch.randn(6, 3),))
    assert "bfloat16" in str(verdict)


def test_non_cpu_default_device_passes():
    def fn(model, xs):
        loss = model(xs)[0].sum()
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    model, xs = torch.nn.GRU(3, 2), torch.randn(4, 1, 3)
    with torch.device("meta"):
        assert tv.check(fn, model, (xs,))
